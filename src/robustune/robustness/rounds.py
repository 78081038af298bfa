"""Tuning in rounds: find what hurts the policy most, add it to the problem, and tune again (§18)."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable
from dataclasses import dataclass, fields
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from robustune.analysis.posing import posed
from robustune.describing import inputs
from robustune.describing.inputs import counted
from robustune.plants.families import Source
from robustune.policies import Policy
from robustune.problem import Problem
from robustune.requirements.requirement import chosen
from robustune.robustness.box import Box
from robustune.robustness.disturbance import Contest
from robustune.robustness.worst import Trial, typical_weights
from robustune.tuning import tune
from robustune.tuning.result import Result


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Hardened(Result):
    """The last round's result. It has `converged` only if the opponent then found nothing worse."""

    problem: Problem  #: with what was added, and the tuned policy
    added: tuple[Any, ...]  #: each added plant's parameters, or each `Opponent`
    rounds: int


def tune_over(
    problem: Problem,
    source: Source,
    /,
    *,
    tolerance: float = 1e-3,
    max_rounds: int = 20,
    samples: int = 32,
    seed: int = 0,
    log: str | Iterable[str] = (),
    **ranges: tuple[float, float],
) -> Hardened:
    """Tune, add the worst plants of a box, and repeat until the box holds none worse than the problem's.

    A plant is worse if its loop is unstable or fails a hard requirement; or if its cost, or a soft
    requirement's figure, passes that of every plant so far by the share `tolerance`. The other
    arguments are those of `worst_plant`.
    """
    Trial(problem := posed(problem, None, None))  # which checks it
    box, tolerance = Box(source, ranges, log), inputs.number(tolerance, "tolerance", positive=True)

    def opposed(problem: Problem, number: int) -> tuple[Problem, list[Any]]:
        trial = Trial(problem)
        points, scores, _ = trial.search(box, samples, seed + number)
        own = trial.figures(problem.plants).max(axis=0)
        soft = ~trial.hard & (np.arange(len(own)) < len(own) - 1)
        # Only the worst soft figure is minimised, and beside a cost only until it is met.
        level = own[soft].max(initial=-1e9)
        if problem.has_cost and level <= 0:
            bars = trial.limits.copy()
        else:
            bars = np.where(soft, level + tolerance * (1 + abs(level)), trial.limits)
        bars[-1] = own[-1] + tolerance * abs(own[-1]) if np.isfinite(own[-1]) else np.inf
        bars[0] = bars[0] if own[0] <= bars[0] else own[0] + tolerance * abs(own[0] - trial.edge)
        worse = [i for i in trial.by_gravity(scores) if scores[i] > bars[i]]
        # An unstable loop's other figures mean nothing.
        worse = [0] if worse[:1] == [0] else worse
        new = np.array(list(dict.fromkeys(map(tuple, points[worse]))))
        if not worse:
            return problem, []
        weights = np.vstack([_weights(problem), *[typical_weights(problem)] * len(new)])
        plants = [*problem.plants, *box.plants(new)]
        grown = problem.but(plants=plants, weights=weights, **_pinned(problem))
        return grown, [box.named(point) for point in new]

    return _in_rounds(problem, opposed, max_rounds, "plant", seed=seed)


def tune_against(
    problem: Problem,
    *,
    bound: ArrayLike,
    opponent: Policy | None = None,
    effort: float = 0,
    tolerance: float = 1e-3,
    max_rounds: int = 20,
    restarts: int = 4,
    seed: int = 0,
) -> Hardened:
    """Tune, add the runs under the worst disturbance, and repeat until none costs more than an earlier one.

    Requirements and constraints stay on the problem's own plants and scenarios. The arguments are
    those of `worst_disturbance` and `tune_over`.
    """
    contest = Contest(first := posed(problem, None, None), bound, opponent, effort)
    tolerance = inputs.number(tolerance, "tolerance", positive=True)
    grows = "scenarios" if contest.is_sequence else "plants"
    runs = list(contest.scenarios() if contest.is_sequence else first.plants)
    earlier: list[np.ndarray] = []

    def opposed(problem: Problem, number: int) -> tuple[Problem, list[Any]]:
        theta = problem.theta
        p = contest.best(theta, earlier[-4:], restarts, seed + number)
        found = contest.outcome(theta, p, rests=True)
        known = max([found.unopposed, *(contest.at(theta, old)[0] for old in earlier)])
        if not found.cost > known + tolerance * abs(known):
            return problem, []
        earlier.append(p)
        runs.extend(getattr(found, grows))
        copies, changes = 1 + len(earlier), _pinned(first, grows)
        weights = np.tile(_weights(first), (1, copies) if contest.is_sequence else (copies, 1))
        for name in () if contest.is_sequence else ("cost", "terminal"):
            if isinstance(each := first._given[name], list | tuple):
                changes[name] = [*each] * copies
        return problem.but(**{grows: runs}, weights=weights, **changes), [found]

    # A feedback opponent has blind spots, and a local search can get stuck hiding in one.
    options = {"seed": seed, "restarts": None if contest.is_sequence else 2}
    return _in_rounds(first, opposed, max_rounds, "opponent", **options)


def _in_rounds(
    problem: Problem,
    opposed: Callable[[Problem, int], tuple[Problem, list[Any]]],
    max_rounds: int,
    noun: str,
    **options: Any,
) -> Hardened:
    added: list[Any] = []
    for number in range(1, inputs.count(max_rounds, "max_rounds", 1) + 1):
        result = tune(problem, **options)
        problem, new = problem.but(policy=result.policy), None
        if result.met is False or result.cost == np.inf or result.status.startswith("interrupted"):
            break
        try:
            grown, new = opposed(problem, number)
        except KeyboardInterrupt:
            break
        if not new or number == max_rounds:
            break
        problem, added = grown, added + new
    ending = f"a worse {noun} remains: raise max_rounds" if new else f"no worse {noun} was found"
    ending = f"the search for a worse {noun} did not finish" if new is None else ending
    kept = {field.name: getattr(result, field.name) for field in fields(Result)}
    kept["status"] = f"{result.status}. After {counted(number, 'round')}, {ending}"
    if new != []:
        kept["status"] = f"not converged over all {noun}s. The last round: {kept['status']}"
        kept["converged"] = False
    return Hardened(**kept, problem=problem, added=tuple(added), rounds=number)


def _weights(problem: Problem) -> np.ndarray:
    given = problem._given["weights"]
    return np.tile(typical_weights(problem), (len(problem.plants), 1)) if given is None else given


def _pinned(problem: Problem, closed: str | None = None) -> dict[str, Any]:
    """The demands, with their choices as numbers that hold when more plants or scenarios follow.

    A demand that applies to all will apply to the new ones too, except along the axis `closed`.
    """
    among = {"plants": problem.plants, "scenarios": problem.scenarios or problem._given["starts"]}

    responses = problem._judge.responses if closed == "scenarios" else None
    timed = zip(responses.demands, responses.rows, strict=True) if responses else ()
    suited = {d.requirement: np.unique(rows % len(among["scenarios"])) for d, rows in timed}

    def pinned(demand: Any) -> Any:
        other = copy.copy(demand)
        for axis, things in among.items():
            given = getattr(demand, axis)
            if given is not None or (axis == closed and not getattr(demand, "penalty", None)):
                mask = chosen(given, things, axis, axis[:-1])
                numbers = np.flatnonzero(mask)
                numbers = suited.get(demand, numbers) if axis == "scenarios" else numbers
                other._set(axis, tuple(numbers.tolist()))
        return other

    return {k: [*map(pinned, getattr(problem, k))] for k in ("requirements", "constraints")}
