"""From one batch of noisy runs to the next parameters: REINFORCE, TRPO and PPO.

The policy is u = π(y) + σ ε. If new parameters move π by σ d, then the input that was tried becomes
exp(ε·d - ½ d·d) times as likely, and the two distributions differ by a KL divergence of ½ d·d.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from robustune.describing import extras
from robustune.problem.wiring import Wiring

_CG_ITERATIONS = 20
_BACKTRACKS = 8


class Experience(NamedTuple):
    """Arrays over runs lead with (steps, runs)."""

    theta: Any  # that ran
    sigma: Any
    measured: Any
    r: Any
    epsilon: Any
    advantages: Any  # weighted, and zero where a step does not count
    shares: Any  # of each step in the mean divergence
    direct: Any  # the gradient through costs that read the policy itself


class Surrogate:
    """The cost and the divergence that a batch predicts for other parameters."""

    def __init__(self, wiring: Wiring, batch: Experience) -> None:
        self.wiring, self.batch = wiring, batch
        self.before = self.inputs(batch.theta)

    def inputs(self, theta: Array) -> Array:
        """In units of σ. A policy with memory is played through what it measured."""
        law, parameters, batch = self.wiring.law, self.wiring.parameters, self.batch
        params = parameters.assembled(parameters.pieces(theta), parameters.frozen)

        def step(memory: Any, seen: Any) -> Any:
            k, y, r = seen
            return law.act(params, k, k * self.wiring.ports.dt, memory, y, r)[::-1]

        def run(y: Array, r: Array) -> Array:
            seen = jnp.arange(len(y)), y, r
            if np.size(law.memory):
                return lax.scan(step, law.first(params), seen)[1]
            return jax.vmap(step, (None, 0))(law.memory, seen)[1]

        return jax.vmap(run, 1, 1)(batch.measured, batch.r) / batch.sigma

    def cost(self, theta: Array, clip: float | None = None) -> Array:
        batch, d = self.batch, self.inputs(theta) - self.before
        ratio = jnp.exp((d * (batch.epsilon - d / 2)).sum(axis=-1))
        terms = ratio * batch.advantages
        if clip is not None:
            terms = jnp.maximum(terms, jnp.clip(ratio, 1 - clip, 1 + clip) * batch.advantages)
        return (terms - batch.advantages).sum() + batch.direct @ (theta - batch.theta)

    def divergence(self, theta: Array) -> Array:
        return self.size(self.inputs(theta) - self.before)

    def size(self, d: Array) -> Array:
        return jnp.vdot(self.batch.shares, (d**2).sum(axis=-1)) / 2

    def stride(self, direction: Array, divergence: float) -> Array:
        """How far to go in this direction for this divergence, to first order."""
        size = self.size(jax.jvp(self.inputs, (self.batch.theta,), (direction,))[1])
        return jnp.where(size > 0, jnp.sqrt(divergence / size), 0.0)

    def within(self, theta: Array) -> Array:
        return jnp.clip(theta, self.wiring.parameters.low, self.wiring.parameters.high)

    def free(self, gradient: Array) -> Array:
        theta, parameters = self.batch.theta, self.wiring.parameters
        return ~jnp.where(gradient > 0, theta <= parameters.low, theta >= parameters.high)


class Update:
    """Each step changes the policy by a mean KL divergence of about `divergence`."""

    def __init__(self, divergence: float) -> None:
        self.divergence = divergence

    def first(self, theta: np.ndarray) -> Any:
        """What it remembers between batches."""

    def __call__(self, model: Surrogate, state: Any) -> tuple[Array, Any]:
        raise NotImplementedError


class Natural(Update):
    """TRPO: Δθ = -√(2δ / g'F⁻¹g) F⁻¹g, halved until the batch predicts a gain within the region."""

    def __call__(self, model: Surrogate, state: Any) -> tuple[Array, Any]:
        theta = model.batch.theta
        gradient = jax.grad(model.cost)(theta)
        free = model.free(gradient)
        _, moved = jax.linearize(lambda theta: model.inputs(theta), theta)
        fisher = jax.grad(lambda v: model.size(moved(v * free)))
        gradient = _unit(gradient * free)
        damping = 1e-5 * gradient @ fisher(gradient) + 1e-300
        direction, _ = jax.scipy.sparse.linalg.cg(
            lambda v: fisher(v) + damping * v, gradient, maxiter=_CG_ITERATIONS, tol=1e-4
        )
        step = -model.stride(direction, self.divergence) * direction

        def too_far(share: Array) -> Array:
            trial = model.within(theta + share * step)
            good = (model.cost(trial) < 0) & (model.divergence(trial) < 1.5 * self.divergence)
            return ~good & (share > 0)

        share = lax.while_loop(too_far, lambda x: x / 2 * (x > 0.5**_BACKTRACKS), jnp.ones(()))
        return jnp.where(share > 0, model.within(theta + share * step), theta), state


class Descent(Update):
    """REINFORCE: one step of Adam. Its rate is whatever keeps to the divergence, so it needs no units."""

    momentum = 0.5

    def __init__(self, divergence: float) -> None:
        super().__init__(divergence)
        self.adam = extras.require("optax", "learning").scale_by_adam(self.momentum, 0.99)

    def first(self, theta: Any) -> Any:
        return self.adam.init(theta)

    def __call__(self, model: Surrogate, state: Any) -> tuple[Array, Any]:
        return self.stepped(model, model.batch.theta, state, self.divergence)

    def stepped(
        self,
        model: Surrogate,
        theta: Array,
        state: Any,
        divergence: float,
        clip: float | None = None,
    ) -> tuple[Array, Any]:
        gradient = jax.grad(model.cost)(theta, clip)
        direction, state = self.adam.update(_unit(gradient * model.free(gradient)), state)
        return model.within(theta - model.stride(direction, divergence) * direction), state


class Proximal(Descent):
    """PPO: several such steps on the clipped surrogate, drawn back if together they go too far."""

    momentum = 0.8

    def __init__(self, divergence: float, epochs: int, clip: float) -> None:
        super().__init__(divergence)
        self.epochs, self.clip = epochs, clip

    def __call__(self, model: Surrogate, state: Any) -> tuple[Array, Any]:
        def epoch(_: Any, carry: tuple[Array, Any]) -> tuple[Array, Any]:
            return self.stepped(model, *carry, self.divergence / self.epochs, self.clip)

        first = model.batch.theta
        last, _ = lax.fori_loop(0, self.epochs, epoch, (first, self.first(first)))
        share = jnp.minimum(jnp.sqrt(self.divergence / model.divergence(last)), 1)
        return first + share * (last - first), state


def _unit(vector: Array) -> Array:
    vector = vector / jnp.maximum(abs(vector).max(), 1e-300)
    return vector / jnp.maximum(jnp.linalg.norm(vector), 1)
