"""Tuning to requirements, against closed forms and SciPy's own solvers."""

import control
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.linalg import solve_discrete_lyapunov
from scipy.optimize import brentq, minimize

import robustune as rt
from robustune import requirements as req
from robustune.policies import PID, Linear, StateSpace, TransferFunction
from robustune.tuning import minimax

s = control.tf("s")
INTEGRATOR = rt.Plant.linear(0, 1, dt=0)


def tuned(**arguments):
    return rt.tune(rt.Problem(**arguments))


@pytest.mark.parametrize(
    ("limit", "gain"),
    [
        (req.PhaseMargin(45), np.pi / 4 / 0.5),
        (req.GainMargin(6), np.pi / 2 / 0.5 / 10 ** (6 / 20)),
        (req.DelayMargin(0.3), np.pi / 2 / 0.8),
    ],
)
def test_a_soft_requirement_is_pushed_until_a_margin_binds(limit, gain):
    slow = req.Sensitivity(0.01, band=(0, 0.1), hard=False)
    plants = [INTEGRATOR, INTEGRATOR.with_delay(0.2), INTEGRATOR.with_delay(0.5).named("late")]
    result = tuned(plants=plants, policy=Linear(-1), requirements=[slow, limit])
    assert result.converged and result.met and result.stable
    assert_allclose(result.policy.K, gain, rtol=1e-4)
    assert (limit, 2) in result.binding and f"{limit} on late" in result.status
    assert not result.report.passed[0].any()


def test_hard_requirements_that_conflict_are_named_with_their_plants():
    fast, gentle = req.PoleDecay(4, plants="weak"), req.PeakInput(2)
    plants = [INTEGRATOR, rt.Plant.linear(0, 0.5, dt=0).named("weak")]
    result = tuned(
        plants=plants,
        policy=Linear(1),
        starts=[[1]],
        requirements=[fast, gentle, req.PhaseMargin(30)],
    )
    assert not result.converged and not result.met and result.stable
    assert {own for own, _ in result.binding} == {fast, gentle} and (fast, 1) in result.binding
    assert_allclose(result.policy.K, 3.2, rtol=1e-4)  # where 1 - K / 8 = K / 2 - 1
    assert "Pole decay ≥ 4/s on weak" in result.status


def test_plants_that_no_policy_stabilises_together_are_not_called_stable():
    plants = [rt.Plant.linear(1, b, dt=0) for b in (1, -1)]
    result = tuned(plants=plants, policy=Linear(3), requirements=req.PoleDecay(0.1))
    assert (
        not (result.converged or result.met or result.stable) and "stable on every" in result.status
    )
    assert not result.report.passed.all()


MASS = np.array([[1, 0.1], [0, 1]]), np.array([[0.005], [0.1]])


@pytest.fixture(scope="module")
def expected():
    def run(K):
        x, closed = [np.array([1.0, 0])], MASS[0] - MASS[1] * K
        for _ in range(299):
            x.append(closed @ x[-1])
        return np.array(x)[:, 0], np.array(x) @ K

    def room(K):
        y, u = run(K)
        return np.append(1.5 - abs(u), y + 0.001)

    def cost(K):
        y, u = run(K)
        return y @ y + 0.01 * u @ u

    return minimize(cost, [1, 2], constraints={"type": "ineq", "fun": room}, tol=1e-13)


@pytest.mark.parametrize("duration", [None, 300])
@pytest.mark.parametrize("backend", ["auto", "xla"])
def test_the_cost_is_least_among_the_policies_that_meet_the_requirements(
    duration, backend, expected
):
    problem = rt.Problem(
        plants=rt.Plant.linear(*MASS, dt=0.1),
        policy=Linear([[0, 0]] if backend == "auto" else [[1, 2]]),
        cost=rt.costs.Quadratic([1, 0], 0.01),
        starts=[[1, 0]],
        duration=duration and duration * 0.1,
        requirements=[req.PeakInput(1.5), req.Overshoot(0.1, outputs=0, hard=False)],
        backend=backend,
    )
    result = rt.tune(problem, restarts=None if backend == "auto" else 0)
    assert result.converged and result.report.passed.all()
    assert_allclose(result.policy.K[0], expected.x, rtol=1e-4)
    assert_allclose(result.cost, expected.fun, rtol=1e-5)


def test_bounds_hold_and_a_saturating_plant_is_judged_by_its_own_simulation():
    plant = rt.Plant.from_system(1 / s / (0.5 * s + 1)).with_saturation((-1, 1)).sampled(0.02)
    step = rt.Scenario(reference=5)
    result = tuned(
        plants=[plant, plant.with_delay(0.1)],
        policy=PID(8, 0, 0, tf=0.05).fixed("ki").bounded(kd=(0, 1)),
        scenarios=step,
        duration=20,
        requirements=[req.Overshoot(1), req.SettlingTime(6.2)],
    )
    y = rt.simulate(plant.with_delay(0.1), result.policy, scenario=step, duration=20).y[:, 0]
    assert result.met and 0 <= result.policy.kd <= 1
    assert y.max() <= 5.05 and abs(y[310:] - 5).max() <= 0.1


def test_mixed_sensitivity_at_full_order_reaches_the_known_least_peak():
    """A zero at z and a pole at p force |S| up to |z + p| / |z - p|."""
    plant = rt.Plant.from_system((4 - s) / (s - 1) / (s + 4))
    result = tuned(
        plants=plant, policy=StateSpace(0, 0, 0, 0), requirements=req.Sensitivity(1, hard=False)
    )
    assert result.stable
    assert_allclose(result.report.values, 5 / 3, rtol=1e-3)


def test_one_seed_gives_one_answer():
    problem = rt.Problem(
        plants=rt.Plant.from_system(1 / s**2),
        policy=TransferFunction([0, 0], [1, 0]),
        requirements=[req.PhaseMargin(50), req.PoleDecay(1)],
    )
    first, second = (rt.tune(problem, seed=4) for _ in range(2))
    assert first.met and first.history == second.history
    assert (first.policy.numerator == second.policy.numerator).all()


def test_an_iteration_limit_or_ctrl_c_is_not_convergence(monkeypatch):
    problem = rt.Problem(
        plants=rt.Plant.from_system(1 / (s + 1) ** 3),
        policy=PID(0.1, 0.1, 0, tf=0.1),
        requirements=[req.Sensitivity(1.4), req.Sensitivity(1, weight=lambda s: 1 / s, hard=False)],
    )
    assert not rt.tune(problem, max_iterations=2).converged
    learn, calls = minimax.Minimax._learn, iter(range(4, -1, -1))

    def interrupted(*args):
        if not next(calls):
            raise KeyboardInterrupt
        learn(*args)

    monkeypatch.setattr(minimax.Minimax, "_learn", interrupted)
    result = rt.tune(problem)
    assert not result.converged and "nterrupted" in result.status and result.policy.ki > 0.1


def scalar_cost(a, K):
    return (1 + K**2) / (1 - (a - K) ** 2)


@pytest.mark.parametrize(("duration", "backend"), [(None, "auto"), (None, "native"), (400, "auto")])
def test_the_worst_case_ends_on_the_ridge_without_zigzag(duration, backend):
    problem = rt.Problem(
        plants=[rt.Plant.linear(a, 1, dt=1) for a in (0.1, 0.8, 1.5)],
        policy=Linear(0),
        cost=rt.costs.Quadratic(1, 1),
        starts=[[1], [-2]],
        weights=[1.2, 1, 1],
        combine="worst",
        duration=duration,
        backend=backend,
    )
    K = brentq(lambda K: 1.2 * scalar_cost(0.1, K) - scalar_cost(1.5, K), 0.6, 1)
    result = rt.tune(problem)
    assert result.converged and result.stable and result.iterations < 60
    assert_allclose([result.policy.K.item(), result.cost], [K, 4 * scalar_cost(1.5, K)], rtol=1e-7)
    low, value, high = (4.8 * scalar_cost(0.1, 0.9 + h) for h in (-1e-5, 0, 1e-5))
    found = problem.evaluate([0.9], order=2)
    assert_allclose(
        np.hstack([found.value, found.gradient, found.hessian[0]]),
        [value, (high - low) / 2e-5, (high - 2 * value + low) / 1e-10],
        rtol=1e-4,
    )


def test_the_worst_case_of_a_nonlinear_family_matches_slsqp():
    def pendulum(t, x, u, p):
        return jnp.array([x[1], p["g"] * jnp.sin(x[0]) + p["b"] * jnp.tanh(u[0] / 20) * 20])

    nominal = rt.Plant(pendulum, dt=0, nx=2, nu=1, params={"g": 10, "b": 1}).sampled(0.05)
    plants = rt.families.corners(nominal, g=(5, 12), b=(0.8, 2))
    shared = {"policy": Linear([[30, 8]]), "cost": rt.costs.Quadratic(1, 0.01), "duration": 4}
    starts = [[0.4, 0], [0, 1.5]]
    each = [rt.Problem(plants=plant, starts=[x], **shared) for plant in plants for x in starts]
    below = {"type": "ineq", "fun": lambda z: [z[2] - one.evaluate(z[:2], 0).value for one in each]}
    expected = minimize(lambda z: z[2], [30, 8, 100], constraints=below, tol=1e-12)
    result = tuned(plants=plants, starts=starts, combine="worst", **shared)
    assert result.converged
    assert_allclose(result.cost, expected.fun, rtol=1e-7)


def test_a_ridge_with_flat_directions_takes_few_steps():
    """Two or three runs tie at the answer, too few to fix all 15 gains firmly."""
    random = np.random.default_rng(0)
    A = 0.95 * np.linalg.qr(random.normal(size=(5, 5)))[0] + 0.01 * random.normal(size=(3, 5, 5))
    B, starts = random.normal(size=(5, 3)) / 2, random.normal(size=(3, 5))

    def costs(z):
        K = z[:15].reshape(3, 5)
        P = [solve_discrete_lyapunov((a - B @ K).T, np.eye(5) + K.T @ K) for a in A]
        return np.einsum("si,pij,sj->ps", starts, P, starts).ravel()

    plants, cost = [rt.Plant.linear(a, B, dt=1) for a in A], rt.costs.Quadratic(1, 1)
    policy = Linear(np.zeros((3, 5)))
    result = tuned(plants=plants, policy=policy, cost=cost, starts=starts, combine="worst")
    below = {"type": "ineq", "fun": lambda z: z[15] - costs(z)}
    first = np.append(1.01 * result.policy.K, result.cost)
    expected = minimize(lambda z: z[15], first, constraints=below, tol=1e-12)
    assert result.converged and result.iterations < 150
    assert_allclose([result.cost, costs(result.policy.K.ravel()).max()], expected.fun, rtol=1e-7)


def test_model_following_places_the_poles():
    A, B = np.array([[0, 1], [-1.2, 2.1]]), np.array([[0], [1]])
    wanted = rt.costs.ModelFollowing([[0, 1], [-0.3, 1.1]])
    result = tuned(
        plants=rt.Plant.linear(A, B, dt=1),
        policy=Linear([[0, 0]]),
        cost=wanted,
        starts=np.eye(2),
        duration=20,
    )
    assert result.converged
    assert_allclose(result.policy.K, control.place(A, B, [0.5, 0.6]), atol=1e-7)


def test_among_many_plants_the_few_that_bind_are_found():
    gains = np.random.default_rng(0).uniform(1, 2, 60)
    gains[[3, 30]] = 0.5, 2.5
    fast, calm = req.PoleDecay(5, hard=False), req.PoleFrequency(10, plants=range(20, 60))
    plants = [rt.Plant.linear(0, b, dt=0) for b in gains]
    result = tuned(plants=plants, policy=Linear(1), requirements=[fast, calm])
    assert result.converged and result.met and set(result.binding) == {(fast, 3), (calm, 30)}
    assert_allclose(result.report.values[0], 4 * gains, rtol=1e-5)


def test_a_converter_in_si_units_from_a_derivative_gain_of_zero():
    plant = rt.Plant.from_system(control.tf([2.4e-5, 12], [1e-9, 4e-6, 1]))
    asked = [req.PhaseMargin(50), req.Overshoot(10), req.SettlingTime(2e-4)]
    result = tuned(
        plants=plant,
        policy=PID(0.01, 100, 0, tf=1e-6),
        scenarios=rt.Scenario(reference=5),
        requirements=asked,
    )
    assert result.met


def test_a_search_that_ends_on_the_edge_of_stability_still_converges():
    """The integral gain only slows the settling, so it falls until its pole is all but at 1."""
    motor = rt.Plant.linear([[0, 1, 0], [0, -1, 1], [0, 0, -50]], [0, 0, 50], [1, 0, 0], dt=0)
    problem = rt.Problem(
        plants=motor.sampled(0.01),
        policy=rt.policies.PID(4, 0.1, 1, tf=0.02),
        scenarios=rt.Scenario(reference=1),
        duration=6,
        requirements=[req.Overshoot(10), req.PhaseMargin(50), req.SettlingTime(1, hard=False)],
    )
    result = rt.tune(problem, restarts=0)
    assert result.converged and result.met and result.report
    assert not rt.validate(problem, rt.policies.PID(40, 0.1, 0.1, tf=0.02))
