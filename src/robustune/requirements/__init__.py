"""What a tuned loop must do, in the terms of a specification."""

from robustune.requirements.frequency import (
    DelayMargin,
    DiskMargin,
    GainMargin,
    PhaseMargin,
    Sensitivity,
)
from robustune.requirements.requirement import Requirement
from robustune.requirements.response import (
    DisturbancePeak,
    Envelope,
    Overshoot,
    PeakInput,
    RecoveryTime,
    SettlingTime,
)
from robustune.requirements.resting import PoleDamping, PoleDecay, PoleFrequency, SteadyStateError

__all__ = [
    "DelayMargin",
    "DiskMargin",
    "DisturbancePeak",
    "Envelope",
    "GainMargin",
    "Overshoot",
    "PeakInput",
    "PhaseMargin",
    "PoleDamping",
    "PoleDecay",
    "PoleFrequency",
    "RecoveryTime",
    "Requirement",
    "Sensitivity",
    "SettlingTime",
    "SteadyStateError",
]
