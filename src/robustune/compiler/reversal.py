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

from robustune.compiler import outer_sums, recording
from robustune.compiler.graph import FLOAT, INT, Kind, Node
from robustune.compiler.loops import Scope, interior, substitute
from robustune.compiler.lowering import Site, rule
from robustune.compiler.rules.control import split
from robustune.compiler.tensors import Carry, Index, Splat, Stored, Tensor, View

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
    # A running sum enters the step as zero, so what comes out is its term.
    sums = outer_sums.running_sums(site.params["step"], len(laters), site.graph.lone)
    zero = site.graph.const(0, FLOAT)
    values = [carry.value() for carry in states]
    values += [Splat(zero, c.shape) if s else c.value() for c, s in zip(laters, sums, strict=True)]
    results = site.lowering.call(site.params["step"], [*step_consts, clock, *values])
    for carry, first, result in zip(states, firsts, results, strict=False):
        carry.bind(first, carry.parts(result.settled()))
    earliers = []
    rings: dict[Node, tuple[Node, Node]] = {}
    for carry, is_sum, result in zip(laters, sums, results[len(states) :], strict=True):
        if is_sum:
            total, more = outer_sums.added(result, carry.value().array, k, back)
            result, rings = Stored(total, carry.shape), rings | more
        earliers.append(carry.parts(result.settled()))
    roots = [node for parts in earliers for node in parts] + [x for _, x in rings.values()]

    needed = [node for node in interior(roots, back.level)[1] if node.level == out.level]
    forward = interior([node for _, node in out.carries.values()], out.level)[0]
    tape = _Tape(out, k, count, recording.cheapest(needed, k, set(forward)))
    ends = out.close_counted(k, count)
    finals = [carry.value(ends) for carry in states]

    new = tape.played(ends, count - 1 - countdown)
    substitute(interior(roots, out.level, given=new)[0], new)
    turned = site.lowering.call(site.params["turn"], [*turn_consts, *finals])
    for carry, first, following in zip(laters, turned, earliers, strict=True):
        carry.bind(first.settled(), [new.get(node, node) for node in following])
    for ring, (blank, filled) in rings.items():
        back.carry(ring, blank, new.get(filled, filled))
    starts = back.close_counted(countdown, count)
    return [*finals, *(carry.value(starts) for carry in laters)]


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
