"""Descriptions as pytrees, and leaves that tell the compiler what a whole batch has in common."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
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
    def resolver(stack: np.ndarray) -> Callable[[Any], Any]:
        """Given the batch's values, the function from one of them, traced, to what it stands for."""
        raise NotImplementedError


@pytree
class Sparse(Marked):
    """Entries that are zero throughout the batch cost nothing."""

    @staticmethod
    def resolver(stack: np.ndarray) -> Callable[[Any], Any]:
        pattern = stack.any(axis=0)
        if not pattern.any():
            return lambda _: np.zeros(pattern.shape)
        return lambda value: value if pattern.all() else jnp.where(pattern, value, 0.0)


@pytree
class Literal(Marked):
    """A number written in a user's function: compiled in, unless it differs within the batch."""

    @staticmethod
    def resolver(stack: np.ndarray) -> Callable[[Any], Any]:
        return (lambda _: stack[0, ...]) if is_shared(stack) else (lambda value: value)


@pytree
class Length(Marked):
    """A count, which stands for itself and the largest in the batch."""

    @staticmethod
    def resolver(stack: np.ndarray) -> Callable[[Any], Any]:
        longest = int(stack.max())
        return lambda value: (longest if is_shared(stack) else value, longest)


def resolved(tree: Any) -> Any:
    """For a description that is in no batch."""

    def alone(leaf: Any) -> Any:
        return (
            leaf.resolver(np.asarray(leaf.value)[None])(leaf.value)
            if isinstance(leaf, Marked)
            else leaf
        )

    return jax.tree.map(alone, tree, is_leaf=lambda x: isinstance(x, Marked))


def clipped(u: jax.Array, low: Any, high: Any) -> jax.Array:
    """As `jnp.clip`, with a derivative that is two selections instead of a dozen operations."""
    return jnp.where(u < low, low, jnp.where(u > high, high, u))


def is_shared(stack: np.ndarray) -> bool:
    return stack.tobytes() == stack[0].tobytes() * len(stack)
