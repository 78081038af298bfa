"""A policy judged against a problem, on its own plants or on others."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable

import numpy as np

from robustune.analysis.posing import PolicyLike, posed
from robustune.plants import Plant
from robustune.problem import Problem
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
    judge, theta = problem._judge, problem._parameters.theta
    with np.errstate(all="ignore"):
        report = judge.report(judge.rest(theta))
        return dataclasses.replace(
            report, costs=problem._plant_costs(theta) if problem.has_cost else None
        )
