"""A traced function rewritten so that its branches lie in view, each as one comparison or limit."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend import core

MOST_PASSES = 64  # of a loop that is written out, and entries of a reduction that is
_COMPARISONS = {"lt", "le", "gt", "ge", "lt_to", "le_to", "argmax", "argmin"}
_ROUNDINGS = {"floor", "ceil", "round", "rem", "convert_element_type"}
JUMPS = _COMPARISONS | _ROUNDINGS | {"sign", "atan2", "bitcast_convert_type", "top_k"}
KINKS = {"max", "min", "clamp", "abs", "reduce_max", "reduce_min", "cummax", "cummin", "sort"}


def opened(program: Any, *args: Any) -> list[Any]:
    """The results of a jaxpr, by way of its parts."""

    def apply(equation: core.JaxprEqn, *operands: Any) -> Sequence[Any]:
        rule = _RULES.get(equation.primitive.name)
        results = rule(equation, *operands) if rule else None
        return bound(equation, *operands) if results is None else results

    consts = getattr(program, "consts", ())
    return evaluated(getattr(program, "jaxpr", program), [*consts, *args], apply)


def evaluated(jaxpr: core.Jaxpr, args: Sequence[Any], apply: Callable[..., Any]) -> list[Any]:
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], args, strict=True))

    def read(atoms: Sequence[Any]) -> list[Any]:
        return [a.val if isinstance(a, core.Literal) else values[a] for a in atoms]

    for equation in jaxpr.eqns:
        values.update(zip(equation.outvars, apply(equation, *read(equation.invars)), strict=True))
    return read(jaxpr.outvars)


def bound(equation: core.JaxprEqn, *operands: Any) -> Sequence[Any]:
    primitive = equation.primitive
    results = primitive.bind(*operands, **primitive.get_bind_params(equation.params))
    return results if primitive.multiple_results else [results]


def branches(equation: Any) -> set[str]:
    """The kinds of branch on floats that it is, or holds."""
    name = equation.primitive.name
    if name not in JUMPS and name not in KINKS:
        inside = (e for jaxpr in core.jaxprs_in_params(equation.params) for e in jaxpr.eqns)
        return set().union(*map(branches, inside))
    given, result = (atoms[0].aval.dtype.kind for atoms in (equation.invars, equation.outvars))
    return {name} if given == "f" and (name != "convert_element_type" or result == "i") else set()


def _call(equation: core.JaxprEqn, *operands: Any) -> list[Any]:
    [inner] = (x for x in equation.params.values() if isinstance(x, core.Jaxpr | core.ClosedJaxpr))
    return opened(inner, *operands)


def _composite(equation: core.JaxprEqn, *operands: Any) -> list[Any]:
    """A primitive that brings its own definition, as `searchsorted` does after JAX 0.10."""
    primitive = equation.params["_prim"]
    program = jax.make_jaxpr(lambda *x: primitive.expand(*jax.tree.unflatten(primitive.in_tree, x)))
    return opened(program(*operands), *operands)


def _custom(equation: core.JaxprEqn, *operands: Any) -> list[Any] | None:
    """Only a ramp, as `relu` is. Other functions with rules of their own use branches to stay smooth."""

    def is_a_ramp(e: core.JaxprEqn) -> bool:
        inside = [inner for jaxpr in core.jaxprs_in_params(e.params) for inner in jaxpr.eqns]
        return all(map(is_a_ramp, inside)) if inside else e.primitive.name in ("max", "min")

    return _call(equation, *operands) if is_a_ramp(equation) else None


def _cond(equation: core.JaxprEqn, which: Array, *given: Any) -> list[Any]:
    """As a selection. An idle branch may be NaN, which must not flow back."""
    results = [
        opened(branch, *(jnp.where(which == i, x, lax.stop_gradient(x)) for x in given))
        for i, branch in enumerate(equation.params["branches"])
    ]
    return [lax.select_n(which, *cases) for cases in zip(*results, strict=True)]


def _scan(equation: Any, *operands: Any) -> list[Any] | None:
    """What it scans over, and what it stacks, have one more axis outside than in."""
    body, length = equation.params["jaxpr"], equation.params["length"]
    if not 0 < length <= MOST_PASSES or not branches(equation):
        return None
    whole = sum(jnp.ndim(x) == own.ndim for x, own in zip(operands, body.in_avals, strict=True))
    kept = sum(v.aval.ndim == x.ndim for v, x in zip(equation.outvars, body.out_avals, strict=True))
    consts, carried, rows = operands[: whole - kept], operands[whole - kept : whole], {}
    for i in range(length)[:: -1 if equation.params["reverse"] else 1]:
        results = opened(body, *consts, *carried, *(jnp.asarray(x)[i] for x in operands[whole:]))
        carried, rows[i] = tuple(results[:kept]), results[kept:]
    return [*carried, *map(jnp.stack, zip(*(rows[i] for i in range(length)), strict=True))]


def _extreme(better: Callable[..., Array], equation: Any, x: Array) -> list[Any] | None:
    """As a chain of comparisons, in which the first wins a tie."""
    axes, result = equation.params["axes"], equation.outvars[0].aval
    if not branches(equation) or not 0 < x.size <= MOST_PASSES * result.size:
        return None
    rows = jnp.moveaxis(x, axes, range(len(axes))).reshape(-1, *result.shape)
    best, place = rows[0], jnp.zeros(result.shape, result.dtype)
    if result.dtype.kind == "f":
        return [functools.reduce(lax.max if better is lax.gt else lax.min, list(rows))]
    for i in range(1, len(rows)):
        wins = better(rows[i], best)
        best, place = lax.select(wins, rows[i], best), lax.select(wins, place * 0 + i, place)
    return [place]


_RULES: dict[str, Callable[..., list[Any] | None]] = {
    **dict.fromkeys(("jit", "closed_call", "remat2", "checkpoint"), _call),
    **dict.fromkeys(("reduce_max", "argmax"), functools.partial(_extreme, lax.gt)),
    **dict.fromkeys(("reduce_min", "argmin"), functools.partial(_extreme, lax.lt)),
    "call_hi_primitive": _composite,
    "custom_jvp_call": _custom,
    "cond": _cond,
    "scan": _scan,
}
