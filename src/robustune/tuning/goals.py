"""Tuning for requirements or for the worst run: stages, checked exactly, from several starts."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from robustune.problem import Problem
from robustune.problem.judging.report import Report
from robustune.tuning.minimax import FEASIBLE, Minimax, Sample
from robustune.tuning.restarts import near
from robustune.tuning.result import Binding, Iteration
from robustune.tuning.ridge import Ridge
from robustune.tuning.run import Run, Verdict
from robustune.tuning.search import Stop
from robustune.tuning.stages import Stages

_STAGES = "stability", "hard", "soft", "cost"
_MOST_ROUNDS = 12
_MOST_STARTS, _USUAL_STARTS = 8, 2  # random ones: while a hard requirement fails, and otherwise


class Candidate(NamedTuple):
    theta: np.ndarray
    stage: str  # the last that was reached
    value: float  # of that stage
    stop: Stop
    binding: tuple[Binding, ...] = ()
    report: Report | None = None
    steps: int = 0

    @property
    def is_met(self) -> bool:
        return self.report is not None and self.report.holds


class Goals:
    def __init__(self, problem: Problem, run: Run, restarts: int | None, seed: int) -> None:
        self.problem, self.run, self.restarts = problem, run, restarts
        self.stages, self.judge = Stages(problem), problem._judge
        self.random = np.random.default_rng(seed)
        self.best: Candidate | None = None

    def tuned(self, firsts: list[np.ndarray]) -> Candidate:
        if self.judge.demands and self.judge.batches and not self.stages.keeps_stable:
            self.stages.keeps_stable = any(self.judge.rest(x).stable.all() for x in firsts)
        for theta in self._starts(firsts):
            begun = len(self.run.history)
            self._attempt(theta)
            assert self.best
            if len(self.run.history) == begun and any(self._flaws(self.best)) and not theta.all():
                self._attempt(self._near(theta))  # zeros can make a saddle, or poles that coincide
            if self.run.is_spent:
                break
        assert self.best
        return self.best

    def _starts(self, firsts: list[np.ndarray]) -> Iterator[np.ndarray]:
        stages = self.stages
        usual = _USUAL_STARTS if self.problem.requirements else 0
        for i in range(len(firsts) + (_MOST_STARTS if self.restarts is None else self.restarts)):
            tried = i - len(firsts)
            if self.best and not any(self._flaws(self.best)):
                done = not stages.has_soft and not stages.has_cost
                if done or (self.restarts is None and tried >= usual):
                    return
            if tried < 0:
                yield firsts[i]
                continue
            yield self._near(self.best.theta if self.best and tried % 2 else firsts[-1])

    def _near(self, theta: np.ndarray) -> np.ndarray:
        return near(theta, self.problem._route.objective, self.random)

    def _attempt(self, theta: np.ndarray) -> None:
        """Search on grids, check exactly, and refine the grids until the two agree."""
        stages, objective = self.stages, self.problem._route.objective
        stages.begin()
        searches = {
            name: Minimax(getattr(stages, name), objective.low, objective.high) for name in _STAGES
        }
        searches["cost"].curvature = partial(stages.curvature, self.run.derivatives)
        if not self.judge.demands:
            theta = self._along_the_ridge(theta, searches["cost"])
        found = previous = Candidate(theta, "stability", math.inf, Stop.STALLED)
        rest, earlier, own = self.judge.rest(theta), self.best, None
        for _ in range(_MOST_ROUNDS):
            if stages.keeps_stable and not rest.stable.all():
                self.judge.refine(rest)
                found = self._stage("stability", searches, found.theta, goal=-0.2)
                rest = self.judge.rest(found.theta)
            if lost := stages.keeps_stable and not rest.stable.all():
                found = found._replace(value=float(rest.growth.max()))
            else:
                stages.fit(rest)
                self.judge.refine(rest, previous.report)
                found = self._stages(searches, found.theta, found.stage)
                rest = self.judge.rest(found.theta)
            found = found._replace(report=(report := self.judge.report(rest)))
            # A finer grid tells the truth about a value that a coarser one flattered.
            if own is None or self._flaws(found) <= self._flaws(own):
                own = found
            self.best = own if earlier is None or self._beats(own, earlier) else earlier
            if lost or self.run.is_spent or self._is_final(found, previous):
                return
            if earlier and earlier.stage == found.stage == previous.stage and earlier.is_met:
                behind = found.value - earlier.value
                if behind > 1e-3 and previous.value - found.value < 0.1 * behind:
                    return  # it would never catch up
            if found.stage != "hard" or found.value <= FEASIBLE:
                stages.tighten(report, soft_too=found.stage == "cost")
            previous = found

    def _along_the_ridge(self, theta: np.ndarray, search: Minimax) -> np.ndarray:
        """Near the least worst run. `search` then goes on with the curvature that was learnt."""
        stages, run = self.stages, self.run
        ridge, stages.run_unit = Ridge(stages.runs, search.low, search.high), 0.0
        ridge.curvature = search.curvature
        if run.is_spent or not (here := ridge.sample(theta)):
            return theta

        def note(at: Sample) -> bool:
            return run.note(at.theta, Iteration(at.value * stages.run_unit, stages.steps))

        best = ridge.lowest(here, 0.1 * max(run.tolerance, 1e-10), note)
        search.metric = ridge.metric
        return best.theta

    def _flaws(self, found: Candidate) -> tuple[bool, bool]:
        assert found.report is not None
        return self.stages.keeps_stable and not found.report.is_stable, not found.is_met

    def _is_final(self, found: Candidate, previous: Candidate) -> bool:
        """Whether another round, on finer grids, would change nothing that matters."""
        same = found.stage == previous.stage and not abs(found.value - previous.value) > 1e-4
        if any(self._flaws(found)):
            hopeless = found.stage == "hard" and found.value > FEASIBLE
            gain = previous.value - found.value if previous.stage == "hard" else math.inf
            return hopeless and (not abs(gain) > 0.1 * found.value or found.value == math.inf)
        if found.stage == "hard" or not self.judge.demands:
            return found.stage == "hard" or found.stop is not Stop.BUDGET
        return same and (found.stop is not Stop.BUDGET or previous.stop is Stop.BUDGET)

    def _beats(self, one: Candidate, other: Candidate) -> bool:
        """A run that converged keeps its place against one that is better by mere rounding."""
        a, b = (
            (*self._flaws(x), -_STAGES.index(x.stage), x.value - 1e-4 * x.stop.converged)
            for x in (one, other)
        )
        return a < b

    def _stages(self, searches: dict[str, Minimax], theta: np.ndarray, reached: str) -> Candidate:
        """From the stage that was reached, on through each that succeeds."""
        stages = self.stages
        names = [n for n, has in (("soft", stages.has_soft), ("cost", stages.has_cost)) if has]
        if reached in names:
            here = searches[reached].sample(theta)
            names = (
                names[names.index(reached) :] if here and here.violation < 0.1 else ["hard", *names]
            )
        else:
            names = ["hard", *names]
        for name in names:
            last = name == names[-1] and name != "hard"
            goal = -0.02 if names == ["hard"] else -math.inf if last else FEASIBLE
            found = self._stage(name, searches, theta, goal)
            if found.value > FEASIBLE:
                break
            theta = found.theta
        return found

    def _stage(
        self, name: str, searches: dict[str, Minimax], theta: np.ndarray, goal: float
    ) -> Candidate:
        search, run = searches[name], self.run
        if (here := search.sample(theta)) is None:
            return Candidate(theta, name if name != "cost" else "hard", math.inf, Stop.OVERFLOW)

        inside = list[bool]()  # a goal beyond the limit is worth only a few more steps

        def note(at: Sample) -> bool:
            value, steps = self.stages.shown(name, at.value), self.stages.steps * (name == "cost")
            inside.append(at.value <= FEASIBLE and at.violation <= FEASIBLE and goal > -math.inf)
            return run.note(at.theta, Iteration(value, steps, name)) and sum(inside) < 6

        if here.value == -math.inf:  # nothing to lower
            return Candidate(theta, name, -math.inf, Stop.MINIMUM)
        tolerance = max(run.tolerance, 1e-10 if name == "cost" and not self.judge.demands else 1e-7)
        most = (60 + 6 * len(theta)) * (4 if name == "stability" or not self.judge.demands else 1)
        here, stop = search.run(here, goal, tolerance, most * (not run.is_spent), note)
        value = here.value
        if name == "hard" and here.violation > FEASIBLE:
            value = max(value, math.log1p(here.violation))
        return Candidate(
            here.theta, name, value, stop, self._binding(search), None, self.stages.steps
        )

    def _binding(self, search: Minimax) -> tuple[Binding, ...]:
        """Those that the last step's multipliers rest on, the weightiest first."""
        shares = Counter[int]()
        for active, multipliers in search.step.active if search.step else ():
            for owner, multiplier in zip(active.owner.tolist(), multipliers, strict=True):
                shares[owner] += multiplier
        asked = [*(demand.requirement for demand in self.judge.demands), "stability"]
        pairs = (
            divmod(owner, self.stages.plants)
            for owner, share in shares.most_common()
            if share > 1e-6
        )
        return tuple(Binding(asked[i], plant) for i, plant in pairs if i < len(asked))

    def verdict(self, best: Candidate) -> Verdict:
        assert best.report is not None
        report, stages = best.report, self.stages
        named = [f"{own} on {report.plants[plant]}" for own, plant in best.binding[:3]]
        more = f" and {len(best.binding) - 3} more" * (len(best.binding) > 3)
        binds = f"; limited by {', '.join(named)}{more}" * bool(named)
        spent = " within the iteration limit" * self.run.is_spent
        if stages.keeps_stable and not report.is_stable:
            assert report.growth is not None
            status = (
                f"not converged: no policy was found{spent} that is stable on every plant; "
                f"{report.plants[int(report.growth.argmax())]} is the least stable"
            )
        elif report.notes and not best.is_met:
            status = f"not converged: {report.notes[0][0].lower()}{report.notes[0][1:-1]}"
        elif best.stop is Stop.OVERFLOW:
            status = (
                "not converged: a trajectory diverges or never settles under every policy tried"
            )
        elif not best.is_met:
            worst = report.failures[0]
            status = (
                f"not converged: no policy was found{spent} that meets every hard requirement{binds}. "
                f"The worst is {worst.requirement}, at {worst.requirement.shown(worst.value)} on "
                f"{report.plants[worst.plant]}"
            )
        elif best.stage == "hard":
            return Verdict(best.theta, best.steps, True, "every requirement is met")
        else:
            missed = len({id(check.requirement) for check in report.failures})
            status = best.stop.value.replace("the cost as its", "the objective as its")
            if self.judge.demands:
                kind = "requirement" if self.problem.requirements else "constraint"
                status += f"; {missed} soft not met" if missed else f"; every {kind} is met"
            return Verdict(best.theta, best.steps, best.stop.converged, status + binds)
        return Verdict(best.theta, best.steps, False, status)
