"""The paper's optima, recomputed in float64, from its own starting gains."""

import jax.numpy as jnp
import numpy as np
import pytest
from models import CHAIN, MASS, MASS_COST, euler_filtered_mass
from numpy.testing import assert_allclose

import robustune as rt

LQR = rt.policies.Linear([[973, 54]])


@pytest.mark.parametrize(
    ("other", "K", "cost"),
    [
        (MASS.with_delay(0.049), [140.879355, 18.359562], 116818.629623),
        (MASS.with_delay(0.05), [136.012860, 18.033334], 118684.100157),
        (euler_filtered_mass(10 * np.pi, 0.5), [147.753342, 16.450072], 108071.087812),
    ],
)
@pytest.mark.parametrize(("duration", "backend"), [(None, "auto"), (None, "native"), (5, "auto")])
def test_section_1(other, K, cost, duration, backend):
    problem = rt.Problem(
        plants=[MASS, other],
        policy=LQR,
        cost=MASS_COST,
        starts=[[1, 0]],
        duration=duration,
        backend=backend,
    )
    result = rt.tune(problem)
    assert result.converged
    assert result.stable
    assert_allclose(result.policy.K, [K], atol=1e-6)
    assert_allclose(result.cost, cost, rtol=1e-10)
    assert rt.stability(euler_filtered_mass(20 * np.pi, 1), result.policy).stable


def test_section_1_with_an_exactly_sampled_filter():
    mass = rt.Plant.linear([[0, 1], [0, 0]], [0, 1], dt=0).sampled(0.001)
    for plant, tolerance in ((mass, 1e-8), (MASS, 1e-4)):
        plants = [plant, plant.with_input_filter(10 * np.pi, 0.5)]
        result = rt.tune(rt.Problem(plants=plants, policy=LQR, cost=MASS_COST, starts=[[1, 0]]))
        assert_allclose(result.policy.K, [[150.926481, 16.807468]], rtol=3 * tolerance)
        assert_allclose(result.cost, 107307.825149, rtol=tolerance)


def chain(**options):
    policy, cost = rt.policies.Linear(np.ones((3, 4))), rt.costs.Quadratic(0.5, 0.5)
    return rt.Problem(
        **{"plants": [CHAIN], "policy": policy, "cost": cost, "starts": np.eye(4)[:1]} | options
    )


CHAIN_K = [
    [0.961222941, 1.584947257, 0.631233068, 0.113771224],
    [0.271664507, 0.629920746, 1.267350266, 0.506353717],
    [0.018694088, 0.113160269, 0.505200138, 1.319634655],
]


@pytest.mark.parametrize("method", ["newton", "quasi-newton", "newton-cg"])
@pytest.mark.parametrize("backend", ["auto", "native"])
def test_section_4(method, backend):
    result = rt.tune(chain(backend=backend), method=method)
    assert result.converged
    assert_allclose(result.policy.K, CHAIN_K, atol=1e-8)
    assert_allclose(result.cost, 850.029678, atol=1e-6)


def test_section_4_by_plain_gradient_descent_from_every_start():
    result = rt.tune(chain(starts=np.eye(4)), method="gradient-descent")
    assert result.converged
    assert_allclose(result.policy.K, CHAIN_K, atol=1e-5)
    assert_allclose(result.cost, 2938.546022, atol=1e-6)


def test_section_4_values_and_curvature():
    assert_allclose(chain(duration=15).evaluate(order=0).value, 1773.938957, atol=1e-6)
    start = chain().evaluate(order=2)
    assert_allclose(start.value, 1803.827875, atol=1e-6)
    assert_allclose(np.linalg.eigvalsh(start.hessian)[0], -5448.15, atol=0.01)
    at_best = np.linalg.eigvalsh(chain().evaluate(np.ravel(CHAIN_K), order=2).hessian)
    assert_allclose(at_best[[0, -1]], [0.160367, 1371.429465], atol=1e-5)


def test_the_pendulum_from_no_torque():
    def f(t, x, u, params):
        a = (u[0] - 4.905 * jnp.sin(x[0])) / 0.3342
        return x + 0.01 * jnp.array([x[1] + 0.005 * a, a])

    problem = rt.Problem(
        plants=[rt.Plant(f, dt=0.01, nx=2, nu=1)],
        policy=rt.policies.Sequence(np.zeros(500)),
        cost=rt.costs.Quadratic([0.0005, 0], 0.005, goal=[np.pi, 0]),
        starts=[[0, 0]],
        duration=5,
    )
    result = rt.tune(problem)
    assert result.converged
    assert result.stable is None
    assert_allclose(result.cost, 2.452036424, atol=1e-9)
