"""One continuous run, on a grid of times and with its events."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from robustune.compiler import require_memory
from robustune.integration import Fault
from robustune.problem.continuous.flow import BEST
from robustune.problem.continuous.integrator import TICKS, Integrator
from robustune.problem.continuous.programs import Endings, Samples


class Trace(NamedTuple):
    """A row of `seen` holds x, y, u, r and the policy's memory."""

    t: np.ndarray
    seen: np.ndarray
    events: list[tuple[float, int, np.ndarray, np.ndarray]]  # when, which, before and after


def traced(integrator: Integrator, samples: int) -> Trace:
    """Past a divergence the rows are NaN."""
    if integrator.until == BEST:
        raise ValueError(
            "until='best' needs a cost, and a simulation has none. Take the duration from "
            "problem.final_times(theta)."
        )
    require_memory(2000.0 * samples, f"A record of {samples:,} samples", "Ask for fewer.")

    def agree(coarse: Trace, fine: Trace, negligible: float) -> bool:
        if abs(len(coarse.t) - len(fine.t)) > 1:
            return False
        rows = np.append(np.arange(min(len(coarse.t), len(fine.t)) - 1), -1)
        allowed = 3 * integrator.accuracy * abs(fine.seen).max(axis=0) + negligible
        wrong = (abs(coarse.seen[rows] - fine.seen[rows]) > allowed).any(axis=1)
        return not (wrong[1:] & wrong[:-1]).any()  # a lone sample may lie on a jump

    return integrator.checked(lambda: _once(integrator, samples), agree)


def _once(integrator: Integrator, samples: int) -> Trace:
    assert integrator.duration
    [batch], cases = integrator.wiring.batches, integrator.cases
    program, course = Samples(integrator.stepper, integrator.until), integrator.course(TICKS, 1)
    grid = np.linspace(0, integrator.duration, samples + 1)
    # Samples come at the ends of steps, so a coarse level would otherwise take the same ones.
    parts = 2**integrator.level
    leading = integrator.wiring.parameters.theta, course, grid[1] / parts * (1 + 2e-16)
    state, first = batch.bind(program, leading, cases, np.zeros((1, 1, 0)))(steps=1)
    call, chunks = batch.bind(program, leading, cases, state), []
    while True:
        state[:], rows, ending = call(steps=1)
        chunks.append([column[0, 0] for column in rows])
        if (endings := Endings.of(ending)).fault.item() != Fault.RUNNING:
            break
    integrator.note(batch, cases, endings)
    t, arrives, fired, before, after = map(np.concatenate, zip(*chunks, strict=True))
    seen = np.vstack([first[0], after[arrives][parts - 1 :: parts]])[: samples + 1]
    count = len(batch.example.model.core.events)
    happened = np.flatnonzero((fired >= 0) & (fired < count))
    events = [(float(t[i]), int(fired[i]), before[i], after[i]) for i in happened]
    if endings.fault.item() != Fault.DONE:
        blank = np.full((len(grid) - len(seen), seen.shape[1]), np.nan)
        return Trace(grid, np.vstack([seen, blank]), events)
    earlier = (grid < t[-1] * (1 - 1e-12)).sum()
    return Trace(np.append(grid[:earlier], t[-1]), np.vstack([seen[:earlier], after[-1]]), events)
