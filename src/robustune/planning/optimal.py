"""`ddp`: the best inputs over time, by differential dynamic programming."""

from __future__ import annotations

import math
import weakref
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from robustune.describing import inputs
from robustune.linear.design import on_outputs
from robustune.planning.choices import Choices
from robustune.planning.fleet import input_limits, within_reach
from robustune.planning.result import Planned
from robustune.planning.solver import STATUS, Stop
from robustune.planning.trajectories import Outcome, Trajectories
from robustune.planning.watch import Watch
from robustune.policies import Sequence
from robustune.policies.policy import Limits
from robustune.problem import Problem
from robustune.requirements.constraints import Path
from robustune.tuning.result import UNBOUNDED, Iteration

_MOST_ITERATIONS = 100_000  # the history is laid out beforehand
_TOO_LARGE = float(Stop.OVERFLOW), float(Stop.UNDEFINED)
_KINKED = "; the cost or a plant may have a kink there: give a saturation as `limits`, or use tune"
_FRAGILE = (
    "; but the plant is so unstable that rounding errors take the policy off its trajectory: it needs "
    "feedback, such as result.feedback"
)
_PROGRAMS: weakref.WeakKeyDictionary[Problem, dict[Any, Trajectories]] = weakref.WeakKeyDictionary()


def ddp(
    problem: Problem,
    *,
    method: str = "ddp",
    limits: tuple[ArrayLike | None, ArrayLike | None] | None = None,
    guess: Any = None,
    tolerance: float = 1e-12,
    max_iterations: int = 500,
) -> Planned:
    """Minimise the cost over a policy that has its own parameters for each step.

    Args:
        problem: With a duration, and a `Sequence` or a time-indexed affine policy to begin from.
        method: "ddp" uses the second derivatives of the dynamics, and "ilqr" leaves them out.
        limits: `(low, high)` on the input.
        guess: Nominal states to begin near, with shape `(steps + 1, nx)`, or
            `(plants, starts, steps + 1, nx)`. They need not obey the dynamics. A simulation serves too.
        tolerance: It has converged when a step could gain no more than this share of the cost.
        max_iterations: The most steps to take. It never takes more than 100,000.
    """
    if not isinstance(problem, Problem):
        raise TypeError(f"ddp needs a Problem, but got a {type(problem).__name__}.")
    if method not in ("ddp", "ilqr"):
        raise ValueError(f"method is {method!r}, but it must be 'ddp' or 'ilqr'.")
    inputs.require_64_bits()
    _require_plannable(problem)
    if not (type(tolerance) is float and 0 < tolerance < 1):  # a short solve feels the full check
        tolerance = inputs.number(tolerance, "tolerance", positive=True)
    budget = min(inputs.count(max_iterations, "max_iterations", 1), _MOST_ITERATIONS)
    clips = input_limits(limits, problem.plants[0].nu)
    remembered = 1 << max(budget + 1, 511).bit_length()

    def solved(limits: Limits | None, guess: Any) -> Planned:
        program = _program(problem, method == "ddp", limits, remembered, guess is not None)
        guesses = [] if guess is None else _spread(program, guess)
        found = program.run(tolerance, budget, program.choices.first, *guesses, steps=budget)
        if found.figures[0] in _TOO_LARGE and found.figures[1] == 1 and guess is None:
            held = _at_the_starts(program, problem)  # feedback may keep what overflows without it
            return (
                _result(problem, program, found, method) if held is None else solved(limits, held)
            )
        return _result(problem, program, found, method)

    reach = _saturation(problem, clips)
    result = solved(reach or clips, guess)
    return solved(clips, guess) if reach and _gains_past(problem, result, reach, clips) else result


def _saturation(problem: Problem, limits: Limits | None) -> Limits | None:
    """The limits within the plants' reach, where nothing else restricts a `Sequence`."""
    if not isinstance(problem.policy, Sequence) or problem.constraints:
        return None
    reach, own = within_reach(problem._route.objective.wiring, limits), problem._parameters
    if reach is None or np.isfinite([own.low, own.high]).any() or own.frozen[0] is not None:
        return None
    return reach


def _gains_past(problem: Problem, result: Planned, reach: Limits, limits: Limits | None) -> bool:
    """Whether the cost itself rewards commanding more than the plants can give."""
    u = result.policy.u
    outward = (u >= reach.high) * 1.0 - (u <= reach.low)
    beyond = u + 1e-9 * (1 + abs(u)) * outward
    beyond = beyond if limits is None else np.clip(beyond, *limits)
    if (beyond == u).all():
        return False
    slopes = problem._route.objective.gradient(beyond.ravel(), problem.steps or 0)[1]
    return bool((slopes * (beyond - u).ravel() < 0).any())


def _program(
    problem: Problem, exact: bool, limits: Limits | None, remembered: int, guessed: bool
) -> Trajectories:
    known = _PROGRAMS.setdefault(problem, {})
    key = exact, limits and tuple(side.tobytes() for side in limits), remembered, guessed
    if key in known:
        return known[key]
    objective, steps = problem._route.objective, problem.steps or 0
    wiring = objective.wiring
    choices = Choices(wiring, steps, objective.weights.size == 1, limits)
    given = problem.constraints
    hard = {f"constraints[{i}]": rule for i, rule in enumerate(given) if rule.penalty is None}
    if limits and not choices.is_direct:
        hard["limits"] = Path(lambda s: s.u, low=limits.low, high=limits.high)
    watch = Watch(wiring, hard, objective.cases.total)
    if any(batch.sees_params for batch in watch.fleet.wiring.batches):
        raise ValueError(
            "The cost or a constraint reads the policy's parameters, which links all steps at once, so "
            "ddp cannot take them one at a time. Use s.u instead, or use tune."
        )
    scenarios = problem.scenarios or range(objective.cases.total)
    ranges = watch.ranges(problem.plants, scenarios, steps, from_start=True)
    known[key] = Trajectories(objective, choices, watch, ranges, exact, guessed, remembered)
    return known[key]


def _require_plannable(problem: Problem) -> None:
    if problem.requirements:
        raise ValueError(
            "ddp cannot meet `requirements`. Write them as constraints.Path or Terminal, or use tune."
        )
    if problem.combine != "sum":
        raise ValueError(
            f"ddp minimises the sum over plants, but the problem has combine={problem.combine!r}. "
            "Use tune."
        )
    if problem._route.objective is not problem._route.calm:
        raise ValueError("ddp plans without noise. Use tune, or problem.but(noise=None).")
    if not problem.plants[0].dt:
        raise ValueError(
            "ddp plans step by step, but the plants are continuous. Use plant.sampled(dt)."
        )
    problem._route.objective.wiring.require_no_events("ddp")
    if not problem.has_cost:
        raise ValueError("ddp needs a cost to minimise. Give the problem one, such as the effort.")
    if problem.steps is None:
        raise ValueError("ddp plans over a finite time. Give the problem a `duration`.")


def _spread(program: Trajectories, guess: Any) -> list[np.ndarray]:
    """For each batch, shape (steps + 1, trajectories, nx)."""
    given, wiring = inputs.array(getattr(guess, "x", guess), "guess"), program.fleet.wiring
    given = given[:, None] if given.ndim == 1 else given
    guesses = []
    for batch in wiring.batches:
        one = program.steps + 1, batch.example.model.core.start_size
        whole = len(wiring.names), program.fleet.copies, *one
        if given.shape not in (one, whole):
            raise ValueError(
                f"guess has shape {given.shape}, but it needs a nominal state for each of the "
                f"{program.steps} steps and one for the end: shape {one}, or {whole} with one for "
                f"each plant and start.{' Try its transpose.' * (given.shape == one[::-1])}"
            )
        own = np.broadcast_to(given, whole)[batch.places]
        guesses.append(own.reshape(-1, *one).swapaxes(0, 1))
    return guesses


def _at_the_starts(program: Trajectories, problem: Problem) -> np.ndarray | None:
    """The guess that each trajectory stays where it begins, if the plants' starts are alike."""
    x0 = problem._route.objective.cases.x0
    if not x0.size:
        return None
    return np.tile(x0[:, None], (len(problem.plants), 1, program.steps + 1, 1))


def _result(problem: Problem, program: Trajectories, found: Outcome, method: str) -> Planned:
    wiring, costs = program.fleet.wiring, found.figures[3:]
    stop = Stop(int(found.figures[0]))
    history = found.history[1 + program.guessed : int(found.figures[1])].tolist()
    if not program.lone:
        costs = costs.reshape(-1, program.fleet.copies).sum(axis=1)[program.fleet.ranks]
    cost, status = math.fsum(costs.tolist()), STATUS[stop]
    judged: dict[str, Any] = {}
    if program.ranges:
        missed = program.watch.missed(program.ranges, found.watched, found.scale)
        each = program.watch.by_constraint(found.multipliers)
        given = tuple(each.get(f"constraints[{i}]") for i in range(len(problem.constraints)))
        judged = {"met": not missed and math.isfinite(cost), "multipliers": given}
        status += f"; {missed}" * bool(missed and math.isfinite(cost))
    if stop is not Stop.MINIMUM:
        status += _KINKED * (stop is Stop.STALLED and not all(b.is_smooth for b in wiring.batches))
        status += UNBOUNDED * (cost < 0)
    sound = stop not in (Stop.OVERFLOW, Stop.UNDEFINED)
    status += _FRAGILE * bool(sound and found.figures[2] and not program.choices.takes_gains)
    gains, K, errors = found.gains if sound else None, None, None
    if program.choices.takes_gains and gains is not None:
        _, ny, nu = wiring.ports
        y, r = np.hsplit(found.records[0][:-1, 0, -2 * ny - nu : -nu], 2)
        K, errors = on_outputs(gains, found.observation), y - r
    return Planned(
        policy=program.choices.policy_with(found.v, K, errors),
        cost=cost,
        converged=stop is Stop.MINIMUM,
        stable=None,
        status=status,
        history=tuple([Iteration(value, program.steps) for value in history]),
        method=method,
        plant_costs=costs,
        plant_stable=None,
        plant_growth=None,
        gains=gains,
        _records=[(b.places, rows) for b, rows in zip(wiring.batches, found.records, strict=True)],
        _observation=found.observation,
        _ports=wiring.ports,
        **judged,
    )
