"""Policies with memory, against Riccati equations and filters written out in NumPy."""

import runpy
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats
from scipy.linalg import solve_discrete_are

import robustune as rt
from robustune.costs import Quadratic
from robustune.policies import Dynamic, KalmanFilter, Linear, Observer, Recurrent, Sum

A, B, C = np.array([[1, 0.2], [-0.1, 1.05]]), np.array([[0], [0.2]]), np.array([[1, 0]])
PLANT = rt.Plant.linear(A, np.hstack([B, np.eye(2)]), C, dt=0.2, nw=2)
NOISE = rt.Noise(process=[0.1, 0.2], measurement=0.3)


def example(name):
    return runpy.run_path(str(Path(__file__).parents[2] / "examples" / f"{name}.py"))


def test_joint_tuning_recovers_lqg():
    W = np.diag([0.1, 0.2])
    P, X = solve_discrete_are(A, B, np.eye(2), 1), solve_discrete_are(A.T, C.T, W, 0.3)
    K, L = B.T @ P @ A / (1 + B.T @ P @ B), X @ C.T / (0.3 + C @ X @ C.T)
    cost = np.trace(P @ W) + np.trace(K.T @ (1 + B.T @ P @ B) @ K @ (X - L @ C @ X))
    problem = rt.Problem(
        plants=PLANT,
        policy=Observer(PLANT, Linear([[0, 1]]), [0.5, 0.5]),
        cost=Quadratic(1, 1),
        noise=NOISE,
    )
    result = rt.tune(problem)
    assert result.converged and result.stable
    assert_allclose(result.cost, cost, rtol=1e-8)
    filtered = problem.but(policy=KalmanFilter(PLANT, Linear(K), process=W, measurement=0.3))
    assert_allclose(filtered.evaluate(order=0).value, cost, rtol=0.03)
    assert_allclose(
        rt.stability(PLANT, filtered.policy).spectral_radius,
        rt.stability(PLANT, Observer(PLANT, Linear(K), L)).spectral_radius,
    )
    # Swapping the two gains' poles costs nothing, until the estimate's own error counts.
    exact = rt.tune(problem.but(cost=Quadratic(1, 1) + rt.costs.Estimation(1)))
    assert_allclose(exact.cost, cost + np.trace(X), rtol=1e-8)
    assert_allclose([exact.policy.gain[:, 0], exact.policy.policy.K[0]], [L[:, 0], K[0]], rtol=1e-5)


def test_tuning_over_several_plants_holds_where_lqg_fails():
    plants, lqg, result = example("doyle")["design"]()
    assert result.converged and result.stable

    def radius(plant, policy):
        m, K = plant.model.matrices(), policy.to_system(plant.dt)
        return abs(
            np.linalg.eigvals(np.block([[m.A - m.B @ K.D @ m.C, -m.B @ K.C], [K.B @ m.C, K.A]]))
        ).max()

    assert radius(plants[0], lqg) < 1 < max(radius(plant, lqg) for plant in plants)
    assert max(radius(plant, result.policy) for plant in plants) < 1


def pendulum(t, x, u, params, xp=jnp):
    return xp.stack([x[0] + 0.1 * x[1], x[1] + 0.1 * (u[0] + u[1] - 3 * xp.sin(x[0]))])


def test_the_extended_kalman_filter_behind_a_delay():
    plant = rt.Plant(
        pendulum, dt=0.1, nx=2, nu=1, nw=1, observe=lambda t, x, w, p: jnp.sin(x[:1])
    ).with_delay(0.2)
    policy = KalmanFilter(
        plant, Linear([[1, 1]]), process=0.5, measurement=0.01, start=[0.2, 1], initial=[0.3, 0]
    )
    run = rt.simulate(
        plant, policy, start=[1, 0], duration=3, noise=rt.Noise(process=0.5, measurement=0.01)
    )
    x, P, line = np.array([0.3, 0]), np.diag([0.2, 1]), [0, 0]
    for k in range(30):
        assert_allclose(run.memory[k, :2], x, atol=1e-12)
        H = np.array([np.cos(x[0]), 0])
        L = P @ H / (H @ P @ H + 0.01)
        x, P = x + L * (run.measured[k, 0] - np.sin(x[0])), P - np.outer(L, H @ P)
        line.append(-x.sum())
        F = np.array([[1, 0.1], [-0.3 * np.cos(x[0]), 1]])
        x, P = pendulum(0, x, [line.pop(0), 0], None, np), F @ P @ F.T + np.diag([0, 0.005])


def test_a_continuous_observer_has_the_poles_of_its_two_gains_and_follows_a_reference():
    plant = rt.Plant.linear([[0, 1], [0, 0]], [0, 1], [1, 0], dt=0)
    found = rt.stability(
        plant, Observer(plant, Linear([[2, 3]]), [7, 12]), scenario=rt.Scenario(reference=5)
    )
    assert_allclose(found.poles, [-1, -2, -3, -4])
    assert_allclose(found.equilibrium, [5, 0], atol=1e-12)


def test_simulated_noise_is_white_normal_and_seeded():
    plant, covariance = (
        rt.Plant.linear(np.zeros((3, 3)), np.eye(3, 4, 1), dt=1, nw=3),
        [[2, 1, 0], [1, 1, 0], [0, 0, 0]],
    )
    runs = [
        rt.simulate(
            plant,
            Linear([[0, 0, 0]]),
            duration=50_000,
            noise=rt.Noise(process=covariance, measurement=3, seed=seed),
            backend=backend,
        )
        for seed, backend in ((0, "native"), (0, "xla"), (1, "native"))
    ]
    assert_allclose(runs[0].measured, runs[1].measured, atol=1e-12)
    w, v = runs[0].x[1:], (runs[0].measured - runs[0].y)[:-1]
    columns = np.hstack([w, v, np.roll(v, 1, axis=0), runs[2].x[1:, :1]])
    expected = np.diag([0, 0, 0, *[3] * 6, 2.0])
    expected[:3, :3] = covariance
    assert_allclose(np.cov(columns.T), expected, atol=0.06)
    assert stats.kstest(v.ravel() / np.sqrt(3), "norm").pvalue > 0.01


def oscillator(t, memory, y, r, params):
    return memory[0], params["fade"] * memory


@pytest.mark.parametrize(
    "wrap",
    [lambda p: p, lambda p: Sum(first=rt.policies.PID(0, 0, 0, tf=0).fixed("params"), second=p)],
)
def test_a_first_memory_that_is_tuned_or_random(wrap):
    policy = Dynamic(oscillator, {"fade": 0.5}, initial=0).fixed("fade").free("initial")
    problem = rt.Problem(
        plants=rt.Plant.linear(1, 1, dt=1),
        policy=wrap(policy),
        cost=Quadratic(1),
        starts=[[1]],
        duration=4,
    )
    reach = np.array([0, 1, 1.5, 1.75])
    result = rt.tune(problem)
    first = -reach.sum() / (reach @ reach)
    assert_allclose(
        rt.simulate(problem.plants[0], result.policy, start=[1], duration=2).u[:, 0],
        [first, first / 2],
    )
    shaken = problem.but(policy=policy, noise=rt.Noise(memory=2, method="moments"))
    assert_allclose(shaken.evaluate(order=0).value, 4 + 2 * reach @ reach)


def test_policies_with_a_first_memory_can_be_scheduled_and_masked_as_they_were_given():
    observer = Observer(PLANT, Linear([[1, 2]]), [0.5, 1], initial=[1, 0]).fixed(gain=[True, False])
    plain, scheduled = (
        rt.Problem(plants=PLANT, policy=policy, cost=Quadratic(1), starts=[[0, 1]], duration=1)
        for policy in (observer, rt.policies.Schedule(observer, [0, 1], output=0))
    )
    assert_allclose(plain.theta, [1, 1, 2])
    assert_allclose(scheduled.evaluate(order=0).value, plain.evaluate(order=0).value)


def test_a_recurrent_network_damps_a_plant_that_no_static_gain_can():
    plant = rt.Plant.linear([[0, 1], [-1, 0]], [0, 1], [1, 0], dt=0).sampled(0.3)
    policy = Recurrent((1, 3, 1)).fixed("b", "c")
    problem = rt.Problem(
        plants=plant, policy=policy, cost=Quadratic(1, 1), starts=np.eye(2) / 10, duration=15
    )
    result = rt.tune(problem, max_iterations=60)
    assert result.stable and result.cost < 1.5 * np.trace(rt.lqr(plant, Quadratic(1, 1)).P) / 100


def test_dual_control_probes_to_learn_the_gain():
    cautious, probing = example("dual_control")["design"]()
    assert abs(probing.policy.params["law"]["probe"]) > 0.1 and probing.cost < 0.8 * cautious.cost


@pytest.mark.parametrize(
    ("policy", "message"),
    [
        (lambda: Dynamic(lambda t, m, y, r, p: y, 1, initial=0), "must return"),
        (lambda: Dynamic(lambda t, m, y, r, p: (y, y), 1, initial=[0, 0]), r"returns \[1, 1\]"),
        (lambda: Observer(PLANT, Linear(1)), "needs shape"),
        (lambda: Observer(PLANT, Linear([[1, 1]]), [1, 2, 3]), r"it needs \(2, 1\)"),
        (lambda: Observer(rt.Plant.linear(A, B, C, dt=1), Linear([[1, 1]])), "model has dt=1"),
        (
            lambda: KalmanFilter(PLANT, Linear([[1, 1]]), process=-1, measurement=1),
            "not a covariance",
        ),
        (lambda: KalmanFilter(PLANT, Linear([[1, 1]]), process=1, measurement=0), "singular"),
        (lambda: Recurrent((2, 3, 1)), "begin with 1"),
    ],
)
def test_bad_policies_are_named(policy, message):
    with pytest.raises(ValueError, match=message):
        rt.simulate(PLANT, policy(), start=[1, 0], duration=1)
