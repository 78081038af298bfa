"""The plot of a basin."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from robustune.describing import inputs
from robustune.robustness.estimate import Basin, Basins

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_PIXELS, _MOST_MARKS = 300, 500


def basin(
    basin: Basins, states: Sequence[int] = (0, 1), *, labels: Sequence[str] | None = None
) -> Figure:
    """A slice along two states, with a colour for each part of a union.

    Later sections of a trajectory show their central ellipsoids. The other states are those of the
    goal, or of the trajectory at each section's time. A loop with one state is drawn against time.
    `labels` name the two axes.
    """
    if not isinstance(basin, Basins):
        raise TypeError(
            f"plots.basin needs what rt.basin returned, but got a {type(basin).__name__}."
        )
    chosen = [inputs.count(i, "An entry of states", 0) for i in states] if basin.states > 1 else [0]
    if basin.states > 1 and (
        len(set(chosen)) != 2 or len(chosen) != 2 or max(chosen) >= basin.states
    ):
        raise ValueError(
            f"states is {states!r}, but it must be two numbers from 0 to {basin.states - 1}."
        )
    names = [f"x[{i}]" for i in chosen] if basin.states > 1 else ["Time (s)", "x[0]"]
    if labels is not None and (isinstance(labels, str) or len(labels) != 2):
        raise ValueError(f"labels is {labels!r}, but it must be two strings.")
    from robustune.output.charts.drawing import COLOURS, VERBATIM, new_figure, wrapped

    figure = new_figure()
    axes = figure.subplots()
    for i, part in enumerate(basin.parts):
        (_plane if basin.states > 1 else _line)(axes, part, chosen, COLOURS[i % len(COLOURS)])
    for axis, name in zip((axes.xaxis, axes.yaxis), labels or names, strict=True):
        axis.set_label_text(wrapped(str(name), 60), **VERBATIM)
    title = "Basin: an estimate that errs inward" + ", in a slice" * (basin.states > 2)
    axes.set_title(title if basin.volume else "The basin is empty at time 0", fontsize="medium")
    axes.grid(True, alpha=0.25)
    entries = dict(zip(*axes.get_legend_handles_labels()[::-1], strict=True))
    figure.legend(entries.values(), entries, loc="outside lower center", ncols=2, frameon=False)
    return figure


def _plane(axes: Axes, part: Basin, chosen: list[int], colour: str) -> None:
    for t, shape, centre in _sections(part):
        if t:  # all of every section would hide the trajectory
            middle = [abs(shape.centres - centre).sum(axis=1).argmin()]
            shape = replace(shape, centres=shape.centres[middle], radii=shape.radii[middle])
        sides = [np.linspace(low, high, _PIXELS) for low, high in shape.extent.T[chosen]]
        x = np.tile(centre, (_PIXELS**2, 1))
        x[:, chosen] = np.stack(np.meshgrid(*sides), axis=-1).reshape(-1, 2)
        inside = shape.contains(x).reshape(_PIXELS, _PIXELS)
        if inside.any():  # a border of False closes the outline
            area = *(np.pad(side, 1, "edge") for side in sides), np.pad(inside, 1)
            axes.contourf(*area, [0.5, 1.5], colors=[colour], alpha=0.12 if t else 0.35)
            axes.contour(*area, [0.5], colors=[colour], linewidths=0.5 if t else 1.1)
    axes.use_sticky_edges = False
    _marks(axes, part, colour, lambda x: x[:, chosen].T, len(part.path[0]) == 2)
    if len(part.path) > 1:
        axes.plot(*part.path[:, chosen].T, color=colour, linewidth=1.2, label="trajectory")
    axes.plot(*part.path[-1, chosen], "k+", markersize=9, label="goal")


def _line(axes: Axes, part: Basin, chosen: list[int], colour: str) -> None:
    for t, shape, _ in _sections(part):
        x = np.linspace(shape.extent[0, 0], shape.extent[1, 0], 8 * _PIXELS)
        ends = np.flatnonzero(np.diff(np.pad(shape.contains(x[:, None]), 1)))
        axes.vlines(
            np.full(len(ends) // 2, t),
            x[ends[::2]],
            x[ends[1::2] - 1],
            colour,
            linewidth=8,
            alpha=0.4,
        )
    _marks(axes, part, colour, lambda x: (np.zeros(len(x)), x[:, 0]), True)
    axes.plot(np.linspace(0, part.duration, len(part.path)), part.path[:, 0], color=colour)
    axes.plot(part.duration, part.path[-1, 0], "k+", markersize=9, label="goal")


def _sections(part: Basin) -> list[tuple[float, Any, np.ndarray]]:
    """Each one's time, its shape, and the nominal state then."""
    rate = (len(part.path) - 1) / (part.duration or 1)
    return [
        (t or 0, shape, part.path[round((t or 0) * rate)])
        for t, shape in part.sections
        if len(shape)
    ]


def _marks(axes: Axes, part: Basin, colour: str, place: Any, in_view: bool) -> None:
    """Samples lie in no slice, so they show only when every state does."""
    if in_view and len(part.islands):
        label = "sampled starts that succeed outside it"
        axes.plot(*place(part.islands[:_MOST_MARKS]), ".", color=colour, markersize=2, label=label)
    if in_view and len(part.voids):
        label = "voids that samples found"
        axes.plot(*place(part.voids[:_MOST_MARKS]), "x", color="#c62828", markersize=4, label=label)
