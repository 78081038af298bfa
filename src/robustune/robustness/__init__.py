"""What hurts a controller most, and how far it can be trusted."""

from robustune.robustness.basins import basin
from robustune.robustness.disturbance import Opponent, worst_disturbance
from robustune.robustness.estimate import Basin, Basins
from robustune.robustness.orbits import Convergence, Cycle, convergence, cycle
from robustune.robustness.ranges import StableRange, stable_range
from robustune.robustness.rounds import Hardened, tune_against, tune_over
from robustune.robustness.worst import Worst, worst_plant

__all__ = [
    "Basin",
    "Basins",
    "Convergence",
    "Cycle",
    "Hardened",
    "Opponent",
    "StableRange",
    "Worst",
    "basin",
    "convergence",
    "cycle",
    "stable_range",
    "tune_against",
    "tune_over",
    "worst_disturbance",
    "worst_plant",
]
