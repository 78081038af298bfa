"""A function with its branches held, so that it is smooth, and the margins by which they are right.

A step across a saturation or a relay loses its order, and its derivatives miss the movement of the
crossing. So each comparison, maximum and rounding keeps its `mode` through a step, and the step
ends where a margin reaches zero.
"""

from __future__ import annotations

import enum
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend import core

from robustune.integration.opening import JUMPS, bound, branches, evaluated, opened

# A held branch is read a little beyond its border, where these may have no value.
_PARTIAL = {"sqrt", "rsqrt", "pow", "log", "log1p", "asin", "acos", "acosh", "atanh"}


class Hidden(enum.IntEnum):
    """The worst branch that is not held, as the lowest order of derivative that it may spoil."""

    JUMP = 1
    KINK = 2
    NOTHING = 3


class Choices:
    """The branches of one evaluation. Without `given` modes, each follows its own operands."""

    def __init__(self, given: Array | None) -> None:
        self.given, self.parts = given, list[tuple[Array, Array, Array]]()
        self._used = 0

    def _mode(self, fresh: Array) -> Array:
        first, self._used = self._used, self._used + fresh.size
        if self.given is None:
            return fresh.astype(float)
        return self.given[first : self._used].reshape(fresh.shape)

    def positive(self, x: Array, strictly: bool = False) -> Array:
        mode = self._mode(x > 0 if strictly else x >= 0)
        self.parts.append((mode, jnp.where(mode > 0, x, -x), 1 - mode))
        return mode > 0

    def floor(self, x: Array) -> Array:
        """Two modes add up to it: one moves when x leaves below, and the other above."""
        down, up = self._mode(jnp.floor(x)), self._mode(jnp.zeros_like(x))
        below, above = x - (down + up), down + up + 1 - x
        self.parts.append((down, below, down + jnp.minimum(jnp.floor(below), -1)))
        self.parts.append((up, above, up - jnp.minimum(jnp.floor(above), -1)))
        return down + up

    def sign(self, x: Array) -> Array:
        return jnp.where(self.positive(x), 1.0, -1.0)

    def larger(self, a: Array, b: Array) -> Array:
        return jnp.where(self.positive(a - b), a, b)

    def smaller(self, a: Array, b: Array) -> Array:
        return jnp.where(self.positive(b - a), a, b)

    def angle(self, y: Array, x: Array) -> Array:
        """atan2, carried on past its cut."""
        plain = jnp.arctan2(y, x)
        return plain + jnp.where(x < 0, 2 * jnp.pi, 0) * (1.0 * self.positive(y) - (plain >= 0))

    def truncated(self, x: Array) -> Array:
        return self.floor(x) + ~self.positive(x)


_RULES: dict[str, Callable[..., Array]] = {
    "gt": lambda c, a, b: c.positive(a - b, strictly=True),
    "ge": lambda c, a, b: c.positive(a - b),
    "lt": lambda c, a, b: c.positive(b - a, strictly=True),
    "le": lambda c, a, b: c.positive(b - a),
    "lt_to": lambda c, a, b: c.positive(b - a, strictly=True),
    "le_to": lambda c, a, b: c.positive(b - a),
    "max": Choices.larger,
    "min": Choices.smaller,
    "clamp": lambda c, low, x, high: c.smaller(c.larger(x, low), high),
    "abs": lambda c, x: c.sign(x) * x,
    "sign": Choices.sign,
    "atan2": Choices.angle,
    "floor": Choices.floor,
    "ceil": lambda c, x: -c.floor(-x),
    "round": lambda c, x: c.floor(x + 0.5),
    "rem": lambda c, a, b: a - b * c.truncated(a / b),
    "convert_element_type": Choices.truncated,
}


class Reading(NamedTuple):
    """The guards come first among the modes, each 1 while it is above zero."""

    rates: Array
    guards: Array
    modes: Array
    margins: Array  # at least zero while each mode is right
    beyond: Array  # what each mode becomes when its margin runs out


class Held(NamedTuple):
    """Of a function `(t, y) -> (rates, guards)`."""

    run: Callable[..., Reading]
    consts: Sequence[Any]
    hidden: Hidden

    @staticmethod
    def of(fn: Callable[[Array, Array], tuple[Array, Array]], size: int) -> Held:
        args = jax.ShapeDtypeStruct((), float), jax.ShapeDtypeStruct((size,), float)
        flat = jax.make_jaxpr(functools.partial(opened, jax.make_jaxpr(fn)(*args)))(*args)
        jaxpr, (held, hidden) = flat.jaxpr, _worth_holding(flat.jaxpr)

        @jax.jit
        def run(consts: Sequence[Any], t: Array, y: Array, modes: Array | None) -> Reading:
            count = jaxpr.outvars[1].aval.size
            sides, choices = (
                Choices(None if modes is None else modes[part])
                for part in (slice(count), slice(count, None))
            )

            def apply(equation: core.JaxprEqn, *operands: Any) -> Any:
                if id(equation) not in held:
                    return bound(equation, *operands)
                result = _RULES[equation.primitive.name](choices, *map(jnp.asarray, operands))
                return [result.astype(equation.outvars[0].aval.dtype)]  # type: ignore[attr-defined]

            rates, guards = evaluated(jaxpr, [*consts, t, y], apply)
            sides.positive(jnp.asarray(guards), strictly=True)
            columns = zip(*sides.parts, *choices.parts, strict=True)
            return Reading(rates, guards, *(jnp.concatenate(c, axis=None) for c in columns))

        return Held(run, flat.consts, hidden)

    def __call__(self, t: Array, y: Array, modes: Array | None) -> Reading:
        return self.run(self.consts, t, y, modes)

    def frozen(self) -> Held:
        """With no derivative by anything that the function closes over."""
        return self._replace(consts=lax.stop_gradient(self.consts))


def _worth_holding(jaxpr: core.Jaxpr) -> tuple[set[int], Hidden]:
    """The branches on floats that move with the arguments, and that the results depend on."""

    def variables(atoms: Sequence[Any]) -> set[core.Var]:
        return {atom for atom in atoms if isinstance(atom, core.Var)}

    needed, fragile, moving, held = variables(jaxpr.outvars), set[Any](), set(jaxpr.invars), set()
    for equation in reversed(jaxpr.eqns):
        if not needed.isdisjoint(equation.outvars):
            needed |= variables(equation.invars)
            if equation.primitive.name in _PARTIAL or not fragile.isdisjoint(equation.outvars):
                fragile |= variables(equation.invars)
    hidden = Hidden.NOTHING
    for equation in jaxpr.eqns:
        name = equation.primitive.name
        if name == "stop_gradient" or moving.isdisjoint(variables(equation.invars)):
            continue
        moving.update(equation.outvars)
        if needed.isdisjoint(equation.outvars) or not (kinds := branches(equation)):
            continue
        if name in _RULES and fragile.isdisjoint(equation.outvars):
            held.add(id(equation))
        else:
            hidden = min(hidden, Hidden.JUMP if kinds & JUMPS else Hidden.KINK)
    return held, hidden
