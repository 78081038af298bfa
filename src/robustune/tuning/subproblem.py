"""One step of a minimax search: min t + ½ |z|², where f + A z ≤ t and c + C z ≤ 0."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

# t also pays t² / (2 _SPAN). That changes no stationary point, and leaves a least-distance problem.
_SPAN = 10.0


class Solution(NamedTuple):
    z: np.ndarray
    weights: np.ndarray  # the multipliers of f
    prices: np.ndarray  # and of c


def solve(f: np.ndarray, A: np.ndarray, c: np.ndarray, C: np.ndarray) -> Solution | None:
    """By Lawson and Hanson's reduction to non-negative least squares. None if no z fits."""
    from scipy.optimize import nnls

    n, top = A.shape[1], f.max(initial=-math.inf)
    columns = np.zeros((len(f) + len(c), n + 2))
    columns[: len(f), :n], columns[: len(f), n] = -A, math.sqrt(_SPAN)
    columns[: len(f), -1], columns[len(f) :, :n], columns[len(f) :, -1] = f - top + _SPAN, -C, c
    if not len(columns):
        return Solution(np.zeros(n), f, c)
    sizes = np.linalg.norm(columns, axis=1) + 1e-300
    if not np.isfinite(sizes).all():
        return None
    columns /= sizes[:, None]
    try:
        u, _ = nnls(columns.T, np.eye(1, n + 2, n + 1)[0], maxiter=30 * (n + 10))
    except RuntimeError:
        return None
    fit = u @ columns
    if (gap := 1 - fit[-1]) < 1e-9:
        return None
    multipliers = u / sizes / gap
    return Solution(fit[:n] / gap, multipliers[: len(f)], multipliers[len(f) :])
