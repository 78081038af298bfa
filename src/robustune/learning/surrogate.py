"""What one batch of noisy runs predicts for other parameters.

The policy is u = π(y) + σ ε. If new parameters move π by σ d, then the input that was tried becomes
exp(ε·d - ½ d·d) times as likely, and the two distributions differ by a KL divergence of ½ d·d.
"""

from __future__ import annotations

import math
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from robustune.problem.batch import Trajectory
from robustune.problem.scenario import Cases
from robustune.problem.wiring import Wiring


class Experience(NamedTuple):
    """Each leads with (steps, plants, runs)."""

    measured: Any
    r: Any
    epsilon: Any
    advantages: Any  # weighted, and zero where a step does not count
    shares: Any  # of each step in the mean divergence


class Prediction(NamedTuple):
    cost: float  # above the batch's own
    gradient: np.ndarray
    divergence: float


class Surrogate:
    """Of the batch that it was last `given`. Its programs read that in place."""

    def __init__(self, wiring: Wiring, cases: Cases, steps: int) -> None:
        self.parameters, self.cases, self.steps = wiring.parameters, cases, steps
        self._calls: dict[Any, list[Any]] = {}
        _, ny, nu = wiring.ports
        self._held = [
            (batch, np.zeros((len(batch.places), cases.total, steps, 2 * ny + nu + 2)))
            for batch in wiring.batches
        ]

    def given(
        self, theta: np.ndarray, sigma: np.ndarray, runs: Experience, direct: np.ndarray
    ) -> Surrogate:
        """`direct` is the gradient through costs that read the policy itself."""
        self.theta, self.sigma, self.direct = theta, sigma, direct
        for batch, held in self._held:
            parts = [*runs[:3], runs.advantages[..., None], runs.shares[..., None]]
            for i, place in enumerate(batch.places):
                np.concatenate([x[:, place] for x in parts], -1, out=held[i].swapaxes(0, 1))
        return self

    def at(self, theta: np.ndarray, clip: float = math.inf) -> Prediction:
        """Likelihood ratios gain nothing by leaving 1 ± `clip`."""
        cost, gradient, divergence = self._summed(_predicted, theta, clip)
        direct = self.direct @ (theta - self.theta)
        return Prediction(cost + direct, gradient + self.direct, divergence)

    def fisher(self, direction: np.ndarray) -> np.ndarray:
        """The divergence's Hessian, times a vector."""
        return self._summed(_curved, direction)[0]

    def stride(self, direction: np.ndarray, divergence: float) -> np.ndarray:
        """The step in this direction that has this divergence, to first order."""
        size = direction @ self.fisher(direction) / 2
        return direction * (math.sqrt(divergence / size) if size > 0 else 0)

    def within(self, theta: np.ndarray) -> np.ndarray:
        return theta.clip(self.parameters.low, self.parameters.high)

    def free(self, gradient: np.ndarray) -> np.ndarray:
        theta, parameters = self.theta, self.parameters
        return ~np.where(gradient > 0, theta <= parameters.low, theta >= parameters.high)

    def _summed(self, program: Any, *args: Any) -> list[Any]:
        args = self.theta, self.sigma, *args
        if program not in self._calls:
            self._calls[program] = [
                batch.bind(program, args, self.cases, held, True) for batch, held in self._held
            ]
        parts = (call(*args, steps=self.steps) for call in self._calls[program])
        return [sum(column) for column in zip(*parts, strict=True)]


def _played(own: Trajectory, thetas: list[Array], rows: Array, visit: Any, first: Any) -> Any:
    """`visit(so far, this step's Experience, *inputs)` along a run, with an input for each θ.

    A policy with memory is played through what it measured.
    """
    loops, (_, ny, _) = [own.at(theta) for theta in thetas], own.batch.wiring.ports

    def step(carry: Any, row: Array) -> Any:
        k, memories, total = carry
        seen = Experience(*jnp.split(row[:-2], [ny, 2 * ny]), *row[-2:])
        acts = [
            loop.law.act(loop.params, k, loop.time(k), memory, seen.measured, seen.r)
            for loop, memory in zip(loops, memories, strict=True)
        ]
        return (k + 1, [a[1] for a in acts], visit(total, seen, *(a[0] for a in acts))), None

    memories = [loop.law.first(loop.params) for loop in loops]
    return lax.scan(step, (jnp.int64(0), memories, first), rows)[0][2]


def _judged(own: Trajectory, ran: Array, sigma: Array, theta: Array, clip: Any, rows: Array) -> Any:
    """The cost and the divergence."""

    def visit(total: Any, seen: Experience, before: Array, u: Array) -> Any:
        d = (u - before) / sigma
        rise = jnp.exp(d @ (seen.epsilon - d / 2)) - 1
        rise = jnp.where((seen.advantages > 0) & (rise < -clip), -clip, rise)
        rise = jnp.where((seen.advantages <= 0) & (rise > clip), clip, rise)
        return total[0] + rise * seen.advantages, total[1] + seen.shares * (d @ d) / 2

    return _played(own, [ran, theta], rows, visit, (0.0, 0.0))


def _predicted(
    own: Trajectory, ran: Array, sigma: Array, theta: Array, clip: Array, rows: Array
) -> Any:
    both = jax.value_and_grad(partial(_judged, own, ran, sigma), has_aux=True)
    (cost, divergence), gradient = both(theta, clip, rows)
    return cost, gradient, divergence


def _curved(own: Trajectory, ran: Array, sigma: Array, direction: Array, rows: Array) -> Any:
    slope = jax.grad(lambda theta: _judged(own, ran, sigma, theta, math.inf, rows)[1])
    return jax.jvp(slope, [ran], [direction])[1:]
