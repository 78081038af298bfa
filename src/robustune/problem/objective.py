"""The weighted cost of all trajectories over a given number of steps, and its derivatives."""

from __future__ import annotations

import copy
import functools
import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from robustune.compiler import Call, require_memory
from robustune.problem import programs
from robustune.problem.batch import Batch
from robustune.problem.blockwise import Blockwise
from robustune.problem.loop import Prices
from robustune.problem.scenario import Cases
from robustune.problem.wiring import Wiring

_DIRECTIONS_AT_ONCE = 4
_MOST_SIDE_BY_SIDE = 8


class Rollouts(NamedTuple):
    value: float  # inf if a trajectory diverged, or was cut short
    costs: np.ndarray  # unweighted, with shape (plants, starts)
    ends: list[np.ndarray]  # for each batch, the last nominal states: (plants, starts, states)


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
            call = self.call(batch, programs.totals, (0.0,), summed=(True, False, False))
            room = bound - value if bound < math.inf else bound  # even after one has diverged
            part, costs[batch.places], end = call(theta, steps, self.discount, room, steps=steps)
            value += float(part)
            ends.append(end)
            if value > bound:
                return Rollouts(math.inf, costs, ends)
        return Rollouts(value if math.isfinite(value) else math.inf, costs, ends)

    def gradient(self, theta: np.ndarray, steps: int) -> tuple[Any, ...]:
        """The value and the gradient."""
        if (own := self.blockwise) and own.pages(steps):
            return added([own.from_diaries(theta, steps)])
        if not self._gradients:  # kept apart, since a short call can afford few look-ups
            self._gradients = [self.call(b, programs.gradient, ()) for b in self.wiring.batches]
        return added([call(theta, steps, steps=steps) for call in self._gradients])

    def gradients(self, theta: np.ndarray, steps: int) -> tuple[np.ndarray, np.ndarray]:
        """Each trajectory's weighted cost and its gradient, by plant and case."""
        values, rows = np.empty(self.weights.shape), np.empty((*self.weights.shape, self.size))
        for batch in self.wiring.batches:
            call = self.call(batch, programs.gradient, (), summed=False)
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
            return added(map(of, self.wiring.batches))

    def product(self, theta: np.ndarray, steps: int, direction: np.ndarray) -> tuple[Any, ...]:
        """The value, the gradient, and the Hessian times the direction."""
        if self.blockwise and self.blockwise.pages(steps):
            return *self.gradient(theta, steps), self.product_alone(theta, steps, direction)
        *lower, rows = self.total(programs.products, theta, steps, direction[None])
        return *lower, rows[0]

    def product_alone(self, theta: np.ndarray, steps: int, direction: np.ndarray) -> np.ndarray:
        if (own := self.blockwise) and own.pages(steps):
            return own.from_diaries(theta, steps, direction[None])[1]
        return self.total(programs.products_alone, theta, steps, direction[None])[1][0]

    @functools.cached_property
    def blockwise(self) -> Blockwise | None:
        """If the policy has blocks, and every batch can use them."""
        layouts = [batch.layout for batch in self.wiring.batches]
        return Blockwise(self, layouts[0]) if layouts[0] and all(layouts) else None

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

    def total(self, program: Any, theta: np.ndarray, steps: int, *more: Any) -> tuple[Any, ...]:
        """A program's results, added over every trajectory."""
        return added(self._run(b, program, theta, steps, *more) for b in self.wiring.batches)

    def _run(self, batch: Batch, program: Any, theta: np.ndarray, steps: int, *more: Any) -> Any:
        return self.call(batch, program, more)(theta, steps, self.discount, *more, steps=steps)

    def call(self, batch: Batch, program: Any, more: tuple[Any, ...], summed: Any = True) -> Call:
        key = batch, program, summed, more and np.shape(more[0])
        if key not in self._calls:
            leading = self.wiring.parameters.theta, 0, self.discount, *more
            weights = self.weights[batch.places]
            self._calls[key] = batch.bind(
                program, leading, self.cases, weights, summed, self.prices.get(batch)
            )
        return self._calls[key]


def added(parts: Iterable[tuple[Any, ...]]) -> tuple[Any, ...]:
    """Entry by entry. The first is a cost, and is infinite unless it is finite."""
    parts = iter(parts)
    results = next(parts)
    for part in parts:
        with np.errstate(all="ignore"):
            results = tuple(map(np.add, results, part))
    value = float(results[0])
    return value if math.isfinite(value) else math.inf, *results[1:]
