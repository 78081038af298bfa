"""The infinite-horizon cost of linear output feedback, from Lyapunov equations (appendix A).

    z' = A z + B a + noise,   y = C z + noise,   a = -F y,   cost z'Qz + a'Ra + 2 z'Na

`W` and `V` are the covariances of the two noises and `M` that between them. For the total cost from
a start, `W` is the start's second moment.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from robustune.algebra.lyapunov import Lyapunov, Modes


@dataclass(frozen=True, eq=False)
class Regulator:
    A: np.ndarray
    B: np.ndarray
    C: np.ndarray
    Q: np.ndarray
    R: np.ndarray
    N: np.ndarray
    W: np.ndarray
    V: np.ndarray
    M: np.ndarray
    discrete: bool

    def damped(self, rate: float) -> Regulator:
        """With every trajectory shrunk by exp(-rate) a step or second, as a discount does."""
        if self.discrete:
            return replace(self, A=self.A * math.exp(-rate), B=self.B * math.exp(-rate))
        return replace(self, A=self.A - rate * np.eye(len(self.A)))

    def revealed(self, share: float) -> Regulator:
        """With every state excited and costed: where one is not, all gain this share of the average."""

        def raised(X: np.ndarray) -> np.ndarray:
            floor = share * (abs(X.diagonal()).mean() or 1) * (np.linalg.matrix_rank(X) < len(X))
            return X + floor * np.eye(len(X))

        return replace(self, Q=raised(self.Q), W=raised(self.W))

    def plain(self) -> Regulator:
        """With unit weights and unit starts."""
        states, inputs = np.eye(len(self.A)), np.eye(len(self.R))
        return replace(self, Q=states, R=inputs, N=0 * self.N, W=states, V=0 * self.V, M=0 * self.M)

    @property
    def is_plain(self) -> bool:
        return all(np.array_equal(M, np.eye(len(M))) for M in (self.Q, self.R, self.W))


class Closed:
    """A regulator under one gain."""

    def __init__(self, regulator: Regulator, F: np.ndarray) -> None:
        self.regulator, self.F, self.K = regulator, F, F @ regulator.C
        self.loop = Lyapunov.of(regulator.A - regulator.B @ self.K, regulator.discrete)

    @property
    def rate(self) -> float:
        """At which the least stable mode grows."""
        return (
            math.log(max(self.loop.growth, 1e-300)) if self.regulator.discrete else self.loop.growth
        )

    @cached_property
    def P(self) -> np.ndarray:
        """Eq. 118."""
        r, NK = self.regulator, self.regulator.N @ self.K
        return self.loop.cost(r.Q + self.K.T @ r.R @ self.K - NK - NK.T)

    @cached_property
    def excitation(self) -> np.ndarray:
        r = self.regulator
        if not r.V.any():
            return r.W
        BF = r.B @ self.F
        return r.W + BF @ r.V @ BF.T - BF @ r.M.T - r.M @ BF.T

    @cached_property
    def value(self) -> float:
        if not self.loop.stable:
            return math.inf
        r = self.regulator
        return float(np.vdot(self.P, self.excitation) + np.vdot(r.R @ self.F, self.F @ r.V))

    @cached_property
    def _parts(self) -> tuple[list[tuple[np.ndarray, np.ndarray]], np.ndarray, np.ndarray]:
        """The gradient is 2 (Σ left F right - N'XC' - B'P S), with X from eq. 119 or 124."""
        r = self.regulator
        XC, BPB = self.loop.covariance(self.excitation) @ r.C.T, r.B.T @ self.P @ r.B
        if r.discrete:
            return [(r.R + BPB, r.C @ XC + r.V)], XC, r.A @ XC + r.M
        return [(r.R, r.C @ XC), (BPB, r.V)], XC, XC + r.M

    @property
    def frozen(self) -> list[tuple[np.ndarray, np.ndarray]]:
        """With P and X held still, the Hessian takes a change D to 2 Σ left D right."""
        return self._parts[0]

    @property
    def outputs(self) -> np.ndarray:
        """The second moment of y."""
        return self._parts[0][0][1]

    def gradient(self) -> np.ndarray:
        """Eq. 120."""
        r, (pairs, XC, S) = self.regulator, self._parts
        return 2 * (
            sum(left @ self.F @ right for left, right in pairs) - r.N.T @ XC - r.B.T @ self.P @ S
        )

    def frozen_hessian(self, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        """By these entries of F, with P and X held still. Its Newton step is eq. 121 or 125."""
        terms = (a[rows[:, None], rows] * b[columns[:, None], columns] for a, b in self.frozen)
        return 2 * sum(terms, np.zeros(()))

    @cached_property
    def _sides(self) -> tuple[np.ndarray, np.ndarray]:
        """A change D in F changes P by δP = cost(2 slack' D C), and so the gradient by 2 B' δP reach."""
        r, (pairs, _, S) = self.regulator, self._parts
        BP = r.B.T @ self.P
        slack = pairs[0][0] @ self.K - r.N.T - (BP @ r.A if r.discrete else BP)
        return slack, r.B @ self.F @ pairs[-1][1] - S

    def product(self, D: np.ndarray) -> np.ndarray:
        """The Hessian times a change in F. The change in X enters as the transpose of that in P."""
        r, (slack, reach) = self.regulator, self._sides
        through_P = r.B.T @ self.loop.cost(slack.T @ D @ r.C) @ reach
        through_X = slack @ self.loop.covariance(r.B @ D @ reach.T) @ r.C.T
        return 4 * (through_P + through_X) + 2 * sum(a @ D @ b for a, b in self.frozen)

    def hessian(self, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        """By these entries of F."""
        modes = self.loop.modes if 4 <= len(rows) >= self.F.size / 4 else None
        cross = self._by_modes(modes, rows, columns) if modes else self._by_entry(rows, columns)
        return self.frozen_hessian(rows, columns) + 2 * (cross + cross.T)

    def _by_entry(self, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        """B' δP reach, by one more Lyapunov equation for each entry."""
        r, (slack, reach) = self.regulator, self._sides
        cross = np.empty((len(rows), len(rows)))
        at_once = max(2**22 // len(r.A) ** 2, 1)
        for first in range(0, len(rows), at_once):
            some = slice(first, first + at_once)
            changes = self.loop.cost(2 * r.C[columns[some], :, None] * slack[rows[some], None, :])
            cross[some] = (r.B.T @ changes @ reach)[:, rows, columns]
        return cross

    def _by_modes(self, modes: Modes, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        """The same where each such equation is diagonal, so that all of them take two products."""
        r, (slack, reach) = self.regulator, self._sides
        B, reach = r.B.T @ modes.left.T, reach.T @ modes.left.T
        C, slack = r.C @ modes.right, slack @ modes.right

        def summed(a: np.ndarray, b: np.ndarray, c: np.ndarray, d: np.ndarray) -> np.ndarray:
            left, right = ((x[:, None] * y).reshape(-1, len(r.A)) for x, y in ((a, b), (c, d)))
            return (left @ modes.weights @ right.T).real.reshape(len(a), len(b), len(c), len(d))

        i, j = rows[:, None], columns[:, None]
        first, second = summed(B, C, slack, reach), summed(B, slack, C, reach)
        return first[rows, j, i, columns] + second[rows, i, j, columns]
