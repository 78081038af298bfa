"""Penalties on the parameters themselves (§12, eq. 84-85).

The L1 norm has no Hessian at zero, but it is linear within an orthant. So each step is bounded to
the orthant that it begins in, and a parameter that reaches zero stays exactly there until the cost
pulls harder than its weight.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from robustune.algebra import triangles
from robustune.describing import inputs
from robustune.policies.parameters import Parameters
from robustune.problem.blockwise import HessianBlocks
from robustune.tuning.landscape import Landscape, Point


class Penalty(NamedTuple):
    """Σ l1 |θ| + Σ l2 θ², with some entries held at zero."""

    l1: np.ndarray
    l2: np.ndarray
    held: np.ndarray

    @staticmethod
    def of(l1: Any, l2: Any, parameters: Parameters) -> Penalty | None:
        l1, l2 = _weights(l1, "l1", parameters), _weights(l2, "l2", parameters)
        held = np.isinf(l1) | np.isinf(l2)
        if (held & ((parameters.low > 0) | (parameters.high < 0))).any():
            raise ValueError(
                "An infinite weight holds a parameter at zero, but its bounds forbid that."
            )
        finite = Penalty(np.where(held, 0, l1), np.where(held, 0, l2), held)
        return finite if l1.any() or l2.any() else None

    def at(self, theta: np.ndarray) -> float:
        return float(self.l1 @ abs(theta) + self.l2 @ theta**2)


def _weights(given: Any, name: str, parameters: Parameters) -> np.ndarray:
    size = len(parameters.theta)
    if isinstance(given, Mapping):
        weights, places = np.zeros(size + 1), jax.tree.leaves(parameters.places())
        for key, value in given.items():
            for i, own in parameters.policy._spread(key, value, f"{name}[{key!r}]"):
                weights[places[i]] = own
        weights = weights[:-1]
    else:
        of = "free parameter; or give a dictionary by name, as in {'K': weights}"
        weights = inputs.vector(given, name, size, of, infinite=True)
    if (weights < 0).any():
        raise ValueError(
            f"{name} holds {weights.min():g}, but a penalty's weight must not be negative."
        )
    return weights


class Penalised(Landscape):
    """`low` and `high` are those of the latest point's orthant."""

    def __init__(self, inner: Landscape, penalty: Penalty) -> None:
        self.inner, self.penalty = inner, penalty
        self.limits = self.low, self.high = np.where(penalty.held, 0, [inner.low, inner.high])
        self.never_negative, self.is_smooth = inner.never_negative, inner.is_smooth
        self.has_blocks, self.is_tiled, self.jumps = inner.has_blocks, inner.is_tiled, inner.jumps
        self.signs = np.zeros(len(self.low))

    def value(self, theta: np.ndarray, bound: float = math.inf) -> float:
        added = self.penalty.at(theta)
        return self.inner.value(theta, bound - added) + added

    def point(self, theta: np.ndarray, order: int) -> Point:
        plain, (l1, l2, _), (low, high) = self.inner.point(theta, order), self.penalty, self.limits
        pull = np.where(abs(plain.gradient) > l1, -np.sign(plain.gradient), 0)
        self.signs = np.where(theta != 0, np.sign(theta), pull)
        self.low = np.where((l1 > 0) & (self.signs >= 0), np.maximum(low, 0), low)
        self.high = np.where((l1 > 0) & (self.signs <= 0), np.minimum(high, 0), high)
        hessian = None if plain.hessian is None else plain.hessian + np.diag(2 * l2)
        value, gradient = plain.value + self.penalty.at(theta), plain.gradient + self._slope(theta)
        return self._point(theta, plain.steps, value, gradient, hessian)

    def _slope(self, theta: np.ndarray) -> np.ndarray:
        return self.penalty.l1 * self.signs + 2 * self.penalty.l2 * theta

    def slope(self, theta: np.ndarray) -> np.ndarray:
        return self.inner.slope(theta) + self._slope(theta)

    def product(self, at: Point, direction: np.ndarray) -> np.ndarray:
        return self.inner.product(at, direction) + 2 * self.penalty.l2 * direction

    def blocks(self, at: Point, exact: bool) -> HessianBlocks:
        """With those that never act, which the penalty alone moves."""
        found, own = self.inner.blocks(at, exact), self.inner.objective.blockwise
        assert own
        every = own.layout.places
        idle = every[~np.isin(every.min(axis=1), found.places.min(axis=1))]
        places, packed = (
            np.vstack([found.places, idle]),
            np.pad(found.triangles, ((0, len(idle)), (0, 0))),
        )
        diagonal = triangles.places(own.layout.width).diagonal()
        packed[:, diagonal] += np.append(2 * self.penalty.l2, 0)[places]
        return HessianBlocks(places, packed)
