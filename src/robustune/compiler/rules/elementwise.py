"""Primitives that act on each element alone."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from jax import lax

from robustune.compiler import elementary
from robustune.compiler.graph import (
    BOOL,
    FLOAT,
    INT,
    Kind,
    Node,
    Unsupported,
    exact,
    is_nan,
    maximum,
    minimum,
    select,
)
from robustune.compiler.lowering import Site, rule
from robustune.compiler.tensors import (
    TINY,
    Increment,
    Index,
    Scalars,
    Splat,
    Stored,
    Tensor,
    View,
    is_zero,
    objects,
    unrolled,
)


def elementwise(
    fn: Callable[..., Node],
    operands: Sequence[Tensor],
    shape: Sequence[int],
    kind: Kind,
    unroll: bool,
) -> Tensor:
    """`fn` of matching elements. An operand's axes of length 1 are broadcast."""
    graph = operands[0].graph
    if unroll:
        operands = [t.settled() for t in operands]  # a long computation stays a loop
        nodes = [fn(*args) for args in np.broadcast(*[t.nodes for t in operands])]
        return Scalars(graph, objects(nodes, shape), kind)
    if all(isinstance(t, Splat) or t.size == 1 for t in operands):
        return Splat(fn(*[t.at((0,) * len(t.shape)) for t in operands]), shape)
    operands = [t if t.shape == tuple(shape) else t.settled() for t in operands]

    def element(index: Sequence[Index]) -> Node:
        spread = (
            [0 if n == 1 else i for i, n in zip(index, t.shape, strict=False)] for t in operands
        )
        return fn(*[t.at(own) for t, own in zip(operands, spread, strict=True)])

    return View(graph, shape, kind, element, costly=True)


def narrowed(x: Node, dtype: np.dtype) -> Node:
    """A 64-bit value, rounded or wrapped to what its own type would hold."""
    if dtype.itemsize == 8 or x.kind is BOOL:
        return x
    if x.kind is FLOAT:
        return x.apply("to_single")
    spare = 64 - 8 * dtype.itemsize
    return (x << spare) >> spare if dtype.kind == "i" else x & (2 ** (64 - spare) - 1)


def convert(x: Node, dtype: np.dtype) -> Node:
    kind = Kind.of(dtype)
    if kind is BOOL:
        return x if x.kind is BOOL else ~x.eq(0)
    if x.kind is BOOL:
        return select(x, x.graph.const(1, kind), 0)
    if x.kind is INT and kind is FLOAT:
        x = x.apply("to_float", kind=FLOAT)
    elif x.kind is FLOAT and kind is INT:
        x = exact(x).apply("to_int", kind=INT)
        if dtype != np.int64:
            return minimum(maximum(x, np.iinfo(dtype).min), np.iinfo(dtype).max)
    return narrowed(x, dtype)


def sorts_before(a: Node, b: Node) -> Node:
    """The order of `sort` and `searchsorted`, which puts NaN last."""
    return (a < b) | (is_nan(b) & ~is_nan(a))


def _divide(a: Node, b: Node) -> Node:
    if a.kind is FLOAT:
        return a / b
    return select(b.eq(0), -1, select(b.eq(-1), -a, a.apply("div", _safe_divisor(b))))


def _remainder(a: Node, b: Node) -> Node:
    if a.kind is FLOAT:
        return elementary.library("fmod", a, b)
    return select(b.eq(0), a, a.apply("rem", _safe_divisor(b)))


def _safe_divisor(b: Node) -> Node:
    """The processor traps on a division by 0, and on the lowest integer over -1."""
    return select(b.eq(0) | b.eq(-1), 1, b)


def _choose(which: Node, *cases: Node) -> Node:
    if which.kind is BOOL:
        return select(which, cases[-1], cases[0])
    chosen = cases[0]
    for i, case in enumerate(cases[1:], 1):
        chosen = select(which >= i, case, chosen)
    return chosen


def _round(site: Site, x: Node) -> Node:
    x = exact(x)
    if site.params["rounding_method"] == lax.RoundingMethod.TO_NEAREST_EVEN:
        return x.apply("rint")
    whole = abs(x).apply("floor")
    return elementary.copysign(select(abs(x) - whole >= 0.5, whole + 1.0, whole), x)


def _shift(site: Site, x: Node, by: Node) -> Node:
    width = 8 * site.dtype.itemsize
    inside = (by >= 0) & (by < width)
    if site.name == "shift_left":
        return select(inside, x << (by & 63), 0)
    if site.name == "shift_right_arithmetic":
        return narrowed(x, np.dtype(f"int{width}")) >> select(inside, by, 63)
    unsigned = narrowed(x, np.dtype(f"uint{width}"))
    return select(inside, (unsigned >> (by & 63)) & ~(x.like(-2) << (63 - (by & 63))), 0)


def _bitcast(site: Site, x: Node) -> Node:
    if site.dtype.itemsize != 8 or site.operands[0].dtype.itemsize != 8:
        raise Unsupported("a bit cast of other than 64 bits")
    if x.kind is site.kind:
        return x
    return x.apply("bits" if x.kind is FLOAT else "from_bits", kind=site.kind)


_ARITHMETIC: dict[str, Callable[..., Node]] = {
    "add": operator.add,
    "add_any": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": _divide,
    "rem": _remainder,
    "neg": operator.neg,
    "abs": abs,
    "sign": lambda x: select(x > 0, x.like(1), select(x < 0, -1, x)),
    "square": lambda x: x * x,
    "one_minus_square": lambda x: (1.0 + x) * (1.0 - x),
    "fmuladd": lambda a, b, c: a * b + c,
    "polynomial": lambda x, *terms: functools.reduce(lambda y, c: y * x + c, terms[::-1]),
    "sqrt": elementary.sqrt,
    "rsqrt": lambda x: 1.0 / elementary.sqrt(x),
    "floor": lambda x: exact(x).apply("floor"),
    "ceil": lambda x: exact(x).apply("ceil"),
    "max": maximum,
    "min": minimum,
    "clamp": lambda low, x, high: minimum(maximum(x, low), high),
    "select_n": _choose,
    "is_finite": lambda x: abs(x) < math.inf,
    "eq": Node.eq,
    "ne": lambda a, b: ~a.eq(b),
    "lt": operator.lt,
    "le": operator.le,
    "gt": operator.gt,
    "ge": operator.ge,
    "lt_to": sorts_before,
    "le_to": lambda a, b: ~sorts_before(b, a),
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "not": operator.invert,
}

_FUNCTIONS: dict[str, Callable[..., Node]] = {
    "pow": lambda x, y: elementary.power(x, convert(y, np.dtype(float))),
    **{
        name: getattr(elementary, name)
        for name in (
            *("sin", "cos", "tan", "asin", "acos", "atan", "atan2", "sinh", "cosh", "tanh"),
            *("exp", "expm1", "log", "log1p", "logistic"),
        )
    },
    **{
        name: functools.partial(elementary.library, name)
        for name in ("asinh", "acosh", "atanh", "cbrt", "erf", "erfc", "exp2", "lgamma")
    },
}

_WITH_OPTIONS: dict[str, Callable[..., Node]] = {
    "convert_element_type": lambda site, x: convert(x, site.dtype),
    "bitcast_convert_type": _bitcast,
    "integer_pow": lambda site, x: elementary.integer_power(x, site.params["y"]),
    "round": _round,
    "shift_left": _shift,
    "shift_right_arithmetic": _shift,
    "shift_right_logical": _shift,
}

_NEVER_WIDEN = {"select_n", "max", "min", "clamp", "convert_element_type"}


@rule(*_ARITHMETIC, *_FUNCTIONS, *_WITH_OPTIONS)
def _elementwise(site: Site, *operands: Tensor) -> Tensor:
    if any(aval.dtype == np.uint64 for aval in (*site.operands, *site.results)):
        raise Unsupported("arithmetic on uint64")
    size = math.prod(site.shape)
    unroll = unrolled(size, operands)
    if site.name in _FUNCTIONS:
        unroll &= size <= TINY  # each is some 30 operations
    elif site.name in ("select_n", "mul"):  # a sparse mask keeps its zeros at any size
        unroll |= any(isinstance(t, Scalars) and t.size == size for t in operands)
    if size > TINY and site.kind is FLOAT and (shortcut := _large(site, operands, unroll)):
        return shortcut
    fn: Any = _ARITHMETIC.get(site.name) or _FUNCTIONS.get(site.name)
    fn = fn or functools.partial(_WITH_OPTIONS[site.name], site)
    if site.dtype.itemsize < 8 and site.kind is not BOOL and site.name not in _NEVER_WIDEN:
        fn = functools.partial(lambda wide, *args: narrowed(wide(*args), site.dtype), fn)
    return elementwise(fn, operands, site.shape, site.kind, unroll)


def _large(site: Site, operands: Sequence[Tensor], unroll: bool) -> Tensor | None:
    """Skip work on arrays of zeros, and add in place to a running sum."""
    if site.name == "convert_element_type" and site.operands[0].dtype == site.dtype:
        return operands[0]
    if site.name == "mul" and any(map(is_zero, operands)):
        return Splat(site.graph.const(0, FLOAT), site.shape)
    if site.name not in ("add", "add_any") or site.dtype != np.float64:
        return None
    a, b = operands
    for total, term in ((a, b), (b, a)):
        if is_zero(term) and total.shape == site.shape:
            return total
    if a.shape != b.shape:
        return None
    for i, (total, term) in enumerate(((a, b), (b, a))):
        if site.is_only_reader(i) and _is_running_sum(total):
            return Stored(term.added_to(total.array), site.shape)
    for kind in () if unroll else (Scalars, Increment):
        for total, term in ((a, b), (b, a)):
            if isinstance(term, kind):
                return Stored(term.added_to(total.array), site.shape)
    return None


def _is_running_sum(tensor: Tensor) -> bool:
    """Whether it is a loop's buffer, perhaps already updated on this pass."""
    if not isinstance(tensor, Stored):
        return False
    array = tensor.array
    while array.op in ("store", "result"):
        array = array.args[0] if array.op == "store" else array.args[0].args[1 + array.attr]
    return array.op == "param"
