"""Evidence about one plant under one policy."""

from robustune.analysis.simulation import Simulation, simulate
from robustune.analysis.stability import Stability, stability

__all__ = ["Simulation", "Stability", "simulate", "stability"]
