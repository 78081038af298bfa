"""Inputs on which tuners are known to go wrong."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from models import cartpole, pendulum, riccati, scalar
from numpy.testing import assert_allclose

import robustune as rt
from robustune.compiler import machine

METHODS = ["newton", "quasi-newton", "newton-cg", "gradient-descent"]
ROUTES = pytest.mark.parametrize("backend", ["auto", "native"])  # Lyapunov equations, or rollouts
ALMOST_ONE = jnp.array(1 - 1e-8)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("duration", [2000, None])
@ROUTES
def test_the_first_rollout_overflows(method, duration, backend):
    result = rt.tune(scalar(1.5, backend=backend, duration=duration), method=method)
    assert result.converged
    assert result.stable
    assert_allclose(
        result.policy.K, 1.08679955, atol=1e-5 if method == "gradient-descent" else 1e-8
    )
    assert_allclose(result.cost, 2.63019932, atol=1e-8)


def test_it_overflows_on_xla_too():
    assert_allclose(
        rt.tune(scalar(1.5, duration=2000, backend="xla")).policy.K, 1.08679955, atol=1e-8
    )


@pytest.mark.parametrize("method", METHODS[:3])
@pytest.mark.parametrize("scale", [1e-100, 1e-12, 1e12, 1e100])
@ROUTES
def test_the_scale_of_the_cost_does_not_matter(method, scale, backend):
    result = rt.tune(
        scalar(1.5, backend=backend, cost=rt.costs.Quadratic(scale, scale)), method=method
    )
    assert result.converged
    assert_allclose(result.policy.K, 1.08679955, atol=1e-8)


@ROUTES
def test_the_units_of_the_states_do_not_matter(backend):
    T = np.diag([1e6, 1e-4])
    A, B = np.array([[1.1, 0.1], [0, 0.95]]), np.array([[0], [0.1]])
    problem = rt.Problem(
        backend=backend,
        plants=rt.Plant.linear(T @ A @ np.linalg.inv(T), T @ B, dt=1),
        policy=rt.policies.Linear([0, 0]),
        cost=rt.costs.Quadratic([1e-12, 1e8], 1),
        starts=T,
    )
    assert_allclose(
        rt.tune(problem).policy.K @ T, riccati(A, B, np.eye(2), np.eye(1))[1], rtol=1e-8
    )


@pytest.mark.parametrize("Q", [1, [1, 0]])
@ROUTES
def test_an_unstable_mode_that_no_start_excites(Q, backend):
    plant = rt.Plant.linear(np.diag([0.5, 1.2]), np.eye(2), dt=1)
    policy, cost = rt.policies.Linear(np.zeros((2, 2))), rt.costs.Quadratic(Q, 1)
    result = rt.tune(
        rt.Problem(backend=backend, plants=[plant], policy=policy, cost=cost, starts=[[1, 0]])
    )
    assert result.stable
    assert max(abs(np.linalg.eigvals(np.diag([0.5, 1.2]) - result.policy.K))) < 0.999
    assert "more starts" in result.status


def test_the_lowest_cost_lies_on_the_edge_of_stability():
    # Only the first mode is excited, and its best gain, 0.27, is too low for the second.
    A = np.diag([0.5, 1.6])
    problem = rt.Problem(
        plants=[rt.Plant.linear(A, np.eye(2), dt=1)],
        policy=rt.policies.Function(lambda t, y, r, k: -k * y, 1.0),
        cost=rt.costs.Quadratic(1, 1),
        starts=[[1, 0]],
    )
    result = rt.tune(problem)
    assert result.stable
    assert not result.converged
    assert 0.6001 < result.policy.params < 0.65
    assert "more starts" in result.status


def test_a_constant_made_at_import_keeps_64_bits():
    plant = rt.Plant(lambda t, x, u, params: ALMOST_ONE * x, dt=1, nx=1, nu=1)
    run = rt.simulate(plant, rt.policies.Linear(0), start=[1], duration=1000)
    assert_allclose(run.x[-1], 0.99999000005, rtol=1e-12)


def test_64_bit_mode_turned_off_is_an_error():
    problem = scalar(0.5)
    with jax.enable_x64(False):
        for call in (problem.evaluate, lambda: scalar(0.5), lambda: rt.tune(problem)):
            with pytest.raises(ValueError, match="64-bit"):
                call()


def test_a_parameter_changes_without_compiling():
    plant = rt.Plant(lambda t, x, u, a: a * x + u, dt=1, nx=1, nu=1, params=1)
    assert_allclose(rt.tune(scalar(0, plants=plant)).policy.K, 0.618034, atol=1e-6)
    compiled = machine.load.cache_info().misses
    assert_allclose(rt.tune(scalar(0, plants=plant.with_params(1.5))).policy.K, 1.0868, atol=1e-6)
    assert machine.load.cache_info().misses == compiled


def test_a_changed_global_is_seen_by_new_problems_only(backend):
    a = np.array([1.0])
    plant = rt.Plant(lambda t, x, u, params: a * x + u, dt=1, nx=1, nu=1)
    before = scalar(0, plants=plant, backend=backend, duration=100)
    a[0] = 1.5
    after = scalar(0, plants=plant, backend=backend, duration=100)
    assert_allclose(rt.tune(before).policy.K, 0.618034, atol=1e-6)
    assert_allclose(rt.tune(after).policy.K, 1.0868, atol=1e-6)


def test_a_nan_derivative_at_the_goal_is_an_error(backend):
    plants = [rt.Plant.linear(0.9, 1, dt=1), rt.Plant.linear(0.5, 1, dt=1)]
    problem = scalar(
        0,
        K=0.5,
        plants=plants,
        cost=lambda s: jnp.linalg.norm(s.x) ** 2,
        duration=9,
        backend=backend,
    )
    for call in (problem.evaluate, lambda: rt.tune(problem)):
        with pytest.raises(ValueError, match=r"derivative of the cost .* plants\[1\] at step 1 "):
            call()


def test_a_model_that_is_nan_from_the_start_is_an_error():
    plant = rt.Plant(lambda t, x, u, params: jnp.sqrt(x - 2) + u, dt=1, nx=1, nu=1)
    for duration in (50, None):
        with pytest.raises(ValueError, match=r"value of the plant's f .* plants\[0\] at step 0"):
            rt.tune(scalar(0, plants=plant, duration=duration))


@ROUTES
def test_a_jointly_indefinite_cost(backend):
    # One step of x² + u² + 4xu is least at u = -2x. Over many, the cost has no lower limit.
    cost = rt.costs.Quadratic(1, 1, 2)
    assert_allclose(rt.tune(scalar(0.5, backend=backend, cost=cost, duration=1)).policy.K, 2)
    result = rt.tune(scalar(0.5, backend=backend, cost=cost))
    assert not result.converged
    assert result.stable


def test_newton_leaves_a_saddle():
    policy = rt.policies.Function(lambda t, y, r, p: -p[0] * p[1] * y, [0, 0])
    result = rt.tune(scalar(0.9, policy=policy))
    assert result.converged
    assert_allclose(
        result.policy.params.prod(), riccati(*np.array([0.9, 1, 1, 1]).reshape(4, 1, 1))[1]
    )


@pytest.mark.parametrize("duration", [3000, None])
@ROUTES
def test_no_gain_stabilises_both_plants(duration, backend):
    plants = [rt.Plant.linear(2, b, dt=1) for b in (1, -1)]
    result = rt.tune(scalar(0, backend=backend, plants=plants, duration=duration))
    assert not result.converged
    assert result.stable is False
    assert result.cost == np.inf


@pytest.mark.parametrize(
    ("options", "cause"), [({"discount": 0.1}, "discount"), ({"duration": 2}, "duration")]
)
@ROUTES
def test_an_optimum_that_is_unstable_says_so(options, cause, backend):
    result = rt.tune(scalar(1.5, backend=backend, cost=rt.costs.Quadratic(1, 100), **options))
    assert result.converged
    assert result.stable is False
    assert "plants[0] is unstable" in result.status
    assert cause in result.status


def test_a_limit_cycle_ends_in_a_status():
    def f(t, x, u, params):  # stable at zero, with a stable cycle around it
        turned = jnp.array([[0.8, -0.6], [0.6, 0.8]]) @ x
        return turned * jnp.where(x @ x < 1, 0.5, 2 / jnp.sqrt(x @ x + 1e-9)) + 0 * u

    policy = rt.policies.Linear([0.1, 0])
    problem = scalar(0, plants=rt.Plant(f, dt=1, nx=2, nu=1), policy=policy, starts=[[2, 0]])
    assert problem.evaluate().value == np.inf
    result = rt.tune(problem)
    assert not result.converged
    assert "limit cycle" in result.status


def test_effort_at_rest_names_the_ways_out():
    policy, cost = rt.policies.Linear(0.3, y0=1, u0=0.5), rt.costs.Quadratic(1, 1, goal=1)
    problem = scalar(0.5, policy=policy, cost=cost, starts=[[0]])
    for call in (problem.evaluate, lambda: rt.tune(problem)):
        with pytest.raises(ValueError, match=r"duration.*discount.*u_goal"):
            call()
    held = scalar(
        0.5, policy=policy, cost=rt.costs.Quadratic(1, 1, goal=1, u_goal=0.5), starts=[[0]]
    )
    assert_allclose(rt.tune(held).policy.K, rt.tune(scalar(0.5)).policy.K)


@pytest.mark.parametrize("method", METHODS)
def test_a_plateau_is_not_a_minimum(method):
    plant = rt.Plant.linear(0.9, 1, dt=1).with_saturation((-0.01, 0.01))
    result = rt.tune(
        scalar(0, K=50, plants=plant, cost=rt.costs.Quadratic(1), duration=5), method=method
    )
    assert not result.converged
    assert "does not depend" in result.status


@pytest.mark.parametrize("method", METHODS)
def test_a_run_stuck_on_a_jump_is_not_converged(method):
    cost = rt.costs.Quadratic(1, 1) + (lambda s: jnp.where(s.params["K"][0, 0] > 0.2, 1.0, 0.0))
    result = rt.tune(scalar(0.9, cost=cost, duration=50), method=method)
    assert not result.converged
    assert_allclose(result.policy.K, 0.2, atol=1e-6)


def test_a_minimum_on_a_kink_is_found():
    policy = rt.policies.Function(lambda t, y, r, p: p, [3.0, -1.0])

    def cost(s):  # least along u0 = 2 u1, at (0.8, 0.4)
        return 5 * abs(s.u[0] - 2 * s.u[1]) + (s.u[0] - 1) ** 2 + s.u[1] ** 2

    plant = rt.Plant.linear(0, [[0, 0]], dt=1)
    result = rt.tune(scalar(0, plants=plant, policy=policy, cost=cost, duration=1))
    assert result.converged
    assert_allclose(result.policy.params, [0.8, 0.4], atol=1e-4)


def test_an_exact_fit_converges():
    result = rt.tune(scalar(0.9, cost=lambda s: (s.x_next[0] - 0.3 * s.x[0]) ** 2, duration=20))
    assert result.converged
    assert_allclose(result.policy.K, 0.6)


@pytest.mark.parametrize("duration", [6, None])
def test_saturated_cartpoles_from_no_feedback(duration):
    plant = rt.Plant(cartpole, dt=0, nx=4, nu=1).sampled(0.02).with_saturation((-8, 8))
    plants = [plant.with_params(p) for p in [(0.1, 0.4), (0.2, 0.5), (0.3, 0.6)]]
    problem = rt.Problem(
        plants=plants,
        policy=rt.policies.Linear(np.zeros(4)),
        cost=rt.costs.Quadratic([1, 10, 0.1, 0.1], 0.01),
        starts=[[0.5, 0.3, 0, 0], [-1, 0.1, 0, 0]],
        duration=duration,
    )
    result = rt.tune(problem)
    assert result.converged
    assert result.stable
    rng = np.random.default_rng(0)
    for size in np.repeat([1e-2, 1e-4], 20):
        nearby = result.policy.K.ravel() * (1 + size * rng.normal(size=4))
        assert problem.evaluate(nearby, order=0).value > result.cost * (1 - 1e-8)


def test_a_network_balances_pendulums():
    plant = rt.Plant(pendulum, dt=0, nx=2, nu=1).sampled(0.05)
    shared = {
        "plants": [plant.with_params(8), plant.with_params(12)],
        "cost": rt.costs.Quadratic(1, 0.1),
        "starts": [[0.5, 0], [-0.5, 0], [0.2, 1], [-0.2, -1]],
        "duration": 4,
    }
    linear = rt.tune(rt.Problem(policy=rt.policies.Linear([0, 0]), **shared))
    network = rt.policies.Network((2, 43, 1)).fixed("biases")  # so that it rests upright
    result = rt.tune(rt.Problem(policy=network, **shared), max_iterations=1500)
    assert result.method == "quasi-newton"
    assert result.stable
    assert result.cost < linear.cost


def test_a_plant_that_escapes_before_a_short_horizon_can_help():
    def maglev(t, x, u, params):
        return jnp.array([x[1], 9.81 - 9.81e-4 * (u[0] / x[0]) ** 2])

    plant = rt.Plant(maglev, dt=0, nx=2, nu=1).sampled(0.001)
    results = [
        rt.tune(
            rt.Problem(
                plants=[plant, plant.with_delay(0.002)],
                policy=rt.policies.Linear([0, 0], y0=[0.01, 0], u0=1),
                cost=rt.costs.Quadratic([1e4, 1], 1, goal=[0.01, 0], u_goal=1),
                starts=[[0.011, 0], [0.009, 0]],
                duration=duration,
            )
        )
        for duration in (2, None)
    ]
    assert all(result.converged and result.stable for result in results)
    assert_allclose(results[0].policy.K, results[1].policy.K)


def test_offsets_that_are_already_right_do_not_stall_the_infinite_horizon():
    policy = rt.policies.Linear(0.1, y0=1, u0=0.5).free("u0")
    cost = rt.costs.Quadratic(1, 1, goal=1, u_goal=0.5)
    result = rt.tune(scalar(0.5, policy=policy, cost=cost, starts=[[0]]))
    assert result.converged
    assert_allclose(result.policy.K, rt.tune(scalar(0.5)).policy.K)
    assert result.policy.u0 == 0.5


def test_an_integrator_that_no_gain_can_move_is_named():
    plant = rt.Plant.linear([[1, 0.1], [0, 0.9]], [0, 0.1], [0, 1], dt=1)
    result = rt.tune(scalar(0, plants=plant, cost=rt.costs.Quadratic([0, 1], 1), starts=[[0, 1]]))
    assert result.stable is False
    assert "unit circle" in result.status


@pytest.mark.parametrize("combine", ["sum", "worst"])
def test_a_run_that_lands_on_an_unstable_equilibrium_is_no_minimum(combine):
    plant = rt.Plant(
        lambda t, x, u, p: 0.9 * x + u + 0.5 * jnp.tanh(p * x), dt=1, nx=1, nu=1, params=17.2
    )
    problem = rt.Problem(
        plants=[plant, plant.with_params(-13.5)],
        policy=rt.policies.Linear(1.4),
        cost=rt.costs.Quadratic(1, 1),
        starts=[[1]],
        duration=30,
        combine=combine,
    )
    least = min(problem.evaluate([K], order=0).value for K in np.linspace(0.5, 1.3, 81))
    assert rt.tune(problem).cost <= least
