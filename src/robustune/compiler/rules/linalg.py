"""Factorisations and solves, written in JAX as loops over columns."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from robustune.compiler.lowering import Site, rule
from robustune.compiler.tensors import SMALL, Tensor

_LARGEST_UNROLLED = 8


@rule("cholesky")
def _cholesky(site: Site, a: Tensor) -> list[Tensor]:
    def cholesky(A: Array) -> Array:
        rows = _positions(len(A))

        def column(j: Array, L: Array) -> Array:
            rest = A[:, j] - L @ L[j]
            pivot = jnp.sqrt(jnp.where(rest[j] > 0, rest[j], jnp.nan))
            return L.at[:, j].set(jnp.where(rows > j, rest * (1 / pivot), (rows == j) * pivot))

        L = _for_each(len(A), column, jnp.zeros_like(A))
        return jnp.tril(L + jnp.where(jnp.isnan(L[-1, -1]), jnp.nan, 0))

    return site.expand(_batched(site, cholesky), a)


@rule("lu")
def _lu(site: Site, a: Tensor) -> list[Tensor]:
    def lu(A: Array) -> tuple[Array, Array, Array]:
        rows, columns = (_positions(n).astype(jnp.int32) for n in A.shape)

        def eliminate(j: Array, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            A, pivots, order = state
            p = jnp.argmax(jnp.where(rows >= j, abs(A[:, j]), -1)).astype(jnp.int32)

            def swapped(x: Array) -> Array:
                if len(x) > _LARGEST_UNROLLED:  # in memory, so only two rows need move
                    return x.at[j].set(x[p]).at[p].set(x[j])
                at = rows.reshape(-1, *[1] * (x.ndim - 1))
                return jnp.where(at < j, x, jnp.where(at == j, x[p], jnp.where(at == p, x[j], x)))

            A = swapped(A)
            factors = A[:, j] * (1 / jnp.where(A[j, j] == 0, 1, A[j, j]))
            if len(A) > _LARGEST_UNROLLED:  # a product is added in place
                below, right = jnp.where(rows > j, -factors, 0), jnp.where(columns > j, A[j], 0)
                A = (
                    A.at[:, j].set(jnp.where(rows > j, factors, A[:, j]))
                    + below[:, None] @ right[None]
                )
            else:
                reduced = jnp.where(columns == j, factors[:, None], A - jnp.outer(factors, A[j]))
                A = jnp.where((rows > j)[:, None] & (columns >= j), reduced, A)
            return A, pivots.at[j].set(p), swapped(order)

        return _for_each(min(A.shape), eliminate, (A, rows[: min(A.shape)], rows))

    return site.expand(_batched(site, lu), a)


@rule("triangular_solve")
def _triangular_solve(site: Site, a: Tensor, b: Tensor) -> list[Tensor]:
    left = site.params["left_side"]
    flipped = site.params["transpose_a"] == left  # X A = B is Aᵀ Xᵀ = Bᵀ
    forward = site.params["lower"] != flipped

    def solve(A: Array, B: Array) -> Array:
        A, B = A.T if flipped else A, B if left else B.T
        columns = _positions(len(A))

        def substitute(step: Array, X: Array) -> Array:
            i = step if forward else len(A) - 1 - step
            row = B[i] - jnp.where(columns < i if forward else columns > i, A[i], 0) @ X
            return X.at[i].set(row if site.params["unit_diagonal"] else row / A[i, i])

        X = _for_each(len(A), substitute, jnp.zeros_like(B))
        return X if left else X.T

    return site.expand(_batched(site, solve), a, b)


@rule("custom_linear_solve")
def _linear_solve(site: Site, *operands: Tensor) -> list[Tensor]:
    counts = site.params["const_lengths"]
    first = counts.matvec + counts.vecmat
    args = [*operands[first : first + counts.solve], *operands[sum(counts) :]]
    return site.lowering.call(site.params["jaxprs"].solve, args)


def _positions(count: int) -> Array:
    """Cut from a range too long to be scalars, so that work on a long row stays a loop."""
    return jnp.arange(count if count <= 32 else max(count, SMALL + 1))[:count]


def _for_each(count: int, step: Callable[[Array, Any], Any], state: Any) -> Any:
    return lax.fori_loop(0, count, step, state, unroll=count <= _LARGEST_UNROLLED)


def _batched(site: Site, fn: Callable[..., Any]) -> Callable[..., Any]:
    for _ in site.shape[:-2]:
        fn = jax.vmap(fn)
    return fn
