"""Local policies in the cells of a k-d tree, whose cuts may lie in any direction."""

from __future__ import annotations

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from numpy.typing import ArrayLike

from robustune.describing import inputs
from robustune.describing.inputs import counted
from robustune.policies.blocks import Index, taken
from robustune.policies.centres import checked_periods
from robustune.policies.local import Local


class Tree(Local):
    """One piece in each cell, about `origin`. With e = `y - r - origin`, cuts lead to the cell.

    `cuts` has a row (normal, level) for each, and `branches` says where e goes next: its first entry
    if `normal · e < level`, or else its second. A branch is the number of a later cut, or -1 - j for
    cell j. An output with an entry in `periods` is first brought within half of it from the origin.
    """

    cuts: np.ndarray
    branches: np.ndarray
    origin: np.ndarray
    periods: np.ndarray

    def __init__(
        self,
        cuts: ArrayLike = (),
        branches: ArrayLike = (),
        u: ArrayLike = 0,
        K: ArrayLike | None = None,
        *,
        origin: ArrayLike,
        periods: Any = None,
        limits: Any = None,
    ) -> None:
        centre = inputs.array(origin, "origin").reshape(-1)
        planes, links = inputs.array(cuts, "cuts"), inputs.array(branches, "branches")
        ny, count = len(centre), len(np.atleast_2d(planes)) * bool(planes.size)
        if (planes.size or links.size) and (planes.shape, links.shape) != (
            (count, ny + 1),
            (count, 2),
        ):
            raise ValueError(
                f"cuts has shape {planes.shape} and branches {links.shape}, but origin has "
                f"{counted(ny, 'output')}, so they need shapes (cuts, {ny + 1}) and (cuts, 2)."
            )
        links = links.reshape(count, 2)
        whole = not count or sorted(links.flat) == [*range(-count - 1, 0), *range(1, count)]
        if not whole or ((links >= 0) & (links <= np.arange(count)[:, None])).any():
            raise ValueError(
                f"branches must name each cell from -1 to {-count - 1} once, and each cut but the "
                "first once, from an earlier row."
            )
        self.__dict__["_outputs"] = ny
        super().__init__((count + 1,), u, K, limits)
        links = links.astype(int)
        links.setflags(write=False)
        self.__dict__.update(
            cuts=planes.reshape(count, ny + 1),
            branches=links,
            origin=centre,
            periods=checked_periods(periods, ny),
        )

    @property
    def depth(self) -> int:
        """The most cuts on the way to a cell."""
        depths = np.ones(len(self.cuts), int)
        for i, branches in enumerate(self.branches):
            depths[branches[branches > 0]] = depths[i] + 1
        return int(depths.max(initial=0))

    def _offset(self, error: Any, xp: Any = jnp) -> Any:
        """e, for one y - r or for each in an array."""
        e = error - self.origin
        if not self.periods.any():
            return e
        return e - self.periods * xp.floor(
            e * (1 / np.where(self.periods, self.periods, np.inf)) + 0.5
        )

    def _find(self, k: Array, error: Array) -> tuple[Index, Any]:
        cell = cell_of(self._offset(error), self.cuts, self.branches, self.depth)[None]
        return (cell,), cell

    def _weigh(self, rows: Any, found: Any, k: Array, error: Array) -> tuple[Any, Array]:
        return np.ones(1), self._offset(error)[None]


def cell_of(e: Array, cuts: Any, branches: Any, depth: Any) -> Array:
    def descend(_: Array, node: Array) -> Array:
        cut = taken(cuts, row := lax.max(node, 0))
        side = (cut[:-1] @ e >= cut[-1]).astype(int)
        return jnp.where(node < 0, node, taken(branches, (row, side)))

    if not len(cuts):
        return jnp.int64(0)
    e = e if isinstance(depth, int) else lax.stop_gradient(e)  # a while_loop cannot be reversed
    return lax.max(-1 - lax.fori_loop(0, depth, descend, jnp.int64(0)), 0)
