"""Low-rank gains: control the direction that matters most, then add the next."""

from __future__ import annotations

import dataclasses

import numpy as np

from robustune.describing import inputs
from robustune.describing.files import Place
from robustune.policies import Linear, LowRank
from robustune.problem import Problem
from robustune.simplify.path import Path, require_cost
from robustune.simplify.tradeoff import Tradeoff, excess


def low_rank(
    problem: Problem,
    *,
    max_rank: int | None = None,
    within: float = 0,
    method: str = "auto",
    tolerance: float = 1e-12,
    max_iterations: int | None = None,
    restarts: int | None = None,
    seed: int = 0,
    progress: bool = True,
    checkpoint: Place | None = None,
) -> Tradeoff:
    """Tune the problem's `Linear` gain at rank 1, 2 and so on.

    Args:
        max_rank: By default the gain's own.
        within: It stops once the cost is at most this share above the dense one.
        method, tolerance, max_iterations, seed: Of each `tune`.
        restarts: Of the first `tune`, which finds the dense policy.
        progress: Whether a run longer than a second shows its progress, in a terminal.
        checkpoint: A file that holds each finished tuning. If it exists, those are not done again.

    Ctrl-C returns those found so far.
    """
    require_cost(problem, "low_rank")
    policy = problem.policy
    if not isinstance(policy, Linear) or policy.K.ndim > 2 or not _only_K_is_free(problem):
        raise ValueError(
            "low_rank needs a Problem whose policy is one Linear gain, with all of K free and "
            "unbounded and its offsets fixed. For anything else, tune a policies.LowRank."
        )
    cap = policy.K.size if max_rank is None else inputs.count(max_rank, "max_rank", 1)
    within, offsets = inputs.number(within, "within"), {"u0": policy.u0, "y0": policy.y0}
    options = {
        "method": method,
        "tolerance": tolerance,
        "max_iterations": max_iterations,
        "seed": seed,
    }
    with Path(problem, "low_rank", options, restarts, progress, checkpoint) as path:
        for rank in range(1, min(*policy.K.shape, cap) + 1):
            starts = [LowRank.of(path.dense.policy.K, rank, **offsets)]
            if path.found:
                last = path.found[-1][1].policy
                starts.append(last.grown(_slope(problem, last.K)))
            start = min(starts, key=lambda own: problem.evaluate(own.K.ravel(), order=0).value)
            result = path.step(problem.but(policy=start), f"at rank {rank}")
            if path.is_sound(result):
                tidy = LowRank.of(result.policy.K, rank, **offsets)._but(
                    _ports=result.policy._ports
                )
                path.found.append((rank, dataclasses.replace(result, policy=tidy)))
                if excess(result.cost, path.dense) <= within + 1e-9:
                    break
    return path.tradeoff("rank")


def _slope(problem: Problem, K: np.ndarray) -> np.ndarray:
    return np.nan_to_num(np.asarray(problem.evaluate(K.ravel()).gradient))


def _only_K_is_free(problem: Problem) -> bool:
    parameters = problem._parameters
    whole = np.array_equal(parameters.places()["K"].ravel(), np.arange(len(parameters.theta)))
    return whole and bool(np.isinf([parameters.low, parameters.high]).all())
