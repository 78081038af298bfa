"""What a minimax search is asked for, in turn: stability, hard requirements, soft ones, and the cost."""

from __future__ import annotations

import math

import numpy as np

from robustune.algebra import jets
from robustune.problem import Problem
from robustune.problem.judging.judge import Rest
from robustune.problem.judging.report import Report
from robustune.problem.settling import Ending, settle
from robustune.requirements.requirement import Pieces
from robustune.tuning.derivatives import Derivatives
from robustune.tuning.minimax import Sample
from robustune.tuning.search import is_needle

_WALL = 1e-6  # how far inside stability a search stays, as a share of the usual rate of decay
_MOST_EXACT = 128  # parameters, for the cost's Hessian to give the first metric


class Stages:
    """Each of `stability`, `hard`, `soft` and `cost` samples one stage at θ."""

    def __init__(self, problem: Problem) -> None:
        self.problem, self.judge, self.plants = problem, problem._judge, len(problem.plants)
        demands = [demand.requirement for demand in self.judge.demands]
        self._is_hard = np.array([own.hard for own in demands], bool)
        self._is_equality = np.array([own.is_equality for own in demands], bool)
        self._least_margins = [1e-6 if own.tolerance < 1e-10 else -1e-10 for own in demands]
        self.has_soft = not self._is_hard.all()
        self.has_cost = problem.has_cost
        self.keeps_stable = bool(problem.requirements and self.judge.batches)
        forever = (
            self.has_cost
            and problem._route.steps is None
            and problem._route.objective.discount == 1
        )
        self._strict = self.judge.needs_stability | forever
        self.keeps_stable |= forever and bool(demands)
        self.begin()
        self._pace = self._cost_unit = self.run_unit = 0.0
        self.steps = problem._route.steps or 0  # of the latest cost

    def begin(self) -> None:
        self._unstable_by = 0.0
        self._margins = np.array([*self._least_margins, 1e-5])  # how far inside each limit it aims

    def tighten(self, report: Report, soft_too: bool) -> None:
        """Aim further inside what the grids took to be met, but is not."""
        stable = True if report.stable is None else report.stable
        failed = (report.applies & ~report.passed & stable).any(axis=1) & ~self._is_equality
        failed = np.append(failed & (self._is_hard | soft_too), not report.is_stable)
        between = np.append(report.figures.beyond, 0) * (not report.dt)  # the samples of the clock
        wider = np.maximum(3 * abs(self._margins), self._margins + 1.2 * between)
        self._margins[failed] = np.minimum(wider, 0.02)[failed]

    def shown(self, stage: str, value: float) -> float:
        """A stage's value as a growth rate, as the worst figure over its limit, or as the cost."""
        if stage == "stability":
            return float(value * self._unstable_by)
        return (math.exp(value) if value > 0 else 1 + value) * (
            self._cost_unit if stage == "cost" else 1
        )

    def fit(self, rest: Rest) -> None:
        """Take the scale of growth rates from a stable loop."""
        sizes, dt = abs(rest.poles[np.isfinite(rest.poles)]), self.judge.wiring.ports.dt
        self._pace = (
            0.1 * min(np.median(sizes) * (dt or 1), 1 if dt else np.inf) if len(sizes) else 0.1
        )
        if (slowest := float(bool(dt) - rest.growth.max())) > 0:
            self._pace = min(self._pace, 0.5 * slowest / _WALL)  # or the wall would pass this loop

    def stability(self, theta: np.ndarray) -> Sample | None:
        if not (found := self.judge.pieces(theta, only_growth=True)):
            return None
        growth, none = found
        self._unstable_by = self._unstable_by or max(
            growth.values.max(), 0.1 * abs(growth.values).mean(), 1e-6
        )
        return Sample(theta, growth._replace(jets=growth.jets / self._unstable_by), none, none)

    def _judged(self, theta: np.ndarray) -> tuple[Pieces, ...] | None:
        """The hard pieces, the soft ones, the limits that stability sets, and its walls."""
        if not self.judge.demands:
            return (Pieces.none(len(theta)),) * 4
        if not (found := self.judge.pieces(theta)):
            return None
        growth, asked = found
        growth = growth.taken(np.full(len(growth.owner), self.keeps_stable))
        growth = growth._replace(jets=jets.plus(growth.jets / self._pace, _WALL))
        strict, demand = self._strict[growth.owner % self.plants], asked.owner // self.plants
        asked.jets[0] += self._margins[demand]
        limits, hard = growth.taken(~strict), self._is_hard[demand]
        limits.jets[0] += self._margins[-1]
        return asked.taken(hard), asked.taken(~hard), limits, growth.taken(strict)

    def hard(self, theta: np.ndarray) -> Sample | None:
        if not (found := self._judged(theta)):
            return None
        hard, _, limits, walls = found
        equal = self._is_equality[hard.owner // self.plants]
        equal &= not equal.all()  # they would hide any room that the others have
        return Sample(
            theta,
            _compressed(hard.taken(~equal)),
            Pieces.joined([hard.taken(equal), limits]),
            walls,
        )

    def soft(self, theta: np.ndarray) -> Sample | None:
        if not (found := self._judged(theta)):
            return None
        hard, soft, limits, walls = found
        return Sample(theta, _compressed(soft), Pieces.joined([hard, limits]), walls)

    def cost(self, theta: np.ndarray) -> Sample | None:
        found = self._judged(theta)
        if not found or (found[3].values >= 0).any() or (costs := self._costs(theta)) is None:
            return None
        top, positive = costs[0].max(), self.judge.wiring.never_negative
        self._cost_unit = self._cost_unit or (abs(top) or 1.0) * (1e-12 if positive else 1)
        pieces = Pieces.of(jets.plus(costs / self._cost_unit, -1)[:, None], costs[0] > -math.inf)
        owners = np.full(len(pieces.owner), (len(self._is_hard) + 1) * self.plants)
        return Sample(
            theta, _compressed(pieces._replace(owner=owners)), Pieces.joined(found[:3]), found[3]
        )

    def runs(self, theta: np.ndarray) -> Sample | None:
        """Each run's cost as a share of the first worst, which is the same function at every θ."""
        if (costs := self._costs(theta)) is None:
            return None
        self.run_unit, none = self.run_unit or abs(costs[0].max()) or 1.0, Pieces.none(len(theta))
        return Sample(
            theta, Pieces.of(costs[:, None] / self.run_unit, costs[0] > -math.inf), none, none
        )

    def _costs(self, theta: np.ndarray) -> np.ndarray | None:
        """The jet of the sum, or of each run's."""
        route = self.problem._route
        if not route.steps and not route.quadratics:
            if (outcome := settle(route.objective, theta)).ending is not Ending.SETTLED:
                return None
            self.steps = outcome.steps
        values, slopes = route.slopes(theta, self.steps)
        costs = np.vstack([np.ravel(values), slopes.reshape(-1, len(theta)).T])
        return costs if np.isfinite(costs[1:]).all() and costs[0].max() < math.inf else None

    def curvature(self, derivatives: Derivatives, theta: np.ndarray) -> np.ndarray | None:
        """Of the summed cost, in the units of its stage."""
        problem = self.problem
        if len(theta) > _MOST_EXACT:
            return None
        if problem._route.quadratics:
            value, _, hessian = problem._route.quadratics.evaluate(theta, 2)
        else:
            value, _, hessian = derivatives.hessian(problem._route.objective, theta, self.steps)
        usable = np.isfinite(hessian).all() and hessian.diagonal().all()
        usable = usable and not is_needle(theta, value, hessian)
        return hessian / max(abs(value), self._cost_unit) if usable else None


def _compressed(pieces: Pieces) -> Pieces:
    """Shrunk together, so that a worst excess of x counts as log(1 + x) and far starts are tame."""
    top = pieces.values.max(initial=0)
    return pieces._replace(
        jets=jets.plus(jets.plus(pieces.jets, -top) / (1 + top), math.log1p(top))
    )
