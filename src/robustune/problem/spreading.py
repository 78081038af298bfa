"""A noisy loop as a `System` whose state is a mean and a covariance (§10, §20)."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.flatten_util import ravel_pytree

from robustune.compiler import Loops
from robustune.problem.draws import AT_START, EACH_STEP
from robustune.problem.loop import ClosedLoop
from robustune.sweeps.rollout import step


class Spread(NamedTuple):
    centre: Array  # the mean; or with moments, the state as it would be with no noise
    offset: Array  # with moments, the mean less that
    X: Array


@dataclass(frozen=True)
class _Spreading:
    """Its action is the next spread and the step's expected cost."""

    loop: ClosedLoop
    loops: Loops

    def through(self, fn: Callable[[Array], Array], at: Spread) -> Spread:
        """The spread of fn's result."""
        raise NotImplementedError

    def _state(self, flat: Array) -> Any:
        return ravel_pytree(self.loop.start())[1](flat)

    def _shaken(self, fn: Callable[[ClosedLoop, Array], Any], at: Spread, fields: slice) -> Spread:
        """The same for `fn(loop, z)`, with standard normal numbers for the noise joined to z."""
        roots, n = self.loop.member.noise, len(at.centre)
        more = sum(roots.sizes(fields))

        def joined(xi: Array) -> Array:
            return ravel_pytree(fn(replace(self.loop, shocks=roots.times(xi[n:], fields)), xi[:n]))[
                0
            ]

        X = jnp.pad(at.X, (0, more)) + np.diag(np.arange(n + more) >= n)
        return self.through(
            joined, Spread(jnp.pad(at.centre, (0, more)), jnp.pad(at.offset, (0, more)), X)
        )

    def start(self) -> Spread:
        if not sum(self.loop.member.noise.sizes(AT_START)):
            z = ravel_pytree(self.loop.start())[0]
            return Spread(z, jnp.zeros_like(z), jnp.zeros((len(z), len(z))))
        nothing = Spread(jnp.zeros(0), jnp.zeros(0), jnp.zeros((0, 0)))
        return self._shaken(lambda loop, _: loop.start(), nothing, AT_START)

    def act(self, k: Array, z: Spread) -> tuple[Spread, Array]:
        centre, offset, X = self._shaken(
            lambda loop, z: step(loop, k, self._state(z)), z, EACH_STEP
        )
        return Spread(centre[:-1], offset[:-1], X[:-1, :-1]), centre[-1] + offset[-1]

    def advance(self, k: Array, z: Spread, a: tuple[Spread, Array]) -> Spread:
        return a[0]

    def outputs(self, k: Array, z: Spread, a: tuple[Spread, Array], following: Spread) -> Array:
        return a[1]

    def finish(self, k: Array, z: Spread) -> Array:
        if not self.loop.member.terminal:
            return jnp.zeros(())
        last = self._shaken(lambda loop, z: loop.finish(k, self._state(z)), z, EACH_STEP)
        return last.centre[0] + last.offset[0]

    def x(self, z: Spread) -> Array:
        return self.loop.x(self._state(z.centre))


class Moments(_Spreading):
    """To first order in the covariance: X' = G X G', and offset' = G offset + ½ tr(G_ξξ X)."""

    def through(self, fn: Callable[[Array], Array], at: Spread) -> Spread:
        def slope(xi: Array, direction: Array) -> Array:
            return jax.jvp(fn, (xi,), (direction,))[1]

        def column(pair: tuple[Array, Array]) -> tuple[Array, Array]:
            return jax.jvp(lambda xi: slope(xi, pair[0]), (at.centre,), (pair[1],))

        G_T, bends = self.loops.each(column, (jnp.eye(len(at.X)), at.X))
        return Spread(fn(at.centre), at.offset @ G_T + bends.sum(axis=0) / 2, G_T.T @ (at.X @ G_T))


class SigmaPoints(_Spreading):
    """By Stirling's differences, √3 deviations out along each column of the covariance's root.

    Unlike the unscented weights, these keep the covariance positive in any dimension.
    """

    def through(self, fn: Callable[[Array], Array], at: Spread) -> Spread:
        sizes = at.X.diagonal()  # a root needs a covariance that is not singular
        floor = 1e-10 * sizes + 1e-14 * (at.centre**2 + sizes.mean()) + 1e-100
        steps = math.sqrt(3) * jnp.linalg.cholesky(at.X + jnp.diag(floor)).T
        middle = fn(at.centre)
        up, down = self.loops.each(lambda d: (fn(at.centre + d), fn(at.centre - d)), steps)
        odd, even = up - down, up + down - 2 * middle
        mean = middle + even.sum(axis=0) / 6
        return Spread(mean, jnp.zeros_like(mean), odd.T @ odd / 12 + even.T @ even / 18)


@dataclass(frozen=True)
class Stationary:
    """A linear loop's expected cost of one step, after 2^steps of them. Each of its steps doubles the time.

    Its state is the loop's transition over that time, and the spread that a start at zero has by then.
    """

    loop: ClosedLoop
    loops: Loops

    def start(self) -> tuple[Array, Spread]:
        moments, (flat, state_of) = Moments(self.loop, self.loops), ravel_pytree(self.loop.start())

        def following(loop: ClosedLoop, z: Array) -> Array:
            return ravel_pytree(loop.timeless(state_of(z))[0])[0]

        zero, unit = jnp.zeros(len(flat)), jnp.eye(len(flat))
        A_T = self.loops.each(
            lambda d: jax.jvp(lambda z: following(self.loop, z), (zero,), (d,))[1], unit
        )
        return A_T.T, moments._shaken(following, Spread(zero, zero, 0 * unit), EACH_STEP)

    def act(self, k: Array, z: Any) -> Array:
        return jnp.zeros(1)

    def advance(self, k: Array, z: tuple[Array, Spread], a: Array) -> tuple[Array, Spread]:
        A, (centre, offset, X) = z
        return A @ A, Spread(A @ centre + centre, offset, A @ X @ A.T + X)

    def outputs(self, k: Array, z: Any, a: Array, following: Any) -> Array:
        return jnp.zeros(())

    def finish(self, k: Array, z: tuple[Array, Spread]) -> Array:
        return Moments(self.loop, self.loops).act(jnp.int64(0), z[1])[1]

    def x(self, z: tuple[Array, Spread]) -> Array:
        return Moments(self.loop, self.loops).x(z[1])


SPREADING: dict[str, Any] = {
    "moments": Moments,
    "stationary": Stationary,
    "sigma-points": SigmaPoints,
}
