"""Each plant's part of a problem's cost, even when another's is infinite."""

from __future__ import annotations

import numpy as np

from robustune.problem.problem import Problem
from robustune.problem.settling import Ending, loops_at, settle
from robustune.requirements.requirement import chosen


def plant_costs(problem: Problem, theta: np.ndarray) -> np.ndarray:
    """Its weighted share of the sum, or its worst weighted run."""
    if integrator := problem._route.integrator:
        return integrator.accurate(lambda: (_shares(problem, theta),), theta)[0]
    return _shares(problem, theta)


def _shares(problem: Problem, theta: np.ndarray) -> np.ndarray:
    route = problem._route
    objective, steps = route.objective, route.steps
    if route.quadratics:
        if route.is_summed:
            return route.quadratics.each(theta)[0]
        return route.shares.at(theta, 0)[0].max(axis=1)
    if route.averages:
        objective, _, steps = route.summing(theta)
        if not steps:
            slowest = loops_at(objective, theta, 4096).radii.argmax()
            return _without(problem, theta, int(slowest))
    if steps is None:
        if (outcome := settle(objective, theta)).ending is not Ending.SETTLED:
            return _without(problem, theta, outcome.plant)
        steps = outcome.steps
    runs = objective.rollouts(theta, steps).costs
    runs = np.where(np.isfinite(runs), objective.weights * np.nan_to_num(runs), np.inf)
    runs = route.shares.pooled(runs)
    return runs.sum(axis=1) if route.is_summed else runs.max(axis=1)


def _without(problem: Problem, theta: np.ndarray, culprit: int) -> np.ndarray:
    """Infinite for each plant that never settles, and the others' own."""
    objective, costs = problem._route.calm, np.full(len(problem.plants), np.inf)
    kept = np.arange(len(costs)) != culprit
    if objective.discount == 1:
        kept &= loops_at(objective, theta, 4096).stable
    if objective.weights[kept].any():
        rows = np.flatnonzero(kept)
        cost, penalties = problem._given["cost"], [x for x in problem.constraints if x.penalty]
        masks = [chosen(x.plants, problem.plants, "plants", "plant")[rows] for x in penalties]
        others = problem.but(
            plants=[problem.plants[i] for i in rows],
            cost=[cost[i] for i in rows] if isinstance(cost, list | tuple) else cost,
            weights=objective.weights[rows],
            requirements=None,
            constraints=[
                x._on(np.flatnonzero(on))
                for x, on in zip(penalties, masks, strict=True)
                if on.any()
            ],
        )
        costs[rows] = plant_costs(others, theta)
    return costs
