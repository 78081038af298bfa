"""A basin by dynamic programming on a grid, where the opponent tries every extreme error everywhere."""

from __future__ import annotations

import itertools
from typing import Any

import numpy as np

from robustune.compiler import require_memory
from robustune.describing import inputs
from robustune.robustness.game import Game, Judge
from robustune.robustness.shapes import Cells

_MOST_STATES, _MOST_CHOICES = 4, 256
_STAGES = 48  # each one blurs the boundary, so several steps make one if there are more than this
_RISK = 0.02


def axes_of(grid: Any, states: int) -> tuple[np.ndarray, ...]:
    if states > _MOST_STATES:
        raise ValueError(
            f"A grid serves up to {_MOST_STATES} states, but there are {states}. Leave `grid` out."
        )
    given = [grid] if np.isscalar(grid) or (states == 1 and not any(map(np.ndim, grid))) else grid
    axes = tuple(inputs.array(axis, f"grid[{i}]") for i, axis in enumerate(given))
    if len(axes) != states or not all(
        a.ndim == 1 and len(a) > 2 and (np.diff(a) > 0).all() for a in axes
    ):
        raise ValueError(
            f"grid needs {inputs.counted(states, 'array')}, one a state, each of at least 3 rising points."
        )
    return axes


def tabulated(judge: Judge, grid: tuple[np.ndarray, ...], samples: int) -> tuple[Cells, np.ndarray]:
    """The cells whose corners are all safe, less any where the gradient search disagrees; and those voids."""
    from scipy import ndimage  # slow to import

    safe = np.all([_risk(game, grid) <= _RISK for game in judge.games], axis=0)
    for axis in range(len(grid)):
        safe = np.delete(safe, 0, axis) & np.delete(safe, -1, axis)
    cells, voids, block = (
        Cells(grid, safe),
        np.zeros((0, len(grid))),
        np.ones((3,) * len(grid), bool),
    )
    while len(cells):
        low, high = Cells(grid, cells.safe & ~ndimage.binary_erosion(cells.safe, block)).corners()
        rim = judge.rng.choice(len(low), samples)
        x = np.vstack([cells.draw(samples, judge.rng)[0], judge.rng.uniform(low[rim], high[rim])])
        if not len(failed := x[judge.fails(x)]):
            break
        hit, voids = np.zeros_like(safe), np.vstack([voids, failed])
        hit[cells.cells(failed)] = True
        cells = Cells(grid, cells.safe & ~ndimage.binary_dilation(hit, block))
    return cells, voids


def _risk(game: Game, grid: tuple[np.ndarray, ...]) -> np.ndarray:
    """V_k(x) = max over errors of V_{k+1}(x'), from 1 where the target is missed and 0 where it is met.

    Between the points V is multilinear, and beyond them it is 1.
    """
    from scipy import ndimage  # slow to import

    shape, choices = tuple(map(len, grid)), _choices(game)
    needed = 8.0 * np.prod(shape, dtype=float) * (len(grid) + 2) * (len(choices) + 4)
    require_memory(needed, "The grid", "Use fewer points.")
    nodes = np.stack(np.meshgrid(*grid, indexing="ij"), axis=-1).reshape(-1, len(grid))
    stride, hops, risk = -(-game.steps // _STAGES), {}, None
    for first in reversed(range(0, game.steps, stride)):
        steps = min(stride, game.steps - first)
        if (key := (steps, first * (len(game.nominal.z) > 1))) not in hops:
            setting = game.setting(first, steps=steps)
            hops = {key: [_located(grid, *game.hop(setting, nodes, *c)) for c in choices]}
        worst = np.zeros(len(nodes))
        for missed, places in hops[key]:
            later = (
                missed if risk is None else ndimage.map_coordinates(risk, places, order=1, cval=1)
            )
            # A target that was fitted holds for good, once it is reached.
            worst = np.maximum(worst, later * missed if game.target.whole else later)
        risk = worst.reshape(shape)
    assert risk is not None
    return risk


def _located(
    grid: tuple[np.ndarray, ...], misses: np.ndarray, x: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    places = [
        np.interp(v, axis, np.arange(len(axis)), -9, -9) for axis, v in zip(grid, x.T, strict=True)
    ]
    return misses > 1, np.nan_to_num(places, nan=-9)


def _choices(game: Game) -> list[tuple[np.ndarray, np.ndarray]]:
    """Shares of the ranges, and additive units: the corners of a box, and more directions for a ball."""
    sides = [(0.0, 0.5, 1.0)] * (count := len(game.errors.ranges))
    for bound in game.errors.additive:
        sides += [(-1.0, 0.0, 1.0) if bound.is_round else (-1.0, 1.0)] * bound.size  # type: ignore[list-item]
    if (total := np.prod([len(side) for side in sides], dtype=float)) > _MOST_CHOICES:
        raise ValueError(
            f"The errors have {total:,.0f} extremes, and a grid serves {_MOST_CHOICES}. Leave `grid` out."
        )
    return [(np.array(c[:count]), np.array(c[count:])) for c in itertools.product(*sides)]
