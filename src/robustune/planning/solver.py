"""The iteration of `ddp` and `MPC`, whole, as one JAX function."""

from __future__ import annotations

import enum
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from robustune.planning.ensemble import Ensemble
from robustune.planning.passes import Change, Model, Plan, backward, forward
from robustune.planning.prices import FEASIBLE, Prices, Ranges
from robustune.tuning import search

# Damping is a share of the curvature. Up to the second of these it does not hide a saddle.
_LEAST_DAMPING, _SLIGHT_DAMPING, _MOST_DAMPING = 1e-12, 1e-6, 1e16
_SHORTEST_STEP = 2.0**-7
_MOST_IDLE_ROUNDS, _MOST_NUDGES = 12, 3


class Stop(enum.IntEnum):
    RUNNING = 0
    MINIMUM = 1
    BUDGET = 2
    STALLED = 3
    SADDLE = 4
    INFEASIBLE = 5
    OVERFLOW = 6
    UNDEFINED = 7


STATUS = {
    Stop.MINIMUM: search.Stop.MINIMUM.value,
    Stop.BUDGET: search.Stop.BUDGET.value,
    Stop.STALLED: search.Stop.STALLED.value,
    Stop.SADDLE: "not converged: the cost is level here, but its curvature shows no minimum",
    Stop.INFEASIBLE: "not converged: no plan was found that meets the constraints",
    Stop.OVERFLOW: "not converged: the first trajectory or its cost overflows, or is not a number",
    Stop.UNDEFINED: "not converged: the cost's derivatives overflow, or are not numbers",
}


class Damping(NamedTuple):
    asked: Array  # by the line search
    used: Array  # in the last model, which may have needed more to be convex
    needed: Array  # the last time that one did


class Search(NamedTuple):
    """What one round hands to the next."""

    plan: Plan
    merit: Array  # the cost with the penalties; infinite until a plan has been rolled out
    change: Change
    prices: Prices | None
    damping: Damping
    rounds: Array
    idle: Array  # rounds since the merit last fell
    nudges: Array
    history: Array
    stop: Array


@dataclass(frozen=True)
class Solver:
    ensemble: Ensemble
    start: Array  # without the parameters
    bounds: tuple[Array, Array] | None  # on the choices, with a row for each step
    ranges: Ranges | None  # of the watched values
    exact: bool  # DDP, or else iLQR
    tolerance: Any
    budget: Any
    # If given, a first plan that cannot be rolled out is taken as a guess, and followed this hard.
    tether: Array | None = None
    guessed: bool = False  # whether it is so taken in any case

    def solve(self, plan: Plan, K: Array, prices: Prices | None, remembered: int = 1) -> Search:
        """From `plan` under the feedback K. The costs of the first rounds are `remembered`."""
        zero, count, least = jnp.float64(0), jnp.int64(0), jnp.float64(_LEAST_DAMPING)
        p = jnp.zeros(self.ensemble.parameters)
        first = Search(
            plan,
            jnp.float64(jnp.inf),
            Change(jnp.zeros_like(plan.v), K, p, zero, zero, jnp.bool_(True)),
            prices,
            Damping(least, least, least),
            count,
            count,
            count,
            jnp.zeros(remembered),
            jnp.int64(Stop.RUNNING),
        )
        return lax.while_loop(lambda s: s.stop == Stop.RUNNING, self._round, first)

    def _round(self, s: Search) -> Search:
        """Take the change found last round, and find the next."""
        size, plan, merit = self._line_search(s)
        guessing = self.tether is not None and (merit == jnp.inf) & (s.rounds == 0)
        fall, prices = s.merit - merit, s.prices
        idle = jnp.where(fall > self._negligible(s.merit, s.change), 0, s.idle + 1)
        met, hopeless = jnp.bool_(True), jnp.bool_(False)
        if prices and self.ranges:
            prices, repriced = self._repriced(s, plan, size)
            merit = jnp.where(merit < jnp.inf, self._merit(plan, prices), merit)
            idle = jnp.where(repriced, 0, idle)
            met, hopeless = prices.error(self.ranges, plan.watched) <= FEASIBLE, prices.is_hopeless
        asked = _first_of(
            (s.merit == jnp.inf, _LEAST_DAMPING),
            (size == 1, _lowered(s.damping.asked, 4)),
            (size == 0.5, s.damping.asked),
            (size > 0, _raised(s.damping.used, 4)),
            (True, 10 * jnp.maximum(s.damping.used, 1e-3)),
        )
        # Where iLQR's model crawls, it takes turns with DDP's, damped until that is convex.
        insist = (fall < 1e-3 * abs(merit)) & (s.damping.used <= s.damping.asked)
        left = jnp.where(s.merit == jnp.inf, abs(plan.costs.sum()), s.change.gain)
        change, model = self._change(
            plan, prices, s.damping._replace(asked=asked), insist, guessing, left
        )
        convexed = model.damping > asked
        level = (change.gain <= self._negligible(merit, change)) & change.convex
        sound = (model.damping <= _SLIGHT_DAMPING) & (model.exact == 1 if self.exact else True)
        sound &= left <= 1e-8 * abs(merit) + change.noise if self.ensemble.bilinear else True
        saddle = level & convexed & (model.damping > _SLIGHT_DAMPING)
        spent = s.rounds >= self.budget + self.guessed
        # One more step doubles the digits of the inputs, though the cost can barely tell.
        polished = spent | ((idle > 0) & (s.merit < jnp.inf))
        polished |= change.gain <= 1e-6 * self._negligible(merit, change)
        stop = _first_of(
            (guessing & change.convex, Stop.RUNNING),
            (merit == jnp.inf, Stop.OVERFLOW),
            (~change.convex, Stop.UNDEFINED),
            (level & sound & met & polished, Stop.MINIMUM),
            (hopeless & ~met, Stop.INFEASIBLE),
            (saddle & (s.nudges >= _MOST_NUDGES), Stop.SADDLE),
            (idle > _MOST_IDLE_ROUNDS, Stop.STALLED),
            (spent, Stop.BUDGET),
            (True, Stop.RUNNING),
        )
        return Search(
            plan,
            merit,
            _nudged(change, plan, merit, saddle),
            prices,
            Damping(asked, model.damping, jnp.where(convexed, model.damping, s.damping.needed)),
            s.rounds + 1,
            idle,
            s.nudges + saddle,
            s.history.at[s.rounds].set(plan.costs.sum(), mode="drop"),
            stop.astype(int),
        )

    def _negligible(self, merit: Array, change: Change) -> Array:
        return self.tolerance * abs(merit) + change.noise

    def _merit(self, plan: Plan, prices: Prices | None) -> Array:
        cost = plan.costs.sum()
        return cost + prices.penalty(self.ranges, plan.watched) if prices and self.ranges else cost

    def _line_search(self, s: Search) -> tuple[Array, Plan, Array]:
        """Halve the change until it saves a tenth of what was expected. The size is 0 if none does."""
        fresh = s.merit == jnp.inf
        slack = 1e-15 * abs(s.merit) + s.change.noise

        def attempt(state: Any) -> Any:
            size = state[0] / 2
            trial = forward(self.ensemble, self.bounds, self.start, s.plan, s.change, size)
            merit = self._merit(trial, s.prices)
            enough = s.merit - merit + slack >= 0.1 * size * s.change.gain
            return size, jnp.isfinite(merit) & (fresh | enough), trial, merit

        shortest = jnp.where(s.rounds == 0, 1.0, _SHORTEST_STEP)
        if self.guessed:  # a guess is not rolled out until it has feedback
            shortest = jnp.where(s.rounds == 0, 2.0, shortest)
        size, found, trial, merit = lax.while_loop(
            lambda state: ~state[1] & (state[0] > shortest),
            attempt,
            (jnp.float64(2), jnp.bool_(False), s.plan, s.merit),
        )
        return chosen(found, (size, trial, merit), (0.0, s.plan, s.merit))

    def _repriced(self, s: Search, plan: Plan, size: Array) -> tuple[Prices, Array]:
        """New multipliers, once they have more to give than the plan has."""
        assert s.prices and self.ranges
        errors = s.prices.errors(self.ranges, plan.watched)
        offered = jnp.sum(s.prices.stiffness * errors**2)
        due = s.change.gain <= offered + self._negligible(s.merit, s.change)
        # A short or damped step understates what the plan has left to give.
        due &= ((size == 1) & (s.damping.asked <= 1e-3)) | (s.idle > 3)
        due &= s.prices.error(self.ranges, plan.watched) > FEASIBLE
        first = s.prices.scaled(self.ranges, plan.watched, plan.costs.sum())
        later = chosen(due, s.prices.updated(self.ranges, plan.watched), s.prices)
        return chosen(s.merit == jnp.inf, first, later), due

    def _change(
        self, plan: Plan, prices: Any, damping: Damping, insist: Array, guessing: Any, left: Array
    ) -> tuple[Change, Model]:
        """From DDP's model if that is convex, or else from iLQR's, or else with more damping."""
        force = stiffness = plan.watched
        if self.ranges:
            force = prices.force(self.ranges, plan.watched)
            stiffness = prices.curvature(self.ranges, plan.watched)
        cost = abs(plan.costs.sum())
        floor = 1e-6 * jnp.where(cost > 0, cost, 1e-90) / self.ensemble.steps
        tether = None if self.tether is None else jnp.where(guessing, self.tether, 0.0)
        # A gain whose input has died away could otherwise change by any amount, and wreck the step.
        anchor = (
            (0.01 * left + self.tolerance * cost) / self.ensemble.steps
            if self.ensemble.bilinear
            else None
        )
        exact = jnp.where(guessing, 0.0, 1.0) if self.exact else None

        def attempt(state: tuple[Change, Model, Model]) -> tuple[Change, Model, Model]:
            model = state[2]
            change = backward(self.ensemble, self.bounds, plan, force, stiffness, model)
            more = jnp.maximum(_raised(model.damping, 2), _lowered(damping.needed, 2))
            following = model._replace(damping=more)
            if self.exact:
                plainer = model._replace(exact=jnp.float64(0))
                following = chosen((model.exact == 1) & ~insist, plainer, following)
            return change, model, following

        model = Model(exact, damping.asked, floor, anchor, tether)
        shape, zero = (*plan.v.shape, len(plan.last)), jnp.float64(0)
        p = jnp.zeros(self.ensemble.parameters)
        blank = Change(plan.v, jnp.zeros(shape), p, zero, zero, jnp.bool_(False))
        change, model, _ = lax.while_loop(
            lambda state: ~state[0].convex & (state[2].damping <= _MOST_DAMPING),
            attempt,
            (blank, model, model),
        )
        return change, model


def _nudged(change: Change, plan: Plan, merit: Array, saddle: Array) -> Change:
    """At a saddle, a small step in a fixed random direction, which may cost a little."""
    direction = lax.reshape(np.random.default_rng(0).normal(size=plan.v.size), plan.v.shape)
    return change._replace(
        v=change.v + jnp.where(saddle, 1e-3, 0.0) * (1 + abs(plan.v)) * direction,
        noise=change.noise + jnp.where(saddle, 1e-5 * abs(merit), 0.0),
    )


def _raised(damping: Array, factor: float) -> Array:
    return jnp.maximum(damping * jnp.where(damping < 1e-3, 10, factor), _SLIGHT_DAMPING)


def _lowered(damping: Array, factor: float) -> Array:
    lower = damping / jnp.where(damping < 1e-3, 10, factor)
    return jnp.where(damping > 5 * _SLIGHT_DAMPING, lower, _LEAST_DAMPING)


def _first_of(*cases: tuple[Any, Any]) -> Array:
    """The value of the first case that holds."""
    value = jnp.float64(cases[-1][1])
    for holds, own in cases[-2::-1]:
        value = jnp.where(holds, jnp.float64(own), value)
    return value


def chosen(condition: Any, if_true: Any, if_false: Any) -> Any:
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), if_true, if_false)
