"""The modelling errors that a basin must withstand: additive (eq. 115-116) and parametric (eq. 114)."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from robustune.describing import inputs
from robustune.describing.snapshot import shaped, snapshot
from robustune.plants import Plant, families
from robustune.plants.models import Wrapper
from robustune.problem.loop import ClosedLoop
from robustune.robustness.disturbance import disturbed, half_widths, require_disturbable


class Bound(NamedTuple):
    """An error is `scale(x)` times a point of the unit cube or, if that is a matrix, of the unit ball."""

    size: int
    scale: Callable[[Array], Any]
    is_round: bool = False

    @staticmethod
    def of(given: Any, name: str, size: int, of: str, states: int) -> Bound:
        if given is None:
            return Bound(0, lambda x: jnp.zeros(0))
        if not callable(given):
            fixed = inputs.array(given, name)
            fixed = (
                fixed
                if fixed.shape == (size, size) and size > 1
                else half_widths(fixed, name, size, of)
            )
            return Bound(size, lambda x: fixed, fixed.ndim == 2)
        meaning = f"one number, one for each {of} ({size}), or a matrix of that size"
        traced = snapshot(
            lambda x: jnp.ravel(jnp.asarray(given(x))), name, {"x": shaped(states)}, None, meaning
        ).baked()
        if traced.size not in (1, size, size**2):
            raise ValueError(f"{name} returns {traced.size} numbers, but it must return {meaning}.")
        if traced.size > size:
            return Bound(size, lambda x: traced(x).reshape(size, size), True)
        return Bound(size, traced)

    def at(self, x: Array, unit: Array) -> Array:
        return self.scale(x) @ unit if self.is_round else self.scale(x) * unit

    def farthest(self, way: Array, otherwise: Array) -> Array:
        """The unit point that goes furthest this way."""
        if not self.is_round:
            return jnp.where(way > 0, 1.0, jnp.where(way < 0, -1.0, otherwise))
        way = jnp.where(abs(way).max() > 0, way, otherwise)
        return direction(way)


def direction(way: Array) -> Array:
    """Of length 1; or 0 if it has none."""
    largest = abs(way).max()
    scaled = jnp.where((largest > 0) & (largest < jnp.inf), way / largest, 0)
    return scaled / jnp.sqrt(jnp.maximum(scaled @ scaled, 1))


class Errors:
    """The opponent sets `size` additive units on each step, and a share of each range once."""

    def __init__(
        self, plant: Plant, core: Any, error: Any, disturbance: Any, ranges: dict[str, Any]
    ) -> None:
        states = core.nominal_size
        if disturbance is not None:
            require_disturbable({"the plant": core})
        self.additive = (
            Bound.of(error, "error", states, "state", states),
            Bound.of(disturbance, "disturbance", core.nw, "disturbance", states),
        )
        self.size = sum(bound.size for bound in self.additive)
        self.ranges = {name: _range(given, name, states) for name, given in ranges.items()}
        self.tries = 4 if ranges else 2 if self.size else 1  # climbs from each start
        self._places = [_place(plant, name) for name in ranges]

    def __bool__(self) -> bool:
        return bool(self.size or self.ranges)

    def farthest(self, way: Array, otherwise: Array) -> Array:
        parts = zip(self.additive, *(self._split(x) for x in (way, otherwise)), strict=True)
        return jnp.concatenate([bound.farthest(*rest) for bound, *rest in parts])

    def habits(self, count: int, scales: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Gains from the nominal state to the units, in opposite pairs. Column 0 holds steady units.

        A gradient cannot find a trap that lies the other way, as when braking a swing strands it behind
        a hump. So some habits are steady, some follow each error's own state, and the rest are random
        with heavy tails, so that one state often rules.
        """
        n, size = len(scales), self.size
        gains = rng.normal(size=(count // 2, size, n)) ** 3 / scales
        gains[::4], own = 0, self.additive[0].size
        gains[1::8, :own] = np.eye(own, n) * rng.choice([-1.0, 1.0], (len(gains[1::8]), own, 1))
        half = np.dstack([rng.choice([-1.0, 1.0], (count // 2, size)), gains])
        return np.stack([half, -half], axis=1).reshape(count, size, n + 1)

    def _split(self, units: Array) -> tuple[Array, Array]:
        return units[: self.additive[0].size], units[self.additive[0].size :]

    def advance(
        self, loop: ClosedLoop, k: Array, z: Any, units: Array, shares: Array, on: Array
    ) -> Any:
        """One step of the loop. Errors are off where `on` is 0."""
        x, (error, disturbance), units = loop.x(z), self.additive, on * units
        if self.ranges:
            values = [
                limits(x) @ jnp.stack([1 - s, s])
                for limits, s in zip(self.ranges.values(), shares, strict=True)
            ]
            loop = replace(
                loop, member=replace(loop.member, model=self._varied(loop.member.model, values, on))
            )
        if disturbance.size:
            loop = disturbed(loop, k, disturbance.at(x, self._split(units)[1]))
        plant, memory = following = loop.advance(k, z, loop.act(k, z))
        if not error.size:
            return following
        lift, reached = loop.member.model.lift, loop.x(following)
        moved = lift(reached + error.at(x, self._split(units)[0]))
        return jax.tree.map(lambda z, a, b: z - b + a, plant, moved, lift(reached)), memory

    def _varied(self, model: Any, values: list[Array], on: Array) -> Any:
        if isinstance(model, Wrapper):
            return replace(model, inner=self._varied(model.inner, values, on))
        leaves, structure = jax.tree.flatten(model.params)
        for place, value in zip(self._places, values, strict=True):
            leaves[place] = jnp.where(on > 0, value, leaves[place])
        return replace(model, params=jax.tree.unflatten(structure, leaves))


def _range(given: Any, name: str, states: int) -> Callable[[Array], Any]:
    if callable(given):
        return snapshot(given, name, {"x": shaped(states)}, (2,), "(low, high)").baked()
    [pair] = families.checked_ranges({name: given})
    return lambda x: pair


def _place(plant: Plant, name: str) -> int:
    """Among the leaves of its params."""
    one, other = (jax.tree.leaves(families.varied(plant, {name: x}).params) for x in (0.0, 1.0))
    return next(
        i for i, pair in enumerate(zip(one, other, strict=True)) if not np.array_equal(*pair)
    )
