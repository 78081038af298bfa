"""Multilinear interpolation in a flat table, on a grid or on any coarser copy of it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from robustune.policies.blocks import taken
from robustune.policies.grids import Axis


class Place(NamedTuple):
    """The number of a cell's lowest corner, and how far along each axis of the cell."""

    corner: Any
    shares: list[Any]


class Lattice(NamedTuple):
    """Along each axis, `sizes` points that are evenly spread among the axis's own, ends included.

    Tables are in row-major order, and both ends of a periodic axis have an entry. The sizes may be
    traced, so that one program serves every level of detail.
    """

    axes: Sequence[Axis]
    sizes: Sequence[Any]

    @property
    def strides(self) -> list[Any]:
        return [math.prod(self.sizes[i + 1 :]) for i in range(len(self.axes))]

    def lines(self) -> list[np.ndarray]:
        return [
            np.interp(np.linspace(0, axis.spans, size), np.arange(axis.spans + 1), axis.points)
            for axis, size in zip(self.axes, self.sizes, strict=True)
        ]

    def position(self, x: Array, wrapped: bool = True) -> list[Array]:
        """Of the nearest point on the grid, counted in cells along each axis."""
        position = []
        for i, (axis, size) in enumerate(zip(self.axes, self.sizes, strict=True)):
            value = axis.wrapped(x[i]) if wrapped else x[i]
            if axis.spacing:
                along = lax.clamp(0.0, (value - axis.points[0]) / np.ptp(axis.points), 1.0)
            else:
                along = ((span := axis.span(value)) + axis.share(value, span)) / axis.spans
            position.append(along * (size - 1))
        return position

    def place(self, position: Sequence[Array], first: Any = 0) -> Place:
        """In a table that begins at entry `first`."""
        corner, shares = first, []
        for along, size, stride in zip(position, self.sizes, self.strides, strict=True):
            span = lax.min(along.astype(int), size - 2)
            corner += span * stride
            shares.append(along - span)
        return Place(corner, shares)

    def is_outside(self, x: Array) -> Any:
        beyond = jnp.bool_(False)
        for i, axis in enumerate(self.axes):
            if not axis.periodic:
                slack = 1e-12 * np.ptp(axis.points)
                beyond |= (x[i] < axis.points[0] - slack) | (x[i] > axis.points[-1] + slack)
        return beyond

    def blend(self, table: Array, place: Place) -> Array:
        """A table may have further axes, after the first."""
        offsets: list[Any] = [0]
        for stride in self.strides:
            offsets += [offset + stride for offset in offsets]
        values = taken(table, place.corner + jnp.array(offsets))
        for share in reversed(place.shares):
            low, high = jnp.split(values, 2)
            values = low + share * (high - low)
        return values[0]
