"""The two halves of the extended Kalman filter, which `KalmanFilter` and `MPC` share.

P is the covariance of the first `len(P)` entries of the state z. The rest, such as delay lines, follow
the input and are known. W is the covariance of the model's disturbances w, and may be empty.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from robustune.algebra.elimination import solve

Map = Callable[[Array, Array], Array]  # of z and w


def predicted(
    step: Map, z: Array, P: Array, W: Any, *, jacobian: Any = jax.jacfwd
) -> tuple[Array, Array]:
    """z' = step(z, 0) and P' = A P A' + G W G'."""
    following, A, G = _linearised(step, z, len(P), len(W), jacobian, rows=len(P))
    return following, A @ P @ A.T + G @ W @ G.T


def corrected(
    output: Map,
    z: Array,
    P: Array,
    W: Any,
    y: Array,
    V: Any,
    *,
    seen: Any = None,
    floor: float = 0,
    jacobian: Any = jax.jacfwd,
) -> tuple[Array, Array, Array]:
    """z + L e, P - L C P and the error e = y - output(z, 0), for L = P C' (C P C' + H W H' + V)⁻¹.

    `seen` is a mask of the entries of y that count. Where sensors may be exact, `floor` adds that
    share of the largest variance of e to each.
    """
    expected, C, H = _linearised(output, z, len(P), len(W), jacobian)
    error = y - expected if seen is None else jnp.where(seen, y - expected, 0.0)
    CP = C @ P
    spread = CP @ C.T + H @ W @ H.T + V
    if floor:
        spread += np.eye(len(y)) * (floor * spread.ravel()[:: len(y) + 1].max() + 1e-200)
    L_T, _ = solve(spread, CP, seen)
    P = P - L_T.T @ CP
    return jnp.append(z[: len(P)] + error @ L_T, z[len(P) :]), (P + P.T) / 2, error


def _linearised(
    fn: Map, z: Array, n: int, nw: int, jacobian: Any, rows: int | None = None
) -> tuple[Array, Array, Array]:
    """fn(z, 0), and the slopes of its first `rows` by the first n entries of z and by w."""

    def of_both(xi: Array) -> tuple[Array, Array]:
        value = fn(jnp.append(xi[:n], z[n:]), xi[n:])
        return value[:rows], value

    slopes, value = jacobian(of_both, has_aux=True)(jnp.append(z[:n], np.zeros(nw)))
    return value, slopes[:, :n], slopes[:, n:]
