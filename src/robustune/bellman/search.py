"""What a search over policies returns, and how it keeps the best."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from robustune.describing import inputs
from robustune.describing.files import Place
from robustune.problem import Problem
from robustune.tuning import Result
from robustune.tuning.journal import Interrupted, Journal


class Trial(NamedTuple):
    """A change that was tried, with the cost and the number of parameters that it led to."""

    change: str
    cost: float
    parameters: int
    kept: bool


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Search(Result):
    """The tuning that gave the best policy, and the changes that were tried on the way."""

    trials: tuple[Trial, ...]


class Searcher(Journal):
    def __init__(
        self,
        run: str,
        max_iterations: int,
        seed: int,
        progress: bool,
        checkpoint: Place | None,
        **given: Any,
    ) -> None:
        self.run, self.seed = run, inputs.count(seed, "seed", 0)
        self.max_iterations = inputs.count(max_iterations, "max_iterations", 1)
        super().__init__(checkpoint, run, progress, seed=seed, **given)
        self.trials: list[Trial] = []
        self.best: Result | None = None

    def random(self, *step: int) -> np.random.Generator:
        """Each step has its own, so that skipping some leaves the others' draws alone."""
        return np.random.default_rng([self.seed, *step])

    def attempt(self, change: str, problem: Problem, margin: float = 0, fixed: int = 0) -> bool:
        """Tune, and keep the result if it gains this share. The policy has `fixed` numbers besides θ."""
        try:
            tuned = self.tuned(problem, f"after {change}", max_iterations=self.max_iterations)
        except Interrupted as stop:
            self.best = self.best or stop.result
            raise
        kept = not self.best or tuned.cost < self.best.cost * (1 - margin * np.sign(self.best.cost))
        self.trials.append(Trial(change, tuned.cost, len(problem.theta) + fixed, bool(kept)))
        self.best = tuned if kept else self.best
        return bool(kept)

    def result(self, reason: str) -> Search:
        if not (best := self.best):
            raise KeyboardInterrupt
        reason = "interrupted" if self.interrupted else reason
        if self.trials:
            kept = sum(trial.kept for trial in self.trials[1:])
            reason += (
                f", with {kept} of {len(self.trials) - 1} changes kept since a cost of "
                f"{self.trials[0].cost:.6g}"
            )
        own: dict[str, Any] = {
            "converged": best.converged and not self.interrupted,
            "status": f"{reason}{self.kept.remark}. The best policy's tuning: {best.status}",
            "method": f"{self.run}, {best.method}",
        }
        return Search(**vars(best) | own, trials=tuple(self.trials))
