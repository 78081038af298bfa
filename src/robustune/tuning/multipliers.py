"""Constraints met exactly, by the method of multipliers (§3.4).

Each round minimises the cost plus a shifted penalty with the ordinary sweeps, so it costs no more
for a constraint at every step than for one at the end. The penalty's corners are rounded, less in
each round, so that Newton's method sees a limit before it meets it.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from robustune.problem import Problem
from robustune.problem.loop import Prices, excess
from robustune.problem.objective import Objective
from robustune.tuning.continuation import growth
from robustune.tuning.finite import finite
from robustune.tuning.landscape import Landscape
from robustune.tuning.run import Run, Verdict
from robustune.tuning.search import Stop

_MOST_ROUNDS = 60
_SHARP = 1e-100
_STIFFEST = 1e13  # times the first stiffness


class Sharpness(NamedTuple):
    """Of the penalty in one round, for each channel."""

    first: np.ndarray  # the stiffness that it began with
    stiffness: np.ndarray
    width: np.ndarray  # of its corners
    gap: np.ndarray  # left by the round before


class Multipliers:
    """Arrays have shape (plants, scenarios, steps + 1, channels), over all the constraints' values."""

    def __init__(self, problem: Problem) -> None:
        assert problem._route.steps
        self.steps, self.plain = problem._route.steps, problem._route.objective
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
            stiffness, width = np.ones((2, *own[:2], own[3]))
            prices[batch] = Prices(
                weights[batch.places], fading, stiffness, width, *np.zeros((2, *own))
            )
        self.objective = Objective(wiring, self.plain.cases, np.ones(weights.shape), 1.0, prices)

    def each(self) -> list[np.ndarray]:
        """For each constraint. A terminal one has no axis of time."""
        parts = np.split(self.values, self._edges[1:-1], axis=3)
        ends = (watch.demand.requirement.terminal for watch in self.watches)
        return [x[:, :, -1] if terminal else x for x, terminal in zip(parts, ends, strict=True)]

    def _begun(self, run: Run, theta: np.ndarray) -> tuple[Verdict, Sharpness]:
        """The first round, with a stiffness that makes the penalty weigh about as the cost does."""
        if growth(self.plain, theta, self.steps) > 1e3:  # its cost would be no guide
            theta = finite(run, self.plain, theta, self.steps).theta
        excesses = self._excess(self._signals(theta), _SHARP)
        missed = np.nan_to_num((excesses**2).sum(axis=(0, 1, 2)), posinf=0)
        watched = (np.isfinite(self.low) | np.isfinite(self.high)).sum(axis=(0, 1, 2))
        firmness = 10 / (missed + self.scale**2 * np.maximum(watched, 1))  # for a cost of 1
        stiffness, width = firmness * ((cost := self._cost(theta)) or 1), 0.1 * self.scale
        self._charge(stiffness, width)
        verdict = finite(run, self.objective, theta, self.steps)
        if not cost and 0 < (cost := self._cost(verdict.theta)) < 1:
            stiffness = firmness * cost
        return verdict, Sharpness(stiffness, stiffness, width, np.full(len(width), np.inf))

    def tuned(self, run: Run, theta: np.ndarray) -> Verdict:
        if "multipliers" in run.state:
            self.values, sharpness = run.state["multipliers"], run.state["sharpness"]
            verdict = Verdict(theta, self.steps, False, Stop.OVERFLOW.value)
        else:
            verdict, sharpness = self._begun(run, theta)
        first, stiffness, width, before = sharpness
        for _ in range(_MOST_ROUNDS):
            sharpness = Sharpness(first, stiffness, width, before)
            run.state |= {"multipliers": self.values, "sharpness": sharpness}
            self._charge(stiffness, width)
            landscape = Landscape(self.objective, self.steps, run.derivatives)
            if landscape.value(verdict.theta) == math.inf:
                return verdict._replace(converged=False)
            verdict = Verdict.on(found := run.finish(landscape, verdict.theta, 1 / 16))
            if found.stop is Stop.BUDGET and run.is_spent:
                return verdict
            v = self._signals(verdict.theta) + (shift := self.values / stiffness)
            # This is zero only if each limit holds, and is reached wherever it has a multiplier.
            sharp, rounded = self._excess(v, _SHARP), self._excess(v, width)
            gap = (
                np.maximum(abs(sharp - shift), abs(rounded - sharp)).max(axis=(0, 1, 2))
                / self.scale
            )
            slope = sum(np.clip(0.5 + x / (2 * width), 0, 1) for x in (v - self.high, self.low - v))
            self.values = stiffness * rounded * slope
            if (gap <= 1e-9).all() and found.stop is not Stop.BUDGET:
                return verdict
            if (stiffness >= _STIFFEST * first).any():
                break
            if found.stop is not Stop.BUDGET:
                slow = (gap > 1e-9) & (gap > 0.25 * before)
                stiffness, before = stiffness * np.where(slow, 6, 1), gap
                width = np.maximum(np.minimum(width / 3, 10 * gap * self.scale), 1e-13 * self.scale)
        return verdict._replace(
            converged=False, status="not converged: the multipliers do not settle"
        )

    def _cost(self, theta: np.ndarray) -> float:
        cost = abs(self.plain.rollouts(theta, self.steps).value)
        return cost if cost < math.inf else 0.0

    def _charge(self, stiffness: np.ndarray, width: np.ndarray) -> None:
        for batch, prices in self.objective.prices.items():
            shift = self.values[batch.places] / stiffness
            prices.stiffness[:], prices.width[:] = stiffness, width
            prices.low[:] = self.low[batch.places] - shift
            prices.high[:] = self.high[batch.places] - shift

    def _signals(self, theta: np.ndarray) -> np.ndarray:
        record = self.responses.record(theta, self.clock)
        v = np.concatenate([record[..., watch.channels] for watch in self.watches], axis=2)
        return np.where(np.isinf(self.low) & np.isinf(self.high), 0, v.reshape(self.low.shape))

    def _excess(self, v: np.ndarray, width: np.ndarray | float) -> np.ndarray:
        return excess(v, self.low, self.high, width, np)
