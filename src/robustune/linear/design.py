"""What the linear-quadratic designs share: a plant's matrices, with a cost's weights on its states."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from robustune.algebra.riccati import Equation
from robustune.costs import Quadratic
from robustune.costs.cost import Cost, Weights, as_cost
from robustune.describing.snapshot import shaped
from robustune.plants.models import Matrices
from robustune.problem.noise import Noise
from robustune.problem.open_loop import OpenLoop
from robustune.problem.wiring import example_step


class Weighted(NamedTuple):
    """A cost's matrices, and the state and input that it is measured from."""

    weights: Weights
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
                f"{name} must be one costs.Quadratic, or a sum of Quadratic and Tracking costs without "
                "goals. For any other, use tune."
            )
        loop.core.require_meaningful_state("plant", f"{name} weighs", terms.reads_state)
        return Weighted(terms.weights, *goals)

    def about_zero(self, design: str) -> Weighted:
        if any(goal is not None and goal.any() for goal in self[1:]):
            raise ValueError(
                f"{design} regulates to zero. Measure the state and input from their goals."
            )
        return self

    def equation(self, m: Matrices, discrete: bool) -> Equation:
        w, nominal_T = self.weights, m.nominal.swapaxes(-1, -2)
        Q = nominal_T @ w.Q @ m.nominal + m.C.swapaxes(-1, -2) @ w.on_y @ m.C
        return Equation(m.A, m.B, Q, w.R, nominal_T @ w.N, discrete)


def as_noise(noise: Any) -> Noise:
    if not isinstance(noise, Noise):
        raise TypeError(f"noise is {noise!r}, but it must be Noise(process=..., ...).")
    return noise


def process_noise(noise: Any, design: str) -> Noise:
    if as_noise(noise).measurement is not None:
        raise ValueError(
            f"{design} measures the state exactly. For measurement noise, use linear.lqg or tune."
        )
    return noise


def at_step(k: Any, *arrays: Any) -> list[Any]:
    """Row k of each. The first is the shortest."""
    if k not in range(len(arrays[0])):
        raise ValueError(f"k is {k}, but it must be a step from 0 to {len(arrays[0]) - 1}.")
    return [array[int(k)] for array in arrays]


def linear_matrices(loop: OpenLoop, design: str) -> Matrices:
    if not loop.plant.is_linear:
        raise ValueError(
            f"{design} needs a linear plant. Use linear.linearize(plant, at=...) first."
        )
    return loop.matrices


def on_outputs(gains: np.ndarray, C: Any) -> np.ndarray | None:
    """The same gains on y = C z, if y gives the whole state. Both may lead with time."""
    if C.shape[-2] == C.shape[-1] and (np.eye(C.shape[-1]) == C).all():
        return gains
    if not np.isfinite(C).all() or np.any(np.linalg.matrix_rank(C) < C.shape[-1]):
        return None
    return gains @ np.linalg.pinv(C)
