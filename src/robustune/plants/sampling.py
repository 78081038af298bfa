"""Building a plant's model from its equations, its sample time and its variants."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from robustune.describing.inputs import samples
from robustune.describing.leaves import Length
from robustune.plants import actuators
from robustune.plants.models import LinearEquations, Model, RungeKutta


@dataclass(frozen=True)
class Delay:
    seconds: float

    def around(self, model: Model, dt: float) -> Model:
        """The whole samples; any fraction is part of the hold."""
        steps, _ = samples(self.seconds, dt, "The delay")
        return actuators.Delayed(model, Length(np.int64(steps))) if steps else model


@dataclass(frozen=True)
class Filter:
    omega: float
    damping: float

    def rates(self) -> np.ndarray:
        """d/dt of (output, its rate / omega), from those two and the command."""
        return self.omega * np.array([[0, 1, 0], [-1, -2 * self.damping, 1]])

    def around(self, model: Model, dt: float) -> Model:
        if not dt:
            return actuators.Filtered(model, np.vstack([self.rates(), [1, 0, 0]]))
        with_mean = np.zeros((3, 4))
        with_mean[:2, [0, 1, 3]], with_mean[2, 0] = self.rates(), 1 / dt
        A, B = _held(with_mean[:, :3], with_mean[:, 3:], dt)
        return actuators.Filtered(model, np.hstack([A[:, :2], B]))

    def in_series(self, model: LinearEquations) -> LinearEquations:
        """Joined to a continuous linear model."""
        A, B, n, nu = model.A.value, model.B.value, model.nx, model.nu
        joined = np.zeros((n + 2 * nu, n + 3 * nu + model.nw))
        joined[:n, : n + nu], joined[:n, n + 3 * nu :] = np.hstack([A, B[:, :nu]]), B[:, nu:]
        joined[n:, n : n + 3 * nu] = np.kron(self.rates(), np.eye(nu))
        return model.with_matrices(*np.hsplit(joined, [n + 2 * nu]))


@dataclass(frozen=True)
class Saturation:
    low: np.ndarray
    high: np.ndarray

    def around(self, model: Model, dt: float) -> Model:
        return actuators.Saturated(model, self.low, self.high)


@dataclass(frozen=True)
class RateLimit:
    rate: np.ndarray

    def around(self, model: Model, dt: float) -> Model:
        return actuators.RateLimited(model, self.rate * dt)


Variant = Delay | Filter | Saturation | RateLimit


def wrapped(model: Model, variants: Sequence[Variant], dt: float) -> Model:
    for variant in variants:
        if not dt and isinstance(variant, Delay | RateLimit):
            raise ValueError("A delay or a rate limit needs a sample time. Use plant.sampled(dt).")
        model = variant.around(model, dt)
    return model


def sampled(model: Model, variants: Sequence[Variant], dt: float, substeps: int) -> Model:
    """A continuous model under a zero-order hold, inside its variants. `dt=0` leaves it unheld."""
    rest = list(variants)
    for variant in variants:  # a filter commutes with a delay, so it may pass one to join the plant
        if isinstance(variant, Filter) and isinstance(model, LinearEquations):
            model = variant.in_series(model)
            rest.remove(variant)
        elif not isinstance(variant, Delay):
            break
    if not dt:
        return wrapped(model, rest, dt)
    fractions = sum(samples(v.seconds, dt, "The delay")[1] for v in rest if isinstance(v, Delay))
    whole, fraction = samples(fractions, 1.0, "The delay")
    return wrapped(_hold(model, dt, fraction * dt, substeps), [Delay(whole * dt), *rest], dt)


def _hold(model: Model, dt: float, lag: float, substeps: int) -> Model:
    if not isinstance(model, LinearEquations):
        stepped = RungeKutta(model, dt, substeps)
        return actuators.LateHold(stepped, np.float64(lag)) if lag else stepped
    A, B = _held(model.A.value, model.B.value, dt)
    if not np.isfinite(A).all():
        raise ValueError(f"The plant's state overflows within one sample of {dt:g} s. Lower dt.")
    if not lag:
        return model.with_matrices(A, B)
    n, nu = model.nx, model.nu
    late = _held(model.A.value, model.B.value[:, :nu], dt - lag)[1]
    return model.with_matrices(
        np.block([[A, B[:, :nu] - late], [np.zeros((nu, n + nu))]]),
        np.block([[late, B[:, nu:]], [np.eye(nu, nu + model.nw)]]),
    )


def _held(A: np.ndarray, B: np.ndarray, span: float) -> tuple[np.ndarray, np.ndarray]:
    """The exact response of dx/dt = A x + B u over a span, with u constant."""
    from scipy.linalg import expm  # slow to import, and only sampling needs it

    n, rates = len(A), np.zeros((sum(B.shape),) * 2)
    rates[:n, :n], rates[:n, n:] = A, B
    with np.errstate(all="ignore"):
        both = expm(span * rates)
    return both[:n, :n], both[:n, n:]
