"""`ddp` and `MPC` beside Crocoddyl, CasADi with Fatrop, and do-mpc, on one core.

    pip install casadi crocoddyl do-mpc
    python benchmarks/planning.py [unicycle] [swing-up] [mpc] [sizes]

Each peer is tried in several settings, and its fastest that reaches the same optimum counts.
"""

import contextlib
import os
import runpy
import sys
import tempfile
import time
import timeit
from pathlib import Path
from types import SimpleNamespace

os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})  # before BLAS counts the cores
os.environ["ROBUSTUNE_CACHE"] = (_cache := tempfile.TemporaryDirectory()).name

import casadi
import crocoddyl
import jax.numpy as jnp
import numpy as np
from calls.planning import with_do_mpc

import robustune as rt
from robustune.planning import MPC, ddp

swing = SimpleNamespace(**runpy.run_path(str(Path(__file__).parents[1] / "examples/swing_up.py")))
DT, TOP = swing.DT, np.array(swing.TOP)
Sequence, Quadratic = rt.policies.Sequence, rt.costs.Quadratic


def timed(fn):
    began = time.perf_counter()
    return fn(), time.perf_counter() - began


def race(job, problem, options, peers):
    """Each peer's solve gives its cost and iterations. Calls take turns, so that noise is shared."""
    result, first = timed(lambda: ddp(problem, **options))
    solves = {"robustune": lambda: ddp(problem, **options)}
    print(
        f"{job}: cost {result.cost:.9f} in {result.iterations} iterations, first call {first:.2f} s"
    )
    for name, solve in peers.items():
        cost, iterations = solve()
        print(f"  {name}: cost {cost:.9f} in {iterations} iterations")
        if result.converged and abs(cost / result.cost - 1) < 1e-7:
            solves[name] = solve
    rounds = [
        [min(timeit.repeat(f, number=1, repeat=5)) for f in solves.values()] for _ in range(20)
    ]
    times = np.min(rounds, axis=0)
    for name, seconds in zip(solves, times, strict=True):
        print(f"  {name}: {1e3 * seconds:.4g} ms")
    print(f"  Lead: {times[1:].min() / times[0]:.1f}×")


def unicycle():
    def f(t, x, u, params):
        return x + 0.1 * jnp.array([u[0] * jnp.cos(x[2]), u[0] * jnp.sin(x[2]), u[1]])

    start, steps = np.array([-1.0, -1, 1]), 200
    problem = rt.Problem(
        plants=[rt.Plant(f, dt=0.1, nx=3, nu=2)],
        policy=Sequence(np.zeros((steps, 2))),
        cost=Quadratic(50, 0.5),
        terminal=Quadratic(50),
        starts=[start],
        duration=0.1 * steps,
    )
    model = crocoddyl.ActionModelUnicycle()
    model.costWeights = np.array([10.0, 1])
    shooting = crocoddyl.ShootingProblem(start, [model] * steps, model)
    us = crocoddyl.StdVec_VectorXs()
    us.extend([np.zeros(2)] * steps)
    rolled = shooting.rollout(us)

    def peer(solver, *first):
        def solve():
            solver.solve(*first)
            return solver.cost, solver.iter

        return solve

    peers = {}
    for kind in ("FDDP", "DDP"):
        if solver := getattr(crocoddyl, f"Solver{kind}", None):
            peers[f"Crocoddyl {kind} from zero"] = peer(solver(shooting))
            peers[f"Crocoddyl {kind} from a rollout"] = peer(
                solver(shooting), rolled, us, 100, True
            )
    race("Unicycle", problem, {}, peers)


def pendulum_in_casadi(x, u, mass):
    turn = (u - 4.905 * mass * casadi.sin(x[0])) / (0.3342 * mass)
    following = casadi.vertcat(x[0] + DT * x[1] + DT**2 / 2 * turn, x[1] + DT * turn)
    return following, DT / 2 * (0.1 * (x[0] - np.pi) ** 2 + u**2)


def swing_up():
    guess, P = swing.three_swings(), rt.lqr(swing.PLANT, swing.COST).P
    x, u = casadi.SX.sym("x", 2), casadi.SX.sym("u")
    step = casadi.Function("step", [x, u], pendulum_in_casadi(x, u, 1)).map(swing.STEPS)
    variables = casadi.MX.sym("variables", 3 * swing.STEPS + 2)
    stages, last = casadi.reshape(variables[:-2], 3, -1), variables[-2:]
    following, costs = step(stages[:2, :], stages[2, :])
    gaps = casadi.horzcat(stages[:2, 1:], last) - following
    nlp = {
        "x": variables,
        "f": casadi.sum2(costs) + casadi.bilin(P, last - TOP, last - TOP),
        # Fatrop wants each stage's dynamics ahead of its constraints.
        "g": casadi.vertcat(gaps[:, 0], variables[:2], casadi.vec(gaps[:, 1:])),
    }
    first = casadi.DM(np.pad(guess, ((0, 0), (0, 1))).ravel()[:-1])
    options = {
        "structure_detection": "auto",
        "equality": [True] * 2 * len(guess),
        "print_time": False,
    }
    compiled = {
        "jit": True,
        "compiler": "shell",
        "jit_options": {"flags": ["-O3", "-march=native"]},
    }

    def peer(**more):
        solver = casadi.nlpsol("swing", "fatrop", nlp, options | {"fatrop.print_level": 0} | more)

        def solve():
            return float(solver(x0=first, lbg=0, ubg=0)["f"]), None

        solve()
        count = solver.stats().get("iter_count")
        return lambda: (solve()[0], count)

    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        peers = {"Fatrop": peer(expand=True), "Fatrop with compiled functions": peer(**compiled)}
        race("Swing-up", swing.swing_up(), {"guess": guess}, peers)
        peers.clear()


def mpc():
    plants = [swing.PLANT.with_params(mass) for mass in (0.8, 1, 1.2)]

    def ours(**options):
        controller, seconds = timed(
            lambda: MPC(plants, swing.COST, horizon=0.2, limits=(-3, 3), **options)
        )
        print(f"MPC({options}) is built in {seconds:.2f} s")
        return lambda start: controller.fresh().step

    def closed_loops(begun):
        """Each of the three plants for 2 s: the costs, and the time of every step."""
        costs, times = np.zeros(len(plants)), []
        for i, plant in enumerate(plants):
            x, mass = TOP - [0.35, 0], float(plant.params)
            step = begun(x)
            for _ in range(200):
                u, seconds = timed(lambda step=step, x=x: step(x))
                times.append(seconds)
                costs[i] += DT / 2 * (0.1 * (x[0] - np.pi) ** 2 + u.item() ** 2)
                turn = (u.item() - 4.905 * mass * np.sin(x[0])) / (0.3342 * mass)
                x = x + DT * np.array([x[1] + DT / 2 * turn, turn])
        return costs, np.array(times)

    values = [(plant.params, rt.lqr(plant, swing.COST).P) for plant in plants]
    contenders = {
        "robustune, first input shared": ours(shared=DT),
        "robustune, all inputs shared": ours(),
        "do-mpc": with_do_mpc(pendulum_in_casadi, 2, 1, values, 3, TOP, warm=False),
        "do-mpc, warm IPOPT": with_do_mpc(pendulum_in_casadi, 2, 1, values, 3, TOP),
    }
    print(
        "| Controller | Median step, µs | Mean | Longest | Closed-loop costs |\n|---|--:|--:|--:|---|"
    )
    for name, begun in contenders.items():
        runs = [closed_loops(begun) for _ in range(3)]
        times = 1e6 * np.min([times for _, times in runs], axis=0)
        costs = ", ".join(f"{cost:.6f}" for cost in runs[0][0])
        print(
            f"| {name} | {np.median(times):.4g} | {times.mean():.4g} | {times.max():.4g} | {costs} |"
        )


def sizes():
    """How one iteration's time grows with the steps, the trajectories and the states."""
    nominal = ddp(swing.swing_up(), guess=swing.three_swings())
    jobs = {}
    for steps in (500, 5000):
        problem = swing.swing_up(policy=Sequence(np.zeros(steps)), duration=steps * DT)
        guess = np.pad(swing.three_swings(), ((0, steps - 500), (0, 0)), "edge")
        jobs[f"Swing-up, {steps} steps"] = problem, guess
    for count in (3, 8, 32, 128):
        plants = [swing.PLANT.with_params(mass) for mass in np.linspace(0.9, 1.1, count)]
        policy = nominal.feedback.free("u0").fixed("K")
        jobs[f"Its offsets over {count} masses"] = (
            swing.swing_up(plants=plants, policy=policy),
            None,
        )
    for delay in (10, 50):
        problem = swing.swing_up(plants=[swing.PLANT.with_delay(delay * DT)])
        jobs[f"Behind a delay of {delay} samples"] = problem, swing.three_swings()
    print("| Problem | Iterations | Solve, ms | First call, s |\n|---|--:|--:|--:|")
    for name, (problem, guess) in jobs.items():
        runs = [timed(lambda p=problem, g=guess: ddp(p, guess=g)) for _ in range(4)]
        (result, first), seconds = runs[0], min(seconds for _, seconds in runs)
        assert result.converged
        print(f"| {name} | {result.iterations} | {1e3 * seconds:.3g} | {first:.2f} |")


if __name__ == "__main__":
    jobs = {"unicycle": unicycle, "swing-up": swing_up, "mpc": mpc, "sizes": sizes}
    for name in sys.argv[1:] or jobs:
        jobs[name]()
