"""Lyapunov equations for one matrix, with any number of right-hand sides."""

from __future__ import annotations

import contextlib
import math
from functools import cached_property
from typing import NamedTuple

import numpy as np

# A pole this near the boundary may be on it, but for rounding. In continuous time the margin is
# relative to the fastest pole.
MARGIN = 1e-10
CONTINUOUS_MARGIN = 1e-13
_BRISK = 18  # doublings
_LARGEST_FOR_SCHUR = 20  # past this many states, doubling's products are quicker


class Modes(NamedTuple):
    """A = right Λ left, so that cost(Q) = left' (weights ∘ right' Q right) left."""

    right: np.ndarray
    left: np.ndarray
    weights: np.ndarray


class Lyapunov:
    A: np.ndarray

    @staticmethod
    def of(A: np.ndarray, discrete: bool) -> Lyapunov:
        if discrete:
            return Discrete(A)
        if len(A) > _LARGEST_FOR_SCHUR and (mapped := Cayley(A)).is_brisk:
            return mapped
        return Schur(A)

    @cached_property
    def poles(self) -> np.ndarray:
        return np.linalg.eigvals(self.A) if np.isfinite(self.A).all() else np.array([math.inf])

    @cached_property
    def modes(self) -> Modes | None:
        """None if the eigenvectors are so nearly parallel that they would cost six digits."""
        poles, right = np.linalg.eig(self.A)
        try:
            left = np.linalg.inv(right)
        except np.linalg.LinAlgError:
            return None
        if not (abs(left) * abs(right.T)).sum(1).max() < 1e3:  # whatever the states' units
            return None
        return Modes(right, left, 1 / self._decay(poles, poles[:, None]))

    def _decay(self, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        """Of the product of two modes."""
        raise NotImplementedError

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
        """P = A'PA + Q, or 0 = A'P + PA + Q. A must be stable.

        Q may be a stack, and only its symmetric part counts.
        """
        raise NotImplementedError

    def covariance(self, W: np.ndarray) -> np.ndarray:
        """X = AXA' + W, or 0 = AX + XA' + W."""
        raise NotImplementedError


class Discrete(Lyapunov):
    """By doubling: the sum over 2^(k+1) steps is that over 2^k, plus its image under A^(2^k)."""

    def __init__(self, A: np.ndarray, most: int = 45) -> None:
        self.A, self.powers = A, [A]
        with np.errstate(all="ignore"):
            while 1e-20 < (size := np.vdot(A, A)) < 1e200 and len(self.powers) < most:
                self.powers.append(A := A @ A)
        self._vanishes = bool(size <= 1e-20)

    def _decay(self, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        return 1 - a * b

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
        return self._vanishes and len(self.powers) <= _BRISK

    def cost(self, Q: np.ndarray) -> np.ndarray:
        for power in self.powers:
            Q = Q + power.T @ Q @ power
        return symmetric(Q)

    def covariance(self, W: np.ndarray) -> np.ndarray:
        for power in self.powers:
            W = W + power @ W @ power.T
        return symmetric(W)


class Continuous(Lyapunov):
    def _decay(self, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        return -(a + b)

    @cached_property
    def growth(self) -> float:
        return float(self.poles.real.max())

    @property
    def stable(self) -> bool:
        return self.growth < 0 and self.clearance > CONTINUOUS_MARGIN

    @property
    def clearance(self) -> float:
        return -self.growth / (float(abs(self.poles).max()) or 1)


class Cayley(Continuous):
    """By doubling, on (p + A)(p - A)⁻¹. It serves only if it `is_brisk`, which proves stability."""

    stable = True

    def __init__(self, A: np.ndarray) -> None:
        self.A, self._mapped, identity = A, None, np.eye(len(A))
        with np.errstate(all="ignore"), contextlib.suppress(np.linalg.LinAlgError):
            if 0 < (p := typical_speed(A)) < math.inf:
                inverse = np.linalg.inv(p * identity - A)
                self._inverse = math.sqrt(2 * p) * inverse
                self._mapped = Discrete(2 * p * inverse - identity, most=_BRISK + 1)

    @property
    def is_brisk(self) -> bool:
        return self._mapped is not None and self._mapped.is_brisk

    def cost(self, Q: np.ndarray) -> np.ndarray:
        assert self._mapped
        return self._mapped.cost(self._inverse.T @ Q @ self._inverse)

    def covariance(self, W: np.ndarray) -> np.ndarray:
        assert self._mapped
        return self._mapped.covariance(self._inverse @ W @ self._inverse.T)


class Schur(Continuous):
    """By Bartels and Stewart's method, on the Schur form of the balanced matrix."""

    def __init__(self, A: np.ndarray) -> None:
        from scipy.linalg import lapack  # slow to import

        self.A, self._trsyl, self.poles = A, lapack.dtrsyl, np.array([math.inf])
        if np.isfinite(A).all():
            balanced, _, _, scales, _ = lapack.dgebal(A, scale=1)
            self._T, _, real, imaginary, U, _, failed = lapack.dgees(lambda *_: None, balanced)
            self._right, self._left = scales[:, None] * U, U.T / scales  # A = right T left
            self.poles = self.poles if failed else real + 1j * imaginary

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


def typical_speed(A: np.ndarray) -> float:
    """The geometric mean of the eigenvalues' sizes, which is the best shift for a Cayley transform."""
    return float(np.exp(np.linalg.slogdet(A)[1] / len(A)))


def symmetric(M: np.ndarray) -> np.ndarray:
    return (M + M.swapaxes(-1, -2)) / 2
