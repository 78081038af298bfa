"""From any start to a minimum of the cost over a given duration."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator

import numpy as np

from robustune.problem.blame import require_defined
from robustune.problem.objective import Objective
from robustune.problem.settling import loops_at
from robustune.tuning.continuation import growth, lengthening
from robustune.tuning.landscape import Landscape
from robustune.tuning.run import OutOfIterations, Run, Verdict
from robustune.tuning.search import Found, Stop
from robustune.tuning.stabilising import near_the_equilibrium, until_settled


def finite(run: Run, objective: Objective, theta: np.ndarray, steps: int) -> Verdict:
    """Take one route after another until an answer is sound, and keep the best."""
    landscape, results = Landscape(objective, steps, run.derivatives), list[Found]()
    tried = set[bytes]()
    with contextlib.suppress(OutOfIterations):
        for start in _routes(run, landscape, theta):
            if start.tobytes() in tried:
                continue
            if landscape.value(start) == math.inf or (
                results and not objective.cases.varies and growth(objective, start, steps) > 1e6
            ):
                continue
            tried.add(start.tobytes())
            results.append(run.finish(landscape, start, share=1 / 8))
            if results[-1].stop is not Stop.STALLED and _is_sound(
                landscape, results[-1].point.theta, 2
            ):
                break
    if not results:
        if run.is_spent:
            raise OutOfIterations
        require_defined(objective, run.latest, steps, order=0)
        return Verdict(
            run.latest,
            steps,
            False,
            "not converged: a trajectory diverges under every policy tried",
        )
    lowest = min(found.point.value for found in results)
    ties = [found for found in results if found.point.value <= lowest + 1e-9 * abs(lowest)]
    best = max(ties, key=lambda found: found.stop.converged)
    if best.stop is Stop.BUDGET and not run.is_spent:
        best = run.finish(landscape, best.point.theta)
    if best.stop.converged and _runs_away(landscape, best.point.theta):
        return Verdict(
            best.point.theta,
            steps,
            False,
            "not converged: trajectories run away at the best local minimum found",
        )
    return Verdict.on(best)


def _routes(run: Run, landscape: Landscape, theta: np.ndarray) -> Iterator[np.ndarray]:
    """Where to begin: as given; after shorter horizons; or after stabilising the equilibrium."""
    objective = landscape.objective

    def continued(theta: np.ndarray) -> np.ndarray:
        stages = [found for found, _ in lengthening(objective, theta, landscape.steps, run.stage)]
        return min([*stages[-2:], theta], key=landscape.value)

    sound = _is_sound(landscape, theta, 1e3)
    if landscape.is_tiled:  # a short horizon would spoil the pieces that it passes through
        sound = sound or growth(objective, theta, landscape.steps) < 1e3
    if sound:
        yield theta
    if (lengthened := continued(theta)) is not theta:
        yield lengthened
    if objective.wiring.time_invariant:
        local = until_settled(run, near_the_equilibrium(objective, theta), theta, landscape.steps)
        if loops_at(objective, local, landscape.steps).stable.all():
            yield local
    if not sound:
        yield theta


def _is_sound(landscape: Landscape, theta: np.ndarray, most_growth: float) -> bool:
    objective, steps = landscape.objective, landscape.steps
    if objective.cases.varies and objective.wiring.time_invariant:  # a late step looks like growth
        return all(loops_at(objective, theta, steps).stable) and landscape.value(theta) < math.inf
    if not objective.wiring.time_invariant:
        return growth(objective, theta, steps) < 1e3
    return growth(objective, theta, steps) < most_growth and all(
        loops_at(objective, theta, steps).stable
    )


def _runs_away(landscape: Landscape, theta: np.ndarray) -> bool:
    """Whether an unstable mode has had time to blow up, and the cost shows that it has."""
    objective, steps = landscape.objective, landscape.steps
    if not objective.wiring.time_invariant or objective.discount < 1:
        return False
    loops = loops_at(objective, theta, steps)
    unstable = 1 < loops.radii.max() < math.inf and steps > loops.steps_to_scale(1e6)
    return unstable and growth(objective, theta, steps) > 2
