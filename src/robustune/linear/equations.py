"""Riccati equations given as matrices, for the cost `x'Qx + u'Ru + 2x'Nu` and `u = -K x`."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from robustune.algebra.lyapunov import symmetric
from robustune.algebra.riccati import Equation, Solution
from robustune.compiler import require_memory
from robustune.describing import inputs
from robustune.describing.inputs import counted
from robustune.linear.design import at_step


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
        x, (P, added) = self._state(x), at_step(k, self.P, self.noise_cost)
        return float(x @ P @ x + added)

    def q(self, x: ArrayLike, u: ArrayLike, k: int = 0) -> float:
        """The same, if the input at step k is u."""
        K, curvature = at_step(k, self.K, self.curvature)
        miss = inputs.vector(u, "u", len(K), "input") + K @ self._state(x)
        return self.value(x, k) + float(miss @ curvature @ miss)

    def _state(self, x: ArrayLike) -> np.ndarray:
        return inputs.vector(x, "x", self.P.shape[1], "state")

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
    first = given | {name: stack[0] for name, stack in varying.items()}
    noise = first.pop("W")
    equation = _equation(**first, discrete=True)
    (n, m), why = equation.B.shape, f"A has {counted(len(equation.A), 'state')}"
    require_memory(
        24.0 * steps * (n + m) ** 2, f"A recursion of {steps:,} steps", "Use the infinite horizon."
    )
    each = equation._asdict() | {"W": inputs.square(np.asarray(noise), "W", n, why)}
    for name, stack in varying.items():
        whole = stack.shape[1:] == each[name].shape  # or else a number for each step
        each[name] = stack if whole else stack * np.eye(len(each[name]))
    if not all(map(inputs.is_semidefinite, symmetric(each["W"]).reshape(-1, n, n))):
        raise ValueError("W has a negative eigenvalue, so it is not a covariance.")
    F = _joined([each["A"], each["B"]], -1)
    above = _joined([each["Q"], each["N"]], -1)
    J = symmetric(_joined([above, _joined([each["N"].swapaxes(-1, -2), each["R"]], -1)], -2))
    last = inputs.square(inputs.array(terminal, "terminal"), "terminal", n, why)
    with np.errstate(all="ignore"):
        K, P, curvature = _backwards(F, J, last, steps)
    added = (P[1:] * each["W"]).sum((1, 2))
    return Recursion(K, P, np.append(added[::-1].cumsum()[::-1], 0), curvature)


def _joined(parts: list[np.ndarray], axis: int) -> np.ndarray:
    """Side by side or one above another, where any may lead with time."""
    time = max(part.shape[:-2] for part in parts)
    return np.concatenate([np.broadcast_to(M, time + M.shape[-2:]) for M in parts], axis)


def _backwards(F: np.ndarray, J: np.ndarray, last: np.ndarray, steps: int) -> tuple[Any, Any, Any]:
    """K, P and R + B'PB, for x' = F (x, u) and the cost (x, u)' J (x, u)."""
    (n, size), constant = F.shape[-2:], F.ndim == J.ndim == 2
    F, J = (np.broadcast_to(M, (steps, *M.shape[-2:])) for M in (F, J))
    K, curvature = np.empty((steps, size - n, n)), np.empty((steps, size - n, size - n))
    P, both = np.empty((steps + 1, n, n)), np.eye(size, n)  # (x, u) = both x
    P[steps] = last
    for k in reversed(range(steps)):
        rows = F[k, :, n:].T @ P[k + 1] @ F[k] + J[k, n:]
        curvature[k], K[k] = rows[:, n:], _least(rows[:, n:], rows[:, :n], k)
        both[n:] = -K[k]
        closed = F[k] @ both
        P[k] = symmetric(closed.T @ P[k + 1] @ closed + both.T @ J[k] @ both)
        if not math.isfinite(P[k].sum()):
            raise ValueError(
                f"The cost overflows {steps - k} steps from the end: no input moves some unstable mode."
            )
        if constant and not k % 8 and _is_settled(P[k], P[k + 1]):
            K[:k], P[:k], curvature[:k] = K[k], P[k], curvature[k]
            break
    return K, P, curvature


def _is_settled(P: np.ndarray, later: np.ndarray) -> bool:
    """To the last bits, in each state's own units."""
    units = np.sqrt(abs(P.diagonal()))
    return bool((abs(P - later) <= 1e-15 * units * units[:, None]).all())


def _least(curvature: np.ndarray, coupling: np.ndarray, k: int) -> np.ndarray:
    """The minimising gain. An input that changes nothing, such as a free one on the last step, is 0."""
    if len(curvature) == 1 and curvature[0, 0] > 0:
        return coupling / curvature
    units = np.sqrt(np.where(curvature.diagonal() > 0, curvature.diagonal(), 1))[:, None]
    sizes, axes = np.linalg.eigh(curvature / units / units.T)
    flat, slopes = abs(sizes) <= 1e-14, axes.T @ (coupling / units)
    if sizes[0] < -1e-14 or abs(slopes[flat]).max(initial=0) > 1e-7 * abs(slopes).max():
        raise ValueError(
            f"At step {k}, R + B'PB is not positive definite, so the cost has no lower limit."
        )
    return axes @ (slopes / np.where(flat, np.inf, sizes)[:, None]) / units
