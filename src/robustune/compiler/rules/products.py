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
    if (used_a.sum(1) * used_b.sum(1)).sum() > _MOST_TERMS:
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
    if len(terms) > 8:
        return total(terms[: len(terms) // 2]) + total(terms[len(terms) // 2 :])
    first, *rest = sorted(terms, key=lambda term: term.level)
    return sum(rest, first)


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
    height, width = graph.tile
    if min(rows, columns) == 1:  # a vector needs few registers, which leaves more for the sums
        height = width = height + 1

    def tile(g: Index, top: Sequence[Index], left: Sequence[Index], array: Node, add: bool) -> Node:
        cells = list(itertools.product(top, left))
        places = [ravel((g, i, j), shape) for i, j in cells]

        def accumulate(k: Index, sums: Sequence[Node]) -> list[Node]:
            terms = [term(a.at((g, i, k)), b.at((g, j, k))) for i, j in cells]
            return [s + t for s, t in zip(sums, terms, strict=True)]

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

    result = Increment(
        graph,
        site.shape,
        site.kind,
        add_to=lambda array: product(array, add=True),
        alone=lambda: product(graph.empty(site.kind, math.prod(shape)), add=False),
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
