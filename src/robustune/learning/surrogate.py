"""What one batch of noisy runs predicts for other parameters.

The policy is u = π(y) + σ ε. If new parameters move π by σ d, then the input that was tried becomes
exp(ε·d - ½ d·d) times as likely, and the two distributions differ by a KL divergence of ½ d·d.
"""

from __future__ import annotations

import math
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
            (
                batch,
                Experience(
                    *(
                        np.zeros((len(batch.places), cases.total, steps, *size))
                        for size in ((ny,), (ny,), (nu,), (), ())
                    )
                ),
            )
            for batch in wiring.batches
        ]

    def given(
        self, theta: np.ndarray, sigma: np.ndarray, runs: Experience, direct: np.ndarray
    ) -> Surrogate:
        """`direct` is the gradient through costs that read the policy itself."""
        self.theta, self.sigma, self.direct = theta, sigma, direct
        for batch, held in self._held:
            for own, whole in zip(held, runs, strict=True):
                own[:] = np.moveaxis(whole[:, batch.places], 0, 2)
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


def _inputs(own: Trajectory, theta: Array, run: Experience) -> Array:
    """A policy with memory is played through what it measured."""
    loop = own.at(theta)

    def step(memory: Any, seen: Any) -> Any:
        k, y, r = seen
        return loop.law.act(loop.params, k, loop.time(k), memory, y, r)[::-1]

    seen = jnp.arange(len(run.r)), run.measured, run.r
    return lax.scan(step, loop.law.first(loop.params), seen)[1]


def _predicted(
    own: Trajectory, ran: Array, sigma: Array, theta: Array, clip: Array, run: Experience
) -> Any:
    before = _inputs(own, ran, run)

    def both(theta: Array) -> tuple[Array, Array]:
        d = (_inputs(own, theta, run) - before) / sigma
        rise = jnp.exp((d * (run.epsilon - d / 2)).sum(axis=-1)) - 1
        gains = jnp.where(run.advantages > 0, rise < -clip, rise > clip)
        rise = jnp.where(gains, jnp.where(rise > 0, clip, -clip), rise)
        return rise @ run.advantages, run.shares @ (d * d).sum(axis=-1) / 2

    (cost, divergence), gradient = jax.value_and_grad(both, has_aux=True)(theta)
    return cost, gradient, divergence


def _curved(own: Trajectory, ran: Array, sigma: Array, direction: Array, run: Experience) -> Any:
    _, moved = jax.linearize(lambda theta: _inputs(own, theta, run) / sigma, ran)
    return jax.linear_transpose(moved, ran)(run.shares[:, None] * moved(direction))
