"""Plots of one policy on every plant, and of the search that found it.

Each returns a Matplotlib figure. `policy` is a policy or a result that has one, and the problem's own
by default. `plants` take the place of the problem's, as in `validate`.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

import numpy as np

from robustune.analysis.posing import PolicyLike
from robustune.output.basins import basin
from robustune.output.charts import over_frequency, over_time
from robustune.output.charts.sheets import Sheet
from robustune.output.charts.study import Study
from robustune.plants import Plant
from robustune.problem import Problem
from robustune.tuning.result import Result

if TYPE_CHECKING:
    from matplotlib.figure import Figure

__all__ = ["basin", "bode", "convergence", "responses", "sensitivity"]

Plants = Plant | Iterable[Plant] | None


def responses(
    problem: Problem,
    policy: PolicyLike | None = None,
    *,
    plants: Plants = None,
    scenarios: Any = None,
) -> Figure:
    """Outputs and inputs over time, with what the requirements and constraints forbid shaded.

    `scenarios` chooses scenarios or starts, by number or name. At most four are shown by default.
    """
    return _plotted(lambda study: over_time.responses(study, scenarios), problem, policy, plants)


def bode(problem: Problem, policy: PolicyLike | None = None, *, plants: Plants = None) -> Figure:
    """The gain and phase of the loop opened at each input, with the margins that are required."""
    return _plotted(over_frequency.bode, problem, policy, plants)


def sensitivity(
    problem: Problem, policy: PolicyLike | None = None, *, plants: Plants = None
) -> Figure:
    """S, T, KS, PS and any other response that a requirement bounds, with those bounds shaded."""
    return _plotted(over_frequency.sensitivity, problem, policy, plants)


def convergence(result: Result) -> Figure:
    """What each stage of the search lowered, by iteration. Each horizon has a line of its own."""
    if not isinstance(result, Result):
        raise TypeError(f"convergence needs what tune returned, but got a {type(result).__name__}.")
    from robustune.output.charts.drawing import draw_history, new_figure

    draw_history(figure := new_figure(), result.history)
    return figure


def _plotted(sheet_of: Callable[[Study], Sheet], *posing: Any) -> Figure:
    from robustune.output.charts.drawing import draw_sheet, new_figure

    with np.errstate(all="ignore"):
        sheet = sheet_of(study := Study(*posing))
        draw_sheet(figure := new_figure(), study, sheet)
    return figure
