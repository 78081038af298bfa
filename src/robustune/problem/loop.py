"""One plant under the policy, from one start: the `System` that sweeps run.

y = observe(z, w);   u, memory' = policy(k, memory, y, r);   z' = plant(z, u, w)
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from robustune.costs.cost import End, Step
from robustune.describing.leaves import pytree
from robustune.plants.models import Model
from robustune.policies.policy import Law, Ports


@pytree
class Member:
    """What may differ from plant to plant. Each cost is a tuple of terms."""

    model: Model
    cost: tuple[Any, ...] = ()
    terminal: tuple[Any, ...] = ()


@dataclass(frozen=True)
class ClosedLoop:
    """Its state is `(plant's, policy's memory)`, and its action `(u, next memory)`."""

    member: Member
    law: Law
    ports: Ports
    params: Any
    x0: Array

    @property
    def w(self) -> Any:
        return np.zeros(self.member.model.core.nw)

    @property
    def r(self) -> Any:
        return np.zeros(self.ports.ny)

    def time(self, k: Array) -> Array:
        return k * self.ports.dt

    def x(self, z: Any) -> Array:
        return self.member.model.nominal(z[0])

    def y(self, k: Array, z: Any) -> Array:
        return self.member.model.observe(self.time(k), z[0], self.w)

    def start(self) -> Any:
        return self.member.model.lift(self.x0), self.law.memory

    def act(self, k: Array, z: Any) -> Any:
        return self.law.act(self.params, k, self.time(k), z[1], self.y(k, z), self.r)

    def advance(self, k: Array, z: Any, a: Any) -> Any:
        u, memory = a
        return self.member.model.step(k, self.time(k), z[0], u, self.w), memory

    def outputs(self, k: Array, z: Any, a: Any, following: Any) -> Array:
        s = Step(u=a[0], x_next=self.x(following), **self._end(k, z)._asdict())
        return _total(self.member.cost, s)

    def finish(self, k: Array, z: Any) -> Array:
        return _total(self.member.terminal, self._end(k, z))

    def _end(self, k: Array, z: Any) -> End:
        return End(self.time(k), k, self.x(z), self.y(k, z), self.r, self.w, z[1], self.params)


def _total(terms: tuple[Any, ...], s: Step | End) -> Array:
    values = [term(s) for term in terms]
    return sum(values[1:], values[0]) if values else jnp.zeros(())
