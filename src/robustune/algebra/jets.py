"""Arrays that carry their derivatives by θ: `jet[0]` is the value, and `jet[1:]` the slopes.

Sums and constant multiples need nothing special. A matrix jet of length 1 is a constant.
"""

from __future__ import annotations

from typing import Any

import numpy as np


def of(value: np.ndarray, slopes: np.ndarray | None) -> np.ndarray:
    """From slopes that have the parameters as their second axis, or None for a constant."""
    return value[None] if slopes is None else np.concatenate([value[None], slopes.swapaxes(0, 1)])


def plus(jet: np.ndarray, constant: Any) -> np.ndarray:
    return np.concatenate([jet[:1] + constant, jet[1:]])


def times(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    result = a[0] * b
    result[1:] += a[1:] * b[0]
    return result


def over(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    result = a / b[0]
    result[1:] -= result[0] / b[0] * b[1:]
    return result


def log(jet: np.ndarray) -> np.ndarray:
    return np.concatenate([np.log(jet[:1]), jet[1:] / jet[0]])


def magnitude(jet: np.ndarray) -> np.ndarray:
    size = abs(jet[0])
    return (jet * (jet[0].conj() / np.where(size > 0, size, 1))).real


def product(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Of stacks of matrices."""
    if len(b) == 1:
        return _matmul(a, b[0])
    result = _matmul(a[0], b)
    if len(a) > 1:
        result[1:] += _matmul(a[1:], b[0])
    return result


def inverse(jet: np.ndarray) -> np.ndarray:
    value = 1 / jet[0] if jet.shape[-1] == 1 else np.linalg.inv(jet[0])
    return np.concatenate([value[None], _matmul(_matmul(-value, jet[1:]), value)])


def singular_values(jet: np.ndarray) -> np.ndarray:
    """The largest first."""
    if jet.shape[-2:] == (1, 1):
        return magnitude(jet[..., 0])
    U, _, Vh = np.linalg.svd(np.nan_to_num(jet[0], posinf=0, neginf=0), full_matrices=False)
    return (U.conj() * _matmul(jet, Vh.conj().mT)).sum(axis=-2).real


def eigenvalues(jet: np.ndarray, values: np.ndarray) -> np.ndarray:
    """For some known eigenvalues of each matrix, with shape (matrices, some).

    The eigenvectors come by inverse iteration, which a defective eigenvalue elsewhere, such as a
    delay line's, does not disturb.
    """
    A, n = jet[0][:, None], jet.shape[-1]
    nudge = 1e-11 * (1 + 1j) * (abs(values) + 1e-3 * abs(values).max() + 1e-30)
    shifted = A - (values + nudge)[..., None, None] * np.eye(n)
    seed = np.broadcast_to(np.sin(np.arange(1.0, n + 1))[:, None], (*values.shape, n, 1))
    v, w = (np.linalg.solve(M, seed)[..., 0] for M in (shifted, shifted.mT))
    v, w = (x / abs(x).max(axis=-1, keepdims=True) for x in (v, w))
    slopes = ((w @ jet[1:]) * v).sum(axis=-1) / (w * v).sum(axis=-1)
    return np.concatenate([values[None], np.nan_to_num(slopes, posinf=0, neginf=0)])


def _matmul(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """NumPy's own is slow on a long stack of tiny matrices."""
    if not 0 < a.shape[-1] <= 2:
        return a @ b
    terms = [a[..., :, k, None] * b[..., None, k, :] for k in range(a.shape[-1])]
    return sum(terms[1:], terms[0])
