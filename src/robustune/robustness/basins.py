"""`basin`: the starts from which a policy works, whatever its model's errors do (§22).

The paper's opponent looks for the farthest start that can succeed, which gives an outer bound. This
one looks for the nearest start that can fail.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from robustune.analysis.posing import PolicyLike, policy_of, wired
from robustune.analysis.stability import resting
from robustune.describing import inputs
from robustune.plants import Plant
from robustune.policies import Policy
from robustune.problem import Scenario, arguments
from robustune.problem.scenario import nominal_state, starts_of
from robustune.problem.wiring import require_sampled
from robustune.robustness import goals
from robustune.robustness.box import require_ranges, sobol
from robustune.robustness.cover import covered, survey
from robustune.robustness.errors import Errors
from robustune.robustness.estimate import Basin, Section
from robustune.robustness.flow import Flow
from robustune.robustness.game import Game, Judge
from robustune.robustness.orbits import running
from robustune.robustness.ranges import stable_range
from robustune.robustness.runs import Target
from robustune.robustness.shapes import Cells, Ellipsoids
from robustune.robustness.tabulated import axes_of, tabulated
from robustune.tuning.progress import Progress

_MOST_STEPS, _LONGER, _FAR = 200_000, 8, 1e3


class _Empty(Exception):
    """The goal, and why no start can succeed."""


def basin(
    plant: Plant | Iterable[Plant],
    policy: PolicyLike,
    *,
    at: ArrayLike | None = None,
    scenario: Scenario | None = None,
    start: ArrayLike | None = None,
    duration: float | None = None,
    target: ArrayLike | None = None,
    error: Any = None,
    disturbance: Any = None,
    within: tuple[ArrayLike, ArrayLike] | None = None,
    grid: Any = None,
    sections: int = 8,
    max_pieces: int | None = None,
    samples: int | None = None,
    seed: int = 0,
    backend: str = "auto",
    progress: bool = True,
    **ranges: Any,
) -> Basin:
    """An inner estimate of the nominal states from which the loop reaches its goal.

    Args:
        plant: One, or a list on all of which it must.
        at, scenario: Choose the goal, as in `stability`.
        start: Makes it the basin of the trajectory from here, which needs `duration` and `target`.
        target: How far the state may end from the goal or the trajectory's end after `duration`:
            half-widths, or a matrix M for e'Me ≤ 1. Without it, the loop must converge.
        error: Bounds what is added to the nominal state on each step: half-widths, a matrix E for
            E v with |v| ≤ 1, or a function of the state that returns either.
        disturbance: The same for the plant's `w`.
        ranges: `name=(low, high)` for one of the plant's params, or a function of the state for that.
        within: `(low, high)`, the states to look at. By default, rays from the goal find them.
        grid: An array of points for each state, to use dynamic programming in place of ellipsoids.
        sections: At how many times a trajectory may be joined.
        max_pieces: The most ellipsoids: 256, or 64 with errors.
        samples: In each check for voids and islands: 4,096, or 1,024 with errors.
        seed, progress: As in `tune`.
    """
    require_ranges("basin", ranges)
    plants, policy = _listed(plant), policy_of(policy)
    rng = np.random.default_rng(inputs.count(seed, "seed", 0))
    sections = inputs.count(sections, "sections", 1)
    usual = 64 if ranges or error is not None or disturbance is not None else 256
    pieces = inputs.count(usual if max_pieces is None else max_pieces, "max_pieces", 1)
    samples = inputs.count(16 * usual if samples is None else samples, "samples", 16)
    if start is not None and at is not None:
        raise ValueError("`at` chooses a goal and `start` a trajectory, so give only one of them.")
    errors = partial(Errors, error=error, disturbance=disturbance, ranges=ranges)
    pose, place = (_to_goal, at) if start is None else (_along, start)
    try:
        games = [
            pose(p, policy, place, scenario, duration, target, errors, backend) for p in plants
        ]
    except _Empty as empty:
        return Basin.empty(*empty.args)
    path, dt = games[0].nominal.x, plants[0].dt
    if {p.dt for p in plants} != {dt} or {game.states for game in games} != {path.shape[1]}:
        raise ValueError("The plants must have one dt, and nominal states of one size.")
    axes = None if grid is None else _grid(grid, games, within)
    limits = np.array([axis[[0, -1]] for axis in axes]).T if axes else _limits(within, path)
    for game in games:
        if target is not None:
            game.target = games[0].target
        elif not goals.fit(game, game.capacity // _LONGER, rng, axes and _cell(axes, path[0])):
            return Basin.empty(path, "no neighbourhood of the goal withstands the errors")

    is_open, shape = within is None and not axes, np.diag(np.ptp(limits, axis=0) / 2)
    with Progress(progress) as line:
        judge = Judge(games, 0, limits, rng, line.show)
        found = survey(judge, path[0], shape) if duration is None or not axes else None
        while found and duration is None and _gains_by_waiting(judge, found.failures):
            found = survey(judge, path[0], found.axes)
        first: Cells | Ellipsoids
        if axes:
            first, voids = tabulated(judge, axes, samples)
            even = limits[0] + sobol(len(axes), samples, seed) * np.ptp(limits, axis=0)
            good = even[~judge.fails(even)]
        else:
            assert found
            judge.limits = _around(path[0], found.ends, limits) if is_open else limits
            patience = 2 if duration is None and target is None else 1
            first, voids, good = covered(judge, path[0], found, samples, pieces, patience)
        sets, steps = [Section(None if start is None else 0.0, first)], games[0].steps
        for k in sorted(
            {i * steps // sections for i in range(sections * (start is not None))} - {0}
        ):
            rays = survey(later := Judge(games, k, limits, rng, line.show), path[k], shape)
            later.limits = _around(path[k], rays.ends, limits) if is_open else limits
            sets.append(
                Section(k * dt, covered(later, path[k], rays, samples // 4, -(-pieces // 8))[0])
            )
    held = first.contains(good)
    remark = "" if len(first) else "It is empty: no start was safe with room to spare."
    if is_open and len(good) == samples:
        remark = "No start failed, as far as it looked: give `within` to look further."
    evidence = voids, good[~held], float(held.mean()) if len(good) else np.nan, judge.tried
    return Basin(tuple(sets), path, steps * dt, _extent(games[0]), *evidence, remark)


def _listed(plant: Any) -> list[Plant]:
    if callable(plant):
        raise TypeError(
            "basin differentiates by a plant's params, so it needs a Plant and not a function. For "
            "other differences give a list, such as families.corners(function, ...)."
        )
    plants = list(plant) if isinstance(plant, Iterable) else [plant]
    require_sampled(arguments.plants(plants) if isinstance(plant, Iterable) else {"plant": plant})
    return plants


def _to_goal(
    plant: Plant,
    policy: Policy,
    at: Any,
    scenario: Any,
    duration: Any,
    target: Any,
    errors_of: Any,
    backend: str,
) -> Game:
    near = None if at is None else nominal_state(at, "at")
    if not (wiring := wired(plant, policy, near, backend)).time_invariant:
        raise ValueError(
            "The plant or the policy depends on time, so there is no goal to rest at. Give the "
            "`start`, `duration` and `target` of a trajectory."
        )
    held, rest = resting(wiring, near, scenario)
    flow, errors = Flow(wiring, held), errors_of(plant, wiring.models[0].core)
    nominal = flow.path(0, rest.z[0])
    steps = None if duration is None else inputs.steps(duration, plant.dt)
    if steps and target is not None:
        return Game(flow, nominal, errors, _target(target, nominal.x[0]), _bounded(steps), steps)
    if not rest.stable[0]:
        raise _Empty(
            nominal.x, f"the goal is not stable, with spectral radius {rest.growth[0]:.6g}"
        )
    if errors.ranges:
        box: Any = {name: np.sort(limits(nominal.x[0])) for name, limits in errors.ranges.items()}
        middle = {name: pair.mean() for name, pair in box.items()}
        room = stable_range(
            plant,
            policy,
            nominal=middle,
            at=nominal.x[0],
            scenario=scenario,
            backend=backend,
            **box,
        )
        if room.share < 1:
            values = ", ".join(f"{k}={x:.6g}" for k, x in (room.critical or middle).items())
            raise _Empty(nominal.x, f"the goal is not stable with {values}")
    usual = _bounded(max(goals.steps_to_decay(rest.growth[0], flow.size), steps or 0))
    aim = (
        Target(nominal.z[0], np.eye(flow.size), whole=True)
        if target is None
        else _target(target, nominal.x[0])
    )
    # Additive errors make the target large, so it is reached sooner.
    return Game(
        flow,
        nominal,
        errors,
        aim,
        steps or (-(-usual // 2) if errors.size else usual),
        _LONGER * usual,
    )


def _along(
    plant: Plant,
    policy: Policy,
    start: Any,
    scenario: Any,
    duration: Any,
    target: Any,
    errors_of: Any,
    backend: str,
) -> Game:
    if duration is None or target is None:
        raise ValueError(
            "With a `start` it is the basin of a trajectory, which needs a `duration`, and a `target`: "
            "how far from that trajectory's end a run may finish."
        )
    scenario = Scenario() if scenario is None else scenario
    if starts_of({"scenario": scenario}) is not None:
        raise ValueError(
            "Both `start` and the scenario give a start. Leave it out of the scenario."
        )
    scenario = dataclasses.replace(scenario, start=nominal_state(start, "start"))
    flow, steps = running(plant, policy, None, scenario, duration, backend)
    nominal = flow.path(_bounded(steps))
    if not np.isfinite(nominal.z).all():
        raise ValueError("The trajectory from `start` diverges, so it has no end to reach.")
    errors = errors_of(plant, flow.wiring.models[0].core)
    return Game(flow, nominal, errors, _target(target, nominal.x[-1]), steps, steps)


def _bounded(steps: int) -> int:
    if steps > _MOST_STEPS:
        raise ValueError(
            f"Each run would take {steps:,} steps; the limit is {_MOST_STEPS:,}. Give a shorter "
            "`duration` with a `target`, or sample more slowly."
        )
    return steps


def _target(given: Any, end: np.ndarray) -> Target:
    n, bound = len(end), inputs.array(given, "target", infinite=True)
    if bound.shape == (n, n) and n > 1:
        M = inputs.square(inputs.array(bound, "target"), "target", n, "")
        if not inputs.is_semidefinite(M):
            raise ValueError("target has a negative eigenvalue, so e'Me ≤ 1 is no ellipsoid.")
        levels, vectors = np.linalg.eigh(M)
        return Target(end, np.sqrt(levels.clip(0))[:, None] * vectors.T)
    if ((widths := inputs.vector(bound, "target", n, "state", infinite=True)) <= 0).any():
        raise ValueError(f"target is {widths}, but it holds half-widths, which must be above 0.")
    return Target(end, np.diag(1 / widths), is_box=True)


def _extent(game: Game) -> np.ndarray | None:
    """Of a fitted target, along each nominal state."""
    if not game.target.whole:
        return None
    axes = np.linalg.pinv(game.target.root)
    x = np.array([game.flow.path(0, game.target.centre + axis).x[0] for axis in axes.T])
    return np.linalg.norm(x - game.nominal.x, axis=0)


def _limits(within: Any, path: np.ndarray) -> np.ndarray:
    if within is None:
        return path[0] + np.outer([-1, 1], _FAR * (1 + abs(path).max(axis=0)))
    low, high = (
        inputs.vector(x, "within", path.shape[1], "state") for x in inputs.limits(within, "within")
    )
    if not ((low < high).all() and (low <= path[0]).all() and (path[0] <= high).all()):
        raise ValueError(
            f"within is from {low} to {high}, but it must be (low, high) around {path[0]}."
        )
    return np.array([low, high])


def _around(centre: np.ndarray, ends: np.ndarray, limits: np.ndarray) -> np.ndarray:
    """Twice as far as the rays got."""
    reach = 2 * abs(ends - centre).max(axis=0) if np.ptp(ends, axis=0).all() else 1 + abs(centre)
    return np.clip([centre - reach, centre + reach], *limits)


def _grid(grid: Any, games: list[Game], within: Any) -> tuple[np.ndarray, ...]:
    if within is not None:
        raise ValueError("A grid sets its own limits, so leave `within` out.")
    if any(game.flow.used.sum() != game.states for game in games):
        raise ValueError(
            "A grid must hold the loop's whole state, but a delay, a filter or the policy's memory adds "
            "to it. Leave `grid` out."
        )
    axes = axes_of(grid, games[0].states)
    _limits(tuple(zip(*(axis[[0, -1]] for axis in axes), strict=True)), games[0].nominal.x)
    return axes


def _cell(axes: Any, goal: np.ndarray) -> np.ndarray:
    return np.array(
        [np.diff(a)[np.searchsorted(a[1:-1], x)] for a, x in zip(axes, goal, strict=True)]
    )


def _gains_by_waiting(judge: Judge, failures: np.ndarray) -> bool:
    """Doubles the duration if starts well beyond the boundary are only slow."""
    games, centre = judge.games, judge.games[0].nominal.x[0]
    if any(4 * game.steps > min(game.capacity, _MOST_STEPS) for game in games):
        return False
    starts = centre + 1.05 * (failures[-256:] - centre)
    if not len(starts) and not judge.fails(centre[None])[0]:
        return False
    judge.wait(2)
    if not (gains := judge.fails(starts if len(starts) else centre[None]).mean() < 0.9):
        judge.wait(0.5)
    return bool(gains)
