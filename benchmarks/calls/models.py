"""The plants and problems that several calls share."""

import jax.numpy as jnp
import numpy as np

import robustune as rt
from robustune import requirements as req
from robustune.policies import PID, Linear

COST, GAIN = rt.costs.Quadratic(1, 0.1), Linear([[20, 5]])
STARTS = np.array([[0.3, 0], [0, 1]])


def swing(t, x, u, g):
    return jnp.array([x[1], g * jnp.sin(x[0]) - 0.1 * x[1] + u[0] + u[1]])


def gravities(count):
    return np.linspace(8, 12, count)


def pendulums(count, dt=0.02):
    plant = rt.Plant(swing, dt=0, nx=2, nu=1, nw=1)
    return [(plant.sampled(dt) if dt else plant).with_params(g) for g in gravities(count)]


def balancing(count, dt=0.02, **changes):
    usual = {"policy": GAIN, "cost": COST, "starts": STARTS, "duration": 5}
    return rt.Problem(plants=pendulums(count, dt), **usual | changes)


def servo(inertia):
    return rt.Plant.linear([[0, 1], [0, -1 / inertia]], [0, 1 / inertia], [1, 0], dt=0).sampled(
        0.01
    )


def servos(count):
    return rt.Problem(
        plants=rt.families.samples(servo, count, inertia=(0.5, 2)),
        policy=PID(1, 0.1, 0, tf=0.02),
        scenarios=rt.Scenario(reference=1),
        duration=8,
        requirements=[req.Overshoot(10), req.SettlingTime(3), req.PhaseMargin(50)],
    )


def dense(states):
    """A and B of a stable, dense plant with a fifth as many inputs."""
    random = np.random.default_rng(0)
    A = 0.98 * np.linalg.qr(random.normal(size=(states, states)))[0]
    return A, random.normal(size=(states, states // 5)) / states


def regulating(states, **changes):
    return rt.Problem(
        plants=rt.Plant.linear(*dense(states), dt=1),
        policy=Linear(np.zeros((states // 5, states))),
        cost=COST,
        starts=np.eye(states),
        **changes,
    )
