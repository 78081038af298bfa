"""What simplicity costs."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from robustune.describing import inputs
from robustune.tuning import Result


@dataclass(frozen=True, eq=False)
class Tradeoff:
    """Tuned policies, from the simplest up. Each costs less than those before it."""

    results: tuple[Result, ...]
    sizes: np.ndarray  #: each one's count of nonzero parameters, or its rank
    measure: str  #: which of those
    dense: Result  #: with no restriction
    status: str  #: whether the path was followed to its end

    @property
    def costs(self) -> np.ndarray:
        return np.array([result.cost for result in self.results])

    @property
    def excess(self) -> np.ndarray:
        """Each cost above the dense one, as a share of it."""
        return excess(self.costs, self.dense)

    def within(self, share: float) -> Result:
        """The simplest that costs at most this share more than the dense policy: 0.02 for 2%."""
        fits = self.excess <= inputs.number(share, "share") + 1e-9
        return self._one(fits, 0, f"is within {share:g} of the dense cost")

    def at_most(self, size: int) -> Result:
        """The best with no more than this many nonzero parameters, or this rank."""
        fits = self.sizes <= inputs.count(size, "size", 0)
        return self._one(fits, -1, f"has {self.measure} of at most {size}")

    def _one(self, fits: np.ndarray, end: int, wish: str) -> Result:
        if not fits.any():
            raise ValueError(f"No policy found {wish}. These were found:\n{self!r}")
        return self.results[np.flatnonzero(fits)[end]]

    def plot(self, axes: Any = None) -> Any:
        """The curve, on these Matplotlib axes or new ones, which it returns."""
        from matplotlib import pyplot

        axes = axes or pyplot.figure(layout="constrained").add_subplot()
        axes.plot(self.sizes, 100 * self.excess, "o-")
        axes.set_yscale("symlog", linthresh=0.01)
        axes.set(xlabel=self.measure.capitalize(), ylabel="Cost above the dense policy's, %")
        axes.grid(alpha=0.3)
        return axes

    def __repr__(self) -> str:
        rows = [f"{self.measure:>8}  {'cost':>14}  {'excess':>9}  converged  stable"]
        words = {True: "yes", False: "NO", None: "unknown"}
        for size, result, more in zip(self.sizes, self.results, self.excess, strict=True):
            verdicts = f"{words[result.converged]:>9}  {words[result.stable]:>6}"
            rows.append(f"{size:8}  {result.cost:14.9g}  {more:z9.3%}  {verdicts}")
        return "\n".join([self.status[0].upper() + self.status[1:], *rows])


def excess(cost: Any, dense: Result) -> Any:
    return (cost - dense.cost) / (abs(dense.cost) or 1)
