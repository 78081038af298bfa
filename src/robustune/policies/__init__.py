"""Controller structures, whose parameters are tuned."""

from robustune.policies.function import Function, Network
from robustune.policies.linear import Linear
from robustune.policies.policy import Policy
from robustune.policies.sequence import Sequence
from robustune.policies.state_space import StateSpace

__all__ = ["Function", "Linear", "Network", "Policy", "Sequence", "StateSpace"]
