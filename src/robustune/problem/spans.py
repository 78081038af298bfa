"""One span of a run, from a state of its own: what multiple shooting and collocation join up (§3.1).

A span has a weighted cost c, and a state F at which the next one should begin. Both are functions of
its first state a, of θ and, in collocation, of its last state b. The derivatives are of c + μ F.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.flatten_util import ravel_pytree

from robustune import sweeps
from robustune.integration import Fault, Integrated, Pace, Stepper
from robustune.policies.blocks import taken
from robustune.problem.batch import Trajectory
from robustune.problem.continuous.flow import LoopFlow, only_if
from robustune.problem.continuous.programs import COST
from robustune.problem.programs import goes_forward
from robustune.sweeps import Horizon

_DONE = np.array([0.0, Fault.DONE, -1, 0])


class Span(NamedTuple):
    """In seconds, or in steps if there are any."""

    begin: Any
    end: Any
    weight: Any
    is_last: Any
    first_block: Any  # of the policy's, that it uses
    theta: Any = None  # if the unknowns hold only a change in those blocks


class Unknowns(NamedTuple):
    a: Any
    b: Any
    theta: Any
    mu: Any


@dataclass(frozen=True)
class Values:
    """A program for c, F, and the span's `Endings`. It takes a `Course` and a bound on the steps."""

    rule: Rule

    def __call__(
        self, own: Trajectory, theta: Array, course: Array, steps: Array, each: Any
    ) -> Any:
        span, a, b, mu = each
        return self.rule.values(own, Unknowns(a, b, theta, 0 * mu), span, course, steps)


@dataclass(frozen=True)
class Products:
    """Likewise for the gradient and the Hessian times `along`: by θ, and then by (a, b, μ)."""

    rule: Rule

    def __call__(
        self, own: Trajectory, theta: Array, course: Array, steps: Array, along: Array, each: Any
    ) -> Any:
        span, a, b, mu = each
        along_a, along_b, along_theta = jnp.split(along[None], [len(a), 2 * len(a)], axis=1)
        directions = Unknowns(along_a, along_b, along_theta, jnp.zeros_like(along_a))
        p = Unknowns(a, b, theta, mu)
        if isinstance(self.rule, ByBlocks):
            p, span = p._replace(theta=jnp.zeros(along_theta.size)), span._replace(theta=theta)
        V_p, rows = self.rule.products(own, p, directions, span, course, steps)
        row = Unknowns(*(x[0] for x in rows))
        first, second = (jnp.append(x.a, x.b) for x in (V_p, row))
        return V_p.theta, row.theta, first, second, row.mu


@dataclass(frozen=True)
class Rule:
    """How a span is crossed."""

    sees_end: ClassVar[bool] = False

    def values(self, own: Trajectory, p: Unknowns, span: Span, course: Array, steps: Array) -> Any:
        raise NotImplementedError

    def products(self, own: Trajectory, p: Unknowns, directions: Unknowns, *args: Any) -> Any:
        span, course, steps = args
        given = lambda p: self._system(own, p, span, course), p, Horizon(steps, None), self._weights
        if goes_forward(own.batch, most_parameters=0):
            return sweeps.sensitivity_products(*given, directions)[1:]
        return sweeps.hessian_products(own.loops, *given, directions)[1:]

    _weights: ClassVar[Any] = np.float64(1)

    def _system(self, own: Trajectory, p: Unknowns, span: Span, course: Array) -> Any:
        raise NotImplementedError


class _Steps:
    """The `System` of a discrete span. It stands still past its end, since the last may be short."""

    def __init__(self, own: Trajectory, p: Unknowns, span: Span, course: Array) -> None:
        self.loop = (
            own.at(p.theta) if span.theta is None else own.collection(own.pieces(span.theta))
        )
        self.p, self.span = p, span
        self.log_discount = course[-1] if own.batch.wiring.discounted else None

    def start(self) -> Any:
        start, state_of = ravel_pytree(self.loop.start())
        return state_of(jnp.where(self.span.begin == 0, start, self.p.a))

    def act(self, k: Array, z: Any) -> Any:
        if self.span.theta is None:
            return self.loop.act(self._step(k), z)
        numbers, values, build = self.loop.in_use(self._step(k), z)
        changes = self.p.theta.reshape(-1, values.shape[1])
        changed: Any = build(values + taken(changes, numbers - self.span.first_block))
        return changed.act(self._step(k), z)

    def advance(self, k: Array, z: Any, a: Any) -> Any:
        following = self.loop.advance(self._step(k), z, a)
        return jax.tree.map(lambda new, old: jnp.where(self._within(k), new, old), following, z)

    def outputs(self, k: Array, z: Any, a: Any, following: Any) -> Array:
        cost = self.loop.outputs(self._step(k), z, a, following)
        return jnp.where(self._within(k), self._weight(self._step(k)) * cost, 0.0)

    def finish(self, k: Array, z: Any) -> Array:
        end = self.span.end.astype(int)
        seen = only_if(self.span.is_last, z)
        terminal = jnp.where(
            self.span.is_last, self._weight(end) * self.loop.finish(end, seen), 0.0
        )
        return terminal + self.p.mu @ ravel_pytree(z)[0]

    def _within(self, k: Array) -> Array:
        return self.span.begin + k < self.span.end

    def _step(self, k: Array) -> Array:
        return jnp.minimum(self.span.begin + k, self.span.end - 1).astype(int)

    def _weight(self, k: Array) -> Array:
        fade = 1.0 if self.log_discount is None else jnp.exp(self.log_discount * k)
        return self.span.weight * fade


@dataclass(frozen=True)
class ByStepping(Rule):
    def _system(self, own: Trajectory, p: Unknowns, span: Span, course: Array) -> Any:
        return _Steps(own, p, span, course)

    def values(self, own: Trajectory, p: Unknowns, span: Span, course: Array, steps: Array) -> Any:
        cost, z = sweeps.rollout(_Steps(own, p, span, course), Horizon(steps, None), self._weights)
        return cost, ravel_pytree(z)[0], _DONE


@dataclass(frozen=True)
class ByBlocks(ByStepping):
    """For a policy that goes by the clock: `Products` by the span's own blocks, in place of θ."""


class _Flow(LoopFlow):
    def __init__(self, own: Trajectory, p: Unknowns, span: Span, course: Array) -> None:
        super().__init__(own.at(p.theta), course[-1] if own.batch.wiring.discounted else None, None)
        self.p, self.span = p, span

    def first(self) -> Array:
        return jnp.append(jnp.where(self.span.begin == 0, self.start, self.p.a), 0.0)

    def cost(self, t: Array, y: Array) -> Array:
        last = self.span.is_last
        return self.span.weight * jnp.where(last, self._if_ended(t, only_if(last, y)), y[-1])

    def total(self, t: Array, y: Array) -> Array:
        return jnp.stack([self.cost(t, y) + self.p.mu @ y[:-1], t])


@dataclass(frozen=True)
class ByIntegrating(Rule):
    stepper: Stepper
    _weights = COST

    def _system(self, own: Trajectory, p: Unknowns, span: Span, course: Array) -> Any:
        pace = Pace(span.begin, span.end, *course[1:4])
        return Integrated(_Flow(own, p, span, course), self.stepper, pace)

    def values(self, own: Trajectory, p: Unknowns, span: Span, course: Array, steps: Array) -> Any:
        system = self._system(own, p, span, course)
        totals = system.finish(0, z := system.run(most=steps))
        return totals[0], z.y[:-1], totals[1:]


@dataclass(frozen=True)
class ByHermiteSimpson(Rule):
    """The cubic through both ends must have the right rates in the middle. It is of fourth order."""

    sees_end = True

    def values(self, own: Trajectory, p: Unknowns, span: Span, course: Array, steps: Array) -> Any:
        flow, h = _Flow(own, p, span, course), span.end - span.begin
        a, b = flow.first(), jnp.append(p.b, 0.0)
        f_a, f_b = flow.at(span.begin, a)[0], flow.at(span.end, b)[0]
        f_middle = flow.at(span.begin + h / 2, (a + b) / 2 + h / 8 * (f_a - f_b))[0]
        y = a + h / 6 * (f_a + 4 * f_middle + f_b)
        return flow.cost(span.end, b.at[-1].set(y[-1])), y[:-1], _DONE

    def products(self, own: Trajectory, p: Unknowns, directions: Unknowns, *args: Any) -> Any:
        def lagrangian(p: Unknowns) -> Array:
            cost, end, _ = self.values(own, p, *args)
            return cost + p.mu @ end

        gradient = (jax.jacfwd if "while" in own.batch.primitives else jax.grad)(lagrangian)
        return jax.vmap(lambda d: jax.jvp(gradient, (p,), (d,)), out_axes=(None, 0))(directions)


def lifted(own: Trajectory, theta: Array, x: Array) -> Array:
    """The loop's state for a nominal one."""
    own.case = own.case._replace(x0=x if x.size else None)
    return ravel_pytree(own.at(theta).start())[0]


def nominal(own: Trajectory, theta: Array, z: Array) -> Array:
    loop = own.at(theta)
    return loop.x(ravel_pytree(loop.start())[1](z))


def blocks_in_use(own: Trajectory, theta: Array, k: Array) -> Array:
    """On step k, by a policy that goes by the clock."""
    loop = own.collection(own.pieces(theta))
    return loop.in_use(k, loop.start()).numbers
