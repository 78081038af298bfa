"""A basin as ellipsoids of one shape, each of which stops short of the nearest start known to fail.

Rays from the centre give the shape. The opponent's gradient search then looks for failures within each
ellipsoid, and samples look for the voids that it missed and for islands worth covering.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from robustune.robustness.box import sobol
from robustune.robustness.game import Judge
from robustune.robustness.shapes import Ellipsoids, directions

# Shares of the distance to the nearest failure: how far is kept, and how far is searched.
_KEPT, _SEARCHED = 0.92, 0.98
_MOST_ROUNDS, _PASSES, _SMALLEST = 40, 3, 0.01


class Survey(NamedTuple):
    axes: np.ndarray  # of an ellipsoid that is roughly the basin's middle
    ends: np.ndarray  # of the rays: the farthest starts that succeed
    failures: np.ndarray  # and the starts just beyond, where that is within the limits


def survey(judge: Judge, centre: np.ndarray, axes: np.ndarray) -> Survey:
    """Cast rays, reshape the axes by how far they get on both sides, and repeat until they are round."""
    n, ends, failures = len(centre), [centre[None]], [np.zeros((0, len(centre)))]
    ladder = 4.0 ** np.arange(-14, 2)
    for _ in range(0 if judge.fails(centre[None])[0] else 8):
        turns = [np.linalg.qr(judge.rng.normal(size=(n, n)))[0] for _ in range(min(3 * n - 2, 16))]
        v = np.vstack([np.eye(n), *turns])
        rays = np.vstack([v, -v]) @ axes.T
        good, bad = _reach(judge, centre, rays, ladder)
        ends.append(centre + good[:, None] * rays)
        failures.append(centre + bad[bad < np.inf, None] * rays[bad < np.inf])
        lengths = good.reshape(2, -1)
        both = np.maximum(lengths.min(axis=0), lengths.max(axis=0) / 8).clip(ladder[0])
        turned, stretch = _fitted(v, both)
        axes = axes @ turned * stretch
        if stretch.max() < 1.2 * stretch.min() and good.max() < ladder[-1]:
            break
        ladder = 2.0 ** np.arange(-4, 5)
    return Survey(axes, np.vstack(ends), np.vstack(failures))


def _fitted(v: np.ndarray, lengths: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The directions and lengths of the axes of an ellipsoid p'Mp = 1 through these ends of unit rays."""
    n, sphere = v.shape[1], (lengths**2).sum() / (lengths**4).sum()
    terms = (v[:, :, None] * v[:, None]).reshape(len(v), -1) * lengths[:, None] ** 2
    M = sphere * np.eye(n) + np.linalg.lstsq(terms, 1 - sphere * lengths**2)[0].reshape(n, n)
    levels, vectors = np.linalg.eigh(M)
    return vectors, levels.clip((2 * lengths.max()) ** -2) ** -0.5


def _reach(
    judge: Judge, centre: np.ndarray, rays: np.ndarray, ladder: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Along each ray, the last length that succeeds and the first that fails, if any does."""
    with np.errstate(divide="ignore", invalid="ignore"):
        room = np.where(
            rays != 0,
            (judge.limits[(rays > 0) * 1, np.arange(len(centre))] - centre) / rays,
            np.inf,
        )
    lengths, rows = np.minimum(ladder, room.min(axis=1, keepdims=True)), np.arange(len(rays))
    good, bad = np.zeros(len(rays)), np.full(len(rays), np.inf)
    for _ in range(3):
        failed = judge.fails(
            (centre + lengths[..., None] * rays[rows, None]).reshape(-1, len(centre))
        )
        bad[rows] = np.minimum(
            bad[rows], np.where(failed.reshape(lengths.shape), lengths, np.inf).min(axis=1)
        )
        good[rows] = np.maximum(
            good[rows], np.where(lengths < bad[rows, None], lengths, 0).max(axis=1)
        )
        if not len(rows := np.flatnonzero(bad < np.inf)):
            break
        lengths = np.linspace(good[rows], bad[rows], 6, axis=1)[:, 1:-1]
    return good, bad


class Cover:
    """`voids` are the failures that samples found in what the gradient search had passed."""

    def __init__(self, judge: Judge, axes: np.ndarray, failures: np.ndarray) -> None:
        self.judge, self.axes, self.failures = judge, axes, failures
        self.centres, self.voids = np.zeros((2, 0, len(axes)))
        self._whiten = np.linalg.inv(axes).T
        self._whole = np.linalg.norm(np.ptp(judge.limits, axis=0) @ abs(self._whiten)) / _KEPT

    def shape(self, share: float = _KEPT) -> Ellipsoids:
        radii = share * self._clearance(self.centres)
        return Ellipsoids(self.centres[radii > 0], radii[radii > 0], self.axes, self.judge.limits)

    def _clearance(self, x: np.ndarray, failures: np.ndarray | None = None) -> np.ndarray:
        """From the nearest of these failures, or of all that are known."""
        from scipy.spatial import KDTree  # slow to import

        points = (self.failures if failures is None else failures) @ self._whiten
        tree = KDTree(points, leafsize=64, compact_nodes=False, balanced_tree=False)
        return tree.query(x @ self._whiten)[0].clip(max=self._whole)

    def add(self, centres: np.ndarray) -> None:
        """Search around each centre until two rounds in a row find no failure there. Else leave it out."""
        rng, calm = self.judge.rng, np.zeros(len(centres))
        radii = _SEARCHED * self._clearance(centres)
        for _ in range(_MOST_ROUNDS):
            if not len(rows := np.flatnonzero((calm < 2) & (radii > 0))):
                break
            climbs = max(8, 64 * len(self.axes) // len(rows)) // 4 * 4
            shares = rng.uniform(0, 2, (len(rows), climbs)).clip(max=1)
            spans = (radii[rows, None] * shares).ravel()
            found = self.judge.search(centres[rows].repeat(climbs, axis=0), self.axes, spans)
            self.failures = np.vstack([self.failures, found])
            # A start that was moved within the limits may have left the ellipsoid, and then is no hit.
            clearance = self._clearance(centres, found)
            calm[rows] = np.where(clearance[rows] <= radii[rows] * (1 + 1e-9), 0, calm[rows] + 1)
            radii = np.minimum(radii, _SEARCHED * clearance)
        self.centres = np.vstack([self.centres, centres[calm >= 2]])

    def sift(self, x: np.ndarray) -> np.ndarray:
        """Those that succeed. The others are remembered."""
        x = x[self.judge.inside(x)]
        failed = self.judge.fails(x)
        self.voids = np.vstack([self.voids, x[failed][self.shape().contains(x[failed])]])
        self.failures = np.vstack([self.failures, x[failed]])
        return x[~failed]

    def spread(self, good: np.ndarray, most: int) -> None:
        """Cover these starts, each time from the one that is farthest from failure."""
        for left in range(_PASSES, 0, -1):
            shape = self.shape()
            good = good[~shape.contains(good)]
            radii, points, chosen = _KEPT * self._clearance(good), good @ self._whiten, list[int]()
            least = _SMALLEST * max(radii.max(initial=0), shape.radii.max(initial=0))
            while len(chosen) < (most - len(shape)) // left and radii.max(initial=0) > least:
                chosen.append(best := int(radii.argmax()))
                radii[np.linalg.norm(points - points[best], axis=1) <= radii[best]] = 0
            self.add(good[chosen])

    def check(self, samples: int, middle: np.ndarray) -> None:
        """Sample a little beyond what is kept, until a whole round succeeds."""
        rng = self.judge.rng
        for number in range(_MOST_ROUNDS):
            if not len(shape := self.shape(_SEARCHED)):
                return
            x = np.vstack(
                [shape.draw(samples, rng)[0], shape.around(np.arange(samples) % len(shape), rng)]
            )
            known = len(self.failures)
            self.sift(x)
            if len(self.failures) == known:
                return
            hit = _SEARCHED * self._clearance(shape.centres) < shape.radii
            self.centres = shape.centres[~hit]
            # Where samples keep beating the opponent, it cannot be trusted. Only the middle gets more tries.
            self.add(shape.centres[hit & ((shape.centres == middle).all(axis=1) | (number == 0))])
        self.centres = self.centres[:0]


def covered(
    judge: Judge, centre: np.ndarray, found: Survey, samples: int, pieces: int, patience: int = 1
) -> tuple[Ellipsoids, np.ndarray, np.ndarray]:
    """The estimate; the voids; and those of an even sample within the limits that succeed.

    The last check runs `patience` times as long, so that a start that is only slow is not taken for a void.
    """
    cover, rng, n = Cover(judge, found.axes, found.failures), judge.rng, len(centre)
    if len(found.ends) > 1:
        cover.add(centre[None])
    low, high = judge.limits

    def even() -> np.ndarray:
        return cover.sift(low + sobol(n, samples, int(rng.integers(2**31))) * (high - low))

    if pieces > 1 or not len(cover.centres):
        # With many states, little of a box is near its middle.
        near = (
            centre
            + rng.uniform(0, 2, (samples // 2, 1)) * directions(samples // 2, n, rng) @ found.axes.T
        )
        cover.spread(np.vstack([even(), cover.sift(near)]), pieces)
    good = even()  # not those that chose the centres, which would flatter the estimate
    judge.wait(patience)
    cover.check(samples, centre)
    return cover.shape(), cover.voids, good
