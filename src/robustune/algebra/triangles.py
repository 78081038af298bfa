"""A symmetric matrix kept as its lower triangle, row by row, as `M[np.tril_indices(n)]` gives it."""

from __future__ import annotations

import numpy as np


def places(n: int) -> np.ndarray:
    """Where each entry lies in the triangle, so that `triangle[places(n)]` is the matrix."""
    column, row = np.sort(np.indices((n, n)), axis=0)
    return row * (row + 1) // 2 + column
