"""A hash of what a user described, which is the same in another process and on another machine."""

from __future__ import annotations

import dataclasses
import dis
import functools
import hashlib
import inspect
from collections.abc import Iterator, Mapping
from types import CodeType, FunctionType, MethodType, SimpleNamespace
from typing import Any

import jax
import numpy as np

_NUMBERS = bool | int | float | complex | np.generic | np.ndarray | jax.Array
_PLAIN = _NUMBERS | str | bytes | None


def fingerprint(thing: Any) -> str:
    """A function counts by its code and the values that it reads, and a foreign object by its kind."""
    digest = hashlib.sha256()
    for part in _parts(thing, frozenset()):
        digest.update(b"%d:" % len(part) + part)
    return digest.hexdigest()[:16]


def is_plain(thing: Any) -> bool:
    """Whether it is only numbers and text, so that no upgrade can change its fingerprint."""
    if type(thing) in (list, tuple, dict):
        return all(map(is_plain, thing.values() if isinstance(thing, dict) else thing))
    return isinstance(thing, _PLAIN)


def _parts(thing: Any, within: frozenset[int]) -> Iterator[bytes]:
    if isinstance(thing, jax.Array) and jax.dtypes.issubdtype(thing.dtype, jax.dtypes.prng_key):
        thing = jax.random.key_data(thing)
    if isinstance(thing, _NUMBERS):
        yield from _numbers(np.asarray(thing))
    elif isinstance(thing, _PLAIN):
        yield repr(thing).encode()
    elif id(thing) not in within:
        inside, within = _contents(thing), within | {id(thing)}
        yield b"%d" % len(inside)
        for each in inside:
            yield from _parts(each, within)


def _numbers(x: np.ndarray) -> Iterator[bytes]:
    """Without the last digits, in which two machines' matrix exponentials may differ."""
    yield repr(x.shape).encode()
    if x.dtype.kind not in "biufc":
        yield repr(x.tolist()).encode()
        return
    x = np.stack([x.real, x.imag]) if x.dtype.kind == "c" else x.astype(float)
    dust = abs(x) <= 1e-14 * abs(x[np.isfinite(x)]).max(initial=0)
    mantissa, exponent = np.frexp(np.where(dust, 0.0, x))
    rounded = np.ldexp(np.round(mantissa * 2**32), exponent - 32)
    yield np.where(np.isnan(x), np.nan, rounded).astype("<f8").tobytes()


def _contents(thing: Any) -> list[Any]:
    kind = type(thing)
    if isinstance(thing, Mapping):
        return [x for key in sorted(thing, key=str) for x in (key, thing[key])]
    if isinstance(thing, list | tuple | range):
        return list(thing)
    if isinstance(thing, set | frozenset):
        return sorted(map(fingerprint, thing))
    if isinstance(thing, functools.partial):
        return [thing.func, thing.args, thing.keywords]
    if isinstance(thing, MethodType):
        return [thing.__func__, thing.__self__]
    if callable(thing) and hasattr(thing, "__wrapped__"):  # by jax.jit, say
        return [thing.__wrapped__]
    if isinstance(thing, CodeType):
        return [thing.co_code, thing.co_consts, thing.co_names]
    if isinstance(thing, FunctionType) and _is_ours(thing):  # its globals may hold caches
        return [thing.__qualname__, inspect.getclosurevars(thing).nonlocals]
    if isinstance(thing, FunctionType):
        return [thing.__code__, thing.__defaults__, thing.__kwdefaults__, _read_by(thing)]
    if isinstance(thing, type) or inspect.ismodule(thing):
        return [thing.__name__]
    if dataclasses.is_dataclass(thing):
        return [kind, *(getattr(thing, field.name, None) for field in dataclasses.fields(thing))]
    if isinstance(thing, SimpleNamespace) or any(map(_is_ours, kind.__mro__)):
        names = {*getattr(thing, "__dict__", ()), *getattr(kind, "__slots__", ())} - {"__dict__"}
        lazy = {x for x in names if isinstance(getattr(kind, x, None), functools.cached_property)}
        return [kind, {name: getattr(thing, name, None) for name in names - lazy}]
    return [kind]  # its fields may be the state of a simulator, which changes as it runs


def _is_ours(thing: type | FunctionType) -> bool:
    return str(thing.__module__).startswith("robustune.")


def _read_by(fn: FunctionType) -> dict[str, Any]:
    """Its closure and its globals. Of another module's functions, only the name counts."""
    found = {name: fn.__globals__.get(name) for name in _names(fn.__code__)}
    found = {
        name: x.__name__ if isinstance(x, FunctionType) and x.__module__ != fn.__module__ else x
        for name, x in found.items()
    }
    return found | dict(inspect.getclosurevars(fn).nonlocals)


def _names(code: CodeType) -> set[str]:
    """Of the globals that it reads, inner functions and comprehensions included."""
    own = {step.argval for step in dis.get_instructions(code) if step.opname == "LOAD_GLOBAL"}
    return own.union(*(_names(x) for x in code.co_consts if isinstance(x, CodeType)))
