"""A problem as one compiled program, from a first plan to the best one."""

from __future__ import annotations

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from robustune.compiler import Loops
from robustune.planning.choices import Choices
from robustune.planning.course import Course
from robustune.planning.ensemble import Ensemble, each_step, joined
from robustune.planning.fleet import Fleet, Leaves
from robustune.planning.passes import Plan, forward
from robustune.planning.prices import Prices
from robustune.planning.solver import Search, Solver
from robustune.planning.watch import Watch
from robustune.policies.blocks import taken
from robustune.problem.objective import Objective


class Setting(NamedTuple):
    """What the program reads and no call changes."""

    leaves: list[Leaves]
    cases: list[Any]  # for each batch, its trajectories' scenarios and weights
    table: Any
    fades: Any
    bounds: Any
    ranges: Any


class Outcome(NamedTuple):
    figures: Any  # why it stopped, its rounds, whether it is fragile, and each trajectory's cost
    history: Any
    v: Any
    records: list[Any]
    gains: Any = None
    observation: Any = None
    watched: Any = None
    scale: Any = None
    multipliers: Any = None


class Trajectories:
    """Call `run(tolerance, budget, v)`, with each trajectory's nominal states too if `guessed`."""

    def __init__(
        self,
        objective: Objective,
        choices: Choices,
        watch: Watch,
        ranges: Any,
        exact: bool,
        guessed: bool,
        remembered: int,
    ) -> None:
        self.choices, self.watch, self.ranges, self.fleet = choices, watch, ranges, watch.fleet
        self.exact, self.guessed, self.remembered = exact, guessed, remembered
        self.steps, self.lone = choices.steps, objective.weights.size == 1
        fleet, wiring, cases = watch.fleet, watch.fleet.wiring, objective.cases
        fleet.require_room(0, len(choices.columns), self.steps, "Use tune, or fewer starts.")
        cases = cases if cases.x0.size else cases._replace(x0=None)
        setting = Setting(
            fleet.leaves,
            [
                (
                    cases.taken(np.tile(np.arange(fleet.copies), len(batch.places))),
                    objective.weights[batch.places].ravel(),
                )
                for batch in wiring.batches
            ],
            None if choices.is_direct else choices.table,
            objective.discount ** np.arange(self.steps + 1) if wiring.discounted else None,
            choices.bounds,
            ranges,
        )
        guesses = [
            np.zeros((self.steps + 1, count, batch.example.model.core.start_size))
            for batch, count in zip(wiring.batches, fleet.members, strict=True)
            if guessed
        ]
        traits = "ddp", choices.traits, exact, remembered
        self.run = fleet.bound(
            self._program, 0.0, 0, choices.first, guesses, setting, traits=traits
        )

    def _program(
        self,
        fleet: Fleet,
        loops: Loops,
        tolerance: Array,
        budget: Array,
        v: Array,
        guesses: Any,
        setting: Setting,
    ) -> Outcome:
        def placed(course: Course, row: Any) -> Course:
            (case, weight), fades = row, setting.fades
            course = course.under(**case._asdict())
            return course.but(
                weight=lambda k: weight if fades is None else weight * taken(fades, k),
                steer=self.choices.steer(setting.table, course.loop.r),
            )

        ensemble = fleet.ensemble(loops, setting.leaves, self.steps).altered(placed, setting.cases)
        ensemble = dataclasses.replace(ensemble, bilinear=self.choices.has_gains)
        start, count = ensemble.start(), sum(fleet.members)
        watched = jnp.zeros((self.steps + 1, count * sum(self.watch.sizes)))
        plan = Plan(jnp.zeros((self.steps, len(start))), start, v, jnp.zeros(count), watched)
        tether = None
        if guesses:
            plan, tether = _guessed(ensemble, plan, guesses)
        solver = Solver(
            ensemble,
            start,
            setting.bounds,
            setting.ranges,
            self.exact,
            tolerance,
            budget,
            tether,
            bool(guesses),
        )
        prices = setting.ranges and Prices.of(watched, jnp.float64(1))
        found = solver.solve(plan, jnp.zeros((*v.shape, len(start))), prices, self.remembered)
        plan = found.plan
        costs = jnp.where(found.merit < jnp.inf, plan.costs, jnp.inf)
        figures = jnp.stack([found.stop, found.rounds, _is_fragile(ensemble, start, found)])
        figures = jnp.append(figures.astype(float), costs)
        outcome = Outcome(figures, found.history, plan.v, _records(ensemble, plan))
        if found.prices:
            force = found.prices.force(setting.ranges, plan.watched)
            outcome = outcome._replace(
                watched=plan.watched, scale=found.prices.scale[0], multipliers=force
            )
        if self.lone:
            gains, C = _gains(ensemble, plan, found.change.K)
            outcome = outcome._replace(gains=gains, observation=C)
        return outcome


def _guessed(ensemble: Ensemble, plan: Plan, guesses: list[Array]) -> tuple[Plan, Array]:
    """The plan through these nominal states, and how hard the first rollout is drawn to it."""

    def at(k: Array, v: Array, xs: list[Array]) -> tuple[Array, Array, Array]:
        S = joined(ensemble.each(lambda course, x: course.lifted(x), xs))
        return S, *ensemble.step(k, S, v)[1:]

    v = jnp.concatenate([plan.v, plan.v[-1:]])
    S, costs, watched = each_step(at, v, guesses)
    cost = costs[:-1].sum(0) + ensemble.end(S[-1])[0]
    spread = S.max(0) - S.min(0)
    tether = jnp.where(spread > 0, 10 * abs(cost.sum()) / len(v) / spread**2, 0.0)
    return Plan(S[:-1], S[-1], plan.v, cost, watched), tether


def _is_fragile(ensemble: Ensemble, start: Array, found: Search) -> Array:
    """Whether the policy alone, with its last digits changed, goes far from the plan."""
    plan, change = found.plan, found.change
    rounding = change._replace(v=2.0**-52 * plan.v, K=None)
    last = forward(ensemble, None, start, plan, rounding, jnp.float64(1)).last
    return ~(abs(last - plan.last).max() <= 1e-3 * (abs(plan.S).max() + abs(plan.last).max()))


def _records(ensemble: Ensemble, plan: Plan) -> list[Array]:
    def at(k: Array, S: Array, v: Array) -> list[Array]:
        def seen(course: Course, z: Array) -> Array:
            signals = course.x(z), course.y(k, z), course.loop.r(k), course.input(k, z, v)
            return jnp.concatenate(signals)

        return ensemble.each(seen, ensemble.split(S))

    return each_step(at, *plan.extended())


def _gains(ensemble: Ensemble, plan: Plan, K: Array) -> tuple[Array, Array]:
    """For one trajectory: -du/dz under the solver's feedback, and dy/dz."""

    def at(k: Array, S: Array, v: Array, K: Array) -> Any:
        def slopes(course: Course) -> Any:
            return jax.jacfwd(lambda z: (-course.input(k, z, v + K @ (z - S)), course.y(k, z)))(S)

        return jax.tree.map(lambda rows: rows[0], ensemble.each(slopes)[0])

    return each_step(at, plan.S, plan.v, K)
