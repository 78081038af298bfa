"""Local stability of a closed loop (§21)."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from robustune.algebra.lyapunov import Lyapunov
from robustune.analysis.affine import Affine
from robustune.analysis.posing import PolicyLike, wired
from robustune.plants import Plant
from robustune.problem.equilibria import Equilibria, equilibria
from robustune.problem.scenario import Cases, Scenario, nominal_state
from robustune.problem.wiring import Wiring


@dataclass(frozen=True, eq=False)
class Stability:
    """Of the loop, linearised at its equilibrium."""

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
    policy: PolicyLike,
    *,
    at: ArrayLike | None = None,
    scenario: Scenario | None = None,
    backend: str = "auto",
) -> Stability:
    """Linearise the loop at an equilibrium, which is solved for.

    The search begins at the nominal state `at`. Without it, it begins where the policy aims, at
    `y = y0 + r`. The scenario's reference and disturbance hold their last values.
    """
    near = None if at is None else nominal_state(at, "at")
    wiring = wired(plant, policy, near, backend)
    if (affine := Affine.of(wiring, backend)) and (found := _of_matrices(affine, scenario)):
        return found
    _, rest = resting(wiring, near, scenario)
    return _verdict(rest.stable[0], rest.poles[0], rest.x[0], plant.dt)


def _verdict(stable: bool, poles: np.ndarray, x: np.ndarray, dt: float) -> Stability:
    order = np.argsort(-(abs(poles) if dt else poles.real), kind="stable")
    radius = float(abs(poles).max()) if dt else None
    return Stability(bool(stable), poles[order].astype(complex), x, radius)


def _of_matrices(affine: Affine, scenario: Scenario | None) -> Stability | None:
    """None if the loop may have many equilibria, or none, so that they must be searched for."""
    held, dt, used = affine.wiring.held(scenario), affine.wiring.ports.dt, affine.used
    A, B = np.hsplit(affine.maps(held.r is not None)[0][used], [affine.size])
    loop, edge = Lyapunov.of(A := A[:, used], bool(dt)), bool(dt)
    stable = loop.growth < edge and loop.stable
    if not stable and not abs(loop.poles - edge).min() > 1e-3 * abs(loop.poles).max():
        return None
    z = np.linalg.solve(edge * np.eye(len(A)) - A, B @ affine.signals(held, 1)[0])
    return _verdict(stable, loop.poles, z[: len(affine.matrices.nominal)] + 0.0, dt)


def resting(
    wiring: Wiring, near: np.ndarray | None, scenario: Scenario | None
) -> tuple[Cases, Equilibria]:
    """The signals as they are held, and the loop's equilibrium: near this state, or where it aims."""
    if wiring.law.time_indexed or wiring.time_varying:
        raise ValueError(
            f"The {'policy' if wiring.law.time_indexed else 'plant'} depends on time, so poles say "
            "nothing about the loop's stability. Use simulate instead."
        )
    [batch] = wiring.batches
    held = wiring.held(scenario)
    rest = equilibria(batch, wiring.parameters.theta, held, near, aimed=near is None)
    if not rest.found[0]:
        raise ValueError(
            f"The loop has no equilibrium near {'where the policy aims' if near is None else near}. "
            "Give a nearer state as `at`, and check that the input needed is within its limits."
        )
    if np.isnan(rest.poles).any():
        raise ValueError(
            f"The loop has no finite derivative at its equilibrium {rest.x[0]}, so it has no poles. "
            "Look for a root or a norm of zero in the plant or the policy."
        )
    return held, rest
