"""The steady-state Kalman filter, and the regulator built on it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from robustune.algebra.riccati import Equation
from robustune.linear.design import Weighted, as_noise, linear_matrices
from robustune.plants import Plant
from robustune.plants.models import Matrices
from robustune.policies import StateSpace
from robustune.problem.noise import Noise
from robustune.problem.open_loop import OpenLoop

_IN_AN_ESTIMATORS_WORDS = {
    "no input moves it": "no output sees it",
    "the inputs barely reach": "the outputs barely see",
    "costs nothing": "gets no process noise",
    "weight in Q": "process noise",
    "Give each input a cost": "Give each output some measurement noise",
    "R is singular": "the measurement noise is singular",
    "R + B'PB": "that of the innovation",
}


@dataclass(frozen=True, eq=False)
class Kalman:
    """Here x̂ is the estimate before this step's measurement, and e = y - C x̂."""

    L: np.ndarray  #: the predictor's gain: x̂' = A x̂ + B u + L e, a rate in continuous time
    M: np.ndarray | None  #: the filter's gain: x̂ + M e uses this measurement too. Discrete only
    P: np.ndarray  #: the covariance of x - x̂


def kalman(plant: Plant, noise: Noise) -> Kalman:
    """The gains of the best linear estimator. Noise that enters both state and output is allowed for."""
    return _estimator(linear_matrices(OpenLoop(plant), "kalman"), noise, bool(plant.dt))


def _estimator(m: Matrices, noise: Noise, discrete: bool) -> Kalman:
    W, V, cross = as_noise(noise).moments(m.G, m.H, "plant")
    try:
        dual = Equation(m.A.T, m.C.T, W, V, cross, discrete).solve()
    except ValueError as error:
        cause = str(error).partition(": ")[2]
        for regulators, estimators in _IN_AN_ESTIMATORS_WORDS.items():
            cause = cause.replace(regulators, estimators)
        raise ValueError(f"There is no stable estimator: {cause}") from None
    M = np.linalg.solve(m.C @ dual.P @ m.C.T + V, m.C @ dual.P).T if discrete else None
    return Kalman(dual.K.T, M, dual.P)


def lqg(plant: Plant, cost: Any, noise: Noise, *, form: str = "current") -> StateSpace:
    """The policy with the least average cost: the regulator's gain on the Kalman estimate.

    In discrete time the "current" form lets u respond to this step's y. The "predictor" form does
    not, which leaves a sample for computing.
    """
    if form not in ("current", "predictor"):
        raise ValueError(f"form is {form!r}, but it must be 'current' or 'predictor'.")
    loop = OpenLoop(plant)
    m, weighted = linear_matrices(loop, "lqg"), Weighted.of(loop, cost).about_zero("lqg")
    discrete = bool(plant.dt)
    equation, estimator = weighted.equation(m, discrete), _estimator(m, noise, discrete)
    regulator, D = equation.solve(), np.zeros((plant.nu, len(m.C)))
    direct = form == "current" and estimator.M is not None
    if direct:
        foreseen = equation.N.T @ estimator.M + m.B.T @ regulator.P @ estimator.L
        D = np.linalg.solve(equation.gain_terms(regulator.P)[0], foreseen)
    C = regulator.K - D @ m.C
    policy = StateSpace(
        m.A - estimator.L @ m.C - m.B @ C, estimator.L - m.B @ D, C, D if direct else None
    )
    return policy._but(_ports=loop.ports)
