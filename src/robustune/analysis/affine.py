"""A linear plant under a linear policy, as matrices. Nothing is traced or compiled for them."""

from __future__ import annotations

from functools import cached_property

import numpy as np

from robustune.algebra.systems import System
from robustune.problem.scenario import Cases
from robustune.problem.wiring import Wiring

_MOST_STATES, _MOST_PROBES = 2000, 64
_PROBE = 2.0**60  # so large that an offset costs a slope no digits


class Affine:
    """The loop's maps act on the vector (z, r, w, 1), where z is the plant's state and then the memory."""

    def __init__(self, wiring: Wiring) -> None:
        self.wiring, self.law, self._params = wiring, wiring.law, wiring.parameters.policy.params
        self.matrices = m = wiring.models[0].matrices()
        self.plant = System(m.A, m.B, m.C, np.zeros(wiring.ports[1:]))
        self.size = len(m.A) + np.size(self.law.memory)
        #: Which entries of z play a part.
        self.used = np.append(np.ones(len(m.A), bool), ~self.law.idle_at(self._params))

    @staticmethod
    def of(wiring: Wiring, backend: str = "auto") -> Affine | None:
        """None for any other loop, for a huge one, or if the user chose an executor."""
        law = wiring.law
        if backend != "auto" or not (wiring.linear_plants and law.linear and wiring.time_invariant):
            return None
        few = law.gain or wiring.ports.ny + np.size(law.memory) <= _MOST_PROBES
        return Affine(wiring) if few and wiring.batches[0].state_count <= _MOST_STATES else None

    @property
    def controller(self) -> System:
        """The K of u = -K y."""
        idle = ~self.used[len(self.plant.A) :]
        return System.controller(self._slopes, self.wiring.ports.ny).without(idle)

    def _act(self, seen: np.ndarray, r: np.ndarray) -> np.ndarray:
        """(u, memory') from (y, memory)."""
        y, memory = seen[: len(r)], seen[len(r) :] if len(seen) > len(r) else ()
        return np.append(*self.law.act(self._params, np.int64(0), 0.0, memory, y, r))

    @cached_property
    def _offset(self) -> np.ndarray:
        (_, ny, nu), memory = self.wiring.ports, np.size(self.law.memory)
        return (
            np.zeros(nu + memory)
            if self.law.gain
            else self._act(np.zeros(ny + memory), np.zeros(ny))
        )

    @cached_property
    def _slopes(self) -> np.ndarray:
        if self.law.gain:
            return -self.law.gain(self._params)
        r = np.zeros(self.wiring.ports.ny)
        probes = _PROBE * np.eye(len(r) + np.size(self.law.memory))
        return np.transpose([self._act(seen, r) - self._offset for seen in probes]) / _PROBE

    def maps(self, followed: bool) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """To the next z, or its rate; to y; and to u. Unless r is `followed`, its columns are zero."""
        m, (_, ny, nu) = self.matrices, self.wiring.ports
        whole = np.eye(self.size + ny + m.G.shape[1] + 1)
        x, memory, r, w, one = np.split(whole, [len(m.A), self.size, self.size + ny, -1])
        y = m.C @ x + m.H @ w
        action = self._slopes @ np.vstack([y, memory]) + self._offset[:, None] * one
        if followed:
            seen = np.zeros(ny + len(memory))
            led = [self._act(seen, probe) - self._offset for probe in _PROBE * np.eye(ny)]
            action += np.transpose(led) / _PROBE @ r
        return np.vstack([m.A @ x + m.B @ action[:nu] + m.G @ w, action[nu:]]), y, action[:nu]

    def signals(self, cases: Cases, rows: int) -> np.ndarray:
        """(r, w, 1) at each of the first so many steps of the only case."""
        ny, signals = self.wiring.ports.ny, np.ones((rows, sum(self.matrices.H.shape) + 1))
        signals[:, :ny], signals[:, ny:-1] = (0 if x is None else x[0] for x in (cases.r, cases.w))
        return signals

    def run(self, cases: Cases, steps: int, span: float) -> list[np.ndarray]:
        """x, y, u, r and the memory, with a row a step. A continuous loop's steps last `span` seconds."""
        (advance, y, u), m, n = self.maps(cases.r is not None), self.matrices, len(self.plant.A)
        rows = np.hstack([np.zeros((steps + 1, self.size)), self.signals(cases, steps + 1)])
        rows[0, :n] = cases.x0[0] @ m.nominal if cases.x0.any() else 0
        rows[0, n : self.size] = self.law.first(self._params)
        with np.errstate(all="ignore"):
            if not self.wiring.ports.dt:
                from scipy.linalg import expm  # slow to import

                advance = expm(span * np.eye(len(advance.T), self.size) @ advance)[: self.size]
            for row, following in zip(rows, rows[1:, : self.size], strict=False):
                advance.dot(row, following)
            x, memory, r, _ = np.hsplit(rows, [n, self.size, self.size + len(y)])
            return [x[:, : len(m.nominal)], rows @ y.T, rows @ u.T, r, memory]
