"""Small symmetric systems, solved inside a traced step."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

_LARGEST_UNROLLED = 8


def solve(M: Array, B: Array, free: Any = None) -> tuple[Array, Array]:
    """M⁻¹B over the free rows, with zeros in the others; and whether M is definite there.

    Elimination without pivoting, as in LDL': no roots, and one division a row.
    """
    n, rows = len(M), np.arange(len(M))
    if free is not None:
        M, B = jnp.where(free & free[:, None], M, jnp.eye(n)), jnp.where(free[:, None], B, 0.0)

    def eliminate(j: Any, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        M, B, definite = state
        factors = jnp.where(rows > j, M[j], 0.0) * (1 / M[j, j])
        return M - jnp.outer(factors, M[j]), B - jnp.outer(factors, B[j]), definite & (M[j, j] > 0)

    M, B, definite = _for_each(n, eliminate, (M, B, jnp.bool_(True)))

    def substitute(count: Any, X: Array) -> Array:
        j = n - 1 - count
        row = (B[j] - jnp.where(rows > j, M[j], 0.0) @ X) * (1 / M[j, j])
        return jnp.where((rows == j)[:, None], row, X)

    return _for_each(n, substitute, jnp.zeros_like(B)), definite


def _for_each(count: int, step: Callable[[Any, Any], Any], state: Any) -> Any:
    if count > _LARGEST_UNROLLED:
        return lax.fori_loop(0, count, step, state)
    for j in range(count):
        state = step(j, state)
    return state
