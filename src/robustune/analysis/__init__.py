"""Evidence about one plant under one policy."""

from robustune.algebra.margins import Margins
from robustune.analysis.frequency import FrequencyResponse, frequency_response, margins
from robustune.analysis.simulation import Simulation, simulate
from robustune.analysis.stability import Stability, stability
from robustune.analysis.step import StepMetrics, step_metrics
from robustune.analysis.validation import validate
from robustune.problem.judging.report import Check, Report

__all__ = [
    "Check",
    "FrequencyResponse",
    "Margins",
    "Report",
    "Simulation",
    "Stability",
    "StepMetrics",
    "frequency_response",
    "margins",
    "simulate",
    "stability",
    "step_metrics",
    "validate",
]
