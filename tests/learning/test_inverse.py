"""Inverse optimal control, on demonstrations made by SciPy."""

import runpy
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from models import MASS, riccati, scalar
from numpy.testing import assert_allclose
from scipy.linalg import solve_continuous_are
from scipy.optimize import minimize

import robustune as rt
from robustune.costs import Quadratic
from robustune.learning import fit_cost
from robustune.learning.inverse.inner import inner, response
from robustune.learning.inverse.unknowns import Unknowns

Q, R = np.array([4, 0.5, 10, 1]), np.array([2, 0.3])
EXAMPLE = Path(__file__).parents[2] / "examples/inverse_pendulum.py"
GUESS = Quadratic([1, 1, 1, 1], [1, 1])


class Shown:
    """An LQR on a random plant, at random states."""

    def __init__(self, seed=0, Q=Q, R=R, cost=GUESS, count=20, **options):
        self.rng = rng = np.random.default_rng(seed)
        self.A, self.B = A, B = 0.55 * rng.normal(size=(4, 4)), rng.normal(size=(4, 2))
        P, self.K = riccati(A, B, *(np.diag(M) if M.ndim < 2 else M for M in (Q, R)))
        self.x = x = rng.normal(size=(count, 4))
        self.actions, self.next_states = -x @ self.K.T, x @ (A - B @ self.K).T
        self.costs = (x @ P * x).sum(axis=1)
        policy, plant = rt.policies.Linear(0 * self.K), rt.Plant.linear(A, B, dt=1)
        self.problem = rt.Problem(
            plants=plant, policy=policy, cost=cost, starts=np.eye(4), **options
        )

    def fit(self, *kinds, **options):
        targets = {kind: getattr(self, kind) for kind in kinds or ["actions"]}
        return fit_cost(self.problem, self.x, **targets | options)


@pytest.mark.parametrize("backend", ["auto", "native"])
def test_the_implicit_derivatives_have_their_closed_forms(backend):
    """For x' = x + u, P = (q + √(q² + 4q)) / 2 and K = P - q. The paper's cost is half of that."""
    problem, r = scalar(1, backend=backend), np.ones(2)
    level = inner(problem, Unknowns(problem._given, (), {}), {"starts": np.ones((1, 1))})
    _, theta = level.tuned(problem.theta, r)
    p_r, values = response(*level.curvatures(theta, r)), level.values(theta, r)
    assert_allclose(p_r, [[0.170820393, -0.170820393]], rtol=1e-8)
    assert_allclose((values.V_r + values.V_p @ p_r)[0, 0] / 2, 0.585410197, rtol=1e-8)


@settings(max_examples=8)
@given(st.integers(0, 999), st.sampled_from(["actions", "next_states"]))
def test_diagonal_weights_are_recovered_up_to_scale(seed, kind):
    weights = 10 ** np.random.default_rng(seed).uniform(-1, 1, 6)
    fit = Shown(seed, weights[:4], weights[4:]).fit(kind)
    assert fit.converged and fit.identified and fit.stable
    assert_allclose([*fit.cost.Q, *fit.cost.R], weights / weights[4], rtol=1e-4)
    assert "R[0] was kept" in fit.status


def test_costs_settle_the_scale_too_and_sweeps_agree():
    for backend in ("auto", "native"):
        fit = Shown(backend=backend).fit("costs", "actions")
        assert_allclose([*fit.cost.Q, *fit.cost.R], [*Q, *R], rtol=1e-6)
        assert fit.status == "converged"


@pytest.mark.parametrize("backend", ["auto", "native"])
def test_a_full_q_reproduces_the_gain_and_is_said_not_to_be_identified(backend):
    shown = Shown(Q=np.diag(Q) + 0.4, cost=Quadratic(np.eye(4), [1, 1]), backend=backend)
    fit = shown.fit()
    assert fit.converged and not fit.identified and "do not identify Q:" in fit.status
    assert_allclose(
        riccati(shown.A, shown.B, fit.cost.Q, np.diag(fit.cost.R))[1], shown.K, atol=1e-7
    )
    assert_allclose(fit.policy.K, shown.K, atol=1e-7)
    assert np.isinf(fit.errors["Q"]).all() and "Q[1, 0]" in fit.unidentified


def test_a_full_q_is_identified_by_costs_once_r_is_known():
    fit = Shown(Q=np.diag(Q) + 0.4, cost=Quadratic(np.eye(4), R)).fit("costs", fixed="R")
    assert fit.identified
    assert_allclose(fit.cost.Q, np.diag(Q) + 0.4, rtol=1e-6)


def test_weights_a_million_apart_from_the_guess():
    K = riccati(*MASS.model.matrices()[:2], np.diag([500, 0.5]), 0.0005 * np.eye(1))[1]
    problem = scalar(
        1, [[1, 1]], plants=MASS, cost=Quadratic([1, 1], 1), starts=np.eye(2), backend="auto"
    )
    fit = fit_cost(problem, np.eye(2), actions=-K[0])
    assert fit.converged and fit.identified
    assert_allclose(fit.cost.Q, [1e6, 1e3], rtol=1e-5)


def test_too_few_or_too_noisy_demonstrations_are_reported_and_errors_cover_the_truth():
    assert "do not identify" in Shown(count=1).fit().status
    shown = Shown(count=200)
    noise = shown.rng.normal(size=shown.actions.shape)
    fit = shown.fit(actions=shown.actions + 1e-3 * noise)
    assert fit.converged and fit.identified
    assert (abs(fit.cost.Q - Q / 2) < 4 * fit.errors["Q"]).all()
    assert (abs(fit.cost.Q - Q / 2) > 0.2 * fit.errors["Q"]).any()
    assert "too noisy" in shown.fit(actions=shown.actions + noise).status


def test_fixed_entries_bounds_weights_and_limits():
    shown = Shown()
    shown.actions[0] = 1e6
    weights = np.arange(20) > 0
    assert_allclose(shown.fit(weights=weights, fixed="Q[3]").cost.R, R, rtol=1e-6)
    bounded = shown.fit(weights=weights, bounds={"Q": (0, 3)})
    assert bounded.converged and bounded.misfit > 1e-3
    assert_allclose(bounded.cost.Q.max(), 3)
    assert "iteration limit" in shown.fit(weights=weights, max_iterations=2).status


def test_a_demonstrator_that_no_such_cost_explains():
    shown = Shown()
    assert "misses the data" in shown.fit(actions=shown.actions[:, ::-1]).status


def test_continuous_time():
    shown = Shown()
    P = solve_continuous_are(shown.A, shown.B, np.diag(Q), np.diag(R))
    problem = shown.problem.but(plants=rt.Plant.linear(shown.A, shown.B, dt=0))
    fit = fit_cost(problem, shown.x, actions=-shown.x @ P @ shown.B / R)
    assert_allclose(fit.cost.Q, Q / 2, rtol=1e-6)


def test_a_terminal_cost_from_gains_that_vary_with_time():
    P, gains = 5.0, []
    for _ in range(3):
        gains.insert(0, 1.2 * P / (0.5 + P))
        P = 2 + 1.2 * P * (1.2 - gains[0])
    policy = rt.policies.Linear(np.zeros((3, 1, 1)))
    problem = scalar(
        1.2, policy=policy, duration=3, cost=0.5 * Quadratic(1, 1), terminal=Quadratic(1)
    )
    fit = fit_cost(problem, [1, 1, 1], actions=-np.array(gains), times=[0, 1, 2])
    assert_allclose([fit.params["Q"], fit.terminal.Q], [4, 5], rtol=1e-6)


def test_a_nonlinear_cost_from_a_pendulum_demonstration():
    example = runpy.run_path(str(EXAMPLE))

    def run(torques):
        def step(x, u):
            cost = 8 * (1 - jnp.cos(x[0] - 2)) + 0.3 * x[1] ** 2 + 0.2 * u**2
            return example["pendulum"](0, x, u[None], None), (cost, x)

        costs, states = jax.lax.scan(step, jnp.zeros(2), torques)[1]
        return costs.sum(), states

    both = jax.jit(jax.value_and_grad(run, has_aux=True))
    torques = minimize(lambda u: (both(u)[0][0], both(u)[1]), np.zeros(60), jac=True, tol=1e-9).x
    guess = example["swing"](away=1, goal=1, rate=1, torque=1)
    fit = fit_cost(guess, both(torques)[0][1], actions=torques, times=0.05 * np.arange(60))
    assert fit.converged and fit.identified and "torque was kept" in fit.status
    assert_allclose(list(fit.cost.params.values()), [40, 2, 1.5, 1], rtol=1e-5)


def test_the_example_prints_its_fit(capsys):
    runpy.run_path(str(EXAMPLE), run_name="__main__")
    assert capsys.readouterr().out.startswith("Converged")


def test_a_parameter_that_nothing_reads_is_named_under_references_and_several_plants():
    def tracking(s, p):
        return p["error"] * jnp.sum(s.y - s.r) ** 4 + 0 * p["idle"]

    def posed(error):
        return rt.Problem(
            plants=[rt.Plant.linear(a, 1, dt=1) for a in (0.5, 0.9)],
            policy=rt.policies.Linear(0.1),
            cost=rt.costs.Function(tracking, {"error": error, "idle": 1}) + (lambda s: s.u @ s.u),
            scenarios=rt.Scenario(reference=1),
            duration=6,
        )

    K, x, r = rt.tune(posed(3)).policy.K.item(), np.array([0, 2]), np.array([1, -1])
    fit = fit_cost(posed(1), x, next_states=0.9 * x - K * (x - r), references=r, plant=1)
    assert_allclose(fit.params["error"], 3, rtol=1e-6)
    assert fit.unidentified == ("idle",) and "scale" not in fit.status


@pytest.mark.parametrize(
    ("changes", "options", "message"),
    [
        ({}, {"actions": None}, "actions, next_states or costs"),
        ({}, {"actions": np.zeros((19, 2))}, r"x\[:-1\]"),
        ({}, {"actions": np.zeros((2, 20))}, "Try its transpose"),
        ({}, {"fixed": "S"}, "the cost has Q, R"),
        ({}, {"fixed": ["Q", "R"]}, "nothing to fit"),
        ({}, {"plant": 1}, "has 1 plant"),
        ({}, {"times": 0.5}, "whole number of steps"),
        ({"cost": Quadratic([1, -1, 1, 1], 1)}, {}, "negative"),
        ({"cost": [GUESS]}, {}, "is a list"),
        ({"combine": "worst"}, {}, "summed cost alone"),
        ({"policy": rt.policies.Sequence(np.zeros((3, 2))), "duration": 3}, {}, "`times`"),
        ({"policy": rt.policies.StateSpace(0, np.ones(4), np.ones((2, 1)))}, {}, "has memory"),
        ({"plants": rt.Plant.linear(2 * np.eye(4), np.eye(4, 2), dt=1)}, {}, "no optimal policy"),
        (
            {"plants": rt.plants.black_box(lambda t, x, u, p: x, dt=1, nx=4, nu=2), "duration": 2},
            {},
            "is a black box",
        ),
    ],
)
def test_bad_input_names_its_cause(changes, options, message):
    shown = Shown()
    shown.problem = shown.problem.but(**changes)
    with pytest.raises(ValueError, match=message):
        shown.fit(**options)
