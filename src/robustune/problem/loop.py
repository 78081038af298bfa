"""One plant under the policy, from one start: the `System` that sweeps run.

y = observe(z, w);   u, memory' = policy(k, memory, y, r);   z' = plant(z, u, w)
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from robustune.costs.cost import End, Step
from robustune.describing.leaves import pytree, static
from robustune.plants.models import Model
from robustune.policies.policy import Law, Ports
from robustune.problem.draws import AT_START, EACH_STEP, Shocks
from robustune.problem.scenario import Cases
from robustune.sweeps.rollout import step


@pytree
class Probe:
    """A vector to be watched: a function of each `Step`, or of the `End` alone."""

    fn: Any
    terminal: bool = static()

    @property
    def reads_input(self) -> bool:
        """Whether it has no value at the last state."""
        fields = (Step._fields.index(field) for field in ("u", "x_next"))
        return not self.terminal and any(map(self.fn.reads, fields))


@pytree
class Member:
    """What may differ from plant to plant. Each cost is a tuple of terms."""

    model: Model
    cost: tuple[Any, ...] = ()
    terminal: tuple[Any, ...] = ()
    probes: tuple[Probe, ...] = ()
    noise: Any = None  # the roots of its covariances


class Prices(NamedTuple):
    """Adds ½ stiffness excess² to the cost, for each probe's value.

    The limits have a row for each step, and one more for the last state. The run's weight and
    discount are here, since they apply to the cost alone.
    """

    weight: Any
    log_discount: Any
    stiffness: Any
    width: Any
    low: Any
    high: Any

    def added(self, cost: Array, k: Array, values: Array) -> Array:
        low, high = (signal_at(side, k, 0) for side in (self.low, self.high))
        fading = 1.0 if self.log_discount is None else jnp.exp(k * self.log_discount)
        return (
            self.weight * fading * cost
            + 0.5 * self.stiffness @ excess(values, low, high, self.width) ** 2
        )


def excess(v: Any, low: Any, high: Any, width: Any, xp: Any = jnp) -> Any:
    """v less the nearest value within the limits, with each corner rounded over ±width."""

    def ramp(x: Any) -> Any:
        return xp.where(x > width, x, xp.where(x > -width, x + width, 0.0) ** 2 / (4 * width))

    return ramp(v - high) - ramp(low - v)


@dataclass(frozen=True)
class ClosedLoop:
    """Its state is `(plant's, policy's memory)`, and its action `(u, next memory)`."""

    member: Member
    law: Law
    ports: Ports
    params: Any
    case: Cases
    prices: Prices | None = None
    shocks: Shocks | None = None  # in place of the case's own draws
    now: Any = 0.0  # in continuous time, where k means nothing

    def shaken(self, k: Any, fields: slice = EACH_STEP) -> Shocks:
        draw = self.case.draw
        if self.shocks is not None or draw is None or draw.method != "samples":
            return self.shocks or Shocks()
        return draw.shocks(self.member.noise, k, fields)

    def r(self, k: Array) -> Any:
        return signal_at(self.case.r, k, self.ports.ny)

    def w(self, k: Array) -> Any:
        return _plus(signal_at(self.case.w, k, self.member.model.core.nw), self.shaken(k).process)

    def time(self, k: Array) -> Array:
        return k * self.ports.dt if self.ports.dt else jnp.asarray(self.now, float)

    def x(self, z: Any) -> Array:
        return self.member.model.nominal(z[0])

    def y(self, k: Array, z: Any) -> Array:
        return self.member.model.observe(self.time(k), z[0], self.w(k))

    def start(self) -> Any:
        model, x0, shocks = self.member.model, self.case.x0, self.shaken(-1, AT_START)
        x0 = _plus(jnp.zeros(model.core.start_size) if x0 is None else x0, shocks.start)
        return model.lift(x0), _plus(self.law.first(self.params), shocks.memory)

    def measured(self, k: Array, z: Any) -> Array:
        return _plus(self.y(k, z), self.shaken(k).measurement)

    def act(self, k: Array, z: Any) -> Any:
        return self.law.act(self.params, k, self.time(k), z[1], self.measured(k, z), self.r(k))

    def advance(self, k: Array, z: Any, a: Any) -> Any:
        u, memory = a
        return self.member.model.step(k, self.time(k), z[0], u, self.w(k)), memory

    def rates(self, z: Any) -> tuple[Any, Any]:
        """In continuous time: dz/dt, and the action."""
        k: Any = np.int64(0)
        return self.advance(k, z, a := self.act(k, z)), a

    def timeless(self, z: Any) -> tuple[Any, Array]:
        """Step 0 and its cost, with the next state arranged so that step 0 can be taken again."""
        (plant, memory), cost = step(self, jnp.int64(0), z)
        return (self.member.model.realigned(plant), memory), cost

    def outputs(self, k: Array, z: Any, a: Any, following: Any) -> Array:
        s = self.seen(k, z, a, following)
        cost = _total(self.member.cost, s)
        if self.case.draw is not None and self.case.draw.begin is not None:
            cost = jnp.where(k < self.case.draw.begin, 0.0, cost)
        return self.prices.added(cost, k, self.probed(s, None)) if self.prices else cost

    def finish(self, k: Array, z: Any) -> Array:
        cost = _total(self.member.terminal, end := self._end(k, z))
        return self.prices.added(cost, k, self.probed(None, end)) if self.prices else cost

    def seen(self, k: Array, z: Any, a: Any, following: Any) -> Step:
        return Step(u=a[0], x_next=self.x(following), **self._end(k, z)._asdict())

    def probed(self, s: Step | None, end: End | None) -> Array:
        """Every probe's values in one vector, with zeros for those that need what is None."""

        def value(probe: Probe) -> Array:
            seen = end if probe.terminal else s
            if seen is None and end is not None and not probe.reads_input:
                seen = Step(u=jnp.zeros(self.ports.nu), x_next=end.x, **end._asdict())
            return jnp.zeros(probe.fn.size) if seen is None else probe.fn(seen)

        return jnp.concatenate([value(probe) for probe in self.member.probes])

    def _end(self, k: Array, z: Any) -> End:
        return End(
            self.time(k), k, self.x(z), self.y(k, z), self.r(k), self.w(k), z[1], self.params
        )


def signal_at(signal: Any, k: Array, size: int) -> Any:
    if signal is None:
        return np.zeros(size)
    if len(signal) == 1:
        return signal[0]
    return lax.dynamic_index_in_dim(
        signal, k, 0, False, allow_negative_indices=False
    )  # past the end, the last


def _plus(value: Any, shock: Any) -> Any:
    return value if shock is None else value + shock


def _total(terms: tuple[Any, ...], s: Step | End) -> Array:
    values = [term(s) for term in terms]
    return sum(values[1:], values[0]) if values else jnp.zeros(())
