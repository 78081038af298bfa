"""Describing a problem, and its derivatives. The peer is `jit` of `scan` and `vmap`, written by hand."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

import robustune as rt
from calls import Call
from calls.models import COST, GAIN, STARTS, balancing, dense, gravities, regulating, swing


def total(step, x, steps):
    """With the batch along the last axis, which is JAX's quicker layout here."""

    def costed(x, _):
        following, u = step(x)
        return following, (x**2).sum() + 0.1 * (u**2).sum()

    return jax.lax.scan(costed, x, length=steps)[1].sum()


def pendulums_by_hand(count, steps=250):
    g, h = gravities(count).repeat(len(STARTS)), 0.02

    def step(K, x):
        u = -K @ x
        k1 = swing(0, x, (u[0], 0), g)
        k2 = swing(0, x + h / 2 * k1, (u[0], 0), g)
        k3 = swing(0, x + h / 2 * k2, (u[0], 0), g)
        return x + h / 6 * (k1 + 2 * (k2 + k3) + swing(0, x + h * k3, (u[0], 0), g)), u

    starts = np.tile(STARTS.T, count)
    return jax.jit(jax.grad(lambda K: total(functools.partial(step, K), starts, steps)))


def feedback_by_hand(f, starts, law=lambda K, x: -K @ x):
    def step(params, x):
        return f(x, u := law(params, x)), u

    return jax.jit(jax.grad(lambda p: total(functools.partial(step, p), starts.T, 200)))


def linear_by_hand(states, starts):
    A, B = dense(states)
    return feedback_by_hand(lambda x, u: A @ x + B @ u, np.eye(states)[:starts])


def masses(x, u):
    """A chain with stiffening springs, pushed at every fifth mass."""
    q, v = jnp.split(x, 2)
    stretch = jnp.diff(q, axis=0, prepend=0.0, append=0.0)
    force = jnp.diff(stretch + 0.1 * stretch**3, axis=0).at[::5].add(u)
    v = v + 0.05 * (force - 0.1 * v)
    return jnp.concatenate([q + 0.05 * v, v])


def random(*shape):
    return np.random.default_rng(0).normal(size=shape) / 4


def chain(states):
    plant = rt.Plant(lambda t, x, u, params: masses(x, u), dt=1, nx=states, nu=states // 10)
    policy = rt.policies.Linear(np.zeros((states // 10, states)))
    return rt.Problem(
        plants=plant, policy=policy, cost=COST, starts=random(64, states), duration=200
    )


def network(width):
    return rt.policies.Network((10, width, width, 2))


def network_by_hand(width):
    def law(params, x):
        *hidden, (W, b) = zip(params["weights"], params["biases"], strict=True)
        for weights, biases in hidden:
            x = jnp.tanh(weights @ x + biases[:, None])
        return W @ x + b[:, None]

    A, B = dense(10)
    return feedback_by_hand(lambda x, u: A @ x + B @ u, random(32, 10), law)


def flat(tree):
    return np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(tree)])


def kept(name, size, problem, by_hand, calls=1):
    """Gradients of one problem: the first call describes it, and later ones only evaluate."""
    problem, by_hand = functools.cache(problem), functools.cache(by_hand)

    @functools.cache
    def params(n):
        given = problem(n).policy.params
        return jax.device_put(given.get("K", given))

    def ours(n):
        return [problem(n).evaluate() for _ in range(calls)][-1].gradient

    def peer(n):
        return flat([jax.block_until_ready(by_hand(n)(params(n))) for _ in range(calls)][-1])

    return Call(name, size, ours, peer, "JAX", tolerance=1e-9)


CALLS = [
    Call(
        "A new problem and its gradient: plants",
        1000,
        lambda n: balancing(n).evaluate().gradient,
        lambda n: flat(pendulums_by_hand(n)(GAIN.K)),
        "JAX",
    ),
    kept("Its gradient again: plants", 1000, balancing, pendulums_by_hand),
    kept(
        "1,000 gradients of a tiny problem: steps",
        2,
        lambda n: balancing(1, duration=0.02 * n),
        lambda n: pendulums_by_hand(1, n),
        calls=1000,
    ),
    kept(
        "Gradient, dense plant, one start: states",
        10,
        lambda n: regulating(n, duration=200).but(starts=np.eye(1, n)),
        lambda n: linear_by_hand(n, 1),
    ),
    kept(
        "The same, a start for each: states",
        10,
        lambda n: regulating(n, duration=200),
        lambda n: linear_by_hand(n, n),
    ),
    kept(
        "Gradient, chain of masses: states",
        10,
        chain,
        lambda n: feedback_by_hand(masses, random(64, n)),
    ),
    kept(
        "Gradient, two hidden layers: width",
        25,
        lambda n: regulating(10, duration=200).but(policy=network(n), starts=random(32, 10)),
        network_by_hand,
    ),
]
