"""The two passes of differential dynamic programming."""

from __future__ import annotations

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from robustune.planning import box, joint
from robustune.planning.course import Pull
from robustune.planning.ensemble import Ensemble, diagonal_of, joined, over_steps
from robustune.planning.joint import Quadratic


class Plan(NamedTuple):
    S: Array  # the state before each step
    last: Array  # and after them all
    v: Array
    costs: Array  # of each trajectory
    watched: Array  # a row for each step, and one for the end

    def extended(self) -> tuple[Array, Array]:
        """S and v with a row for the end, where the last choices repeat."""
        return jnp.concatenate([self.S, self.last[None]]), jnp.concatenate([self.v, self.v[-1:]])


class Change(NamedTuple):
    """To a plan: δv = size · v + K δS on each step, from a start whose parameters move by size · p."""

    v: Array
    K: Array
    p: Array
    gain: Array  # what the model expects the whole change to save
    noise: Array  # what rounding the states does to the cost
    convex: Array  # if not, the rest means nothing


class Model(NamedTuple):
    """Which quadratic model of the cost to minimise."""

    exact: Any  # as in `Pull`
    damping: Array  # a share of each state's and choice's own curvature, to add to it
    floor: Array  # stands in for that curvature where there is none
    anchor: Any = None  # the price of changing a choice by its own size
    tether: Any = None  # curvature to add for each state, about a plan that may have gaps


def forward(
    ensemble: Ensemble, bounds: Any, start: Array, plan: Plan, change: Change, size: Array
) -> Plan:
    """Roll the changed plan out through the real dynamics, with its feedback."""

    def step(k: Array, carry: tuple[Array, Array], row: Any) -> Any:
        (S, costs), (planned, old, shift, K, limits) = carry, row
        v = (old + size * shift) + K @ (S - planned)
        v = v if limits is None else jnp.clip(v, *limits)
        if ensemble.bilinear:
            v = _as_modelled(ensemble, k, (planned, old), (S, v), limits)
        following, cost, watched = ensemble.step(k, S, v)
        return (following, costs + cost), (S, v, watched)

    start = jnp.append(start, plan.last[ensemble.states :] + size * change.p)
    rows = plan.S, plan.v, change.v, change.K, bounds
    (last, costs), (S, v, watched) = over_steps(step, (start, jnp.zeros_like(plan.costs)), rows)
    cost, at_end = ensemble.end(last)
    costs = jnp.where(jnp.isfinite(last).all(), costs + cost, jnp.inf)
    return Plan(S, last, v, costs, jnp.concatenate([watched, at_end[None]]))


def _as_modelled(ensemble: Ensemble, k: Array, old: Any, new: Any, limits: Any) -> Array:
    """The choices near the new ones that best give the inputs which the linear model expects.

    That model misses the change of gain times the change of state, which is most of a large step.
    """

    def inputs(S: Array, v: Array) -> Array:
        return joined(ensemble.each(lambda course, z: course.input(k, z, v), ensemble.split(S)))

    before, change = jax.jvp(inputs, old, (new[0] - old[0], new[1] - old[1]))
    J, J_old = (jax.jacfwd(inputs, 1)(*point) for point in (new, old))
    H, g = (
        _symmetric(J.T @ J, 1e-6 * (J**2 + J_old**2).sum(0) + 1e-200),
        (inputs(*new) - before - change) @ J,
    )
    room = None if limits is None else (limits[0] - new[1], limits[1] - new[1])
    v = new[1] + box.minimum(H, g, H[:, :0], room).shift
    return v if limits is None else jnp.clip(v, *limits)


def backward(
    ensemble: Ensemble, bounds: Any, plan: Plan, force: Array, stiffness: Array, model: Model
) -> Change:
    """Minimise the model by dynamic programming. States and choices are damped together."""

    def step(k: Array, carry: Any, row: Any) -> Any:
        (V, expected, gain, noise, convex), (S, v, force, stiffness, limits) = carry, row
        pull = Pull(V.gradient, force, stiffness, model.exact)
        q = joint.local(
            ensemble, k, S, v, V.hessian, pull, None if model.tether is None else expected
        )
        on_v = model.damping * (abs(q.l_vv) + model.floor) + model.damping * abs(
            diagonal_of(q.Q_vv)
        )
        on_v += 0.0 if model.anchor is None else model.anchor / (1 + v**2)
        Q_vv = _symmetric(q.Q_vv, on_v)
        room = None if limits is None else (limits[0] - v, limits[1] - v)
        shift, K, definite = box.minimum(Q_vv, q.Q_v, q.Q_vS, room)
        V = Quadratic(q.Q_S + shift @ q.Q_vS, _symmetric(q.Q_SS + q.Q_vS.T @ K, on_states(q.l_SS)))
        gain -= 0.5 * shift @ (q.Q_v if limits is None else 2 * q.Q_v + Q_vv @ shift)
        return (V, S, gain, noise + _noise(q.l_S, q.l_SS, S), convex & definite), (shift, K)

    def on_states(own: Array) -> Array:
        return model.damping * abs(own) + (0.0 if model.tether is None else model.tether)

    V = joint.end_value(ensemble, plan.last, Pull(plan.last, force[-1], stiffness[-1], model.exact))
    noise = _noise(V.gradient, diagonal_of(V.hessian), plan.last)
    V = V._replace(hessian=_symmetric(V.hessian, on_states(diagonal_of(V.hessian))))
    last = V, plan.last, jnp.float64(0), noise, jnp.bool_(True)
    rows = plan.S, plan.v, force[:-1], stiffness[:-1], bounds
    (V, _, gain, noise, convex), (shifts, K) = over_steps(step, last, rows, reverse=True)
    p, tuned = jnp.zeros(0), slice(ensemble.states, None)
    if ensemble.parameters:
        V_p, V_pp = V.gradient[tuned], V.hessian[tuned, tuned]
        on_p = jnp.maximum(model.damping, 1e-9) * (abs(diagonal_of(V_pp)) + model.floor)
        p, _, definite = box.minimum(_symmetric(V_pp, on_p), V_p, V_pp[:, :0], None)
        gain, convex = gain - 0.5 * V_p @ p, convex & definite
    return Change(shifts, K, p, gain, noise, convex & (gain >= -noise) & jnp.isfinite(gain + noise))


def _noise(slopes: Array, curvatures: Array, S: Array) -> Array:
    error = 2.0**-48 * abs(S)
    return (abs(slopes) + abs(curvatures) * error) @ error


def _symmetric(M: Array, diagonal: Array) -> Array:
    """From the upper triangle alone, so that a small lower one is never worked out; plus a diagonal."""
    rows, columns = (lax.broadcasted_iota(int, M.shape, axis) for axis in (0, 1))
    return jnp.where(rows > columns, M.T, M + jnp.where(rows == columns, diagonal, 0.0))
