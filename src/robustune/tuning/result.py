"""What `tune` returns."""

from __future__ import annotations

import html
import textwrap
from dataclasses import KW_ONLY, dataclass
from typing import Any, NamedTuple

import numpy as np

from robustune.describing.inputs import counted
from robustune.problem.judging.report import Report

UNBOUNDED = "; the cost is negative and may have no lower limit: check the signs of its weights"
_MOST_ROWS = 10


class Iteration(NamedTuple):
    """An accepted step. Costs over different horizons do not compare; 0 steps is for ever."""

    cost: float
    steps: int
    stage: str = "cost"  #: what `cost` measures: see STAGES


STAGES = {
    "cost": "cost",
    "easier": "cost of an easier problem",
    "stability": "growth of the least stable mode",
    "hard": "worst hard requirement over its limit",
    "soft": "worst soft requirement over its limit",
}


class Binding(NamedTuple):
    """What holds the result back: a requirement, or "stability", on the plant of this number."""

    requirement: Any
    plant: int


@dataclass(frozen=True, eq=False)
class Result:
    """What tuning found, and the evidence for it. Check both `converged` and `stable`."""

    policy: Any  #: of the kind given, bound to the problem's dt
    cost: float  #: NaN if the problem has none
    converged: bool  #: whether it is a local minimum that meets whatever is hard
    stable: bool | None  #: on every plant; None if the policy or a plant depends on time
    status: str  #: why it stopped
    history: tuple[Iteration, ...]  #: each accepted step
    method: str  #: the one used
    plant_costs: np.ndarray  #: each plant's weighted share of the cost
    plant_stable: np.ndarray | None
    #: Each loop's spectral radius or, in continuous time, the largest real part of a pole.
    plant_growth: np.ndarray | None
    _: KW_ONLY
    report: Report | None = None  #: if there are requirements or constraints
    met: bool | None = None  #: whether every loop is stable, and the hard ones all hold
    binding: tuple[Binding, ...] = ()  #: what holds it back, the weightiest first
    #: For each constraint, by plant, scenario, step (unless terminal) and entry.
    multipliers: tuple[np.ndarray | None, ...] | None = None

    @property
    def iterations(self) -> int:
        """The accepted steps, from every start."""
        return len(self.history)

    def _heading(self) -> list[str]:
        cost = "After" if np.isnan(self.cost) else f"Cost {self.cost:.9g} after"
        return [
            *textwrap.wrap(self.status[0].upper() + self.status[1:], 96),
            f"{cost} {counted(self.iterations, 'iteration')} ({self.method})",
            repr(self.policy),
        ]

    def _repr_html_(self) -> str | None:
        text = html.escape("\n".join(self._heading()))
        return f"<pre>{text}</pre>{self.report._repr_html_()}" if self.report is not None else None

    def __repr__(self) -> str:
        if self.report is not None:
            return "\n".join([*self._heading(), repr(self.report)])
        plants = np.arange(len(self.plant_costs))
        if len(plants) > _MOST_ROWS:
            stable = np.ones(len(plants)) if self.plant_stable is None else self.plant_stable
            plants = np.lexsort((-self.plant_costs, stable))[: _MOST_ROWS // 2]
        measure = "spectral radius" if self.policy.dt else " rightmost pole"
        lines = [
            *self._heading(),
            f"{'plant':>5}  {'cost':>14}" + f"  {measure}  stable" * (self.stable is not None),
        ]
        for i in plants:
            lines.append(f"{i:5}  {self.plant_costs[i]:14.9g}")
            if self.plant_growth is not None and self.plant_stable is not None:
                lines[-1] += (
                    f"  {self.plant_growth[i]:15.8g}  {'yes' if self.plant_stable[i] else 'NO':>6}"
                )
        if len(plants) < len(self.plant_costs):
            count = (
                ""
                if self.plant_stable is None
                else f", of which {self.plant_stable.sum()} are stable"
            )
            lines.append(
                f"These are the worst {len(plants)} of {len(self.plant_costs)} plants{count}."
            )
        return "\n".join(lines)
