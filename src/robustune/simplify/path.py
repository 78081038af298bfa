"""What both ways of simplifying share: the dense policy, and the simpler ones found from it."""

from __future__ import annotations

from typing import Any

import numpy as np

from robustune.describing.files import Place
from robustune.problem import Problem
from robustune.simplify.tradeoff import Tradeoff
from robustune.tuning import Result
from robustune.tuning.journal import Journal


class Path(Journal):
    def __init__(
        self,
        problem: Problem,
        run: str,
        options: dict[str, Any],
        restarts: int | None,
        progress: bool,
        checkpoint: Place | None,
    ) -> None:
        super().__init__(checkpoint, run, progress, problem=problem)
        self.options = options
        self.found: list[tuple[int, Result]] = []  # each with its size
        self.dense = self.tuned(problem, "the dense policy", restarts=restarts, **options)
        if not np.isfinite(self.dense.cost):
            raise ValueError(
                f"There is no policy to simplify, since tuning ended as: {self.dense.status}."
            )

    def step(self, problem: Problem, label: str, **options: Any) -> Result:
        return self.tuned(problem, label, restarts=0, **self.options | options)

    def is_sound(self, result: Result) -> bool:
        """Whether it is stable and meets the hard requirements, as far as the dense policy does."""
        lost = (self.dense.stable and not result.stable) or (self.dense.met and not result.met)
        return result.cost < np.inf and not lost

    def tradeoff(self, measure: str) -> Tradeoff:
        """Without those that a simpler one beats."""
        sizes, results = [], list[Result]()
        status = "interrupted: these are the policies so far" if self.interrupted else "finished"
        for size, result in sorted(self.found, key=lambda pair: (pair[0], pair[1].cost)):
            if self.is_sound(result) and (not results or result.cost < results[-1].cost):
                sizes.append(size)
                results.append(result)
        if not self.dense.converged:
            status += "; the dense policy did not converge, so each excess is understated"
        status += self.kept.remark
        return Tradeoff(tuple(results), np.array(sizes, int), measure, self.dense, status)


def require_cost(problem: Problem, who: str) -> None:
    if not isinstance(problem, Problem):
        raise TypeError(f"{who} needs a Problem, but got a {type(problem).__name__}.")
    if not problem.has_cost:
        raise ValueError(
            f"The problem has no cost, but {who} weighs simplicity against one. Give it a `cost`."
        )
