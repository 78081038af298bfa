"""The function that a search walks on: the cost over a fixed horizon, or over all time."""

from __future__ import annotations

import math
from collections import deque
from typing import NamedTuple

import numpy as np

from robustune.problem.blame import require_defined
from robustune.problem.blockwise import HessianBlocks
from robustune.problem.objective import Objective
from robustune.problem.settling import MOST_STEPS, Ending, settle
from robustune.tuning.derivatives import Derivatives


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

    def __init__(self, objective: Objective, steps: int, derivatives: Derivatives) -> None:
        self.objective, self.steps, self.derivatives = objective, steps, derivatives
        self.low, self.high = objective.low, objective.high
        self.never_negative = objective.wiring.never_negative
        self.is_smooth = all(batch.is_smooth for batch in objective.wiring.batches)
        if own := objective.blockwise:
            self.has_blocks, self.is_tiled, self.jumps = own.is_cheap, own.is_tiled, own.jumps

    def value(self, theta: np.ndarray, bound: float = math.inf) -> float:
        """Infinite if θ is not acceptable, and perhaps if the value is above `bound`."""
        return self.objective.rollouts(theta, self.steps, bound).value

    def horizon(self, theta: np.ndarray) -> int:
        return self.steps

    def point(self, theta: np.ndarray, order: int) -> Point:
        """At an acceptable θ. The gradient is not finite only if it overflowed."""
        steps = self.horizon(theta)
        derivatives = self.derivatives.gradient if order == 1 else self.derivatives.hessian
        value, gradient, *hessian = derivatives(self.objective, theta, steps)
        if math.isfinite(value) and not np.isfinite(gradient).all():
            require_defined(self.objective, theta, steps, order=1)
        return self._point(theta, steps, value, gradient, *hessian)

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
        return self.derivatives.gradient(self.objective, theta, self.horizon(theta))[1]

    def product(self, at: Point, direction: np.ndarray) -> np.ndarray:
        return self.objective.product_alone(at.theta, at.steps, direction)

    def blocks(self, at: Point, exact: bool) -> HessianBlocks:
        assert self.objective.blockwise
        return self.objective.blockwise.hessian(at.theta, at.steps, exact)

    def clipped(self, theta: np.ndarray) -> np.ndarray:
        return np.clip(theta, self.low, self.high)


class Forever(Landscape):
    """Each θ gets the horizon that it needs. Undiscounted, only stable loops are acceptable."""

    def __init__(
        self, objective: Objective, steps: int, derivatives: Derivatives, theta: np.ndarray
    ) -> None:
        super().__init__(objective, steps, derivatives)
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
