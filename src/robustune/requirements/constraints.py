"""Limits on trajectories, at every step or at the end (§3.4)."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from robustune.describing import inputs
from robustune.requirements.response import Between

__all__ = ["Constraint", "Path", "Terminal"]


@dataclass(frozen=True, eq=False, repr=False)
class Constraint(Between):
    """`low ≤ fn(s) ≤ high`, or `fn(s) = equals`, where `fn` gives a number or a vector.

    With a `penalty` it is not enforced: that multiple of the squared excess adds to the cost.
    """

    fn: Callable[[Any], Any]
    _: KW_ONLY
    low: Any = None
    high: Any = None
    equals: Any = None
    penalty: float | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        kind = type(self).__name__
        if not callable(self.fn):
            raise TypeError(
                f"{kind} needs a function, such as lambda s: s.x[0], but got {self.fn!r}."
            )
        if (self.equals is None) == (self.low is None and self.high is None):
            raise ValueError(f"{kind} needs either `equals`, or one or both of `low` and `high`.")
        if not self.hard:
            raise ValueError(f"A {kind} constraint is hard. For a soft one, give it a `penalty`.")
        if self.equals is not None:
            self._set("equals", inputs.array(self.equals, "equals"))
        for field, blank in (("low", -math.inf), ("high", math.inf)):
            side = getattr(self, field) if self.equals is None else self.equals
            side = inputs.array(inputs.filled(side, blank), field, infinite=True)
            self._set(field, side.reshape(-1) if side.size > 1 else side.reshape(()))
        if len({self.low.size, self.high.size} - {1}) > 1:
            raise ValueError(f"low has {self.low.size} numbers, but high has {self.high.size}.")
        inputs.require_ordered(self.low, self.high, kind)
        if self.penalty is not None:
            self._set("penalty", inputs.number(self.penalty, "penalty", positive=True))
            if self.scenarios is not None:
                raise ValueError("A penalty is part of the cost, so it cannot choose `scenarios`.")

    @property
    def signal(self) -> Callable[[Any], Any]:
        return self.fn

    @property
    def title(self) -> str:  # type: ignore[override]
        low, high = (" ".join(f"{x:g}" for x in side.ravel()[:4]) for side in (self.low, self.high))
        return f"{type(self).__name__} {f'at {low}' if self.equals is not None else f'from {low} to {high}'}"

    @property
    def tolerance(self) -> float:
        sides = np.append(self.low, self.high)
        return 1e-8 * (abs(sides[np.isfinite(sides)]).max(initial=0) or 1)

    @property
    def is_equality(self) -> bool:
        return bool(np.any(self.low == self.high))

    def charge(self, s: Any) -> Array:
        """The penalty of one step."""
        v = jnp.ravel(jnp.asarray(self.fn(s)))
        if {self.low.size, self.high.size} - {1, len(v)}:
            raise ValueError(f"{self!r} has limits that do not fit its {len(v)} values.")
        excess = jnp.where(
            v > self.high, v - self.high, jnp.where(v <= self.low, v - self.low, 0.0)
        )
        return (self.penalty or 0) * (excess @ excess)


@dataclass(frozen=True, eq=False, repr=False)
class Path(Constraint):
    """At every step, and at the last state too unless `fn` reads `s.u` or `s.x_next`."""


@dataclass(frozen=True, eq=False, repr=False)
class Terminal(Constraint):
    """At the last state, where `s` has no `u` or `x_next`."""

    terminal = True
