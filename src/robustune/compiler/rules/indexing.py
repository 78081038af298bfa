"""Reads and writes at positions that may only be known at run time.

Every position is clamped into its array, so no lane can touch memory outside it.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence

import numpy as np
from jax import lax

from robustune.compiler.graph import BOOL, FLOAT, Node, Unsupported, maximum, minimum, select
from robustune.compiler.lowering import Site, rule
from robustune.compiler.rules.elementwise import narrowed
from robustune.compiler.tensors import (
    SMALL,
    TINY,
    Increment,
    Index,
    Scalars,
    Stored,
    Tensor,
    View,
    clamp,
    fold,
    is_zero,
    known,
    ravel,
    unrolled,
)

Combine = Callable[[Node, Node], Node]
# For an element of a window: its index in the whole array, and whether the window lies inside.
Locate = Callable[[Sequence[Index]], tuple[list[Index], Node]]


def _replace(old: Node, new: Node) -> Node:
    return new


_COMBINE: dict[str, Combine] = {
    "scatter": _replace,
    "scatter-add": operator.add,
    "scatter-sub": operator.sub,
    "scatter-mul": operator.mul,
    "scatter-min": minimum,
    "scatter-max": maximum,
}


@rule("dynamic_slice")
def _dynamic_slice(site: Site, x: Tensor, *starts: Tensor) -> Tensor:
    locate = _block(x, site.shape, starts)
    return _read(site, x, starts, lambda index: x.at(locate(index)[0]))


@rule("dynamic_update_slice")
def _dynamic_update_slice(site: Site, x: Tensor, update: Tensor, *starts: Tensor) -> Tensor:
    return _write(x, update, _block(x, update.shape, starts), _replace, additive=True)


@rule("gather")
def _gather(site: Site, x: Tensor, indices: Tensor) -> Tensor:
    dims, x = site.params["dimension_numbers"], x.settled()
    locate = _windows(
        x,
        indices,
        site.params["slice_sizes"],
        window_axes=dims.offset_dims,
        collapsed=dims.collapsed_slice_dims,
        indexed=dims.start_index_map,
        batched=dict(
            zip(dims.operand_batching_dims, dims.start_indices_batching_dims, strict=True)
        ),
    )

    def element(index: Sequence[Index]) -> Node:
        source, inside = locate(index)
        if site.params["mode"] == lax.GatherScatterMode.FILL_OR_DROP:
            return select(inside, x.at(source), site.params["fill_value"])
        return x.at(source)

    return _read(site, x, [indices], element)


@rule(*_COMBINE)
def _scatter(site: Site, x: Tensor, indices: Tensor, update: Tensor) -> Tensor:
    dims = site.params["dimension_numbers"]
    if site.name == "scatter" and site.params["update_jaxpr"] is not None:
        raise Unsupported("a scatter that applies a function")
    batched = dict(zip(dims.operand_batching_dims, dims.scatter_indices_batching_dims, strict=True))
    lengths = iter(update.shape[axis] for axis in dims.update_window_dims)
    single = {*dims.inserted_window_dims, *batched}
    locate = _windows(
        x,
        indices,
        [1 if axis in single else next(lengths) for axis in range(len(x.shape))],
        window_axes=dims.update_window_dims,
        collapsed=dims.inserted_window_dims,
        indexed=dims.scatter_dims_to_operand_dims,
        batched=batched,
    )
    always = site.graph.const(True, BOOL)
    clipped = site.params["mode"] == lax.GatherScatterMode.CLIP
    return _write(
        x,
        update,
        (lambda index: (locate(index)[0], always)) if clipped else locate,
        lambda old, new: narrowed(_COMBINE[site.name](old, new), site.dtype),
        additive=site.dtype == np.float64
        and (
            site.name == "scatter-add" or (site.name == "scatter" and site.params["unique_indices"])
        ),
    )


def _block(x: Tensor, shape: Sequence[int], starts: Sequence[Tensor]) -> Locate:
    corner = [clamp(s.at(()), n - m) for s, n, m in zip(starts, x.shape, shape, strict=True)]
    always = x.graph.const(True, BOOL)
    return lambda index: ([a + i for a, i in zip(corner, index, strict=True)], always)


def _windows(
    x: Tensor,
    indices: Tensor,
    lengths: Sequence[int],
    *,
    window_axes: Sequence[int],
    collapsed: Sequence[int],
    indexed: Sequence[int],
    batched: dict[int, int],
) -> Locate:
    """XLA's addressing for gather and scatter."""
    indices = indices.settled()

    def locate(index: Sequence[Index]) -> tuple[list[Index], Node]:
        which = [i for axis, i in enumerate(index) if axis not in window_axes]
        offsets = iter(index[axis] for axis in window_axes)
        target = [
            which[batched[axis]] if axis in batched else 0 if axis in collapsed else next(offsets)
            for axis in range(len(x.shape))
        ]
        inside = x.graph.const(True, BOOL)
        for component, axis in enumerate(indexed):
            start, last = indices.at((*which, component)), x.shape[axis] - lengths[axis]
            inside &= (start >= 0) & (start <= last)
            target[axis] = clamp(start, last) + target[axis]
        return target, inside

    return locate


def _read(
    site: Site, x: Tensor, indices: Sequence[Tensor], element: Callable[[Sequence[Index]], Node]
) -> Tensor:
    result = View(site.graph, site.shape, site.kind, element, costly=True)
    fixed = all(
        isinstance(t, Scalars) and all(node.op == "const" for node in t.nodes.flat) for t in indices
    )
    if fixed and unrolled(result.size, [x]):
        return Scalars(site.graph, result.nodes, site.kind)
    return result


def _write(x: Tensor, update: Tensor, locate: Locate, combine: Combine, additive: bool) -> Tensor:
    """`x` with the update combined in. If `additive`, doing so to zeros is the same as adding."""
    graph = x.graph
    unroll = unrolled(update.size, [update])
    if unroll and x.size <= SMALL and (x.size <= TINY or not isinstance(x, Stored)):
        targets = [locate(index) for index in np.ndindex(update.shape)]
        fixed = all(isinstance(known(i), int) for target, _ in targets for i in target)
        if fixed or x.size <= TINY:
            return _write_scalars(x, update, targets, combine)

    def apply(array: Node, combine: Combine) -> Node:
        def step(index: Sequence[Index], arrays: Sequence[Node]) -> list[Node]:
            target, inside = locate(index)
            position = ravel(target, x.shape)
            old = graph.load(arrays[0], position)
            new = select(inside, combine(old, update.at(index)), old)
            return [graph.store(arrays[0], position, new)]

        return fold(graph, update.shape, [array], step, unroll)[0]

    if additive and x.kind is FLOAT and is_zero(x):  # the derivative of a read
        return Increment(graph, x.shape, x.kind, lambda array: apply(array, operator.add))
    return Stored(apply(x.array, combine), x.shape)


def _write_scalars(
    x: Tensor, update: Tensor, targets: Sequence[tuple[list[Index], Node]], combine: Combine
) -> Tensor:
    nodes = x.nodes.copy()
    for (target, inside), new in zip(targets, update.nodes.flat, strict=True):
        target = list(map(known, target))
        reach = [
            [i] if isinstance(i, int) else range(n) for i, n in zip(target, x.shape, strict=True)
        ]
        for index in np.ndindex(*map(len, reach)):
            place, hit = tuple(r[i] for r, i in zip(reach, index, strict=True)), inside
            for wanted, i in zip(target, place, strict=True):
                hit &= x.graph.index(wanted).eq(i)
            nodes[place] = select(hit, combine(nodes[place], new), nodes[place])
    return Scalars(x.graph, nodes, x.kind)
