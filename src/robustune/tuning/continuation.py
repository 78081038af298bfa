"""Reaching the real horizon from a poor start, through shorter ones on which little can go wrong."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator

import numpy as np

from robustune.problem.objective import Objective

_SHORTEST = 8
_GROWING = 4.0  # twice the time costs this many times as much

# Roughly minimise over this many steps, from this θ.
Stage = Callable[[Objective, np.ndarray, int], np.ndarray]


def growth(objective: Objective, theta: np.ndarray, steps: int) -> float:
    """The cost as a multiple of its first half's: at most 2 unless the trajectories grow."""
    half, whole = (objective.rollouts(theta, n).value for n in ((steps + 1) // 2, steps))
    return math.inf if whole == math.inf else abs(whole / half) if half else 1.0


def lengthening(
    objective: Objective, theta: np.ndarray, limit: int, stage: Stage
) -> Iterator[tuple[np.ndarray, int]]:
    """Each horizon short of the limit, with the θ found for it."""
    steps, before = 0, theta
    for _ in range(100):
        longer = min(max(2 * steps, _SHORTEST), limit)
        # A short horizon says little about some parameters, so its answer may be a step backwards.
        theta = min((theta, before), key=lambda theta: objective.rollouts(theta, longer).value)
        while (
            longer < min(limit, 8 * steps or 256)
            and growth(objective, theta, 2 * longer) < _GROWING
        ):
            longer *= 2
        longer = min(longer, limit)
        while longer > steps and growth(objective, theta, longer) > 1e6:
            longer = (steps + longer) // 2
        if longer in (steps, limit):
            return
        steps, before = longer, theta
        theta = stage(objective, theta, steps)
        yield theta, steps
