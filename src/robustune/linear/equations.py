"""Riccati equations given as matrices, for the cost `x'Qx + u'Ru + 2x'Nu` and `u = -K x`."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from robustune.algebra.lyapunov import symmetric
from robustune.algebra.riccati import Equation, Solution
from robustune.compiler import require_memory
from robustune.describing import inputs
from robustune.describing.inputs import counted


def dare(
    A: ArrayLike, B: ArrayLike, Q: ArrayLike, R: ArrayLike, N: ArrayLike | None = None
) -> Solution:
    """The stabilising solution of `P = A'PA - (A'PB + N)(R + B'PB)⁻¹(B'PA + N') + Q`.

    A and R may be singular, and Q and R indefinite. If there is no such solution, the ValueError
    names the cause.
    """
    return _equation(A, B, Q, R, N, discrete=True).solve()


def care(
    A: ArrayLike, B: ArrayLike, Q: ArrayLike, R: ArrayLike, N: ArrayLike | None = None
) -> Solution:
    """The stabilising solution of `0 = A'P + PA - (PB + N) R⁻¹ (B'P + N') + Q`, as `dare`."""
    return _equation(A, B, Q, R, N, discrete=False).solve()


def _equation(A: Any, B: Any, Q: Any, R: Any, N: Any, discrete: bool) -> Equation:
    A, B = inputs.dynamics(A, B)
    n, m = B.shape
    Q = inputs.square(inputs.array(Q, "Q"), "Q", n, f"A has {counted(n, 'state')}")
    R = inputs.square(inputs.array(R, "R"), "R", m, f"B has {counted(m, 'input')}")
    return Equation(A, B, Q, R, inputs.cross_term(N, "N", n, m), discrete)


@dataclass(frozen=True, eq=False)
class Recursion:
    """The optimal gains over a finite horizon, and what they cost."""

    K: np.ndarray  #: (steps, nu, nx)
    P: np.ndarray  #: (steps + 1, nx, nx)
    noise_cost: np.ndarray  #: (steps + 1,): the sum of tr(P W) over the steps to come
    curvature: np.ndarray  #: (steps, nu, nu): R + B'PB

    def value(self, x: ArrayLike, k: int = 0) -> float:
        """The least expected cost from state x at step k."""
        x = inputs.vector(x, "x", self.P.shape[1], "state")
        return float(x @ self.P[k] @ x + self.noise_cost[k])

    def q(self, x: ArrayLike, u: ArrayLike, k: int = 0) -> float:
        """The same, if the input at step k is u."""
        x, u = (
            inputs.vector(x, "x", self.P.shape[1], "state"),
            inputs.vector(u, "u", self.K.shape[1], "input"),
        )
        return self.value(x, k) + float(
            (u + self.K[k] @ x) @ self.curvature[k] @ (u + self.K[k] @ x)
        )

    def __repr__(self) -> str:
        return f"Recursion({counted(len(self.K), 'step')}, K[0]={self.K[0]})"


def riccati_recursion(
    A: ArrayLike,
    B: ArrayLike,
    Q: ArrayLike,
    R: ArrayLike,
    N: ArrayLike | None = None,
    *,
    steps: int,
    terminal: ArrayLike = 0,
    W: ArrayLike = 0,
) -> Recursion:
    """The finite horizon, for `x' = A x + B u + w` with w of covariance `W`, and a last cost `x' terminal x`.

    Any matrix but `terminal` may vary with time, with shape `(steps, rows, columns)`.
    """
    steps = inputs.count(steps, "steps", 1)
    named = {"A": A, "B": B, "Q": Q, "R": R, "N": N, "W": W}
    given = {name: M if M is None else inputs.array(M, name) for name, M in named.items()}
    varying = {name: M for name, M in given.items() if M is not None and M.ndim == 3}
    for name, stack in varying.items():
        if len(stack) != steps:
            raise ValueError(
                f"{name} has {len(stack)} matrices, but it needs one for each of the {steps} steps."
            )

    def at(k: int) -> tuple[Equation, np.ndarray]:
        A, B, Q, R, N, noise = (
            given | {name: stack[k] for name, stack in varying.items()}
        ).values()
        equation = _equation(A, B, Q, R, N, discrete=True)
        return equation, inputs.square(
            np.asarray(noise), "W", len(equation.A), "A has that many states"
        )

    equation, noise = at(0)
    n, m = equation.B.shape
    require_memory(
        8.0 * steps * (n + m) ** 2, f"A recursion of {steps:,} steps", "Use the infinite horizon."
    )
    result = Recursion(
        np.empty((steps, m, n)),
        np.empty((steps + 1, n, n)),
        np.zeros(steps + 1),
        np.empty((steps, m, m)),
    )
    P = result.P[steps] = inputs.square(
        inputs.array(terminal, "terminal"), "terminal", n, f"A has {counted(n, 'state')}"
    )
    for k in reversed(range(steps)):
        equation, noise = at(k) if varying else (equation, noise)
        result.curvature[k], coupling = equation.gain_terms(P)
        K = result.K[k] = _least(result.curvature[k], coupling, k)
        closed, NK = equation.A - equation.B @ K, equation.N @ K
        result.noise_cost[k] = result.noise_cost[k + 1] + np.vdot(P, noise)
        with np.errstate(all="ignore"):
            P = result.P[k] = symmetric(
                closed.T @ P @ closed + equation.Q + K.T @ equation.R @ K - NK - NK.T
            )
        if not np.isfinite(P).all():
            raise ValueError(
                f"The cost overflows {steps - k} steps from the end: no input moves some unstable mode."
            )
    return result


def _least(curvature: np.ndarray, coupling: np.ndarray, k: int) -> np.ndarray:
    """The minimising gain. An input that changes nothing, such as a free one on the last step, is 0."""
    units = np.sqrt(np.where(curvature.diagonal() > 0, curvature.diagonal(), 1))[:, None]
    sizes, axes = np.linalg.eigh(curvature / units / units.T)
    flat, slopes = abs(sizes) <= 1e-14, axes.T @ (coupling / units)
    if sizes[0] < -1e-14 or abs(slopes[flat]).max(initial=0) > 1e-7 * abs(slopes).max():
        raise ValueError(
            f"At step {k}, R + B'PB is not positive definite, so the cost has no lower limit."
        )
    return axes @ (slopes / np.where(flat, np.inf, sizes)[:, None]) / units
