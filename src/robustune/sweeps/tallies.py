"""Where a sweep puts each step's share of a derivative by the parameters."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax import Array, lax

from robustune.sweeps.rollout import Build, System


class InUse(NamedTuple):
    """The parameters that act on one step, and the system as a function of those alone."""

    numbers: Any  # of their blocks
    values: Any  # a row for each block
    build: Build


class Collection(System, Protocol):
    """A system whose parameters fall into blocks, and enter through `act` alone."""

    def in_use(self, k: Array, z: Any) -> InUse: ...


class Tally(Protocol):
    def in_use(self, build: Build, p: Any, k: Array, z: Any) -> InUse: ...

    def begun(self, V_p: Any) -> Any:
        """From the share of the last state."""

    def added(self, tally: Any, k: Array, numbers: Any, share: Any) -> Any: ...

    def ended(self, tally: Any, V_p: Any) -> Any:
        """With the share of the start."""


class Whole:
    """Every parameter acts on every step, and the sum is shaped as they are."""

    def in_use(self, build: Build, p: Any, k: Array, z: Any) -> InUse:
        return InUse(None, p, build)

    def begun(self, V_p: Any) -> Any:
        return V_p

    def added(self, tally: Any, k: Array, numbers: Any, share: Any) -> Any:
        return self.ended(tally, share)

    def ended(self, tally: Any, V_p: Any) -> Any:
        return jax.tree.map(jnp.add, tally, V_p)


class _ByBlock:
    """For a `Collection`."""

    def in_use(self, build: Callable[[Any], Any], p: Any, k: Array, z: Any) -> InUse:
        return build(p).in_use(k, z)

    def ended(self, tally: Any, V_p: Any) -> Any:
        return tally


@dataclass(frozen=True)
class Table(_ByBlock):
    """Sums of this shape. `places` says where each block's go, and one past the end drops them."""

    shape: tuple[int, ...]
    places: Callable[[Any], Any] = lambda numbers: numbers

    def begun(self, V_p: Any) -> Array:
        return jnp.zeros(self.shape)

    def added(self, tally: Array, k: Array, numbers: Any, share: Array) -> Array:
        return tally.at[self.places(numbers)].add(share, mode="drop", wrap_negative_indices=False)


@dataclass(frozen=True)
class Diary(_ByBlock):
    """A page for each step: the numbers of the blocks in use, and their shares.

    Its size does not depend on how many blocks there are. Adding up is left to the caller.
    """

    pages: int
    at_once: int
    width: int

    def begun(self, V_p: Any) -> tuple[Array, Array]:
        shape = self.pages, self.at_once
        return jnp.zeros(shape), jnp.zeros((*shape, self.width))

    def added(self, tally: Any, k: Array, numbers: Any, share: Array) -> tuple[Array, ...]:
        return tuple(
            lax.dynamic_update_index_in_dim(book, page, k, 0, allow_negative_indices=False)
            for book, page in zip(tally, (numbers.astype(float), share), strict=True)
        )
