"""The horizon of an `MPC`, and how the solver's choices become each model's inputs."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from robustune.describing.leaves import pytree, static
from robustune.policies.policy import Limits


@pytree
class Horizon:
    """All models have the same inputs for `shared` steps, and each has its own up to `free`.

    From there on the input is u0 - K (y - y0), clipped, with K as the solver's parameters.
    """

    limits: Limits | None
    steps: int = static()
    free: int = static()
    shared: int = static()
    models: int = static()
    nu: int = static()
    ny: int = static()

    @property
    def branches(self) -> int:
        return self.models if self.shared < self.free else 1

    @property
    def parameters(self) -> int:
        return self.nu * self.ny if self.free < self.steps else 0

    @property
    def parting(self) -> int | None:
        """The step from which nothing links the models, if there is one."""
        return self.shared if self.branches > 1 and not self.parameters else None

    @property
    def used(self) -> np.ndarray:
        """Which choices act, with shape (steps, branches, 1)."""
        k, branch = np.ogrid[: self.steps, : self.branches]
        return ((k < self.free) & ((k >= self.shared) | (branch == 0)))[..., None]

    def bounds(self) -> tuple[np.ndarray, ...] | None:
        if self.limits is None and self.used.all():
            return None
        sides = (np.broadcast_to(side, self.nu) for side in self.limits or (-np.inf, np.inf))
        return tuple(np.where(self.used, side, 0).reshape(self.steps, -1) for side in sides)

    def clipped(self, u: Array) -> Array:
        return u if self.limits is None else self.limits.clip(u)

    def steer(self, branch: Array, centre: Any) -> Callable[..., Array] | None:
        """For the model that `branch` marks with a 1. `centre` is (u0, y0)."""

        def steer(k: Array, y: Array, c: Array) -> Array:
            K, v = c[: self.parameters], c[self.parameters :].reshape(self.branches, self.nu)
            u = v[0] if self.branches == 1 else jnp.where(k < self.shared, v[0], branch @ v)
            if not self.parameters:
                return u
            fed_back = centre[0] - K.reshape(self.nu, self.ny) @ (y - centre[1])
            return jnp.where(k < self.free, u, self.clipped(fed_back))

        return steer if self.parameters or self.branches > 1 else None

    def choices(self, u: Array, weights: Array) -> Array:
        """From each model's inputs, with shape (steps, models, nu)."""
        if self.branches == 1 and not self.parameters:
            return u[:, 0]
        mean = (u * weights[:, None]).sum(1)[:, None]
        if self.branches == 1:
            return mean[:, 0]
        early = np.arange(self.steps)[:, None, None] < self.shared
        return jnp.where(early, mean, u).reshape(self.steps, -1)
