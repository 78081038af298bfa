"""Random disturbances, measurement errors and starts."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from robustune.describing import inputs
from robustune.describing.inputs import counted


@dataclass(frozen=True, eq=False, kw_only=True)
class Noise:
    """Covariances of white noise: per step, or per second in continuous time.

    A number means that multiple of the identity, and a flat list means a diagonal.
    """

    process: Any = None  #: of the plant's disturbances w
    measurement: Any = None  #: added to y
    start: Any = None  #: added to each start

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            object.__setattr__(self, name, None if value is None else inputs.array(value, name))

    @property
    def persists(self) -> bool:
        return self.process is not None or self.measurement is not None

    def covariance(self, name: str, size: int, plant: str) -> np.ndarray:
        given = getattr(self, name)
        if given is None:
            return np.zeros((size, size))
        if name == "process" and not size:
            raise ValueError(
                f"Process noise enters through disturbances, and {plant} has none. Add columns to B "
                "and give `nw`, as in Plant.linear(A, np.hstack([B, np.eye(n)]), dt=dt, nw=n)."
            )
        noun = {"process": "disturbance", "measurement": "output", "start": "nominal state"}[name]
        matrix = inputs.square(given, f"noise.{name}", size, f"{plant} has {counted(size, noun)}")
        if not inputs.is_semidefinite(matrix):
            raise ValueError(f"noise.{name} has a negative eigenvalue, so it is not a covariance.")
        return matrix

    def moments(self, G: np.ndarray, H: np.ndarray, plant: str) -> tuple[np.ndarray, ...]:
        """If w enters the state through G and the output through H: their covariances, and that between."""
        w = self.covariance("process", G.shape[1], plant)
        return G @ w @ G.T, H @ w @ H.T + self.covariance("measurement", len(H), plant), G @ w @ H.T
