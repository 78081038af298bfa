"""The cost of linear-quadratic design."""

from __future__ import annotations

import functools
from dataclasses import KW_ONLY, dataclass
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.custom_derivatives import SymbolicZero

from robustune.costs.cost import Cost, End, Step, Terms, Weights
from robustune.describing import inputs
from robustune.describing.inputs import counted
from robustune.describing.leaves import Sparse, pytree


@dataclass(frozen=True, eq=False)
class Quadratic(Cost):
    """`x'Qx + u'Ru + 2 x'Nu`, with `x` measured from `goal` and `u` from `u_goal`.

    There is no factor ½ or `dt`. For `Q` and `R`, a number means that multiple of the identity and
    a flat list means a diagonal. As a terminal cost, it has `Q` alone.
    """

    Q: Any
    R: Any = None
    N: Any = None
    _: KW_ONLY
    goal: Any = None
    u_goal: Any = None

    def __post_init__(self) -> None:
        _copy_fields(self)

    def terms(self, s: Step | End, name: str, plant: str) -> Terms:
        nx = s.x.shape[0]
        Q = inputs.square(self.Q, f"{name}.Q", nx, f"{plant} has {counted(nx, 'nominal state')}")
        goal = inputs.vector(0 if self.goal is None else self.goal, f"{name}.goal", nx, "state")
        aim = None if self.goal is None else goal
        R = _input_weight(self.R, s, name, plant)
        if isinstance(s, End):
            _input_weight(self.N, s, name, plant)
            return Terms(
                (_Form(_packed(Q), Sparse(goal)),), inputs.is_semidefinite(Q), aim, Q.any()
            )
        N = inputs.cross_term(self.N, f"{name}.N", nx, len(R))
        u_goal = inputs.vector(
            0 if self.u_goal is None else self.u_goal, f"{name}.u_goal", len(R), "input"
        )
        form = _Form(
            _packed(Q), Sparse(goal), _packed(R), Sparse(u_goal), Sparse(2 * N) if N.any() else None
        )
        weights = None if goal.any() or u_goal.any() else Weights(Q, R, N, np.zeros(s.y.shape * 2))
        joint = np.block([[Q, N], [N.T, R]])
        return Terms((form,), inputs.is_semidefinite(joint), aim, joint[:nx].any(), weights)


@dataclass(frozen=True, eq=False)
class Tracking(Cost):
    """`e'Qe + u'Ru` for the error `e = y - r`. Weights are given as for `Quadratic`."""

    Q: Any
    R: Any = None

    def __post_init__(self) -> None:
        _copy_fields(self)

    def terms(self, s: Step | End, name: str, plant: str) -> Terms:
        nx, ny = s.x.shape[0], s.y.shape[0]
        Q = inputs.square(self.Q, f"{name}.Q", ny, f"{plant} has {counted(ny, 'output')}")
        R = _input_weight(self.R, s, name, plant)
        form = _ErrorForm(_packed(Q), _packed(R) if R.any() else None)
        never_negative = inputs.is_semidefinite(Q) and (not R.any() or inputs.is_semidefinite(R))
        weights = Weights(np.zeros((nx, nx)), R, np.zeros((nx, len(R))), Q)
        return Terms((form,), never_negative, None, False, weights)


def _copy_fields(cost: Cost) -> None:
    for name, value in vars(cost).items():
        if value is not None or name == "Q":
            object.__setattr__(cost, name, inputs.array(value, name))


def _input_weight(R: np.ndarray | None, s: Step | End, name: str, plant: str) -> np.ndarray:
    if isinstance(s, Step):
        nu = s.u.shape[0]
        given = np.zeros(()) if R is None else R
        return inputs.square(given, f"{name}.R", nu, f"{plant} has {counted(nu, 'input')}")
    if R is not None and R.any():
        raise ValueError(f"{name} has R or N, but no input follows the last state. Give Q alone.")
    return np.zeros((0, 0))


@pytree
class _ErrorForm:
    Q: Any
    R: Any

    def __call__(self, s: Any) -> Array:
        return _form(self.Q, s.y - s.r) + (0.0 if self.R is None else _form(self.R, s.u))


@pytree
class _Form:
    Q: Any
    goal: Any
    R: Any = None
    u_goal: Any = None
    twice_N: Any = None

    def __call__(self, s: Any) -> Array:
        x = s.x - self.goal
        if self.R is None:
            return _form(self.Q, x)
        u = s.u - self.u_goal
        value = _form(self.Q, x) + _form(self.R, u)
        return value if self.twice_N is None else value + x @ (self.twice_N @ u)


def _packed(symmetric: np.ndarray) -> Sparse:
    """A large diagonal matrix is held as a vector, which compiles to a loop and not entry by entry."""
    is_diagonal = np.count_nonzero(symmetric) == np.count_nonzero(symmetric.diagonal())
    return Sparse(symmetric.diagonal() if is_diagonal and len(symmetric) > 48 else symmetric)


def _times(packed: Array, x: Array) -> Array:
    return packed @ x if packed.ndim == 2 else packed * x


@jax.custom_jvp
def _form(symmetric: Array, x: Array) -> Array:
    return x @ _times(symmetric, x)


@functools.partial(_form.defjvp, symbolic_zeros=True)
def _form_derivative(values: Any, changes: Any) -> tuple[Array, Any]:
    """Symmetry makes the product rule's two terms equal, which halves the work."""
    (S, x), (dS, dx) = values, changes
    Sx = _times(S, x)
    change = 0.0 if isinstance(dx, SymbolicZero) else 2 * (Sx @ dx)
    return x @ Sx, change if isinstance(dS, SymbolicZero) else change + x @ _times(dS, x)
