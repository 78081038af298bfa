"""The evidence for a controller, as one HTML file that needs nothing else and runs no script."""

from __future__ import annotations

import base64
import io
import warnings
from collections.abc import Callable, Iterable, Sequence
from html import escape
from typing import Any

import jax
import numpy as np

from robustune.analysis.posing import PolicyLike
from robustune.describing import inputs
from robustune.describing.files import Place, path_of, write_whole
from robustune.describing.inputs import counted
from robustune.output.charts import over_frequency, over_time
from robustune.output.charts.sheets import NothingToPlot, Sheet
from robustune.output.charts.study import Study
from robustune.plants import Plant
from robustune.policies import Policy
from robustune.problem import Problem
from robustune.problem.judging.report import Report
from robustune.tuning.result import Result

_MOST_PLANTS = 8  # in a table that is not folded away
_MOST_NUMBERS, _MOST_UNFOLDED = 20_000, 60  # of the controller's parameters
_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; color: #1c2128; background: #fff; max-width: 66rem;
  margin: 2rem auto; padding: 0 1rem; print-color-adjust: exact }
h1 { font-size: 1.7rem; margin-bottom: 0 }
h2 { font-size: 1.2rem; margin-top: 2rem; border-bottom: 1px solid #d5d9de; break-after: avoid }
h1, p, li, pre { overflow-wrap: anywhere }
h1 + p, .note, summary { color: #59626d }
h1 + p { margin-top: 0 }
.verdict { padding: .7rem 1rem; border-left: 5px solid #8d959e; background: #f1f3f5 }
.verdict strong { display: block; font-size: 1.15rem }
.pass { border-color: #2a9d55; background: #2a9d5522 }
.soft { border-color: #e08600; background: #e0860022 }
.fail { border-color: #d62828; background: #d6282822 }
.wide { overflow-x: auto }
table { border-collapse: collapse; font-size: .9rem; font-variant-numeric: tabular-nums }
th, td { padding: .25em .7em; text-align: right; border-bottom: 1px solid #e4e7eb }
th { font-weight: 600; max-width: 22rem; overflow-wrap: break-word }
th:first-child { text-align: left; min-width: 11rem }
td { white-space: nowrap }
pre { background: #f1f3f5; padding: .7rem 1rem; white-space: pre-wrap; font-size: .85rem }
summary { cursor: pointer; margin: .5rem 0 }
img { display: block; max-width: 100%; margin: auto }
"""


def write_report(
    problem: Problem,
    policy: PolicyLike,
    path: Place,
    *,
    title: str | None = None,
    plants: Plant | Iterable[Plant] | None = None,
) -> None:
    """Write the verdict, the parameters, the requirements, the margins and the plots.

    The policy is judged afresh on `problem`, or on other `plants` as in `validate`. The file is
    replaced whole or not at all.
    """
    file = path_of(path, "path")
    inputs.text(title, "title")
    result = policy if isinstance(policy, Result) else None
    with np.errstate(all="ignore"):
        study = Study(problem, policy, plants)
        left_out = len(problem._demands) - len(study.judge.demands)
        sections = {
            "Tuning" if plants is None else "Tuning, on the original plants": result
            and _tuning(result),
            "Controller": _controller(study.problem.policy),
            "Requirements": _requirements(study.report),
            "Margins": _margins(study),
            "Responses": _sheet(study, over_time.responses, "Each plant's outputs and inputs"),
            "Open loop": _sheet(study, over_frequency.bode, "Each loop's gain and phase"),
            "Sensitivity": _sheet(study, over_frequency.sensitivity, "Closed-loop gains"),
            "Convergence": result and result.history and _convergence(result),
        }
        verdict = _verdict(study, left_out)
    heading = escape(title or "Controller report")
    parts = [
        '<!DOCTYPE html>\n<html lang="en">\n<head>\n<meta charset="utf-8">',
        f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">',
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        f"<title>{heading}</title>\n<style>{_STYLE}</style>\n</head>\n<body>\n<h1>{heading}</h1>",
        _paragraph(_setting(study, plants is not None)),
        verdict,
        *(f"<h2>{name}</h2>\n{body}" for name, body in sections.items() if body),
        "</body>\n</html>\n",
    ]
    # A name read from a file name may hold a lone surrogate, which UTF-8 cannot.
    write_whole({file: "\n".join(parts).encode(errors="replace").decode()})


def _paragraph(text: str, kind: str = "") -> str:
    return f'<p class="{kind}">{escape(text)}</p>' if kind else f"<p>{escape(text)}</p>"


def _list(items: Iterable[str]) -> str:
    return f"<ul>{''.join(f'<li>{escape(item)}</li>' for item in items)}</ul>"


def _folded(summary: str, body: str) -> str:
    return f"<details><summary>{summary}</summary>{body}</details>"


def _setting(study: Study, other_plants: bool) -> str:
    problem = study.problem
    plants = counted(len(study.labels), "other plant" if other_plants else "plant")
    runs = counted(study.judge.responses.cases.total, "scenario" if problem.scenarios else "start")
    time = f"sampled every {study.dt:g} s" if study.dt else "in continuous time"
    span = f"over {problem.duration:g} s" if problem.duration else "with no time limit"
    return f"{plants} and {runs}, {time}, {span}."


def _verdict(study: Study, left_out: int) -> str:
    report, stable = study.report, study.rest.stable
    failures = report.failures
    endless = 0 if report.costs is None else int((~np.isfinite(report.costs)).sum())
    if not report.is_stable:
        kind, words = "fail", "A loop is not stable"
    elif not report.holds:
        kind, words = "fail", "A hard requirement is not met"
    elif endless:
        kind, words = "fail", f"The cost is not finite on {counted(endless, 'plant')}"
    elif failures:
        kind, words = "soft", "A soft requirement is not met"
    elif report.requirements:
        kind, words = "pass", f"Every requirement{' that applies' * bool(left_out)} is met"
    elif report.stable is not None:
        kind, words = "pass", "Stable on every plant"
    else:
        kind, words = "", "There is no requirement to check"
    details = [report.summary]
    if report.stable is None:
        details.append("Stability is not judged, since the loop depends on time.")
    if left_out:
        details.append(
            f"Left out, as naming none of these plants: {counted(left_out, 'requirement')}."
        )
    faults, told = [f"Not stable: {study.listed(~stable)}"] * (not stable.all()), set()
    for own, plant, _, value, *_ in failures:
        if stable[plant] and own not in told:
            told.add(own)
            faults.append(
                f"{own}{' (soft)' * (not own.hard)}: {own.shown(value)} on {report.plants[plant]}"
            )
    return (
        f'<div class="verdict {kind}"><strong>{words}</strong>{escape(" ".join(details))}'
        f"{_list(faults) if faults else ''}</div>"
    )


def _tuning(result: Result) -> str:
    cost = "" if np.isnan(result.cost) else f"Cost {result.cost:.9g}. "
    parts = [
        _paragraph(f"{result.status[:1].upper()}{result.status[1:]}."),
        _paragraph(f"{cost}{counted(result.iterations, 'iteration')} ({result.method}).", "note"),
    ]
    if result.report is not None and result.binding:
        names = result.report.plants
        binding = [f"{own}, on {names[plant]}" for own, plant in result.binding]
        parts += [_paragraph("What binds, the weightiest first:"), _list(binding)]
    return "".join(parts)


def _controller(policy: Policy) -> str:
    leaves = jax.tree.leaves_with_path(policy.params)
    count = sum(np.size(leaf) for _, leaf in leaves)
    structure = f"<pre>{escape(repr(policy))}</pre>"
    if count > _MOST_NUMBERS:
        advice = f"Its {count:,} parameters are too many to list. robustune.save writes them all."
        return structure + _paragraph(advice, "note")
    lines = (
        f"{jax.tree_util.keystr(place, simple=True, separator='.') or 'params'} = "
        + repr(np.asarray(leaf).tolist()).replace("], [", "],\n    [")
        for place, leaf in leaves
    )
    numbers = "<pre>" + escape("\n".join(lines)) + "</pre>"
    if count > _MOST_UNFOLDED:
        return structure + _folded(f"All {count:,} parameters, in full precision", numbers)
    return structure + _paragraph("In full precision:", "note") + numbers


def _requirements(report: Report) -> str:
    table = f'<div class="wide">{report._repr_html_(_MOST_PLANTS)}</div>'
    if (count := len(report.plants)) <= _MOST_PLANTS:
        return table
    rows = [
        [("✗ " * (cell.met is False) + cell.text, cell.met is False) for cell in row]
        for row in zip(*report.cells(count), strict=True)
    ]
    return table + _folded(f"All {count:,} plants", _table(rows))


def _table(rows: Sequence[Sequence[tuple[str, bool]]]) -> str:
    """From each cell's text and whether it marks a failure. The first row and column are headings."""

    def cell(text: str, fails: bool, heading: bool) -> str:
        tag = "th" if heading else "td"
        return f"<{tag}{' class=fail' * fails}>{escape(text)}</{tag}>"

    lines = (
        f"<tr>{''.join(cell(*own, not (i and j)) for j, own in enumerate(row))}</tr>\n"
        for i, row in enumerate(rows)
    )
    return f'<div class="wide"><table>{"".join(lines)}</table></div>'


def _margins(study: Study) -> str:
    if not study.judge.wiring.time_invariant:
        return _paragraph("The loop depends on time, so it has no margins.", "note")
    count = len(study.labels)
    least, has_loop = np.full((count, 5), np.inf), np.zeros(count, bool)
    for plant, own in study.loops:
        if study.rest.stable[plant]:
            m = own.margins
            figures = -m.gain_db[0], m.gain_db[1], m.phase_deg, m.delay, m.disk
            least[plant] = np.minimum(least[plant], figures)
        has_loop[plant] = True
    holds = has_loop & study.rest.stable

    def table(plants: Iterable[int]) -> str:
        heading = "", "Gain may fall (dB)", "Gain may rise (dB)", "Phase (°)", "Delay (s)", "Disk"
        rows = [[(text, False) for text in heading]]
        for i in plants:
            texts = [f"{x:.4g}".replace("inf", "∞") for x in least[i]]
            if not holds[i]:
                texts = ["✗ unstable" if has_loop[i] else "✗ no equilibrium", *"––––"]
            rows.append([(study.labels[i], False), *((text, not holds[i]) for text in texts)])
        return _table(rows)

    note = "Each is the least over all inputs, crossovers and equilibria."
    if count <= _MOST_PLANTS:
        return table(range(count)) + _paragraph(note, "note")
    worst = np.argsort(np.where(holds, least[:, 4], -1), kind="stable")[:_MOST_PLANTS]
    note += f" These {_MOST_PLANTS} plants have the least disk margin."
    every = _folded(f"All {count:,} plants", table(range(count)))
    return table(worst) + _paragraph(note, "note") + every


def _sheet(study: Study, sheet_of: Callable[[Study], Sheet], description: str) -> str:
    from robustune.output.charts.drawing import draw_sheet

    try:
        sheet = sheet_of(study)
    except NothingToPlot as reason:
        return _paragraph(str(reason), "note")
    return _picture(lambda figure: draw_sheet(figure, study, sheet), description)


def _convergence(result: Result) -> str:
    from robustune.output.charts.drawing import draw_history

    return _picture(lambda figure: draw_history(figure, result.history), "The search, by iteration")


def _picture(draw: Callable[[Any], None], description: str) -> str:
    """An SVG in an `img`, which keeps its styles and ids apart from the page's."""
    from matplotlib import style
    from matplotlib.backends.backend_svg import FigureCanvasSVG
    from matplotlib.figure import Figure
    from matplotlib.layout_engine import ConstrainedLayoutEngine

    settings = {"svg.fonttype": "none", "svg.hashsalt": "robustune"}
    with style.context(["default", settings]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph|Matplotlib currently")  # the browser draws text
        draw(figure := FigureCanvasSVG(Figure(dpi=72)).figure)
        ConstrainedLayoutEngine().execute(figure)  # the figure's own engine would draw it twice
        figure.savefig(svg := io.BytesIO(), format="svg", dpi=110, metadata={"Date": None})
    data = base64.b64encode(svg.getvalue()).decode()
    return f'<img alt="{escape(description)}" src="data:image/svg+xml;base64,{data}">'
