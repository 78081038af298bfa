"""Tune one controller to work on many plant models at once."""

import jax

from robustune import costs, policies
from robustune.analysis import simulate, stability
from robustune.plants import Plant
from robustune.problem import Problem
from robustune.tuning import tune

__all__ = ["Plant", "Problem", "costs", "policies", "simulate", "stability", "tune"]

# On import, or a user's own jnp.array constants would be rounded before they reach us.
jax.config.update("jax_enable_x64", True)
