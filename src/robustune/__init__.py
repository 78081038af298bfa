"""Tune one controller to work on many plant models at once."""

import jax

from robustune import (
    analysis,
    bellman,
    costs,
    learning,
    linear,
    plants,
    policies,
    requirements,
    robustness,
    simplify,
    tuning,
)
from robustune.analysis import margins, simulate, stability, validate
from robustune.bellman import dynamic_programming
from robustune.linear import lqr
from robustune.output import export_c, load, plots, save
from robustune.output.page import write_report
from robustune.planning import MPC, ddp
from robustune.plants import Plant, families
from robustune.problem import Noise, Problem, Scenario
from robustune.requirements import constraints
from robustune.robustness import basin
from robustune.tuning import tune

__all__ = [
    "MPC",
    "Noise",
    "Plant",
    "Problem",
    "Scenario",
    "analysis",
    "basin",
    "bellman",
    "constraints",
    "costs",
    "ddp",
    "dynamic_programming",
    "export_c",
    "families",
    "learning",
    "linear",
    "load",
    "lqr",
    "margins",
    "plants",
    "plots",
    "policies",
    "requirements",
    "robustness",
    "save",
    "simplify",
    "simulate",
    "stability",
    "tune",
    "tuning",
    "validate",
    "write_report",
]

# On import, or a user's own jnp.array constants would be rounded before they reach us.
jax.config.update("jax_enable_x64", True)
