"""The value of one trajectory and its derivatives, written once for every executor.

A sweep sees only a `System`, made from parameters `p` by a function `build`, so `p` may be any
pytree of leaves: gains, plant or cost parameters, the start. A trajectory yields an array of
outputs, and derivatives are those of their sum with given weights.
"""

from robustune.sweeps.adjoint import gradient, hessian_products
from robustune.sweeps.diagonal import hessian_blocks
from robustune.sweeps.forward import sensitivities, sensitivity_products
from robustune.sweeps.rollout import Horizon, System, rollout
from robustune.sweeps.second_order import hessian

__all__ = [
    "Horizon",
    "System",
    "gradient",
    "hessian",
    "hessian_blocks",
    "hessian_products",
    "rollout",
    "sensitivities",
    "sensitivity_products",
]
