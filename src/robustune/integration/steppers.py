"""One step of an ordinary differential equation, with an estimate of its error."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import jax.numpy as jnp
from jax import Array

from robustune.describing import extras

Rates = Callable[[Array, Array], Array]

_NODES = 1 / 5, 3 / 10, 4 / 5, 8 / 9, 1, 1
_ROWS = (
    (1 / 5,),
    (3 / 40, 9 / 40),
    (44 / 45, -56 / 15, 32 / 9),
    (19372 / 6561, -25360 / 2187, 64448 / 6561, -212 / 729),
    (9017 / 3168, -355 / 33, 46732 / 5247, 49 / 176, -5103 / 18656),
    (35 / 384, 0, 500 / 1113, 125 / 192, -2187 / 6784, 11 / 84),
)
_ERROR = 71 / 57600, 0, -71 / 16695, 71 / 1920, -17253 / 339200, 22 / 525, -1 / 40


class Stepped(NamedTuple):
    y: Array
    error: Array
    is_stiff: Any  # whether stability, not accuracy, keeps the step this short


class Stepper(Protocol):
    """Its error estimate is of fifth order in the step."""

    def __call__(self, rates: Rates, t: Array, y: Array, h: Array, size: int) -> Stepped:
        """Only the first `size` entries of y feed back."""


@dataclass(frozen=True)
class DormandPrince:
    """The explicit pair of orders 5 and 4."""

    def __call__(self, rates: Rates, t: Array, y: Array, h: Array, size: int) -> Stepped:
        def mixed(weights: Sequence[float]) -> Array:
            first, *rest = (w * k for w, k in zip(weights, slopes, strict=True) if w)
            return h * sum(rest, first)

        slopes, stages = [rates(t, y)], []
        for node, row in zip(_NODES, _ROWS, strict=True):
            stages.append(y + mixed(row))
            slopes.append(rates(t + node * h, stages[-1]))
        # The last two stages are at one time, so their differences show the fastest rate.
        dk, dy = ((x[-1] - x[-2])[:size] for x in (slopes, stages))
        return Stepped(stages[-1], mixed(_ERROR), h**2 * (dk @ dk) > 4 * (dy @ dy))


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
        return Stepped(
            following, jnp.where(result == diffrax.RESULTS.successful, error, jnp.inf), False
        )
