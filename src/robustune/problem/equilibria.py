"""Where each closed loop comes to rest, and whether it returns there when disturbed."""

from __future__ import annotations

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.flatten_util import ravel_pytree

from robustune.compiler import require_memory
from robustune.problem.batch import Batch, Trajectory
from robustune.sweeps.rollout import step

# A pole this near the boundary may be on it, but for rounding.
MARGIN = 1e-10
_MOST_ITERATIONS = 60


class Linearised(NamedTuple):
    """The loop at a state, with a row for each plant."""

    change: np.ndarray  # over one step; or the rate, in continuous time
    change_z: np.ndarray
    x: np.ndarray
    y: np.ndarray
    y_z: np.ndarray
    cost: np.ndarray


class Equilibria(NamedTuple):
    """A row for each plant of a batch."""

    found: np.ndarray
    x: np.ndarray
    cost: np.ndarray  # of one step there
    poles: np.ndarray
    growth: np.ndarray  # the spectral radius, or the largest real part in continuous time
    stable: np.ndarray


def equilibria(batch: Batch, theta: np.ndarray, near: np.ndarray, aimed: bool) -> Equilibria:
    """By Newton's method from the nominal states `near`, first moved to the policy's aim if `aimed`."""
    wiring, size = batch.wiring, batch.state_count
    if size > 100:
        purpose = f"The stability of {len(batch.places):,} loops of {size:,} states"
        require_memory(8.0 * size**2 * (6 * len(batch.places) + 40), purpose, "Sample more slowly.")
    unused = np.zeros((1, near.shape[-1]))
    near = np.broadcast_to(near, (len(batch.places), near.shape[-1]))

    def linearised(z: np.ndarray, lifted: bool = False) -> tuple[np.ndarray, Linearised]:
        each = z[:, None], near[:, None]
        results = batch.bind(_linearise, (theta, lifted), unused, each)(steps=1)
        z, *rest = (result[:, 0] for result in results)
        return z, Linearised(*rest)

    with np.errstate(all="ignore"):
        z, here = linearised(np.zeros((len(near), size)), lifted=True)
        if aimed and wiring.law.aims_at:
            aim = wiring.law.aims_at(wiring.parameters.params_at(theta))
            z, here, _ = _solve(linearised, z, here, lambda at: (at.y - aim, at.y_z))
        z, here, found = _solve(linearised, z, here, lambda at: (at.change, at.change_z))
        poles, growth = _poles(here.change_z, wiring.ports.dt)
        if batch.primitives or not batch.wiring.linear_plants:
            # On a kink, such as an input limit, each side has its own slope and both must hold.
            nudge = 1e-9 * (abs(z) + 1e-3) * np.random.default_rng(0).uniform(0.5, 1, size)
            for side in (nudge, -nudge):
                slope = linearised(z + side)[1].change_z
                differs = _norm(slope - here.change_z) > 1e-4 * _norm(here.change_z)
                if differs.any():
                    other = _poles(slope, wiring.ports.dt)
                    worse = differs & (other[1] > growth)
                    poles, growth = (
                        np.where(worse[:, None], other[0], poles),
                        np.where(worse, other[1], growth),
                    )
    limit = 1 - MARGIN if wiring.ports.dt else -MARGIN * abs(poles).max(axis=1)
    return Equilibria(found, here.x, here.cost, poles, growth, found & (growth < limit))


def _linearise(own: Trajectory, theta: Array, lifted: Array, each: tuple[Array, Array]) -> Any:
    own.x0 = each[1]
    loop, k = own.at(theta), jnp.int64(0)
    start, state_of = ravel_pytree(loop.start())

    def at(z: Array) -> tuple[Array, Array, Array]:
        (plant, memory), cost = step(loop, k, state_of(z))
        following = ravel_pytree((loop.member.model.realigned(plant), memory))[0]
        return following - z if loop.ports.dt else following, loop.y(k, state_of(z)), cost

    z = jnp.where(lifted, start, each[0])
    change, y, cost = at(z)
    if "custom_vjp_call" in own.batch.primitives:
        change_z, y_z = jax.jacrev(lambda z: at(z)[:2])(z)
    else:
        columns = own.loops.each(lambda d: jax.jvp(at, (z,), (d,))[1][:2], jnp.eye(len(z)))
        change_z, y_z = (column.T for column in columns)
    return z, change, change_z, loop.x(state_of(z)), y, y_z, cost


def _solve(linearised: Any, z: np.ndarray, here: Linearised, equation: Any) -> tuple[Any, ...]:
    """Drive `equation`'s residual to zero, halving any step that does not shrink it."""
    length, travelled = np.ones(len(z)), _norm(z)
    for _ in range(_MOST_ITERATIONS):
        residual, slope = equation(here)
        if not residual.any():
            return z, here, np.ones(len(z), bool)
        move = (
            np.linalg.pinv(np.nan_to_num(slope, posinf=0, neginf=0))
            @ np.nan_to_num(residual)[..., None]
        )[..., 0]
        if not np.any(length * _norm(move) > 1e-15 * travelled):
            break
        trial, there = linearised(z - length[:, None] * move)
        better = _norm(equation(there)[0]) < _norm(residual)
        z, *rest = (
            np.where(better, new.T, old.T).T
            for new, old in zip((trial, *there), (z, *here), strict=True)
        )
        here, travelled = Linearised(*rest), np.maximum(travelled, _norm(z))
        length = np.where(better, np.minimum(2 * length, 1), length / 4)
    residual, slope = equation(here)
    return z, here, _norm(residual) <= 1e-12 * (1 + _norm(slope)) * np.maximum(travelled, 1e-3)


def _poles(change_z: np.ndarray, dt: float) -> tuple[np.ndarray, np.ndarray]:
    finite = np.isfinite(change_z).all(axis=(1, 2))
    matrix = change_z + np.eye(change_z.shape[1]) if dt else change_z
    poles = np.linalg.eigvals(np.where(finite[:, None, None], matrix, 0)).astype(complex)
    poles[~finite] = np.nan
    return poles, np.where(finite, (abs(poles) if dt else poles.real).max(axis=1), np.inf)


def _norm(rows: np.ndarray) -> np.ndarray:
    return abs(rows).reshape(len(rows), -1).max(axis=1)
