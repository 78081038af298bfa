"""A policy that acts on an estimate of the state, made from a model and the outputs (§11, eq. 79)."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.flatten_util import ravel_pytree
from numpy.typing import ArrayLike

from robustune.describing import inputs
from robustune.describing.inputs import counted
from robustune.describing.leaves import resolved
from robustune.describing.snapshot import Snapshot
from robustune.plants import Plant
from robustune.policies import filtering
from robustune.policies.composed import Composed
from robustune.policies.policy import Law, Policy, Ports, shown


class Estimator(Policy):
    """The part that holds an observer's model and its own parameters. It does not run alone."""

    model: Plant

    def __init__(self, model: Plant, params: dict[str, Any]) -> None:
        if not isinstance(model, Plant):
            raise TypeError(f"model is a {type(model).__name__}, but it must be a Plant.")
        super().__init__(params)
        self.__dict__["model"] = model

    def __repr__(self) -> str:
        return ", ".join(f"{name}={shown(value)}" for name, value in self._params.items())


class _Flat:
    """A plant's model, with all its states in one vector. Those that its variants add come last."""

    def __init__(self, plant: Plant) -> None:
        traced = plant.model.with_functions(plant.model.core.traced("policy.model", None))
        leaves = jax.tree.leaves(traced, lambda x: isinstance(x, Snapshot))
        self.snapshots = tuple(x for x in leaves if isinstance(x, Snapshot))
        self.core, self.size, self._traced = traced.core, traced.state_count, traced
        self.own = self.core.nominal_size if plant.is_linear else self.core.nx
        self.calm = np.zeros(self.core.nw)

    def lift(self, x: Array) -> Array:
        return ravel_pytree(resolved(self._traced).lift(x))[0]

    def _state(self, z: Array) -> tuple[Any, Any]:
        model = resolved(self._traced)
        return model, ravel_pytree(model.lift(jnp.zeros(self.core.start_size)))[1](z)

    def step(self, t: Array, z: Array, u: Array, w: Any) -> Array:
        model, state = self._state(z)
        return ravel_pytree(model.realigned(model.step(jnp.int64(0), t, state, u, w)))[0]

    def observe(self, t: Array, z: Array, w: Any) -> Array:
        model, state = self._state(z)
        return model.observe(t, state, w)

    def nominal(self, z: Array) -> Array:
        model, state = self._state(z)
        return model.nominal(state)


class _Estimating(Composed):
    """Its memory is the predicted state, then whatever else the estimator keeps, then the policy's."""

    def __init__(
        self, model: Plant, policy: Policy, params: dict[str, Any], fixed: list[str]
    ) -> None:
        super().__init__({"estimator": Estimator(model, params).fixed(*fixed), "policy": policy})

    model = property(lambda self: self._members["estimator"].model)
    policy = property(lambda self: self.parts["policy"])
    initial = property(lambda self: self._params["estimator"]["initial"])

    def _parts(self) -> dict[str, tuple[Any, list[int]]]:
        own = super()._parts()
        return self._named(own["policy"][0]) | self._named(own["estimator"][0]) | own

    @property
    def _shape(self) -> tuple[int, int]:
        return self.model.nu, _Flat(self.model).core.ny

    def _wired(self, ports: Ports) -> dict[str, Ports]:
        return {
            "estimator": ports,
            "policy": ports._replace(ny=_Flat(self.model).core.nominal_size),
        }

    def _sized(self, ports: Ports, plant: str) -> Self:
        flat, parts = _Flat(self.model), self.parts
        own = Ports(self.model.dt, flat.core.ny, flat.core.nu)
        if own[1:] != ports[1:] or not np.isclose(own.dt, ports.dt, rtol=1e-9, atol=0):
            raise ValueError(
                f"The policy's model has dt={own.dt:g}, {own}, but {plant} has dt={ports.dt:g}, {ports}."
            )
        given = self._params["estimator"]
        initial = inputs.vector(given["initial"], "policy.initial", flat.core.start_size, "state")
        place = "the estimate of the model's state"
        return self._of(
            {
                "estimator": parts["estimator"]._but(
                    _params=self._checked(given, flat) | {"initial": initial}
                ),
                "policy": parts["policy"].connected(self._wired(ports)["policy"], place)[0],
            }
        )

    def _checked(self, params: dict[str, Any], flat: _Flat) -> dict[str, Any]:
        raise NotImplementedError

    def _first_doubt(self, params: Any, n: int) -> Any:
        return np.zeros(0)

    def _filtered(
        self,
        flat: _Flat,
        p: Any,
        t: Array,
        z: Array,
        doubt: Array,
        y: Array,
        act: Callable[[Array], Array],
    ) -> Any:
        """The next prediction and the next doubt, having called `act` on the corrected estimate."""
        raise NotImplementedError

    def _law(self, ports: Ports) -> Law:
        flat, inner = _Flat(self.model), self.policy._law(self._wired(ports)["policy"])
        edges = np.cumsum([flat.size, len(self._first_doubt(self._params["estimator"], flat.own))])

        def output(x: Array) -> Array:
            return flat.observe(jnp.zeros(()), flat.lift(x), flat.calm)

        to_state = np.linalg.pinv(np.nan_to_num(jax.jit(jax.jacfwd(output))(self.initial)))

        def begins(params: Any) -> Array:
            own, held = params["estimator"], jnp.asarray(inner.first(params["policy"]))
            return jnp.concatenate(
                [flat.lift(own["initial"]), self._first_doubt(own, flat.own), held]
            )

        def act(params: Any, k: Array, t: Array, memory: Array, y: Array, r: Array) -> Any:
            (z, doubt, held), done = jnp.split(jnp.asarray(memory), edges), []

            def acted(z: Array) -> Array:
                done.extend(
                    inner.act(
                        params["policy"],
                        k,
                        t,
                        held if len(held) else (),
                        flat.nominal(z),
                        to_state @ r,
                    )
                )
                return done[0]

            following = self._filtered(flat, params["estimator"], t, z, doubt, y, acted)
            return done[0], jnp.concatenate([*following, jnp.asarray(done[1])])

        def aims_at(params: Any) -> np.ndarray:
            x = inner.aims_at(params["policy"]) if inner.aims_at else np.nan
            return np.asarray(aim(np.where(np.isnan(x), self.initial, x)))

        def settled(memory: Array) -> Array:
            """The filter's covariance has other equilibria than the one that it reaches."""
            (z, doubt, held), t, own = (
                jnp.split(memory, edges),
                jnp.zeros(()),
                self._params["estimator"],
            )

            def again(_: Array, doubt: Array) -> Array:
                y = flat.observe(t, z, flat.calm)
                return self._filtered(flat, own, t, z, doubt, y, lambda _: jnp.zeros(ports.nu))[1]

            return jnp.concatenate([z, jax.lax.fori_loop(0, 1000, again, doubt), held])

        aim, memory = jax.jit(output), np.asarray(jax.jit(begins)(self._params))
        return Law(
            act,
            memory,
            time_indexed=inner.time_indexed or flat.core.reads_time,
            steps=inner.steps,
            aims_at=aims_at
            if inner.aims_at and flat.core.start_size == flat.core.nominal_size
            else None,
            snapshots=(*flat.snapshots, *inner.snapshots),
            idle=lambda params: np.append(
                np.zeros(edges[1], bool), inner.idle_at(params["policy"])
            ),
            linear=self.model.is_linear and inner.linear and edges[0] == edges[1],
            bends=inner.bends or not self.model.is_linear,
            begins=begins,
            resting=np.asarray(jax.jit(settled)(memory)) if edges[1] > edges[0] else None,
        )

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.policy!r}, {self.parts['estimator']!r})"


class Observer(_Estimating):
    """`policy` sees the model's nominal state, corrected by `gain (y - ŷ)` and then stepped by the model.

    `gain` has a row for each of the model's own states and a column for each output, and is tuned.
    The estimate begins at `initial`, which is fixed unless freed. In continuous time the correction
    adds to the estimate's rate. The policy's reference is the least state whose output would be r.
    """

    def __init__(
        self, model: Plant, policy: Policy, gain: ArrayLike = 0, *, initial: ArrayLike = 0
    ) -> None:
        params = {"gain": inputs.array(gain, "gain"), "initial": inputs.array(initial, "initial")}
        super().__init__(model, policy, params, ["initial"])

    gain = property(lambda self: self._params["estimator"]["gain"])

    def _checked(self, params: dict[str, Any], flat: _Flat) -> dict[str, Any]:
        gain, shape = params["gain"], (flat.own, flat.core.ny)
        if gain.ndim < 2 and 1 in shape and gain.size == np.prod(shape):
            return {"gain": gain.reshape(shape)}
        if gain.shape != shape and (gain.size > 1 or gain.any()):
            raise ValueError(
                f"policy.gain has shape {gain.shape}, but the model has {counted(shape[0], 'state')} and "
                f"{counted(shape[1], 'output')}, so it needs {shape}."
            )
        return {"gain": np.broadcast_to(gain, shape)}

    def _filtered(
        self, flat: _Flat, p: Any, t: Array, z: Array, doubt: Array, y: Array, act: Any
    ) -> Any:
        correction = jnp.pad(
            p["gain"] @ (y - flat.observe(t, z, flat.calm)), (0, flat.size - flat.own)
        )
        if self.model.dt:
            return flat.step(t, z + correction, act(z + correction), flat.calm), doubt
        return flat.step(t, z, act(z), flat.calm) + correction, doubt


class KalmanFilter(_Estimating):
    """An observer whose gain comes from the extended Kalman filter of a sampled model.

    The covariances are given as for `Noise`. `process` is that of the model's disturbances or, if it has
    none, of its own states. Their square roots are the parameters `process_root`, `measurement_root` and
    `start_root`, which are fixed unless freed.
    """

    def __init__(
        self,
        model: Plant,
        policy: Policy,
        *,
        process: ArrayLike,
        measurement: ArrayLike,
        start: ArrayLike = 1,
        initial: ArrayLike = 0,
    ) -> None:
        given = {"process": process, "measurement": measurement, "start": start}
        params = {f"{name}_root": _root(inputs.array(x, name), name) for name, x in given.items()}
        params["initial"] = inputs.array(initial, "initial")
        super().__init__(model, policy, params, list(params))
        if not model.dt:
            raise ValueError(
                "A KalmanFilter needs a sampled model. Use model.sampled(dt), or an Observer."
            )

    def _checked(self, params: dict[str, Any], flat: _Flat) -> dict[str, Any]:
        sizes = {
            "process": flat.core.nw or flat.own,
            "measurement": flat.core.ny,
            "start": flat.own,
        }
        for name, size in sizes.items():
            inputs.square(
                params[f"{name}_root"], f"policy.{name}", size, f"the model gives it size {size}"
            )
        if not np.linalg.det(_matrix(params["measurement_root"], flat.core.ny, np)):
            raise ValueError(
                "policy.measurement is singular, but a filter needs some noise in every output."
            )
        return params

    def _first_doubt(self, params: Any, n: int) -> Any:
        return _covariance(params["start_root"], n)[np.tril_indices(n)]

    def _filtered(
        self, flat: _Flat, p: Any, t: Array, z: Array, doubt: Array, y: Array, act: Any
    ) -> Any:
        n, nw = flat.own, flat.core.nw
        i, j = np.sort(np.indices((n, n)), axis=0)
        P, shaking = doubt[j * (j + 1) // 2 + i], _covariance(p["process_root"], nw or n)
        W, V = shaking[:nw, :nw], _covariance(p["measurement_root"], len(y))
        z, P, _ = filtering.corrected(lambda z, w: flat.observe(t, z, w), z, P, W, y, V)
        u = act(z)
        z, P = filtering.predicted(lambda z, w: flat.step(t, z, u, w), z, P, W)
        return z, (P if nw else P + shaking)[np.tril_indices(n)]


def _root(covariance: np.ndarray, name: str) -> np.ndarray:
    """In the form given: one number, a diagonal, or a matrix."""
    full = covariance.ndim == 2 and covariance.shape[0] == covariance.shape[1]
    sizes, directions = (
        np.linalg.eigh(covariance + covariance.T) if full else (2 * covariance, None)
    )
    if covariance.ndim > 1 + full or sizes.min() < -1e-13 * sizes.max() or sizes.max() < 0:
        raise ValueError(f"{name} is {shown(covariance)}, which is not a covariance.")
    roots = np.sqrt(np.maximum(sizes, 0) / 2)
    return inputs.array(roots if directions is None else directions * roots @ directions.T, name)


def _matrix(root: Any, size: int, xp: Any = jnp) -> Any:
    return root if root.shape == (size, size) else xp.eye(size) * root


def _covariance(root: Any, size: int) -> Any:
    return _matrix(root, size) @ _matrix(root, size).T
