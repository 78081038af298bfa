"""Random programs give the same numbers on both executors."""

import jax
import jax.numpy as jnp
import numpy as np
from agreement import assert_agrees, normal
from hypothesis import given, settings
from hypothesis import strategies as st
from jax import lax

from robustune import compiler


def position(x):
    return (abs(x[0]) * 7.3).astype(int) % len(x)


# Each maps two vectors to a third of the same length, and keeps values moderate.
STEPS = [
    lambda a, b: a + b,
    lambda a, b: jnp.sin(a) * b,
    lambda a, b: a / (1.5 + jnp.cos(b)),
    lambda a, b: jnp.exp(-(a**2)) - jnp.log1p(b**2),
    lambda a, b: jnp.where(a > 0.123, b, 0.5 * a),
    lambda a, b: jnp.clip(a, -0.7, 0.9) + jnp.maximum(b, 0.2),
    lambda a, b: jnp.arctan2(a, 2 + jnp.tanh(b)),
    lambda a, b: jnp.tanh(normal(len(a), len(a)) @ a / len(a) + b),
    lambda a, b: jnp.outer(jnp.tanh(a), b).T @ jnp.cos(a) / len(a),
    lambda a, b: jnp.concatenate([a[1:], b[:1]])[::-1],
    lambda a, b: a - b.mean() + jnp.tanh(b.cumsum()),
    lambda a, b: a.at[position(b)].set(b[position(a)]),
    lambda a, b: a.at[position(a)].add(b[-1]),
    lambda a, b: jnp.zeros_like(a).at[0].set(b[1]) + a,
    lambda a, b: jnp.interp(a, np.linspace(-2.1, 2.3, 9), normal(9)) + b,
]


def sequence(steps):
    def run(a, b):
        values = [a, b]
        for step, i, j in steps:
            values.append(step(values[i % len(values)], values[j % len(values)]))
        return values[-1]

    return run


def scanned(body, length, reverse):
    def run(a, b):
        def step(x, k):
            y = jnp.tanh(body(x, b) + k) / 4
            return y, y[0] * x

        last, rows = lax.scan(step, a, np.linspace(0.1, 1, length), reverse=reverse)
        return last + rows.mean(0)

    return run


def branched(yes, no):
    return lambda a, b: lax.cond(a[0] > 0.321 * b[1] + 0.01, yes, no, a, b)


def compound(inner):
    source = st.integers(-3, 1)
    return st.one_of(
        st.builds(sequence, st.lists(st.tuples(inner, source, source), min_size=2, max_size=4)),
        st.builds(scanned, inner, st.sampled_from([2, 70]), st.booleans()),
        st.builds(branched, inner, inner),
    )


PROGRAMS = compound(st.recursive(st.sampled_from(STEPS), compound, max_leaves=5))
SHAPES = st.tuples(st.sampled_from([1, 3, 21]), st.sampled_from([2, 5, 18, 30]))


@settings(max_examples=40)
@given(PROGRAMS, SHAPES, st.booleans())
def test_values_and_gradients_agree(program, shape, shared):
    def fn(a, b):
        value, pull_back = jax.vjp(program, a, b)
        return value, pull_back(jnp.cos(a))

    b = normal(*shape, seed=1)
    assert_agrees(
        fn,
        normal(*shape),
        b[0] if shared else b,
        axes=(0, None if shared else 0),
        rtol=1e-7,
        atol=1e-9,
    )


@settings(max_examples=15)
@given(PROGRAMS, SHAPES)
def test_while_loops_agree(program, shape):
    def fn(a, b):
        def step(state):
            i, x, y = state
            return i + 1, jnp.tanh(program(x, y)), x

        return lax.while_loop(lambda s: s[0] < position(a) % 4, step, (0, a, b))

    assert_agrees(fn, normal(*shape), normal(*shape, seed=1), rtol=1e-7, atol=1e-9)


@settings(max_examples=10)
@given(PROGRAMS)
def test_a_rollout_that_diverges_is_not_finite_on_either(program):
    def fn(x, b):
        return lax.fori_loop(0, 1500, lambda _, x: 3 * x + jnp.tanh(program(x, b)), x)

    for backend in ("native", "xla"):
        ends = compiler.compile(fn, (0, 0), backend=backend)(2 + abs(normal(3, 2)), normal(3, 2))
        assert not np.isfinite(ends).any()
