"""Turning what users type into read-only float64 arrays, or into an error that names the cause."""

from __future__ import annotations

import math
import numbers
from typing import Any

import jax
import numpy as np

MOST_STEPS = 10**9


def require_64_bits() -> None:
    if not jax.config.jax_enable_x64:  # type: ignore[attr-defined]
        raise ValueError(
            "JAX's 64-bit mode is off, so constants and results would be rounded to float32. "
            'Turn it back on with jax.config.update("jax_enable_x64", True).'
        )


def array(value: Any, name: str, *, infinite: bool = False) -> np.ndarray:
    """A copy of the value. It must be finite, unless it may be `infinite`."""
    try:
        given = np.asarray(value.toarray() if hasattr(value, "toarray") else value)  # if sparse
    except ValueError:
        raise ValueError(f"{name} has rows of different lengths: {_brief(value)}.") from None
    if given.dtype.kind not in "fiub":
        raise TypeError(f"{name} must hold real numbers, but it is {_brief(value)}.")
    result = np.array(given, np.float64, order="C")
    result.setflags(write=False)
    if all_finite(result):
        return result
    if (bad := np.isnan(result) if infinite else ~np.isfinite(result)).any():
        place = np.argwhere(bad)[0].tolist()
        raise ValueError(
            f"{name}{place or ''} is {result[tuple(place)]}, but a finite number is needed. "
            "Check where that value came from."
        )
    return result


def all_finite(values: np.ndarray) -> bool:
    return math.isfinite(np.vdot(values, values)) or bool(np.isfinite(values).all())


def number(value: Any, name: str, *, positive: bool = False) -> float:
    """One finite number, at least zero."""
    if isinstance(value, float) and 0 < value < math.inf:
        return float(value)
    given = array(value, name)
    if given.size == 1 and getattr(value, "dtype", None) == np.float32:
        given = np.array(float(str(np.ravel(value)[0])))  # 0.05, not 0.05000000074505806
    if given.size != 1:
        raise ValueError(f"{name} must be one number, but it has shape {given.shape}.")
    if (item := given.item()) < 0 or (positive and item == 0):
        raise ValueError(f"{name} is {item:g}; it must be {'above' if positive else 'at least'} 0.")
    return item


def count(value: Any, name: str, least: int) -> int:
    value = value.item() if isinstance(value, np.ndarray) and value.size == 1 else value
    whole = isinstance(value, numbers.Real) and math.isfinite(value) and value % 1 == 0
    if not whole or value < least:
        raise ValueError(f"{name} is {value!r}; it must be a whole number from {least} up.")
    return int(value)


def text(value: Any, name: str) -> None:
    if not isinstance(value, str | None):
        raise TypeError(f"{name} is {_brief(value)}, but it must be a string.")


def vector(value: Any, name: str, size: int, of: str, *, infinite: bool = False) -> np.ndarray:
    """`size` numbers, given as one for all, a row or a column. `of` says what they stand for."""
    given = array(value, name, infinite=infinite)
    if given.ndim and (given.size != size or max(given.shape) != size):
        raise ValueError(f"{name} has shape {given.shape}, but it needs {size}: one for each {of}.")
    return np.broadcast_to(given.reshape(-1), size)


def dynamics(A: Any, B: Any) -> tuple[np.ndarray, np.ndarray]:
    """A square A, and a B with as many rows. A flat B is a column, or a row if there is one state."""
    A, B = np.atleast_2d(array(A, "A")), array(B, "B")
    nx = len(A)
    if A.shape != (nx, nx) or not A.size:
        raise ValueError(f"A has shape {A.shape}, but it must be square.")
    B = B.reshape(nx, -1) if B.ndim < 2 and B.size and (B.size == nx or nx == 1) else B
    if B.ndim != 2 or len(B) != nx or not B.size:
        raise ValueError(
            f"B has shape {B.shape}, but it needs {counted(nx, 'row')}, as A has, and a column for "
            f"each input.{' Try its transpose.' * (B.shape[1:] == (nx,))}"
        )
    return A, B


def square(weight: np.ndarray, name: str, size: int, reason: str) -> np.ndarray:
    """The symmetric part of a matrix; or a diagonal, from a list or one number."""
    if weight.shape == (size, size):
        return (weight + weight.T) / 2
    if weight.shape in ((), (1, 1), (size,)):
        return weight * np.eye(size)
    raise ValueError(
        f"{name} has shape {weight.shape}, but {reason}, so it needs shape {(size, size)}, a "
        f"list of {size} for a diagonal, or one number."
    )


def cross_term(value: Any, name: str, nx: int, nu: int) -> np.ndarray:
    N = array(0 if value is None else value, name)
    N = N if N.ndim or N else np.zeros((nx, nu))
    if N.shape != (nx, nu) and not (N.ndim < 2 and N.size == nx * nu and 1 in (nx, nu)):
        raise ValueError(
            f"{name} has shape {N.shape}, but with {counted(nx, 'state')} and "
            f"{counted(nu, 'input')} it needs shape {(nx, nu)}."
        )
    return N.reshape(nx, nu)


def is_semidefinite(symmetric: np.ndarray) -> bool:
    eigenvalues = np.linalg.eigvalsh(symmetric)
    return bool(eigenvalues[0] >= -1e-13 * eigenvalues[-1])


def limits(value: Any, name: str) -> tuple[Any, Any]:
    """`(low, high)`, where None stands for no limit."""
    if not isinstance(value, tuple | list | np.ndarray | jax.Array) or len(value) != 2:
        raise ValueError(f"{name} is {_brief(value)}, but it must be a pair (low, high).")
    if isinstance(value, list) and all(isinstance(side, tuple) for side in value):
        raise ValueError(
            f"{name} is {_brief(value)}, which looks like a pair for each entry. It must be "
            "(lows, highs): try tuple(zip(*pairs))."
        )
    low, high = value
    return filled(low, -math.inf), filled(high, math.inf)


def filled(side: Any, blank: float) -> Any:
    return jax.tree.map(lambda x: blank if x is None else x, side, is_leaf=lambda x: x is None)


def require_ordered(low: np.ndarray, high: np.ndarray, name: str) -> None:
    if np.any(low > high):
        raise ValueError(f"{name} has a low limit above its high one: {low} and {high}. Swap them.")


def tree(value: Any, name: str) -> Any:
    """A pytree of arrays. A list that holds only numbers is one array."""
    paths, structure = jax.tree.flatten_with_path(value, is_leaf=_is_list_of_numbers)
    return jax.tree.unflatten(
        structure, [array(x, name + jax.tree_util.keystr(at)) for at, x in paths]
    )


def samples(seconds: float, dt: float, name: str) -> tuple[int, float]:
    """Whole samples, and the fraction of one that is left over."""
    exact = seconds / dt
    if exact > MOST_STEPS:
        raise ValueError(
            f"{name} is {seconds:g} s, which is {exact:.3g} steps of {dt:g} s; the limit is "
            f"{MOST_STEPS:.0e}. Times are in seconds, not steps."
        )
    if abs(exact - round(exact)) <= 1e-9 + 4 * math.ulp(exact):
        return round(exact), 0.0
    return math.floor(exact), exact % 1


def steps(duration: Any, dt: float) -> int:
    whole, fraction = samples(number(duration, "duration", positive=True), dt, "duration")
    if fraction or not whole:
        nearest = " or ".join(f"{n * dt:.10g}" for n in (whole, whole + 1) if n)
        raise ValueError(
            f"duration is {float(duration):.10g} s, which is {whole + fraction:.10g} steps of "
            f"{dt:g} s. It must be a whole number of steps: try {nearest}."
        )
    return whole


def counted(n: int, noun: str) -> str:
    return f"{n} {noun}{'' if n == 1 else 's'}"


def _is_list_of_numbers(value: Any) -> bool:
    return (
        isinstance(value, list)
        and bool(value)
        and all(isinstance(x, numbers.Number) or _is_list_of_numbers(x) for x in value)
    )


def _brief(value: Any) -> str:
    text = repr(value)
    return text if len(text) <= 80 else f"{text[:77]}..."
