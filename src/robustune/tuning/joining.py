"""Closing the gaps between spans, by the method of multipliers.

The unknowns are θ and then every node.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from robustune.problem.mesh import Expansion, Mesh
from robustune.tuning.banded import Pattern
from robustune.tuning.landscape import Landscape, Point
from robustune.tuning.methods import Method

_LEAST_DAMPING = 1e-15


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
        self._latest: Any = None, None  # the unknowns last measured, and the results

    @functools.cached_property
    def _pattern(self) -> Pattern:
        places = [mesh.places(cut) for mesh, cut in zip(self.meshes, self._cuts, strict=True)]
        return Pattern(places, len(self.low), 0 if self.meshes[0].is_local else self.objective.size)

    def parts(self, unknowns: np.ndarray) -> tuple[np.ndarray, list[np.ndarray]]:
        theta, *rest = np.split(unknowns, self._cuts)
        return theta, [x.reshape(mesh.shape) for x, mesh in zip(rest, self.meshes, strict=True)]

    def measured(self, unknowns: np.ndarray) -> tuple[np.ndarray, list[np.ndarray]]:
        """Each plant's weighted cost, and each mesh's gaps."""
        theta, nodes = self.parts(unknowns)
        costs, gaps = np.zeros(len(self.objective.weights)), []
        for mesh, own in zip(self.meshes, nodes, strict=True):
            costs[mesh.batch.places], gap = mesh.values(theta, own)
            gaps.append(gap)
        self._latest = unknowns, (costs, gaps)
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
        costs, gaps = self._latest[1] if self._latest[0] is theta else self.measured(theta)
        curved, own, pattern = order == 2, theta[: self.objective.size], self._pattern
        pulls = self.multipliers if curved else self.pulls(gaps)
        found = [
            mesh.expansion(own, mu, curved) for mesh, mu in zip(self.meshes, pulls, strict=True)
        ]
        if curved:
            found = list(map(_penalised, found, self.stiffness, gaps))
            self.curvature = pattern.hessian(sum(e.L_pp for e in found), [e.second for e in found])
        gradient = pattern.gradient(sum(e.L_p for e in found), [e.first for e in found])
        # The search only asks whether the Hessian is finite, and whether it is zero.
        sign = self.curvature.diagonal + 0 * self.curvature.band.sum() if curved else None
        return self._point(theta, self.steps, self._value(costs, gaps), gradient, sign)

    def slope(self, theta: np.ndarray) -> np.ndarray:
        return self.point(theta, 1).gradient


def _penalised(e: Expansion, stiffness: np.ndarray, gap: np.ndarray) -> Expansion:
    """With ½ stiffness gap², by Gauss-Newton, which is convex while the gaps are wide."""
    rows, root = e.first.shape[2], np.sqrt(stiffness)
    J, pull = np.multiply(e.gap, root[:, None], order="C"), gap * root
    J_T, J_p = J[..., :rows].swapaxes(2, 3).copy(), J[..., rows:].reshape(gap.size, -1)
    return e._replace(
        first=e.first + np.einsum("rsij,rsj->rsi", J_T, pull),
        second=J_T @ J + e.second,
        L_p=e.L_p + pull.ravel() @ J_p,
        L_pp=e.L_pp + J_p.T @ J_p,
    )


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
        self.units[self.landscape.objective.size :] /= self.landscape.meshes[0].shape[1] ** 2
        self.least, self._solve = self._definite(_LEAST_DAMPING, 1000)

    def _definite(self, damping: float, growth: float) -> tuple[float, Callable[..., np.ndarray]]:
        while True:
            try:
                return damping, self.curvature.inverse(damping * self.units, self.here.free)
            except np.linalg.LinAlgError:
                if damping == math.inf:
                    raise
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
