"""`tune`: the parameters that minimise a problem's cost."""

from __future__ import annotations

import math
import time

import numpy as np

from robustune.describing import inputs
from robustune.problem import Problem
from robustune.problem.objective import Objective
from robustune.problem.settling import Ending, Loops, instability, loops_at, settle
from robustune.tuning import methods
from robustune.tuning.finite import finite
from robustune.tuning.infinite import infinite
from robustune.tuning.result import Result
from robustune.tuning.run import OutOfIterations, Run, Verdict

_METHODS: dict[str, type[methods.Method]] = {
    "newton": methods.Newton,
    "quasi-newton": methods.QuasiNewton,
    "newton-cg": methods.NewtonCG,
    "gradient-descent": methods.GradientDescent,
}
_UNBOUNDED = "; the cost is negative and may have no lower limit: check the signs of its weights"


def tune(
    problem: Problem,
    *,
    method: str = "auto",
    tolerance: float = 1e-12,
    max_iterations: int | None = None,
    progress: bool = True,
) -> Result:
    """Minimise the problem's cost, beginning from its policy.

    Args:
        method: "newton", "quasi-newton", "newton-cg" or "gradient-descent". "auto" chooses by the
            number of parameters.
        tolerance: It has converged when Newton's method could gain no more than this share of the cost.
        max_iterations: 500 for the Newton methods by default, 5,000 for quasi-Newton and 20,000 for
            gradient descent.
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
    if method == "auto":
        method = (
            "newton"
            if objective.size <= 100
            else "quasi-newton"
            if objective.size <= 5000
            else "newton-cg"
        )
    if method not in _METHODS:
        raise ValueError(f"method is {method!r}, but it must be 'auto' or one of {list(_METHODS)}.")
    budget = _METHODS[method].most_iterations if max_iterations is None else max_iterations
    theta = np.clip(parameters.theta, parameters.low, parameters.high)
    tolerance = inputs.number(tolerance, "tolerance", positive=True)
    run = Run(
        _METHODS[method], theta, tolerance, inputs.count(budget, "max_iterations", 1), progress
    )

    check_seconds = math.inf
    try:
        with run, np.errstate(all="ignore"):
            check_seconds = _time_to_check(objective, theta, problem.steps)
            verdict = _plan(run, objective, theta, problem.steps)
            costs, loops = _evidence(objective, verdict)
    except KeyboardInterrupt:
        best = run.latest if run.best is None else run.best.theta
        steps = problem.steps or (run.best.steps if run.best else 0)
        verdict = Verdict(best, steps, False, "interrupted: this is the best policy so far")
        quick = check_seconds * max(steps / (problem.steps or 1024), 1) < 0.3
        costs, loops = (
            _evidence(objective, verdict) if quick else (np.full(len(problem.plants), np.nan), None)
        )
    cost = costs.sum() if run.best is None or not np.isnan(costs).any() else run.best.value
    return Result(
        policy=problem.policy_at(verdict.theta),
        cost=float(cost),
        converged=verdict.converged,
        stable=None if loops is None else bool(loops.stable.all()),
        status=verdict.status
        + _UNBOUNDED * bool(cost < 0 and not verdict.converged)
        + _on_stability(objective, loops, verdict, problem.steps),
        history=tuple(run.history),
        method=method,
        plant_costs=costs,
        plant_stable=None if loops is None else loops.stable,
        spectral_radii=None if loops is None else loops.radii,
    )


def _plan(run: Run, objective: Objective, theta: np.ndarray, steps: int | None) -> Verdict:
    try:
        return finite(run, objective, theta, steps) if steps else infinite(run, objective, theta)
    except OutOfIterations:
        if steps is None:
            outcome = settle(objective, run.latest)
            steps = outcome.steps if outcome.ending is Ending.SETTLED else 0
        return Verdict(run.latest, steps, False, "not converged: the iteration limit was reached")


def _evidence(objective: Objective, verdict: Verdict) -> tuple[np.ndarray, Loops | None]:
    """Each plant's cost and stability."""
    costs = np.full(len(objective.weights), math.inf)
    with np.errstate(all="ignore"):
        if verdict.steps:
            costs = (
                objective.weights * objective.rollouts(verdict.theta, verdict.steps).costs
            ).sum(axis=1)
    invariant = objective.wiring.time_invariant
    loops = loops_at(objective, verdict.theta, verdict.steps or 1024) if invariant else None
    return np.where(np.isfinite(costs), costs, math.inf), loops


def _time_to_check(objective: Objective, theta: np.ndarray, steps: int | None) -> float:
    """Seconds that the evidence takes once compiled, which says if Ctrl-C can wait for it."""
    _evidence(objective, Verdict(theta, 1, False, ""))
    begun = time.perf_counter()
    _evidence(objective, Verdict(theta, steps or 1024, False, ""))
    return time.perf_counter() - begun


def _on_stability(
    objective: Objective, loops: Loops | None, verdict: Verdict, steps: int | None
) -> str:
    if loops is None or loops.stable.all() or not verdict.steps:
        return ""
    worst, others = int(loops.radii.argmax()), int((~loops.stable).sum()) - 1
    plants = objective.wiring.names[worst] + f" and {others} more" * bool(others)
    if not verdict.converged or not 1 + 1e-7 < loops.radii[worst] < math.inf:
        return f"; but the loop on {plants} {instability(loops.radii[worst])}"
    if verdict.steps > loops.steps_to_scale(1e6) and objective.discount == 1:
        return f"; but the loop is unstable on {plants}. It may be a poor local minimum: try duration=None"
    cause = (
        "the discount hides it"
        if objective.discount < 1
        else "the duration is too short to show it, or no start excites it"
    )
    advice = "a discount nearer 1" if objective.discount < 1 else "duration=None"
    return f"; but the loop is unstable on {plants}: {cause}. Try {advice}"
