"""The least worst of many smooth pieces, under constraints, by sequential quadratic programming.

Every piece is in the model of each step, so the search runs along a ridge where several are
equally bad, and does not zigzag across it (§18). Curvature comes from damped BFGS.
"""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from robustune.requirements.requirement import Pieces
from robustune.tuning import subproblem
from robustune.tuning.search import Stop

FEASIBLE = 1e-9


class Sample(NamedTuple):
    theta: np.ndarray
    objective: Pieces
    limits: Pieces  # to be at most 0 in the end
    walls: Pieces  # to be below 0 at every step

    @property
    def value(self) -> float:
        return float(self.objective.values.max(initial=-math.inf))

    @property
    def violation(self) -> float:
        return float(self.limits.values.max(initial=0))


class Step(NamedTuple):
    z: np.ndarray
    gain: float  # what the model promises of the objective
    relief: float  # and of the violation
    active: tuple[tuple[Pieces, np.ndarray], ...]  # of each of the three kinds, with multipliers


class Minimax:
    """`sample` gives None where θ is not acceptable. A step is `metric @ z`, and costs ½ |z|²."""

    def __init__(
        self, sample: Callable[[np.ndarray], Sample | None], low: np.ndarray, high: np.ndarray
    ) -> None:
        self._sample, self.low, self.high = sample, low, high
        self.metric: np.ndarray | None = None
        self.curvature: Callable[[np.ndarray], np.ndarray | None] = lambda _: None
        self.penalty = 0.0  # of the violation, in the merit of a point
        self.step: Step | None = None  # the latest
        self._cuts: deque[Sample] = deque(maxlen=min(len(low) + 2, 30))

    def sample(self, theta: np.ndarray) -> Sample | None:
        found = (
            self._sample(np.clip(theta, self.low, self.high)) if np.isfinite(theta).all() else None
        )
        return found if found and not (found.walls.values >= 0).any() else None

    def run(
        self,
        here: Sample,
        goal: float,
        tolerance: float,
        most: int,
        go_on: Callable[[Sample], bool],
    ) -> tuple[Sample, Stop]:
        """It has converged only when a model made afresh finds no more than `tolerance` to gain."""
        self._cuts.clear()
        recent: deque[Sample] = deque(maxlen=15 + min(len(here.theta), 30))
        afresh_at, nulls, stop = math.inf, 0, Stop.BUDGET
        while most > 0:
            if here.value <= goal and here.violation <= FEASIBLE:
                return here, Stop.MINIMUM
            if self.metric is None:
                self.metric = self._first_metric(here)
            self.step = step = self._step(here, np.zeros(len(here.theta)), self._with_cuts(here))
            if step:
                need = 1.5 * step.active[1][1].sum()
                self.penalty = max(need, (self.penalty + need) / 2, 1e-6)
            rests = step and abs(step.gain) <= tolerance and here.violation <= FEASIBLE
            there = self._along(here, step) if step and not rests else None
            if there:
                here, nulls, most = there, 0, most - 1
                recent.append(here)
                if not go_on(here):
                    break
                if (
                    len(recent) < (recent.maxlen or 0)
                    or self._merit(recent[0]) > self._merit(here) + 10 * tolerance
                ):
                    continue
            elif step and not rests and (nulls := nulls + 1) <= 3 + (self._cuts.maxlen or 0):
                continue
            if self._merit(here) > afresh_at - 30 * tolerance:
                stop = Stop.MINIMUM if rests else Stop.STALLED
                break
            afresh_at, self.metric, nulls = self._merit(here), None, 0
            recent.clear()
        return self._restored(here), stop

    def _merit(self, at: Sample) -> float:
        return at.value + self.penalty * at.violation

    def _first_metric(self, here: Sample) -> np.ndarray:
        """Unless the curvature is known, a unit step changes the leading pieces by about one."""
        hessian = self.curvature(here.theta)
        if hessian is None:
            hessian = np.zeros((len(here.theta),) * 2)
            for pieces, top in ((here.objective, here.value), (here.limits, here.violation)):
                weights = np.exp(3 * (pieces.values - top))
                hessian += (pieces.jets[1:] * weights) @ pieces.slopes / max(weights.sum(), 1)
            hessian += np.diag(
                1e-2 * hessian.diagonal() + 1e-4 / (here.theta**2 + (here.theta**2).mean() + 1e-4)
            )
        scales = np.sqrt(abs(hessian.diagonal()))
        scales = np.where(scales > 0, scales, scales.max() or 1)
        sizes, directions = np.linalg.eigh(hessian / np.outer(scales, scales))
        return directions / np.sqrt(abs(sizes) + 1e-9) / scales[:, None]

    def _with_cuts(self, here: Sample) -> Sample:
        """With the tangents from rejected trials, which reveal kinks. The farther, the lower they lie."""
        kinds = [[here.objective], [here.limits]]
        for trial in self._cuts:
            move = here.theta - trial.theta
            for kind, pieces, top in zip(
                kinds, trial[1:], (here.value, here.violation), strict=False
            ):
                lift = move @ pieces.jets[1:]
                lowered = top - np.maximum(abs(top - pieces.values - lift), 0.1 * abs(lift))
                kind.append(pieces._replace(jets=np.vstack([lowered, pieces.jets[1:]])))
        return (
            here._replace(objective=Pieces.joined(kinds[0]), limits=Pieces.joined(kinds[1]))
            if self._cuts
            else here
        )

    def _step(
        self, here: Sample, taken: np.ndarray, model: Sample, only_limits: bool = False
    ) -> Step | None:
        """From here, by a model that was made `taken` away."""
        M = self.metric
        assert M is not None
        objective = Pieces.none(len(M)) if only_limits else model.objective
        low, high = np.isfinite(self.low), np.isfinite(self.high)
        A, C = (
            objective.slopes @ M,
            np.vstack([model.limits.slopes @ M, model.walls.slopes @ M, -M[low], M[high]]),
        )
        sides = [
            0.9 * model.walls.values,
            (self.low - model.theta)[low],
            (model.theta - self.high)[high],
        ]
        f, c = (
            objective.values - A @ taken,
            np.concatenate([model.limits.values, *sides]) - C @ taken,
        )
        limits, walls = len(model.limits.owner), len(model.walls.owner)
        for left in (0, 0.5, 0.9, 0.99, 1) if here.violation else (0,):
            relaxed = c - left * here.violation * (np.arange(len(c)) < limits)
            if (found := subproblem.solve(f, A, relaxed, C)) and (
                found.z @ found.z < 1e4 or left == 1
            ):
                kinds = objective, model.limits, model.walls
                multipliers = found.weights, *np.split(found.prices, [limits, limits + walls])[:2]
                return Step(
                    found.z,
                    here.value - (f + A @ found.z).max(initial=-math.inf),
                    (1 - left) * here.violation,
                    tuple(
                        (x.taken(m > 0), m[m > 0]) for x, m in zip(kinds, multipliers, strict=True)
                    ),
                )
        return None

    def _along(self, here: Sample, step: Step) -> Sample | None:
        """The whole step; or that, corrected for the curve of the ridge; or a part of it."""
        assert self.metric is not None
        promise, share, rejected = step.gain + self.penalty * step.relief, 1.0, None
        while share > 1e-3 or (rejected is None and share > 1e-12):
            z, enough = share * step.z, self._merit(here) - 0.05 * share * promise
            trial = self.sample(here.theta + self.metric @ z)
            if trial and share == 1 and self._merit(trial) > enough:
                mended = self._step(here, z, trial)
                if mended and np.linalg.norm(mended.z - z) < np.linalg.norm(z):
                    other = self.sample(here.theta + self.metric @ mended.z)
                    if other and self._merit(other) <= enough:
                        trial, z = other, mended.z
            if trial and self._merit(trial) <= enough and promise > 0:
                self._cut(rejected if share < 0.05 else None)
                self._learn(z, self._bend(here, trial, step))
                return trial
            rejected, share = trial or rejected, share * 0.3
        self._cut(rejected)
        return None

    def _cut(self, trial: Sample | None) -> None:
        if trial:
            objective, limits = (
                x.taken(np.argsort(-x.values)[:2]) for x in (trial.objective, trial.limits)
            )
            self._cuts.append(Sample(trial.theta, objective, limits, trial.walls))

    def _bend(self, here: Sample, there: Sample, step: Step) -> np.ndarray:
        """The change in the Lagrangian's gradient, in the units of z."""
        assert self.metric is not None
        change = np.zeros(len(here.theta))
        for before, after, (active, multipliers) in zip(
            here[1:], there[1:], step.active, strict=True
        ):
            i, j = before.nearest(active), after.nearest(active)
            known = (i >= 0) & (j >= 0)
            change += multipliers[known] @ (after.slopes[j[known]] - before.slopes[i[known]])
        return change @ self.metric

    def _learn(self, s: np.ndarray, y: np.ndarray, most_across: float = 10) -> None:
        """BFGS, damped as Powell does, as an update of the factor of the inverse."""
        assert self.metric is not None
        length = s @ s
        if s @ y < 0.2 * length:
            y = s + 0.8 * length / (length - s @ y) * (y - s)
        # Where pieces hold the step, their cross terms can swamp the curvature along it.
        across = y - (s @ y) / length * s
        y = y - across * max(0, 1 - math.sqrt(most_across * (s @ y) / (across @ across + 1e-300)))
        if length > 0 and np.isfinite(y).all():
            self.metric = self.metric + np.outer(
                self.metric @ s, s / math.sqrt(s @ y * length) - y / (s @ y)
            )

    def _restored(self, here: Sample) -> Sample:
        """Moved the least way that meets the limits."""
        for _ in range(12):
            if here.violation <= FEASIBLE or self.metric is None:
                break
            step = self._step(here, np.zeros(len(here.theta)), here, only_limits=True)
            trials = (
                self.sample(here.theta + share * self.metric @ step.z)
                for share in (1, 0.3, 0.1)
                if step
            )
            if not (
                better := next((x for x in trials if x and x.violation < here.violation), None)
            ):
                break
            here = better
        return here
