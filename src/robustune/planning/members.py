"""From a wiring's batches, and the constraints on them, to the groups of an ensemble."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from robustune import compiler
from robustune.costs.cost import End, Step
from robustune.describing.snapshot import Snapshot, snapshot
from robustune.planning.lines import Lines
from robustune.planning.prices import FEASIBLE, Ranges
from robustune.plants.actuators import Delayed, Saturated
from robustune.policies.policy import Limits
from robustune.problem.batch import Batch
from robustune.problem.wiring import Wiring, example_step
from robustune.requirements.constraints import Constraint
from robustune.requirements.requirement import chosen

MOST_STATES = 600  # of all trajectories together


class Leaves(NamedTuple):
    """A batch's arrays: those that its plants share, and the others with a row for each plant."""

    shared: Sequence[Any]
    own: Sequence[Any]
    places: Any  # as data, so that plants which are all alike still have rows to loop over

    @staticmethod
    def of(batch: Batch, copies: int = 1) -> Leaves:
        own = jax.tree.map(lambda rows: rows.repeat(copies, 0), (batch.own, batch.places))
        return Leaves(batch.shared, *own)


class Watch:
    """The hard constraints of a problem, traced for each batch, with their values in one vector."""

    def __init__(self, wiring: Wiring, constraints: dict[str, Constraint]) -> None:
        self.wiring, self.constraints = wiring, constraints
        self._traced = {batch: self._snapshots(batch) for batch in wiring.batches}
        self.sizes = [fn.size for fn in self._traced[wiring.batches[0]]]
        for batch, functions in self._traced.items():
            for (name, rule), fn, size in zip(
                constraints.items(), functions, self.sizes, strict=True
            ):
                if fn.size != size or {rule.low.size, rule.high.size} - {1, size}:
                    raise ValueError(
                        f"{name} has {fn.size} values on {wiring.names[batch.places[0]]}, but its "
                        f"limits or another plant have {max(rule.low.size, rule.high.size, size)}."
                    )

    def _snapshots(self, batch: Batch) -> list[Snapshot]:
        core, plant = batch.example.model.core, self.wiring.names[batch.places[0]]
        s = example_step(core, memory_of(self.wiring), None)
        functions = []
        for name, rule in self.constraints.items():
            args = {"s": s.end if rule.terminal else s}
            fn = snapshot(rule.fn, f"{name} (on {plant})", args, None, "a number or a vector")
            fields = ("x",) if rule.terminal else ("x", "x_next")
            core.require_meaningful_state(plant, f"{name} reads", reads(fn, args["s"], *fields))
            functions.append(fn.baked())
        return functions

    def reads(self, field: str) -> bool:
        pairs = zip(self.constraints.values(), self._traced[self.wiring.batches[0]], strict=True)
        return any(reads(fn, End if rule.terminal else Step, field) for rule, fn in pairs)

    def needs_input(self, batch: Batch) -> list[bool]:
        pairs = zip(self.constraints.values(), self._traced[batch], strict=True)
        return [not rule.terminal and reads(fn, Step, "u", "x_next") for rule, fn in pairs]

    def on(self, batch: Batch) -> Callable[[Any], Array]:
        """The values at a step or at the end, with zeros for those that do not apply there."""

        def values(s: Any) -> Array:
            s, parts = s._replace(memory=jnp.asarray(s.memory, float), params=None), [jnp.zeros(0)]
            rules = self.constraints.values()
            for rule, fn, early in zip(
                rules, self._traced[batch], self.needs_input(batch), strict=True
            ):
                if isinstance(s, Step):
                    parts.append(jnp.zeros(fn.size) if rule.terminal else fn(s))
                elif rule.terminal or early:
                    parts.append(jnp.zeros(fn.size) if early else fn(s))
                else:
                    idle = jnp.zeros(self.wiring.ports.nu)
                    parts.append(fn(Step(u=idle, x_next=s.x, **s._asdict())))
            return jnp.concatenate(parts)

        return values

    def ranges(
        self, plants: Sequence[Any], scenarios: Sequence[Any], steps: int, from_start: bool
    ) -> Ranges | None:
        """Unless `from_start`, limits on the first state alone are left out, as nothing can move it."""
        if not self.constraints:
            return None
        shape = steps + 1, len(plants), len(scenarios), sum(self.sizes)
        low, high = np.full(shape, -np.inf), np.full(shape, np.inf)
        early, edge = self.needs_input(self.wiring.batches[0]), 0
        for i, (name, rule) in enumerate(self.constraints.items()):
            times = np.arange(steps) if early[i] else np.arange(not from_start, steps + 1)
            where = np.ix_(
                times[-1:] if rule.terminal else times,
                chosen(rule.plants, plants, f"{name}.plants", "plant"),
                chosen(rule.scenarios, scenarios, f"{name}.scenarios", "scenario"),
                edge + np.arange(self.sizes[i]),
            )
            low[where], high[where], edge = rule.low, rule.high, edge + self.sizes[i]
        order = plant_order(self.wiring)
        return Ranges(*(side[:, order].reshape(steps + 1, -1) for side in (low, high)))

    def missed(self, ranges: Ranges, watched: np.ndarray, scale: np.ndarray) -> str:
        """In words, the value that is furthest outside its limits; nothing if none is."""
        with np.errstate(invalid="ignore"):
            excess = np.maximum(watched - ranges.high, ranges.low - watched)
        k, column = np.unravel_index(np.argmax(excess / scale), excess.shape)
        if excess[k, column] <= FEASIBLE * scale[column]:
            return ""
        order = plant_order(self.wiring)
        name = np.repeat(list(self.constraints), self.sizes)[column % sum(self.sizes)]
        plant = self.wiring.names[order[column * len(order) // len(scale)]]
        return f"{name} is missed by {excess[k, column]:.3g} at step {k} on {plant}"

    def by_constraint(self, values: np.ndarray) -> dict[str, np.ndarray]:
        """From the shape of the ranges to (plants, scenarios, steps + 1 unless terminal, entries)."""
        order = plant_order(self.wiring).argsort()
        values = values.reshape(len(values), len(order), -1, sum(self.sizes))[:, order]
        parts = np.split(values.transpose(1, 2, 0, 3), np.cumsum(self.sizes)[:-1], axis=3)
        pairs = zip(self.constraints.items(), parts, strict=True)
        return {name: part[:, :, -1] if rule.terminal else part for (name, rule), part in pairs}


def reads(fn: Snapshot, kind: Step | End | type[Step] | type[End], *fields: str) -> bool:
    return any(fn.reads(kind._fields.index(field)) for field in fields)


def plant_order(wiring: Wiring) -> np.ndarray:
    """The plants' places in the user's list, in the order that an ensemble has them."""
    return np.concatenate([batch.places for batch in wiring.batches])


def lines(wiring: Wiring, batch: Batch) -> Lines:
    active, onward = Lines.of([wiring.models[place] for place in batch.places])
    memory = len(onward) + np.arange(np.size(wiring.law.memory))
    return Lines(np.append(active, memory), np.append(onward, memory))


def memory_of(wiring: Wiring) -> Any:
    """One array whatever the law, so that each field of `s` is one argument of a snapshot."""
    return np.zeros(np.size(wiring.law.memory))


def state_total(wiring: Wiring) -> int:
    return sum(len(batch.places) * lines(wiring, batch).size for batch in wiring.batches)


def saturation(wiring: Wiring) -> Limits | None:
    """The inputs past which no plant responds further, if each saturates what it is given."""
    found = []
    for model in wiring.models:
        while isinstance(model, Delayed):
            model = model.inner
        if not isinstance(model, Saturated):
            return None
        found.append((model.low, model.high))
    lows, highs = zip(*found, strict=True)
    return Limits(np.min(lows, axis=0), np.max(highs, axis=0))


def require_room(states: int, choices: int, steps: int, advice: str) -> None:
    if states > MOST_STATES:
        raise ValueError(
            f"The trajectories have {states:,} states between them, and the limit is {MOST_STATES}, "
            f"since the work grows with the square of that number. {advice}"
        )
    needed = 8.0 * 8 * steps * (states + 1) * (choices + 1)
    compiler.require_memory(
        needed, f"A plan of {steps:,} steps", "Shorten it, or sample more slowly."
    )


def bound(
    program: Callable[..., Any], args: Sequence[Any], executors: Sequence[compiler.Backend]
) -> compiler.Call:
    """`program(loops, *args)` on the first executor that can run it."""
    try:
        axes = [None] * len(args)
        return compiler.compile(program, axes, backend=executors[0], with_loops=True).bind(*args)
    except compiler.Unsupported as lacking:
        if len(executors) > 1:
            return bound(program, args, executors[1:])
        raise ValueError(
            f"A plant, cost or constraint uses {lacking}, which the native executor lacks. Use "
            "backend='auto' or 'xla'."
        ) from None
