"""One plant on its own, with all its states in one vector, for linearising."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.flatten_util import ravel_pytree

from robustune.plants import Plant
from robustune.plants.models import Matrices
from robustune.policies.policy import Law, Policy, Ports
from robustune.problem.scenario import Scenario
from robustune.problem.wiring import Wiring


class Idle(Policy):
    def _law(self, ports: Ports) -> Law:
        return Law(lambda params, k, t, memory, y, r: (jnp.zeros(ports.nu), memory))


class OpenLoop:
    """`r` is the scenario's last reference, if it has one, and `w` its last disturbance."""

    def __init__(self, plant: Plant, scenario: Scenario | None = None) -> None:
        wiring = Wiring({"plant": plant}, Idle(()), None, "auto")
        self.plant, self.ports, self.time_varying = plant, wiring.ports, bool(wiring.time_varying)
        [batch] = wiring.batches
        self.core, self._model = batch.example.model.core, batch.first.model
        held, given = wiring.held(scenario), scenario is not None and scenario.reference is not None
        self.r = (np.zeros(self.ports.ny) if held.r is None else held.r[0, 0]) if given else None
        self.w = np.zeros(self.core.nw) if held.w is None else held.w[0, 0]
        self._jacobian = jax.jacrev if "custom_vjp_call" in batch.primitives else jax.jacfwd
        self._compiled = jax.jit(jax.vmap(self._expand))

    def lifted(self, x: np.ndarray) -> np.ndarray:
        if self.plant.is_linear:
            return x @ self.plant.model.matrices().nominal
        return np.asarray(ravel_pytree(self._model.lift(jnp.asarray(x)))[0])

    def at(
        self, z: np.ndarray, u: np.ndarray
    ) -> tuple[Matrices, np.ndarray, np.ndarray, np.ndarray]:
        """The Jacobians; and the next state or its rate, the output and the nominal state."""
        if self.plant.is_linear:
            m = self.plant.model.matrices()
            return m, m.A @ z + m.B @ u + m.G @ self.w, m.C @ z + m.H @ self.w, m.nominal @ z
        return jax.tree.map(lambda rows: rows[0], self.along(z[None], u[None]))

    def along(self, z: np.ndarray, u: np.ndarray) -> Any:
        """The same with a row for each step, from step 0."""
        results = jax.tree.map(np.asarray, self._compiled(np.arange(len(z)), z, u))
        if not all(np.isfinite(part).all() for part in jax.tree.leaves(results)):
            raise ValueError(
                "The plant has no finite derivative there. Look for a division by zero, or a root or "
                "norm of zero."
            )
        return results

    def _expand(self, k: Array, z: Array, u: Array) -> Any:
        model, t = self._model.near_rest(jnp.bool_(False)), k * self.ports.dt
        state_of = ravel_pytree(model.lift(jnp.zeros(self.core.start_size)))[1]

        def parts(z: Array, u: Array, w: Array) -> tuple[Array, ...]:
            following = model.realigned(model.step(jnp.int64(0), t, state_of(z), u, w))
            return (
                ravel_pytree(following)[0],
                model.observe(t, state_of(z), w),
                model.nominal(state_of(z)),
            )

        w = jnp.asarray(self.w)
        (A, B, G), (C, _, H), (nominal, _, _) = self._jacobian(parts, (0, 1, 2))(z, u, w)
        return Matrices(A, B, C, G, H, nominal), *parts(z, u, w)
