"""The plans for problems that ask for more than a least sum, and whose evidence is a report."""

from __future__ import annotations

import dataclasses

import numpy as np

from robustune.problem import Problem
from robustune.problem.judging.report import Report
from robustune.tuning.crowds import MANY, Crowd
from robustune.tuning.goals import Goals
from robustune.tuning.multipliers import Multipliers
from robustune.tuning.plans import ByRollouts, Evidence, Plan
from robustune.tuning.run import OutOfIterations, Run, Verdict


class ByGoals:
    """`summed` minimises the sum of the cost, if there is one, which gives a first start."""

    def __init__(
        self, problem: Problem, summed: Plan | None, restarts: int | None, seed: int
    ) -> None:
        self.problem, self.summed, self.restarts, self.seed = problem, summed, restarts, seed
        self.goals: Goals | None = None

    def tuned(self, run: Run, theta: np.ndarray) -> Verdict:
        kind = Crowd if len(self.problem.plants) > MANY and not self.summed else Goals
        self.goals, firsts = kind(self.problem, run, self.restarts, self.seed), [theta]
        if self.problem._judge.responses.demands:
            _ = self.problem._judge.responses.rows  # which may find that no scenario suits one
        if self.summed:
            whole, run.budget = run.budget, min(run.budget // 2 or 1, run.method.most_iterations)
            firsts = [self.summed.tuned(run, theta).theta, *[theta] * bool(self.problem._demands)]
            run.budget, run.best = whole, None
        return self.goals.verdict(self.goals.tuned(firsts))

    def best_so_far(self, run: Run) -> np.ndarray:
        return self.goals.best.theta if self.goals and self.goals.best else run.latest

    def is_quick(self, verdict: Verdict) -> bool:
        return bool(self.goals and self.goals.best) and (
            not self.summed or self.summed.is_quick(verdict)
        )

    def evidence(self, verdict: Verdict) -> Evidence:
        best = self.goals and self.goals.best
        assert self.goals and best and best.report
        problem, report, remark = self.problem, best.report, ""
        if self.summed:
            report = dataclasses.replace(report, costs=problem._plant_costs(verdict.theta))
            if not self.goals.stages.keeps_stable:
                remark = self.summed.evidence(verdict._replace(steps=best.steps)).remark
        costs = np.full(len(problem.plants), np.nan) if report.costs is None else report.costs
        return _with(
            Evidence(costs, report.stable, report.growth, remark), report, binding=best.binding
        )


class ByMultipliers(ByRollouts):
    def __init__(self, problem: Problem) -> None:
        super().__init__(problem._objective, problem.steps)
        self.problem, self.multipliers = problem, Multipliers(problem)

    def tuned(self, run: Run, theta: np.ndarray) -> Verdict:
        try:
            verdict = self.multipliers.tuned(run, theta)
        except OutOfIterations:
            status = "not converged: the iteration limit was reached"
            verdict = Verdict(run.latest, self.multipliers.steps, False, status)
        judge = self.problem._judge
        if not (failures := judge.report(judge.rest(verdict.theta)).failures):
            return verdict
        worst = failures[0]
        name = next(d.name for d in judge.demands if d.requirement is worst.requirement)
        status = (
            f"not converged: no policy was found{' within the iteration limit' * run.is_spent} that meets "
            f"every constraint. {name} is missed by {worst.value:.4g} on {judge.labels[worst.plant]}"
        )
        return verdict._replace(converged=False, status=status)

    def best_so_far(self, run: Run) -> np.ndarray:
        return run.latest

    def evidence(self, verdict: Verdict) -> Evidence:
        plain, judge = super().evidence(verdict), self.problem._judge
        report = dataclasses.replace(judge.report(judge.rest(verdict.theta)), costs=plain.costs)
        found = iter(self.multipliers.each())
        each = tuple(None if own.penalty else next(found) for own in self.problem.constraints)
        return _with(plain, report, multipliers=each)


def _with(evidence: Evidence, report: Report, **more: object) -> Evidence:
    return evidence._replace(
        judged={"report": report, "met": report.met, **more} if report.requirements else None
    )
