"""One step of an ordinary differential equation, with an estimate of its error."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import jax.numpy as jnp
from jax import Array

from robustune.describing import extras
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
class Diffrax:
    """Kværnø's L-stable implicit pair of orders 5 and 4."""

    def __call__(self, rates: Rates, t: Array, y: Array, h: Array, size: int) -> Stepped:
        diffrax: Any = extras.require("diffrax", "stiff")
        newton = diffrax.VeryChord(rtol=1e-10, atol=1e-13)
        solver = diffrax.Kvaerno5(root_finder=newton, scan_kind="bounded")
        # In units of the step, which may be zero and has a derivative of its own.
        term = diffrax.ODETerm(lambda s, y, _: h * rates(t + s * h, y))
        ends = jnp.zeros(()), jnp.ones(())
        state = solver.init(term, *ends, y, None)
        following, error, _, _, result = solver.step(term, *ends, y, None, state, False)
        error = jnp.where(result == diffrax.RESULTS.successful, error, jnp.inf)
        return Stepped(following, lambda units: jnp.sum((error / units) ** 2), lambda: False)

    def root(self, error: Array) -> Array:
        return error**0.1
