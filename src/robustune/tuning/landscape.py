"""The function that a search walks on: the cost over a fixed horizon, or over all time."""

from __future__ import annotations

import math
from collections import deque
from typing import Any, NamedTuple

import numpy as np

from robustune.problem.blame import require_defined
from robustune.problem.objective import HessianBlocks, Objective
from robustune.problem.settling import MOST_STEPS, Ending, settle


class Point(NamedTuple):
    theta: np.ndarray
    value: float
    gradient: np.ndarray
    hessian: np.ndarray | None
    steps: int
    free: np.ndarray  # False where a parameter is on a bound and pulls against it


class Landscape:
    has_blocks = False  # whether the Hessian's are worth having as a preconditioner
    is_tiled = False
    jumps = False  # whether the policy does, from piece to piece
    _has_hessian = False
    _credit = 3e7  # about the time that compiling takes, in steps × runs × parameters²

    def __init__(self, objective: Objective, steps: int) -> None:
        self.objective, self.steps = objective, steps
        self.low, self.high = objective.low, objective.high
        self.never_negative = objective.wiring.never_negative
        self.is_smooth = all(batch.is_smooth for batch in objective.wiring.batches)
        self.has_blocks = objective.blocks_are_cheap
        self.is_tiled = objective.is_tiled
        self.jumps = bool(self.is_tiled and objective.layout and objective.layout.at_once == 1)

    def value(self, theta: np.ndarray, bound: float = math.inf) -> float:
        """Infinite if θ is not acceptable, and perhaps if the value is above `bound`."""
        return self.objective.rollouts(theta, self.steps, bound).value

    def horizon(self, theta: np.ndarray) -> int:
        return self.steps

    def point(self, theta: np.ndarray, order: int) -> Point:
        """At an acceptable θ. The gradient is not finite only if it overflowed."""
        steps = self.horizon(theta)
        derivatives = self._gradient if order == 1 else self.objective.hessian
        self._has_hessian |= order == 2
        value, gradient, *hessian = derivatives(theta, steps)
        if math.isfinite(value) and not np.isfinite(gradient).all():
            require_defined(self.objective, theta, steps, order=1)
        return self._point(theta, steps, value, gradient, *hessian)

    def _gradient(self, theta: np.ndarray, steps: int) -> tuple[Any, ...]:
        """From the Hessian's code, until that has wasted as much time as compiling its own would."""
        self._credit -= steps * self.objective.weights.size * len(theta) ** 2
        if self._has_hessian and self._credit > 0:
            return self.objective.hessian(theta, steps)[:2]
        return self.objective.gradient(theta, steps)

    def _point(
        self,
        theta: np.ndarray,
        steps: int,
        value: float,
        gradient: np.ndarray,
        hessian: np.ndarray | None = None,
    ) -> Point:
        held = ((theta <= self.low) & (gradient > 0)) | ((theta >= self.high) & (gradient < 0))
        held |= self.low == self.high
        return Point(theta, value, gradient, hessian, steps, ~held)

    def slope(self, theta: np.ndarray) -> np.ndarray:
        """The gradient at a trial whose value was finite."""
        return self._gradient(theta, self.horizon(theta))[1]

    def product(self, at: Point, direction: np.ndarray) -> np.ndarray:
        return self.objective.product_alone(at.theta, at.steps, direction)

    def blocks(self, at: Point, exact: bool) -> HessianBlocks:
        return self.objective.blocks(at.theta, at.steps, exact)

    def clipped(self, theta: np.ndarray) -> np.ndarray:
        return np.clip(theta, self.low, self.high)


class Forever(Landscape):
    """Each θ gets the horizon that it needs. Undiscounted, only stable loops are acceptable."""

    def __init__(self, objective: Objective, theta: np.ndarray, steps: int) -> None:
        super().__init__(objective, steps)
        self.endings: deque[Ending] = deque(maxlen=10)  # of the latest trials
        self._horizons = {theta.tobytes(): steps}

    def value(self, theta: np.ndarray, bound: float = math.inf) -> float:
        span = self.steps // 4, min(16 * self.steps, MOST_STEPS)
        outcome = settle(self.objective, theta, bound, span)
        self.endings.append(outcome.ending)
        self._horizons[theta.tobytes()] = outcome.steps
        return outcome.value

    def horizon(self, theta: np.ndarray) -> int:
        self.steps = self._horizons[theta.tobytes()]
        return self.steps
