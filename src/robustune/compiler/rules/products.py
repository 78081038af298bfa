"""Matrix products: written out when few terms are non-zero, otherwise register-tiled loops."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence

import numpy as np

from robustune.compiler.graph import BOOL, FLOAT, Node, Unsupported
from robustune.compiler.loops import repeat
from robustune.compiler.lowering import Site, rule
from robustune.compiler.rules.elementwise import convert, narrowed
from robustune.compiler.rules.shapes import transposed
from robustune.compiler.tensors import (
    TINY,
    Increment,
    Index,
    Scalars,
    Splat,
    Tensor,
    is_zero,
    objects,
    ravel,
)

_MOST_TERMS = 400
_LONGEST_SUM = 48


@rule("dot_general")
def _dot(site: Site, a: Tensor, b: Tensor) -> Tensor:
    if BOOL in (a.kind, b.kind):
        raise Unsupported("a matrix product of booleans")
    if is_zero(a) or is_zero(b):
        return Splat(site.graph.const(0, site.kind), site.shape)
    summed, batch = site.params["dimension_numbers"]
    a, b = _as_rows(a, batch[0], summed[0]), _as_rows(b, batch[1], summed[1])

    def term(x: Node, y: Node) -> Node:
        return convert(x, site.dtype) * convert(y, site.dtype)

    used_a, used_b = _non_zeros(a), _non_zeros(b)
    long = a.shape[2] > _LONGEST_SUM and used_a.all() and used_b.all()
    if long or (used_a.sum(1) * used_b.sum(1)).sum() > _MOST_TERMS:
        sparse = [used.sum() <= min(_MOST_TERMS, used.size / 3) for used in (used_a, used_b)]
        if a.shape[0] == 1 and any(sparse):
            return _by_lines(site, a, b, term, sparse_first=not sparse[1])
        return _tiled(site, a, b, term)
    elements = []
    for g, i, j in np.ndindex(a.shape[0], a.shape[1], b.shape[1]):
        shared = np.flatnonzero(used_a[g, i] & used_b[g, j]).tolist()
        terms = [term(a.at((g, i, k)), b.at((g, j, k))) for k in shared]
        elements.append(
            narrowed(total(terms) if terms else site.graph.const(0, site.kind), site.dtype)
        )
    return Scalars(site.graph, objects(elements, site.shape), site.kind)


def total(terms: Sequence[Node]) -> Node:
    """The sum, with the terms that are ready soonest first, in chains short enough to overlap."""
    terms = sorted(terms, key=lambda term: term.level)
    if len(terms) > (3 if terms[0].graph.lone else 8):
        return total(terms[: len(terms) // 2]) + total(terms[len(terms) // 2 :])
    return sum(terms[1:], terms[0])


def _as_rows(x: Tensor, batch: Sequence[int], summed: Sequence[int]) -> Tensor:
    """The operand with three axes: batch, free and summed."""
    free = [axis for axis in range(len(x.shape)) if axis not in (*batch, *summed)]
    shape = [math.prod(x.shape[axis] for axis in axes) for axes in (batch, free, summed)]
    return transposed(x.settled(), [*batch, *free, *summed]).reshaped(shape)


def _non_zeros(x: Tensor) -> np.ndarray:
    if isinstance(x, Scalars):
        return np.reshape([not node.equals(0) for node in x.nodes.flat], x.shape)
    return np.broadcast_to(True, x.shape)


def _tiled(site: Site, a: Tensor, b: Tensor, term: Callable[[Node, Node], Node]) -> Tensor:
    graph = site.graph
    (groups, rows, depth), columns = a.shape, b.shape[1]
    shape = (groups, rows, columns)
    graph.has_tiles = True
    if graph.lone and depth <= 4 and columns >= 16:
        height, width = min(rows, 4), 1  # a plain loop along the rows, which LLVM vectorises
    elif depth <= 2:  # all loads and stores, so run along the rows
        height, width = 1, 16
    elif min(rows, columns) == 1:
        height = width = 8
    else:
        height, width = (4, 5) if graph.registers == 32 else (3, 3)

    def tile(g: Index, top: Sequence[Index], left: Sequence[Index], array: Node, add: bool) -> Node:
        cells = list(itertools.product(top, left))
        places = [ravel((g, i, j), shape) for i, j in cells]

        def accumulate(k: Index, sums: Sequence[Node]) -> list[Node]:
            terms = [term(a.at((g, i, k)), b.at((g, j, k))) for i, j in cells]
            return [_in_any_order(s + t) for s, t in zip(sums, terms, strict=True)]

        sums: Sequence[Node] = [
            graph.load(array, place) if add else graph.const(0, site.kind) for place in places
        ]
        if depth <= 4:
            for k in range(depth):
                sums = accumulate(k, sums)
        else:
            sums = repeat(graph, depth, sums, accumulate)
        for place, value in zip(places, sums, strict=True):
            array = graph.store(array, place, narrowed(value, site.dtype))
        return array

    def product(array: Node, add: bool) -> Node:
        def group(g: Sequence[Index], array: Node) -> Node:
            def band(top: Sequence[Index], array: Node) -> Node:
                return _strips(columns, width, array, lambda left, c: tile(g[0], top, left, c, add))

            return _strips(rows, height, array, band)

        return _strips(groups, 1, array, group)

    return _deferred(site, product)


def _in_any_order(total: Node) -> Node:
    """Let LLVM spread a running sum over the lanes, if the batch leaves them idle."""
    if total.graph.lone and total.op == "fma":
        return total.graph.node("fma", total.args, FLOAT, "reassoc")
    return total


def _by_lines(
    site: Site, a: Tensor, b: Tensor, term: Callable[[Node, Node], Node], sparse_first: bool
) -> Tensor:
    """A loop over the dense operand's lines, with the sparse one's terms written out inside."""
    graph, (sparse, dense) = site.graph, (a, b) if sparse_first else (b, a)
    used = [np.flatnonzero(row).tolist() for row in _non_zeros(sparse)[0]]

    def product(array: Node, add: bool) -> Node:
        def line(i: Sequence[Index], array: Node) -> Node:
            for j, shared in enumerate(used):
                place = ravel((j, i[0]) if sparse_first else (i[0], j), (a.shape[1], b.shape[1]))
                value = graph.load(array, place) if add else graph.const(0, site.kind)
                for k in shared:
                    value += term(sparse.at((0, j, k)), dense.at((0, i[0], k)))
                if shared or not add:
                    array = graph.store(array, place, narrowed(value, site.dtype))
            return array

        return _strips(dense.shape[1], 1, array, line)

    return _deferred(site, product)


def _deferred(site: Site, product: Callable[[Node, bool], Node]) -> Tensor:
    """`product(array, add)` writes the result into the array, or adds it. Its reader decides which."""
    result = Increment(
        site.graph,
        site.shape,
        site.kind,
        add_to=lambda array: product(array, True),
        alone=lambda: product(site.graph.empty(site.kind, math.prod(site.shape)), False),
    )
    return result if site.kind is FLOAT and result.size > TINY else result.settled()


def _strips(
    length: int, width: int, array: Node, strip: Callable[[Sequence[Index], Node], Node]
) -> Node:
    """Apply `strip` to each run of `width` indices, and to the shorter run left over."""

    def step(i: Index, arrays: Sequence[Node]) -> list[Node]:
        return [strip([i * width + j for j in range(width)], arrays[0])]

    [array] = repeat(array.graph, length // width, [array], step)
    return strip(range(length - length % width, length), array) if length % width else array
