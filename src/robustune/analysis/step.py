"""The figures of a linear plant's step response, open loop or closed."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from robustune.algebra.lyapunov import Lyapunov
from robustune.analysis.affine import Affine
from robustune.analysis.posing import PolicyLike, wired
from robustune.describing import inputs
from robustune.plants import Plant

_MOST_POINTS = 2**23


@dataclass(frozen=True)
class StepMetrics:
    """If the response never settles, the times are infinite and the rest NaN."""

    final: float
    overshoot: float  #: per cent of the final value
    undershoot: float  #: the same, in the wrong direction
    rise_time: float  #: from 10% to 90%
    settling_time: float  #: from which it stays within the band


def step_metrics(
    plant: Plant, policy: PolicyLike | None = None, *, output: int | None = None, band: float = 0.02
) -> StepMetrics:
    """For a unit step in the reference of a linear loop or, with no policy, in a linear plant's only input.

    If there are several outputs, `output` is the number of the one to watch, and whose reference steps.
    The response has settled once it stays within the share `band` of its final value.
    """
    if not isinstance(plant, Plant):
        raise TypeError(
            f"plant is a {type(plant).__name__}, but it must be a Plant. See Plant.from_system."
        )
    if not plant.is_linear:
        raise ValueError(
            "step_metrics needs a linear plant. Use linear.linearize(plant, at=...) first."
        )
    if (band := inputs.number(band, "band", positive=True)) >= 1:
        raise ValueError(f"band is {band:g}, but it is a share of the final value: 0.02 for 2%.")
    plant, delay = plant.split_delay() if policy is None else (plant, 0.0)
    A, b, c = _path(plant, policy, output)
    loop = Lyapunov.of(A, bool(plant.dt))
    if not loop.stable:
        return StepMetrics(math.nan, math.nan, math.nan, math.inf, math.inf)
    rest = np.linalg.solve(np.eye(len(A)) * bool(plant.dt) - A, b)
    final = float(c @ rest)
    if abs(final) <= 1e-12 * abs(c) @ abs(rest):
        raise ValueError("The response returns to zero, so shares of its final value mean nothing.")
    t, error = _response(A, c / final, -rest, loop, plant.dt)

    def closely(i: int, after: int) -> tuple[np.ndarray, np.ndarray]:
        """From the point before i to so many after it: the samples, or a polynomial through the nearest."""
        if plant.dt:
            return t[(span := slice(max(i - 1, 0), i + after + 1))], error[span]
        near, (first, last) = (
            slice(max(i - 4, 0), max(i + 4, 8)),
            t.take([i - 1, i + after], mode="clip"),
        )
        curve = np.polynomial.Polynomial.fit(t[near], error[near], len(t[near]) - 1)
        return (times := np.linspace(first, last, 2001)), curve(times)

    def extreme(sign: int) -> float:
        return (sign * closely(int((sign * error).argmax()), 1)[1]).max()

    def crossing(i: int, level: float) -> float:
        """When the error passes this level, between points i - 1 and i."""
        if plant.dt or not i:
            return float(t[i])
        times, errors = closely(i, 0)
        sign = np.sign(errors[-1] - errors[0])
        return float(np.interp(sign * level, sign * errors, times))

    def reaches(share: float) -> float:
        return crossing(int((error >= share - 1).argmax()), share - 1)

    last = int(np.flatnonzero(abs(error) > band).max(initial=-1))
    settled = crossing(last + 1, math.copysign(band, error[last]))
    overshoot, undershoot = float(100 * max(extreme(1), 0)), float(100 * max(extreme(-1) - 1, 0))
    return StepMetrics(final, overshoot, undershoot, reaches(0.9) - reaches(0.1), settled + delay)


def _path(plant: Plant, policy: Any, output: int | None) -> tuple[np.ndarray, ...]:
    """A, b and c, from what steps to what is watched."""
    A, B, C, *_ = plant.model.matrices()
    i = inputs.count(0 if output is None else output, "output", 0)
    if i >= len(C) or (output is None and len(C) > 1):
        raise ValueError(
            f"The plant has {inputs.counted(len(C), 'output')}. Choose one with output=, counting from 0."
        )
    if policy is None:
        if B.shape[1] > 1:
            raise ValueError(f"The plant has {B.shape[1]} inputs, but with no policy it needs one.")
        return A, B[:, 0], C[i]
    if not (affine := Affine.of(wired(plant, policy, None, "auto"))):
        raise ValueError(
            "step_metrics needs a small linear loop, with no limits and no dependence on time. For any "
            "other, use validate with requirements such as Overshoot and SettlingTime."
        )
    (advance, y, _), [used] = affine.maps(followed=True), affine.used.nonzero()
    return advance[used][:, used], advance[used, affine.size + i], y[i, used]


def _response(
    A: np.ndarray, c: np.ndarray, x0: np.ndarray, loop: Lyapunov, dt: float
) -> tuple[np.ndarray, np.ndarray]:
    """c x from x0 until it has died away, on a grid that resolves each mode while it lives."""
    from scipy.linalg import expm

    rates = np.log(loop.poles[abs(loop.poles) > 1e-8].astype(complex)) / dt if dt else loop.poles
    lives = (25 + 2 * min(len(A), 20)) / -rates.real
    times, errors, x, now, span = [], [], x0, 0.0, 0.0
    while now <= lives.max(initial=0) + len(A) * dt:
        # Between samples, a step may be as long as the fastest mode still alive allows.
        if (longest := dt or 0.07 / abs(rates[lives >= now]).max()) > 2 * span:
            span, rows, step = longest, c[None], A if dt else expm(longest * A)
            for _ in range(10):
                rows, step = np.vstack([rows, rows @ step]), step @ step
        for _ in range(8):
            times.append(now + span * np.arange(len(rows)))
            errors.append(rows @ x)
            x, now = step @ x, now + span * len(rows)
        if len(times) * len(rows) > _MOST_POINTS:
            raise ValueError(
                f"The response rings for more than {_MOST_POINTS:,} points, which is the limit."
            )
    return np.concatenate(times), np.concatenate(errors)
