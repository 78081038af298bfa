"""What each model of an `MPC` believes, and how well it has predicted (§15)."""

from __future__ import annotations

import dataclasses
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from robustune.planning import box
from robustune.planning.course import Course
from robustune.planning.ensemble import diagonal_of
from robustune.plants.models import LinearEquations

_EXACT = 1e-12  # a sensor's variance, as a share of the largest prediction's, at the least


class Estimate(NamedTuple):
    """Of an extended Kalman filter. Delays, lags and rate limits follow the input, so P omits them."""

    z: Any
    P: Any
    drift: Any  # what the model's step lacks, if that is estimated
    errors: Any  # for each output, the fading sum of its squared prediction errors


class Covariances(NamedTuple):
    process: Any
    measurement: Any


def uncertain_states(core: Any) -> int:
    return core.nominal_size if isinstance(core, LinearEquations) else core.nx


def predicted(course: Course, own: Estimate, u: Array, noise: Covariances | None) -> Estimate:
    """From the step before the course's first. With no `noise`, each state is equally uncertain."""
    n, k = len(own.P), jnp.int64(-1)

    def step(xi: Array) -> Array:
        return _disturbed(course, xi[n:], noise).advance(k, jnp.append(xi[:n], own.z[n:]), u)

    xi = _with_disturbances(own, noise)
    A_T, G_T = jnp.split(course.jacobian_T(lambda xi: step(xi)[:n], xi), [n])
    added = np.eye(n) if noise is None else G_T.T @ noise.process @ G_T
    return own._replace(z=step(xi) + own.drift, P=A_T.T @ own.P @ A_T + added)


def corrected(
    course: Course, own: Estimate, y: Array, noise: Covariances | None
) -> tuple[Estimate, Array]:
    """By the entries of y that are finite; and the error in predicting them."""
    n, seen = len(own.P), jnp.isfinite(y)

    def output(xi: Array) -> Array:
        return _disturbed(course, xi[n:], noise).y(jnp.int64(0), jnp.append(xi[:n], own.z[n:]))

    xi = _with_disturbances(own, noise)
    C_T, H_T = jnp.split(course.jacobian_T(output, xi), [n])
    error = jnp.where(seen, y - output(xi), 0.0)
    CP = C_T.T @ own.P
    spread = CP @ C_T
    if noise is not None:
        spread += noise.measurement + H_T.T @ noise.process @ H_T
    spread += np.eye(len(y)) * (_EXACT * diagonal_of(spread).max() + 1e-200)
    L_T, _ = box.solve(spread, CP, seen)
    P = own.P - L_T.T @ CP
    return own._replace(z=own.z.at[:n].add(error @ L_T), P=(P + P.T) / 2), error


def _with_disturbances(own: Estimate, noise: Covariances | None) -> Array:
    return jnp.append(own.z[: len(own.P)], jnp.zeros(0 if noise is None else len(noise.process)))


def _disturbed(course: Course, w: Array, noise: Covariances | None) -> Course:
    if noise is None:
        return course
    loop = dataclasses.replace(course.loop, case=course.loop.case._replace(w=w[None]))
    return dataclasses.replace(course, loop=loop)


def squared(error: Array, y: Array) -> Array:
    """With a floor, so that rounding does not favour one exact model over another."""
    return error**2 + (1e-9 * jnp.where(jnp.isfinite(y), y, 0.0)) ** 2


def adapted(prior: Array, errors: Array, samples: Array, floor: float) -> Array:
    """Bayes' rule for normal errors of unknown variance, which makes the units irrelevant.

    `errors` has a row for each model. No weight falls below `floor`.
    """
    evidence = -samples / 2 * jnp.log(errors + 1e-6 * errors.mean(0) + 1e-290).sum(1)
    evidence = jnp.where(prior > 0, evidence, -jnp.inf)
    belief = prior * jnp.exp(evidence - evidence.max())
    return floor + (1 - floor * len(prior)) * belief / belief.sum()
