"""One plant on its own, with all its states in one vector, for linearising."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.flatten_util import ravel_pytree

from robustune.plants import Plant
from robustune.plants.models import Matrices
from robustune.policies.policy import Law, Policy, Ports
from robustune.problem.batch import Trajectory
from robustune.problem.scenario import Cases, Scenario
from robustune.problem.wiring import Wiring


class Idle(Policy):
    def _law(self, ports: Ports) -> Law:
        return Law(lambda params, k, t, memory, y, r: (jnp.zeros(ports.nu), memory))


class Local(NamedTuple):
    """The plant near a state and an input."""

    matrices: Matrices
    following: np.ndarray  # the next state, or its rate
    y: np.ndarray
    x: np.ndarray  # the nominal state


class OpenLoop:
    """`r` is the scenario's last reference, if it has one, and `w` its last disturbance."""

    def __init__(self, plant: Plant, scenario: Scenario | None = None) -> None:
        wiring = Wiring({"plant": plant}, Idle(()), None, "auto")
        self.plant, self.ports, self.time_varying = plant, wiring.ports, bool(wiring.time_varying)
        [self._batch], self.core = wiring.batches, wiring.models[0].core
        self.r, self.w = None, np.zeros(self.core.nw)
        if scenario is not None:
            held = wiring.held(scenario)
            if scenario.reference is not None:
                self.r = np.zeros(self.ports.ny) if held.r is None else held.r[0, 0]
            self.w = self.w if held.w is None else held.w[0, 0]

    @functools.cached_property
    def matrices(self) -> Matrices:
        """Of a linear plant."""
        return self.plant.model.matrices()

    def lifted(self, x: np.ndarray) -> np.ndarray:
        """Every state, for a nominal one."""
        if self.plant.is_linear:
            return x @ self.matrices.nominal
        return self._run(x, np.zeros((1, self.plant.nx)), np.zeros((1, self.ports.nu)))[0][0]

    def at(self, z: np.ndarray, u: np.ndarray) -> Local:
        if self.plant.is_linear:
            m = self.matrices
            return Local(m, m.A @ z + m.B @ u + m.G @ self.w, m.C @ z + m.H @ self.w, m.nominal @ z)
        return jax.tree.map(lambda rows: rows[0], self.along(z[None], u[None]))

    def along(self, z: np.ndarray, u: np.ndarray) -> Local:
        """With a row for each step, from step 0."""
        found = self._run(np.zeros(self.core.start_size), z, u)[1]
        if not all(np.isfinite(part).all() for part in jax.tree.leaves(found)):
            raise ValueError(
                "The plant has no finite derivative there. Look for a division by zero, or a root or "
                "norm of zero."
            )
        return found

    def _run(self, x: np.ndarray, z: np.ndarray, u: np.ndarray) -> tuple[np.ndarray, Local]:
        each = (np.arange(len(z)) * float(self.ports.dt))[None], z[None], u[None]
        call = self._batch.bind(_expand, (x, self.w), Cases(np.zeros((len(z), 0))), each)
        return jax.tree.map(lambda rows: rows[0], call(steps=1))


def _expand(own: Trajectory, x: Array, w: Array, each: Any) -> tuple[Array, Local]:
    """The state that x is lifted to; and the plant at one step's time, state and input."""
    (t, *point), model = each, own.member.model.near_rest(jnp.bool_(False))
    lifted, state_of = ravel_pytree(model.lift(x))
    xi, edges = jnp.concatenate([*point, w]), np.cumsum([len(part) for part in point])

    def parts(xi: Array) -> Any:
        z, u, w = jnp.split(xi, edges)
        following = ravel_pytree(model.timeless(t, z := state_of(z), u, w))[0]
        return following, model.observe(t, z, w), model.nominal(z)

    if "custom_vjp_call" in own.batch.primitives:  # which JAX cannot run forwards
        values, slopes = parts(xi), jax.jacrev(parts)(xi)
    else:
        values, linear = jax.linearize(parts, xi)
        slopes = [columns.T for columns in own.loops.each(linear, jnp.eye(len(xi)))]
    blocks: Any = (jnp.split(M, edges, axis=1) for M in slopes)
    (A, B, G), (C, _, H), (nominal, _, _) = blocks
    return lifted, Local(Matrices(A, B, C, G, H, nominal), *values)
