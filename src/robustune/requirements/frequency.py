"""Requirements on the frequency response of the loop, linearised at its equilibrium."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from functools import cached_property
from typing import Any, ClassVar

import numpy as np

from robustune.algebra import jets
from robustune.algebra.loops import LinearLoop
from robustune.algebra.margins import margins_of, with_extremes
from robustune.describing import inputs
from robustune.requirements.requirement import Limited, Pieces

_NEPER = math.log(10) / 20  # a decibel


class Spectrum:
    """Jets of P and K, with shape (1 + parameters, rows, frequencies, outputs, inputs)."""

    def __init__(self, omega: np.ndarray, P: np.ndarray, K: np.ndarray) -> None:
        self.omega, self.P, self.K = omega, P, K

    @staticmethod
    def of(loop: LinearLoop, omega: np.ndarray) -> Spectrum:
        return Spectrum(omega, loop.plant(omega)[None, None], loop.controller(omega)[None, None])

    L = cached_property(lambda self: jets.product(self.K, self.P))
    Si = cached_property(lambda self: jets.inverse(jets.plus(self.L, np.eye(self.L.shape[-1]))))
    Ti = cached_property(lambda self: jets.product(self.L, self.Si))
    KS = cached_property(lambda self: jets.product(self.Si, self.K))
    PS = cached_property(lambda self: jets.product(self.P, self.Si))
    T = cached_property(lambda self: jets.product(self.P, self.KS))

    @cached_property
    def S(self) -> np.ndarray:
        return jets.inverse(jets.plus(jets.product(self.P, self.K), np.eye(self.P.shape[-2])))

    @cached_property
    def polar(self) -> np.ndarray:
        """log(-L) at each input with the other loops closed: 0 is the critical point."""
        if self.L.shape[-1] == 1:
            return jets.log(-self.L[..., 0])
        return jets.log(-jets.over(*(M.diagonal(0, -2, -1) for M in (self.Ti, self.Si))))


class Verified:
    """One loop, whose exact figures are worked out when first asked for."""

    def __init__(self, *description: Any) -> None:
        self._description = description

    @property
    def is_open(self) -> bool:
        """Whether some input has no effect, or never moves."""
        P, K = self._description[:2]
        return not (P.B.any(axis=0) & (K.C.any(axis=1) | K.D.any(axis=1))).all()

    loop = cached_property(lambda self: LinearLoop(*self._description))
    margins = cached_property(lambda self: margins_of(self.loop))
    omega = cached_property(lambda self: self.loop.frequencies())


class InFrequency(Limited):
    def edges(self, dt: float, name: str) -> list[float]:
        """Frequencies that the search's grid must hold."""
        return []

    def pieces(self, spectrum: Spectrum, rows: np.ndarray) -> Pieces:
        raise NotImplementedError

    def measure(self, loop: Verified) -> tuple[float, np.ndarray]:
        """The figure, and the frequencies that set it or nearly do, the worst first."""
        raise NotImplementedError


class _Margin(InFrequency):
    """It is measured where the curve of log(-L) crosses an axis.

    Where the curve only nears that axis there is a piece too, so that a crossing gives notice
    before it appears.
    """

    at_least = True
    notice: ClassVar[float]  # how far from the axis

    def _across(self, polar: np.ndarray) -> np.ndarray:
        return polar.real

    def _along(self, polar: np.ndarray, omega: np.ndarray) -> np.ndarray:
        """The margin that a crossing here would have, as a share of the limit."""
        raise NotImplementedError

    def pieces(self, spectrum: Spectrum, rows: np.ndarray) -> Pieces:
        polar, omega = spectrum.polar, spectrum.omega
        across = self._across(polar[0, rows])
        crosses = across[:, :-1] * across[:, 1:] < 0
        if isinstance(self, GainMargin):  # not where the angle wraps
            crosses &= abs(np.diff(across, axis=1)) < np.pi
        row, i, j = crosses.nonzero()
        here, there = polar[:, rows[row], i, j], polar[:, rows[row], i + 1, j]
        move = there - here
        move[0] = move[0].real + 1j * _wrapped(move[0].imag)
        share = -jets.over(self._across(here), self._across(move))
        at = here + jets.times(share + 0j, move)
        at[0] = at[0].real + 1j * _wrapped(at[0].imag)
        w = jets.plus(share * (omega[i + 1] - omega[i]), omega[i])
        crossings = Pieces(jets.plus(-self._along(at, w), 1), row, np.log(w[0]) + 100j * j)

        sides = (0, 0), (1, 1), (0, 0)
        gap, crosses = np.pad(abs(across), sides, constant_values=np.inf), np.pad(crosses, sides)
        nears = (gap[:, 1:-1] < gap[:, :-2]) & (gap[:, 1:-1] <= gap[:, 2:])
        row, i, j = (nears & ~crosses[:, :-1] & ~crosses[:, 1:]).nonzero()
        at = polar[:, rows[row], i, j]
        room = self._along(at, jets.plus(0 * at.real, omega[i]))
        room += jets.magnitude(self._across(at)) / self.notice
        both = Pieces.joined(
            [crossings, Pieces(jets.plus(-room, 1), row, np.log(omega[i]) + 100j * j)]
        )
        return both.taken(np.isfinite(both.jets).all(axis=0))


@dataclass(frozen=True, eq=False, repr=False)
class GainMargin(_Margin):
    """Decibels by which the gain at any one input may rise or fall."""

    title, unit, notice = "Gain margin", " dB", 0.03

    def _across(self, polar: np.ndarray) -> np.ndarray:
        return polar.imag

    def _along(self, polar: np.ndarray, omega: np.ndarray) -> np.ndarray:
        return jets.magnitude(polar.real) / (self.limit * _NEPER)

    def measure(self, loop: Verified) -> tuple[float, np.ndarray]:
        return min(map(abs, loop.margins.gain_db)), loop.margins.phase_crossovers


@dataclass(frozen=True, eq=False, repr=False)
class PhaseMargin(_Margin):
    """Degrees of lead or lag that any one input may take."""

    title, unit, notice, most = "Phase margin", "°", 0.05, 180

    def _along(self, polar: np.ndarray, omega: np.ndarray) -> np.ndarray:
        return jets.magnitude(polar.imag) / math.radians(self.limit)

    def measure(self, loop: Verified) -> tuple[float, np.ndarray]:
        return loop.margins.phase_deg, loop.margins.gain_crossovers


@dataclass(frozen=True, eq=False, repr=False)
class DelayMargin(_Margin):
    """Seconds of delay that any one input may take, over all crossovers."""

    title, unit, notice = "Delay margin", " s", PhaseMargin.notice

    def _along(self, polar: np.ndarray, omega: np.ndarray) -> np.ndarray:
        lag = jets.plus(polar.imag, 2 * np.pi * (polar[0].imag < 0))
        return jets.over(lag, omega) / self.limit

    def measure(self, loop: Verified) -> tuple[float, np.ndarray]:
        return loop.margins.delay, loop.margins.gain_crossovers


@dataclass(frozen=True, eq=False, repr=False)
class DiskMargin(InFrequency):
    """α, below 2: gain and phase at any one input may change by (1 + δ/2) / (1 - δ/2) for |δ| < α."""

    title, at_least, peaks = "Disk margin", True, True
    most = 2

    def _imbalance(self, spectrum: Spectrum) -> np.ndarray:
        return jets.magnitude(jets.plus(spectrum.Si.diagonal(0, -2, -1), -0.5))

    def pieces(self, spectrum: Spectrum, rows: np.ndarray) -> Pieces:
        return Pieces.of(jets.plus(self.limit * self._imbalance(spectrum)[:, rows], -1))

    def measure(self, loop: Verified) -> tuple[float, np.ndarray]:
        _, where = _peaks(lambda w: self._imbalance(Spectrum.of(loop.loop, w))[0, 0], loop.omega)
        return loop.margins.disk, where


@dataclass(frozen=True, eq=False, repr=False)
class Sensitivity(InFrequency):
    """The peak of |weight| times the largest singular value of a closed-loop response.

    Args:
        limit: As a gain, not in decibels.
        of: "S" for (I + PK)⁻¹, "T" for I - S, "KS" or "PS"; "Si" or "Ti" for those at the plant's
            input; or "L" for the open loop KP.
        weight: A function of s = jω, the numerator and denominator of one, or a system from
            python-control or `scipy.signal`.
        band: `(low, high)` in rad/s, where None is no end.
    """

    _: KW_ONLY
    of: str = "S"
    weight: Any = None
    band: Any = None

    peaks = True

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.of not in (maps := ("S", "T", "KS", "PS", "Si", "Ti", "L")):
            raise ValueError(f"of is {self.of!r}, but it must be one of {maps}.")
        if self.band is not None:
            low, high = inputs.array(inputs.limits(self.band, "band"), "band", infinite=True)
            if not max(low, 0) < high or -math.inf < low < 0:
                raise ValueError(f"band is {self.band}, but it needs 0 ≤ low < high, in rad/s.")
            self._set("band", (max(float(low), 0.0), float(high)))
        if self.weight is not None:
            self._set("weight", _weight(self.weight))

    @property
    def title(self) -> str:  # type: ignore[override]
        span = f" from {self.band[0]:.4g} to {self.band[1]:.4g} rad/s" if self.band else ""
        return f"|{'W ' * (self.weight is not None)}{self.of}|{span.replace(' to inf', '')}"

    def edges(self, dt: float, name: str) -> list[float]:
        low, high = self.band or (0, math.inf)
        if low * dt > math.pi:
            raise ValueError(
                f"{name} has a band from {low:g} rad/s, above the Nyquist frequency of "
                f"{math.pi / dt:g} rad/s."
            )
        return [edge for edge in (low, high) if 0 < edge < math.inf]

    def weighting(self, omega: np.ndarray) -> np.ndarray:
        """|weight| within the band, and 0 outside it."""
        low, high = self.band or (0, math.inf)
        inside = (omega >= low) & (omega <= high)
        sizes = np.zeros(len(omega))
        sizes[inside] = (
            1 if self.weight is None else abs(_response(self.weight, 1j * omega[inside]))
        )
        if not np.isfinite(sizes).all():
            raise ValueError(
                f"The weight is not finite at {omega[~np.isfinite(sizes)][0]:g} rad/s."
            )
        return sizes

    def _gains(self, spectrum: Spectrum, rows: Any) -> tuple[np.ndarray, np.ndarray]:
        weight = self.weighting(spectrum.omega)
        inside = weight.nonzero()[0]
        response = getattr(spectrum, self.of)[:, :, inside][:, rows]
        return jets.singular_values(response) * weight[inside, None], inside

    def pieces(self, spectrum: Spectrum, rows: np.ndarray) -> Pieces:
        return Pieces.of(jets.plus(self._gains(spectrum, rows)[0] / self.limit, -1))

    def measure(self, loop: Verified) -> tuple[float, np.ndarray]:
        def curve(omega: np.ndarray) -> np.ndarray:
            gains, inside = self._gains(Spectrum.of(loop.loop, omega), slice(None))
            values = np.zeros((len(omega), 1))
            values[inside] = gains[0, 0, :, :1]
            return values

        dt, (low, high) = loop.loop.dt, self.band or (0, math.inf)
        # The weight may have slower and faster corners than the loop, and may grow without limit.
        first = max(low, 1e-4 * min(loop.omega[0], high))
        last = min(high, math.pi / dt if dt else 1e2 * max(loop.omega[-1], low))
        omega = np.union1d(loop.omega, np.geomspace(first, last, 400))
        if isinstance(self.weight, tuple):
            omega = np.union1d(omega, abs(np.roots(self.weight[1])))
        return _peaks(curve, omega[(omega >= first) & (omega <= last)])


def _weight(given: Any) -> Any:
    """A function, or its numerator and denominator in s."""
    if type(given).__module__.startswith("scipy.signal"):
        own = given.to_tf()
        if own.dt:
            return lambda s: _response((own.num, own.den), np.exp(s * own.dt))
        given = own.num, own.den
    if callable(given):
        return given
    if not (isinstance(given, tuple | list) and len(given) == 2):
        raise TypeError(
            f"weight is {given!r}, but it must be a function of s, a system, or (numerator, "
            "denominator). A constant weight belongs in the limit."
        )
    ratio = tuple(inputs.array(p, "weight").reshape(-1) for p in given)
    if not (ratio[0].any() and ratio[1].any()):
        raise ValueError(f"weight is {given!r}, but neither polynomial may be zero.")
    return ratio


def _response(weight: Any, s: np.ndarray) -> np.ndarray:
    if isinstance(weight, tuple):
        return np.polyval(weight[0], s) / np.polyval(weight[1], s)
    if dt := getattr(weight, "dt", 0):  # a discrete python-control system
        s = np.exp(s * dt)
    try:
        values = np.asarray(weight(s))
    except (TypeError, ValueError):  # it was written for one number, with `if` or `math`
        values = np.array([weight(one) for one in s.tolist()])
    if values.size not in (1, len(s)):
        raise ValueError("A weight must give one number at each frequency, to serve every channel.")
    return values.ravel()


def _peaks(
    curves: Callable[[np.ndarray], np.ndarray], omega: np.ndarray
) -> tuple[float, np.ndarray]:
    """The top of the highest curve, and where it and any peak within a fifth of it lie."""
    omega = with_extremes(lambda w: curves(w).max(axis=1), omega)
    values = np.pad(np.nan_to_num(curves(omega).max(axis=1)), 1)
    turns = (values[1:-1] >= values[:-2]) & (values[1:-1] > values[2:])
    tops = np.flatnonzero(turns & (values[1:-1] > 0.8 * values.max()))
    return float(values.max()), omega[tops[np.argsort(-values[1:][tops])[:6]]]


def _wrapped(angle: np.ndarray) -> np.ndarray:
    return (angle + np.pi) % (2 * np.pi) - np.pi
