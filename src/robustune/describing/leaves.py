"""Descriptions as pytrees, and leaves that tell the compiler what a whole batch has in common."""

from __future__ import annotations

import dataclasses
from typing import Any, TypeVar, dataclass_transform

import jax
import jax.numpy as jnp
import numpy as np

T = TypeVar("T")


def static(**options: Any) -> Any:
    """A field that is part of the structure, not of the data."""
    return dataclasses.field(metadata={"static": True}, **options)


@dataclass_transform(frozen_default=True, field_specifiers=(static,))
def pytree(cls: type[T]) -> type[T]:
    return jax.tree_util.register_dataclass(dataclasses.dataclass(frozen=True, eq=False)(cls))


@pytree
class Marked:
    """An array that stands for something else once its values over a batch are known."""

    value: Any

    @staticmethod
    def common(stack: np.ndarray) -> np.ndarray | None:
        """What is compiled in, of the batch's values."""
        raise NotImplementedError

    @staticmethod
    def resolved(common: Any, value: Any) -> Any:
        """What one of those values, traced, stands for."""
        raise NotImplementedError


@pytree
class Sparse(Marked):
    """Entries that are zero throughout the batch cost nothing."""

    @staticmethod
    def common(stack: np.ndarray) -> np.ndarray:
        return np.asarray(stack.any(axis=0))

    @staticmethod
    def resolved(common: np.ndarray, value: Any) -> Any:
        if not common.any():
            return np.zeros(common.shape)
        is_known = isinstance(value, np.ndarray)  # so its zeros show already
        return value if is_known or common.all() else jnp.where(common, value, 0.0)


@pytree
class Literal(Marked):
    """A number written in a user's function: compiled in, unless it differs within the batch."""

    @staticmethod
    def common(stack: np.ndarray) -> np.ndarray | None:
        return stack[0, ...] if is_shared(stack) else None

    @staticmethod
    def resolved(common: np.ndarray | None, value: Any) -> Any:
        return value if common is None else common


@pytree
class Length(Marked):
    """A count, which stands for itself and the largest in the batch."""

    @staticmethod
    def common(stack: np.ndarray) -> np.ndarray:
        return np.array([stack.max(), is_shared(stack)])

    @staticmethod
    def resolved(common: np.ndarray, value: Any) -> Any:
        longest, shared = common.tolist()
        return longest if shared else value, longest


def resolved(tree: Any) -> Any:
    """For a description that is in no batch."""

    def alone(leaf: Any) -> Any:
        if not isinstance(leaf, Marked):
            return leaf
        return leaf.resolved(leaf.common(np.asarray(leaf.value)[None]), leaf.value)

    return jax.tree.map(alone, tree, is_leaf=lambda x: isinstance(x, Marked))


def clipped(u: jax.Array, low: Any, high: Any) -> jax.Array:
    """As `jnp.clip`, with a derivative that is two selections instead of a dozen operations."""
    return jnp.where(u < low, low, jnp.where(u > high, high, u))


def is_shared(stack: np.ndarray) -> bool:
    return stack.tobytes() == stack[0].tobytes() * len(stack)
