"""The plans for problems that ask for more than a least sum, and whose evidence is a report."""

from __future__ import annotations

import dataclasses

import numpy as np

from robustune.problem import Problem
from robustune.problem.apportioning import plant_costs
from robustune.problem.judging.report import Report
from robustune.tuning.crowds import MANY, Crowd
from robustune.tuning.goals import Goals
from robustune.tuning.multipliers import Multipliers
from robustune.tuning.plans import ByRollouts, Evidence, Plan
from robustune.tuning.run import OutOfIterations, Run, Verdict
from robustune.tuning.search import Stop


class ByGoals:
    """`summed` minimises the sum of the cost, if there is one, which gives a first start."""

    def __init__(
        self, problem: Problem, summed: Plan | None, restarts: int | None, seed: int
    ) -> None:
        self.problem, self.summed, self.restarts, self.seed = problem, summed, restarts, seed
        self.goals: Goals | None = None

    def tuned(self, run: Run, theta: np.ndarray) -> Verdict:
        kind = Crowd if len(self.problem.plants) > MANY and not self.summed else Goals
        self.goals = goals = kind(self.problem, run, self.restarts, self.seed)
        run.leader, firsts = lambda: goals.best.theta if goals.best else run.latest, [theta]
        if goals.judge.responses.demands:
            _ = goals.judge.responses.rows  # which may find that no scenario suits one
        if self.summed and not run.state.get("summed"):
            run.derivatives.by_run = self.problem.combine == "worst"
            with run.for_a_start():
                firsts = [self.summed.tuned(run, theta).theta, *[theta] * bool(goals.judge.demands)]
            run.state["summed"] = not run.is_spent
        return goals.verdict(goals.tuned(firsts))

    def is_quick(self, verdict: Verdict) -> bool:
        return bool(self.goals and self.goals.best) and (
            not self.summed or self.summed.is_quick(verdict)
        )

    def evidence(self, verdict: Verdict) -> Evidence:
        best = self.goals and self.goals.best
        assert self.goals and best and best.report is not None
        problem, report, remark = self.problem, best.report, ""
        if self.summed:
            report = dataclasses.replace(report, costs=plant_costs(problem, verdict.theta))
            if not self.goals.stages.keeps_stable and not report.is_stable:
                remark = self.summed.evidence(verdict._replace(steps=best.steps)).remark
        costs = np.full(len(problem.plants), np.nan) if report.costs is None else report.costs
        return _with(
            Evidence(costs, report.stable, report.growth, remark), report, binding=best.binding
        )


class ByMultipliers(ByRollouts):
    def __init__(self, problem: Problem) -> None:
        super().__init__(problem._route.objective, problem._route.steps)
        self.problem, self.judge, self.multipliers = problem, problem._judge, Multipliers(problem)
        self._reports: dict[bytes, Report] = {}

    def _judged(self, theta: np.ndarray) -> Report:
        if (key := theta.tobytes()) not in self._reports:
            self._reports = {key: self.judge.report(self.judge.rest(theta))}
        return self._reports[key]

    def tuned(self, run: Run, theta: np.ndarray) -> Verdict:
        judge, run.leader = self.judge, lambda: run.latest
        try:
            verdict = self.multipliers.tuned(run, theta)
        except OutOfIterations:
            verdict = Verdict(run.latest, self.multipliers.steps, False, Stop.BUDGET.value)
        if not (failures := self._judged(verdict.theta).failures):
            return verdict
        worst = failures[0]
        name = next(d.name for d in judge.demands if d.requirement is worst.requirement)
        status = (
            f"not converged: no policy was found{' within the iteration limit' * run.is_spent} that meets "
            f"every constraint. {name} is missed by {worst.value:.4g} on {judge.labels[worst.plant]}"
        )
        return verdict._replace(converged=False, status=status)

    def evidence(self, verdict: Verdict) -> Evidence:
        plain, report = super().evidence(verdict), self._judged(verdict.theta)
        found = iter(self.multipliers.each())
        each = tuple(None if own.penalty else next(found) for own in self.problem.constraints)
        return _with(plain, dataclasses.replace(report, costs=plain.costs), multipliers=each)


def _with(evidence: Evidence, report: Report, **more: object) -> Evidence:
    return evidence._replace(
        judged={"report": report, "met": report.met, **more} if report.requirements else None
    )
