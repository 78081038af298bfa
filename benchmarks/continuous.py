"""Gradients of a continuous cost beside `jax.grad` through Diffrax, on one core.

    python benchmarks/continuous.py [workload ...]

Needs Linux and the `bench` extra. Compiling Diffrax's eight variants takes a minute or two a row.
"""

import functools
import itertools
import os
import sys
import time

os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})  # before XLA counts the cores

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
from workloads import WORKLOADS

import robustune as rt

NAMES = "cartpole-256", "quadrotor", "reactor-37"
MOST_STEPS = 256
RNG = np.random.default_rng(0)


def with_robustune(work, **options):
    plant = rt.Plant(
        lambda t, x, u, p: jnp.array(work.model(jnp, x, u, p)), dt=0, nx=len(work.Q), nu=len(work.R)
    )
    goal = np.zeros(len(work.Q)) + work.goal
    problem = rt.Problem(
        plants=[plant.with_params(row) for row in work.vary],
        policy=rt.policies.Linear(work.K, y0=goal),
        cost=rt.costs.Quadratic(work.Q, work.R, goal=goal),
        starts=[work.start],
        duration=work.dt * work.steps,
        **options,
    )
    return lambda theta: problem.evaluate(theta)[:2]


def with_diffrax(work, solver, adaptive, stacked):
    """A function of θ and the fineness: a tolerance or a step. `stacked` solves the batch as one equation."""

    def rates(t, y, args):
        K, params = args
        error = (y[:-1].T - work.goal).T
        u = -K @ error
        return jnp.array([*work.model(jnp, y[:-1], u, params), work.Q @ error**2 + work.R @ u**2])

    def solve(K, fineness, params):
        y0 = jnp.tensordot(np.append(work.start, 0), jnp.ones(params.shape[1:]), 0)
        controller = diffrax.PIDController(rtol=fineness, atol=fineness)
        solution = diffrax.diffeqsolve(
            diffrax.ODETerm(rates),
            solver(),
            0.0,
            work.dt * work.steps,
            None if adaptive else fineness,
            y0,
            (K, params),
            stepsize_controller=controller if adaptive else diffrax.ConstantStepSize(),
            adjoint=diffrax.RecursiveCheckpointAdjoint(checkpoints=MOST_STEPS),
            max_steps=MOST_STEPS,
            throw=False,
        )
        return solution.ys[-1, -1]

    @jax.jit
    @jax.value_and_grad
    def total(theta, fineness):
        one = functools.partial(solve, theta.reshape(work.K.shape), fineness)
        return (one(work.vary.T) if stacked else jax.vmap(one)(work.vary)).sum()

    return lambda theta, fineness: jax.block_until_ready(total(theta, fineness))


def error(got, exact):
    return max(np.max(np.abs(a - b)) / np.max(np.abs(b)) for a, b in zip(got, exact, strict=True))


def seconds(evaluate, theta):
    """The best of many calls, each with parameters about 1% from the last."""
    best, deadline = np.inf, time.perf_counter() + 0.4
    while time.perf_counter() < deadline:
        fresh, begun = theta * (1 + 0.01 * RNG.normal(size=theta.shape)), time.perf_counter()
        evaluate(fresh)
        best = min(best, time.perf_counter() - begun)
    return best


def row(work):
    theta, ours = work.K.ravel(), with_robustune(work)
    exact = with_robustune(work, accuracy=1e-10)(theta)
    own_error = error(ours(theta), exact)
    best = {own_error: (np.inf, ""), 1e-6: (np.inf, "")}
    for variant in itertools.product((diffrax.Tsit5, diffrax.Dopri8), (True, False), (True, False)):
        solver, adaptive, stacked = variant
        theirs = with_diffrax(work, *variant)
        steps = work.dt * work.steps / np.geomspace(8, MOST_STEPS - 1, 26).round()
        ladder = np.geomspace(1e-3, 1e-12, 28) if adaptive else steps
        errors = [error(theirs(theta, fineness), exact) for fineness in ladder]
        name = f"{solver.__name__}, {'adaptive' if adaptive else 'fixed'}{', stacked' * stacked}"
        for limit in best:
            for fineness in ladder[np.array(errors) <= limit][:1]:
                taken = seconds(functools.partial(theirs, fineness=fineness), theta)
                best[limit] = min(best[limit], (taken, name))
    taken = seconds(ours, theta)
    cells = [f"{1e3 * t:.3g} ({name}) | {t / taken:.1f}×" for t, name in best.values()]
    print(
        f"| {work.name} | {1e3 * taken:.3g} | {own_error:.0e} | {' | '.join(cells)} |", flush=True
    )


if __name__ == "__main__":
    theirs = "Diffrax at that error, ms | Lead | Diffrax at 1e-6, ms | Lead"
    print(f"| Workload | robustune, ms | Its error | {theirs} |")
    print("|---|--:|--:|---|--:|---|--:|")
    for work in WORKLOADS:
        if work.name in (sys.argv[1:] or NAMES):
            row(work)
