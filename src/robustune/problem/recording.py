"""Signals over time: every sample of them, or their extremes over spans with derivatives."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.flatten_util import ravel_pytree

from robustune.compiler import Call, require_memory
from robustune.plants.models import runge_kutta
from robustune.problem.batch import Batch, Trajectory
from robustune.problem.loop import ClosedLoop
from robustune.problem.scenario import Cases
from robustune.problem.wiring import Wiring

# A call covers this much, so that one program serves every duration.
_STEPS, SPANS = 512, 128


class Extremes(NamedTuple):
    """Shape (plants, cases, spans, channels). The derivatives by θ have one more axis."""

    high: np.ndarray
    low: np.ndarray
    high_p: Any = None
    low_p: Any = None


class Recorder:
    """The channels are the wiring's probes. A continuous loop takes RK4 steps of `h` seconds."""

    def __init__(self, wiring: Wiring, cases: Cases) -> None:
        self.wiring, self.cases = wiring, cases
        self.sizes = [probe.fn.size for probe in wiring.batches[0].example.probes]
        self._calls: dict[Any, tuple[Call, np.ndarray]] = {}

    def samples(self, theta: np.ndarray, steps: int, h: float = 0) -> np.ndarray:
        """Shape (plants, cases, steps + 1, channels)."""
        self.wiring.require_no_events("A plot of responses")
        shape = len(self.wiring.names), self.cases.total, steps + 1, sum(self.sizes)
        purpose = f"A record of {shape[0] * shape[1]:,} × {steps:,} steps"
        require_memory(8.0 * np.prod(shape, dtype=float), purpose, "Shorten the duration.")
        record = np.empty(shape)
        for batch in self.wiring.batches:
            call, states = self._call(batch, _samples, (theta, 0, 0.0), 1)
            for k in range(0, steps + 1, _STEPS):
                states[:, :, 0], new = call(theta, k, h, steps=1)
                record[batch.places, :, k : k + _STEPS] = new[:, :, : steps + 1 - k]
        return record

    def extremes(self, theta: np.ndarray, edges: np.ndarray, h: float = 0) -> Extremes:
        """Over the samples from each edge up to the next, with forward sensitivities (appendix D)."""
        spans, size = len(edges) - 1, len(theta)
        shape = len(self.wiring.names), self.cases.total, spans, sum(self.sizes)
        if (numbers := np.prod(shape, dtype=float) * size) > 1e7:
            require_memory(64 * numbers, "The signals' derivatives", "Tune on fewer plants.")
        found = Extremes(*np.empty((2, *shape)), *np.empty((2, *shape, size)))
        edges = np.append(edges, np.full(SPANS, edges[-1]))
        for batch in self.wiring.batches:
            call, states = self._call(batch, _extremes, (theta, edges[: SPANS + 1], 0.0), size)
            for i in range(0, spans, SPANS):
                own = edges[i : i + SPANS + 1]
                states[:], *new = call(theta, own, h, steps=int(own[-1] - own[0]))
                for whole, part in zip(found, new, strict=True):
                    part = part.reshape(len(part), -1, size, *part.shape[2:])[:, :, :, : spans - i]
                    part = part[:, :, 0] if whole.ndim == 4 else np.moveaxis(part, 2, -1)
                    whole[batch.places, :, i : i + SPANS] = part
        return found

    def _call(
        self, batch: Batch, program: Any, leading: Any, copies: int
    ) -> tuple[Call, np.ndarray]:
        """Each case runs once for each parameter. `states` hands on each run's state and its derivative."""
        if (batch, program) not in self._calls:
            cases, shape = self.cases, (len(batch.places), self.cases.total * copies)
            if cases.total > 1:
                cases = cases.taken(np.repeat(np.arange(cases.total), copies))
            states = np.zeros((*shape, 2, batch.state_count))
            each = states, np.broadcast_to(np.arange(shape[1]) % copies, shape)
            self._calls[batch, program] = batch.bind(program, leading, cases, each), states
        return self._calls[batch, program]


def _resumed(loop: ClosedLoop, k: Array, z: Array) -> Any:
    start, state_of = ravel_pytree(loop.start())
    return state_of(jnp.where(k == 0, start, z))


def _sample(loop: ClosedLoop, k: Array, z: Any, h: Array) -> tuple[Any, Array]:
    """The next state, and the probes' values at this one."""
    loop = replace(loop, now=k * h)
    a = loop.act(k, z)
    if loop.ports.dt:
        s = loop.seen(k, z, a, following := loop.advance(k, z, a))
        return following, loop.probed(s, s.end)
    flat, state_of = ravel_pytree(z)

    def rates(t: Array, flat: Array) -> Array:
        return ravel_pytree(replace(loop, now=t).rates(state_of(flat))[0])[0]

    following = state_of(runge_kutta(rates, loop.now, flat, h))
    s = loop.seen(k, z, a, following)
    return following, loop.probed(s, s.end)


def _samples(own: Trajectory, theta: Array, first: Array, h: Array, each: Any) -> Any:
    loop = own.at(theta)

    def advance(carry: tuple[Array, Any], _: Any) -> Any:
        following, values = _sample(loop, *carry, h)
        return (carry[0] + 1, following), values

    (_, last), rows = lax.scan(advance, (first, _resumed(loop, first, each[0][0])), length=_STEPS)
    return ravel_pytree(last)[0], rows


def _extremes(own: Trajectory, theta: Array, edges: Array, h: Array, each: Any) -> Any:
    def run(theta: Array, z: Array) -> tuple[Array, Array, Array]:
        loop = own.at(theta)
        unseen = jnp.full(sum(probe.fn.size for probe in loop.member.probes), jnp.inf)

        def advance(k: Array, carry: Any) -> Any:
            z, high, low = carry
            z, v = _sample(loop, k, z, h)
            return z, jnp.where((v > high) | (v != v), v, high), jnp.where(v < low, v, low)

        def span(z: Any, ends: tuple[Array, Array]) -> Any:
            z, *extremes = lax.fori_loop(*ends, advance, (z, -unseen, unseen))
            return z, extremes

        last, (high, low) = lax.scan(span, _resumed(loop, edges[0], z), (edges[:-1], edges[1:]))
        return ravel_pytree(last)[0], high, low

    (z, z_p), direction = each
    unit = (jnp.arange(len(theta)) == direction).astype(float)
    (z, *values), (z_p, *slopes) = jax.jvp(run, (theta, z), (unit, z_p))
    return jnp.stack([z, z_p]), *values, *slopes
