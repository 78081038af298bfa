"""A call of `tune` that is biased towards simple policies, by penalties or by confined steps."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from robustune.problem import Problem
from robustune.tuning.landscape import Landscape
from robustune.tuning.methods import Newton, NewtonCG
from robustune.tuning.penalties import Penalised, Penalty
from robustune.tuning.run import Run, Verdict
from robustune.tuning.search import Found, Stop, descend
from robustune.tuning.subspaces import Subspace


class Simpler(Run):
    """Only the search on the real cost is penalised: finding a stable loop first is as usual."""

    penalty: Penalty | None = None

    def prefer(self, problem: Problem, l1: Any, l2: Any) -> None:
        self.penalty = Penalty.of(l1, l2, problem._parameters)
        if (self.penalty or self._subspace) and (problem._demands or problem.combine != "sum"):
            raise ValueError(
                "l1, l2 and subspace need a summed cost, but the problem has requirements, hard "
                "constraints or combine='worst'. Choose the structure without those, then fix the "
                "zeros and tune with them."
            )

    def penalty_at(self, theta: np.ndarray) -> float:
        return self.penalty.at(theta) if self.penalty else 0.0

    @property
    def _subspace(self) -> Subspace | None:
        return self.method if isinstance(self.method, Subspace) else None

    def finish(self, landscape: Landscape, theta: np.ndarray, share: float = 1) -> Found:
        if self.penalty:
            landscape = Penalised(landscape, self.penalty)
            if theta[self.penalty.held].any():
                theta = landscape.clipped(theta)
                if landscape.value(theta) == math.inf:
                    raise ValueError(
                        "The cost is infinite once the parameters with infinite weights are zero. "
                        "Set them to zero in the policy and fix them instead."
                    )
        if not self._subspace or self._subspace.confinement:
            return super().finish(landscape, theta, share)
        # What is left within a few directions understates what is left in all, so those judge it.
        tolerance, self.tolerance = self.tolerance, 1e-4 * self.tolerance
        try:
            found = super().finish(landscape, theta, share)
        finally:
            self.tolerance = tolerance
        if found.stop not in (Stop.MINIMUM, Stop.STALLED):
            return found
        judge = (Newton if len(theta) <= 200 else NewtonCG)(landscape)
        stop = descend(judge, found.point.theta, 100 * tolerance, lambda _: False, most=0).stop
        return Found(found.point, Stop.STALLED if stop is Stop.BUDGET else stop)

    def remark(self, verdict: Verdict) -> str:
        remark, penalty = "", self.penalty
        if verdict.converged and self._subspace and self._subspace.confinement:
            remark += f"; it is a minimum only within {self._subspace.confinement}"
        if penalty and (penalty.l1.any() or penalty.l2.any()):
            remark += f"; the penalty adds {penalty.at(verdict.theta):.6g} to the cost"
            remark += (
                f", and {(verdict.theta == 0).sum()} of {len(verdict.theta)} parameters are zero"
            )
        return remark
