"""What `ddp` returns."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from robustune.analysis.simulation import Simulation
from robustune.linear.design import on_outputs
from robustune.policies import Linear
from robustune.policies.policy import Ports
from robustune.tuning.result import Result


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Planned(Result):
    """What `ddp` returns: a `Result`, with the trajectories and the feedback about them."""

    #: With one trajectory, u = u_k - gains[k] (z - z_k) near it, for all of the plant's states z.
    gains: np.ndarray | None
    _records: Any  # for each batch: its plants' places, and (steps + 1, trajectories, x y r u)
    _observation: np.ndarray | None  # dy/dz along the one trajectory
    _ports: Ports

    def trajectory(self, plant: int = 0, start: int = 0) -> Simulation:
        """What the policy does on that plant, from that start or scenario."""
        (dt, ny, nu), plants = self._ports, len(self.plant_costs)
        starts = sum(rows.shape[1] for _, rows in self._records) // plants
        if plant not in range(plants) or start not in range(starts):
            raise ValueError(
                f"There is no trajectory ({plant}, {start}): plants run from 0 to {plants - 1}, and "
                f"starts from 0 to {starts - 1}."
            )
        places, rows = next(record for record in self._records if plant in record[0])
        own = rows[:, list(places).index(plant) * starts + start]
        x, y, r, u = np.split(own, [-2 * ny - nu, -ny - nu, -nu], axis=1)
        return Simulation(np.arange(len(own)) * dt, x, y, u[:-1], r)

    @property
    def feedback(self) -> Linear:
        """The policy that holds the one trajectory with `gains`. It does not clip its input."""
        if self.gains is None:
            raise ValueError(
                "Feedback gains belong to one trajectory, and this problem has several. To tune gains "
                "for them all, give it policies.Linear with a K and u0 for each step."
            )
        K = on_outputs(self.gains, self._observation)
        if K is None:
            raise ValueError(
                "The gains need every state, but the plant's output does not give them all. Use "
                "result.gains with an estimator, or MPC."
            )
        run = self.trajectory()
        return Linear(K, u0=run.u, y0=(run.y - run.r)[:-1])._but(_ports=self._ports)
