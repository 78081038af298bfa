"""`tune` and `validate`. Most peers are a jitted JAX rollout under one of SciPy's optimisers."""

import warnings

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree
from scipy import optimize

import robustune as rt
from calls import Call
from calls.models import COST, GAIN, STARTS, balancing, gravities, pendulums, servos, swing
from robustune.policies import Function, Linear, Observer

LIMIT = rt.constraints.Path(lambda s: s.u, low=-5, high=5)
FIRST = GAIN.K.ravel()


def rollouts(step, law, models, starts, steps):
    """From θ, each run's cost and its inputs."""

    def one(theta, model, x0):
        def advance(x, _):
            u = law(theta, x)
            return step(x, u, model), (x @ x + 0.1 * u @ u, u)

        costs, inputs = jax.lax.scan(advance, x0, length=steps)[1]
        return costs.sum(), inputs

    return lambda theta: jax.vmap(jax.vmap(one, (None, None, 0)), (None, 0, None))(
        theta, models, starts
    )


def pendulum_step(x, u, g, h=0.02):
    u = jnp.append(u, 0.0)
    a = swing(0, x, u, g)
    b = swing(0, x + h / 2 * a, u, g)
    c = swing(0, x + h / 2 * b, u, g)
    return x + h / 6 * (a + 2 * b + 2 * c + swing(0, x + h * c, u, g))


def swinging(count, steps=250, law=lambda K, x: -K[None] @ x):
    return rollouts(pendulum_step, law, gravities(count), STARTS, steps)


def least_sum(runs, theta, iterations=15_000):
    both = jax.jit(jax.value_and_grad(lambda theta: runs(theta)[0].sum()))
    options = {"ftol": 1e-12, "gtol": 1e-9, "maxiter": iterations, "maxcor": 30}
    job = lambda theta: tuple(map(np.asarray, both(theta)))  # noqa: E731
    return optimize.minimize(job, theta, jac=True, method="L-BFGS-B", options=options).fun


def with_slopes(fn, derivative):
    """SLSQP asks for values and slopes apart, so one program gives both and they are remembered."""
    both, latest = jax.jit(derivative(lambda x: (fn(x),) * 2, has_aux=True)), [None, None]

    def at(x):
        if latest[0] != x.tobytes():
            latest[:] = x.tobytes(), [*map(np.asarray, both(x))]
        return latest[1]

    return lambda x: at(x)[1], lambda x: at(x)[0]


def least_worst(values, slopes, theta):
    """On the epigraph: the least t that is above every run's cost."""
    unit, last = values(theta).max(), np.eye(len(theta) + 1)[-1]
    above = {
        "type": "ineq",
        "fun": lambda x: x[-1] - values(x[:-1]) / unit,
        "jac": lambda x: np.insert(-slopes(x[:-1]) / unit, len(theta), 1, axis=1),
    }
    found = optimize.minimize(
        lambda x: (x[-1], last),
        np.append(theta, 1),
        jac=True,
        method="SLSQP",
        constraints=above,
        options={"ftol": 1e-10, "maxiter": 2000},
    )
    return values(found.x[:-1]).max()


def worst_pendulum(count):
    runs = swinging(count)
    return least_worst(*with_slopes(lambda K: runs(K)[0].ravel(), jax.jacfwd), FIRST)


def limited_pendulums(count):
    """Only each run's largest input is constrained, which SLSQP takes far quicker than them all."""
    runs = swinging(count)

    def figures(K):
        costs, inputs = runs(K)
        return jnp.append(costs.sum() / count, 5 - abs(inputs).max(axis=(2, 3)))

    values, slopes = with_slopes(figures, jax.jacfwd)
    within = {"type": "ineq", "fun": lambda K: values(K)[1:], "jac": lambda K: slopes(K)[1:]}
    job = lambda K: (values(K)[0], slopes(K)[0])  # noqa: E731
    options = {"method": "SLSQP", "constraints": within, "options": {"ftol": 1e-12}}
    return count * optimize.minimize(job, FIRST, jac=True, **options).fun


def scattered(states):
    """Five dense plants with three inputs, and four starts."""
    random = np.random.default_rng(0)
    A = 0.95 * np.linalg.qr(random.normal(size=(states, states)))[0]
    A = A + 0.02 * random.normal(size=(5, states, states)) / np.sqrt(states)
    B = random.normal(size=(states, 3)) * random.uniform(0.5, 1.5, (5, 1, 3)) / np.sqrt(states)
    return A, B, random.normal(size=(4, states))


def regulated(states, **changes):
    A, B, starts = scattered(states)
    plants = [rt.Plant.linear(*pair, dt=1) for pair in zip(A, B, strict=True)]
    policy = Linear(np.zeros((3, states)))
    problem = rt.Problem(
        plants=plants, policy=policy, cost=COST, starts=starts, duration=100, **changes
    )
    return rt.tune(problem).cost


def linear_runs(A, B, starts):
    step = lambda x, u, model: model[0] @ x + model[1] @ u  # noqa: E731
    return rollouts(step, lambda K, x: -K.reshape(3, -1) @ x, (A, B), starts, 100)


def worst_linear(states):
    """Each run has its own reverse sweep, which is far quicker than a Jacobian of them all."""

    def one(K, A, B, x0):
        return linear_runs(A[None], B[None], x0[None])(K)[0].sum()

    each = jax.vmap(jax.vmap(jax.value_and_grad(one), (None, None, None, 0)), (None, 0, 0, None))

    def derivative(_, has_aux):
        return lambda K: jax.tree.map(
            lambda x: x.reshape(-1, *x.shape[2:]), each(K, *scattered(states))[::-1]
        )

    return least_worst(*with_slopes(None, derivative), np.zeros(3 * states))


def weights(width):
    random = np.random.default_rng(0)
    sizes = (width, 2), (width, width), (1, width)
    return [random.normal(size=size) / np.sqrt(size[1]) for size in sizes]


def network(W, x):
    return W[2] @ jnp.tanh(W[1] @ jnp.tanh(W[0] @ x)) - GAIN.K @ x


def networked(width):
    policy = Function(lambda t, y, r, W: network(W, y), weights(width))
    return rt.tune(balancing(4, policy=policy), max_iterations=100).cost


def networked_by_hand(width):
    theta, unravel = ravel_pytree(weights(width))
    return least_sum(swinging(4, law=lambda theta, x: network(unravel(theta), x)), theta, 100)


def observed(count):
    policy = Observer(pendulums(1)[0], GAIN, np.eye(2) / 2)
    return balancing(count, policy=policy, noise=rt.Noise(process=1, measurement=1e-3, samples=32))


def tuned(**changes):
    return lambda count: rt.tune(balancing(count, **changes)).cost


def validated_by_control(count):
    import control

    warnings.simplefilter("ignore")
    z, t, figures = control.tf("z"), np.arange(6000) * 0.01, []
    K = control.ss(1 + 0.1 * 0.01 / (z - 1), dt=0.01)
    for plant in servos(count).plants:
        L = K * control.ss(*plant.model.matrices()[:3], 0, 0.01)
        y = control.step_response(control.feedback(L), t).outputs
        settled = t[np.flatnonzero(abs(y - 1) > 0.02)[-1] + 1]
        figures.append([100 * (y.max() - 1), settled, control.margin(L)[1]])
    return np.transpose(figures)


BFGS, SLSQP = "JAX, L-BFGS-B", "JAX, SLSQP"
CALLS = [
    Call("tune: plants", 100, tuned(), lambda n: least_sum(swinging(n), FIRST), BFGS),
    Call(
        "tune: states",
        5,
        regulated,
        lambda n: least_sum(linear_runs(*scattered(n)), np.zeros(3 * n)),
        BFGS,
        lowest=True,
    ),
    Call("tune, 100 steps: network's width", 5, networked, networked_by_hand, BFGS, 1e-3, True),
    Call(
        "tune, for ever: plants",
        10,
        tuned(duration=None),
        lambda n: least_sum(swinging(n, 600), FIRST),
        BFGS,
    ),
    Call("tune, worst case: plants", 10, tuned(combine="worst"), worst_pendulum, SLSQP),
    Call(
        "tune, worst case: states",
        5,
        lambda n: regulated(n, combine="worst"),
        worst_linear,
        SLSQP,
        lowest=True,
    ),
    Call("tune, constraints: plants", 10, tuned(constraints=LIMIT), limited_pendulums, SLSQP),
    Call("tune, requirements: plants", 10, lambda n: rt.tune(servos(n)).met),
    Call(
        "tune, noise and observer: plants",
        3,
        lambda n: rt.tune(observed(n), max_iterations=20).cost,
    ),
    Call(
        "validate: plants",
        10,
        lambda n: rt.validate(servos(n)).values,
        validated_by_control,
        "python-control",
        1e-3,
    ),
]
