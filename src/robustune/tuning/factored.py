"""A linear-quadratic problem under a low-rank gain: the dense one's derivatives, and the chain rule."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from robustune.policies.low_rank import LowRank
from robustune.policies.parameters import Parameters
from robustune.problem import Problem
from robustune.problem.quadratic import Quadratics

_FACTORS = "P2", "Kr", "P1"


def factored(problem: Problem) -> Quadratics | None:
    """If the policy is a `LowRank`, and its gain alone would make the problem linear-quadratic."""
    policy, wiring = problem.policy, problem._route.calm.wiring
    plain = problem.duration is None and problem.combine == "sum" and not problem._demands
    if not (isinstance(policy, LowRank) and plain and wiring.linear_plants):
        return None
    places = problem._parameters.places()
    offsets_move = min(places["u0"].min(), places["y0"].min()) < len(problem.theta)
    if offsets_move or not all(terms.weights for terms in wiring.costs):
        return None
    dense = problem.but(policy=policy.dense)._route.quadratics
    return dense and Factored(dense, problem._parameters)


class Factored(Quadratics):
    def __init__(self, dense: Quadratics, parameters: Parameters) -> None:
        vars(self).update(vars(dense), low=parameters.low, high=parameters.high)
        self.parameters = parameters
        self.fixed = np.zeros(0)  # so that it is not taken for a free gain, with one minimum
        places = np.concatenate([parameters.places()[name].ravel() for name in _FACTORS])
        self.free = places.argsort(kind="stable")[: len(parameters.theta)]

    def factors(self, theta: np.ndarray) -> list[np.ndarray]:
        params = self.parameters.params_at(np.nan_to_num(theta))
        return [params[name] for name in _FACTORS]

    def gain(self, theta: np.ndarray) -> np.ndarray:
        return np.linalg.multi_dot(self.factors(theta))

    def jacobian(self, theta: np.ndarray) -> np.ndarray:
        """Of K's entries by θ."""
        P2, Kr, P1 = self.factors(theta)
        sides = (np.eye(len(P2)), Kr @ P1), (P2, P1), (P2 @ Kr, np.eye(P1.shape[1]))
        return np.hstack([np.kron(left, right.T) for left, right in sides])[:, self.free]

    def curvature(self, theta: np.ndarray, of: Callable[..., np.ndarray]) -> np.ndarray:
        J = self.jacobian(theta)
        return J.T @ super().curvature(theta, of) @ J

    def evaluate(self, theta: np.ndarray, order: int) -> tuple[Any, ...]:
        value, *rest = super().evaluate(theta, order)
        if not order or not math.isfinite(value):
            return value, *rest
        bent = [rest[1] + self._bending(theta, rest[0])] if order == 2 else []
        return value, rest[0] @ self.jacobian(theta), *bent

    def _bending(self, theta: np.ndarray, by_K: np.ndarray) -> np.ndarray:
        """The gradient by K, times K's second derivatives. Each couples two different factors."""
        P2, Kr, P1 = factors = self.factors(theta)
        G, (a, b) = by_K.reshape(len(P2), -1), Kr.shape
        first, second, size = np.cumsum([factor.size for factor in factors])
        upper = np.zeros((size, size))
        upper[:first, first:second] = np.einsum("ib,ac->iacb", G @ P1.T, np.eye(a)).reshape(
            first, -1
        )
        upper[:first, second:] = np.einsum("ij,ab->iabj", G, Kr).reshape(first, -1)
        upper[first:second, second:] = np.einsum("aj,bc->abcj", P2.T @ G, np.eye(b)).reshape(
            a * b, -1
        )
        return (upper + upper.T)[np.ix_(self.free, self.free)]
