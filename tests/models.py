"""Plants and problems that several test modules use."""

import jax.numpy as jnp
import numpy as np

import robustune as rt

DT = 0.001
MASS = rt.Plant.linear([[1, DT], [0, 1]], [[DT**2 / 2], [DT]], dt=DT)
MASS_COST = rt.costs.Quadratic(np.diag([500, 0.5]), 0.0005)
CHAIN = rt.Plant.linear(np.eye(4) + DT * np.eye(4, k=1), DT * np.eye(4)[:, 1:], dt=DT)


def euler_filtered_mass(omega, damping):
    """The paper's §1 plant: the mass behind an input filter, both stepped by Euler's method."""

    def f(t, x, u, params):
        _, v, force, rate = x
        bend = omega**2 * (u[0] - force) - 2 * damping * omega * rate
        return x + DT * jnp.array([v + DT / 2 * force, force, rate, bend])

    return rt.Plant(
        f,
        dt=DT,
        nx=4,
        nu=1,
        observe=lambda t, x, w, params: x[:2],
        nominal=lambda x: x[:2],
        lift=lambda x0: jnp.concatenate([x0, jnp.zeros(2)]),
    )


def pendulum(t, x, u, params):
    """dx/dt for x = (angle from upright [rad], rate [rad/s])."""
    return jnp.array([x[1], params * jnp.sin(x[0]) + u[0]])


def cartpole(t, x, u, params):
    mass, length = params
    sin, cos = jnp.sin(x[1]), jnp.cos(x[1])
    push = (u[0] + mass * length * x[3] ** 2 * sin) / (1 + mass)
    turn = (9.81 * sin - cos * push) / (length * (4 / 3 - mass * cos**2 / (1 + mass)))
    return jnp.array([x[2], x[3], push - mass * length * turn * cos / (1 + mass), turn])


def scalar(a, K=0.0, **options):
    """x' = a x + u with unit costs, from 1. It goes by rollouts unless `backend` is "auto"."""
    defaults = {
        "backend": "native",
        "plants": [rt.Plant.linear(a, 1, dt=1)],
        "policy": rt.policies.Linear(K),
        "cost": rt.costs.Quadratic(1, 1),
        "starts": [[1]],
    }
    return rt.Problem(**defaults | options)


def riccati(A, B, Q, R):
    from scipy.linalg import solve_discrete_are

    P = solve_discrete_are(A, B, Q, R)
    return P, np.linalg.solve(R + B.T @ P @ B, B.T @ P @ A)
