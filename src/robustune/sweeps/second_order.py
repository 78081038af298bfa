"""The backward sweep for second derivatives (eq. 13-15), factored through the action.

The plant is differentiated by its state and action only, ξ = (z, a), never by each parameter. So
the parameters θ may enter through the policy and the outputs, but not the plant or the start.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.flatten_util import ravel_pytree

from robustune.compiler import Loops
from robustune.sweeps.rollout import Build, Horizon, retrace, unless_diverged


class SecondOrder(NamedTuple):
    V_z: Array
    V_p: Array
    V_zz: Array
    V_zp: Array
    half_V_pp: Array  # V_pp is this plus its transpose
    end: Array  # what the last state added to the totals


class Expansion(NamedTuple):
    """One step to second order, given the later V_z and V_zz. Φ is the closed loop's Jacobian."""

    following: Array
    outputs: Array
    V_z: Array
    V_zz: Array
    direct_p: Array  # what the step adds to V_p
    direct_pp: Array  # the curvature of the policy and the outputs in θ alone
    Phi_T: Array
    pi_p: Array
    V_zp: Callable[[Array], Array]  # from Φ' times the later V_zp
    half_Q_ap: Callable[[Array], Array]  # from the later V_zp; half of V_pp gains its ' times π_p


def derivative(loops: Loops, fn: Callable[[Array], Any], x: Array) -> tuple[Any, Any]:
    """`fn(x)`, and its derivatives with a row for each entry of `x`."""
    value, linear = jax.linearize(fn, x)
    return value, loops.each(linear, np.eye(len(x)))


def expansion(
    loops: Loops, build: Build, theta: Array, k: Array, state: Any, weights: Array, later: Any
) -> Expansion:
    z, state_of = ravel_pytree(state)
    a, action_of = ravel_pytree(build(theta).act(k, state))
    nz = len(z)

    def policy(z: Array, theta: Array) -> Array:
        return ravel_pytree(build(theta).act(k, state_of(z)))[0]

    def stage(xi: Array, theta: Array) -> tuple[Array, Array]:
        system, z, a = build(theta), state_of(xi[:nz]), action_of(xi[nz:])
        following = system.advance(k, z, a)
        return ravel_pytree(following)[0], system.outputs(k, z, a, following)

    # H = l + V'_z G is the Hamiltonian of the open loop.
    def stage_gradient(xi: Array) -> tuple[Array, ...]:
        results, pull_back = jax.vjp(stage, xi, theta)
        return *results, *pull_back((later.V_z, weights))

    (following, outputs, H_xi, H_p), (G_xi_T, _, H_xixi, H_xip) = derivative(
        loops, stage_gradient, jnp.concatenate([z, a])
    )

    # P = H_a π carries the policy's own curvature.
    def policy_gradient(z: Array, theta: Array) -> tuple[Array, ...]:
        a, pull_back = jax.vjp(policy, z, theta)
        return a, *pull_back(H_xi[nz:])

    def direct_gradient(theta: Array) -> Array:
        def cost(theta: Array) -> Array:
            outputs = build(theta).outputs(k, state, action_of(a), state_of(following))
            return jnp.vdot(weights, outputs)

        return policy_gradient(z, theta)[2] + jax.grad(cost)(theta)

    (_, P_z, P_p), (pi_z_T, P_zz, P_zp) = derivative(loops, lambda z: policy_gradient(z, theta), z)
    _, direct_pp = derivative(loops, direct_gradient, theta)
    [pi_p] = loops.each(jax.vjp(lambda theta: policy(z, theta), theta)[1], np.eye(len(a)))

    def closed(rows: Array) -> Array:
        """From rows for ξ to rows for z, with the action following the state."""
        return rows[:nz] + pi_z_T @ rows[nz:]

    # Directions: each state with the loop closed, then each action with it open.
    Phi_T, G_a_T = closed(G_xi_T), G_xi_T[nz:]
    H_zxi, V_Phi = closed(H_xixi), later.V_zz @ Phi_T.T
    Q_za = H_zxi[:, nz:] + (G_a_T @ V_Phi).T
    Q_aa = H_xixi[nz:, nz:] + G_a_T @ (later.V_zz @ G_a_T.T)
    return Expansion(
        following,
        outputs,
        V_z=H_xi[:nz] + P_z,
        V_zz=closed(H_zxi.T) + P_zz + Phi_T @ V_Phi,
        direct_p=H_p + P_p,
        direct_pp=direct_pp,
        Phi_T=Phi_T,
        pi_p=pi_p,
        V_zp=lambda carried: carried + Q_za @ pi_p + P_zp + closed(H_xip),
        half_Q_ap=lambda V_zp: H_xip[nz:] + G_a_T @ V_zp + (0.5 * Q_aa) @ pi_p,
    )


def hessian(
    loops: Loops, build: Build, theta: Array, horizon: Horizon, weights: Array
) -> tuple[Array, Array, Array]:
    """The totals, and the gradient and Hessian of their weighted sum."""
    start, state_of = ravel_pytree(build(theta).start())

    def step(k: Array, fade: Array, state: Any, later: SecondOrder) -> tuple[Any, SecondOrder]:
        z, totals = state
        e = expansion(loops, build, theta, k, state_of(z), fade * weights, later)
        earlier = SecondOrder(
            V_z=e.V_z,
            V_p=later.V_p + e.direct_p,
            V_zz=e.V_zz,
            V_zp=e.V_zp(e.Phi_T @ later.V_zp),
            half_V_pp=later.half_V_pp + 0.5 * e.direct_pp + e.half_Q_ap(later.V_zp).T @ e.pi_p,
            end=later.end,
        )
        return (e.following, totals + fade * e.outputs), earlier

    def turn(fade: Array, state: Any) -> SecondOrder:
        def finish(z: Array, theta: Array) -> tuple[Array, ...]:
            end, pull_back = jax.vjp(
                lambda z, p: build(p).finish(horizon.steps, state_of(z)), z, theta
            )
            return end, *pull_back(fade * weights)

        (end, V_z, V_p), (_, V_zz, V_zp) = derivative(loops, lambda z: finish(z, theta), state[0])
        _, V_pp = derivative(loops, lambda theta: finish(state[0], theta)[2], theta)
        return SecondOrder(V_z, V_p, V_zz, V_zp, 0.5 * V_pp, fade * end)

    (z, totals), first = retrace(loops, horizon, (start, jnp.zeros_like(weights)), step, turn)
    return unless_diverged(totals + first.end, z), first.V_p, first.half_V_pp + first.half_V_pp.T
