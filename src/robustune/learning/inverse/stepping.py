"""A damped Gauss-Newton step that keeps to the bounds, and keeps matrices positive definite.

That is a small convex problem, solved along a logarithmic barrier's path. Searching over a Cholesky
factor instead would crawl wherever the matrix turns singular.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from robustune.learning.inverse.unknowns import Unknowns

_LEAST_GAP = 1e-10  # from the barrier's answer to the true one, over the squared residual


class Step(NamedTuple):
    r: np.ndarray
    gain: float  # the share of the squared residual that it promises to remove


def damped_step(
    unknowns: Unknowns, r: np.ndarray, residuals: np.ndarray, slopes: np.ndarray, damping: float
) -> Step:
    """Minimise |e + J d|² / |e|² + damping |d|², with d measured in each entry's size."""
    free, sizes = unknowns.free, unknowns.sizes_at(r)[unknowns.free]
    size = np.linalg.norm(residuals)
    J, e = slopes[:, free] * sizes / size, residuals / size
    H, g = J.T @ J + damping * np.eye(len(sizes)), e @ J
    count = np.isfinite([unknowns.low[free], unknowns.high[free]]).sum()
    count += sum(len(slot.places) for slot in unknowns.matrices)

    def moved(d: np.ndarray) -> np.ndarray:
        whole = r.copy()
        whole[free] += sizes * d
        return whole

    d, gap = np.zeros(len(sizes)), 1.0
    while True:
        weight = gap / max(count, 1)
        for _ in range(60):  # Newton's method, with the step that self-concordance makes safe
            slope, curvature = _barrier(unknowns, moved(d))
            gradient = g + H @ d + weight * sizes * slope[free]
            hessian = H + weight * np.outer(sizes, sizes) * curvature[np.ix_(free, free)]
            units = np.sqrt(hessian.diagonal())
            move = (
                -np.linalg.solve(
                    hessian / np.outer(units, units) + 1e-15 * np.eye(len(d)), gradient / units
                )
                / units
            )
            decrement = math.sqrt(abs(gradient @ move) / weight)
            share = 1.0
            while not unknowns.admits(moved(d + share * move)) and share > 1e-12:
                share /= 2
            share = share if share == 1 else max(share / 2, min(share, 1 / (1 + decrement)))
            d = d + share * move if share > 1e-12 else d
            if decrement < 0.3 or share <= 1e-12:
                break
        gain = float(1 - np.square(e + J @ d).sum())
        if not count or gap <= max(1e-2 * min(gain, damping), _LEAST_GAP):
            return Step(moved(d), gain)
        gap /= 30


def _barrier(unknowns: Unknowns, r: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The gradient and Hessian of -Σ log(room to a bound) - Σ log det(matrix)."""
    below, above = (
        np.where(unknowns.free, 1 / room, 0) for room in (r - unknowns.low, unknowns.high - r)
    )
    gradient, hessian = above - below, np.diag(below**2 + above**2)
    for slot in unknowns.matrices:
        W, (i, j) = np.linalg.inv(r[slot.places]), np.tril_indices(len(slot.places))
        own, copies = slot.places[i, j], 1 + (i != j)
        gradient[own] -= copies * W[i, j]
        pairs = W[np.ix_(i, i)] * W[np.ix_(j, j)] + W[np.ix_(i, j)] * W[np.ix_(j, i)]
        hessian[np.ix_(own, own)] += np.outer(copies, copies) / 2 * pairs
    return gradient, hessian
