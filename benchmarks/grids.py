"""Dynamic programming beside a Numba loop, and what each global method gains, on one core.

python benchmarks/grids.py speed | options | critics | improve [kind ...] | cells [number ...] | grow
"""

import itertools
import os
import runpy
import sys
import tempfile
import time
from pathlib import Path

os.environ |= {"ROBUSTUNE_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
cache = tempfile.TemporaryDirectory()
os.environ["ROBUSTUNE_CACHE"] = cache.name  # so that the first call is cold

import jax.numpy as jnp
import numpy as np
from calls.bellman import random_actions

import robustune as rt
from robustune import bellman, policies

EXAMPLE = runpy.run_path(str(Path(__file__).parent.parent / "examples/swing_up.py"))
PLANT, COST, LIMITS = EXAMPLE["PLANT"], EXAMPLE["COST"], (-6, 6)


def wrapped(s):
    return 0.005 * (0.1 * (s.x[0] % (2 * np.pi) - np.pi) ** 2 + s.u[0] ** 2)


def points(n):
    return [np.linspace(0, 2 * np.pi, n), np.linspace(-12, 12, n)]


def solve(n=401, plants=PLANT, cost=COST, limits=LIMITS, **options):
    return rt.dynamic_programming(
        plants, cost, grid=points(n), limits=limits, periodic=[0], **options
    )


def pendulum(policy, starts=((0, 0),), duration=15):
    return rt.Problem(plants=[PLANT], policy=policy, cost=wrapped, starts=starts, duration=duration)


def value(problem):
    return problem.evaluate(order=0).value


def timed(fn, *args, **options):
    """With the processor's seconds, which other work disturbs less than the clock's."""
    begun = time.process_time()
    return fn(*args, **options), time.process_time() - begun


def row(*entries):
    print(
        "|",
        " | ".join(f"{x:.5g}" if isinstance(x, float) else str(x) for x in entries),
        "|",
        flush=True,
    )


def speed():
    import numba

    row("Solver", "Seconds", "Rollout cost")
    for name in ("cold", "warm", "warm"):
        solution, seconds = timed(solve)
        row(name, seconds, f"{value(pendulum(solution.policy)):.6f}")
    peer = numba.njit(random_actions, fastmath=True)
    row("Numba compiling", timed(peer, 5, 1)[1], "")
    for sweeps in (500, 750, 1000, 2000):
        u, seconds = timed(peer, 401, sweeps)
        row(
            f"Numba, {sweeps} sweeps",
            seconds,
            f"{value(pendulum(policies.Grid(points(401), u, periodic=[0]))):.6f}",
        )


def options():
    solve(51)
    masses = [PLANT.with_params(mass) for mass in (0.8, 1.0, 1.2)]
    changes = [
        {},
        {"levels": 1},
        {"order": 0},
        {"order": 1},
        {"method": "value"},
        {"method": "policy"},
    ]
    for given in [*changes, *({"n": n} for n in (51, 101, 201, 400, 801)), {"plants": masses}]:
        solution, seconds = timed(solve, **given)
        row(
            str(given)[:22],
            seconds,
            solution.sweeps,
            value(pendulum(solution.policy)),
            solution.status[:9],
        )


def critics():
    plant, cost = (
        rt.Plant.linear([[1, 0.1], [0, 1]], [0.005, 0.1], dt=0.1),
        rt.costs.Quadratic(1, 1),
    )
    best, x = rt.lqr(plant, cost), np.random.default_rng(0).uniform(-1, 1, (1000, 2))
    problem = rt.Problem(plants=[plant], policy=best.policy, cost=cost, starts=[[1, 0]])
    wanted = np.einsum("si,ij,sj->s", x, best.P, x)
    for kind, basis in itertools.product(bellman.critics.KINDS, bellman.bases.BASES):
        critic, seconds = timed(
            bellman.critic, problem, kind, region=(-1, 1), limits=(-3, 3), basis=basis
        )
        row(kind, basis, f"{abs(critic.value(x) - wanted).max() / wanted.max():.1e}", seconds)


def improve(*kinds):
    """A motor too weak to lift the pendulum, with a dear angle; then the paper's own."""
    weak = rt.Plant(
        lambda t, x, u, _: jnp.array([x[1], (u[0] - 4.905 * jnp.sin(x[0])) / 0.3342]),
        dt=0,
        nx=2,
        nu=1,
    ).sampled(0.05)
    starts = np.random.default_rng(0).uniform([0, -2], [2 * np.pi, 2], (32, 2))
    box = {"region": ([0, -9], [2 * np.pi, 9]), "periodic": [0]}
    for plant, cost, top in (
        (weak, lambda s: 0.05 * (1 + jnp.cos(s.x[0]) + 0.05 * s.u[0] ** 2), 2),
        (PLANT, wrapped, 6),
    ):
        limits = -top, top
        policy = policies.Grid(np.linspace(*box["region"], 21).T, periodic=[0], limits=limits)
        problem = rt.Problem(plants=[plant], policy=policy, cost=cost, starts=starts, duration=10)
        grid = value(problem.but(policy=solve(401, plant, cost, limits).policy))
        for kind in kinds or ("nearest", "blend", *bellman.critics.KINDS):
            found, seconds = timed(bellman.improve, problem, kind, limits=limits, **box)
            row(top, kind, found.trials[0].cost / grid, found.cost / grid, seconds)


def cells(*numbers):
    starts, unseen = np.random.default_rng(0).uniform([0, -6], [2 * np.pi, 6], (2, 400, 2))
    guide = solve().policy
    grid = value(pendulum(guide, unseen, 10))
    K = rt.lqr(PLANT, rt.costs.Quadratic([0.0005, 0], 0.005, goal=[np.pi, 0])).K
    tree = policies.Tree(K=K, origin=[np.pi, 0], periods=[2 * np.pi, None], limits=LIMITS)
    guided = [{}, {"max_cells": 25}, {"max_cells": 25, "oblique": False}]
    alone = [{}, {"durations": 1}, {"replacements": 0}, {"oblique": False}]
    cases = [*({**given, "guide": guide} for given in guided), *alone]
    for i in map(int, numbers or range(len(cases))):
        found, seconds = timed(bellman.adaptive_cells, pendulum(tree, starts, 10), **cases[i])
        ratio = value(pendulum(found.policy, unseen, 10)) / grid
        row(i, str(cases[i])[:44], found.trials[-1].parameters, ratio, found.stable, seconds)


def grow():
    """Catching the pendulum from up to 2 rad off the top, with a dear angle."""
    cost = rt.costs.Quadratic([0.1, 0.005], 0.01, goal=[np.pi, 0])
    starts, unseen = np.random.default_rng(0).uniform([np.pi - 2, -4], [np.pi + 2, 4], (2, 64, 2))
    K = rt.lqr(PLANT, cost).K
    first = [
        policies.Features(K, y0=[np.pi, 0]),
        policies.Radial([[np.pi, 0]], [1.5, 3], K=K),
    ]
    problem = rt.Problem(plants=[PLANT], policy=first[0], cost=cost, starts=starts, duration=3)
    lines = [np.linspace(-1, 2 * np.pi + 1, 401), np.linspace(-12, 12, 401)]
    best = rt.dynamic_programming(PLANT, cost, grid=lines, limits=(-30, 30)).policy
    grid = value(problem.but(policy=best, starts=unseen))
    row("linear", value(problem.but(policy=rt.tune(problem).policy, starts=unseen)) / grid)
    for policy in first:
        found, seconds = timed(bellman.grow, problem.but(policy=policy))
        ratio = value(problem.but(policy=found.policy, starts=unseen)) / grid
        row(found.policy, len(problem.but(policy=found.policy).theta), ratio, seconds)


if __name__ == "__main__":
    name, *rest = sys.argv[1:] or ["speed"]
    {fn.__name__: fn for fn in (speed, options, critics, improve, cells, grow)}[name](*rest)
