"""Closing the gaps between spans, by the method of multipliers.

The unknowns are θ and then every node. A node meets only its neighbours and θ, so Newton's step
takes one banded factorisation, and time in proportion to the number of nodes.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from robustune.problem.mesh import Expansion, Mesh
from robustune.tuning.landscape import Landscape, Point
from robustune.tuning.methods import Method

_LEAST_DAMPING = 1e-15


class Curvature(NamedTuple):
    """The Hessian [[corner, sides'], [sides, band]], with a band and a side for each mesh."""

    corner: np.ndarray
    bands: list[np.ndarray]  # lower, as LAPACK stores them
    sides: list[np.ndarray]

    @property
    def diagonal(self) -> np.ndarray:
        return np.concatenate([self.corner.diagonal(), *(band[0] for band in self.bands)])

    def inverse(self, added: np.ndarray, free: np.ndarray) -> Callable[[np.ndarray], np.ndarray]:
        """With more on the diagonal. It raises LinAlgError unless that is positive definite."""
        from scipy.linalg import cho_factor, cho_solve, cho_solve_banded, cholesky_banded

        cuts = np.cumsum([len(self.corner), *map(len, self.sides)])[:-1]
        (own, *rest), free = np.split(added, cuts), free[: cuts[0]]
        factors = [
            (cholesky_banded(np.vstack([band[0] + more, band[1:]]), lower=True), True)
            for band, more in zip(self.bands, rest, strict=True)
        ]
        moves = [cho_solve_banded(f, side) for f, side in zip(factors, self.sides, strict=True)]
        reduced = (
            self.corner
            + np.diag(own)
            - sum(s.T @ m for s, m in zip(self.sides, moves, strict=True))
        )
        factor = cho_factor(np.where(np.outer(free, free), reduced, np.eye(len(free))))

        def solve(gradient: np.ndarray) -> np.ndarray:
            g, *parts = np.split(gradient, cuts)
            triples = list(zip(factors, moves, parts, strict=True))
            step = cho_solve(factor, free * (g - sum(part @ m for _, m, part in triples)))
            return np.concatenate(
                [step, *(cho_solve_banded(f, g) - m @ step for f, m, g in triples)]
            )

        return solve


class Joined(Landscape):
    """The cost, plus λ gap + ½ stiffness gap² for every gap."""

    is_smooth, never_negative = True, False

    def __init__(self, meshes: Sequence[Mesh]) -> None:
        self.meshes, self.objective, self.steps = meshes, meshes[0].objective, 0
        sizes = [math.prod(mesh.shape) for mesh in meshes]
        self.low = np.append(self.objective.low, np.full(sum(sizes), -np.inf))
        self.high = np.append(self.objective.high, np.full(sum(sizes), np.inf))
        self.multipliers = [np.zeros(mesh.shape) for mesh in meshes]
        self.stiffness = [np.zeros(mesh.shape[2]) for mesh in meshes]
        self._cuts = np.cumsum([self.objective.size, *sizes])[:-1]

    def parts(self, unknowns: np.ndarray) -> tuple[np.ndarray, list[np.ndarray]]:
        theta, *rest = np.split(unknowns, self._cuts)
        return theta, [x.reshape(mesh.shape) for x, mesh in zip(rest, self.meshes, strict=True)]

    def measured(self, unknowns: np.ndarray) -> tuple[np.ndarray, list[np.ndarray]]:
        """Each plant's weighted cost, and each mesh's gaps."""
        (theta, nodes), costs, gaps = (
            self.parts(unknowns),
            np.zeros(len(self.objective.weights)),
            [],
        )
        for mesh, own in zip(self.meshes, nodes, strict=True):
            costs[mesh.batch.places], gap = mesh.values(theta, own)
            gaps.append(gap)
        return costs, gaps

    def pulls(self, gaps: Sequence[np.ndarray], share: float = 1) -> list[np.ndarray]:
        triples = zip(self.multipliers, self.stiffness, gaps, strict=True)
        return [multiplier + share * stiffness * gap for multiplier, stiffness, gap in triples]

    def value(self, theta: np.ndarray, bound: float = math.inf) -> float:
        return self._value(*self.measured(theta))

    def _value(self, costs: np.ndarray, gaps: Sequence[np.ndarray]) -> float:
        value = costs.sum() + sum(map(np.vdot, self.pulls(gaps, 0.5), gaps))
        return float(value) if np.isfinite(value) else math.inf

    def point(self, theta: np.ndarray, order: int) -> Point:
        costs, gaps = self.measured(theta)

        def expansions(pulls: Sequence[np.ndarray], curved: bool) -> list[Expansion]:
            pairs = zip(self.meshes, pulls, strict=True)
            return [mesh.expansion(self.parts(theta)[0], mu, curved) for mesh, mu in pairs]

        found = expansions(self.pulls(gaps), False)
        slopes = (_by_node(*np.split(e.L_s, 2, axis=2)).ravel() for e in found)
        gradient = np.concatenate([sum(e.L_p for e in found), *slopes])
        if order == 2:  # the penalty's by Gauss-Newton, which is convex while the gaps are wide
            found = expansions(self.multipliers, True)
            corners, bands, sides = zip(*map(_curvature, found, self.stiffness), strict=True)
            self.curvature = Curvature(np.sum(corners, axis=0), list(bands), list(sides))
        # The search only asks whether the Hessian is finite, and whether it is zero.
        diagonal = self.curvature.diagonal if order == 2 else None
        return self._point(theta, self.steps, self._value(costs, gaps), gradient, diagonal)

    def slope(self, theta: np.ndarray) -> np.ndarray:
        return self.point(theta, 1).gradient


def _by_node(as_first: np.ndarray, as_last: np.ndarray) -> np.ndarray:
    """A node ends one span and begins the next."""
    total = as_last.copy()
    total[:, :-1] += as_first[:, 1:]
    return total


def _curvature(e: Expansion, stiffness: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    runs, count, n, _ = e.gap_all.shape
    J = e.gap_all * np.sqrt(stiffness)[:, None]
    J_p = J[..., 2 * n :].reshape(runs * count * n, -1)
    a, b = np.split(e.L_s_all + J[..., : 2 * n].swapaxes(2, 3) @ J, 2, axis=2)
    columns = np.zeros((runs, count, 3 * n, n))  # of each node, from the diagonal block down
    columns[:, :, :n] = _by_node(a[..., :n], b[..., n : 2 * n])
    columns[:, :-1, n : 2 * n] = b[:, 1:, :, :n]
    band = columns[:, :, np.arange(2 * n)[:, None] + np.arange(n), np.arange(n)]
    side = _by_node(a[..., 2 * n :], b[..., 2 * n :]).reshape(J_p.shape)
    return e.L_pp + J_p.T @ J_p, np.moveaxis(band, 2, 0).reshape(2 * n, -1), side


class BandedNewton(Method):
    """Newton's step, with a share of the diagonal added until it can be trusted."""

    order, sees_curvature, most_iterations = 2, True, 2000
    landscape: Joined
    damping = 1e-6

    def look(self, here: Point) -> None:
        super().look(here)
        self.curvature = self.landscape.curvature
        own = abs(self.curvature.diagonal)
        self.units = np.where(own > 0, own, 1.0)
        # A node is stiff against moving alone, but a smooth change of a whole run costs far less.
        self.units[len(self.curvature.corner) :] /= self.landscape.meshes[0].shape[1] ** 2
        self.least, self._solve = self._definite(_LEAST_DAMPING, 1000)

    def _definite(self, damping: float, growth: float) -> tuple[float, Callable[..., np.ndarray]]:
        while True:
            try:
                return damping, self.curvature.inverse(damping * self.units, self.here.free)
            except np.linalg.LinAlgError:
                damping *= growth

    @property
    def is_convex(self) -> bool:
        return self.least < 1e-10

    def solve(self, gradient: np.ndarray) -> np.ndarray:
        return self._solve(gradient)

    def remaining(self) -> float:
        return super().remaining() if self.is_convex else math.inf

    def step(self) -> np.ndarray:
        self.damping, self._damped = self._definite(max(self.damping, _LEAST_DAMPING), 4)
        self.planned = -self._damped(self.gradient)
        return self.planned

    def promise(self, step: np.ndarray) -> float:
        return 0.5 * (self.damping * self.units * step - self.gradient) @ step

    def corrected(self, trial: np.ndarray, step: np.ndarray) -> np.ndarray | None:
        """A straight step opens gaps at second order, which the same factors close again."""
        surprise = self.landscape.slope(trial) + self.damping * self.units * step
        if not np.isfinite(surprise).all():
            return None
        return self.landscape.clipped(trial - self._damped(surprise))

    def rejected(self) -> None:
        self.damping = max(8 * self.damping, 1e-11)

    def accepted(self, share: float, stretch: float) -> None:
        self.damping *= 2 if share < 0.25 else 0.1 if share > 0.75 else 1
