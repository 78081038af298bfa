"""Penalties, subspaces, sparsity and rank, against closed forms and SciPy."""

import runpy
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from interruptions import counting_tunings
from models import riccati, scalar
from numpy.testing import assert_allclose
from scipy.linalg import solve_continuous_are, solve_continuous_lyapunov, solve_discrete_lyapunov
from scipy.optimize import minimize

import robustune as rt
from robustune import simplify
from robustune.policies import Linear, LowRank
from robustune.simplify import Eigenvectors, PastSteps
from robustune.tuning.factored import factored

FAST = rt.requirements.PoleDecay(0.5)
METHODS = ["newton", "quasi-newton", "newton-cg"]


def regulator(seed=0, nx=4, nu=3, radius=0.9, **options):
    rng = np.random.default_rng(seed)
    A, B = rng.normal(size=(nx, nx)), rng.normal(size=(nx, nu))
    A *= radius / abs(np.linalg.eigvals(A)).max()
    defaults = {"policy": Linear(0 * B.T), "cost": rt.costs.Quadratic(1, 1), "starts": np.eye(nx)}
    return A, B, rt.Problem(plants=rt.Plant.linear(A, B, dt=1), **defaults | options)


def cost_of(A, B, K):
    if abs(np.linalg.eigvals(A - B @ K)).max() >= 1:
        return 1e9
    return np.trace(solve_discrete_lyapunov((A - B @ K).T, np.eye(len(A)) + K.T @ K))


def planned(steps):
    """Open-loop inputs to x' = 0.9 x + u, whose cost is ½ θ'Hθ + g'θ + c."""
    powers = np.subtract.outer(np.arange(steps), np.arange(steps)) - 1
    forced, free = np.where(powers >= 0, 0.9 ** abs(powers), 0), 0.9 ** np.arange(steps)
    problem = scalar(0.9, policy=rt.policies.Sequence(np.zeros((steps, 1))), duration=steps)
    return problem, 2 * (forced.T @ forced + np.eye(steps)), 2 * forced.T @ free


@pytest.mark.parametrize("method", ["newton", "block-newton"])
def test_l2_is_ridge_regression(method):
    problem, H, g = planned(6)
    weights = np.arange(6.0)
    result = rt.tune(problem, l2=weights, method=method)
    wanted = -np.linalg.solve(H + 2 * np.diag(weights), g)
    assert_allclose(result.policy.u.ravel(), wanted, atol=1e-8)
    assert_allclose(result.cost, problem.evaluate(wanted, order=0).value)
    assert f"adds {weights @ wanted**2:.6g}" in result.status


@settings(max_examples=12)
@given(st.integers(0, 99), st.sampled_from(METHODS), st.sampled_from([0.03, 0.3, 1.0]))
def test_l1_meets_the_conditions_for_a_minimum_with_exact_zeros(seed, method, weight):
    *_, problem = regulator(seed, radius=1.1)
    result = rt.tune(problem, l1=weight, l2=0.1, method=method)
    theta = result.policy.K.ravel()
    pull = -problem.evaluate(theta).gradient - 0.2 * theta
    assert result.converged and result.stable
    assert_allclose(pull[theta != 0], weight * np.sign(theta[theta != 0]), atol=1e-4)
    assert (abs(pull[theta == 0]) <= weight).all()


@pytest.mark.parametrize("backend", ["auto", "native"])
def test_l1_agrees_with_splitting_each_gain_in_two(backend):
    A, B, problem = regulator(backend=backend)

    def penalised(parts):
        return cost_of(A, B, (parts[:12] - parts[12:]).reshape(3, 4)) + 0.5 * parts.sum()

    parts = minimize(penalised, np.zeros(24), bounds=[(0, 0.9)] * 24, method="SLSQP", tol=1e-13).x
    found = rt.tune(problem, l1=0.5).policy.K.ravel()
    assert_allclose(found, parts[:12] - parts[12:], atol=1e-5)
    assert 2 <= (found == 0).sum() == (abs(parts[:12] - parts[12:]) < 1e-6).sum()


def test_weights_by_name_respect_masks_bounds_and_infinity():
    start = Linear(np.full((3, 4), 0.01)).fixed(K=np.eye(3, 4) > 0).bounded(K=(-0.1, None))
    *_, problem = regulator(policy=start)
    K = rt.tune(problem, l1={"K": [np.inf, 0, 0, 0]}).policy.K
    first = Linear(np.where(np.eye(3, 4) + np.arange(4), 0.01, 0)).bounded(K=(-0.1, None))
    held = problem.but(policy=first.fixed(K=(np.eye(3, 4) > 0) | (np.arange(4) == 0)))
    assert_allclose(K, rt.tune(held).policy.K, atol=1e-7)
    assert K.min() == -0.1 and not K[1:, 0].any()


def test_a_penalty_clears_the_local_policies_that_never_act():
    policy = rt.policies.Cells([np.linspace(-2, 2, 9)], K=[[0.3]])
    result = rt.tune(scalar(0.9, policy=policy.fixed("u"), duration=8), l1=1e-3)
    K = result.policy.params["K"].ravel()
    assert not K[:3].any() and not K[-1] and K.any()


@pytest.mark.parametrize("steps", [6, 120])
def test_leading_eigenvectors_give_the_truncated_newton_step(steps):
    problem, H, g = planned(steps)
    values, vectors = np.linalg.eigh(H)
    result = rt.tune(problem, subspace=Eigenvectors(2))
    wanted = -vectors[:, -2:] @ (g @ vectors[:, -2:] / values[-2:])
    assert_allclose(result.policy.u.ravel(), wanted, atol=1e-6)
    assert "only within the Hessian's leading 2 eigenvectors" in result.status


def test_a_frozen_basis_is_the_krylov_space():
    problem, H, g = planned(6)
    basis = np.linalg.qr(np.column_stack([g, H @ g, H @ H @ g]))[0]
    result = rt.tune(problem, subspace=PastSteps(3, frozen=True))
    wanted = -basis @ np.linalg.solve(basis.T @ H @ basis, g @ basis)
    assert_allclose(result.policy.u.ravel(), wanted, atol=1e-7)
    assert "only within" in result.status


def test_a_changing_basis_reaches_the_optimum_and_more_vectors_are_quicker():
    A, B, problem = regulator(seed=3)
    few, many = (rt.tune(problem, subspace=PastSteps(size)) for size in (1, 6))
    assert many.status == "converged" and many.iterations < few.iterations / 2
    assert_allclose(many.policy.K, riccati(A, B, np.eye(4), np.eye(3))[1], atol=1e-6)
    assert not rt.tune(problem, subspace=PastSteps(1), max_iterations=5).converged


def test_ten_masses_need_a_tenth_of_their_gains(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    example = runpy.run_path(
        str(Path(__file__).parents[2] / "examples/sparse_masses.py"), run_name="__main__"
    )
    A, B, curve = example["A"], example["B"], example["curve"]
    result = curve.within(0.02)
    K = result.policy.K
    cost = np.trace(solve_continuous_lyapunov((A - B @ K).T, -np.eye(20) - K.T @ K))
    dense = np.trace(solve_continuous_are(A, B, np.eye(20), np.eye(10)))
    assert (K == 0).mean() == 0.9 and cost < 1.02 * dense and result.stable and result.converged
    assert_allclose([result.cost, curve.dense.cost], [cost, dense])
    assert (
        (np.diff(curve.sizes) > 0).all()
        and (np.diff(curve.costs) < 0).all()
        and len(curve.sizes) > 10
    )
    assert len(example["problem"].but(policy=result.policy).theta) == 20
    assert (tmp_path / "sparse_masses.png").stat().st_size > 5000


def test_a_wanted_count_is_closed_in_on_whatever_the_units():
    A, B, problem = regulator(radius=1.2)
    scales = np.array([1, 100, 0.01, 1])
    rescaled = problem.but(
        plants=rt.Plant.linear(A, B, np.diag(scales), dt=1), cost=rt.costs.Quadratic(1e6, 1e6)
    )
    K, other = (simplify.sparse(own, nonzeros=7).at_most(7).policy.K for own in (problem, rescaled))
    assert np.count_nonzero(K) == 7
    assert_allclose(other * scales, K, atol=1e-6)


def test_the_curve_leaves_out_loops_that_a_short_duration_lets_go_unstable():
    curve = simplify.sparse(scalar(1.05, duration=5))
    assert curve.sizes.tolist() == [1]
    with pytest.raises(ValueError, match="No policy found has nonzeros of at most 0"):
        curve.at_most(0)


@pytest.mark.parametrize("follow", [simplify.sparse, simplify.low_rank])
def test_a_path_goes_on_from_its_checkpoint(follow, monkeypatch, tmp_path):
    problem, path = regulator(radius=1.1)[2], tmp_path / "kept"
    tunings = counting_tunings(monkeypatch)
    whole = follow(problem)
    counting_tunings(monkeypatch, interrupted=3)
    assert follow(problem, checkpoint=path).status.startswith("interrupted")
    rest = counting_tunings(monkeypatch)
    resumed = follow(problem, checkpoint=path)
    assert len(rest) == len(tunings) - 2 and "went on from" in resumed.status
    assert list(map(repr, resumed.results)) == list(map(repr, whole.results))
    with pytest.raises(ValueError, match="differs in its cost"):
        follow(problem.but(cost=rt.costs.Quadratic(2, 1)), checkpoint=path)


def test_a_rank_that_misses_a_hard_requirement_is_left_out(tmp_path):
    """Both modes are slow, and alike, so one direction of feedback cannot speed up both."""
    problem = rt.Problem(
        plants=rt.Plant.linear(0.9 * np.eye(2), np.eye(2), dt=1),
        policy=Linear(np.eye(2)),
        cost=rt.costs.Quadratic(1, 1),
        starts=np.eye(2),
        duration=5,
        requirements=FAST,
    )
    for _ in range(2):  # the second time, from the file
        curve = simplify.low_rank(
            problem,
            method="quasi-newton",
            restarts=0,
            max_iterations=30,
            checkpoint=tmp_path / "kept",
        )
        assert curve.sizes.tolist() == [2] and curve.results[0].met


def test_factored_derivatives_agree_with_rollouts():
    rng = np.random.default_rng(1)
    policy = LowRank(*(0.2 * rng.normal(size=shape) for shape in [(3, 2), (2, 1), (1, 4)]))
    *_, problem = regulator(policy=policy.fixed(P1=[[True, False, False, False]]), radius=0.5)
    for ours, wanted in zip(
        factored(problem).evaluate(problem.theta, 2), problem.evaluate(order=2), strict=True
    ):
        assert_allclose(ours, wanted, rtol=1e-7, atol=1e-9)


def test_rank_grows_to_the_lqr_and_rank_one_matches_scipy():
    A, B, problem = regulator(radius=1.1)
    curve = simplify.low_rank(problem)
    assert curve.sizes.tolist() == [1, 2, 3] and all(
        r.converged and r.stable for r in curve.results
    )
    assert [np.linalg.matrix_rank(r.policy.K) for r in curve.results] == [1, 2, 3]
    assert_allclose(curve.at_most(3).policy.K, riccati(A, B, np.eye(4), np.eye(3))[1], atol=1e-6)
    U, sizes, V = np.linalg.svd(curve.dense.policy.K)
    best = minimize(
        lambda v: cost_of(A, B, np.outer(v[:3], v[3:])), np.append(sizes[0] * U[:, 0], V[0])
    )
    assert_allclose(curve.costs[0], best.fun, rtol=1e-7)
    assert simplify.low_rank(problem, within=curve.excess[1] + 1e-6).sizes.tolist() == [1, 2]


def test_a_low_rank_gain_stabilises_from_zero_and_grows_downhill():
    *_, problem = regulator(radius=1.3)
    first = rt.tune(problem.but(policy=LowRank.of(np.zeros((3, 4)), 1)))
    assert first.converged and first.stable
    slope = problem.evaluate(first.policy.K.ravel()).gradient
    grown = first.policy.grown(slope)
    assert_allclose(grown.K, first.policy.K, atol=1e-12)
    steepest = np.linalg.norm(slope.reshape(3, 4), 2)
    assert_allclose(abs(grown.P2[:, 1] @ slope.reshape(3, 4) @ grown.P1[1]), steepest)
    assert rt.tune(problem.but(policy=grown)).cost < first.cost


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda p: rt.tune(p, l1=-1), "must not be negative"),
        (lambda p: rt.tune(p, l2=[1, 2]), "needs 12.*dictionary"),
        (lambda p: rt.tune(p, l1={"gain": 1}), "no parameter 'gain'"),
        (lambda p: rt.tune(p.but(combine="worst"), l1=1), "summed cost"),
        (lambda p: rt.tune(p, l1=np.inf), "infinite once"),
        (lambda p: rt.tune(p, subspace=3), "Eigenvectors"),
        (lambda p: rt.tune(p, subspace=PastSteps(2), method="newton-cg"), "Leave it out"),
        (lambda p: Eigenvectors(0), "from 1 up"),
        (lambda p: LowRank(np.ones((3, 2)), 1, np.ones(4)), "shapes"),
        (lambda p: LowRank.of(p.policy.K, 4), "rank 4"),
        (lambda p: LowRank.of(p.policy.K, 3).grown(), "cannot grow"),
        (lambda p: p.but(policy=LowRank.of(p.policy.K.T, 1)), "transpose"),
        (lambda p: simplify.low_rank(p.but(policy=p.policy.bounded(K=(0, 1)))), "unbounded"),
        (lambda p: simplify.sparse(p.but(cost=None, requirements=FAST)), "has no cost"),
        (lambda p: simplify.sparse(p.but(combine="worst")), "sparse needs a summed cost"),
        (lambda p: simplify.low_rank(p, rank=1), r"low_rank\(\) got an unexpected"),
        (
            lambda p: simplify.sparse(
                scalar(2, backend="auto", policy=Linear(0).bounded(K=(0, 0.1)))
            ),
            "no policy",
        ),
    ],
)
def test_bad_input_names_its_cause(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call(regulator(radius=1.1)[2])
