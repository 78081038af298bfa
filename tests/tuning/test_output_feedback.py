"""Linear-quadratic problems, which go by Lyapunov equations."""

import json

import numpy as np
import pytest
from agreement import normal
from collections_of_plants import FOLDER, needs_data, read
from numpy.testing import assert_allclose
from scipy.linalg import solve_continuous_lyapunov

import robustune as rt
from robustune.costs import Quadratic, Tracking
from robustune.policies import Linear, StateSpace

A = [[0.9, 0.2, 0], [0, 0.8, 0.3], [0.1, 0, 0.7]]
PLANT = rt.Plant.linear(A, np.hstack([np.eye(3)[:, 2:], np.eye(3)]), np.eye(2, 3), dt=1, nw=3)
DYNAMIC = StateSpace([[-0.3, 0.1], [0, -0.2]], normal(2, 2) / 9, normal(1, 2) / 9, [[0.15, 0.25]])


@pytest.mark.parametrize(
    ("options", "K", "cost"),
    [
        ({"starts": np.eye(3)}, [0.15256313, 0.25341285], 6.49927253),
        ({"noise": rt.Noise(start=1)}, [0.15256313, 0.25341285], 6.49927253),
        ({"noise": rt.Noise(process=1, measurement=0.5)}, [0.15026928, 0.23847273], 6.59968616),
    ],
)
def test_reference_example(options, K, cost):
    result = rt.tune(
        rt.Problem(plants=PLANT, policy=Linear([0, 0]), cost=Quadratic(0.5, 0.5), **options)
    )
    assert result.converged
    assert_allclose(result.policy.K, [K], atol=1e-8)
    assert_allclose(result.cost, cost, atol=1e-8)


@pytest.mark.parametrize("policy", [Linear([0.15, 0.25]), DYNAMIC])
@pytest.mark.parametrize("discount", [1, 0.9])
def test_lyapunov_equations_agree_with_rollouts(policy, discount):
    problem = rt.Problem(
        plants=[PLANT, PLANT.with_delay(2).with_input_filter(3, 0.7)],
        policy=policy,
        cost=Quadratic([1, 2, 3], 2, [0.1, 0, 0.2]) + 0.5 * Tracking([1, 4], 1),
        starts=normal(2, 3),
        weights=[[1, 2], [0.5, 3]],
        discount=discount,
    )
    exact, rolled = problem.evaluate(order=2), problem.but(backend="native").evaluate(order=2)
    assert exact.value < np.inf
    for a, b in zip(exact, rolled, strict=True):
        assert_allclose(a, b, rtol=1e-9)
    if policy is DYNAMIC:
        free = np.delete(np.arange(len(problem.theta)), [0, 3])  # A's diagonal
        fewer = problem.but(policy=policy.fixed(A=np.eye(2))).evaluate(order=2)
        wanted = rolled.value, rolled.gradient[free], rolled.hessian[np.ix_(free, free)]
        for a, b in zip(fewer, wanted, strict=True):
            assert_allclose(a, b, rtol=1e-9)


@pytest.mark.parametrize("dt", [0, 1])
def test_derivatives_with_correlated_noise(dt):
    D = np.hstack([np.zeros((2, 1)), normal(2, 2)])
    plant = rt.Plant.linear(
        0.3 * normal(3, 3) - np.eye(3) * (not dt),
        normal(3, 3, seed=1),
        normal(2, 3),
        D,
        dt=dt,
        nw=2,
    )
    policy = StateSpace(DYNAMIC.A, DYNAMIC.B, DYNAMIC.C, DYNAMIC.D / 9 if dt else None)
    noise = rt.Noise(process=[1, 2], measurement=0.3)
    problem = rt.Problem(
        plants=plant, policy=policy, cost=Quadratic(1, 2, [0.1, 0, 0.3]), noise=noise
    )
    exact = problem.evaluate(order=2)
    for i, step in enumerate(1e-6 * np.eye(len(problem.theta))):
        up, down = problem.evaluate(problem.theta + step), problem.evaluate(problem.theta - step)
        assert_allclose(exact.gradient[i], (up.value - down.value) / 2e-6, rtol=1e-5, atol=1e-7)
        assert_allclose(
            exact.hessian[i], (up.gradient - down.gradient) / 2e-6, rtol=1e-5, atol=1e-6
        )


def test_a_continuous_discount_is_per_second():
    problem = rt.Problem(
        plants=rt.Plant.linear(0, 1, dt=0),
        policy=Linear(1),
        cost=Quadratic(1),
        starts=[[1]],
        discount=0.5,
    )
    assert_allclose(problem.evaluate().value, 1 / (2 + np.log(2)))


def test_dynamic_feedback_stabilises_what_no_gain_can():
    plant = rt.Plant.linear([[0, 1], [0, 0]], [0, 1], [1, 0], dt=0)
    static, dynamic = (
        rt.tune(rt.Problem(plants=plant, policy=policy, cost=Quadratic(1, 1), starts=np.eye(2)))
        for policy in (Linear(0), StateSpace(0, 0, 0, 0).bounded(A=(-20, None)))
    )
    assert (static.stable, static.converged, static.cost) == (False, False, np.inf)
    assert "no stabilising gain" in static.status
    assert dynamic.converged
    assert rt.stability(plant, dynamic.policy).stable


def test_a_seed_repeats_exactly():
    problem = rt.Problem(
        plants=PLANT, policy=DYNAMIC, cost=Quadratic(1, 1), noise=rt.Noise(process=1, measurement=1)
    )
    assert rt.tune(problem, seed=3).history == rt.tune(problem, seed=3).history


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"cost": lambda s: s.x @ s.x, "combine": "worst"}, "Give a `duration`"),
        ({"discount": 0.9}, "leave `discount` out"),
        ({"noise": rt.Noise(process=[1, 1])}, r"noise.process has shape \(2,\).*3 disturbances"),
        ({"noise": rt.Noise(process=-1)}, "not a covariance"),
        ({"plants": rt.Plant.linear(np.eye(2), [0, 1], dt=1)}, "give `nw`"),
        (
            {"plants": rt.Plant.linear(np.eye(2), [0, 1], dt=0), "noise": rt.Noise(measurement=1)},
            "infinite cost",
        ),
    ],
)
def test_refusals(options, message):
    usual = {
        "plants": PLANT,
        "policy": Linear([0, 0]),
        "cost": Quadratic(1, 1),
        "noise": rt.Noise(process=1),
    }
    with pytest.raises(ValueError, match=message):
        rt.Problem(**usual | options)


@needs_data
def test_compleib_from_no_feedback():
    baseline, near = json.loads((FOLDER / "compleib-lq-baseline.json").read_text()), 0
    for case in read("compleib/*.json"):
        A, B, C = (np.array(case[name]) for name in "ABC")
        plant, policy = rt.Plant.linear(A, B, C, dt=0), Linear(np.zeros((B.shape[1], len(C))))
        result = rt.tune(
            rt.Problem(plants=plant, policy=policy, cost=Quadratic(1, 1), starts=np.eye(len(A)))
        )
        assert result.stable == (case["name"] != "NN3")
        if result.stable:
            KC = result.policy.K @ C
            assert np.linalg.eigvals(A - B @ KC).real.max() < 0
            P = solve_continuous_lyapunov((A - B @ KC).T, -np.eye(len(A)) - KC.T @ KC)
            assert_allclose(result.cost, np.trace(P), rtol=1e-5)
            near += result.cost <= 1.001 * baseline[case["name"]]
    assert near >= 93


@pytest.mark.parametrize("dt", [0, 0.1])
def test_one_start_leaves_a_second_axis_with_sensible_gains(dt):
    plant = rt.Plant.linear(np.kron(np.eye(2), np.eye(2, k=1)), np.eye(4)[:, [1, 3]], dt=0)
    plant, cost = plant.sampled(dt) if dt else plant, Quadratic(1, 1)
    result = rt.tune(
        rt.Problem(plants=plant, policy=Linear(np.zeros((2, 4))), cost=cost, starts=np.eye(4)[:1])
    )
    assert result.converged
    assert "more starts" in result.status
    assert_allclose(result.policy.K, rt.lqr(plant, cost).K, atol=1e-4)


def large(dt, scale=1.0, inputs=6):
    """24 states in units far apart, with an unstable mode."""
    units = np.geomspace(0.01, 100, 24)
    A = scale * normal(24, 24) / 24**0.5 - 0.8 * np.eye(24)
    plant = rt.Plant.linear(A * units / units[:, None], normal(24, inputs) / units[:, None], dt=0)
    return plant.sampled(dt) if dt else plant, Quadratic(units**2, 1), np.diag(1 / units)


@pytest.mark.parametrize("dt", [0, 0.1])
def test_many_gains_reach_the_regulators_in_few_steps(dt):
    plant, cost, starts = large(dt, scale=1.2)
    result = rt.tune(
        rt.Problem(plants=plant, policy=Linear(np.zeros((6, 24))), cost=cost, starts=starts)
    )
    assert result.converged and result.iterations < 40
    assert_allclose(result.policy.K @ starts, rt.lqr(plant, cost).K @ starts, atol=1e-7)


@pytest.mark.parametrize("dt", [0, 0.1])
@pytest.mark.parametrize("share", [0.1, 0.8])
def test_products_and_hessians_agree_on_many_states_and_a_patterned_gain(dt, share):
    (plant, cost, starts), rng = large(dt, 0.5, 2), np.random.default_rng(0)
    policy = Linear(np.zeros((2, 24))).fixed(K=rng.random((2, 24)) > share)
    problem = rt.Problem(
        plants=[plant, large(dt, 0.6, 2)[0]], policy=policy, cost=cost, starts=starts
    )
    newton, by_products = (rt.tune(problem, method=m, restarts=0) for m in ("newton", "newton-cg"))
    assert newton.converged and by_products.converged
    assert_allclose(by_products.cost, newton.cost, rtol=1e-11)
    theta = problem.but(policy=newton.policy).theta
    step = 1e-5 * theta * rng.normal(size=len(theta))
    change = (problem.evaluate(theta + step).gradient - problem.evaluate(theta - step).gradient) / 2
    for product in (
        problem.evaluate(theta, 2).hessian @ step,
        problem._route.quadratics.product(theta, step),
    ):
        assert_allclose(product * theta, change * theta, atol=1e-6 * abs(change * theta).max())
