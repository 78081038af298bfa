"""The plan for a continuous cost: search with one fineness of step, then check it at the answer."""

from __future__ import annotations

import functools
import math

import numpy as np

from robustune.integration import Fault
from robustune.problem.continuous.flow import GUARD
from robustune.problem.continuous.integrator import SEARCHING, TICKS
from robustune.problem.objective import Objective
from robustune.tuning.plans import ByRollouts, Evidence
from robustune.tuning.run import Run, Verdict


class ByIntegration(ByRollouts):
    def __init__(self, objective: Objective, steps: int | None) -> None:
        super().__init__(objective, steps)
        assert objective.wiring.integrator
        self.integrator = objective.wiring.integrator

    def tuned(self, run: Run, theta: np.ndarray) -> Verdict:
        integrator, objective = self.integrator, self.objective
        run.tolerance = max(run.tolerance, integrator.roughness)
        integrator.level, integrator.failure = SEARCHING, None
        objective.rollouts(theta, self.steps or TICKS)
        if (failure := integrator.failure) and failure.reason.startswith("At t=0 "):
            raise ValueError(f"{failure.reason}.")
        while True:
            integrator.stiffened()
            integrator.failure, level = None, integrator.level
            verdict = super().tuned(run, theta)
            failure, theta = integrator.failure, verdict.theta
            if not verdict.converged and not run.is_spent and integrator.stiffened():
                continue
            if not verdict.converged and failure and failure.fault is not Fault.DIVERGED:
                verdict = verdict._replace(status=f"{verdict.status}. {failure.reason}")
            if not verdict.steps or objective.rollouts(theta, verdict.steps).value == math.inf:
                return verdict
            try:
                self._check(run, theta, verdict.steps, level)
            except ValueError as error:
                integrator.level = level
                return verdict._replace(converged=False, status=f"not converged. {error}"[:-1])
            if integrator.level == level or not verdict.converged:
                return verdict
            run.best = None

    def _check(self, run: Run, theta: np.ndarray, steps: int, level: int) -> None:
        integrator, objective = self.integrator, self.objective
        gradient = functools.partial(run.derivatives.gradient, objective, theta, steps)
        found = integrator.accurate(gradient, theta, level)
        integrator.require_derivatives(lambda at, _: objective.rollouts(at, steps), theta, found)

    def evidence(self, verdict: Verdict) -> Evidence:
        found, integrator = super().evidence(verdict), self.integrator
        late = integrator.final_times >= (integrator.duration or math.inf)
        if integrator.until != GUARD or not late.any():
            return found
        name = integrator.wiring.names[late.any(axis=1).argmax()]
        remark = f"; a run of {name} does not reach `until` within the duration"
        return found._replace(remark=found.remark + remark)
