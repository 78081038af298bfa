"""Calls, branches and loops."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import jaxpr_as_fun

from robustune.compiler.graph import INT, Kind, Node, select
from robustune.compiler.loops import Scope, code_size, interior
from robustune.compiler.lowering import Site, rule
from robustune.compiler.rules.elementwise import elementwise
from robustune.compiler.rules.shapes import stacked
from robustune.compiler.tensors import (
    Carry,
    Index,
    Scalars,
    Splat,
    Stored,
    Tensor,
    is_zero,
    ravel,
    unrolled,
)

# A scan is written out if that takes fewer operations than this. Constant inputs, such as unit
# vectors, earn more room, because much of each pass then folds away.
_UNROLLED_SIZE = 800
_UNROLLED_SIZE_ON_CONSTANTS = 6000
_LONGEST_UNROLLED = 64


@rule(
    "jit",
    "closed_call",
    "core_call",
    "eval_jaxpr",
    "remat2",
    "checkpoint",
    "custom_jvp_call",
    "custom_vjp_call",
)
def _call(site: Site, *operands: Tensor) -> list[Tensor]:
    return site.lowering.call(site.params.get("call_jaxpr") or site.params["jaxpr"], operands)


@rule("call_hi_primitive")
def _composite(site: Site, *operands: Tensor) -> list[Tensor]:
    """A primitive that brings its own definition, as `searchsorted` does after JAX 0.10."""
    primitive = site.params["_prim"]
    return site.expand(
        lambda *args: primitive.expand(*jax.tree.unflatten(primitive.in_tree, args)), *operands
    )


@rule("cond")
def _cond(site: Site, index: Tensor, *operands: Tensor) -> list[Tensor]:
    """Lanes may disagree, so all branches run and each lane keeps its own; their loops are skipped."""
    which, branches = index.at(()), site.params["branches"]
    if which.op == "const":
        return site.lowering.call(branches[which.attr], operands)
    operands = tuple(tensor.settled() for tensor in operands)
    results = site.lowering.where(which.eq(0)).call(branches[0], operands)
    for i, branch in enumerate(branches[1:], 1):
        taken = Scalars(site.graph, which.eq(i), Kind.BOOL)
        others = site.lowering.where(which.eq(i)).call(branch, operands)
        results = [
            elementwise(select, [taken, a, b], a.shape, a.kind, unrolled(a.size, [a, b]))
            for a, b in zip(others, results, strict=True)
        ]
    return results


@rule("platform_index")
def _platform_index(site: Site) -> Tensor:
    """The branch of `lax.platform_dependent` meant for the CPU, or else its default."""
    platforms = site.params["platforms"]
    chosen = next(i for i, names in enumerate(platforms) if names is None or "cpu" in names)
    return Scalars(site.graph, site.graph.index(chosen), INT)


@rule("while")
def _while(site: Site, *operands: Tensor) -> list[Tensor]:
    test_consts, body_consts, firsts = split(
        operands, site.params["cond_nconsts"], site.params["body_nconsts"]
    )

    def test(values: Sequence[Tensor]) -> Node:
        [holds] = site.lowering.call(site.params["cond_jaxpr"], [*test_consts, *values])
        return holds.at(())

    if site.params["cond_jaxpr"].out_avals[0].shape:
        return site.expand(_batched_while(site), *operands)
    scope = Scope(site.graph)
    carries = [Carry(scope, first.shape, first.kind) for first in firsts]
    nexts = site.lowering.call(
        site.params["body_jaxpr"], body_consts + [c.value() for c in carries]
    )
    nexts = [tensor.settled() for tensor in nexts]
    for carry, first, following in zip(carries, firsts, nexts, strict=True):
        carry.bind(first, carry.parts(following))
    results = scope.close(site.lowering.guard & test(firsts), test(nexts), trips=None)
    return [carry.value(results) for carry in carries]


def _batched_while(site: Site) -> Any:
    """Under `vmap` the test is an array: run while any holds, and freeze the rest."""
    test, body = (jaxpr_as_fun(site.params[name]) for name in ("cond_jaxpr", "body_jaxpr"))
    a, b = site.params["cond_nconsts"], site.params["cond_nconsts"] + site.params["body_nconsts"]

    def run(*args: Array) -> list[Array]:
        def step(values: list[Array]) -> list[Array]:
            [active] = test(*args[:a], *values)
            return [
                jnp.where(jnp.expand_dims(active, range(active.ndim, old.ndim)), new, old)
                for new, old in zip(body(*args[a:b], *values), values, strict=True)
            ]

        return lax.while_loop(
            lambda values: test(*args[:a], *values)[0].any(), step, list(args[b:])
        )

    return run


@rule("scan")
def _scan(site: Site, *operands: Tensor) -> list[Tensor]:
    scan = _Scan(site, operands)
    if scan.length <= 1 or site.params["unroll"] >= scan.length or site.params["unroll"] == 0:
        return scan.written_out()
    results, size = scan.as_loop()
    on_constants = any(
        isinstance(x, Scalars) and x.size and all(node.op == "const" for node in x.nodes.flat)
        for x in scan.inputs
    )
    room = _UNROLLED_SIZE_ON_CONSTANTS if on_constants else _UNROLLED_SIZE
    if scan.length <= _LONGEST_UNROLLED and scan.length * size <= room:
        return scan.written_out()
    return results


class _Scan:
    def __init__(self, site: Site, operands: Sequence[Tensor]) -> None:
        self.site, self.length = site, site.params["length"]
        if "ft_in" in site.params:  # how JAX counts them after 0.10
            consts, carries, _ = map(len, site.params["ft_in"].unpack())
        else:
            consts, carries = site.params["num_consts"], site.params["num_carry"]
        self.consts, self.firsts, self.inputs = split(operands, consts, carries)
        self.outputs = site.results[len(self.firsts) :]

    def position(self, count: Index) -> Index:
        return self.length - 1 - count if self.site.params["reverse"] else count

    def step(self, i: Index, values: Sequence[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        args = [*self.consts, *values, *(x.row(i) for x in self.inputs)]
        results = self.site.lowering.call(self.site.params["jaxpr"], args)
        return [t.settled() for t in results[: len(values)]], results[len(values) :]

    def zeros(self, aval: Any) -> Tensor:
        return Splat(self.site.graph.const(0, Kind.of(aval.dtype)), aval.shape)

    def written_out(self) -> list[Tensor]:
        if not self.length:
            return [*self.firsts, *map(self.zeros, self.outputs)]
        values, rows = self.firsts, {}
        for i in map(self.position, range(self.length)):
            values, rows[i] = self.step(i, values)
        columns = zip(*(rows[i] for i in range(self.length)), strict=True)
        return [*values, *(stacked(column, 0) for column in columns)]

    def as_loop(self) -> tuple[list[Tensor], int]:
        """The results, and the size of the code for one pass."""
        graph = self.site.graph
        scope = Scope(graph)
        counter = scope.param(INT)
        carries = [Carry(scope, first.shape, first.kind) for first in self.firsts]
        i = self.position(counter)
        nexts, rows = self.step(i, [carry.value() for carry in carries])
        for carry, first, following in zip(carries, self.firsts, nexts, strict=True):
            carry.bind(first, carry.parts(following))
        buffers = [None if is_zero(row) else self.collect(scope, i, row) for row in rows]
        size = code_size(interior([node for _, node in scope.carries.values()], scope.level)[0])
        results = scope.close_counted(counter, self.length, self.site.lowering.guard.apply("any"))
        outputs = [
            self.zeros(aval) if buffer is None else Stored(results[buffer], aval.shape)
            for buffer, aval in zip(buffers, self.outputs, strict=True)
        ]
        return [*(carry.value(results) for carry in carries), *outputs], size

    def collect(self, scope: Scope, i: Index, row: Tensor) -> Node:
        """A buffer that receives this row on each pass."""
        shape = (self.length, *row.shape)
        buffer = scope.param(row.kind, math.prod(shape))
        filled = row.written(buffer, lambda index: ravel((i, *index), shape))
        scope.carry(buffer, scope.graph.empty(row.kind, math.prod(shape)), filled)
        return buffer


def split(operands: Sequence[Tensor], a: int, b: int) -> tuple[list[Tensor], ...]:
    """A loop's operands in three groups, the first two of these lengths, each computed once."""
    settled = [tensor.settled() for tensor in operands]
    return settled[:a], settled[a : a + b], settled[a + b :]
