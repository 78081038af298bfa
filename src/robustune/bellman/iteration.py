"""When to improve, when to evaluate and when to stop, from coarse grids to the finest."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from robustune.bellman.backups import Backups, Level
from robustune.policies.policy import shown
from robustune.tuning.checkpoints import Checkpoint
from robustune.tuning.progress import Progress

METHODS = "modified", "value", "policy"
_MOST_SETBACKS = 4
_ROUNDS_UNSCORED = 4
_LEAST_HORIZON = 10  # rounds


class Round(NamedTuple):
    """One sweep in each direction."""

    points: int
    sweeps: int  #: so far, on all levels
    cost: float  #: the weighted sum of the plants' values, averaged over the points


@dataclass
class _Scores:
    """How the policies for several plants have fared on one level."""

    lowest: float = math.inf
    best: Any = None  # its u, V and drift
    setbacks: int = 0


@dataclass
class Iteration:
    backups: Backups
    method: str
    tolerance: float
    most_sweeps: int  # on each level
    seed: int
    kept: Checkpoint
    line: Progress
    history: list[Round] = field(default_factory=list)
    level: Level = field(init=False)
    earlier: np.ndarray | None = None  # how the round before changed the values

    def solved(self, levels: int, hold: int) -> tuple[Level, bool, str]:
        """The finest level, whether it converged, and why it stopped."""
        rng, self.directions = np.random.default_rng(self.seed), 2 ** len(self.backups.axes)
        saved = self.kept.saved
        for depth in range(saved.get("depth", levels - 1), -1, -1):
            sizes = [_coarser(len(axis.points), depth) for axis in self.backups.axes]
            first = None
            if self.history:
                first = [
                    _refined(x, self.level.sizes, sizes) for x in (self.level.V, self.level.u.T)
                ]
                del self.level  # so that two are never in memory
            self.level, self.earlier = Level(self.backups, sizes, hold << depth, rng), None
            self.depth, self.scores = depth, _Scores()
            if first:
                self.level.V[:], self.level.u.T[:] = first
            elif saved:
                self._restore(saved)
            self.last_sweep = self.level.sweeps + self.most_sweeps
            converged, status = self._shared() if len(self.level.V) > 1 else self._alone()
        self._save()
        return self.level, converged, status

    def _save(self) -> None:
        level = self.level
        self.kept.write(
            depth=self.depth,
            u=level.u,
            V=level.V,
            drift=level.drift,
            sweeps=level.sweeps,
            scores=vars(self.scores),
            history=self.history,
            random=level.rng.bit_generator.state,
        )

    def _restore(self, saved: dict[str, Any]) -> None:
        level = self.level
        level.u[:], level.V[:], level.drift = saved["u"], saved["V"], saved["drift"]
        level.sweeps, level.rng.bit_generator.state = saved["sweeps"], saved["random"]
        self.scores, self.history = (
            _Scores(**saved["scores"]),
            [Round(*x) for x in saved["history"]],
        )

    def _alone(self) -> tuple[bool, str]:
        return (True, "converged") if self._iterate(math.inf) else (False, self._unsettled())

    def _shared(self) -> tuple[bool, str]:
        """Eq. 52 can make a policy worse, and can cycle. So policies are scored as it goes.

        After a setback it goes back to the best, and moves only half as many points at a time.
        """
        level, weights, scores = self.level, self.backups.stage.weights, self.scores
        while self._has_time():
            settled = self._iterate(_ROUNDS_UNSCORED, share=0.5**scores.setbacks)
            if not self._settle(self.most_sweeps // self.directions // 8):
                continue
            score = self.history[-1].cost + weights @ level.drift * len(level.u)  # as if for ever
            if score <= scores.lowest:
                scores.best = level.u.copy(), level.V.copy(), level.drift
            elif scores.best:
                level.V[:], level.drift = scores.best[1:]
                level.follow(scores.best[0])
            gain, scores.lowest = scores.lowest - score, min(score, scores.lowest)
            slack = self.tolerance * abs(score)
            if settled and not scores.setbacks and gain >= -slack:
                return True, "converged"
            scores.setbacks += bool(gain <= 0 or (scores.setbacks and gain < slack))
            if scores.setbacks > _MOST_SETBACKS:
                return False, (
                    "stalled: the plants disagree, and further changes do not lower their summed "
                    "values. This is the best policy seen"
                )
        if scores.best:
            level.u[:], level.V[:], level.drift = scores.best
        return False, self._unsettled()

    def _iterate(self, rounds: float, share: float = 1.0) -> bool:
        """Improve and evaluate in turn. Whether the values came to rest."""
        between, calm = 1 if self.method == "value" else min(self.directions, 4), 0
        while rounds > 0 and self._has_time():
            before, rounds = self.level.V.copy(), rounds - 1
            for _ in range(self.directions // between):
                self.level.improve(share)
                self.level.evaluate(between)
            calm = calm + 1 if self._is_calm(before) else 0
            if calm == 2:  # once may be only for want of a lucky draw
                return True
            if self.method == "policy" and not calm:
                self._settle(0)
        return False

    def _settle(self, rounds: int) -> bool:
        """Evaluate the policy as it is. A value that never comes to rest gets a bounded effort."""
        for _ in range(max(rounds, 2 * _LEAST_HORIZON)):
            before = self.level.V.copy()
            self.level.evaluate(self.directions)
            if self._is_calm(before):
                return True
        return False

    def _is_calm(self, before: np.ndarray) -> bool:
        """Whether the values would stay within tolerance, if they went on so for as long again."""
        V, weights = self.level.V, self.backups.stage.weights
        sweeps = (len(self.history) + 1) * self.directions
        self.history.append(Round(V.shape[1], sweeps, float(weights @ V.mean(axis=1))))
        self.line.show(
            f"Sweep {sweeps:,} on {V.shape[1]:,} points, mean value {self.history[-1].cost:.6g}."
        )
        if self.kept.is_due:
            self._save()
        self.change = weights @ abs(change := V - before)
        rounds = max(self.level.sweeps / self.directions, _LEAST_HORIZON)
        size = weights @ abs(V).mean(axis=1)
        if rounds * np.sqrt(np.mean(self.change**2)) <= self.tolerance * size:
            return True
        self.earlier = None if _extrapolated(V, change, self.earlier) else change
        return False

    def _has_time(self) -> bool:
        return self.level.sweeps < self.last_sweep

    def _unsettled(self) -> str:
        status = (
            f"not converged: after {self.level.sweeps:,} sweeps the value at "
            f"x={shown(self.level.x[self.change.argmax()])} is still changing. "
        )
        if self.backups.stage.discount == 1:
            return status + "If no input brings that state to rest, give a `discount`"
        return status + "Raise `max_sweeps`"


def _extrapolated(V: np.ndarray, change: np.ndarray, earlier: np.ndarray | None) -> bool:
    """Where the changes keep one shape and shrink by one ratio, add the rest of them at once.

    Such a slow mode arises when a coarse grid blurs the state so much that it seldom hits the goal.
    """
    if earlier is None:
        return False
    jumped = False
    for values, new, old in zip(V, change, earlier, strict=True):
        if 0.995 * math.sqrt((new @ new) * (old @ old)) < new @ old < 0.995 * (old @ old):
            ratio = (new @ old) / (old @ old)
            values[:] = np.maximum(values + new * ratio / (1 - ratio), values.min())
            jumped = True
    return jumped


def _coarser(size: int, depth: int) -> int:
    """An odd number stays odd, since the goal is often in the middle."""
    spans = (size - 1) / 2**depth
    return min(size, max(2 * round(spans / 2) + 1 if size % 2 else round(spans) + 1, 9))


def _refined(rows: np.ndarray, sizes: tuple[int, ...], finer: list[int]) -> np.ndarray:
    """Each row is a table."""
    tables = rows.reshape(-1, *sizes)
    for size, wanted in zip(sizes, finer, strict=True):  # each axis moves to the end in its turn
        tables, along = np.moveaxis(tables, 1, -1), np.linspace(0, size - 1, wanted)
        low = np.minimum(along.astype(int), size - 2)
        tables = tables[..., low] + (along - low) * np.diff(tables)[..., low]
    return tables.reshape(len(rows), -1)
