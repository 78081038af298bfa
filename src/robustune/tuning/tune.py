"""`tune`: the parameters that minimise a problem's cost."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from robustune.describing import inputs
from robustune.describing.files import Place
from robustune.plants.boxes import box_of, no_derivatives
from robustune.problem import Problem
from robustune.tuning.average import ByAverage
from robustune.tuning.checkpoints import Checkpoint
from robustune.tuning.choice import MOST_FOR_NEWTON, chosen
from robustune.tuning.continuous import ByIntegration
from robustune.tuning.derivatives import Derivatives
from robustune.tuning.factored import factored
from robustune.tuning.judged import ByGoals, ByMultipliers
from robustune.tuning.plans import ByLyapunov, ByRollouts, Evidence, Plan
from robustune.tuning.restarts import Restarted
from robustune.tuning.result import UNBOUNDED, Result
from robustune.tuning.run import Verdict
from robustune.tuning.simpler import Simpler
from robustune.tuning.subspaces import Subspace

_MOST_FOR_MINIMAX = 3000


def tune(
    problem: Problem,
    *,
    method: str = "auto",
    tolerance: float = 1e-12,
    max_iterations: int | None = None,
    restarts: int | None = None,
    l1: Any = 0,
    l2: Any = 0,
    subspace: Subspace | None = None,
    seed: int = 0,
    progress: bool = True,
    checkpoint: Place | None = None,
) -> Result:
    """Meet the problem's requirements and minimise its cost, beginning from its policy.

    Args:
        method: "newton", "quasi-newton", "newton-cg", "gradient-descent", or for local policies
            "block-newton" or "block-newton-cg". "auto" chooses by the parameters.
        tolerance: It has converged when Newton's method could gain no more than this share of the cost.
        max_iterations: 500 for the Newton methods by default, 5,000 for quasi-Newton and 20,000 for
            gradient descent. Four times that with constraints, and 20,000 with requirements.
        restarts: How many random starts follow the given one. A linear-quadratic problem tries 2, and
            each adds half as much again to the default `max_iterations`. One with requirements
            tries 2 as well, or up to 8 while a hard one fails. Others try none unless asked.
        l1: Adds `l1 |θ|` for each free parameter, which makes some exactly zero. It is a number, an
            array like `problem.theta`, or a dictionary by name. An infinite weight holds a zero.
        l2: Likewise adds `l2 θ²`.
        subspace: `simplify.Eigenvectors` or `simplify.PastSteps`, in place of a `method`.
        seed: Of the random starts.
        progress: Whether a run longer than a second shows its progress, in a terminal.
        checkpoint: A file that holds the best parameters so far. If it exists, tuning goes on from it.

    Ctrl-C ends the run and returns the best policy so far.
    """
    _check(problem, method)
    objective, parameters = problem._route.objective, problem._parameters
    if (tolerance := inputs.number(tolerance, "tolerance", positive=True)) >= 1:
        raise ValueError(f"tolerance is {tolerance:g}, but it is a share of the cost, below 1.")
    by_default = method == "auto" and subspace is None
    if by_default and problem._route.quadratics and objective.size > MOST_FOR_NEWTON:
        method = "newton-cg"
    method, kind = chosen(method, objective) if subspace is None else _confined(method, subspace)
    restarts = 0 if subspace and restarts is None else restarts
    restarts = None if restarts is None else inputs.count(restarts, "restarts", 0)
    seed = inputs.count(seed, "seed", 0)
    plan, budget = _planned(problem, kind.most_iterations, restarts, seed)
    budget = budget if max_iterations is None else inputs.count(max_iterations, "max_iterations", 1)
    kept = Checkpoint(checkpoint, "tune", problem=problem, l1=l1, l2=l2)
    theta = np.clip(kept.saved.get("theta", parameters.theta), parameters.low, parameters.high)
    run = Simpler(kind, theta, tolerance, budget, progress)
    run.prefer(problem, l1, l2)
    run.derivatives = Derivatives((8 if kind.order == 2 else 1) * by_default)
    run.state = dict(kept.saved)
    run.after_each = lambda: kept.write(**run.so_far) if kept.is_due else None

    with np.errstate(all="ignore"):
        try:
            with run:
                verdict = plan.tuned(run, theta)
                evidence = plan.evidence(verdict)
        except KeyboardInterrupt:
            best, steps = (
                run.so_far["theta"],
                run.best.steps if run.best else problem._route.steps or 0,
            )
            run.best = None if run.leader or run.incumbent else run.best
            verdict = Verdict(best, steps, False, "interrupted: this is the best policy so far")
            unknown = Evidence(np.full(len(problem.plants), np.nan))
            evidence = plan.evidence(verdict) if plan.is_quick(verdict) else unknown
    total = evidence.costs.max() if problem.combine == "worst" else evidence.costs.sum()
    cost = float(run.best.value if run.best and np.isnan(total) else total)
    remark = UNBOUNDED * (cost < 0 and not verdict.converged) + evidence.remark
    kept.write(**run.so_far | {"theta": verdict.theta})
    return Result(
        policy=problem.policy_at(verdict.theta),
        cost=cost,
        converged=verdict.converged,
        stable=None if evidence.stable is None else bool(evidence.stable.all()),
        status=verdict.status + remark + kept.remark + run.remark(verdict),
        history=tuple(run.history),
        method="minimax" if isinstance(plan, ByGoals) else method,
        plant_costs=evidence.costs,
        plant_stable=evidence.stable,
        plant_growth=evidence.growth,
        **(evidence.judged or {}),
    )


def _check(problem: Problem, method: str) -> None:
    if not isinstance(problem, Problem):
        raise TypeError(f"tune needs a Problem, but got a {type(problem).__name__}.")
    inputs.require_64_bits()
    for i, plant in enumerate(problem.plants):
        if box_of(plant):
            raise no_derivatives(f"plants[{i}]")
    if method in ("reinforce", "trpo", "ppo"):
        raise ValueError(f"method is {method!r}, which samples. Call learning.{method}(problem).")
    if method != "auto" and not problem.has_cost:
        raise ValueError(f"method is {method!r}, but the problem has no cost. Leave it out.")
    if not len(problem.theta):
        raise ValueError(
            "Every parameter of the policy is fixed. Use policy.free(name) to tune one."
        )


def _confined(method: str, subspace: Subspace) -> tuple[str, Any]:
    if not isinstance(subspace, Subspace):
        raise TypeError(
            f"subspace is {subspace!r}, but it must be simplify.Eigenvectors(n) or PastSteps(n)."
        )
    if method not in ("auto", "newton"):
        raise ValueError(f"method is {method!r}, but a subspace takes Newton steps. Leave it out.")
    return f"newton in {subspace}", subspace


def _planned(problem: Problem, budget: int, restarts: int | None, seed: int) -> tuple[Plan, int]:
    """With its usual number of iterations, from the method's own."""
    objective = problem._route.objective
    summed: Callable[[], Plan] = partial(_rolled_out, problem)
    if quadratics := problem._route.quadratics or factored(problem):
        tries = 2 if restarts is None else restarts
        summed, budget = partial(ByLyapunov, quadratics, tries, seed), budget + tries * budget // 2
    calm = (
        problem._route.steps and objective is problem._route.calm and not problem._route.integrator
    )
    if (
        problem.combine == "worst"
        or problem.requirements
        or (problem._demands and not (calm and problem.has_cost))
    ):
        if objective.size > _MOST_FOR_MINIMAX:
            raise ValueError(
                f"The policy has {objective.size:,} free parameters, but requirements and "
                f"combine='worst' allow {_MOST_FOR_MINIMAX:,}. Use a summed cost, with constraints."
            )
        return ByGoals(problem, summed() if problem.has_cost else None, restarts, seed), 20_000
    if problem._demands:
        summed, budget = partial(ByMultipliers, problem), 4 * budget
    if quadratics or not restarts:
        return summed(), budget
    return Restarted(summed, objective, restarts, seed), (1 + restarts) * budget


def _rolled_out(problem: Problem) -> Plan:
    if problem._route.averages:
        return ByAverage(problem._route.averages)
    return (ByIntegration if problem._route.integrator else ByRollouts)(
        problem._route.objective, problem._route.steps
    )
