"""Differential equations with events, as a `sweeps.System`. It knows nothing of control."""

from robustune.integration.flow import Fault, Flow, Pace
from robustune.integration.steppers import DormandPrince, Rosenbrock, Stepper
from robustune.integration.system import Integrated, State

__all__ = ["DormandPrince", "Fault", "Flow", "Integrated", "Pace", "Rosenbrock", "State", "Stepper"]
