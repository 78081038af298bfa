"""Local policies on a rectangular grid: one in each cell, or a blend of those at its corners."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from numpy.typing import ArrayLike

from robustune.describing import inputs
from robustune.describing.leaves import clipped
from robustune.policies.blocks import Index, taken
from robustune.policies.local import Local, upper_side
from robustune.policies.policy import shown

_MOST_BLENDED_AXES = 8
_MOST_PIECES = 10**8


@dataclass(frozen=True)
class Axis:
    """Rising points along one output. If it is periodic, the last stands for the first."""

    output: int
    points: np.ndarray
    periodic: bool

    @property
    def spans(self) -> int:
        return len(self.points) - 1

    @cached_property
    def spacing(self) -> float | None:
        """If it is even, which saves a search."""
        first, last = self.points[[0, -1]]
        drift = abs(self.points - np.linspace(first, last, len(self.points))).max()
        return float(last - first) / self.spans if drift <= 1e-15 * (last - first) else None

    def wrapped(self, value: Array) -> Array:
        if not self.periodic:
            return value
        period = self.points[-1] - self.points[0]
        return value - period * jnp.floor((value - self.points[0]) / period)

    def span(self, value: Array) -> Array:
        """The one that holds a wrapped value, or else the nearer end's. It may be out by rounding."""
        if self.spacing:
            passed = (value - self.points[0]) * (1 / self.spacing)
            return jnp.where(passed > 0, jnp.minimum(passed, self.spans - 1), 0).astype(int)
        span = jnp.int64(0)
        for bit in reversed(range((self.spans - 1).bit_length())):
            trial = lax.min(span + (1 << bit), self.spans - 1)
            span = jnp.where(value >= taken(self.points, trial), trial, span)
        return span

    def point(self, i: Array) -> Array:
        return self.points[0] + self.spacing * i if self.spacing else taken(self.points, i)

    def share(self, value: Array, span: Array) -> Array:
        """How far along the span a wrapped value lies, from 0 to 1."""
        width = self.spacing or taken(np.diff(self.points), span)
        along = (value - self.point(span)) * (1 / width)
        if self.periodic:
            return along
        return jnp.where(
            value < self.points[0], 0.0, jnp.where(value > self.points[-1], 1.0, along)
        )


class _Gridded(Local):
    periodic: tuple[int, ...]
    _lines: tuple[np.ndarray | None, ...]

    def _lay_out(self, lines: Any, name: str, periodic: Iterable[int] | int) -> list[Axis]:
        if not isinstance(lines, Sequence | np.ndarray | Array) or not len(lines):
            raise ValueError(f"{name} is {lines!r}, but it must hold an array for each output.")
        if all(line is not None and np.ndim(line) == 0 for line in lines):
            lines = [lines]
        lines = [x if x is None else inputs.array(x, f"{name}[{i}]") for i, x in enumerate(lines)]
        for i, line in enumerate(lines):
            if line is not None and (line.ndim != 1 or len(line) < 2 or min(np.diff(line)) <= 0):
                raise ValueError(
                    f"{name}[{i}] is {shown(line)}, but it must be two or more rising numbers, or "
                    "None to leave that output undivided."
                )
        divided = [i for i, line in enumerate(lines) if line is not None]
        if not divided:
            raise ValueError(f"{name} divides no output. For a single piece, use policies.Linear.")
        repeating = np.ravel(periodic if np.isscalar(periodic) else list(periodic))  # type: ignore[arg-type]
        if repeating.dtype == bool or not set(repeating) <= set(divided):
            raise ValueError(
                f"periodic is {periodic!r}, but it must list numbers of outputs among {divided}."
            )
        size = math.prod(len(lines[i]) for i in divided)
        if size > _MOST_PIECES:
            raise ValueError(f"{name} has {size:,} points; the limit is {_MOST_PIECES:,}.")
        self.__dict__.update(
            _lines=tuple(lines),
            periodic=tuple(sorted(set(map(int, repeating)))),
            _outputs=len(lines),
        )
        return self._axes

    @property
    def _axes(self) -> list[Axis]:
        lines = enumerate(self._lines)
        return [Axis(i, line, i in self.periodic) for i, line in lines if line is not None]

    def _offsets(self, error: Array, along: dict[int, Array]) -> Array:
        """An output that is not divided is measured from 0."""
        columns = [along.get(i, jnp.full(self._at_once, error[i])) for i in range(len(error))]
        return jnp.stack(columns, axis=1)

    def _remark(self) -> str:
        return f", periodic={self.periodic}" if self.periodic else ""


class Cells(_Gridded):
    """One piece in each cell between `edges`, about its middle. The outermost cells have no end.

    `edges` has a rising array for each output, or None to leave it undivided. A cell holds its lower
    edge. An output in `periodic` repeats from its last edge.
    """

    def __init__(
        self,
        edges: Sequence[ArrayLike | None],
        u: ArrayLike = 0,
        K: ArrayLike | None = None,
        *,
        periodic: Iterable[int] = (),
        limits: Any = None,
    ) -> None:
        axes = self._lay_out(edges, "edges", periodic)
        super().__init__(tuple(axis.spans for axis in axes), u, K, limits)

    @property
    def edges(self) -> tuple[np.ndarray | None, ...]:
        return self._lines

    def _find(self, k: Array, error: Array) -> tuple[Index, Any]:
        cell = []
        for axis in self._axes:
            value = axis.wrapped(error[axis.output])
            span = axis.span(value)
            if axis.spacing:  # the policy jumps at an edge, so rounding must not move one
                low, high = taken(axis.points, span), taken(axis.points, span + 1)
                span = clipped(span + (value >= high) - (value < low), 0, axis.spans - 1)
            cell.append(span[None])
        return tuple(cell), cell

    def _weigh(self, rows: Any, found: Any, k: Array, error: Array) -> tuple[Any, Array]:
        along = {
            axis.output: axis.wrapped(error[axis.output]) - (axis.point(i) + axis.point(i + 1)) / 2
            for axis, i in zip(self._axes, found, strict=True)
        }
        return np.ones(1), self._offsets(error, along)


class Grid(_Gridded):
    """One piece at each point of a grid. The 2^d around `y - r` are blended multilinearly.

    `points` has a rising array for each output, or None to leave it undivided. Outside the grid,
    the weights are those on its boundary. On an output in `periodic` the last point is the first
    again and has no piece of its own, though `u` and `K` may be given with a copy there.
    """

    def __init__(
        self,
        points: Sequence[ArrayLike | None],
        u: ArrayLike = 0,
        K: ArrayLike | None = None,
        *,
        periodic: Iterable[int] = (),
        limits: Any = None,
    ) -> None:
        axes = self._lay_out(points, "points", periodic)
        if len(axes) > _MOST_BLENDED_AXES:
            raise ValueError(
                f"points divides {len(axes)} outputs, so each step would blend {2 ** len(axes):,} "
                f"pieces. The limit is {_MOST_BLENDED_AXES} outputs: try Cells or Radial."
            )
        for axis in axes:
            if axis.periodic and axis.spans < 2:
                raise ValueError(f"points[{axis.output}] is periodic, so it needs three or more.")
        shape = tuple(len(axis.points) - axis.periodic for axis in axes)
        K = K if K is None else _without_copies(K, "K", axes)
        super().__init__(shape, _without_copies(u, "u", axes), K, limits)

    @property
    def points(self) -> tuple[np.ndarray | None, ...]:
        return self._lines

    @property
    def _at_once(self) -> int:
        return 2 ** len(self.shape)

    def _corners(self, spans: Sequence[Array]) -> list[tuple[Axis, Array, Array]]:
        """For each axis, the span in use and which corners lie on its upper side."""
        parities = np.array(list(itertools.product((0, 1), repeat=len(spans)))).T
        return [
            (axis, span, upper_side(span, row))
            for axis, span, row in zip(self._axes, spans, parities, strict=True)
        ]

    def _find(self, k: Array, error: Array) -> tuple[Index, Any]:
        spans = [axis.span(axis.wrapped(error[axis.output])) for axis in self._axes]
        index = tuple(
            jnp.where(span + upper == axis.spans, 0, span + upper)
            if axis.periodic
            else span + upper
            for axis, span, upper in self._corners(spans)
        )
        return index, spans

    def _weigh(self, rows: Any, found: Any, k: Array, error: Array) -> tuple[Any, Array]:
        weights, along = 1.0, {}
        for axis, span, upper in self._corners(found):
            value = axis.wrapped(error[axis.output])
            share = axis.share(value, span)
            weights *= jnp.where(upper == 1, share, 1 - share)  # type: ignore[assignment]
            along[axis.output] = value - axis.point(span + upper)
        return weights, self._offsets(error, along)


def _without_copies(values: ArrayLike, name: str, axes: Sequence[Axis]) -> np.ndarray:
    given = inputs.array(values, name)
    if given.shape[: len(axes)] != tuple(len(axis.points) for axis in axes):
        return given
    for i, axis in enumerate(axes):
        if axis.periodic:
            gap = abs(given.take(0, i) - given.take(-1, i)).max()
            if gap > 1e-9 * abs(given).max():
                raise ValueError(
                    f"Output {axis.output} is periodic, so its first and last points are one, but "
                    f"{name} differs between them by {gap:g}. Make them equal, or leave the last out."
                )
            given = np.delete(given, -1, i)
    return given
