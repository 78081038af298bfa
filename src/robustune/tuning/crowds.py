"""Requirements on many plants: tune on the few that matter, check on all, and add any that do worse."""

from __future__ import annotations

import numpy as np

from robustune.problem.judging.report import Report
from robustune.tuning.goals import Candidate, Goals
from robustune.tuning.result import Binding

MANY = 16


class Crowd(Goals):
    """For a problem with no cost, to which a plant that meets everything with room adds nothing."""

    def tuned(self, firsts: list[np.ndarray]) -> Candidate:
        [theta], demands = firsts, self.judge.demands
        few = set(np.linspace(0, len(self.problem.plants) - 1, 8).astype(int).tolist())
        few |= {int(demand.plants.argmax()) for demand in demands}
        while True:
            chosen = sorted(few)
            found = self._among(chosen, theta)
            theta, report = found.theta, self.judge.report(self.judge.rest(found.theta))
            self.best = found._replace(report=report)
            worse = self._worse(report, chosen) - few
            if any(self._flaws(found)) or not worse or self.run.is_spent:
                return self.best
            few |= worse

    def _among(self, chosen: list[int], theta: np.ndarray) -> Candidate:
        problem, demands = self.problem, self.judge.demands
        asked = [d.requirement._on(np.flatnonzero(d.plants[chosen])) for d in demands]
        count = len(problem.requirements)
        fewer = problem.but(
            plants=[problem.plants[i] for i in chosen],
            requirements=asked[:count],
            constraints=asked[count:],
            weights=None,
        )
        for restarts in (
            (0, self.restarts) if self.best and self.restarts != 0 else (self.restarts,)
        ):
            goals = Goals(fewer, self.run, restarts, int(self.random.integers(2**32)))
            if not any(self._flaws(found := goals.tuned([theta]))) or self.run.is_spent:
                break
        given = {id(own): demand.requirement for own, demand in zip(asked, demands, strict=True)}
        return found._replace(
            binding=tuple(Binding(given.get(id(own), own), chosen[i]) for own, i in found.binding)
        )

    def _worse(self, report: Report, chosen: list[int]) -> set[int]:
        """For each requirement, the three worst plants that fail it or raise the worst soft figure."""
        soft = np.array([not own.hard for own in report.requirements])[:, None]
        level = report.excess[soft[:, 0]][:, chosen].max(initial=-np.inf)
        worse = np.where(soft, report.excess > level + 1e-4, report.applies & ~report.passed)
        rows = list(zip(worse, report.excess, strict=True))
        if self.stages.keeps_stable and report.stable is not None:
            rows.append((~report.stable, report.growth))
        ranked = (np.flatnonzero(bad)[np.argsort(-score[bad])] for bad, score in rows)
        return {i for plants in ranked for i in plants[:3].tolist()}
