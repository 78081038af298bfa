"""Linear systems in state space: making them, joining them, and their frequency response."""

from __future__ import annotations

import copy
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

_INDEPENDENT = 1e-2  # the least singular value of unit eigenvectors that serve as a basis
_ROWS = 16


class System(NamedTuple):
    A: np.ndarray
    B: np.ndarray
    C: np.ndarray
    D: np.ndarray

    @staticmethod
    def gain(D: np.ndarray) -> System:
        return System(np.zeros((0, 0)), np.zeros((0, D.shape[1])), np.zeros((len(D), 0)), D)

    @staticmethod
    def plant(slopes: np.ndarray, nu: int) -> System:
        """From the Jacobian of (z', y) by (z, u), or a stack of them."""
        n = slopes.shape[-1] - nu
        return System(
            slopes[..., :n, :n], slopes[..., :n, n:], slopes[..., n:, :n], slopes[..., n:, n:]
        )

    @staticmethod
    def controller(slopes: np.ndarray, ny: int) -> System:
        """The K of u = -K y, from the Jacobian of (u, memory') by (y, memory), or a stack of them."""
        nu = slopes.shape[-2] - slopes.shape[-1] + ny
        return System(
            slopes[..., nu:, ny:],
            slopes[..., nu:, :ny],
            -slopes[..., :nu, ny:],
            -slopes[..., :nu, :ny],
        )

    @staticmethod
    def ratio(numerator: np.ndarray, denominator: np.ndarray) -> System:
        """From polynomials with the highest power first, in balanced companion form."""
        from scipy.linalg import matrix_balance

        top, bottom = np.trim_zeros(numerator, "f"), np.trim_zeros(denominator, "f")
        if len(top) > len(bottom) or not len(bottom):
            raise ValueError(
                "The transfer function has more zeros than poles, so it has no state space."
            )
        n = len(bottom) - 1
        top, bottom = np.pad(top, (n + 1 - len(top), 0)) / bottom[0], bottom / bottom[0]
        if not n:
            return System.gain(top[None])
        A = np.vstack([-bottom[1:], np.eye(n - 1, n)])
        A, (scales, _) = matrix_balance(A, permute=False, separate=True)
        C = (top[1:] - top[0] * bottom[1:]) * scales / scales[0]
        return System(A, np.eye(n, 1), C[None], top[None, :1])

    @staticmethod
    def table(entries: Sequence[Sequence[System]]) -> System:
        """From one system for each output and input, with the poles that they share merged."""
        from scipy.linalg import block_diag

        outputs, inputs = np.eye(len(entries)), np.eye(len(entries[0]))
        flat = [(i, j, entry) for i, row in enumerate(entries) for j, entry in enumerate(row)]
        if len(flat) == 1:
            return flat[0][2]
        A = block_diag(*(entry.A for *_, entry in flat))
        B = np.vstack([entry.B * inputs[j] for _, j, entry in flat])
        C = np.hstack([outputs[:, [i]] * entry.C for i, _, entry in flat])
        basis = _reachable(A, B)
        A, B, C = basis.T @ A @ basis, basis.T @ B, C @ basis
        basis = _reachable(A.T, C.T)
        D = np.block([[entry.D for entry in row] for row in entries])
        return System(basis.T @ A @ basis, basis.T @ B, C @ basis, D)

    @staticmethod
    def delay(seconds: float, sections: int, channels: int) -> System:
        """A chain of sixth-order Padé approximants. Each is good to 3 rad of phase."""
        terms = np.array([math.comb(6, j) / math.perm(12, j) for j in range(7)])
        unit = System.ratio((terms * (-1.0) ** np.arange(7))[::-1], terms[::-1])
        rate = sections / seconds
        one = System(
            *(np.kron(M, np.eye(channels)) for M in unit._replace(A=rate * unit.A, B=rate * unit.B))
        )
        chain = one
        for _ in range(sections - 1):
            chain = chain.then(one)
        return chain

    def without(self, states: np.ndarray) -> System:
        kept = np.flatnonzero(~states)
        return System(
            self.A[..., kept[:, None], kept], self.B[..., kept, :], self.C[..., kept], self.D
        )

    def undelayed(self) -> tuple[System, int]:
        """A discrete system without the states that only hold its inputs back, and by how many samples."""
        A, B, C, D = self
        left, sources, samples = np.ones(len(A), bool), np.count_nonzero(A, axis=1), 0
        while not D.any() and np.count_nonzero(B) == B.shape[1] and (B == 1).any(axis=0).all():
            # Each input sets one state. It is a delay if nothing else sets those states.
            held = B.argmax(axis=0)
            if len(set(held)) < len(held) or (sources[held] != bool(samples)).any():
                break
            left[held], B, D, samples = False, A[:, held], C[:, held], samples + 1
        return System(A, B, C, D).without(~left) if samples else self, samples

    def then(self, other: System) -> System:
        """This one's output drives the other."""
        n, A = len(self.A), np.zeros([len(self.A) + len(other.A)] * 2)
        A[:n, :n], A[n:, :n], A[n:, n:] = self.A, other.B @ self.C, other.A
        B, C = np.vstack([self.B, other.B @ self.D]), np.hstack([other.D @ self.C, other.C])
        return System(A, B, C, other.D @ self.D)


class Response:
    """C (sI - A)⁻¹ B + D at s = jω, or at exp(jω dt), with shape (frequencies, outputs, inputs).

    A is made diagonal or, where that would lose digits, triangular.
    """

    def __init__(self, system: System, dt: float) -> None:
        from scipy.linalg import lapack, schur  # slow to import

        self.dt, self._diagonal = dt, np.zeros(0)
        self._above: np.ndarray | None = None
        (A, self.B, self.C, self.D), self._samples = system.undelayed() if dt else (system, 0)
        if len(A):  # measured from z = 1, a fast-sampled system's poles keep their digits
            A, _, _, scales, _ = lapack.dgebal(A - np.eye(len(A)) * bool(dt), scale=1)
            self._diagonal, basis = np.linalg.eig(A)
            if np.linalg.svdvals(basis)[-1] < _INDEPENDENT:
                self._above, basis = schur(A, output="complex", check_finite=False)
                self._diagonal = self._above.diagonal()
            self.B, self.C = np.linalg.solve(basis, (self.B.T / scales).T), self.C * scales @ basis

    @property
    def poles(self) -> np.ndarray:
        return self._diagonal + bool(self.dt)

    def entry(self, i: int) -> Response:
        """From input i to output i."""
        one = copy.copy(self)
        one.B, one.C, one.D = self.B[:, [i]], self.C[[i]], self.D[[i]][:, [i]]
        return one

    def __call__(self, omega: np.ndarray) -> np.ndarray:
        response = self._at(np.expm1(1j * self.dt * omega) if self.dt else 1j * omega)
        return delayed(response, omega, self._samples * self.dt)

    def _at(self, s: np.ndarray) -> np.ndarray:
        n, (outputs, inputs) = len(self.B), self.D.shape
        with np.errstate(all="ignore"):
            gains = np.reciprocal(s - self._diagonal[:, None])
            if self._above is None:
                residues = (self.C.T[:, :, None] * self.B[:, None]).reshape(n, outputs * inputs)
                return (gains.T @ residues).reshape(len(s), outputs, inputs) + self.D
            X, gains = self.B.repeat(len(s), axis=1), np.tile(gains, inputs)
            for end in range(n, 0, -_ROWS):  # so that most of the work is in matrix products
                first = max(end - _ROWS, 0)
                if end < n:
                    X[first:end] += self._above[first:end, end:] @ X[end:]
                for i in reversed(range(first, end)):
                    X[i] = (X[i] + self._above[i, i + 1 : end] @ X[i + 1 : end]) * gains[i]
            return (self.C @ X).reshape(outputs, inputs, len(s)).transpose(2, 0, 1) + self.D


def delayed(response: np.ndarray, omega: np.ndarray, seconds: float) -> np.ndarray:
    return response * np.exp(-1j * seconds * omega)[:, None, None] if seconds else response


def _reachable(A: np.ndarray, B: np.ndarray) -> np.ndarray:
    """An orthonormal basis of the states that the input can reach."""
    basis, scale = np.zeros((len(A), 0)), np.linalg.norm(A) or 1
    block = B / np.where(B.any(axis=0), np.linalg.norm(B, axis=0), 1)
    while block.size and basis.shape[1] < len(A):
        for _ in range(2):
            block = block - basis @ (basis.T @ block)
        directions, sizes, _ = np.linalg.svd(block, full_matrices=False)
        new = directions[:, sizes > 1e-11]
        basis, block = np.hstack([basis, new]), A @ new / scale
    return basis
