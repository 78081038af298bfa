"""Riccati equations, regulators and estimators, and tuning by Lyapunov equations.

python-control uses SLICOT if `slycot` is installed, and is then quicker.
"""

import control
import jax.numpy as jnp
import numpy as np
from scipy import linalg
from scipy.optimize import minimize

import robustune as rt
from calls import Call, models

COST, NOISE = rt.costs.Quadratic(1, 1), rt.Noise(process=1, measurement=1)


def matrices(states):
    """A, B and C of an unstable plant with a quarter as many inputs and outputs."""
    random, ports = np.random.default_rng(0), max(states // 4, 1)
    A = 1.2 * random.normal(size=(states, states)) / states**0.5
    return A, random.normal(size=(states, ports)), random.normal(size=(ports, states))


def equation(states):
    A, B, _ = matrices(states)
    return A, B, np.eye(states), np.eye(B.shape[1])


def sensed(states):
    A, B, C = matrices(states)
    return rt.Plant.linear(A, np.hstack([B, np.eye(states)]), C, dt=1, nw=states)


def their_kalman(states):
    A, _, C = matrices(states)
    return control.dlqe(A, np.eye(states), C, np.eye(states), np.eye(len(C)))[0]


def their_lqg(states):
    A, B, C = matrices(states)
    K, L = control.dlqr(*equation(states))[0], their_kalman(states)
    return control.ss(A - B @ K - L @ C, L, K, 0, dt=1).A


def their_recursion(steps):
    (A, B, Q, R), P, gains = equation(4), np.zeros((4, 4)), []
    for _ in range(steps):
        BP = B.T @ P
        gains.append(K := np.linalg.solve(R + BP @ B, BP @ A))
        P = Q + A.T @ P @ (A - B @ K)
    return gains[::-1]


def chain(x, u, xp):
    """Pendulums in a ring, each coupled to the next."""
    angle, rate = x[: len(x) // 2], x[len(x) // 2 :]
    return xp.concatenate([rate, xp.sin(xp.roll(angle, 1) - angle) - xp.sin(angle) + u[0]])


def linearized(states):
    plant = rt.Plant(lambda t, x, u, params: chain(x, u, jnp), dt=0, nx=states, nu=1)
    return rt.linear.linearize(plant, u=0.5).model.matrices().A


def their_linearized(states):
    system = control.nlsys(lambda t, x, u, params: chain(x, u, np), inputs=1, states=states)
    return control.linearize(system, *control.find_eqpt(system, np.zeros(states), 0.5)).A


def by_lbfgs(plants, R, discrete):
    """The least cost of one gain on stable plants, from unit starts, by Lyapunov gradients."""
    shape = plants[0][1].shape[1], len(plants[0][2])
    solve = linalg.solve_discrete_lyapunov
    solve = solve if discrete else lambda A, Q: linalg.solve_continuous_lyapunov(A, -Q)

    def cost(k):
        value, slope = 0, 0
        for A, B, C in plants:
            KC, identity = k.reshape(shape) @ C, np.eye(len(A))
            closed = A - B @ KC
            P = solve(closed.T, identity + R * KC.T @ KC)
            if linalg.lapack.dpotrf(P)[1]:  # then the loop is unstable
                return 2 * first, 0 * k
            value += np.trace(P)
            slope += (
                2 * (R * KC - B.T @ (P @ closed if discrete else P)) @ solve(closed, identity) @ C.T
            )
        return value, slope.ravel()

    first = cost(zero := np.zeros(np.prod(shape)))[0]
    options = {"ftol": 1e-12, "gtol": 0, "maxcor": 30}
    return minimize(cost, zero, jac=True, method="L-BFGS-B", options=options).fun


def structures(states, ports):
    """Four lightly damped structures, each with its frequencies shifted by up to a tenth."""
    random, modes = np.random.default_rng(1), states // 2
    shapes, sensors = random.normal(size=(modes, ports)), random.normal(size=(ports, modes))
    plants = []
    for _ in range(4):
        omega = np.diag(np.geomspace(1, 10, modes) * random.uniform(0.9, 1.1, modes))
        A = np.block([[0 * omega, omega], [-omega, -0.04 * omega]])
        C = np.hstack([0.3 * sensors, shapes.T])
        plants.append((A, np.vstack([0 * shapes, shapes]) / modes**0.5, C / modes**0.5))
    return plants


def output_feedback(plants):
    _, B, C = plants[0]
    problem = rt.Problem(
        plants=[rt.Plant.linear(*plant, dt=0) for plant in plants],
        policy=rt.policies.Linear(np.zeros((B.shape[1], len(C)))),
        cost=COST,
        starts=np.eye(len(B)),
    )
    return rt.tune(problem, restarts=0, progress=False).cost  # one start, as the peer has


CALLS = [
    Call(
        "dare: states",
        4,
        lambda n: rt.linear.dare(*equation(n)).P,
        lambda n: linalg.solve_discrete_are(*equation(n)),
        "SciPy",
    ),
    Call(
        "care: states",
        10,
        lambda n: rt.linear.care(*equation(n)).P,
        lambda n: control.care(*equation(n))[0],
        "python-control",
    ),
    Call(
        "lqr: states",
        10,
        lambda n: rt.lqr(rt.Plant.linear(*matrices(n)[:2], dt=1), COST).K,
        lambda n: control.dlqr(*equation(n))[0],
        "python-control",
    ),
    Call(
        "kalman: states",
        10,
        lambda n: rt.linear.kalman(sensed(n), NOISE).L,
        their_kalman,
        "python-control",
    ),
    Call(
        "lqg: states",
        10,
        lambda n: rt.linear.lqg(sensed(n), COST, NOISE, form="predictor").A,
        their_lqg,
        "python-control",
    ),
    Call(
        "riccati_recursion: steps",
        500,
        lambda steps: rt.linear.riccati_recursion(*equation(4), steps=steps).K,
        their_recursion,
        "NumPy",
    ),
    Call("linearize: states", 10, linearized, their_linearized, "python-control", 1e-5),
    Call("sdp: states", 2, lambda n: rt.linear.sdp(sensed(n), COST, rt.Noise(process=1)).K),
    Call(
        "tune, state feedback: states",
        10,
        lambda n: rt.tune(models.regulating(n), progress=False).cost,
        lambda n: by_lbfgs([(*models.dense(n), np.eye(n))], 0.1, discrete=True),
        "SciPy L-BFGS",
        lowest=True,
    ),
    Call(
        "tune, 16 output gains on 4 plants: states",
        8,
        lambda n: output_feedback(structures(n, 4)),
        lambda n: by_lbfgs(structures(n, 4), 1, discrete=False),
        "SciPy L-BFGS",
        lowest=True,
    ),
]
