"""Requirements on the loop at its equilibrium: where its poles lie, and the error that remains."""

from __future__ import annotations

from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np

from robustune.algebra import jets
from robustune.requirements.requirement import Limited, Pieces, choices, chosen


class OnPoles(Limited):
    """A discrete pole z counts as s = log(z) / dt."""

    def figures(self, s: np.ndarray) -> np.ndarray:
        """For the jet of each pole."""
        raise NotImplementedError

    def excesses(self, s: np.ndarray) -> np.ndarray:
        return jets.plus(self.figures(s) / self.limit, -1) * (-1 if self.at_least else 1)

    def measure(self, s: np.ndarray) -> np.ndarray:
        """For each row of poles. NaN stands for one at z = 0, which lies in every region."""
        worst = np.fmin if self.at_least else np.fmax
        return worst.reduce(
            self.figures(s[None])[0], axis=1, initial=np.inf if self.at_least else 0
        )


@dataclass(frozen=True, eq=False, repr=False)
class PoleDecay(OnPoles):
    """Every mode dies away at least as fast as exp(-limit t)."""

    title, unit, at_least = "Pole decay", "/s", True

    def figures(self, s: np.ndarray) -> np.ndarray:
        return -s.real


@dataclass(frozen=True, eq=False, repr=False)
class PoleDamping(OnPoles):
    """Every mode has at least this damping ratio."""

    title, at_least, most = "Pole damping", True, 1

    def figures(self, s: np.ndarray) -> np.ndarray:
        return jets.over(-s.real, jets.magnitude(s))


@dataclass(frozen=True, eq=False, repr=False)
class PoleFrequency(OnPoles):
    """No mode has a natural frequency above this, in rad/s."""

    title, unit = "Pole frequency", " rad/s"

    def figures(self, s: np.ndarray) -> np.ndarray:
        return jets.magnitude(s)


@dataclass(frozen=True, eq=False, repr=False)
class SteadyStateError(Limited):
    """|y - r| at the equilibrium under a scenario's last values. A limit of 0 allows for rounding."""

    limit: float = 0.0
    _: KW_ONLY
    outputs: Any = None

    title, may_be_zero = "Steady-state error", True

    def __post_init__(self) -> None:
        super().__post_init__()
        self._set("outputs", choices(self.outputs, "outputs"))

    @property
    def tolerance(self) -> float:
        return 0.0 if self.limit else 1e-8

    @property
    def is_equality(self) -> bool:
        return not self.limit

    def excess(self, value: np.ndarray) -> np.ndarray:
        return super().excess(value) if self.limit else value

    def watched(self, ny: int, name: str = "") -> np.ndarray:
        return chosen(self.outputs, range(ny), f"{name}.outputs", "output")

    def pieces(self, error: np.ndarray) -> Pieces:
        """An error that integral action holds at zero whatever θ is has none."""
        error = error[..., self.watched(error.shape[-1])]
        both = jets.plus(np.stack([error, -error], axis=-1), -self.limit) / (self.limit or 1)
        return Pieces.of(both, abs(error).max(axis=0)[..., None] > 1e-10)

    def measure(self, error: np.ndarray) -> np.ndarray:
        return abs(error[:, self.watched(error.shape[-1])]).max(axis=1)
