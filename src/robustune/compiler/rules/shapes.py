"""Primitives that rearrange elements in a way known beforehand."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np

from robustune.compiler.graph import Node
from robustune.compiler.lowering import Site, rule
from robustune.compiler.rules.elementwise import convert
from robustune.compiler.tensors import (
    SMALL,
    TINY,
    Index,
    Scalars,
    Splat,
    Stored,
    Tensor,
    View,
    constant,
    is_zero,
    ravel,
    unrolled,
)


@rule("copy", "stop_gradient", "name", "device_put", "optimization_barrier", "sharding_constraint")
def _identity(site: Site, *operands: Tensor) -> Sequence[Tensor]:
    return operands


@rule("empty", "empty2")
def _empty(site: Site) -> Tensor:
    return Splat(site.graph.const(0, site.kind), site.shape)


@rule("iota")
def _iota(site: Site) -> Tensor:
    axis = site.params["dimension"]
    if math.prod(site.shape) <= SMALL:
        return constant(site.graph, np.indices(site.shape)[axis], site.kind)

    def element(index: Sequence[Index]) -> Node:
        return convert(site.graph.index(index[axis]), site.dtype)

    return View(site.graph, site.shape, site.kind, element, costly=False)


@rule("reshape", "squeeze")
def _reshape(site: Site, x: Tensor) -> Tensor:
    if site.name == "reshape" and site.params["dimensions"] is not None:
        x = transposed(x, site.params["dimensions"])
    return x.reshaped(site.shape)


@rule("broadcast_in_dim")
def _broadcast(site: Site, x: Tensor) -> Tensor:
    axes, size = list(site.params["broadcast_dimensions"]), math.prod(site.shape)
    if x.size == 1 and size > TINY:
        return Splat(x.at((0,) * len(x.shape)), site.shape)
    if size == x.size:
        return x.reshaped(site.shape)
    if isinstance(x, Scalars) and size <= SMALL:
        kept = [x.shape[axes.index(a)] if a in axes else 1 for a in range(len(site.shape))]
        return x.holding(np.broadcast_to(x.nodes.reshape(kept), site.shape))
    return x.settled().view(
        site.shape,
        lambda index: [0 if n == 1 else index[a] for a, n in zip(axes, x.shape, strict=True)],
    )


@rule("tile")
def _tile(site: Site, x: Tensor) -> Sequence[Tensor]:
    def tile(x: jnp.ndarray) -> jnp.ndarray:
        for axis, count in enumerate(site.params["reps"]):
            x = jnp.repeat(jnp.expand_dims(x, axis), count, axis)
            x = x.reshape(*x.shape[:axis], -1, *x.shape[axis + 2 :])
        return x

    return site.expand(tile, x)


@rule("transpose")
def _transpose(site: Site, x: Tensor) -> Tensor:
    return transposed(x, site.params["permutation"])


def transposed(x: Tensor, order: Sequence[int]) -> Tensor:
    order = list(order)
    if order == sorted(order):
        return x
    if isinstance(x, Scalars):
        return x.holding(x.nodes.transpose(order))
    shape = [x.shape[axis] for axis in order]
    long_axes = [axis for axis in order if x.shape[axis] > 1]
    if long_axes == sorted(long_axes):
        return x.reshaped(shape)
    return x.view(shape, lambda index: [index[order.index(a)] for a in range(len(order))])


@rule("slice")
def _slice(site: Site, x: Tensor) -> Tensor:
    steps = site.params["strides"] or [1] * len(x.shape)
    return _sliced(
        x, list(map(slice, site.params["start_indices"], site.params["limit_indices"], steps))
    )


@rule("rev")
def _reverse(site: Site, x: Tensor) -> Tensor:
    steps = [-1 if axis in site.params["dimensions"] else 1 for axis in range(len(x.shape))]
    return _sliced(x, [slice(None, None, step) for step in steps])


@rule("split", "unstack")
def _split(site: Site, x: Tensor) -> list[Tensor]:
    axis, x = site.params["axis"], x.settled()
    sizes = site.params["sizes"] if site.name == "split" else [1] * x.shape[axis]
    edges = itertools.pairwise(itertools.accumulate(map(int, sizes), initial=0))
    pieces = [
        _sliced(x, [slice(*edge) if a == axis else slice(None) for a in range(len(x.shape))])
        for edge in edges
    ]
    return [piece.reshaped(aval.shape) for piece, aval in zip(pieces, site.results, strict=True)]


def _sliced(x: Tensor, slices: Sequence[slice]) -> Tensor:
    if isinstance(x, Scalars):
        return x.holding(x.nodes[tuple(slices)])
    ranges = [range(n)[part] for n, part in zip(x.shape, slices, strict=True)]
    if ranges == list(map(range, x.shape)):
        return x
    return x.view(
        list(map(len, ranges)),
        lambda index: [i * r.step + r.start for i, r in zip(index, ranges, strict=True)],
    )


@rule("concatenate")
def _concatenate(site: Site, *pieces: Tensor) -> Tensor:
    return joined(pieces, site.params["dimension"])


@rule("stack")
def _stack(site: Site, *pieces: Tensor) -> Tensor:
    return stacked(pieces, site.params["axis"])


def stacked(pieces: Sequence[Tensor], axis: int) -> Tensor:
    return joined([p.reshaped((*p.shape[:axis], 1, *p.shape[axis:])) for p in pieces], axis)


def joined(pieces: Sequence[Tensor], axis: int) -> Tensor:
    graph, kind, shape = pieces[0].graph, pieces[0].kind, list(pieces[0].shape)
    shape[axis] = sum(piece.shape[axis] for piece in pieces)
    size, pieces = math.prod(shape), [piece for piece in pieces if piece.size]
    if len(pieces) == 1:
        return pieces[0]
    if all(map(is_zero, pieces)):
        return Splat(graph.const(0, kind), shape)
    if all(isinstance(piece, Scalars) for piece in pieces) or (
        size <= SMALL and all(isinstance(piece, Scalars | Splat) for piece in pieces)
    ):
        return Scalars(graph, np.concatenate([piece.nodes for piece in pieces], axis), kind)
    array, starts = graph.empty(kind, size), [0] * len(shape)
    for piece in pieces:
        array = _placed(piece, array, shape, starts, [1] * len(shape))
        starts[axis] += piece.shape[axis]
    return Stored(array, shape)


@rule("pad")
def _pad(site: Site, x: Tensor, filler: Tensor) -> Tensor:
    starts, steps, kept = [], [], []
    for (low, _, gap), n, length in zip(
        site.params["padding_config"], x.shape, site.shape, strict=True
    ):
        first = max(0, -(low // (gap + 1)))  # negative padding crops
        kept.append(slice(first, max(first, min(n, (length - 1 - low) // (gap + 1) + 1))))
        starts.append(low + first * (gap + 1))
        steps.append(gap + 1)
    x, background = _sliced(x, kept), Splat(filler.at(()), site.shape)
    if not unrolled(background.size, [x]):
        return Stored(_placed(x, background.array, site.shape, starts, steps), site.shape)
    nodes = np.full(site.shape, background.value, object)
    where = (
        slice(a, a + n * step, step) for a, n, step in zip(starts, x.shape, steps, strict=True)
    )
    nodes[tuple(where)] = x.nodes[()]
    return Scalars(site.graph, nodes, site.kind)


def _placed(
    x: Tensor, array: Node, shape: Sequence[int], starts: Sequence[int], steps: Sequence[int]
) -> Node:
    def place(index: Sequence[Index]) -> Index:
        return ravel([i * s + a for i, s, a in zip(index, steps, starts, strict=True)], shape)

    return x.written(array, place)
