"""Matrix products: written out when few terms are non-zero, otherwise register-tiled loops."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import numpy as np
from jax import lax

from robustune.compiler.graph import BOOL, FLOAT, Node
from robustune.compiler.lowering import Site, rule
from robustune.compiler.rules.elementwise import convert, narrowed
from robustune.compiler.rules.shapes import transposed
from robustune.compiler.tensors import (
    SMALL,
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
from robustune.compiler.tiles import Product, strips

_MOST_TERMS = 400
_LONGEST_LINE = 48


@rule("dot_general")
def _dot(site: Site, a: Tensor, b: Tensor) -> Tensor:
    if site.kind is BOOL:
        dimensions = site.params["dimension_numbers"]
        return site.expand(lambda a, b: lax.dot_general(a * 1, b * 1, dimensions) > 0, a, b)[0]
    if is_zero(a) or is_zero(b):
        return Splat(site.graph.const(0, site.kind), site.shape)
    summed, batch = site.params["dimension_numbers"]
    a, b = _as_rows(a, batch[0], summed[0]), _as_rows(b, batch[1], summed[1])

    def term(x: Node, y: Node) -> Node:
        return convert(x, site.dtype) * convert(y, site.dtype)

    used_a, used_b = _non_zeros(a), _non_zeros(b)
    buffers = [x for x in (a, b) if not isinstance(x, Scalars)]
    long = max([a.shape[2], *(x.shape[1] for x in buffers)]) > _LONGEST_LINE
    long |= site.graph.lone and any(x.size > SMALL for x in buffers)  # its loops fill idle lanes
    if (long and used_a.all() and used_b.all()) or (
        used_a.sum(1) * used_b.sum(1)
    ).sum() > _MOST_TERMS:
        sparse = [used.sum() <= min(_MOST_TERMS, used.size / 3) for used in (used_a, used_b)]
        if a.shape[0] == 1 and any(sparse):
            return _by_lines(site, a, b, term, sparse_first=not sparse[1])
        product = Product(a, b, term, lambda total: narrowed(total, site.dtype))
        is_outer = a.shape[::2] == (1, 1) and all(x.dtype == float for x in (site, *site.operands))
        return _deferred(site, product.into, (a, b) if is_outer else ())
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

        return strips(dense.shape[1], 1, array, line)

    return _deferred(site, product)


def _deferred(
    site: Site, product: Callable[[Node, bool], Node], factors: Sequence[Tensor] = ()
) -> Tensor:
    """`product(array, add)` writes the result into the array, or adds it. Its reader decides which."""
    result = Increment(
        site.graph,
        site.shape,
        site.kind,
        add_to=lambda array: product(array, True),
        alone=lambda: product(site.graph.empty(site.kind, math.prod(site.shape)), False),
        factors=factors,
    )
    return result if site.kind is FLOAT and result.size > TINY else result.settled()
