"""What does a demonstrator care about? A nonlinear cost, recovered from a pendulum's swing."""

import jax.numpy as jnp
import numpy as np

import robustune as rt

DT, STEPS = 0.05, 60


def pendulum(t, x, u, params):
    """The next x = (angle from hanging [rad], rate [rad/s]) under torque u [N m]."""
    rate = x[1] + DT * (u[0] - 4 * jnp.sin(x[0]))
    return jnp.array([x[0] + DT * rate, rate])


def preference(s, p):
    away = 1 - jnp.cos(s.x[0] - p["goal"])
    return p["away"] * away + p["rate"] * s.x[1] ** 2 + p["torque"] * s.u[0] ** 2


def swing(**params):
    return rt.Problem(
        plants=rt.Plant(pendulum, dt=DT, nx=2, nu=1),
        policy=rt.policies.Sequence(np.zeros((STEPS, 1))),
        cost=rt.costs.Function(preference, params),
        starts=[[0, 0]],
        duration=STEPS * DT,
    )


if __name__ == "__main__":
    demonstrator = swing(away=40, goal=2, rate=1.5, torque=1)
    shown = rt.simulate(
        demonstrator.plants[0], rt.tune(demonstrator).policy, start=[0, 0], duration=STEPS * DT
    )
    torques = shown.u + np.random.default_rng(0).normal(0, 0.05, shown.u.shape)
    guess = swing(away=1, goal=1, rate=1, torque=1)
    fit = rt.learning.fit_cost(guess, shown.x[:-1], actions=torques, times=shown.t[:-1])
    print(fit)
    print("Standard errors:", {name: round(float(error), 3) for name, error in fit.errors.items()})
