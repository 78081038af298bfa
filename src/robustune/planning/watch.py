"""Hard constraints as one vector of watched values on each step, with a range for each."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from robustune.costs.cost import End, Step
from robustune.planning.fleet import Fleet
from robustune.planning.prices import FEASIBLE, Ranges
from robustune.problem.wiring import Wiring
from robustune.requirements.constraints import Constraint
from robustune.requirements.requirement import chosen


class Watch:
    """`fleet` is that of the `bare` wiring, with a probe for each constraint."""

    def __init__(self, wiring: Wiring, constraints: dict[str, Constraint], copies: int = 1) -> None:
        self.bare = wiring
        if constraints:
            probes = ((name, rule.fn, rule.terminal) for name, rule in constraints.items())
            wiring = wiring.watching(*probes, costs=True)
        self.fleet, self.constraints = Fleet(wiring, copies), constraints
        self._probes = wiring.batches[0].example.probes
        self.sizes = [probe.fn.size for probe in self._probes]
        for (name, rule), size in zip(constraints.items(), self.sizes, strict=True):
            if other := {rule.low.size, rule.high.size} - {1, size}:
                raise ValueError(f"{name} has {size} values, but its limits have {other.pop()}.")

    def reads(self, field: str) -> bool:
        return any(
            probe.fn.reads((End if probe.terminal else Step)._fields.index(field))
            for probe in self._probes
        )

    def ranges(
        self, plants: Sequence[Any], scenarios: Sequence[Any], steps: int, from_start: bool
    ) -> Ranges | None:
        """Unless `from_start`, limits on the first state alone are left out, as nothing can move it."""
        if not self.constraints:
            return None
        shape = steps + 1, len(plants), len(scenarios), sum(self.sizes)
        low, high, edge = np.full(shape, -np.inf), np.full(shape, np.inf), 0
        for (name, rule), probe in zip(self.constraints.items(), self._probes, strict=True):
            times = np.arange(steps) if probe.reads_input else np.arange(not from_start, steps + 1)
            where = np.ix_(
                times[-1:] if rule.terminal else times,
                chosen(rule.plants, plants, f"{name}.plants", "plant"),
                chosen(rule.scenarios, scenarios, f"{name}.scenarios", "scenario"),
                edge + np.arange(probe.fn.size),
            )
            low[where], high[where], edge = rule.low, rule.high, edge + probe.fn.size
        return Ranges.of(
            *(side[:, self.fleet.order].reshape(steps + 1, -1) for side in (low, high))
        )

    def missed(self, ranges: Ranges, watched: np.ndarray, scale: np.ndarray) -> str:
        """In words, the value that is furthest outside its limits; nothing if none is."""
        with np.errstate(invalid="ignore"):
            excess = np.maximum(watched - ranges.high, ranges.low - watched)
        k, column = np.unravel_index(np.argmax(excess / scale), excess.shape)
        if excess[k, column] <= FEASIBLE * scale[column]:
            return ""
        order = self.fleet.order
        name = np.repeat(list(self.constraints), self.sizes)[column % sum(self.sizes)]
        plant = self.fleet.wiring.names[order[column * len(order) // len(scale)]]
        return f"{name} is missed by {excess[k, column]:.3g} at step {k} on {plant}"

    def by_constraint(self, values: np.ndarray) -> dict[str, np.ndarray]:
        """From the shape of the ranges to (plants, scenarios, steps + 1 unless terminal, entries)."""
        ranks = self.fleet.ranks
        values = values.reshape(len(values), len(ranks), -1, sum(self.sizes))[:, ranks]
        parts = np.split(values.transpose(1, 2, 0, 3), np.cumsum(self.sizes)[:-1], axis=3)
        pairs = zip(self.constraints.items(), parts, strict=True)
        return {name: part[:, :, -1] if rule.terminal else part for (name, rule), part in pairs}
