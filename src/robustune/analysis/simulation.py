"""The response of a closed loop over time."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from robustune.describing import inputs
from robustune.plants import Plant
from robustune.policies import Policy
from robustune.problem.recording import Recorder
from robustune.problem.scenario import Scenario, starts_of
from robustune.problem.wiring import Wiring, require_sampled


@dataclass(frozen=True, eq=False)
class Simulation:
    """Time comes first. For N steps, `u` has N rows and the others N + 1."""

    t: np.ndarray
    x: np.ndarray  #: the nominal state
    y: np.ndarray
    u: np.ndarray  #: as commanded, before the plant's delay or limit
    r: np.ndarray

    def __repr__(self) -> str:
        last = np.array2string(self.x[-1], precision=6, threshold=20)
        return f"Simulation({len(self.u)} steps to t={self.t[-1]:g}, ending at x={last})"


def simulate(
    plant: Plant,
    policy: Policy,
    *,
    start: ArrayLike | None = None,
    scenario: Scenario | None = None,
    duration: float,
    backend: str = "auto",
) -> Simulation:
    """Run the loop for `duration` seconds, from a nominal state or through a scenario."""
    require_sampled({"plant": plant})
    if (start is None) == (scenario is None):
        raise TypeError("simulate needs either start=x0 or scenario=Scenario(...), and not both.")
    scenarios = {"scenario": Scenario(start=start) if scenario is None else scenario}
    x0 = starts_of(scenarios)
    wiring = Wiring({"plant": plant}, policy, None if x0 is None else x0.size, backend)
    steps = inputs.steps(duration, plant.dt)
    wiring.require_steps(steps)
    recorder = Recorder(wiring.watching("x", "y", "u", "r"), wiring.cases(scenarios, x0, steps))
    record = recorder.samples(wiring.parameters.theta, steps)[0, 0]
    x, y, u, r = np.split(record, np.cumsum(recorder.sizes)[:-1], axis=1)
    return Simulation(np.arange(steps + 1) * plant.dt, x, y, u[:-1], r)
