"""The three ways to an expected cost, against closed forms, quadrature and NumPy's own samples."""

import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import robustune as rt
from robustune.costs import Quadratic
from robustune.policies import Linear

METHODS = ["samples", "moments", "sigma-points"]
SCALAR = rt.Plant.linear(0.9, [1, 1], dt=1, nw=1)


@pytest.mark.parametrize("backend", ["native", "xla"])
@pytest.mark.parametrize(
    ("options", "error"),
    [({}, 5e-8), ({"method": "sigma-points"}, 5e-8), ({"samples": 40_000}, 6e-3)],
)
def test_the_scalar_example(options, error, backend):
    problem = rt.Problem(
        plants=SCALAR,
        policy=Linear(0.5),
        cost=Quadratic(0.5, 0.5),
        terminal=Quadratic(0.5),
        noise=rt.Noise(process=1, measurement=1, start=1, **options),
        duration=20,
        backend=backend,
    )
    assert_allclose(problem.evaluate(order=0).value, 21.482072, rtol=error)


def swaying(t, x, u, params, xp=jnp):
    """The disturbance scales the input, and enters squared."""
    force = u[0] * (1 + u[1]) + u[2] + 2 * u[2] ** 2
    return xp.stack([x[0] + 0.1 * x[1], x[1] + 0.1 * (force - params * xp.sin(x[0]))])


COVARIANCE = np.array([[1, 0.6], [0.6, 2]])


def nonlinear(size, backend="auto", **options):
    observe = lambda t, x, w, p: jnp.sin(x) + w[0] * x  # noqa: E731
    plants = [
        rt.Plant(swaying, dt=0.1, nx=2, nu=1, nw=2, params=g, observe=observe) for g in (2, 3)
    ]
    noise = rt.Noise(process=size * COVARIANCE, measurement=[size, 0], start=size, **options)
    return rt.Problem(
        plants=plants,
        policy=Linear([[2, 1]]),
        cost=lambda s: 1 - jnp.cos(s.x[0]) + s.u[0] ** 2 + s.y[1] ** 2,
        terminal=Quadratic([3, 1]),
        starts=[[1, 0]],
        duration=1.5,
        discount=0.95,
        noise=noise if size else None,
        backend=backend,
    )


def by_numpy(size, count=200_000):
    random, total = np.random.default_rng(1), 0

    def drawn(covariance):
        half = random.multivariate_normal([0, 0], size * covariance, count // 2).T
        return np.hstack([half, -half])

    for g in (2, 3):
        x = np.eye(2, 1) + drawn(np.eye(2))
        for k in range(15):
            w = drawn(COVARIANCE)
            y = np.sin(x) + w[0] * x
            u = -np.array([2, 1]) @ (y + drawn(np.diag([1, 0])))
            total += 0.95**k * (1 - np.cos(x[0]) + u**2 + y[1] ** 2).mean()
            x = swaying(0, x, [u, *w], g, np)
        total += 0.95**15 * (3 * x[0] ** 2 + x[1] ** 2).mean()
    return total


def test_each_method_agrees_with_monte_carlo_on_what_the_noise_adds():
    calm = nonlinear(0).evaluate(order=0).value
    added = by_numpy(1e-3) - calm
    for options in ({"samples": 100_000}, {"method": "moments"}, {"method": "sigma-points"}):
        assert_allclose(nonlinear(1e-3, **options).evaluate(order=0).value - calm, added, rtol=0.02)


@pytest.mark.parametrize("method", METHODS)
def test_derivatives_are_exact_on_both_executors(method):
    problem, direction = nonlinear(0.02, "native", method=method), np.array([0.6, -0.8])
    found = problem.evaluate(order=2)
    low, high = (problem.evaluate(problem.theta + h * direction) for h in (-1e-4, 1e-4))
    assert_allclose(found.gradient @ direction, (high.value - low.value) / 2e-4, rtol=1e-6)
    assert_allclose(found.hessian @ direction, (high.gradient - low.gradient) / 2e-4, rtol=1e-5)
    assert_allclose(
        nonlinear(0.02, "xla", method=method).evaluate().gradient, found.gradient, rtol=1e-7
    )


def saturated_average(K, limit=0.2):
    """The stationary law of x' = 0.95 x + clip(-K x) + w, on a grid."""
    x = np.linspace(-12, 12, 801)
    moves = stats.norm.pdf(x[:, None], 0.95 * x + np.clip(-K * x, -limit, limit), 0.5)
    law = np.linalg.matrix_power(moves / moves.sum(axis=0), 2048)[:, 400]
    return law @ (x**2 + (K * x) ** 2)


def test_by_default_noise_through_a_saturation_is_sampled():
    plant = rt.Plant.linear(0.95, [1, 1], dt=1, nw=1).with_saturation((-0.2, 0.2))
    problem = rt.Problem(
        plants=plant, policy=Linear(0.6), cost=Quadratic(1, 1), noise=rt.Noise(process=0.25)
    )
    moments, points = (
        problem.but(noise=rt.Noise(process=0.25, method=m)).evaluate(order=0).value
        for m in METHODS[1:]
    )
    true = saturated_average(0.6)
    assert_allclose(problem.evaluate(order=0).value, true, rtol=0.03)
    assert moments < 0.5 * true and abs(points - true) < abs(moments - true) / 2
    result = rt.tune(problem.but(policy=Linear(-1)))
    assert result.converged and result.stable
    assert saturated_average(result.policy.K.item()) < 1.005 * min(
        map(saturated_average, np.arange(0.1, 0.7, 0.05))
    )
    assert problem.evaluate([-0.1]).value == np.inf


def test_sigma_points_see_past_a_dead_zone_where_moments_are_blind():
    def f(t, x, u, params):
        return 0.9 * x + u[0] - jnp.clip(u[0], -0.1, 0.1) + u[1]

    plant = rt.Plant(f, dt=1, nx=1, nu=1, nw=1)
    slopes = [
        rt.Problem(
            plants=plant,
            policy=Linear(0.5),
            cost=Quadratic(1),
            duration=30,
            noise=rt.Noise(process=1, method=method),
        )
        .evaluate()
        .gradient[0]
        for method in METHODS
    ]
    assert slopes[1] == 0
    assert_allclose(slopes[2], slopes[0], rtol=0.15)


@pytest.mark.parametrize(
    ("method", "error"), [("moments", 1e-7), ("sigma-points", 1e-6), ("samples", 0.03)]
)
def test_tuning_the_average_by_rollouts_finds_what_lyapunov_equations_do(method, error):
    plants = [rt.Plant.linear(a, [1, 1], dt=1, nw=1) for a in (1.1, 1.4)]
    plants[0] = plants[0].with_delay(1)
    exact = rt.Problem(
        plants=plants,
        policy=Linear(0),
        cost=Quadratic(1, 1),
        noise=rt.Noise(process=1, measurement=0.3),
    )
    rolled = exact.but(
        cost=lambda s: s.x @ s.x + s.u @ s.u,
        noise=rt.Noise(process=1, measurement=0.3, method=method),
    )
    found, expected = rt.tune(rolled), rt.tune(exact)
    assert found.converged and found.stable
    assert_allclose(
        [found.cost, found.policy.K.item()], [expected.cost, expected.policy.K.item()], rtol=error
    )
    assert_allclose(
        rt.validate(rolled, Linear(0.2)).costs,
        rt.validate(exact, Linear(0.2)).costs,
        rtol=3 * error,
    )


def test_the_worst_case_is_over_expected_costs_not_over_samples():
    shared = {
        "policy": Linear(0.5),
        "cost": Quadratic(1, 1),
        "duration": 10,
        "noise": rt.Noise(process=1, samples=64),
    }
    problem = rt.Problem(
        plants=[SCALAR, rt.Plant.linear(1.2, [1, 1], dt=1, nw=1)], combine="worst", **shared
    )
    alone = rt.Problem(plants=problem.plants[1], **shared)
    assert_allclose(problem.evaluate().gradient, alone.evaluate().gradient)
    assert_allclose(rt.tune(problem).cost, rt.tune(alone).cost)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"process": -1}, "not a covariance"),
        ({"process": [1, 2]}, "noise.process has shape"),
        ({"memory": 1}, "no memory"),
        ({"process": 1, "method": "ukf"}, "must be one of"),
        ({"process": 1, "method": "moments", "samples": 9}, "leave `samples` out"),
        ({"process": 1, "samples": 10**12}, "GiB"),
    ],
)
def test_bad_noise_is_named(options, message):
    with pytest.raises(ValueError, match=message):
        rt.Problem(
            plants=SCALAR,
            policy=Linear(0),
            cost=Quadratic(1),
            duration=5,
            noise=rt.Noise(**options),
        )
