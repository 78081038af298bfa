"""Linear-quadratic problems over the infinite horizon, which need no rollout."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import Any

import numpy as np

from robustune.algebra.feedback import Closed, Regulator
from robustune.compiler import require_memory
from robustune.problem.noise import Noise
from robustune.problem.regulators import Regulators
from robustune.problem.wiring import Wiring


def obstacle(wiring: Wiring, steps: int | None, is_driven: bool) -> str | None:
    """Why the problem is not one of these, if it is not."""
    parameters = wiring.parameters
    if steps is not None:
        return "it has a duration"
    if is_driven:
        return "a scenario has a reference or a disturbance"
    if not wiring.linear_plants:
        return "a plant is not linear"
    if wiring.law.gain is None or parameters.gain_entries(wiring.law.gain) is None:
        return "the policy is not a Linear one without offsets, nor a StateSpace"
    for terms, model in zip(wiring.costs, wiring.models, strict=True):
        if terms.weights is None or (terms.weights.on_y.any() and getattr(model.core, "D", None)):
            return "the cost is not quadratic about zero in x, u and a y free of disturbances"
    return None


class Quadratics:
    """One `Regulator` for each plant, its excitation scaled by its weight. θ fills entries of F."""

    def __init__(
        self,
        wiring: Wiring,
        starts: np.ndarray | None,
        weights: np.ndarray,
        discount: float,
        noise: Noise,
    ) -> None:
        assert wiring.law.gain is not None
        self.names = wiring.names
        self.low, self.high = wiring.parameters.low, wiring.parameters.high
        self.never_negative, self.discrete = wiring.never_negative, bool(wiring.ports.dt)
        self.discount_rate = -math.log(discount) / 2
        entries = wiring.parameters.gain_entries(wiring.law.gain)
        assert entries is not None
        self.fixed, self.rows, self.columns, self.signs = entries
        if noise.persists and discount < 1:
            raise ValueError(
                "With process or measurement noise the cost is an average, so leave `discount` out."
            )
        self.undamped = [
            self._regulator(wiring, i, starts, row, noise) for i, row in enumerate(weights)
        ]
        self.regulators = [regulator.damped(self.discount_rate) for regulator in self.undamped]
        self.has_few_starts = noise.start is None and not noise.persists
        self.has_few_starts &= starts is not None and bool(
            np.linalg.matrix_rank(starts) < starts.shape[1]
        )
        self._cluster = wiring.cluster if len(self.names) > 1 else None
        self._loops = Regulators(self.regulators, self._cluster)

    def _regulator(
        self, wiring: Wiring, i: int, starts: np.ndarray | None, weights: np.ndarray, noise: Noise
    ) -> Regulator:
        """The policy's memory joins the plant's state, its next value the input, and itself the output."""
        name, size, cost = self.names[i], wiring.models[i].state_count, wiring.costs[i].weights
        if size > 100:
            require_memory(
                8.0 * 60 * size**2 * len(self.names),
                f"The {size:,} states of {name}",
                "Sample more slowly.",
            )
        plant, memory = wiring.models[i].matrices(), len(self.fixed) - wiring.ports.nu
        assert cost is not None
        W, V, M = (weights.sum() * X for X in noise.moments(plant.G, plant.H, name))
        if not noise.persists:
            moment = weights.sum() * noise.covariance("start", len(plant.nominal), name)
            if starts is not None and starts.any():
                moment = moment + (starts.T * weights) @ starts
            W = plant.nominal.T @ moment @ plant.nominal
        direct = (self.fixed != 0).astype(float)
        direct[self.rows, self.columns] = 1
        if not self.discrete and (abs(cost.R) @ direct[: len(cost.R), : len(V)] @ abs(V)).any():
            raise ValueError(
                "In continuous time, white measurement noise passed straight to the input has infinite "
                "cost. Use policies.StateSpace with D zero and fixed, or sample the plant."
            )
        Q = plant.nominal.T @ cost.Q @ plant.nominal + plant.C.T @ cost.on_y @ plant.C

        def grown(X: np.ndarray, corner: float = 0) -> np.ndarray:
            rows, columns = X.shape
            larger = np.zeros((rows + memory, columns + memory))
            larger[:rows, :columns], larger[rows:, columns:] = X, corner * np.eye(memory)
            return larger

        Q, R, N, W, V, M = map(grown, (Q, cost.R, plant.nominal.T @ cost.N, W, V, M))
        A, B, C = grown(plant.A), grown(plant.B, 1), grown(plant.C, 1)
        return Regulator(A, B, C, Q, R, N, W, V, M, self.discrete)

    @property
    def is_direct(self) -> bool:
        """Whether θ is entries of F, as it is unless a subclass builds F otherwise."""
        return bool(self.fixed.size)

    def changed(self, change: Callable[[Regulator], Regulator]) -> Quadratics:
        other = copy.copy(self)
        other.regulators = list(map(change, self.regulators))
        other._loops = Regulators(other.regulators, self._cluster)
        return other

    def spread(self, change: np.ndarray) -> np.ndarray:
        """A change in θ as one in F."""
        D = np.zeros_like(self.fixed)
        D[self.rows, self.columns] = self.signs * change
        return D

    def gathered(self, by_F: Any) -> np.ndarray:
        """A gradient by F as one by θ."""
        return self.signs * by_F[self.rows, self.columns]

    def gain(self, theta: np.ndarray) -> np.ndarray:
        F = self.fixed.copy()
        F[self.rows, self.columns] = self.signs * theta
        return F

    def closed(self, theta: np.ndarray) -> Sequence[Closed]:
        return self._loops.closed(self.gain(theta))

    def evaluate(self, theta: np.ndarray, order: int) -> tuple[Any, ...]:
        """The value and `order` derivatives, which are NaN if it is infinite."""
        with np.errstate(all="ignore"):
            F = self.gain(theta)
            results: list[Any] = [sum(self._loops.each(F, attrgetter("value")))]
            if not math.isfinite(results[0]):
                return math.inf, *(np.full((len(theta),) * n, np.nan) for n in range(1, order + 1))
            if order >= 1:
                results.append(self.gathered(sum(self._loops.each(F, Closed.gradient))))
            if order >= 2:
                results.append(self.curvature(theta, Closed.hessian))
        return tuple(results)

    def each(self, theta: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each plant's value and gradient."""
        with np.errstate(all="ignore"):
            values, by_F = zip(*self._loops.each(self.gain(theta), _first_order), strict=True)
        return np.array(values), np.array(list(map(self.gathered, by_F)))

    def product(self, theta: np.ndarray, direction: np.ndarray) -> np.ndarray:
        """The Hessian times a direction, by two Lyapunov equations for each plant."""
        D = self.spread(direction)
        return self.gathered(sum(self._loops.each(self.gain(theta), Closed.product, D)))

    def curvature(self, theta: np.ndarray, of: Callable[..., np.ndarray]) -> np.ndarray:
        if len(theta) > 1000:
            require_memory(
                5 * 8.0 * len(theta) ** 2,
                f"A dense Hessian of {len(theta):,} parameters",
                "Fix some.",
            )
        total = sum(self._loops.each(self.gain(theta), of, self.rows, self.columns))
        return self.signs[:, None] * total * self.signs


def _first_order(loop: Closed) -> tuple[float, np.ndarray]:
    return loop.value, loop.gradient() if math.isfinite(loop.value) else np.nan * loop.F
