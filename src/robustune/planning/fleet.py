"""From a wiring's batches to the groups of an ensemble, and to one compiled program over them all."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from robustune import compiler
from robustune.describing import inputs
from robustune.planning.course import Course
from robustune.planning.ensemble import Ensemble, Group
from robustune.planning.lines import Lines
from robustune.plants.actuators import Delayed, Saturated
from robustune.policies.policy import Limits
from robustune.problem.batch import Batch
from robustune.problem.loop import ClosedLoop
from robustune.problem.scenario import Cases
from robustune.problem.wiring import Wiring

MOST_STATES = 600  # of all trajectories together


class Leaves(NamedTuple):
    """A batch's arrays: those that its plants share, and the others with a row for each trajectory."""

    shared: Sequence[Any]
    own: Sequence[Any]
    places: Any  # as data, so that plants which are all alike still have rows to loop over


class Fleet:
    """`copies` trajectories of each plant, batch by batch."""

    def __init__(self, wiring: Wiring, copies: int = 1) -> None:
        self.wiring, self.copies, batches = wiring, copies, wiring.batches
        self.order = np.concatenate([b.places for b in batches])  # their places in the user's list
        self.ranks = self.order.argsort()  # and the other way round
        self.lines = [
            Lines.of([wiring.models[i] for i in b.places]).with_memory(np.size(wiring.law.memory))
            for b in batches
        ]
        self.members = [len(b.places) * copies for b in batches]
        self.states = sum(n * own.size for n, own in zip(self.members, self.lines, strict=True))

    @functools.cached_property
    def leaves(self) -> list[Leaves]:
        return [
            Leaves(b.shared, *jax.tree.map(lambda x: x.repeat(self.copies, 0), (b.own, b.places)))
            for b in self.wiring.batches
        ]

    def ensemble(
        self, loops: compiler.Loops, leaves: list[Leaves], steps: int, kind: type[Course] = Course
    ) -> Ensemble:
        """Inside a program. Each course starts at zero, with a weight of 1 and its input as its choice."""
        wiring = self.wiring

        def course(batch: Batch, lines: Lines, shared: Any, row: Any) -> Course:
            member, params = batch.member(shared, row[0]), wiring.parameters.policy.params
            loop = ClosedLoop(member, wiring.law, wiring.ports, params, Cases(None))
            return kind(loops, loop, lines, "while" in batch.primitives)

        each = zip(wiring.batches, self.lines, leaves, self.members, strict=True)
        groups = [
            Group(functools.partial(course, batch, lines, shared), rows, members, lines)
            for batch, lines, (shared, *rows), members in each
        ]
        return Ensemble(loops, groups, steps)

    def bound(self, program: Callable[..., Any], *args: Any, traits: Hashable) -> compiler.Call:
        """`program(fleet, loops, *args)` on the first executor that can run it.

        Fleets that are alike share its code, so `traits` must name the program, and whatever else it reads.
        """
        batches = (batch.identity(Fleet.bound) for batch in self.wiring.batches)
        lines = (part.tobytes() for own in self.lines for part in own)
        identity = traits, *batches, *lines
        for backend in self.wiring.batches[0].executors:
            try:
                return compiler.compile(
                    functools.partial(program, self),
                    [None] * len(args),
                    backend=backend,
                    with_loops=True,
                    identity=identity,
                ).bind(*args)
            except compiler.Unsupported as error:
                lacking = str(error)
        raise ValueError(
            f"A plant, cost or constraint uses {lacking}, which the native executor lacks. Use "
            "backend='auto' or 'xla'."
        )

    def require_room(self, parameters: int, choices: int, steps: int, advice: str) -> None:
        if (states := self.states + parameters) > MOST_STATES:
            raise ValueError(
                f"The trajectories have {states:,} states between them, and the limit is "
                f"{MOST_STATES}, since the work grows with the square of that number. {advice}"
            )
        needed = 8.0 * 8 * steps * (states + 1) * (choices + 1)
        compiler.require_memory(
            needed, f"A plan of {steps:,} steps", "Shorten it, or sample more slowly."
        )


def within_reach(wiring: Wiring, limits: Limits | None) -> Limits | None:
    """The limits, narrowed to where some plant still responds; None unless every plant saturates.

    The best input often lies on a saturation's kink, which the solver can only find as a limit.
    """
    found = []
    for model in wiring.models:
        while isinstance(model, Delayed):
            model = model.inner
        if not isinstance(model, Saturated):
            return None
        found.append((model.low, model.high))
    lows, highs = zip(*found, strict=True)
    reach = np.min(lows, axis=0), np.max(highs, axis=0)
    return Limits(*(reach if limits is None else np.clip(reach, *limits)))


def input_limits(given: Any, nu: int) -> Limits | None:
    limits = Limits.of(given)
    if limits:
        for side in limits:
            inputs.vector(side, "limits", nu, "input", infinite=True)
        if np.isposinf(limits.low).any() or np.isneginf(limits.high).any():
            raise ValueError(f"limits is {limits!r}, which leaves no finite input.")
    return limits
