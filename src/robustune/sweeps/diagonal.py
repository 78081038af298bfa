"""The diagonal blocks of a collection's Hessian (eq. 37, 56, 64), without the rest of it.

The other blocks are not zero: an earlier policy moves the state that later ones see.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.flatten_util import ravel_pytree

from robustune.compiler import Loops
from robustune.sweeps.rollout import Horizon, retrace, unless_diverged
from robustune.sweeps.second_order import Expansion, derivative, expansion
from robustune.sweeps.tallies import Collection, Tally


class Current(NamedTuple):
    """V_zp of the blocks in use, each forgotten when it leaves its row.

    If a block comes back later, the terms that link its two stays are missed.
    """

    numbers: Array
    V_zp: Array  # (states, blocks in use, width)

    @staticmethod
    def blank(states: int, at_once: int, width: int) -> Current:
        return Current(jnp.full(at_once, -1), jnp.zeros((states, at_once, width)))

    def of(self, numbers: Array) -> Array:
        kept = jnp.where((self.numbers == numbers)[:, None], self.V_zp, 0.0)
        return kept.reshape(len(kept), -1)

    def earlier(self, numbers: Array, e: Expansion) -> Current:
        V_zp = e.V_zp(e.Phi_T @ self.of(numbers))
        return Current(jnp.asarray(numbers), V_zp.reshape(self.V_zp.shape))


class Every(NamedTuple):
    """V_zp of all blocks. The loop that is closed now carries even the idle ones (eq. 66)."""

    V_zp: Array  # (states, blocks, width)

    @staticmethod
    def blank(states: int, blocks: int, width: int) -> Every:
        return Every(jnp.zeros((states, blocks, width)))

    def of(self, numbers: Array) -> Array:
        return self.V_zp.at[:, numbers].get(mode="clip").reshape(len(self.V_zp), -1)

    def earlier(self, numbers: Array, e: Expansion) -> Every:
        states, _, width = self.V_zp.shape
        fresh = e.V_zp(jnp.zeros(())).reshape(states, -1, width)
        return Every(jnp.tensordot(e.Phi_T, self.V_zp, 1).at[:, numbers].add(fresh, mode="clip"))


class _Later(NamedTuple):
    V_z: Array
    V_zz: Array
    V_zp: Current | Every
    V_pp: Any
    end: Array  # what the last state added to the totals


def hessian_blocks(
    loops: Loops,
    system: Collection,
    horizon: Horizon,
    weights: Array,
    V_zp: Current | Every,
    tally: Tally,
) -> tuple[Array, Any]:
    """The totals, and the tally of the lower triangle of each block's V_pp. `V_zp` is blank."""
    start, state_of = ravel_pytree(system.start())

    def step(k: Array, fade: Array, state: Any, later: _Later) -> tuple[Any, _Later]:
        z, totals = state_of(state[0]), state[1]
        numbers, values, build = system.in_use(k, z)
        e = expansion(
            loops,
            lambda p: build(p.reshape(values.shape)),
            values.ravel(),
            k,
            z,
            fade * weights,
            later,
        )
        Q_ap, pi_p = (
            x.reshape(-1, *values.shape) for x in (e.half_Q_ap(later.V_zp.of(numbers)), e.pi_p)
        )
        half = (Q_ap[..., :, None] * pi_p[..., None, :]).sum(axis=0)
        direct = jnp.moveaxis(e.direct_pp.reshape(values.shape * 2).diagonal(0, 0, 2), -1, 0)
        share = (half + half.mT + direct)[:, *np.tril_indices(values.shape[1])]
        V_pp = tally.added(later.V_pp, k, numbers, share)
        earlier = _Later(e.V_z, e.V_zz, later.V_zp.earlier(numbers, e), V_pp, later.end)
        return (e.following, totals + fade * e.outputs), earlier

    def turn(fade: Array, state: Any) -> _Later:
        def finish(z: Array) -> tuple[Array, ...]:
            end, pull_back = jax.vjp(lambda z: system.finish(horizon.steps, state_of(z)), z)
            return end, *pull_back(fade * weights)

        (end, V_z), (_, V_zz) = derivative(loops, finish, state[0])
        return _Later(V_z, V_zz, V_zp, tally.begun(None), fade * end)

    (z, totals), first = retrace(loops, horizon, (start, jnp.zeros_like(weights)), step, turn)
    return unless_diverged(totals + first.end, z), first.V_pp
