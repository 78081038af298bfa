"""The sets that basins are made of."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import numpy as np


@dataclass(frozen=True, eq=False)
class Ellipsoids:
    """The points `centre + radius * axes @ v` with |v| ≤ 1, for each centre, that lie within `limits`."""

    centres: np.ndarray
    radii: np.ndarray
    axes: np.ndarray
    limits: np.ndarray  #: (low, high)

    def __len__(self) -> int:
        return len(self.radii)

    @property
    def extent(self) -> np.ndarray:
        """The (low, high) of a box around them."""
        reach = np.outer(self.radii, np.linalg.norm(self.axes, axis=1))
        return np.clip(
            [(self.centres - reach).min(axis=0), (self.centres + reach).max(axis=0)], *self.limits
        )

    def contains(self, x: np.ndarray) -> np.ndarray:
        return self._count(x) > 0

    def _count(self, x: np.ndarray) -> np.ndarray:
        from scipy.spatial.distance import cdist  # slow to import

        counts, whiten = np.zeros(len(x), int), np.linalg.inv(self.axes).T
        [inside] = np.nonzero(((x >= self.limits[0]) & (x <= self.limits[1])).all(axis=1))
        for rows in np.array_split(inside, 1 + len(inside) // 4096):
            counts[rows] = (cdist(x[rows] @ whiten, self.centres @ whiten) <= self.radii).sum(
                axis=1
            )
        return counts

    def draw(self, count: int, rng: np.random.Generator) -> tuple[np.ndarray, float]:
        """What is left of so many uniform draws, and the volume that each stands for."""
        n, box = len(self.axes), np.ptp(self.limits, axis=0).prod()
        volumes = (
            math.pi ** (n / 2)
            / math.gamma(n / 2 + 1)
            * abs(np.linalg.det(self.axes))
            * self.radii**n
        )
        if not 0 < volumes.sum() < box:
            x = rng.uniform(self.limits[0], self.limits[1], (count, n))
            return x[self.contains(x)], box / count
        x = self.around(rng.choice(len(self), count, p=volumes / volumes.sum()), rng)
        counts = self._count(x)
        return x[(counts > 0) & (rng.random(count) * counts < 1)], volumes.sum() / count

    def around(self, which: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """A uniform point in each of these ellipsoids, whatever the limits."""
        lengths = self.radii[which] * rng.random(len(which)) ** (1 / len(self.axes))
        return (
            self.centres[which]
            + lengths[:, None] * directions(len(which), len(self.axes), rng) @ self.axes.T
        )


def directions(count: int, size: int, rng: np.random.Generator) -> np.ndarray:
    v = rng.normal(size=(count, size))
    return v / np.linalg.norm(v, axis=1, keepdims=True)


@dataclass(frozen=True, eq=False)
class Cells:
    """Those cells of a grid that are `safe`."""

    grid: tuple[np.ndarray, ...]
    safe: np.ndarray

    def __len__(self) -> int:
        return int(self.safe.sum())

    @property
    def limits(self) -> np.ndarray:
        return np.array([axis[[0, -1]] for axis in self.grid]).T

    @property
    def extent(self) -> np.ndarray:
        low, high = self.corners()
        return np.array([low.min(axis=0), high.max(axis=0)])

    def cells(self, x: np.ndarray) -> Any:
        return tuple(np.searchsorted(axis[1:-1], v) for axis, v in zip(self.grid, x.T, strict=True))

    def contains(self, x: np.ndarray) -> np.ndarray:
        return self.safe[self.cells(x)] & ((x >= self.limits[0]) & (x <= self.limits[1])).all(
            axis=1
        )

    def draw(self, count: int, rng: np.random.Generator) -> tuple[np.ndarray, float]:
        """As for `Ellipsoids`."""
        if not len(self):
            return np.zeros((0, len(self.grid))), 0.0
        low, high = self.corners()
        volumes = (high - low).prod(axis=1)
        which = rng.choice(len(volumes), count, p=volumes / volumes.sum())
        return rng.uniform(low[which], high[which]), volumes.sum() / count

    def corners(self) -> tuple[np.ndarray, ...]:
        """The lowest and highest of each safe cell."""
        places = list(zip(self.grid, self.safe.nonzero(), strict=True))
        return tuple(np.column_stack([axis[i + side] for axis, i in places]) for side in (0, 1))
