"""The plant parameters within a box that hurt a policy most (§18)."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from robustune.analysis.posing import PolicyLike, has_own_costs, posed
from robustune.analysis.validation import validate
from robustune.plants import Plant
from robustune.plants.families import Source
from robustune.problem import Problem
from robustune.problem.judging.report import Report
from robustune.requirements import PoleDecay
from robustune.robustness.box import Box, Scores, highest, spread, together


@dataclass(frozen=True, eq=False)
class Worst:
    """The worst that a search found, which is no proof that nothing is worse."""

    plant: Plant
    values: dict[str, float]  #: its parameters
    cause: Any  #: "stability", a requirement, a constraint or "cost"
    plants: tuple[Plant, ...]  #: the worst for each of those, with `plant` first
    report: Report  #: on `plants`
    tried: int

    def __repr__(self) -> str:
        where = ", ".join(f"{name}={value:.6g}" for name, value in self.values.items())
        return f"The worst of {self.tried:,} plants has {where}, for {self.cause}.\n{self.report!r}"


def worst_plant(
    problem: Problem,
    source: Source,
    /,
    *,
    policy: PolicyLike | None = None,
    samples: int = 32,
    seed: int = 0,
    log: str | Iterable[str] = (),
    **ranges: tuple[float, float],
) -> Worst:
    """Search a box for the least stable loop, the worst figure of each requirement, and the highest cost.

    `source`, `log` and the ranges are as in `families.samples`. The policy is the problem's own unless
    one is given. Climbs begin from the best of the corners and of `samples` points between them.
    """
    trial, box = Trial(posed(problem, policy)), Box(source, ranges, log)
    points, scores, tried = trial.search(box, samples, seed)
    order = trial.by_gravity(scores)
    distinct = np.array(list(dict.fromkeys(map(tuple, points[order]))))
    plants = box.plants(distinct)
    report = validate(trial.on(plants))
    return Worst(
        plants[0], box.named(distinct[0]), trial.causes[order[0]], tuple(plants), report, tried
    )


class Trial:
    """What a problem asks of any plant, as figures: growth, each demand's excess, and the cost."""

    def __init__(self, problem: Problem) -> None:
        if has_own_costs(problem):
            raise ValueError(
                "The problem has a cost for each plant, so a new plant would have none. Give one "
                "cost for all."
            )
        self.problem, self.edge = problem, float(problem.plants[0].dt > 0)
        self._general = {
            kind: [own for own in getattr(problem, kind) if own.plants is None]
            for kind in ("requirements", "constraints")
        }
        self.demands = [
            own for each in self._general.values() for own in each if not getattr(own, "penalty", 0)
        ]
        if not (
            self.demands or problem.has_cost
        ):  # only stability is asked, but a problem needs more
            self._general["requirements"] = [PoleDecay(1e-9, hard=False)]
        self.causes = ["stability", *self.demands, "cost"]
        self.hard = np.array([True, *(own.hard for own in self.demands), False])
        # The highest figure that passes.
        limits = [np.nextafter(self.edge, -1), *(own.tolerance for own in self.demands), np.inf]
        self.limits = np.array(limits)

    def on(self, plants: Sequence[Plant]) -> Problem:
        weights = np.tile(typical_weights(self.problem), (len(plants), 1))
        return self.problem.but(plants=plants, weights=weights, **self._general)

    def figures(self, plants: Sequence[Plant]) -> np.ndarray:
        """A row for each plant. A figure that it lacks is -inf."""
        problem, rows = self.on(plants), np.full((len(self.causes), len(plants)), -np.inf)
        with np.errstate(all="ignore"):
            report = problem._judge.report(problem._judge.rest(problem.theta))
            rows[1:-1] = report.excess[: len(self.demands)]
            if report.stable is not None and report.growth is not None:
                rows[0] = np.where(report.stable, report.growth, report.growth.clip(self.edge))
            if problem.has_cost and (problem.steps or report.is_stable or problem._quadratics):
                rows[-1] = problem._plant_costs(problem.theta)
            elif problem.has_cost:  # loops on the edge would take very long to settle
                rows[-1] = self._costs_of_some(plants, rows[0] < self.edge)
        return np.where(np.isnan(rows), np.inf, rows).T

    def _costs_of_some(self, plants: Sequence[Plant], stable: np.ndarray) -> np.ndarray:
        if self.problem._given["discount"] < 1:
            return self.on(plants)._plant_costs(self.problem.theta)
        return np.where(stable, -np.inf, np.inf)

    def search(self, box: Box, samples: int, seed: int) -> tuple[np.ndarray, np.ndarray, int]:
        """For each figure, the worst point and its score; and how many plants were tried."""
        scores, first = Scores(box, self.figures), spread(len(box.names), samples, seed)
        summits = scores.run(together([highest(first, i) for i in range(len(self.causes))]))
        points, heights = map(np.array, zip(*summits, strict=True))
        points[heights == np.inf] = (
            points[0] if heights[0] >= self.edge else points[heights == np.inf]
        )
        return points, heights, len(scores.known)

    def by_gravity(self, scores: np.ndarray) -> list[int]:
        """Instability, failures (hard ones first), the cost, and then what comes nearest to failing."""

        def gravity(i: int) -> tuple[Any, ...]:
            fails, is_demand = scores[i] > self.limits[i], 0 < i < len(scores) - 1
            if fails:
                return 2, self.hard[i], not is_demand, scores[i]
            return int(self.causes[i] == "cost"), is_demand, scores[i]

        return sorted(np.flatnonzero(scores > -np.inf).tolist(), key=gravity, reverse=True)


def typical_weights(problem: Problem) -> np.ndarray:
    """For a plant that joins the problem: each scenario's mean weight."""
    given, count = problem._given["weights"], len(problem.scenarios or problem._given["starts"])
    return np.ones(count) if given is None else given.mean(axis=0)
