"""Multiple shooting and collocation (§3.1): the states along each run are unknowns too."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from robustune.describing import inputs
from robustune.describing.files import Place
from robustune.problem import Problem
from robustune.problem.continuous.integrator import SEARCHING
from robustune.problem.spans import ByHermiteSimpson, ByIntegrating, ByStepping, Rule
from robustune.tuning.checkpoints import Checkpoint
from robustune.tuning.closing import Search, Transcribed
from robustune.tuning.joining import BandedNewton
from robustune.tuning.run import Run, Verdict

_MOST_INTERVALS = 2**14
_MOST_AT_KINKS = 50  # iterations on one mesh


def multiple_shooting(
    problem: Problem,
    *,
    segments: int | None = None,
    guess: ArrayLike | None = None,
    tolerance: float = 1e-12,
    max_iterations: int = 2000,
    progress: bool = True,
    checkpoint: Place | None = None,
) -> Transcribed:
    """Minimise a problem's cost by short runs whose ends are made to meet.

    Args:
        segments: How many. By default 32, or up to 1,024 so that the first policy lets no error
            more than double within one. For a policy with values for each step, one for every 8 steps
            if that is more.
        guess: Nominal states to begin from, at any number of evenly spaced times from 0 to the
            duration: shape `(times, nx)` or `(plants, starts, times, nx)`. By default, a straight line
            from each start to the cost's goal, or the start itself if there is none.

    The other options are those of `tune`.
    """
    options = tolerance, max_iterations, progress, checkpoint
    search = _search(problem, "multiple_shooting", *options, segments=segments, guess=guess)
    count = None if segments is None else inputs.count(segments, "segments", 1)

    def solved() -> Verdict:
        if search.integrator:
            return _integrated(search, lambda rule: search.begin(count, rule, guess))
        search.begin(count, ByStepping(), guess)
        return search.joined()

    return search.result(problem, "multiple_shooting", solved)


def collocation(
    problem: Problem,
    *,
    intervals: int | None = None,
    guess: ArrayLike | None = None,
    tolerance: float = 1e-12,
    max_iterations: int = 2000,
    progress: bool = True,
    checkpoint: Place | None = None,
) -> Transcribed:
    """Minimise a problem's cost with each run as a piecewise cubic, or as every step's state if discrete.

    Args:
        intervals: Of the first mesh in continuous time, 64 by default. They are halved until the
            cost is within the problem's `accuracy`. If a run crosses a kink, which no cubic follows,
            they are integrated as in `multiple_shooting`.
        guess: As for `multiple_shooting`.

    The other options are those of `tune`.
    """
    options = tolerance, max_iterations, progress, checkpoint
    search = _search(problem, "collocation", *options, intervals=intervals, guess=guess)
    if intervals is not None and not search.integrator:
        raise ValueError("A discrete plant has an interval for each step. Leave `intervals` out.")
    count = inputs.count(64 if intervals is None else intervals, "intervals", 1)

    def solved() -> Verdict:
        if not search.integrator:
            search.begin(search.steps, ByStepping(), guess)
            return search.joined()
        search.begin(count, ByHermiteSimpson(), guess)
        return _by_cubics(search, guess)

    return search.result(problem, "collocation", solved)


def _integrated(search: Search, begin: Callable[[Rule], None]) -> Verdict:
    """With finer steps, until those leave the spans joined."""
    assert search.integrator
    begin(ByIntegrating(search.integrator.stepper))
    if search.integrator.stiffened():
        begin(ByIntegrating(search.integrator.stepper))
    while (verdict := search.joined()).converged and not search.integrator.is_finest:
        search.integrator.level += 1
        if search.measure() <= search.integrator.accuracy / 100:
            break
    return verdict


def _by_cubics(search: Search, guess: ArrayLike | None) -> Verdict:
    """The error falls 16 times with each halving, unless a run crosses a kink."""
    assert search.integrator
    integrator, first, costs = search.integrator, search.unknowns, [math.inf, math.nan]
    is_smooth = all(batch.is_smooth for batch in search.objective.wiring.batches)
    while True:
        verdict = search.joined(math.inf if is_smooth else _MOST_AT_KINKS)
        if search.run.is_spent or (is_smooth and search.gap > 1e-3):
            return verdict
        costs.append(search.costs.sum())
        earlier, change = abs(np.diff(costs[-3:]))
        allowed = integrator.accuracy * (abs(costs[-1]) + 1e-9 * search.unit)
        is_regular = 8 * change <= earlier <= 32 * max(change, allowed)
        if not is_smooth and (not verdict.converged or earlier < 8 * change > allowed):
            break
        if change <= allowed * (5 if is_regular else is_smooth) or max(earlier, change) <= allowed:
            return verdict
        if 2 * (len(search.edges) - 1) > _MOST_INTERVALS:
            break
        search.halve()
    if search.gap < 1e-3:
        verdict = _integrated(search, search.cross_by)
    else:  # nothing that the cubics found is worth keeping
        search.unknowns = first
        verdict = _integrated(search, lambda rule: search.begin(None, rule, guess))
    return verdict._replace(status=f"{verdict.status}; no cubics fit, so the spans were integrated")


def _search(
    problem: Problem,
    name: str,
    tolerance: float,
    budget: int,
    progress: bool,
    checkpoint: Place | None,
    **given: Any,
) -> Search:
    _require_transcribable(problem, name)
    objective, tolerance = (
        problem._route.objective,
        inputs.number(tolerance, "tolerance", positive=True),
    )
    if integrator := objective.wiring.integrator:
        integrator.level, integrator.failure = SEARCHING, None
        tolerance = max(tolerance, integrator.roughness)
    theta = np.clip(problem.theta, objective.low, objective.high)
    run = Run(BandedNewton, theta, tolerance, inputs.count(budget, "max_iterations", 1), progress)
    kept = Checkpoint(checkpoint, name, problem=problem, **given)
    return Search(objective, problem._route.steps or 0, run, kept)


def _require_transcribable(problem: Problem, name: str) -> None:
    if not isinstance(problem, Problem):
        raise TypeError(f"{name} needs a Problem, but got a {type(problem).__name__}.")
    inputs.require_64_bits()
    problem._route.objective.wiring.require_no_events(name)
    lacking = {
        "requirements, or constraints with no penalty": problem._demands,
        "combine='worst'": problem.combine != "sum",
        "Noise": problem._route.objective is not problem._route.calm,
        "the infinite horizon": problem.duration is None,
    }
    for what in filter(lacking.get, lacking):
        raise ValueError(f"{name} does not work with {what}. Leave that out, or use tune.")
    if not problem._route.objective.size:
        raise ValueError(
            "Every parameter of the policy is fixed. Use policy.free(name) to tune one."
        )
