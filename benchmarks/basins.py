"""Basins against exact ones in one state, and against plain simulation on a saturated pendulum."""

import time

import jax.numpy as jnp
import numpy as np
from scipy.ndimage import map_coordinates

import robustune as rt

K, LIMIT = np.array([9.637054, 2.490313]), 3


def pendulum(t, x, u, params, xp=jnp):
    """dx/dt for x = (angle from upright [rad], rate [rad/s]) under torque u [N m]."""
    return xp.stack([x[1], (4.905 * xp.sin(x[0]) + u[0]) / 0.3342])


def stepped(x, error=0.0):
    """By RK4 in NumPy, with a column for each state."""
    u, slopes = [np.clip(-K @ x, -LIMIT, LIMIT)], [0]
    for h in (0, 0.005, 0.005, 0.01):
        slopes.append(pendulum(0, x + h * slopes[-1], u, None, np))
    return x + 0.01 * np.average(slopes[1:], axis=0, weights=[1, 2, 2, 1]) + [[0], [error]]


def settles(starts, step=stepped, count=6000, near=1e-3):
    x, settled, left = starts.T, np.zeros(len(starts), bool), np.arange(len(starts))
    for _ in range(count):
        settled[left] = done = (abs(x := step(x)) < near).all(axis=0)
        x, left = x[:, ~done], left[~done]
    return settled


def withstands(error):
    """A test of starts against the errors that put off arrival longest, by dynamic programming.

    They are played on the true equations for a minute, so a start that fails here does fail.
    """
    reach, near, points = np.array([[15], [24]]), np.array([[0.3], [0.6]]), 601

    def choices(x):
        both = [x, x]
        for _ in range(5):
            both = [stepped(both[0], error), stepped(both[1], -error)]
        return both

    def values(ends):
        return [
            map_coordinates(V, (x / reach + 1) * (points - 1) / 2, order=1, cval=1) for x in ends
        ]

    def step(x):
        return np.where(np.greater(*values(ends := choices(x))), *ends)

    nodes = reach * (2 * np.indices((points, points)).reshape(2, -1) / (points - 1) - 1)
    V, ends, away = np.ones((points, points)), choices(nodes), (abs(nodes) >= near).any(axis=0)
    for _ in range(250):
        V = (away * (0.01 + 0.99 * np.maximum(*values(ends)))).reshape(V.shape)
    return lambda starts: settles(starts, step, 1200, near)


def timed(*args, **options):
    began = time.perf_counter()
    return rt.basin(*args, **options), time.perf_counter() - began


def one_state():
    cubic = rt.Plant(lambda t, x, u, p: x / 2 + p["c"] * x**3, dt=1, nx=1, nu=1, params={"c": 0.5})
    cases = [
        ("No error", 1, {}),
        ("Additive, ±0.1", max(np.roots([0.5, 0, -0.5, 0.1])), {"error": 0.1}),
        ("Additive, ±0.3 x", 0.4**0.5, {"error": lambda x: 0.3 * abs(x)}),
        ("c from 0.2 to 1", 0.5**0.5, {"c": (0.2, 1)}),
    ]
    x = np.linspace(-2, 2, 400_000)
    print("| Error | Ellipsoids | Grid | Outside the exact basin |\n|---|--:|--:|--:|")
    for name, edge, errors in cases:
        grids = None, np.linspace(-2, 2, 801)
        found = [
            rt.basin(cubic, rt.policies.Linear(0), grid=g, **errors).contains(x) for g in grids
        ]
        shares = " | ".join(f"{inside.sum() / (abs(x) < edge).sum():.1%}" for inside in found)
        print(f"| {name} | {shares} | {np.any(found, axis=0)[abs(x) > edge].sum()} |")


def two_states(error):
    plant = rt.Plant(pendulum, dt=0, nx=2, nu=1).sampled(0.01).with_saturation((-LIMIT, LIMIT))
    window, rng = np.array([[-np.pi, -10], [np.pi, 10]]), np.random.default_rng(1)
    starts, succeeds = rng.uniform(*window, (10_000, 2)), withstands(error) if error else settles
    good = starts[succeeds(starts)]
    area, errors = 40 * np.pi * len(good) / len(starts), {"error": [0, error]} if error else {}
    print(f"\nWith ±{error} rad/s added a step, the sampled area in the window is {area:.1f}.\n")
    print("| Call | Share of it | Failures | Seconds |\n|---|--:|--:|--:|")
    for name, options in [
        ("`within` the window", {"within": window}),
        ("Defaults", {}),
        ("Grid of 401 × 401 over ±12, ±20", {"grid": np.linspace([-12, -20], [12, 20], 401).T}),
    ]:
        found, seconds = timed(plant, rt.policies.Linear(K), **options, **errors)
        failures = (~succeeds(found.sample(10_000))).sum()
        print(f"| {name} | {found.contains(good).mean():.0%} | {failures} | {seconds:.1f} |")


if __name__ == "__main__":
    one_state()
    two_states(0)
    two_states(0.02)
