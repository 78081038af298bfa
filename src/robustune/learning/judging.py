"""`episodes`: what a policy does on plants that can only be run."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from robustune.analysis.posing import policy_of
from robustune.describing import inputs
from robustune.describing.inputs import counted
from robustune.learning.batches import is_random
from robustune.learning.sampling import Sampler, steps_of
from robustune.policies import Policy
from robustune.problem import Problem
from robustune.tuning import Result


@dataclass(frozen=True, eq=False)
class Episodes:
    """Signals have shape (time, plants, scenarios, runs, size), and figures (plants, scenarios, runs)."""

    cost: float  #: the problem's weighted sum, as a mean over the runs
    error: float  #: the standard error of that mean; NaN with one run
    costs: np.ndarray  #: weighted; infinite for a run that diverged
    steps: np.ndarray  #: fewer than all, where an environment ended the run
    t: np.ndarray
    x: np.ndarray
    y: np.ndarray
    u: np.ndarray

    def __repr__(self) -> str:
        spread = f" ± {self.error:.3g}" if math.isfinite(self.error) else ""
        return (
            f"Episodes({counted(self.costs.size, 'run')}, cost {self.cost:.6g}{spread}, "
            f"{np.isinf(self.costs).sum()} diverged, {(self.steps < len(self.u)).sum()} ended early)"
        )


def episodes(
    problem: Problem,
    policy: Policy | Result | None = None,
    *,
    runs: int | None = None,
    seed: int = 0,
) -> Episodes:
    """Run each plant through each scenario with no exploration: once, or 32 times if anything is random.

    `policy`, or a result's, takes the place of the problem's own.
    """
    steps = steps_of(problem, "episodes")
    if policy is not None:
        problem = problem.but(policy=policy_of(policy))
    runs = (32 if is_random(problem) else 1) if runs is None else inputs.count(runs, "runs", 1)
    rng, plants = np.random.default_rng(inputs.count(seed, "seed", 0)), len(problem.plants)
    with Sampler(problem, steps, runs) as sampler, np.errstate(all="ignore"):
        seeds = rng.integers(2**53, size=sampler.cases.total)
        record = sampler.run(problem.theta, np.zeros((steps, plants, 1, 1)), seeds)
        costs = sampler.totals(record).reshape(plants, -1, runs)
        sums = costs.sum(axis=(0, 1))
        error = np.sqrt(np.square(sums - sums.mean()).mean() / np.float64(runs - 1))
    x, y, u = (s.reshape(steps + 1, *costs.shape, -1) for s in (record.x, record.y, record.u))
    lengths = record.going[:-1].sum(axis=0).reshape(costs.shape)
    t = np.arange(steps + 1) * sampler.wiring.ports.dt
    return Episodes(float(sums.mean()), float(error), costs, lengths, t, x, y, u[:-1])
