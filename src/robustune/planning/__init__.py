"""Inputs planned over time: once by `ddp`, or again on every step by `MPC`."""

from robustune.planning.decision import Decision, MPCWarning
from robustune.planning.mpc import MPC
from robustune.planning.optimal import ddp
from robustune.planning.result import Planned

__all__ = ["MPC", "Decision", "MPCWarning", "Planned", "ddp"]
