"""From one batch of noisy runs to the next parameters: REINFORCE, TRPO and PPO.

Each step changes the policy by a mean KL divergence of about `divergence`.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from robustune.learning.adam import Adam
from robustune.learning.surrogate import Surrogate

_CG_ITERATIONS = 20
_BACKTRACKS = 8


class Update(Protocol):
    def __call__(self, model: Surrogate, adam: Adam) -> tuple[np.ndarray, Adam]:
        """The next θ, and what it remembers between batches."""


@dataclass
class Natural:
    """TRPO: Δθ = -√(2δ / g'F⁻¹g) F⁻¹g, halved until the batch predicts a gain within the region."""

    divergence: float

    def __call__(self, model: Surrogate, adam: Adam) -> tuple[np.ndarray, Adam]:
        from scipy.sparse.linalg import LinearOperator, cg  # slow to import

        free = model.free(gradient := model.at(model.theta).gradient)
        gradient = _unit(gradient * free)
        damping = 1e-5 * gradient @ model.fisher(gradient) + 1e-300
        fisher = LinearOperator(
            [len(free)] * 2, lambda v: free * model.fisher(v) + damping * v, dtype=float
        )
        direction, _ = cg(fisher, gradient, maxiter=_CG_ITERATIONS, rtol=1e-4)
        step = model.stride(direction, self.divergence)
        for halvings in range(_BACKTRACKS + 1):
            predicted = model.at(theta := model.within(model.theta - step / 2**halvings))
            if predicted.cost < 0 and predicted.divergence < 1.5 * self.divergence:
                return theta, adam
        return model.theta, adam


@dataclass
class Descent:
    """REINFORCE: one step of Adam. Its rate is whatever keeps to the divergence, so it needs no units."""

    divergence: float
    momentum: float = 0.5

    def __call__(self, model: Surrogate, adam: Adam) -> tuple[np.ndarray, Adam]:
        return self.step(model, model.theta, model.at(model.theta).gradient, adam)

    def step(
        self, model: Surrogate, theta: np.ndarray, gradient: np.ndarray, adam: Adam
    ) -> tuple[np.ndarray, Adam]:
        direction, adam = adam.after(_unit(gradient * model.free(gradient)), self.momentum, 0.99)
        return model.within(theta - model.stride(direction, self.divergence)), adam


@dataclass
class Proximal:
    """PPO: several such steps on the clipped surrogate, drawn back if together they go too far.

    Steps of one length circle a minimum and do not settle, so the best point on the way is taken.
    """

    divergence: float
    epochs: int
    clip: float

    def __call__(self, model: Surrogate, adam: Adam) -> tuple[np.ndarray, Adam]:
        descent, own, tried = Descent(self.divergence / self.epochs, 0.8), Adam(), []
        predicted = model.at(theta := model.theta)
        for _ in range(self.epochs):
            theta, own = descent.step(model, theta, predicted.gradient, own)
            tried.append((theta, predicted := model.at(theta, self.clip)))
        theta, predicted = min(tried, key=lambda pair: pair[1].cost)
        excess = max(predicted.divergence / self.divergence, 1)
        return model.theta + (theta - model.theta) / math.sqrt(excess), adam


def _unit(vector: np.ndarray) -> np.ndarray:
    vector = vector / max(abs(vector).max(), 1e-300)
    return vector / max(float(np.linalg.norm(vector)), 1)
