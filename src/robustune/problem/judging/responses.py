"""Requirements over time, on the simulated loop."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from robustune.algebra import jets
from robustune.problem.judging.demands import Demand, Figures
from robustune.problem.recording import Recorder
from robustune.problem.scenario import Cases
from robustune.problem.wiring import Wiring
from robustune.requirements.requirement import Pieces
from robustune.requirements.response import Corridor, Runs

MOST_STEPS = 2**18  # of a horizon that is chosen for the user, or of a continuous run
_MOST_SPANS = 2048
_SIGNALS: dict[str, Any] = {"y": "y", "u": "u", "e": ("y - r", lambda s: s.y - s.r, False)}


class Clock(NamedTuple):
    h: float
    steps: int

    @property
    def t(self) -> np.ndarray:
        return np.arange(self.steps + 1) * self.h


class Watch(NamedTuple):
    """A demand on one clock. `rows` counts along plants and, within those, scenarios."""

    demand: Demand
    rows: np.ndarray
    channels: slice
    corridor: Corridor  # of shape (rows, times, channels)


class Responses:
    def __init__(
        self, wiring: Wiring, cases: Cases, demands: Sequence[Demand], duration: float | None
    ) -> None:
        self.demands, self.cases, self.duration, self.dt = demands, cases, duration, wiring.ports.dt
        signals = dict(_SIGNALS)
        for demand in demands:
            own = demand.requirement
            signals.setdefault(self._key(demand), (demand.name, own.signal, own.terminal))
        self.recorder = Recorder(wiring.watching(*signals.values()), cases)
        ends = np.cumsum([0, *self.recorder.sizes])
        self.channels = {key: slice(*ends[i : i + 2]) for i, key in enumerate(signals)}
        self._probes = dict(
            zip(signals, self.recorder.wiring.batches[0].example.probes, strict=True)
        )
        self._theta, self._shape = wiring.parameters.theta, (len(wiring.names), cases.total)
        self._most = min(max(2**24 // math.prod(self._shape), 4096), MOST_STEPS)
        self.plants = np.any([np.zeros(self._shape[0]), *(d.plants for d in demands)], axis=0)
        self.clock: Clock | None = None  # the search's
        self._marks = np.zeros(0, int)
        self._check(wiring)

    @staticmethod
    def _key(demand: Demand) -> Any:
        signal = demand.requirement.signal
        return signal if isinstance(signal, str) else demand.number

    def _check(self, wiring: Wiring) -> None:
        """Whatever can be told with no simulation."""
        blank = self._runs(np.full((1, 1, wiring.ports.ny), np.inf))
        for demand in self.demands:
            own, size = demand.requirement, self._probes[self._key(demand)].fn.size
            if self.duration is None and (own.terminal or not wiring.time_invariant):
                raise ValueError(f"{demand.name} needs an end. Give the problem a `duration`.")
            if not self.dt and not wiring.time_invariant:
                raise ValueError(
                    f"{demand.name} is on a plant that depends on time: sample it first."
                )
            if self.duration and own.reach >= self.duration:
                raise ValueError(
                    f"{demand.name} allows {own.reach:g} s, but the duration is only "
                    f"{self.duration:g} s. Give one long enough to show that the response stays settled."
                )
            t = (
                self.clock_for(np.ones(1)).t
                if self.dt and self.duration
                else np.linspace(0, 1e-9, 997)
            )
            with np.errstate(all="ignore"):
                own.corridor(blank.taken(np.zeros(1, int)), t, size, demand.name)

    def _runs(self, first: np.ndarray) -> Runs:
        """From the first outputs, by plant and scenario."""
        count, ny = self.cases.total, first.shape[2]
        r = np.zeros((count, 1, ny)) if self.cases.r is None else self.cases.r
        w = np.zeros((count, 1, 1)) if self.cases.w is None else self.cases.w
        moves, moved = np.diff(r, axis=1), (r != r[:, :1]).any(axis=2)
        step = r[:, -1] - np.where(moved.any(axis=1)[:, None], r[:, 0], first)
        step = np.where(abs(step) <= 1e-12 * abs(r[:, -1]), 0, step)
        upset = np.where(w.any(axis=(1, 2)), w.any(axis=2).argmax(axis=1) * self.dt, np.inf)
        one_way = (moves >= 0).all(axis=1) | (moves <= 0).all(axis=1)
        columns = r[:, -1], step, moved.argmax(axis=1)[:, None] * self.dt, upset[:, None], one_way
        columns += (self._ends.reshape(*self._shape, 1) + self.dt,)  # type: ignore[assignment]
        return Runs(
            *(
                np.broadcast_to(x, (*self._shape, x.shape[-1])).reshape(-1, 1, x.shape[-1])
                for x in columns
            )
        )

    @cached_property
    def runs(self) -> Runs:
        """What a disturbance adds straight to the first output is no step."""
        calm = self.cases._replace(w=None if self.cases.w is None else 0 * self.cases.w)
        record = Recorder(self.recorder.wiring, calm).samples(self._theta, 0)
        return self._runs(record[:, :, 0, self.channels["y"]])

    @cached_property
    def rows(self) -> list[np.ndarray]:
        """For each demand, the runs that it judges."""
        found = []
        for demand in self.demands:
            own, rows = (
                demand.requirement,
                np.flatnonzero(np.outer(demand.plants, demand.scenarios)),
            )
            suits = own.suits(self.runs.taken(rows), demand.name)
            if not suits.reshape(demand.plants.sum(), -1).any(axis=1).all():
                raise ValueError(
                    f"{demand.name} ({own.title}) needs a scenario with {own.lacking}."
                )
            if own.scenarios is not None and not suits.all():
                scenario = rows[~suits][0] % self.cases.total
                raise ValueError(
                    f"{demand.name} names scenarios[{scenario}], which lacks {own.lacking}."
                )
            found.append(rows[suits])
        return found

    def clock_for(
        self, poles: np.ndarray, most: int = MOST_STEPS, least: float | None = None
    ) -> Clock:
        """Fine enough for the fastest of these poles in the s-plane.

        With no duration it is long enough for the slowest, within `most` steps. So it is too if a
        requirement outlasts the duration and `least` seconds are asked for, even 0.
        """
        poles, end = poles[np.isfinite(poles)], self.duration or 0.0
        h = self.dt or 0.25 / abs(poles).max(initial=1e-9)
        if not end or (least is not None and self._outlasted):
            slowest = (-poles.real[poles.real < 0]).min(initial=np.inf)
            latest = max((demand.requirement.reach for demand in self.demands), default=0)
            lines = max(batch.state_count for batch in self.recorder.wiring.batches) * self.dt
            halvings = 1 if self.dt else 8  # leave room for finer steps
            calm = min(self._last_change + 12 / slowest, min(most, self._most // halvings) * h)
            end = max(end, calm + 2 * lines, 2 * latest * (not end), least or 0) or 1.0
        if not self.dt:
            h = max(min(h, end / 4096), end / MOST_STEPS)
            h = self.duration / math.ceil(self.duration / h - 1e-9) if self.duration else h
        return Clock(h, math.ceil(end / h - 1e-6))

    @cached_property
    def _ends(self) -> np.ndarray:
        """For each run, when judging ends for a requirement that may outlast the duration."""
        tails = [s[:, -3:] != s[:, -1:] for s in self.cases[1:3] if s is not None]
        moving = np.any([np.zeros(self.cases.total), *(x.any(axis=(1, 2)) for x in tails)], axis=0)
        moving |= not self.recorder.wiring.time_invariant
        return np.tile(np.where(moving, self.duration or np.inf, np.inf), self._shape[0])

    @cached_property
    def _outlasted(self) -> bool:
        return any(d.requirement.outlasts for d in self.demands) and bool(
            np.isinf(self._ends).any()
        )

    @cached_property
    def _last_change(self) -> float:
        changes = [(s != s[:, -1:]).any(axis=(0, 2)) for s in self.cases[1:3] if s is not None]
        return self.dt * max((np.flatnonzero(x).max(initial=0) for x in changes), default=0)

    def watches(self, clock: Clock) -> list[Watch]:
        return [self._watch(*pair, clock) for pair in zip(self.demands, self.rows, strict=True)]

    def _watch(self, demand: Demand, rows: np.ndarray, clock: Clock) -> Watch:
        own, probe, t = demand.requirement, self._probes[self._key(demand)], clock.t
        ends = self._ends[rows] if own.outlasts else np.array([self.duration or np.inf])
        last = np.minimum(ends / clock.h, clock.steps).round()[:, None, None]
        last = last[:1] if (last == last[0]).all() else last
        k = np.arange(count := int(last.max()) + 1)[:, None]
        runs = self.runs.taken(rows).compact()
        low, high, scale = own.corridor(runs, t[:count], probe.fn.size, demand.name)
        on = k == last if own.terminal else k < last + (not probe.reads_input)
        rest = (0, 0), (0, len(t) - count), (0, 0)
        low, high = (
            np.pad(np.where(on, x, blank), rest, constant_values=blank)
            for x, blank in ((low, -np.inf), (high, np.inf))
        )
        if not (np.isfinite(low) | np.isfinite(high)).any(axis=(1, 2)).all():
            raise ValueError(
                f"{demand.name} limits nothing: a scenario ends, or its next step or disturbance "
                "comes, before there is anything to check."
            )
        shape = len(rows), len(t), probe.fn.size
        corridor = Corridor(*(np.broadcast_to(x, shape) for x in (low, high, scale)))
        return Watch(demand, rows, self.channels[self._key(demand)], corridor)

    def record(self, theta: np.ndarray, clock: Clock) -> np.ndarray:
        """Shape (runs, times, channels)."""
        samples = self.recorder.samples(theta, clock.steps, clock.h)
        return samples.reshape(-1, *samples.shape[2:])

    def accurate(
        self, theta: np.ndarray, poles: np.ndarray, stable: np.ndarray, least: float | None = None
    ) -> tuple[Clock, Any]:
        """A record. In continuous time the step is halved until that changes no stable plant's.

        Given `least`, it runs on until their outputs are still, which a limit can put off.
        """
        record = self.record(theta, clock := self.clock_for(poles, least=least))
        judged = stable.repeat(self.cases.total)
        while (
            least is not None
            and (self._outlasted or not self.duration)
            and clock.steps < self._most
        ):
            y = record[judged & np.isinf(self._ends), :, self.channels["y"]]
            if not (
                np.ptp(y[:, -1 - clock.steps // 8 :], axis=1) > 1e-3 * np.ptp(y, axis=1) + 1e-12
            ).any():
                break
            record = self.record(theta, clock := Clock(clock.h, 2 * clock.steps))
        while not self.dt:
            coarse, clock = record, Clock(clock.h / 2, 2 * clock.steps)
            record = self.record(theta, clock)
            gap, size = abs(record[:, ::2] - coarse).max(axis=1), abs(record).max(axis=1)
            if (settled := (gap <= 1e-5 * size + 1e-12).all(axis=1))[judged].all():
                break
            if clock.steps > MOST_STEPS:
                record[~settled] = np.nan
                break
        return clock, record

    def measure(self, clock: Clock, record: np.ndarray, figures: Figures) -> None:
        t = clock.t
        figures.beyond[[demand.number for demand in self.demands]] = -np.inf
        for demand, rows, channels, corridor in self._in_handfuls(clock):
            own, v = demand.requirement, record[rows, :, channels]
            runs, v = self.runs.taken(rows).compact(), v if self.dt else _with_tops(v)
            found = own.measure(runs, t, v, corridor)
            v = own.scaled(v[None], v[None], runs.recovering.holds(t))[0][0]
            worst = max(figures.beyond[demand.number], corridor.excess(v).max())
            figures.beyond[demand.number] = worst
            for row, value, when in zip(rows.tolist(), *found, strict=True):
                plant, scenario = divmod(row, self.cases.total)
                figures.note(demand, plant, scenario, value, when)

    def _in_handfuls(self, clock: Clock) -> Iterator[Watch]:
        """Each of so few runs that their record fits the processor's cache."""
        for watch in self.watches(clock):
            most = 1 + 2**15 // watch.corridor.low[0].size
            for first in range(0, len(watch.rows), most):
                some = slice(first, first + most)
                corridor = Corridor(*(side[some] for side in watch.corridor))
                yield watch._replace(rows=watch.rows[some], corridor=corridor)

    def refine(self, theta: np.ndarray, poles: np.ndarray, least: float) -> None:
        """Fit the search's clock to this loop, and give each sample near a peak a span of its own."""
        clock = self.clock_for(poles, 4096, least)
        watches, record = self.watches(clock), self.record(theta, clock)
        marks, fixed = [self._marks[-300:]] if clock == self.clock else [], []
        for demand, rows, channels, corridor in watches:
            v, after = (
                record[None, rows, :, channels],
                self.runs.taken(rows).recovering.holds(clock.t),
            )
            outside = corridor.excess(demand.requirement.scaled(v, v, after)[0][0]).max(axis=2)
            around = np.pad(outside, ((0, 0), (1, 1)), constant_values=-np.inf)
            tops = (outside > around[:, :-2]) & (outside >= around[:, 2:])
            times = tops.nonzero()[1][np.argsort(-outside[tops])[:6]]
            marks.append((times[:, None] + np.arange(-1, 3)).ravel())
            changes = sum((side[:, 1:] != side[:, :-1]).any(axis=(0, 2)) for side in corridor[:2])
            where = np.flatnonzero(changes) + 1
            fixed += [where[:: 1 + len(where) // _MOST_SPANS], after[:, :, 0].argmax(axis=1)]
        self.clock, self._marks = clock, np.concatenate(marks)
        even = np.linspace(0, clock.steps, 60), np.geomspace(1, clock.steps, 30)
        edges = np.concatenate([*even, *fixed, self._marks, [clock.steps + 1]]).astype(int)
        self._edges = np.unique(edges.clip(0, clock.steps + 1))
        firsts = self._edges[:-1]
        self._watches = [
            watch._replace(
                corridor=Corridor(
                    np.maximum.reduceat(watch.corridor.low, firsts, axis=1),
                    np.minimum.reduceat(watch.corridor.high, firsts, axis=1),
                    watch.corridor.scale[:, firsts],
                )
            )
            for watch in watches
        ]

    def pieces(self, theta: np.ndarray) -> list[Pieces]:
        assert self.clock
        found = self.recorder.extremes(theta, self._edges, self.clock.h)
        extremes = [
            np.concatenate([v[None], np.moveaxis(p, -1, 0)]).reshape(
                1 + len(theta), -1, *v.shape[2:]
            )
            for v, p in zip(found[:2], found[2:], strict=True)
        ]
        pieces, t = [], self.clock.t
        for demand, rows, channels, (low, high, scale) in self._watches:
            own = (x[..., channels][:, rows] for x in extremes)
            top, bottom = demand.requirement.scaled(
                *own, self.runs.taken(rows).recovering.holds(t)[:, self._edges[:-1]]
            )
            both = np.stack(
                [jets.plus(top, -high) / scale, jets.plus(-bottom, low) / scale], axis=-1
            )
            kept = np.isfinite(np.stack([high, low], axis=-1))
            pieces.append(demand.owning(Pieces.of(both, kept), rows, rows // self.cases.total))
        return pieces


def _with_tops(v: np.ndarray) -> np.ndarray:
    """Each sample that is a peak or a dip moves to the top of the parabola through its neighbours."""
    rise, fall = v[:, 1:-1] - v[:, :-2], v[:, 1:-1] - v[:, 2:]
    turns = rise * fall > 0
    v = v.copy()
    v[:, 1:-1][turns] += (rise - fall)[turns] ** 2 / (8 * (rise + fall)[turns])
    return v
