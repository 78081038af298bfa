"""Sampled policy gradients, inverse optimal control, and simpler policies."""

from functools import partial

import numpy as np
from scipy.linalg import solve_discrete_are, solve_discrete_lyapunov
from scipy.optimize import least_squares, minimize

import robustune as rt
from calls import Call
from calls.models import dense, regulating
from robustune import learning, simplify

A, B = np.array([[1, 0.1], [0, 1]]), np.array([[0.005], [0.1]])
STEPS, FIRST = 100, np.array([[0.3, 0.6]])
TARGET = 1.01 * np.trace(solve_discrete_are(A, B, np.eye(2), 1))


def step(t, x, u, params):
    return x @ A.T + u @ B.T


def boxed(starts=((1, 0), (0, 1))):
    return rt.Problem(
        plants=rt.plants.black_box(step, dt=0.1, nx=2, nu=1, batched=True),
        policy=rt.policies.Linear(FIRST),
        cost=rt.costs.Quadratic(1, 1),
        starts=starts,
        duration=0.1 * STEPS,
    )


def learnt(method, batch):
    return method(boxed(), batch=batch, target=TARGET).cost


def run(K, x, pushes):
    """The states and the costs to go."""
    states, costs = [], []
    for push in pushes:
        states.append(x)
        u = push - x @ K.T
        costs.append((x**2).sum(axis=-1) + (u**2).sum(axis=-1))
        x = step(0, x, u, None)
    return np.array(states), np.cumsum(costs[::-1], axis=0)[::-1]


def estimate(K, batch, sigma, rng):
    """The gradient, the Fisher matrix, and the cost with no noise."""
    noise = rng.normal(size=(STEPS, 2, 1 + batch // 2, 1))
    noise[:, :, 0] = 0
    x, V = run(K, np.eye(2)[:, None].repeat(noise.shape[2], 1), sigma * noise)
    x, gaps = x[:, :, 1:].reshape(-1, 2) / sigma, V[:, :, 1:] - V[:, :, 1:].mean(2, keepdims=True)
    gradient = -(gaps * noise[:, :, 1:, 0]).ravel() @ x / (batch // 2 - 1)
    return gradient, x.T @ x / len(x), V[0, :, 0].sum()


def learnt_by_numpy(natural, batch):
    """With the slopes of a linear policy typed in, and a noise that was chosen for this plant."""
    K, rng = FIRST, np.random.default_rng(0)
    for i in range(500):
        gradient, fisher, cost = estimate(K, batch, 0.1 * 0.97**i, rng)
        if cost <= TARGET:
            break
        direction = np.linalg.solve(fisher, gradient) if natural else gradient
        K = K - direction * np.sqrt(0.1 / (direction @ fisher @ direction))
    return cost


def starts(count, size=2):
    return np.random.default_rng(0).normal(size=(count, size))


def gain(states, Q):
    A, B = dense(states)
    P = solve_discrete_are(A, B, np.diag(Q), np.eye(B.shape[1]))
    return np.linalg.solve(np.eye(B.shape[1]) + B.T @ P @ B, B.T @ P @ A)


def shown(states):
    x = starts(2 * states, states)
    return x, -x @ gain(states, np.linspace(1, 5, states)).T


def fitted(states):
    x, u = shown(states)
    problem = regulating(states).but(cost=rt.costs.Quadratic(np.ones(states), 1))
    return learning.fit_cost(problem, x, actions=u).policy.K


def fitted_by_scipy(states):
    x, u = shown(states)
    fit = least_squares(
        lambda q: (u + x @ gain(states, np.exp(q)).T).ravel(), np.zeros(states), gtol=1e-12
    )
    return gain(states, np.exp(fit.x))


def rank_one_by_scipy(states):
    (A, B), nu = dense(states), states // 5

    def both(v):
        F = A - B @ (K := np.outer(v[:nu], v[nu:]))
        if abs(np.linalg.eigvals(F)).max() >= 1:
            return 1e12, 0 * v
        P = solve_discrete_lyapunov(F.T, np.eye(states) + 0.1 * K.T @ K)
        G = 2 * (0.1 * K - B.T @ P @ F) @ solve_discrete_lyapunov(F, np.eye(states))
        return np.trace(P), np.append(G @ v[nu:], v[:nu] @ G)

    U, sizes, V = np.linalg.svd(gain(states, np.full(states, 10)))
    return minimize(both, np.append(U[:, 0], V[0]) * sizes[0] ** 0.5, jac=True).fun


CALLS = [
    *(
        Call(
            f"`{method.__name__}` to within 1%: batch",
            32,
            partial(learnt, method),
            partial(learnt_by_numpy, method is learning.trpo),
            "NumPy",
            0.01,
            True,
        )
        for method in (learning.reinforce, learning.trpo, learning.ppo)
    ),
    Call(
        "`sampled_gradient`: batch",
        2000,
        lambda n: learning.sampled_gradient(boxed(), batch=n, exploration=0.01),
        lambda n: estimate(FIRST, n, 0.01, np.random.default_rng(1))[0],
        "NumPy",
        0.3,
    ),
    Call(
        "`episodes`: starts",
        2000,
        lambda n: learning.episodes(boxed(starts(n))).cost,
        lambda n: run(FIRST, starts(n), np.zeros(STEPS))[1][0].sum(),
        "NumPy",
    ),
    Call("`fit_cost`: states", 5, fitted, fitted_by_scipy, "SciPy", 1e-4),
    Call("`sparse`: states", 5, lambda n: simplify.sparse(regulating(n)).costs[0]),
    Call(
        "`low_rank` at rank 1: states",
        5,
        lambda n: simplify.low_rank(regulating(n), max_rank=1).costs[0],
        rank_one_by_scipy,
        "SciPy",
        1e-6,
        True,
    ),
]
