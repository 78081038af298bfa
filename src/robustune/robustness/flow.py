"""One closed loop as a map of a flat state, which can begin at any step."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.flatten_util import ravel_pytree

from robustune.compiler import require_memory
from robustune.describing.leaves import pytree
from robustune.plants.models import State, Wrapper
from robustune.problem.batch import Trajectory
from robustune.problem.loop import ClosedLoop
from robustune.problem.scenario import Cases
from robustune.problem.wiring import Wiring
from robustune.sweeps.rollout import step

_CHUNK = 128  # steps in a call, so that one program serves every duration


@pytree
class _Aligned(Wrapper):
    """Its delay lines are arranged alike on every step, so that states of different steps compare."""

    def step(self, k: Array, t: Array, z: State, u: Array, w: Array) -> State:
        return self.inner.timeless(t, z, u, w)


def aligned(loop: ClosedLoop) -> ClosedLoop:
    return replace(loop, member=replace(loop.member, model=_Aligned(loop.member.model)))


class Path(NamedTuple):
    """A row for each state, of which there is one more than there are steps."""

    z: np.ndarray
    x: np.ndarray
    slopes: np.ndarray  # of the next state by this one


class Flow:
    """Of a wiring's only plant, in one case. Memory that plays no part is held at zero."""

    def __init__(self, wiring: Wiring, cases: Cases) -> None:
        [self.batch], self.wiring, self.cases = wiring.batches, wiring, cases
        self.size, self.theta = self.batch.state_count, wiring.parameters.theta
        idle = wiring.law.idle_at(wiring.parameters.policy.params)
        self.used = np.append(np.ones(self.size - len(idle), bool), ~idle)
        leading = self.theta, 0, np.zeros(self.size), True
        self._call = self.batch.bind(_path, leading, cases)

    def path(self, steps: int, z: np.ndarray | None = None, first: int = 0) -> Path:
        """From the state `z` at step `first`, or else from the case's start."""
        purpose = f"The derivatives of {steps:,} steps of {self.size:,} states"
        require_memory(32.0 * (steps + _CHUNK) * self.size**2, purpose, "Shorten the duration.")
        parts = []
        for k in range(first, first + steps + 1, _CHUNK):
            given = np.zeros(self.size) if z is None else z
            z, *part = (x[0] for x in self._call(self.theta, k, given, z is None, steps=1))
            parts.append(part)
        states, x, slopes = (np.concatenate(rows)[: steps + 1] for rows in zip(*parts, strict=True))
        return Path(states * self.used, x, np.where(np.outer(self.used, self.used), slopes, 0))


def _path(own: Trajectory, theta: Array, first: Array, z: Array, lifted: Array, _: None) -> Any:
    loop = aligned(own.at(theta))
    start, state_of = ravel_pytree(loop.start())

    def advance(carry: tuple[Array, Array], _: Any) -> Any:
        k, z = carry

        def following(z: Array) -> Array:
            return ravel_pytree(step(loop, k, state_of(z))[0])[0]

        if "custom_vjp_call" in own.batch.primitives:
            slope = jax.jacrev(following)(z)
        else:
            slope = own.loops.each(lambda d: jax.jvp(following, (z,), (d,))[1], jnp.eye(len(z))).T
        return (k + 1, following(z)), (z, loop.x(state_of(z)), slope)

    end, rows = lax.scan(advance, (first, jnp.where(lifted, start, z)), length=_CHUNK)
    return end[1], *rows


def product(slopes: np.ndarray) -> tuple[np.ndarray, float]:
    """The slope over all these steps, as a matrix of norm 1 or 0 and the logarithm of its true norm."""
    level = 0.0
    while True:
        sizes: Any = np.linalg.matrix_norm(slopes, ord=2 if len(slopes) == 1 else "fro")
        if not sizes.all():
            return np.zeros(slopes.shape[1:]), -np.inf
        slopes, level = slopes / sizes[:, None, None], level + np.log(sizes).sum()
        if len(slopes) == 1:
            return slopes[0], float(level)
        even = len(slopes) // 2 * 2
        slopes = np.concatenate([slopes[1:even:2] @ slopes[:even:2], slopes[even:]])
