"""The two passes of differential dynamic programming."""

from __future__ import annotations

from operator import itemgetter
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from robustune.planning import box, joint
from robustune.planning.course import Course, Pull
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
    K: Any  # None for no feedback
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

    def on_states(self, own: Array) -> Array:
        return self.damping * abs(own) + (0.0 if self.tether is None else self.tether)


def forward(
    ensemble: Ensemble, bounds: Any, start: Array, plan: Plan, change: Change, size: Array
) -> Plan:
    """Roll the changed plan out through the real dynamics, with its feedback."""

    def step(k: Array, carry: tuple[Array, Array], row: Any) -> Any:
        (S, costs), (planned, old, shift, K, limits) = carry, row
        v = (old + size * shift) + (0.0 if K is None else K @ (S - planned))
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


class _Rows(NamedTuple):
    """What the backward pass reads on each step."""

    S: Array
    v: Array
    force: Array
    stiffness: Array
    limits: Any


class _Later(NamedTuple):
    """What it has found of the steps to come."""

    V: Quadratic
    S: Array  # about which V is taken
    gain: Array
    noise: Array
    convex: Array


def backward(
    ensemble: Ensemble, bounds: Any, plan: Plan, force: Array, stiffness: Array, model: Model
) -> Change:
    """Minimise the model by dynamic programming. States and choices are damped together."""
    rows = _Rows(plan.S, plan.v, force[:-1], stiffness[:-1], bounds)
    end = plan.last, force[-1], stiffness[-1]
    if ensemble.parting is None:
        first, (shifts, K) = _sweep(ensemble, model, _at_the_end(ensemble, model, *end), rows)
    else:
        first, (shifts, K) = _sweep_a_tree(ensemble, ensemble.parting, model, end, rows)
    V, _, gain, noise, convex = first
    p, tuned = jnp.zeros(0), slice(ensemble.states, None)
    if ensemble.parameters:
        V_p, V_pp = V.gradient[tuned], V.hessian[tuned, tuned]
        on_p = jnp.maximum(model.damping, 1e-9) * (abs(diagonal_of(V_pp)) + model.floor)
        p, _, definite = box.minimum(_symmetric(V_pp, on_p), V_p, V_pp[:, :0], None)
        gain, convex = gain - 0.5 * V_p @ p, convex & definite
    return Change(shifts, K, p, gain, noise, convex & (gain >= -noise) & jnp.isfinite(gain + noise))


def _at_the_end(
    ensemble: Ensemble, model: Model, S: Array, force: Array, stiffness: Array
) -> _Later:
    V = joint.end_value(ensemble, S, Pull(S, force, stiffness, model.exact))
    own = diagonal_of(V.hessian)
    damped = V._replace(hessian=_symmetric(V.hessian, model.on_states(own)))
    return _Later(damped, S, jnp.float64(0), _noise(V.gradient, own, S), jnp.bool_(True))


def _sweep(
    ensemble: Ensemble, model: Model, last: _Later, rows: _Rows, begin: int = 0
) -> tuple[_Later, tuple[Array, Array]]:
    """Back to step `begin`, with each step's shift and gain."""

    def step(k: Array, later: _Later, row: _Rows) -> Any:
        (V, expected, gain, noise, convex), (S, v, force, stiffness, limits) = later, row
        pull = Pull(V.gradient, force, stiffness, model.exact)
        q = joint.local(
            ensemble, k, S, v, V.hessian, pull, None if model.tether is None else expected
        )
        on_v = model.damping * (abs(q.l_vv) + model.floor + abs(diagonal_of(q.Q_vv)))
        on_v += 0.0 if model.anchor is None else model.anchor / (1 + v**2)
        Q_vv = _symmetric(q.Q_vv, on_v)
        room = None if limits is None else (limits[0] - v, limits[1] - v)
        shift, K, definite = box.minimum(Q_vv, q.Q_v, q.Q_vS, room)
        V_SS = _symmetric(q.Q_SS + q.Q_vS.T @ K, model.on_states(q.l_SS))
        gain -= 0.5 * shift @ (q.Q_v if limits is None else 2 * q.Q_v + Q_vv @ shift)
        V, noise = Quadratic(q.Q_S + shift @ q.Q_vS, V_SS), noise + _noise(q.l_S, q.l_SS, S)
        return _Later(V, S, gain, noise, convex & definite), (shift, K)

    return over_steps(step, last, rows, reverse=True, begin=begin)


def _sweep_a_tree(
    ensemble: Ensemble, parting: int, model: Model, end: tuple[Array, ...], rows: _Rows
) -> tuple[_Later, tuple[Array, Array]]:
    """Each trajectory alone as far back as their parting, and from there all together."""
    ensemble = ensemble.altered(lambda course: course.but(steer=None))
    trunk, branches = (jax.tree.map(itemgetter(s), rows) for s in np.s_[:parting, parting:])

    def alone(course: Course, tether: Array, end: Any, S: Array, *rest: Any) -> Any:
        one, own = Ensemble.of(course, ensemble.steps), model._replace(tether=tether)
        rows = jax.tree.map(jnp.transpose, _Rows(S, *rest))
        return _sweep(one, own, _at_the_end(one, own, *end), rows, parting)

    def dealt(tree: Any) -> list[Any]:
        """For each group, its members' columns, with time last."""
        leaves, structure = jax.tree.flatten(tree)
        parts = zip(*(ensemble.shared_out(leaf.T) for leaf in leaves), strict=True)
        return [jax.tree.unflatten(structure, own) for own in parts] or [None] * len(
            ensemble.groups
        )

    ends = list(zip(ensemble.split(end[0]), *map(dealt, end[1:]), strict=True))
    columns = ensemble.split(branches.S.T), *map(dealt, branches[1:])
    found, changes = zip(
        *ensemble.each(alone, ensemble.split(model.tether), ends, *columns), strict=True
    )
    gain, noise, convex = map(joined, list(zip(*found, strict=True))[2:])
    V = joint.side_by_side(ensemble, [own.V for own in found])
    later = _Later(V, branches.S[0], gain.sum(), noise.sum(), convex.all())

    nu = changes[0][0].shape[-1]
    v, limits = jax.tree.map(lambda x: x[:, :nu], (trunk.v, trunk.limits))
    first, (shift, gains) = _sweep(ensemble, model, later, trunk._replace(v=v, limits=limits))
    shifts = jnp.concatenate([own for own, _ in changes]).swapaxes(0, 1).reshape(branches.v.shape)
    shifts = jnp.concatenate([jnp.zeros_like(trunk.v).at[:, :nu].set(shift), shifts])
    K = jnp.zeros((*rows.v.shape, ensemble.states)).at[:parting, :nu].set(gains)
    inputs, states = (
        ensemble.shared_out(np.arange(K.shape[1])),
        ensemble.split(np.arange(K.shape[2])),
    )
    for (_, own), i, j in zip(changes, inputs, states, strict=True):
        at = K.at[parting:, i[:, :, None], j[:, None, :]]
        K = at.set(own.swapaxes(0, 1), mode="promise_in_bounds", wrap_negative_indices=False)
    return first, (shifts, K)


def _noise(slopes: Array, curvatures: Array, S: Array) -> Array:
    error = 2.0**-48 * abs(S)
    return (abs(slopes) + abs(curvatures) * error) @ error


def _symmetric(M: Array, diagonal: Array) -> Array:
    """From the upper triangle alone, so that a small lower one is never worked out; plus a diagonal."""
    rows, columns = (lax.broadcasted_iota(int, M.shape, axis) for axis in (0, 1))
    return jnp.where(rows > columns, M.T, M + jnp.where(rows == columns, diagonal, 0.0))
