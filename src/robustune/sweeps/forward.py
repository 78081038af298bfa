"""Forward sensitivities (appendix D): the state's derivatives travel with it, and nothing is stored.

The work grows with the number of parameters, or its square for a Hessian. This is also the only
way through a model that holds a `while_loop`.
"""

from __future__ import annotations

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from robustune.sweeps.rollout import Build, Horizon, rollout


def sensitivities(build: Build, p: Any, horizon: Horizon, weights: Array) -> tuple[Array, Any]:
    """The totals, and the gradient of their weighted sum."""

    def weighted(p: Any) -> tuple[Array, Array]:
        totals, _ = rollout(build(p), horizon, weights)
        return jnp.vdot(weights, totals), totals

    V_p, totals = jax.jacfwd(weighted, has_aux=True)(p)
    return totals, V_p


def sensitivity_products(
    build: Build, p: Any, horizon: Horizon, weights: Array, directions: Any
) -> tuple[Array, Any, Any]:
    """As `hessian_products`."""
    first_order = functools.partial(sensitivities, build, horizon=horizon, weights=weights)
    along = jax.vmap(lambda d: jax.jvp(first_order, (p,), (d,)), out_axes=(None, 0))
    (totals, V_p), (_, products) = along(directions)
    return totals, V_p, products
