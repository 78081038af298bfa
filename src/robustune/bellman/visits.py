"""What a backward sweep knows at each state that a trajectory passes through (eq. 33-37)."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from robustune.bellman.stage import Stage, at
from robustune.compiler import require_memory
from robustune.compiler.native import NativeLoops
from robustune.policies.policy import Law, Limits
from robustune.problem.loop import ClosedLoop
from robustune.sweeps.rollout import step
from robustune.sweeps.second_order import derivative, expansion

_VISITS = 20_000


class Visits(NamedTuple):
    """Each leads with (starts, plants, steps), until it is `flat`. Q changes one step's input alone."""

    x: Any
    y: Any
    u: Any
    V: Any
    V_x: Any
    V_xx: Any
    Q_u: Any
    Q_uu: Any

    def flat(self, kept: np.ndarray) -> Visits:
        return Visits(*(part[kept] for part in self))

    def are_finite(self) -> np.ndarray:
        shape = self.V.shape
        return np.all(
            [(abs(part) < 1e100).reshape(*shape, -1).all(axis=-1) for part in self], axis=0
        )


class _Later(NamedTuple):
    V: Array
    V_z: Array
    V_zz: Array


@dataclass(frozen=True, eq=False)
class Sweep:
    """Runs for `steps`, and keeps every `stride`th of the first `kept`. A terminal cost counts if all are."""

    stage: Stage
    steps: int
    kept: int
    stride: int
    discount: float
    law: Law | None = None  # in place of the problem's

    def __call__(self, params: Any, starts: np.ndarray) -> Visits:
        size, plants = (self.stage.nx + self.stage.nu + 1) ** 2, len(self.stage.weights)
        rows = 2 * len(starts) * self.kept / self.stride + 64 * self.steps
        require_memory(8.0 * plants * size * rows, "The backward sweeps", "Use fewer starts.")
        alike = None if self.law else (self.steps, self.kept, self.stride, self.discount)
        return self.stage.bind(self._swept, (params,), [starts], alike=alike)(steps=self.steps)

    def _swept(self, params: Any, data: Any, x: Array) -> Visits:
        return self.stage.each(data, lambda loop, _: _along(self, at(loop, x)), params, self.law)

    def forwards(self, params: Any, data: Any, x: Array) -> Any:
        """y and u alone."""

        def own(loop: ClosedLoop, _: Array) -> Any:
            def there(z: Any, _: None) -> Any:
                return step(loop, k, z)[0], (loop.y(k, z), loop.act(k, z)[0])

            k, first = jnp.int64(0), at(loop, x).start()
            return [rows[:: self.stride] for rows in lax.scan(there, first, length=self.kept)[1]]

        return self.stage.each(data, own, params, self.law)

    def weighed(self, weights: np.ndarray, finite: np.ndarray) -> tuple[np.ndarray, ...]:
        """Which visits count, with their weights and their starts. `weights` is by plant and start."""
        start, plant, k = np.meshgrid(*map(np.arange, finite.shape), indexing="ij")
        weight = weights[plant, start] * self.discount ** (k * self.stride)
        if not (kept := finite & (weight > 0)).any():
            raise ValueError(
                "Every run diverges. Give the policy limits, or gains that hold some start."
            )
        return kept, weight[kept], start[kept]


def _along(sweep: Sweep, loop: ClosedLoop) -> Visits:
    k, nothing, loops = jnp.int64(0), jnp.zeros(loop.ports.nu), NativeLoops()
    start = loop.x(loop.start())

    def state_of(x: Array) -> Any:
        return at(loop, x).start()

    def offset_by(offset: Array) -> ClosedLoop:
        def act(*args: Any) -> Any:
            u, memory = loop.law.act(*args)
            return u + offset, memory

        return replace(loop, law=replace(loop.law, act=act))

    def there(z: Array, _: None) -> tuple[Array, Array]:
        return loop.x(step(loop, k, state_of(z))[0]), z

    def back(later: _Later, z: Array) -> tuple[_Later, Visits]:
        later, state = jax.tree.map(lambda x: sweep.discount * x, later), state_of(z)
        e = expansion(loops, offset_by, nothing, k, state, jnp.ones(()), later)
        own = _Later(e.outputs + later.V, e.V_z, e.V_zz)
        x, y, u = loop.x(state), loop.y(k, state), loop.act(k, state)[0]
        none = jnp.zeros((len(z), len(u)))
        return own, Visits(x, y, u, *own, e.direct_p, 2 * e.half_Q_ap(none))

    def end(z: Array) -> Array:
        return loop.finish(jnp.int64(sweep.steps), state_of(z)) * (sweep.kept == sweep.steps)

    last, states = lax.scan(there, start, length=sweep.steps)
    (V, V_z), (_, V_zz) = derivative(loops, jax.value_and_grad(end), last)
    visits = lax.scan(back, _Later(V, V_z, V_zz), states, reverse=True)[1]
    return jax.tree.map(lambda rows: rows[: sweep.kept : sweep.stride], visits)


class Wanted(NamedTuple):
    """With a row for each visit: what the policy saw, and the input that would have been better."""

    y: np.ndarray
    u: np.ndarray
    weight: np.ndarray
    start: np.ndarray  # its number
    taken: np.ndarray  # the input that it gave


def surveyor(stage: Stage, steps: int, starts: int, law: Law | None = None) -> Sweep:
    """A sweep that keeps about `_VISITS` from so many starts."""
    stride = min(max(steps * starts * len(stage.weights) // _VISITS, 1), -(-steps // 16))
    return Sweep(stage, steps, steps, stride, stage.discount, law)


def followed(sweep: Sweep, params: Any, starts: np.ndarray, weights: np.ndarray) -> Wanted:
    """The inputs that the policy gave, as if they were the best."""
    y, u = sweep.stage.bind(sweep.forwards, (params,), [starts])(steps=sweep.steps)
    kept, weight, start = sweep.weighed(weights, (abs(np.append(y, u, -1)) < 1e100).all(axis=-1))
    return Wanted(y[kept], u[kept], weight, start, u[kept])


def wanted(sweep: Sweep, visits: Visits, weights: np.ndarray, limits: Limits | None) -> Wanted:
    """Newton's step in each input.

    Where runs part, Q_u is huge and holds for next to no distance. So the longest steps are cut short.
    """
    kept, weight, start = sweep.weighed(weights, visits.are_finite())
    visits = visits.flat(kept)
    curvature = abs(visits.Q_uu.diagonal(axis1=1, axis2=2))
    change = -visits.Q_u / np.maximum(curvature, np.median(curvature, axis=0) + 1e-300)
    longest = np.quantile(abs(change), 0.98, axis=0)
    u = visits.u + change.clip(-longest, longest)
    return Wanted(visits.y, u.clip(*limits) if limits else u, weight, start, visits.u)
