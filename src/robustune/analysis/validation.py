"""A policy judged against a problem, on its own plants or on others."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from robustune.plants import Plant
from robustune.policies import Policy
from robustune.problem import Problem
from robustune.problem.judging.report import Report


def validate(
    problem: Problem, policy: Policy | None = None, *, plants: Plant | Iterable[Plant] | None = None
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


def posed(problem: Problem, policy: Any, plants: Plant | Iterable[Plant] | None) -> Problem:
    """The problem with this policy, or a result's, on these plants."""
    if not isinstance(problem, Problem):
        raise TypeError(
            f"The first argument must be a Problem, but it is a {type(problem).__name__}."
        )
    changes = (
        {}
        if policy is None
        else {
            "policy": getattr(policy, "policy", policy) if hasattr(policy, "converged") else policy
        }
    )
    if plants is not None:
        others = tuple(plants) if isinstance(plants, Iterable) else (plants,)
        changes |= {"plants": others, "weights": None}
        changes |= {
            k: _carried(getattr(problem, k), others) for k in ("requirements", "constraints")
        }
        if any(isinstance(problem._given[k], list | tuple) for k in ("cost", "terminal")):
            changes |= {"cost": None, "terminal": None, "noise": None}
    return problem.but(**changes) if changes else problem


def _carried(requirements: Sequence[Any], plants: Sequence[Plant]) -> list[Any]:
    known = {*plants, *(getattr(plant, "name", None) for plant in plants)}
    kept = ((own, own.plants and [x for x in own.plants if x in known]) for own in requirements)
    return [own._on(chosen) for own, chosen in kept if chosen != []]
