"""The plant parameters within a box that hurt a policy most (§18)."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from robustune.analysis.posing import PolicyLike, has_own_costs, posed
from robustune.analysis.validation import validate
from robustune.describing.inputs import counted
from robustune.plants import Plant
from robustune.plants.families import Source
from robustune.problem import Problem
from robustune.problem.apportioning import plant_costs
from robustune.problem.judging.report import Report
from robustune.requirements import PoleDecay
from robustune.robustness.box import Box, Scores, highest, spread, together
from robustune.tuning.progress import Progress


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
        return f"The worst of {counted(self.tried, 'plant')} has {where}, for {self.cause}.\n{self.report!r}"


def worst_plant(
    problem: Problem,
    source: Source,
    /,
    *,
    policy: PolicyLike | None = None,
    samples: int = 32,
    seed: int = 0,
    log: str | Iterable[str] = (),
    progress: bool = True,
    **ranges: tuple[float, float],
) -> Worst:
    """Search a box for the least stable loop, the worst figure of each requirement, and the highest cost.

    `source`, `log` and the ranges are as in `families.samples`. The policy is the problem's own unless
    one is given. Climbs begin from the best of the corners and of `samples` points between them.
    `progress` is as in `tune`.
    """
    trial, box = Trial(posed(problem, policy)), Box("worst_plant", source, ranges, log)
    with Progress(progress) as line:
        points, scores, tried = trial.search(box, samples, seed, line.show)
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
        dt = self.problem.plants[0].dt
        if other := next((p for p in plants if not math.isclose(p.dt, dt, rel_tol=1e-9)), None):
            raise ValueError(
                f"The box gives a plant with dt={other.dt:g}, but the problem's have dt={dt:g}. They must "
                "agree: use plant.sampled(dt) if it is continuous."
            )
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
            if problem.has_cost and (
                problem._route.steps or report.is_stable or problem._route.quadratics
            ):
                rows[-1] = plant_costs(problem, problem.theta)
            elif problem.has_cost:  # loops on the edge would take very long to settle
                rows[-1] = self._costs_of_some(plants, rows[0] < self.edge)
        return np.where(np.isnan(rows), np.inf, rows).T

    def _costs_of_some(self, plants: Sequence[Plant], stable: np.ndarray) -> np.ndarray:
        if self.problem._given["discount"] < 1:
            return plant_costs(self.on(plants), self.problem.theta)
        return np.where(stable, -np.inf, np.inf)

    def search(
        self, box: Box, samples: int, seed: int, show: Callable[[str], None], bars: Any = np.inf
    ) -> tuple[np.ndarray, np.ndarray, int]:
        """For each figure, the worst point and its score; and how many plants were tried.

        It does not climb if figures are past their `bars` already, and each of those is worst at a corner.
        """

        def figures(plants: list[Plant]) -> np.ndarray:
            show(f"Searching the box: {len(scores.known):,} plants tried")
            return self.figures(plants)

        scores, first = Scores(box, figures), spread(len(box.names), samples, seed)
        points, heights = first[scores(first).argmax(axis=0)], scores(first).max(axis=0)
        if not (past := heights > bars).any() or (points[past] % 1).any():
            summits = scores.run(together([highest(first, i) for i in range(len(self.causes))]))
            points, heights = map(np.array, zip(*summits, strict=True))
        points[heights == np.inf] = (
            points[0] if heights[0] >= self.edge else points[heights == np.inf]
        )
        return points, heights, len(scores.known)

    def bars(self, tolerance: float) -> np.ndarray:
        """The figures past which a plant is worse than all the problem's own."""
        own = self.figures(self.problem.plants).max(axis=0)
        soft = ~self.hard & (np.arange(len(own)) < len(own) - 1)
        bars = self.limits.copy()
        # Only the worst soft figure is minimised, and beside a cost only until it is met.
        if (level := own[soft].max(initial=-1e9)) > 0 or not self.problem.has_cost:
            bars[soft] = level + tolerance * (1 + abs(level))
        if np.isfinite(own[-1]):
            bars[-1] = own[-1] + tolerance * abs(own[-1])
        if own[0] > bars[0]:
            bars[0] = own[0] + tolerance * abs(own[0] - self.edge)
        return bars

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
