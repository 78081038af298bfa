"""Multiple shooting and collocation, against Riccati equations, closed forms and `tune`."""

import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.linalg import solve_continuous_are
from scipy.optimize import minimize_scalar

import robustune as rt
from robustune.costs import Quadratic
from robustune.policies import PID, Linear, Sequence, Timed
from robustune.tuning import collocation, multiple_shooting

both = pytest.mark.parametrize("solve", [multiple_shooting, collocation])


@both
def test_an_open_loop_plan_for_a_plant_that_no_rollout_can_follow(solve):
    """Rounding grows by 1.5²⁰³. The plan is the regulator's own input."""
    problem = rt.Problem(
        plants=rt.Plant.linear(1.5, 1, dt=1),
        policy=Sequence(np.zeros(203)),
        cost=Quadratic(1, 1),
        starts=[[1]],
        duration=203,
    )
    result = solve(problem)
    assert result.converged and result.gap < 1e-9
    assert_allclose(result.cost, 2.63019932, rtol=1e-8)
    assert_allclose(result.policy.u[:, 0], -1.08679955 * 0.41320045 ** np.arange(203), atol=1e-6)
    assert_allclose(result.x[0][0, :, 0], 0.41320045**result.t, atol=1e-6)
    assert problem.but(policy=result.policy).evaluate(order=0).value > 1e6


@both
def test_the_continuous_regulator_from_a_gain_that_grows_by_e_to_the_90(solve):
    A, B = np.array([[0, 1], [36, 0]]), np.array([[0], [1]])
    P = solve_continuous_are(A, B, np.diag([10, 1]), 0.1)
    result = solve(
        rt.Problem(
            plants=rt.Plant.linear(A, B, dt=0),
            policy=Linear([[0, 0]]),
            cost=Quadratic([10, 1], 0.1),
            starts=np.eye(2),
            duration=15,
        )
    )
    assert result.converged and result.stable
    assert_allclose(result.cost, np.trace(P), rtol=1e-6)
    assert_allclose(result.policy.K, 10 * B.T @ P, rtol=1e-5)


@pytest.mark.parametrize(
    ("solve", "dt"), [(multiple_shooting, 0), (multiple_shooting, 0.1), (collocation, 0)]
)
def test_they_agree_with_tune_on_unlike_plants_with_memory_bounds_and_a_discount(solve, dt):
    plant = rt.Plant(lambda t, x, u, p: p * x + u, dt=0, nx=1, nu=1, params=0.8)
    plants = [plant, plant.with_params(0.5)]
    problem = rt.Problem(
        plants=[plant.sampled(dt), plant.sampled(dt).with_delay(0.2)] if dt else plants,
        policy=PID(2, 1, 0, tf=0.1).fixed("kd").bounded(ki=(1, None)),
        cost=rt.costs.Tracking(1, 0.1),
        terminal=lambda s: (s.x[0] - s.r[0]) ** 2,
        scenarios=[rt.Scenario(start=[1]), rt.Scenario(reference=0.5)],
        weights=[[1, 2], [3, 0.5]],
        discount=0.95,
        duration=3.7,
    )
    result, wanted = solve(problem), rt.tune(problem)
    assert result.converged and wanted.policy.ki == result.policy.ki == 1
    assert_allclose(result.policy.kp, wanted.policy.kp, rtol=1e-5)
    assert_allclose(result.plant_costs, wanted.plant_costs, rtol=1e-5)
    run = rt.simulate(problem.plants[1], result.policy, start=[1], duration=3.7)
    assert_allclose(result.x[1][0, [0, -1]], run.x[[0, -1]], atol=1e-6)


@pytest.mark.parametrize(
    ("solve", "policy"),
    [
        (multiple_shooting, Timed(np.zeros(15), hold=3, blend=True).bounded(u=(-0.7, None))),
        (collocation, Linear(np.full((40, 1, 1), 0.5)).fixed(K=np.arange(40)[:, None, None] < 3)),
    ],
)
def test_policies_that_go_by_the_clock_agree_with_tune(solve, policy):
    """Spans share some of the blocks, and the plants differ in their number of states."""
    plant = rt.Plant.linear(1.05, 0.2, dt=1)
    given = {"cost": Quadratic(1, 1), "starts": [[1]], "duration": 40}
    problem = rt.Problem(plants=[plant, plant.with_delay(1)], policy=policy, **given)
    result, wanted = solve(problem), rt.tune(problem)
    assert result.converged
    assert_allclose(result.cost, wanted.cost, rtol=1e-7)


def test_collocation_integrates_across_a_saturation():
    """x falls at 1 until K x = 1, and then decays."""

    def exact(K):
        tail = (1 + 0.1 * K**2) * (1 - np.exp(-2 * (K + 1))) / (2 * K**3)
        return (1 + 0.1 * K**2) * (27 - K**-3) / 3 + tail

    plant = rt.Plant.linear(0, 1, dt=0).with_saturation((-1, 1))
    given = {"policy": Linear(1), "cost": Quadratic(1, 0.1), "starts": [[3]], "duration": 4}
    result = collocation(scalar(plants=plant, **given))
    best = minimize_scalar(exact, bounds=(0.34, 3), options={"xatol": 1e-9})
    assert result.converged and "integrated" in result.status
    assert_allclose([result.policy.K.item(), result.cost], [best.x, best.fun], rtol=1e-5)


def test_a_guess_leads_to_the_papers_swing_up():
    def pendulum(t, x, u, params):
        turn = (u[0] - 4.905 * jnp.sin(x[0])) / 0.3342
        return jnp.array([x[0] + 0.01 * x[1] + 0.00005 * turn, x[1] + 0.01 * turn])

    t = np.linspace(0, 5, 101)
    angle = np.interp(t, [0, 0.65, 1.5, 2.35, 3.5], [0, -0.4, 0.9, -1.45, np.pi])
    problem = rt.Problem(
        plants=rt.Plant(pendulum, dt=0.01, nx=2, nu=1),
        policy=Sequence(np.zeros(500)),
        cost=Quadratic([0.0005, 0], 0.005, goal=[np.pi, 0]),
        starts=[[0, 0]],
        duration=5,
    )
    result = multiple_shooting(problem, guess=np.column_stack([angle, np.gradient(angle, t)]))
    assert result.converged
    assert_allclose(result.cost, 3.538477093, rtol=1e-8)


def test_the_default_segments_are_short_enough_for_a_pendulum_that_falls_quickly():
    plant = rt.Plant(lambda t, x, u, p: [x[1], 60 * jnp.sin(x[0]) + u[0]], dt=0, nx=2, nu=1)
    problem = rt.Problem(
        plants=plant.sampled(0.01),
        policy=Linear([[0, 0]]),
        cost=Quadratic(1, 0.001),
        starts=[[0.5, 0]],
        duration=20,
    )
    result = multiple_shooting(problem)
    assert result.converged and result.stable and result.t[1] < np.log(2) / np.sqrt(60) + 0.011
    assert_allclose(
        problem.but(policy=result.policy).evaluate(order=0).value, result.cost, rtol=1e-7
    )


def scalar(**changes):
    given = {"plants": rt.Plant.linear(1, 1, dt=0), "policy": Linear(0), "cost": Quadratic(1, 1)}
    return rt.Problem(**given | {"starts": [[1]], "duration": 2} | changes)


def test_a_run_that_is_cut_short_is_not_converged_and_goes_on_from_its_checkpoint(tmp_path):
    whole = collocation(scalar())
    cut = collocation(scalar(), max_iterations=whole.iterations - 2, checkpoint=tmp_path / "run")
    assert not cut.converged and cut.iterations == whole.iterations - 2
    rest = collocation(scalar(), checkpoint=tmp_path / "run")
    assert rest.converged and "went on" in rest.status and rest.iterations < whole.iterations / 2
    assert_allclose(rest.cost, whole.cost, rtol=1e-6)


@pytest.mark.parametrize(
    ("changes", "options", "message"),
    [
        ({"duration": None}, {}, "infinite horizon"),
        ({"combine": "worst"}, {}, "worst"),
        ({"until": "best"}, {}, "cannot follow events"),
        ({"constraints": rt.constraints.Path(lambda s: s.u, low=0)}, {}, "constraints"),
        ({"plants": rt.Plant.linear(1, 1, dt=1), "noise": rt.Noise(measurement=1)}, {}, "Noise"),
        ({}, {"guess": np.zeros((5, 2))}, r"shape \(times, 1\)"),
    ],
)
def test_refusals(changes, options, message):
    with pytest.raises(ValueError, match=message):
        multiple_shooting(scalar(**changes), **options)
