"""One call of `tune`: its iteration budget, its history, and the best policy so far."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from robustune.problem.objective import Objective
from robustune.tuning.derivatives import Derivatives
from robustune.tuning.landscape import Landscape, Point
from robustune.tuning.methods import Method
from robustune.tuning.progress import Progress
from robustune.tuning.result import STAGES, Iteration
from robustune.tuning.search import Found, descend, minimise

MORE_STARTS = "more starts are needed, such as starts=np.eye(n)"


class OutOfIterations(Exception):
    """The budget ran out before the real cost was reached."""


class Verdict(NamedTuple):
    theta: np.ndarray
    steps: int  # over which its cost is taken; 0 if that is infinite
    converged: bool
    status: str

    @staticmethod
    def on(found: Found, note: str = "") -> Verdict:
        return Verdict(
            found.point.theta, found.point.steps, found.stop.converged, found.stop.value + note
        )


class Run(Progress):
    def __init__(
        self, method: type[Method], theta: np.ndarray, tolerance: float, budget: int, progress: bool
    ) -> None:
        super().__init__(progress)
        self.method, self.tolerance, self.budget = method, tolerance, budget
        self.history: list[Iteration] = []
        self.latest = theta
        self.best: Point | None = None  # on the real cost
        self.derivatives = Derivatives()
        self.leader: Callable[[], np.ndarray] | None = None  # if the least cost is not the best
        self.state: dict[str, Any] = {}  # what a checkpoint keeps beside θ
        self.incumbent: dict[str, Any] = {}  # the same, and "theta", of the best earlier start
        self.after_each: Callable[[], None] = lambda: None
        self._confirms = True

    @property
    def so_far(self) -> dict[str, Any]:
        """The best "theta", and the state that goes with it."""
        theta = self.leader() if self.leader else self.best.theta if self.best else self.latest
        return self.incumbent or self.state | {"theta": theta}

    def penalty_at(self, theta: np.ndarray) -> float:
        """What it minimises beside the cost."""
        return 0.0

    @contextlib.contextmanager
    def for_a_start(self) -> Iterator[None]:
        """A minimum found within is only where another search begins, so it need not be sharp."""
        budget, tolerance = self.budget, self.tolerance
        self.budget = min(budget // 2 or 1, self.method.most_iterations)
        self.tolerance, self._confirms = max(tolerance, 1e-7), False
        yield
        self.budget, self.tolerance, self._confirms, self.best = budget, tolerance, True, None

    @property
    def is_spent(self) -> bool:
        return len(self.history) >= self.budget

    def stage(self, objective: Objective, theta: np.ndarray, steps: int) -> np.ndarray:
        """Roughly minimise over a shorter horizon."""
        return self.rough(Landscape(objective, steps, self.derivatives), theta)

    def rough(self, landscape: Landscape, theta: np.ndarray) -> np.ndarray:
        if self.is_spent:
            raise OutOfIterations
        sharp = self.method.sees_curvature
        tolerance, most = (1e-3, 12) if sharp else (1e-5, 60)

        def note(point: Point) -> bool:
            return self.record(point, "cost" if point.steps else "easier")

        return descend(self.method(landscape), theta, tolerance, note, most).point.theta

    def finish(self, landscape: Landscape, theta: np.ndarray, share: float = 1) -> Found:
        """Minimise the real cost, within this share of the whole budget."""
        last = len(self.history) + share * self.budget

        def note(point: Point) -> bool:
            if self.best is None or point.value <= self.best.value:
                self.best = point
            return self.record(point) and len(self.history) < last

        if self.is_spent:
            raise OutOfIterations
        if not self._confirms and not self.method.sees_curvature:
            return descend(self.method(landscape), theta, self.tolerance, note)
        return minimise(landscape, self.method, theta, self.tolerance, note)

    def record(self, point: Point, stage: str = "cost") -> bool:
        return self.note(point.theta, Iteration(point.value, point.steps, stage))

    def note(self, theta: np.ndarray, iteration: Iteration) -> bool:
        self.latest = theta
        self.history.append(iteration)
        self.after_each()
        horizon = f" over {iteration.steps:,} steps" if iteration.steps else ""
        self.show(
            f"Tuning: iteration {len(self.history)}, {STAGES[iteration.stage]} "
            f"{iteration.cost:.9g}{horizon}. Ctrl-C keeps the best so far."
        )
        return not self.is_spent
