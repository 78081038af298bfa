"""The response of a closed loop over time."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.flatten_util import ravel_pytree
from numpy.typing import ArrayLike

from robustune.compiler import require_memory
from robustune.describing import inputs
from robustune.plants import Plant
from robustune.policies import Policy
from robustune.problem.batch import Trajectory
from robustune.problem.wiring import Wiring, require_sampled

_CHUNK = 1024  # steps a call, so that one program serves every duration


@dataclass(frozen=True, eq=False)
class Simulation:
    """Time comes first. For N steps, `u` has N rows and the others N + 1."""

    t: np.ndarray
    x: np.ndarray  #: the nominal state
    y: np.ndarray
    u: np.ndarray  #: as commanded, before any delay or limit

    def __repr__(self) -> str:
        last = np.array2string(self.x[-1], precision=6, threshold=20)
        return f"Simulation({len(self.u)} steps to t={self.t[-1]:g}, ending at x={last})"


def simulate(
    plant: Plant, policy: Policy, *, start: ArrayLike, duration: float, backend: str = "auto"
) -> Simulation:
    """Run the loop from a nominal state for `duration` seconds."""
    require_sampled({"plant": plant})
    x0 = nominal_state(start, "start")
    wiring = Wiring({"plant": plant}, policy, len(x0), backend)
    wiring.require_startable(x0, "start")
    steps = inputs.steps(duration, plant.dt)
    wiring.require_steps(steps)
    [batch] = wiring.batches
    widths = batch.example.model.core.nominal_size, wiring.ports.ny, wiring.ports.nu
    require_memory(
        8.0 * steps * (2 + sum(widths)), f"A record of {steps:,} steps", "Shorten the duration."
    )

    theta, z = wiring.parameters.theta, np.zeros(batch.state_count)
    call = batch.bind(_run_on, (theta, 0, z), x0[None])
    x, y, u = records = [np.empty((steps + 1, width)) for width in widths]
    for k in range(0, steps + 1, _CHUNK):
        z, *rows = (result[0] for result in call(theta, k, z, steps=1))
        for record, new in zip(records, rows, strict=True):
            record[k : k + _CHUNK] = new[: steps + 1 - k]
    return Simulation(np.arange(steps + 1) * plant.dt, x, y, u[:-1])


def nominal_state(value: Any, name: str) -> np.ndarray:
    state = inputs.array(value, name)
    if state.squeeze().ndim > 1 or not state.size:
        raise ValueError(f"{name} has shape {state.shape}, but it must be one state: a flat list.")
    return state.reshape(-1)


def _run_on(own: Trajectory, theta: Array, first: Array, z: Array, _: Any) -> Any:
    loop = own.at(theta)
    start, state_of = ravel_pytree(loop.start())

    def advance(carry: tuple[Array, Any], _: Any) -> Any:
        k, z = carry
        a = loop.act(k, z)
        return (k + 1, loop.advance(k, z, a)), (loop.x(z), loop.y(k, z), a[0])

    (_, last), rows = lax.scan(
        advance, (first, state_of(jnp.where(first == 0, start, z))), length=_CHUNK
    )
    return ravel_pytree(last)[0], *rows
