"""Plants, a policy and a cost, joined into one function of the policy's parameters."""

from robustune.problem.noise import Noise
from robustune.problem.problem import Evaluation, Problem
from robustune.problem.scenario import Scenario

__all__ = ["Evaluation", "Noise", "Problem", "Scenario"]
