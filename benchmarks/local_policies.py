"""The paper's tables 2 and 3, analytic against finite differences, and how local policies scale.

    python benchmarks/local_policies.py [table2] [table3] [scaling] [methods]

On one core. Needs Linux. It all takes about two minutes.
"""

import itertools
import os
import sys
import time
from functools import partial

os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})  # before anything counts the cores

import jax.numpy as jnp
import numpy as np

import robustune as rt
from robustune.policies import Cells, Grid, Timed
from robustune.tuning.landscape import Landscape
from robustune.tuning.methods import GradientDescent, Newton
from robustune.tuning.search import descend

T, TOP = 0.01, np.array([np.pi, 0])
RNG = np.random.default_rng(0)


def swing(t, x, u, inertia):
    a = (u[0] - 4.905 * jnp.sin(x[0])) / inertia
    return x + T * jnp.array([x[1] + T / 2 * a, a])


PENDULUM = rt.Plant(swing, dt=T, nx=2, nu=1, params=0.3342)
THREE = [PENDULUM.with_params(inertia) for inertia in (0.3, 0.3342, 0.37)]


def swing_up(policy, steps=500, starts=((0, 0),), plants=PENDULUM, **options):
    cost = rt.costs.Quadratic([0.05 * T, 0], 0.5 * T, goal=TOP)
    return rt.Problem(
        plants=plants, policy=policy, cost=cost, starts=starts, duration=steps * T, **options
    )


def tracking(pieces, steps=500):
    """Affine pieces that follow a rough swing-up."""
    angles = np.interp(range(steps), [0, 64, 147, 236, 380], [0, -0.4, 0.9, -1.5, np.pi])
    hold = steps // pieces
    y0 = np.c_[angles, np.gradient(angles, T)][hold // 2 :: hold]
    return Timed(np.zeros(pieces), [9.6, 2.5], y0=y0, hold=hold)


def best_times(calls, rounds=10):
    """Seconds a call. They take turns."""
    best = np.full(len(calls), np.inf)
    for _, (i, call) in itertools.product(range(rounds), enumerate(calls)):
        deadline = time.perf_counter() + 0.02
        while (begun := time.perf_counter()) < deadline:
            call()
            best[i] = min(best[i], time.perf_counter() - begun)
    return best


def timed(call):
    begun = time.perf_counter()
    return call(), time.perf_counter() - begun


def table(*rows):
    print()
    for cells in (rows[0], ["---", *["--:"] * (len(rows[0]) - 1)], *rows[1:]):
        print(
            "|", " | ".join(c if isinstance(c, str) else f"{c:.3g}" for c in cells), "|", flush=True
        )


def differences(value, theta, order):
    """The value, gradient and Hessian, from the fewest values that give each a few digits."""
    middle, h = value(theta), 1e-7 if order == 1 else 1e-4
    moves = h * np.eye(len(theta))
    above = np.array([value(theta + move) for move in moves])
    if order == 1:
        return middle, (above - middle) / h
    below = np.array([value(theta - move) for move in moves])
    hessian = np.diag(above - 2 * middle + below)
    for i, j in itertools.combinations(range(len(theta)), 2):
        both = value(theta + moves[i] + moves[j])
        hessian[i, j] = hessian[j, i] = both - above[i] - above[j] + middle
    return middle, (above - below) / (2 * h), hessian / h**2


def assert_close(a, b, share):
    np.testing.assert_allclose(a, b, rtol=0, atol=share * abs(b).max())


class Counted(Landscape):
    """An analytic derivative runs one trajectory forwards."""

    derivatives = trajectories = 0

    def value(self, theta, bound=np.inf):
        self.trajectories += 1
        return super().value(theta, bound)

    def point(self, theta, order):
        self.derivatives, self.trajectories = self.derivatives + 1, self.trajectories + 1
        return super().point(theta, order)

    def slope(self, theta):
        return self.point(theta, 1).gradient


class Differenced(Counted):
    def point(self, theta, order):
        self.derivatives += 1
        return self._point(theta, self.steps, *differences(self.value, theta, order))


def table2():
    """§4: twelve gains from 1, over 15,000 steps, until the cost is under 852."""
    dt = 0.001
    problem = rt.Problem(
        plants=rt.Plant.linear(np.eye(4) + dt * np.eye(4, k=1), dt * np.eye(4)[:, 1:], dt=dt),
        policy=rt.policies.Linear(np.ones((3, 4))),
        cost=rt.costs.Quadratic(0.5, 0.5),
        starts=np.eye(1, 4),
        duration=15,
    )
    rows = []
    for method, kind in itertools.product((GradientDescent, Newton), (Differenced, Counted)):
        runs = []
        for _ in range(4):
            counts = kind(problem._route.objective, problem.steps)
            search = partial(descend, method(counts), problem.theta, 0, lambda p: p.value > 852)
            runs.append(timed(search))
        assert runs[0][0].point.value <= 852
        name = f"{['First', 'Second'][method.order - 1]} order {'analytic' if kind is Counted else 'numeric'}"
        seconds = min(seconds for _, seconds in runs)
        rows.append([name, 1e3 * seconds, str(counts.derivatives), str(counts.trajectories)])
    table(["Method", "Time, ms", "Derivatives", "Trajectories"], *rows)


def sweeps_of(problem):
    own, theta, steps = problem._route.objective, problem.theta, problem.steps
    return {
        "Gradient, by `evaluate`": partial(problem.evaluate, theta),
        "Gradient, in `tune`": partial(own.gradient, theta, steps),
        "Hessian blocks": partial(own.blocks, theta, steps, exact=False),
        "Hessian product": partial(own.product, theta, steps, RNG.normal(size=len(theta))),
    }


def side_by_side(problems, unit):
    """For each sweep, its time on each problem, and the last over the first."""
    sweeps = [sweeps_of(problem) for problem in problems]
    times = {name: best_times([each[name] for each in sweeps]) for name in sweeps[0]}
    return [
        [name, *(seconds / unit), f"{seconds[-1] / seconds[0]:.2f}"]
        for name, seconds in times.items()
    ]


def table3():
    """§8: one derivative of the 500-step swing-up, in milliseconds."""
    problems, slow = [swing_up(tracking(pieces)) for pieces in (10, 100, 500)], []
    for problem in problems:
        own, theta = problem._route.objective, problem.theta
        numeric = partial(differences, lambda x, own=own: own.rollouts(x, 500).value, theta)
        exact, found = problem.evaluate(order=2), own.blockwise.hessian(theta, 500, exact=False)
        assert_close(numeric(1)[1], exact.gradient, 1e-3)
        (*_, hessian), seconds = timed(partial(numeric, 2))
        assert_close(hessian, exact.hessian, 1e-2)
        diagonal = exact.hessian[found.places[:, :, None], found.places[:, None, :]]
        assert_close(found.blocks, diagonal, 1e-10)
        first, whole = best_times([partial(numeric, 1), partial(problem.evaluate, order=2)], 3)
        slow.append([first, seconds, whole])
    names = "Gradient, numeric", "Whole Hessian, numeric", "Whole Hessian, analytic"
    rows = [
        [n, *(1e3 * s), f"{s[-1] / s[0]:.0f}"]
        for n, s in zip(names, np.transpose(slow), strict=True)
    ]
    header = ["Method, ms", "10 policies", "100 policies", "500 policies", "500 ÷ 10"]
    table(header, *rows, *side_by_side(problems, 1e-3))


def balancing(kind, points, starts=32):
    """Three pendulums near the top, from a table of a fair gain."""
    lines = [np.linspace(np.pi - 2, np.pi + 2, points), np.linspace(-6, 6, points)]
    angle, rate = lines if kind is Grid else ((line[1:] + line[:-1]) / 2 for line in lines)
    u = -8 * (angle[:, None] - np.pi) - 1.5 * rate
    return rt.Problem(
        plants=THREE,
        policy=Grid(lines, u) if kind is Grid else Cells(lines, u, [8, 1.5]),
        cost=rt.costs.Quadratic([T, 0.1 * T], 0.05 * T, goal=TOP),
        starts=TOP + np.random.default_rng(0).uniform(-1, 1, (starts, 2)) * [1.2, 3],
        duration=2,
    )


def scaling():
    problems = [swing_up(tracking(steps, steps), steps) for steps in (500, 5000)]
    table(
        ["A policy a step, µs", "500 steps", "5,000 steps", "Ratio"], *side_by_side(problems, 1e-6)
    )
    starts = 0.05 * RNG.normal(size=(64, 2))
    problems = [swing_up(tracking(pieces), starts=starts) for pieces in (10, 500)]
    table(["64 starts, µs", "10 policies", "500 policies", "Ratio"], *side_by_side(problems, 1e-6))
    problems = [balancing(Grid, points) for points in (11, 101, 401)]
    table(["Grid, 96 runs, ms", "11²", "101²", "401²", "Ratio"], *side_by_side(problems, 1e-3))


def methods():
    """The cost reached and the seconds taken, once compiled, with at most 300 iterations."""
    end = rt.costs.Quadratic([[6.3570205, 1.6409525], [1.6409525, 0.4240305]], goal=TOP)
    starts = 0.05 * np.random.default_rng(0).normal(size=(4, 2))
    problems = {
        "Timed, 500 pieces, 1 run": swing_up(tracking(500), terminal=end),
        "Timed, 100 pieces, 12 runs": swing_up(tracking(100), 500, starts, THREE, terminal=end),
        "Grid, 21², 96 runs": balancing(Grid, 21),
        "Grid, 101², 96 runs": balancing(Grid, 101),
        "Cells, 30², 96 runs": balancing(Cells, 31),
    }
    names, rows = ["quasi-newton", "newton-cg", "block-newton", "block-newton-cg"], []
    for title, problem in problems.items():
        rows.append([title])
        for name in names:
            run = partial(rt.tune, problem, method=name, progress=False)
            run(max_iterations=2), [sweep() for sweep in sweeps_of(problem).values()]
            result, seconds = timed(partial(run, max_iterations=300))
            rows[-1].append(f"{result.cost:.6f}{'' if result.converged else '*'}, {seconds:.2f} s")
    table(["Problem (* not converged)", *names], *rows)


if __name__ == "__main__":
    for part in (table2, table3, scaling, methods):
        if part.__name__ in sys.argv or len(sys.argv) == 1:
            part()
