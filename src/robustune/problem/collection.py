"""A closed loop whose policy falls into blocks, and where each block lies in θ."""

from __future__ import annotations

import functools
import itertools
import math
from dataclasses import dataclass, replace
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from robustune.policies.blocks import Blocks, taken
from robustune.policies.parameters import Parameters
from robustune.policies.policy import Ports
from robustune.problem.loop import ClosedLoop
from robustune.sweeps.tallies import InUse, Table


class Layout:
    """A block lists its entries of each parameter that is tuned, even the entries that are fixed.

    `places` has a row for each block: each entry's place in θ, or `size` if it is fixed.
    """

    def __init__(self, blocks: Blocks, places: dict[str, np.ndarray], size: int) -> None:
        self.blocks, self.size = blocks, size
        self.count, self.at_once = blocks.count, blocks.at_once
        self.shapes = {name: x.shape[len(blocks.shape) :] for name, x in places.items()}
        self.places = np.hstack([x.reshape(self.count, -1) for x in places.values()])
        self.width = self.places.shape[1]
        self.triangle = self.width * (self.width + 1) // 2  # entries of a symmetric block

    @staticmethod
    def of(parameters: Parameters, ports: Ports) -> Layout | None:
        """None unless every tuned parameter belongs to a block."""
        blocks, size = parameters.policy._blocks(ports), len(parameters.theta)
        if blocks is None or not size:
            return None
        places = {name: x for name, x in parameters.places().items() if (x < size).any()}
        return Layout(blocks, places, size) if set(places) <= set(blocks.names) else None

    @functools.cached_property
    def like_theta(self) -> Table:
        first, stride = self.places[0], self.places[min(1, self.count - 1)] - self.places[0]
        if np.array_equal(self.places, first + stride * np.arange(self.count)[:, None]):
            return Table((self.size,), lambda numbers: first + stride * numbers[:, None])
        return Table((self.size,), lambda numbers: taken(self.places, numbers))


@dataclass(frozen=True)
class Collected(ClosedLoop):
    """The `Collection` that sweeps run."""

    layout: Any = None
    tables: Any = None  # the parameters, in a form to take rows from

    def in_use(self, k: Array, z: Any) -> InUse:
        blocks, shapes = self.layout.blocks, self.layout.shapes
        index, found = blocks.find(k, self.y(k, z) - self.r(k))
        rows = blocks.rows(self.tables, index)
        edges = itertools.accumulate(map(math.prod, shapes.values()), initial=0)
        spans = dict(zip(shapes, itertools.pairwise(edges), strict=True))

        def build(values: Array) -> ClosedLoop:
            tuned = {
                name: values[:, a:b].reshape(-1, *shapes[name]) for name, (a, b) in spans.items()
            }

            def act(params: Any, k: Array, t: Array, memory: Any, y: Array, r: Array) -> Any:
                return blocks.act(rows | tuned, found, k, y - r), memory

            return replace(self, law=replace(self.law, act=act))

        values = jnp.hstack([rows[name].reshape(blocks.at_once, -1) for name in shapes])
        return InUse(blocks.numbers(index), values, build)
