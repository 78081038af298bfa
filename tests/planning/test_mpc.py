import copy
import functools
import runpy
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest
from models import riccati
from numpy.testing import assert_allclose
from scipy.optimize import minimize

import robustune as rt
from robustune.planning import MPC, MPCWarning

Quadratic, Tracking, Path_ = rt.costs.Quadratic, rt.costs.Tracking, rt.constraints.Path
A, B = np.array([[1, 0.1], [0, 1]]), np.array([[0.005], [0.1]])
MASS, COST = rt.Plant.linear(A, B, dt=0.1), Quadratic(1, 0.1)
GAINS = 0.6, 1.5
MASSES = [rt.Plant.linear(A, gain * B, dt=0.1) for gain in GAINS]


def planned_cost(x0, input_of, weights=(0.5, 0.5), steps=6):
    """Over MASSES with their own regulators after the horizon, given `input_of(model, k, x)`."""
    total = 0
    for i, gain in enumerate(GAINS):
        x, P = np.array(x0, float), riccati(A, gain * B, np.eye(2), 0.1 * np.eye(1))[0]
        for k in range(steps):
            u = input_of(i, k, x)
            total, x = total + weights[i] * (x @ x + 0.1 * u**2), A @ x + gain * B[:, 0] * u
        total += weights[i] * x @ P @ x
    return total


@functools.cache
def limited():
    return MPC(MASSES, COST, horizon=0.6, limits=(-1, 1), weights=[3, 1])


def test_with_one_model_it_is_the_regulator_on_states_that_it_cannot_measure(backend):
    plant = MASS.with_delay(0.3).with_input_filter(8, 0.7)
    K = rt.lqr(plant, COST).K
    m, z, wanted = plant.model.matrices(), np.eye(plant.nx)[0], []
    for _ in range(20):
        wanted.append(-K @ z)
        z = m.A @ z + m.B @ wanted[-1]
    mpc = MPC(plant, COST, horizon=0.2, backend=backend)  # shorter than the delay
    run = rt.simulate(plant, mpc, start=[1, 0], duration=2, backend=backend)
    assert_allclose(run.u, wanted, atol=1e-8)
    assert all(step.converged and step.ok for step in run.decisions) and mpc.last is None


def test_shared_inputs_within_limits_match_a_direct_search():
    mpc = limited().fresh()
    u = mpc.step([0.9, -0.3])
    wanted = minimize(
        lambda us: planned_cost([0.9, -0.3], lambda i, k, x: us[k], (0.75, 0.25)),
        np.zeros(6),
        bounds=[(-1, 1)] * 6,
        tol=1e-14,
    )
    assert u == -1 and mpc.last.converged
    assert_allclose(mpc.last.cost, wanted.fun, rtol=1e-9)
    assert_allclose(mpc.last.inputs[1, :, 0], wanted.x, atol=1e-4)
    assert_allclose(mpc.last.states[1][1], A @ [0.9, -0.3] - 1.5 * B[:, 0])


def test_own_inputs_after_the_shared_ones_and_then_a_tuned_gain():
    mpc = MPC(MASSES, COST, horizon=0.6, shared=0.1, free=0.3, gain=[1, 1])
    mpc.step([1, 0.5])

    def cost(p):
        return planned_cost([1, 0.5], lambda i, k, x: p[k and 2 * i + k] if k < 3 else -p[5:] @ x)

    wanted = minimize(cost, np.ones(7), tol=1e-12)
    assert mpc.last.converged
    assert_allclose(mpc.last.cost, wanted.fun, rtol=1e-9)
    assert_allclose(mpc.last.gain[0], wanted.x[5:], rtol=1e-3)
    assert_allclose(mpc.last.inputs[:, :3, 0], wanted.x[[[0, 1, 2], [0, 3, 4]]], atol=1e-4)


def test_models_that_part_match_a_direct_search_under_limits_and_constraints():
    plants = [MASSES[0], MASS.with_delay(0.1), MASSES[1]]
    rule = Path_(lambda s: s.x[1], low=-0.3)
    options = {"limits": (-1.2, 1), "constraints": rule, "weights": [3, 1, 1], "terminal": None}
    mpc = MPC(plants, Quadratic([9, 1], 0.1), horizon=0.6, shared=0.2, **options)
    mpc.step([1, 0])

    def runs(p):
        u = np.hstack([np.tile(p[:2], (3, 1)), p[2:].reshape(3, 4)])
        x, felt = [np.tile([1.0, 0], (3, 1))], np.array([0.6 * u[0], [0, *u[1, :-1]], 1.5 * u[2]])
        for push in felt.T:
            x.append(x[-1] @ A.T + np.outer(push, B))
        return u, np.array(x)

    def cost(p):
        u, x = runs(p)
        return ((x[:-1] ** 2 @ [9, 1]).sum(0) + 0.1 * (u**2).sum(1)) @ [0.6, 0.2, 0.2]

    kept = {"type": "ineq", "fun": lambda p: runs(p)[1][..., 1].ravel() + 0.3}
    wanted = minimize(cost, np.zeros(14), bounds=[(-1.2, 1)] * 14, constraints=kept, tol=1e-13)
    assert mpc.last.converged and mpc.last.inputs.min() == -1.2
    assert_allclose(mpc.last.states[2][:, 1].min(), -0.3, atol=1e-8)
    assert_allclose(mpc.last.cost, wanted.fun, rtol=1e-8)
    assert_allclose(mpc.last.inputs[..., 0], runs(wanted.x)[0], atol=1e-4)


def test_controllers_that_share_their_code_keep_their_own_numbers():
    first = limited().fresh()
    other = MPC(MASSES[::-1], Quadratic(2, 0.2), horizon=0.6, limits=(-9, 9), weights=[1, 3])
    wanted = minimize(
        lambda us: planned_cost([0.9, -0.3], lambda i, k, x: us[k], (0.75, 0.25)), np.zeros(6)
    )
    assert other.step([0.9, -0.3]) < -1 == copy.deepcopy(first).step([0.9, -0.3])
    assert_allclose(other.last.cost, 2 * wanted.fun, rtol=1e-8)
    assert first.last is None


def test_a_gain_alone_is_tuned_to_the_regulators():
    mpc = MPC(MASS, COST, horizon=2, free=0, gain=[0, 0])
    u, K = mpc.step([1, 0.5]), riccati(A, B, np.eye(2), 0.1 * np.eye(1))[1]
    assert_allclose(mpc.last.gain, K, rtol=1e-6)
    assert_allclose(u, -K @ [1, 0.5], rtol=1e-6)


def pendulum(t, x, u, params):
    return x + 0.05 * jnp.array([x[1], u[0] - 10 * jnp.sin(x[0])])


def test_a_learned_terminal_cost_follows_the_reference_to_another_operating_point():
    plant = rt.Plant(pendulum, dt=0.05, nx=2, nu=1)
    mpc = MPC(plant, Tracking(1, 0.01), horizon=0.1, terminal="learned")
    run = rt.simulate(plant, mpc, scenario=rt.Scenario(reference=[np.pi, 0]), duration=15)
    assert_allclose(run.x[-1], [np.pi, 0], atol=1e-6)
    for _ in range(100):
        mpc.step([np.pi, 0], [np.pi, 0])
    top, bottom = (rt.lqr(plant, Quadratic(1, 0.01), at=[at, 0]).K[0, 0] for at in (np.pi, 0))
    assert_allclose(-mpc.step([np.pi + 1e-4, 0], [np.pi, 0]) / 1e-4, top, rtol=1e-3)
    assert top > 2 * bottom


def test_the_warm_start_leaves_little_to_do_and_a_budget_is_kept():
    plant, cost = rt.Plant(pendulum, dt=0.05, nx=2, nu=1), Quadratic(1, 0.01, goal=[np.pi, 0])
    mpc = MPC(plant, cost, horizon=2, limits=(-6, 6), max_iterations=3)
    run = rt.simulate(plant, mpc, start=[0, 0], duration=8)
    first, *_, last = run.decisions
    assert first.ok and not first.converged and "iteration limit" in first.status
    assert max(step.iterations for step in run.decisions) == 3 and abs(run.u).max() == 6
    assert last.converged and np.mean([step.iterations for step in run.decisions[30:]]) < 1.5
    assert_allclose(run.x[-1], [np.pi, 0], atol=1e-2)


def test_no_offset_under_model_error():
    def plant(b):
        return rt.Plant.linear(0.5, b, dt=1)

    def end(mpc, b):
        return rt.simulate(plant(b), mpc, scenario=rt.Scenario(reference=1), duration=250).y[-1, 0]

    mpc = MPC([plant(0.9), plant(1.1)], Tracking(1, 1), horizon=5, offset_free=True)
    assert_allclose([end(mpc, 0.8), end(mpc, 1.2)], 1, atol=1e-7)
    # Without the option it finds the cheapest rest, where (x - 1)² + (x / 2)² is least.
    assert_allclose(end(MPC(plant(1), Tracking(1, 1), horizon=1), 1), 0.8, atol=1e-7)


def test_no_offset_from_one_sensor_under_a_load_with_a_spare_input():
    def plant(gain):
        return rt.Plant.linear(A, np.hstack([gain * B, 0.5 * B, B]), [1, 0], dt=0.1, nw=1)

    mpc = MPC([plant(1), plant(1.3)], Quadratic(1, 0.1, goal=[2, 0]), horizon=0.5, offset_free=1)
    scenario = rt.Scenario(start=[0, 1], disturbance=0.7)
    run = rt.simulate(plant(0.8), mpc, scenario=scenario, duration=40)
    assert_allclose(run.x[-1], [2, 0], atol=1e-6)
    assert abs(run.u[-1]).max() < 2


def test_no_offset_in_awkward_units():
    def plant(gain):  # metres as 1e-6, newtons as 1e5
        return rt.Plant.linear([[1, 0.1], [0, 0.9]], gain * 1e-11 * B, [1, 0], dt=0.1)

    mpc = MPC(plant(1), Tracking(1e22, 0.1), horizon=1, offset_free=True)
    run = rt.simulate(plant(1.2), mpc, scenario=rt.Scenario(reference=1e-6), duration=25)
    assert_allclose(run.y[-1], 1e-6, rtol=1e-7)


def test_a_nonlinear_sensor_with_more_outputs_than_it_needs():
    def sensor(t, x, w, params):
        return jnp.array([jnp.sin(x[0]), jnp.cos(x[0])])

    plant = rt.Plant(pendulum, dt=0.05, nx=2, nu=1, observe=sensor)
    mpc = MPC(plant, Tracking(1, 0.01), horizon=0.2, at=[np.pi, 0])
    scenario = rt.Scenario(start=[2.9, 0], reference=[0, -1])
    assert_allclose(
        rt.simulate(plant, mpc, scenario=scenario, duration=10).x[-1], [np.pi, 0], atol=1e-5
    )


def test_a_cost_on_the_change_of_input_is_the_regulator_that_remembers_it():
    mpc = MPC(MASS, Quadratic(1) + (lambda s: (s.u - s.memory) @ (s.u - s.memory)), horizon=0.2)
    joined = np.block([[A, B], [0, 0, 1]]), np.vstack([B, 1])
    K = riccati(*joined, np.diag([1.0, 1, 0]), np.eye(1))[1]
    assert_allclose(mpc.step([1, 0], applied=0.3), 0.3 - K @ [1, 0, 0.3])
    before = mpc.last.u[0]
    assert_allclose(mpc.step([0.5, 1]), before - K @ [0.5, 1, before])


def test_the_models_own_rate_limit_and_saturation_are_kept_as_constraints():
    plant = MASS.with_rate_limit(5).with_saturation((-1, 1))
    mpc = MPC(plant, COST, horizon=1)
    run = rt.simulate(plant, mpc, start=[2, 0], duration=4)
    assert all(step.converged for step in run.decisions)
    assert_allclose(run.u[:3, 0], [-0.5, -1, -1], atol=1e-7)
    assert abs(np.diff(run.u[:, 0])).max() <= 0.5 + 1e-15


def test_with_noise_it_is_the_lqg_controller():
    plant = rt.Plant.linear(A, np.hstack([B, B]), [1, 0], dt=0.1, nw=1)
    noise, rng = rt.Noise(process=1, measurement=0.01), np.random.default_rng(0)
    mpc, M, K = (
        MPC(plant, COST, horizon=0.1, noise=noise),
        rt.linear.kalman(plant, noise).M,
        rt.lqr(plant, COST).K,
    )
    x = np.zeros(2)
    for y in np.r_[np.zeros(150), rng.normal(size=10)]:
        x = x + M[:, 0] * (y - x[0])
        assert_allclose(mpc.step(y), -K @ x, atol=1e-7)
        x = (A - B @ K) @ x


def test_a_preview_acts_early_and_the_clock_reaches_the_cost():
    mpc = MPC(MASS, Tracking([1, 0], 0.01), horizon=1, terminal=None)
    assert mpc.step([0, 0], [[0, 0]] * 5 + [[1, 0]]) > 0.1
    by_time = MPC(
        MASS, lambda s: (s.x[0] - (s.t > 0.75)) ** 2 + 0.01 * s.u[0] ** 2, horizon=1, terminal=None
    )
    inputs = [by_time.step([0, 0]) for _ in range(4)]
    assert_allclose(inputs[3], mpc.last.u, rtol=1e-7)


def test_constraints_hold_on_every_model_and_it_recovers_when_they_cannot():
    rules = [Path_(lambda s: s.x[1], low=-0.5), Path_(lambda s: s.x[0], low=0.2, penalty=100)]
    mpc = MPC(MASSES, COST, horizon=1, limits=(-2, 2), constraints=rules)
    for plant in MASSES:
        run = rt.simulate(plant, mpc, start=[2, 0], duration=10)
        assert -0.5 - 1e-8 < run.x[:, 1].min() < -0.45
        assert all(step.converged and step.met for step in run.decisions)
    assert_allclose(run.x[-1, 0], 0.2 * 100 / 101, atol=2e-3)
    with pytest.warns(MPCWarning, match="cannot be met"):
        run = rt.simulate(MASSES[0], mpc, start=[2, -1], duration=2)
    first, last = run.decisions[0], run.decisions[-1]
    assert not first.ok and not first.met and "constraints[0] is missed by 0.38" in first.status
    assert run.u[0] == 2 and last.ok and last.converged


def test_weights_find_the_right_model_keep_their_floor_and_follow_a_change():
    plants = [MASS, MASS.with_delay(0.2), MASSES[1]]  # the batches are not in this order
    mpc = MPC(plants, COST, horizon=0.5, adapt=0.3, floor=0.05)
    for plant, wanted in zip(plants, 0.05 + 0.85 * np.eye(3), strict=True):
        run = rt.simulate(plant, mpc, start=[1, 0], duration=2)
        assert_allclose(run.decisions[0].weights, 1 / 3)
        assert_allclose(run.decisions[-1].weights, wanted, atol=1e-6)
    x = np.array([1.0, 0])
    for k in range(60):
        x = A @ x + (1 if k < 30 else 1.5) * B @ mpc.step(x) + [0.1, 0] * np.array(k == 30)
    assert mpc.last.weights.argmax() == 2


def test_the_example(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    runpy.run_path(str(Path(__file__).parents[2] / "examples/adaptive_mpc.py"), run_name="__main__")
    printed = capsys.readouterr().out
    assert printed.count("nominal MPC loses") == printed.count("adaptive MPC holds") == 2


@pytest.mark.parametrize("bad", [[np.nan, np.nan], [np.inf, -0.05], [1e200, 1e200]])
def test_a_bad_measurement_is_reported_and_leaves_no_trace(bad):
    clean, mpc, x = limited().fresh(), limited().fresh(), np.array([0.2, 0.1])
    for k in range(8):
        wanted = clean.step(x)
        if k in (0, 3):
            with pytest.warns(MPCWarning):
                u = mpc.step(bad)
            assert not mpc.last.ok and abs(u) <= 1
            assert k == 0 or abs(u - wanted) < 0.2
        else:
            assert_allclose(mpc.step(x), wanted, atol=1e-7)
            assert mpc.last.ok
        x = A @ x + B @ wanted


def test_a_model_that_is_undefined_for_a_while():
    plant = rt.Plant(lambda t, x, u, params: jnp.sqrt(x) + u, dt=1, nx=1, nu=1)
    mpc = MPC(plant, Quadratic(1, 1, goal=1), horizon=4, limits=(-0.1, 0.1), at=[1])
    good = mpc.step(1.2)
    for _ in range(6):
        with pytest.warns(MPCWarning, match="solve failed"):
            assert abs(mpc.step(-1)) <= 0.1
        assert np.isnan(mpc.last.cost) and not mpc.last.converged
    assert_allclose(mpc.step(1.2), good)


def test_a_first_plan_that_overflows_and_an_input_that_was_overridden():
    plant = rt.Plant(lambda t, x, u, params: x + x**3 + u, dt=1, nx=1, nu=1)
    mpc = MPC(plant, Quadratic(1, 1), horizon=20)
    assert mpc.step(1) < -1 and mpc.last.converged
    with pytest.warns(MPCWarning):
        mpc.step(np.nan, applied=-1.5)
    assert_allclose(mpc.last.states[0][0], 0.5)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"horizon": 0.25}, "2.5 steps"),
        ({"free": 5}, "to the horizon, 10"),
        ({"shared": 0}, "from 1 up"),
        ({"terminal": "LQ"}, "'lqr', 'learned'"),
        ({"gain": [1, 1]}, "needs a `free`"),
        ({"gain": [[1], [1]], "free": 0.1}, "transpose"),
        ({"floor": 0.1}, "needs `adapt`"),
        ({"floor": 0.6, "adapt": True}, "under 0.5"),
        ({"weights": [1]}, "weights has shape"),
        ({"limits": ([0, 0], 1)}, "one for each input"),
        ({"start": [1, 2, 3]}, "3 numbers"),
        ({"noise": rt.Noise(measurement=1)}, "give both"),
        ({"constraints": [lambda s: s.x]}, "constraints.Path"),
        ({"plants": rt.Plant.linear(1, 1, dt=0)}, "continuous"),
        ({"plants": rt.Plant.linear(2, 0, dt=0.1)}, "does not suit plants\\[0\\]"),
        ({"plants": rt.Plant(lambda t, x, u, p: x + 1, dt=0.1, nx=1, nu=1)}, "No equilibrium"),
    ],
)
def test_refusals(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        MPC(**{"plants": MASSES, "cost": COST, "horizon": 1} | options)


def test_a_refused_step_changes_nothing():
    mpc = limited().fresh()
    for args, message in [
        (([1, 2, 3],), "2 outputs"),
        ((None,), "Give NaN"),
        (([1, 2], [1, 0]), "does not read it"),
        (([1, 2], [np.nan, 0]), "finite"),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            mpc.step(*args)
    assert mpc.last is None
    with pytest.raises(ValueError, match="must agree"):
        rt.simulate(rt.Plant.linear(A, B, dt=0.2), mpc, start=[1, 0], duration=1)
