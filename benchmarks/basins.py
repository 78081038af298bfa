"""Basins against exact ones in one state, and against plain simulation on a saturated pendulum."""

import time

import jax.numpy as jnp
import numpy as np

import robustune as rt

K, LIMIT = np.array([9.637054, 2.490313]), 3


def pendulum(t, x, u, params, xp=jnp):
    """dx/dt for x = (angle from upright [rad], rate [rad/s]) under torque u [N m]."""
    return xp.stack([x[1], (4.905 * xp.sin(x[0]) + u[0]) / 0.3342])


def settles(starts):
    """Within a minute, by RK4 in NumPy."""
    x, settled, left = starts.T, np.zeros(len(starts), bool), np.arange(len(starts))
    for _ in range(6000):
        u, slopes = [np.clip(-K @ x, -LIMIT, LIMIT)], [0]
        for h in (0, 0.005, 0.005, 0.01):
            slopes.append(pendulum(0, x + h * slopes[-1], u, None, np))
        x = x + 0.01 * np.average(slopes[1:], axis=0, weights=[1, 2, 2, 1])
        settled[left] = near = abs(x).max(axis=0) < 1e-3
        x, left = x[:, ~near], left[~near]
    return settled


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


def two_states():
    plant = rt.Plant(pendulum, dt=0, nx=2, nu=1).sampled(0.01).with_saturation((-LIMIT, LIMIT))
    window, rng = np.array([[-np.pi, -10], [np.pi, 10]]), np.random.default_rng(1)
    starts = rng.uniform(*window, (10_000, 2))
    good = starts[settles(starts)]
    print(f"\nThe sampled area in the window is {40 * np.pi * len(good) / len(starts):.1f}.\n")
    print("| Call | Share of it | Failures | Seconds |\n|---|--:|--:|--:|")
    for name, options in [
        ("`within` the window", {"within": window}),
        ("Defaults", {}),
        ("Grid of 401 × 401 over ±12, ±20", {"grid": np.linspace([-12, -20], [12, 20], 401).T}),
    ]:
        found, seconds = timed(plant, rt.policies.Linear(K), **options)
        failures = (~settles(found.sample(10_000))).sum()
        print(f"| {name} | {found.contains(good).mean():.0%} | {failures} | {seconds:.1f} |")


if __name__ == "__main__":
    one_state()
    two_states()
