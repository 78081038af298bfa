"""Plants that differ only in their numbers, so that each kind is traced and checked once."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import jax

from robustune.plants import Plant
from robustune.plants.models import Model
from robustune.policies.policy import Ports


class Kind(NamedTuple):
    """The name and the traced model are those of its first plant."""

    name: str
    model: Model
    functions: Any  # what the core's `traced` made
    ports: Ports
    numbers: dict[int, list[Any]]  # each plant's own leaves, by its place in the user's list

    def spliced(self, leaves: list[Any], places: list[int]) -> dict[int, list[Any]]:
        """The leaves of a pytree that opens with `model`, once with each of those plants' numbers."""
        before = len(jax.tree.leaves(self.functions))  # the innermost model's first field
        head, tail = leaves[:before], leaves[before + len(self.numbers[places[0]]) :]
        return {place: head + self.numbers[place] + tail for place in places}


def form_of(tree: Any) -> tuple[Any, list[Any]]:
    """What is equal for pytrees that can share a batch; and the leaves."""
    leaves, structure = jax.tree.flatten(tree)
    return (structure, *[leaf.shape for leaf in leaves]), leaves


def kinds_of(plants: dict[str, Plant], start_size: int | None) -> list[Kind]:
    kinds: dict[Any, Kind] = {}
    traced: dict[Any, Any] = {}  # variants of one plant share their functions
    for place, (name, plant) in enumerate(plants.items()):
        form, leaves = form_of(plant.model)
        if not (kind := kinds.get((form, plant.dt))):
            if (core := form_of(plant.model.core)[0]) not in traced:
                traced[core] = plant.model.core.traced(name, start_size)
            model = plant.model.with_functions(traced[core])
            ports = Ports(plant.dt, model.core.ny, model.core.nu)
            kind = kinds[form, plant.dt] = Kind(name, model, traced[core], ports, {})
        kind.numbers[place] = leaves
    return list(kinds.values())


def common_ports(kinds: list[Kind]) -> Ports:
    first, ports = kinds[0].name, kinds[0].ports
    for name, own in ((kind.name, kind.ports) for kind in kinds):
        if not math.isclose(own.dt, ports.dt, rel_tol=1e-9):
            raise ValueError(
                f"{name} has dt={own.dt:g}, but {first} has dt={ports.dt:g}. One controller runs "
                "at one rate: give each plant the same dt, with plant.sampled(dt) if it is continuous."
            )
        if own[1:] != ports[1:]:
            raise ValueError(
                f"{name} has {own}, but {first} has {ports}. One policy must fit them all: use "
                "`observe`, or C, to give each the same outputs."
            )
    return ports
