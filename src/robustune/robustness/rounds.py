"""Tuning in rounds: find what hurts the policy most, add it to the problem, and tune again (§18)."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Callable, Iterable
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from robustune.analysis.posing import posed
from robustune.describing import inputs
from robustune.describing.files import Place
from robustune.describing.inputs import counted
from robustune.plants.families import Source
from robustune.policies import Policy
from robustune.problem import Problem
from robustune.requirements.requirement import chosen
from robustune.robustness.box import Box, spread
from robustune.robustness.disturbance import Contest
from robustune.robustness.worst import Trial, typical_weights
from robustune.tuning import tune
from robustune.tuning.checkpoints import Checkpoint
from robustune.tuning.progress import Progress
from robustune.tuning.result import Result


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Hardened(Result):
    """The last round's result. It has `converged` only if the opponent then found nothing worse."""

    problem: Problem  #: with what was added, and the tuned policy
    added: tuple[Any, ...]  #: each added plant's parameters, or each `Opponent`
    rounds: int


class _Adversary(NamedTuple):
    """Its finds are arrays, so that a checkpoint can hold them."""

    noun: str
    # From the tuned problem, the earlier finds, the round's number and a way to show progress.
    find: Callable[[Problem, list[Any], int, Callable[[str], None]], list[Any]]
    # The first problem with these finds added, and what users are shown of them.
    grow: Callable[[list[Any]], tuple[Problem, list[Any]]]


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
    progress: bool = True,
    checkpoint: Place | None = None,
    **ranges: tuple[float, float],
) -> Hardened:
    """Tune, add the worst plants of a box, and repeat until the box holds none worse than the problem's.

    A plant is worse if its loop is unstable or fails a hard requirement; or if its cost, or a soft
    requirement's figure, passes that of every plant so far by the share `tolerance`. `progress` and
    `checkpoint` are as in `tune`, and the other arguments as in `worst_plant`.
    """
    Trial(first := posed(problem))  # which checks it
    box = Box("tune_over", source, ranges, log)
    tolerance = inputs.number(tolerance, "tolerance", positive=True)
    spread(1, samples, seed)  # which checks them

    def find(problem: Problem, _: list[Any], number: int, show: Callable[[str], None]) -> list[Any]:
        bars = (trial := Trial(problem)).bars(tolerance)
        points, scores, _tried = trial.search(box, samples, seed + number, show, bars)
        worse = [i for i in trial.by_gravity(scores) if scores[i] > bars[i]]
        # An unstable loop's other figures mean nothing.
        return list(dict.fromkeys(map(tuple, points[[0] if worse[:1] == [0] else worse].tolist())))

    def grow(finds: list[Any]) -> tuple[Problem, list[Any]]:
        points = np.array(finds)
        weights = np.vstack([_weights(first), *[typical_weights(first)] * len(points)])
        plants = [*first.plants, *box.plants(points)]
        return first.but(plants=plants, weights=weights, **_pinned(first)), [
            *map(box.named, points)
        ]

    given = {"source": source, "ranges": (box.names, box.low, box.high), "log": box.logs}
    kept = Checkpoint(checkpoint, "tune_over", problem=first, **given)
    return _in_rounds(first, _Adversary("plant", find, grow), max_rounds, kept, progress, seed=seed)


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
    progress: bool = True,
    checkpoint: Place | None = None,
) -> Hardened:
    """Tune, add the runs under the worst disturbance, and repeat until none costs more than an earlier one.

    Requirements and constraints stay on the problem's own plants and scenarios. The arguments are
    those of `worst_disturbance` and `tune_over`.
    """
    contest = Contest(first := posed(problem), bound, opponent, effort, restarts)
    tolerance = inputs.number(tolerance, "tolerance", positive=True)
    grows = "scenarios" if contest.is_sequence else "plants"

    def find(problem: Problem, finds: list[Any], number: int, show: Any) -> list[Any]:
        theta, earlier = problem.theta, [p for _, p in finds]
        p = contest.best(theta, earlier[-4:], seed + number, show)
        known = max([contest.unopposed(theta), *(contest.at(theta, old)[0] for old in earlier)])
        return [(theta, p)] if contest.at(theta, p)[0] > known + tolerance * abs(known) else []

    def grow(finds: list[Any]) -> tuple[Problem, list[Any]]:
        found, copies = (
            [contest.outcome(theta, p, rests=True) for theta, p in finds],
            1 + len(finds),
        )
        runs = list(contest.scenarios() if contest.is_sequence else first.plants)
        runs += [run for each in found for run in getattr(each, grows)]
        weights = np.tile(_weights(first), (1, copies) if contest.is_sequence else (copies, 1))
        changes = _pinned(first, grows)
        for name in () if contest.is_sequence else ("cost", "terminal"):
            if isinstance(each := first._given[name], list | tuple):
                changes[name] = [*each] * copies
        return first.but(**{grows: runs}, weights=weights, **changes), found

    given = {"bound": contest.bound, "opponent": opponent, "effort": contest.effort}
    kept = Checkpoint(checkpoint, "tune_against", problem=first, **given)
    # A feedback opponent has blind spots, and a local search can get stuck hiding in one.
    options = {"seed": seed, "restarts": None if contest.is_sequence else 2}
    return _in_rounds(
        first, _Adversary("opponent", find, grow), max_rounds, kept, progress, **options
    )


def _in_rounds(
    first: Problem,
    adversary: _Adversary,
    max_rounds: int,
    kept: Checkpoint,
    progress: bool,
    **options: Any,
) -> Hardened:
    """A round's own tuning keeps a second checkpoint, until the first holds its result."""
    max_rounds, noun = inputs.count(max_rounds, "max_rounds", 1), adversary.noun
    finds, number = kept.saved.get("finds", []), kept.saved.get("round", 1)
    theta, inner = kept.saved.get("theta"), kept.path and Path(f"{kept.path}.round")
    while True:
        problem, added = adversary.grow(finds) if finds else (first, [])
        problem = problem if theta is None else problem.but(policy=first.policy_at(theta))
        result = tune(problem, progress=progress, checkpoint=inner, **options)
        problem, new = problem.but(policy=result.policy), None
        if result.status.startswith("interrupted"):
            break
        if inner:
            inner.unlink()
        kept.write(finds=finds, round=number, theta=(theta := problem.theta))
        if result.met is False or result.cost == np.inf:
            break
        with contextlib.suppress(KeyboardInterrupt), Progress(progress) as line:
            new = adversary.find(problem, finds, number, line.show)
        if not new or number >= max_rounds:
            break
        kept.write(finds=(finds := finds + new), round=(number := number + 1), theta=theta)
    ending = f"a worse {noun} remains: raise max_rounds" if new else f"no worse {noun} was found"
    ending = f"the search for a worse {noun} did not finish" if new is None else ending
    last = {field.name: getattr(result, field.name) for field in fields(Result)}
    last["status"] = f"{result.status}. After {counted(number, 'round')}, {ending}{kept.remark}"
    if new != []:
        last["status"] = f"not converged over all {noun}s. The last round: {last['status']}"
        last["converged"] = False
    return Hardened(**last, problem=problem, added=tuple(added), rounds=number)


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
