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
from robustune.problem.continuous.integrator import TICKS
from robustune.problem.continuous.programs import Endings
from robustune.problem.objective import Objective
from robustune.problem.spans import Rule, Span


class Expansion(NamedTuple):
    """Of each span's c + μ F and its gap F - b, by run and span. `s` stands for (a, b)."""

    L_p: np.ndarray  # added over the spans, as is L_pp
    L_pp: np.ndarray
    L_s: np.ndarray
    L_s_all: np.ndarray  # rows for s, and columns for (s, θ)
    gap_all: np.ndarray  # with the same columns


class Mesh:
    """`nodes` have shape (runs, spans, states), and each is where its span ends."""

    def __init__(self, objective: Objective, batch: Batch, edges: np.ndarray, rule: Rule) -> None:
        self.objective, self.batch, self.edges, self.rule = objective, batch, edges, rule
        count, cases, n = len(edges) - 1, objective.cases, batch.state_count
        self.shape = len(batch.places) * cases.total, count, n
        require_memory(
            100.0 * math.prod(self.shape) * (2 * n + objective.size),
            f"Cutting {self.shape[0]:,} runs of {n:,} states into {count:,} spans",
            "Use fewer spans, or tune.",
        )
        self._cases = cases.taken(np.repeat(np.arange(cases.total), count))
        lanes = len(batch.places), cases.total * count
        weights = objective.weights[batch.places].repeat(count, axis=1)
        begin, end, last = (
            np.tile(x, (lanes[0], cases.total))
            for x in (edges[:-1], edges[1:], edges[1:] == edges[-1])
        )
        self._each: Any = Span(1.0 * begin, 1.0 * end, weights, last), *np.zeros((3, *lanes, n))
        self._steps, self._most = int(np.diff(edges).max()), MOST_STEPS
        self._calls: dict[Any, Any] = {}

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
        costs, ends, rows = self._run(self.rule.values, False, theta)
        if integrator:
            endings = Endings.of(rows)
            costs[endings.fault != Fault.DONE] = math.inf
            self._steps = int(endings.steps.max()) + 3
            integrator.note(self.batch, self._cases, endings, self.shape[1])
        return costs.sum(axis=1), ends.reshape(self.shape) - nodes

    def expansion(self, theta: np.ndarray, mu: np.ndarray, curved: bool) -> Expansion:
        """At the nodes that `values` last had. Unless `curved`, only the gradient is filled in."""
        (runs, count, n), p = self.shape, len(theta)
        self._most = 4 * self._steps + 50
        self._each[3][:] = mu.reshape(self._each[3].shape)
        L_pp, L_s_all = np.zeros((p, p)), np.zeros((runs, count, 2 * n, curved * (2 * n + p)))
        gap_all = np.zeros_like(L_s_all[:, :, :n])
        columns = (
            [*range(n * (1 + self.rule.sees_end)), *range(2 * n, 2 * n + p)] if curved else [0]
        )
        for i in columns:
            L_p, by_p, L_s, by_s, by_mu = self._products(theta, i)
            if curved:
                L_s_all[..., i], gap_all[..., i] = (
                    by_s.reshape(runs, count, -1),
                    by_mu.reshape(self.shape),
                )
            if i >= 2 * n:
                L_pp[i - 2 * n] = by_p
        L_s = L_s.reshape(runs, count, -1)
        L_s[..., n:] -= mu
        if curved:
            gap_all[..., n : 2 * n] -= np.eye(n)
        return Expansion(L_p, L_pp, L_s, L_s_all, gap_all)

    def slopes(self, theta: np.ndarray) -> np.ndarray:
        """Of each F by its a, likewise."""
        n = self.shape[2]
        columns = [self._products(theta, i)[-1] for i in range(n)]
        return np.stack(columns, axis=-1).reshape(*self.shape, n)

    def _products(self, theta: np.ndarray, column: int) -> Any:
        along = np.eye(1, 2 * self.shape[2] + len(theta), column)[0]
        return self._run(self.rule.products, (True, True, False, False, False), theta, along)

    def _run(self, program: Any, summed: Any, theta: np.ndarray, *more: Any) -> Any:
        discount, integrator = self.objective.discount, self.objective.wiring.integrator
        course = integrator.course(TICKS, discount) if integrator else np.log([discount])
        leading = theta, course, self._steps, *more
        if program not in self._calls:
            self._calls[program] = self.batch.bind(
                program, leading, self._cases, self._each, summed
            )
        return self._calls[program](*leading, steps=self._steps)
