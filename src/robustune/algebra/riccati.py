"""Algebraic Riccati equations: several routes to a guess, one refinement, and one check."""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from robustune.algebra.lyapunov import Lyapunov, symmetric, typical_speed

_EPSILON = np.finfo(float).eps
_GOOD, _ACCEPTABLE = 1e-13, 1e-8  # relative residuals


@dataclass(frozen=True, eq=False)
class Solution:
    """Of an algebraic Riccati equation."""

    P: np.ndarray  #: the least cost from x is x'Px
    K: np.ndarray  #: u = -K x, which is strictly stabilising
    residual: float  #: the equation's error, as a share of its terms' sizes


class _Trial(NamedTuple):
    P: np.ndarray
    K: np.ndarray
    error: np.ndarray
    residual: float
    loop: Lyapunov


class Equation(NamedTuple):
    A: np.ndarray
    B: np.ndarray
    Q: np.ndarray
    R: np.ndarray
    N: np.ndarray
    discrete: bool

    def solve(self) -> Solution:
        """The stabilising solution, or a ValueError that says why there is none."""
        best: _Trial | None = None
        with np.errstate(all="ignore"):
            for route in self._routes():
                try:
                    trial = self._refined(route())
                except (np.linalg.LinAlgError, ValueError):
                    continue
                if trial.loop.stable and (best is None or trial.residual < best.residual):
                    best = trial
                if best is not None and best.residual <= 10 * _GOOD:
                    break
            if best is None or not best.residual <= _ACCEPTABLE or self._is_marginal(best):
                raise ValueError(
                    f"The Riccati equation has no stabilising solution to give: {self._cause(best)}."
                )
        return Solution(best.P, best.K, float(best.residual))

    def gain(self, P: np.ndarray) -> np.ndarray:
        return np.linalg.solve(*self.gain_terms(P))

    def gain_terms(self, P: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        BP = self.B.T @ P
        return (
            (self.R + BP @ self.B, BP @ self.A + self.N.T)
            if self.discrete
            else (self.R, BP + self.N.T)
        )

    def _terms(self, P: np.ndarray, K: np.ndarray, coupling: np.ndarray) -> list[np.ndarray]:
        AP = self.A.T @ P
        return [*((AP @ self.A, -P) if self.discrete else (AP, AP.T)), -coupling.T @ K, self.Q]

    def _trial(self, P: np.ndarray) -> _Trial:
        weight, coupling = self.gain_terms(P)
        K = np.linalg.solve(weight, coupling)
        terms = self._terms(P, K, coupling)
        error = terms[0] + terms[1] + terms[2] + terms[3]
        residual = _size(error) / (sum(map(_size, terms)) or 1)
        return _Trial(P, K, error, residual, Lyapunov.of(self.A - self.B @ K, self.discrete))

    def _refined(self, P: np.ndarray) -> _Trial:
        """By Newton's method, which keeps a stabilising gain so."""
        best = trial = self._trial(P)
        slow = not best.loop.is_brisk  # then a small residual says less
        change = math.inf
        for count in range(60):
            if not trial.loop.stable or (best.residual <= _GOOD and not slow):
                break
            step = trial.loop.cost(self._precise_error(trial) if slow or count else trial.error)
            if count >= 3 and not _size(step) < change and best.residual < _ACCEPTABLE:
                break
            trial, change = self._trial(trial.P + step), _size(step)
            if trial.residual <= max(best.residual, _GOOD):
                best = trial
            if change <= 10 * _EPSILON * _size(trial.P):
                break
        return best

    def _precise_error(self, trial: _Trial) -> np.ndarray:
        """In extended precision where there is any, and in a form that an error in K barely changes."""
        if len(self.A) > 100:  # BLAS has no such precision, so it would take too long
            return trial.error
        A, B, Q, R, N, P, K = (M.astype(np.longdouble) for M in (*self[:5], trial.P, trial.K))
        closed, NK = A - B @ K, N @ K
        flow = closed.T @ P @ closed - P if self.discrete else closed.T @ P + P @ closed
        return (flow + Q + K.T @ R @ K - NK - NK.T).astype(float)

    def _is_marginal(self, trial: _Trial) -> bool:
        """Whether rounding alone could account for the slowest pole's distance from the boundary."""
        if trial.loop.is_brisk or trial.loop.clearance > 1e-5:
            return False
        if trial.loop.clearance < 1e-12:
            return True
        terms = self._terms(trial.P, trial.K, self.gain_terms(trial.P)[1])
        rounding = _EPSILON * sum(abs(term.diagonal()) for term in terms)
        shift = trial.loop.cost(np.diag(rounding + abs(trial.error.diagonal())))
        # Towards a marginal solution, each of Newton's steps still takes a share of the distance left.
        newton = trial.loop.cost(self._precise_error(trial))
        return not all(
            self._trial(P).loop.clearance > share * trial.loop.clearance
            for P, share in ((trial.P - shift, 0.7), (trial.P + newton, 0.95))
        )

    def _routes(self) -> Iterator[Callable[[], np.ndarray]]:
        yield self._doubling
        yield lambda: self._pencil(balanced=True)
        yield lambda: self._pencil(balanced=False)
        yield self._from_any_stabilising_gain

    def _without_cross_term(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """A, G = B R⁻¹ B' and Q, after the change of input that removes N."""
        G = self.B @ np.linalg.solve(self.R, self.B.T)
        if not self.N.any():
            return self.A, G, self.Q
        feedback = np.linalg.solve(self.R, self.N.T)
        return self.A - self.B @ feedback, G, self.Q - self.N @ feedback

    def _doubling(self) -> np.ndarray:
        """After k rounds, P is the least cost over 2^k steps."""
        A, G, P = self._without_cross_term()
        n, identity = len(A), np.eye(len(A))
        if not self.discrete:
            A, G, P = _discretised(A, G, P)
        for _ in range(45):
            both = np.linalg.solve(identity + G @ P, np.concatenate([A, G], axis=1))
            P = P + A.T @ (P @ both[:, :n])
            both = A @ both
            A, G = both[:, :n], G + both[:, n:] @ A.T
            if not 1e-16 < np.vdot(A, A) < 1e100:
                break
        return symmetric(P)

    def _pencil(self, balanced: bool) -> np.ndarray:
        """By the QZ method, which never inverts R."""
        from scipy.linalg import solve_continuous_are, solve_discrete_are

        with warnings.catch_warnings(action="ignore"):  # the answer is judged here
            solver = solve_discrete_are if self.discrete else solve_continuous_are
            return solver(*self[:4], s=self.N, balanced=balanced)

    def _from_any_stabilising_gain(self) -> np.ndarray:
        n, m = self.B.shape
        unit = self._replace(Q=np.eye(n), R=np.eye(m), N=np.zeros((n, m)))
        start = unit._refined(unit._pencil(balanced=True))
        NK = self.N @ start.K
        return start.loop.cost(self.Q + start.K.T @ self.R @ start.K - NK - NK.T)

    def _cause(self, best: _Trial | None) -> str:
        for mode in np.linalg.eigvals(self.A):
            outside = abs(mode) - 1 if self.discrete else mode.real / (_size(self.A) or 1)
            shifted = self.A - mode * np.eye(len(self.A))
            if outside > (-1e-10 if self.discrete else -1e-15) and _loses_rank(shifted, self.B):
                return f"the mode at {_shown(mode)} is not stable, and no input moves it"
            if abs(outside) < 1e-7 and not self.N.any() and _loses_rank(shifted.T, self.Q):
                return (
                    f"the mode at {_shown(mode)} is on the stability boundary and costs nothing, so "
                    "the best gain leaves it there. Give it some weight in Q"
                )
        if not self.discrete and np.linalg.matrix_rank(self.R) < len(self.R):
            return "R is singular, so in continuous time the best gain is infinite. Give each input a cost"
        joint = np.linalg.eigvalsh(np.block([[self.Q, self.N], [self.N.T, self.R]]))
        marginal = "the optimal loop is marginal, with a pole on the stability boundary"
        if joint[0] < -1e-12 * joint[-1] or joint[-1] < 0:
            return f"the cost is indefinite, and either it has no lower limit or {marginal}"
        if np.linalg.matrix_rank(self.R) < len(self.R):
            return (
                f"R is singular, and either R + B'PB is too, so that no gain is best, or {marginal}"
            )
        if best is None or best.residual > _ACCEPTABLE:
            return "the equation is too ill-conditioned, as when the inputs barely reach some mode"
        return marginal


def _discretised(A: np.ndarray, G: np.ndarray, Q: np.ndarray) -> tuple[np.ndarray, ...]:
    """The discrete equation with the same solution, by a Cayley transform of the Hamiltonian matrix."""
    n, joint = len(A), np.vstack([np.hstack([A, -G]), np.hstack([Q, A.T])])
    shift = 1.1 * typical_speed(joint)  # off any lone eigenvalue
    inverse = 2 * shift * np.linalg.inv(joint - shift * np.eye(2 * n))
    return np.eye(n) + inverse[:n, :n], inverse[:n, n:], -inverse[n:, :n]


def _size(M: np.ndarray) -> float:
    squares = np.vdot(M, M)
    if 1e-280 < squares < 1e280:
        return math.sqrt(squares)
    largest = abs(M).max()
    return largest * _size(M / largest) if 0 < largest < math.inf else largest


def _loses_rank(square: np.ndarray, more: np.ndarray) -> bool:
    """The Popov-Belevitch-Hautus test."""
    joined = np.hstack([square / (abs(square).max() or 1), more / (abs(more).max() or 1)])
    return bool(np.linalg.svd(joined, compute_uv=False)[-1] < 1e-7)


def _shown(mode: Any) -> str:
    return f"{mode.real:+.6g}" + (f" ± {abs(mode.imag):.6g}j" if mode.imag else "")
