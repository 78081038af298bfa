"""From any start to a minimum of the average cost under noise."""

from __future__ import annotations

import math

import numpy as np

from robustune.problem.expectation import LEAST_STEPS, Averages
from robustune.problem.settling import loops_at
from robustune.tuning.derivatives import Derivatives
from robustune.tuning.finite import finite
from robustune.tuning.landscape import Landscape
from robustune.tuning.plans import ByRollouts, Evidence
from robustune.tuning.run import OutOfIterations, Run, Verdict
from robustune.tuning.search import Found, Stop

_ON_THE_EDGE = (
    "not converged: the lowest average lies on the edge of stability, in a mode that the cost barely "
    "sees. An integral gain that tends to 0 does this: fix it at 0, or bound it away"
)


class ByAverage(ByRollouts):
    """The length of the run is fixed while the search goes, and checked when it ends."""

    def __init__(self, averages: Averages) -> None:
        super().__init__(averages.objective, LEAST_STEPS)
        self.averages = averages

    def tuned(self, run: Run, theta: np.ndarray) -> Verdict:
        averages, status = (
            self.averages,
            "not converged: the average depends on how long the run is",
        )
        try:
            for steps in (LEAST_STEPS, 16 * LEAST_STEPS):
                if not self._is_finite(theta):
                    theta, run.best = finite(run, averages.objective, theta, steps).theta, None
            shortest = 0
            for _ in range(16):
                if not self._is_finite(theta):
                    status = (
                        "not converged: no policy was found that holds every plant under this noise"
                    )
                    break
                steps, run.best = max(averages.steps(theta), shortest), None
                begun = len(run.history)
                found = run.finish(_Window(averages, steps, run.derivatives), theta, 1 / 8)
                run.history[begun:] = [each._replace(steps=0) for each in run.history[begun:]]
                theta, needed = found.point.theta, averages.steps(found.point.theta)
                if found.stop is not Stop.BUDGET and (
                    needed == steps or needed < steps == shortest
                ):
                    return self._verdict(found)
                shortest = needed if needed > steps else shortest
        except OutOfIterations:
            theta, status = run.latest, "not converged: the iteration limit was reached"
        return Verdict(theta, averages.steps(theta), False, status)

    def _verdict(self, found: Found) -> Verdict:
        loops = loops_at(self.objective, found.point.theta, LEAST_STEPS)
        if found.stop.converged or loops.steps_to_scale(math.e) < 1e4:
            return Verdict.on(found)
        return Verdict.on(found)._replace(status=_ON_THE_EDGE)

    def _is_finite(self, theta: np.ndarray) -> bool:
        steps = self.averages.steps(theta)
        return bool(steps) and self.averages.over(steps).rollouts(theta, steps).value < math.inf

    def evidence(self, verdict: Verdict) -> Evidence:
        steps = self.averages.steps(verdict.theta)
        return ByRollouts(self.averages.over(steps), steps).evidence(verdict._replace(steps=steps))


class _Window(Landscape):
    """A run much shorter than a loop needs would hide its slowest mode, so such loops are refused."""

    def __init__(self, averages: Averages, steps: int, derivatives: Derivatives) -> None:
        super().__init__(averages.over(steps), steps, derivatives)
        self.averages = averages

    def value(self, theta: np.ndarray, bound: float = math.inf) -> float:
        value = super().value(theta, bound)
        fits = value < math.inf and 0 < self.averages.steps(theta) <= 2 * self.steps
        return value if fits else math.inf
