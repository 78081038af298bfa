"""Stability, and requirements on poles and frequency responses, at each loop's equilibrium."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from robustune.algebra import jets
from robustune.algebra.loops import LinearLoop
from robustune.algebra.systems import Response, System
from robustune.problem.batch import Batch
from robustune.problem.equilibria import Equilibria, idle_states
from robustune.problem.judging.demands import Demand, Figures
from robustune.problem.local import Follower, Local, local_at
from robustune.problem.scenario import Cases
from robustune.requirements.frequency import InFrequency, Spectrum, Verified
from robustune.requirements.requirement import Pieces
from robustune.requirements.resting import OnPoles, SteadyStateError

_MOST_POLES = 8  # of one loop, for one requirement


class Linearised:
    """One batch's loops, with a row for each plant and, within that, each held case.

    `which` gives each scenario's held case, and `delays` each continuous plant's delay.
    """

    def __init__(
        self,
        batch: Batch,
        held: Cases,
        which: np.ndarray,
        near: Any,
        demands: Sequence[Demand],
        delays: Any,
    ) -> None:
        self.batch, self.held, self.near, self.dt = batch, held, near, batch.wiring.ports.dt
        self.plants, self._case = np.repeat(batch.places, held.total), which
        self.cases = np.tile(np.arange(held.total), len(batch.places))
        self.delays = delays[self.plants]
        # A linear loop is the same at every equilibrium, so one row for each plant says it all.
        self.stride = held.total if batch.is_linear else 1
        self.distinct = np.arange(0, len(self.plants), self.stride)
        self.demands = [(d, rows) for d in demands if len(rows := self._rows(d))]
        self.sections = 1  # of the Padé approximant that the search's poles use
        self.idle_poles = np.zeros(
            0
        )  # of states that play no part, but that an integrator must step
        self._constant: tuple[Any, ...] = ()

    def _rows(self, demand: Demand) -> np.ndarray:
        on = demand.plants[self.plants]
        if self.stride > 1 and not isinstance(demand.requirement, SteadyStateError):
            return np.flatnonzero(on & (self.cases == 0))
        return np.flatnonzero(on & np.isin(self.cases, self._case[demand.scenarios]))

    def having(self, kind: type) -> Iterator[tuple[Demand, np.ndarray]]:
        return ((d, rows) for d, rows in self.demands if isinstance(d.requirement, kind))

    def scenario(self, demand: Demand, row: int) -> int:
        return int(np.argmax(demand.scenarios * (1 + (self._case == self.cases[row]))))

    @cached_property
    def _follower(self) -> Follower:
        return Follower(self.batch, self.held, self.near, any(self.having(SteadyStateError)))

    def local(self, theta: np.ndarray) -> Local | None:
        return self._follower.at(theta)

    def poles(self, local: Local) -> tuple[np.ndarray, np.ndarray]:
        """The jet of each distinct loop's A, and its eigenvalues."""
        P, K = (self._jets(*pair) for pair in self._systems(local))
        if self.delays.any():
            lines = [
                _line(d, self.delays.max(), self.sections, K.C.shape[-2])
                for d in self.delays[self.distinct]
            ]
            K = _in_series(K, System(*(np.array(M)[None] for M in zip(*lines, strict=True))))
        n, B_D = P.A.shape[-1], jets.product(P.B, K.D)
        A = np.zeros((len(K.A), len(self.distinct), *[n + K.A.shape[-1]] * 2))
        A[: len(P.A), :, :n, :n] = P.A
        A[..., :n, :n] -= jets.product(B_D, P.C)
        A[..., :n, n:], A[..., n:, :n] = -jets.product(P.B, K.C), jets.product(K.B, P.C)
        A[..., n:, n:] = K.A
        return A, np.linalg.eigvals(A[0]).astype(complex)

    def _systems(self, local: Local) -> list[tuple[System, System | None]]:
        """The distinct plants and controllers, each with its slopes if it has any."""
        idle = self._follower.idle[local.plant.A.shape[-1] :]
        every, some = (
            slice(None, None, self.stride),
            slice(1 if self.batch.wiring.law.linear else None),
        )
        P, K = (
            System(*(M[rows] for M in x))
            for x, rows in ((local.plant, every), (local.controller, some))
        )
        K_p = System(*(M[some] for M in local.controller_p)).without(idle)
        moves = local.plant_p is not None and any(M.any() for M in local.plant_p)
        return [(P, local.plant_p if moves else None), (K.without(idle), K_p)]

    @staticmethod
    def _jets(system: System, slopes: System | None) -> System:
        return System(*map(jets.of, system, slopes or [None] * 4))

    def growth(self, A: np.ndarray, poles: np.ndarray) -> Pieces:
        """How fast the least stable modes grow: as a real part, or as |z| - 1."""
        z, upper = _leading(A, poles, abs(poles) if self.dt else poles.real, 3)
        growth = jets.plus(jets.magnitude(z), -1) if self.dt else z.real
        return Pieces.of(
            growth, upper & ((abs(z[0]) > 0.3) | (not self.dt) | (np.arange(z.shape[2]) == 0)), z[0]
        )

    def pieces(
        self, local: Local, A: np.ndarray, poles: np.ndarray, omega: np.ndarray
    ) -> Iterator[Pieces]:
        spectrum = self._spectrum(local, omega) if any(self.having(InFrequency)) else None
        for demand, rows in self.demands:
            own, distinct = demand.requirement, rows // self.stride
            if isinstance(own, SteadyStateError):
                pieces = own.pieces(jets.of(local.error, local.error_p)[:, rows])
            elif isinstance(own, OnPoles):
                worst = own.excesses(in_s_plane(poles[None, distinct], self.dt))[0]
                z, upper = _leading(A[:, distinct], poles[distinct], worst, _MOST_POLES)
                excess = own.excesses(in_s_plane(z, self.dt))
                pieces = Pieces.of(excess, upper & np.isfinite(excess).all(axis=0), z[0])
            else:
                pieces = own.pieces(spectrum, distinct)
            yield demand.owning(pieces, rows, self.plants[rows])

    def _spectrum(self, local: Local, omega: np.ndarray) -> Spectrum:
        (P, P_p), (K, K_p) = self._systems(local)
        lag = np.exp(-1j * omega * self.delays[self.distinct, None])[..., None, None]
        if P_p is not None:
            return Spectrum(
                omega, _response(P, P_p, omega, self.dt) * lag, _response(K, K_p, omega, self.dt)
            )
        key = omega, *P
        if not self._constant or not all(map(np.array_equal, key, self._constant[0])):
            each = [Response(System(*row), self.dt)(omega) for row in zip(*P, strict=True)]
            self._constant = key, (np.array(each) * lag)[None]
        return Spectrum(omega, self._constant[1], _response(K, K_p, omega, self.dt))

    def verified(self, theta: np.ndarray, rest: Equilibria) -> dict[int, Verified]:
        """The distinct loops that have an equilibrium with finite poles, by row."""
        local = local_at(self.batch, theta, self.held, np.nan_to_num(rest.z))
        idle = idle_states(self.batch, self.batch.wiring.parameters.params_at(theta))
        rates = np.nan_to_num(local.controller.A.diagonal(0, 1, 2))[
            :, idle[local.plant.A.shape[1] :]
        ]
        self.idle_poles = np.unique(rates[rates < 0]) if not self.dt else np.zeros(0)
        loops, alike = {}, dict[Any, Verified]()
        for row in self.distinct[
            np.isfinite(rest.growth[self.distinct]) & rest.found[self.distinct]
        ]:
            P, K = (System(*(M[row] for M in system)) for system in local[:2])
            K, delay = K.without(idle[len(P.A) :]), self.delays[row]
            stable = bool(rest.stable[row] or delay)
            key = delay, stable, *(M.tobytes() for M in (*P, *K))
            loops[row] = alike.setdefault(key, Verified(P, K, self.dt, delay, stable))
        return loops

    def measure(
        self, rest: Equilibria, loops: dict[int, Verified], figures: Figures, labels: Sequence[str]
    ) -> list[str]:
        """It returns what the figures alone would not explain."""
        bent = not self.batch.is_smooth and any(self.having(InFrequency))
        opened = {row for row, loop in loops.items() if bent and loop.is_open}
        notes = {}
        error = rest.y - (0 if self.held.r is None else self.held.r[self.cases, 0])
        for demand, rows in self.demands:
            own = demand.requirement
            for row in rows.tolist():
                found: Any = (0 if own.at_least else np.inf,)
                if isinstance(own, SteadyStateError):
                    found = own.measure(error[[row]]) if rest.found[row] else found
                elif isinstance(own, OnPoles) and np.isfinite(rest.growth[row]) and rest.found[row]:
                    poles = loops[row].loop.closed.poles if self.delays[row] else rest.poles[row]
                    found = own.measure(in_s_plane(poles[None, None], self.dt)[0])
                elif isinstance(own, InFrequency) and row in opened:
                    notes[row] = (
                        f"On {labels[self.plants[row]]} the loop is open at the equilibrium of scenario "
                        f"{self.scenario(demand, row)}, as when an input rests on its limit, "
                        "so it has no margins."
                    )
                elif isinstance(own, InFrequency) and row in loops and loops[row].loop.stable:
                    found = own.measure(loops[row])
                figures.note(demand, self.plants[row], self.scenario(demand, row), *found)
        return list(notes.values())


def in_s_plane(poles: np.ndarray, dt: float) -> np.ndarray:
    """From a jet. A discrete pole that is zero but for rounding is NaN."""
    return jets.log(np.where(abs(poles[0]) > 1e-6, poles + 0j, np.nan)) / dt if dt else poles + 0j


def _leading(
    A: np.ndarray, poles: np.ndarray, rank: np.ndarray, most: int
) -> tuple[np.ndarray, np.ndarray]:
    """The jets of the poles that rank highest, and which of them are not another's conjugate."""
    order = np.argsort(np.where(poles.imag < 0, np.inf, -rank), axis=1)[:, :most]
    leading = np.take_along_axis(poles, order, axis=1)
    return jets.eigenvalues(A, leading), leading.imag >= 0


def _line(delay: float, longest: float, sections: int, channels: int) -> System:
    """With no delay, it has as many states, but they are cut off and die at once."""
    line = System.delay(delay or 1e-3 * longest, sections, channels)
    return line if delay else System(line.A, 0 * line.B, 0 * line.C, np.eye(channels))


def _in_series(K: System, line: System) -> System:
    """The jet of K followed by a constant system."""
    n, m = K.A.shape[-1], line.A.shape[-1]
    shape = len(K.A), line.A.shape[1]
    A, C = np.zeros((*shape, n + m, n + m)), np.zeros((*shape, K.C.shape[-2], n + m))
    B = np.zeros((*shape, n + m, K.B.shape[-1]))
    A[..., :n, :n], A[..., n:, :n], A[:1, :, n:, n:] = K.A, line.B @ K.C, line.A
    B[..., :n, :], B[..., n:, :] = K.B, line.B @ K.D
    C[..., :n], C[:1, ..., n:] = line.D @ K.C, line.C
    return System(A, B, C, line.D @ K.D)


def _response(system: System, slopes: Any, omega: np.ndarray, dt: float) -> np.ndarray:
    """The jet of C R B + D for R = (sI - A)⁻¹, whose slope is (C R, I) [[dA, dB], [dC, dD]] (R B; I)."""
    (A, B, C, D), n = (M[:, None] for M in system), system.A.shape[-1]
    s = np.expm1(1j * omega * dt) if dt else 1j * omega
    R = np.linalg.inv(s[:, None, None] * np.eye(n) - (A - np.eye(n) * bool(dt)))
    RB, (outputs, inputs) = R @ B, D.shape[-2:]
    left = np.concatenate(
        [C @ R, np.broadcast_to(np.eye(outputs), (*R.shape[:2], outputs, outputs))], 3
    )
    right = np.concatenate([RB, np.broadcast_to(np.eye(inputs), (*R.shape[:2], inputs, inputs))], 2)
    columns = right.transpose(0, 2, 1, 3).reshape(len(R), 1, n + inputs, -1)
    moved = np.block([[slopes.A, slopes.B], [slopes.C, slopes.D]]) @ columns
    change = np.einsum("rfoi,rpifu->prfou", left, moved.reshape(*moved.shape[:3], len(s), inputs))
    return np.concatenate([(C @ RB + D)[None], change])


def frequencies(loops: Sequence[LinearLoop], count: int) -> np.ndarray:
    """About so many, spread as these loops' own grids are, but sparse far from every pole."""
    parts = []
    for loop in loops:
        omega = loop.frequencies()
        near = (omega > 300 * omega[0]) & ((omega < omega[-1] / 300) | bool(loop.dt))
        parts.append(omega[near | (np.arange(len(omega)) % 20 == 0)])
        parts.append(omega[-1:])
    pooled = np.sort(np.concatenate(parts))
    return pooled[np.linspace(0, len(pooled) - 1, count).round().astype(int)]
