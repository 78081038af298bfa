"""Runs of a problem with noise added to the policy's input, a step at a time.

Compiled code does all but a black box's own step. It runs twice for that: once to find what the
box receives through its delays and limits, and again with the box's answer.
"""

from __future__ import annotations

import contextlib
import dataclasses
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.flatten_util import ravel_pytree

from robustune.compiler import require_memory
from robustune.costs.cost import Step
from robustune.costs.reward import Rewarded
from robustune.describing import inputs
from robustune.plants.boxes import Boxed, box_of
from robustune.problem import Problem
from robustune.problem.batch import Batch, Trajectory
from robustune.problem.draws import Draw
from robustune.problem.loop import ClosedLoop, Member
from robustune.problem.wiring import require_sampled

_FADED = 1e-6  # the discount at which an endless run is cut off


class Record(NamedTuple):
    """Each array leads with (steps + 1, plants, runs). The last cost is the terminal one."""

    table: np.ndarray  # the costs and the signals side by side, as they were run
    costs: np.ndarray  # not discounted
    going: np.ndarray  # False once an environment has ended the run
    measured: np.ndarray
    y: np.ndarray
    r: np.ndarray
    u: np.ndarray
    x: np.ndarray  # padded with zeros to the longest nominal state
    w: np.ndarray  # and likewise

    @property
    def signals(self) -> tuple[np.ndarray, ...]:
        return self[3:]


class _Lanes(NamedTuple):
    """What compiled code reads for each run."""

    z: Any
    x0: Any
    seed: Any
    push: Any
    answer: Any
    reward: Any


class Sampler(contextlib.ExitStack):
    """Runs every scenario `copies` times on every plant. Copies stand next to each other."""

    def __init__(self, problem: Problem, steps: int, copies: int) -> None:
        super().__init__()
        objective, self.steps = problem._route.calm, steps
        self.wiring = objective.wiring.watching(costs=True)  # whose executors are its own
        rows = np.arange(objective.cases.total).repeat(copies)
        self.cases, self.weights = objective.cases.taken(rows), objective.weights[:, rows]
        self.fades = objective.discount ** np.arange(self.steps + 1)
        starts = [scenario.start is not None for scenario in problem.scenarios]
        self.given = np.array(starts or [True] * objective.cases.total)[rows]
        self.boxes, noise = {}, problem._given["noise"]
        for i, (plant, name) in enumerate(zip(problem.plants, self.wiring.names, strict=True)):
            if box := box_of(plant):
                if box.keeps_state and noise and noise.start is not None:
                    raise ValueError(f"{name} chooses its own starts, so leave noise.start out.")
                box.require_fit(name, self.steps, any(self.given))
                self.boxes[i] = box.runs(plant.params, name)
                self.callback(self.boxes[i].close)
        cores, (_, ny, nu) = [model.core for model in self.wiring.models], self.wiring.ports
        self.sizes = ny, ny, ny, nu, max(c.nominal_size for c in cores), max(c.nw for c in cores)
        require_memory(
            80.0 * (self.steps + 1) * self.weights.size * sum(self.sizes),
            f"A record of {self.weights.size:,} runs of {self.steps:,} steps",
            "Use fewer runs at once, or a shorter duration.",
        )
        self._calls = [self._bound(batch) for batch in self.wiring.batches]

    def _bound(self, batch: Batch) -> tuple[Batch, Any, _Lanes]:
        core, batch.layout = batch.example.model.core, None  # which only sweeps need
        sizes = batch.state_count, core.start_size, 1, core.nu, core.nx, 1
        lanes = _Lanes(*(np.zeros((len(batch.places), self.cases.total, n)) for n in sizes))
        return batch, batch.bind(_step, (self.wiring.parameters.theta, 0), self.cases, lanes), lanes

    def run(self, theta: np.ndarray, pushes: np.ndarray, seeds: np.ndarray) -> Record:
        """`pushes` are added to the inputs. Runs with one seed meet the same starts and noise."""
        shape = self.steps + 1, *self.weights.shape
        edges = np.cumsum([1, *self.sizes])
        table, going = np.zeros((*shape, edges[-1])), np.ones(shape, bool)
        for batch, call, lanes in self._calls:
            places, dt = batch.places, self.wiring.ports.dt
            boxes = [
                (i, place, self.boxes[place])
                for i, place in enumerate(places)
                if place in self.boxes
            ]
            lanes.seed[..., 0], lanes.x0[:] = seeds, self.cases.x0 if self.cases.x0.size else 0
            for i, _, box in boxes:
                lanes.x0[i] = box.begin(lanes.x0[i], self.given, seeds)
            own, cut = pushes[:, places], edges[4] + batch.example.model.core.nominal_size

            def keep(k: int, row: np.ndarray, places: Any = places, cut: int = cut) -> None:
                table[k, places, :, :cut] = row[..., :cut]
                if loads := row.shape[-1] - cut:
                    table[k, places, :, edges[5] : edges[5] + loads] = row[..., cut:]

            for k in range(self.steps):
                lanes.push[:] = own[k]
                x, u = call(theta, k, steps=1)[3:] if boxes else (None, None)
                for i, place, box in boxes:
                    answers = box.step(k * dt, x[i], u[i])  # type: ignore[index]
                    lanes.answer[i], lanes.reward[i, :, 0], going[k + 1, place] = answers
                lanes.z[:], row, last, *_ = call(theta, k, steps=1)
                keep(k, row)
            keep(self.steps, last)
        return Record(table, table[..., 0], going, *np.split(table, edges[:-1], axis=-1)[1:])

    def totals(self, record: Record) -> np.ndarray:
        """Each run's weighted cost, which is infinite if it diverged."""
        totals = np.tensordot(self.fades, record.costs, 1)
        sound = np.isfinite(totals) & np.isfinite(record.x[-1]).all(axis=-1)
        return np.where(sound, self.weights * totals, np.where(self.weights > 0, math.inf, 0))

    def direct_gradient(self, theta: np.ndarray, record: Record, counts: np.ndarray) -> np.ndarray:
        """Of costs that read the policy's parameters or memory, with every signal held as it was."""
        total = np.zeros(len(theta))
        for batch in self.wiring.batches:
            if np.size(self.wiring.law.memory) or _is_rewarded(batch.example) or batch.sees_params:
                each = [np.moveaxis(x[:, batch.places], 0, 2) for x in (counts, *record.signals)]
                total += batch.bind(_direct, (theta,), self.cases, each, True)(steps=self.steps)
        return total


def steps_of(problem: Problem, who: str) -> int:
    if not isinstance(problem, Problem):
        raise TypeError(f"{who} needs a Problem, but got a {type(problem).__name__}.")
    inputs.require_64_bits()
    require_sampled(dict(zip(problem._route.calm.wiring.names, problem.plants, strict=True)))
    if problem._demands or problem.combine != "sum":
        raise ValueError(
            "Sampled runs give a summed cost alone, but the problem has requirements, hard "
            "constraints or combine='worst'. Put what matters in the cost, or use a `penalty`."
        )
    if problem.steps is None and problem._route.calm.discount == 1:
        raise ValueError("A sampled run needs an end. Use problem.but(duration=...).")
    return problem.steps or math.ceil(math.log(_FADED) / math.log(problem._route.calm.discount))


def _is_rewarded(member: Member) -> bool:
    return isinstance(core := member.model.core, Boxed) and core.box.keeps_state


def _charged(loop: ClosedLoop, s: Step, reward: Any) -> Array:
    if _is_rewarded(loop.member):
        s = Rewarded(*s)
        s.reward = reward
    return sum((term(s) for term in loop.member.cost), jnp.zeros(()))


def _step(own: Trajectory, theta: Array, k: Array, lane: _Lanes) -> Any:
    """The next state; this step's row of the record, and the last row if it is last; the box's inputs."""
    loop, asked = own.at(theta), []
    member, draw = loop.member, None

    def answered(t: Array, x: Array, u: Array, params: Any) -> Array:
        asked.extend([x, u])
        return lane.answer

    if isinstance(core := member.model.core, Boxed):
        model = member.model.with_functions(dataclasses.replace(core.functions, f=answered))
        member = dataclasses.replace(member, model=model)
    if member.noise:
        draw = Draw(lane.seed[0].astype(int), 1.0, None, "samples", True)
    loop = dataclasses.replace(loop, member=member, case=loop.case._replace(x0=lane.x0, draw=draw))
    start, state_of = ravel_pytree(loop.start())
    z = state_of(jnp.where(k == 0, start, lane.z))
    mean, memory = loop.act(k, z)
    limits = getattr(own.batch.wiring.parameters.policy, "limits", None)
    u = limits.clip(mean + lane.push) if limits else mean + lane.push
    following = loop.advance(k, z, (u, memory))

    def row(cost: Array, k: Array, z: Any) -> Array:
        signals = loop.measured(k, z), loop.y(k, z), loop.r(k), u, loop.x(z), loop.w(k)
        return jnp.concatenate([cost[None], *signals])

    cost = _charged(loop, loop.seen(k, z, (u, memory), following), lane.reward[0])
    last = row(loop.finish(k + 1, following), k + 1, following)
    return ravel_pytree(following)[0], row(cost, k, z), last, *asked


def _direct(own: Trajectory, theta: Array, each: Any) -> Array:
    counts, measured, y, r, u, x, w = each
    core, steps = own.member.model.core, len(counts) - 1
    x, w = x[:, : core.nominal_size], w[:, : core.nw]

    def total(theta: Array) -> Array:
        loop = own.at(theta)

        def seen(k: Any, memory: Any) -> Step:
            after = x[jnp.minimum(k + 1, steps)]
            return Step(loop.time(k), k, x[k], y[k], u[k], r[k], w[k], after, memory, loop.params)

        def step(memory: Any, k: Array) -> Any:
            _, following = loop.law.act(loop.params, k, loop.time(k), memory, measured[k], r[k])
            return following, counts[k] * _charged(loop, seen(k, memory), 0.0)

        memory, costs = lax.scan(step, loop.law.first(loop.params), jnp.arange(steps))
        end = seen(jnp.int64(steps), memory).end
        return costs.sum() + counts[steps] * sum(term(end) for term in loop.member.terminal)

    return jax.grad(total)(theta)
