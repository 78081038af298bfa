"""The recursion that every method shares, and its value."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax import Array, lax

from robustune.compiler import Loops


class System(Protocol):
    """A loop, open at the action `a`. States and actions are pytrees of floats."""

    def start(self) -> Any: ...

    def act(self, k: Array, z: Any) -> Any: ...

    def advance(self, k: Array, z: Any, a: Any) -> Any: ...

    def outputs(self, k: Array, z: Any, a: Any, following: Any) -> Array:
        """What step k adds to the totals."""

    def finish(self, k: Array, z: Any) -> Array:
        """What the last state adds."""


Build = Callable[[Any], System]


class Horizon(NamedTuple):
    steps: Array
    discount: Array | None  # per step; None costs nothing, where 1 would cost a little

    def fade(self, carried: Array) -> Any:
        """The discount so far, from the value that a loop carries for it."""
        return 1.0 if self.discount is None else carried

    def faded(self, carried: Array) -> Array:
        """That value, one step later."""
        return carried if self.discount is None else carried * self.discount


def step(system: System, k: Array, z: Any) -> tuple[Any, Array]:
    a = system.act(k, z)
    following = system.advance(k, z, a)
    return following, system.outputs(k, z, a, following)


def rollout(
    system: System, horizon: Horizon, weights: Array, bound: Array | None = None
) -> tuple[Array, Any]:
    """The discounted totals and the last state. It stops once the weighted total passes `bound`."""

    def unfinished(carry: tuple[Array, Array, Any, Array]) -> Array:
        k, _, _, totals = carry
        if bound is None:
            return k < horizon.steps
        return (k < horizon.steps) & (jnp.vdot(weights, totals) <= bound)

    def advance(carry: tuple[Array, Array, Any, Array]) -> tuple[Array, Array, Any, Array]:
        k, fade, z, totals = carry
        following, outputs = step(system, k, z)
        return k + 1, horizon.faded(fade), following, totals + horizon.fade(fade) * outputs

    first = jnp.int64(0), jnp.float64(1), system.start(), jnp.zeros_like(weights)
    _, fade, z, totals = lax.while_loop(unfinished, advance, first)
    return unless_diverged(totals + horizon.fade(fade) * system.finish(horizon.steps, z), z), z


def retrace(
    loops: Loops,
    horizon: Horizon,
    first: Any,
    step: Callable[[Array, Array, Any, Any], tuple[Any, Any]],
    turn: Callable[[Array, Any], Any],
) -> tuple[Any, Any]:
    """`Loops.there_and_back`, with the discount so far passed to `step(k, fade, ...)` and `turn`."""

    def faded_step(k: Array, state: tuple[Array, Any], later: Any) -> tuple[Any, Any]:
        following, earlier = step(k, horizon.fade(state[0]), state[1], later)
        return (horizon.faded(state[0]), following), earlier

    (_, last), earliest = loops.there_and_back(
        faded_step,
        lambda state: turn(horizon.fade(state[0]), state[1]),
        (jnp.float64(1), first),
        horizon.steps,
    )
    return last, earliest


def unless_diverged(totals: Array, z: Any) -> Array:
    """Infinite if any state overflowed, even one that the outputs do not read."""
    for leaf in jax.tree.leaves(z):
        totals = lax.select(lax.is_finite(leaf).all(), totals, lax.full_like(totals, jnp.inf))
    return totals
