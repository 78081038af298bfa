"""Where each closed loop comes to rest, and whether it returns there when disturbed."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Sequence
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
from robustune.problem.scenario import Cases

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
    """A row for each plant of a batch and, within that, each case."""

    found: np.ndarray
    z: np.ndarray
    x: np.ndarray
    y: np.ndarray
    cost: np.ndarray  # of one step there
    poles: np.ndarray
    growth: np.ndarray  # the spectral radius, or the largest real part in continuous time
    stable: np.ndarray


def equilibria(
    batch: Batch, theta: np.ndarray, held: Cases, near: np.ndarray | None, aimed: bool
) -> Equilibria:
    """Under each case's constant signals, by Newton's method.

    It begins from zero or the nominal states `near`, first moved to the policy's aim if `aimed`.
    """
    wiring, size, shape = batch.wiring, batch.state_count, (len(batch.places), held.total)
    params = wiring.parameters.params_at(theta)
    used = ~idle_states(batch, params)
    if size > 100:
        purpose = f"The stability of {math.prod(shape):,} loops of {size:,} states"
        require_memory(8.0 * size**2 * (6 * math.prod(shape) + 40), purpose, "Sample more slowly.")
    near = np.zeros(batch.example.model.core.start_size) if near is None else near
    states = np.zeros((*shape, size))
    each = states, np.broadcast_to(near, (*shape, near.shape[-1]))
    bound = functools.cache(lambda program: batch.bind(program, (theta, False, False), held, each))

    def linearised(
        z: np.ndarray,
        lifted: bool = False,
        unsaturated: bool = False,
        program: Any = linearise_loop,
    ) -> tuple[np.ndarray, Linearised]:
        states[:] = z.reshape(states.shape)
        z, change, slope, *rest = map(rows, bound(program)(theta, lifted, unsaturated, steps=1))
        return z, Linearised(change * used, slope * np.outer(used, used), *rest)

    def other_starts(z: np.ndarray) -> Iterator[np.ndarray]:
        """For where a policy's own limits hide the way: as if it had none; and after running."""
        if wiring.law.bends:
            freely = functools.partial(linearised, unsaturated=True, program=_without_limits)
            yield _solve(freely, *freely(z), _at_rest)[0]
        if wiring.ports.dt:
            yield np.nan_to_num(linearised(z, program=_after_running)[0], posinf=0, neginf=0)

    with np.errstate(all="ignore"):
        z, here = linearised(states, lifted=True)
        aim, kept = 0 * here.y, np.zeros(wiring.ports.ny, bool)
        if aimed and (wiring.law.aims_at or held.r is not None):
            aim = wiring.law.aims_at(params) if wiring.law.aims_at else np.zeros(wiring.ports.ny)
            kept = ~np.isnan(aim)
            aim = aim + (0 if held.r is None else np.tile(held.r[:, 0], (shape[0], 1)))
            z, here, _ = _solve(
                linearised, z, here, lambda at: ((at.y - aim)[:, kept], at.y_z[:, kept])
            )
        first = z
        if here.change.any() and not batch.is_linear:  # a saturated input gives Newton no lead
            freely = functools.partial(linearised, unsaturated=True)
            free, _, found = _solve(freely, *freely(z), _at_rest)
            z, here = linearised(rowwise(found & (_norm(here.change) > 0), [free], [z])[0])
        z, here, found = _solve(linearised, z, here, _at_rest)

        def miss(at: Linearised) -> np.ndarray:
            """How far from the aim, where a limit may have made an equilibrium of its own."""
            return np.linalg.norm((at.y - aim)[:, kept], axis=1) * (not batch.is_smooth)

        others, near_enough = other_starts(first), 1e-9 * (1 + abs(aim[..., kept]).max(initial=0))
        while not batch.is_linear and not (found & (miss(here) <= near_enough)).all():
            if (other := next(others, None)) is None:
                break
            other, there, also = _solve(linearised, *linearised(other), _at_rest)
            better = also & ~(found & (miss(there) > 0.99 * miss(here) - near_enough))
            z, *rest = rowwise(better, (other, *there), (z, *here))
            here, found = Linearised(*rest), found | also
        slopes = [here.change_z]
        if not batch.is_linear:
            slopes = _slopes_around(
                lambda z: linearised(z)[1], z, here, bool(batch.primitives & ROUNDING)
            )
        slopes = [slope[:, used][:, :, used] for slope in slopes]
        poles, growth = _poles(slopes[0], wiring.ports.dt)
        for slope in slopes[1:]:
            side = _poles(slope, wiring.ports.dt)
            poles, growth = rowwise(side[1] > growth, side, (poles, growth))
    limit = 1 - MARGIN if wiring.ports.dt else -CONTINUOUS_MARGIN * abs(poles).max(axis=1)
    return Equilibria(found, z, here.x, here.y, here.cost, poles, growth, found & (growth < limit))


def idle_states(batch: Batch, params: Any) -> np.ndarray:
    return np.append(
        np.zeros(batch.first.model.state_count, bool), batch.wiring.law.idle_at(params)
    )


def rows(result: np.ndarray) -> np.ndarray:
    """With a batch's two axes as one."""
    return result.reshape(math.prod(result.shape[:2]), *result.shape[2:])


def offsets(batch: Batch, theta: np.ndarray, held: Cases, z: np.ndarray) -> np.ndarray:
    """Which free parameters would move the plants' states away from these equilibria."""
    shape, n = (len(batch.places), held.total, batch.state_count), batch.first.model.state_count
    each = z.reshape(shape), np.zeros((*shape[:2], batch.example.model.core.start_size))
    slope = rows(batch.bind(linearise_loop, (theta, False, False), held, each)(steps=1)[2])
    # An equilibrium moves by -slope⁻¹ (∂change/∂θ), so a blend of its entries is one pull-back.
    blend = np.append(np.random.default_rng(0).uniform(1, 2, n), np.zeros(shape[2] - n))
    along = (blend @ np.linalg.pinv(np.nan_to_num(slope))).reshape(shape)
    [pull] = batch.bind(_pull_of_parameters, (theta,), held, (each[0], along), True)(steps=1)
    return pull > 1e-9 * max(pull.max(), abs(z).max() / (1 + abs(theta).max()))


def _pull_of_parameters(own: Trajectory, theta: Array, each: tuple[Array, Array]) -> tuple[Array]:
    def blended(theta: Array) -> Array:
        loop = own.at(theta)
        following, _ = loop.timeless(ravel_pytree(loop.start())[1](each[0]))
        return each[1] @ ravel_pytree(following)[0]

    return (abs((jax.jacfwd if "while" in own.batch.primitives else jax.grad)(blended)(theta)),)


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


def linearise_loop(
    own: Trajectory,
    theta: Array,
    lifted: Array,
    unsaturated: Array,
    each: tuple[Array, Array],
    law: Any = None,
) -> Any:
    own.case = own.case._replace(x0=each[1])
    own.member = replace(own.member, model=own.member.model.near_rest(unsaturated))
    loop, k = own.at(theta), jnp.int64(0)
    loop = replace(loop, law=law) if law else loop
    start, state_of = ravel_pytree((loop.start()[0], loop.law.near_rest))

    def at(z: Array) -> tuple[Array, Array, Array]:
        state, cost = loop.timeless(state_of(z))
        following = ravel_pytree(state)[0]
        return following - z if loop.ports.dt else following, loop.y(k, state_of(z)), cost

    z = jnp.where(lifted, start, each[0])
    change, y, cost = at(z)
    if "custom_vjp_call" in own.batch.primitives:
        change_z, y_z = jax.jacrev(lambda z: at(z)[:2])(z)
    else:
        columns = own.loops.each(lambda d: jax.jvp(at, (z,), (d,))[1][:2], jnp.eye(len(z)))
        change_z, y_z = (column.T for column in columns)
    return z, change, change_z, loop.x(state_of(z)), y, y_z, cost


def _without_limits(own: Trajectory, *args: Any) -> Any:
    wiring = own.batch.wiring
    with jax.ensure_compile_time_eval():
        law = wiring.parameters.policy._unlimited()._law(wiring.ports)
    return linearise_loop(own, *args, law=law)  # type: ignore[misc]


def _after_running(
    own: Trajectory, theta: Array, lifted: Array, unsaturated: Array, each: Any
) -> Any:
    loop = own.at(theta)
    first = ravel_pytree(loop.start())[1](each[0])
    z = jax.lax.fori_loop(0, 4096, lambda _, z: loop.timeless(z)[0], first)
    return linearise_loop(own, theta, lifted, unsaturated, (ravel_pytree(z)[0], each[1]))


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


def _norm(stack: np.ndarray) -> np.ndarray:
    return abs(stack).reshape(len(stack), -1).max(axis=1)
