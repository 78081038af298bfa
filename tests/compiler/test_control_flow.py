import jax
import jax.numpy as jnp
import numpy as np
import pytest
from agreement import assert_agrees, normal
from jax import lax
from numpy.testing import assert_allclose

from robustune import compiler

SIZES = pytest.mark.parametrize("size", [2, 40, 300])


@SIZES
@pytest.mark.parametrize("length", [0, 1, 3, 150])
def test_nested_scans_and_their_gradient(size, length):
    def total(x, rows):
        def outer(x, row):
            y, ys = lax.scan(lambda y, a: (jnp.tanh(a * y + row), y[0]), x, x[:2], reverse=True)
            return y, ys.sum() * y

        last, all_rows = lax.scan(outer, x, rows)
        return last.sum() + (all_rows**2).sum()

    assert_agrees(
        jax.value_and_grad(total, (0, 1)), normal(3, size), normal(length, size), axes=(0, None)
    )


@SIZES
def test_lanes_leave_a_while_loop_at_different_times(size):
    def run(count, x):
        def step(state):
            i, a, b, seen = state
            halved = lax.while_loop(lambda v: v > 1, lambda v: v / 2, 3.0 * i + abs(a[0]))
            return i + 1, b + halved, a.at[i % size].add(1), seen.at[(i * count) % size].set(i)

        return lax.while_loop(lambda s: s[0] < count, step, (0, x, -x, jnp.zeros(size, int)))

    assert_agrees(run, np.array([0, 5, 1, 17, 2, 9, 30]), normal(7, size))


@SIZES
def test_buffers_that_swap_places(size):
    def rotate(count, x):
        return lax.fori_loop(0, count, lambda _, s: (s[1], s[2], s[0], s[0]), (x, x + 1, x * 2, x))

    assert_agrees(rotate, np.int64(5), normal(3, size), axes=(None, 0))


def test_while_under_an_inner_vmap():
    def halve(x):
        return lax.while_loop(lambda s: s[0] > 1, lambda s: (s[0] / 2, s[1] + x), (x, jnp.zeros(2)))

    assert_agrees(jax.vmap(halve), abs(normal(5, 3)) * 40)


@SIZES
def test_branches(size):
    def run(i, x):
        looped = lambda x: lax.fori_loop(0, 100, lambda _, y: jnp.cos(y), x)  # noqa: E731
        y = lax.switch(i, [jnp.sin, looped, lambda x: x.at[0].set(0)], x)
        return lax.cond(y[1] > 0, lambda: y.sum(), lambda: -x @ y)

    assert_agrees(jax.value_and_grad(run, 1), np.array([-1, 0, 1, 2, 3, 0]), normal(6, size))


def test_a_loop_in_a_branch_not_taken_does_not_run():
    def run(x):
        return lax.cond(
            x > 0, lambda: lax.while_loop(lambda y: y < 9, lambda y: 2 * y, x), lambda: x
        )

    assert_allclose(compiler.compile(run, (0,))(np.array([1.0, 0, -1, 5])), [16, 0, -1, 10])


def test_custom_derivative_rules():
    @jax.custom_jvp
    def straight_through(x):
        return jnp.round(x)

    @jax.custom_vjp
    def clipped_gradient(x):
        return x

    straight_through.defjvp(lambda primals, tangents: (jnp.round(primals[0]), tangents[0]))
    clipped_gradient.defvjp(lambda x: (x, None), lambda _, g: (jnp.clip(g, -1, 1),))

    def fn(x):
        return (straight_through(3 * x) * jax.checkpoint(clipped_gradient)(x) ** 2).sum()

    assert_agrees(jax.value_and_grad(fn), normal(5, 4))


@SIZES
def test_there_and_back_is_backpropagation(size, backend):
    def advance(k, x, W):
        return jnp.tanh(W @ x).at[k % size].multiply(0.5) + x / (2 + x[0] ** 2)

    def swept(loops, steps, x, W):
        def step(k, x, later):
            following, pull_back = jax.vjp(lambda x, W: advance(k, x, W), x, W)
            x_bar, W_bar = pull_back(later[0])
            return following, (x_bar, later[1] + W_bar)

        return loops.there_and_back(step, lambda x: (2 * x, jnp.zeros_like(W)), x, steps)[1]

    def unrolled(x, W, steps):
        x = lax.fori_loop(0, steps, lambda k, x: advance(k, x, W), x)
        return x @ x

    x, W = normal(3, size), normal(size, size) / size
    call = compiler.compile(swept, (None, 0, None), backend=backend, with_loops=True).bind(1, x, W)
    for steps in (0, 7, 60):
        wanted = jax.vmap(jax.grad(unrolled, (0, 1)), (0, None, None))(x, W, steps)
        for a, b in zip(call(steps, steps=steps), wanted, strict=True):
            assert_allclose(a, b, rtol=1e-9, atol=1e-12)
