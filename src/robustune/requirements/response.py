"""Requirements on the response over time. Each keeps a signal within a corridor."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np

from robustune.algebra import jets
from robustune.describing import inputs
from robustune.describing.inputs import counted
from robustune.requirements.requirement import Limited, Requirement, choices, chosen


class Window(NamedTuple):
    begin: np.ndarray
    end: np.ndarray

    def holds(self, t: np.ndarray, wait: float = 0) -> np.ndarray:
        """Shape (rows, times, 1). True from the last time that is not after the wait."""
        h = t[1] - t[0]
        return (t[:, None] + h * (1 - 1e-6) > self.begin + wait) & (t[:, None] + h / 2 < self.end)


class Runs(NamedTuple):
    """What is known of some trajectories whatever the policy. Each array leads with a row for each.

    The second axis has length 1, to broadcast against time, and the third runs along the outputs.
    """

    target: np.ndarray  # the last reference
    step: np.ndarray  # how far it is from the first or, if it is constant, from the first output
    onset: np.ndarray  # the time of that step
    upset: np.ndarray  # the time at which the disturbance begins; infinite if it never does
    one_way: np.ndarray  # whether the reference never turns back
    over: np.ndarray  # when there is no more to judge

    def taken(self, rows: np.ndarray) -> Runs:
        return Runs(*(column[rows] for column in self))

    def compact(self) -> Runs:
        """With one row, if all are the same."""
        same = all((column == column[:1]).all() for column in self)
        return self.taken(np.zeros(1, int)) if same else self

    @property
    def stepping(self) -> Window:
        """From the step until a later disturbance."""
        return Window(
            self.onset,
            np.where(self.upset > self.onset, np.minimum(self.upset, self.over), self.over),
        )

    @property
    def recovering(self) -> Window:
        """From the disturbance until a later step."""
        return Window(self.upset, np.where(self.onset > self.upset, self.onset, self.over))


class Corridor(NamedTuple):
    """Each broadcasts to (rows, times, channels). `scale` is what an excess is a share of."""

    low: Any
    high: Any
    scale: Any

    def excess(self, v: np.ndarray) -> np.ndarray:
        """NaN, which a diverged run ends in, is infinitely far outside."""
        outside = np.maximum(v - self.high, self.low - v) / self.scale
        if not np.isnan(outside.max()):
            return outside
        watched = np.isfinite(self.low) | np.isfinite(self.high)
        return np.where(watched, np.where(np.isnan(outside), np.inf, outside), -np.inf)


class InTime(Requirement):
    """`signal` is "y", "u", "e" for y - r, or a function of `s`."""

    signal: Any
    peaks = True
    terminal: ClassVar[bool] = False
    outlasts: ClassVar[bool] = True  # the duration, if the signals have come to rest by then
    lacking: ClassVar[str] = ""  # what a scenario must have

    def suits(self, runs: Runs, name: str) -> np.ndarray:
        """The runs on which it has a meaning."""
        return np.ones(len(runs.step), bool)

    @property
    def reach(self) -> float:
        """A run must be longer than this after its step or upset."""
        return 0.0

    def corridor(self, runs: Runs, t: np.ndarray, size: int, name: str) -> Corridor:
        raise NotImplementedError

    def scaled(self, high: np.ndarray, low: np.ndarray, after: np.ndarray) -> Any:
        """The jets of the signal's extremes, in the units of the corridor."""
        return high, low

    def measure(self, runs: Runs, t: np.ndarray, v: np.ndarray, corridor: Corridor) -> Any:
        """For each run, the figure and the time that sets it."""
        outside = corridor.excess(v).max(axis=2)
        return np.maximum(outside.max(axis=1) + 1, 0) * self.bound, t[outside.argmax(axis=1)]


@dataclass(frozen=True, eq=False, repr=False)
class _OnOutputs(Limited, InTime):
    _: KW_ONLY
    outputs: Any = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self._set("outputs", choices(self.outputs, "outputs"))

    def _watched(self, runs: Runs, name: str) -> np.ndarray:
        return chosen(self.outputs, range(runs.step.shape[2]), f"{name}.outputs", "output")

    def _stepped(self, runs: Runs, name: str) -> np.ndarray:
        return self._watched(runs, name) & (runs.step != 0)

    def _require_one_way(self, runs: Runs, name: str) -> None:
        if not runs.one_way[..., self._watched(runs, name)].all():
            raise ValueError(
                f"{name} measures one step, but a scenario's reference turns back. Choose the "
                "scenarios that are single steps with `scenarios=`, or use an Envelope."
            )


@dataclass(frozen=True, eq=False, repr=False)
class Overshoot(_OnOutputs):
    """How far an output passes its last reference, in per cent of its step."""

    title, unit, signal, may_be_zero = "Overshoot", "%", "y", True
    lacking = "a step: a reference that differs from the first output"

    @property
    def bound(self) -> float:
        """A response that only nears its reference needs room for rounding."""
        return self.limit or 0.001

    def suits(self, runs: Runs, name: str) -> Any:
        self._require_one_way(runs, name)
        return self._stepped(runs, name).any(axis=(1, 2))

    def corridor(self, runs: Runs, t: np.ndarray, size: int, name: str) -> Corridor:
        room, on = runs.step * self.bound / 100, self._stepped(runs, name) & runs.stepping.holds(t)
        low = np.where(on & (room < 0), runs.target + room, -np.inf)
        high = np.where(on & (room > 0), runs.target + room, np.inf)
        return Corridor(low, high, np.where(room, abs(room), 1))


class _Settles(_OnOutputs):
    """The time from which a signal stays within its corridor."""

    unit = " s"

    @property
    def reach(self) -> float:
        return self.limit

    @property
    def tolerance(self) -> float:
        return 1e-12  # a whole number of samples times dt

    def _within(self, runs: Runs, name: str) -> tuple[Corridor, Window]:
        """The corridor at all times, and when it is watched."""
        raise NotImplementedError

    def corridor(self, runs: Runs, t: np.ndarray, size: int, name: str) -> Corridor:
        (low, high, scale), window = self._within(runs, name)
        on = window.holds(t, self.limit)
        return Corridor(np.where(on, low, -np.inf), np.where(on, high, np.inf), scale)

    def measure(self, runs: Runs, t: np.ndarray, v: np.ndarray, corridor: Corridor) -> Any:
        always, window = self._within(runs, "")
        on = window.holds(t)
        outside = ((always.excess(self.scaled(v[None], v[None], on)[0][0]) > 0) & on).any(axis=2)
        last, end = (len(t) - 1 - x[:, ::-1].argmax(axis=1) for x in (outside, on[:, :, 0]))
        settled = np.where(last < end, t[np.minimum(last + 1, end)] - window.begin[:, 0, 0], np.inf)
        return np.where(outside.any(axis=1), settled, 0), t[last] * outside.any(axis=1)

    def _require_share(self, band: Any) -> None:
        self._set("band", share := inputs.number(band, "band", positive=True))
        if share >= 1:
            raise ValueError(f"band is {share:g}, but it is a share below 1: try {share / 100:g}.")


@dataclass(frozen=True, eq=False, repr=False)
class SettlingTime(_Settles):
    """Seconds from a step until each output stays near its last reference.

    Near is within `band` of that output's step, or `within` this much in its own units. The latter
    needs no step, so it serves starts and disturbances too.
    """

    _: KW_ONLY
    band: Any = None
    within: Any = None

    title, signal = "Settling time", "y"
    lacking = (
        "a step for `band` to be a share of. Give a reference, or `within` in the output's units"
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.within is None:
            self._require_share(0.02 if self.band is None else self.band)
        elif self.band is None:
            self._set("within", inputs.number(self.within, "within", positive=True))
        else:
            raise ValueError("Give band, a share of the step, or within, an amount; not both.")

    def suits(self, runs: Runs, name: str) -> Any:
        self._require_one_way(runs, name)
        return self._stepped(runs, name).any(axis=(1, 2)) | bool(self.within)

    def _within(self, runs: Runs, name: str) -> tuple[Corridor, Window]:
        on = self._watched(runs, name) if self.within else self._stepped(runs, name)
        room = np.where(on, self.within or self.band * abs(runs.step), np.inf)
        upset_only = ~runs.step.any(axis=2, keepdims=True) & np.isfinite(runs.upset)
        corridor = Corridor(runs.target - room, runs.target + room, np.where(on, room, 1))
        return corridor, Window(*np.where(upset_only, runs.recovering, runs.stepping))


@dataclass(frozen=True, eq=False, repr=False)
class DisturbancePeak(_OnOutputs):
    """The largest |y - r| once a disturbance has begun."""

    title, signal, lacking = "Disturbance peak", "e", "a disturbance"

    def suits(self, runs: Runs, name: str) -> np.ndarray:
        return np.isfinite(runs.upset[:, 0, 0])

    def corridor(self, runs: Runs, t: np.ndarray, size: int, name: str) -> Corridor:
        room = np.where(self._watched(runs, name) & runs.recovering.holds(t), self.limit, np.inf)
        return Corridor(-room, room, self.limit)


@dataclass(frozen=True, eq=False, repr=False)
class RecoveryTime(_Settles):
    """Seconds from a disturbance until each |y - r| stays within `band` of its own peak."""

    _: KW_ONLY
    band: float = 0.05

    title, signal, lacking = "Recovery time", "e", "a disturbance"
    suits = DisturbancePeak.suits

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require_share(self.band)

    def _within(self, runs: Runs, name: str) -> tuple[Corridor, Window]:
        room = np.where(self._watched(runs, name), self.band, np.inf)
        return Corridor(-room, room, self.band), runs.recovering

    def scaled(self, high: np.ndarray, low: np.ndarray, after: np.ndarray) -> Any:
        both = np.concatenate([high * after, -low * after], axis=2)
        peak = np.take_along_axis(both, both[:1].argmax(axis=2, keepdims=True), axis=2)
        peak[0] = np.maximum(peak[0], 1e-9 * peak[0].max(axis=2, keepdims=True) + 1e-300)
        return jets.over(high, peak), jets.over(low, peak)


@dataclass(frozen=True, eq=False, repr=False)
class PeakInput(Limited, InTime):
    """The largest |u| that the policy commands."""

    _: KW_ONLY
    inputs: Any = None

    title, signal = "Peak input", "u"

    def __post_init__(self) -> None:
        super().__post_init__()
        self._set("inputs", choices(self.inputs, "inputs"))

    def corridor(self, runs: Runs, t: np.ndarray, size: int, name: str) -> Corridor:
        on = chosen(self.inputs, range(size), f"{name}.inputs", "input")
        room = np.where(on, self.limit, np.inf)
        return Corridor(-room, room, self.limit)


class Between(InTime):
    """Its measure is how far the signal goes outside its limits: negative if it keeps inside."""

    low: Any
    high: Any
    outlasts = False

    def excess(self, value: np.ndarray) -> np.ndarray:
        return value

    def __str__(self) -> str:
        return f"{self.name or self.title}: excess ≤ 0"

    def measure(self, runs: Runs, t: np.ndarray, v: np.ndarray, corridor: Corridor) -> Any:
        outside = corridor._replace(scale=1).excess(v).max(axis=2)
        return outside.max(axis=1), t[outside.argmax(axis=1)]

    def corridor(self, runs: Runs, t: np.ndarray, size: int, name: str) -> Corridor:
        low, high = (
            _over_time(side, blank, f"{name}.{field}", t, size)
            for field, side, blank in (("low", self.low, -math.inf), ("high", self.high, math.inf))
        )
        if (crossed := np.broadcast_to(low > high, (len(t), size))).any():
            raise ValueError(f"{name} has low above high at t={t[crossed.any(axis=1).argmax()]:g}.")
        both = np.vstack([low, high])
        scale = np.where(np.isfinite(both), abs(both), 0).max(axis=0)
        return Corridor(low, high, np.where(scale, scale, 1))


@dataclass(frozen=True, eq=False, repr=False)
class Envelope(Between):
    """Keeps "y", "u", "e" (which is y - r) or any function of `s` between limits.

    A limit is a number, one for each entry, an array with a row for each step, or a function of the
    time in seconds. None, or an infinite value, is no limit.
    """

    signal: str | Callable[[Any], Any]
    low: Any = None
    high: Any = None

    @property
    def title(self) -> str:  # type: ignore[override]
        return f"Envelope{f' of {self.signal}' * isinstance(self.signal, str)}"

    def __post_init__(self) -> None:
        super().__post_init__()
        if not callable(self.signal) and str(self.signal) not in ("y", "u", "e"):
            raise ValueError(
                f"signal is {self.signal!r}, but it must be 'y', 'u', 'e' or a function such as "
                "lambda s: s.x[0]."
            )
        if self.low is None and self.high is None:
            raise ValueError("An Envelope needs `low`, `high` or both.")
        for field, blank in (("low", -math.inf), ("high", math.inf)):
            if (side := getattr(self, field)) is not None and not callable(side):
                self._set(field, inputs.array(inputs.filled(side, blank), field, infinite=True))


def _over_time(side: Any, blank: float, name: str, t: np.ndarray, size: int) -> np.ndarray:
    """One row, or one for each time."""
    if callable(side):
        values = [inputs.filled(side(now), blank) for now in t.tolist()]
        side = inputs.array(values, f"{name}(t) at step ", infinite=True).reshape(len(t), -1)
    side = np.asarray(blank if side is None else side)
    if side.size == 1 or (side.size == size and side.ndim == 1):
        return np.broadcast_to(side.ravel(), (1, size))
    rows = side.reshape(len(side), -1)
    if rows.shape[1] not in (1, size) or len(rows) not in (1, len(t) - 1, len(t)):
        raise ValueError(
            f"{name} has shape {side.shape}, but the signal has {counted(size, 'value')}. Give one "
            f"number, {size}, a function of time, or for a sampled plant a row for each step."
        )
    rows = np.vstack([rows, rows[-1:]]) if len(rows) == len(t) - 1 else rows
    return np.broadcast_to(rows, (len(rows), size))
