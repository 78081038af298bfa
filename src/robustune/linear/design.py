"""What the linear-quadratic designs share: a plant's matrices, with a cost's weights on its states."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from robustune.algebra.riccati import Equation
from robustune.costs import Quadratic
from robustune.costs.cost import Cost, as_cost
from robustune.describing.snapshot import shaped
from robustune.plants.models import Matrices
from robustune.problem.open_loop import OpenLoop
from robustune.problem.wiring import example_step


class Weighted(NamedTuple):
    """A cost's matrices, and the state and input that it is measured from."""

    weights: Any
    goal: np.ndarray | None
    u_goal: np.ndarray | None

    @staticmethod
    def of(loop: OpenLoop, cost: Any, name: str = "cost") -> Weighted:
        centred, goals = (cost, (None, None))
        if isinstance(cost, Quadratic):
            centred, goals = Quadratic(cost.Q, cost.R, cost.N), (cost.goal, cost.u_goal)
        checked: Cost = as_cost(centred, name)
        terms = checked.terms(example_step(loop.core, (), shaped()), name, "plant")
        if terms.weights is None:
            raise TypeError(
                f"{name} must be a costs.Quadratic or costs.Tracking. For any other, use tune."
            )
        loop.core.require_meaningful_state("plant", f"{name} weighs", terms.reads_state)
        return Weighted(terms.weights, *goals)

    def equation(self, m: Matrices, discrete: bool) -> Equation:
        w, nominal_T = self.weights, m.nominal.swapaxes(-1, -2)
        Q = nominal_T @ w.Q @ m.nominal + m.C.swapaxes(-1, -2) @ w.on_y @ m.C
        return Equation(m.A, m.B, Q, w.R, nominal_T @ w.N, discrete)


def linear_matrices(loop: OpenLoop, design: str) -> Matrices:
    if not loop.plant.is_linear:
        raise ValueError(
            f"{design} needs a linear plant. Use linear.linearize(plant, at=...) first."
        )
    return loop.plant.model.matrices()
