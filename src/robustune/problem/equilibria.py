"""Where each closed loop comes to rest, and whether it returns there when disturbed."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.flatten_util import ravel_pytree

from robustune.algebra.lyapunov import CONTINUOUS_MARGIN, MARGIN
from robustune.compiler import require_memory
from robustune.problem.batch import ROUNDING, Batch, Trajectory
from robustune.sweeps.rollout import step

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
    z: np.ndarray
    x: np.ndarray
    y: np.ndarray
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

    def linearised(
        z: np.ndarray, lifted: bool = False, unsaturated: bool = False
    ) -> tuple[np.ndarray, Linearised]:
        each = z[:, None], near[:, None]
        results = batch.bind(_linearise, (theta, lifted, unsaturated), unused, each)(steps=1)
        z, *rest = (result[:, 0] for result in results)
        return z, Linearised(*rest)

    with np.errstate(all="ignore"):
        z, here = linearised(np.zeros((len(near), size)), lifted=True)
        if aimed and wiring.law.aims_at:
            aim = wiring.law.aims_at(wiring.parameters.params_at(theta))
            z, here, _ = _solve(linearised, z, here, lambda at: (at.y - aim, at.y_z))
        if here.change.any() and not batch.is_linear:  # a saturated input gives Newton no lead
            freely = functools.partial(linearised, unsaturated=True)
            free, _, found = _solve(freely, *freely(z), _at_rest)
            z, here = linearised(rowwise(found & (_norm(here.change) > 0), [free], [z])[0])
        z, here, found = _solve(linearised, z, here, _at_rest)
        slopes = [here.change_z]
        if not batch.is_linear:
            slopes = _slopes_around(
                lambda z: linearised(z)[1], z, here, bool(batch.primitives & ROUNDING)
            )
        poles, growth = _poles(slopes[0], wiring.ports.dt)
        for slope in slopes[1:]:
            other = _poles(slope, wiring.ports.dt)
            poles, growth = rowwise(other[1] > growth, other, (poles, growth))
    limit = 1 - MARGIN if wiring.ports.dt else -CONTINUOUS_MARGIN * abs(poles).max(axis=1)
    return Equilibria(found, z, here.x, here.y, here.cost, poles, growth, found & (growth < limit))


def offsets(batch: Batch, theta: np.ndarray, z: np.ndarray, start_size: int) -> np.ndarray:
    """Which free parameters change the action at these equilibria, and so would move them."""
    [pull] = batch.bind(_pull_of_parameters, (theta,), np.zeros((1, start_size)), z[:, None], True)(
        steps=1
    )
    return pull > 1e-9 * pull.max()


def _pull_of_parameters(own: Trajectory, theta: Array, z: Array) -> tuple[Array]:
    def action(theta: Array) -> Array:
        loop = own.at(theta)
        a = ravel_pytree(loop.act(jnp.int64(0), ravel_pytree(loop.start())[1](z)))[0]
        return a @ np.random.default_rng(0).uniform(1, 2, len(a))

    return (abs((jax.jacfwd if "while" in own.batch.primitives else jax.grad)(action)(theta)),)


def _slopes_around(
    linearised: Callable[[np.ndarray], Linearised], z: np.ndarray, here: Linearised, rounds: bool
) -> list[np.ndarray]:
    """Every Jacobian that must be stable: just the one at z, unless the loop bends or jumps there.

    On a kink, such as an input limit, each side has its own. A jump, such as a relay's or a
    quantiser's, is invisible to derivatives, so its slope is measured across it.
    """
    reach = (1 + abs(z)) * np.random.default_rng(0).uniform(0.5, 1, z.shape[1])
    sides = [linearised(z + sign * 1e-10 * reach).change_z for sign in (1, -1)]
    bent = np.any([~(_norm(side - here.change_z) <= 1e-4 * _norm(side)) for side in sides], axis=0)
    slopes = [rowwise(bent, [side], [here.change_z])[0] for side in sides[: 1 + bent.any()]]

    spans = np.zeros(len(z))  # of the first step that meets a jump
    for size in 10.0 ** np.arange(-8, 1 if rounds else -7):
        for sign, side in zip((1, -1), sides, strict=True):
            step = sign * size * reach
            there = linearised(z + step)
            surprise = _norm(there.change - here.change - (side @ step[..., None])[..., 0])
            straight = _norm(there.change_z - side) <= 1e-3 * _norm(side)
            jumped = straight & (surprise > 1e-2 * _norm(side) * _norm(step) + 1e-13 * _norm(reach))
            spans = np.where(jumped & (spans == 0), size, spans)
    if spans.any():
        steps = 10 * spans[:, None] * reach
        columns = [
            (linearised(z + steps * unit).change - linearised(z - steps * unit).change)
            / (2 * steps[:, [i]])
            for i, unit in enumerate(np.eye(z.shape[1]))
        ]
        slopes += rowwise(spans > 0, [np.stack(columns, axis=2)], slopes[:1])
    return slopes


def rowwise(where: np.ndarray, these: Sequence[Any], others: Sequence[Any]) -> list[np.ndarray]:
    """For each pair of arrays, the first one's rows where true and the second's elsewhere."""
    return [np.where(where, a.T, b.T).T for a, b in zip(these, others, strict=True)]


def _linearise(
    own: Trajectory, theta: Array, lifted: Array, unsaturated: Array, each: tuple[Array, Array]
) -> Any:
    own.x0, own.member = each[1], replace(own.member, model=own.member.model.near_rest(unsaturated))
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


def _at_rest(at: Linearised) -> tuple[np.ndarray, np.ndarray]:
    return at.change, at.change_z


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
        z, *rest = rowwise(better, (trial, *there), (z, *here))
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
