"""The weighted cost of all trajectories over a given number of steps, and its derivatives."""

from __future__ import annotations

import copy
import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from robustune.compiler import Call, require_memory
from robustune.problem import programs
from robustune.problem.batch import Batch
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
            part, costs[batch.places], end = call(
                theta, steps, self.discount, bound - value, steps=steps
            )
            value += float(part)
            ends.append(end)
            if value > bound:
                return Rollouts(math.inf, costs, ends)
        return Rollouts(value if math.isfinite(value) else math.inf, costs, ends)

    def gradient(self, theta: np.ndarray, steps: int) -> tuple[Any, ...]:
        """The value and the gradient."""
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
            if lone and 1 < self.size <= _MOST_SIDE_BY_SIDE:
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
        *lower, rows = self._summed(
            self._run(b, programs.products, theta, steps, direction[None])
            for b in self.wiring.batches
        )
        return *lower, rows[0]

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
