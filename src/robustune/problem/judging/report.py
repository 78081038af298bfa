"""The verdict: every requirement on every plant, by its exact measure."""

from __future__ import annotations

import html
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from robustune.problem.judging.demands import Figures
from robustune.requirements.constraints import Constraint

_MOST_COLUMNS = 5


class Check(NamedTuple):
    """One requirement on one plant, in its worst scenario."""

    requirement: Any
    plant: int
    scenario: int
    value: float
    met: bool
    where: float | None  #: the time in seconds, or the frequency in rad/s, that sets a peak


class Cell(NamedTuple):
    text: str
    met: bool | None = None


@dataclass(frozen=True, eq=False)
class Report:
    """The arrays have a row for each requirement, then each constraint, and a column for each plant."""

    plants: tuple[str, ...]
    requirements: tuple[Any, ...]
    figures: Figures
    stable: np.ndarray | None  #: None if the policy or a plant depends on time
    growth: np.ndarray | None  #: the spectral radius, or the largest real part of a pole
    dt: float
    duration: float | None  #: of the simulations
    costs: np.ndarray | None = None
    notes: tuple[str, ...] = ()

    @property
    def values(self) -> np.ndarray:
        """NaN where a requirement does not apply."""
        return self.figures.value

    @property
    def applies(self) -> np.ndarray:
        return self.figures.scenario >= 0

    @cached_property
    def excess(self) -> np.ndarray:
        """How far each value is past its limit, as a share of it; or in its own units if that is 0."""
        rows = [r.excess(v) for r, v in zip(self.requirements, self.values, strict=True)]
        return np.where(self.applies, np.reshape(rows, self.values.shape), -np.inf)

    @cached_property
    def passed(self) -> np.ndarray:
        """An unstable loop passes no requirement, though it may keep within a constraint."""
        tolerance = np.reshape([r.tolerance for r in self.requirements], (-1, 1))
        exempt = np.reshape([isinstance(r, Constraint) for r in self.requirements], (-1, 1)) > 0
        return (
            self.applies
            & (self.excess <= tolerance)
            & (exempt | (self.stable is None or self.stable))
        )

    @property
    def is_stable(self) -> bool:
        return self.stable is None or bool(self.stable.all())

    @property
    def holds(self) -> bool:
        hard = np.reshape([r.hard for r in self.requirements], (-1, 1)) > 0
        return not (hard & self.applies & ~self.passed).any()

    @property
    def met(self) -> bool:
        """Whether every loop is stable, and every hard requirement and constraint holds."""
        return self.is_stable and self.holds

    def __bool__(self) -> bool:
        """`met`, so that `if validate(...)` never passes a design that fails."""
        return self.met

    @property
    def checks(self) -> list[Check]:
        value, scenario, where, _ = self.figures
        return [
            Check(
                self.requirements[i],
                j,
                int(scenario[i, j]),
                float(value[i, j]),
                bool(self.passed[i, j]),
                float(where[i, j][0]) if self.requirements[i].peaks and len(where[i, j]) else None,
            )
            for i, j in np.argwhere(self.applies).tolist()
        ]

    @property
    def failures(self) -> list[Check]:
        """Hard ones first, and the worst of those first."""
        failed = [check for check in self.checks if not check.met]
        return sorted(
            failed, key=lambda c: (not c.requirement.hard, -c.requirement.excess(c.value))
        )

    @property
    def summary(self) -> str:
        count = len(self.plants)
        parts = (
            [] if self.stable is None else [f"Stable on {self.stable.sum():,} of {count:,} plants."]
        )
        if self.requirements:
            parts.append(f"{self.passed.sum():,} of {self.applies.sum():,} checks pass.")
        if self.duration:
            parts.append(f"Responses are judged over {self.duration:.4g} s.")
        return " ".join([*parts, *("".join(filter(str.isprintable, note)) for note in self.notes)])

    def worst_plants(self, most: int) -> np.ndarray:
        """All of them in order, or if there are too many, the worst for each row first."""
        if len(self.plants) <= most:
            return np.arange(len(self.plants))
        scores = [x for x in (self.growth, *self.excess, self.costs) if x is not None]
        orders = np.argsort(-np.nan_to_num([*scores, 0 * np.arange(len(self.plants))], nan=np.inf))
        ranked = np.array(list(dict.fromkeys(orders[: max(len(scores), 1)].T.ravel().tolist())))
        fails = (self.applies & ~self.passed).any(axis=0) | (
            self.stable is not None and ~self.stable
        )
        return ranked[np.argsort(~fails[ranked], kind="stable")][:most]

    def cells(self, most: int = _MOST_COLUMNS) -> list[list[Cell]]:
        """The table, with its heading first."""
        shown, rows = self.worst_plants(most), []
        if self.stable is not None and self.growth is not None:
            label = "Stable: spectral radius < 1" if self.dt else "Stable: rightmost pole < 0"
            figures = [
                f"{x:.{8 if self.dt and abs(x - 1) < 1e-3 else 4}g}" for x in self.growth[shown]
            ]
            rows.append((label, figures, self.stable, np.ones(len(self.plants), bool)))
        for i, own in enumerate(self.requirements):
            label = f"{own}{'' if own.hard else ' (soft)'}"
            rows.append(
                (label, [*map(own.shown, self.values[i, shown])], self.passed[i], self.applies[i])
            )
        partial = len(shown) < len(self.plants)
        table = [[Cell(""), *[Cell("passes")] * partial, *(Cell(self.plants[j]) for j in shown)]]
        for label, figures, passed, applies in rows:
            tally = Cell(
                f"{passed.sum():,} of {applies.sum():,}", bool(passed.sum() == applies.sum())
            )
            each = (
                Cell(figure, bool(passed[j])) if applies[j] else Cell("–")
                for figure, j in zip(figures, shown, strict=True)
            )
            table.append([Cell(label), *[tally] * partial, *each])
        if self.costs is not None:
            table.append(
                [
                    Cell("Cost"),
                    *[Cell("")] * partial,
                    *(Cell(f"{x:.6g}") for x in self.costs[shown]),
                ]
            )
        return table

    def _footer(self, most: int) -> str:
        return f"{self.summary}{f' The worst {most} plants are shown.' * (len(self.plants) > most)}"

    def __repr__(self) -> str:
        def plain(cell: Cell) -> str:
            return "FAIL " * (cell.met is False) + "".join(
                c if c.isprintable() else " " for c in cell.text
            )

        def widths() -> list[int]:
            return [max(map(len, column)) for column in zip(*table, strict=True)]

        table, shown, key = (
            [[*map(plain, row)] for row in self.cells()],
            self.worst_plants(_MOST_COLUMNS),
            [],
        )
        if sum(widths()) + 2 * len(shown) > 100 and any(
            self.plants[j] != f"plant {j}" for j in shown
        ):
            key = [f"plant {j}: {plain(Cell(self.plants[j]))}" for j in shown]
            table[0][-len(shown) :] = [f"plant {j}" for j in shown]
        first, *others = widths()
        lines = [
            "  ".join([row[0].ljust(first), *map(str.rjust, row[1:], others)]) for row in table
        ]
        return "\n".join([*lines, *key, self._footer(_MOST_COLUMNS)])

    def _repr_html_(self, most: int = 12) -> str:
        def tagged(cell: Cell, first: bool, heading: bool) -> str:
            style = f"padding:.25em .7em;text-align:{'left' if first else 'right'};"
            style += {True: "background:#2a9d5522", False: "background:#d6282840", None: ""}[
                cell.met
            ]
            tag, words = "th" if first or heading else "td", "✗ " * (cell.met is False) + cell.text
            return f'<{tag} style="{style}">{html.escape(words)}</{tag}>'

        rows = (
            "".join(tagged(cell, not j, not i) for j, cell in enumerate(row))
            for i, row in enumerate(self.cells(most))
        )
        body = "".join(f"<tr>{row}</tr>" for row in rows)
        footer = html.escape(self._footer(most))
        return f'<table class="tex2jax_ignore mathjax_ignore">{body}</table><p>{footer}</p>'
