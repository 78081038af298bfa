import os
import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from agreement import normal
from models import pendulum, scalar
from numpy.testing import assert_allclose, assert_array_equal
from scipy.linalg import solve_discrete_lyapunov

import robustune as rt


def batch_count(problem):
    return len(problem._route.objective.wiring.batches)


def assert_is_the_sum_of_its_plants(plants, **options):
    together = scalar(0, K=0.2, plants=plants, duration=30, **options)
    alone = [
        scalar(0, K=0.2, plants=[plant], duration=30, **options).evaluate() for plant in plants
    ]
    assert_allclose(together.evaluate()[:1], sum(each.value for each in alone))
    assert_allclose(together.evaluate().gradient, sum(each.gradient for each in alone))
    return together


def closure(f):
    return rt.Plant(f, dt=1, nx=1, nu=1)


def test_separate_closures_share_a_batch():
    def make(a, table):
        return closure(
            lambda t, x, u, params: a * jax.nn.softplus(x) + jnp.interp(u, np.arange(-1, 2), table)
        )

    plants = [make(a, np.array([-a, 0, 1.0])) for a in (0.1, 0.5, 0.7)]
    assert batch_count(assert_is_the_sum_of_its_plants(plants)) == 1


def test_closures_that_differ_only_in_a_derivative_rule_or_inside_a_loop_do_not():
    def with_rule(slope):
        bent = jax.custom_jvp(lambda x: x)
        bent.defjvp(lambda x, dx: (x[0], slope * dx[0]))
        return closure(lambda t, x, u, params: bent(x / 2 + u))

    def with_loop(a):
        return closure(lambda t, x, u, params: jax.lax.fori_loop(0, 2, lambda _, x: a * x + u, x))

    assert_is_the_sum_of_its_plants(
        [with_rule(1.0), with_rule(0.5), with_loop(0.5), with_loop(0.9)]
    )


def test_delays_and_zero_patterns_share_a_batch():
    plants = [rt.Plant.linear(a, 0.2, dt=1).with_delay(d) for a, d in [(0, 1), (0.5, 20), (0.9, 7)]]
    assert batch_count(assert_is_the_sum_of_its_plants(plants)) == 1


def test_each_plant_may_have_its_own_cost():
    costs = [
        rt.costs.Quadratic(2),
        rt.costs.Function(lambda s, c: c * s.x[0] ** 2, 3),
        lambda s: 1.0,
    ]
    problem = scalar(0, plants=[rt.Plant.linear(0.5, 1, dt=1)] * 3, cost=costs, duration=2)
    assert problem.evaluate(order=0).value == 5 * 1.25 + 2


@pytest.mark.parametrize("discount", [1, 0.8])
def test_the_infinite_horizon_matches_the_lyapunov_solution(discount, backend):
    A, B, K, N = 0.3 * normal(3, 3), normal(3, 2), 0.05 * normal(2, 3), 0.1 * normal(3, 2, seed=1)
    P = solve_discrete_lyapunov(
        discount**0.5 * (A - B @ K).T, np.eye(3) + 2 * K.T @ K - N @ K - (N @ K).T
    )
    problem = rt.Problem(
        plants=rt.Plant(lambda t, x, u, params: A @ x + B @ u, dt=1, nx=3, nu=2),
        policy=rt.policies.Linear(K),
        cost=rt.costs.Quadratic(1, 2, N),
        starts=np.eye(3),
        discount=discount,
        backend=backend,
    )
    assert_allclose(problem.evaluate(order=0).value, np.trace(P), rtol=1e-13)


def test_an_unstable_loop_is_infinite_even_from_rest():
    assert scalar(1.01, starts=[[0]]).evaluate().value == np.inf
    assert scalar(1.0).evaluate().value == np.inf
    assert_allclose(scalar(1.1, discount=0.5).evaluate().value, 1 / (1 - 0.5 * 1.21))


def test_a_cost_that_begins_late_is_not_missed():
    problem = scalar(0.999, cost=lambda s: jnp.where((s.x[0] < 0.5) & (s.x[0] > 0.4), 1.0, 0.0))
    assert problem.evaluate(order=0).value == np.floor(np.log(0.4) / np.log(0.999)) - 692


def test_auto_falls_back_to_xla_and_says_why():
    plant = closure(lambda t, x, u, params: jnp.linalg.eigvalsh(x[None]) / 2 + u)
    problem = scalar(0, K=0.1, plants=plant, duration=5, backend="auto")
    assert_allclose(problem.evaluate().gradient, scalar(0.5, K=0.1, duration=5).evaluate().gradient)
    assert problem.backend == "xla"
    assert "eigh" in problem.backend_reason
    assert scalar(0.5).backend == "native"
    with pytest.raises(ValueError, match=r"plants\[0\].*eigh.*auto"):
        scalar(0, plants=plant, duration=5, backend="native").evaluate()


def pendulums(starts, steps):
    plant = rt.Plant(pendulum, dt=0, nx=2, nu=1).sampled(0.01)
    return rt.Problem(
        plants=[plant.with_params(p) for p in np.linspace(5, 9, 10)],
        policy=rt.policies.Linear([20, 5]),
        cost=rt.costs.Quadratic(1, 1),
        starts=normal(starts, 2),
        duration=steps * 0.01,
    )


def test_results_do_not_depend_on_the_number_of_threads(monkeypatch):
    problem, results = pendulums(starts=111, steps=200), []
    for threads in "137":
        monkeypatch.setitem(os.environ, "ROBUSTUNE_THREADS", threads)
        results.append(problem.evaluate(order=2))
    for other in results[1:]:
        assert other.value == results[0].value
        assert_array_equal(other.hessian, results[0].hessian)


def test_memory_for_a_gradient_does_not_grow_with_the_trajectories(monkeypatch):
    monkeypatch.setitem(os.environ, "ROBUSTUNE_THREADS", "2")
    problem = pendulums(starts=2000, steps=1000)  # all their states would take 320 MB
    tracemalloc.start()
    problem.evaluate()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 20e6


def test_a_function_is_traced_once_for_all_its_plants_and_its_table_is_kept_once():
    class Motor:
        traces, table = 0, np.linspace(0, 1, 100_000)

        def f(self, t, x, u, params):
            self.traces += 1
            return params * x + u + 0 * jnp.asarray(self.table)[x.astype(int)]

    motor = Motor()
    plants = [
        rt.Plant(motor.f, dt=1, nx=1, nu=1, params=a).with_input_disturbance()
        for a in np.linspace(0, 0.5, 200)
    ]
    tracemalloc.start()
    problem = scalar(0, K=0.2, plants=plants, duration=2)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (motor.traces, batch_count(problem)) == (1, 1)
    assert peak < 20 * motor.table.nbytes
