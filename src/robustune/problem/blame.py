"""Finding the plant, step and function at which a NaN first appears."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.flatten_util import ravel_pytree

from robustune.problem.batch import Trajectory
from robustune.problem.objective import Objective
from robustune.problem.programs import goes_forward

_PARTS = ("observe", "the policy", "the plant's f", "the cost", "the terminal cost")
_NONE = len(_PARTS)
_OVERFLOWING = 1e100  # past this, a NaN is only a trajectory that has diverged


def require_defined(objective: Objective, theta: np.ndarray, steps: int, order: int) -> None:
    """Raise if some function, or its derivative of this order, is NaN or infinite on the way."""
    cases = objective.cases._replace(draw=None) if objective.wiring.spreads else objective.cases
    for batch in objective.wiring.batches:
        call = batch.bind(PROGRAMS[order], (theta, steps), cases, objective.weights[batch.places])
        parts, when = call(steps=steps)
        for plant, start in np.argwhere(parts < _NONE)[:1]:
            where = (
                f"{_PARTS[parts[plant, start]]} is not finite on "
                f"{objective.wiring.names[batch.places[plant]]} at step {when[plant, start]} "
                f"from {'scenarios' if objective.cases.is_driven else 'starts'}[{start}]"
            )
            if not order:
                raise ValueError(
                    f"The value of {where}. Look for NaN in its data, a division by zero, or the "
                    "root or logarithm of a negative number."
                )
            raise ValueError(
                f"The {'second ' * (order - 1)}derivative of {where}, though its value is. Roots, "
                "norms and fractional powers have none at zero: write x @ x for norm(x)**2, and "
                "sqrt(x @ x + 1e-12) for norm(x)."
            )


def _first_fault(order: int, own: Trajectory, theta: Array, steps: Array, weight: Array) -> Any:
    def derivative(fn: Callable[[Array], Array], x: Array) -> Array:
        if goes_forward(own.batch, most_parameters=0):
            return jax.jvp(fn, (x,), (jnp.ones_like(x),))[1]
        value, pull_back = jax.vjp(fn, x)
        return pull_back(jnp.ones_like(value))[0]

    def sound(fn: Callable[..., Any], *args: Any) -> Array:
        flat, unflatten = ravel_pytree((theta, args))

        def checked(flat: Array) -> Array:
            theta, args = unflatten(flat)
            return ravel_pytree(fn(own.at(theta), *args))[0]

        nth: Any = checked
        for _ in range(order):
            nth = functools.partial(derivative, nth)
        return jnp.isfinite(nth(flat)).all() | ~(abs(flat) < _OVERFLOWING).all()

    loop = own.at(theta)

    def advance(carry: tuple[Array, Any, Array]) -> tuple[Array, Any, Array]:
        k, z, _ = carry
        a = loop.act(k, z)
        following = loop.advance(k, z, a)
        fine = [
            sound(lambda loop, z: loop.y(k, z), z),
            sound(lambda loop, z: loop.act(k, z), z),
            sound(lambda loop, *args: loop.advance(k, *args), z, a),
            sound(lambda loop, *args: loop.outputs(k, *args), z, a, following),
        ]
        part = jnp.select([~f for f in fine], range(len(fine)), _NONE)
        return k + (part == _NONE), following, part

    first = jnp.int64(0), loop.start(), jnp.int64(_NONE)
    k, z, part = lax.while_loop(lambda c: (c[0] < steps) & (c[2] == _NONE), advance, first)
    ends_well = sound(lambda loop, z: loop.finish(steps, z), z)
    return jnp.where((part == _NONE) & ~ends_well, _NONE - 1, part), k


PROGRAMS = [functools.partial(_first_fault, order) for order in range(3)]
