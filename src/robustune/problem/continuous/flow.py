"""A continuous closed loop, with its cost and events, as an `integration.Flow`."""

from __future__ import annotations

import functools
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.flatten_util import ravel_pytree

from robustune.problem.loop import ClosedLoop

BEST, GUARD = "best", "guard"  # how a run may end before its duration
_K: Any = np.int64(0)


class LoopFlow:
    """y holds the loop's state, the cost so far and, for the best end, its total and its time.

    The guards are the plant's events, then the closest approaches of those that are smoothed, then
    the end. A GUARD is the loop's first probe.
    """

    def __init__(self, loop: ClosedLoop, log_discount: Any, until: str | None) -> None:
        self.loop, self.log_discount, self.until = loop, log_discount, until
        self.start, self.state_of = ravel_pytree(loop.start())
        self.size, self.events = len(self.start), loop.member.model.core.events
        self.missable = [i for i, e in enumerate(self.events) if e.smoothing]
        strikes = [not e.smoothing for e in self.events] + [False] * len(self.missable)
        self.strikes = np.array(strikes + [until == GUARD] * bool(until), bool)
        self.ends = (np.arange(len(self.strikes)) == len(strikes)) & (until == GUARD)

    def first(self) -> Array:
        y = jnp.append(self.start, 0.0)
        best = [self._if_ended(jnp.zeros(()), y), 0.0] if self.until == BEST else []
        return jnp.append(y, jnp.array(best))

    def at(self, t: Array, y: Array) -> tuple[Array, Array]:
        loop, z = self._at(t, y)
        rates, a = loop.rates(z)
        running = self._fade(t) * loop.outputs(_K, z, a, z)
        flat = jnp.pad(jnp.append(ravel_pytree(rates)[0], running), (0, len(y) - self.size - 1))

        def fall(fn: Any) -> Array:
            return -jax.jvp(fn, (t, y), (jnp.ones(()), flat))[1]

        guards = [self._called(event.guard, t, y) for event in self.events]
        guards += [
            fall(functools.partial(self._called, self.events[i].guard)) for i in self.missable
        ]
        if self.until == BEST:  # the total stops falling where l + φ_x f + φ_t = 0 (eq. 95)
            guards.append(fall(self._if_ended))
        elif self.until:
            guards.append(loop.member.probes[0].fn(loop.seen(_K, z, a, z))[0])
        return flat, jnp.array(guards, float)

    def jumped(self, t: Array, y: Array, fired: Array) -> Array:
        after = y
        for i in range(len(self.events)):
            after = jnp.where(fired[i], self._effect(i, t, only_if(fired[i], y)), after)
        for j, i in enumerate(self.missable, len(self.events)):
            event, seen = self.events[i], only_if(fired[j], y)
            gap = self._called(event.guard, t, seen)
            change = self._effect(i, t, seen) - y
            if event.changes_phase:  # its rates are blended instead
                change = change.at[: self.size].set(0)
            share = jnp.exp(-abs(gap) / event.smoothing)
            after = jnp.where(fired[j] & (gap > 0), y + share * change, after)
        if self.until != BEST:
            return after
        best = y[-2:]
        for side in (y, after) if self.events else (y,):
            total = self._if_ended(t, side)
            best = jnp.where(fired.any() & (total < best[0]), jnp.stack([total, t]), best)
        return after.at[-2:].set(best)

    def total(self, t: Array, y: Array) -> Array:
        last = jnp.stack([self._if_ended(t, y), t])
        return jnp.where(y[-2] <= last[0], y[-2:], last) if self.until == BEST else last

    def seen(self, t: Array, y: Array) -> Array:
        """The nominal state, the output, the input, the reference and the policy's memory."""
        loop, z = self._at(t, y)
        s = loop.seen(_K, z, loop.act(_K, z), z)
        return jnp.concatenate([s.x, s.y, s.u, s.r, jnp.ravel(jnp.asarray(s.memory))])

    def _at(self, t: Array, y: Array) -> tuple[ClosedLoop, Any]:
        return replace(self.loop, now=t), self.state_of(y[: self.size])

    def _fade(self, t: Array) -> Any:
        return 1.0 if self.log_discount is None else jnp.exp(self.log_discount * t)

    def _if_ended(self, t: Array, y: Array) -> Array:
        loop, z = self._at(t, y)
        return y[self.size] + self._fade(t) * loop.finish(_K, z)

    def _called(self, fn: Any, t: Array, y: Array) -> Array:
        """In place of the plant's `f`, so that it sees the input after any filter or limit."""
        loop, z = self._at(t, y)
        model = loop.member.model
        model = model.with_functions(replace(model.core.functions, f=fn))  # type: ignore[union-attr]
        return jax.tree.leaves(model.step(_K, t, z[0], loop.act(_K, z)[0], loop.w(_K)))[0]

    def _effect(self, i: int, t: Array, y: Array) -> Array:
        event, after = self.events[i], y
        if event.jump:
            after = after.at[: event.jump.size].set(self._called(event.jump, t, y))
        if event.cost:
            after = after.at[self.size].add(self._fade(t) * self._called(event.cost, t, y))
        return after


def only_if(used: Array, y: Any) -> Any:
    """What is not used, such as a jump away from its guard, may be NaN. That must not flow back."""
    return jax.tree.map(lambda x: jnp.where(used, x, jax.lax.stop_gradient(x)), y)
