"""The loop in the frequency domain, linearised at its equilibrium if it is not linear."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from robustune.algebra.loops import LinearLoop
from robustune.algebra.margins import Margins, margins_of
from robustune.algebra.systems import System
from robustune.analysis.affine import Affine
from robustune.analysis.posing import PolicyLike, wired
from robustune.analysis.stability import resting
from robustune.describing import inputs
from robustune.plants import Plant
from robustune.problem.local import local_at
from robustune.problem.scenario import Scenario, nominal_state
from robustune.requirements.frequency import Verified


@dataclass(frozen=True, eq=False)
class FrequencyResponse:
    """For u = -K y and y = P u. Each response has shape (frequencies, outputs, inputs)."""

    omega: np.ndarray  #: rad/s
    plant: np.ndarray  #: P
    controller: np.ndarray  #: K
    loop: np.ndarray  #: L = K P, opened at the plant's input
    sensitivity: np.ndarray  #: (I + L)⁻¹
    complementary: np.ndarray  #: L (I + L)⁻¹
    output_sensitivity: np.ndarray  #: (I + P K)⁻¹
    control_sensitivity: np.ndarray  #: K (I + P K)⁻¹
    disturbance_sensitivity: np.ndarray  #: (I + P K)⁻¹ P

    def __repr__(self) -> str:
        span = f"{self.omega.min():.3g} to {self.omega.max():.3g} rad/s"
        return f"FrequencyResponse({len(self.omega)} frequencies, {span})"


def frequency_response(
    plant: Plant,
    policy: PolicyLike,
    omega: ArrayLike | None = None,
    *,
    at: ArrayLike | None = None,
    scenario: Scenario | None = None,
    backend: str = "auto",
) -> FrequencyResponse:
    """At these frequencies in rad/s, or on a grid that resolves every pole. The options are `stability`'s."""
    loop = _linear_loop(plant, policy, at, scenario, backend)
    frequencies = loop.frequencies() if omega is None else inputs.array(omega, "omega").reshape(-1)
    if not len(frequencies):
        raise ValueError("omega is empty. Give frequencies in rad/s, or leave it out.")
    P, K = loop.plant(frequencies), loop.controller(frequencies)
    if not (np.isfinite(P).all() and np.isfinite(K).all()):
        raise ValueError(
            "omega holds a frequency at which the loop has a pole, as 0 is for an integrator."
        )
    L = K @ P
    S = _sensitivity(L)
    KS = S @ K
    S_y = np.eye(P.shape[1]) - P @ KS if P.shape[1] > L.shape[1] else _sensitivity(P @ K)
    return FrequencyResponse(frequencies, P, K, L, S, L @ S, S_y, KS, P @ S)


def _sensitivity(L: np.ndarray) -> np.ndarray:
    return np.linalg.inv(np.eye(L.shape[1]) + L) if L.shape[1] > 1 else 1 / (1 + L)


def margins(
    plant: Plant,
    policy: PolicyLike,
    *,
    at: ArrayLike | None = None,
    scenario: Scenario | None = None,
    backend: str = "auto",
) -> Margins:
    """Gain, phase, delay and disk margins, at each input of the plant in turn.

    A nonlinear loop is linearised where `stability` does, with the same options.
    """
    return margins_of(_linear_loop(plant, policy, at, scenario, backend))


def _linear_loop(
    plant: Plant, policy: PolicyLike, at: ArrayLike | None, scenario: Scenario | None, backend: str
) -> LinearLoop:
    plant, delay = plant.split_delay() if isinstance(plant, Plant) else (plant, 0.0)
    near = None if at is None else nominal_state(at, "at")
    wiring = wired(plant, policy, near, backend)
    if affine := Affine.of(wiring, backend):
        wiring.held(scenario)  # which checks it
        return LinearLoop(affine.plant, affine.controller, plant.dt, delay)
    held, rest = resting(wiring, near, scenario)
    local = local_at(wiring.batches[0], wiring.parameters.theta, held, rest.z)
    P, K = (System(*(M[0] for M in system)) for system in local[:2])
    if not all(np.isfinite(M).all() for M in (*P, *K)):
        raise ValueError(
            "The plant or the policy has no finite derivative at the equilibrium, so there is no linear loop."
        )
    if not wiring.batches[0].is_smooth and Verified(P, K).is_open:
        raise ValueError(
            f"The loop is open at its equilibrium {rest.x[0]}: an input rests on its limit, or its gains "
            "are zero. Choose an `at` or a `scenario` that the input can hold."
        )
    K = K.without(wiring.law.idle_at(wiring.parameters.policy.params))
    return LinearLoop(P, K, plant.dt, delay, bool(rest.stable[0] or delay))
