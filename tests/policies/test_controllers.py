"""Each structure against a loop written out in NumPy, or against python-control."""

import control
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.signal import lfilter

import robustune as rt
from robustune.policies import (
    PID,
    RST,
    Cascade,
    Function,
    Linear,
    Schedule,
    Stack,
    StateSpace,
    Sum,
    TransferFunction,
)

DT = 0.1
RNG = np.random.default_rng(0)


def response(policy, y, r, nu=1):
    """The policy's commands when a disturbance dictates what it measures."""
    y, r = (np.reshape(signal, (len(signal), -1)) for signal in (y, r))
    ny = y.shape[1]
    D = np.hstack([np.zeros((ny, nu)), np.eye(ny)])
    plant = rt.Plant.linear(0, np.zeros((1, nu + ny)), np.zeros((ny, 1)), D, dt=DT, nw=ny)
    scenario = rt.Scenario(reference=r, disturbance=y)
    return rt.simulate(plant, policy, scenario=scenario, duration=len(y) * DT).u.squeeze()


def pid_by_hand(y, r, kp, ki, kd, tf, b=1, c=1, limit=np.inf, anti_windup=None):
    integral = derivative = previous = 0
    for measured, wanted in zip(y, r, strict=True):
        derivative = (tf * derivative + kd * (c * wanted - measured - previous)) / (tf + DT)
        previous, error = c * wanted - measured, wanted - measured
        free = kp * (b * wanted - measured) + integral + derivative
        yield (u := np.clip(free, -limit, limit))
        if anti_windup != "conditional" or u == free or error * free < 0:
            integral += DT * ki * error
        if anti_windup == "back-calculation":
            integral += DT * ki / (kp + DT * ki) * (u - free)


@pytest.mark.parametrize("anti_windup", [None, "conditional", "back-calculation"])
@pytest.mark.parametrize("tf", [0, 0.3])
def test_pid_matches_its_difference_equations(anti_windup, tf):
    y, r = RNG.normal(size=(2, 60))
    policy = PID(2, 3, 0.4, tf=tf, b=0.7, c=0.2, limits=(-4, 4), anti_windup=anti_windup)
    expected = list(pid_by_hand(y, r, 2, 3, 0.4, tf, 0.7, 0.2, 4, anti_windup))
    assert 5 < np.sum(np.abs(expected) == 4) < 55
    assert_allclose(response(policy, y, r), expected, atol=1e-12)


def test_pid_without_an_integrator_cannot_wind_up():
    error = np.append(np.ones(1000), 0.05)
    assert_allclose(response(PID(10, 0, 0, tf=0, limits=(-1, 1)), 0 * error, error)[-1], 0.5)


def test_pid_leaves_no_offset_under_model_error():
    plants = [rt.Plant.linear(0.5, b, dt=1) for b in (0.8, 1.2)]
    step = rt.Scenario(reference=1)
    problem = rt.Problem(
        plants=plants, policy=PID(0, 0, 0, tf=0), cost=rt.costs.Tracking(1), scenarios=step
    )
    result = rt.tune(problem)
    assert result.converged and result.stable
    for plant in plants:
        assert_allclose(rt.simulate(plant, result.policy, scenario=step, duration=300).y[-1], 1)
        assert_allclose(rt.stability(plant, result.policy, scenario=step).equilibrium, 1)


@pytest.mark.parametrize("dt", [0, 0.01])
def test_an_unused_integrator_or_filter_is_no_pole(dt):
    plant = rt.Plant.linear(-1, 1, dt=0)
    plant, policy = plant.sampled(dt) if dt else plant, PID(2, 0, 0, tf=0)
    found = rt.stability(plant, policy, scenario=rt.Scenario(reference=3))
    assert found.stable and rt.margins(plant, policy).stable
    assert_allclose(found.poles, rt.stability(plant, Linear(2)).poles)
    assert_allclose(found.equilibrium, 2)


def test_continuous_pid_has_python_controls_margins():
    s = control.tf("s")
    G, C = 1 / (s + 1) ** 3, 2 + 1 / s + 0.8 * s / (0.1 * s + 1)
    policy = PID(2, 1, 0.8, tf=0.1)
    gain, phase, *_ = control.stability_margins(C * G)
    found = rt.margins(rt.Plant.from_system(G), policy)
    assert_allclose([found.gain_db[1], found.phase_deg], [20 * np.log10(gain), phase], rtol=1e-8)
    assert_allclose(policy.to_system(0)(2j), C(2j))


def test_rst_is_its_difference_equation():
    y, r = RNG.normal(size=(2, 40))
    R, S, T = [2, -1, 0.3], [0.5, 0.2], [1, 0.1, 0.2, 0.4]
    assert_allclose(response(RST(R, S, T), y, r), lfilter(T, R, r) - lfilter(S, R, y), atol=1e-12)
    assert_allclose(response(RST(2, 3, 4), y, r), 2 * r - 1.5 * y)


def test_rst_with_limits_remembers_what_was_applied():
    u = response(RST([1, -1], 1, 1, limits=(-2, 2)), np.zeros(8), [1] * 6 + [-1] * 2)
    assert_allclose(u, [1, 2, 2, 2, 2, 2, 1, 0])


def test_transfer_function_is_in_powers_of_z():
    y, r = RNG.normal(size=(2, 40))
    expected = lfilter([0, 2, 1], [1, -0.5, 0.2], r - y)
    assert_allclose(response(TransferFunction([2, 1], [1, -0.5, 0.2]), y, r), expected, atol=1e-12)


@pytest.mark.parametrize(
    "policy",
    [
        RST([1, -1, 0], [0.1, 0], [0.1], integral=True),
        TransferFunction([0.1, 0, 0], [1, -1, 0], integral=True),
        StateSpace(0.5, 0.1, 0.1, 0.1, Ki=1),
    ],
)
def test_integral_action_survives_tuning(policy):
    plant = rt.Plant.linear(
        [[0.8, 0.1], [0, 0.7]], [0, 0.3], [1, 0], dt=DT
    ).with_input_disturbance()
    load = rt.Scenario(disturbance=1)
    problem = rt.Problem(
        plants=plant, policy=policy, cost=rt.costs.Tracking(1, 0.1), scenarios=load, duration=5
    )
    tuned = rt.tune(problem, max_iterations=5).policy
    assert abs(tuned.to_system().poles() - 1).min() < 1e-9
    assert (
        problem.evaluate(order=0).value
        > rt.Problem(
            plants=plant, policy=tuned, cost=rt.costs.Tracking(1, 0.1), scenarios=load, duration=5
        )
        .evaluate(order=0)
        .value
    )


def test_cascade_feeds_the_outer_command_to_the_inner_reference():
    y, r = RNG.normal(size=(2, 30, 2))
    policy = Cascade(PID(2, 1, 0, tf=0).on(1), PID(3, 4, 0.1, tf=0.2).on(0))
    wanted = list(pid_by_hand(y[:, 1], r[:, 1], 2, 1, 0, 0))
    assert_allclose(response(policy, y, r), list(pid_by_hand(y[:, 0], wanted, 3, 4, 0.1, 0.2)))


def test_a_tuned_cascade_keeps_its_parts_masks():
    motor = rt.Plant.linear([[0, 1], [0, -1]], [0, 1], dt=0).sampled(0.02)
    policy = Cascade(
        PID(1, 0, 0, tf=0).on(0).fixed("ki", "kd"), PID(1, 1, 0, tf=0).fixed("kd").on(1)
    )
    step = rt.Scenario(reference=[1, 0])
    problem = rt.Problem(
        plants=motor,
        policy=policy,
        cost=rt.costs.Tracking([1, 0], 0.01),
        scenarios=step,
        duration=4,
    )
    result = rt.tune(problem)
    assert len(problem.theta) == 3 and result.converged
    assert result.policy.outer.ki == 0 and result.policy.outer.kp != 1
    alone = rt.Plant.linear(-1, 1, dt=0).sampled(0.02)
    assert rt.margins(alone, result.policy.inner.policy).phase_deg > 0


def test_sums_and_stacks():
    y, r = RNG.normal(size=(2, 20, 2))
    first, second = (list(pid_by_hand(y[:, i], r[:, i], 1 + i, 2, 0, 0)) for i in (0, 1))
    stack = Stack(z=PID(2, 2, 0, tf=0).on(1), a=PID(1, 2, 0, tf=0).on(0))
    assert_allclose(response(stack, y, r, nu=2), np.transpose([second, first]))
    assert_allclose(response(PID([1, 2], 2, 0, tf=0), y, r, nu=2), np.transpose([first, second]))
    added = Sum(feedback=PID(1, 2, 0, tf=0).on(0), forward=Function(lambda t, y, r, p: p * r[1], 3))
    assert_allclose(response(added, y, r), first + 3 * r[:, 1])


def test_schedule_interpolates_and_holds_beyond_its_ends():
    y, r = 2 * RNG.normal(size=(2, 50))
    points, gains = [-1, 0, 2], [1, 5, 2]
    for follows, signal in (("output", y), ("reference", r)):
        policy = Schedule([Linear(K) for K in gains], points, **{follows: 0})
        assert_allclose(response(policy, y, r), np.interp(signal, points, gains) * (r - y))


def test_a_schedule_beats_one_gain_on_a_plant_whose_gain_varies():
    plant = (
        rt.Plant(lambda t, x, u, p: -x + jnp.exp(x) * u, dt=0, nx=1, nu=1)
        .sampled(0.05)
        .with_delay(0.1)
    )
    steps = [rt.Scenario(start=a, reference=a + 0.1) for a in (0, 1, 2)]
    shared = {"plants": plant, "cost": rt.costs.Tracking(1), "scenarios": steps, "duration": 5}
    single = rt.tune(rt.Problem(policy=PID(0.1, 0.1, 0, tf=0).fixed("kd"), **shared))
    policy = Schedule(single.policy, [0.1, 1.1, 2.1], reference=0)
    result = rt.tune(rt.Problem(policy=policy, **shared))
    assert result.stable and result.cost < 0.9 * single.cost
    assert [each.kd for each in result.policy.policies] == [0, 0, 0]


@pytest.mark.parametrize(
    ("policy", "ny", "message"),
    [
        (lambda: PID(1, 1, 1, tf=-1), 1, "at least 0"),
        (lambda: PID(1, 1, 1, tf=0, anti_windup="clamp"), 1, "must be one of"),
        (lambda: PID(1, 1, 1, tf=0), 2, r"\.on\(0\)"),
        (lambda: PID(1, 1, 1, tf=0, limits=(1, -1)), 1, "Swap"),
        (lambda: PID(1, 1, 1, tf=0).on(2), 2, "numbered from 0"),
        (lambda: RST([0, 1], 1, 1), 1, "first coefficient"),
        (lambda: RST([1, 0.5], 1, 1, integral=True), 1, "np.convolve"),
        (lambda: TransferFunction([1, 1], 1), 1, "more zeros than poles"),
        (lambda: Stack(a=Linear(1), b=Linear(1)), 1, "a sets 1, b sets 1"),
        (lambda: Schedule(Linear(1), [1, 0], output=0), 1, "rising"),
        (lambda: Schedule([Linear(1), PID(1, 1, 1, tf=0)], [0, 1], output=0), 1, "differs"),
    ],
)
def test_bad_structures_are_named(policy, ny, message):
    with pytest.raises(ValueError, match=message):
        response(policy(), np.ones((3, ny)), np.ones((3, ny)))


def test_polynomials_may_be_padded_and_names_may_come_as_a_list():
    policy = rt.policies.TransferFunction([0, 0, 3], [0, 1, 2]).fixed(["numerator"])
    assert_allclose(policy.to_system(0)(1j), 3 / (1j + 2))
    cost = rt.costs.Quadratic(1)
    assert repr(sum([cost] * 1100)).count("+") == 1099
    problem = rt.Problem(
        plants=rt.Plant.linear(-1, 1, dt=0), policy=policy, cost=cost, starts=[[1]]
    )
    assert_allclose(problem.theta, [2])
