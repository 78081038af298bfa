"""A problem's arguments, checked and put into one form."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from robustune.compiler import Cluster
from robustune.costs.cost import as_cost
from robustune.describing import extras, inputs
from robustune.describing.inputs import counted
from robustune.plants import Plant
from robustune.problem.noise import Noise
from robustune.problem.scenario import Scenario, listed
from robustune.problem.wiring import Named
from robustune.requirements.requirement import chosen


def plants(given: Sequence[Any]) -> dict[str, Any]:
    if not given:
        raise ValueError("plants is empty. Give a list with at least one Plant.")
    return {f"plants[{i}]": plant for i, plant in enumerate(given)}


def labels(given: Sequence[Plant]) -> list[str]:
    """For tables and plots. A name that several share is followed by the number."""
    counts = Counter(plant.name for plant in given)
    return [
        plant.name if plant.name and counts[plant.name] == 1 else f"{plant.name or 'plant'} {i}"
        for i, plant in enumerate(given)
    ]


def without_delays(named: dict[str, Any]) -> tuple[dict[str, Any], np.ndarray]:
    split = [p.split_delay() if isinstance(p, Plant) else (p, 0.0) for p in named.values()]
    bare, delays = zip(*split, strict=True)
    return dict(zip(named, bare, strict=True)), np.array(delays, float)


def combine(given: Any) -> str:
    if given not in ("sum", "worst"):
        raise ValueError(f"combine is {given!r}, but it must be 'sum' or 'worst'.")
    return given


def discount(given: Any) -> float:
    if (factor := inputs.number(given, "discount", positive=True)) > 1:
        raise ValueError(f"discount is {factor:g}, but it must be at most 1, which means none.")
    return factor


def cluster(client: Any) -> Cluster | None:
    if isinstance(client, Cluster | None):
        return client
    if not isinstance(client, extras.require("distributed", "cluster").Client):
        raise TypeError(
            f"client is a {type(client).__name__}, but it must be a distributed.Client."
        )
    if not (found := Cluster(client)).workers:
        raise ValueError("The cluster has no workers yet. Call client.wait_for_workers(n) first.")
    return found


def runs(starts: Any, scenarios: Any, noise: Any, has_cost: bool) -> dict[str, Scenario]:
    if not isinstance(noise, Noise | None):
        raise TypeError(
            f"noise is a {type(noise).__name__}, but it must be Noise(process=..., ...)."
        )
    if noise and not has_cost:
        raise ValueError(
            "Noise acts on the cost alone, and there is none. Requirements are judged without it."
        )
    if starts is not None and scenarios is not None:
        raise ValueError("Give starts or scenarios, not both. A Scenario can have a start.")
    excited = noise and not noise.is_quiet
    if starts is None and scenarios is None and has_cost and not excited:
        raise ValueError(
            "Give starts, as in starts=[[1, 0]], or scenarios, as in [Scenario(reference=1)]."
        )
    return {} if starts is not None else listed(Scenario() if scenarios is None else scenarios)


def starts(starts: Any) -> np.ndarray:
    rows = inputs.array([] if starts is None else starts, "starts")
    if not rows.size:
        raise ValueError("starts is empty. Give at least one state, as in starts=[[1, 0]].")
    if rows.ndim != 2:
        raise ValueError(
            f"starts has shape {rows.shape}, but it needs a row for each start. For a single start "
            "x0, write starts=[x0]."
        )
    return rows


def weights(weights: Any, plants: int, starts: int) -> np.ndarray:
    given = np.ones(plants) if weights is None else inputs.array(weights, "weights")
    if given.shape not in ((plants,), (plants, starts)):
        raise ValueError(
            f"weights has shape {given.shape}, but with {counted(plants, 'plant')} and "
            f"{counted(starts, 'start')} it needs shape {(plants,)} or {(plants, starts)}."
        )
    if (given < 0).any() or not given.any():
        raise ValueError("weights must not be negative, and at least one must be above 0.")
    return np.broadcast_to(given.reshape(plants, -1), (plants, starts))


def costs(
    cost: Any,
    terminal: Any,
    constraints: dict[str, Any],
    plants: Sequence[Any],
    has_requirements: bool,
) -> list[list[Named] | None]:
    """Each plant's cost of a step and its terminal cost, with the constraints' penalties."""
    if cost is None and terminal is None and not constraints and not has_requirements:
        raise ValueError(
            "There is nothing to tune for. Give a `cost`, `requirements` or `constraints`."
        )
    both = [
        None if given is None else _one_each(given, name, len(plants))
        for given, name in ((cost, "cost"), (terminal, "terminal"))
    ]
    for name, constraint in constraints.items():
        if constraint.penalty is not None:
            charge, nothing = as_cost(constraint.charge, name), as_cost(lambda s: 0.0, name)
            before = both[constraint.terminal] or [(name, nothing)] * len(plants)
            charged = {id(own): (f"{label} with {name}", own + charge) for label, own in before}
            on = chosen(constraint.plants, plants, f"{name}.plants", "plant")
            both[constraint.terminal] = [
                charged[id(x[1])] if on[i] else x for i, x in enumerate(before)
            ]
    return both


def _one_each(cost: Any, name: str, plants: int) -> list[Named]:
    if not isinstance(cost, list | tuple):
        return [(name, as_cost(cost, name))] * plants
    if len(cost) != plants:
        raise ValueError(
            f"{name} is a list of {len(cost)}, but a list gives one cost to each plant and there are "
            f"{plants}. To combine costs, add them with +."
        )
    return [(f"{name}[{i}]", as_cost(each, f"{name}[{i}]")) for i, each in enumerate(cost)]
