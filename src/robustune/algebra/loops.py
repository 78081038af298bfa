"""A linear plant under a linear controller, in the frequency domain."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cached_property

import numpy as np

from robustune.algebra.lyapunov import Lyapunov
from robustune.algebra.systems import Response, System, delayed

_MOST_SECTIONS = 60
_OFFSETS = np.geomspace(0.1, 1e3, 20)  # from a resonance, in units of its width


class LinearLoop:
    """u = -K y and y = P u. A continuous plant's delay stays apart, and is exact in each response."""

    def __init__(self, P: System, K: System, dt: float, delay: float, stable: bool = True) -> None:
        """`stable` is False if the loop is already known not to be, for a reason that P and K hide."""
        self.dt, self.delay, self._P, self._K = dt, delay, P, K
        self.system = L = P.then(K)
        self.undelayed = self.closed = Lyapunov.of(L.A - L.B @ L.C, bool(dt))
        if delay:
            self.sections = self._sections()
            L = System.delay(delay, self.sections, len(K.D)).then(L)
            self.closed = Lyapunov.of(L.A - L.B @ L.C, False)
        self.stable = stable and self.closed.stable

    @cached_property
    def controller(self) -> Response:
        return Response(self._K, self.dt)

    @cached_property
    def _plant(self) -> Response:
        return Response(self._P, self.dt)

    @cached_property
    def _factors(self) -> list[Response]:
        """Of L. A dynamic controller stays apart, so that a pole which both have keeps its digits."""
        return (
            [self.controller, self._plant] if len(self._K.A) else [Response(self.system, self.dt)]
        )

    @cached_property
    def _complementary(self) -> Response:
        """L (I + L)⁻¹ with no delay."""
        return Response(self.system._replace(A=self.undelayed.A), self.dt)

    def plant(self, omega: np.ndarray) -> np.ndarray:
        return delayed(self._plant(omega), omega, self.delay)

    def __call__(self, omega: np.ndarray) -> np.ndarray:
        """L = K P."""
        L, *others = (factor(omega) for factor in self._factors)
        return delayed(np.einsum("fij,fjk->fik", L, *others) if others else L, omega, self.delay)

    def opened_at(self, i: int) -> Callable[[np.ndarray], np.ndarray]:
        """The loop through input i, with the others closed.

        With several inputs it comes from the closed loop, whose response is moderate where L's is huge.
        """
        if (inputs := len(self.system.C)) == 1:
            return lambda omega: self(omega)[:, 0, 0]
        response = self._complementary if self.delay else self._complementary.entry(i)

        def at(omega: np.ndarray) -> np.ndarray:
            T = response(omega)
            if self.delay:
                late = delayed(T, omega, self.delay)
                T = np.linalg.solve(np.eye(inputs) - T + late, late[:, :, [i]])[:, [i]]
            return T[:, 0, 0] / (1 - T[:, 0, 0])

        return at

    def frequencies(self) -> np.ndarray:
        """Logarithmic, dense around lightly damped roots, and even where delay turns the phase."""
        return self._frequencies

    @cached_property
    def _frequencies(self) -> np.ndarray:
        return self._grid(self.closed.poles if self.delay else np.zeros(0))

    def _grid(self, more: np.ndarray) -> np.ndarray:
        """It resolves the poles, a single loop's zeros, and any resonance among these `more` poles."""
        poles = np.concatenate([self.undelayed.poles, *(factor.poles for factor in self._factors)])
        brief = self.system.undelayed()[0] if self.dt else self.system
        roots = np.append(poles, _zeros(brief)) if len(brief.C) == 1 else poles
        if self.dt:
            roots = np.log(roots[abs(roots) > 1e-8].astype(complex)) / self.dt
        sizes = np.append(abs(roots), [1 / span for span in (self.delay, self.dt) if span])
        sizes = sizes[sizes > 1e-13 * sizes.max()] if sizes.any() else np.ones(1)
        low, high = 1e-4 * sizes.min(), math.pi / self.dt if self.dt else 1e4 * sizes.max()
        count = int(50 * math.log10(high / low))
        parts = [low * (high / low) ** (np.arange(count) / count), _around(np.append(roots, more))]
        if self.dt:
            parts.append(np.arange(0, high, high / (8 * len(self.system.A) + 49)))
        elif self.delay:
            reach = min(max(2 * abs(poles).max() * self.delay, 20), 2000)
            parts.append(np.arange(0, reach, 0.2) / self.delay)
        omega = np.unique(np.concatenate(parts))
        return np.append(omega[(omega >= low) & (omega < high * (1 - 1e-9))], high)

    def _sections(self) -> int:
        """Enough Padé sections to be true wherever the gain is large enough to matter to stability."""
        omega = self._grid(np.zeros(0))
        with np.errstate(all="ignore"):
            loud = omega[np.linalg.norm(self(omega), axis=(1, 2)) > 0.9]
        sections = math.ceil(loud.max(initial=0) * self.delay / 2) + 1
        if sections > _MOST_SECTIONS:
            raise ValueError(
                f"The delay turns the phase by {loud.max() * self.delay:.0f} rad while the loop's gain is "
                f"still near 1; the limit is {2 * _MOST_SECTIONS}. Sample the plant."
            )
        return sections


def _around(roots: np.ndarray) -> np.ndarray:
    """Frequencies on both sides of each resonance, rounded so that neighbours share them."""
    roots = roots[roots.imag > 3 * abs(roots.real), None]
    if not len(roots):
        return np.zeros(0)
    offsets = np.maximum(abs(roots.real), 1e-7 * roots.imag) * _OFFSETS
    steps = math.e * 2 ** np.floor(np.log2(offsets / 8))  # no round number, on which a pole may lie
    sides = np.round(np.array([roots.imag - offsets, roots.imag + offsets]) / steps) * steps
    return sides[:, offsets < 0.3 * roots.imag].ravel()


def _zeros(system: System) -> np.ndarray:
    from scipy.linalg import lapack  # slow to import

    n = len(system.A)
    pencil, mass = np.zeros((n + 1, n + 1)), np.eye(n + 1)
    pencil[:n, :n], pencil[:n, n:], pencil[n:, :n], pencil[n:, n:], mass[n, n] = *system, 0
    real, imaginary, bottom, *_ = lapack.dggev(pencil, mass, compute_vl=0, compute_vr=0)
    finite = np.hypot(real, imaginary) < 1e4 * (abs(system.A).max(initial=0) + 1) * abs(bottom)
    return (real + 1j * imaginary)[finite] / bottom[finite]
