"""Plants that can only be run: any Python step function, called from outside compiled code."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import Array

from robustune.describing import inputs
from robustune.describing.inputs import counted
from robustune.describing.leaves import pytree, static
from robustune.plants.models import ByIdentity, Equations, Snapshots
from robustune.plants.plant import Plant


def black_box(
    step: Callable[..., Any],
    *,
    dt: float,
    nx: int,
    nu: int,
    nw: int = 0,
    params: Any = None,
    batched: bool = False,
    observe: Callable[..., Any] | None = None,
    nominal: Callable[..., Any] | None = None,
    lift: Callable[..., Any] | None = None,
) -> Plant:
    """A plant whose `step(t, x, u, params)` is plain Python, and gives the next state.

    It has no derivatives, so it is tuned by `robustune.learning`. If `batched`, then `x` and `u`
    have a row for each run. The other arguments are `Plant`'s, and their functions use `jax.numpy`.
    """
    if not callable(step):
        raise TypeError(f"step must be a function step(t, x, u, params), but it is {step!r}.")
    views = {"observe": observe, "nominal": nominal, "lift": lift}
    box = Stepper(ByIdentity(step), inputs.count(nw, "nw", 0), bool(batched))
    return boxed(box, dt, nx=nx, nu=nu, nw=nw, params=params, **views)


class _Unmoved:
    """Stands for `f` while a plant's shapes are checked."""

    def __init__(self, name: str) -> None:
        self.__name__ = name

    def __call__(self, t: Array, x: Array, u: Array, params: Any) -> Array:
        return x


def boxed(box: Box, dt: float, **arguments: Any) -> Plant:
    plant = Plant(_Unmoved(f"black box {box.name}"), dt=dt, **arguments)
    if not plant.dt:
        raise ValueError("dt is 0, but a black box gives the next state. Give its sample time.")
    return plant._but(equations=Boxed(**vars(plant.model), box=box))


def box_of(plant: Plant) -> Box | None:
    return getattr(plant._recipe.equations, "box", None)


def no_derivatives(plant: str) -> ValueError:
    return ValueError(
        f"{plant} is a black box, so it has no derivatives, poles or margins, and this needs them. "
        "Give the problem a duration and tune it with learning.trpo, ppo or reinforce; judge it "
        "with learning.episodes. Or write the plant with jax.numpy."
    )


class Runs:
    """Several runs of one plant, side by side, with a row for each."""

    def begin(self, starts: np.ndarray, given: np.ndarray, seeds: np.ndarray) -> np.ndarray:
        """The starts that the runs really have. `given` marks those that the user chose."""
        return starts

    def step(self, t: float, x: np.ndarray, u: np.ndarray) -> tuple[np.ndarray, Any, Any]:
        """The next states, the rewards, and whether each run goes on."""
        raise NotImplementedError

    def close(self) -> None:
        pass


class Box:
    name: str
    nw: int  # of its own disturbances
    keeps_state = False  # so it can run whole episodes only
    exploration: Any = None  # a size of noise that suits its inputs, if it knows one

    def runs(self, params: Any, plant: str) -> Runs:
        raise NotImplementedError

    def require_fit(self, plant: str, steps: int, has_starts: bool) -> None:
        """That it can run such episodes."""


@dataclasses.dataclass(unsafe_hash=True)
class Stepper(Box):
    fn: ByIdentity
    nw: int
    batched: bool

    def __post_init__(self) -> None:
        self.name = repr(self.fn)

    def runs(self, params: Any, plant: str) -> Runs:
        return _Steps(self, params, plant)


@dataclasses.dataclass
class _Steps(Runs):
    box: Stepper
    params: Any
    plant: str

    def step(self, t: float, x: np.ndarray, u: np.ndarray) -> tuple[np.ndarray, Any, Any]:
        """A run that has diverged stays NaN, and the user's function never sees it."""
        following = np.full(x.shape, np.nan)
        calls: Any = [slice(None)] if self.box.batched else range(len(x))
        if not (inputs.all_finite(x) and inputs.all_finite(u)):
            sound = np.flatnonzero(np.isfinite(x).all(axis=1) & np.isfinite(u).all(axis=1))
            calls = [sound][: len(sound)] if self.box.batched else sound
        for rows in calls:
            own = x[rows].copy()
            with contextlib.suppress(OverflowError):
                answer = self.box.fn(t, own, u[rows].copy(), self.params)
                following[rows] = self._checked(answer, own.shape)
        return following, 0.0, True

    def _checked(self, answer: Any, shape: tuple[int, ...]) -> np.ndarray:
        state = np.asarray(answer)
        if state.dtype.kind in "fiub" and (
            state.shape == shape or state.squeeze().shape == np.empty(shape).squeeze().shape
        ):
            return state.reshape(shape)
        came = f"shape {state.shape}" if state.dtype.kind in "fiub" else repr(answer)
        rows = f" for each of {counted(shape[0], 'row')}" * self.box.batched
        raise ValueError(
            f"{self.plant}'s step returns {came}, but it must return the next state: "
            f"{counted(shape[-1], 'real number')}{rows}."
        )


@pytree
class Boxed(Equations):
    box: Box = static()

    def step(self, k: Array, t: Array, z: Array, u: Array, w: Array) -> Array:
        own, loads = w[: self.box.nw], w[self.box.nw :].reshape(-1, self.nu)
        return self.functions.f(t, z, jax.numpy.append(u + loads.sum(0), own), self.params)

    def traced(self, name: str, start_size: int | None) -> Snapshots:
        return dataclasses.replace(super().traced(name, start_size), f=_Callback(self.box, name))


@pytree
class _Callback:
    """The box as a JAX function that XLA can run, and that refuses to be differentiated."""

    box: Box = static()
    plant: str = static()

    def reads(self, argument: int) -> bool:
        return False

    def __call__(self, t: Array, x: Array, u: Array, params: Any) -> Array:
        @jax.custom_jvp
        def step(*args: Any) -> Array:
            if self.box.keeps_state:
                raise no_derivatives(self.plant)
            state = jax.ShapeDtypeStruct(x.shape, float)
            return jax.pure_callback(self._one, state, *args, vmap_method="sequential")

        @step.defjvp
        def refuse(values: Any, changes: Any) -> Any:
            raise no_derivatives(self.plant)

        return step(t, x, u, params)

    def _one(self, *args: Any) -> np.ndarray:
        t, x, u, params = jax.tree.map(np.asarray, args)
        return self.box.runs(params, self.plant).step(float(t), x[None], u[None])[0][0]
