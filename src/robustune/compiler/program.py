"""What both executors share: the calling convention, and the loops that each does its own way."""

from __future__ import annotations

import copy
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, Self

import jax
import numpy as np
import psutil

Axes = tuple[int, ...]


class Loops(Protocol):
    def there_and_back(
        self,
        step: Callable[[Any, Any, Any], tuple[Any, Any]],
        turn: Callable[[Any], Any],
        first: Any,
        steps: Any,
    ) -> tuple[Any, Any]:
        """The last state and the earliest of what flows back.

        `step(k, state, later)` gives `(next state, earlier)`, and the next state must not depend on
        `later`. It runs for k = 0 … steps - 1; then `turn(last state)` gives the first `later`, and
        it runs again from the last k to the first.
        """

    def each(self, fn: Callable[[Any], Any], rows: Any) -> Any:
        """`vmap(fn)(rows)`."""


@dataclass(frozen=True)
class Leaf:
    """One array among the arguments. Its leading dimensions run along the batch's `axes`."""

    array: np.ndarray
    axes: Axes

    @property
    def item(self) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(self.array.shape[len(self.axes) :], self.array.dtype)


class Call(ABC):
    """A program tied to its arguments."""

    @abstractmethod
    def __call__(self, *leading: Any, steps: int = 1000) -> Any:
        """Run, with new values for the first few arguments, each one array outside the batch.

        A batched argument that is a contiguous float64 array is read in place, so it may change too.
        `steps` bounds the passes of any `there_and_back`, and tells how long the call may take.
        """


class Kernel(ABC):
    """One function, for one shape of item. `summed` has an entry for each leaf of its results' `tree`."""

    summed: list[bool]
    tree: Any

    @abstractmethod
    def bind(self, arguments: Arguments) -> Call: ...

    def suits(self, count: int) -> bool:
        """Whether it is the kernel that a batch of this size would get."""
        return True

    def form(self, count: int, steps: int) -> Hashable:
        """What its code depends on, of a call."""
        return None

    def portable(self, form: Any) -> Self:
        """A copy for such calls that pickles, and gives its results as a flat list."""
        flat = copy.copy(self)
        flat.tree = jax.tree.structure(self.summed)
        return flat


class Arguments:
    """The arguments of a call as flat arrays, and the batch that they span."""

    def __init__(self, args: Sequence[Any], batch_axes: Sequence[int | Axes | None]) -> None:
        if len(args) != len(batch_axes):
            raise TypeError(f"got {len(args)} arguments for {len(batch_axes)} batch axes")
        self.tree = jax.tree.structure(tuple(args))
        self.leaves = [
            Leaf(
                np.asarray(leaf), () if axes is None else (axes,) if isinstance(axes, int) else axes
            )
            for arg, axes in zip(args, batch_axes, strict=True)
            for leaf in jax.tree.leaves(arg)
        ]
        lengths: dict[int, int] = {}
        for leaf in self.leaves:
            for axis, length in zip(leaf.axes, leaf.array.shape, strict=False):
                if lengths.setdefault(axis, length) != length or not length:
                    raise ValueError(f"batch axis {axis} has lengths {lengths[axis]} and {length}")
        self.batch = tuple(lengths.get(axis, 1) for axis in range(max(lengths, default=-1) + 1))
        self.count = math.prod(self.batch)

    def part(self, span: Sequence[slice]) -> Arguments:
        """For some of the batch, with a slice for each axis."""
        arrays = [leaf.array[tuple(span[axis] for axis in leaf.axes)] for leaf in self.leaves]
        return Arguments(arrays, [leaf.axes for leaf in self.leaves])


def summed_leaves(results: Any, summed: Any) -> list[bool]:
    """For each array in the results, its entry in `summed`, a prefix of their tree."""
    return jax.tree.leaves(jax.tree.broadcast(summed, results))


def require_memory(needed: float, purpose: str, advice: str) -> None:
    available = psutil.virtual_memory().available
    if needed > available:
        raise ValueError(
            f"{purpose} needs {needed / 2**30:,.1f} GiB of memory, and "
            f"{available / 2**30:,.1f} GiB is free. {advice}"
        )
