"""What every approximation of the cost to go offers."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from robustune.describing import inputs
from robustune.describing.inputs import counted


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
        shares = enumerate(self.weights) if plant is None else [(int(plant), 1.0)]
        total = sum(w * self._each(rows, i) for i, w in shares) if len(rows) else np.zeros(0)
        return np.reshape(total, states.shape[:-1])[()]

    def _each(self, x: np.ndarray, plant: int) -> np.ndarray:
        raise NotImplementedError
