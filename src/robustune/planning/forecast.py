"""The models of an `MPC` over its horizon, and how the solver's choices become their inputs."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from robustune.compiler import Loops
from robustune.planning import members
from robustune.planning.ensemble import Ensemble, Group
from robustune.planning.lines import Lines
from robustune.planning.members import Leaves
from robustune.planning.targets import Foreseen
from robustune.policies.policy import Limits
from robustune.problem.batch import Batch
from robustune.problem.loop import ClosedLoop
from robustune.problem.scenario import Cases
from robustune.problem.wiring import Wiring


@dataclass(frozen=True)
class Later(ClosedLoop):
    """Its step 0 comes after so many others."""

    elapsed: Any = 0

    def time(self, k: Array) -> Array:
        return (k + self.elapsed) * self.ports.dt


@dataclass(frozen=True)
class Horizon:
    """All models have the same inputs for `shared` steps, and each has its own up to `free`.

    From there on the input is u0 - K (y - y0), clipped, with K as the solver's parameters.
    """

    steps: int
    free: int
    shared: int
    models: int
    nu: int
    ny: int
    limits: Limits | None

    @property
    def branches(self) -> int:
        return self.models if self.shared < self.free else 1

    @property
    def parameters(self) -> int:
        return self.nu * self.ny if self.free < self.steps else 0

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


def models(
    loops: Loops,
    wiring: Wiring,
    leaves: list[Leaves],
    steps: int,
    start: Any,
    r: Any,
    elapsed: Any,
) -> Ensemble:
    """Each on its own, with a weight of 1. `start` is a nominal state, or None for zero."""

    def course(batch: Batch, lines: Lines, shared: Any, row: Any) -> Foreseen:
        member, params = batch.member(shared, row[0]), wiring.parameters.policy.params
        loop = Later(member, wiring.law, wiring.ports, params, Cases(start, r), elapsed=elapsed)
        forward_only = "while" in batch.primitives
        return Foreseen(
            loops, loop, lambda k: 1.0, None, lambda s: jnp.zeros(0), lines, forward_only
        )

    groups = [
        Group(
            functools.partial(course, batch, lines := members.lines(wiring, batch), own.shared),
            (own.own, own.places),
            len(batch.places),
            lines,
        )
        for batch, own in zip(wiring.batches, leaves, strict=True)
    ]
    return Ensemble(loops, groups, steps)


def altered(ensemble: Ensemble, change: Callable[..., Foreseen], *columns: Any) -> Ensemble:
    """With each course as `change(course, its group's number, *its own rows)` makes it."""

    def course(number: int, row: Any) -> Foreseen:
        return change(ensemble.groups[number].course(row[0]), number, *row[1:])

    groups = [
        group._replace(course=functools.partial(course, i), rows=(group.rows, *rows))
        for i, (group, *rows) in enumerate(zip(ensemble.groups, *columns, strict=True))
    ]
    return dataclasses.replace(ensemble, groups=groups)
