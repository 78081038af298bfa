"""Each array operation, with its derivative, as scalars, as buffers and in between."""

import jax
import jax.numpy as jnp
import jax.scipy.linalg as linalg
import numpy as np
import pytest
from agreement import assert_agrees, normal
from jax import lax

from robustune import compiler


def positive_definite(A):
    return A @ A.T + jnp.eye(len(A))


# Each takes an (n, n + 1) matrix, a vector of n and an integer from -2 to n + 1.
OPERATIONS = {
    "rearrange": lambda A, x, i: (
        A.T.reshape(-1)[::-2],
        A[1:, ::2],
        jnp.roll(A, 2),
        jnp.tile(x, (2, 3)),
    ),
    "join": lambda A, x, i: (
        jnp.c_[A, x, jnp.zeros(len(x))],
        jnp.stack([x, x**2], 1),
        jnp.split(A, [1]),
    ),
    "unstack": lambda A, x, i: jnp.unstack(A * 2, axis=1)[1],
    "pad": lambda A, x, i: (jnp.pad(A, 2), lax.pad(A, x[0], [(-1, 2, 1), (1, -2, 2)])),
    "broadcast": lambda A, x, i: (
        jnp.sin(x)[:, None] * A + A[0] - jnp.arange(A.size).reshape(A.shape)
    ),
    "products": lambda A, x, i: (A @ A.T, x @ A, A.T @ x + A[0], jnp.outer(x, x) + A[:, 1:], x @ x),
    "product of booleans": lambda A, x, i: ((A > 0) @ (A.T > 1), (x > 0) @ A),
    "einsum": lambda A, x, i: jnp.einsum(
        "bij,bjk->bki", jnp.stack([A, -A]), jnp.stack([A.T, A.T**2])
    ),
    "triangles": lambda A, x, i: (jnp.tril(A), jnp.diag(x) @ A, jnp.trace(A), jnp.diag(A)),
    "reduce": lambda A, x, i: (A.sum(0), A.max(1), A.min(), x.prod(), A.mean(), jnp.linalg.norm(x)),
    "test": lambda A, x, i: jnp.where((A > 1).any(1) & (A > -2).all(1), x, (A > 0).sum()),
    "running": lambda A, x, i: (A.cumsum(1), x.cumprod(), lax.cummax(x, reverse=True)),
    "order": lambda A, x, i: (jnp.sort(A, 0), x[jnp.argsort(-x)], x[x.argmax()], A[A.argmin(0), 0]),
    "read": lambda A, x, i: (
        x[i],
        A[i],
        A[:, i],
        A[i, i - 1],
        lax.dynamic_slice(A, (i, i), (2, 2)),
    ),
    "gather": lambda A, x, i: (
        A[np.array([1, 0, 1])],
        x[(jnp.arange(20) + i) % len(x)],
        A.at[i + np.arange(3), 1].get(mode="fill", fill_value=7),
    ),
    "write": lambda A, x, i: (
        x.at[i].set(3),
        A.at[:, i].set(x),
        lax.dynamic_update_slice(A, A[:2, :2], (i, 0)),
    ),
    "scatter": lambda A, x, i: (
        x.at[(A[0] * 3).astype(int)].add(A[1]),
        A.at[i].max(0.3),
        A.at[i].subtract(1, mode="clip"),
    ),
    "write and keep": lambda A, x, i: (A.at[i].add(1) * A, A.at[0, 0].set(1) + A.at[i, 1].set(2)),
    "table": lambda A, x, i: (
        jnp.interp(x, np.linspace(-1, 1, 400), np.arange(400.0) ** 2),
        jnp.interp(0.1, jnp.sort(x), A[:, 0]),
    ),
    "solve": lambda A, x, i: (jnp.linalg.solve(A[:, 1:], x), jnp.linalg.inv(positive_definite(A))),
    "determinant": lambda A, x, i: jnp.linalg.det(A[:, 1:]),
    "cholesky": lambda A, x, i: linalg.cho_solve(linalg.cho_factor(positive_definite(A)), A),
    "triangular": lambda A, x, i: [
        lax.linalg.triangular_solve(
            positive_definite(A),
            A if left else A.T,
            left_side=left,
            lower=lower,
            transpose_a=left != lower,
        )
        for left in (True, False)
        for lower in (True, False)
    ],
    "softmax": lambda A, x, i: (
        jax.nn.softmax(A),
        jax.nn.relu(A),
        jax.nn.softplus(x),
        jnp.polyval(x[:3], x),
    ),
    "nothing": lambda A, x, i: (A[:0].sum(), jnp.concatenate([x[:0], x]), A[:, :0] @ x[:0]),
}


@pytest.mark.parametrize(("n", "batch"), [(3, 5), (6, 1), (19, 3)])
@pytest.mark.parametrize("name", OPERATIONS)
def test_operation_and_its_gradient(name, n, batch):
    def with_gradient(A, x, i):
        results, pull_back = jax.vjp(lambda A, x: OPERATIONS[name](A, x, i), A, x)
        return results, pull_back(jax.tree.map(lambda y: normal(*y.shape), results))

    where = np.array([1, n + 1, -2, 0, n - 1])[:batch]
    assert_agrees(
        with_gradient, normal(batch, n, n + 1), normal(batch, n), where, rtol=1e-8, atol=1e-10
    )


def test_cholesky_of_an_indefinite_matrix_is_nan():
    assert_agrees(
        jnp.linalg.cholesky, np.array([[[1.0, 2], [2, 1]], [[2, 1], [1, 2]], [[-1, 0], [0, 1]]])
    )


def test_two_batch_axes_and_sums(backend):
    a, b, c = normal(7, 20), normal(13, 20), normal(7, 13)
    program = compiler.compile(
        lambda a, b, c, d: (c * a * b, a @ b + d),
        (0, 1, (0, 1), None),
        summed=(True, False),
        backend=backend,
    )
    total, each = program(a, b, c, 2.0)
    np.testing.assert_allclose(total, np.einsum("ij,ik,jk->k", c, a, b))
    np.testing.assert_allclose(each, a @ b.T + 2)


def test_a_missing_primitive_is_named():
    with pytest.raises(compiler.Unsupported, match="svd"):
        compiler.compile(jnp.linalg.svd, (None,))(normal(3, 3))


def test_a_lone_item_with_long_rows():
    def work(A, blocks):
        by_blocks = blocks @ A.T.reshape(20, 2, 40)
        return jnp.linalg.solve(A, A[0]), jnp.linalg.cholesky(A @ A.T), by_blocks

    assert_agrees(work, normal(40, 40), normal(20, 3, 2), axes=(None, None), rtol=1e-8, atol=1e-9)


@pytest.mark.parametrize(
    "rows, depth, columns", [(1, 37, 21), (6, 9, 35), (19, 33, 1), (18, 17, 23)]
)
def test_products_in_every_layout_for_one_lane(rows, depth, columns):
    def products(a, a_T, b, b_T, c):
        return a @ b, a_T.T @ b + c, a @ b_T.T, a_T.T @ b_T.T, jnp.stack([a, 2 * a]) @ b[::-1]

    a, b = normal(1, rows, depth), normal(1, depth, columns, seed=1)
    assert_agrees(products, a, 2 * a.mT, b, 3 * b.mT, normal(1, rows, columns, seed=2))


@pytest.mark.parametrize("count", [1, 11])
def test_a_sweep_sums_outer_products_over_any_number_of_steps(count):
    def sweep(loops, steps, x, W):
        def step(k, x, later):
            following, pull_back = jax.vjp(lambda x, W: jnp.tanh(W @ x)[:53], x, W)
            V_x, V_W = pull_back(later[0])
            return following, (V_x, later[1] + V_W, later[2] + W * k)

        return loops.there_and_back(step, lambda x: (x, W, 0 * W), x, steps)

    args = 0, normal(count, 53), normal(59, 53) / 7
    native, xla = (
        compiler.compile(sweep, (None, 0, None), backend=backend, with_loops=True).bind(*args)
        for backend in ("native", "xla")
    )
    for steps in (37, 0, 1, 16, 17):
        for found, expected in zip(native(steps)[1], xla(steps)[1], strict=True):
            np.testing.assert_allclose(found, expected, rtol=1e-10, atol=1e-12)
