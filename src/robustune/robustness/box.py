"""A box of plant parameters, and searches within it that share their evaluations.

A plant may come from any Python function, and its order may change with a delay, so these searches
use no derivatives. Judging a hundred plants costs little more than judging one. So each search is a
generator, which yields points and is sent their scores, and all of them advance together.
"""

from __future__ import annotations

import itertools
import os
from collections.abc import Callable, Generator, Iterable, Sequence
from typing import Any, TypeVar

import numpy as np

from robustune.describing import inputs
from robustune.plants import Plant, families
from robustune.policies import Policy

T = TypeVar("T")
Search = Generator[np.ndarray, np.ndarray, T]

MOST_RANGES = 64
_MOST_CORNERS, _SUMMITS, _MOST_MOVES, _FINEST = 64, 3, 30, 1e-3


class Box:
    """A point has an entry from 0 to 1 for each range. The arguments are as in `families`."""

    def __init__(
        self, caller: str, source: families.Source, ranges: dict[str, Any], log: str | Iterable[str]
    ) -> None:
        require_ranges(caller, ranges)
        if not isinstance(log, Iterable):
            raise TypeError(
                f"log is {log!r}, but it must be the name of a range, or a list of them."
            )
        logs = [log] if isinstance(log, str) else list(log)
        families.samples(source, 1, log=logs, **ranges)  # which checks them all
        if len(ranges) > MOST_RANGES:
            raise ValueError(f"There are {len(ranges)} ranges; the limit is {MOST_RANGES}.")
        self.source, self.names = source, list(ranges)
        self.low, self.high = np.array(families.checked_ranges(ranges)).T
        self.logs = np.isin(self.names, logs)

    def values(self, points: np.ndarray) -> np.ndarray:
        with np.errstate(all="ignore"):
            geometric = self.low ** (1 - points) * self.high**points
        values = np.where(self.logs, geometric, self.low * (1 - points) + self.high * points)
        return values.clip(self.low, self.high)

    def point(self, values: np.ndarray) -> np.ndarray:
        with np.errstate(all="ignore"):
            low, value, high = (
                np.where(self.logs, np.log(x), x) for x in (self.low, values, self.high)
            )
        return (value - low) / np.where(high > low, high - low, 1)

    def named(self, point: np.ndarray) -> dict[str, float]:
        return dict(zip(self.names, self.values(point).tolist(), strict=True))

    def plants(self, points: np.ndarray) -> list[Plant]:
        return families.at_points(self.source, self.names, self.values(points))


def require_ranges(caller: str, ranges: dict[str, Any]) -> None:
    """A misspelt option arrives among them."""
    for name, given in ranges.items():
        if given is None or np.isscalar(given) or isinstance(given, os.PathLike | Policy):
            raise TypeError(
                f"{caller}() has no option {name!r}. If that is a parameter of the plant, give its "
                f"range as {name}=(low, high)."
            )


def sobol(size: int, count: int, seed: int) -> np.ndarray:
    from scipy.stats import qmc  # slow to import

    sequence = qmc.Sobol(size, seed=inputs.count(seed, "seed", 0))
    return sequence.random_base2((count - 1).bit_length())[:count]


def corners(size: int, seed: int = 0) -> np.ndarray:
    """All of them, or a selection if there are too many."""
    if 2**size <= _MOST_CORNERS:
        return np.array(list(itertools.product((0.0, 1.0), repeat=size)))
    return sobol(size, _MOST_CORNERS, seed).round()


def spread(size: int, samples: int, seed: int) -> np.ndarray:
    """The corners, and samples between them."""
    if (samples := inputs.count(samples, "samples", 1)) > families.MOST_PLANTS:
        raise ValueError(f"samples is {samples:,}; the limit is {families.MOST_PLANTS:,}.")
    return np.vstack([corners(size, seed), sobol(size, samples, seed)])


class Scores:
    """Remembers what `measure` says of each plant: a row of figures, where higher is worse."""

    def __init__(self, box: Box, measure: Callable[[list[Plant]], np.ndarray]) -> None:
        self.box, self._measure = box, measure
        self.known: dict[bytes, np.ndarray] = {}

    def __call__(self, points: np.ndarray) -> np.ndarray:
        keys = [values.tobytes() for values in self.box.values(points)]
        if new := {key: p for key, p in zip(keys, points, strict=True) if key not in self.known}:
            rows = self._measure(self.box.plants(np.array(list(new.values()))))
            self.known.update(zip(new, rows, strict=True))
        return np.array([self.known[key] for key in keys])

    def run(self, search: Search[T]) -> T:
        try:
            points = next(search)
            while True:
                points = search.send(self(points))
        except StopIteration as end:
            return end.value


def together(searches: Sequence[Search[T]]) -> Search[list[T]]:
    """Several searches as one."""
    results: list[Any] = [None] * len(searches)
    replies: dict[int, Any] = dict.fromkeys(range(len(searches)))
    while True:
        asked = {}
        for i, reply in replies.items():
            try:
                asked[i] = searches[i].send(reply)
            except StopIteration as end:
                results[i] = end.value
        if not asked:
            return results
        scores = yield np.vstack(list(asked.values()))
        ends = np.cumsum([len(points) for points in asked.values()])
        replies = dict(zip(asked, np.split(scores, ends[:-1]), strict=True))


def highest(
    points: np.ndarray, figure: int, low: Any = 0.0, high: Any = 1.0
) -> Search[tuple[np.ndarray, float]]:
    """Where one figure is greatest within bounds, climbing from the best few points that lie apart."""
    scores = (yield points)[:, figure]
    shares = (points - low) / np.maximum(high - low, 1e-300)
    starts: list[int] = []
    for i in np.argsort(-scores, kind="stable"):
        if len(starts) < _SUMMITS and all(abs(shares[i] - shares[j]).max() > 0.2 for j in starts):
            starts.append(i)
    climbs = [_climb(points[i], scores[i], figure, low, high) for i in starts]
    return max((yield from together(climbs)), key=lambda summit: summit[1])


def _climb(
    point: np.ndarray, score: float, figure: int, low: Any, high: Any
) -> Search[tuple[np.ndarray, float]]:
    """A pattern search: steps along each axis, their best sum, and the last moves carried on."""
    size, reach, trail = len(point), 0.15, [point]
    steps = np.array([0, 1, -1, 1 / 4, -1 / 4, 1 / 16, -1 / 16])
    for _ in range(_MOST_MOVES):
        if reach < _FINEST or not np.isfinite(score):
            break
        moves = reach * steps[:, None] * (high - low) * np.ones(size)
        near = (point + moves[:, :, None] * np.eye(size)).clip(low, high).reshape(-1, size)
        scores = (yield near)[:, figure]
        if scores.max() <= score:
            reach /= 64
            continue
        chosen = scores.reshape(-1, size).argmax(axis=0)
        summed = moves[chosen, np.arange(size)]
        ways = np.array([summed, point + summed - trail[-2:][0]])
        far = (point + np.kron(np.array([[0.5], [1], [2], [4], [8]]), ways)).clip(low, high)
        if size > 1:
            near, scores = np.vstack([near, far]), np.append(scores, (yield far)[:, figure])
        trail.append(point := near[scores.argmax()])
        score, reach = scores.max(), min(0.15, 2 * reach * abs(steps[chosen]).max())
    return point, score
