"""The parameters of a cost and a terminal cost as one vector, r."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from robustune.costs import cost as costs
from robustune.costs.cost import Cost, End, Step, Terms, as_cost
from robustune.costs.quadratic import Quadratic, Tracking
from robustune.describing import inputs
from robustune.describing.leaves import pytree, static

ROLES = "cost", "terminal"


class Slot(NamedTuple):
    """One array of a cost. `places` says which entry of r each of its own is."""

    name: str
    places: np.ndarray
    is_weight: bool  # so it must be positive semidefinite

    @property
    def is_matrix(self) -> bool:
        return self.is_weight and self.places.ndim == 2 and self.places.size > 1


class Unknowns:
    """A symmetric matrix gives r its lower triangle."""

    def __init__(self, given: Mapping[str, Any], fixed: Any, bounds: Any) -> None:
        if not isinstance(bounds, Mapping | None):
            raise TypeError(
                f"bounds is {bounds!r}, but it must be by name, as in {{'Q': (0, 10)}}."
            )
        self.slots: list[Slot] = []
        self.guess, self.names = np.zeros(0), list[str]()
        self._costs: dict[str, Cost | None] = {}
        for role in ROLES:
            if isinstance(own := given[role], list | tuple):
                raise ValueError(f"{role} is a list, but fit_cost fits one {role} for all plants.")
            self._costs[role] = own and _mapped(
                as_cost(own, role), functools.partial(self._numbered, role=role)
            )
        self.free, self.low = np.ones(len(self.guess), bool), np.full(len(self.guess), -np.inf)
        self.high = -self.low
        for slot in self.slots:
            self.low[slot.places] = 0 if slot.is_weight and not slot.is_matrix else -np.inf
        for name in [fixed] if isinstance(fixed, str) else () if fixed is None else fixed:
            self.free[self._places(name, "fixed")] = False
        for name, pair in (bounds or {}).items():
            places, label = self._places(name, "bounds"), f"bounds[{name!r}]"
            low, high = (inputs.array(x, label, infinite=True) for x in inputs.limits(pair, label))
            if {low.shape, high.shape} - {(), np.shape(places)}:
                raise ValueError(f"{label} needs numbers, or arrays of shape {np.shape(places)}.")
            inputs.require_ordered(np.maximum(low, self.low[places]), high, label)
            self.low[places], self.high[places] = np.maximum(low, self.low[places]), high
        self.guess = self.guess.clip(self.low, self.high)
        self.free &= self.low < self.high
        if not self.free.any():
            raise ValueError(
                "The cost has nothing to fit. Give a first guess as costs.Quadratic(Q, R) or "
                "costs.Function(fn, params), and leave some of it out of `fixed`."
            )
        self.sizes = self._sizes_of(self.guess)  # that a change in each is measured against
        for slot in self.slots:
            own = self.sizes[slot.places]
            self.sizes[slot.places] = np.where(own > 0, own, own.max(initial=0) or 1)
        self._move_inside()

    def _move_inside(self) -> None:
        guess = self.guess
        room = np.minimum(1e-3 * self.sizes, (self.high - self.low) / 4) * self.free
        guess += room * (guess == self.low) - room * (guess == self.high)
        for slot in self.matrices:
            if not _is_definite(guess[slot.places]):
                guess[slot.places.diagonal()] += room[slot.places.diagonal()]
        if not self.admits(guess):
            raise ValueError(
                "What is fixed or bounded leaves a matrix singular. Guess a positive definite one."
            )

    @property
    def matrices(self) -> list[Slot]:
        return [slot for slot in self.slots if slot.is_matrix and self.free[slot.places].any()]

    def admits(self, r: np.ndarray) -> bool:
        """Whether it is strictly within every limit."""
        inside = ((self.low < r) & (r < self.high))[self.free].all()
        return bool(inside) and all(_is_definite(r[slot.places]) for slot in self.matrices)

    def sizes_at(self, r: np.ndarray) -> np.ndarray:
        return np.maximum(self._sizes_of(r), 0.1 * self.sizes)

    def _sizes_of(self, r: np.ndarray) -> np.ndarray:
        """Off a diagonal, the largest that an entry could be."""
        sizes = abs(r)
        for slot in self.matrices:
            sizes[slot.places] = np.sqrt(np.outer(*[sizes[slot.places.diagonal()]] * 2))
        return sizes

    def _numbered(self, term: Cost, role: str) -> Cost:
        def slot(name: str, value: np.ndarray, is_weight: bool) -> Slot:
            name = "terminal." * (role == "terminal") + name
            while any(name == other.name for other in self.slots):
                name += "'"
            made = Slot(name, np.arange(value.size).reshape(value.shape), is_weight)
            entries = list(np.ndindex(value.shape))
            if made.is_matrix:
                value, entries = (value + value.T) / 2, [(i, j) for i, j in entries if j <= i]
                j, i = np.sort(np.indices(value.shape), axis=0)
                made = made._replace(places=i * (i + 1) // 2 + j)
            if (
                is_weight
                and value.any()
                and not inputs.is_semidefinite(value if made.is_matrix else np.diag(value.ravel()))
            ):
                raise ValueError(f"The guess at {name} is negative in some direction. Try ones.")
            self.slots.append(made._replace(places=made.places + len(self.guess)))
            self.names += [f"{name}{list(entry) or ''}" for entry in entries]
            self.guess = np.append(self.guess, [value[entry] for entry in entries])
            return self.slots[-1]

        if isinstance(term, Quadratic | Tracking):
            names = ["Q", *["R"] * (role == "cost" and term.R is not None)]
            return _Unknown(term, {name: slot(name, getattr(term, name), True) for name in names})
        if isinstance(term, costs.Function) and term.params is not None:
            named = jax.tree.map_with_path(
                lambda path, leaf: slot(_name(path), leaf, False), term.params
            )
            return _Unknown(term, {"params": named})
        return term

    def _places(self, name: str, option: str) -> Any:
        for slot in self.slots:
            for entry in [(), *np.ndindex(slot.places.shape)]:
                if str(name).replace(" ", "") == f"{slot.name}{list(entry) or ''}".replace(" ", ""):
                    return slot.places[entry]
        raise ValueError(
            f"{option} names {name!r}, but the cost has {', '.join(slot.name for slot in self.slots)}. "
            "One entry is named as in 'Q[0]' or 'Q[1, 0]'."
        )

    def costs_at(self, r: np.ndarray) -> dict[str, Cost | None]:
        """`Problem`'s two arguments."""
        return self._each(lambda term: dataclasses.replace(term.cost, **_filled(term.slots, r)))

    def reading(self) -> dict[str, Cost | None]:
        """The same, but with r read from `s.params["r"]` beside `s.params["policy"]`."""
        return self._each(lambda term: term, _Unknown)

    def _each(
        self, known: Callable[[Any], Cost], other: Callable[[Cost], Cost] = lambda x: x
    ) -> Any:
        def change(term: Cost) -> Cost:
            return known(term) if isinstance(term, _Unknown) else other(term)

        return {role: own and _mapped(own, change) for role, own in self._costs.items()}

    def by_name(self, values: np.ndarray) -> dict[str, np.ndarray]:
        return {slot.name: values[slot.places] for slot in self.slots}


def _is_definite(M: np.ndarray) -> bool:
    if not (M.diagonal() > 0).all():
        return False
    units = np.sqrt(M.diagonal())
    return bool(np.linalg.eigvalsh(M / np.outer(units, units))[0] > 1e-14)


def _name(path: tuple[Any, ...]) -> str:
    name = jax.tree_util.keystr(path, simple=True, separator=".")
    return name if name[:1].isalpha() else ".".join(filter(None, ["params", name]))


def _mapped(cost: Cost, change: Callable[[Cost], Cost]) -> Cost:
    if isinstance(cost, costs.Sum):
        return costs.Sum(tuple(_mapped(part, change) for part in cost.costs))
    if isinstance(cost, costs.Scaled):
        return costs.Scaled(cost.factor, _mapped(cost.cost, change))
    return change(cost)


def _filled(slots: Any, r: Any) -> Any:
    return jax.tree.map(lambda slot: r[slot.places], slots, is_leaf=lambda x: isinstance(x, Slot))


@dataclasses.dataclass(frozen=True, eq=False)
class _Unknown(Cost):
    cost: Any
    slots: dict[str, Any] = dataclasses.field(default_factory=dict)

    def terms(self, s: Step | End, name: str, plant: str) -> Terms:
        terms = self.cost.terms(s._replace(params=s.params["policy"]), name, plant)
        parts = tuple(_Reading(part, self) for part in terms.parts)
        return dataclasses.replace(terms, parts=parts, weights=None)


@pytree
class _Reading:
    part: Any
    unknown: _Unknown = static()

    def __call__(self, s: Any) -> jax.Array:
        values = _filled(self.unknown.slots, s.params["r"])
        for name in {"Q", "R"} & set(values):
            size = len(s.u if name == "R" else self.part.Q)
            values[name] = values[name] * (
                1 if values[name].shape == (size, size) else np.eye(size)
            )
        part = dataclasses.replace(self.part, **values)
        return part(s._replace(params=s.params["policy"]))
