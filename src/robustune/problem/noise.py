"""Random disturbances, measurement errors and starts."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from robustune.describing import inputs
from robustune.describing.inputs import counted
from robustune.describing.leaves import Sparse
from robustune.problem.draws import Shocks


@dataclass(frozen=True, eq=False, kw_only=True)
class Noise:
    """Covariances of white noise: per step, or per second in continuous time.

    A number means that multiple of the identity, and a flat list means a diagonal. The "auto"
    method is exact moments for a linear loop with a quadratic cost, and otherwise fixed random samples.
    """

    process: Any = None  #: of the plant's disturbances w
    measurement: Any = None  #: added to y
    start: Any = None  #: added to each start
    memory: Any = None  #: added to the policy's memory at the start
    samples: int | None = None  #: runs of each scenario; 256 by default
    method: str = "auto"  #: "samples", "moments" or "sigma-points"
    seed: int = 0

    def __post_init__(self) -> None:
        for name in Shocks._fields:
            value = getattr(self, name)
            object.__setattr__(self, name, None if value is None else inputs.array(value, name))
        object.__setattr__(self, "seed", inputs.count(self.seed, "seed", 0))
        if self.method not in (methods := ("auto", "samples", "moments", "sigma-points")):
            raise ValueError(f"method is {self.method!r}, but it must be one of {methods}.")
        if self.samples is not None:
            object.__setattr__(self, "samples", inputs.count(self.samples, "samples", 1))
            if self.method not in methods[:2]:
                raise ValueError(f"method={self.method!r} draws nothing, so leave `samples` out.")

    @property
    def is_quiet(self) -> bool:
        return all(getattr(self, name) is None for name in Shocks._fields)

    def roots(self, sizes: Shocks, plant: str) -> Shocks:
        """A matrix for each covariance, with as few columns as its rank."""

        def root(name: str, size: int) -> Sparse | None:
            matrix = self.covariance(name, size, plant)
            scales = np.sqrt(matrix.diagonal())
            if np.count_nonzero(matrix) == np.count_nonzero(scales):
                return Sparse(np.diag(scales)[:, scales > 0]) if scales.any() else None
            units = np.where(scales, scales, 1)
            shares, directions = np.linalg.eigh(matrix / np.outer(units, units))
            kept = shares > 1e-13
            return Sparse(scales[:, None] * directions[:, kept] * np.sqrt(shares[kept]))

        return Shocks(*map(root, Shocks._fields, sizes))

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
        if not size:
            raise ValueError(f"noise.{name} is given, but the policy has no memory.")
        noun = getattr(Shocks("disturbance", "output", "nominal state", "policy state"), name)
        matrix = inputs.square(given, f"noise.{name}", size, f"{plant} has {counted(size, noun)}")
        if not inputs.is_semidefinite(matrix):
            raise ValueError(f"noise.{name} has a negative eigenvalue, so it is not a covariance.")
        return matrix

    def moments(self, G: np.ndarray, H: np.ndarray, plant: str) -> tuple[np.ndarray, ...]:
        """If w enters the state through G and the output through H: their covariances, and that between."""
        w = self.covariance("process", G.shape[1], plant)
        return G @ w @ G.T, H @ w @ H.T + self.covariance("measurement", len(H), plant), G @ w @ H.T
