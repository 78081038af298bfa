"""`Plant`: a user's description of one system, and the variants made from it."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any

import jax
import numpy as np
from numpy.typing import ArrayLike

from robustune.describing import inputs
from robustune.describing.inputs import counted
from robustune.describing.leaves import Sparse
from robustune.plants import foreign, sampling
from robustune.plants.events import Event, Phases, listed
from robustune.plants.models import ByIdentity, Equations, Functions, LinearEquations, Model

MOST_DELAY_STEPS = 10_000


@dataclasses.dataclass(frozen=True)
class _Recipe:
    equations: Equations | LinearEquations
    continuous: bool  # whether the equations give rates
    dt: float
    substeps: int = 1
    variants: tuple[sampling.Variant, ...] = ()
    name: str | None = None


class Plant:
    """A system to be controlled. It is immutable: each method returns a new plant.

    Args:
        f: `f(t, x, u, params)` gives the next state, or dx/dt if `dt=0`. Write it with `jax.numpy`.
        dt: The sample time in seconds, or 0 for continuous time.
        nx: The number of states.
        nu: The number of inputs that the policy sets.
        nw: The number of disturbances. They follow the inputs in `f`'s `u`.
        params: Any pytree of numbers and arrays.
        observe: `observe(t, x, w, params)` gives the `y` that the policy sees.
        nominal: `nominal(x)` gives the state that costs see.
        lift: `lift(x0)` gives this plant's state for a nominal start.

    The last three default to the state itself.
    """

    __slots__ = ("__dict__", "_recipe")
    _recipe: _Recipe

    def __init__(
        self,
        f: Callable[..., Any],
        *,
        dt: float,
        nx: int,
        nu: int,
        nw: int = 0,
        params: Any = None,
        observe: Callable[..., Any] | None = None,
        nominal: Callable[..., Any] | None = None,
        lift: Callable[..., Any] | None = None,
    ) -> None:
        functions = {"f": f, "observe": observe, "nominal": nominal, "lift": lift}
        for name, fn in functions.items():
            if not callable(fn) and (fn is not None or name == "f"):
                raise TypeError(
                    f"{name} must be a function, but it is a {type(fn).__name__}. "
                    "For matrices, use Plant.linear(A, B, C, dt=...)."
                )
        wrapped: list[Any] = [fn and ByIdentity(fn) for fn in functions.values()]
        equations = Equations(
            Functions(*wrapped),
            inputs.tree(params, "params"),
            inputs.count(nx, "nx", 1),
            inputs.count(nu, "nu", 1),
            inputs.count(nw, "nw", 0),
        )
        dt = _sample_time(dt)
        object.__setattr__(self, "_recipe", _Recipe(equations, not dt, dt))

    @staticmethod
    def linear(
        A: ArrayLike,
        B: ArrayLike,
        C: ArrayLike | None = None,
        D: ArrayLike | None = None,
        *,
        dt: float,
        nw: int = 0,
    ) -> Plant:
        """`x' = A x + B (u, w)` and `y = C x + D (u, w)`, where `x'` is dx/dt if `dt=0`.

        The last `nw` columns of `B` and `D` belong to disturbances. `D` must be zero in the others.
        """
        dt = _sample_time(dt)
        return Plant._of(_Recipe(_linear(A, B, C, D, inputs.count(nw, "nw", 0)), not dt, dt))

    @staticmethod
    def hybrid(
        f: Callable[..., Any] | Mapping[str, Callable[..., Any]],
        events: Event | Sequence[Event],
        *,
        nx: int,
        nu: int,
        nw: int = 0,
        params: Any = None,
        observe: Callable[..., Any] | None = None,
        nominal: Callable[..., Any] | None = None,
        lift: Callable[..., Any] | None = None,
    ) -> Plant:
        """A continuous plant with events. `f` gives dx/dt, or is a dict with a function for each phase.

        With phases, the state has one more entry at its end: the phase's number, from 0. Only
        `observe`, `nominal` and `lift` see it. A run begins in phase 0 unless its start has that entry.
        """
        events = listed(events, list(f) if isinstance(f, Mapping) else [])
        if isinstance(f, Mapping):
            if not f or not all(map(callable, f.values())):
                raise TypeError(f"f must hold a function for each phase, but it is {f!r}.")
            phases = Phases(dict(f), inputs.count(nx, "nx", 1))
            f, events, nx = phases.f(events), tuple(map(phases.event, events)), phases.nx + 1
            observe, nominal = observe or (lambda t, x, w, p: x[:-1]), nominal or (lambda x: x[:-1])
            lift = lift or phases.lift
        plain = Plant(
            f, dt=0, nx=nx, nu=nu, nw=nw, params=params, observe=observe, nominal=nominal, lift=lift
        )
        equations: Any = plain._recipe.equations
        functions = dataclasses.replace(equations.functions, events=events)
        return plain._but(equations=dataclasses.replace(equations, functions=functions))

    @staticmethod
    def from_system(system: Any, *, dt: float | None = None, nw: int = 0) -> Plant:
        """From python-control or `scipy.signal`, in its own time base; `dt` serves if it has none.

        The last `nw` inputs are disturbances. A transfer function has no meaningful state, so costs
        on the state and starts other than zero are refused for it.
        """
        dt = _sample_time(foreign.time_base(system, dt))
        if hasattr(system, "A"):
            return Plant.linear(system.A, system.B, system.C, system.D, dt=dt, nw=nw)
        if hasattr(system, "updfcn"):
            return Plant(**foreign.equations(system, nw), dt=dt, nw=nw)
        A, B, C, D = foreign.realised(system)
        equations = _linear(A, B, C, D, inputs.count(nw, "nw", 0))
        return Plant._of(_Recipe(dataclasses.replace(equations, opaque=True), not dt, dt))

    @staticmethod
    def _of(recipe: _Recipe) -> Plant:
        plant = object.__new__(Plant)
        object.__setattr__(plant, "_recipe", recipe)
        return plant

    def __setattr__(self, name: str, value: Any) -> None:
        raise AttributeError(
            "A Plant is immutable. Make a variant, as with plant.with_params(...)."
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return Plant._of, (self._recipe,)

    @property
    def dt(self) -> float:
        return self._recipe.dt

    @property
    def nx(self) -> int:
        """The number of states, with those that variants have added."""
        rate_limited = any(isinstance(v, sampling.RateLimit) for v in self._recipe.variants)
        built = self.dt or not rate_limited
        return self.split_delay()[0].model.state_count if built else self._recipe.equations.nx

    @property
    def nu(self) -> int:
        return self._recipe.equations.nu

    @property
    def nw(self) -> int:
        return self._recipe.equations.nw

    @property
    def params(self) -> Any:
        return jax.tree.map(lambda leaf: leaf, getattr(self._recipe.equations, "params", None))

    @property
    def name(self) -> str | None:
        return self._recipe.name

    @property
    def is_linear(self) -> bool:
        """Whether it came from `Plant.linear`, with only delays and filters added."""
        return isinstance(self._recipe.equations, LinearEquations) and all(
            isinstance(variant, sampling.Delay | sampling.Filter)
            for variant in self._recipe.variants
        )

    @cached_property
    def model(self) -> Model:
        recipe = self._recipe
        if recipe.continuous:
            return sampling.sampled(recipe.equations, recipe.variants, recipe.dt, recipe.substeps)
        return sampling.wrapped(recipe.equations, recipe.variants, recipe.dt)

    def sampled(self, dt: float, *, substeps: int = 1) -> Plant:
        """Under a zero-order hold: exact if linear, else by `substeps` steps of RK4 a sample."""
        if self.dt:
            raise ValueError(
                f"This plant is already discrete, with dt={self.dt:g}. Only a continuous one can "
                "be sampled: if its equations give dx/dt, make it with dt=0."
            )
        if self._recipe.equations.events:
            raise ValueError("A plant with events cannot be sampled. Use it as it is, with dt=0.")
        dt = inputs.number(dt, "dt", positive=True)
        return self._but(dt=dt, substeps=inputs.count(substeps, "substeps", 1))

    def named(self, name: str) -> Plant:
        """With a name for tables and plots, by which requirements can choose it. Variants keep it."""
        inputs.text(name, "name")
        return self._but(name=name)

    def with_input_disturbance(self) -> Plant:
        """With one more disturbance for each input, which adds to it after any delay, lag or limit."""
        return self._but(equations=self._recipe.equations.loaded())

    def with_params(self, params: Any) -> Plant:
        """The same equations and variants with other parameters, which replace all the old ones."""
        equations = self._recipe.equations
        if not isinstance(equations, Equations):
            raise ValueError("A linear plant has no params. Call Plant.linear with other matrices.")
        return self._but(
            equations=dataclasses.replace(equations, params=inputs.tree(params, "params"))
        )

    def with_delay(self, seconds: float) -> Plant:
        """The input arrives this much later. A fraction of a sample needs continuous equations."""
        return self._with(sampling.Delay(inputs.number(seconds, "The delay")))

    def with_input_filter(self, omega: float, damping: float) -> Plant:
        """Each input passes through ω² / (s² + 2 ζ ω s + ω²), for ω in rad/s and damping ζ."""
        omega = inputs.number(omega, "omega", positive=True)
        return self._with(sampling.Filter(omega, inputs.number(damping, "damping")))

    def with_saturation(self, limits: tuple[ArrayLike | None, ArrayLike | None]) -> Plant:
        """Each input is clipped to `(low, high)`: numbers, or arrays with an entry an input."""
        low, high = (
            inputs.vector(limit, "limits", self.nu, "input", infinite=True)
            for limit in inputs.limits(limits, "limits")
        )
        inputs.require_ordered(low, high, "limits")
        return self._with(sampling.Saturation(low, high))

    def with_rate_limit(self, rate: ArrayLike) -> Plant:
        """Each input changes by at most `rate` a second, starting from zero."""
        rates = inputs.vector(rate, "rate", self.nu, "input", infinite=True)
        if np.any(rates <= 0):
            raise ValueError(f"rate is {rates}, but it must be above 0: it limits both directions.")
        return self._with(sampling.RateLimit(rates))

    def split_delay(self) -> tuple[Plant, float]:
        """A continuous plant without its delay, and the delay. A discrete one keeps its own, as states."""
        delays = [v for v in self._recipe.variants if isinstance(v, sampling.Delay) and not self.dt]
        others = tuple(v for v in self._recipe.variants if not isinstance(v, sampling.Delay))
        return self._but(variants=others) if delays else self, sum(
            delay.seconds for delay in delays
        )

    def _with(self, variant: sampling.Variant) -> Plant:
        return self._but(variants=(*self._recipe.variants, variant))

    def _but(self, **changes: Any) -> Plant:
        recipe = dataclasses.replace(self._recipe, **changes)
        for variant in recipe.variants:
            if isinstance(variant, sampling.Delay) and recipe.dt:
                _check_delay(variant.seconds, recipe)
        return Plant._of(recipe)

    def __repr__(self) -> str:
        recipe = self._recipe
        kind = (
            "linear"
            if isinstance(recipe.equations, LinearEquations)
            else recipe.equations.functions.f
        )
        parts = [str(kind), f"dt={self.dt:g}", f"nx={self.nx}", f"nu={self.nu}"]
        parts += [f"name={recipe.name!r}"] * (recipe.name is not None)
        return f"Plant({', '.join([*parts, *map(repr, recipe.variants)])})"


def _sample_time(dt: Any) -> float:
    if dt is None or dt is True:
        raise ValueError(f"dt is {dt}. Give the sample time in seconds, or 0 for continuous time.")
    return inputs.number(dt, "dt")


def _check_delay(seconds: float, recipe: _Recipe) -> None:
    dt = recipe.dt
    whole, fraction = inputs.samples(seconds, dt, "The delay")
    said = f"The delay of {seconds:g} s is {whole + fraction:.10g} samples of {dt:g} s"
    if whole > MOST_DELAY_STEPS:
        raise ValueError(f"{said}; the limit is {MOST_DELAY_STEPS:,}. Delays are in seconds.")
    if fraction and not recipe.continuous:
        raise ValueError(
            f"{said}, and a discrete plant says nothing about the time between samples. Try "
            f"{whole * dt:g} or {(whole + 1) * dt:g}, or describe the plant with dt=0 and sample it."
        )


def _linear(A: Any, B: Any, C: Any, D: Any, nw: int) -> LinearEquations:
    A, B = inputs.dynamics(A, B)
    nx = len(A)
    if B.shape[1] <= nw:
        raise ValueError(
            f"B has shape {B.shape}, but it needs a column for an input as well as nw={nw}."
        )
    if C is not None:
        C = np.atleast_2d(inputs.array(C, "C"))
        if C.shape[1:] != (nx,) or not C.size:
            raise ValueError(
                f"C has shape {C.shape}, but it needs a row for each output and "
                f"{counted(nx, 'column')}, as A has.{' Try its transpose.' * (len(C) == nx)}"
            )
    nu, ny = B.shape[1] - nw, nx if C is None else len(C)
    D = np.atleast_2d(inputs.array(0 if D is None else D, "D"))
    if D.shape != (ny, nu + nw) and (D.size > 1 or D.any()):
        raise ValueError(f"D has shape {D.shape}, but C and B give it shape {(ny, nu + nw)}.")
    if D[:, :nu].any():
        raise ValueError(
            "D passes the input straight to the output, so u = policy(y) would be an algebraic "
            "loop. Model the sensor's lag or a sample of delay as states, and set D to 0."
        )
    output = None if C is None else Sparse(C), Sparse(D[:, nu:]) if D.any() else None
    return LinearEquations(Sparse(A), Sparse(B), *output, nu, nw, nx, ny, nominal_size=nx)
