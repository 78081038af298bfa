"""The weighted cost of each plant and scenario apart, so that the worst can be minimised (§18)."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cached_property

import numpy as np

from robustune.problem.objective import Objective
from robustune.problem.quadratic import Quadratics


class Shares:
    """`quadratics` makes a linear-quadratic problem with other weights, if this is one."""

    def __init__(
        self,
        objective: Objective,
        quadratics: Callable[[np.ndarray], Quadratics] | None,
        samples: int,
    ) -> None:
        self.objective, self._quadratics, self.samples = objective, quadratics, samples
        self._alone: dict[int, tuple[Objective, Quadratics | None]] = {}

    @cached_property
    def _columns(self) -> list[Quadratics]:
        assert self._quadratics
        weights = self.objective.weights
        return [self._quadratics(weights * unit) for unit in np.eye(weights.shape[1])]

    def pooled(self, runs: np.ndarray) -> np.ndarray:
        """Added over the samples of each scenario."""
        return runs.reshape(len(runs), -1, self.samples, *runs.shape[2:]).sum(axis=2)

    def at(self, theta: np.ndarray, steps: int) -> tuple[np.ndarray, np.ndarray]:
        """The values by plant and scenario, and their gradients. One of weight 0 is never the worst."""
        if self._quadratics:
            each = [column.each(theta) for column in self._columns]
            values, gradients = (np.stack(x, axis=1) for x in zip(*each, strict=True))
        else:
            values, gradients = map(self.pooled, self.objective.gradients(theta, steps))
        return np.where(
            (self.pooled(self.objective.weights) > 0) | (values == math.inf), values, -math.inf
        ), gradients

    def worst(self, theta: np.ndarray, steps: int) -> tuple[Objective, Quadratics | None]:
        """The same problem with no weight but on the run that costs most at θ."""
        weights, worst = self.objective.weights, int(self.at(theta, steps)[0].argmax())
        if worst not in self._alone:
            alone = weights * (np.arange(weights.size) // self.samples == worst).reshape(
                weights.shape
            )
            quadratics = self._quadratics(alone) if self._quadratics else None
            self._alone = {worst: (self.objective.but(self.objective.cases, alone), quadratics)}
        return self._alone[worst]
