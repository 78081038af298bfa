"""A policy judged against a problem, on its own plants or on others."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable

import numpy as np

from robustune.analysis.posing import PolicyLike, posed
from robustune.plants import Plant
from robustune.problem import Problem
from robustune.problem.apportioning import plant_costs
from robustune.problem.judging.judge import Rest
from robustune.problem.judging.report import Report


def validate(
    problem: Problem,
    policy: PolicyLike | None = None,
    *,
    plants: Plant | Iterable[Plant] | None = None,
) -> Report:
    """Stability, every requirement and constraint, and the cost, plant by plant.

    The policy is the problem's own unless one is given. On other `plants`, weights and costs given
    plant by plant are left out, and a requirement that chooses its plants applies only to those that
    it names.
    """
    problem = posed(problem, policy, plants)
    with np.errstate(all="ignore"):
        return reported(problem, problem._judge.rest(problem.theta))


def reported(problem: Problem, rest: Rest) -> Report:
    """The judge's report on these loops, with each plant's cost."""
    costs = plant_costs(problem, rest.theta) if problem.has_cost else None
    return dataclasses.replace(problem._judge.report(rest), costs=costs)
