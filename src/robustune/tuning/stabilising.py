"""Finding any policy under which the cost settles."""

from __future__ import annotations

from collections.abc import Iterator

import jax
import numpy as np

from robustune.costs import Quadratic
from robustune.problem.objective import Objective
from robustune.problem.scenario import Cases
from robustune.problem.settling import MOST_STEPS, Ending, Loops, loops_at, settle
from robustune.tuning.continuation import lengthening
from robustune.tuning.run import Run

_LONGEST_STAGE = 2**20


def aids(objective: Objective, theta: np.ndarray) -> Iterator[Objective]:
    """Costs whose minimum may be stable: the user's own; from other starts; and on every state."""
    yield objective
    yield near_the_equilibrium(objective, theta)
    centre = _centre(objective, theta)
    if not objective.cases.is_driven and all(
        batch.example.model.core.nominal_size == len(centre) for batch in objective.wiring.batches
    ):
        wiring = objective.wiring.with_cost(Quadratic(1, goal=centre))
        yield near_the_equilibrium(
            Objective(wiring, objective.cases, objective.weights, 1.0), theta
        )


def _centre(objective: Objective, theta: np.ndarray) -> np.ndarray:
    """The first plant's equilibrium, as a start."""
    size, centre = objective.starts.shape[1], loops_at(objective, theta, 64).rests[0].x[0]
    return centre if len(centre) == size and np.isfinite(centre).all() else np.zeros(size)


def near_the_equilibrium(objective: Objective, theta: np.ndarray) -> Objective:
    """From starts along each state alone, so close that the loop is all but linear."""
    around = _around(objective, theta, 0.01)
    return (
        objective.but(around, np.ones((len(objective.weights), around.total)))
        if around.total
        else objective
    )


def _around(objective: Objective, theta: np.ndarray, share: float) -> Cases:
    """A start along each state, under the first case's signals."""
    centre = _centre(objective, theta)
    reach = share * (abs(objective.starts - centre).max(initial=0) or 1.0)
    return objective.cases.taken(np.zeros(len(centre), int))._replace(
        x0=centre + reach * np.eye(len(centre))
    )


def probing(objective: Objective, theta: np.ndarray, share: float) -> Objective:
    """With one more start along each state, a little way from the equilibrium."""
    around = _around(objective, theta, 0.1)
    cases = jax.tree.map(lambda *parts: np.concatenate(parts), objective.cases, around)
    added = np.full((len(objective.weights), around.total), share * objective.weights.max())
    return objective.but(cases, np.hstack([objective.weights, added]))


def until_settled(
    run: Run, objective: Objective, theta: np.ndarray, limit: int = _LONGEST_STAGE
) -> np.ndarray:
    """Lengthen the horizon until the cost settles, or until it is plain that it will not."""
    earlier, unchanged = None, 0
    for found, steps in lengthening(objective, theta, limit, run.stage):
        unchanged = unchanged + 1 if np.allclose(found, theta, rtol=1e-3, atol=0) else 0
        theta, outcome = found, settle(objective, found, span=(0, min(32 * steps, MOST_STEPS)))
        stuck = outcome.ending.is_costly and outcome.ending is earlier and steps >= outcome.steps
        if outcome.ending is Ending.SETTLED or stuck or (unchanged >= 3 and steps >= 4096):
            break
        if objective.discount == 1 and _has_had_time(loops_at(objective, theta, steps), steps):
            break
        earlier = outcome.ending
    return theta


def _has_had_time(loops: Loops, steps: int) -> bool:
    """Whether the loops' own modes have long since shown all that a longer horizon could."""
    shortest = 288 if loops.stable.all() else 32
    return bool(np.isfinite(loops.radii).all()) and steps > max(
        loops.steps_to_scale(1e40), shortest
    )
