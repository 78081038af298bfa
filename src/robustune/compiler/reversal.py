"""A loop run forwards and then retraced, for a number of steps known only at run time.

The caller writes one step that does both directions. The compiler separates them, and chooses
value by value what to record on the way out and what to compute again on the way back.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import ClosedJaxpr, Primitive

from robustune.compiler.graph import INT, Kind, Node
from robustune.compiler.loops import Scope, interior, operands, substitute
from robustune.compiler.lowering import Site, rule
from robustune.compiler.rules.control import split
from robustune.compiler.tensors import Carry, Index, Stored, Tensor, View

# Rough costs, in additions. Recording is a store, a load and the memory traffic between them.
_RECORDING_COST = 6.0
_RECORDING_COST_FOR_ONE_LANE = 3.0
_COSTS = {"neg": 0.0, "div": 8.0, "sqrt": 8.0, "call": 100.0}

_primitive = Primitive("there_and_back")
_primitive.multiple_results = True
_primitive.def_abstract_eval(lambda *_, step, **__: [var.aval for var in step.outvars])


def there_and_back(
    step: Callable[[Any, Any, Any], tuple[Any, Any]],
    turn: Callable[[Any], Any],
    first: Any,
    steps: Any,
) -> tuple[Any, Any]:
    """See `Loops.there_and_back`."""
    state = jax.tree.map(lambda x: jax.ShapeDtypeStruct(jnp.shape(x), jnp.result_type(x)), first)
    turning, later = jax.make_jaxpr(turn, return_shape=True)(state)
    stepping = jax.make_jaxpr(step)(jax.ShapeDtypeStruct((), jnp.int64), state, later)
    results = _primitive.bind(
        steps,
        *stepping.consts,
        *turning.consts,
        *jax.tree.leaves(first),
        step=_with_consts_as_inputs(stepping),
        turn=_with_consts_as_inputs(turning),
        counts=(len(stepping.consts), len(turning.consts)),
    )
    return jax.tree.unflatten(jax.tree.structure((state, later)), results)


def _with_consts_as_inputs(program: ClosedJaxpr) -> Any:
    jaxpr = program.jaxpr
    info = jaxpr.debug_info._replace(arg_names=None)
    return jaxpr.replace(constvars=[], invars=[*jaxpr.constvars, *jaxpr.invars], debug_info=info)


@rule("there_and_back")
def _there_and_back(site: Site, steps: Tensor, *rest: Tensor) -> list[Tensor]:
    step_consts, turn_consts, firsts = split(rest, *site.params["counts"])
    count = steps.at(())
    # The way back is first lowered as if nested in the way out, so that it shares its nodes.
    out, back = Scope(site.graph), Scope(site.graph)
    k, countdown = out.param(INT), back.param(INT)
    states = [Carry(out, first.shape, first.kind) for first in firsts]
    laters = [Carry(back, aval.shape, Kind.of(aval.dtype)) for aval in site.results[len(firsts) :]]
    clock = View(site.graph, (), INT, lambda _: k, costly=False)
    values = [carry.value() for carry in (*states, *laters)]
    results = site.lowering.call(site.params["step"], [*step_consts, clock, *values])
    nexts = [c.parts(t.settled()) for c, t in zip((*states, *laters), results, strict=True)]
    for carry, first, following in zip(states, firsts, nexts, strict=False):
        carry.bind(first, following)
    earliers = nexts[len(states) :]
    roots = [node for parts in earliers for node in parts]

    needed = [node for node in interior(roots, back.level)[1] if node.level == out.level]
    forward = interior([node for _, node in out.carries.values()], out.level)[0]
    tape = _Tape(out, k, count, _worth_recording(needed, k, set(forward)))
    ends = out.close_counted(k, count)
    finals = [carry.value(ends) for carry in states]

    new = tape.played(ends, count - 1 - countdown)
    substitute(interior(roots, out.level, given=new)[0], new)
    turned = site.lowering.call(site.params["turn"], [*turn_consts, *finals])
    for carry, first, following in zip(laters, turned, earliers, strict=True):
        carry.bind(first.settled(), [new.get(node, node) for node in following])
    starts = back.close_counted(countdown, count)
    return [*finals, *(carry.value(starts) for carry in laters)]


def _worth_recording(needed: Sequence[Node], k: Node, forward: set[Node]) -> list[Node]:
    """Those needed values, and states, that cost more to compute again than to record."""
    available, recorded = {k}, []
    recording = _RECORDING_COST_FOR_ONE_LANE if k.graph.lone else _RECORDING_COST
    for node in needed:  # oldest first, so that each can build on those before it
        budget = recording * (node.size or 1)
        cone: dict[Node, None] = {}
        stack = [node]
        while stack and budget >= 0:
            part = stack.pop()
            if part in available or part in cone or part.level < k.level:
                continue
            cone[part] = None
            stack.extend(operands(part))
            if part.op == "param":  # a state is usually wanted by several values
                budget -= recording / 2 * (part.size or 1)
            elif part in forward:  # otherwise it is computed once either way
                budget -= _cost(part)
        if budget < 0:
            cone = {node: None}
        recorded += [part for part in cone if budget < 0 or part.op == "param"]
        available.update(cone)
    return recorded


def _cost(node: Node) -> float:
    if node.op == "loop":
        return (node.attr.trips or 1000) * sum(map(_cost, node.attr.inner))
    return _COSTS.get(node.op, 1.0)


class _Tape:
    """One growing buffer for each kind of number, with a row for each step."""

    def __init__(self, out: Scope, k: Node, count: Node, recorded: Sequence[Node]) -> None:
        self.k, self.graph = k, out.graph
        self.places: dict[Node, tuple[Node, int, int]] = {}
        for kind in Kind:
            nodes = [node for node in recorded if node.kind is kind]
            width = sum(node.size or 1 for node in nodes)
            filled = buffer = out.param(kind, size=0)
            offset = 0
            for node in sorted(nodes, key=lambda node: node.id):
                self.places[node] = buffer, width, offset
                filled = _written(node, filled, k * width + offset)
                offset += node.size or 1
            if nodes:
                out.carry(buffer, self.graph.node("tape", (count * width,), kind, size=0), filled)

    def played(self, ends: dict[Node, Node], k: Node) -> dict[Node, Node]:
        """For each recorded value, its copy at step `k`."""
        new = {self.k: k}
        for node, (buffer, width, offset) in self.places.items():
            new[node] = _read(node, ends[buffer], k * width + offset)
        return new


def _written(node: Node, tape: Node, start: Node) -> Node:
    if node.size is None:
        return node.graph.store(tape, start, node)
    return Stored(node, (node.size,)).written(tape, lambda index: start + index[0])


def _read(node: Node, tape: Node, start: Node) -> Node:
    def element(index: Sequence[Index]) -> Node:
        return node.graph.load(tape, start + index[0])

    if node.size is None:
        return element([0])
    return View(node.graph, (node.size,), node.kind, element, costly=False).array
