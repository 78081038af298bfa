"""What `basin` returns."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from robustune.describing import inputs
from robustune.describing.inputs import counted
from robustune.robustness.shapes import Cells, Ellipsoids

_DRAWS = 2**15


class Section(NamedTuple):
    """The states from which the policy works, if it is begun at time `t`. That is None for a goal."""

    t: float | None
    shape: Ellipsoids | Cells


class Entry(NamedTuple):
    """Where to join: which of a union's basins, counted from 0, and at what time of its trajectory."""

    part: int
    t: float


class Basins:
    """One basin, or the union `a | b` of several. It errs inward, and is no proof."""

    parts: tuple[Basin, ...]  #: the basin of each goal or trajectory

    @property
    def states(self) -> int:
        return self.parts[0].path.shape[1]

    @property
    def times(self) -> np.ndarray:
        """Those at which a trajectory may be joined."""
        return np.unique([own.t or 0.0 for part in self.parts for own in part.sections])

    def contains(self, x: ArrayLike, t: float | None = 0.0) -> Any:
        """Whether the policy works from a nominal state, or from each row, if begun at time `t`.

        `t=None` asks whether there is any such time.
        """
        points, shape = self._points(x)
        inside = np.zeros(len(points), bool)
        for own in self._shapes(t):
            inside[~inside] = own.contains(points[~inside])
        return inside.reshape(shape) if shape else bool(inside[0])

    def __contains__(self, x: ArrayLike) -> bool:
        return bool(np.all(self.contains(x)))

    def entry(self, x: ArrayLike) -> Entry | None:
        """A goal's basin that holds this state, or else the trajectory with the least time left to run."""
        point, shape = self._points(x)
        if shape:
            raise ValueError(f"entry needs one state, but got {len(point)}.")
        options = [
            (0.0 if own.t is None else part.duration - own.t, Entry(i, own.t or 0.0))
            for i, part in enumerate(self.parts)
            for own in part.sections
            if own.shape.contains(point)[0]
        ]
        return min(options)[1] if options else None

    def __or__(self, other: Basins) -> Basins:
        if not isinstance(other, Basins):
            return NotImplemented
        if other.states != self.states:
            raise ValueError(
                f"One basin has {counted(self.states, 'state')} and the other {other.states}."
            )
        union = Basins()
        union.parts = self.parts + other.parts
        return union

    @cached_property
    def volume(self) -> float:
        """At time 0, by sampling, to about 1%."""
        return float(sum(len(x) * each for x, each in self._draws(np.random.default_rng(0))))

    def sample(self, count: int, seed: int = 0) -> np.ndarray:
        """States spread uniformly over it at time 0, a row each."""
        count, rng = (
            inputs.count(count, "count", 1),
            np.random.default_rng(inputs.count(seed, "seed", 0)),
        )
        if not self.volume:
            raise ValueError("The basin is empty, so there is nothing to sample.")
        kept: list[np.ndarray] = []
        while sum(map(len, kept)) < count:
            draws = self._draws(rng)
            most = max(each for x, each in draws if len(x)) if any(len(x) for x, _ in draws) else 1
            kept += [x[rng.random(len(x)) * most < each] for x, each in draws]
        return rng.permutation(np.vstack(kept))[:count]

    def _draws(self, rng: np.random.Generator) -> list[tuple[np.ndarray, float]]:
        shapes, draws = self._shapes(0.0), []
        for i, shape in enumerate(shapes):
            x, each = shape.draw(_DRAWS, rng)
            for earlier in shapes[:i]:
                x = x[~earlier.contains(x)]
            draws.append((x, each))
        return draws

    def _shapes(self, t: float | None) -> list[Ellipsoids | Cells]:
        t = None if t is None else inputs.number(t, "t")
        shapes = [
            own.shape
            for part in self.parts
            for own in part.sections
            if t is None or own.t is None or math.isclose(own.t, t, abs_tol=1e-12)
        ]
        if not shapes:
            times = ", ".join(f"{time:.10g}" for time in self.times)
            raise ValueError(f"The basin has no section at t={t:g}. It has them at {times}.")
        return shapes

    def _points(self, x: ArrayLike) -> tuple[np.ndarray, tuple[int, ...]]:
        """As rows; and the shape of an answer."""
        points = inputs.array(x, "x", infinite=True)
        if self.states == 1 and points.shape[-1:] != (1,):
            points = points[..., None]
        if points.shape[-1:] != (self.states,):
            raise ValueError(
                f"x has shape {points.shape}, but a state has {counted(self.states, 'number')}. Give "
                "one state, or a row for each."
            )
        return points.reshape(-1, self.states), points.shape[:-1]

    def __repr__(self) -> str:
        lines = [f"Basin of volume {self.volume:.4g}: an estimate that errs inward, and no proof"]
        for part in self.parts:
            end = np.array2string(part.path[-1], precision=4, suppress_small=True)
            line = f"  To {end}"
            if part.tried:
                line += f" in {part.duration:.4g} s. {part.tried:,} starts were sampled"
            if not np.isnan(part.coverage):
                line += f", and it holds {part.coverage:.0%} of the evenly spread ones that succeed"
            lines.append(f"{line}. {part.remark}".rstrip())
        return "\n".join(lines)


@dataclass(eq=False, repr=False)
class Basin(Basins):
    """What `basin` returns for one goal or trajectory. The evidence is of its starts at time 0."""

    sections: tuple[Section, ...]  #: the sets themselves
    path: np.ndarray  #: the nominal states, a row a step; one row for a goal
    duration: float  #: of the runs
    target: (
        np.ndarray | None
    )  #: how far each nominal state may end from the goal, if that was fitted
    voids: np.ndarray  #: sampled starts that fail, which the first estimate had held
    islands: np.ndarray  #: sampled starts that succeed, but that the estimate leaves out
    coverage: float  #: the share of the sampled successes that it holds; NaN if there were none
    tried: int  #: how many starts were sampled
    remark: str

    def __post_init__(self) -> None:
        self.parts = (self,)

    @staticmethod
    def empty(goal: np.ndarray, why: str) -> Basin:
        """`goal` is one row."""
        none = goal[:0]
        nothing = Section(None, Ellipsoids(none, np.zeros(0), np.eye(goal.size), goal[[0, 0]]))
        return Basin((nothing,), goal, 0.0, None, none, none, np.nan, 0, f"It is empty: {why}.")
