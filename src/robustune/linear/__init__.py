"""Linear-quadratic design: Riccati equations, regulators, estimators and linearisation."""

from robustune.linear.equations import care, dare, riccati_recursion
from robustune.linear.estimation import kalman, lqg
from robustune.linear.operating import equilibrium, linearize
from robustune.linear.regulator import lqr
from robustune.linear.semidefinite import sdp

__all__ = [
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
