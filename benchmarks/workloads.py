"""The derivative workloads, each written once for JAX and CasADi.

A model takes a namespace `m` of elementary functions and works on lists of scalars, which both
trace. `vary` holds a row of plant parameters for each trajectory.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np


@dataclass(frozen=True)
class Workload:
    name: str
    model: Callable  # (m, x, u, params) -> dx/dt, or the next state if not `continuous`
    continuous: bool
    dt: float
    steps: int
    vary: np.ndarray
    start: np.ndarray
    Q: np.ndarray  # the diagonal
    R: np.ndarray
    K: np.ndarray | None = None  # u = -K (x - goal)
    layers: tuple[int, ...] = ()  # or a tanh network of these sizes
    goal: np.ndarray | float = 0.0
    matrices: tuple[np.ndarray, np.ndarray] | None = None  # A and B, if the model is linear
    orders: tuple[int, ...] = (1, 2)


def chain(m, x, u, params):
    return [
        x[0] + 1e-3 * x[1],
        x[1] + 1e-3 * (x[2] + u[0]),
        x[2] + 1e-3 * (x[3] + u[1]),
        x[3] + 1e-3 * u[2],
    ]


def cartpole(m, x, u, params):
    """x = (position, angle from upright, their rates), with the force saturating at 20 N."""
    mass, length = params
    force, sin, cos = 20 * m.tanh(u[0] / 20), m.sin(x[1]), m.cos(x[1])
    push = (force + mass * length * x[3] ** 2 * sin) / (1 + mass)
    turn = (9.81 * sin - cos * push) / (length * (4 / 3 - mass * cos**2 / (1 + mass)))
    return [x[2], x[3], push - mass * length * turn * cos / (1 + mass), turn]


def quadrotor(m, x, u, params):
    """x = (position, quaternion, velocity, body rates); u is each rotor's thrust above hover."""
    mass, Jx, Jy, Jz = params
    w, i, j, k = x[3:7]
    p, q, r = x[10:13]
    lift = (9.81 + u[0] + u[1] + u[2] + u[3]) / mass
    return [
        *x[7:10],
        -0.5 * (i * p + j * q + k * r),
        0.5 * (w * p + j * r - k * q),
        0.5 * (w * q + k * p - i * r),
        0.5 * (w * r + i * q - j * p),
        2 * (i * k + w * j) * lift,
        2 * (j * k - w * i) * lift,
        (1 - 2 * (i * i + j * j)) * lift - 9.81,
        (0.2 * (u[1] - u[3]) - (Jz - Jy) * q * r) / Jx,
        (0.2 * (u[2] - u[0]) - (Jx - Jz) * r * p) / Jy,
        (0.02 * (u[0] - u[1] + u[2] - u[3]) - (Jy - Jx) * p * q) / Jz,
    ]


def reactor(m, x, u, params):
    """A stirred tank with an exothermic reaction: (concentration, temperature) less (0.5, 0)."""
    rate, heat = params
    reaction = rate * (0.5 + x[0]) * m.exp(x[1] / (1 + x[1] / 20))
    return [0.5 - x[0] - reaction, heat * (reaction - 0.5) - 1.3 * x[1] + u[0]]


def damped(m, x, u, params):
    """A pendulum that passes through the subnormal numbers within 5,000 steps."""
    return [x[0] + 0.1 * x[1], x[1] + 0.1 * (u[0] - params[0] * m.sin(x[0]))]


def varied(count, *nominal):
    return np.array(nominal) * np.random.default_rng(0).uniform(0.8, 1.2, (count, len(nominal)))


def hover_gain():
    K = np.zeros((4, 13))
    K[:, [2, 9]] = 2.0, 1.0
    K[:, [1, 4, 8, 10]] = np.outer([0, 1, 0, -1], [-0.3, 5.0, -0.3, 0.4])
    K[:, [0, 5, 7, 11]] = np.outer([-1, 0, 1, 0], [0.3, 5.0, 0.3, 0.4])
    K[:, [6, 12]] = np.outer([1, -1, 1, -1], [2.0, 1.0])
    return K + 0.01


CHAIN = Workload(
    "chain", chain, False, 1e-3, 15_000, np.zeros((1, 0)), np.eye(4)[0], np.full(4, 0.5),
    np.full(3, 0.5), K=np.ones((3, 4)),
    matrices=(np.eye(4) + 1e-3 * np.eye(4, k=1), 1e-3 * np.eye(4)[:, 1:]),
)  # fmt: skip
CARTPOLE = Workload(
    "cartpole-256", cartpole, True, 0.01, 500, varied(256, 0.2, 0.5), np.array([0.5, 0.3, 0, 0]),
    np.array([1, 10, 0.1, 0.1]), np.array([0.01]), K=np.array([[-3.0, -45, -5, -11]]),
)  # fmt: skip
QUADROTOR = Workload(
    "quadrotor", quadrotor, True, 0.01, 200, varied(64, 1, 0.01, 0.01, 0.02),
    np.r_[0.5, -0.3, 0.2, 0.99, 0.1, -0.1, np.zeros(7)], np.ones(13), np.full(4, 0.1),
    K=hover_gain(), goal=np.eye(13)[3],
)  # fmt: skip
WORKLOADS = [
    CHAIN,
    replace(CARTPOLE, name="cartpole-1", vary=CARTPOLE.vary[:1]),
    CARTPOLE,
    QUADROTOR,
    Workload(
        "reactor-37", reactor, True, 0.02, 400, varied(37, 1, 4), np.array([0.2, -0.5]),
        np.array([10, 1.0]), np.array([0.1]), K=np.array([[1.0, 4]]),
    ),
    Workload(
        "decay", damped, False, 0.1, 20_000, varied(8, 1), np.array([1.0, 0]), np.ones(2),
        np.ones(1), K=np.array([[8.0, 6]]),
    ),
    replace(QUADROTOR, name="quadrotor-net", K=None, layers=(13, 32, 32, 4), orders=(1,)),
]  # fmt: skip
