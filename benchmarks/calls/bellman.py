"""Grids, values and growing policies."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np

import robustune as rt
from calls import Call
from calls.models import COST, GAIN, balancing
from robustune import bellman, policies

BOX = ([-1, -2], [1, 2])
PROBES = np.random.default_rng(1).uniform(*BOX, (50, 2))


def hanging(t, x, u, mass):
    turn = (u[0] - 4.905 * mass * jnp.sin(x[0])) / (0.3342 * mass)
    return x + 0.01 * jnp.array([x[1] + 0.005 * turn, turn])


def effort(s):
    return 0.0005 * (s.x[0] % (2 * np.pi) - np.pi) ** 2 + 0.005 * s.u[0] ** 2


def side(points):
    return int(points**0.5) | 1


def swing_up_cost(U):
    """Of 15 s from hanging, under a table of torques."""
    U, n, (angle, rate, total) = U.reshape(len(U), -1), len(U), np.zeros(3)
    for _ in range(1500):
        (a, p), (b, q) = divmod(angle / (2 * np.pi) * n, 1), divmod((rate + 12) / 24 * n, 1)
        low, high = (U[int(i) % n, int(b) : int(b) + 2] @ [1 - q, q] for i in (a, a + 1))
        turn = ((u := low + p * (high - low)) - 4.905 * math.sin(angle)) / 0.3342
        total += 0.0005 * (angle % (2 * np.pi) - np.pi) ** 2 + 0.005 * u * u
        angle, rate = angle + 0.01 * rate + 0.00005 * turn, rate + 0.01 * turn
    return total


def gridded(points, masses=(1.0,)):
    grid = np.linspace([0, -12], [2 * np.pi, 12], side(points)).T
    plants = [rt.Plant(hanging, dt=0.01, nx=2, nu=1, params=mass) for mass in masses]
    solution = rt.dynamic_programming(plants, effort, grid=grid, limits=(-6, 6), periodic=[0])
    return swing_up_cost(solution.policy.u)


def random_actions(n, sweeps):
    """Value iteration in place, trying one random input beside the present one."""
    np.random.seed(0)
    V, U = np.zeros((n, n)), np.zeros((n, n))
    per_angle, per_rate = (n - 1) / (2 * np.pi), (n - 1) / 24
    for _ in range(sweeps):
        for i in range(n - 1):
            angle = i / per_angle
            gravity, cost = 4.905 * math.sin(angle), 0.0005 * (angle - np.pi) ** 2
            for j in range(n):
                rate, best = j / per_rate - 12, 1e300
                for u in (U[i, j], np.random.uniform(-6, 6)):
                    turn = (u - gravity) / 0.3342
                    p = (angle + 0.01 * rate + 0.00005 * turn) * per_angle
                    p += (n - 1) * ((p < 0) - (p >= n - 1))
                    q = min(max((rate + 0.01 * turn + 12) * per_rate, 0), n - 1)
                    a, b = min(int(p), n - 2), min(int(q), n - 2)
                    low = V[a, b] + (q - b) * (V[a, b + 1] - V[a, b])
                    high = V[a + 1, b] + (q - b) * (V[a + 1, b + 1] - V[a + 1, b])
                    Q = cost + 0.005 * u * u + low + (p - a) * (high - low)
                    if best > Q:
                        best, U[i, j] = Q, u
                V[i, j] = best
            if i == 0:
                V[n - 1] = V[0]
    return U[:-1]


@functools.cache
def compiled_loop():
    import numba

    return numba.njit(random_actions, fastmath=True)


def gridded_by_numba(points):
    """Stopped soon after it first swings up well."""
    return swing_up_cost(compiled_loop()(side(points), 750))


def closed(x, xp=jnp):
    """The next state and the cost of `balancing(1)`, for one state or a column of each."""
    u = -(GAIN.K[0, 0] * x[0] + GAIN.K[0, 1] * x[1])

    def rate(x):
        return xp.stack([x[1], 8 * xp.sin(x[0]) - 0.1 * x[1] + u])

    a = rate(x)
    b = rate(x + 0.01 * a)
    c = rate(x + 0.01 * b)
    return x + 0.02 / 6 * (a + 2 * b + 2 * c + rate(x + 0.02 * c)), (x**2).sum(0) + 0.1 * u**2


def starts(runs):
    return np.random.default_rng(0).uniform(*BOX, (runs, 2))


def library(runs):
    return bellman.library(balancing(1, starts=starts(runs)), size=10 * runs).V_xx[0, 0]


@jax.jit
@jax.vmap
def swept(x):
    def back(later, x):
        V, V_x, V_xx = later
        F, (_, cost) = jax.jacfwd(lambda x: closed(x)[0])(x), closed(x)
        slope = jax.grad(lambda x: closed(x)[0] @ V_x + closed(x)[1])
        own = V + cost, slope(x), jax.jacfwd(slope)(x) + F.T @ V_xx @ F
        return own, own

    states = jax.lax.scan(lambda x, _: (closed(x)[0], x), x, length=750)[1]
    models = jax.lax.scan(back, (0.0, jnp.zeros(2), jnp.zeros((2, 2))), states, reverse=True)[1]
    return [part[:250:25] for part in models]


def critic(samples):
    values = bellman.critic(balancing(1), "hdp", region=BOX, samples=samples, tolerance=1e-3)
    return values.value(PROBES)


def critic_by_numpy(samples):
    """Least-squares temporal differences on random tanh units, which is enough for so smooth a value."""
    rng, x, total = np.random.default_rng(0), starts(samples).T, 0
    W, b, first = rng.normal(0, 0.7, (64, 2)) / BOX[1], rng.uniform(-1, 1, (64, 1)), x

    def units(x):
        return np.tanh(W @ x + b) - np.tanh(b)

    for _ in range(25):
        x, cost = closed(x, np)
        total += cost
    return np.linalg.lstsq((units(first) - units(x)).T, total)[0] @ units(PROBES.T)


def catching(runs, policy):
    return balancing(1, policy=policy, starts=2 * starts(runs), cost=COST, duration=2)


def improved(runs):
    problem = catching(runs, policies.Grid(2 * np.linspace(*BOX, 7).T, limits=(-30, 30)))
    box = {"region": 2 * np.array(BOX), "limits": (-30, 30)}
    return bellman.improve(problem, rounds=1, max_iterations=20, **box).cost


def cells(runs):
    problem = catching(runs, policies.Tree(K=GAIN.K, origin=[0, 0]))
    return bellman.adaptive_cells(problem, max_cells=20, rounds=6).cost


def grown(runs):
    return bellman.grow(catching(runs, policies.Features(GAIN.K)), max_additions=2).cost


def groups(size):
    def pairs(x):
        return (x[:, ::2] * x[:, 1::2]).sum(axis=1)

    return len(bellman.independent_groups(pairs, region=([-1] * size, 1)).groups)


CALLS = [
    Call("`dynamic_programming`: points", 16_000, gridded, gridded_by_numba, "Numba", 0.02, True),
    Call("`dynamic_programming`, 3 plants: points", 4000, lambda n: gridded(n, (0.8, 1.0, 1.2))),
    Call(
        "`library`: runs", 200, library, lambda n: np.array(swept(starts(n))[2])[0, 0], "JAX", 1e-4
    ),
    Call("`critic`: samples", 2000, critic, critic_by_numpy, "NumPy", 0.01),
    Call("`improve`: starts", 30, improved),
    Call("`adaptive_cells`: starts", 100, cells),
    Call("`grow`: starts", 100, grown),
    Call("`independent_groups`: arguments", 6, groups),
]
