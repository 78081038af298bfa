"""What can stand between the commanded input and the plant."""

from __future__ import annotations

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from robustune.describing.leaves import Length, clipped, pytree
from robustune.plants.models import Matrices, Model, RungeKutta, State, Wrapper


@pytree
class Saturated(Wrapper):
    low: Any
    high: Any

    def step(self, k: Array, t: Array, z: State, u: Array, w: Array) -> State:
        return self.inner.step(k, t, z, clipped(u, self.low, self.high), w)

    def near_rest(self, unsaturated: Array) -> Model:
        slack = jnp.where(unsaturated, jnp.inf, 0)
        return Saturated(self.inner.near_rest(unsaturated), self.low - slack, self.high + slack)


@pytree
class RateLimited(Wrapper):
    """The added state is the input last applied."""

    most: Any  # change in one step

    added = 1

    def step(self, k: Array, t: Array, z: State, u: Array, w: Array) -> State:
        applied = clipped(u, z[1][0] - self.most, z[1][0] + self.most)
        return self.inner.step(k, t, z[0], applied, w), applied[None]

    def near_rest(self, unsaturated: Array) -> Model:
        return RateLimited(self.inner.near_rest(unsaturated), jnp.inf)


@pytree
class Delayed(Wrapper):
    """A ring buffer: step k writes row k mod capacity, so a step costs the same at any length."""

    length: Any  # this plant's delay in steps, and the ring's capacity

    @property
    def added(self) -> int:
        return int(self.length.value) if isinstance(self.length, Length) else self.length[1]

    def step(self, k: Array, t: Array, z: State, u: Array, w: Array) -> State:
        (delay, capacity), ring = self.length, z[1]
        newest = oldest = lax.rem(k, jnp.int64(capacity))
        if not isinstance(delay, int):
            oldest = jnp.where(newest < delay, newest + capacity, newest) - delay
        applied = lax.dynamic_index_in_dim(ring, oldest, 0, False, allow_negative_indices=False)
        ring = lax.dynamic_update_index_in_dim(ring, u, newest, 0, allow_negative_indices=False)
        return self.inner.step(k, t, z[0], applied, w), ring

    def matrices(self) -> Matrices:
        return self.inner.matrices().behind(np.roll(np.eye(self.added + 1), 1, axis=1))

    def realigned(self, z: State) -> State:
        return self.inner.realigned(z[0]), jnp.roll(z[1], -1, axis=0)


@pytree
class Filtered(Wrapper):
    """A second-order lag on each input. The plant receives its output's mean over the step."""

    transition: Any  # from (output, its rate / omega, command) to the next two, and that mean

    added = 2

    def step(self, k: Array, t: Array, z: State, u: Array, w: Array) -> State:
        rows = self.transition @ jnp.concatenate([z[1], u[None]])
        return self.inner.step(k, t, z[0], rows[2], w), rows[:2]

    def matrices(self) -> Matrices:
        return self.inner.matrices().behind(self.transition)


@pytree
class LateHold(Wrapper):
    """A delay shorter than a step: the previous input acts first, then the new one."""

    inner: RungeKutta
    lag: Any  # seconds

    added = 1

    def step(self, k: Array, t: Array, z: State, u: Array, w: Array) -> State:
        x = self.inner.flow(k, t, z[0], z[1][0], w, self.lag)
        return self.inner.flow(k, t + self.lag, x, u, w, self.inner.dt - self.lag), u[None]
