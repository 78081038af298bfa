"""Minimising a problem's cost."""

from robustune.tuning.result import Binding, Iteration, Result
from robustune.tuning.transcription import collocation, multiple_shooting
from robustune.tuning.tune import tune

__all__ = ["Binding", "Iteration", "Result", "collocation", "multiple_shooting", "tune"]
