"""One call of `tune`: its iteration budget, its history, and the best policy so far."""

from __future__ import annotations

import contextlib
import time
from typing import Any

import numpy as np

from robustune.problem.objective import Objective
from robustune.tuning.landscape import Landscape, Point
from robustune.tuning.methods import Method
from robustune.tuning.result import Iteration
from robustune.tuning.search import Found, descend, minimise

_QUIET_SECONDS = 1.0


class OutOfIterations(Exception):
    """The budget ran out before the real cost was reached."""


class Run(contextlib.ExitStack):
    def __init__(
        self, method: type[Method], theta: np.ndarray, tolerance: float, budget: int, progress: bool
    ) -> None:
        super().__init__()
        self.method, self.tolerance, self.budget = method, tolerance, budget
        self.history: list[Iteration] = []
        self.latest = theta
        self.best: Point | None = None  # on the real cost
        self._quiet_until = time.monotonic() + _QUIET_SECONDS if progress else np.inf
        self._status: Any = None

    def stage(self, objective: Objective, theta: np.ndarray, steps: int) -> np.ndarray:
        """Roughly minimise over a shorter horizon."""
        return self.rough(Landscape(objective, steps), theta)

    def rough(self, landscape: Landscape, theta: np.ndarray) -> np.ndarray:
        if len(self.history) >= self.budget:
            raise OutOfIterations
        sharp = self.method.sees_curvature
        tolerance, most = (1e-3, 12) if sharp else (1e-5, 60)
        return descend(self.method(landscape), theta, tolerance, self._record, most).point.theta

    def finish(self, landscape: Landscape, theta: np.ndarray) -> Found:
        """Minimise the real cost."""

        def record(point: Point) -> bool:
            if self.best is None or point.value <= self.best.value:
                self.best = point
            return self._record(point)

        if len(self.history) >= self.budget:
            raise OutOfIterations
        return minimise(landscape, self.method, theta, self.tolerance, record)

    def _record(self, point: Point) -> bool:
        self.latest = point.theta
        self.history.append(Iteration(point.value, point.steps))
        if time.monotonic() > self._quiet_until:
            self._report(point)
        return len(self.history) < self.budget

    def _report(self, point: Point) -> None:
        from rich.console import Console  # slow to import, and short runs show nothing

        text = (
            f"Tuning: iteration {len(self.history)}, cost {point.value:.9g} over {point.steps:,} "
            "steps. Ctrl-C keeps the best so far."
        )
        self._status = self._status or self.enter_context(Console(stderr=True).status(text))
        self._status.update(text)
