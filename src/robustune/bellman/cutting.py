"""Where to cut a cell, from what each visit to it would have the policy do (§14).

A visit at e wants the input u*, and minds a miss by some weight w. Its share of the cell's V_p is
then w (u - u*) (1, e), and V_xp is how that varies with e. A cut is worth what separate Newton steps
would gain over a common one.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

_LEVELS = 11  # of each kind, along each direction
_FEWEST = 4  # visits for each parameter of a piece


class Wishes(NamedTuple):
    """With a row for each visit."""

    e: np.ndarray  # in units of the spread of all visits
    u: np.ndarray
    weight: np.ndarray

    def taken(self, rows: np.ndarray) -> Wishes:
        return Wishes(*(part[rows] for part in self))

    @property
    def regressors(self) -> np.ndarray:
        return np.column_stack([np.ones(len(self.e)), self.e])

    def moments(self) -> np.ndarray:
        """V_pp beside minus V_p at zero, for the piece that serves these."""
        X = self.regressors
        return (X.T * self.weight) @ np.hstack([X, self.u])


class Cut(NamedTuple):
    gain: float
    plane: np.ndarray  # (normal, level)


def fitted(moments: np.ndarray, prior: np.ndarray | float = 0.0) -> np.ndarray:
    """Rows (offset, slopes) of the best piece. What the visits do not decide stays at `prior`."""
    size = moments.shape[-2]
    V_pp, pull = moments[..., :size], moments[..., size:]
    ridge = 1e-7 * V_pp[..., :1, :1] + 1e-200
    return np.linalg.solve(V_pp + ridge * np.eye(size), pull + ridge * prior)


def explained(moments: np.ndarray) -> np.ndarray:
    """What the best piece gains over none."""
    return (fitted(moments) * moments[..., moments.shape[-2] :]).sum(axis=(-2, -1))


def best_cut(wishes: Wishes, oblique: bool) -> Cut | None:
    count, size = wishes.e.shape
    if count < 2 * _FEWEST * (size + 1):
        return None
    whole, X = wishes.moments(), wishes.regressors
    terms = (wishes.weight[:, None] * X)[:, :, None] * np.hstack([X, wishes.u])[:, None]
    best, alone = None, explained(whole)
    for normal in _directions(wishes, fitted(whole)) if oblique else np.eye(size):
        order = (along := wishes.e @ normal).argsort()
        levels, ends = _levels(along[order], _FEWEST * (size + 1))
        if len(levels):
            lower = np.add.reduceat(terms[order], np.append(0, ends))[:-1].cumsum(axis=0)
            gains = explained(np.stack([lower, whole - lower])).sum(axis=0) - alone
            if gains.max() > (best.gain if best else 0):
                best = Cut(gains.max(), np.append(normal, levels[gains.argmax()]))
    return best


def _levels(along: np.ndarray, fewest: int) -> tuple[np.ndarray, np.ndarray]:
    """Places to cut sorted visits, evenly spread by number and by distance; and how many lie below.

    None passes through a crowd. That is where runs come to rest, and the policy must not jump there.
    """
    count, shares = len(along), np.linspace(0, 1, _LEVELS + 2)[1:-1]
    ends = np.append(count * shares, along.searchsorted(along[0] + np.ptp(along) * shares))
    ends = np.unique(ends.astype(int).clip(fewest, count - fewest))
    levels, near = (along[ends - 1] + along[ends]) / 2, 0.01 * np.ptp(along)
    crowd = along.searchsorted(levels + near, "right") - along.searchsorted(levels - near)
    kept = (along[ends] > along[ends - 1]) & (crowd < max(0.15 * count, fewest))
    return levels[kept], ends[kept]


def _directions(wishes: Wishes, piece: np.ndarray) -> np.ndarray:
    """The singular directions of V_xp, by regression over the visits; and the axes.

    They are found where the visits are spread evenly, so that a thin cell favours no direction.
    """
    share = wishes.weight / wishes.weight.sum()
    apart = wishes.e - share @ wishes.e
    spreads, axes = np.linalg.eigh((apart.T * share) @ apart)
    evening = axes / np.sqrt(np.maximum(spreads, 1e-12 * spreads[-1]) + 1e-300)
    even, misses = apart @ evening, wishes.regressors @ piece - wishes.u
    V_p = (even[:, :, None] * misses[:, None]).reshape(len(even), -1)  # the offset's has no slope
    found = np.linalg.svd((even.T * share) @ V_p)[0].T
    found = np.vstack([found, found[0] + found[-1], found[0] - found[-1]]) @ evening.T
    found = found[np.linalg.norm(found, axis=1) > 0]
    return np.vstack([found / np.linalg.norm(found, axis=1, keepdims=True), np.eye(len(axes))])
