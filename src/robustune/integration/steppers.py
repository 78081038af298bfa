"""One step of an ordinary differential equation, with an estimate of its error."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from robustune.integration import tableau

Rates = Callable[[Array, Array], Array]


class Stepped(NamedTuple):
    y: Array
    error: Callable[[Array], Array]  # its squared length, given each entry's unit
    is_stiff: Callable[[], Any]  # whether stability, not accuracy, keeps the step this short


class Stepper(Protocol):
    def __call__(self, rates: Rates, t: Array, y: Array, h: Array, size: int) -> Stepped:
        """Only the first `size` entries of y feed back."""

    def root(self, error: Array) -> Array:
        """How the step's length scales with a squared error. Square roots cost less than a power."""


@dataclass(frozen=True)
class DormandPrince:
    """The explicit method of order 8, with error estimates of orders 5 and 3 (Hairer's DOP853)."""

    def __call__(self, rates: Rates, t: Array, y: Array, h: Array, size: int) -> Stepped:
        def mixed(weights: Sequence[float]) -> Array:
            first, *rest = (w * k for w, k in zip(weights, slopes, strict=True) if w)
            return sum(rest, first)

        def error(units: Array) -> Array:
            fifth, third = (jnp.sum((mixed(E) / units) ** 2) for E in tableau.ERRORS)
            return (h * fifth) ** 2 / (fifth + 0.01 * third + 1e-300)

        def is_stiff() -> Array:
            """The last stage is at the step's end, so their differences show the fastest rate."""
            dk, dy = (rates(t + h, end) - slopes[-1])[:size], (end - stage)[:size]
            return h**2 * (dk @ dk) > 9 * (dy @ dy)

        slopes = [rates(t, y)]
        for row in tableau.STAGES[:-1]:
            stage = y + h * mixed(row)
            slopes.append(rates(t + math.fsum(row) * h, stage))
        end = y + h * mixed(tableau.STAGES[-1])
        return Stepped(end, error, is_stiff)

    def root(self, error: Array) -> Array:
        return jnp.sqrt(jnp.sqrt(jnp.sqrt(jnp.sqrt(error))))


@dataclass(frozen=True)
class Rosenbrock:
    """The L-stable, linearly implicit method of order 4 with an estimate of order 3 (Hairer's RODAS).

    Each stage solves (I / gamma - h J) k = h f + d h² f_t + Σ c k, for the Jacobian J at the start.
    """

    def __call__(self, rates: Rates, t: Array, y: Array, h: Array, size: int) -> Stepped:
        f_t, J = jax.jacfwd(rates, (0, 1))(t, y)
        inverse, ks = jnp.linalg.inv(np.eye(len(y)) / tableau.GAMMA - h * J), list[Array]()
        for node, d, a, c in tableau.IMPLICIT_STAGES:
            stage = sum(map(operator.mul, a, ks), y)
            pushed = h * (rates(t + node * h, stage) + d * h * f_t)
            ks.append(inverse @ sum(map(operator.mul, c, ks), pushed))
        return Stepped(stage + ks[-1], lambda units: jnp.sum((ks[-1] / units) ** 2), lambda: False)

    def root(self, error: Array) -> Array:
        return jnp.sqrt(jnp.sqrt(jnp.sqrt(error)))
