"""What each model of an `MPC` believes, and how well it has predicted (§15)."""

from __future__ import annotations

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from robustune.planning.course import Course
from robustune.plants.models import LinearEquations
from robustune.policies import filtering

_EXACT = 1e-12  # a sensor's variance, as a share of the largest prediction's, at the least


class Estimate(NamedTuple):
    """Of an extended Kalman filter. Delays, lags and rate limits follow the input, so P omits them."""

    z: Any
    P: Any
    drift: Any  # what the model's step lacks, if that is estimated
    errors: Any  # for each output, the fading sum of its squared prediction errors


class Covariances(NamedTuple):
    """With no `process`, the sensors are exact and each state is equally uncertain."""

    process: Any = None
    measurement: Any = None

    @property
    def W(self) -> Any:
        return np.zeros((0, 0)) if self.process is None else self.process


def uncertain_states(core: Any) -> int:
    return core.nominal_size if isinstance(core, LinearEquations) else core.nx


def predicted(course: Course, own: Estimate, u: Array, noise: Covariances) -> Estimate:
    """From the step before the course's first."""

    def step(z: Array, w: Array) -> Array:
        return _disturbed(course, w).advance(jnp.int64(-1), z, u)

    z, P = filtering.predicted(step, own.z, own.P, noise.W, jacobian=course.jacobian)
    return own._replace(z=z + own.drift, P=P + jnp.eye(len(P)) if noise.process is None else P)


def corrected(
    course: Course, own: Estimate, y: Array, noise: Covariances
) -> tuple[Estimate, Array]:
    """By the entries of y that are finite; and the error in predicting them."""
    z, P, error = filtering.corrected(
        lambda z, w: _disturbed(course, w).y(jnp.int64(0), z),
        own.z,
        own.P,
        noise.W,
        y,
        0.0 if noise.measurement is None else noise.measurement,
        seen=jnp.isfinite(y),
        floor=_EXACT,
        jacobian=course.jacobian,
    )
    return own._replace(z=z, P=P), error


def _disturbed(course: Course, w: Array) -> Course:
    return course.under(w=w[None]) if len(w) else course


def squared(error: Array, y: Array) -> Array:
    """With a floor, so that rounding does not favour one exact model over another."""
    return error**2 + (1e-9 * jnp.where(jnp.isfinite(y), y, 0.0)) ** 2


def adapted(prior: Array, errors: Array, samples: Array, floor: Array) -> Array:
    """Bayes' rule for normal errors of unknown variance, which makes the units irrelevant.

    `errors` has a row for each model. No weight falls below `floor`.
    """
    evidence = -samples / 2 * jnp.log(errors + 1e-6 * errors.mean(0) + 1e-290).sum(1)
    evidence = jnp.where(prior > 0, evidence, -jnp.inf)
    belief = prior * jnp.exp(evidence - evidence.max())
    return floor + (1 - floor * len(prior)) * belief / belief.sum()
