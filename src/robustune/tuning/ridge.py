"""Most of the way to the least worst run, by steps that may raise the worst for a while.

Runs that tie make a curved ridge. A step along it lifts some run above the others, so a search that
demands a lower worst each time can only creep. Here a run's excess counts by its multiplier alone,
as in Powell's merit function.
"""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from robustune.tuning.minimax import Minimax, Sample, Step


class Ridge(Minimax):
    """Its samples have the same pieces at every θ, and no limits."""

    def lowest(self, here: Sample, tolerance: float, go_on: Callable[[Sample], bool]) -> Sample:
        """The best point that it passed. It gives no verdict."""
        self.metric, self._prices, best = self._first_metric(here), 0 * here.objective.values, here
        idle = 0
        while idle < 30 + min(len(here.theta), 100):
            step = self._step(here, np.zeros(len(here.theta)), here)
            if not step or step.gain <= tolerance or not (there := self._along(here, step)):
                break
            idle = 0 if there.value < best.value - 10 * tolerance else idle + 1
            here, best = there, min(best, there, key=lambda x: x.value)
            if not go_on(best):
                break
        return best

    def _merit(self, at: Sample) -> float:
        """The least, over t, of t + Σ price × (value - t)₊."""
        order = np.argsort(-at.objective.values)
        shares = np.diff(np.minimum(self._prices[order].cumsum(), 1), prepend=0)
        return float(shares @ at.objective.values[order])

    def _along(self, here: Sample, step: Step) -> Sample | None:
        assert self.metric is not None
        (active, multipliers), prices = step.active[0], 0 * self._prices
        prices[here.objective.nearest(active)] = multipliers / multipliers.sum()
        self._prices = np.maximum(prices, (prices + self._prices) / 2)
        merit, share = self._merit(here), 1.0
        promise = merit - (here.value - step.gain)
        while share > 1e-6 and promise > 0:
            trial = self.sample(here.theta + share * self.metric @ step.z)
            rise = self._merit(trial) - merit if trial else math.inf
            if trial and rise <= -0.1 * share * promise:
                s, y = share * step.z, self._bend(here, trial, step)
                if not self.step and s @ y > s @ s:  # the first step shows the scale of all
                    shrink = math.sqrt(s @ s / (s @ y))
                    self.metric, s, y = shrink * self.metric, s / shrink, shrink * y
                self.step = step
                self._learn(s, y, most_across=math.inf)
                return trial
            share *= max(0.1, share * promise / (2 * (rise + share * promise)))
        return None
