"""`tune`: the parameters that minimise a problem's cost."""

from __future__ import annotations

import numpy as np

from robustune.describing import inputs
from robustune.problem import Problem
from robustune.tuning.choice import chosen
from robustune.tuning.plans import ByLyapunov, ByRollouts, Evidence
from robustune.tuning.result import Result
from robustune.tuning.run import Run, Verdict

_UNBOUNDED = "; the cost is negative and may have no lower limit: check the signs of its weights"


def tune(
    problem: Problem,
    *,
    method: str = "auto",
    tolerance: float = 1e-12,
    max_iterations: int | None = None,
    restarts: int = 2,
    seed: int = 0,
    progress: bool = True,
) -> Result:
    """Minimise the problem's cost, beginning from its policy.

    Args:
        method: "newton", "quasi-newton", "newton-cg" or "gradient-descent". "auto" chooses by the
            number of parameters.
        tolerance: It has converged when Newton's method could gain no more than this share of the cost.
        max_iterations: 500 for the Newton methods by default, 5,000 for quasi-Newton and 20,000 for
            gradient descent.
        restarts: How many random starts a linear-quadratic problem tries after the given one. Each
            adds half as much again to the default `max_iterations`.
        seed: Of those starts.
        progress: Whether a run longer than a second shows its progress, in a terminal.

    Ctrl-C ends the run and returns the best policy so far.
    """
    if not isinstance(problem, Problem):
        raise TypeError(f"tune needs a Problem, but got a {type(problem).__name__}.")
    inputs.require_64_bits()
    objective, parameters = problem._objective, problem._parameters
    if not objective.size:
        raise ValueError(
            "Every parameter of the policy is fixed. Use policy.free(name) to tune one."
        )
    method, kind = chosen(method, objective)
    budget, restarts = kind.most_iterations, inputs.count(restarts, "restarts", 0)
    plan: ByRollouts | ByLyapunov = ByRollouts(objective, problem.steps)
    if problem._quadratics:
        plan, budget = (
            ByLyapunov(problem._quadratics, restarts, seed),
            budget + restarts * budget // 2,
        )
    budget = budget if max_iterations is None else inputs.count(max_iterations, "max_iterations", 1)
    theta = np.clip(parameters.theta, parameters.low, parameters.high)
    run = Run(
        kind,
        theta,
        inputs.number(tolerance, "tolerance", positive=True),
        budget,
        progress,
    )

    with np.errstate(all="ignore"):
        try:
            with run:
                verdict = plan.tuned(run, theta)
                evidence = plan.evidence(verdict)
        except KeyboardInterrupt:
            best, steps = (
                (run.best.theta, run.best.steps) if run.best else (run.latest, problem.steps or 0)
            )
            verdict = Verdict(best, steps, False, "interrupted: this is the best policy so far")
            unknown = Evidence(np.full(len(problem.plants), np.nan))
            evidence = plan.evidence(verdict) if plan.is_quick(verdict) else unknown
    cost = float(
        run.best.value if run.best and np.isnan(evidence.costs).any() else evidence.costs.sum()
    )
    return Result(
        policy=problem.policy_at(verdict.theta),
        cost=cost,
        converged=verdict.converged,
        stable=None if evidence.stable is None else bool(evidence.stable.all()),
        status=verdict.status + _UNBOUNDED * (cost < 0 and not verdict.converged) + evidence.remark,
        history=tuple(run.history),
        method=method,
        plant_costs=evidence.costs,
        plant_stable=evidence.stable,
        plant_growth=evidence.growth,
    )
