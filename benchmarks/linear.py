"""Riccati equations and static output feedback beside SciPy, on one core.

    python benchmarks/linear.py [folder of COMPleib plants as JSON]

Each plant's file holds A, B and C as nested lists.
"""

import functools
import json
import os
import sys
import time
import timeit
import warnings
from pathlib import Path

os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})  # before BLAS counts the cores

import numpy as np
from scipy.linalg import solve_continuous_lyapunov, solve_discrete_are
from scipy.optimize import minimize

import robustune as rt


def riccati():
    print("| States | Inputs | dare, ms | SciPy, ms | Lead |\n|--:|--:|--:|--:|--:|")
    rng = np.random.default_rng(0)
    for n in (2, 4, 10, 30, 60, 200):
        m = max(n // 4, 1)
        args = rng.normal(size=(n, n)) / n**0.5, rng.normal(size=(n, m)), np.eye(n), np.eye(m)
        wanted = solve_discrete_are(*args)
        np.testing.assert_allclose(rt.linear.dare(*args).P, wanted, atol=1e-9 * abs(wanted).max())
        ours, theirs = (
            min(
                timeit.repeat(
                    lambda solve=solve, args=args: solve(*args), number=1, repeat=2000 // n
                )
            )
            for solve in (rt.linear.dare, solve_discrete_are)
        )
        print(f"| {n} | {m} | {1e3 * ours:.3g} | {1e3 * theirs:.3g} | {theirs / ours:.1f}× |")


def with_robustune(A, B, C):
    problem = rt.Problem(
        plants=[rt.Plant.linear(A, B, C, dt=0)],
        policy=rt.policies.Linear(np.zeros((B.shape[1], len(C)))),
        cost=rt.costs.Quadratic(1, 1),
        starts=np.eye(len(A)),
    )
    return rt.tune(problem, progress=False).cost


def with_scipy(A, B, C, every_start):
    """BFGS on Lyapunov gradients, shifting the poles until stable. It has 8 starts."""
    identity, shape = np.eye(len(A)), (B.shape[1], len(C))

    def abscissa(k):
        return np.linalg.eigvals(A - B @ k.reshape(shape) @ C).real.max()

    def cost(k, shift):
        if not abscissa(k) < shift - 1e-10:
            return 1e20, np.zeros_like(k)
        KC = k.reshape(shape) @ C
        closed = A - B @ KC - shift * identity
        P = solve_continuous_lyapunov(closed.T, -identity - KC.T @ KC)
        X = solve_continuous_lyapunov(closed, -identity)
        return np.trace(P), 2 * ((KC - B.T @ P) @ X @ C.T).ravel()

    rng = np.random.default_rng(0)
    best = np.inf
    for attempt in range(8):
        if best < np.inf and not every_start:
            break
        k = rng.normal(size=np.prod(shape)) * bool(attempt)
        shift = abscissa(k) + 1
        for _ in range(40):
            if abscissa(k) < -1e-9:
                best = min(best, minimize(cost, k, (0,), "BFGS", jac=True).fun)
                break
            k = minimize(cost, k, (shift,), "BFGS", jac=True, options={"maxiter": 100}).x
            shift = abscissa(k) + 0.3 * (shift - abscissa(k))
    return best


def output_feedback(folder):
    plants = [json.loads(path.read_text()) for path in sorted(Path(folder).glob("*.json"))]
    solvers = {
        "robustune": with_robustune,
        "SciPy, best of 8 starts": functools.partial(with_scipy, every_start=True),
        "SciPy, first start that stabilises": functools.partial(with_scipy, every_start=False),
    }
    costs, seconds = {}, {}
    for name, solve in solvers.items():
        begun = time.perf_counter()
        with warnings.catch_warnings(action="ignore"):
            costs[name] = np.array([solve(*(np.array(p[M], float) for M in "ABC")) for p in plants])
        seconds[name] = time.perf_counter() - begun
    best = np.min(list(costs.values()), axis=0)
    print("\n| Solver | Stabilised | Within 0.1% of the best | Seconds in all |\n|---|--:|--:|--:|")
    for name, own in costs.items():
        near = np.isfinite(own) & (own <= 1.001 * best)
        print(
            f"| {name} | {np.isfinite(own).sum()} of {len(plants)} | {near.sum()} | {seconds[name]:.1f} |"
        )


if __name__ == "__main__":
    riccati()
    if sys.argv[1:]:
        output_feedback(sys.argv[1])
