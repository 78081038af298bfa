"""What every approximation of the cost to go offers."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Self

import numpy as np
from jax import Array
from numpy.typing import ArrayLike

from robustune.bellman.stage import Ahead, Stage
from robustune.describing import inputs
from robustune.describing.inputs import counted
from robustune.problem.loop import ClosedLoop


class Values:
    """A function of the nominal state for each plant."""

    weights: np.ndarray

    @property
    def nx(self) -> int:
        raise NotImplementedError

    def value(self, x: ArrayLike, plant: int | None = None) -> Any:
        """The cost to go from a state, or from each in an array: one plant's, or the weighted sum."""
        states = inputs.array(x, "x")
        if self.nx == 1 and states.shape[-1:] != (1,):
            states = states[..., None]
        if states.shape[-1:] != (self.nx,):
            raise ValueError(
                f"x has shape {states.shape}, but its last axis must hold {counted(self.nx, 'state')}."
            )
        rows, count = states.reshape(-1, self.nx), len(self.weights)
        if plant is not None and inputs.count(plant, "plant", 0) >= count:
            raise ValueError(
                f"plant is {plant}, but there are values for {counted(count, 'plant')}."
            )
        plants, weights = (range(count), self.weights) if plant is None else ([plant], np.ones(1))
        total = self._each(rows, list(map(int, plants))) @ weights if len(rows) else np.zeros(0)
        return np.reshape(total, states.shape[:-1])[()]

    def _each(self, x: np.ndarray, plants: list[int]) -> np.ndarray:
        """Shape (states, plants)."""
        raise NotImplementedError


class Form:
    """A family of value functions, traced. A `table` picks one for each plant."""

    learnt: Sequence[Any] = ()  # the arrays that one fit hands on to the next

    def fitted(self, params: Any, rng: np.random.Generator) -> Approximation:
        """For the policy with these parameters."""
        raise NotImplementedError

    def V(self, table: Any, loop: ClosedLoop, plant: Array, x: Array) -> Array:
        raise NotImplementedError

    def Q(
        self, table: Any, loop: ClosedLoop, plant: Array, x: Array, u: Array, ahead: Ahead
    ) -> Array:
        following, cost = ahead(loop, x, u)
        return cost + ahead.discount**ahead.steps * self.V(table, loop, plant, following)


class Approximation(Values):
    """The values of one policy, read from a table by its form."""

    _stage: Stage
    _form: Form
    _table: Any
    _params: Any  # the policy's

    def _reading(self, stage: Stage, form: Form, table: Any, params: Any) -> Self:
        vars(self).update(_stage=stage, _form=form, _table=table, _params=params)
        return self

    @property
    def weights(self) -> np.ndarray:  # type: ignore[override]
        return self._stage.weights

    @property
    def nx(self) -> int:
        return self._stage.nx

    def _each(self, x: np.ndarray, plants: list[int]) -> np.ndarray:
        return self._stage.bind(self._all, (self._table, self._params), [x])(steps=1)[:, plants]

    def _all(self, table: Any, params: Any, data: Any, x: Array) -> Array:
        return self._stage.each(data, lambda loop, i: self._form.V(table, loop, i, x), params)
