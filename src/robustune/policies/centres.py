"""Local policies placed at any points: the nearest acts, or all do, by radial basis functions."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from numpy.typing import ArrayLike

from robustune.describing import inputs
from robustune.describing.inputs import counted
from robustune.policies.blocks import Index, taken
from robustune.policies.local import Local
from robustune.policies.policy import Law, Ports, shown


class Nearest(Local):
    """The piece acts whose centre c has the least `(y - r - c)' metric (y - r - c)`.

    `centres` has a row for each piece, and the first wins a tie. `metric` is a matrix, a diagonal
    or a number. `periods` has an entry for each output: None, or the period of one that is compared
    the short way round.
    """

    centres: np.ndarray
    metric: np.ndarray
    periods: np.ndarray

    def __init__(
        self,
        centres: ArrayLike,
        u: ArrayLike = 0,
        K: ArrayLike | None = None,
        *,
        metric: ArrayLike = 1,
        periods: Any = None,
        limits: Any = None,
    ) -> None:
        points = _centres(centres)
        count, ny = points.shape
        reason = f"the centres have {counted(ny, 'column')}"
        weight = inputs.square(inputs.array(metric, "metric"), "metric", ny, reason)
        if not weight.any() or not inputs.is_semidefinite(weight):
            raise ValueError(
                "metric must be positive semidefinite and not zero, as a squared distance is."
            )
        self.__dict__["_outputs"] = ny
        super().__init__((count,), u, K, limits)
        self.__dict__.update(
            centres=points,
            metric=inputs.array(weight, "metric"),
            periods=checked_periods(periods, ny),
        )

    def _find(self, k: Array, error: Array) -> tuple[Index, Any]:
        apart = differences(error, self.centres, self.periods)
        terms = [
            self.metric[i, j] * (1 + (i < j)) * apart[i] * apart[j]
            for i, j in np.argwhere(np.triu(self.metric))
        ]
        nearest = jnp.argmin(sum(terms[1:], terms[0]))[None]
        return (nearest,), nearest

    def _weigh(self, rows: Any, found: Any, k: Array, error: Array) -> tuple[Any, Array]:
        apart = differences(error, taken(self.centres, found), self.periods)
        return np.ones(1), jnp.stack(apart, axis=1)


class Radial(Local):
    """Every piece acts, with the weight `exp(-½ |(y - r - c) / width|²)`.

    If `normalised`, the weights are divided by their sum, so the nearest pieces still act far from
    every centre. `widths` is one number, one for each output, or has the shape of `centres`. Both
    are parameters, fixed unless freed. `periods` is as in `Nearest`.
    """

    normalised: bool
    periods: np.ndarray

    def __init__(
        self,
        centres: ArrayLike,
        widths: ArrayLike,
        u: ArrayLike = 0,
        K: ArrayLike | None = None,
        *,
        normalised: bool = True,
        periods: Any = None,
        limits: Any = None,
    ) -> None:
        points, spread = _centres(centres), inputs.array(widths, "widths")
        count, ny = points.shape
        spread = spread[:, None] if ny == 1 and spread.ndim == 1 else spread
        if spread.shape not in ((), (ny,), (1, ny), (count, 1), (count, ny)):
            raise ValueError(
                f"widths has shape {spread.shape}, but centres has shape {points.shape}. Give one "
                f"number, one for each output, or shape {(count, 1)} or {points.shape}."
            )
        if (spread <= 0).any():
            raise ValueError(f"widths holds {spread.min():g}, but each must be above 0.")
        spread = np.broadcast_to(spread, points.shape)
        self.__dict__["_outputs"] = ny
        super().__init__((count,), u, K, limits, centres=points, widths=spread)
        self.__dict__.update(
            vars(self.fixed("centres", "widths")),
            normalised=bool(normalised),
            periods=checked_periods(periods, ny),
        )

    @property
    def centres(self) -> np.ndarray:
        return self._params["centres"]

    @property
    def widths(self) -> np.ndarray:
        return self._params["widths"]

    _returns = False

    @property
    def _at_once(self) -> int:
        return self.shape[0]

    def _find(self, k: Array, error: Array) -> tuple[Index, Any]:
        return None, None

    def _weigh(self, rows: Any, found: Any, k: Array, error: Array) -> tuple[Any, Array]:
        apart = jnp.stack(differences(error, rows["centres"], self.periods), axis=1)
        exponents = -0.5 * ((apart * (1 / rows["widths"])) ** 2).sum(axis=1)
        if not self.normalised:
            return jnp.exp(exponents), apart
        weights = jnp.exp(exponents - lax.stop_gradient(exponents).max())
        return weights * (1 / weights.sum()), apart

    def _law(self, ports: Ports) -> Law:
        act = self._blocks(ports).whole
        if self.shape[0] > 16:  # working the weights out again is quicker than recording them
            act = jax.checkpoint(act)
        return Law(act, bends=bool(self.limits or self.periods.any()))


def _centres(centres: ArrayLike) -> np.ndarray:
    points = inputs.array(centres, "centres")
    if points.ndim not in (1, 2) or not points.size:
        raise ValueError(f"centres has shape {points.shape}, but it must be (pieces, ny).")
    return points.reshape(len(points), -1)


def checked_periods(periods: Any, ny: int) -> np.ndarray:
    if isinstance(periods, list | tuple):
        periods = [0 if period is None else period for period in periods]
    given = inputs.array(np.zeros(ny) if periods is None else periods, "periods").reshape(-1)
    if given.size != ny or (given < 0).any():
        raise ValueError(
            f"periods is {shown(given)}, but the centres have {counted(ny, 'column')}. Each needs "
            "its period, or None if it does not repeat, as in periods=[2 * np.pi, None]."
        )
    return given


def differences(error: Array, centres: Any, periods: np.ndarray) -> list[Array]:
    """For each output, its difference from each centre."""
    apart = [error[i] - centres[:, i] for i in range(len(error))]
    for i in np.flatnonzero(periods):
        apart[i] -= periods[i] * jnp.floor(apart[i] * (1 / periods[i]) + 0.5)
    return apart
