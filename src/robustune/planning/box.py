"""The small quadratic program of one step: it may be indefinite, and may have limits."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

_LARGEST_UNROLLED = 8


class Minimum(NamedTuple):
    """Of (g + G s)'d + ½ d'Hd, for small s: d = shift + K s."""

    shift: Array
    K: Array
    convex: Array  # if not, the rest means nothing


def solve(M: Array, B: Array, free: Any = None) -> tuple[Array, Array]:
    """M⁻¹B over the free rows, with zeros in the others; and whether M is definite there.

    Elimination without pivoting, as in LDL': no roots, and one division a row.
    """
    n, rows = len(M), np.arange(len(M))
    if free is not None:
        M, B = jnp.where(free & free[:, None], M, np.eye(n)), jnp.where(free[:, None], B, 0.0)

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


def _newton(H: Array, g: Array, G: Array, free: Any = None) -> Minimum:
    X, definite = solve(H, -jnp.concatenate([g[:, None], G], axis=1), free)
    return Minimum(X[:, 0], X[:, 1:], definite)


def minimum(H: Array, g: Array, G: Array, room: tuple[Array, Array] | None) -> Minimum:
    """With d within `room`, which must allow d = 0, by an active-set method.

    H need only be definite in the entries that are off their limits.
    """
    if room is None:
        return _newton(H, g, G)
    low, high = room
    free = ~(((low >= 0) & (g > 0)) | ((high <= 0) & (g < 0)) | (low == high))
    if len(g) == 1:
        wanted, K, convex = _newton(H, g, G, free)
        shift = jnp.clip(wanted, low, high)
        return Minimum(shift, jnp.where(shift == wanted, K, 0.0), convex)

    def improve(state: Any) -> Any:
        """Go towards the free entries' minimum. Hold any that meets a limit, or else release one."""
        tries, _, free, (d, _, _) = state
        newton, K, convex = _newton(H, g + H @ d, G, free)
        end = jnp.clip(d + newton, low, high)
        share = jnp.where(end == d + newton, 1.0, (end - d) / newton)
        blocked = (share < 1) & (share == share.min())
        d = jnp.where(blocked, end, d + share.min() * newton)
        slope = g + H @ d
        pull = jnp.where(free | (low == high), 0.0, jnp.where(d == low, -slope, slope))
        changed = blocked | (~blocked.any() & (pull > 0) & (pull == pull.max()))
        return tries + 1, changed.any() & convex, free ^ changed, Minimum(d, K, convex)

    blank = Minimum(jnp.zeros_like(g), jnp.zeros_like(G), jnp.bool_(True))
    state = jnp.int64(0), jnp.bool_(True), free, blank
    return lax.while_loop(lambda s: s[1] & (s[0] < 4 * len(g) + 4), improve, state)[3]
