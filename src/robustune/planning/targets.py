"""Where each model of an `MPC` should come to rest, and the cost of getting there after the horizon."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from robustune.algebra.elimination import solve
from robustune.planning.course import Course, Expansion, Pull
from robustune.planning.ensemble import diagonal_of, over_steps
from robustune.problem.loop import ClosedLoop

_MOST_STEPS = 30


class Target(NamedTuple):
    """The cheapest equilibrium. Past the horizon, δ = z - target costs V_z δ + ½ δ'V_zz δ."""

    z: Array
    u: Array
    V_z: Array
    V_zz: Array


@dataclass(frozen=True)
class _Later(ClosedLoop):
    elapsed: Any = 0

    def time(self, k: Array) -> Array:
        return (k + self.elapsed) * self.ports.dt


@dataclass(frozen=True)
class Foreseen(Course):
    """A course as an `MPC` predicts it. Whatever is None is left out."""

    drift: Any = None
    target: Target | None = None  # for the terminal cost
    tilt: Any = None  # (ξ, the cost's slope there), which is taken off so that ξ is its minimum
    seen_input: Any = None  # what the cost sees in place of this input and the last

    def after(self, elapsed: Any) -> Foreseen:
        """With so many steps before its step 0."""
        return self.but(loop=_Later(**vars(self.loop), elapsed=elapsed))

    def advance(self, k: Array, z: Array, u: Array) -> Array:
        following = super().advance(k, z, u)
        return following if self.drift is None else following + self.drift

    def cost(self, k: Array, z: Array, u: Array, following: Array) -> Array:
        if self.seen_input is not None:
            u = self.seen_input
            z = z.at[-len(u) :].set(u) if np.size(self.loop.law.memory) else z
        cost = super().cost(k, z, u, following)
        if self.tilt is None:
            return cost
        return cost - self.tilt[1] @ (jnp.append(z, u) - self.tilt[0])

    def end_cost(self, k: Array, z: Array) -> Array:
        if self.target is None:
            return super().end_cost(k, z)
        miss = z - self.target.z
        return super().end_cost(k, z) + (self.target.V_z + 0.5 * self.target.V_zz @ miss) @ miss


def plain_expansion(course: Course, k: Any, z: Array, u: Array) -> Expansion:
    """With linear dynamics, and no price on what is watched."""
    nothing = jnp.zeros(0)
    return course.open_expansion(jnp.int64(k), z, u, Pull(z, nothing, nothing, None))


def unlimited(course: Foreseen) -> Foreseen:
    """Without saturations and rate limits, whose flat parts would hide the way to the target."""
    member = course.loop.member
    member = replace(member, model=member.model.near_rest(jnp.bool_(True)))
    return course.but(loop=replace(course.loop, member=member))


def resting(course: Foreseen, k: Any, first: Target, known: Any = False) -> tuple[Target, Array]:
    """By Newton's method on the conditions for a minimum; and whether it got there.

    Where there is a choice, as with spare inputs, it stays near `first`. That may be `known` to serve.
    """
    n, size = len(first.z), len(first.z) + len(first.u)
    effort: Any = None
    if course.seen_input is not None and len(first.u) > 1:
        # All models must measure "near" alike, or they push the spare inputs round for ever.
        costed = course.but(seen_input=None)
        effort = jnp.pad(plain_expansion(costed, k, first.z, first.u).hessian[n:, n:], (n, n))

    def improve(state: Any) -> Any:
        count, _, xi, V_z = state
        following, F_T, gradient, H = plain_expansion(course, k, xi[:n], xi[n:])
        J_T = F_T - jnp.eye(size, n)
        units, scale, conditions = _balanced(H, J_T)
        conditions += np.diag(np.append(np.full(size, 1e-11), np.full(n, -1e-14)))
        if effort is not None:
            weight = effort * units * units[:, None]
            conditions += 1e-6 * weight / _largest(diagonal_of(weight))
        residual = units * jnp.append((gradient + J_T @ V_z) / scale, following - xi[:n])
        move = -jnp.linalg.solve(conditions, residual)
        there = xi + (units * move)[:size]
        left = jnp.append(move[:size], residual[size:])
        small = abs(left).max() <= 1e-7 * abs(jnp.stack([xi, there]) / units[:size]).max()
        small |= abs(jnp.append(there - xi, following - xi[:n])).max() <= 1e-13
        return count + 1, small, there, V_z + scale * (units * move)[size:]

    state = jnp.int64(0), jnp.bool_(known), jnp.append(first.z, first.u), first.V_z
    _, found, xi, V_z = lax.while_loop(lambda s: ~s[1] & (s[0] < _MOST_STEPS), improve, state)
    return first._replace(z=xi[:n], u=xi[n:], V_z=V_z), found


def _balanced(H: Array, J_T: Array) -> tuple[Array, Array, Array]:
    """[[H / scale, J'], [J, 0]] in units that bring each row's largest entry near 1 (Ruiz's method)."""
    size, n = J_T.shape

    def conditions(units: Array, scale: Array) -> Array:
        return jnp.block([[H / scale, J_T], [J_T.T, jnp.zeros((n, n))]]) * units * units[:, None]

    def improve(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        count, units, scale = state
        largest = abs(conditions(units, scale)).max(0)
        units /= jnp.sqrt(jnp.where(largest > 0, largest, 1.0))
        return count + 1, units, _largest(diagonal_of(H) * units[:size] ** 2)

    state = jnp.int64(0), jnp.ones(size + n), _largest(diagonal_of(H))
    _, units, scale = lax.while_loop(lambda state: state[0] < 8, improve, state)
    return units, scale, conditions(units, scale)


def _largest(values: Array) -> Array:
    return jnp.where(abs(values).max() > 0, abs(values).max(), 1.0)


def learned(course: Course, V_zz: Array, z: Array, u: Array) -> Array:
    """The curvature of this model's own value at the start of a plan, given that at its end."""
    n = len(V_zz)

    def back(k: Array, later: tuple[Array, Array], row: tuple[Array, Array]) -> Any:
        _, F_T, _, H = plain_expansion(course, k, *row)
        Q = H + F_T @ later[0] @ F_T.T
        Q_uu = Q[n:, n:] + np.eye(len(Q) - n) * (1e-12 * diagonal_of(Q)[n:] + 1e-200)
        K, definite = solve(Q_uu, Q[n:, :n])
        V = Q[:n, :n] - Q[:n, n:] @ K
        return ((V + V.T) / 2, later[1] & definite), None

    (earlier, definite), _ = over_steps(back, (V_zz, jnp.bool_(True)), (z, u), reverse=True)
    return jnp.where(definite & (abs(earlier).max() < 1e100), earlier, V_zz)
