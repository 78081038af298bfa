"""The backward sweep for first derivatives (eq. 8-9), and its own directional derivative."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from robustune.compiler import Loops
from robustune.sweeps.rollout import Build, Horizon, retrace, step, unless_diverged
from robustune.sweeps.tallies import Tally, Whole

_WHOLE = Whole()


class FirstOrder(NamedTuple):
    V_z: Any
    V_p: Any
    end: Array  # what the last state added to the totals


class _Adjoint(NamedTuple):
    """The stages of the sweep, each a function of `p` and the values that flow through it."""

    build: Build
    horizon: Horizon
    weights: Array
    tally: Tally

    def first(self, p: Any) -> tuple[Any, Array]:
        return self.build(p).start(), jnp.zeros_like(self.weights)

    def step(self, k: Array, fade: Array, p: Any, state: Any, later: FirstOrder) -> Any:
        """V_z = l_z + V'_z G_z and V_p = l_p + V'_z G_p + V'_p."""
        z, totals = state
        numbers, values, build = self.tally.in_use(self.build, p, k, z)
        (following, outputs), pull_back = jax.vjp(lambda z, p: step(build(p), k, z), z, values)
        V_z, V_p = pull_back((later.V_z, fade * self.weights))
        earlier = FirstOrder(V_z, self.tally.added(later.V_p, k, numbers, V_p), later.end)
        return (following, totals + fade * outputs), earlier

    def turn(self, fade: Array, p: Any, state: Any) -> FirstOrder:
        end, pull_back = jax.vjp(
            lambda z, p: self.build(p).finish(self.horizon.steps, z), state[0], p
        )
        V_z, V_p = pull_back(fade * self.weights)
        return FirstOrder(V_z, self.tally.begun(V_p), fade * end)

    def last(self, p: Any, state: Any, earliest: FirstOrder) -> tuple[Array, Any]:
        z, totals = state
        [through_start] = jax.vjp(lambda p: self.build(p).start(), p)[1](earliest.V_z)
        V_p = self.tally.ended(earliest.V_p, through_start)
        return unless_diverged(totals + earliest.end, z), V_p


def gradient(
    loops: Loops, build: Build, p: Any, horizon: Horizon, weights: Array, tally: Tally = _WHOLE
) -> Any:
    """The totals, and the gradient of their weighted sum."""
    return _sweep(loops, _Adjoint(build, horizon, weights, tally), p, lambda fn, *args: fn(*args))


def hessian_products(
    loops: Loops,
    build: Build,
    p: Any,
    horizon: Horizon,
    weights: Array,
    directions: Any,
    tally: Tally = _WHOLE,
) -> tuple[Array, Any, Any]:
    """The totals, the gradient, and the Hessian times each direction.

    `directions` is like `p` with one more leading axis. Every value travels with its tangents.
    """

    def with_tangents(fn: Callable[..., Any], *pairs: tuple[Any, Any]) -> tuple[Any, Any]:
        values, tangents = zip(*pairs, strict=True)
        return jax.vmap(lambda t: jax.jvp(fn, values, t), out_axes=(None, 0))(tangents)

    stages = _Adjoint(build, horizon, weights, tally)
    (totals, V_p), (_, products) = _sweep(loops, stages, (p, directions), with_tangents, _unzip)
    return totals, V_p, products


def _unzip(results: Any) -> Any:
    return tuple(zip(*results, strict=True))


def _sweep(
    loops: Loops,
    stages: _Adjoint,
    p: Any,
    apply: Callable[..., Any],
    split: Callable[[Any], Any] = tuple,
) -> Any:
    """Run each stage through `apply`. `split` separates the two results of a step."""
    state, earliest = retrace(
        loops,
        stages.horizon,
        apply(stages.first, p),
        lambda k, fade, *rest: split(apply(lambda *args: stages.step(k, fade, *args), p, *rest)),
        lambda fade, state: apply(lambda *args: stages.turn(fade, *args), p, state),
    )
    return apply(stages.last, p, state, earliest)
