"""The derivatives of a cost under a policy that falls into blocks, of which a step uses a few."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import numpy as np

from robustune.algebra import triangles
from robustune.problem import programs
from robustune.problem.collection import Layout

if TYPE_CHECKING:
    from robustune.problem.objective import Objective

_PAGE_COST = 12  # of an entry in a diary, in rows of a table
_MOST_WRITTEN = 2**22  # numbers in the diaries of one call


class HessianBlocks(NamedTuple):
    places: np.ndarray  # (blocks, width): each entry's place in θ, or θ's length if it is fixed
    triangles: np.ndarray  # each block's lower one, row by row

    @property
    def blocks(self) -> np.ndarray:
        return self.triangles[:, triangles.places(self.places.shape[1])]


class Blockwise:
    def __init__(self, objective: Objective, layout: Layout) -> None:
        self.objective, self.layout = objective, layout
        # Whether the policy has a kink or a jump wherever the state passes to another piece.
        self.is_tiled = layout.blocks.returns
        self.jumps = self.is_tiled and layout.at_once == 1
        self.overlaps = layout.at_once == layout.count
        # Whether the Hessian's blocks cost less than the products of one Newton step.
        self.is_cheap = layout.at_once * layout.width <= 1000 and all(
            batch.state_count <= 30 for batch in objective.wiring.batches
        )

    def pages(self, steps: int) -> int:
        """Of a diary, if one is quicker than a table of all blocks for each trajectory; or 0.

        Lengths are few and far apart, because each is compiled anew.
        """
        pages = 1 << max(steps - 1, 255).bit_length()
        return pages if self.layout.count > _PAGE_COST * pages * self.layout.at_once else 0

    def hessian(self, theta: np.ndarray, steps: int, exact: bool = True) -> HessianBlocks:
        """Its diagonal blocks. Those that never act may be left out.

        Where a block can come back into use, `exact` takes time for every block on every step.
        Without it, the terms that link a block's separate stays are left out.
        """
        layout, pages = self.layout, self.pages(steps)
        program = programs.Blocks(exact, pages)
        if not pages:
            return HessianBlocks(layout.places, self.objective.total(program, theta, steps)[1])
        sums, used = np.zeros((layout.count, layout.triangle)), np.zeros(layout.count, bool)
        for _, (written, shares) in self._diaries(program, pages * layout.width, theta, steps):
            numbers = written[:, :, :steps].astype(int).ravel()
            used[numbers] = True
            for i, column in enumerate(sums.T):
                np.add.at(column, numbers, shares[:, :, :steps, :, i].ravel())
        return HessianBlocks(layout.places[used], sums[used])

    def from_diaries(self, theta: np.ndarray, steps: int, *directions: Any) -> tuple[Any, ...]:
        """The value, and the gradient or else the Hessian times a direction. It needs `pages`."""
        value, sums, pages = 0.0, np.zeros(len(theta) + 1), self.pages(steps)
        diaries = self._diaries(programs.Diaries(pages), pages, theta, steps, *directions)
        for part, (numbers, shares) in diaries:
            value += float(part)
            places = self.layout.places.take(numbers[:, :, :steps].astype(int), axis=0)
            with np.errstate(all="ignore"):
                np.add.at(sums, places.ravel(), shares[:, :, :steps].ravel())
        return value, sums[:-1]

    def _diaries(
        self, program: Any, rows: int, theta: np.ndarray, steps: int, *more: Any
    ) -> Iterator[Any]:
        """The program's results, for as many cases at a time as keeps their diaries small."""
        own, summed, total = self.objective, (True, False), self.objective.cases.total
        leading = theta, steps, own.discount, *more
        for batch in own.wiring.batches:
            each = len(batch.places) * rows * self.layout.at_once * (1 + self.layout.width)
            most = max(_MOST_WRITTEN // each, 1)
            if most >= total:
                yield own.call(batch, program, more, summed)(*leading, steps=steps)
                continue
            for some in np.array_split(np.arange(total), -(-total // most)):
                weights, prices = jax.tree.map(
                    lambda x, some=some: x[:, some],
                    (own.weights[batch.places], own.prices.get(batch)),
                )
                call = batch.bind(program, leading, own.cases.taken(some), weights, summed, prices)
                yield call(steps=steps)
