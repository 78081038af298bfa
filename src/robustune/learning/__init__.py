"""Learning from runs: policies by stochastic gradients, and costs from demonstrations."""

from robustune.learning.gradients import ppo, reinforce, sampled_gradient, trpo
from robustune.learning.inverse.fitting import Fitted, fit_cost
from robustune.learning.judging import Episodes, episodes
from robustune.learning.learner import Learned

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
