"""Algorithms written in plain JAX, with no thought for the compiler, run on it unchanged."""

import jax
import jax.numpy as jnp
import numpy as np
from agreement import assert_agrees
from jax import lax
from jax.scipy.linalg import cho_factor, cho_solve
from numpy.testing import assert_allclose

from robustune import compiler


def unicycle(x, u):
    return x + 0.1 * jnp.array([u[0] * jnp.cos(x[2]), u[0] * jnp.sin(x[2]), u[1]])


def ilqr(start, steps=200):
    def rollout(xs, us, ks, Ks, size):
        def step(x, nominal):
            x0, u0, k, K = nominal
            u = u0 + size * k + K @ (x - x0)
            return unicycle(x, u), (x, u)

        last, (xs, us) = lax.scan(step, start, (xs[:-1], us, ks, Ks))
        xs = jnp.vstack([xs, last])
        return 50 * (xs**2).sum() + 0.5 * (us**2).sum(), xs, us

    def backward(later, point):
        (V_x, V_xx), (x, u) = later, point
        A, B = jax.jacfwd(unicycle, (0, 1))(x, u)
        Q_u, Q_ux, Q_uu = u + B.T @ V_x, B.T @ V_xx @ A, jnp.eye(2) + B.T @ V_xx @ B
        k, K = -cho_solve(cho_factor(Q_uu), Q_u), -jnp.linalg.solve(Q_uu, Q_ux)
        V_xx = 100 * jnp.eye(3) + A.T @ V_xx @ A + Q_ux.T @ K
        return (100 * x + A.T @ V_x + Q_ux.T @ k, (V_xx + V_xx.T) / 2), (k, K)

    def iterate(state):
        count, _, (cost, xs, us) = state
        end = 100 * xs[-1], 100 * jnp.eye(3)
        _, gains = lax.scan(backward, end, (xs[:-1], us), reverse=True)
        _, trial = lax.while_loop(
            lambda s: (s[1][0] >= cost) & (s[0] > 1e-4),
            lambda s: (s[0] / 2, rollout(xs, us, *gains, s[0])),
            (1.0, (cost, xs, us)),
        )
        return (
            count + 1,
            cost - trial[0],
            lax.cond(trial[0] < cost, lambda: trial, lambda: (cost, xs, us)),
        )

    rest = jnp.zeros((steps, 2))
    first = rollout(jnp.zeros((steps + 1, 3)), rest, rest, jnp.zeros((steps, 2, 3)), 0.0)
    return lax.while_loop(lambda s: (s[0] < 100) & (s[1] > 1e-10), iterate, (0, 1.0, first))[2]


def test_ilqr_with_a_line_search():
    starts = np.array([[-1.0, -1, 1], [0.5, 0.2, 0], [1, -0.3, 2]])
    costs, _, us = compiler.compile(ilqr, (0,))(starts)
    wanted, _, wanted_us = jax.jit(jax.vmap(ilqr))(starts)
    assert_allclose(costs, wanted, rtol=1e-9)
    assert_allclose(us, wanted_us, atol=1e-4)
    assert_allclose(costs[0], 250.104608, rtol=1e-8)


def test_value_iteration_on_a_grid():
    angles, rates = np.linspace(-np.pi, np.pi, 31), np.linspace(-8, 8, 21)

    def backup(V, angle, rate):
        def cost(u):
            following = (angle + 0.05 * rate + np.pi) % (2 * np.pi) - np.pi
            faster = rate + 0.05 * (u + 5 * jnp.sin(angle))
            place = [(following + np.pi) / (angles[1] - angles[0]), (faster + 8) / 0.8]
            later = jax.scipy.ndimage.map_coordinates(V, place, order=1, mode="nearest")
            return angle**2 + 0.1 * u**2 + 0.95 * later

        return jax.vmap(cost)(jnp.linspace(-3, 3, 7)).min()

    def sweeps(V):
        grid = jax.vmap(jax.vmap(backup, (None, None, 0)), (None, 0, None))
        return lax.fori_loop(0, 30, lambda _, V: grid(V, angles, rates), V)

    V = np.outer(angles, rates) ** 2
    assert_agrees(sweeps, V, axes=(None,), rtol=1e-9)
    cells = [axis.ravel() for axis in np.meshgrid(angles, rates)]
    assert_agrees(backup, V, *cells, axes=(None, 0, 0), rtol=1e-9)
