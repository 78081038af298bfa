"""Model following (§16): the cost of stepping otherwise than a chosen model would."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from jax import Array

from robustune.costs.cost import Cost, End, Step, Terms
from robustune.describing import inputs
from robustune.describing.inputs import counted
from robustune.describing.leaves import Sparse, pytree
from robustune.describing.snapshot import snapshot


@dataclass(frozen=True, eq=False)
class ModelFollowing(Cost):
    """`e'Qe`, where `e` is the next nominal state less the one that `model` wants (eq. 87).

    `model` is a matrix A, which wants `A x`, or a function of `s`. `Q` is given as for `Quadratic`.
    """

    model: Any
    Q: Any = 1

    def __post_init__(self) -> None:
        object.__setattr__(self, "Q", inputs.array(self.Q, "Q"))
        if not callable(self.model):
            object.__setattr__(self, "model", inputs.array(self.model, "model"))

    def terms(self, s: Step | End, name: str, plant: str) -> Terms:
        if isinstance(s, End):
            raise ValueError(f"{name} follows a model, but no state comes after the last.")
        nx = s.x.shape[0]
        reason = f"{plant} has {counted(nx, 'nominal state')}"
        Q = inputs.square(self.Q, f"{name}.Q", nx, reason)
        if not callable(self.model) and self.model.shape != (nx, nx) and self.model.size * nx != 1:
            raise ValueError(
                f"{name}.model has shape {self.model.shape}, but {reason}, so it needs {(nx, nx)}."
            )
        model = self.model if callable(self.model) else lambda s: self.model.reshape(nx, nx) @ s.x
        wanted = snapshot(model, f"{name}.model", {"s": s}, (nx,), f"the next state, and {reason}")
        return Terms((_Mismatch(wanted, Sparse(Q)),), inputs.is_semidefinite(Q), reads_state=True)


@pytree
class _Mismatch:
    wanted: Any
    Q: Any

    def __call__(self, s: Step) -> Array:
        error = s.x_next - self.wanted(s)
        return error @ (self.Q @ error)
