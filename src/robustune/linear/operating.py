"""Operating points of a plant, and its linearisation there."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from robustune.describing import inputs
from robustune.plants import Plant
from robustune.problem.open_loop import OpenLoop


@dataclass(frozen=True, eq=False)
class Equilibrium:
    """Where a plant rests."""

    x: np.ndarray  #: the nominal state
    u: np.ndarray
    y: np.ndarray
    z: np.ndarray  #: every state, with those that variants add


def equilibrium(
    plant: Plant, *, at: ArrayLike | None = None, u: ArrayLike | None = None
) -> Equilibrium:
    """Where the plant rests: the input that holds it `at` a nominal state, or the state that `u` holds.

    Given both, `at` is where the search for the state begins. Given neither, the state is zero.
    """
    return resting(OpenLoop(plant), at, u, hold_state=u is None)


def linearize(plant: Plant, *, at: ArrayLike | None = None, u: ArrayLike | None = None) -> Plant:
    """A linear plant in the deviations of all states from `equilibrium(plant, at=at, u=u)`.

    Given both `at` and `u`, they must be an equilibrium together, to within 1%.
    """
    loop = OpenLoop(plant)
    rest = resting(loop, at, u, hold_state=u is None)
    if at is not None and u is not None:
        asked = loop.at(loop.lifted(_start(loop, at)), rest.u).x
        if abs(rest.x - asked).max() > 0.01 * abs(asked).max() + 1e-6:
            raise ValueError(
                f"Under the input {rest.u} the plant rests at {rest.x}, not at {asked}. Give `at` "
                "alone to solve for the input, or take both from linear.equilibrium."
            )
    m = loop.at(rest.z, rest.u).matrices
    D = np.hstack([np.zeros((len(m.C), plant.nu)), m.H])
    return Plant.linear(m.A, np.hstack([m.B, m.G]), m.C, D, dt=plant.dt, nw=plant.nw)


def resting(loop: OpenLoop, at: Any, u: Any, hold_state: bool) -> Equilibrium:
    """By Newton's method, on the state and input together, with one of them held.

    If the loop has a reference, the output is held there in place of the state.
    """
    if loop.time_varying:
        raise ValueError(
            "The plant depends on time, so it has no equilibrium. Use lqr with `along`."
        )
    x0 = _start(loop, at)
    u0 = inputs.vector(0 if u is None else u, "u", loop.ports.nu, "input")
    z0 = loop.lifted(x0)
    n, (_, following, y, wanted) = len(z0), loop.at(z0, u0)
    if loop.r is None and (following == (z0 if loop.ports.dt else 0)).all():
        return Equilibrium(wanted, u0, y, z0)

    def equations(point: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        m, following, y, x = loop.at(point[:n], point[n:])
        seen, miss = (m.nominal, x - wanted) if loop.r is None else (m.C, y - loop.r)
        slope = np.hstack([m.A - np.eye(n) * bool(loop.ports.dt), m.B])
        held = (
            np.hstack([seen, np.zeros((len(seen), len(u0)))])
            if hold_state
            else np.eye(len(u0), len(point), n)
        )
        change = following - point[:n] if loop.ports.dt else following
        return np.concatenate([change, miss if hold_state else point[n:] - u0]), np.vstack(
            [slope, held]
        )

    # An input that enters squared, as a rotor's speed does, has no slope at zero.
    for first in [u0, u0 + 1] if hold_state and not loop.plant.is_linear else [u0]:
        if (point := _root(equations, np.concatenate([z0, first]))) is not None:
            _, _, y, x = loop.at(point[:n], point[n:])
            return Equilibrium(x, point[n:], y, point[:n])
    if hold_state:
        aim = x0 if loop.r is None else f"y = {loop.r}"
        raise ValueError(
            f"No input near {u0} holds the plant at {aim}: it is not an equilibrium, or needs an input "
            "past its limits. linear.equilibrium(plant, at=..., u=...) finds where a given input rests."
        )
    raise ValueError(
        f"The plant has no equilibrium near {x0} under the input {u0}. Give a nearer `at`."
    )


def _start(loop: OpenLoop, at: Any) -> np.ndarray:
    return inputs.vector(0 if at is None else at, "at", loop.core.start_size, "state")


def _root(equations: Any, point: Any) -> np.ndarray | None:
    """Of `equations(point)`, which gives a residual and its slope."""
    for _ in range(100):
        residual, slope = equations(point)
        if abs(residual).max() <= 1e-13 * (1 + abs(slope).max()) * max(abs(point).max(), 1e-3):
            return point
        move = np.linalg.lstsq(slope, residual)[0]
        trials = (point - move / 2**i for i in range(30))
        point = next((trial for trial in trials if _is_nearer(equations, trial, residual)), None)
        if point is None:
            break
    return None


def _is_nearer(equations: Any, trial: np.ndarray, residual: np.ndarray) -> bool:
    try:
        return bool(np.linalg.norm(equations(trial)[0]) < (1 - 1e-9) * np.linalg.norm(residual))
    except ValueError:  # outside the model's domain
        return False
