"""What runs for each trajectory of a continuous problem.

Each program takes the trajectory, θ, a `Course` as one vector, and a number of steps. It ends its
results with the run's `Endings`.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from robustune import sweeps
from robustune.integration import Fault, Integrated, Pace, Stepper
from robustune.problem.batch import Trajectory
from robustune.problem.continuous.flow import LoopFlow
from robustune.problem.programs import goes_forward
from robustune.sweeps import Horizon

COST = np.eye(Integrated.OUTPUTS)[0]


class Course(NamedTuple):
    end: Any
    tolerance: Any
    span: Any
    longest: Any
    log_discount: Any


class Endings(NamedTuple):
    """By plant and case."""

    t: np.ndarray
    fault: np.ndarray
    culprit: np.ndarray
    steps: np.ndarray

    @staticmethod
    def of(rows: np.ndarray) -> Endings:
        return Endings(*rows.transpose(2, 0, 1))


@dataclass(frozen=True)
class Program:
    stepper: Stepper
    until: str | None

    def system(self, own: Trajectory, theta: Array, course: Array) -> Integrated:
        *pace, log_discount = course
        fading = log_discount if own.batch.wiring.discounted else None
        flow = LoopFlow(own.at(theta), fading, self.until)
        return Integrated(flow, self.stepper, Pace(0.0, *pace))


class Totals(Program):
    """As `programs.totals`, and then what is `Hidden` in the loop."""

    def __call__(
        self, own: Trajectory, theta: Array, course: Array, bound: Array, weight: Array
    ) -> Any:
        system: Any = self.system(own, theta, course)
        z = system.run(jnp.where((weight > 0) & (self.until != "best"), bound / weight, jnp.inf))
        totals, flow = system.finish(0, z), system.flow
        cost = cost_of(totals)
        x = flow.loop.x(flow.state_of(z.y[: flow.size]))
        weighted = jnp.where(cost < jnp.inf, weight * cost, jnp.inf)
        return weighted, cost, x, jnp.float64(system.held.hidden), totals[1:]


class Gradient(Program):
    def __call__(
        self, own: Trajectory, theta: Array, course: Array, steps: Array, weight: Array
    ) -> Any:
        args = lambda p: self.system(own, p, course), theta, Horizon(steps, None), weight * COST
        forward = goes_forward(own.batch, most_parameters=0)
        totals, V_p = sweeps.sensitivities(*args) if forward else sweeps.gradient(own.loops, *args)
        return weight * cost_of(totals), V_p, ending_of(totals)


class Products(Program):
    def __call__(
        self, own: Trajectory, theta: Array, course: Array, steps: Array, *rest: Array
    ) -> Any:
        directions, weight = rest
        args = lambda p: self.system(own, p, course), theta, Horizon(steps, None), weight * COST
        if goes_forward(own.batch, most_parameters=0):
            totals, V_p, rows = sweeps.sensitivity_products(*args, directions)
        else:
            totals, V_p, rows = sweeps.hessian_products(own.loops, *args, directions)
        return weight * cost_of(totals), V_p, rows, ending_of(totals)


def ending_of(totals: Array) -> Array:
    """A sweep makes every total infinite if a state has overflowed."""
    return jnp.where(jnp.isfinite(totals[2]), totals[1:], np.array([np.nan, Fault.DIVERGED, -1, 0]))


def cost_of(totals: Array) -> Array:
    return jnp.where(totals[2] == Fault.DONE, totals[0], jnp.inf)


class Samples(Program):
    """The next `ROWS` steps, which stop at each multiple of `every`; resumed from `each`.

    A row holds the time, whether it is such a multiple, the guard that fired or -1, and what is seen.
    """

    ROWS = 256

    def __call__(
        self, own: Trajectory, theta: Array, course: Array, every: Array, each: Array
    ) -> Any:
        system: Any = self.system(own, theta, course)
        start, state_of = jax.flatten_util.ravel_pytree((system.start(), jnp.ones(())))
        if not each.size:
            return start, system.flow.seen(jnp.zeros(()), system.flow.first())

        def advance(carry: Any, _: None) -> Any:
            z, count = carry
            a = system.act(0, z, count * every)
            following, n = system.after(z, a, a.y), system.guards
            fired = jnp.where(a.hit[:n] & (z.modes[:n] > 0), np.arange(n), -1).max(initial=-1)
            seen = [system.flow.seen(following.t, y) for y in (a.y, following.y)]
            return (following, count + a.arrives), (following.t, a.arrives, fired, *seen)

        last, rows = jax.lax.scan(advance, state_of(each), length=self.ROWS)
        return jax.flatten_util.ravel_pytree(last)[0], rows, system.finish(0, last[0])[1:]
