"""A user's function, traced once.

Later changes to the globals it read have no effect. Its numbers are lifted out, so that closures
which differ only in them have equal structure and can share a batch.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from robustune.describing import jaxprs
from robustune.describing.leaves import Literal, pytree, static

_FIXES: dict[type[Exception], str] = {
    jax.errors.TracerArrayConversionError: (
        "hands a traced value to NumPy. Use jax.numpy instead: jnp.sin for np.sin, jnp.array for "
        "np.array, and jnp.asarray(table)[i] for table[i]"
    ),
    jax.errors.TracerBoolConversionError: (
        "uses Python's `if`, `and`, `or`, `min` or `max` on a traced value. Use jnp.where, &, |, "
        "jnp.minimum, jnp.maximum or jax.lax.cond instead"
    ),
    jax.errors.TracerIntegerConversionError: (
        "uses a traced value as a Python integer. Index with jnp.asarray(table)[i], and loop with "
        "jax.lax.fori_loop"
    ),
    jax.errors.ConcretizationTypeError: (
        "needs a plain Python number where it has a traced value, as float(), int(), the math "
        "module and writing into a NumPy array do. Use jax.numpy, and .astype(int) for int()"
    ),
}


class Recipe:
    """The function without its numbers. Recipes that compute alike are equal."""

    def __init__(self, jaxpr: core.Jaxpr) -> None:
        self.jaxpr = jaxpr
        self.run = jax.jit(core.jaxpr_as_fun(core.ClosedJaxpr(jaxpr, [])))

    @functools.cached_property
    def _key(self) -> Any:
        return jaxprs.structure(self.jaxpr)

    @functools.cached_property
    def needed(self) -> set[core.Var]:
        return jaxprs.needed(self.jaxpr, [True])

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Recipe) and self._key == other._key)

    def __hash__(self) -> int:
        return len(self.jaxpr.eqns)


@pytree
class Snapshot:
    numbers: list[Any]
    recipe: Recipe = static()

    def __call__(self, *args: Any) -> jax.Array:
        return self.recipe.run(*self.numbers, *jax.tree.leaves(args))[0]

    @property
    def size(self) -> int:
        return self.recipe.jaxpr.outvars[0].aval.size  # type: ignore[attr-defined]

    def reads(self, argument: int) -> bool:
        """Whether the result depends on this leaf of the arguments."""
        return self.recipe.jaxpr.invars[len(self.numbers) + argument] in self.recipe.needed

    @property
    def primitives(self) -> set[str]:
        return {
            "to_int" if _truncates(equation) else equation.primitive.name
            for equation in jaxprs.equations(self.recipe.jaxpr)
        }

    def baked(self) -> Snapshot:
        """For a function that is not batched."""
        return Snapshot([number.value for number in self.numbers], self.recipe)


def shaped(*shape: int, dtype: type = float) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, dtype)


def snapshot(
    fn: Callable[..., Any],
    name: str,
    args: dict[str, Any],
    shape: tuple[int, ...] | None,
    meaning: str,
) -> Snapshot:
    """Trace `fn(*args.values())`. It must return this shape, or any vector if that is None."""

    def fresh(*values: Any) -> jax.Array:  # a new function, since JAX remembers the old by identity
        result = fn(*values)
        if result is None:
            raise _BadResult(f"{name} returns None, but it must return {meaning}. Add a `return`.")
        result = jnp.asarray(result)
        if jnp.iscomplexobj(result):
            raise _BadResult(f"{name} returns complex numbers, but it must return {meaning}.")
        wanted = (result.size,) if shape is None else shape
        if result.size != np.prod(wanted) or result.squeeze().ndim > 1 or not result.size:
            raise _BadResult(f"{name} returns shape {result.shape}, but it must return {meaning}.")
        return result.astype(float).reshape(wanted)

    try:
        traced = jax.make_jaxpr(fresh)(*args.values())
    except _BadResult as error:
        raise ValueError(str(error)) from None
    except Exception as error:
        raise _explained(error, name, args) from error
    _refuse_reads_past_the_end(traced.jaxpr, name)
    return _without_numbers(traced)


class _BadResult(Exception):
    pass


def _explained(error: Exception, name: str, args: dict[str, Any]) -> Exception:
    for cause in (error, error.__cause__):
        for kind, fix in _FIXES.items():
            if isinstance(cause, kind):
                return TypeError(f"{name} {fix}.")
    shapes = [f"{key} has shape {x.shape}" for key, x in args.items() if getattr(x, "shape", ())]
    return (TypeError if isinstance(error, TypeError) else ValueError)(
        f"{name} failed when called with ({', '.join(args)})"
        f"{', where ' * bool(shapes)}{' and '.join(shapes)}: {type(error).__name__}: {error}"
    )


def _refuse_reads_past_the_end(jaxpr: core.Jaxpr, name: str) -> None:
    """JAX quietly reads the last entry instead."""
    written: dict[core.Var, Any] = {}  # x[5] becomes select(5 < 0, 5, 5 + length)
    tests: set[core.Var] = set()
    for equation in jaxprs.equations(jaxpr):
        atoms: list[Any] = equation.invars
        if equation.primitive.name == "lt" and all(isinstance(a, core.Literal) for a in atoms):
            tests.add(equation.outvars[0])
        elif equation.primitive.name == "select_n" and isinstance(atoms[1], core.Literal):
            if isinstance(atoms[0], core.Var) and atoms[0] in tests:
                written[equation.outvars[0]] = atoms[1].val
        elif equation.primitive.name == "dynamic_slice":
            shape = atoms[0].aval.shape
            for start, length in zip(atoms[1:], shape, strict=True):
                index = start.val if isinstance(start, core.Literal) else written.get(start, 0)
                if not -length <= index < length:
                    raise ValueError(
                        f"{name} reads index {int(index)} of an array of shape {shape}. Indices start "
                        "at 0; check them against nx and nu."
                    )


def _without_numbers(traced: core.ClosedJaxpr) -> Snapshot:
    jaxpr = traced.jaxpr
    variables, values = list(jaxpr.constvars), list(traced.consts)

    def lifted(atoms: Sequence[Any]) -> Iterator[Any]:
        for atom in atoms:
            if isinstance(atom, core.Literal):
                values.append(atom.val)
                variables.append(atom := core.Var(atom.aval))
            yield atom

    equations = [eqn.replace(invars=list(lifted(eqn.invars))) for eqn in jaxpr.eqns]
    results = list(lifted(jaxpr.outvars))
    general = jaxpr.replace(
        constvars=[],
        invars=[*variables, *jaxpr.invars],
        outvars=results,
        eqns=equations,
        debug_info=jaxpr.debug_info._replace(arg_names=None),
    )
    numbers = [np.array(x, var.aval.dtype) for x, var in zip(values, variables, strict=True)]
    return Snapshot([Literal(number) for number in numbers], Recipe(general))


def _truncates(equation: Any) -> bool:
    return equation.primitive.name == "convert_element_type" and (
        equation.invars[0].aval.dtype.kind + equation.outvars[0].aval.dtype.kind in ("fi", "fu")
    )
