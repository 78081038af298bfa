"""Learning from runs: policies by stochastic gradients."""

from robustune.learning.gradients import Learned, ppo, reinforce, sampled_gradient, trpo
from robustune.learning.judging import Episodes, episodes

__all__ = ["Episodes", "Learned", "episodes", "ppo", "reinforce", "sampled_gradient", "trpo"]
