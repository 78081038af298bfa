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
    if (u := _nearest(columns)) is None:
        return None
    fit = u @ columns
    if (gap := 1 - fit[-1]) < 1e-9:
        return None
    multipliers = u / sizes / gap
    return Solution(fit[:n] / gap, multipliers[: len(f)], multipliers[len(f) :])


def _nearest(rows: np.ndarray) -> np.ndarray | None:
    """The weights, none negative, that bring the sum of the rows nearest to the last unit vector.

    Few rows of thousands get a weight, so it takes in only those that could still help.
    """
    from scipy.optimize import nnls  # slow to import

    size = rows.shape[1]
    u, target, few = np.zeros(len(rows)), np.eye(1, size, size - 1)[0], 4 * size + 100
    taken, pull = np.zeros(len(rows), bool), rows[:, -1]
    while len(rest := np.flatnonzero(~taken & (pull > 1e-15))):
        taken[rest[np.argpartition(-pull[rest], min(few, len(rest) - 1))[:few]]] = True
        try:
            u[taken] = nnls(rows[taken].T, target, maxiter=30 * (size + 8))[0]
        except RuntimeError:
            return None
        pull = rows @ (target - u[taken] @ rows[taken])
    return u
