"""How far a loop's gain, phase and delay can change before it goes unstable."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from robustune.algebra.loops import LinearLoop

Curve = Callable[[np.ndarray], np.ndarray]


@dataclass(frozen=True, eq=False)
class Margins:
    """Each is the least over all crossovers and all inputs.

    An unstable loop has no room: its margins are zero, and its phase margin is not positive.
    """

    stable: bool
    gain_db: tuple[float, float]  #: how far the gain may fall (≤ 0) and rise (≥ 0)
    phase_deg: float  #: lead or lag
    delay: float  #: seconds more
    disk: float  #: α: gain and phase may change together by (1 + δ/2) / (1 - δ/2) for |δ| < α
    gain_crossovers: np.ndarray  #: rad/s, where |L| = 1
    phase_crossovers: np.ndarray  #: rad/s, where L is real and negative
    loops: tuple[Margins, ...] = ()  #: for each input, with the other loops closed

    def __repr__(self) -> str:
        if not self.stable:
            return f"Margins(NOT stable, phase {self.phase_deg:.5g}°)"
        return (
            f"Margins(stable, gain {self.gain_db[0]:.4g} to {self.gain_db[1]:+.4g} dB, "
            f"phase {self.phase_deg:.5g}°, delay {self.delay:.4g} s, disk {self.disk:.4g})"
        )


def margins_of(loop: LinearLoop) -> Margins:
    omega = loop.frequencies()
    with np.errstate(all="ignore"):
        each = tuple(_of_one(loop, loop.opened_at(i), omega) for i in range(len(loop.system.C)))
    phases = [one.phase_deg for one in each]
    return Margins(
        stable=loop.stable,
        gain_db=(max(one.gain_db[0] for one in each), min(one.gain_db[1] for one in each)),
        phase_deg=min(phases),
        delay=min(one.delay for one in each),
        disk=min(one.disk for one in each),
        gain_crossovers=np.unique(np.concatenate([one.gain_crossovers for one in each])),
        phase_crossovers=np.unique(np.concatenate([one.phase_crossovers for one in each])),
        loops=each,
    )


def _of_one(loop: LinearLoop, L: Curve, omega: np.ndarray) -> Margins:
    gain_crossovers = _roots(lambda w: np.log(abs(L(w))), omega)
    lags = np.angle(-L(gain_crossovers))

    real = _roots(lambda w: np.sin(np.angle(L(w))), omega)
    values = L(real)
    kept = (abs(values.imag) < -1e-6 * values.real) & (abs(values) > 1e-9) & (abs(values) < 1e9)
    real, values = real[kept], values[kept]  # not the jumps through zero or infinity
    first, second, last = L(np.array([omega[0], 2 * omega[0], omega[-1]]))
    if -1e9 < first.real < -1e-9 and abs(second / first - 1) < 1e-2:
        real, values = np.append(0, real), np.append(first.real, values)
    if loop.dt and -1e9 < last.real < -1e-9:
        real, values = np.append(real, omega[-1]), np.append(values, last.real)
    changes = -20 * np.log10(abs(values))

    phase = float(np.degrees(abs(lags).min(initial=math.inf)))
    if not loop.stable:
        return Margins(
            False, (0.0, 0.0), -phase if len(lags) else 0.0, 0.0, 0.0, gain_crossovers, real
        )

    def imbalance(w: np.ndarray) -> np.ndarray:
        return abs(1 / (1 + L(w)) - 0.5)

    return Margins(
        stable=True,
        gain_db=(
            float(changes[changes < 0].max(initial=-math.inf)),
            float(changes[changes > 0].min(initial=math.inf)),
        ),
        phase_deg=phase,
        delay=float((lags % (2 * np.pi) / gain_crossovers).min(initial=math.inf)),
        disk=float(1 / np.nanmax(imbalance(with_extremes(imbalance, omega)))),
        gain_crossovers=gain_crossovers,
        phase_crossovers=real,
    )


def with_extremes(curve: Curve, omega: np.ndarray) -> np.ndarray:
    """The grid, and the top of each peak and the bottom of each dip on it."""
    slopes = np.diff(curve(omega))
    turns = np.flatnonzero(
        (slopes[:-1] * slopes[1:] < 0) & (abs(slopes[:-1]) + abs(slopes[1:]) > 1e-12)
    )
    low, high, sign = omega[turns], omega[turns + 2], np.sign(slopes[turns])
    for _ in range(5 if len(turns) else 0):
        grid = np.linspace(low, high, 33)
        best = np.clip(
            np.nan_to_num(sign * curve(grid.ravel()).reshape(grid.shape)).argmax(axis=0), 1, 31
        )
        low, high = (grid[best + side, np.arange(len(turns))] for side in (-1, 1))
    return np.union1d(omega, (low + high) / 2)


def _roots(curve: Curve, omega: np.ndarray) -> np.ndarray:
    """Every change of sign, even a pair that lies between two points of the grid."""
    omega = with_extremes(curve, omega)
    values = curve(omega)
    omega, above = omega[abs(values) > 1e-12], values[abs(values) > 1e-12] > 0  # not mere rounding
    changes = np.flatnonzero(above[:-1] != above[1:])
    low, high = omega[changes], omega[changes + 1]
    for _ in range(8 if len(changes) else 0):
        grid = np.linspace(low, high, 65)
        crossed = (curve(grid.ravel()).reshape(grid.shape) > 0) != above[changes]
        first = np.clip(crossed.argmax(axis=0), 1, 64)
        low, high = (grid[first + side, np.arange(len(changes))] for side in (-1, 0))
    return (low + high) / 2
