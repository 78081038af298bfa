"""The open loop and the closed-loop responses, of each loop linearised at its equilibrium."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from robustune.algebra.loops import LinearLoop
from robustune.output.charts.sheets import Bars, Curve, Limit, NothingToPlot, Panel, Sheet, framed
from robustune.output.charts.study import Study
from robustune.problem.judging.linearised import in_s_plane
from robustune.requirements import DiskMargin, GainMargin, PhaseMargin, Sensitivity
from robustune.requirements.frequency import Spectrum

_MOST_INPUTS = 4
_MAPS = {
    "S": "Sensitivity",
    "T": "Complementary sensitivity",
    "KS": "Noise to input",
    "PS": "Load to output",
    "Si": "Sensitivity at the input",
    "Ti": "Complementary at the input",
    "L": "Open loop",
    "Si − ½": "Disk margin, at the worst input",
}
_USUAL, _DISK = ("S", "T", "KS", "PS"), "Si − ½"


def bode(study: Study) -> Sheet:
    band, grids, notes = _grids(study)
    nu = study.judge.wiring.ports.nu
    if nu > 1:
        notes.append("Each column opens the loop at one input, with the others closed.")
    if nu > _MOST_INPUTS:
        notes.append(f"These are the first {_MOST_INPUTS} of {nu} inputs.")
    gains, phases = [], []
    for i in range(min(nu, _MOST_INPUTS)):
        gain, phase = [], []
        for (plant, own), omega in zip(study.loops, grids, strict=True):
            L = own.loop.opened_at(i)(omega)
            gain.append(Curve(plant, omega, _decibels(abs(L))))
            phase.append(Curve(plant, omega, _phase(L, omega, own.loop.delay)))
        limits = _bounds(study, "L", band) if nu == 1 else []
        gains.append(_gains("|L| (dB)", gain, band, limits))
        gains[-1].title = f"Open loop at u[{i}]" if nu > 1 else "Open loop, L = KP"
        phases.append(_phases(phase, gain, band))
        _mark_margins(study, i, gains[-1], phases[-1])
    if not any(np.isfinite(curve.y).any() for panel in gains for curve in panel.curves):
        notes.append("The loop's gain is zero at every frequency.")
    if any(panel.bars for panel in (*gains, *phases)):
        notes.append("A bar at a named plant's crossover is the margin that its curve must clear.")
    return Sheet([gains, phases], True, notes)


def sensitivity(study: Study) -> Sheet:
    band, grids, notes = _grids(study)
    limits = {name: _bounds(study, name, band) for name in _MAPS}
    curves: dict[str, list[Curve]] = {x: [] for x in _MAPS if x in _USUAL or limits[x]}
    for (plant, own), omega in zip(study.loops, grids, strict=True):
        spectrum = Spectrum.of(own.loop, omega)
        for name, found in curves.items():
            found.append(Curve(plant, omega, _decibels(_size(spectrum, name))))
    panels: list[Any] = [_gains(f"|{x}| (dB)", own, band, limits[x]) for x, own in curves.items()]
    for panel, name in zip(panels, curves, strict=True):
        panel.title = _MAPS[name]
    if max(study.judge.wiring.ports[1:]) > 1:
        notes.append("Each curve is the largest singular value.")
    if not study.rest.stable.all():
        notes.append("An unstable loop meets no bound, wherever its curve lies.")
    panels += [None] * (len(panels) % 2)
    return Sheet([panels[i : i + 2] for i in range(0, len(panels), 2)], True, notes)


def _grids(study: Study) -> tuple[tuple[float, float], list[np.ndarray], list[str]]:
    """The band that is shown, each loop's frequencies within it, and notes on what is missing."""
    wiring, notes = study.judge.wiring, []
    if not wiring.time_invariant:
        culprit = "A plant" if wiring.time_varying else "The policy"
        raise NothingToPlot(f"{culprit} depends on time, so the loop has no frequency response.")
    if not study.loops:
        raise NothingToPlot("No loop has an equilibrium, so there is no frequency response.")
    missing = ~np.isin(np.arange(len(study.labels)), [plant for plant, _ in study.loops])
    if missing.any():
        notes.append(f"Left out, having no equilibrium: {study.listed(missing)}.")
    if not (wiring.linear_plants and wiring.law.linear):
        notes.append("Each loop is linearised at each of its equilibria.")
    edges = [w for d in _asked(study, Sensitivity) for w in d.requirement.edges(study.dt, d.name)]
    corners = np.concatenate([edges, *(_corners(own.loop) for _, own in study.loops)])
    corners = corners if len(corners) else np.ones(1)
    high = math.pi / study.dt if study.dt else 10 * corners.max()
    low = min(corners.min() / 10, high / 100)
    even = np.append(np.geomspace(low, high, 300), edges)
    grids = [np.union1d(even, own.omega) for _, own in study.loops]
    return (low, high), [omega[(omega >= low) & (omega <= high)] for omega in grids], notes


def _corners(loop: LinearLoop) -> np.ndarray:
    """Of the closed loop, whose poles lie near the crossover if the open loop's do not."""
    sizes = abs(in_s_plane(loop.undelayed.poles[None], loop.dt)[0])
    sizes = sizes[np.isfinite(sizes)]
    sizes = sizes[sizes > 1e-7 * sizes.max(initial=0)]
    return np.append(sizes, [0.5 / loop.delay] if loop.delay else [])


def _asked(study: Study, kind: type) -> list[Any]:
    return [demand for demand in study.judge.demands if isinstance(demand.requirement, kind)]


def _size(spectrum: Spectrum, name: str) -> np.ndarray:
    if name == _DISK:
        return abs(spectrum.Si[0, 0].diagonal(0, 1, 2) - 0.5).max(axis=1)
    M = np.nan_to_num(getattr(spectrum, name)[0, 0])
    return np.linalg.norm(M, 2 if min(M.shape[1:]) > 1 else None, axis=(1, 2))


def _decibels(gain: Any) -> np.ndarray:
    return 20 * np.log10(gain)


def _bounds(study: Study, name: str, band: tuple[float, float]) -> list[Limit]:
    found = []
    for demand in _asked(study, DiskMargin if name == _DISK else Sensitivity):
        own = demand.requirement
        omega = np.union1d(np.geomspace(*band, 600), own.edges(study.dt, demand.name))
        if name == _DISK or own.of == name:
            top = 1 / own.limit + 0 * omega if name == _DISK else own.limit / own.weighting(omega)
            found.append(Limit(demand, omega, np.full(len(omega), -np.inf), _decibels(top)))
    return found


def _gains(
    label: str, curves: list[Curve], band: tuple[float, float], limits: list[Limit]
) -> Panel:
    """The frame stops short of a deep notch or an undamped peak, which would flatten the rest."""
    values = np.concatenate([curve.y for curve in curves])
    values = values[np.isfinite(values)] if np.isfinite(values).any() else np.zeros(1)
    top = min(values.max(), max(np.median(values), 0) + 60)
    lowest = [limit.high.min() for limit in limits]
    floor = min([min(top, 0) - 60, *lowest])
    shown = [values.clip(floor, top), lowest, top - 6]
    return Panel(label, curves, band, framed(shown), limits, levels=[0])


def _phase(L: np.ndarray, omega: np.ndarray, delay: float) -> np.ndarray:
    """In degrees, unbroken. It falls through an undamped pole, and rises through such a zero."""
    angle = np.degrees(np.angle(np.nan_to_num(L * np.exp(1j * omega * delay))))
    turns = (np.diff(angle) + 180) % 360 - 180
    size = np.pad(np.log(abs(L)), 1, "edge")
    falls = size[1:-2] + size[2:-1] > size[:-3] + size[3:]
    turns -= np.where((abs(turns) > 175) & (falls == (turns > 0)), 360 * np.sign(turns), 0)
    first = angle[0] - 360 * (angle[0] > 45)
    return np.where(L == 0, np.nan, np.append(first, turns).cumsum() - np.degrees(omega * delay))


def _phases(curves: list[Curve], gains: list[Curve], band: tuple[float, float]) -> Panel:
    """The frame follows the phase for as long as the gain is near 1, and one more turn."""
    loud = [
        c.y[: np.flatnonzero(g.y > -6).max(initial=0) + 1]
        for c, g in zip(curves, gains, strict=True)
    ]
    low, high = framed([*loud, -180])
    low, high = framed([*(curve.y.clip(low - 360, high + 360) for curve in curves), -180])
    levels = np.arange(math.ceil((low - 180) / 360) * 360 + 180, high, 360).tolist()
    return Panel("Phase (°)", curves, band, (low, high), levels=levels, in_degrees=True)


def _mark_margins(study: Study, i: int, gains: Panel, phases: Panel) -> None:
    for demand in (*_asked(study, GainMargin), *_asked(study, PhaseMargin)):
        in_gain, room = isinstance(demand.requirement, GainMargin), demand.requirement.limit
        places, centres = [np.zeros(0)], [np.zeros(0)]
        for (plant, own), phase in zip(study.loops, phases.curves, strict=True):
            if demand.plants[plant] and plant in study.named:
                margins = own.margins.loops[i]
                omega = margins.phase_crossovers if in_gain else margins.gain_crossovers
                critical = np.floor(np.interp(omega, phase.x, phase.y) / 360) * 360 + 180
                near = np.arange(len(omega))
                if in_gain:  # a delay has no end of phase crossovers, so take the nearest two
                    near = np.argsort(abs(np.log(abs(own.loop.opened_at(i)(omega)))))[:2]
                    near = near[(omega[near] >= phase.x[0]) & (omega[near] <= phase.x[-1])]
                places.append(omega[near])
                centres.append(0 * omega[near] if in_gain else critical[near])
        x, centre, panel = (
            np.concatenate(places),
            np.concatenate(centres),
            gains if in_gain else phases,
        )
        if len(x):
            panel.bars.append(bars := Bars(demand, x, centre - room, centre + room))
            low, high = framed([bars.low, bars.high])
            panel.y_range = min(low, panel.y_range[0]), max(high, panel.y_range[1])
