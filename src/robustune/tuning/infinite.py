"""From any start to a minimum of the cost over all time."""

from __future__ import annotations

import math

import numpy as np

from robustune.problem.blame import require_defined
from robustune.problem.equilibria import offsets
from robustune.problem.objective import Objective
from robustune.problem.settling import Ending, loops_at, settle
from robustune.tuning.landscape import Forever
from robustune.tuning.run import MORE_STARTS, Run, Verdict
from robustune.tuning.search import Found
from robustune.tuning.stabilising import aids, probing, until_settled

_HELD = "; offsets that would move the equilibrium, and so make the total infinite, were held"


def infinite(run: Run, objective: Objective, theta: np.ndarray) -> Verdict:
    """Find a policy whose cost is finite, then minimise among those."""
    names, hidden, first, whole = objective.wiring.names, False, theta, objective
    objective = holding_offsets(whole, theta)
    outcome = settle(objective, theta, span=(0, 2**18))
    own = None  # the best under the user's own cost
    for aid in aids(objective, theta) if outcome.ending is not Ending.SETTLED else ():
        theta = until_settled(run, aid, first)
        outcome, hidden = settle(objective, theta), aid is not objective
        own = own or (theta, outcome)
        if outcome.ending is not Ending.UNSTABLE:
            break
    if own and outcome.ending is not Ending.SETTLED:
        theta, outcome = own
    if outcome.ending is Ending.COSTLY_REST:
        raise ValueError(f"{outcome.reason(names)}.")
    if outcome.ending is not Ending.SETTLED:
        require_defined(objective, theta, 64, order=0)
        return Verdict(
            theta, 0, False, f"not converged: under the best policy found, {outcome.reason(names)}"
        )

    objective = holding_offsets(whole, theta) if objective is whole else objective
    landscape = Forever(objective, outcome.steps, run.derivatives, theta)
    found = run.finish(landscape, theta)
    bottomless = found.point.value < -1e3 * abs(outcome.value)  # which more starts cannot mend
    may_drift = objective.discount == 1 and not bottomless
    if may_drift and (inside := _away_from_the_edge(run, landscape, found, theta)):
        return inside
    hidden = hidden and not objective.cases.is_driven
    hidden = hidden and np.linalg.matrix_rank(objective.starts) < objective.starts.shape[1]
    notes = f"; but some mode is excited by no start, so {MORE_STARTS}" * int(hidden)
    return Verdict.on(found, notes + _HELD * (objective is not whole))


def holding_offsets(objective: Objective, theta: np.ndarray) -> Objective:
    """If the loops rest at no cost, hold the parameters that would move them, such as biases."""
    if objective.discount < 1:
        return objective
    loops, cases = loops_at(objective, theta, 64), objective.cases.held()[0]
    scale = abs(objective.rollouts(theta, 1).value)
    if not all(rest.found.all() for rest in loops.rests) or abs(loops.costs).max() > 1e-12 * scale:
        return objective
    pairs = zip(objective.wiring.batches, loops.rests, strict=True)
    held = np.any([offsets(batch, theta, cases, rest.z) for batch, rest in pairs], axis=0)
    return objective.holding(held, theta) if held.any() and not held.all() else objective


def _away_from_the_edge(
    run: Run, landscape: Forever, found: Found, start: np.ndarray
) -> Verdict | None:
    """If a mode that the starts miss has been left all but unstable, let more starts damp it."""
    objective, theta, steps = landscape.objective, found.point.theta, found.point.steps
    slowest = loops_at(objective, theta, steps).steps_to_scale(math.e)
    refused = {Ending.UNSTABLE, Ending.RESTLESS} & set(landscape.endings)
    if not ((refused and not found.stop.converged) or slowest > 100 * steps) or run.is_spent:
        return None
    probed = probing(objective, theta, share=1e-3)
    outcome = settle(probed, start)
    if outcome.ending is not Ending.SETTLED:
        return None
    damped = run.finish(Forever(probed, outcome.steps, run.derivatives, start), start).point.theta
    if loops_at(objective, damped, steps).steps_to_scale(math.e) > slowest / 3:
        return None
    status = (
        "not converged: the lowest cost lies on the edge of stability, in a mode that no start "
        f"excites. This policy is kept strictly inside it; {MORE_STARTS}"
    )
    return Verdict(damped, settle(objective, damped).steps, False, status)
