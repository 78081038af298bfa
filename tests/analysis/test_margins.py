import control
import jax.numpy as jnp
import numpy as np
import pytest
from agreement import normal
from hypothesis import given, settings
from hypothesis import strategies as st
from models import MASS, pendulum
from numpy.testing import assert_allclose
from scipy import signal

import robustune as rt
from robustune.policies import Linear, StateSpace


def ratio(numerator, denominator):
    return rt.Plant.from_system(control.tf(numerator, denominator))


def test_the_papers_delay_margins():
    assert 0.021 < rt.margins(MASS, Linear([972.986582, 53.783604])).delay < 0.022
    assert 0.060 < rt.margins(MASS, Linear([141, 18])).delay < 0.061
    assert 0.011 < rt.margins(MASS.with_delay(0.049), Linear([141, 18])).delay < 0.012


def test_an_unstable_loop_has_a_negative_phase_margin():
    found = rt.margins(ratio([50], [5, 10.25, 6.25, 1]), Linear(1))
    assert not found.stable
    assert found.phase_deg == pytest.approx(-35.062, abs=1e-3)
    assert (found.gain_db, found.delay, found.disk) == ((0, 0), 0, 0)


def test_several_crossovers():
    controller = signal.tf2ss(
        [0.403964, -0.321897, 0.559368, 0.093228], [0.027155, 0.305489, 0.804879, 1]
    )
    found = rt.margins(ratio([1], [1, 0, 2, 0, 0]), StateSpace(*controller))
    assert found.stable
    assert found.delay == pytest.approx(0.765, abs=5e-4)


@pytest.mark.parametrize(("peak", "crossovers"), [(0.8, 0), (1.0001, 2)])
def test_a_sharp_peak_crosses_only_if_it_passes_1(peak, crossovers):
    found = rt.margins(ratio([peak * 2e-4, 0], [1, 2e-4, 1]), Linear(1))
    assert len(found.gain_crossovers) == crossovers


def test_an_exact_delay_in_continuous_time():
    plant = rt.Plant.linear(0, 1, dt=0)
    found = rt.margins(plant.with_delay(0.5), Linear(1))
    assert_allclose([found.delay, found.phase_deg], [np.pi / 2 - 0.5, 90 - np.degrees(0.5)])
    assert_allclose(found.gain_db, [-np.inf, 20 * np.log10(np.pi)])
    assert rt.margins(plant.with_delay(1.5707), Linear(1)).stable
    assert not rt.margins(plant.with_delay(1.5709), Linear(1)).stable


def test_a_nonlinear_loop_is_linearised_at_its_equilibrium():
    plant = rt.Plant(pendulum, dt=0, nx=2, nu=1, params=10)
    policy = rt.policies.Function(lambda t, y, r, K: -5 * jnp.tanh(K @ y / 5), [30, 4])
    found, linear = rt.margins(plant, policy), rt.margins(ratio([4, 30], [1, 0, -10]), Linear(1))
    assert_allclose(found.gain_db, [20 * np.log10(1 / 3), np.inf], rtol=1e-6)
    assert_allclose([found.phase_deg, found.disk], [linear.phase_deg, linear.disk], rtol=1e-6)
    assert rt.margins(plant, Linear([0, 1]), at=[3, 0]).stable


@settings(max_examples=25)
@given(st.integers(0, 999), st.sampled_from([0, 0.1]))
def test_each_loop_goes_unstable_just_past_its_gain_margin(seed, dt):
    A, B = normal(4, 4, seed=seed), normal(4, 2, seed=seed)
    K = (rt.linear.dare if dt else rt.linear.care)(A, B, 1, 1).K
    found = rt.margins(rt.Plant.linear(A, B, dt=dt), Linear(K))

    def stable(i, db):
        poles = np.linalg.eigvals(
            A - B @ (np.where(np.arange(2) == i, 10 ** (db / 20), 1)[:, None] * K)
        )
        return abs(poles).max() < 1 if dt else poles.real.max() < 0

    for i, loop in enumerate(found.loops):
        low, high = np.clip(loop.gain_db, -100, 100)
        assert all(stable(i, db) for db in np.linspace(low + 1e-4, high - 1e-4, 50))
        assert not any(stable(i, db + 1e-4 * np.sign(db)) for db in loop.gain_db if np.isfinite(db))


def test_responses_and_disk_margin_match_python_control():
    P = control.ss(normal(3, 3) - 3 * np.eye(3), normal(3, 1), normal(2, 3), 0)
    policy, omega = StateSpace(-1, [[1, 2]], 0.5, [[0.3, -0.2]]), np.geomspace(0.01, 100, 2000)
    K, response = (
        policy.to_system(0),
        rt.analysis.frequency_response(rt.Plant.from_system(P), policy, omega),
    )
    wanted = {
        "loop": K * P,
        "complementary": control.feedback(K * P),
        "control_sensitivity": control.feedback(K, P),
        "disturbance_sensitivity": control.feedback(P, K),
    }
    for name, system in wanted.items():
        assert_allclose(
            getattr(response, name), np.moveaxis(system(1j * omega, squeeze=False), 2, 0)
        )
    disk = control.disk_margins(K * P, omega)[0]
    assert rt.margins(rt.Plant.from_system(P), policy).disk == pytest.approx(disk, rel=1e-3)


def test_a_gain_margin_at_zero_frequency_far_below_the_closed_loops_poles():
    plant = rt.Plant.linear(np.diag([1e-3, -1]), np.eye(2), dt=0)
    assert_allclose(rt.margins(plant, Linear(np.diag([10, 1]))).gain_db, [-80, np.inf])


@pytest.mark.parametrize("inputs", [1, 2])
def test_a_long_delay_only_turns_the_phase(inputs):
    plant = rt.Plant.linear(np.eye(inputs), np.eye(inputs), dt=1).with_delay(n := 100 // inputs)
    found = rt.margins(plant, Linear(1e-3 * np.eye(inputs)))
    assert_allclose(found.gain_db[1], 20 * np.log10(2e3 * np.sin(np.pi / (4 * n + 2))))
    P = rt.analysis.frequency_response(plant, Linear(np.eye(inputs)), 0.3).plant
    assert_allclose(P[0], np.eye(inputs) * np.exp(-0.3j * n) / np.expm1(0.3j), atol=1e-14)


def test_a_closed_loops_step_and_its_result_as_the_policy():
    plant = rt.Plant.linear([[0, 1], [0, 0]], [0, 1], dt=0)
    design = rt.lqr(plant, rt.costs.Quadratic([1, 0], 1))  # s² + √2 s + 1
    found = rt.analysis.step_metrics(plant, design, output=0)
    assert_allclose([found.final, found.overshoot], [1, 100 * np.exp(-np.pi)])
    assert rt.margins(plant, design).phase_deg == pytest.approx(65.5302, abs=1e-4)
    with pytest.raises(ValueError, match="output="):
        rt.analysis.step_metrics(plant, design)


def test_an_inverse_response():
    found = rt.analysis.step_metrics(ratio([-1, 1], [1, 1, 1]))
    assert_allclose([found.overshoot, found.undershoot], [20.87, 28.02], atol=0.005)
    assert found.settling_time == pytest.approx(8.993, abs=5e-4)


def test_step_times_of_a_lag_and_of_an_integrator():
    assert rt.analysis.step_metrics(ratio([1], [1, 1, 0])).settling_time == np.inf
    for plant, tolerance in (
        (ratio([-3], [1, 1]).with_delay(2), 1e-9),
        (ratio([-3], [1, 1]).sampled(0.01).with_delay(2), 0.01),
    ):
        found = rt.analysis.step_metrics(plant)
        assert_allclose(
            [found.final, found.rise_time, found.settling_time],
            [-3, np.log(9), 2 + np.log(50)],
            atol=tolerance,
        )


@pytest.mark.parametrize("delay", [0, 0.1])
def test_inputs_that_share_a_chain_of_integrators(delay):
    A, B, K = np.eye(4, k=1), np.eye(4)[:, [3, 3]], np.array([[0.5, 2, 3, 2]] * 2)
    found = rt.margins(rt.Plant.linear(A, B, dt=0).with_delay(delay), Linear(K))
    omega = np.linspace(0.01, 20, 100_000)
    one = np.polyval(K[0, ::-1], 1j * omega) / omega**4 * np.exp(-1j * omega * delay)
    L = one / (1 + one)
    crossed = L[:-1][np.diff(abs(L) > 1)]
    assert len(found.loops[0].gain_crossovers) == len(crossed)
    assert found.phase_deg == pytest.approx(np.degrees(abs(np.angle(-crossed)).min()), abs=0.05)
