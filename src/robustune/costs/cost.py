"""What a cost sees, and costs written by users."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from jax import Array

from robustune.describing import inputs
from robustune.describing.leaves import pytree
from robustune.describing.snapshot import snapshot


class Step(NamedTuple):
    """The `s` of `cost(s)`."""

    t: Array  #: seconds
    k: Array  #: the step's number, from 0
    x: Array  #: the nominal state
    y: Array  #: the output
    u: Array  #: the commanded input
    r: Array  #: the reference
    w: Array  #: the disturbance
    x_next: Array  #: the nominal state after this step
    memory: Any  #: the policy's
    params: Any  #: the policy's

    @property
    def end(self) -> End:
        return End(*(getattr(self, field) for field in End._fields))


class End(NamedTuple):
    """The `s` of a terminal cost, which follows the last input."""

    t: Array
    k: Array
    x: Array
    y: Array
    r: Array
    w: Array
    memory: Any
    params: Any


class Weights(NamedTuple):
    """Of a cost that is x'Qx + u'Ru + 2x'Nu + y' on_y y."""

    Q: np.ndarray
    R: np.ndarray
    N: np.ndarray
    on_y: np.ndarray


@dataclass(frozen=True)
class Terms:
    """A cost as the closed loop runs it: pytrees, each a function of `s`, to be added."""

    parts: tuple[Any, ...]
    never_negative: bool = False
    goal: np.ndarray | None = None  # the state that it draws towards
    reads_state: Any = False
    weights: Weights | None = None


class Cost:
    """A cost of one step. Costs, and functions of `s`, add with `+`; costs scale with `*`."""

    def terms(self, s: Step | End, name: str, plant: str) -> Terms:
        """Checked against the shapes in `s`."""
        raise NotImplementedError

    def __add__(self, other: Cost | Callable[[Any], Any]) -> Cost:
        both = self, as_cost(other, "What is added to a cost")
        return Sum(
            tuple(x for cost in both for x in (cost.costs if isinstance(cost, Sum) else [cost]))
        )

    def __radd__(self, other: Any) -> Cost:
        return self if isinstance(other, int) and other == 0 else self + other  # as `sum` begins

    def __mul__(self, factor: float) -> Cost:
        return Scaled(inputs.number(factor, "A cost's factor"), self)

    __rmul__ = __mul__


@dataclass(frozen=True)
class Scaled(Cost):
    factor: float
    cost: Cost

    def terms(self, s: Step | End, name: str, plant: str) -> Terms:
        terms = self.cost.terms(s, name, plant)
        parts = tuple(_ScaledPart(np.float64(self.factor), part) for part in terms.parts)
        weights = terms.weights and Weights(*(self.factor * M for M in terms.weights))
        return replace(terms, parts=parts, weights=weights)

    def __repr__(self) -> str:
        return f"{self.factor:g} * ({self.cost!r})"


@pytree
class _ScaledPart:
    factor: Any
    part: Any

    def __call__(self, s: Step | End) -> Array:
        return self.factor * self.part(s)


@dataclass(frozen=True)
class Sum(Cost):
    costs: tuple[Cost, ...]

    def terms(self, s: Step | End, name: str, plant: str) -> Terms:
        each = [cost.terms(s, name, plant) for cost in self.costs]
        weights = [terms.weights for terms in each if terms.weights]
        return Terms(
            tuple(part for terms in each for part in terms.parts),
            all(terms.never_negative for terms in each),
            next((terms.goal for terms in each if terms.goal is not None), None),
            any(terms.reads_state for terms in each),
            Weights(*map(np.add.reduce, zip(*weights, strict=True)))
            if len(weights) == len(each)
            else None,
        )

    def __repr__(self) -> str:
        return " + ".join(map(repr, self.costs))


@dataclass(frozen=True, eq=False)
class Function(Cost):
    """`fn(s, params)`, or `fn(s)` if there are no `params`. It returns one number.

    The parameters are data, so costs that differ only in them share their compiled code.
    """

    fn: Callable[..., Any]
    params: Any = None

    def __post_init__(self) -> None:
        if not callable(self.fn):
            raise TypeError(f"fn must be a function fn(s, params), but it is {self.fn!r}.")
        object.__setattr__(self, "params", inputs.tree(self.params, "params"))

    def terms(self, s: Step | End, name: str, plant: str) -> Terms:
        args = {"s": s} if self.params is None else {"s": s, "params": self.params}
        traced = snapshot(self.fn, f"{name} (on {plant})", args, (), "one number: sum its terms")
        reads_state = any(
            traced.reads(i) for i, field in enumerate(s._fields) if field.startswith("x")
        )
        return Terms((_Traced(traced, self.params),), reads_state=reads_state)


@pytree
class _Traced:
    fn: Any
    params: Any

    def __call__(self, s: Step | End) -> Array:
        return self.fn(s, self.params)


def as_cost(cost: Any, name: str) -> Cost:
    if isinstance(cost, Cost):
        return cost
    if callable(cost):
        return Function(cost)
    raise TypeError(
        f"{name} must be a cost, such as costs.Quadratic(Q, R), or a function of s, but it is a "
        f"{type(cost).__name__}."
    )
