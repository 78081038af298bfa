"""One policy on one problem, judged once for all the plots and tables that show it."""

from __future__ import annotations

from functools import cached_property
from typing import Any

import numpy as np

from robustune.analysis.posing import posed
from robustune.analysis.validation import reported
from robustune.problem.judging.report import Report
from robustune.requirements.frequency import Verified

_ALL_NAMED, _WORST_NAMED = 8, 5


class Study:
    def __init__(self, problem: Any, policy: Any, plants: Any) -> None:
        self.problem = posed(problem, policy, plants)
        self.judge, self.theta = self.problem._judge, self.problem.theta
        self.labels, self.dt = self.judge.labels, self.judge.wiring.ports.dt
        self.rest = self.judge.rest(self.theta)

    @cached_property
    def report(self) -> Report:
        return reported(self.problem, self.rest)

    @cached_property
    def named(self) -> list[int]:
        """The plants that have a colour of their own: all of a few, or the worst of many."""
        if len(self.labels) <= _ALL_NAMED:
            return list(range(len(self.labels)))
        return self.report.worst_plants(_WORST_NAMED).tolist()

    @cached_property
    def loops(self) -> list[tuple[int, Verified]]:
        """Each with its plant's number. A nonlinear plant has one for each equilibrium."""
        return [
            (int(batch.plants[row]), loop)
            for batch, loops in zip(self.judge.batches, self.rest.loops, strict=True)
            for row, loop in loops.items()
        ]

    def listed(self, plants: np.ndarray) -> str:
        """The names of the first few in a mask."""
        names = [self.labels[i] for i in np.flatnonzero(plants).tolist()]
        return ", ".join(names[:3]) + f" and {len(names) - 3:,} more" * (len(names) > 3)

    def described(self, demand: Any) -> str:
        own, count = demand.requirement, int(demand.plants.sum())
        where = self.listed(demand.plants) if count <= 2 else f"{count:,} plants"
        return f"{own}{' (soft)' * (not own.hard)}{f', on {where}' * (count < len(self.labels))}"
