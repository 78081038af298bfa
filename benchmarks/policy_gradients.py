"""Rollouts needed to come within 1% of an LQR optimum, from a gain of zero.

python benchmarks/policy_gradients.py [seeds]
"""

import contextlib
import math
import sys
from functools import partial
from unittest import mock

import numpy as np

import robustune as rt
from robustune.problem.objective import Objective

DT, LIMIT = 0.1, 30_000
PLANTS = {
    "Double integrator, 2 gains": (np.array([[1, DT], [0, 1]]), np.array([[DT**2 / 2], [DT]])),
    "Chain of four, 12 gains": (np.eye(4) + DT * np.eye(4, k=1), DT * np.eye(4)[:, 1:]),
}
SAMPLED = {
    "REINFORCE, total cost (eq. 127)": partial(rt.learning.reinforce, form="total"),
    "REINFORCE, cost to go (eq. 126)": rt.learning.reinforce,
    "PPO": rt.learning.ppo,
    "TRPO": rt.learning.trpo,
    "TRPO, `trace=0.9`": partial(rt.learning.trpo, trace=0.9),
}


def problem_for(plant, A, B):
    policy, cost = rt.policies.Linear(np.zeros(B.T.shape)), rt.costs.Quadratic(1, 1)
    return rt.Problem(plants=plant, policy=policy, cost=cost, starts=np.eye(len(A)), duration=10)


def target(A, B):
    return 1.01 * np.trace(rt.linear.dare(A, B, 1, 1).P)


def exact(method, A, B):
    """Every forward pass counts, be it for a value, a gradient or a Hessian, and however short."""
    problem, values = problem_for(rt.Plant.linear(A, B, dt=DT), A, B), []

    def counting(sweep):
        def counted(self, theta, steps, *more):
            result = sweep(self, theta, steps, *more)
            values.append(result[0] if steps == problem.steps else math.inf)
            return result

        return counted

    with contextlib.ExitStack() as patches:
        for name in ("rollouts", "gradient", "hessian"):
            patches.enter_context(
                mock.patch.object(Objective, name, counting(getattr(Objective, name)))
            )
        rt.tune(problem, method=method)
    return f"{len(A) * (1 + np.flatnonzero(np.array(values) <= target(A, B))[0]):,}"


def sampled(learn, A, B, seeds):
    box = rt.plants.black_box(
        lambda t, x, u, params: x @ A.T + u @ B.T, dt=DT, nx=len(A), nu=B.shape[1], batched=True
    )
    problem, goal = problem_for(box, A, B), target(A, B)
    results = [learn(problem, target=goal, max_runs=LIMIT, seed=seed) for seed in range(seeds)]
    counts = sorted(result.runs if result.cost <= goal else math.inf for result in results)
    least, median, most = (
        "missed" if n == math.inf else f"{n:,}" for n in (counts[0], counts[seeds // 2], counts[-1])
    )
    return f"{median} ({least} to {most})"


if __name__ == "__main__":
    seeds = int(sys.argv[1]) if sys.argv[1:] else 5
    rows = {
        f"Exact derivatives, `{name}`": partial(exact, name)
        for name in ("newton", "quasi-newton", "gradient-descent")
    }
    rows |= {name: partial(sampled, learn, seeds=seeds) for name, learn in SAMPLED.items()}
    print(f"| Method | {' | '.join(PLANTS)} |\n|---|{'--:|' * len(PLANTS)}")
    for name, count in rows.items():
        print(f"| {name} | {' | '.join(count(*AB) for AB in PLANTS.values())} |", flush=True)
