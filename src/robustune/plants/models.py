"""The equations of a plant, in the form that the closed loop runs."""

from __future__ import annotations

import dataclasses
import functools
import inspect
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from robustune.describing.inputs import counted
from robustune.describing.leaves import Sparse, pytree, static
from robustune.describing.snapshot import shaped, snapshot
from robustune.plants.events import Event

State = Any  # a pytree of arrays


class Matrices(NamedTuple):
    """z' = A z + B u + G w, y = C z + H w and x = nominal z."""

    A: np.ndarray
    B: np.ndarray
    C: np.ndarray
    G: np.ndarray
    H: np.ndarray
    nominal: np.ndarray

    def behind(self, actuator: np.ndarray) -> Matrices:
        """Each input first passes through a system [[A, B], [C, D]] of one input and output."""
        n, added = len(self.A), len(actuator) - 1
        A, B, C, D = (
            np.kron(M, np.eye(self.B.shape[1]))
            for rows in np.vsplit(actuator, [added])
            for M in np.hsplit(rows, [added])
        )
        wider, taller = ((0, 0), (0, len(A))), ((0, len(A)), (0, 0))
        joined = np.block([[self.A, self.B @ C], [np.zeros((len(A), n)), A]])
        return Matrices(
            joined,
            np.vstack([self.B @ D, B]),
            np.pad(self.C, wider),
            np.pad(self.G, taller),
            self.H,
            np.pad(self.nominal, wider),
        )


class Model:
    """`step` gives the next state or, in continuous time, its rate of change."""

    def step(self, k: Array, t: Array, z: State, u: Array, w: Array) -> State:
        raise NotImplementedError

    def observe(self, t: Array, z: State, w: Array) -> Array:
        """What the policy sees."""
        raise NotImplementedError

    def nominal(self, z: State) -> Array:
        """What the cost sees."""
        raise NotImplementedError

    def lift(self, start: Array) -> State:
        raise NotImplementedError

    def realigned(self, z: State) -> State:
        """The state after step 0, arranged as step 0 expects it."""
        return z

    def timeless(self, t: Array, z: State, u: Array, w: Array) -> State:
        """A step that can be taken again and again, with no count of the steps."""
        return self.realigned(self.step(jnp.int64(0), t, z, u, w))

    def matrices(self) -> Matrices:
        """Of a linear model, over all its states."""
        raise NotImplementedError

    def near_rest(self, unsaturated: Array) -> Model:
        """With the same equilibria and poles but no rate limits; and no saturation if so asked."""
        return self

    def with_functions(self, functions: Snapshots | None) -> Model:
        """With its user's functions replaced by what its core's `traced` made of them."""
        return self

    @property
    def core(self) -> Equations | LinearEquations:
        """The equations inside all wrappers."""
        raise NotImplementedError

    @property
    def state_count(self) -> int:
        return self.core.nx

    def require_meaningful_state(self, name: str, use: str, used: Any) -> None:
        if used and getattr(self.core, "opaque", False):
            raise ValueError(
                f"{use} the state of {name}, but a transfer function's state has no meaning. Use "
                "costs.Tracking on its output and start from zero, or give the plant in state space."
            )


class ByIdentity:
    """A function that equals only itself, whatever its class says, so that it can be a static field.

    Those made in the same way from equal `sources` are equal too, and so are traced once.
    """

    def __init__(self, fn: Callable[..., Any], *sources: Hashable) -> None:
        self.fn, self._sources = fn, sources

    @property
    def _key(self) -> Hashable:
        return self._sources or (self.fn if inspect.ismethod(self.fn) else id(self.fn))

    def __call__(self, *args: Any) -> Any:
        return self.fn(*args)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ByIdentity) and other._key == self._key

    def __hash__(self) -> int:
        return hash(self._key)

    def __repr__(self) -> str:
        return getattr(self.fn, "__name__", type(self.fn).__name__)


@pytree
class Functions:
    """A user's functions, before they are traced."""

    f: Callable[..., Any] = static()
    observe: Callable[..., Any] | None = static()
    nominal: Callable[..., Any] | None = static()
    lift: Callable[..., Any] | None = static()
    events: tuple[Event, ...] = static(default=())


@pytree
class Snapshots:
    f: Any
    observe: Any
    nominal: Any
    lift: Any
    events: tuple[Any, ...] = ()


@pytree
class Equations(Model):
    functions: Any
    params: Any
    nx: int = static()
    nu: int = static()
    nw: int = static()

    def step(self, k: Array, t: Array, z: Array, u: Array, w: Array) -> Array:
        return self.functions.f(t, z, jnp.concatenate([u, w]) if self.nw else u, self.params)

    def observe(self, t: Array, z: Array, w: Array) -> Array:
        observe = self.functions.observe
        return z if observe is None else observe(t, z, w, self.params)

    def nominal(self, z: Array) -> Array:
        return z if self.functions.nominal is None else self.functions.nominal(z)

    def lift(self, start: Array) -> Array:
        return start if self.functions.lift is None else self.functions.lift(start)

    def with_functions(self, functions: Snapshots | None) -> Model:
        return dataclasses.replace(self, functions=functions)

    def loaded(self) -> Equations:
        """With disturbances that add to the inputs."""
        given, nu, nw = self.functions, self.nu, self.nw

        def with_load(fn: Callable[..., Any]) -> Callable[..., Any]:
            @functools.wraps(fn)
            def f(t: Array, x: Array, u: Array, params: Any) -> Array:
                return fn(t, x, jnp.append(u[:nu] + u[nu + nw :], u[nu : nu + nw]), params)

            return f

        def observe(t: Array, x: Array, w: Array, params: Any) -> Array:
            return given.observe(t, x, w[:nw], params)

        functions = dataclasses.replace(
            given,
            f=ByIdentity(with_load(given.f.fn), given.f, nu, nw),
            observe=given.observe and ByIdentity(observe, given.observe, nw),
            events=tuple(event.mapped(with_load) for event in given.events),
        )
        return dataclasses.replace(self, functions=functions, nw=nw + nu)

    def traced(self, name: str, start_size: int | None) -> Snapshots:
        given, t, x = self.functions, shaped(), shaped(self.nx)
        state = f"{counted(self.nx, 'number')}, one for each state (nx={self.nx})"
        inputs = {"t": t, "x": x, "u": shaped(self.nu + self.nw), "params": self.params}
        f = snapshot(given.f, f"{name}.f", inputs, (self.nx,), state)
        sensed = {"t": t, "x": x, "w": shaped(self.nw), "params": self.params}
        observe = given.observe and snapshot(
            given.observe, f"{name}.observe", sensed, None, "a vector"
        )
        nominal = given.nominal and snapshot(
            given.nominal, f"{name}.nominal", {"x": x}, None, "a vector"
        )
        if given.lift is None:
            _require_start(name, start_size, self.nx)
        start = {"x0": shaped(start_size or (nominal.size if nominal else self.nx))}
        lift = given.lift and snapshot(given.lift, f"{name}.lift", start, (self.nx,), state)
        events = (
            e.traced(f"{name}.events[{i}]", inputs, state) for i, e in enumerate(given.events)
        )
        return Snapshots(f, observe, nominal, lift, tuple(events))

    @property
    def events(self) -> tuple[Any, ...]:
        return self.functions.events

    @property
    def core(self) -> Equations:
        return self

    @property
    def ny(self) -> int:
        return self.functions.observe.size if self.functions.observe else self.nx

    @property
    def nominal_size(self) -> int:
        return self.functions.nominal.size if self.functions.nominal else self.nx

    @property
    def start_size(self) -> int:
        return self.nominal_size if self.functions.lift else self.nx

    @property
    def reads_time(self) -> bool:
        return any(fn.reads(0) for fn in (self.functions.f, self.functions.observe) if fn)


@pytree
class LinearEquations(Model):
    """`B` acts on `(u, w)` and `D` on `w`. States past the first `nominal_size` are hidden."""

    A: Any
    B: Any
    C: Any  # None if the policy sees the nominal state
    D: Any  # None if zero
    nu: int = static()
    nw: int = static()
    nx: int = static()
    ny: int = static()
    nominal_size: int = static()
    opaque: bool = static(default=False)  # from a transfer function, so its state means nothing

    reads_time, events = False, ()

    def step(self, k: Array, t: Array, z: Array, u: Array, w: Array) -> Array:
        return self.A @ z + self.B @ (jnp.concatenate([u, w]) if self.nw else u)

    def observe(self, t: Array, z: Array, w: Array) -> Array:
        y = self.nominal(z) if self.C is None else self.C @ self.nominal(z)
        return y if self.D is None else y + self.D @ w

    def nominal(self, z: Array) -> Array:
        return z if self.nx == self.nominal_size else z[: self.nominal_size]

    def lift(self, start: Array) -> Array:
        if self.opaque:
            return jnp.zeros(self.nx)
        hidden = self.nx - self.nominal_size
        return jnp.concatenate([start, np.zeros(hidden)]) if hidden else start

    def loaded(self) -> LinearEquations:
        B = Sparse(np.hstack([self.B.value, self.B.value[:, : self.nu]]))
        D = self.D and Sparse(np.pad(self.D.value, ((0, 0), (0, self.nu))))
        return dataclasses.replace(self, B=B, D=D, nw=self.nw + self.nu)

    def traced(self, name: str, start_size: int | None) -> None:
        _require_start(name, None if self.opaque else start_size, self.nominal_size)

    def matrices(self) -> Matrices:
        nominal, (B, G) = np.eye(self.nominal_size, self.nx), np.hsplit(self.B.value, [self.nu])
        C = nominal if self.C is None else self.C.value @ nominal
        H = np.zeros((self.ny, self.nw)) if self.D is None else self.D.value
        return Matrices(self.A.value, B, C, G, H, nominal)

    def with_matrices(self, A: np.ndarray, B: np.ndarray) -> LinearEquations:
        return dataclasses.replace(self, A=Sparse(A), B=Sparse(B), nx=len(A))

    @property
    def core(self) -> LinearEquations:
        return self

    @property
    def start_size(self) -> int:
        return self.nominal_size


def _require_start(name: str, given: int | None, needed: int) -> None:
    if given not in (None, needed):
        raise ValueError(
            f"The start has {counted(given or 0, 'number')}, but {name} has "
            f"{counted(needed, 'state')}. Give one number for each state (in `starts`, one row for "
            "each start), or give the plant a `lift` that maps the start to its own state."
        )


@pytree
class Wrapper(Model):
    """A model around another. One that adds states holds them as `(inner state, own)`."""

    inner: Model

    @property
    def added(self) -> int:
        """Rows of added states, each with an entry an input."""
        return 0

    def _inner(self, z: State) -> State:
        return z[0] if self.added else z

    def observe(self, t: Array, z: State, w: Array) -> Array:
        return self.inner.observe(t, self._inner(z), w)

    def nominal(self, z: State) -> Array:
        return self.inner.nominal(self._inner(z))

    def lift(self, start: Array) -> State:
        inner = self.inner.lift(start)
        return (inner, jnp.zeros((self.added, self.core.nu))) if self.added else inner

    def realigned(self, z: State) -> State:
        inner = self.inner.realigned(self._inner(z))
        return (inner, z[1]) if self.added else inner

    def near_rest(self, unsaturated: Array) -> Model:
        return dataclasses.replace(self, inner=self.inner.near_rest(unsaturated))

    def with_functions(self, functions: Snapshots | None) -> Model:
        return dataclasses.replace(self, inner=self.inner.with_functions(functions))

    @property
    def core(self) -> Equations | LinearEquations:
        return self.inner.core

    @property
    def state_count(self) -> int:
        return self.inner.state_count + self.added * self.core.nu


@pytree
class RungeKutta(Wrapper):
    """The classical fourth-order method, with the inputs held."""

    dt: float = static()
    substeps: int = static()

    def step(self, k: Array, t: Array, z: Array, u: Array, w: Array) -> Array:
        return self.flow(k, t, z, u, w, self.dt)

    def flow(self, k: Array, t: Array, x: Array, u: Array, w: Array, span: Any) -> Array:
        h = span / self.substeps

        def substep(i: Any, x: Array) -> Array:
            return runge_kutta(lambda now, x: self.inner.step(k, now, x, u, w), t + i * h, x, h)

        return substep(0, x) if self.substeps == 1 else lax.fori_loop(0, self.substeps, substep, x)


def runge_kutta(rate: Callable[[Any, Array], Array], t: Any, x: Array, h: Any) -> Array:
    k1 = rate(t, x)
    k2 = rate(t + h / 2, x + h / 2 * k1)
    k3 = rate(t + h / 2, x + h / 2 * k2)
    k4 = rate(t + h, x + h * k3)
    return x + h / 6 * (k1 + 2 * (k2 + k3) + k4)
