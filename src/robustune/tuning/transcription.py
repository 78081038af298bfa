"""Multiple shooting and collocation (§3.1): the states along each run are unknowns too."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from robustune.describing import inputs
from robustune.problem import Problem
from robustune.problem.continuous.integrator import SEARCHING
from robustune.problem.mesh import Mesh
from robustune.problem.spans import ByHermiteSimpson, ByIntegrating, ByStepping, Rule
from robustune.tuning.joining import BandedNewton, Joined
from robustune.tuning.landscape import Point
from robustune.tuning.plans import ByRollouts
from robustune.tuning.result import Iteration, Result
from robustune.tuning.run import Run, Verdict
from robustune.tuning.search import Stop, descend

_CLOSED = 1e-9  # a gap, as a share of its state's size
_STIFFEST = 1e10
_MOST_INTERVALS = 2**14


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Transcribed(Result):
    """The cost is that of the joined spans, which one rollout of an unstable loop cannot repeat."""

    t: np.ndarray  #: of the spans' ends, from 0
    x: tuple[np.ndarray, ...]  #: for each plant, the nominal states by start and time
    gap: float  #: the widest that is left, as a share of its state's size


def multiple_shooting(
    problem: Problem,
    *,
    segments: int | None = None,
    guess: ArrayLike | None = None,
    max_iterations: int = 2000,
    progress: bool = True,
) -> Transcribed:
    """Minimise a problem's cost by short runs whose ends are made to meet.

    Args:
        segments: How many. By default 32, or up to 1,024 so that the first policy lets no error
            more than double within one.
        guess: Nominal states to begin from, at any number of evenly spaced times from 0 to the
            duration: shape `(times, nx)` or `(plants, starts, times, nx)`. By default, a straight line
            from each start to the cost's goal, or the start itself if there is none.
    """
    search = _Search(problem, "multiple_shooting", max_iterations, progress)
    count = None if segments is None else inputs.count(segments, "segments", 1)
    if not (integrator := problem._integrator):
        return search.result(lambda: search.discrete(count, guess))

    def solved() -> Verdict:
        integrator.level, integrator.failure = SEARCHING, None
        search.begin(count, ByIntegrating(integrator.stepper), guess)
        if integrator.stiffened():
            return solved()
        while (verdict := search.joined()).converged and not integrator.is_finest:
            integrator.level += 1
            if search.measure() <= integrator.accuracy / 100:
                break
        return verdict

    return search.result(solved)


def collocation(
    problem: Problem,
    *,
    intervals: int | None = None,
    guess: ArrayLike | None = None,
    max_iterations: int = 2000,
    progress: bool = True,
) -> Transcribed:
    """Minimise a problem's cost with each run as a piecewise cubic, or as every step's state if discrete.

    Args:
        intervals: Of the first mesh in continuous time, 64 by default. They are halved until the
            cost is within the problem's `accuracy`.
        guess: As for `multiple_shooting`.
    """
    search, integrator = (
        _Search(problem, "collocation", max_iterations, progress),
        problem._integrator,
    )
    if not integrator:
        if intervals is not None:
            raise ValueError(
                "A discrete plant has an interval for each step. Leave `intervals` out."
            )
        return search.result(lambda: search.discrete(problem.steps or 1, guess))
    count = inputs.count(64 if intervals is None else intervals, "intervals", 1)

    def solved() -> Verdict:
        search.begin(count, ByHermiteSimpson(), guess)
        before = math.inf
        while True:
            verdict, cost = search.joined(), search.costs.sum()
            if search.run.is_spent or search.gap > 1e-3:
                return verdict
            if abs(cost - before) <= integrator.accuracy * (abs(cost) + 1e-9 * search.unit):
                return verdict
            if 2 * (len(search.edges) - 1) > _MOST_INTERVALS:
                status = (
                    f"not converged: the cost still changes with {len(search.edges) - 1:,} intervals. "
                    "Try multiple_shooting, whose steps adapt"
                )
                return verdict._replace(converged=False, status=status)
            before = cost
            search.halve()

    return search.result(solved)


class _Search:
    def __init__(self, problem: Problem, name: str, budget: int, progress: bool) -> None:
        _require_transcribable(problem, name)
        self.problem, self.name, self.objective = problem, name, problem._objective
        self.unknowns = np.clip(problem.theta, self.objective.low, self.objective.high)
        budget = inputs.count(budget, "max_iterations", 1)
        tolerance = 1e-10 if problem._integrator else 1e-12
        self.run = Run(BandedNewton, self.unknowns, tolerance, budget, progress)

    def discrete(self, count: int | None, guess: ArrayLike | None) -> Verdict:
        self.begin(count, ByStepping(), guess)
        return self.joined()

    def begin(self, count: int | None, rule: Rule, guess: ArrayLike | None) -> None:
        if count is None:
            self.begin(256, rule, guess)  # short, since a long span can fall and swing back
            doublings = math.log2(max(self._growth(), 1)) if self.gap < math.inf else math.inf
            count = math.ceil(np.clip(doublings * (len(self.edges) - 1), 32, 1024))
        if self.problem._integrator:
            edges = np.linspace(0, self.problem.duration or 0, count + 1)
        else:
            steps = self.problem.steps or 0
            edges = np.append(np.arange(0, steps, -(-steps // count)), steps)
        x, theta = self._guessed(guess, edges[1:] / edges[-1]), self.unknowns[: self.objective.size]
        self._cut(edges, rule)
        nodes = (mesh.lifted(theta, x) for mesh in self.landscape.meshes)
        self.unknowns = np.concatenate([theta, *nodes], axis=None)
        self.firmness = 10.0 if guess is None else 300.0  # or the first round would forget it
        self.measure()
        self.unit = abs(self.costs).sum() or 1.0

    def _growth(self) -> float:
        """The most by which a span multiplies an error in its first state."""
        theta, meshes = self.landscape.parts(self.unknowns)[0], self.landscape.meshes
        slopes = (np.nan_to_num(mesh.slopes(theta), nan=1e9) for mesh in meshes)
        return max(abs(np.linalg.eigvals(own)).max() for own in slopes)

    def _cut(self, edges: np.ndarray, rule: Rule) -> None:
        meshes = [Mesh(self.objective, b, edges, rule) for b in self.objective.wiring.batches]
        self.edges, self.landscape = edges, Joined(meshes)

    def halve(self) -> None:
        from scipy.interpolate import CubicSpline  # slow to import

        coarse, edges, (theta, nodes) = (
            self.landscape,
            self.edges,
            self.landscape.parts(self.unknowns),
        )
        self._cut(np.linspace(0, edges[-1], 2 * len(edges) - 1), coarse.meshes[0].rule)
        finer = [
            CubicSpline(edges, mesh.with_starts(theta, own), axis=1)(self.edges[1:])
            for mesh, own in zip(coarse.meshes, nodes, strict=True)
        ]
        self.unknowns = np.concatenate([theta, *finer], axis=None)
        self.landscape.multipliers = [own.repeat(2, axis=1) for own in coarse.multipliers]
        self.firmness = min(self.firmness, 1e4)
        self.measure()

    def _guessed(self, guess: ArrayLike | None, shares: np.ndarray) -> np.ndarray:
        starts, goal = self.objective.starts, self.objective.wiring.goal
        runs, nx = self.objective.weights.shape, starts.shape[1]
        if guess is None:
            ends = np.broadcast_to(goal, starts.shape) if np.shape(goal) == (nx,) else starts  # type: ignore[arg-type]
            given = np.stack([starts, ends], axis=1)
        else:
            given = inputs.array(guess, "guess")
            given = given[:, None] if given.ndim == 1 == nx else given
            if (
                given.ndim < 2
                or given.shape[:-2] not in ((), runs)
                or given.shape[-1] != nx
                or not given.size
            ):
                raise ValueError(
                    f"guess has shape {given.shape}, but it needs shape (times, {nx}) or "
                    f"({runs[0]}, {runs[1]}, times, {nx})."
                )
        place = shares * (given.shape[-2] - 1)
        low, high = (given[..., side(place).astype(int), :] for side in (np.floor, np.ceil))
        return np.broadcast_to(low + (place % 1)[:, None] * (high - low), (*runs, len(shares), nx))

    def measure(self) -> float:
        """The widest gap."""
        self.costs, self.gaps = self.landscape.measured(self.unknowns)
        floor = abs(self.objective.starts).max(initial=0)
        peaks = [abs(own).max(axis=(0, 1)) for own in self.landscape.parts(self.unknowns)[1]]
        self.sizes = [np.maximum(own, 0.1 * max(own.max(), floor) or 1) for own in peaks]
        shares = [abs(gap / size).max() for gap, size in zip(self.gaps, self.sizes, strict=True)]
        self.gap = float(np.nan_to_num(np.max(shares), nan=np.inf, posinf=np.inf))
        return self.gap

    def joined(self) -> Verdict:
        """Each round minimises, moves the multipliers, and stiffens the penalty if the gaps close slowly."""
        landscape, run, before = self.landscape, self.run, math.inf

        def note(point: Point) -> bool:
            self.unknowns = point.theta
            return run.note(point.theta, Iteration(point.value, self.problem.steps or 0))

        if not np.isfinite([self.gap, self.unit]).all():
            return self._verdict(False, f"not converged: {self._overflow()}")
        method = BandedNewton(landscape)
        for _ in range(100):
            firm = self.firmness * self.unit * (len(self.edges) - 1) / self.objective.weights.size
            landscape.stiffness = [firm / size**2 for size in self.sizes]
            tolerance = (
                max(run.tolerance, 1e-4 * min(self.gap, 1) ** 2) if before > 1e-5 else run.tolerance
            )
            point, stop = descend(method, self.unknowns, tolerance, note, most=100)
            self.unknowns = point.theta
            self.measure()
            if run.is_spent or stop in (Stop.OVERFLOW, Stop.UNDEFINED, Stop.FLAT):
                return self._verdict(False, (Stop.BUDGET if run.is_spent else stop).value)
            if self.gap <= _CLOSED and tolerance == run.tolerance and stop is not Stop.BUDGET:
                stop = stop if method.is_convex else Stop.STALLED
                return self._verdict(stop.converged, stop.value)
            if stop is not Stop.BUDGET:
                landscape.multipliers = landscape.pulls(self.gaps)
                self.firmness *= 10 if self.gap > max(0.05 * before, _CLOSED) else 1
                before = self.gap
            if self.firmness > _STIFFEST:
                break
        status = f"not converged: the spans do not meet, by {self.gap:.2g} of a state's size. Try a guess"
        return self._verdict(False, status)

    def _overflow(self) -> str:
        failure = self.problem._integrator and self.problem._integrator.failure
        said = f"{failure.reason}" if failure else "A cost or a state is not finite"
        return f"the first spans cannot be run. {said}. Try more of them, or a guess"

    def _verdict(self, converged: bool, status: str) -> Verdict:
        theta = self.unknowns[: self.objective.size]
        return Verdict(theta, self.problem.steps or 0, converged, status)

    def result(self, solved: Callable[[], Verdict]) -> Transcribed:
        with np.errstate(all="ignore"):
            try:
                with self.run:
                    verdict = solved()
            except KeyboardInterrupt:
                if not self.run.history:
                    raise
                verdict = self._verdict(False, "interrupted: this is the latest policy")
                self.measure()
            evidence = ByRollouts(self.objective, verdict.steps).evidence(verdict)
        x: dict[int, np.ndarray] = {}
        for mesh, nodes in zip(
            self.landscape.meshes, self.landscape.parts(self.unknowns)[1], strict=True
        ):
            x.update(
                zip(mesh.batch.places.tolist(), mesh.nominal(verdict.theta, nodes), strict=True)
            )
        return Transcribed(
            policy=self.problem.policy_at(verdict.theta),
            cost=float(self.costs.sum()),
            converged=verdict.converged,
            stable=None if evidence.stable is None else bool(evidence.stable.all()),
            status=verdict.status + evidence.remark,
            history=tuple(self.run.history),
            method=self.name,
            plant_costs=self.costs,
            plant_stable=evidence.stable,
            plant_growth=evidence.growth,
            t=self.edges * (self.objective.wiring.ports.dt or 1.0),
            x=tuple(x[i] for i in sorted(x)),
            gap=self.gap,
        )


def _require_transcribable(problem: Problem, name: str) -> None:
    if not isinstance(problem, Problem):
        raise TypeError(f"{name} needs a Problem, but got a {type(problem).__name__}.")
    inputs.require_64_bits()
    problem._objective.wiring.require_no_events(name)
    lacking = {
        "requirements, or constraints with no penalty": problem._demands,
        "combine='worst'": problem.combine != "sum",
        "Noise": problem._objective is not problem._calm,
        "the infinite horizon": problem.duration is None,
    }
    for what in filter(lacking.get, lacking):
        raise ValueError(f"{name} does not work with {what}. Leave that out, or use tune.")
    if not problem._objective.size:
        raise ValueError(
            "Every parameter of the policy is fixed. Use policy.free(name) to tune one."
        )
