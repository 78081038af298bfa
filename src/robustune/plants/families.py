"""Many plants from the ranges of their parameters."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from robustune.describing import inputs
from robustune.plants.plant import Plant

__all__ = ["corners", "samples"]

MOST_PLANTS = 100_000
Source = Plant | Callable[..., Plant]


def corners(source: Source, /, **ranges: tuple[float, float]) -> list[Plant]:
    """A plant for each corner of a box, named after its values. A range is `name=(low, high)`.

    `source` is a function that takes those names and returns a plant, or a plant whose `params` has them.
    """
    sides = [np.unique(pair) for pair in checked_ranges(ranges)]
    if (count := 2 ** sum(len(side) > 1 for side in sides)) > MOST_PLANTS:
        raise ValueError(
            f"{len(sides)} ranges have {count:,} corners; the limit is {MOST_PLANTS:,}. Use families.samples."
        )
    return at_points(source, list(ranges), itertools.product(*sides))


def samples(
    source: Source,
    count: int,
    /,
    *,
    seed: int = 0,
    log: str | Iterable[str] = (),
    **ranges: tuple[float, float],
) -> list[Plant]:
    """Plants that fill a box evenly, from a scrambled Sobol sequence. The arguments are as for `corners`.

    The ranges named in `log` are filled evenly in their logarithm.
    """
    from scipy.stats import qmc  # slow to import

    box, logs = checked_ranges(ranges), [log] if isinstance(log, str) else list(log)
    if (count := inputs.count(count, "count", 1)) > MOST_PLANTS:
        raise ValueError(f"count is {count:,}; the limit is {MOST_PLANTS:,}.")
    for name in logs:
        if name not in ranges or ranges[name][0] <= 0:
            raise ValueError(f"log names {name!r}, which needs a range above 0.")
    sobol = qmc.Sobol(len(box), seed=inputs.count(seed, "seed", 0))
    shares = sobol.random_base2((count - 1).bit_length())[:count].T
    columns = [
        low * (high / low) ** share if name in logs else low + (high - low) * share
        for name, (low, high), share in zip(ranges, box, shares, strict=True)
    ]
    return at_points(source, list(ranges), zip(*columns, strict=True))


def checked_ranges(ranges: dict[str, Any]) -> list[np.ndarray]:
    if not ranges:
        raise ValueError("Give at least one range, such as mass=(0.8, 1.2).")
    box = [inputs.array(pair, name) for name, pair in ranges.items()]
    for name, pair in zip(ranges, box, strict=True):
        if pair.shape != (2,):
            raise ValueError(f"{name} is {pair}, but a range is two numbers, (low, high).")
        inputs.require_ordered(pair[0], pair[1], name)
    return box


def at_points(source: Source, names: list[str], points: Iterable[Iterable[Any]]) -> list[Plant]:
    if not callable(source) and not isinstance(source, Plant):
        raise TypeError(f"A family needs a plant or a function that makes one, but got {source!r}.")
    family = []
    for point in points:
        values = dict(zip(names, map(float, point), strict=True))
        plant = varied(source, values) if isinstance(source, Plant) else source(**values)
        if not isinstance(plant, Plant):
            raise TypeError(
                f"The function must return a Plant, but returned a {type(plant).__name__}."
            )
        label = ", ".join(f"{name}={value:.4g}" for name, value in values.items())
        family.append(plant if plant.name and not isinstance(source, Plant) else plant.named(label))
    return family


def varied(plant: Plant, values: dict[str, float]) -> Plant:
    params: Any = plant.params
    replaced: Callable[[], Any]
    if isinstance(params, Mapping):
        known, replaced = dict(params), lambda: {**params, **values}
    elif hasattr(params, "_asdict"):
        known, replaced = params._asdict(), lambda: params._replace(**values)
    elif dataclasses.is_dataclass(params):
        known, replaced = vars(params), lambda: dataclasses.replace(params, **values)  # type: ignore[type-var]
    else:
        known = {}
    for name in values:
        if name not in known or np.ndim(known[name]):
            raise ValueError(
                f"The plant's params have no single number called {name!r}; they have "
                f"{', '.join(map(str, known)) or 'no names'}. Or give a function that makes the plant."
            )
    return plant.with_params(replaced())
