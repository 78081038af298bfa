"""Requirements and constraints, tied to the plants and scenarios of one problem."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from robustune.requirements.constraints import Constraint
from robustune.requirements.requirement import Pieces, Requirement, chosen


class Demand(NamedTuple):
    number: int
    name: str  # as errors give it
    requirement: Any
    plants: np.ndarray
    scenarios: np.ndarray

    def owning(self, pieces: Pieces, rows: np.ndarray, plants: np.ndarray) -> Pieces:
        """With owners that tell the demand and the plant. `rows` and `plants` are by present owner."""
        owner = self.number * len(self.plants) + plants[pieces.owner]
        return Pieces(pieces.jets, owner, pieces.place + 1e9j * rows[pieces.owner])


class Figures(NamedTuple):
    """Exact, with shape (demands, plants): the worst over the scenarios."""

    value: np.ndarray
    scenario: np.ndarray
    where: np.ndarray  # for each, an array of the times or frequencies that set it, the worst first
    beyond: np.ndarray  # for each demand over time, its worst excess in the units of its pieces

    @staticmethod
    def blank(demands: int, plants: int) -> Figures:
        shape = demands, plants
        return Figures(
            np.full(shape, np.nan), np.full(shape, -1), np.full(shape, None), np.zeros(demands)
        )

    def note(
        self, demand: Demand, plant: int, scenario: int, value: float, where: Any = ()
    ) -> None:
        at, excess = (demand.number, plant), demand.requirement.excess
        if self.scenario[at] < 0 or excess(value) > excess(self.value[at]):
            self.value[at], self.scenario[at], self.where[at] = value, scenario, np.ravel(where)


def listed(given: Any, name: str) -> dict[str, Any]:
    """By the names that errors use. `name` is "requirements" or "constraints"."""
    each = [] if given is None else list(given) if isinstance(given, Iterable) else [given]
    for i, item in enumerate(each):
        if isinstance(item, Constraint) != (name == "constraints") or not isinstance(
            item, Requirement
        ):
            raise TypeError(
                f"{name}[{i}] is {item!r}, but it must be "
                + (
                    "a constraints.Path or a constraints.Terminal."
                    if name == "constraints"
                    else "a requirement, such as requirements.Overshoot(10). A Path or a Terminal "
                    "goes in `constraints`."
                )
            )
    return {f"{name}[{i}]": item for i, item in enumerate(each)}


def demands(named: dict[str, Any], plants: Sequence[Any], scenarios: Sequence[Any]) -> list[Demand]:
    return [
        Demand(
            number,
            name,
            requirement,
            chosen(requirement.plants, plants, f"{name}.plants", "plant"),
            chosen(requirement.scenarios, scenarios, f"{name}.scenarios", "scenario"),
        )
        for number, (name, requirement) in enumerate(named.items())
    ]
