"""How far a plant's parameters may stray before the goal is no longer stable (§21)."""

from __future__ import annotations

import inspect
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from robustune.algebra.lyapunov import MARGIN
from robustune.analysis.posing import PolicyLike, policy_of
from robustune.describing import inputs
from robustune.plants import Plant
from robustune.plants.families import Source
from robustune.policies import Policy
from robustune.problem import Scenario
from robustune.problem.equilibria import equilibria, idle_states, linearise_loop, rows
from robustune.problem.scenario import nominal_state
from robustune.problem.wiring import Wiring
from robustune.robustness.box import Box, Scores, Search, highest, spread, together

_TESTS = "spectral-radius", "singular-value"
_SECTIONS, _CUTS = 16, 5  # a boundary is found to 16⁻⁵ of its distance
_CLOSE, _MOST_TRIES = 1 - 1e-4, 30


@dataclass(frozen=True, eq=False)
class StableRange:
    """Everything here errs towards the nominal plant. If that fails the test, the rest is empty."""

    stable: bool  #: whether the nominal plant passes
    nominal: dict[str, float]
    figure: float  #: its spectral radius or largest singular value
    each: dict[str, tuple[float, float]]  #: with the other parameters nominal
    share: float  #: of the way from nominal to every side of the box, with all parameters straying
    joint: dict[str, tuple[float, float]]  #: that smaller box
    critical: dict[str, float] | None  #: a plant just outside it that fails; None if `share` is 1

    def __repr__(self) -> str:
        if not self.stable:
            return f"StableRange(the nominal plant fails, with {self.figure:.8g})"
        spans = [
            ", ".join(f"{k} {a:.6g} to {b:.6g}" for k, (a, b) in x.items())
            for x in (self.each, self.joint)
        ]
        if len(self.each) == 1:
            return f"StableRange({spans[0]})"
        return f"StableRange(one at a time: {spans[0]}; together, {self.share:.2%} of the box: {spans[1]})"


def stable_range(
    source: Source,
    policy: PolicyLike,
    /,
    *,
    nominal: Mapping[str, float] | None = None,
    test: str = "spectral-radius",
    at: ArrayLike | None = None,
    scenario: Scenario | None = None,
    samples: int = 32,
    seed: int = 0,
    log: str | Iterable[str] = (),
    backend: str = "auto",
    **ranges: tuple[float, float],
) -> StableRange:
    """The part of a box, around the nominal plant, in which the loop stays stable.

    `source`, `log` and the ranges are as in `families.samples`, and `at`, `scenario` and `backend` as
    in `stability`. A nominal value is the one in `nominal`, else the source's own or its default, else
    the middle of the range. `test="singular-value"` asks that every error shrink on every step.
    """
    if test not in _TESTS:
        raise ValueError(f"test is {test!r}, but it must be {' or '.join(map(repr, _TESTS))}.")
    box, near = (
        Box("stable_range", source, ranges, log),
        None if at is None else nominal_state(at, "at"),
    )
    centre = box.point(_nominal(box, {} if nominal is None else nominal))
    singular = test == "singular-value"
    scores = Scores(box, partial(_figures, policy_of(policy), near, scenario, singular, backend))
    [(beyond, figure)], size = scores(centre[None]), len(centre)
    if beyond >= 0:
        return StableRange(False, box.named(centre), float(figure), {}, 0.0, {}, None)

    line, axes = spread(1, samples, seed), np.eye(size)
    sides = [(side - centre) * axis for axis in axes for side in (0, 1)]
    searches = [_room(centre, np.minimum(way, 0), np.maximum(way, 0), line) for way in sides]
    if size > 1:
        searches.append(_room(centre, -centre, 1 - centre, spread(size, samples, seed)))
    found = scores.run(together(searches))
    ends = np.array(
        [box.values(centre + room * way) for (room, _), way in zip(found, sides, strict=False)]
    )
    each = {
        name: (float(ends[2 * i, i]), float(ends[2 * i + 1, i])) for i, name in enumerate(box.names)
    }
    share, critical = min(found, key=lambda room: room[0])
    low, high = (box.named(centre + share * (side - centre)) for side in (0, 1))
    joint = {name: (low[name], high[name]) for name in box.names}
    worst = None if critical is None else box.named(critical)
    return StableRange(True, box.named(centre), float(figure), each, share, joint, worst)


def _room(
    centre: np.ndarray, below: np.ndarray, above: np.ndarray, points: np.ndarray
) -> Search[tuple[float, np.ndarray | None]]:
    """The largest share of these offsets that holds no failure, and the failure that limits it.

    The worst point of the box is traced back to the boundary, and the box shrinks to that.
    """
    share, critical = 1.0, None
    for _ in range(_MOST_TRIES):
        inside = share * (1 if critical is None else _CLOSE)
        low, high = centre + inside * below, centre + inside * above
        worst, beyond = yield from highest(low + points * (high - low), 0, low, high)
        if beyond < 0:
            return inside if critical is None or points.shape[1] > 1 else share, critical
        good, bad = 0.0, 1.0
        for _ in range(_CUTS):
            cuts = np.linspace(good, bad, _SECTIONS + 1)
            fails = (yield centre + cuts[1:-1, None] * (worst - centre))[:, 0] >= 0
            good, bad = cuts[np.append(fails, True).argmax() :][:2]
        way = worst - centre
        reach = abs(way) / np.maximum(np.where(way > 0, above, -below), 1e-300)
        share, critical = float(good * reach.max()), centre + bad * way
    return 0.0, critical


def _figures(
    policy: Policy,
    near: Any,
    scenario: Scenario | None,
    singular: bool,
    backend: str,
    plants: list[Plant],
) -> np.ndarray:
    """For each plant: how far past the boundary it is, which is below 0 only if it passes; and the figure."""
    named = {f"The plant with {plant.name}": plant for plant in plants}
    named = named if len(named) == len(plants) else {f"plant {i}": p for i, p in enumerate(plants)}
    wiring = Wiring(named, policy, None if near is None else len(near), backend)
    if not wiring.time_invariant:
        raise ValueError(
            "The plant or the policy depends on time, so poles say nothing about the loop's "
            "stability. Use convergence instead."
        )
    theta, held, edge = wiring.parameters.theta, wiring.held(scenario), float(wiring.ports.dt > 0)
    figures = np.empty((len(plants), 2))
    for batch in wiring.batches:
        rest = equilibria(batch, theta, held, near, aimed=near is None)
        figure, passes = np.where(rest.found, rest.growth, np.inf), rest.stable
        if singular:
            each = rest.z[:, None], np.zeros((len(rest.z), 1, batch.example.model.core.start_size))
            slope = rows(batch.bind(linearise_loop, (theta, False, False), held, each)(steps=1)[2])
            used = ~idle_states(batch, wiring.parameters.policy.params)
            A = np.nan_to_num(slope[:, used][:, :, used]) + edge * np.eye(used.sum())
            stretch = (
                np.linalg.matrix_norm(A, ord=2) if edge else np.linalg.eigvalsh(A + A.mT)[:, -1] / 2
            )
            figure = np.maximum(figure, stretch)
            passes = passes & (figure < edge - MARGIN)
        beyond = np.where(passes, figure - edge, (figure - edge).clip(0))
        figures[batch.places] = np.column_stack([beyond, figure])
    return figures


def _nominal(box: Box, given: Mapping[str, float]) -> np.ndarray:
    if not isinstance(given, Mapping):
        raise TypeError(f"nominal is {given!r}, but it must be like {{{box.names[0]!r}: value}}.")
    if unknown := [name for name in given if name not in box.names]:
        raise ValueError(
            f"nominal has {unknown[0]!r}, which has no range. They are {', '.join(box.names)}."
        )
    if isinstance(box.source, Plant):
        own = _own_values(box.source, box.names)
    else:
        defaults = {k: x.default for k, x in inspect.signature(box.source).parameters.items()}
        own = {
            k: x for k, x in defaults.items() if x is not inspect.Parameter.empty and x is not None
        }
    values = box.named(np.full(len(box.names), 0.5)) | own | dict(given)
    point = np.array(
        [inputs.vector(values[name], f"The nominal {name}", 1, "range")[0] for name in box.names]
    )
    for name, value, low, high in zip(box.names, point, box.low, box.high, strict=True):
        if not low <= value <= high:
            raise ValueError(
                f"The nominal {name} is {value:g}, outside its range of {low:g} to {high:g}. A range "
                f"holds values, not errors. To begin elsewhere, give nominal={{{name!r}: ...}}."
            )
    return point


def _own_values(plant: Plant, names: Iterable[str]) -> dict[str, Any]:
    params = plant.params
    return {k: params[k] if isinstance(params, Mapping) else getattr(params, k) for k in names}
