"""A plot before it is drawn: panels of curves, and the limits on them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np


class NothingToPlot(ValueError):
    """The problem has no such plot. A report gives the reason in its place."""


class Curve(NamedTuple):
    plant: int
    x: np.ndarray
    y: np.ndarray


class Limit(NamedTuple):
    """Everything below `low` or above `high` is forbidden. An infinite side is no limit."""

    demand: Any
    x: np.ndarray
    low: np.ndarray
    high: np.ndarray


class Bars(NamedTuple):
    """At each `x`, what lies between `low` and `high` is forbidden."""

    demand: Any
    x: np.ndarray
    low: np.ndarray
    high: np.ndarray


@dataclass
class Panel:
    label: str
    curves: list[Curve]
    x_range: tuple[float, float]
    y_range: tuple[float, float]
    limits: list[Limit] = field(default_factory=list)
    bars: list[Bars] = field(default_factory=list)
    levels: Sequence[float] = ()  # such as 0 dB
    reference: tuple[np.ndarray, np.ndarray] | None = None
    title: str = ""
    in_degrees: bool = False


class Sheet(NamedTuple):
    rows: Sequence[Sequence[Panel | None]]
    in_frequency: bool
    notes: list[str]


def thinned(x: np.ndarray, y: np.ndarray, most: int) -> tuple[np.ndarray, np.ndarray]:
    """For each row of `y`, about so many points: the extremes of each span, so that no peak is lost."""
    count = y.shape[1]
    if count <= most:
        return np.broadcast_to(x, y.shape), y
    width = -(-2 * count // most)
    spans = np.pad(y, ((0, 0), (0, -count % width)), "edge").reshape(len(y), -1, width)
    firsts = np.arange(0, count, width)
    ends = np.broadcast_to([0, count - 1], (len(y), 2))
    kept = np.hstack([ends, firsts + spans.argmin(axis=2), firsts + spans.argmax(axis=2)])
    kept = np.sort(kept.clip(max=count - 1))
    return x[kept], np.take_along_axis(y, kept, axis=1)


def framed(values: Sequence[Any], limits: Sequence[Limit] = ()) -> tuple[float, float]:
    """A range for these values, and for each limit that is near enough not to flatten them."""
    shown = np.concatenate([np.ravel(v) for v in values])
    shown = shown[np.isfinite(shown)]
    low, high = (shown.min(), shown.max()) if len(shown) else (0.0, 0.0)
    flat = high - low <= 1e-9 * abs(high)
    reach = np.inf if flat else 4 * (high - low)
    sides = np.concatenate([[low, high], *(side for x in limits for side in (x.low, x.high))])
    sides = sides[(sides > low - reach) & (sides < high + reach)]
    low, high = sides.min(), sides.max()
    room = 0.08 * (high - low if high - low > 1e-9 * abs(high) else abs(high) or 1)
    return float(low - room), float(high + room)
