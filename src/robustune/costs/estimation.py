"""The cost of an observer's error (§11)."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
from jax import Array

from robustune.costs.cost import Cost, End, Step, Terms
from robustune.describing import inputs
from robustune.describing.inputs import counted
from robustune.describing.leaves import Sparse, pytree


@dataclass(frozen=True, eq=False)
class Estimation(Cost):
    """`e'Qe`, where `e` is the nominal state less the first entries of the policy's memory.

    There an `Observer` or a `KalmanFilter` keeps its prediction of the state.
    """

    Q: Any = 1

    def __post_init__(self) -> None:
        object.__setattr__(self, "Q", inputs.array(self.Q, "Q"))

    def terms(self, s: Step | End, name: str, plant: str) -> Terms:
        nx = s.x.shape[0]
        reason = f"{plant} has {counted(nx, 'nominal state')}"
        if np.size(s.memory) < nx:
            raise ValueError(
                f"{name} needs a policy that estimates the state, such as an Observer: {reason}."
            )
        Q = inputs.square(self.Q, f"{name}.Q", nx, reason)
        return Terms((_Error(Sparse(Q)),), inputs.is_semidefinite(Q), reads_state=True)


@pytree
class _Error:
    Q: Any

    def __call__(self, s: Step | End) -> Array:
        error = s.x - s.memory[: len(s.x)]
        return error @ (self.Q @ error)
