"""What a search over policies returns, and how it keeps the best."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

from robustune.tuning.result import Result


class Trial(NamedTuple):
    change: str
    cost: float
    parameters: int
    kept: bool


@dataclass(frozen=True, eq=False)
class Search:
    result: Result  #: of the `tune` that gave the best policy
    history: tuple[Trial, ...]

    @property
    def policy(self) -> Any:
        return self.result.policy

    @property
    def cost(self) -> float:
        return self.result.cost

    def __repr__(self) -> str:
        kept = sum(trial.kept for trial in self.history[1:])
        return (
            f"From cost {self.history[0].cost:.6g} to {self.cost:.6g}, keeping {kept} of "
            f"{len(self.history) - 1} changes. The last tuning:\n{self.result!r}"
        )
