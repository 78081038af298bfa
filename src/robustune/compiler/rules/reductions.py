"""Primitives that combine the elements along an axis."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from robustune.compiler.graph import Node, Unsupported, maximum, minimum
from robustune.compiler.lowering import Site, rule
from robustune.compiler.rules.elementwise import narrowed
from robustune.compiler.rules.products import total
from robustune.compiler.rules.shapes import transposed
from robustune.compiler.tensors import (
    TINY,
    Index,
    Scalars,
    Tensor,
    View,
    fold,
    objects,
)

_LONGEST_SORT = 512


def _extremes(dtype: np.dtype) -> tuple[Any, Any]:
    if dtype.kind == "f":
        return -math.inf, math.inf
    return (False, True) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)


# How each combines two values, and the value that changes nothing.
_REDUCTIONS: dict[str, tuple[Callable[[Node, Node], Node], Callable[[np.dtype], Any]]] = {
    "reduce_sum": (operator.add, lambda dtype: 0),
    "reduce_prod": (operator.mul, lambda dtype: 1),
    "reduce_max": (maximum, lambda dtype: _extremes(dtype)[0]),
    "reduce_min": (minimum, lambda dtype: _extremes(dtype)[1]),
    "reduce_and": (operator.and_, lambda dtype: -1),
    "reduce_or": (operator.or_, lambda dtype: 0),
    "reduce_xor": (operator.xor, lambda dtype: 0),
}

_CUMULATIVE = {
    "cumsum": jnp.add,
    "cumprod": jnp.multiply,
    "cummax": jnp.maximum,
    "cummin": jnp.minimum,
    "cumlogsumexp": jnp.logaddexp,
}


@rule(*_REDUCTIONS)
def _reduce(site: Site, x: Tensor) -> Tensor:
    combine, neutral_of = _REDUCTIONS[site.name]
    neutral = site.graph.const(neutral_of(site.dtype), site.kind)
    axes = list(site.params["axes"])
    x = transposed(x, [axis for axis in range(len(x.shape)) if axis not in axes] + axes)
    along = x.shape[len(site.shape) :]
    if math.prod(along) == 1:
        return x.reshaped(site.shape)

    def element(index: Sequence[Index]) -> Node:
        if x.size and (isinstance(x, Scalars) or math.prod(along) <= TINY):
            terms = [x.at((*index, *inner)) for inner in np.ndindex(along)]
            value = total(terms) if site.name == "reduce_sum" else functools.reduce(combine, terms)
        else:
            [value] = fold(
                site.graph,
                along,
                [neutral],
                lambda inner, values: [combine(values[0], x.at((*index, *inner)))],
                unroll=False,
            )
        return narrowed(value, site.dtype)

    if isinstance(x, Scalars):
        nodes = [element(index) for index in np.ndindex(site.shape)]
        return Scalars(site.graph, objects(nodes, site.shape), site.kind)
    return View(site.graph, site.shape, site.kind, element, costly=True).settled()


@rule("argmax", "argmin")
def _arg_extreme(site: Site, x: Tensor) -> list[Tensor]:
    [axis] = site.params["axes"]

    def first_extreme(x: Array) -> Array:
        best = (jnp.max if site.name == "argmax" else jnp.min)(x, axis, keepdims=True)
        places = lax.broadcasted_iota(site.dtype, x.shape, axis)
        return jnp.min(jnp.where((x == best) | (x != x), places, x.shape[axis] - 1), axis)

    return site.expand(first_extreme, x)


@rule(*_CUMULATIVE)
def _cumulative(site: Site, x: Tensor) -> list[Tensor]:
    axis, order = site.params["axis"], slice(None, None, -1 if site.params["reverse"] else 1)

    def running(x: Array) -> Array:
        x = jnp.moveaxis(x, axis, 0)[order]
        _, rest = lax.scan(lambda a, b: (_CUMULATIVE[site.name](a, b),) * 2, x[0], x[1:])
        return jnp.moveaxis(jnp.concatenate([x[:1], rest])[order], 0, axis)

    return site.expand(running, x)


@rule("sort")
def _sort(site: Site, *operands: Tensor) -> list[Tensor]:
    """Each element's place is the number that come before it: no branches, but quadratic."""
    axis = site.params["dimension"]
    length = site.shape[axis]
    if length > _LONGEST_SORT:
        raise Unsupported(f"sorting more than {_LONGEST_SORT} values")

    def sort(*arrays: Array) -> list[Array]:
        arrays = tuple(jnp.moveaxis(x, axis, -1) for x in arrays)
        before = jnp.arange(length) < jnp.arange(length)[:, None]
        for key in reversed(arrays[: site.params["num_keys"]]):
            a, b = key[..., None, :], key[..., :, None]
            tied = (a == b) | ((a != a) & (b != b))
            before = jnp.where(tied, before, (a < b) | (b != b))
        places = before.sum(-1)
        moved = [jnp.put_along_axis(x, places, x, -1, inplace=False) for x in arrays]
        return [jnp.moveaxis(x, -1, axis) for x in moved]

    return site.expand(sort, *operands)
