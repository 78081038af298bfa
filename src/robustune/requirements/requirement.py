"""What every requirement has: an exact measure that passes or fails it, and smooth pieces to search on."""

from __future__ import annotations

import copy
import math
from collections.abc import Iterable, Sequence
from dataclasses import KW_ONLY, dataclass, fields
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np

from robustune.describing import inputs
from robustune.describing.inputs import counted


class Pieces(NamedTuple):
    """Smooth functions of θ, each of which should be at most zero. They are shares of their limits.

    `owner` and `place` tell a piece apart from others, so that it can be found again at another θ.
    """

    jets: np.ndarray  # shape (1 + parameters, pieces)
    owner: np.ndarray
    place: np.ndarray

    @property
    def values(self) -> np.ndarray:
        return self.jets[0]

    @property
    def slopes(self) -> np.ndarray:
        return self.jets[1:].T

    @staticmethod
    def of(jets: np.ndarray, kept: Any = None, place: Any = None) -> Pieces:
        """From shape (1 + parameters, rows, ...). The row is the owner."""
        shape = jets.shape[1:]
        flat = np.flatnonzero(np.broadcast_to(True if kept is None else kept, shape))
        owner, index = np.divmod(flat, np.prod(shape[1:], dtype=int))
        where = index if place is None else np.broadcast_to(place, shape).ravel()[flat]
        return Pieces(jets.reshape(len(jets), -1)[:, flat], owner, where.astype(complex))

    @staticmethod
    def none(parameters: int) -> Pieces:
        return Pieces.of(np.zeros((1 + parameters, 0)))

    @staticmethod
    def joined(parts: Sequence[Pieces]) -> Pieces:
        return Pieces(*(np.concatenate(column, axis=-1) for column in zip(*parts, strict=True)))

    def taken(self, which: np.ndarray) -> Pieces:
        return Pieces(self.jets[:, which], self.owner[which], self.place[which])

    def nearest(self, others: Pieces) -> np.ndarray:
        """For each of the others, the index of the one here that it has become, or -1."""
        found = np.full(len(others.owner), -1)
        for i, (owner, place) in enumerate(zip(others.owner, others.place, strict=True)):
            if len(own := np.flatnonzero(self.owner == owner)):
                found[i] = own[abs(self.place[own] - place).argmin()]
        return found


@dataclass(frozen=True, eq=False, repr=False)
class Requirement:
    """Every requirement takes these keywords.

    Args:
        hard: Whether it must be met. Soft ones are met as well as the hard ones allow.
        plants: Those that it applies to, by number or name. All by default.
        scenarios: The same for scenarios.
        name: For tables and plots.
    """

    _: KW_ONLY
    hard: bool = True
    plants: Any = None
    scenarios: Any = None
    name: str | None = None

    title: ClassVar[str]
    unit: ClassVar[str] = ""
    at_least: ClassVar[bool] = False
    peaks: ClassVar[bool] = False  # whether one time or frequency sets it

    def __post_init__(self) -> None:
        inputs.text(self.name, "name")
        if not isinstance(self.hard, bool | np.bool_):
            raise TypeError(f"hard is {self.hard!r}, but it must be True or False.")
        for field in ("plants", "scenarios"):
            self._set(field, choices(getattr(self, field), field))

    def _set(self, field: str, value: Any) -> None:
        object.__setattr__(self, field, value)

    def _on(self, plants: Any) -> Self:
        other = copy.copy(self)
        other._set("plants", choices(plants, "plants"))
        return other

    @property
    def bound(self) -> float:
        """What the measure is compared with."""
        return 0.0

    @property
    def tolerance(self) -> float:
        """How far past the bound still passes. Only where rounding makes an exact pass impossible."""
        return 0.0

    @property
    def is_equality(self) -> bool:
        """Whether it can at best be met with no room to spare."""
        return False

    def excess(self, value: np.ndarray) -> np.ndarray:
        """How far past its bound a measure lies, as a share of the bound."""
        return (value / self.bound - 1) * (-1 if self.at_least else 1)

    def shown(self, value: float) -> str:
        return f"{value + 0.0:.4g}{self.unit}"

    def __str__(self) -> str:
        return f"{self.name or self.title} {'≥' if self.at_least else '≤'} {self.shown(self.bound)}"

    def __repr__(self) -> str:
        parts = [
            f"{field.name}={getattr(value, '__name__', None) or repr(_listed(value))}"
            for field in sorted(fields(self), key=lambda field: bool(field.kw_only))
            if (value := getattr(self, field.name)) is not field.default
        ]
        return f"{type(self).__name__}({', '.join(parts)})"


@dataclass(frozen=True, eq=False, repr=False)
class Limited(Requirement):
    """One figure of the loop, and its limit."""

    limit: float
    may_be_zero: ClassVar[bool] = False
    most: ClassVar[float] = math.inf  # which no loop's figure reaches

    def __post_init__(self) -> None:
        super().__post_init__()
        name = f"{type(self).__name__}'s limit"
        if np.size(self.limit) > 1:
            raise ValueError(
                f"{name} is {self.limit!r}, but it must be one number. Give a requirement for each."
            )
        self._set("limit", inputs.number(self.limit, name, positive=not self.may_be_zero))
        if self.limit >= self.most:
            raise ValueError(
                f"{name} is {self.limit:g}, but it must be below {self.most:g}{self.unit}."
            )

    @property
    def bound(self) -> float:
        return self.limit


def _listed(value: Any) -> Any:
    if isinstance(value, tuple):
        return [*map(_listed, value)]
    return value.tolist() if isinstance(value, np.ndarray) else value


def choices(given: Any, name: str) -> tuple[Any, ...] | None:
    if given is None:
        return None
    several = isinstance(given, Iterable) and not isinstance(given, str)
    listed = tuple(
        x.item() if isinstance(x, np.generic) else x for x in (given if several else [given])
    )
    if not listed:
        raise ValueError(f"{name} is empty, so nothing would be checked. Leave it out to mean all.")
    return listed


def chosen(given: tuple[Any, ...] | None, among: Sequence[Any], name: str, noun: str) -> np.ndarray:
    """A mask, from numbers, names or the things themselves."""
    mask = np.full(len(among), given is None)
    names = [getattr(thing, "name", None) for thing in among]
    for choice in given or ():
        if type(choice) is int:
            if not -len(among) <= choice < len(among):
                raise ValueError(
                    f"{name} has {choice}, but with {counted(len(among), noun)} the numbers run from 0 "
                    f"to {len(among) - 1}."
                )
            mask[choice] = True
            continue
        keys = names if isinstance(choice, str) else among
        if not any(found := [key is not None and key == choice for key in keys]):
            known = list(dict.fromkeys(x for x in names if x is not None))[:10]
            raise ValueError(
                f"{name} has {choice!r}, which is no {noun} here. Give numbers from 0"
                + (f", or names: {', '.join(map(repr, known))}." if known else ".")
            )
        mask |= found
    return mask
