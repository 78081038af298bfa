"""`library`: the cost to go, from quadratic models along the policy's own trajectories (§13)."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from robustune.bellman.region import Region
from robustune.bellman.stage import Stage, steps_of
from robustune.bellman.values import Approximation, Form
from robustune.bellman.visits import Sweep, Visits
from robustune.describing import inputs
from robustune.describing.inputs import counted
from robustune.describing.leaves import clipped
from robustune.policies.blocks import taken
from robustune.policies.centres import differences
from robustune.problem import Problem
from robustune.problem.loop import ClosedLoop
from robustune.problem.settling import Ending, settle

_FAR, _LONGEST = 1e100, 2**15
_RUNAWAY = 100  # the cost of the rest of a run, over that of its first third


@dataclass(frozen=True, eq=False, repr=False)
class Library(Approximation):
    """What `library` returns. Each array leads with (plants, models). A diverged run's have V = inf."""

    x: np.ndarray
    V: np.ndarray
    V_x: np.ndarray
    V_xx: np.ndarray

    def __repr__(self) -> str:
        return f"Library({counted(self.V.shape[1], 'model')} for {counted(len(self.V), 'plant')})"


class Librarian(Form):
    """Collects a library for any parameters of the policy, and reads one."""

    def __init__(
        self,
        stage: Stage,
        starts: np.ndarray,
        region: Region | None,
        steps: int,
        discount: float,
        size: int,
        blend: bool,
        trusted: float | None = None,
        settling: int = 0,
    ) -> None:
        self.stage, self.starts, self.region, self.blend = stage, starts, region, blend
        self.trusted = trusted
        self.periods = np.zeros(stage.nx) if region is None else region.periods
        stride = -(-steps // max(size // len(starts), 1))
        self.sweep = Sweep(stage, steps + max(2 * steps, settling), steps, stride, discount)
        self.may_run_away = not settling

    def fitted(self, params: Any, rng: Any = None) -> Library:
        visits = self.sweep(params, self.starts)
        finite, sweep = visits.are_finite(), self.sweep
        if self.may_run_away and (last := visits.V.shape[-1] - 1):
            with np.errstate(all="ignore"):
                later = sweep.discount ** (last * sweep.stride) * visits.V[..., -1:]
                finite &= ~(abs(later) > _RUNAWAY * abs(visits.V[..., :1] - later))
        if not finite.any(axis=(0, 2)).all():
            name = self.stage.wiring.names[finite.any(axis=(0, 2)).argmin()]
            raise ValueError(
                f"Every run of {name} diverges, so it has no finite cost to go. Give the policy "
                "limits, or gains that hold some start."
            )
        *parts, finite = (np.concatenate(part, axis=1) for part in (*visits, finite))
        x, _, _, V, V_x, V_xx, *_ = (np.where(finite.T, part.T, 0).T for part in Visits(*parts))
        widths = np.ptp(x[finite], axis=0) if self.region is None else self.region.widths
        table = x, V, V_x, V_xx, _FAR * ~finite, np.where(widths > 0, widths, 1) ** -2.0
        found = Library(x, np.where(finite, V, np.inf), V_x, V_xx)
        return found._reading(self.stage, self, table, params)

    def V(self, table: Any, loop: ClosedLoop, plant: Array, x: Array) -> Array:
        """The nearest model's prediction, or the mean of all, weighted by distance to the -8."""
        centres, V, V_x, V_xx, barred = (taken(part, plant) for part in table[:-1])
        apart = differences(x, centres, self.periods)
        distances = sum(table[-1][i] * d * d for i, d in enumerate(apart)) + barred
        if self.blend:
            weights = ((distances.min() + 1e-60) / (distances + 1e-60)) ** 4
        else:
            nearest, weights = distances.argmin()[None], jnp.ones(1)
            centres, V, V_x, V_xx = (taken(part, (plant, nearest)) for part in table[:4])
            apart = differences(x, centres, self.periods)
        own = V
        for i, d in enumerate(apart):
            V += d * (V_x[:, i] + 0.5 * sum(V_xx[:, i, j] * e for j, e in enumerate(apart)))
        if self.trusted:  # a search for the least would seek out each model's worst error
            V = clipped(V, own - self.trusted * abs(own), own + abs(own))
        V = jnp.maximum(V, 0) if self.stage.wiring.never_negative else V
        return (weights * V).sum() / weights.sum()


def library(
    problem: Problem,
    *,
    region: Any = None,
    periodic: Iterable[int] = (),
    runs: int = 200,
    size: int = 4000,
    blend: bool = False,
    seed: int = 0,
) -> Library:
    """The cost to go of the problem's policy, from V, V_x and V_xx along its trajectories.

    Args:
        region: `(lows, highs)`. If it is given, `runs` more trajectories start in it.
        periodic: The states that repeat, from the region's low side to its high one.
        size: About how many models to keep for each plant.
        blend: Whether to average the models by nearness, or to use the nearest alone.
        seed: Of the starts in the region.
    """
    stage, box = Stage.of(problem, "library"), None
    starts = problem._route.objective.starts
    if region is not None:
        box = Region.of(region, stage.nx, periodic)
        starts = np.vstack(
            [
                starts,
                box.drawn(
                    inputs.count(runs, "runs", 0),
                    np.random.default_rng(inputs.count(seed, "seed", 0)),
                ),
            ]
        )
    elif isinstance(periodic, int) or list(periodic):
        raise ValueError("periodic needs a region, whose sides give each period.")
    steps, size = steps_of(problem, "library"), inputs.count(size, "size", 1)
    settling = steps
    if problem.steps:  # which may be far shorter than for ever
        outcome = settle(problem._route.objective, problem.theta, span=(0, _LONGEST))
        settling = outcome.steps * (outcome.ending is Ending.SETTLED)
    librarian = Librarian(
        stage, starts, box, steps, stage.discount, size, bool(blend), None, settling
    )
    return librarian.fitted(problem.policy.params)
