"""Local stability of a closed loop (§21)."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from robustune.plants import Plant
from robustune.policies import Policy
from robustune.problem.equilibria import Equilibria, equilibria
from robustune.problem.scenario import Cases, Scenario, nominal_state
from robustune.problem.wiring import Wiring


@dataclass(frozen=True, eq=False)
class Stability:
    stable: bool  #: strictly: a pole on the boundary is not stable
    poles: np.ndarray  #: of the whole loop, added states included; the least stable first
    equilibrium: np.ndarray  #: the nominal state there
    spectral_radius: float | None  #: None in continuous time

    def __repr__(self) -> str:
        measure = (
            f"rightmost pole {self.poles[0]:.6g}"
            if self.spectral_radius is None
            else f"spectral radius {self.spectral_radius:.8g}"
        )
        where = np.array2string(self.equilibrium, precision=6, threshold=20, suppress_small=True)
        return f"Stability({'stable' if self.stable else 'NOT stable'} at {where}, {measure})"


def stability(
    plant: Plant,
    policy: Policy,
    *,
    at: ArrayLike | None = None,
    scenario: Scenario | None = None,
    backend: str = "auto",
) -> Stability:
    """Linearise the loop at an equilibrium, which is solved for.

    The search begins at the nominal state `at`. Without it, it begins where the policy aims, at
    `y = y0 + r`. The scenario's reference and disturbance hold their last values.
    """
    *_, rest = resting_loop(plant, policy, at, scenario, backend)
    poles = rest.poles[0]
    order = np.argsort(-(abs(poles) if plant.dt else poles.real), kind="stable")
    radius = float(rest.growth[0]) if plant.dt else None
    return Stability(bool(rest.stable[0]), poles[order], rest.x[0], radius)


def resting_loop(
    plant: Plant, policy: Policy, at: ArrayLike | None, scenario: Scenario | None, backend: str
) -> tuple[Wiring, Cases, Equilibria]:
    near = None if at is None else nominal_state(at, "at")
    wiring = Wiring({"plant": plant}, policy, None if near is None else len(near), backend)
    if wiring.law.time_indexed or wiring.time_varying:
        raise ValueError(
            f"The {'policy' if wiring.law.time_indexed else 'plant'} depends on time, so poles say "
            "nothing about the loop's stability. Use simulate instead."
        )
    [batch] = wiring.batches
    held = wiring.held(scenario)
    rest = equilibria(batch, wiring.parameters.theta, held, near, aimed=at is None)
    if not rest.found[0]:
        raise ValueError(
            f"The loop has no equilibrium near {near if at is not None else 'where the policy aims'}. "
            "Give a nearer state as `at`, and check that the input needed is within its limits."
        )
    if np.isnan(rest.poles).any():
        raise ValueError(
            f"The loop has no finite derivative at its equilibrium {rest.x[0]}, so it has no poles. "
            "Look for a root or a norm of zero in the plant or the policy."
        )
    return wiring, held, rest
