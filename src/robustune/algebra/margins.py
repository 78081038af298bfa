"""How far a loop's gain, phase and delay can change before it goes unstable."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from robustune.algebra.loops import LinearLoop

Curve = Callable[[np.ndarray], np.ndarray]

_EVEN = np.linspace(0, 1, 33)[:, None]
_CLOSE = np.geomspace(1e-5, 1, 9)
_AROUND = np.append(-_CLOSE[::-1], _CLOSE)[:, None]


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
    with np.errstate(all="ignore"):
        each = tuple(_of_one(loop, loop.opened_at(i)) for i in range(len(loop.system.C)))
    if len(each) == 1:
        return replace(each[0], loops=each)
    return Margins(
        stable=loop.stable,
        gain_db=(max(one.gain_db[0] for one in each), min(one.gain_db[1] for one in each)),
        phase_deg=min(one.phase_deg for one in each),
        delay=min(one.delay for one in each),
        disk=min(one.disk for one in each),
        gain_crossovers=np.unique(np.concatenate([one.gain_crossovers for one in each])),
        phase_crossovers=np.unique(np.concatenate([one.phase_crossovers for one in each])),
        loops=each,
    )


def _of_one(loop: LinearLoop, L: Curve) -> Margins:
    """With H = 1 / (1 + L) - ½: |L| = 1 where Re H = 0, L is real where Im H = 0, and the disk is 1 / |H|.

    Unlike L, these three curves turn sharply only near the closed loop's poles.
    """

    def curves(omega: np.ndarray) -> np.ndarray:
        S = np.reciprocal(1 + L(omega))
        S[np.isnan(S)] = 0  # on a pole of L
        H = S - 0.5
        values = np.array([H.real, H.imag, abs(H)])
        values[:2][abs(values[:2]) < 1e-12 * abs(S * (1 - S))] = 0  # mere rounding
        return values

    omega = grid = loop.frequencies()
    values = curves(omega)
    # Only a turn that could reach zero may hide two crossings, and only the top peak sets the disk.
    which, turns, signs, reach = _turns(values)
    levels = np.array([0, 0, values[2].max()])[which]
    gaps = signs * (levels - values[which, turns])
    near = (gaps >= 0) & (gaps < 2 * reach)
    if near.any():
        tops, heights = _summits(curves, omega, which[near], turns[near], signs[near])
        order = np.argsort(omega := np.append(omega, tops))
        omega, values = omega[order], np.hstack([values, heights])[:, order]

    which, roots = _roots(curves, omega, values[:2])
    # L is real at zero and, if sampled, at the last frequency.
    roots, which = (
        np.concatenate([[0], roots, grid[-1:]]),
        np.array([1, *which, 1 if loop.dt else 2]),
    )
    there = L(np.maximum(roots, 1e-10 * grid[0]))
    gain_crossovers, lags = roots[which == 0], np.angle(-there[which == 0])
    changes = -20 * np.log10(abs(there))
    # Not where L passes through zero or infinity.
    kept = (which == 1) & (abs(there.imag) < -1e-4 * there.real) & (abs(changes) < 180)
    real, changes = roots[kept], changes[kept]

    phase = math.degrees(abs(lags).min(initial=math.inf))
    if not loop.stable:
        return Margins(
            False, (0.0, 0.0), -phase if len(lags) else 0.0, 0.0, 0.0, gain_crossovers, real
        )
    return Margins(
        stable=True,
        gain_db=(
            float(changes[changes < 0].max(initial=-math.inf)),
            float(changes[changes > 0].min(initial=math.inf)),
        ),
        phase_deg=phase,
        delay=float((lags % (2 * np.pi) / gain_crossovers).min(initial=math.inf)),
        disk=float(1 / values[2].max()),
        gain_crossovers=gain_crossovers,
        phase_crossovers=real,
    )


def with_extremes(curve: Curve, omega: np.ndarray) -> np.ndarray:
    """The grid, and the top of each peak and the bottom of each dip on it."""
    which, turns, signs, reach = _turns(curve(omega)[None])
    if not (real := reach > 1e-12).any():
        return omega
    tops, _ = _summits(lambda w: curve(w)[None], omega, which[real], turns[real], signs[real])
    return np.union1d(omega, tops)


def _turns(values: np.ndarray) -> tuple[np.ndarray, ...]:
    """Each one's curve and place; 1 for a peak and -1 for a dip; and how far its two neighbours lie off."""
    slopes = values[:, 1:] - values[:, :-1]
    which, before = np.nonzero(slopes[:, :-1] * slopes[:, 1:] < 0)
    rise = slopes[which, before]
    return which, before + 1, np.sign(rise), abs(rise - slopes[which, before + 1])


def _summits(
    curves: Curve, omega: np.ndarray, which: np.ndarray, turns: np.ndarray, signs: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Where each turn is, to 1/4,000 of the grid's step, and all the curves' values there."""
    low, high, each = omega[turns - 1], omega[turns + 1], np.arange(len(turns))
    for _ in range(3):
        grid = low + _EVEN * (high - low)
        values = curves(grid.ravel()).reshape(-1, *grid.shape)
        best = np.fmax(signs[:, None] * values[which, 1:-1, each], -np.inf).argmax(axis=1) + 1
        low, high = grid[best - 1, each], grid[best + 1, each]
    return grid[best, each], values[:, best, each]


def _roots(curves: Curve, omega: np.ndarray, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The curve and frequency of each change of sign. Each round looks closely around the secant's root."""
    which, places = values.nonzero()
    omega, values = omega[places], values[which, places]
    [changes] = np.nonzero((which[:-1] == which[1:]) & ((values[:-1] > 0) != (values[1:] > 0)))
    which, each, sides = which[changes], np.arange(len(changes)), np.array([[0], [1]])
    (low, high), (before, after) = omega[changes + sides], values[changes + sides]
    above, narrow = before > 0, np.maximum(1e-5 * (high - low), 1e-14 * high)
    for _ in range(40):
        roots = low + (high - low) * np.fmax(np.fmin(before / (before - after), 1), 0)
        if (high - low <= narrow).all():
            break
        grid = np.minimum(np.maximum(roots + _AROUND * (high - low), low), high)
        values = curves(grid.ravel()).reshape(-1, *grid.shape)[which, :, each].T
        ends = ((values[1:] > 0) != above).argmax(axis=0) + sides
        (low, high), (before, after) = grid[ends, each], values[ends, each]
    return which, roots
