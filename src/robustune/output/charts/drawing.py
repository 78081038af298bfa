"""Drawing with Matplotlib. Importing this module imports it, but not pyplot."""

from __future__ import annotations

import itertools
import textwrap
from collections.abc import Sequence
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator, NullLocator

from robustune.output.charts.sheets import Limit, Panel, Sheet
from robustune.output.charts.study import Study
from robustune.tuning.result import STAGES, Iteration

# Red and amber are kept for limits, and grey for the plants that are not named.
COLOURS = "#1f6fc4", "#1a9850", "#8e44ad", "#00a8b5", "#d95fb0", "#7a5230", "#8f9a12", "#27346b"
_LIMITS = {True: ("#c62828", "#7f1010", "#f0605d"), False: ("#e08600", "#9c5a00", "#d9b000")}
_DASHES = "-", (0, (5, 2)), (0, (1, 1.2)), (0, (6, 1.5, 1, 1.5))
_CROWD: dict[bool, Any] = {True: ("#8d959e", "-"), False: ("#b06a6a", "--")}  # by stability
VERBATIM: dict[str, Any] = {"parse_math": False, "usetex": False}


class ShownOnce(Figure):
    """A notebook shows a cell's value, and then each open figure. So showing this closes it."""

    def _repr_html_(self) -> str | None:
        if "inline" in matplotlib.get_backend():
            from matplotlib import pyplot

            pyplot.close(self)
        return super()._repr_html_()


def draw_sheet(figure: Figure, study: Study, sheet: Sheet) -> None:
    rows, columns = len(sheet.rows), len(sheet.rows[0])
    grid = figure.subplots(rows, columns, squeeze=False, sharex="col")
    panels = [panel for row in sheet.rows for panel in row if panel]
    demands = {own.number: own for panel in panels for own, *_ in (*panel.limits, *panel.bars)}
    styles: dict[int, Any] = {
        number: {"color": _LIMITS[bool(own.requirement.hard)][i % 3], "linestyle": _DASHES[i % 4]}
        for i, (number, own) in enumerate(sorted(demands.items()))
    }
    for axes_column, column in zip(grid.T, zip(*sheet.rows, strict=True), strict=True):
        for axes, panel in zip(axes_column, column, strict=True):
            if panel:
                _draw_panel(axes, study, panel, styles)
                if sheet.in_frequency:
                    _rule_decades(axes)
                if len(panels) < rows * columns:
                    axes.tick_params(labelbottom=True)
                lowest = axes
            else:
                axes.remove()
        lowest.set_xlabel("Frequency (rad/s)" if sheet.in_frequency else "Time (s)")

    entries = _plant_entries(study, {curve.plant for curve in panels[0].curves})
    if any(panel.reference for panel in panels):
        entries.append((Line2D([], [], color="0.45", linestyle=":"), "reference"))
    shaded = {limit.demand.number for panel in panels for limit in panel.limits}
    for number, style in styles.items():
        colour, dashes = style["color"], style["linestyle"]
        patch = Patch(facecolor=(colour, 0.13), edgecolor=colour, linestyle=dashes)
        bar = Line2D([], [], color=colour, linestyle="", marker="|", markersize=10, mew=3)
        entries.append((patch if number in shaded else bar, study.described(demands[number])))
    width = min(5.5 + 2.5 * columns, 3.2 * max(columns, 4))
    height = _legend(figure, entries, width) + _notes(figure, sheet.notes, width)
    figure.set_size_inches(width, height + 0.7 + rows * (2.5 if rows <= 3 else 1.6))


def _draw_panel(axes: Axes, study: Study, panel: Panel, styles: dict[int, Any]) -> None:
    low, high = panel.y_range
    # Far outside the frame, where a line's slope is still true but no renderer overflows.
    far = low - 1e3 * (high - low), high + 1e3 * (high - low)
    axes.set(xlim=panel.x_range, ylim=panel.y_range)
    axes.set_ylabel(wrapped(panel.label, 24), **VERBATIM)
    axes.set_title(wrapped(panel.title, 34), fontsize="medium", y=1, **VERBATIM)
    axes.grid(True, alpha=0.25)
    if panel.in_degrees:
        steps = [1.8, 3.6, 7.2, 9] if high - low > 600 else [1.5, 3, 4.5, 9]
        axes.yaxis.set_major_locator(MaxNLocator(7, steps=steps))
    for level in panel.levels:
        axes.axhline(level, color="0.5", linewidth=0.7)
    for limit in panel.limits:
        _draw_limit(axes, limit, far, styles[limit.demand.number])
    for demand, x, bottom, top in panel.bars:
        axes.vlines(x, bottom, top, color=styles[demand.number]["color"], linewidth=3, alpha=0.7)
    if panel.reference:
        axes.plot(*panel.reference, color="0.45", linestyle=":", linewidth=1)

    crowds: dict[bool, list[np.ndarray]] = {True: [], False: []}
    for plant, x, y in panel.curves:
        if plant in study.named:
            order = 3 - study.named.index(plant) / 100
            axes.plot(x, y.clip(*far), zorder=order, gid=f"plant-{plant}", **_style(study, plant))
        else:
            crowds[bool(study.rest.stable[plant])].append(np.column_stack([x, y.clip(*far)]))
    for stable, lines in crowds.items():
        if lines:
            crowd = LineCollection(lines, colors=_CROWD[stable][0], linewidths=0.7, zorder=1.5)
            crowd.set(alpha=max(0.15, len(lines) ** -0.3), rasterized=len(lines) > 12)
            crowd.set_linestyle(_CROWD[stable][1] if len(lines) <= 12 else "-")
            axes.add_collection(crowd, autolim=False)


def _rule_decades(axes: Axes) -> None:
    """Matplotlib's own minor ticks and powers of ten would take most of the time to draw."""
    axes.set_xscale("log")
    axes.xaxis.set(minor_locator=NullLocator(), major_formatter="{x:g}")
    low, high = np.log10(axes.get_xlim())
    x = np.outer(10.0 ** np.arange(np.floor(low), high), range(2, 10)).repeat(3)
    rules = Line2D(x, np.resize([0, 1, np.nan], len(x)), color="0.93", linewidth=0.5, zorder=0)
    rules.set(transform=axes.get_xaxis_transform(), in_layout=False)
    axes.add_artist(rules)


def _draw_limit(axes: Axes, limit: Limit, far: tuple[float, float], style: Any) -> None:
    for side, outside in zip((limit.low, limit.high), far, strict=True):
        side = np.where(np.isfinite(side), side.clip(*far), np.nan)
        same = side[1:] == side[:-1]
        kept = np.append(True, ~same) | np.append(~same, True)
        x, y, on = limit.x[kept], side[kept], np.isfinite(side[kept])
        if on.sum() == 1:  # at one instant, as a terminal constraint is
            marker = "v" if outside == far[1] else "^"
            seen = axes.get_ylim()[0] < y[on][0] < axes.get_ylim()[1]
            axes.plot(x[on], y[on], marker, color=style["color"], clip_on=not seen, zorder=4)
        elif on.any():
            shade = {"color": style["color"], "alpha": 0.11, "linewidth": 0}
            axes.fill_between(x, y, outside, rasterized=on.sum() > 2000, **shade)
            axes.plot(x, y, linewidth=1.1, gid=f"limit-{limit.demand.number}", **style)


def _style(study: Study, plant: int) -> dict[str, Any]:
    dashes = "-" if study.rest.stable[plant] else "--"
    return {"color": COLOURS[study.named.index(plant)], "linestyle": dashes, "linewidth": 1.3}


def _plant_entries(study: Study, drawn: set[int]) -> list[tuple[Any, str]]:
    stable = study.rest.stable
    entries = [
        (Line2D([], [], **_style(study, i)), study.labels[i] + " (unstable)" * (not stable[i]))
        for i in study.named
        if i in drawn
    ]
    for holds, (colour, dashes) in _CROWD.items():
        if count := sum(bool(stable[i]) == holds for i in drawn.difference(study.named)):
            words = f"{count:,} other{' unstable' * (not holds)} plant{'s' * (count > 1)}"
            line = Line2D([], [], color=colour, linestyle=dashes if count <= 12 else "-")
            entries.append((line, words))
    return entries


def wrapped(text: str, width: int) -> str:
    """Wrapped, and cut in the middle past three lines. A control character would break an SVG."""
    plain = "".join(c if c.isprintable() else " " for c in text)
    plain = plain if len(plain) <= 3 * width else f"{plain[: 2 * width]}…{plain[-width // 2 :]}"
    return textwrap.fill(plain, width)


def _legend(figure: Figure, entries: Sequence[tuple[Any, str]], width: float) -> float:
    """Returns about the inches that it takes. Labels are set late, or a leading _ would hide one."""
    labels = [wrapped(label, 44) for _, label in entries]
    longest = max(len(line) for label in labels for line in label.split("\n"))
    columns = min(len(labels), max(int(width / (0.7 + 0.072 * longest)), 1))
    legend = figure.legend(
        [handle for handle, _ in entries],
        ["label"] * len(labels),
        loc="outside upper center",
        ncols=columns,
        frameon=False,
        fontsize="small",
    )
    for text, label in zip(legend.get_texts(), labels, strict=True):
        text.set(text=label, **VERBATIM)
    return 0.2 * -(-sum(label.count("\n") + 1 for label in labels) // columns)


def _notes(figure: Figure, notes: Sequence[str], width: float) -> float:
    if not notes:
        return 0
    text = "\n".join(wrapped(note, int(15 * width)) for note in notes)
    figure.supxlabel(text, fontsize="small", color="0.4", **VERBATIM)
    return 0.16 * (text.count("\n") + 1)


def draw_history(figure: Figure, history: Sequence[Iteration]) -> None:
    """A panel for each stage. A line joins only those iterations whose values compare."""
    stages = list(dict.fromkeys(step.stage for step in history)) or ["cost"]
    grid = figure.subplots(len(stages), squeeze=False, sharex=True)[:, 0]
    figure.set_size_inches(8, 1.2 + 2 * len(stages))
    numbered = itertools.groupby(enumerate(history, 1), lambda x: (x[1].stage, x[1].steps))
    spells = [(key, np.array([(i, step.cost) for i, step in own], float)) for key, own in numbered]
    for axes, stage in zip(grid, stages, strict=True):
        own = [(steps, points) for (name, steps), points in spells if name == stage]
        horizons = sorted({steps for steps, _ in own}, key=lambda steps: steps or np.inf)
        colours = matplotlib.colormaps["viridis"](np.linspace(0.25, 0.9, len(horizons)))[::-1]
        lines = {}
        for steps, points in own:
            points[abs(points[:, 1]) > 1e100, 1] = np.nan
            marker = "." if len(history) <= 200 or len(points) == 1 else ""
            (lines[steps],) = axes.plot(
                *points.T, marker=marker, color=colours[horizons.index(steps)]
            )
        if len(horizons) > 1:
            shown = horizons[:: -1 - len(horizons) // 10][::-1]
            names = [f"{steps:,} steps" if steps else "for ever" for steps in shown]
            place: Any = {"loc": "upper left", "bbox_to_anchor": (1, 1), "frameon": False}
            axes.legend(
                [lines[x] for x in shown], names, title="Horizon", fontsize="small", **place
            )
        if level := {"stability": [0], "hard": [1], "soft": [1]}.get(stage):
            axes.axhline(level[0], color=_LIMITS[stage != "soft"][0], linewidth=1)
        values = np.concatenate([level or [], *(points[:, 1] for _, points in own)])
        values = values[np.isfinite(values)]
        if len(values) and 0 < 20 * values.min() < values.max():
            axes.set_yscale("log")
        axes.set_title(STAGES[stage].capitalize(), fontsize="medium")
        axes.grid(True, alpha=0.25)
    grid[-1].set_xlabel("Iteration")
    grid[-1].xaxis.set_major_locator(MaxNLocator(integer=True))
    if not history:
        grid[0].text(0.5, 0.5, "The search took no step.", ha="center", transform=grid[0].transAxes)


def new_figure() -> Figure:
    from matplotlib import pyplot  # which chooses a display, so a report does without it

    return pyplot.figure(FigureClass=ShownOnce, layout="constrained")
