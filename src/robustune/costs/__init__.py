"""What is to be made small."""

from robustune.costs.cost import Cost, Function, Step
from robustune.costs.estimation import Estimation
from robustune.costs.following import ModelFollowing
from robustune.costs.quadratic import Quadratic, Tracking
from robustune.costs.reward import Reward

__all__ = [
    "Cost",
    "Estimation",
    "Function",
    "ModelFollowing",
    "Quadratic",
    "Reward",
    "Step",
    "Tracking",
]
