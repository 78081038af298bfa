"""Each loop near its equilibrium: the plant and the controller as linear systems, and how θ moves them."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.flatten_util import ravel_pytree

from robustune.algebra.systems import System
from robustune.problem.batch import Batch, Trajectory
from robustune.problem.equilibria import equilibria, idle_states
from robustune.problem.scenario import Cases


class Local(NamedTuple):
    """A row for each plant of a batch and, within that, each case.

    The derivatives by θ have the parameters as their second axis. The plant's are None if it is linear.
    """

    plant: System
    controller: System  # u = -K y
    error: np.ndarray  # y - r
    plant_p: Any = None
    controller_p: Any = None
    error_p: Any = None

    def closed(self) -> np.ndarray:
        """The A of the whole loop."""
        P, K = self.plant, self.controller
        return np.block([[P.A - P.B @ K.D @ P.C, -P.B @ K.C], [K.B @ P.C, K.A]])


def local_at(batch: Batch, theta: np.ndarray, held: Cases, z: np.ndarray) -> Local:
    """At these states, with no derivatives."""
    each = z.reshape(len(batch.places), held.total, -1)
    _, error, K, P = (
        x.reshape(-1, *x.shape[2:]) for x in batch.bind(_about, (theta,), held, each)(steps=1)
    )
    ports = batch.wiring.ports
    return Local(System.plant(P, ports.nu), System.controller(K, ports.ny), error)


class Follower:
    """Keeps a batch's equilibria in hand as θ moves. A linear loop has no need to, unless `anyway`."""

    def __init__(self, batch: Batch, held: Cases, near: np.ndarray | None, anyway: bool) -> None:
        self.batch, self.held, self.near = batch, held, near
        self.follows = anyway or not batch.is_linear
        parameters = batch.wiring.parameters
        theta, size = parameters.theta, len(parameters.theta)
        self.idle = idle_states(batch, parameters.params_at(theta + np.pi * (1 + abs(theta))))
        self._z = (
            np.zeros((len(batch.places) * held.total, batch.state_count))
            if batch.is_linear
            else None
        )
        shape = len(batch.places), held.total * size
        self._states = np.zeros((len(batch.places) * held.total, size, 2, batch.state_count))
        each = (
            self._states.reshape(*shape, 2, -1),
            np.broadcast_to(np.arange(shape[1]) % size, shape),
        )
        cases = held.taken(np.repeat(np.arange(held.total), size)) if held.total > 1 else held
        self._call = batch.bind(_with_slopes, (theta,), cases, each)

    def at(self, theta: np.ndarray) -> Local | None:
        """None if some loop has no equilibrium, or no finite derivative there."""
        found = None if self._z is None else self._newton(theta, self._z)
        if found is None and not self.batch.is_linear:
            rest = equilibria(self.batch, theta, self.held, self.near, aimed=True)
            found = self._newton(theta, rest.z) if rest.found.all() else None
        return found

    def _newton(self, theta: np.ndarray, z: np.ndarray) -> Local | None:
        used, dt = ~self.idle, self.batch.wiring.ports.dt
        for _ in range(6):
            local, change, change_p = self._expanded(theta, z, 0)
            slope = local.closed()
            if not np.isfinite(slope).all():
                return None
            if not self.follows or not (change.any() or change_p.any()):
                return local
            slope -= np.eye(len(used)) * bool(dt)
            inverse = np.linalg.pinv(slope * np.outer(used, used))
            residual, size = (
                abs(change * used).max(axis=1),
                abs(z).max(axis=1) * (1 + abs(slope).max()),
            )
            if (residual <= 1e-13 * size).all():
                self._z = z
                return self._expanded(theta, z, -change_p @ inverse.mT)[0]
            z = z - (inverse @ change[..., None])[..., 0]
        return local if self.batch.is_linear else None  # a pole on the boundary, which will be seen

    def _expanded(
        self, theta: np.ndarray, z: np.ndarray, z_p: Any
    ) -> tuple[Local, np.ndarray, np.ndarray]:
        self._states[:, :, 0], self._states[:, :, 1] = z[:, None], z_p
        results = self._call(theta, steps=1)
        values, slopes = jax.tree.map(
            lambda x: x.reshape(len(z), len(theta), *x.shape[2:]), results
        )
        (change, error, K, P), (change_p, error_p, K_p, P_p) = [x[:, 0] for x in values], slopes
        _, ny, nu = self.batch.wiring.ports
        plant_p = None if P_p is None else System.plant(P_p, nu)
        local = Local(
            System.plant(P, nu),
            System.controller(K, ny),
            error,
            plant_p,
            System.controller(K_p, ny),
            error_p,
        )
        return local, change, change_p


def _about(own: Trajectory, theta: Array, z: Array) -> tuple[Array, Array, Array, Array]:
    """The state's change, the error, and the Jacobians of the controller and of the plant."""
    model, k = own.member.model.near_rest(jnp.bool_(False)), jnp.int64(0)
    loop = replace(own.at(theta), member=replace(own.member, model=model))
    start, state_of = ravel_pytree(loop.start()[0])
    n, nu, t = len(start), loop.ports.nu, jnp.zeros(())

    def plant(given: Array) -> Array:
        state = state_of(given[:n])
        following = model.timeless(t, state, given[n:], loop.w(k))
        return jnp.append(ravel_pytree(following)[0], model.observe(t, state, loop.w(k)))

    def jacobian(fn: Callable[[Array], Array], x: Array) -> Array:
        if "custom_vjp_call" in own.batch.primitives:
            return jax.jacrev(fn)(x)
        return own.loops.each(lambda d: jax.jvp(fn, (x,), (d,))[1], jnp.eye(len(x))).T

    controller = functools.partial(loop.law.timeless, loop.params, r=loop.r(k))
    y = model.observe(t, state_of(z[:n]), loop.w(k))
    action = controller(seen := jnp.append(y, z[n:]))
    following = jnp.append(plant(given := jnp.append(z[:n], action[:nu]))[:n], action[nu:])
    change = following - z if loop.ports.dt else following
    return change, y - loop.r(k), jacobian(controller, seen), jacobian(plant, given)


def _with_slopes(own: Trajectory, theta: Array, each: Any) -> Any:
    (z, z_p), direction = each
    unit = (jnp.arange(len(theta)) == direction).astype(float)
    values, slopes = jax.jvp(functools.partial(_about, own), (theta, z), (unit, z_p))
    return values, (*slopes[:3], None if own.batch.wiring.linear_plants else slopes[3])
