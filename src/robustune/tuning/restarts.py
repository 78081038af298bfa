"""Random starts after the given one, for the plans that have none of their own."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

import numpy as np

from robustune.problem.objective import Objective
from robustune.tuning.plans import Evidence, Plan
from robustune.tuning.run import Run, Verdict


def near(theta: np.ndarray, objective: Objective, random: np.random.Generator) -> np.ndarray:
    """Each entry keeps its sign and roughly its size, and zeros take the size of the rest."""
    size = (np.sqrt((theta**2).mean()) or 1.0) * 10 ** random.uniform(-1, 0.5)
    noise = random.normal(size=len(theta))
    moved = np.where(theta, theta * np.exp(0.5 * noise), size * noise)
    return np.clip(moved, objective.low, objective.high)


class Restarted:
    """The best answer meets the constraints, is stable, and then costs least."""

    def __init__(
        self, planned: Callable[[], Plan], objective: Objective, restarts: int, seed: int
    ) -> None:
        self.planned, self.plan, self.objective = planned, planned(), objective
        self.restarts, self.random = restarts, np.random.default_rng(seed)

    def tuned(self, run: Run, theta: np.ndarray) -> Verdict:
        best = self.plan.tuned(run, theta)
        lead = _rank(self.plan, run, best)
        run.incumbent = run.state | {"theta": best.theta}
        for i in range(self.restarts):
            if run.is_spent:
                break
            around = (0 * theta, best.theta, theta)[i % 3]
            start = near(around, self.objective, self.random)
            plan, run.state = self.planned(), {}
            with contextlib.suppress(ValueError):  # as when the cost is not defined there
                found = plan.tuned(run, start)
                if (rank := _rank(plan, run, found)) < lead:
                    self.plan, best, lead = plan, found, rank
                    run.incumbent = run.state | {"theta": best.theta}
        return best

    def is_quick(self, verdict: Verdict) -> bool:
        return self.plan.is_quick(verdict)

    def evidence(self, verdict: Verdict) -> Evidence:
        return self.plan.evidence(verdict)


def _rank(plan: Plan, run: Run, verdict: Verdict) -> tuple[Any, ...]:
    """A run that converged keeps its place against one that is better by mere rounding."""
    found = plan.evidence(verdict)
    cost = found.costs.sum() + run.penalty_at(verdict.theta)
    fails = bool(found.judged and not found.judged["report"].holds)
    unstable = found.stable is not None and not found.stable.all()
    return fails, unstable, cost * (1 - 1e-9 * np.sign(cost) * verdict.converged)
