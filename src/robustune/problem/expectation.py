"""The expected cost under noise: which method gives it, and its average over all time."""

from __future__ import annotations

import dataclasses
import math

import numpy as np

from robustune.compiler import require_memory
from robustune.problem.draws import Draw
from robustune.problem.noise import Noise
from robustune.problem.objective import Objective
from robustune.problem.settling import loops_at

_SAMPLES = 256
_DOUBLINGS = 40
_MOST_SPREAD = 64  # states, for a covariance to be carried
LEAST_STEPS, _MOST_STEPS = 2**10, 2**20


def expected(calm: Objective, noise: Noise) -> tuple[Objective, int]:
    """The objective under noise, in which each case has become so many runs."""
    wiring, method, cases = calm.wiring, noise.method, calm.cases
    states = max(batch.state_count for batch in wiring.batches)
    if method == "auto":
        exact = all(batch.is_linear and not batch.primitives for batch in wiring.batches)
        method = "moments" if exact and not noise.samples and states <= _MOST_SPREAD else "samples"
    if method != "samples" and states > _MOST_SPREAD:
        raise ValueError(
            f"A loop has {states:,} states, but method={method!r} allows {_MOST_SPREAD}. Use 'samples'."
        )
    wiring.spreads, runs = (
        method != "samples",
        (noise.samples or _SAMPLES) if method == "samples" else 1,
    )
    size = sum(np.size(x) for x in cases[:3] if x is not None) + 8 * calm.weights.size
    require_memory(16.0 * runs * size, f"{runs:,} samples of each scenario", "Use fewer.")
    draw = Draw.of(cases.total, runs, noise.seed, method, noise.persists)
    cases = cases.taken(np.arange(cases.total).repeat(runs))._replace(draw=draw)
    return calm.but(cases, calm.weights.repeat(runs, axis=1) / runs), runs


class Averages:
    """The mean cost of a step over the last three quarters of a run of 80 time constants or more.

    The moments of a linear loop need no run: their steps are doublings of the time.
    """

    def __init__(self, objective: Objective) -> None:
        self.objective = objective
        linear = all(batch.is_linear for batch in objective.wiring.batches)
        self._doubles = linear and objective.cases.draw.method == "moments"
        self._windows: dict[int, Objective] = {}

    def steps(self, theta: np.ndarray) -> int:
        """0 if a loop is not stable, or too slow."""
        loops = loops_at(self.objective, theta, LEAST_STEPS)
        needed = max(loops.steps_to_scale(math.exp(80)), LEAST_STEPS)
        if not loops.stable.all() or self._doubles:
            return _DOUBLINGS if loops.stable.all() else 0
        return 2 ** math.ceil(math.log2(needed)) if needed <= _MOST_STEPS else 0

    def over(self, steps: int) -> Objective:
        if steps not in self._windows:
            cases, weights = self.objective.cases, self.objective.weights
            draw = dataclasses.replace(cases.draw, method="stationary")
            if not self._doubles:
                draw = dataclasses.replace(cases.draw, begin=np.full(cases.total, steps // 4))
                weights = weights / (0.75 * steps or 1)
            self._windows[steps] = self.objective.but(cases._replace(draw=draw), weights)
        return self._windows[steps]
