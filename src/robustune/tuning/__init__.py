"""Minimising a problem's cost."""

from robustune.tuning.result import Iteration, Result
from robustune.tuning.tune import tune

__all__ = ["Iteration", "Result", "tune"]
