"""The cost of linear-quadratic design."""

from __future__ import annotations

import functools
from dataclasses import KW_ONLY, dataclass
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.custom_derivatives import SymbolicZero

from robustune.costs.cost import Cost, End, Step, Terms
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
        for name, value in vars(self).items():
            if value is not None or name == "Q":
                object.__setattr__(self, name, inputs.array(value, name))

    def terms(self, s: Step | End, name: str, plant: str) -> Terms:
        nx = s.x.shape[0]
        states = f"{plant} has {counted(nx, 'nominal state')}"
        Q = _square(self.Q, f"{name}.Q", nx, states)
        goal = inputs.vector(0 if self.goal is None else self.goal, f"{name}.goal", nx, "state")
        aim = None if self.goal is None else goal
        if isinstance(s, End):
            if any(part is not None and part.any() for part in (self.R, self.N)):
                raise ValueError(
                    f"{name} has R or N, but no input follows the last state. Give Q alone."
                )
            return Terms((_Form(Sparse(Q), Sparse(goal)),), _is_semidefinite(Q), aim)
        nu = s.u.shape[0]
        R = _square(
            np.array(0.0) if self.R is None else self.R,
            f"{name}.R",
            nu,
            f"{plant} has {counted(nu, 'input')}",
        )
        N = np.zeros((nx, nu)) if self.N is None else self.N
        if N.shape != (nx, nu) and not (N.ndim < 2 and N.size == nx * nu and 1 in (nx, nu)):
            raise ValueError(
                f"{name}.N has shape {N.shape}, but {states} and {counted(nu, 'input')}, so it needs "
                f"shape {(nx, nu)}."
            )
        N = N.reshape(nx, nu)
        u_goal = inputs.vector(
            0 if self.u_goal is None else self.u_goal, f"{name}.u_goal", nu, "input"
        )
        form = _Form(
            Sparse(Q), Sparse(goal), Sparse(R), Sparse(u_goal), Sparse(2 * N) if N.any() else None
        )
        return Terms((form,), _is_semidefinite(np.block([[Q, N], [N.T, R]])), aim)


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


@jax.custom_jvp
def _form(symmetric: Array, x: Array) -> Array:
    return x @ (symmetric @ x)


@functools.partial(_form.defjvp, symbolic_zeros=True)
def _form_derivative(values: Any, changes: Any) -> tuple[Array, Any]:
    """Symmetry makes the product rule's two terms equal, which halves the work."""
    (S, x), (dS, dx) = values, changes
    Sx = S @ x
    change = 0.0 if isinstance(dx, SymbolicZero) else 2 * (Sx @ dx)
    return x @ Sx, change if isinstance(dS, SymbolicZero) else change + x @ (dS @ x)


def _square(weight: np.ndarray, name: str, size: int, reason: str) -> np.ndarray:
    if weight.shape in ((), (size,)):
        return weight * np.eye(size)
    if weight.shape != (size, size):
        raise ValueError(
            f"{name} has shape {weight.shape}, but {reason}, so it needs shape {(size, size)}, a "
            f"list of {size} for a diagonal, or one number."
        )
    return (weight + weight.T) / 2


def _is_semidefinite(symmetric: np.ndarray) -> bool:
    eigenvalues = np.linalg.eigvalsh(symmetric)
    return bool(eigenvalues[0] >= -1e-14 * eigenvalues[-1])
