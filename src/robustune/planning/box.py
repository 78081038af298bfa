"""The small quadratic program of one step: it may be indefinite, and may have limits."""

from __future__ import annotations

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from robustune.algebra.elimination import solve


class Minimum(NamedTuple):
    """Of (g + G s)'d + ½ d'Hd, for small s: d = shift + K s."""

    shift: Array
    K: Array
    convex: Array  # if not, the rest means nothing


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
