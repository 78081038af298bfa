"""Constraints by the augmented Lagrangian: a price on each watched value at each step."""

from __future__ import annotations

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

FEASIBLE = 1e-8  # the error allowed in a constraint, as a share of its scale
_STIFFEST = 1e10  # times the first stiffness


class Ranges(NamedTuple):
    """Each has a row for each step and one for the end, and a column for each watched value."""

    low: Any
    high: Any
    sizes: Any  # of each column's limits, or 0; with one row
    # Each entry's column. Spreading a row through this table keeps the work on a short plan in
    # loops, where broadcasting would have it written out, at several times the time to compile.
    columns: Any

    @staticmethod
    def of(low: np.ndarray, high: np.ndarray) -> Ranges:
        sizes = np.where(np.isfinite([low, high]), np.abs([low, high]), 0.0).max((0, 1))
        return Ranges(low, high, sizes, np.indices(low.shape)[1])

    def spread(self, row: Array) -> Array:
        return row.at[self.columns].get(mode="promise_in_bounds", wrap_negative_indices=False)


class Prices(NamedTuple):
    multipliers: Array  # λ, shaped as the ranges are
    stiffness: Array  # ρ, likewise; it is the same down each column
    scale: Array  # that each error is a share of: the size of its limits, or else 1
    hardening: Array  # how much ρ has grown
    last_error: Array  # when λ last changed

    @staticmethod
    def of(multipliers: Array, hardening: Array) -> Prices:
        ones = jnp.ones_like(multipliers)
        return Prices(multipliers, ones, ones, hardening, jnp.float64(jnp.inf))

    def scaled(self, ranges: Ranges, watched: Array, cost: Array) -> Prices:
        """Missing a limit by the value's own size, on one step, costs a twentieth of the plan."""
        size = jnp.maximum(ranges.sizes, abs(watched).max(0))
        known = (size > 1e-9) & (abs(cost) > 0)  # a plan at rest tells nothing of either
        size = jnp.where(size > 1e-9, size, 1.0)
        stiffness = 0.1 * jnp.where(known, abs(cost), jnp.maximum(abs(cost), 1.0)) / size**2
        scale = jnp.where(ranges.sizes > 0, ranges.sizes, 1.0)
        most = ranges.spread(1e4 * stiffness * size)  # more is a relic of limits that were not met
        multipliers = jnp.clip(self.multipliers, -most, most)
        return Prices(
            multipliers, ranges.spread(self.hardening * stiffness), ranges.spread(scale), *self[3:]
        )

    def carried(self, ranges: Ranges, watched: Array) -> tuple[Array, Array]:
        """The multipliers and hardening for the same problem a step later."""
        force, pressed = self.force(ranges, watched), self.error(ranges, watched) > FEASIBLE
        # The last row prices the end, and stays there.
        shifted = jnp.concatenate([force[1:-1], force[-2:]])
        shifted = jnp.where(jnp.isfinite(ranges.low) | jnp.isfinite(ranges.high), shifted, 0.0)
        return shifted, jnp.clip(self.hardening * jnp.where(pressed, 2, 0.5), 1, 1e3)

    def force(self, ranges: Ranges, watched: Array) -> Array:
        """The penalty's slope, which is also the next estimate of λ."""
        shifted = watched + self.multipliers / self.stiffness
        return self.stiffness * (shifted - jnp.clip(shifted, ranges.low, ranges.high))

    def curvature(self, ranges: Ranges, watched: Array) -> Array:
        pressed = (self.force(ranges, watched) != 0) | (ranges.low == ranges.high)
        return jnp.where(pressed, self.stiffness, 0.0)

    def penalty(self, ranges: Ranges, watched: Array) -> Array:
        return 0.5 * jnp.sum(self.force(ranges, watched) ** 2 / self.stiffness)

    def errors(self, ranges: Ranges, watched: Array) -> Array:
        """How far each value is past its limit or, if it has a price, short of it."""
        return (self.force(ranges, watched) - self.multipliers) / self.stiffness

    def error(self, ranges: Ranges, watched: Array) -> Array:
        return jnp.max(abs(self.errors(ranges, watched)) / self.scale)

    def updated(self, ranges: Ranges, watched: Array) -> Prices:
        error = self.error(ranges, watched)
        growth = jnp.where(error > 0.1 * self.last_error, 10.0, 1.0)
        force = self.force(ranges, watched)
        return Prices(force, growth * self.stiffness, self.scale, growth * self.hardening, error)

    @property
    def is_hopeless(self) -> Array:
        return self.hardening > _STIFFEST
