"""The weighted cost of all trajectories over a given number of steps, and its derivatives."""

from __future__ import annotations

import copy
import functools
import math
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from robustune.compiler import Call, require_memory
from robustune.problem import programs
from robustune.problem.batch import Batch
from robustune.problem.collection import Layout
from robustune.problem.loop import Prices
from robustune.problem.scenario import Cases
from robustune.problem.wiring import Wiring

_DIRECTIONS_AT_ONCE = 4
_MOST_SIDE_BY_SIDE = 8
_PAGE_COST = 12  # of an entry in a diary, in rows of a table
_MANY = 256 * _PAGE_COST  # with fewer parameters, even the shortest diary loses
_MOST_WRITTEN = 2**22  # numbers in the diaries of one call


class Rollouts(NamedTuple):
    value: float  # inf if a trajectory diverged, or was cut short
    costs: np.ndarray  # unweighted, with shape (plants, starts)
    ends: list[np.ndarray]  # for each batch, the last nominal states: (plants, starts, states)


class HessianBlocks(NamedTuple):
    places: np.ndarray  # (blocks, width): each entry's place in θ, or θ's length if it is fixed
    triangles: np.ndarray  # each block's lower one, row by row

    @property
    def blocks(self) -> np.ndarray:
        i, j = np.sort(np.indices(self.places.shape[1:] * 2), axis=0)
        return self.triangles[:, j * (j + 1) // 2 + i]


class Objective:
    def __init__(
        self,
        wiring: Wiring,
        cases: Cases,
        weights: np.ndarray,
        discount: float,
        prices: dict[Batch, Prices] | None = None,
    ) -> None:
        self.wiring, self.cases, self.weights, self.discount = wiring, cases, weights, discount
        self.starts, self.prices = cases.x0, prices or {}
        self.size = len(wiring.parameters.theta)
        self.low, self.high = wiring.parameters.low, wiring.parameters.high
        self._calls: dict[Any, Call] = {}
        self._gradients: list[Call] = []

    @property
    def goal(self) -> np.ndarray | None:
        """The cost's, if it can serve as a start."""
        goal = self.wiring.goal
        return goal if goal is not None and len(goal) == self.starts.shape[1] else None

    def but(self, cases: Cases, weights: np.ndarray) -> Objective:
        other = Objective(self.wiring, cases, weights, self.discount)
        other.low, other.high = self.low, self.high
        return other

    def holding(self, held: np.ndarray, theta: np.ndarray) -> Objective:
        """With bounds that keep some parameters where they are."""
        other = copy.copy(self)
        other.low, other.high = np.where(held, theta, self.low), np.where(held, theta, self.high)
        return other

    def rollouts(self, theta: np.ndarray, steps: int, bound: float = math.inf) -> Rollouts:
        """Where costs only accumulate, work stops as soon as the value is sure to pass `bound`."""
        value, costs, ends = 0.0, np.full(self.weights.shape, math.inf), []
        bound = bound if self.wiring.never_negative else math.inf
        for batch in self.wiring.batches:
            call = self._call(batch, programs.totals, (0.0,), summed=(True, False, False))
            room = bound - value if bound < math.inf else bound  # even after one has diverged
            part, costs[batch.places], end = call(theta, steps, self.discount, room, steps=steps)
            value += float(part)
            ends.append(end)
            if value > bound:
                return Rollouts(math.inf, costs, ends)
        return Rollouts(value if math.isfinite(value) else math.inf, costs, ends)

    def gradient(self, theta: np.ndarray, steps: int) -> tuple[Any, ...]:
        """The value and the gradient."""
        if self.size > _MANY and (pages := self._pages(steps)):
            return self._from_diaries(pages, theta, steps)
        if not self._gradients:  # kept apart, since a short call can afford few look-ups
            self._gradients = [self._call(b, programs.gradient, ()) for b in self.wiring.batches]
        return self._summed([call(theta, steps, steps=steps) for call in self._gradients])

    def gradients(self, theta: np.ndarray, steps: int) -> tuple[np.ndarray, np.ndarray]:
        """Each trajectory's weighted cost and its gradient, by plant and case."""
        values, rows = np.empty(self.weights.shape), np.empty((*self.weights.shape, self.size))
        for batch in self.wiring.batches:
            call = self._call(batch, programs.gradient, (), summed=False)
            values[batch.places], rows[batch.places] = call(
                theta, steps, self.discount, steps=steps
            )
        return np.where(np.isfinite(values), values, math.inf), rows

    def hessian(self, theta: np.ndarray, steps: int) -> tuple[Any, ...]:
        """The value, the gradient and the Hessian."""

        def of(batch: Batch) -> tuple[Any, ...]:
            lone = len(batch.places) * len(self.starts) == 1 and not self.prices
            if lone and 1 < self.size <= _MOST_SIDE_BY_SIDE and not self.wiring.integrator:
                return self._columns(batch, theta, steps)
            if programs.hessian_is_factored(batch):
                return self._run(batch, programs.hessian, theta, steps)
            width, rows = min(self.size, _DIRECTIONS_AT_ONCE), np.empty((self.size, self.size))
            for first in range(0, self.size, width):
                directions = np.eye(width, self.size, first)
                *lower, block = self._run(batch, programs.products, theta, steps, directions)
                rows[first : first + width] = block[: self.size - first]
            return *lower, (rows + rows.T) / 2

        if self.size > 1000:
            require_memory(
                4 * 8.0 * self.size**2,
                f"A dense Hessian of {self.size:,} parameters",
                "Use problem.hessian_product, or tune with method='newton-cg' or 'quasi-newton'.",
            )
        with np.errstate(all="ignore"):
            return self._summed(map(of, self.wiring.batches))

    def product(self, theta: np.ndarray, steps: int, direction: np.ndarray) -> tuple[Any, ...]:
        """The value, the gradient, and the Hessian times the direction."""
        if self.size > _MANY and self._pages(steps):
            return *self.gradient(theta, steps), self.product_alone(theta, steps, direction)
        *lower, rows = self._summed(
            self._run(b, programs.products, theta, steps, direction[None])
            for b in self.wiring.batches
        )
        return *lower, rows[0]

    def product_alone(self, theta: np.ndarray, steps: int, direction: np.ndarray) -> np.ndarray:
        if self.size > _MANY and (pages := self._pages(steps)):
            return self._from_diaries(pages, theta, steps, direction[None])[1]
        return self._summed(
            self._run(b, programs.products_alone, theta, steps, direction[None])
            for b in self.wiring.batches
        )[1][0]

    @functools.cached_property
    def layout(self) -> Layout | None:
        """Of the policy's blocks, if every batch can use it."""
        layouts = [batch.layout for batch in self.wiring.batches]
        return layouts[0] if all(layouts) else None

    @property
    def is_tiled(self) -> bool:
        """Whether the policy has a kink or a jump wherever the state passes to another piece."""
        return bool(self.layout and self.layout.blocks.returns)

    @property
    def blocks_are_cheap(self) -> bool:
        """Whether they cost less than the products of one Newton step. V_zz is their bulk."""
        return bool(
            self.layout
            and self.layout.at_once * self.layout.width <= 1000
            and all(batch.state_count <= 30 for batch in self.wiring.batches)
        )

    def blocks(self, theta: np.ndarray, steps: int, exact: bool = True) -> HessianBlocks:
        """The diagonal of the Hessian, given a `layout`. Blocks that never act may be left out.

        Where a block can come back into use, `exact` takes time for every block on every step.
        Without it, the terms that link a block's separate stays are left out.
        """
        layout, pages = self.layout, self._pages(steps)
        assert layout
        program = programs.Blocks(exact, pages)
        if not pages:
            parts = (self._run(batch, program, theta, steps) for batch in self.wiring.batches)
            return HessianBlocks(layout.places, self._summed(parts)[1])
        sums, used = np.zeros((layout.count, layout.triangle)), np.zeros(layout.count, bool)
        for _, (written, shares) in self._diaries(program, pages * layout.width, theta, steps):
            numbers = written[:, :, :steps].astype(int).ravel()
            used[numbers] = True
            for i, column in enumerate(sums.T):
                np.add.at(column, numbers, shares[:, :, :steps, :, i].ravel())
        return HessianBlocks(layout.places[used], sums[used])

    def _pages(self, steps: int) -> int:
        """Of a diary, if one is quicker than a table of all blocks for each trajectory; or 0.

        Lengths are few and far apart, because each is compiled anew.
        """
        pages, layout = 1 << max(steps - 1, 255).bit_length(), self.layout
        return pages if layout and layout.count > _PAGE_COST * pages * layout.at_once else 0

    def _from_diaries(self, pages: int, theta: np.ndarray, steps: int, *more: Any) -> Any:
        assert self.layout
        value, sums, program = 0.0, np.zeros(self.size + 1), programs.Diaries(pages)
        for part, (numbers, shares) in self._diaries(program, pages, theta, steps, *more):
            value += float(part)
            places = self.layout.places.take(numbers[:, :, :steps].astype(int), axis=0)
            with np.errstate(all="ignore"):
                np.add.at(sums, places.ravel(), shares[:, :, :steps].ravel())
        return self._summed([(value, sums[:-1])])

    def _diaries(
        self, program: Any, rows: int, theta: np.ndarray, steps: int, *more: Any
    ) -> Iterator[Any]:
        """The program's results, for as many cases at a time as keeps their diaries small."""
        assert self.layout
        summed, total = (True, False), self.cases.total
        leading = theta, steps, self.discount, *more
        for batch in self.wiring.batches:
            each = len(batch.places) * rows * self.layout.at_once * (1 + self.layout.width)
            most = max(_MOST_WRITTEN // each, 1)
            if most >= total:
                yield self._call(batch, program, more, summed)(*leading, steps=steps)
                continue
            for some in np.array_split(np.arange(total), -(-total // most)):
                weights, prices = jax.tree.map(
                    lambda x, some=some: x[:, some],
                    (self.weights[batch.places], self.prices.get(batch)),
                )
                call = batch.bind(program, leading, self.cases.taken(some), weights, summed, prices)
                yield call(steps=steps)

    def _columns(self, batch: Batch, theta: np.ndarray, steps: int) -> tuple[Any, ...]:
        """A lone trajectory leaves the lanes idle, so each takes a column of its Hessian."""
        key = batch, programs.column
        if key not in self._calls:
            each = (
                np.full((1, self.size), self.weights[batch.places].item()),
                np.eye(self.size)[None],
            )
            self._calls[key] = batch.bind(
                programs.column, (theta, 0, self.discount), self.cases, each
            )
        value, gradient, rows = (
            x[0] for x in self._calls[key](theta, steps, self.discount, steps=steps)
        )
        return value[0], gradient[0], (rows + rows.T) / 2

    @staticmethod
    def _summed(parts: Iterable[tuple[Any, ...]]) -> tuple[Any, ...]:
        parts = iter(parts)
        results = next(parts)
        for part in parts:
            with np.errstate(all="ignore"):
                results = tuple(map(np.add, results, part))
        value = float(results[0])
        return value if math.isfinite(value) else math.inf, *results[1:]

    def _run(self, batch: Batch, program: Any, theta: np.ndarray, steps: int, *more: Any) -> Any:
        return self._call(batch, program, more)(theta, steps, self.discount, *more, steps=steps)

    def _call(self, batch: Batch, program: Any, more: tuple[Any, ...], summed: Any = True) -> Call:
        key = batch, program, summed, more and np.shape(more[0])
        if key not in self._calls:
            leading = self.wiring.parameters.theta, 0, self.discount, *more
            weights = self.weights[batch.places]
            self._calls[key] = batch.bind(
                program, leading, self.cases, weights, summed, self.prices.get(batch)
            )
        return self._calls[key]
