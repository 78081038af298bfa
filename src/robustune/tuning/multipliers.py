"""Constraints met exactly, by the method of multipliers (§3.4).

Each round minimises the cost plus a shifted penalty with the ordinary sweeps, so it costs no more
for a constraint at every step than for one at the end.
"""

from __future__ import annotations

import math

import numpy as np

from robustune.problem import Problem
from robustune.problem.loop import Prices
from robustune.problem.objective import Objective
from robustune.tuning.continuation import growth
from robustune.tuning.finite import finite
from robustune.tuning.landscape import Landscape
from robustune.tuning.run import OutOfIterations, Run, Verdict

_MOST_ROUNDS = 60
_STIFFEST = 1e13  # times the first stiffness


class Multipliers:
    """Arrays have shape (plants, scenarios, steps + 1, channels), over all the constraints' values."""

    def __init__(self, problem: Problem) -> None:
        assert problem.steps
        self.steps, self.plain = problem.steps, problem._objective
        self.responses = responses = problem._judge.responses
        self.clock = responses.clock_for(np.zeros(0))
        self.watches = responses.watches(self.clock)
        self._edges = np.cumsum([0, *(watch.corridor.low.shape[2] for watch in self.watches)])
        shape = *self.plain.weights.shape, self.steps + 1, self._edges[-1]
        self.low, self.high = np.full(shape, -np.inf), np.full(shape, np.inf)
        self.values, self.scale = np.zeros(shape), np.ones(shape[-1])
        for watch, a, b in zip(self.watches, self._edges, self._edges[1:], strict=False):
            for whole, side in ((self.low, watch.corridor.low), (self.high, watch.corridor.high)):
                whole.reshape(-1, *shape[2:])[watch.rows, :, a:b] = side
            self.scale[a:b] = watch.corridor.scale[0, 0]

        signals = ((d.name, d.requirement.fn, d.requirement.terminal) for d in responses.demands)
        wiring, weights = self.plain.wiring.watching(*signals, costs=True), self.plain.weights
        prices = {}
        for batch in wiring.batches:
            own = len(batch.places), *shape[1:]
            fading = np.full(own[:2], math.log(self.plain.discount)) if wiring.discounted else None
            stiffness = np.zeros((*own[:2], own[3]))
            prices[batch] = Prices(weights[batch.places], fading, stiffness, *np.zeros((2, *own)))
        self.objective = Objective(wiring, self.plain.cases, np.ones(weights.shape), 1.0, prices)

    def each(self) -> list[np.ndarray]:
        """For each constraint. A terminal one has no axis of time."""
        parts = np.split(self.values, self._edges[1:-1], axis=3)
        ends = (watch.demand.requirement.terminal for watch in self.watches)
        return [x[:, :, -1] if terminal else x for x, terminal in zip(parts, ends, strict=True)]

    def tuned(self, run: Run, theta: np.ndarray) -> Verdict:
        if (
            growth(self.plain, theta, self.steps) > 1e3
        ):  # its cost would be no guide to the stiffness
            theta = finite(run, self.plain, theta, self.steps).theta
        cost = abs(self.plain.rollouts(theta, self.steps).value)
        missed = np.nan_to_num((self._outside(theta, 0) ** 2).sum(axis=(0, 1, 2)), posinf=0)
        first = stiffness = 10 * (cost if 0 < cost < math.inf else 1) / (missed + self.scale**2)
        before = np.full(len(first), np.inf)
        for count in range(_MOST_ROUNDS):
            self._charge(stiffness)
            run.best = None
            if count:
                verdict = Verdict.on(
                    run.finish(Landscape(self.objective, self.steps), theta, 1 / 8)
                )
            else:
                verdict = finite(run, self.objective, theta, self.steps)
            theta, shift = verdict.theta, self.values / stiffness
            outside = self._outside(theta, shift)
            if not np.isfinite(outside).all():
                return verdict._replace(converged=False)
            # This is zero only if each limit holds, and is reached wherever it has a multiplier.
            gap, self.values = (
                abs(outside - shift).max(axis=(0, 1, 2)) / self.scale,
                stiffness * outside,
            )
            if (gap <= 1e-9).all() and "limit" not in verdict.status:
                return verdict
            if (stiffness >= _STIFFEST * first).any():
                break
            stiffness, before = (
                stiffness * np.where((gap > 1e-9) & (gap > 0.1 * before), 10, 1),
                gap,
            )
            if run.is_spent:
                raise OutOfIterations
        return Verdict(theta, self.steps, False, "not converged: the multipliers do not settle")

    def _charge(self, stiffness: np.ndarray) -> None:
        for batch, prices in self.objective.prices.items():
            shift = self.values[batch.places] / stiffness
            prices.stiffness[:] = stiffness
            prices.low[:], prices.high[:] = (
                self.low[batch.places] - shift,
                self.high[batch.places] - shift,
            )

    def _outside(self, theta: np.ndarray, shift: np.ndarray | float) -> np.ndarray:
        record = self.responses.record(theta, self.clock)
        v = np.concatenate([record[..., watch.channels] for watch in self.watches], axis=2)
        v = v.reshape(self.low.shape) + shift
        return np.where(
            np.isinf(self.low) & np.isinf(self.high), 0, v - np.clip(v, self.low, self.high)
        )
