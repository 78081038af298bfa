"""Learning from runs: policies by stochastic gradients, and costs from demonstrations."""

from robustune.learning.gradients import Learned, ppo, reinforce, sampled_gradient, trpo
from robustune.learning.inverse.fitting import Fitted, fit_cost
from robustune.learning.judging import Episodes, episodes

__all__ = [
    "Episodes",
    "Fitted",
    "Learned",
    "episodes",
    "fit_cost",
    "ppo",
    "reinforce",
    "sampled_gradient",
    "trpo",
]
