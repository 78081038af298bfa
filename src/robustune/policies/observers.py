"""A policy that acts on an estimate of the state, made from a model and the outputs (§11, eq. 79)."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Self

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from numpy.typing import ArrayLike

from robustune.algebra import triangles
from robustune.describing import inputs
from robustune.describing.inputs import counted
from robustune.plants import Plant
from robustune.policies import filtering
from robustune.policies.composed import Composed
from robustune.policies.internal import Internal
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
        return self.model.nu, Internal(self.model).core.ny

    def _wired(self, ports: Ports) -> dict[str, Ports]:
        return {
            "estimator": ports,
            "policy": ports._replace(ny=Internal(self.model).core.nominal_size),
        }

    def _sized(self, ports: Ports, plant: str) -> Self:
        flat, parts = Internal(self.model), self.parts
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
                "policy": parts["policy"].connected(
                    ports._replace(ny=flat.core.nominal_size), place
                )[0],
            }
        )

    def _checked(self, params: dict[str, Any], flat: Internal) -> dict[str, Any]:
        raise NotImplementedError

    def _first_doubt(self, params: Any, n: int) -> Any:
        """What the estimator keeps beside the state. It is in NumPy if `params` is."""
        return np.zeros(0)

    def _filtered(
        self,
        flat: Internal,
        p: Any,
        t: Array,
        z: Array,
        doubt: Array,
        y: Array,
        act: Callable[[Array], Any],
    ) -> Any:
        """The next prediction, the next doubt, and the `(u, memory)` of `act` on the corrected estimate."""
        raise NotImplementedError

    def _law(self, ports: Ports) -> Law:
        flat, given = Internal(self.model), self._params["estimator"]
        inner = self.policy._law(ports._replace(ny=flat.core.nominal_size))
        (first, output, slopes), doubt = (
            flat.at_start(self.initial),
            self._first_doubt(given, flat.own),
        )
        to_state, edges = np.linalg.pinv(np.nan_to_num(slopes)), np.cumsum([flat.size, len(doubt)])

        def begins(params: Any) -> Array:
            own, held = params["estimator"], jnp.asarray(inner.first(params["policy"]))
            return jnp.concatenate(
                [flat.lift(own["initial"]), self._first_doubt(own, flat.own), held]
            )

        def act(params: Any, k: Array, t: Array, memory: Array, y: Array, r: Array) -> Any:
            z, doubt, held = jnp.split(jnp.asarray(memory), edges)

            def acted(z: Array) -> Any:
                x, own = flat.nominal(z), held if len(held) else ()
                return inner.act(params["policy"], k, t, own, x, to_state @ r)

            z, doubt, (u, held) = self._filtered(flat, params["estimator"], t, z, doubt, y, acted)
            return u, jnp.concatenate([z, doubt, jnp.asarray(held)])

        def aims_at(params: Any) -> np.ndarray:
            x = inner.aims_at(params["policy"]) if inner.aims_at else np.nan
            return flat.at_start(np.where(np.isnan(x), self.initial, x))[1]

        def resting() -> Array:
            """The filter's covariance has other equilibria than the one that it reaches."""
            t, idle = jnp.zeros(()), (np.zeros(ports.nu), ())

            def again(state: Any) -> Any:
                count, _, doubt = state
                return (
                    count + 1,
                    doubt,
                    self._filtered(flat, given, t, first, doubt, output, lambda _: idle)[1],
                )

            def moves(state: Any) -> Array:
                count, before, doubt = state
                return (count < 1000) & (abs(doubt - before) > 1e-9 * abs(doubt)).any()

            settled = lax.while_loop(moves, again, (0, doubt + np.inf, doubt))[2]
            return jnp.concatenate([first, settled, jnp.asarray(inner.near_rest)])

        aims = inner.aims_at and flat.core.start_size == flat.core.nominal_size
        return Law(
            act,
            np.concatenate([first, doubt, np.ravel(inner.memory)]),
            time_indexed=inner.time_indexed or flat.core.reads_time,
            steps=inner.steps,
            aims_at=aims_at if aims else None,
            snapshots=(*flat.snapshots, *inner.snapshots),
            idle=lambda params: np.append(
                np.zeros(edges[1], bool), inner.idle_at(params["policy"])
            ),
            linear=self.model.is_linear and inner.linear and not len(doubt),
            bends=inner.bends or not self.model.is_linear,
            begins=begins,
            resting=resting if len(doubt) else None,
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

    def _checked(self, params: dict[str, Any], flat: Internal) -> dict[str, Any]:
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
        self, flat: Internal, p: Any, t: Array, z: Array, doubt: Array, y: Array, act: Any
    ) -> Any:
        error = y - flat.observe(t, z, flat.calm)
        correction = jnp.pad(p["gain"] @ error, (0, flat.size - flat.own))
        if self.model.dt:
            action = act(z := z + correction)
            return flat.step(t, z, action[0], flat.calm), doubt, action
        action = act(z)
        return flat.step(t, z, action[0], flat.calm) + correction, doubt, action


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

    def _checked(self, params: dict[str, Any], flat: Internal) -> dict[str, Any]:
        sizes = {
            "process": flat.core.nw or flat.own,
            "measurement": flat.core.ny,
            "start": flat.own,
        }
        for name, size in sizes.items():
            inputs.square(
                params[f"{name}_root"], f"policy.{name}", size, f"the model gives it size {size}"
            )
        if not np.linalg.slogdet(_matrix(params["measurement_root"], flat.core.ny))[0]:
            raise ValueError(
                "policy.measurement is singular, but a filter needs some noise in every output."
            )
        return params

    def _first_doubt(self, params: Any, n: int) -> Any:
        return _covariance(params["start_root"], n)[np.tril_indices(n)]

    def _filtered(
        self, flat: Internal, p: Any, t: Array, z: Array, doubt: Array, y: Array, act: Any
    ) -> Any:
        n, nw = flat.own, flat.core.nw
        P, shaking = doubt[triangles.places(n)], _covariance(p["process_root"], nw or n)
        W, V = shaking[:nw, :nw], _covariance(p["measurement_root"], len(y))
        z, P, _ = filtering.corrected(lambda z, w: flat.observe(t, z, w), z, P, W, y, V)
        action = act(z)
        z, P = filtering.predicted(lambda z, w: flat.step(t, z, action[0], w), z, P, W)
        return z, (P if nw else P + shaking)[np.tril_indices(n)], action


def _root(covariance: np.ndarray, name: str) -> np.ndarray:
    """In the form given: one number, a diagonal, or a matrix."""
    full = covariance.ndim == 2 and covariance.shape[0] == covariance.shape[1]
    sizes, directions = (
        np.linalg.eigh(covariance + covariance.T) if full else (2 * covariance, None)
    )
    if covariance.ndim > 1 + full or not sizes.size or sizes.min() < -1e-13 * abs(sizes).max():
        raise ValueError(f"{name} is {shown(covariance)}, which is not a covariance.")
    roots = np.sqrt(np.maximum(sizes, 0) / 2)
    return inputs.array(roots if directions is None else directions * roots @ directions.T, name)


def _matrix(root: Any, size: int) -> Any:
    return root if root.shape == (size, size) else root * np.eye(size)


def _covariance(root: Any, size: int) -> Any:
    return _matrix(root, size) @ _matrix(root, size).T
