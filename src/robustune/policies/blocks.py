"""Parameters that fall into blocks, of which only a few act on any step."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

Index = tuple[Array, ...] | None  # for each axis, the places of the blocks in use; None for all


@dataclass(frozen=True)
class Blocks:
    """A law without memory, in two halves: finding the blocks in use, and acting with them alone."""

    shape: tuple[int, ...]  # the leading axes of each parameter in `names`
    names: tuple[str, ...]
    find: Callable[[Array, Array], tuple[Index, Any]]  # from k and y - r; and what else it learnt
    act: Callable[[Any, Any, Array, Array], Array]  # u from `rows`, what was learnt, k and y - r
    at_once: int = 1
    returns: bool = False  # whether a trajectory may leave a block and come back to it

    @property
    def count(self) -> int:
        return math.prod(self.shape)

    def rows(self, params: dict[str, Any], index: Index) -> dict[str, Any]:
        """The parameters, with a row for each block in use in place of the leading axes."""
        if index is None:
            return params
        return params | {name: taken(params[name], index) for name in self.names}

    def numbers(self, index: Index) -> Any:
        """Of the blocks in use, counting in row-major order."""
        if index is None:
            return np.arange(self.count)
        return sum(i * math.prod(self.shape[axis + 1 :]) for axis, i in enumerate(index))

    def whole(self, params: Any, k: Array, t: Array, memory: Any, y: Array, r: Array) -> Any:
        """Both halves, as `Law.act`."""
        index, found = self.find(k, y - r)
        return self.act(self.rows(params, index), found, k, y - r), memory

    @staticmethod
    def one_a_step(act: Callable[..., Any], steps: int, names: Sequence[str]) -> Blocks:
        """For a `Law.act` that reads row k of these parameters."""

        def with_row(rows: Any, found: None, k: Array, error: Array) -> Array:
            return act(rows, 0, None, (), error, np.zeros(len(error)))[0]

        return Blocks((steps,), tuple(names), lambda k, _: ((k[None],), None), with_row)


class Patched(NamedTuple):
    """A table with some entries fixed, put together only where it is read."""

    tuned: Any
    places: np.ndarray  # of each entry in `tuned`, or -1
    fixed: Any


def taken(table: Any, index: Any) -> Array:
    """`table[index]`, for an index that is not negative."""
    if isinstance(table, Patched):
        places = taken(table.places, index)
        tuned = taken(table.tuned, jnp.maximum(places, 0))
        return jnp.where(places < 0, taken(table.fixed, index), tuned)
    return jnp.asarray(table).at[index].get(mode="clip", wrap_negative_indices=False)
