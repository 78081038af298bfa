"""Reading traced programs: what they are made of, what they need, and whether two are the same."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend import core


class Computation:
    """Equal to another if both trace to the same program. It is traced only when compared."""

    def __init__(self, fn: Callable[..., Any], *args: Any) -> None:
        self._trace = functools.partial(jax.make_jaxpr(fn), *args)

    @functools.cached_property
    def _key(self) -> Any:
        return structure(self._trace())

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Computation) and self._key == other._key)

    def __hash__(self) -> int:
        return 0


def equations(jaxpr: core.Jaxpr) -> Iterator[core.JaxprEqn]:
    """Those that differentiation meets: a custom rule hides what is inside it."""
    for equation in jaxpr.eqns:
        yield equation
        if not equation.primitive.name.startswith("custom_"):
            for inner in core.jaxprs_in_params(equation.params):
                yield from equations(inner)


def needed(jaxpr: core.Jaxpr, wanted: Sequence[bool]) -> set[core.Var]:
    """The variables that the wanted results depend on."""

    def variables(atoms: Sequence[Any], keep: Sequence[bool]) -> set[core.Var]:
        return {a for a, k in zip(atoms, keep, strict=True) if k and isinstance(a, core.Var)}

    found = variables(jaxpr.outvars, wanted)
    for equation in reversed(jaxpr.eqns):
        outputs = [var in found for var in equation.outvars]
        inputs = [any(outputs)] * len(equation.invars)
        if equation.primitive.name == "jit":
            inner = equation.params["jaxpr"].jaxpr
            used = needed(inner, outputs)
            inputs = [var in used for var in inner.invars]
        found |= variables(equation.invars, inputs)
    return found


def structure(item: Any, rules: int = 2) -> Any:
    """A value that is equal for two programs only if they compute the same.

    Custom derivative rules are compared too, to so many orders.
    """
    if isinstance(item, tuple):
        return [structure(part, rules) for part in item]
    if not isinstance(item, core.Jaxpr | core.ClosedJaxpr):
        return item.tobytes() if isinstance(item, np.ndarray) else item
    consts = [_bits(const) for const in getattr(item, "consts", ())]
    item = getattr(item, "jaxpr", item)
    names: dict[core.Var, int] = {}

    def atoms(listed: Sequence[Any]) -> list[Any]:
        return [
            (
                a.aval,
                _bits(a.val) if isinstance(a, core.Literal) else names.setdefault(a, len(names)),
            )
            for a in listed
        ]

    inputs = atoms([*item.constvars, *item.invars])
    steps = [(e.primitive, atoms([*e.invars, *e.outvars]), _options(e, rules)) for e in item.eqns]
    return consts, inputs, steps, atoms(item.outvars)


def _bits(value: Any) -> bytes:
    is_key = jax.dtypes.issubdtype(getattr(value, "dtype", float), jax.dtypes.prng_key)
    return np.asarray(jax.random.key_data(value) if is_key else value).tobytes()


def _options(equation: core.JaxprEqn, rules: int) -> Any:
    if equation.primitive.name not in ("custom_jvp_call", "custom_vjp_call"):
        return {key: structure(value, rules) for key, value in equation.params.items()}
    inner = equation.params["call_jaxpr"]
    if not rules:
        return structure(inner, 0)
    # The rule is a closure that cannot be compared, so compare what it does.
    inputs: list[Any] = [core.Var(atom.aval) for atom in equation.invars]
    alone = inner.jaxpr.replace(
        constvars=[],
        invars=inputs,
        outvars=equation.outvars,
        eqns=[equation.replace(invars=inputs)],
    )
    fixed = equation.params["num_consts"]

    def with_derivative(*args: Any) -> Any:
        run = functools.partial(core.jaxpr_as_fun(core.ClosedJaxpr(alone, [])), *args[:fixed])
        results, pull_back = jax.vjp(run, *args[fixed:])
        return results, pull_back(results)

    derivative = jax.make_jaxpr(with_derivative)(*[var.aval for var in inputs])
    return structure(inner, 0), structure(derivative, rules - 1)
