"""From any start to a minimum: one plan for a finite duration, and one for the infinite horizon."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from robustune.costs import Quadratic
from robustune.problem.blame import require_defined
from robustune.problem.objective import Objective
from robustune.problem.settling import MOST_STEPS, Ending, Outcome, loops_at, settle
from robustune.tuning.continuation import growth, lengthening
from robustune.tuning.landscape import Forever, Landscape
from robustune.tuning.run import OutOfIterations, Run
from robustune.tuning.search import Found

_LONGEST_STAGE = 2**20
_MORE_STARTS = "more starts are needed, such as starts=np.eye(n)"


class Verdict(NamedTuple):
    theta: np.ndarray
    steps: int  # over which its cost is taken; 0 if that is infinite
    converged: bool
    status: str

    @staticmethod
    def on(found: Found, note: str = "") -> Verdict:
        return Verdict(
            found.point.theta, found.point.steps, found.stop.converged, found.stop.value + note
        )


def finite(run: Run, objective: Objective, theta: np.ndarray, steps: int) -> Verdict:
    """Go straight at the cost if the start is sound, and by continuation if not.

    If the answer is doubtful, take the other route too and keep the better.
    """
    landscape = Landscape(objective, steps)

    def continued() -> np.ndarray:
        stages = [theta, *(found for found, _ in lengthening(objective, theta, steps, run.stage))]
        return min([*stages[-2:], theta], key=landscape.value)

    def sound(theta: np.ndarray, most_growth: float) -> bool:
        if not objective.wiring.time_invariant:
            return growth(objective, theta, steps) < 1e3
        return growth(objective, theta, steps) < most_growth and all(
            loops_at(objective, theta, steps).stable
        )

    routes: list[Callable[[], np.ndarray]] = [lambda: theta, continued]
    results: list[Found] = []
    tried: list[np.ndarray] = []
    for route in routes if sound(theta, 1e3) else routes[::-1]:
        try:
            start = route()
            hopeless = results and growth(objective, start, steps) > 1e6
            if hopeless or landscape.value(start) == math.inf or any(start is old for old in tried):
                continue
            tried.append(start)
            results.append(run.finish(landscape, start))
        except OutOfIterations:
            if not results:
                raise
        if results[-1].stop.converged and sound(results[-1].point.theta, 2):
            break
    if not results:
        require_defined(objective, run.latest, steps, order=0)
        return Verdict(
            run.latest,
            steps,
            False,
            "not converged: a trajectory diverges under every policy tried",
        )
    lowest = min(found.point.value for found in results)
    ties = [found for found in results if found.point.value <= lowest + 1e-9 * abs(lowest)]
    return Verdict.on(max(ties, key=lambda found: found.stop.converged))


def infinite(run: Run, objective: Objective, theta: np.ndarray) -> Verdict:
    """Find a policy whose cost is finite, then minimise among those."""
    names, hidden = objective.wiring.names, False
    outcome = settle(objective, theta, span=(0, 2**18))
    first = theta
    for aid in _aids(objective, theta) if outcome.ending is not Ending.SETTLED else ():
        theta = _until_settled(run, aid, first)
        outcome, hidden = settle(objective, theta), aid is not objective
        if outcome.ending is not Ending.UNSTABLE:
            break
    if outcome.ending is Ending.COSTLY_REST:
        raise ValueError(f"{outcome.reason(names)}.")
    if outcome.ending is not Ending.SETTLED:
        require_defined(objective, theta, 64, order=0)
        return Verdict(
            theta, 0, False, f"not converged: under the best policy found, {outcome.reason(names)}"
        )

    landscape = Forever(objective, theta, outcome.steps)
    found = run.finish(landscape, theta)
    if objective.discount == 1 and (inside := _away_from_the_edge(run, landscape, found, theta)):
        return inside
    return Verdict.on(found, f"; but some mode is excited by no start, so {_MORE_STARTS}" * hidden)


def _aids(objective: Objective, theta: np.ndarray) -> Iterator[Objective]:
    """Costs whose minimum may be stable: the user's own; from more starts; and on every state."""
    yield objective
    yield _probing(objective, theta, share=1.0)
    centre = _centre(objective, theta)
    if all(
        batch.example.model.core.nominal_size == len(centre) for batch in objective.wiring.batches
    ):
        wiring = objective.wiring.with_cost(Quadratic(1, goal=centre))
        yield _probing(
            Objective(wiring, objective.starts, objective.weights, 1.0), theta, share=1.0
        )


def _centre(objective: Objective, theta: np.ndarray) -> np.ndarray:
    """The first plant's equilibrium, as a start."""
    size, centre = objective.starts.shape[1], loops_at(objective, theta, 64).first_equilibrium
    return centre if len(centre) == size and np.isfinite(centre).all() else np.zeros(size)


def _probing(objective: Objective, theta: np.ndarray, share: float) -> Objective:
    """With one more start along each state, a little way from the equilibrium."""
    size, centre = objective.starts.shape[1], _centre(objective, theta)
    reach = 0.1 * (abs(objective.starts - centre).max() or 1.0)
    starts = np.vstack([objective.starts, centre + reach * np.eye(size)])
    added = np.full((len(objective.weights), size), share * objective.weights.max())
    return Objective(
        objective.wiring, starts, np.hstack([objective.weights, added]), objective.discount
    )


def _until_settled(run: Run, objective: Objective, theta: np.ndarray) -> np.ndarray:
    """Lengthen the horizon until the cost settles, or until it is plain that it will not."""
    earlier: Outcome | None = None
    unchanged = 0
    for found, steps in lengthening(objective, theta, _LONGEST_STAGE, run.stage):
        unchanged = unchanged + 1 if np.allclose(found, theta, rtol=1e-3, atol=0) else 0
        theta, outcome = found, settle(objective, found, span=(0, min(32 * steps, MOST_STEPS)))
        if outcome.ending is Ending.SETTLED or (unchanged >= 3 and steps >= 4096):
            break
        if (
            earlier
            and earlier.ending is outcome.ending in (Ending.COSTLY_REST, Ending.STRANDED)
            and steps >= outcome.steps
        ):
            break
        if objective.discount == 1:
            loops = loops_at(objective, theta, steps)
            if (
                steps > max(loops.steps_to_scale(1e40), 256 * (loops.radii.max() < 1) + 32)
                and np.isfinite(loops.radii).all()
            ):
                break
        earlier = outcome
    return theta


def _away_from_the_edge(
    run: Run, landscape: Forever, found: Found, start: np.ndarray
) -> Verdict | None:
    """If a mode that the starts miss has been left all but unstable, let more starts damp it."""
    objective, (theta, *_, steps, _) = landscape.objective, found.point
    slowest = loops_at(objective, theta, steps).steps_to_scale(math.e)
    refused = not found.stop.converged and {Ending.UNSTABLE, Ending.RESTLESS} & set(
        landscape.endings
    )
    if not (refused or slowest > 100 * steps) or len(run.history) >= run.budget:
        return None
    probing = _probing(objective, theta, share=1e-3)
    outcome = settle(probing, start)
    if outcome.ending is not Ending.SETTLED:
        return None
    damped = run.finish(Forever(probing, start, outcome.steps), start).point.theta
    if loops_at(objective, damped, steps).steps_to_scale(math.e) > slowest / 3:
        return None
    status = (
        "not converged: the lowest cost lies on the edge of stability, in a mode that no start "
        f"excites. This policy is kept strictly inside it; {_MORE_STARTS}"
    )
    return Verdict(damped, settle(objective, damped).steps, False, status)
