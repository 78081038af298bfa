"""Linear-quadratic design: Riccati equations, regulators, estimators and linearisation."""

from robustune.algebra.riccati import Solution
from robustune.linear.equations import Recursion, care, dare, riccati_recursion
from robustune.linear.estimation import Kalman, kalman, lqg
from robustune.linear.operating import Equilibrium, equilibrium, linearize
from robustune.linear.regulator import Regulator, lqr
from robustune.linear.semidefinite import Program, sdp

__all__ = [
    "Equilibrium",
    "Kalman",
    "Program",
    "Recursion",
    "Regulator",
    "Solution",
    "care",
    "dare",
    "equilibrium",
    "kalman",
    "linearize",
    "lqg",
    "lqr",
    "riccati_recursion",
    "sdp",
]
