"""The target and duration that stand for "converges to the goal", when the user gives none."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from robustune.robustness.game import Game

_DECAY, _CLIMBS = 1e-8, 128


def steps_to_decay(radius: float, states: int) -> int:
    return math.ceil(math.log(_DECAY) / math.log(max(radius, 1e-3))) + 2 * states


def _shapes(game: Game) -> Iterator[np.ndarray]:
    """Roots of the forms of ellipsoids that the linearised loop never leaves.

    One is like the set that the errors can reach, and one has P = A'PA + I in balanced units.
    """
    from scipy.linalg import matrix_balance, solve_discrete_lyapunov  # slow to import

    A, (scale, _) = matrix_balance(game.nominal.slopes[0], permute=False, separate=True)

    def root(P: np.ndarray, power: float) -> np.ndarray:
        levels, vectors = np.linalg.eigh(P)
        whole = (
            levels.clip(1e-15 * levels[-1])[:, None] ** power * vectors.T / scale * game.flow.used
        )
        return whole / np.linalg.norm(whole, 2)

    if game.errors and (G := np.nan_to_num(game.leverage()) / scale[:, None]).any():
        yield root(solve_discrete_lyapunov(A, G @ G.T + 1e-8 * (G**2).sum() * np.eye(len(A))), -0.5)
    yield root(solve_discrete_lyapunov(A.T, np.eye(len(A))), 0.5)


def fit(game: Game, calm_steps: int, rng: np.random.Generator, cell: Any = None) -> bool:
    """Give the game a target such that reaching it is success for good; or find that there is none.

    Runs that begin in it must end in it whatever the errors do, and so again for ever. And without
    errors they must reach the goal, or it might hold a second equilibrium. With the widths of a grid's
    `cell`, a target that holds a few of those is tried first.
    """
    for root in _shapes(game):
        least = 0 if cell is None else 2 * np.linalg.norm(root[:, : len(cell)], axis=0) @ cell
        if size := _size(game, root, least, calm_steps, rng):
            game.target = game.target._replace(root=root / size)
            return True
    return False


def _size(
    game: Game, root: np.ndarray, least: float, calm_steps: int, rng: np.random.Generator
) -> float:
    goal = game.nominal.x[0]
    axes = np.vstack([np.zeros((len(goal), len(root))), np.linalg.pinv(root)])
    centres = np.tile(goal, (_CLIMBS, 1))
    shares = np.maximum(rng.uniform(0, 2, _CLIMBS).clip(max=1), 0.01)

    def widest(size: float, **changes: Any) -> float:
        setting = game.setting(anchored=1.0, arrives=0.0, root=root / size, **changes)
        return game.attack(setting, rng, centres, (axes, size * shares), enough=np.inf)[0].max()

    small = 1e-4 * (1 + np.linalg.norm(root @ game.target.centre))
    wobble = 1e-3 * small * widest(1e-3 * small) if game.errors else 0.0
    # A grid blurs where runs end, so its cells must fit in what the errors leave of the target.
    gridded = [least + wobble, least + wobble / 2, least, least / 2, least / 4] if least else []
    others = [small, 2 * wobble, 1.3 * wobble, 1.05 * wobble, small / 1e3, small / 1e5]
    for size in dict.fromkeys(gridded + others):
        if (
            wobble < size < np.inf
            and widest(size) < 0.999
            and widest(size, on=0.0, steps=calm_steps) < 1e-3
        ):
            return size
    return 0.0
