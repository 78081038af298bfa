"""What runs for each trajectory of a problem, and which sweep is cheapest for it.

Each program takes the trajectory, θ, the steps and discount, perhaps more, and then its weight.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from robustune import sweeps
from robustune.problem.batch import Batch, Trajectory
from robustune.problem.collection import Layout
from robustune.sweeps import Horizon
from robustune.sweeps.diagonal import Current, Every
from robustune.sweeps.tallies import Diary, Table, Tally


def totals(
    own: Trajectory, theta: Array, steps: Array, discount: Array, bound: Array, weight: Array
) -> Any:
    """The weighted cost, for summing; the trajectory's own; and its last nominal state."""
    loop = own.at(theta)
    total, z = sweeps.rollout(loop, _horizon(own, steps, discount), weight, bound)
    return weight * total, total, loop.x(z)


def gradient(own: Trajectory, theta: Array, steps: Array, discount: Array, weight: Array) -> Any:
    args = own.build, own.pieces(theta), _horizon(own, steps, discount), weight
    if layout := selective(own.batch):
        total, V_p = sweeps.gradient(own.loops, own.collection, *args[1:], layout.like_theta)
        return weight * total, V_p
    forward = goes_forward(own.batch, most_parameters=1)
    total, V_p = sweeps.sensitivities(*args) if forward else sweeps.gradient(own.loops, *args)
    return weight * total, _flat(V_p)


def products(
    own: Trajectory, theta: Array, steps: Array, discount: Array, directions: Array, weight: Array
) -> Any:
    """With the Hessian times each row of `directions`."""
    args = (
        own.build,
        own.pieces(theta),
        _horizon(own, steps, discount),
        weight,
        jax.vmap(own.pieces)(directions),
    )
    if layout := selective(own.batch):
        total, *rest = sweeps.hessian_products(
            own.loops, own.collection, *args[1:], layout.like_theta
        )
        return weight * total, *rest
    if goes_forward(own.batch, most_parameters=1):
        total, V_p, rows = sweeps.sensitivity_products(*args)
    else:
        total, V_p, rows = sweeps.hessian_products(own.loops, *args)
    return weight * total, _flat(V_p), jax.vmap(_flat)(rows)


def products_alone(own: Trajectory, *args: Array) -> Any:
    """Without the gradient, which then need not be added up."""
    return products(own, *args)[::2]


def column(own: Trajectory, theta: Array, steps: Array, discount: Array, each: Any) -> Any:
    """The same for one direction, which comes with the weight: lanes can then take one each."""
    weight, direction = each
    total, V_p, rows = products(own, theta, steps, discount, direction[None], weight)
    return total, V_p, rows[0]


def hessian(own: Trajectory, theta: Array, steps: Array, discount: Array, weight: Array) -> Any:
    total, V_p, V_pp = sweeps.hessian(
        own.loops, own.at, theta, _horizon(own, steps, discount), weight
    )
    return weight * total, V_p, V_pp


@dataclass(frozen=True)
class Blocks:
    """The Hessian's diagonal blocks, as triangles, with a row for each; or in a diary with so many pages.

    Unless `exact`, the terms that link a block's separate stays are left out.
    """

    exact: bool
    pages: int = 0

    def __call__(
        self, own: Trajectory, theta: Array, steps: Array, discount: Array, weight: Array
    ) -> Any:
        layout, states = own.batch.layout, own.batch.state_count
        assert layout
        V_zp: Current | Every = Current.blank(states, layout.at_once, layout.width)
        if self.exact and layout.blocks.returns:
            V_zp = Every.blank(states, layout.count, layout.width)
        tally: Tally = Table((layout.count, layout.triangle))
        if self.pages:
            tally = Diary(self.pages, layout.at_once, layout.triangle)
        system, horizon = own.collection(own.pieces(theta)), _horizon(own, steps, discount)
        total, V_pp = sweeps.hessian_blocks(own.loops, system, horizon, weight, V_zp, tally)
        return weight * total, V_pp


@dataclass(frozen=True)
class Diaries:
    """In a diary with so many pages: the gradient or, given a direction, the Hessian times that."""

    pages: int

    def __call__(
        self, own: Trajectory, theta: Array, steps: Array, discount: Array, *rest: Array
    ) -> Any:
        (*more, weight), layout = rest, own.batch.layout
        assert layout
        diary = Diary(self.pages, layout.at_once, layout.width)
        args = own.loops, own.collection, own.pieces(theta), _horizon(own, steps, discount), weight
        if more:
            directions = jax.vmap(own.pieces)(more[0])
            total, (numbers, _), (_, shares) = sweeps.hessian_products(*args, directions, diary)
            return weight * total, (numbers, shares[0])
        total, written = sweeps.gradient(*args, diary)
        return weight * total, written


def selective(batch: Batch) -> Layout | None:
    """The layout, if a step uses only some of its blocks."""
    return batch.layout if batch.layout and batch.layout.at_once < batch.layout.count else None


def goes_forward(batch: Batch, most_parameters: int) -> bool:
    """JAX cannot run a `while_loop` backwards, nor a `custom_vjp` forwards."""
    if "custom_vjp_call" in batch.primitives:
        return False
    return "while" in batch.primitives or len(batch.wiring.parameters.theta) <= most_parameters


def hessian_is_factored(batch: Batch) -> bool:
    """Whether V_zz, V_zp and V_pp cost less a step than one product for each parameter.

    Products win with fewer parameters than states, as behind a long delay. They win again with
    very many, when updating V_pp outweighs a pass through the plant.
    """
    count, wiring = len(batch.wiring.parameters.theta), batch.wiring
    few = wiring.spreads or wiring.integrator or 1.5 * count < batch.state_count
    many = count > (32 if wiring.law.steps or selective(batch) else 256)
    return not (few or many or goes_forward(batch, most_parameters=1))


def _horizon(own: Trajectory, steps: Array, discount: Array) -> Horizon:
    return Horizon(steps, discount if own.batch.wiring.discounted else None)


def _flat(pieces: list[Array]) -> Array:
    return jnp.concatenate([piece.ravel() for piece in pieces])
