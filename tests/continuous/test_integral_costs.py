"""Continuous costs, against matrix exponentials, Riccati equations and SciPy's integrators."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from closed_forms import assert_derivatives
from numpy.testing import assert_allclose
from scipy.integrate import DOP853, solve_ivp
from scipy.linalg import expm, solve_continuous_are

import robustune as rt
from robustune.costs import Quadratic
from robustune.integration import Rosenbrock, tableau
from robustune.policies import PID, Function, Linear

A, B = np.array([[0, 1, 0], [2, -0.3, 1], [0, -1, 0.5]]), np.array([[0, 0], [1, 0], [0.5, 1]])
LINEAR = rt.Plant(lambda t, x, u, p: A @ x + B @ u, dt=0, nx=3, nu=2)
INTEGRATOR = rt.Plant.linear(0, 1, dt=0)


def scalar(f, K=1.0, **changes):
    given = {"cost": Quadratic(1), "starts": [[1]], "duration": 2}
    return rt.Problem(plants=rt.Plant(f, dt=0, nx=1, nu=1), policy=Linear(K), **given | changes)


def test_a_discounted_cost_and_its_derivatives_match_van_loans_exponential():
    def exact(theta):
        K = theta.reshape(2, 3)
        F = A - B @ K + np.log(0.8) / 2 * np.eye(3)
        E = expm(1.5 * np.block([[-F.T, np.eye(3) + 0.5 * K.T @ K], [np.zeros((3, 3)), F]]))
        return np.trace(E[3:, 3:].T @ (E[:3, 3:] + 2 * E[3:, 3:]))

    problem = rt.Problem(
        plants=LINEAR,
        policy=Linear([[3, 1, 0], [0, -1, 1]]),
        cost=Quadratic(1, 0.5),
        terminal=Quadratic(2),
        starts=np.eye(3),
        duration=1.5,
        discount=0.8,
    )
    *_, hessian = assert_derivatives(problem, exact)
    assert problem.backend == "native"
    assert_allclose(problem.hessian_product(np.ones(6)), hessian.sum(axis=1), rtol=1e-5)


def test_tuning_by_simulation_recovers_the_continuous_regulator_from_an_unstable_start():
    P = solve_continuous_are(A, B, np.eye(3), 0.5 * np.eye(2))
    problem = rt.Problem(
        plants=LINEAR, policy=Linear(np.zeros((2, 3))), cost=Quadratic(1, 0.5), starts=np.eye(3)
    )
    assert problem.evaluate(order=0).value == np.inf
    result = rt.tune(problem)
    assert result.converged and result.stable and result.policy.dt == 0
    assert_allclose(result.policy.K, 2 * B.T @ P, atol=1e-6)
    assert_allclose(result.cost, np.trace(P), rtol=1e-8)
    assert_allclose(
        result.plant_growth, np.linalg.eigvals(A - 2 * B @ B.T @ P).real.max(), rtol=1e-5
    )


def plainly(f):
    return rt.Plant(lambda t, x, u, p: f(u), dt=0, nx=1, nu=1)


def saturating(plant):
    return rt.Problem(plants=plant, policy=Linear(1.3), cost=Quadratic(1), starts=[[3]], duration=4)


def in_a_table(u):
    return jnp.interp(u, jnp.array([-9, -1, 9.0]), jnp.array([-1, -1, 9.0]))


def in_a_loop(u):
    """And in a reduction."""
    return jax.lax.fori_loop(0, 2, lambda i, total: total + jnp.append(u, -1).max() / 2, 0.0)


@pytest.mark.parametrize(
    "plant", [INTEGRATOR.with_saturation((-1, 1)), plainly(in_a_loop), plainly(in_a_table)]
)
def test_derivatives_are_right_across_a_saturation(plant):
    def exact(theta):
        [K] = theta
        return (27 - K**-3) / 3 + (1 - np.exp(-2 * K * (1 + 1 / K))) / (2 * K**3)

    assert_derivatives(saturating(plant), exact)


@pytest.mark.parametrize(
    "policy",
    [
        rt.policies.Nearest([0, 2], [-0.5, -1]),
        rt.policies.Cells([[-1, 1, 3]], [-0.5, -1]),
        rt.policies.Tree([[1, 1]], [[-1, -2]], [-0.5, -1], origin=[0]),
    ],
)
def test_the_gradient_is_right_across_the_border_of_two_pieces(policy):
    """x reaches 1 at t = -2 / u[1], and ends at 1 + u[0] (4 - t)."""
    problem = saturating(INTEGRATOR).but(policy=policy, cost=None, terminal=lambda s: s.x[0])
    assert_allclose(problem.evaluate().gradient, [2, 1])


@pytest.mark.parametrize(
    "step",
    [
        lambda x: jnp.where(x > 0.5, 1.0, 0.0),
        lambda x: (jnp.sign(x - 0.5) + 1) / 2,
        lambda x: jnp.floor(x + 0.5),
        lambda x: (jnp.arctan2(x - 0.5, -1.0) + jnp.arctan(x - 0.5)) / (2 * np.pi) + 0.5,
        lambda x: jax.lax.cond(x > 0.5, lambda: 1.0, lambda: 0.0),
    ],
)
def test_derivatives_are_right_across_a_jump_in_the_rates(step):
    problem = scalar(lambda t, x, u, p: u * (1 + step(x[0])), cost=None, terminal=lambda s: s.x[0])
    value, gradient, _ = problem.evaluate()
    assert_allclose([value, -gradient[0] / 2], np.exp(-2) / np.sqrt(2), rtol=1e-6)


def test_a_derivative_that_a_hidden_branch_spoils_is_refused():
    def hidden(gain):
        return scalar(
            lambda t, x, u, p: u * jnp.sqrt(jnp.where(x > 0.5, gain(x), 1.0)) - 1, duration=0.8
        )

    with pytest.raises(ValueError, match="cannot be located"):
        hidden(lambda x: 25.0).evaluate()
    kinked = hidden(lambda x: 2 * x)
    slope = np.diff([kinked.evaluate([K], order=0).value for K in (0.99, 1.01)]) / 0.02
    assert_allclose(kinked.evaluate().gradient, slope, rtol=1e-3)
    rooted = saturating(plainly(lambda u: jnp.sqrt((2 + jnp.maximum(u, -1)) ** 2) - 2))
    with pytest.raises(ValueError, match="Hessian does not match"):
        rooted.evaluate(order=2)
    with pytest.raises(ValueError, match="Hessian does not match"):
        rooted.hessian_product([-3])
    K = 0.3  # which never saturates
    exact = 9 / K**3 * (1 - np.exp(-8 * K) * (1 + 8 * K + 32 * K**2))
    assert_allclose(rooted.hessian_product([-3], [K]), -3 * exact, rtol=1e-6)


def test_the_coefficients_are_those_of_scipy():
    rows = [np.pad(row, (0, 12 - len(row))) for row in (*tableau.STAGES, *tableau.ERRORS)]
    assert_allclose(rows, [*DOP853.A[1:], DOP853.B, DOP853.E5[:12], DOP853.E3[:12]], rtol=1e-15)


def test_steps_suit_the_derivatives_even_where_nothing_moves():
    """At θ = 0 the state stays at zero, yet the Hessian is 2 ∫ (1 - cos 20t)² / 400²."""
    problem = rt.Problem(
        plants=rt.Plant.linear([[0, 1], [-400, 0]], [0, 1], dt=0),
        policy=Function(lambda t, y, r, p: p, [0.0]),
        cost=Quadratic([1, 0]),
        starts=[[0, 0]],
        duration=np.pi / 10,
    )
    assert_allclose(problem.evaluate(order=2).hessian, 3 * np.pi / 10 / 400**2, rtol=1e-6)


def test_a_simulation_with_memory_a_filter_and_time_agrees_with_scipy():
    def rates(t, z):
        x, a, a_rate, integral, filtered = z
        u = np.clip(2 * (1 - x) + integral + 0.1 * (1 - x - filtered) / 0.2, -1.5, 1.5)
        lag = 100 * (u - a) - 14 * a_rate
        return [a - np.sin(x) + 0.3 * np.cos(2 * t), a_rate, lag, 1 - x, (1 - x - filtered) / 0.2]

    plant = rt.Plant(lambda t, x, u, p: u - jnp.sin(x) + 0.3 * jnp.cos(2 * t), dt=0, nx=1, nu=1)
    run = rt.simulate(
        plant.with_input_filter(10, 0.7),
        PID(2, 1, 0.1, tf=0.2, limits=(-1.5, 1.5), anti_windup=None),
        scenario=rt.Scenario(reference=1),
        duration=5,
        steps=50,
    )
    wanted = solve_ivp(rates, (0, 5), np.zeros(5), "DOP853", run.t, rtol=1e-12, atol=1e-12).y
    assert run.u.shape == (50, 1)
    assert_allclose(run.t, np.linspace(0, 5, 51))
    assert_allclose(np.hstack([run.x, run.memory]), wanted[[0, 3, 4]].T, atol=1e-7)


def test_constraints_and_the_worst_case_combine_with_a_continuous_cost():
    plants = [rt.Plant(lambda t, x, u, b: b * u, dt=0, nx=1, nu=1, params=b) for b in (1.0, 2.0)]
    problem = rt.Problem(
        plants=plants,
        policy=Linear(0.3),
        cost=Quadratic(1, 1),
        starts=[[1]],
        duration=20,
        combine="worst",
    )
    assert_allclose(rt.tune(problem).policy.K, 1, rtol=1e-4)
    limited = rt.tune(problem.but(constraints=rt.constraints.Path(lambda s: s.u, low=-0.8)))
    assert limited.met
    assert_allclose([limited.policy.K.item(), limited.cost], [0.8, 1.64 / 1.6], rtol=1e-5)


def test_a_run_that_blows_up_costs_infinity():
    assert scalar(lambda t, x, u, p: 3 * x**2 + u).evaluate(order=0).value == np.inf


@pytest.mark.parametrize(
    ("f", "changes", "message"),
    [
        (lambda t, x, u, p: u + jnp.log(1 - t), {}, r"At t=1 the run of plants\[0\].*not finite"),
        (lambda t, x, u, p: u - jnp.sign(x), {}, "At t=0.6931.*switches without end at a branch"),
        (lambda t, x, u, p: 1e8 * (u + jnp.cos(t)), {"stiff": False}, "too stiff"),
        (lambda t, x, u, p: u + 1e5 * jnp.cos(1e6 * t), {}, "more than 200,000 steps"),
    ],
)
def test_a_failed_integration_says_why(f, changes, message):
    with pytest.raises(ValueError, match=message):
        scalar(f, **changes).evaluate(order=0)


def test_a_stiff_loop_turns_to_implicit_steps():
    """x follows cos(t) / K at once."""
    problem = scalar(lambda t, x, u, p: 1e8 * (u + jnp.cos(t)), K=2.0, duration=np.pi)
    assert_allclose(problem.evaluate()[:2][1], -np.pi / 8, rtol=1e-6)
    assert problem.backend == "native"


def test_implicit_steps_are_of_fourth_order():
    def rates(t, y):
        return jnp.array([y[1], jnp.cos(3 * t) - jnp.sin(y[0])])

    @jax.jit
    def end(n):
        def step(i, y):
            return Rosenbrock()(rates, 2 * i / n, y, 2 / n, 2).y

        return jax.lax.fori_loop(0, n, step, jnp.array([1.0, 0]))

    coarse, fine, finest = map(end, (40, 80, 160))
    assert_allclose((coarse - fine) / (fine - finest), 16, rtol=0.1)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"noise": rt.Noise(measurement=1)}, "continuous.*Noise"),
        ({"policy": rt.policies.Sequence([0, 0])}, "values for each step"),
        ({"cost": lambda s: s.x_next[0]}, "reads s.x_next"),
        ({"terminal": lambda s: s.k}, "reads s.k"),
        ({"plants": INTEGRATOR.with_delay(0.1)}, "needs a sample time"),
        ({"accuracy": 1e-14}, "from 1e-10"),
        ({"until": "never"}, "'best' or a guard"),
        ({"until": "best", "duration": None}, "needs a `duration`"),
        ({"plants": INTEGRATOR.sampled(0.1), "until": "best"}, "only for.*continuous"),
    ],
)
def test_what_continuous_time_lacks_is_refused(changes, message):
    with pytest.raises(ValueError, match=message):
        scalar(lambda t, x, u, p: u).but(**changes)
