"""Lyapunov equations for one matrix, with any number of right-hand sides."""

from __future__ import annotations

import math
from functools import cached_property

import numpy as np

# A pole this near the boundary may be on it, but for rounding. In continuous time the margin is
# relative to the fastest pole.
MARGIN = 1e-10
CONTINUOUS_MARGIN = 1e-13


class Lyapunov:
    A: np.ndarray
    poles: np.ndarray

    @staticmethod
    def of(A: np.ndarray, discrete: bool) -> Lyapunov:
        return Discrete(A) if discrete else Continuous(A)

    @property
    def growth(self) -> float:
        """The spectral radius, or the largest real part of a pole."""
        raise NotImplementedError

    @property
    def stable(self) -> bool:
        raise NotImplementedError

    @property
    def clearance(self) -> float:
        """How far the slowest pole lies inside the boundary, on a scale where 1 is far."""
        raise NotImplementedError

    @property
    def is_brisk(self) -> bool:
        """Whether it lies well inside, so that its equations are well conditioned."""
        return self.clearance > 1e-4

    def cost(self, Q: np.ndarray) -> np.ndarray:
        """P = A'PA + Q, or 0 = A'P + PA + Q. Q may be a stack, and A must be stable."""
        raise NotImplementedError

    def covariance(self, W: np.ndarray) -> np.ndarray:
        """X = AXA' + W, or 0 = AX + XA' + W."""
        raise NotImplementedError


class Discrete(Lyapunov):
    """By doubling: the sum over 2^(k+1) steps is that over 2^k, plus its image under A^(2^k)."""

    def __init__(self, A: np.ndarray) -> None:
        self.A, self.powers = A, [A]
        with np.errstate(all="ignore"):
            while 1e-20 < (size := np.vdot(A, A)) < 1e200 and len(self.powers) < 45:
                self.powers.append(A := A @ A)
        self._vanishes = bool(size <= 1e-20)

    @cached_property
    def poles(self) -> np.ndarray:  # type: ignore[override]
        return np.linalg.eigvals(self.A) if np.isfinite(self.A).all() else np.array([math.inf])

    @property
    def growth(self) -> float:
        return float(abs(self.poles).max())

    @property
    def stable(self) -> bool:
        """Powers that vanish within 2^30 steps prove it, with no need for eigenvalues."""
        return self._vanishes and (len(self.powers) <= 30 or self.growth < 1 - MARGIN)

    @property
    def clearance(self) -> float:
        return 1 - self.growth

    @property
    def is_brisk(self) -> bool:
        return self._vanishes and len(self.powers) <= 18

    def cost(self, Q: np.ndarray) -> np.ndarray:
        for power in self.powers:
            Q = Q + power.T @ Q @ power
        return symmetric(Q)

    def covariance(self, W: np.ndarray) -> np.ndarray:
        for power in self.powers:
            W = W + power @ W @ power.T
        return symmetric(W)


class Continuous(Lyapunov):
    """By Bartels and Stewart's method, on the Schur form of the balanced matrix."""

    def __init__(self, A: np.ndarray) -> None:
        from scipy.linalg import lapack  # slow to import

        self.A, self._trsyl, self.poles = A, lapack.dtrsyl, np.array([math.inf])
        if np.isfinite(A).all():
            balanced, _, _, scales, _ = lapack.dgebal(A, scale=1)
            self._T, _, real, imaginary, U, _, failed = lapack.dgees(lambda *_: None, balanced)
            self._right, self._left = scales[:, None] * U, U.T / scales  # A = right T left
            self.poles = self.poles if failed else real + 1j * imaginary

    @cached_property
    def growth(self) -> float:
        return float(self.poles.real.max())

    @property
    def stable(self) -> bool:
        return self.growth < 0 and self.clearance > CONTINUOUS_MARGIN

    @property
    def clearance(self) -> float:
        return -self.growth / (float(abs(self.poles).max()) or 1)

    def cost(self, Q: np.ndarray) -> np.ndarray:
        return self._solve(Q, self._right, self._left, "T", "N")

    def covariance(self, W: np.ndarray) -> np.ndarray:
        return self._solve(W, self._left.T, self._right.T, "N", "T")

    def _solve(self, C: np.ndarray, into: np.ndarray, back: np.ndarray, *sides: str) -> np.ndarray:
        stack = (into.T @ C @ into).reshape(-1, *self.A.shape)
        for i, right in enumerate(stack):
            solution, scale, _ = self._trsyl(self._T, self._T, right, *sides)
            stack[i] = solution / -scale
        return symmetric(back.T @ stack.reshape(C.shape) @ back)


def symmetric(M: np.ndarray) -> np.ndarray:
    return (M + M.swapaxes(-1, -2)) / 2
