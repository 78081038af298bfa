"""Elementary functions as plain arithmetic on nodes, so that they run in SIMD lanes.

Each reduces its argument to a short interval and evaluates a series there. Errors stay within a
few units in the last place, with or without fused multiply-add.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence

import numpy as np
from numpy.polynomial import Chebyshev, Polynomial

from robustune.compiler.graph import FLOAT, INT, Graph, Node, is_nan, maximum, minimum, select
from robustune.compiler.loops import when

# Adding this rounds to an integer, and leaves that integer in the low bits of the sum.
_ROUNDER = 1.5 * 2.0**52

# Each constant is split so that a leading piece times an integer below 2^20 is exact.
_HALF_PI = tuple(
    map(float.fromhex, ("0x1.921fb544p0", "0x1.0b4611a6p-34", "0x1.3198a2e037073p-69"))
)
_LN2 = tuple(map(float.fromhex, ("0x1.62e42feep-1", "0x1.a39ef35793c76p-33")))


class LibraryGraph(Graph):
    """A graph that leaves these functions to the C library."""


def library(name: str, *args: Node) -> Node:
    """A call to the C library, one lane at a time."""
    return args[0].graph.node("call", args, FLOAT, name)


def _or_library(series: Callable[..., Node]) -> Callable[..., Node]:
    def function(*args: Node) -> Node:
        plain = isinstance(args[0].graph, LibraryGraph)
        return library(series.__name__, *args) if plain else series(*args)

    return function


def copysign(size: Node, sign: Node) -> Node:
    return size.apply("copysign", sign)


def sqrt(x: Node) -> Node:
    return x.apply("sqrt")


@_or_library
def sin(x: Node) -> Node:
    return _sin_cos(x)[0]


@_or_library
def cos(x: Node) -> Node:
    return _sin_cos(x)[1]


@_or_library
def tan(x: Node) -> Node:
    return sin(x).over(cos(x))


def _sin_cos(angle: Node) -> Sequence[Node]:
    """Angles within ±π/4, as most are near an equilibrium, branch around all but the series."""

    def reduced(x: Node, _: Node) -> tuple[Node, Node]:
        return _reduce(x, 2 / math.pi, _HALF_PI)[::-1]

    def placed(s: Node, c: Node, quadrant: Node, x: Node) -> list[Node]:
        odd = (quadrant << 63) < 0
        sine = _flip(select(odd, c, s), quadrant << 62)
        cosine = _flip(select(odd, s, c), (quadrant + 1) << 62)
        return [_mended(sine, _is_huge, "sin", x), _mended(cosine, _is_huge, "cos", x), quadrant, x]

    if ("sin", angle) not in angle.graph.memo:
        large = abs(angle) > 0.785
        r, quadrant = when(large, [angle, angle.graph.index(0)], reduced)
        r2 = r * r
        s = r + r * r2 * _evaluate(r2, _series(_sin_term, 0, 0.62, 6))
        c = (1.0 - 0.5 * r2) + r2 * r2 * _evaluate(r2, _series(_cos_term, 0, 0.62, 6))
        angle.graph.memo["sin", angle] = when(large, [s, c, quadrant, angle], placed)
    return angle.graph.memo["sin", angle]


def _is_huge(angle: Node) -> Node:
    return abs(angle) > 1e6


@_or_library
def exp(x: Node) -> Node:
    def far(near: Node, x: Node) -> tuple[Node, Node]:
        return select(abs(x) > 700.0, _far_exp(x), near), x

    if ("exp", x) not in x.graph.memo:
        k, r = _reduce(x, 1 / math.log(2), _LN2)
        scale = _power_of_two(k)
        near = scale + (scale * r) * _evaluate(r, [1.0, *_series(_exp_term, -0.35, 0.35, 10)])
        x.graph.memo["exp", x] = when(abs(x) > 700.0, [near, x], far)[0]
    return x.graph.memo["exp", x]


def _far_exp(x: Node) -> Node:
    k, r = _reduce(minimum(maximum(x, -709.0), 710.0), 1 / math.log(2), _LN2)
    # 2^k itself overflows just before exp does, so a factor 2 moves to the series' side.
    high = x > 1.0
    scale = _power_of_two(select(high, k - 1, k))
    return (1.0 + _expm1_near_zero(r)) * scale * select(high, 2.0, 1.0)


@_or_library
def expm1(x: Node) -> Node:
    k, r = _reduce(minimum(maximum(x, -40.0), 710.0), 1 / math.log(2), _LN2)
    half = _power_of_two(k - 1)
    return select(abs(x) < 1e-17, x, (half * _expm1_near_zero(r) + (half - 0.5)) * 2.0)


def _expm1_near_zero(r: Node) -> Node:
    return r + r * r * _evaluate(r, _series(_exp_term, -0.35, 0.35, 11))


@_or_library
def tanh(x: Node) -> Node:
    """Lambert's continued fraction, x / (1 + x² / (3 + x² / (5 + …))), needs no reduction near 0."""
    if ("tanh", x) not in x.graph.memo:
        top, bottom = _lambert(12)
        shortfall = [b - t for b, t in zip(bottom, [*top, 0], strict=True)][1:]  # 1 - top / bottom
        near = x - x * (x * x) * _evaluate(x * x, shortfall).over(_evaluate(x * x, bottom))
        x.graph.memo["tanh", x], _ = when(
            abs(x) > 1.9, [near, x], lambda near, x: (select(abs(x) > 1.9, _far_tanh(x), near), x)
        )
    return x.graph.memo["tanh", x]


@functools.cache
def _lambert(depth: int) -> tuple[list[float], list[float]]:
    """That fraction over x, cut off at this depth, as a ratio of polynomials in x²."""
    terms = [math.comb(depth, j) * 2**j / math.perm(2 * depth, j) for j in range(depth + 1)]
    return terms[1::2], terms[0::2]


def _far_tanh(x: Node) -> Node:
    """With exp(2|x|) = s (E + O) / (E - O), a [6/6] Padé approximant, one division serves."""
    k, r = _reduce(minimum(abs(x), 20.0), 2 / math.log(2), [piece / 2 for piece in _LN2])
    top, bottom = _lambert(6)
    even, odd = _evaluate(r * r, bottom), r * _evaluate(r * r, top)
    s = _power_of_two(k)
    return copysign(
        ((s - 1.0) * even + (s + 1.0) * odd).over((s + 1.0) * even + (s - 1.0) * odd), x
    )


def logistic(x: Node) -> Node:
    return 1.0 / (1.0 + exp(-x))


@_or_library
def sinh(x: Node) -> Node:
    e = expm1(abs(x))
    return _mended(copysign(0.5 * (e + e.over(e + 1.0)), x), lambda x: abs(x) > 700.0, "sinh", x)


@_or_library
def cosh(x: Node) -> Node:
    e = exp(abs(x))
    return _mended(0.5 * e + 0.5 / e, lambda x: abs(x) > 700.0, "cosh", x)


@_or_library
def log(x: Node) -> Node:
    k, near_one = _log_parts(x)
    otherwise = select(x.eq(0.0), -math.inf, select(x > 0.0, x, math.nan))
    return select((x > 0.0) & (x < math.inf), k * _LN2[0] + (k * _LN2[1] + near_one), otherwise)


def _log_parts(x: Node) -> tuple[Node, Node]:
    """For x = 2^k (1 + f): k, and log(1 + f) = 2 atanh(s) with s = f / (2 + f)."""
    bits = _bits(x)
    exponent = (bits - int(np.float64(math.sqrt(0.5)).view(np.int64))) >> 52
    f = _from_bits(bits - (exponent << 52)) - 1.0
    k = _from_bits(exponent + int(np.float64(_ROUNDER).view(np.int64))) - _ROUNDER
    s = f.over(2.0 + f)
    return k, f - s * (f - s * s * _evaluate(s * s, _series(_log_term, 0, 0.03, 7)))


@_or_library
def log1p(x: Node) -> Node:
    rounded = x.apply("add", 1.0)  # unfused, because its rounding error is recovered below
    lost = x.apply("sub", rounded - 1.0) / rounded
    return log(rounded) + select((rounded > 0.0) & (rounded < math.inf), lost, 0.0)


@_or_library
def atan(x: Node) -> Node:
    return copysign(_first_quadrant(abs(x), x.like(1.0)), x)


@_or_library
def atan2(y: Node, x: Node) -> Node:
    a, b = abs(y), abs(x)
    shrink = select(maximum(a, b) > 1e300, 0.25, 1.0)  # a + b must not overflow
    angle = select(a.eq(b), math.pi / 4, _first_quadrant(a * shrink, b * shrink))
    angle = select(a.eq(0.0) & ~is_nan(b), 0.0, angle)
    return copysign(select(_bits(x) < 0, math.pi - angle, angle), y)


@_or_library
def asin(x: Node) -> Node:
    return copysign(_first_quadrant(abs(x), sqrt((1.0 - x) * (1.0 + x))), x)


@_or_library
def acos(x: Node) -> Node:
    return 2.0 * _first_quadrant(sqrt(1.0 - x), sqrt(1.0 + x))


def _first_quadrant(a: Node, b: Node) -> Node:
    """atan(a / b) for a, b ≥ 0, measured from the nearest of 0, π/4 and π/2."""
    low, high = a <= b * math.tan(math.pi / 8), b <= a * math.tan(math.pi / 8)
    t = select(low, a, select(high, -b, a - b)).over(select(low, b, select(high, a, a + b)))
    base = select(low, 0.0, select(high, math.pi / 2, math.pi / 4))
    return base + (t + t * (t * t) * _evaluate(t * t, _series(_atan_term, 0, 0.172, 11)))


def integer_power(x: Node, n: int) -> Node:
    if n < 0:
        return integer_power(1.0 / x, -n)  # the derivative of a quotient shares this reciprocal
    if n < 2:
        return x if n else x.like(1)
    root = integer_power(x, n // 2)
    return root * root * x if n % 2 else root * root


def power(x: Node, y: Node) -> Node:
    if y.op == "const" and abs(y.attr) <= 8:
        if y.attr == int(y.attr):
            return integer_power(x, int(y.attr))
        if 2 * y.attr == int(2 * y.attr):
            x = select(x.eq(-math.inf) | x.eq(0.0), abs(x), x)
            value = integer_power(x, int(abs(y.attr))) * sqrt(x)
            return value if y.attr > 0 else 1.0 / value
    if isinstance(x.graph, LibraryGraph):
        return library("pow", x, y)
    # x^y = 2^(k y) (1 + f)^y. The leading half of y times k is exact, and so is its integer part.
    k, near_one = _log_parts(x)
    leading = _from_bits(_bits(y) & -(2**26))
    whole, fraction = _reduce(k.apply("rounded_mul", leading), 1.0, [1.0])
    usual = exp((fraction + k * (y - leading)) * math.log(2) + y * near_one) * _power_of_two(whole)
    return _mended(usual, lambda x, y: ~((x > 1e-70) & (x < 1e70) & (abs(y) < 4.0)), "pow", x, y)


def _reduce(x: Node, per_unit: float, unit: Sequence[float]) -> tuple[Node, Node]:
    """x = k unit + r, with the integer k in the low bits of the first result."""
    rounded = x * per_unit + _ROUNDER
    k = rounded - _ROUNDER
    for piece in unit:
        x = k * -piece + x
    return _bits(rounded), x


def _power_of_two(k: Node) -> Node:
    return _from_bits((k + 1023) << 52)


def _flip(x: Node, top_bit: Node) -> Node:
    return _from_bits(_bits(x) ^ (top_bit & -(2**63)))


def _bits(x: Node) -> Node:
    return x.apply("bits", kind=INT)


def _from_bits(bits: Node) -> Node:
    return bits.apply("from_bits", kind=FLOAT)


def _mended(usual: Node, wrong: Callable[..., Node], name: str, *args: Node) -> Node:
    """The C library's `name(*args)` where `wrong(*args)` holds, behind a branch."""

    def mend(usual: Node, *args: Node) -> list[Node]:
        return [select(wrong(*args), library(name, *args), usual), *args]

    return when(wrong(*args), [usual, *args], mend)[0]


def _evaluate(x: Node, coefficients: Sequence[float]) -> Node:
    """A polynomial by Estrin's scheme, whose chain of dependent steps is short."""
    terms = [x.like(c) for c in coefficients]
    while len(terms) > 1:
        pairs = zip(terms[0::2], terms[1::2], strict=False)
        terms = [low + high * x for low, high in pairs] + terms[len(terms) // 2 * 2 :]
        x = x * x
    return terms[0]


@functools.cache
def _series(term: Callable[[int], float], low: float, high: float, count: int) -> list[float]:
    """A Taylor series cut to `count` terms, with the rest folded in by Chebyshev economisation."""
    taylor = np.array([term(j) for j in range(count + 12)])
    tail = Polynomial(np.where(np.arange(len(taylor)) < count, 0, taylor))
    folded = Chebyshev.interpolate(tail, count - 1, domain=[low, high]).convert(kind=Polynomial)
    return list(taylor[:count] + folded.coef)


def _sin_term(j: int) -> float:
    return (-1) ** (j + 1) / math.factorial(2 * j + 3)


def _cos_term(j: int) -> float:
    return (-1) ** j / math.factorial(2 * j + 4)


def _exp_term(j: int) -> float:
    return 1 / math.factorial(j + 2)


def _log_term(j: int) -> float:
    return 2 / (2 * j + 3)


def _atan_term(j: int) -> float:
    return (-1) ** (j + 1) / (2 * j + 3)
