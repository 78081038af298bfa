"""Dual control: a policy that pushes the plant early, to learn which way its input acts.

x' = x + b u + w, where b is 1 or -1. The error does not matter until step 10, when x must be at 5.
"""

import jax.numpy as jnp

import robustune as rt

SPREAD = 0.1  # the variance of w


def law(t, memory, y, r, params):
    """The memory is the last x and u, and half the log-odds that b is 1."""
    before, pushed, odds = memory
    odds += pushed * (y[0] - before) / SPREAD
    u = jnp.where(t < 9, params["probe"] * (t < 1), params["gain"] * jnp.tanh(odds) * (5 - y[0]))
    return u, [y[0], u, odds]


def design():
    policy = rt.policies.Dynamic(law, {"gain": 0.5, "probe": 0.05}, initial=[0, 0, 0])
    problem = rt.Problem(
        plants=[rt.Plant.linear(1, [b, 1], dt=1, nw=1) for b in (1, -1)],
        policy=policy,
        cost=lambda s: (s.t >= 10) * (s.x[0] - 5) ** 2 + s.u[0] ** 2,
        noise=rt.Noise(process=SPREAD),
        duration=15,
    )
    return rt.tune(problem.but(policy=policy.fixed("probe"))), rt.tune(problem)


if __name__ == "__main__":
    for result in design():
        print(result, end="\n\n")
