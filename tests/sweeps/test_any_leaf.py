"""Sweeps differentiate a weighted vector of outputs by any leaf, through a policy with memory."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

from robustune import compiler, sweeps


class Integrating(NamedTuple):
    gains: Any
    drag: Any
    price: Any
    x0: Any
    integral0: Any

    def start(self):
        return self.x0, self.integral0

    def act(self, k, z):
        return -self.gains[0] * z[0] - jnp.sin(self.gains[1] * z[1]), z[1] + 0.1 * z[0]

    def advance(self, k, z, a):
        return z[0] + 0.1 * (a[0] - self.drag * z[0] ** 3), a[1]

    def outputs(self, k, z, a, following):
        return jnp.array([z[0] ** 2, self.price * a[0] ** 2, following[1]])

    def finish(self, k, z):
        return jnp.array([self.price * z[0] * z[1], 0, 1])


SYSTEM = Integrating(np.array([1.5, 0.7]), 0.3, 0.2, 1.0, -0.4)
WEIGHTS, HORIZON = np.array([1, -2, 0.5]), sweeps.Horizon(12, 0.9)


def by_hand(system):
    z, totals = system.start(), 0
    for k in range(12):
        a = system.act(k, z)
        following = system.advance(k, z, a)
        totals, z = totals + 0.9**k * system.outputs(k, z, a, following), following
    return totals + 0.9**12 * system.finish(12, z)


def run(fn, backend):
    return compiler.compile(fn, (None,), backend=backend, with_loops=True)(SYSTEM)


@pytest.mark.parametrize("forward", [False, True])
def test_gradient_and_product_by_every_leaf(backend, forward):
    def swept(loops, system):
        args = lambda p: p, system, HORIZON, WEIGHTS, jax.tree.map(lambda x: x[None], system)
        return (
            sweeps.sensitivity_products(*args) if forward else sweeps.hessian_products(loops, *args)
        )

    totals, gradient, product = run(swept, backend)
    wanted = jax.jit(lambda p: jax.jvp(jax.grad(lambda p: WEIGHTS @ by_hand(p)), (p,), (p,)))(
        SYSTEM
    )
    assert_allclose(totals, by_hand(SYSTEM))
    assert_allclose(np.hstack(gradient), np.hstack(wanted[0]))
    assert_allclose(np.hstack([x[0] for x in product]), np.hstack(wanted[1]))


def test_factored_hessian_with_memory(backend):
    def swept(loops, system):
        return sweeps.hessian(
            loops, lambda gains: system._replace(gains=gains), system.gains, HORIZON, WEIGHTS
        )

    wanted = jax.jit(jax.hessian(lambda gains: WEIGHTS @ by_hand(SYSTEM._replace(gains=gains))))
    assert_allclose(run(swept, backend)[2], wanted(SYSTEM.gains))


def test_a_rollout_stops_once_it_passes_its_bound(backend):
    endless = sweeps.Horizon(10**15, None)
    totals, _ = run(lambda _, system: sweeps.rollout(system, endless, jnp.eye(3)[0], 2.0), backend)
    assert 2 < totals[0] < 3
