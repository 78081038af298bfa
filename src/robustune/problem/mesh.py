"""A batch's runs cut into spans, with the derivatives of all of them."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

from robustune.compiler import require_memory
from robustune.integration import Fault
from robustune.integration.flow import MOST_STEPS
from robustune.problem import spans
from robustune.problem.batch import Batch
from robustune.problem.continuous.integrator import TICKS, with_spares
from robustune.problem.continuous.programs import Endings
from robustune.problem.objective import Objective
from robustune.problem.spans import Rule, Span


class Expansion(NamedTuple):
    """Of each span's c + μ F and its gap F - b, by run and span, in the unknowns of `Mesh.places`.

    Where every span shares θ, its rows are left out of `first` and `second`, and added up instead.
    """

    first: np.ndarray
    second: np.ndarray
    gap: np.ndarray
    L_p: np.ndarray
    L_pp: np.ndarray


class Mesh:
    """`nodes` have shape (runs, spans, states), and each is where its span ends.

    If `is_local`, the policy goes by the clock, and a span is differentiated by its own blocks alone.
    """

    def __init__(
        self, objective: Objective, batch: Batch, edges: np.ndarray, rule: Rule, is_local: bool
    ) -> None:
        self.objective, self.batch, self.edges, self.rule = objective, batch, edges, rule
        count, cases, n = len(edges) - 1, objective.cases, batch.state_count
        self.shape, self.is_local = (len(batch.places) * cases.total, count, n), is_local
        self._slots: Any  # for each span, the places in θ that it uses; None if it uses all
        first, self._slots = self._blocks() if is_local else (np.zeros(count, int), None)
        self._columns = 2 * n + (objective.size if self._slots is None else self._slots.shape[1])
        self._rows = self._columns if is_local else 2 * n
        require_memory(
            50.0 * math.prod(self.shape[:2]) * self._rows * self._columns,
            f"Cutting {self.shape[0]:,} runs of {n:,} states into {count:,} spans",
            "Use fewer spans, or tune.",
        )
        self._cases = cases.taken(np.repeat(np.arange(cases.total), count))
        lanes = len(batch.places), cases.total * count
        weights = objective.weights[batch.places].repeat(count, axis=1)
        begin, end, last, first = (
            np.tile(x, (lanes[0], cases.total))
            for x in (1.0 * edges[:-1], 1.0 * edges[1:], edges[1:] == edges[-1], first)
        )
        self._each: Any = Span(begin, end, weights, last, first), *np.zeros((3, *lanes, n))
        self._steps, self._most = int(np.diff(edges).max()), MOST_STEPS
        self._calls: dict[Any, Any] = {}

    def _blocks(self) -> tuple[np.ndarray, np.ndarray]:
        """For each span, its first block, and the places in θ of all that it uses."""
        layout, theta = self.batch.layout, self.objective.wiring.parameters.theta
        assert layout
        k = np.broadcast_to(
            np.append(self.edges[:-1], self.edges[1:] - 1),
            (len(self.batch.places), 2 * self.shape[1]),
        )
        cases = self.objective.cases.taken(np.zeros(k.shape[1], int))
        used = self.batch.bind(spans.blocks_in_use, (theta,), cases, k)(steps=1)[0]
        first, last = used[: self.shape[1]].min(axis=1), used[self.shape[1] :].max(axis=1)
        numbers = np.minimum(first[:, None] + np.arange((last - first).max() + 1), layout.count)
        places = np.vstack([layout.places, np.full(layout.width, layout.size)])
        return first, places[np.where(numbers <= last[:, None], numbers, -1)].reshape(
            len(first), -1
        )

    def places(self, offset: int) -> np.ndarray:
        """Each span's a, b and θ among all unknowns, where its nodes begin at `offset`; or -1."""
        size, b = self.objective.size, offset + np.arange(math.prod(self.shape)).reshape(self.shape)
        a = np.concatenate([np.full_like(b[:, :1], -1), b[:, :-1]], axis=1)
        own = (
            np.arange(size)
            if self._slots is None
            else np.where(self._slots < size, self._slots, -1)
        )
        return np.concatenate(
            [a, b, np.broadcast_to(own, (*self.shape[:2], own.shape[-1]))], axis=2
        )

    def lifted(self, theta: np.ndarray, x: np.ndarray) -> np.ndarray:
        """Nodes, from nominal states by plant, case and span."""
        each = x[self.batch.places].reshape(len(self.batch.places), self._cases.total, x.shape[-1])
        return self.batch.bind(spans.lifted, (theta,), self._cases, each)(steps=1).reshape(
            self.shape
        )

    def with_starts(self, theta: np.ndarray, nodes: np.ndarray) -> np.ndarray:
        cases = self.objective.cases
        x0 = np.broadcast_to(cases.x0, (len(self.batch.places), *cases.x0.shape))
        starts = self.batch.bind(spans.lifted, (theta,), cases, x0)(steps=1)
        return np.concatenate([starts.reshape(len(nodes), 1, -1), nodes], axis=1)

    def nominal(self, theta: np.ndarray, nodes: np.ndarray) -> np.ndarray:
        """By plant, case and edge, so with the starts."""
        z = self.with_starts(theta, nodes).reshape(len(self.batch.places), -1, self.shape[2])
        cases = self.objective.cases.taken(np.zeros(z.shape[1], int))
        x = self.batch.bind(spans.nominal, (theta,), cases, z)(steps=1)
        return x.reshape(len(z), -1, len(self.edges), x.shape[2])

    def values(self, theta: np.ndarray, nodes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each plant's weighted cost, and the gaps.

        A trial is given up if it takes far more steps than the last point whose derivatives were taken.
        """
        _, a, b, _ = self._each
        a[:], b[:] = np.roll(nodes, 1, axis=1).reshape(a.shape), nodes.reshape(a.shape)
        if integrator := self.objective.wiring.integrator:
            self._steps = self._most
        costs, ends, rows = self._run(spans.Values(self.rule), False, theta)
        if integrator:
            endings = Endings.of(rows)
            costs[endings.fault != Fault.DONE] = math.inf
            self._steps = with_spares(endings.steps.max())
            integrator.note(self.batch, self._cases, endings, self.shape[1])
        return costs.sum(axis=1), ends.reshape(self.shape) - nodes

    def expansion(self, theta: np.ndarray, mu: np.ndarray, curved: bool) -> Expansion:
        """At the nodes that `values` last had. Unless `curved`, only the gradient is filled in."""
        (runs, count, n), columns = self.shape, self._columns * curved
        self._most = 4 * self._steps + 50
        self._each[3][:] = mu.reshape(self._each[3].shape)
        second, gap = (np.zeros((columns, runs, count, rows)) for rows in (self._rows, n))
        L_pp = np.zeros([(self._columns - self._rows) * curved] * 2)
        seen = [*range(n * (1 + self.rule.sees_end)), *range(2 * n, columns)] if curved else [0]
        for i in seen:
            L_p, by_p, first, by_s, by_mu = self._products(theta, i)
            if not curved:
                break
            second[i, ..., : 2 * n], gap[i] = (
                by_s.reshape(runs, count, -1),
                by_mu.reshape(self.shape),
            )
            if self.is_local:
                second[i, ..., 2 * n :] = by_p.reshape(runs, count, -1)
            elif i >= 2 * n:
                L_pp[i - 2 * n] = by_p
        if self.is_local:
            first, L_p = np.concatenate([first, L_p], axis=2), np.zeros(0)
        first, second, gap = (
            first.reshape(runs, count, -1),
            *(np.moveaxis(x, 0, 3) for x in (second, gap)),
        )
        first[..., n : 2 * n] -= mu
        if curved:
            gap[..., n : 2 * n] -= np.eye(n)
        return Expansion(first, second, gap, L_p, L_pp)

    def slopes(self, theta: np.ndarray) -> np.ndarray:
        """Of each F by its a, likewise."""
        n = self.shape[2]
        columns = [self._products(theta, i)[-1] for i in range(n)]
        return np.stack(columns, axis=-1).reshape(*self.shape, n)

    def _products(self, theta: np.ndarray, column: int) -> Any:
        program = spans.Products(spans.ByBlocks() if self.is_local else self.rule)
        summed = (not self.is_local,) * 2 + (False,) * 3
        return self._run(program, summed, theta, np.eye(1, self._columns, column)[0])

    def _run(self, program: Any, summed: Any, theta: np.ndarray, *more: Any) -> Any:
        discount, integrator = self.objective.discount, self.objective.wiring.integrator
        course = integrator.course(TICKS, discount) if integrator else np.log([discount])
        leading = theta, course, self._steps, *more
        if program not in self._calls:
            self._calls[program] = self.batch.bind(
                program, leading, self._cases, self._each, summed
            )
        return self._calls[program](*leading, steps=self._steps)
