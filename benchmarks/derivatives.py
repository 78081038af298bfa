"""Gradients and Hessians beside tuned JAX and compiled CasADi, on one core.

    python benchmarks/derivatives.py [workload ...]

Needs Linux, gcc and the `bench` extra. All rows take some 15 minutes, mostly the peers' compiling.
"""

import multiprocessing
import os
import sys
import tempfile
import time

os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})  # before XLA counts the cores

import numpy as np
from contenders import first_theta, jax_variants, with_casadi, with_jax, with_robustune
from workloads import WORKLOADS

RNG = np.random.default_rng(0)


def nearby(theta):
    return theta * (1 + 1e-6 * RNG.normal(size=theta.shape))


def best_times(contenders, theta, rounds=5):
    """Seconds a call. Contenders take turns, and every call has new parameters."""
    best = dict.fromkeys(contenders, np.inf)
    for _ in range(rounds):
        for name, evaluate in contenders.items():
            deadline = time.perf_counter() + 0.1
            while time.perf_counter() < deadline:
                fresh = nearby(theta)
                begun = time.perf_counter()
                evaluate(fresh)
                best[name] = min(best[name], time.perf_counter() - begun)
    return best


def warm(work, order):
    theta = first_theta(work)
    variants = {options: with_jax(work, order, *options) for options in jax_variants(work)}
    for evaluate in variants.values():
        evaluate(theta)
    times = best_times(variants, theta, rounds=2)
    tuned = min(times, key=times.get)
    contenders = {"robustune": with_robustune(work, order), "JAX": variants[tuned]}
    if times[tuned] < 0.2:  # the larger programs take XLA many minutes to compile when unrolled
        contenders["JAX unrolled"] = with_jax(work, order, *tuned, unroll=4)
    if not work.layers:  # CasADi's C for the network does not compile in reasonable time
        contenders["CasADi"] = with_casadi(work, order)
    theta = nearby(theta)
    ours = contenders["robustune"](theta)
    for evaluate in contenders.values():
        for a, b in zip(evaluate(theta), ours[: order + 1], strict=False):
            np.testing.assert_allclose(a, b, rtol=0, atol=1e-9 * np.max(np.abs(b)))
    times = best_times(contenders, theta)
    times["JAX"] = min(times["JAX"], times.pop("JAX unrolled", np.inf))
    return times, tuned


def cold(make, work, *options):
    """Seconds from describing the problem to its first result, with an empty cache."""
    with tempfile.TemporaryDirectory() as os.environ["ROBUSTUNE_CACHE"]:
        theta = first_theta(work)
        begun = time.perf_counter()
        make(work, *options)(theta)
        return time.perf_counter() - begun


def in_new_process(fn, *args):
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.apply(fn, args)


def main(names):
    print(
        "| Workload | Order | robustune, ms | JAX, ms | CasADi, ms | Lead | First result, s | JAX's, s |"
    )
    print("|---|---|--:|--:|--:|--:|--:|--:|")
    leads = []
    for work in WORKLOADS:
        for order in work.orders if work.name in names or not names else ():
            times, tuned = in_new_process(warm, work, order)
            ours = min(in_new_process(cold, with_robustune, work, order) for _ in range(2))
            theirs = min(in_new_process(cold, with_jax, work, order, *tuned) for _ in range(2))
            lead = min(times["JAX"], times.get("CasADi", np.inf)) / times["robustune"]
            leads += [] if work.layers else [lead]
            shown = [
                f"{1e3 * times[n]:.4g}" if n in times else "not run"
                for n in ("robustune", "JAX", "CasADi")
            ]
            cells = [work.name, ["gradient", "Hessian"][order - 1], *shown, f"{lead:.1f}×"]
            print(f"| {' | '.join(cells)} | {ours:.2f} | {theirs:.2f} |", flush=True)
    if leads:
        print(f"\nGeometric mean without the network: {np.exp(np.mean(np.log(leads))):.1f}×")


if __name__ == "__main__":
    main(sys.argv[1:])
