"""Guards, jumps and phases of a continuous plant (§17)."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from robustune.describing import inputs
from robustune.describing.inputs import counted
from robustune.describing.leaves import pytree, static
from robustune.describing.snapshot import snapshot

Function = Callable[..., Any]


@dataclass(frozen=True, eq=False)
class Event:
    """It happens when `guard` falls through zero. Each function takes `(t, x, u, params)`, as `f` does.

    Args:
        guard: One number, above zero until the event.
        jump: The state just after it. By default the state does not jump.
        cost: What it adds to the cost.
        during: The phase in which it can happen. By default, any.
        to: The phase that it leads to. By default the phase stays.
        smoothing: In the guard's units. A miss by g then has the share exp(-g / smoothing) of the
            event's effect, which gives it a gradient.
    """

    guard: Function
    jump: Function | None = None
    _: KW_ONLY
    cost: Function | None = None
    during: str | None = None
    to: str | None = None
    smoothing: float = 0.0

    def __post_init__(self) -> None:
        for name in ("guard", "jump", "cost"):
            fn = getattr(self, name)
            if not callable(fn) and (fn is not None or name == "guard"):
                raise TypeError(
                    f"{name} must be a function of (t, x, u, params), but it is {fn!r}."
                )
        for name in ("during", "to"):
            if not isinstance(phase := getattr(self, name), Hashable):
                raise TypeError(
                    f"{name} is {phase!r}, but it must be one phase. Give each an Event."
                )
        object.__setattr__(self, "smoothing", inputs.number(self.smoothing, "smoothing"))

    def mapped(self, change: Callable[[Function], Function]) -> Event:
        jump, cost = (fn and change(fn) for fn in (self.jump, self.cost))
        return replace(self, guard=change(self.guard), jump=jump, cost=cost)

    def traced(self, name: str, args: dict[str, Any], meaning: str) -> Traced:
        return Traced(
            snapshot(numerical(self.guard), f"{name}.guard", args, (), "one number"),
            self.jump and snapshot(self.jump, f"{name}.jump", args, args["x"].shape, meaning),
            self.cost and snapshot(self.cost, f"{name}.cost", args, (), "one number"),
            self.smoothing,
            self.to is not None,
        )


def numerical(guard: Function) -> Function:
    """A condition would rise to 1 just when its author means it to fall."""

    def checked(*args: Any) -> Any:
        if (value := guard(*args)) is not None and jnp.asarray(value).dtype == bool:
            raise ValueError(
                "it gives True or False, but a guard is a number that falls through zero. For "
                "x[0] < 0.5, write x[0] - 0.5"
            )
        return value

    return checked


@pytree
class Traced:
    guard: Any
    jump: Any
    cost: Any
    smoothing: float = static()
    changes_phase: bool = static()


def listed(events: Event | Iterable[Event], phases: Sequence[str]) -> tuple[Event, ...]:
    given = tuple(events) if isinstance(events, Iterable) else (events,)
    if not given:
        raise ValueError("events is empty. For a plant with none, use Plant(f, dt=0, ...).")
    for i, event in enumerate(given):
        if not isinstance(event, Event):
            raise TypeError(
                f"events[{i}] is a {type(event).__name__}, but it must be an Event(guard, jump)."
            )
        for phase in {event.during, event.to} - {None, *phases}:
            known = f"only {list(phases)}" if phases else "none: give f as {name: function, ...}"
            raise ValueError(f"events[{i}] names the phase {phase!r}, but the plant has {known}.")
    return given


@dataclass(frozen=True)
class Phases:
    """Functions of `nx` states, as functions of those and then the phase's number."""

    rates: Mapping[str, Function]
    nx: int

    def f(self, events: Sequence[Event]) -> Function:
        def rates(name: str, *args: Any) -> Array:
            return self._state(self.rates[name](*args), f"The phase {name!r}")

        def blended(name: str, *args: Any) -> Array:
            own = total = rates(name, *args)
            for event in events:
                if event.smoothing and event.to is not None and event.during in (None, name):
                    share = jnp.exp(-abs(jnp.reshape(event.guard(*args), ())) / event.smoothing)
                    total += share * (rates(event.to, *args) - own)
            return total

        def phased(t: Array, x: Array, u: Array, params: Any) -> Array:
            branches = [functools.partial(blended, name) for name in self.rates]
            return jnp.append(lax.switch(_number(x), branches, t, x[:-1], u, params), 0.0)

        return phased

    def event(self, event: Event) -> Event:
        own = event.mapped(lambda fn: lambda t, x, u, params: fn(t, x[:-1], u, params))
        names = list(self.rates)

        def guard(t: Array, x: Array, u: Array, params: Any) -> Array:
            value = numerical(own.guard)(t, x, u, params)
            if event.during is None:
                return value
            return jnp.where(_number(x) == names.index(event.during), value, 1.0)

        def jump(t: Array, x: Array, u: Array, params: Any) -> Array:
            state = self._state(own.jump(t, x, u, params), "A jump") if own.jump else x[:-1]
            return jnp.append(state, x[-1] if event.to is None else names.index(event.to))

        return replace(own, guard=guard, jump=jump)

    def lift(self, start: Array) -> Array:
        """In the first phase, unless the start says which. One that it lacks gives NaN."""
        if len(start) not in (self.nx, self.nx + 1):
            raise ValueError(
                f"the start has {counted(len(start), 'number')}, but the plant has "
                f"{counted(self.nx, 'state')}, which the phase's number may follow"
            )
        if len(start) == self.nx:
            return jnp.append(start, 0.0)
        return jnp.where((start[-1] == jnp.arange(len(self.rates))).any(), start, jnp.nan)

    def _state(self, value: Any, name: str) -> Array:
        state = jnp.asarray(value, float)
        if state.size != self.nx:
            raise ValueError(f"{name} returns shape {state.shape}, but nx={self.nx}")
        return state.reshape(-1)


def _number(x: Array) -> Array:
    return lax.stop_gradient(x[-1] + 0.5).astype(int)
