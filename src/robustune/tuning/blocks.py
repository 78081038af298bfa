"""Methods for a collection of local policies, built on the diagonal blocks of its Hessian."""

from __future__ import annotations

import math

import numpy as np

from robustune.problem.blockwise import HessianBlocks
from robustune.tuning.landscape import Landscape, Point
from robustune.tuning.methods import Method, NewtonCG

_MOST_CARRIED = 256  # parameters whose V_zp is worth carrying while they are idle


class Diagonal:
    """The blocks in use, each along its own axes, with a row of positive `curvatures` for each."""

    def __init__(self, found: HessianBlocks, here: Point) -> None:
        self.size = len(here.theta)
        touched = np.append(here.gradient != 0, False)[found.places].any(axis=1)
        touched |= found.triangles.any(axis=1)
        free = np.append(here.free, False)[found.places]
        used = np.flatnonzero(touched & free.any(axis=1))
        free, found = free[used], HessianBlocks(*(x[used] for x in found))
        self.names = found.places.min(axis=1)  # which stay the same from point to point
        self.places = np.where(free, found.places, self.size)
        blocks = np.where(free[:, :, None] & free[:, None, :], found.blocks, 0)
        curvatures, self.axes = np.linalg.eigh(np.nan_to_num(blocks, posinf=0, neginf=0))

        # A block that barely acts has next to no curvature, and its own Newton step is huge. So
        # none may go further than a move of all together that would change the cost by its size.
        top = abs(curvatures).max(axis=1, keepdims=True)
        slopes = abs(self.inward(here.gradient)).max(axis=1, keepdims=True)
        size = abs(here.value) or top.sum() or 1.0
        damping = slopes * (2 * math.sqrt(top.sum() / size) or slopes.sum() / size)
        unfelt = abs(curvatures) < 1e-12 * top  # as a gain is, that only one state has met
        self.curvatures = np.where(unfelt, top, abs(curvatures)) + 1e-4 * top + damping
        self.curvatures[self.curvatures < 1e-300] = math.inf

    def inward(self, vector: np.ndarray) -> np.ndarray:
        return np.einsum("jab,ja->jb", self.axes, np.append(vector, 0)[self.places])

    def outward(self, rows: np.ndarray) -> np.ndarray:
        vector = np.zeros(self.size + 1)
        vector[self.places] = np.einsum("jab,jb->ja", self.axes, rows)
        return vector[:-1]


class BlockNewton(Method):
    """Δp_j = -(V_pjpj + λ_j I)⁻¹ V_pj for each block j (eq. 32), and then a line search.

    The blocks all move at once, each as if the others stood still, so together they overshoot.
    λ_j doubles when block j's own slope has turned uphill, and halves otherwise.
    """

    most_iterations = 5_000
    patience = 20, 2e-5  # its last digits would take thousands of steps

    def __init__(self, landscape: Landscape) -> None:
        super().__init__(landscape)
        self.damping = np.ones(len(landscape.low))  # as a share of the block's curvature, by name
        self.previous: Point | None = None
        self.went = 1.0  # the share of the last step that the line search took

    def look(self, here: Point) -> None:
        super().look(here)
        found = self.landscape.blocks(here, exact=len(here.theta) <= _MOST_CARRIED)
        self.diagonal = diagonal = Diagonal(found, here)
        damping = self.damping[diagonal.names]
        if self.previous is not None:
            rises = np.append((here.theta - self.previous.theta) * here.gradient, 0)
            damping *= 2 ** np.sign(rises[diagonal.places].sum(axis=1))
            damping = np.clip((1 + damping) / min(self.went, 1) - 1, 1e-6, 1e12)
        self.damping[diagonal.names], self.previous = damping, here
        top = diagonal.curvatures.max(axis=1)
        self.damped = diagonal.curvatures + (damping * top)[:, None]

    def solve(self, gradient: np.ndarray) -> np.ndarray:
        return self.diagonal.outward(self.diagonal.inward(gradient) / self.damped)

    def accepted(self, share: float, stretch: float) -> None:
        self.radius, self.went = 1.0, self.length * stretch


class BlockNewtonCG(NewtonCG):
    """Newton's exact step, in coordinates that make each diagonal block about the identity.

    Only the blocks in use have coordinates, so the others cost nothing to keep.
    """

    def _measure(self, here: Point) -> None:
        self.diagonal = Diagonal(self.landscape.blocks(here, exact=False), here)
        self.units = self.diagonal.curvatures**-0.5

    def _outward(self, step: np.ndarray) -> np.ndarray:
        return self.diagonal.outward(self.units * step.reshape(self.units.shape))

    def _inward(self, gradient: np.ndarray) -> np.ndarray:
        return (self.units * self.diagonal.inward(gradient)).ravel()
