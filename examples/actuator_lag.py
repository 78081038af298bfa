"""A mass behind an actuator whose lag is anywhere from 0 to 40 ms.

Tuning begins on the plant with no lag, whose optimal gain is unstable on the real machine. An opponent
picks the lag that hurts most, and tuning repeats with it. The real machine is never shown to either.
"""

import jax.numpy as jnp
import numpy as np

import robustune as rt

DT = 0.001
mass = rt.Plant.linear([[0, 1], [0, 0]], [0, 1], dt=0)


def lagged_mass(t, x, u, params):
    """The next (position [m], speed [m/s], force [N]) of 1 kg, exact for a command u [N] that is held."""
    position, speed, force = x
    lag, gap = params["lag"], force - u[0]
    left = jnp.exp(-DT / lag)
    impulse = lag * (1 - left)
    return jnp.stack(
        [
            position + DT * speed + DT**2 / 2 * u[0] + lag * (DT - impulse) * gap,
            speed + DT * u[0] + impulse * gap,
            u[0] + left * gap,
        ]
    )


lagged = rt.Plant(
    lagged_mass,
    dt=DT,
    nx=3,
    nu=1,
    params={"lag": 0.0},
    observe=lambda t, x, w, params: x[:2],
    nominal=lambda x: x[:2],
    lift=lambda x0: jnp.append(x0, 0.0),
)
problem = rt.Problem(
    plants=mass.sampled(DT),
    policy=rt.policies.Linear([[973, 54]]),
    cost=rt.costs.Quadratic(Q=np.diag([500, 0.5]), R=0.0005),
    starts=[[1, 0]],
)

if __name__ == "__main__":
    result = rt.robustness.tune_over(problem, lagged, lag=(0, 0.04))
    print(result, "\nAdded:", result.added)
    real = mass.with_input_filter(20 * np.pi, 1).sampled(DT)
    print("Before:", rt.stability(real, problem.policy))
    print("After: ", rt.stability(real, result.policy))
