"""Low-rank gains: control the direction that matters most, then add the next."""

from __future__ import annotations

import contextlib
import dataclasses
from typing import Any

import numpy as np

from robustune.describing import inputs
from robustune.policies import Linear, LowRank
from robustune.problem import Problem
from robustune.simplify.tradeoff import Tradeoff, excess, is_sound, require_usable
from robustune.tuning import Result, tune


def low_rank(
    problem: Problem, *, rank: int | None = None, within: float = 0, **options: Any
) -> Tradeoff:
    """Tune the problem's `Linear` gain at rank 1, 2 and so on.

    It stops at `rank`, or once the cost is `within` this share of the dense one. `options` go to
    `tune`. Ctrl-C returns those found so far.
    """
    policy = getattr(problem, "policy", None)
    if not isinstance(policy, Linear) or policy.K.ndim > 2 or not _only_K_is_free(problem):
        raise ValueError(
            "low_rank needs a Problem whose policy is one Linear gain, with all of K free and "
            "unbounded and its offsets fixed. For anything else, tune a policies.LowRank."
        )
    most = min(*policy.K.shape, np.inf if rank is None else inputs.count(rank, "rank", 1))
    within, offsets = inputs.number(within, "within"), {"u0": policy.u0, "y0": policy.y0}
    dense, found = require_usable(tune(problem, **options)), list[tuple[int, Result]]()
    once: dict[str, Any] = {"restarts": 0} | options
    with contextlib.suppress(KeyboardInterrupt):
        for size in range(1, int(most) + 1):
            starts = [LowRank.of(dense.policy.K, size, **offsets)]
            if found:
                starts.append(found[-1][1].policy.grown(_slope(problem, found[-1][1].policy.K)))
            start = min(starts, key=lambda own: problem.evaluate(own.K.ravel(), order=0).value)
            result = tune(problem.but(policy=start), **once)
            if result.status.startswith("interrupted"):
                break
            if is_sound(result, dense):
                tidy = LowRank.of(result.policy.K, size, **offsets)._but(
                    _ports=result.policy._ports
                )
                found.append((size, dataclasses.replace(result, policy=tidy)))
                if excess(result.cost, dense) <= within + 1e-9:
                    break
    return Tradeoff.of(found, "rank", dense)


def _slope(problem: Problem, K: np.ndarray) -> np.ndarray:
    return np.nan_to_num(np.asarray(problem.evaluate(K.ravel()).gradient))


def _only_K_is_free(problem: Problem) -> bool:
    parameters = problem._parameters
    whole = np.array_equal(parameters.places()["K"].ravel(), np.arange(len(parameters.theta)))
    return whole and bool(np.isinf([parameters.low, parameters.high]).all())
