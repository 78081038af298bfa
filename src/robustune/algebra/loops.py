"""A linear plant under a linear controller, in the frequency domain."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from robustune.algebra.lyapunov import Lyapunov
from robustune.algebra.systems import Response, System

_MOST_SECTIONS = 60


class LinearLoop:
    """u = -K y and y = P u. A continuous plant's delay stays apart, and is exact in each response."""

    def __init__(self, P: System, K: System, dt: float, delay: float, stable: bool = True) -> None:
        """`stable` is False if the loop is already known not to be, for a reason that P and K hide."""
        self.dt, self.delay, self.stable = dt, delay, stable
        self._plant, self.controller = Response(P, self.dt), Response(K, self.dt)
        self.system = L = P.then(K)
        closed = L.A - L.B @ L.C
        each_opened = [closed + np.outer(b, c) for b, c in zip(L.B.T, L.C, strict=True)]
        self.poles = np.linalg.eigvals(
            [L.A, closed, *each_opened[: len(L.C) * (len(L.C) > 1)]]
        ).ravel()
        if self.delay:
            self.sections = self._sections()
            L = System.delay(self.delay, self.sections, len(K.D)).then(L)
        self.closed = Lyapunov.of(L.A - L.B @ L.C, bool(self.dt))
        self.stable &= self.closed.stable

    def plant(self, omega: np.ndarray) -> np.ndarray:
        return self._plant(omega) * np.exp(-1j * omega * self.delay)[:, None, None]

    def __call__(self, omega: np.ndarray) -> np.ndarray:
        with np.errstate(all="ignore"):
            return self.controller(omega) @ self.plant(omega)

    def opened_at(self, i: int) -> Callable[[np.ndarray], np.ndarray]:
        """The loop through input i. The others are closed in state space, where nothing cancels."""
        A, B, C, _ = self.system
        if len(C) == 1:
            return lambda omega: self(omega)[:, 0, 0]
        others = np.delete(B, i, axis=1) @ np.delete(C, i, axis=0)
        if not self.delay:
            response = Response(System(A - others, B[:, [i]], C[[i]], np.zeros((1, 1))), self.dt)
            return lambda omega: response(omega)[:, 0, 0]

        def at(s: complex) -> complex:
            lag = np.exp(-s * self.delay)
            return lag * C[i] @ np.linalg.solve(s * np.eye(len(A)) - A + lag * others, B[:, i])

        return lambda omega: np.array([at(1j * w) for w in omega], complex)

    def frequencies(self) -> np.ndarray:
        """Logarithmic, dense around lightly damped poles and zeros, and even where delay turns the phase."""
        roots = np.concatenate(
            [self.poles, *(_zeros(self.system, i) for i in range(len(self.system.C)))]
        )
        if self.dt:
            roots = np.log(roots[abs(roots) > 1e-8].astype(complex)) / self.dt
        sizes = np.append(abs(roots), [1 / span for span in (self.delay, self.dt) if span] or [])
        sizes = sizes[sizes > 1e-13 * sizes.max()] if sizes.any() else np.ones(1)
        low, high = 1e-4 * sizes.min(), math.pi / self.dt if self.dt else 1e4 * sizes.max()
        parts = [np.geomspace(low, high, int(50 * math.log10(high / low)))]
        offsets = np.geomspace(0.1, 1e3, 20)
        for root in roots[roots.imag > 3 * abs(roots.real)]:
            width = max(abs(root.real), 1e-7 * root.imag) * offsets
            parts += [root.imag + sign * width[width < 0.3 * root.imag] for sign in (1, -1)]
        if self.dt:
            parts.append(np.linspace(0, high, 8 * len(self.system.A) + 50))
        elif self.delay:
            reach = min(max(2 * abs(self.poles).max() * self.delay, 20), 2000)
            parts.append(np.arange(0, reach, 0.2) / self.delay)
        omega = np.unique(np.concatenate(parts))
        return omega[(omega >= low) & (omega <= high)]

    def _sections(self) -> int:
        """Enough Padé sections to be true wherever the gain is large enough to matter to stability."""
        omega = self.frequencies()
        loud = omega[np.linalg.norm(self(omega), axis=(1, 2)) > 0.9]
        sections = math.ceil(loud.max(initial=0) * self.delay / 2) + 1
        if sections > _MOST_SECTIONS:
            raise ValueError(
                f"The delay turns the phase by {loud.max() * self.delay:.0f} rad while the loop's gain is "
                f"still near 1; the limit is {2 * _MOST_SECTIONS}. Sample the plant."
            )
        return sections


def _zeros(system: System, i: int) -> np.ndarray:
    from scipy.linalg import eigvals

    n = len(system.A)
    pencil = np.block([[system.A, system.B[:, [i]]], [system.C[[i]], np.zeros((1, 1))]])
    top, bottom = eigvals(pencil, np.diag([*np.ones(n), 0]), homogeneous_eigvals=True)
    finite = abs(top) < 1e4 * (abs(system.A).max() + 1) * abs(bottom)
    return top[finite] / bottom[finite]
