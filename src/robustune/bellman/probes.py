"""What a few trial steps tell of the plants, before a grid is solved."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from robustune.bellman.stage import Stage, at, held
from robustune.policies.grids import Axis
from robustune.policies.policy import Limits, shown
from robustune.problem.loop import ClosedLoop

_COUNT = 32


def _probed(stage: Stage, x: np.ndarray, u: np.ndarray) -> list[np.ndarray]:
    """The output, the next state and the cost. Each leads with x's two axes, and then the plants."""

    def probe(data: Any, x: Array, u: Array) -> Any:
        def one(loop: ClosedLoop, _: Array) -> Any:
            return loop.y(jnp.int64(0), at(loop, x).start()), *held(loop, x, u, 1, 1.0)

        return stage.each(data, one)

    rows = [np.concatenate(part) for part in (x, u)]
    found = stage.bind(probe, (), rows, alike=True)(steps=1)
    return [part.reshape(*x.shape[:2], *part.shape[1:]) for part in found]


def _drawn(axes: Sequence[Axis], copies: int) -> tuple[np.ndarray, ...]:
    """The grid's two corners, and copies of some states between them."""
    low, high = np.array([axis.points[[0, -1]] for axis in axes]).T
    x = np.random.default_rng(0).uniform(low, high, (_COUNT, len(axes)))
    return low, high, np.tile(x, (copies, 1, 1))


def reach(stage: Stage, axes: Sequence[Axis], limits: Limits) -> np.ndarray:
    """For each input, its range, or less if less would throw the state across the grid in one step.

    Limits that stand for "none" would otherwise make every random try far too large.
    """
    (low, high, x), ranges = _drawn(axes, 1 + stage.nu), limits.high - limits.low
    least = np.clip(0.0, *limits)
    nudges = np.diag(1e-6 * np.where(least < limits.high, ranges, -ranges))
    u = (least + np.vstack([0 * least, nudges]))[:, None].repeat(_COUNT, axis=1)
    following = _probed(stage, x, u)[1]
    with np.errstate(all="ignore"):
        moved = (abs(following[1:] - following[0]) / (high - low)).max(axis=-1)
        crossings = 1e6 * np.median(moved, axis=1).min(axis=1)  # that the whole range would make
        return ranges / 2 ** np.fmax(np.floor(np.log2(crossings)) - 1, 0)


def require_fit(stage: Stage, axes: Sequence[Axis], limits: Limits) -> None:
    """The policy must see the state, and both ends of a periodic axis must behave alike."""
    repeating = [axis.output for axis in axes if axis.periodic]
    low, high, x = _drawn(
        axes, 2 + 2 * len(repeating)
    )  # a spare, so that one program serves `reach`
    for j, i in enumerate(repeating):
        x[2 * j + 1, :, i], x[2 * j + 2, :, i] = low[i], high[i]
    u = np.tile(np.random.default_rng(1).uniform(*limits, (_COUNT, stage.nu)), (len(x), 1, 1))
    y, following, costs = _probed(stage, x, u)
    for plant, name in enumerate(stage.wiring.names):
        seen = y[0, :, plant]
        if seen.shape != x[0].shape or (abs(seen - x[0]) > 1e-9 * (high - low)).any():
            raise ValueError(
                f"At x={shown(x[0, 0])}, {name} has the output {shown(seen[0])}. A grid policy must "
                "see the state itself: leave out `observe`, or C."
            )
        for j, i in enumerate(repeating):
            ends = slice(2 * j + 1, 2 * j + 3)
            apart = np.diff(following[ends, :, plant], axis=0)[0] / (high - low)
            apart[:, repeating] -= apart[:, repeating].round()
            dearer = (
                abs(np.diff(costs[ends, :, plant], axis=0)) > 1e-3 * abs(costs[:, :, plant]).mean()
            )
            if dearer.any() or (abs(apart) > 1e-3).any():
                raise ValueError(
                    f"State {i} is periodic, so {low[i]:g} and {high[i]:g} are one point, but "
                    f"{'the cost' if dearer.any() else f'the motion of {name}'} differs between "
                    "them. The axis must span one whole period, with both ends; for a quadratic "
                    "cost, with the goal in the middle."
                )
