"""A continuous-time law as one that runs once a sample."""

from __future__ import annotations

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from robustune.policies.policy import Law


def discretised(law: Law, params: Any, ny: int, dt: float) -> Law:
    """The linearly implicit midpoint rule, which for a linear law is Tustin's.

    With memory m, its rate f and J = ∂f/∂m, the step is Δ = dt (I - dt J / 2)⁻¹ f, and `u` is taken
    at m + Δ / 2. So a fast filter stays stable at any `dt`, and limits on `u` still hold.
    """
    n = np.size(law.memory)
    if not n:
        return law

    def implicit(params: Any, k: Any, t: Any, memory: Any, y: Any, r: Any) -> Array:
        J = jax.jacfwd(lambda memory: law.act(params, k, t, memory, y, r)[1])(memory)
        return jnp.eye(n) - dt / 2 * J

    at_rest = np.asarray(jax.jit(implicit)(params, 0, 0.0, law.memory, np.zeros(ny), np.zeros(ny)))
    if np.isfinite(at_rest).all() and abs(np.linalg.eigvals(at_rest)).min() < 1e-9:
        raise ValueError(
            f"The policy has a pole at s = 2 / dt = {2 / dt:g}, which Tustin's rule cannot sample. "
            "Lower dt."
        )

    def act(params: Any, k: Array, t: Array, memory: Array, y: Array, r: Array) -> Any:
        rate = law.act(params, k, t, memory, y, r)[1]
        if law.linear and not law.time_indexed:
            change = jnp.dot(dt * np.linalg.inv(at_rest), rate)
        else:
            change = dt * jnp.linalg.solve(implicit(params, k, t, memory, y, r), rate)
        return law.act(params, k, t, memory + change / 2, y, r)[0], memory + change

    return dataclasses.replace(law, act=act)
