"""Plants of one structure, and the compiled programs that run them side by side."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Sequence
from dataclasses import is_dataclass, replace
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from robustune import compiler
from robustune.describing.leaves import Marked, is_shared
from robustune.describing.snapshot import Snapshot, snapshot
from robustune.plants.actuators import RateLimited, Saturated
from robustune.plants.models import Wrapper
from robustune.problem.collection import Collected, Layout
from robustune.problem.loop import ClosedLoop, Member, Prices
from robustune.problem.scenario import Cases
from robustune.problem.spreading import SPREADING
from robustune.sweeps import System

if TYPE_CHECKING:
    from robustune.problem.wiring import Wiring

PLANTS, CASES, BOTH = 0, 1, (0, 1)  # the axes of a batch
ROUNDING = {"floor", "ceil", "round", "rem", "to_int"}
_KINKS = {"abs", "sign", "select_n", "clamp", "cond", "while", "sort", "sqrt", "pow", "atan2"}
_KINKS |= {"max", "min", "reduce_max", "reduce_min", "lt", "le", "gt", "ge", "custom_jvp_call"}


class Trajectory:
    """What a program knows of its own item in the batch, traced."""

    def __init__(
        self,
        batch: Batch,
        loops: compiler.Loops,
        data: Sequence[Any],
        case: Cases,
        prices: Prices | None,
    ) -> None:
        self.batch, self.loops, self.case, self.prices = batch, loops, case, prices
        self.frozen, self.member = data[0], batch.member(*data[1:])

    def build(self, pieces: Sequence[Any]) -> System:
        wiring, layout = self.batch.wiring, self.batch.layout
        params, law = wiring.parameters.assembled(pieces, self.frozen), wiring.law
        if layout and layout.blocks.returns:  # nothing else reads `params`, so they are never built
            tables = self._tables(pieces)
            law = replace(law, act=lambda _, *args: wiring.law.act(tables, *args))
        loop = ClosedLoop(self.member, law, wiring.ports, params, self.case, self.prices)
        spreading = self.case.draw and SPREADING.get(self.case.draw.method)
        return spreading(loop, self.loops) if spreading else loop

    def _tables(self, pieces: Sequence[Any]) -> Any:
        assert self.batch.layout
        lazily = self.batch.layout.blocks.returns
        return self.batch.wiring.parameters.assembled(pieces, self.frozen, lazily)

    def collection(self, pieces: Sequence[Any]) -> Collected:
        """The same, for a batch that has a `layout`."""
        return Collected(
            **vars(self.build(pieces)), layout=self.batch.layout, tables=self._tables(pieces)
        )

    def pieces(self, theta: Any) -> list[Any]:
        return self.batch.wiring.parameters.pieces(theta)

    def at(self, theta: Any) -> Any:
        return self.build(self.pieces(theta))


class Batch:
    """`places` says where its plants stand in the user's list; `leaves` holds each one's arrays."""

    def __init__(
        self,
        wiring: Wiring,
        places: Sequence[int],
        example: Member,
        leaves: Sequence[Sequence[np.ndarray]],
        executors: Sequence[compiler.Backend],
    ) -> None:
        self.wiring, self.places, self.executors = wiring, np.array(places), list(executors)
        self.example, self.fallback_reason = example, ""
        marked, self._structure = jax.tree.flatten(example, lambda x: isinstance(x, Marked))
        stacks = list(map(_stacked, zip(*leaves, strict=True)))
        self._marks = [
            (type(leaf), leaf.common(stack)) if isinstance(leaf, Marked) else None
            for leaf, stack in zip(marked, stacks, strict=True)
        ]
        # Each leaf is in one of these, and None in the other.
        self.shared = [stack[0, ...] if is_shared(stack) else None for stack in stacks]
        self.own = [
            x if same is None else None for x, same in zip(stacks, self.shared, strict=True)
        ]
        self._programs: dict[Any, compiler.Program] = {}

    @functools.cached_property
    def first(self) -> Member:
        with jax.ensure_compile_time_eval():  # it outlives any trace that asks for it
            return self.first_in_trace()

    def first_in_trace(self) -> Member:
        return self.member(self.shared, [x if x is None else x[0] for x in self.own])

    @functools.cached_property
    def state_count(self) -> int:
        return self.first.model.state_count + np.size(self.wiring.law.memory)

    def member(self, shared: Sequence[Any], own: Sequence[Any]) -> Member:
        leaves = (b if a is None else a for a, b in zip(shared, own, strict=True))
        pairs = zip(self._marks, leaves, strict=True)
        return jax.tree.unflatten(
            self._structure, [mark[0].resolved(mark[1], x) if mark else x for mark, x in pairs]
        )

    def identity(self, program: Callable[..., Any]) -> tuple[Any, ...] | None:
        """All that a program's trace may depend on, so that problems which are alike share its code.

        None for a program that has state of its own, as a closure or a bound method does.
        """
        plain = inspect.isfunction(program) and not program.__closure__
        if not plain and not is_dataclass(program):
            return None
        marks = (m and (m[0], None if m[1] is None else m[1].tobytes()) for m in self._marks)
        return program, self._structure, *marks, frozenset(self.primitives), self.wiring.identity

    @functools.cached_property
    def primitives(self) -> set[str]:
        """What the user's functions are made of."""
        leaves = jax.tree.leaves(self.example, lambda x: isinstance(x, Snapshot))
        snapshots = [x for x in (*leaves, *self.wiring.law.snapshots) if isinstance(x, Snapshot)]
        return set().union(*(snapshot.primitives for snapshot in snapshots))

    @functools.cached_property
    def layout(self) -> Layout | None:
        """Of the policy's blocks, if it has any and sweeps can leave the idle ones alone."""
        if self.wiring.spreads or self.wiring.integrator:
            return None
        layout = Layout.of(self.wiring.parameters, self.wiring.ports)
        return layout if layout and not ("while" in self.primitives or self.sees_params) else None

    @functools.cached_property
    def sees_params(self) -> bool:
        """Whether a cost or a probe reads the policy's parameters."""
        from robustune.problem.wiring import example_step

        params = self.wiring.parameters.policy.params

        def everything(params: Any, s: Any) -> Any:
            member, s = self.first_in_trace(), s._replace(params=params)
            parts = [term(s) for term in member.cost] + [term(s.end) for term in member.terminal]
            return sum(parts) + sum(p.fn(s.end if p.terminal else s).sum() for p in member.probes)

        args = {"params": params, "s": example_step(self.example.model.core, (), None)}
        traced = snapshot(everything, "The cost", args, (), "one number")
        return any(map(traced.reads, range(len(jax.tree.leaves(params)))))

    @property
    def is_linear(self) -> bool:
        """Whether the loop is, whatever its cost."""
        return self.wiring.linear_plants and self.wiring.law.linear

    @functools.cached_property
    def is_smooth(self) -> bool:
        """Whether it is sure to have no kink and no jump."""
        model = self.example.model
        while isinstance(model, Wrapper) and not isinstance(model, Saturated | RateLimited):
            model = model.inner
        bends = isinstance(model, Wrapper) or self.wiring.law.bends or self.wiring.eventful
        return not bends and not self.primitives & (_KINKS | ROUNDING)

    def bind(
        self,
        program: Callable[..., Any],
        leading: Sequence[Any],
        cases: Cases,
        each: Any = None,
        summed: Any = False,
        prices: Prices | None = None,
    ) -> compiler.Call:
        """`program(trajectory, *leading, each)` for every plant and case.

        `each` and `prices` lead with those two axes, and each call reads them afresh. A call can
        replace the `leading` arrays.
        """
        if (integrator := self.wiring.integrator) and integrator.replaces(program):
            return integrator.bind(self, program, leading, cases, each, summed)
        single = cases.total == 1  # then it is the same in every lane
        own = cases.taken(0) if single else cases
        args = (*leading, self.wiring.parameters.frozen, self.shared, self.own, self.places)
        args += (own if cases.x0.size else own._replace(x0=None), prices, each)
        axes = (*[None] * (len(leading) + 2), PLANTS, PLANTS, None if single else CASES, BOTH, BOTH)

        def run(loops: compiler.Loops, *args: Any) -> Any:
            *leading, frozen, shared, own, _, case, prices, each = args
            return program(
                Trajectory(self, loops, (frozen, shared, own), case, prices), *leading, each
            )

        backend = self.executors[0]
        key = program, len(leading), summed, single, backend
        if key not in self._programs:
            self._programs[key] = compiler.compile(
                run,
                axes,
                summed=summed,
                backend=backend,
                with_loops=True,
                identity=self.identity(program),
            )
        try:
            return self._programs[key].bind(*args, cluster=self.wiring.cluster)
        except compiler.Unsupported as lacking:
            plant = self.wiring.names[self.places[0]]
            reason = f"{plant}'s loop uses {lacking}, which the native executor lacks"
            if len(self.executors) == 1:
                raise ValueError(f"{reason}. Use backend='auto' or 'xla'.") from None
            self.executors, self.fallback_reason = self.executors[1:], reason
            return self.bind(program, leading, cases, each, summed, prices)


def _stacked(column: Sequence[np.ndarray]) -> np.ndarray:
    """A row for each plant; or one, if they hold the very same array, which may be a large table."""
    return np.array(column[:1] if len(set(map(id, column))) == 1 else column)
