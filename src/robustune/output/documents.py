"""Strict JSON: writing it compactly, and reading it with every field checked."""

from __future__ import annotations

import json
import reprlib
from collections import Counter
from dataclasses import dataclass
from typing import Any

import numpy as np

_INFINITIES = {"inf": np.inf, "-inf": -np.inf}
_NOUNS = {dict: "an object", list: "a list", str: "a string", bool: "true or false"}


class Damaged(Exception):
    """Says where the document departs from the format."""


def plain(value: Any) -> Any:
    """As JSON's own types. An infinity, which JSON lacks, becomes a string."""
    if isinstance(value, tuple | list):
        return [plain(item) for item in value]
    if not isinstance(value, np.ndarray | np.generic | float):
        return value
    array = np.asarray(value)
    if np.isinf(array).any():
        spelled = array.astype(object)
        for word, infinity in _INFINITIES.items():
            spelled[array == infinity] = word
        return spelled.tolist()
    return array.tolist()


def written(value: Any, margin: str = "") -> str:
    """Indented, but with each row of numbers, and each short entry, on one line. It is ASCII."""
    items = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    if not {dict, list} & set(map(type, items)):
        return json.dumps(value, allow_nan=False)
    inner, named = f"{margin}  ", isinstance(value, dict)
    if len(value) > 20 and _is_table(value):  # one call, as a million rows would take a million
        rows = json.dumps(value, allow_nan=False)[1:-1].replace("], [", f"],\n{inner}[")
        return f"[\n{inner}{rows}\n{margin}]"
    lines = [written(item, inner) for item in items]
    if named:
        lines = [f"{json.dumps(key)}: {line}" for key, line in zip(value, lines, strict=True)]
    left, right = "{}" if named else "[]"
    if len(margin) + sum(len(line) + 2 for line in lines) <= 100:
        return left + ", ".join(lines) + right
    return f"{left}\n{inner}" + f",\n{inner}".join(lines) + f"\n{margin}{right}"


def _is_table(value: Any) -> bool:
    while isinstance(value, list) and value:
        value = value[0]
    return isinstance(value, float | bool)


def parsed(content: bytes) -> Any:
    def once_each(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if len(fields := dict(pairs)) < len(pairs):
            [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
            raise Damaged(f"{key!r} is given twice in one object")
        return fields

    def refuse(word: str) -> None:
        raise Damaged(f"it holds {word}, which is not a JSON number")

    return json.loads(content, object_pairs_hook=once_each, parse_constant=refuse)


@dataclass(frozen=True)
class Field:
    """A part of a document, which knows where it lies."""

    value: Any
    place: str

    def wrong(self, needed: str) -> Damaged:
        return Damaged(f"{self.place} is {reprlib.repr(self.value)}, but it must be {needed}")

    def typed(self, kind: type) -> Any:
        if not isinstance(self.value, kind):
            raise self.wrong(_NOUNS[kind])
        return self.value

    def __getitem__(self, key: str) -> Field:
        if key not in self.typed(dict):
            raise Damaged(f"{self.place or 'it'} has no {key!r}")
        return Field(self.value[key], f"{self.place}.{key}".lstrip("."))

    def only(self, *keys: str) -> None:
        """A misspelt key must not pass for one that was left out."""
        for key in self.typed(dict).keys() - keys:
            raise Damaged(f"{self.place or 'it'} has {key!r}, which is none of {', '.join(keys)}")

    def items(self, count: int | None = None) -> list[Field]:
        if len(self.typed(list)) != count and count is not None:
            raise self.wrong(f"a list of {count}")
        return [Field(item, f"{self.place}[{i}]") for i, item in enumerate(self.value)]

    def text(self) -> str:
        return self.typed(str)

    def flag(self) -> bool:
        return self.typed(bool)

    def count(self) -> int:
        if type(self.value) not in (int, float) or self.value < 0 or self.value % 1:
            raise self.wrong("a whole number")
        return int(self.value)

    def counts(self) -> tuple[int, ...]:
        return tuple(item.count() for item in self.items())

    def flags(self) -> np.ndarray:
        return self._array({bool}, "true or false").astype(bool)

    def numbers(self) -> np.ndarray:
        array = self._array({int, float}, "numbers").astype(float)
        if not np.isfinite(array).all():
            raise self.wrong("finite")
        return array

    def bounds(self) -> np.ndarray:
        """Numbers that may be infinite."""
        array = self._array({int, float, str}, "numbers")
        if any(isinstance(x, str) and x not in _INFINITIES for x in array.flat):
            raise self.wrong('numbers, "inf" or "-inf"')
        return array.astype(float)

    def _array(self, types: set[type], noun: str) -> np.ndarray:
        array = np.array(self.value, object)
        if not set(map(type, array.reshape(-1))) <= types:
            raise self.wrong(f"{noun}, in rows of equal length")
        return array
