"""Whole designs from a cold start, beside what an engineer would write by hand, on one core.

    python benchmarks/requirements.py [transmission] [pid]

Needs Linux and the `bench` extra.
"""

import os
import runpy
import sys
import tempfile
import time
from pathlib import Path

from derivatives import best_times, in_new_process  # which also chooses the core

# isort: split
import jax
import jax.numpy as jnp
import numpy as np
from scipy import optimize, signal

import robustune as rt

TRANSMISSION = runpy.run_path(str(Path(__file__).parents[1] / "examples/flexible_transmission.py"))
LAGS = [([1], [1, 2, 1], 0), ([1], [1, 2, 1], 10), ([100], np.convolve([1, 2, 1], [1, 1, 100]), 0)]


def shortfall(p, loads, hertz, powers):
    """By how much R, S and T = S(1) miss the 24 specifications in all."""
    R, S, total = np.array([1, p[0], p[1], -1 - p[0] - p[1]]), p[2:], 0.0
    for load in loads:
        A, B = np.append(1.0, load[:4]), np.append(np.zeros(3), load[4:])
        AR, AS, BS = np.convolve(A, R), np.convolve(A, S), np.convolve(B, S)
        P = AR + BS
        radius = np.abs(np.roots(P.astype(np.complex128))).max()
        if radius >= 1:
            total += 1000 * radius
            continue
        step, upset = np.zeros(207), np.zeros(207)
        for k in range(200):
            step[k + 7], upset[k + 7] = B[: k + 1].sum() * S.sum(), R[: k + 1].sum()
            for j in range(1, 8):
                step[k + 7] -= P[j] * step[k + 7 - j]
                upset[k + 7] -= P[j] * upset[k + 7 - j]
        ar, bs = powers @ (AR + 0j), powers @ (BS + 0j)
        L, S_y, S_u = bs / ar, np.abs(ar / (ar + bs)), np.abs(powers @ (AS + 0j) / (ar + bs))
        delay = 1.0
        for i in range(len(hertz) - 1):
            if (abs(L[i]) > 1) != (abs(L[i + 1]) > 1):
                delay = min(delay, np.angle(-L[i]) % (2 * np.pi) / (2 * np.pi * hertz[i]))
        for ratio in (
            np.abs(step[31:] - 1).max() / 0.1,
            (step.max() - 1) / 0.1,
            np.abs(upset[31:]).max() / np.abs(upset).max() / 0.1,
            S_y[hertz <= 0.2].max(),
            S_y.max() / 1.99,
            2 - delay / 0.042,
            S_u[hertz >= 8].max() / 3.16,
        ):
            total += max(ratio - 1, 0)
    return total


def transmission_by_evolution():
    from numba import njit

    begun, hertz = time.perf_counter(), np.arange(1, 401) / 40
    data = (
        np.array([*TRANSMISSION["LOADS"].values()]),
        hertz,
        np.exp(-0.1j * np.pi * np.outer(hertz, range(8))),
    )
    score = njit(shortfall)
    score(first := np.array([-1, 0, 0.02, 0, 0, 0]), *data)
    compiled = time.perf_counter()
    p = optimize.differential_evolution(
        score,
        [(-1.5, 1.5)] * 6,
        data,
        x0=first,
        seed=0,
        tol=0,
        polish=False,
        callback=lambda intermediate_result: intermediate_result.fun == 0,
    ).x
    ended = time.perf_counter()
    policy = rt.policies.RST([1, p[0], p[1], -1 - p[0] - p[1]], p[2:], p[2:].sum())
    return (
        ended - begun,
        ended - compiled,
        rt.validate(TRANSMISSION["problem"](), policy).passed.sum(),
    )


def transmission_by_robustune():
    begun = time.perf_counter()
    rt.tune(problem := TRANSMISSION["problem"]())
    compiled = time.perf_counter()
    result = rt.tune(problem)
    return compiled - begun, time.perf_counter() - compiled, result.report.passed.sum()


def pid_by_jax(variant):
    forwards, unroll = variant
    models = [(*signal.cont2discrete(signal.tf2ss(*ratio), 0.02)[:3], lag) for *ratio, lag in LAGS]

    def cost(gains):
        kd, ki, kp = gains

        def one(A, B, C, lag):
            def step(carry, _):
                x, line, integral, before = carry
                e = 1 - C[0] @ x
                u = jnp.clip(kp * e + ki * integral + kd * (e - before) / 0.02, -2, 2)
                line = jnp.append(line, u)
                return (
                    A @ x + B[:, 0] * line[0],
                    line[1:],
                    integral + 0.02 * e,
                    e,
                ), e**2 + 0.01 * u**2

            start = jnp.zeros(len(A)), jnp.zeros(lag), 0.0, 0.0
            return 0.02 * jax.lax.scan(step, start, length=500, unroll=unroll)[1].sum()

        return sum(one(*model) for model in models)

    forward = lambda gains: jax.jacfwd(lambda g: (cost(g),) * 2, has_aux=True)(gains)[::-1]  # noqa: E731
    compiled = jax.jit(forward if forwards else jax.value_and_grad(cost))
    return lambda gains: tuple(map(np.asarray, compiled(gains)))


def pid_problem():
    plants = [
        rt.Plant.from_system(signal.lti(*ratio)).with_delay(0.02 * lag) for *ratio, lag in LAGS
    ]
    return rt.Problem(
        plants=[plant.sampled(0.02) for plant in plants],
        policy=rt.policies.PID(1, 0.5, 0.1, tf=0, limits=(-2, 2), anti_windup=None),
        cost=rt.costs.Tracking(0.02, 0.0002),
        scenarios=rt.Scenario(reference=1),
        duration=10,
    )


def pid_cold(variant):
    begun = time.perf_counter()
    if variant is None:
        cost = rt.tune(pid_problem()).cost
    else:
        options = {"ftol": 1e-12, "gtol": 1e-9}
        cost = optimize.minimize(
            pid_by_jax(variant), [0.1, 0.5, 1], jac=True, method="L-BFGS-B", options=options
        ).fun
    return time.perf_counter() - begun, cost


def cold(fn, *args):
    with tempfile.TemporaryDirectory() as os.environ["ROBUSTUNE_CACHE"]:
        return in_new_process(fn, *args)


def transmission():
    print("| Flexible transmission | Cold, s | Compiled already, s | Met |\n|---|--:|--:|--:|")
    for name, fn in (
        ("robustune", transmission_by_robustune),
        ("Numba and SciPy", transmission_by_evolution),
    ):
        print("| {} | {:.2f} | {:.2f} | {} of 24 |".format(name, *cold(fn)), flush=True)


def pid():
    variants = [(forward, unroll) for forward in (False, True) for unroll in (1, 4)]
    problem = pid_problem()
    contenders = {None: problem.evaluate} | {variant: pid_by_jax(variant) for variant in variants}
    for evaluate in contenders.values():
        np.testing.assert_allclose(
            evaluate(problem.theta)[1], problem.evaluate().gradient, rtol=1e-9
        )
    times = best_times(contenders, problem.theta)
    print("| Saturated PID | Gradient, ms | Cold, s | Cost |\n|---|--:|--:|--:|")
    print(
        "| robustune | {:.4f} | {:.2f} | {:.9f} |".format(
            1e3 * times.pop(None), *cold(pid_cold, None)
        )
    )
    quickest = min(cold(pid_cold, variant) for variant in variants[::2])
    print(
        "| JAX and L-BFGS-B | {:.4f} | {:.2f} | {:.9f} |".format(
            1e3 * min(times.values()), *quickest
        )
    )


if __name__ == "__main__":
    for name in sys.argv[1:] or ("transmission", "pid"):
        {"transmission": transmission, "pid": pid}[name]()
