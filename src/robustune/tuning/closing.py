"""The search that multiple shooting and collocation share: rounds of minimising, until the spans meet."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from robustune.describing import inputs
from robustune.problem import Problem
from robustune.problem.mesh import Mesh
from robustune.problem.objective import Objective
from robustune.problem.spans import Rule
from robustune.tuning.checkpoints import Checkpoint
from robustune.tuning.joining import BandedNewton, Joined
from robustune.tuning.landscape import Point
from robustune.tuning.plans import with_stability
from robustune.tuning.result import Iteration, Result
from robustune.tuning.run import Run, Verdict
from robustune.tuning.search import Stop, descend

_CLOSED = 1e-9  # a gap, as a share of its state's size
_STIFFEST = 1e10
_KEPT = "unknowns", "firmness", "unit"


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Transcribed(Result):
    """The cost is that of the joined spans, which one rollout of an unstable loop cannot repeat."""

    t: np.ndarray  #: of the spans' ends, from 0
    x: tuple[np.ndarray, ...]  #: for each plant, the nominal states by start and time
    gap: float  #: the widest that is left, as a share of its state's size


class Search:
    """The unknowns are θ and then every node. `kept` holds them, with the multipliers, between runs."""

    def __init__(self, objective: Objective, steps: int, run: Run, kept: Checkpoint) -> None:
        self.objective, self.steps, self.run, self.kept = objective, steps, run, kept
        self.integrator, self.unknowns = objective.wiring.integrator, run.latest
        self.is_local = _goes_by_the_clock(objective)
        run.after_each = lambda: self._save() if kept.is_due else None

    def begin(self, count: int | None, rule: Rule, guess: ArrayLike | None) -> None:
        """With so many spans, or else with as many as the first policy needs."""
        if saved := self.kept.saved:
            self._cut(saved["edges"], rule)
            self.unknowns, self.firmness, self.unit = (saved[name] for name in _KEPT)
            self.landscape.multipliers = saved["multipliers"]
            self.measure()
            return
        if count is None:
            self.begin(256, rule, guess)  # short, since a long span can fall and swing back
            doublings = math.log2(max(self._growth(), 1)) if self.gap < math.inf else math.inf
            count = math.ceil(np.clip(doublings * (len(self.edges) - 1), 32, 1024))
            count = max(count, self.steps // 8 * self.is_local)
        if self.integrator:
            edges = np.linspace(0, self.integrator.duration or 0, count + 1)
        else:
            edges = np.append(np.arange(0, self.steps, -(-self.steps // count)), self.steps)
        x, theta = self._guessed(guess, edges[1:] / edges[-1]), self.unknowns[: self.objective.size]
        self._cut(edges, rule)
        nodes = (mesh.lifted(theta, x) for mesh in self.landscape.meshes)
        self.unknowns = np.concatenate([theta, *nodes], axis=None)
        self.firmness = 10.0 if guess is None else 300.0  # or the first round would forget it
        self.measure()
        self.unit = abs(self.costs).sum() or 1.0

    def _save(self) -> None:
        own = {name: getattr(self, name) for name in _KEPT}
        self.kept.write(edges=self.edges, multipliers=self.landscape.multipliers, **own)

    def cross_by(self, rule: Rule) -> None:
        """The same spans, from where they are now."""
        multipliers = self.landscape.multipliers
        self._cut(self.edges, rule)
        self.landscape.multipliers, self.firmness = multipliers, min(self.firmness, 1e4)
        self.measure()

    def _growth(self) -> float:
        """The most by which a span multiplies an error in its first state."""
        theta, meshes = self.landscape.parts(self.unknowns)[0], self.landscape.meshes
        slopes = (np.nan_to_num(mesh.slopes(theta), nan=1e9) for mesh in meshes)
        return max(abs(np.linalg.eigvals(own)).max() for own in slopes)

    def _cut(self, edges: np.ndarray, rule: Rule) -> None:
        batches = self.objective.wiring.batches
        meshes = [Mesh(self.objective, batch, edges, rule, self.is_local) for batch in batches]
        self.edges, self.landscape = edges, Joined(meshes)

    def halve(self) -> None:
        from scipy.interpolate import CubicSpline  # slow to import

        coarse, edges = self.landscape, self.edges
        theta, nodes = coarse.parts(self.unknowns)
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

    def joined(self, most: float = math.inf) -> Verdict:
        """Each round minimises, moves the multipliers, and stiffens the penalty if the gaps close slowly.

        It gives up after `most` iterations.
        """
        landscape, run, before = self.landscape, self.run, math.inf
        last = len(run.history) + most

        def note(point: Point) -> bool:
            self.unknowns = point.theta
            return run.note(point.theta, Iteration(point.value, self.steps))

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
            if self.firmness > _STIFFEST or len(run.history) >= last:
                break
        status = f"not converged: the spans do not meet, by {self.gap:.2g} of a state's size. Try a guess"
        return self._verdict(False, status)

    def _overflow(self) -> str:
        failure = self.integrator and self.integrator.failure
        said = f"{failure.reason}" if failure else "A cost or a state is not finite"
        return f"the first spans cannot be run. {said}. Try more of them, or a guess"

    def _verdict(self, converged: bool, status: str) -> Verdict:
        theta = self.unknowns[: self.objective.size]
        return Verdict(theta, self.steps, converged, status)

    def result(self, problem: Problem, name: str, solved: Callable[[], Verdict]) -> Transcribed:
        with np.errstate(all="ignore"):
            try:
                with self.run:
                    verdict = solved()
            except KeyboardInterrupt:
                if not self.run.history:
                    raise
                verdict = self._verdict(False, "interrupted: this is the latest policy")
                self.measure()
            evidence = with_stability(self.objective, verdict, self.costs)
        self._save()
        x: dict[int, np.ndarray] = {}
        theta, nodes = self.landscape.parts(self.unknowns)
        for mesh, own in zip(self.landscape.meshes, nodes, strict=True):
            x.update(zip(mesh.batch.places.tolist(), mesh.nominal(theta, own), strict=True))
        return Transcribed(
            policy=problem.policy_at(verdict.theta),
            cost=float(self.costs.sum()),
            converged=verdict.converged,
            stable=None if evidence.stable is None else bool(evidence.stable.all()),
            status=verdict.status + evidence.remark + self.kept.remark,
            history=tuple(self.run.history),
            method=name,
            plant_costs=self.costs,
            plant_stable=evidence.stable,
            plant_growth=evidence.growth,
            t=self.edges * (self.objective.wiring.ports.dt or 1.0),
            x=tuple(x[i] for i in sorted(x)),
            gap=self.gap,
        )


def _goes_by_the_clock(objective: Objective) -> bool:
    """Whether the policy does, in blocks, and has more parameters than two nodes of all the runs."""
    wiring = objective.wiring
    if not wiring.law.steps or not all(batch.layout for batch in wiring.batches):
        return False
    states = sum(len(batch.places) * batch.state_count for batch in wiring.batches)
    return 2 * states * objective.cases.total < objective.size
