"""Derivatives for one run, by the program that makes the whole run quickest, compiling included.

The Hessian's program takes three times as long to compile as the gradient's. So a short run takes
differences of the exact gradient instead, for as long as those are quicker and prove accurate.
Time is estimated from sizes and never measured, so that a run repeats exactly.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

from robustune.problem.objective import Objective

_STEP = 1e-7  # of a difference, as a share of the parameter's scale
_LARGEST_ERROR = 0.02  # as a share of the least curvature


class _Estimate(NamedTuple):
    of: tuple[Objective, int]
    theta: np.ndarray
    hessian: np.ndarray
    units: np.ndarray  # the change in each parameter that would add half the cost by itself
    least: float  # the least curvature in those units, whatever its sign


class Derivatives:
    """`hessians` is how many the run is likely to need. With 0, each one is exact."""

    def __init__(self, hessians: int = 0) -> None:
        self._hessians = hessians
        self.by_run = False  # whether each run's gradient is compiled anyway
        self._differencing = 0.0  # seconds spent on it
        self._wasted = 0.0  # and on gradients from the Hessian's program
        self._has_gradient = self._has_hessian = False
        self._latest: _Estimate | None = None

    def gradient(self, objective: Objective, theta: np.ndarray, steps: int) -> tuple[Any, ...]:
        """From the Hessian's program, until that has wasted as much time as compiling would."""
        if self._has_hessian and not self._has_gradient:
            seconds, compiling = _seconds(objective, steps)
            self._wasted += len(theta) * seconds
            if self._wasted < compiling / 3:
                return objective.hessian(theta, steps)[:2]
        self._has_gradient = True
        if not self.by_run:
            return objective.gradient(theta, steps)
        values, gradients = objective.gradients(theta, steps)
        return float(values.sum()), gradients.sum(axis=(0, 1))

    def hessian(self, objective: Objective, theta: np.ndarray, steps: int) -> tuple[Any, ...]:
        if self._hessians and _suits_differences(objective):
            seconds, compiling = _seconds(objective, steps)
            seconds *= len(theta) + 2
            if self._is_current(objective, theta, steps) or (
                max(self._differencing + seconds, self._hessians * seconds) < 0.6 * compiling
            ):
                self._differencing += seconds
                if found := self._differenced(objective, theta, steps):
                    return found
        self._hessians, self._has_hessian = 0, True
        return objective.hessian(theta, steps)

    def _moved(self, objective: Objective, theta: np.ndarray, steps: int) -> float:
        """From the latest estimate of this cost's Hessian, in its units."""
        if not (latest := self._latest) or latest.of != (objective, steps) or objective.prices:
            return math.inf
        return float(np.linalg.norm((theta - latest.theta) / latest.units))

    def _is_current(self, objective: Objective, theta: np.ndarray, steps: int) -> bool:
        """Whether θ has moved too little to change an estimate that only confirms a minimum."""
        least = self._latest.least if self._latest and self._hessians == 1 else 0
        return self._moved(objective, theta, steps) < _LARGEST_ERROR * least

    def _differenced(
        self, objective: Objective, theta: np.ndarray, steps: int
    ) -> tuple[Any, ...] | None:
        """None unless the Hessian's error is sure to be small in every direction."""
        value, gradient = self.gradient(objective, theta, steps)

        def change(move: np.ndarray) -> np.ndarray:
            return self.gradient(objective, theta + move, steps)[1] - gradient

        def estimated(scales: np.ndarray) -> tuple[_Estimate, float]:
            """With its error."""
            h = (theta + _STEP * scales * np.where(theta < objective.high, 1, -1)) - theta
            H = np.array([change(move) for move in np.diag(h)]) / h[:, None]
            units = np.sqrt(abs(value / H.diagonal()))
            # A step the other way shows a kink, and whatever else the asymmetry does not.
            back = np.clip(theta - h, objective.low, objective.high) - theta
            missed = (change(back) - back @ H) * units / value / abs(h / units).max()
            scaled = H * units * units[:, None] / value
            error = np.linalg.norm(scaled - scaled.T) + np.linalg.norm(missed)
            error += 1e-15 / abs(h / units).min()
            least = abs(np.linalg.eigvalsh(np.nan_to_num(scaled + scaled.T))).min() / 2
            return _Estimate((objective, steps), theta, (H + H.T) / 2, units, least), float(error)

        if (latest := self._latest) and self._is_current(objective, theta, steps):
            return value, gradient, latest.hessian
        scales = latest.units if latest else np.where(theta, abs(theta), 1e-2)
        for _ in range(2):  # the first try may only find the scales
            found, error = estimated(scales)
            if error < _LARGEST_ERROR * found.least:
                self._latest = found
                return value, gradient, found.hessian
            kinked = error > _LARGEST_ERROR and not all(
                b.is_smooth for b in objective.wiring.batches
            )
            if latest and kinked and self._moved(objective, theta, steps) < 0.1:
                return (
                    value,
                    gradient,
                    latest.hessian,
                )  # it has none here, so one from beside serves
            if not (math.isfinite(error) and abs(np.log10(scales / found.units)).max() > 1):
                break
            scales = found.units
        return None


def _suits_differences(objective: Objective) -> bool:
    """Not where steps adapt, where each call is slow, or where many constraints stiffen the cost."""
    wiring = objective.wiring
    native = all(batch.executors[0] == "native" for batch in wiring.batches)
    stiff = objective.prices and objective.size > 10
    return native and not (wiring.integrator or wiring.cluster or stiff)


def _seconds(objective: Objective, steps: int) -> tuple[float, float]:
    """Roughly: for one gradient, and to compile the Hessian's program."""
    batches, size = len(objective.wiring.batches), objective.starts.shape[1] ** 2 + objective.size
    step = 1e-9 * (20 + 0.4 * size) * max(objective.weights.size, 4 * batches)
    step *= 10 if objective.wiring.spreads else 1
    return 2e-5 * batches + steps * step, batches * min(0.35 + 3e-4 * size, 1)
