"""A box of states, some of whose sides may repeat."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from robustune.describing import inputs


@dataclass(frozen=True, eq=False)
class Region:
    low: np.ndarray
    high: np.ndarray
    repeats: np.ndarray  # for each axis, whether its high side is its low one again

    @staticmethod
    def of(region: Any, size: int, periodic: Iterable[int] | int = (), of: str = "state") -> Region:
        sides = inputs.limits(region, "region")
        low, high = (inputs.vector(side, "region", size, of) for side in sides)
        if (low >= high).any():
            raise ValueError(
                f"region is {region!r}, but it must be (lows, highs), with each low below its high."
            )
        numbers = np.ravel(list(periodic) if isinstance(periodic, Iterable) else periodic)
        if numbers.dtype == bool or not set(numbers) <= set(range(size)):
            raise ValueError(
                f"periodic is {periodic!r}, but it must list numbers of {of}s from 0 to {size - 1}."
            )
        return Region(low, high, np.isin(range(size), numbers))

    @property
    def widths(self) -> np.ndarray:
        return self.high - self.low

    @property
    def periods(self) -> np.ndarray:
        """0 for an axis that does not repeat."""
        return self.widths * self.repeats

    def drawn(self, count: int, rng: np.random.Generator) -> np.ndarray:
        """A Latin hypercube."""
        strata = rng.permuted(np.tile(np.arange(count), (len(self.low), 1)), axis=1).T
        return self.low + self.widths * (strata + rng.random(strata.shape)) / count
