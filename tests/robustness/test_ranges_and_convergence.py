import jax.numpy as jnp
import numpy as np
import pytest
from models import MASS, pendulum
from numpy.testing import assert_allclose
from scipy.linalg import expm, solve_discrete_lyapunov

import robustune as rt
from robustune.robustness import convergence, cycle, stable_range

GAIN, IDLE = rt.policies.Linear(1), rt.policies.Linear([[0, 0]])


def first_order(a=1.2, b=1.0):
    return rt.Plant.linear(a, b, dt=1)


def test_each_parameter_alone_and_all_together():
    found = stable_range(first_order, GAIN, a=(0.2, 2.2), b=(0, 3))  # stable if |a - b| < 1
    assert_allclose([found.each["a"], found.each["b"]], [(0.2, 2), (0.2, 2.2)], atol=1e-5)
    assert 0.3999 < found.share < 0.4
    assert 1 <= abs(found.critical["a"] - found.critical["b"]) < 1.0001
    assert all(
        rt.stability(p, GAIN).stable for p in rt.families.corners(first_order, **found.joint)
    )


def test_a_gap_of_instability_ends_the_range_though_both_ends_are_stable():
    def plant(k=1.0):
        return first_order(1.5 + 0.51 / (1 + 100 * (k - 3) ** 2))

    found = stable_range(plant, GAIN, k=(0, 10))
    assert_allclose(found.each["k"], (0, 3 - np.sqrt(0.0002)), atol=1e-5)
    assert found.each["k"][1] < 3 - np.sqrt(0.0002) < found.critical["k"]


def test_a_nonlinear_plant_whose_equilibrium_moves():
    def f(t, x, u, params):
        return x + u + params["load"] - 0.5 * x**2

    plant = rt.Plant(f, dt=1, nx=1, nu=1, params={"load": 0.0})
    # The pole is 1 - sqrt(1 + 2 load), so it meets a fold on one side and -1 on the other.
    assert_allclose(stable_range(plant, GAIN, load=(-1, 2)).each["load"], (-0.5, 1.5), atol=1e-4)


def test_the_largest_stable_delay_is_21_samples():
    def late(steps=0):
        return MASS.with_delay(0.001 * int(steps))

    policy = rt.policies.Linear([[972.986582, 53.783604]])
    assert int(stable_range(late, policy, steps=(0, 30), samples=4).each["steps"][1]) == 21
    refused = stable_range(late, policy, steps=(0, 30), test="singular-value")
    assert not refused.stable and not refused.each
    assert_allclose(refused.figure, 1.574678, rtol=1e-6)


@pytest.mark.parametrize(("dt", "diagonal", "edge"), [(1, 0.5, 0.75), (0, -1, 2)])
def test_singular_values_are_more_cautious(dt, diagonal, edge):
    def sheared(c):
        return rt.Plant.linear([[diagonal, c], [0, diagonal]], [0, 1], dt=dt)

    assert stable_range(sheared, IDLE, c=(-3, 3)).share == 1
    cautious = stable_range(sheared, IDLE, c=(-3, 3), test="singular-value")
    assert_allclose(cautious.each["c"], (-edge, edge), rtol=1e-5)


def test_a_nominal_value_outside_its_range_is_refused():
    with pytest.raises(ValueError, match="values, not errors"):
        stable_range(first_order, GAIN, a=(-0.1, 0.1))


def test_a_linear_loop_with_a_delay_matches_its_matrices(backend):
    plant, policy = rt.Plant.linear(0.9, 1, dt=0.1).with_delay(0.2), rt.policies.Linear(0.2)
    options = {"start": [1], "duration": 60, "backend": backend}
    found = convergence(plant, policy, cost=rt.costs.Quadratic(1, 0), **options)
    A = np.array([[0.9, 1, 0], [0, 0, 1], [-0.2, 0, 0]])
    assert_allclose(found.stretch, np.linalg.norm(A, 2))
    assert_allclose(found.growth, np.linalg.norm(np.linalg.matrix_power(A, 600), 2))
    assert_allclose(found.exponent, 10 * np.log(abs(np.linalg.eigvals(A)).max()), rtol=0.02)
    assert_allclose(found.value[0], solve_discrete_lyapunov(A.T, np.diag([1, 0, 0]))[0, 0])
    assert found.converges and found.value_falls and not found.contracts


def test_the_logistic_map_has_exponent_log_2():
    plant = rt.Plant(lambda t, x, u, p: 4 * x * (1 - x) + u, dt=1, nx=1, nu=1)
    found = convergence(plant, rt.policies.Linear(0), start=[0.3], duration=5000)
    assert_allclose(found.exponent, np.log(2), rtol=5e-3)
    assert not found.converges and found.growth == np.inf


def test_the_value_of_a_model_stops_falling_on_a_plant_too_far_from_it():
    def upright(pull):
        return rt.Plant(pendulum, dt=0, nx=2, nu=1, params=pull).sampled(0.02)

    policy, cost = rt.policies.Linear([[20, 6]]), rt.costs.Quadratic(1, 0.01)
    common = {"start": [0.3, 0], "duration": 10, "cost": cost, "model": upright(10.0)}
    assert convergence(upright(11.0), policy, **common).value_falls
    assert not convergence(upright(21.0), policy, **common).value_falls
    assert not convergence(upright(10.0).with_delay(0.2), policy, **common).value_falls


@pytest.mark.parametrize(("a", "converges"), [(2, False), (1.5, True), (1, True), (1e9, False)])
def test_marginal_deadbeat_and_diverging_loops(a, converges):
    found = convergence(first_order(a), GAIN, start=[1], duration=50, cost=rt.costs.Quadratic(1))
    assert found.converges == found.contracts == found.value_falls == converges


def oscillator(sign):
    def f(t, x, u, params):
        """dr/dt = ±0.2 r (1 - r²), turning at 2 rad/s."""
        return sign * 0.2 * (1 - x @ x) * x + jnp.stack([u[0] - 2 * x[1], 2 * x[0]])

    return rt.Plant(f, dt=0, nx=2, nu=1).sampled(0.03)


@pytest.mark.parametrize(("sign", "start", "duration"), [(1, 0.5, 15), (-1, 0.999, 4.5)])
def test_a_free_cycle_has_its_exact_period_and_multiplier(sign, start, duration):
    found = cycle(oscillator(sign), IDLE, start=[start, 0], duration=duration)
    assert found.stable == (sign > 0)
    assert_allclose([found.period, found.exponent], [np.pi, -0.4 * sign], rtol=1e-5)
    assert_allclose(np.hypot(*found.x.T), 1, rtol=1e-5)


def test_a_forced_cycle():
    A = np.array([[0, 1], [-4, -0.1]])
    plant = rt.Plant.linear(A, [0, 1], dt=0).with_input_disturbance().sampled(0.05)
    wave = rt.Scenario(disturbance=lambda t: np.sin(2 * np.pi * t))
    found = cycle(plant, IDLE, scenario=wave, duration=1, period=1)
    assert_allclose(np.sort(found.multipliers), np.sort(np.linalg.eigvals(expm(A))))
    assert_allclose(
        found.x, rt.simulate(plant, IDLE, scenario=wave, duration=500).x[-21:], atol=1e-9
    )
    with pytest.raises(ValueError, match="give the `period`"):
        cycle(plant, IDLE, scenario=wave, duration=1)


def test_a_dying_or_undamped_swing_is_no_stable_cycle():
    def spring(drag):
        return rt.Plant.linear([[0, 1], [-4, -drag]], [0, 1], dt=0).sampled(0.05)

    with pytest.raises(ValueError, match="No cycle"):
        cycle(spring(0.05), IDLE, start=[1, 0], duration=20)
    assert not cycle(spring(0), IDLE, start=[1, 0], duration=20).stable
