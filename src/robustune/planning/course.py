"""One trajectory, open at its input, and the quadratic model of one of its steps."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.flatten_util import ravel_pytree

from robustune.compiler import Loops
from robustune.planning.lines import Lines
from robustune.problem.loop import ClosedLoop


class Expansion(NamedTuple):
    """Of a step in ξ. Its cost includes the penalties, but not what later steps add."""

    following: Array  # the next state
    F_T: Array  # its derivatives, with a row for each entry of ξ
    gradient: Array
    hessian: Array


class Pull(NamedTuple):
    """How the rest of the problem values a step's results."""

    V_z: Array  # the cost's slope in the next state
    force: Array  # its slope in each watched value
    stiffness: Array  # and its curvature
    exact: Any  # 1 to count the curvature of the dynamics (DDP), 0 or None to leave it out (iLQR)


@dataclass(frozen=True)
class Course:
    """Its state z is one vector, in which a delay line keeps its oldest input first.

    The step's choices c set the input: `steer(k, y, c)`, or c itself if `steer` is None.
    """

    loops: Loops
    loop: ClosedLoop
    lines: Lines
    forward_only: bool  # JAX cannot run a `while_loop` backwards
    weight: Callable[[Array], Any] = lambda k: 1.0  # of step k's cost
    steer: Callable[[Array, Array, Array], Array] | None = None

    def but(self, **changes: Any) -> Self:
        return replace(self, **changes)

    def under(self, **signals: Any) -> Self:
        """With these fields of its case."""
        return self.but(loop=replace(self.loop, case=self.loop.case._replace(**signals)))

    @functools.cached_property
    def _flat_start(self) -> tuple[Array, Callable[[Array], Any]]:
        return ravel_pytree(self.loop.start())

    def start(self) -> Array:
        return self._flat_start[0]

    def lifted(self, x: Array) -> Array:
        return ravel_pytree((self.loop.member.model.lift(x), self.loop.law.memory))[0]

    def state(self, z: Array) -> Any:
        return self._flat_start[1](z)

    def x(self, z: Array) -> Array:
        return self.loop.x(self.state(z))

    def y(self, k: Array, z: Array) -> Array:
        return self.loop.y(k, self.state(z))

    def input(self, k: Array, z: Array, c: Array) -> Array:
        return c if self.steer is None else self.steer(k, self.y(k, z), c)

    def advance(self, k: Array, z: Array, u: Array) -> Array:
        loop = self.loop
        following = loop.member.model.timeless(loop.time(k), self.state(z)[0], u, loop.w(k))
        return ravel_pytree((following, self._memory(u)))[0]

    def _memory(self, u: Array) -> Any:
        """A law may remember the last input, and nothing else."""
        return u if np.size(self.loop.law.memory) else ()

    def cost(self, k: Array, z: Array, u: Array, following: Array) -> Array:
        return self.loop.outputs(k, self.state(z), (u, ()), self.state(following))

    def end_cost(self, k: Array, z: Array) -> Array:
        return self.loop.finish(k, self.state(z))

    def stage(self, k: Array, z: Array, u: Array) -> tuple[Array, Array, Array]:
        """The next state, the weighted cost and the watched values."""
        following = self.advance(k, z, u)
        seen = self.loop.seen(k, self.state(z), (u, ()), self.state(following))
        return following, self.weight(k) * self.cost(k, z, u, following), self._watched(seen, None)

    def end(self, k: Array, z: Array) -> tuple[Array, Array]:
        seen = self.loop.seen(k, self.state(z), (None, ()), self.state(z)).end
        return self.weight(k) * self.end_cost(k, z), self._watched(None, seen)

    def _watched(self, s: Any, end: Any) -> Array:
        return self.loop.probed(s, end) if self.loop.member.probes else jnp.zeros(0)

    def open_expansion(self, k: Array, z: Array, u: Array, pull: Pull) -> Expansion:
        """In ξ = (z, u)."""
        n = len(z)
        return self._expand(lambda xi: self.stage(k, xi[:n], xi[n:]), jnp.append(z, u), pull)

    def expansion(self, k: Array, z: Array, c: Array, pull: Pull) -> Expansion:
        """In ξ = (z's active states, c). Factored through u, so the plant is not differentiated by c."""
        active = self.lines.taken(z)
        n, xi = len(active), jnp.append(active, c)
        following, F_T, gradient, H = self._expand(
            lambda xi: self.stage(k, self.lines.put(z, xi[:n]), xi[n:]),
            jnp.append(active, self.input(k, z, c)),
            pull,
        )
        if self.steer is None:
            return Expansion(following, F_T, gradient, H)
        H_u = 0.0 if pull.exact is None else pull.exact * (gradient[n:] + F_T[n:] @ pull.V_z)

        def steered(xi: Array) -> tuple[Array, Array]:
            u = self.input(k, self.lines.put(z, xi[:n]), xi[n:])
            return jnp.sum(H_u * u), u

        _, (bend, pi_T) = self._derivative(self._gradient(steered), xi)

        def closed(rows: Array) -> Array:
            """From rows for (z, u) to rows for (z, c)."""
            direct = jnp.concatenate([rows[:n], jnp.zeros((len(c), *rows.shape[1:]))])
            return direct + pi_T @ rows[n:]

        return Expansion(following, closed(F_T), closed(gradient), closed(closed(H).T) + bend)

    def end_expansion(self, k: Array, z: Array, pull: Pull) -> Expansion:
        return self._expand(lambda z: (jnp.zeros_like(z), *self.end(k, z)), z, pull)

    def _derivative(self, fn: Callable[[Array], Any], xi: Array) -> tuple[Any, Any]:
        """`fn(xi)`, and its derivatives with a row for each entry of `xi`."""
        value, linear = jax.linearize(fn, xi)
        return value, self.loops.each(linear, np.eye(len(xi)))

    @property
    def jacobian(self) -> Callable[..., Any]:
        """JAX cannot run a `custom_vjp` forwards."""
        return jax.jacfwd if self.forward_only else jax.jacrev

    def _gradient(self, fn: Callable[[Array], tuple[Array, Any]]) -> Callable[[Array], Any]:
        return (jax.jacfwd if self.forward_only else jax.grad)(fn, has_aux=True)

    def _expand(self, stage: Callable[[Array], Any], xi: Array, pull: Pull) -> Expansion:
        def hamiltonian(xi: Array) -> tuple[Array, Any]:
            following, cost, watched = results = stage(xi)
            if pull.exact is not None:
                cost += (pull.exact * pull.V_z) @ following + (pull.exact * pull.force) @ watched
            return cost, results

        (_, (following, _, _)), (H, (F_T, l_xi, C_T)) = self._derivative(
            self._gradient(hamiltonian), xi
        )
        if not len(pull.force):
            return Expansion(following, F_T, l_xi, H)
        return Expansion(following, F_T, l_xi + C_T @ pull.force, H + C_T * pull.stiffness @ C_T.T)
