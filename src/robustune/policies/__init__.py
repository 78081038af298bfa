"""Controller structures, whose parameters are tuned."""

from robustune.policies.centres import Nearest, Radial
from robustune.policies.composed import Cascade, On, Stack, Sum
from robustune.policies.dynamic import Dynamic, Recurrent
from robustune.policies.features import Features
from robustune.policies.function import Function, Network
from robustune.policies.grids import Cells, Grid
from robustune.policies.linear import Linear
from robustune.policies.local import Local, Timed
from robustune.policies.low_rank import LowRank
from robustune.policies.observers import KalmanFilter, Observer
from robustune.policies.pid import PID
from robustune.policies.policy import Policy
from robustune.policies.polynomial import RST, TransferFunction
from robustune.policies.schedule import Schedule
from robustune.policies.sequence import Sequence
from robustune.policies.state_space import StateSpace
from robustune.policies.tree import Tree

__all__ = [
    "PID",
    "RST",
    "Cascade",
    "Cells",
    "Dynamic",
    "Features",
    "Function",
    "Grid",
    "KalmanFilter",
    "Linear",
    "Local",
    "LowRank",
    "Nearest",
    "Network",
    "Observer",
    "On",
    "Policy",
    "Radial",
    "Recurrent",
    "Schedule",
    "Sequence",
    "Stack",
    "StateSpace",
    "Sum",
    "Timed",
    "TransferFunction",
    "Tree",
]
