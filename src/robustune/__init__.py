"""Tune one controller to work on many plant models at once."""

import jax

from robustune import analysis, costs, linear, policies
from robustune.analysis import margins, simulate, stability
from robustune.linear import lqr
from robustune.plants import Plant
from robustune.problem import Noise, Problem, Scenario
from robustune.tuning import tune

__all__ = [
    "Noise",
    "Plant",
    "Problem",
    "Scenario",
    "analysis",
    "costs",
    "linear",
    "lqr",
    "margins",
    "policies",
    "simulate",
    "stability",
    "tune",
]

# On import, or a user's own jnp.array constants would be rounded before they reach us.
jax.config.update("jax_enable_x64", True)
