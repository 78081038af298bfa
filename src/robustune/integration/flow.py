"""What is integrated, how finely, and how that can fail."""

from __future__ import annotations

import enum
from typing import Any, NamedTuple, Protocol

import numpy as np
from jax import Array

MOST_STEPS = 200_000


class Flow(Protocol):
    """dy/dt, and guards that each fire when they fall through zero.

    The first `size` entries of y are states. The next is the cost so far, and the rest only jump.
    """

    @property
    def size(self) -> int: ...

    @property
    def ends(self) -> np.ndarray:
        """For each guard, whether it ends the run."""

    @property
    def strikes(self) -> np.ndarray:
        """For each guard, whether the result depends on its being crossed cleanly."""

    def first(self) -> Array: ...

    def at(self, t: Array, y: Array) -> tuple[Array, Array]:
        """The rates and the guards."""

    def jumped(self, t: Array, y: Array, fired: Array) -> Array:
        """At most one entry of `fired` is true."""

    def total(self, t: Array, y: Array) -> Array:
        """The cost of a run that stops here, and its final time."""


class Pace(NamedTuple):
    """Times are in seconds."""

    begin: Any
    end: Any
    tolerance: Any  # of a step's error, as a share of each entry's size
    span: Any  # the scale of time: the duration, or the loop's own if the run is for ever
    longest: Any  # step, as a share of the span or of the time so far


class Fault(enum.IntEnum):
    """Why a run has stopped. Those above DONE are failures."""

    RUNNING = 0
    DONE = 1
    DIVERGED = 2  # or passed the bound
    UNDEFINED = 3
    TOO_LONG = 4
    STIFF = 5
    GRAZING = 6
    ENDLESS = 7
