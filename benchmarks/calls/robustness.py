"""Opponents, stable ranges, convergence and basins."""

import jax
import jax.numpy as jnp
import numpy as np
from scipy.linalg import solve_discrete_lyapunov
from scipy.optimize import brentq, minimize
from scipy.signal import cont2discrete

import robustune as rt
from calls import Call
from calls.models import COST, GAIN, balancing, pendulums, swing
from robustune import requirements as req
from robustune import robustness
from robustune.policies import PID, Linear

MOTOR = {"inertia": (0.5, 2), "drag": (0.5, 1.5), "lag": (0.01, 0.05)}


def motor(inertia=1.0, drag=1.0, lag=0.02):
    A = [[0, 1, 0], [0, -drag / inertia, 1 / inertia], [0, 0, -1 / lag]]
    return rt.Plant.linear(A, [0, 0, 1 / lag], [1, 0, 0], dt=0).sampled(0.01)


def positioning():
    return rt.Problem(
        plants=motor(),
        policy=PID(4, 0, 1, tf=0.02).fixed("ki"),
        scenarios=rt.Scenario(reference=1),
        duration=6,
        requirements=[req.Overshoot(10), req.PhaseMargin(50), req.SettlingTime(1, hard=False)],
    )


def chain(masses, spring=1.0, drag=0.3, force=1.0):
    """A and B of masses in a row. The first is pushed."""
    K = spring * (2 * np.eye(masses) - np.eye(masses, k=1) - np.eye(masses, k=-1))
    A = np.block([[0 * K, np.eye(masses)], [-K, -drag * np.eye(masses)]])
    return A, force * np.eye(2 * masses)[:, [masses]]


def chain_gain(masses):
    return np.eye(2 * masses)[[0, masses]].sum(axis=0, keepdims=True)


def chain_plant(masses):
    return lambda **values: rt.Plant.linear(*chain(masses, **values), dt=0).sampled(0.1)


def their_chain(masses, **values):
    """The closed loop's A."""
    A, B, *_ = cont2discrete((*chain(masses, **values), np.eye(2 * masses), 0), 0.1)
    return A - B @ chain_gain(masses)


CHAIN = {"spring": (0.5, 2), "drag": (0.2, 0.5), "force": (0.5, 12)}


def chain_problem(masses):
    plant, starts = chain_plant(masses)(), np.eye(2 * masses)
    return rt.Problem(plants=plant, policy=Linear(chain_gain(masses)), cost=COST, starts=starts)


def costliest(masses):
    found = robustness.worst_plant(chain_problem(masses), chain_plant(masses), **CHAIN)
    return -found.report.costs[0]


def their_costliest(masses):
    """From the best three of as many first points."""
    K, (low, high) = chain_gain(masses), np.transpose(list(CHAIN.values()))

    def loss(values):
        A = their_chain(masses, **dict(zip(CHAIN, values, strict=True)))
        return -np.trace(solve_discrete_lyapunov(A.T, np.eye(2 * masses) + 0.1 * K.T @ K))

    first = sorted(np.random.default_rng(0).uniform(low, high, (40, 3)), key=loss)[:3]
    return min(minimize(loss, x, bounds=list(CHAIN.values())).fun for x in first)


def most_force(masses):
    plant, policy = chain_plant(masses), Linear(chain_gain(masses))
    return robustness.stable_range(plant, policy, nominal={"force": 1}, force=(1, 40)).each["force"]


def their_most_force(masses):
    def beyond(force):
        return abs(np.linalg.eigvals(their_chain(masses, force=force))).max() - 1

    forces = np.linspace(1, 40, 34)
    first = np.argmax([beyond(force) >= 0 for force in forces])
    return 1, brentq(beyond, *forces[first - 1 : first + 1], rtol=1e-6)


def upright(g=10.0, drag=0.1):
    def f(t, x, u, params):
        return swing(t, x, jnp.append(u, -params["drag"] * x[1]), params["g"])

    return rt.Plant(f, dt=0, nx=2, nu=1, params={"g": g, "drag": drag}).sampled(0.02)


def rk4(x, w, dt=0.02):
    """The first of `pendulums`, under GAIN."""
    u = jnp.append(-GAIN.K @ x, w)
    a = swing(0, x, u, 8.0)
    b = swing(0, x + dt / 2 * a, u, 8.0)
    c = swing(0, x + dt / 2 * b, u, 8.0)
    return x + dt / 6 * (a + 2 * b + 2 * c + swing(0, x + dt * c, u, 8.0))


def gusty(steps):
    return balancing(1, duration=steps / 50, starts=[[0.3, 0]])


def their_gust(steps):
    def loss(w):
        def step(x, w):
            return rk4(x, w), x @ x + 0.1 * (GAIN.K[0] @ x) ** 2

        return -jax.lax.scan(step, jnp.array([0.3, 0]), w)[1].sum()

    both, bounds = jax.jit(jax.value_and_grad(loss)), [(-1, 1)] * steps
    starts = [np.full(steps, x) for x in (0.0, 1.0, -1.0)]
    starts += list(np.random.default_rng(0).uniform(-1, 1, (2, steps)))
    return min(minimize(both, w, jac=True, bounds=bounds).fun for w in starts)


def stretch(steps):
    run = {"start": [0.3, 0], "duration": steps / 50}
    return robustness.convergence(pendulums(1)[0], GAIN, **run).stretch


def their_stretch(steps):
    def step(x, _):
        return rk4(x, 0.0), jax.jacfwd(rk4)(x, 0.0)

    slopes = jax.jit(lambda x: jax.lax.scan(step, x, length=steps)[1])(jnp.array([0.3, 0]))
    return np.linalg.svdvals(slopes)[:, 0]


def period(samples):
    def van_der_pol(t, x, u, params):
        return jnp.stack([x[1], (1 - x[0] ** 2) * x[1] + u[0]])

    plant = rt.Plant(van_der_pol, dt=0, nx=2, nu=1).sampled(1 / samples)
    return robustness.cycle(plant, Linear([[1, 0]]), start=[1, 0], duration=30).period


def volume(samples, **errors):
    plant = pendulums(1, 1 / samples)[0].with_saturation((-5, 5))
    return rt.basin(plant, GAIN, within=([-2, -6], [2, 6]), **errors).volume


CALLS = [
    Call("worst_plant, a chain: masses", 3, costliest, their_costliest, "SciPy", 1e-4, lowest=True),
    Call(
        "worst_plant, pendulum: samples",
        32,
        lambda n: robustness.worst_plant(
            balancing(1), upright(), g=(8, 12), drag=(0, 1), samples=n
        ).report.costs[0],
    ),
    Call(
        "tune_over, a motor with requirements: samples",
        32,
        lambda n: robustness.tune_over(positioning(), motor, samples=n, **MOTOR).rounds,
    ),
    Call("stable_range, a chain: masses", 3, most_force, their_most_force, "SciPy", 1e-5),
    Call(
        "stable_range, pendulum: samples",
        32,
        lambda n: (
            robustness.stable_range(upright(), GAIN, g=(0, 30), drag=(-6, 1), samples=n).share
        ),
    ),
    Call(
        "worst_disturbance: steps",
        250,
        lambda n: -robustness.worst_disturbance(gusty(n), bound=1).cost,
        their_gust,
        "JAX and SciPy",
        lowest=True,
    ),
    Call("tune_against: steps", 100, lambda n: robustness.tune_against(gusty(n), bound=1).cost),
    Call("convergence: steps", 1000, stretch, their_stretch, "JAX"),
    Call("cycle: samples a second", 50, period),
    Call("basin: samples a second", 10, volume),
    Call("basin with errors: samples a second", 10, lambda n: volume(n, disturbance=0.5)),
]
