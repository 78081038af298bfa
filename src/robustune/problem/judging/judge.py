"""Everything that a problem asks of its loops, apart from the cost."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np

from robustune.problem.equilibria import Equilibria, equilibria
from robustune.problem.judging.demands import Demand, Figures
from robustune.problem.judging.linearised import Linearised, frequencies, in_s_plane
from robustune.problem.judging.report import Report
from robustune.problem.judging.responses import Clock, Responses
from robustune.problem.objective import Objective
from robustune.problem.settling import loops_at
from robustune.requirements.frequency import InFrequency, Verified
from robustune.requirements.requirement import Pieces
from robustune.requirements.response import InTime
from robustune.requirements.resting import PoleDamping, PoleFrequency, SteadyStateError

_AROUND = np.array([-9, -3, -1, 0, 1, 3, 9]) * 1e-3


class Rest:
    """The loops at one θ, exactly. The lists have an entry for each batch."""

    def __init__(self, judge: Judge, theta: np.ndarray, equilibria: list[Equilibria]) -> None:
        self.theta, self.equilibria, self._batches = theta, equilibria, judge.batches
        dt, count = judge.wiring.ports.dt, len(judge.labels)
        self.stable, self.growth = np.ones(count, bool), np.full(count, -np.inf)  # for each plant
        poles, timed = [np.zeros(0)], [np.zeros(0)]
        for i, (own, rest) in enumerate(zip(judge.batches, equilibria, strict=True)):
            holds, rates = rest.stable.copy(), np.where(rest.found, rest.growth, np.inf)
            for row, verified in () if dt else self.loops[i].items():
                if own.delays[row]:
                    same = slice(row, row + own.stride)
                    holds[same], rates[same] = verified.loop.stable, verified.loop.closed.growth
            np.logical_and.at(self.stable, own.plants, holds)
            np.maximum.at(self.growth, own.plants, rates)
            watched = rest.stable & judge.responses.plants[own.plants]
            timed += [in_s_plane(rest.poles[None, watched], dt).ravel(), own.idle_poles]
            poles += [in_s_plane(rest.poles[None, rest.stable], dt).ravel(), own.idle_poles]
        self.poles = np.concatenate(poles)  # of all the stable loops, in the s-plane
        self.timed_poles = np.concatenate(timed)  # of those whose responses are judged

    @cached_property
    def loops(self) -> list[dict[int, Verified]]:
        """They need a program of their own, which a sampled loop judged over time can do without."""
        pairs = zip(self._batches, self.equilibria, strict=True)
        return [own.verified(self.theta, rest) for own, rest in pairs]


class Judge:
    """A piece's owner is `demand * plants + plant`, and stability counts as one more demand."""

    def __init__(
        self,
        objective: Objective,
        demands: Sequence[Demand],
        duration: float | None,
        delays: np.ndarray,
        labels: Sequence[str],
    ) -> None:
        self.objective, self.demands, self.delays, self.labels = objective, demands, delays, labels
        self.wiring = wiring = objective.wiring
        timed = [d for d in demands if isinstance(d.requirement, InTime)]
        resting = [d for d in demands if not isinstance(d.requirement, InTime)]
        self._check(timed, resting)
        self.responses = Responses(wiring, objective.cases, timed, duration)
        self._held, which = objective.cases.held()
        self._near = objective.goal
        self.batches = [
            Linearised(batch, self._held, which, self._near, resting, delays)
            for batch in wiring.batches
            if wiring.time_invariant
        ]
        self._banded = [d for d in resting if isinstance(d.requirement, InFrequency)]
        self._edges = [
            w for d in self._banded for w in d.requirement.edges(wiring.ports.dt, d.name)
        ]
        self._omega, self._peaks = np.zeros(0), list[np.ndarray]()
        self._latest = 0.0  # of the times at which a requirement was seen to fail

    def _check(self, timed: Sequence[Demand], resting: Sequence[Demand]) -> None:
        wiring = self.wiring
        if resting and not wiring.time_invariant:
            raise ValueError(
                f"{resting[0].name} is judged at an equilibrium, but "
                f"{next(iter(wiring.time_varying), 'the policy')} depends on time."
            )
        for demand in resting:
            if isinstance(demand.requirement, SteadyStateError):
                demand.requirement.watched(wiring.ports.ny, demand.name)
                signals = (
                    s[demand.scenarios, -1] for s in self.objective.cases[1:3] if s is not None
                )
                if wiring.law.linear and wiring.linear_plants and not any(map(np.any, signals)):
                    raise ValueError(
                        f"{demand.name} needs a scenario that ends with a reference or a disturbance."
                    )
        regions = [d for d in resting if isinstance(d.requirement, PoleDamping | PoleFrequency)]
        for demand in (*timed, *regions):
            if (late := demand.plants & (self.delays > 0)).any():
                raise ValueError(
                    f"{demand.name} cannot be judged on {wiring.names[late.argmax()]}, which is "
                    "continuous and has a delay. Sample the plants, as in plant.sampled(dt): that is exact."
                )

    def rest(self, theta: np.ndarray) -> Rest:
        if self.wiring.ports.dt and self.batches:
            steps = self.responses.clock_for(np.zeros(0)).steps if self.responses.duration else 1024
            found = loops_at(self.objective, theta, steps).rests
        else:
            found = [
                equilibria(own.batch, theta, self._held, self._near, True) for own in self.batches
            ]
        return Rest(self, theta, found)

    def _loops(self, rest: Rest) -> list[dict[int, Verified]]:
        return rest.loops if self._banded or self.delays.any() else [{}] * len(self.batches)

    def record(self, rest: Rest) -> tuple[Clock, np.ndarray]:
        return self.responses.accurate(rest.theta, rest.poles, rest.stable & (self.delays == 0))

    def report(self, rest: Rest) -> Report:
        figures, duration = Figures.blank(len(self.demands), len(self.labels)), None
        notes = list[str]()
        for own, found, loops in zip(self.batches, rest.equilibria, self._loops(rest), strict=True):
            notes += own.measure(found, loops, figures, self.labels)
        if self.responses.demands:
            clock, record = self.responses.accurate(
                rest.theta, rest.timed_poles, rest.stable & self.responses.plants, 0.0
            )
            self.responses.measure(clock, record, figures)
            duration = clock.h * clock.steps
        stable, growth = (rest.stable, rest.growth) if self.batches else (None, None)
        requirements = tuple(demand.requirement for demand in self.demands)
        return Report(
            tuple(self.labels),
            requirements,
            figures,
            stable,
            growth,
            self.wiring.ports.dt,
            duration,
            notes=tuple(notes[:3]),
        )

    def refine(self, rest: Rest, report: Report | None = None) -> None:
        """Fit the search's grids to these loops, and add what the exact figures found."""
        loops = [loop for batch in self._loops(rest) for loop in batch.values()]
        for own, batch in zip(self.batches, self._loops(rest), strict=True):
            own.sections = max(
                [1, *(x.loop.sections for row, x in batch.items() if own.delays[row])]
            )
        if self.responses.demands:
            timed = {id(demand.requirement) for demand in self.responses.demands}
            failed = (
                [x for x in report.failures if id(x.requirement) in timed]
                if report is not None
                else []
            )
            times = [
                x.where or 0.0 for x in failed if np.isfinite(x.value) and rest.stable[x.plant]
            ]
            self._latest = max([self._latest if report is not None else 0.0, *times])
            self.responses.refine(rest.theta, rest.timed_poles, 1.5 * self._latest)
        if self._banded and loops:
            self._peaks = [*self._peaks, self._decisive(report)] if report is not None else []
            close = [
                np.outer(w, 1 + _AROUND / (1 + len(self._peaks) // 3)).ravel()
                for w in self._peaks[-2:]
            ]
            spread = frequencies([x.loop for x in loops[:: 1 + len(loops) // 8]], 200)
            omega = np.unique(np.concatenate([spread, self._edges, *self._peaks, *close]))
            dt = self.wiring.ports.dt
            self._omega = omega[(omega > 0) & (omega * dt <= np.pi * (1 + 1e-12))]

    def _decisive(self, report: Report) -> np.ndarray:
        """The frequencies that set the figures which are at or near the worst."""
        found, excess = [np.zeros(0)], report.excess
        soft = excess[[not d.requirement.hard for d in self.demands]].max(initial=-np.inf)
        for demand in self._banded:
            own = excess[demand.number]
            level = min(own.max(), 0) if demand.requirement.hard else soft
            worst = np.argsort(-own)[:8]
            found += [
                report.figures.where[demand.number, i][:6] for i in worst[own[worst] > level - 0.05]
            ]
        return np.concatenate(found)

    def pieces(self, theta: np.ndarray, only_growth: bool = False) -> tuple[Pieces, Pieces] | None:
        """How fast modes grow, and the demands' excesses. None if these do not exist at θ."""
        growth, found = [Pieces.none(len(theta))], [Pieces.none(len(theta))]
        stability = Demand(len(self.demands), "", None, np.ones(len(self.labels)), np.ones(0))
        try:
            for own in self.batches:
                if (local := own.local(theta)) is None:
                    return None
                poles = own.poles(local)
                growth.append(
                    stability.owning(own.growth(*poles), own.distinct, own.plants[own.distinct])
                )
                found += () if only_growth else own.pieces(local, *poles, self._omega)
        except np.linalg.LinAlgError:  # a pole exactly on the grid, or numbers that overflowed
            return None
        if self.responses.demands and not only_growth:
            found += self.responses.pieces(theta)
        both = Pieces.joined(growth), Pieces.joined(found)
        return both if all(np.isfinite(pieces.jets).all() for pieces in both) else None

    @property
    def needs_stability(self) -> Any:
        """The plants whose pieces mean nothing unless they are stable."""
        return np.any([np.zeros(len(self.labels), bool), *(d.plants for d in self._banded)], axis=0)
