"""For each kind of problem: how it is tuned, and the evidence that comes back with the answer."""

from __future__ import annotations

import math
import time
from typing import Any, NamedTuple, Protocol

import numpy as np

from robustune.algebra.feedback import Closed
from robustune.problem.objective import Objective
from robustune.problem.quadratic import Quadratics
from robustune.problem.settling import Ending, instability, loops_at, settle
from robustune.tuning.finite import finite
from robustune.tuning.infinite import infinite
from robustune.tuning.quadratic import quadratic
from robustune.tuning.run import OutOfIterations, Run, Verdict


class Evidence(NamedTuple):
    """For each plant. `growth` is the spectral radius, or the largest real part of a pole."""

    costs: np.ndarray
    stable: np.ndarray | None = None
    growth: np.ndarray | None = None
    remark: str = ""
    judged: dict[str, Any] | None = None  # more fields of the result


class Plan(Protocol):
    def tuned(self, run: Run, theta: np.ndarray) -> Verdict: ...

    def is_quick(self, verdict: Verdict) -> bool:
        """Whether Ctrl-C can wait for the evidence."""

    def evidence(self, verdict: Verdict) -> Evidence: ...


class ByRollouts:
    def __init__(self, objective: Objective, steps: int | None) -> None:
        self.objective, self.steps = objective, steps
        self._seconds_a_step = math.inf  # of the evidence, once compiled

    def tuned(self, run: Run, theta: np.ndarray) -> Verdict:
        objective, steps = self.objective, self.steps
        self.evidence(Verdict(theta, 1, False, ""))
        begun = time.perf_counter()
        self.evidence(Verdict(theta, steps or 1024, False, ""))
        self._seconds_a_step = (time.perf_counter() - begun) / (steps or 1024)
        try:
            return (
                finite(run, objective, theta, steps) if steps else infinite(run, objective, theta)
            )
        except OutOfIterations:
            if steps is None:
                outcome = settle(objective, run.latest)
                steps = outcome.steps if outcome.ending is Ending.SETTLED else 0
            return Verdict(
                run.latest, steps, False, "not converged: the iteration limit was reached"
            )

    def is_quick(self, verdict: Verdict) -> bool:
        return self._seconds_a_step * max(verdict.steps, self.steps or 1024) < 0.3

    def evidence(self, verdict: Verdict) -> Evidence:
        objective, costs = self.objective, np.full(len(self.objective.weights), math.inf)
        if verdict.steps:
            runs = objective.rollouts(verdict.theta, verdict.steps).costs
            costs = (objective.weights * runs).sum(axis=1)
            costs[~np.isfinite(costs)] = math.inf
        return with_stability(objective, verdict, costs)


def with_stability(objective: Objective, verdict: Verdict, costs: np.ndarray) -> Evidence:
    if not objective.wiring.time_invariant:
        return Evidence(costs)
    loops = loops_at(objective, verdict.theta, verdict.steps or 1024)
    if loops.stable.all() or not verdict.steps:
        return Evidence(costs, loops.stable, loops.growth)
    fault = instability(loops.growth.max(), not objective.wiring.ports.dt)
    remark = _blame(objective.wiring.names, loops.stable, loops.growth, fault)
    if verdict.converged and 1 + 1e-7 < loops.radii.max() < math.inf:
        remark += _DISCOUNTED if objective.discount < 1 else _TOO_SHORT
    return Evidence(costs, loops.stable, loops.growth, remark)


class ByLyapunov:
    def __init__(self, quadratics: Quadratics, restarts: int, seed: int) -> None:
        self.quadratics, self.restarts, self.seed = quadratics, restarts, seed

    def tuned(self, run: Run, theta: np.ndarray) -> Verdict:
        return quadratic(run, self.quadratics, theta, self.restarts, self.seed)

    def is_quick(self, verdict: Verdict) -> bool:
        return sum((len(r.A) + 50) ** 3 for r in self.quadratics.regulators) < 1e8

    def evidence(self, verdict: Verdict) -> Evidence:
        quadratics = self.quadratics
        costs = np.array([loop.value for loop in quadratics.closed(verdict.theta)])
        loops = [Closed(r, quadratics.gain(verdict.theta)).loop for r in quadratics.undamped]
        stable, growth = np.array([[loop.stable, loop.growth] for loop in loops]).T
        if stable.all():
            return Evidence(costs, stable > 0, growth)
        fault = instability(growth.max(), not quadratics.discrete)
        remark = _blame(quadratics.names, stable > 0, growth, fault)
        return Evidence(costs, stable > 0, growth, remark + _DISCOUNTED * verdict.converged)


_DISCOUNTED = ". The discount hides that: try one nearer 1"
_TOO_SHORT = ". The duration is too short to show that, or no start excites it: try duration=None"


def _blame(names: list[str], stable: np.ndarray, growth: np.ndarray, fault: str) -> str:
    others = int((~stable).sum()) - 1
    return f"; the loop on {names[int(growth.argmax())]}{f' (and {others} more)' * bool(others)} {fault}"
