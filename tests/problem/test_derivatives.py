"""Gradients and Hessians against autodiff of a whole rollout, written without the library."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from agreement import normal
from jax.flatten_util import ravel_pytree
from models import scalar
from numpy.testing import assert_allclose

import robustune as rt

DT, STEPS, DISCOUNT = 0.1, 25, 0.97
STARTS = normal(3, 3) / 2
WEIGHTS = np.array([[1, 2, 0.5], [0, 1, 1], [3, 1, 1], [1, 1, 2], [0.3, 1, 1]])
A, B, C = 0.4 * normal(3, 3), normal(3, 2), normal(2, 3)


def rates(t, x, u, p):
    return jnp.array(
        [x[1] + u[1] * x[2], u[0] - p * jnp.sin(x[0] + t), jnp.tanh(x[0] * x[1]) - x[2]]
    )


def sensed(t, x, w, p):
    return jnp.array([x[0] + x[2] ** 2, jnp.sin(x[1])])


def lagged(t, z, u, p):
    return jnp.append(z[:3] + DT * rates(t, z[:3], z[3:], 2.0), (z[3:] + u) / 2)


def stage(s):
    penalty = 0.01 * sum((leaf**4).sum() for leaf in jax.tree.leaves(s.params))
    return jnp.cos(s.t) * (s.x @ s.x_next) ** 2 + s.u @ s.u + s.y[0] * s.u[1] + s.k * penalty


def final(s):
    return jnp.exp(s.x[0] * s.y[1]) * (1 + jax.tree.leaves(s.params)[0].sum() ** 2)


def plants():
    base = rt.Plant(rates, dt=0, nx=3, nu=2, params=1.0, observe=sensed).sampled(DT)
    hidden = {"nominal": lambda z: z[:3], "lift": lambda x0: jnp.append(x0, x0[:2])}
    return [
        base,
        rt.Plant(lagged, dt=DT, nx=5, nu=2, observe=lambda t, z, w, p: z[:2], **hidden),
        base.with_params(3.0).with_saturation((-0.3, 0.4)).with_delay(1.0),
        base.with_params(2.0),
        rt.Plant.linear(A, B, C, dt=DT).with_delay(0.1),
    ]


def rk4(t, x, u, p):
    k1 = rates(t, x, u, p)
    k2 = rates(t + DT / 2, x + DT / 2 * k1, u, p)
    k3 = rates(t + DT / 2, x + DT / 2 * k2, u, p)
    return x + DT / 6 * (k1 + 2 * k2 + 2 * k3 + rates(t + DT, x + DT * k3, u, p))


# For each of those plants: its step, output, start and delay.
BY_HAND = [
    (lambda t, x, u: rk4(t, x, u, 1), lambda x: sensed(0, x, 0, 0), lambda x: x, 0),
    (lambda t, z, u: lagged(t, z, u, 0), lambda z: z[:2], lambda x: jnp.append(x, x[:2]), 0),
    (
        lambda t, x, u: rk4(t, x, jnp.clip(u, -0.3, 0.4), 3),
        lambda x: sensed(0, x, 0, 0),
        lambda x: x,
        10,
    ),
    (lambda t, x, u: rk4(t, x, u, 2), lambda x: sensed(0, x, 0, 0), lambda x: x, 0),
    (lambda t, x, u: A @ x + B @ u, lambda x: C @ x, lambda x: x, 1),
]


def by_hand(law, params, which, starts, weights):
    def one(plant, x0):
        advance, observe, lift, delay = plant

        def step(carry, k):
            z, queue = carry
            u = law(k, observe(z), params)
            queue = jnp.vstack([queue, u])
            following = advance(k * DT, z, queue[0])
            s = rt.costs.Step(k * DT, k, z[:3], observe(z), u, 0, 0, following[:3], (), params)
            return (following, queue[1:]), DISCOUNT**k * stage(s)

        (z, _), costs = jax.lax.scan(step, (lift(x0), jnp.zeros((delay, 2))), jnp.arange(STEPS))
        end = rt.costs.Step(0, 0, z[:3], observe(z), 0, 0, 0, 0, (), params)
        return costs.sum() + DISCOUNT**STEPS * final(end)

    return sum(
        w @ jax.vmap(lambda x0, i=i: one(BY_HAND[i], x0))(starts)
        for i, w in zip(which, weights, strict=True)
    )


def bent(t, y, r, p):
    return p["scale"] * jnp.tanh(p["W"] @ y + t * p["b"])


def network(k, y, p):
    return p["weights"][1] @ jnp.tanh(p["weights"][0] @ y + p["biases"][0]) + p["biases"][1]


POLICIES = {
    "linear": (
        rt.policies.Linear(normal(2, 2) / 9, u0=[0.1, 0], y0=[0, 0.2]).free("u0", "y0"),
        lambda k, y, p: p["u0"] - p["K"] @ (y - p["y0"]),
    ),
    "function": (
        rt.policies.Function(bent, {"W": normal(2, 2), "b": [0.1, 0.2], "scale": 0.5}),
        lambda k, y, p: bent(k * DT, y, 0, p),
    ),
    "one gain": (rt.policies.Function(lambda t, y, r, g: -g * y, 0.2), lambda k, y, g: -g * y),
    "network": (rt.policies.Network((2, 18, 2)), network),
    "sequence": (rt.policies.Sequence(normal(STEPS, 2) / 4), lambda k, y, p: p["u"][k]),
}


@pytest.mark.parametrize(
    ("name", "backend", "which", "starts"),
    [
        *[(name, "native", range(5), 3) for name in POLICIES],
        ("function", "xla", [0, 2, 3], 3),
        ("function", "native", [1], 1),
        ("network", "native", [1], 1),
    ],
)
def test_mixed_structures(name, backend, which, starts):
    (policy, law), weights = POLICIES[name], WEIGHTS[which, :starts] + (starts == 1)
    problem = rt.Problem(
        plants=[plants()[i] for i in which],
        policy=policy,
        cost=stage,
        terminal=final,
        starts=STARTS[:starts],
        weights=weights,
        discount=DISCOUNT,
        duration=STEPS * DT,
        backend=backend,
    )
    theta, params_of = ravel_pytree(policy.params)
    assert_allclose(problem.theta, theta)
    theta = np.asarray(theta) + normal(len(theta)) / 50

    def first_order(theta):
        value, gradient = jax.value_and_grad(
            lambda p: by_hand(law, params_of(p), which, STARTS[:starts], weights)
        )(theta)
        return gradient, (value, gradient)

    hessian, (value, gradient) = jax.jit(jax.jacfwd(first_order, has_aux=True))(theta)
    for order in range(3):
        for got, wanted in zip(
            problem.evaluate(theta, order)[: order + 1], (value, gradient, hessian), strict=False
        ):
            assert_allclose(got, wanted, rtol=1e-9, atol=1e-12 * abs(wanted).max())
    assert_allclose(problem.hessian_product(theta, theta), hessian @ theta, rtol=1e-9)


def test_fixed_entries_are_left_out():
    def problem(policy):
        return rt.Problem(plants=plants()[:2], policy=policy, cost=stage, starts=STARTS, duration=1)

    whole, mask = POLICIES["linear"][0], np.array([[False, True], [False, False]])
    full, part = (
        problem(whole).evaluate(order=2),
        problem(whole.fixed(K=mask, u0=True)).evaluate(order=2),
    )
    free = [0, 2, 3, 6, 7]
    assert_allclose(part.gradient, full.gradient[free])
    assert_allclose(part.hessian, full.hessian[np.ix_(free, free)])


def implicit_step(t, x, u, params):
    """Solves v + v³ = x + u by Newton's method."""
    return jax.lax.while_loop(
        lambda v: abs(v + v**3 - x - u)[0] > 1e-15,
        lambda v: v - (v + v**3 - x - u) / (1 + 3 * v**2),
        x,
    )


@jax.custom_vjp
def cube(x):
    return x**3


cube.defvjp(lambda x: (x**3, x), lambda x, g: (3 * x**2 * g,))


@pytest.mark.parametrize("f", [implicit_step, lambda t, x, u, params: x / 2 + u - cube(x) / 9])
@pytest.mark.parametrize("free", [(), ("u0", "y0")])
def test_models_that_differentiate_one_way_only(f, free):
    policy = rt.policies.Linear(0.3).free(*free)
    problem = scalar(
        0, plants=rt.Plant(f, dt=1, nx=1, nu=1), policy=policy, starts=[[1], [0.5]], duration=9
    )
    exact = problem.evaluate(order=2)
    for i, step in enumerate(1e-5 * np.eye(len(problem.theta))):
        up, down = problem.evaluate(problem.theta + step), problem.evaluate(problem.theta - step)
        assert_allclose(exact.gradient[i], (up.value - down.value) / 2e-5, rtol=1e-7)
        assert_allclose(exact.hessian[i], (up.gradient - down.gradient) / 2e-5, rtol=1e-6)
    assert rt.tune(problem).stable


def test_an_overflow_that_the_cost_cannot_see_is_infinite(backend):
    plant = rt.Plant.linear(np.diag([0.5, 3]), [1, 0], [1, 0], dt=1)
    problem = scalar(
        0,
        plants=plant,
        cost=rt.costs.Quadratic([1, 0]),
        starts=[[1, 1]],
        duration=900,
        backend=backend,
    )
    for order in range(3):
        assert problem.evaluate(order=order).value == np.inf
    assert np.isnan(problem.evaluate().gradient).all()


@pytest.mark.parametrize("starts", [1, 3])
def test_sixty_states_under_diagonal_weights_match_the_lyapunov_solution(starts):
    A, B, K = normal(60, 60) / 20, normal(60, 7), normal(7, 60) / 200
    cost, x0 = rt.costs.Quadratic(np.arange(60) % 3, 0.5), normal(starts, 60)
    given = {"plants": rt.Plant.linear(A, B, dt=1), "policy": rt.policies.Linear(K), "cost": cost}
    exact = rt.Problem(**given, starts=x0).evaluate()
    found = rt.Problem(**given, starts=x0, duration=70).evaluate()
    assert_allclose(np.hstack(found[:2]), np.hstack(exact[:2]), rtol=1e-8)
