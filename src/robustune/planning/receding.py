"""One step of an `MPC`, whole, as a JAX function: estimate, aim, solve, shift."""

from __future__ import annotations

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from robustune.compiler import Loops
from robustune.describing.leaves import pytree, static
from robustune.planning import estimation, targets
from robustune.planning.ensemble import Ensemble, each_step, joined
from robustune.planning.estimation import Covariances, Estimate
from robustune.planning.fleet import Fleet, Leaves
from robustune.planning.horizon import Horizon
from robustune.planning.passes import Plan
from robustune.planning.prices import Prices
from robustune.planning.solver import Search, Solver, Stop, chosen
from robustune.planning.targets import Foreseen, Target


class Warm(NamedTuple):
    """The last plan, a step on."""

    S: Any
    v: Any
    K: Any
    p: Any
    multipliers: Any
    hardening: Any


class Memory(NamedTuple):
    """The lists have an entry for each batch, with a row for each of its models."""

    u: Any  # the input last applied
    elapsed: Any
    known: Any  # whether the estimates rest on a measurement
    failures: Any  # in a row
    samples: Any  # how many errors the fading sums hold
    estimates: list[Estimate]
    targets: list[Target] | None
    aimed_at: Any  # the reference that they were found for
    warm: Warm


class Account(NamedTuple):
    """Of one step. Models are in the order of the batches."""

    figures: Any  # why the solve stopped, its rounds, its cost, and whether a target was lost
    weights: Any
    u: Any  # (steps, models, nu)
    x: list[Any]  # for each batch: (steps + 1, models, nx)
    K: Any
    watched: Any
    scale: Any


@pytree
class Receding:
    """All that no step changes. Its numbers are data, so controllers that are alike share their code."""

    horizon: Horizon
    first: Memory
    leaves: list[Leaves]
    prior: Any
    branches: Any  # for each model, a row that marks its own inputs
    noise: list[Covariances]
    bounds: Any
    ranges: Any
    tolerance: Any
    fading: Any  # of the prediction errors on each step, if the weights adapt
    floor: Any
    drifting: Any  # the share of each correction that joins the drift, if offset-free
    idle_input: Any  # at which the target's cost is taken, if offset-free
    most_change: Any  # of the input in one step, if that is limited
    exact: bool = static()
    valued: bool = static()  # whether the targets give a terminal cost
    learns: bool = static()  # whether that follows the solves
    follows: bool = static()  # whether the targets depend on the reference
    moving: bool = static()  # or on the time or the drift

    def step(
        self, fleet: Fleet, loops: Loops, y: Array, r: Array, memory: Memory, budget: Array
    ) -> tuple[Memory, Account]:
        horizon = self.horizon
        models = fleet.ensemble(loops, self.leaves, horizon.steps, Foreseen)
        models = models.altered(lambda course: course.under(r=r).after(memory.elapsed))
        before, now = self._estimated(models, memory, y)
        weights = self.prior
        if self.fading is not None:
            errors = jnp.concatenate([own.errors for own in now.estimates])
            weights = estimation.adapted(self.prior, errors, now.samples, self.floor)
        if self.drifting is not None:
            drifts = [own.drift for own in now.estimates]
            models = models.altered(lambda course, drift: course.but(drift=drift), drifts)
        aims, found = self._aimed(models, now, r[-1])
        ensemble = self._ensemble(models, aims, weights)
        search = self._solved(ensemble, now, budget)
        plan = search.plan

        failed = (search.stop == Stop.OVERFLOW) | (search.stop == Stop.UNDEFINED)
        inputs, states = _signals(ensemble, plan)
        if self.learns and aims:
            aims = self._learned(models, aims, plan, inputs)
        warm = self._shifted(search, inputs, weights)
        u = inputs[0, 0] if horizon.free else weights @ inputs[0]
        solved = now._replace(u=u, failures=0 * now.failures, targets=aims, warm=warm)
        solved = solved._replace(aimed_at=jnp.where(found, r[-1], jnp.nan))
        following = chosen(failed, self._after_failure(before), solved)
        figures = search.stop, search.rounds, jnp.where(failed, jnp.nan, plan.costs.sum()), ~found
        account = Account(
            jnp.stack([jnp.float64(figure) for figure in figures]),
            weights,
            inputs,
            states,
            plan.last[ensemble.states :],
            search.prices and plan.watched,
            search.prices and search.prices.scale[0],
        )
        u = following.u
        if self.most_change is not None:
            u = jnp.clip(u, memory.u - self.most_change, memory.u + self.most_change)
        return following._replace(u=horizon.clipped(u), elapsed=now.elapsed + 1), account

    def _estimated(self, models: Ensemble, memory: Memory, y: Array) -> tuple[Memory, Memory]:
        """The memory before this measurement, and after it."""
        counts = memory.known * jnp.isfinite(y).any()
        fading = jnp.where(counts > 0, 0.0 if self.fading is None else self.fading, 1.0)

        def update(course: Foreseen, own: Estimate, first: Estimate, noise: Any) -> Any:
            before = estimation.predicted(course, own, memory.u, noise)
            before = chosen(memory.elapsed > 0, before, own)
            before = chosen(_is_finite(before), before, first)
            if np.size(course.loop.law.memory):
                before = before._replace(z=before.z.at[-self.horizon.nu :].set(memory.u))
            after, error = estimation.corrected(course, before, y, noise)
            if self.drifting is not None:
                drift = after.drift + counts * self.drifting * (after.z - before.z)
                after = after._replace(drift=drift)
            if self.fading is not None:
                errors = fading * after.errors + counts * estimation.squared(error, y)
                after = after._replace(errors=errors)
            return before, after

        both = models.each(update, memory.estimates, self.first.estimates, self.noise)
        return memory._replace(estimates=[before for before, _ in both]), memory._replace(
            estimates=[after for _, after in both],
            known=jnp.maximum(memory.known, jnp.isfinite(y).any()),
            samples=fading * memory.samples + counts,
        )

    def _aimed(
        self, models: Ensemble, memory: Memory, r: Array
    ) -> tuple[list[Target] | None, Array]:
        """The targets, and whether each was found. One that was not stays as it was."""
        if not ((self.follows or self.moving) and memory.targets):
            return memory.targets, jnp.bool_(True)

        known = False if self.moving else (r == memory.aimed_at).all()

        def aim(course: Foreseen, old: Target) -> tuple[Target, Array]:
            course, first = targets.unlimited(course), old
            if self.drifting is not None:  # effort must not be traded against an offset
                course, first = course.but(seen_input=self.idle_input), old._replace(u=memory.u)
            new, found = targets.resting(course, self.horizon.steps, first, known)
            return chosen(found, new, old), found

        both = models.each(aim, memory.targets)
        return [new for new, _ in both], joined([found for _, found in both]).all()

    def _ensemble(self, models: Ensemble, aims: list[Target] | None, weights: Array) -> Ensemble:
        horizon, none = self.horizon, [None] * len(models.groups)
        tilts: Any = none
        centre = None
        if aims and self.drifting is not None:
            tilts = models.each(self._tilt, aims)
            aims = [aim._replace(V_z=jnp.zeros_like(aim.V_z)) for aim in aims]
        if aims and horizon.parameters:
            ends = models.each(lambda c, aim: (aim.u, c.y(jnp.int64(horizon.steps), aim.z)), aims)
            centre = [weights @ jnp.concatenate(rows) for rows in zip(*ends, strict=True)]

        def change(course: Foreseen, weight: Any, branch: Any, aim: Any, tilt: Any) -> Any:
            return course.but(
                weight=lambda k: weight[0],
                steer=horizon.steer(branch, centre),
                target=aim if self.valued else None,
                tilt=tilt,
            )

        branches = models.shared_out(self.branches.ravel())
        ensemble = models.altered(change, models.shared_out(weights), branches, aims or none, tilts)
        return dataclasses.replace(ensemble, parameters=horizon.parameters, parting=horizon.parting)

    def _tilt(self, course: Foreseen, aim: Target) -> tuple[Array, Array]:
        slope = targets.plain_expansion(course, self.horizon.steps, aim.z, aim.u).gradient
        return jnp.append(aim.z, aim.u), slope

    def _solved(self, ensemble: Ensemble, memory: Memory, budget: Array) -> Search:
        warm, start = memory.warm, joined([own.z for own in memory.estimates])
        here = jnp.append(start, warm.p)
        cold = (memory.elapsed == 0) | (memory.failures > 1)
        S = jnp.where(cold, here, warm.S)
        plan = Plan(
            S, here, warm.v, jnp.zeros(self.horizon.models), jnp.zeros_like(warm.multipliers)
        )
        solver = Solver(
            ensemble,
            start,
            self.bounds,
            self.ranges,
            self.exact,
            self.tolerance,
            budget,
            tether=jnp.zeros_like(here),
        )
        return solver.solve(
            plan, warm.K, self.ranges and Prices.of(warm.multipliers, warm.hardening)
        )

    def _learned(
        self, models: Ensemble, aims: list[Target], plan: Plan, inputs: Array
    ) -> list[Target]:
        def learn(course: Foreseen, aim: Target, z: Array, u: Array) -> Target:
            u = u.reshape(self.horizon.nu, -1)
            return aim._replace(V_zz=targets.learned(targets.unlimited(course), aim.V_zz, z.T, u.T))

        by_model = models.shared_out(inputs.reshape(len(inputs), -1).T)
        return models.each(learn, aims, models.split(plan.S.T), by_model)

    def _shifted(self, search: Search, inputs: Array, weights: Array) -> Warm:
        plan, first = search.plan, self.first.warm
        multipliers, hardening = first.multipliers, first.hardening
        if search.prices:
            multipliers, hardening = search.prices.carried(self.ranges, plan.watched)
            hopeless = search.stop == Stop.INFEASIBLE
            multipliers = jnp.where(hopeless, 0.0, multipliers)
            hardening = jnp.where(hopeless, first.hardening, hardening)
        return Warm(
            jnp.concatenate([plan.S[1:], plan.last[None]]),
            self.horizon.choices(_shift(inputs), weights),
            _shift(search.change.K),
            plan.last[len(plan.last) - self.horizon.parameters :],
            multipliers,
            hardening,
        )

    def _after_failure(self, memory: Memory) -> Memory:
        """Go on with the last plan, as if nothing had been measured. If that fails too, begin afresh."""
        warm, first = memory.warm, self.first
        u = warm.v[0, : self.horizon.nu] if self.horizon.free else memory.u
        warm = warm._replace(S=_shift(warm.S), v=_shift(warm.v), K=jnp.zeros_like(warm.K))
        kept = memory._replace(warm=warm._replace(multipliers=first.warm.multipliers))
        fresh = first._replace(warm=kept.warm._replace(p=first.warm.p))
        return chosen(memory.failures > 0, fresh, kept)._replace(u=u, failures=memory.failures + 1)


def _signals(ensemble: Ensemble, plan: Plan) -> tuple[Array, list[Array]]:
    """Each model's inputs, and each batch's nominal states."""

    def at(k: Array, S: Array, v: Array) -> tuple[Array, list[Array]]:
        c = jnp.append(S[ensemble.states :], v)
        both = ensemble.each(lambda own, z: (own.input(k, z, c), own.x(z)), ensemble.split(S))
        return jnp.concatenate([u for u, _ in both]), [x for _, x in both]

    u, x = each_step(at, *plan.extended())
    return u[:-1], x


def _shift(rows: Array) -> Array:
    return jnp.concatenate([rows[1:], rows[-1:]])


def _is_finite(tree: Any) -> Array:
    return jnp.stack([jnp.isfinite(leaf).all() for leaf in jax.tree.leaves(tree)]).all()
