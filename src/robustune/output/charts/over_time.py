"""Responses: a column for each scenario, and a row for each signal."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

from robustune.output.charts.sheets import (
    Curve,
    Limit,
    NothingToPlot,
    Panel,
    Sheet,
    framed,
    thinned,
)
from robustune.output.charts.study import Study
from robustune.problem.judging.linearised import in_s_plane
from robustune.problem.judging.responses import Clock, Responses, Watch
from robustune.problem.scenario import Cases
from robustune.requirements.requirement import choices, chosen
from robustune.requirements.response import Corridor, RecoveryTime

_MOST_COLUMNS, _MOST_ROWS = 4, 8
_MOST_SAMPLES = 2**22  # of one signal over all runs, where the horizon is ours to choose


class Column(NamedTuple):
    title: str
    scenario: int
    record: np.ndarray  # shape (plants, times, channels)


class Signal(NamedTuple):
    """One row. `watches` are the limits on it."""

    label: str
    kind: str  # "y", "u", "function", or "share" for an error over its own peak
    channel: int
    entry: int
    watches: list[Watch]


def responses(study: Study, scenarios: Any = None) -> Sheet:
    judge, notes = study.judge, list[str]()
    drawn = judge.delays == 0
    if not drawn.all():
        reason = "A continuous plant with a delay cannot be simulated"
        advice = "Sample the plants, as in plant.sampled(dt), to see their responses."
        if not drawn.any():
            raise NothingToPlot(f"{reason}. {advice}")
        notes.append(f"{reason}. Left out: {study.listed(~drawn)}. {advice}")
    clock, columns = _columns(study, scenarios, notes)
    watches = judge.responses.watches(clock) if judge.responses.demands else []
    signals = _signals(study, watches, notes)
    plants = np.flatnonzero(drawn)
    views = [_View(study, clock, column, plants, watches) for column in columns]
    rows = [[view.panel(signal) for view in views] for signal in signals]
    if any(view.limits_differ for view in views):
        notes.append("Where a limit differs between plants, that of the worst is drawn.")
    if any(view.is_cut for view in views):
        notes.append(f"The runs last {clock.t[-1]:.4g} s, and are shown until they have settled.")
    if any(view.overflows for view in views):
        notes.append("A run that is unstable or diverges may leave the frame.")
    if study.problem._given["noise"]:
        notes.append("Noise is left out.")
    rows = [row for row in rows if any(row)]
    for panel, column in zip(rows[0], columns, strict=True):
        assert panel
        panel.title = column.title
    return Sheet(rows, False, notes)


def _columns(study: Study, scenarios: Any, notes: list[str]) -> tuple[Clock, list[Column]]:
    judge, given = study.judge, study.problem.scenarios
    cases, noun = judge.responses.cases, "scenario" if given else "start"
    if scenarios is not None:
        among = given or range(cases.total)
        shown = np.flatnonzero(chosen(choices(scenarios, "scenarios"), among, "scenarios", noun))
    elif cases.total > _MOST_COLUMNS:
        shown, which = _telling(study)
        notes.append(f"These are the {which} {len(shown)} of {cases.total:,} {noun}s.")
    else:
        shown = np.arange(cases.total)
    titles = [(given and given[i].name) or f"{noun} {i}" for i in shown]
    if judge.responses.demands:
        clock, record = judge.record(study.rest)
        record = record.reshape(-1, cases.total, *record.shape[1:])
        records = [record[:, i] for i in shown]
    else:
        clock, records = _recorded(study, cases.taken(shown))
        if cases.total == 1 and not records[0].any():
            steps = np.eye(judge.wiring.ports.ny)[:_MOST_COLUMNS, None]
            shown = np.arange(len(steps))
            clock, records = _recorded(study, Cases(cases.x0[0 * shown], steps))
            titles = [f"unit step in r{f'[{i}]' * (len(steps) > 1)}" for i in shown]
            notes.append("Nothing in the problem moves the loop, so the reference is stepped.")
    return clock, list(map(Column, titles, shown.tolist(), records))


def _telling(study: Study) -> tuple[np.ndarray, str]:
    """The scenarios most worth their room, and a word for them."""
    judge, objective = study.judge, study.problem._route.objective
    order, which = np.arange(objective.cases.total), "first"
    if timed := [demand.number for demand in judge.responses.demands]:
        excess, scenario = study.report.excess[timed], study.report.figures.scenario[timed]
        worst = np.take_along_axis(scenario, np.argsort(-excess, axis=1), axis=1)
        worst = worst[np.argsort(-excess.max(axis=1))].T.ravel()
        return np.array([*dict.fromkeys(worst[worst >= 0].tolist())][:_MOST_COLUMNS]), "worst"
    if study.dt and study.problem.has_cost:
        costs = objective.rollouts(study.theta, _clock(study, _MOST_COLUMNS)[0].steps).costs
        costs = np.nan_to_num(costs, nan=np.inf)[study.rest.stable | ~study.rest.stable.any()]
        order, which = np.argsort(-costs.max(axis=0), kind="stable"), "costliest"
    return order[:_MOST_COLUMNS], which


def _clock(study: Study, columns: int) -> tuple[Clock, np.ndarray]:
    """For a problem that has no requirement over time; and the poles that its step must resolve."""
    every = [np.zeros(0), *(rest.poles[rest.found].ravel() for rest in study.rest.equilibria)]
    poles = in_s_plane(np.concatenate(every)[None], study.dt)[0]
    poles = poles[np.isfinite(poles)]
    # Stable loops set the horizon. With none, it is long enough to show the growth.
    slow = study.rest.poles if len(study.rest.poles) else -abs(poles[poles.real > -1e-9])
    if not study.judge.batches and study.problem.duration is None:
        slow = np.array([math.log(study.problem._route.objective.discount) / (study.dt or 1)])
    most = max(_MOST_SAMPLES // (len(study.labels) * columns), 4096)
    return study.judge.responses.clock_for(
        np.append(slow, 1j * abs(poles)), min(most, 2**17)
    ), poles


def _recorded(study: Study, cases: Cases) -> tuple[Clock, list[np.ndarray]]:
    clock, poles = _clock(study, cases.total)
    own = Responses(study.judge.wiring, cases, [], clock.h * clock.steps)
    clock, record = own.accurate(study.theta, poles, study.rest.stable & (study.judge.delays == 0))
    return clock, list(record.reshape(-1, cases.total, *record.shape[1:]).swapaxes(0, 1))


def _signals(study: Study, watches: list[Watch], notes: list[str]) -> list[Signal]:
    """Limits on the error are drawn on the output, about its reference."""
    channels = study.judge.responses.channels
    plain = [w for w in watches if not isinstance(w.demand.requirement, RecoveryTime)]
    groups = [
        (name, name, channels[name], [w for w in plain if w.demand.requirement.signal in signals])
        for name, signals in (("y", ("y", "e")), ("u", ("u",)))
    ]
    if shares := [w for w in watches if isinstance(w.demand.requirement, RecoveryTime)]:
        groups.append(("error", "share", channels["e"], shares))
    groups += [
        (w.demand.requirement.name or w.demand.name, "function", w.channels, [w])
        for w in watches
        if callable(w.demand.requirement.signal)
    ]
    signals = []
    for name, kind, span, own in groups:
        size = int(span.stop - span.start)
        for i in range(size):
            on = [w for w in own if any(np.isfinite(x[..., i]).any() for x in w.corridor[:2])]
            if on or kind in ("y", "u"):
                label = name + f"[{i}]" * (size > 1) + " / its peak" * (kind == "share")
                signals.append(Signal(label, kind, span.start + i, i, on))
    if len(signals) > _MOST_ROWS:
        notes.append(f"These are {_MOST_ROWS} of {len(signals)} signals: first those with limits.")
        ranked = sorted(
            range(len(signals)), key=lambda i: (not signals[i].watches, signals[i].entry)
        )
        signals = [signals[i] for i in sorted(ranked[:_MOST_ROWS])]
    return signals


class _View:
    """One scenario: which runs set the scales, and for how long they are shown."""

    def __init__(
        self, study: Study, clock: Clock, column: Column, plants: np.ndarray, watches: list[Watch]
    ) -> None:
        self.study, self.plants, self.t = study, plants, clock.t
        self.responses, self.record = study.judge.responses, column.record
        self.runs = np.arange(len(study.labels)) * self.responses.cases.total + column.scenario
        y, e = (self.record[plants, :, self.responses.channels[key]] for key in "ye")
        # Taken from the plant on which y is least, where the subtraction loses least.
        size = np.nan_to_num(abs(y).max(axis=2), nan=np.inf, posinf=np.inf)
        peaks = size.max(axis=1)
        self.r = (y - e)[peaks.argmin()]
        scale = max(size[:, 0].max(), abs(self.r[np.isfinite(self.r)]).max(initial=0)) or 1
        tame = study.rest.stable[plants] & (peaks < 1e100)
        if tame.any():
            tame &= peaks <= 100 * max(np.quantile(peaks[tame], 0.25), scale)
        self.overflows, self.end = not tame.all(), len(self.t)
        self.limits_differ = self.is_cut = False
        if not tame.any():
            tame[size.clip(max=1e100).sum(axis=1).argmin()] = True
            beyond = np.flatnonzero(size[tame][0] > 100 * scale)
            self.end = max(beyond[0] + 1, 2) if len(beyond) else self.end
        elif tame.all() or study.problem.duration is None:
            eventful = max(_moving(self.record[plants[tame]]), self._last_limit(watches))
            longest = len(self.t) / (2 if study.problem.duration else 1)
            if (end := math.ceil(1.5 * eventful) + 8) < longest:
                self.end, self.is_cut = end, True
        self.tame = tame

    def _last_limit(self, watches: list[Watch]) -> int:
        """The last sample at which a limit changes or is broken."""
        last = 0
        for demand, rows, channels, corridor in watches:
            own, here = demand.requirement, np.isin(rows, self.runs)
            if here.any():
                corridor = Corridor(*(x[here] for x in corridor))
                v = self.record[None, rows[here] // self.responses.cases.total, :, channels]
                after = self.responses.runs.taken(rows[here]).recovering.holds(self.t)
                events = corridor.excess(own.scaled(v, v, after)[0][0]).max(axis=(0, 2)) > 0
                for side in corridor[:2]:  # a limit on the input always ends before the last sample
                    events[1:-1] |= (side[:, 1:-1] != side[:, :-2]).any(axis=(0, 2))
                events[-1] |= own.terminal
                last = max(last, np.flatnonzero(events).max(initial=0))
        return last

    def panel(self, signal: Signal) -> Panel | None:
        limits = [limit for watch in signal.watches if (limit := self._limit(signal, watch))]
        if not limits and signal.kind not in ("y", "u"):
            return None
        t, v = self.t[: self.end], self._values(signal)[self.plants, : self.end]
        r = self.r[: self.end, signal.entry]
        reference = (t, r) if signal.kind == "y" and r.any() else None
        if held := signal.kind == "u" and self.study.dt:
            v = np.hstack([v[:, :-1], v[:, -2:-1]])  # the last is never applied
        y_range = framed([v[self.tame], r if reference else ()], limits)
        if held and len(t) <= 1000:
            t, v = t.repeat(2)[1:], v.repeat(2, axis=1)[:, :-1]
        points = thinned(t, v, 2000 if len(v) <= 50 else 300)
        curves = list(map(Curve, self.plants.tolist(), *points))
        return Panel(signal.label, curves, (0, t[-1]), y_range, limits, reference=reference)

    def _values(self, signal: Signal) -> np.ndarray:
        if signal.kind != "share":
            return self.record[:, :, signal.channel]
        e = self.record[None, :, :, self.responses.channels["e"]]
        after = self.responses.runs.taken(self.runs).recovering.holds(self.t)
        shares = signal.watches[0].demand.requirement.scaled(e, e, after)[0][0]
        return np.where(after, shares, np.nan)[:, :, signal.entry]

    def _limit(self, signal: Signal, watch: Watch) -> Limit | None:
        rows = np.flatnonzero(np.isin(watch.rows, self.runs))
        low, high = (side[rows, : self.end, signal.entry] for side in watch.corridor[:2])
        if not (np.isfinite(low) | np.isfinite(high)).any():
            return None
        worst = 0
        if not (np.allclose(low, low[0]) and np.allclose(high, high[0])):
            plants = watch.rows[rows] // self.responses.cases.total
            worst = self.study.report.excess[watch.demand.number, plants].argmax()
            self.limits_differ = True
        about = signal.kind == "y" and watch.demand.requirement.signal == "e"
        shift = self.r[: self.end, signal.entry] if about else 0
        return Limit(watch.demand, self.t[: self.end], low[worst] + shift, high[worst] + shift)


def _moving(record: np.ndarray) -> int:
    """The last sample at which some signal is over 1% of its range from where it ends."""
    gaps = abs(record - record[:, -1:]).max(axis=0)
    moving = np.flatnonzero((gaps > 0.01 * gaps.max(axis=0)).any(axis=1))
    return int(moving[-1]) if len(moving) else record.shape[1]
