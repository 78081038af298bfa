import control
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import robustune as rt
from robustune.policies import PID, Function, Linear

RNG = np.random.default_rng(0)
A, B = np.array([[0.9, 0.1], [0, 0.8]]), np.array([[0, 0.3], [0.2, 0.1]])
PLANT = rt.Plant.linear(A, B, [1, 0], [0, 0.5], dt=0.1, nw=1)


def cost_by_hand(K, start, r, w):
    x, total = np.array(start, float), 0
    for wanted, load in zip(r, w, strict=True):
        error = x[0] + 0.5 * load - wanted
        total += error**2 + 0.1 * (K * error) ** 2
        x = A @ x + B @ [-K * error, load]
    return total


@pytest.mark.parametrize("backend", ["native", "xla"])
def test_constants_arrays_and_functions_mix(backend):
    table, t = RNG.normal(size=300), 0.1 * np.arange(300)
    scenarios = [
        rt.Scenario(reference=1),
        rt.Scenario(start=[1, 2], reference=table, disturbance=jnp.sin),
        rt.Scenario(disturbance=lambda t: 2 if t > 1.05 else 0),
    ]
    problem = rt.Problem(
        plants=PLANT,
        policy=Linear(0.7),
        cost=rt.costs.Tracking(1, 0.1),
        scenarios=scenarios,
        duration=30,
        weights=[[1, 2, 3]],
        backend=backend,
    )

    def expected(K):
        return (
            cost_by_hand(K, [0, 0], 1 + 0 * t, 0 * t)
            + 2 * cost_by_hand(K, [1, 2], table, np.sin(t))
            + 3 * cost_by_hand(K, [0, 0], 0 * t, 2 * (t > 1.05))
        )

    low, value, high = (expected(0.7 + h) for h in (-1e-4, 0, 1e-4))
    found = problem.evaluate(order=2)
    assert_allclose(found.value, value, rtol=1e-12)
    assert_allclose(found.gradient, (high - low) / 2e-4, rtol=1e-6)
    assert_allclose(found.hessian, (high - 2 * value + low) / 1e-8, rtol=1e-5)


def test_the_saturated_pid_optimum():
    s = control.tf("s")
    lag = rt.Plant.from_system(1 / (s + 1) ** 2)
    plants = [lag, lag.with_delay(0.2), rt.Plant.from_system(100 / (s + 1) ** 2 / (s**2 + s + 100))]
    problem = rt.Problem(
        plants=[plant.sampled(0.02) for plant in plants],
        policy=PID(1, 0.5, 0.1, tf=0, limits=(-2, 2), anti_windup=None),
        cost=rt.costs.Tracking(0.02, 0.0002),
        scenarios=rt.Scenario(reference=1),
        duration=10,
    )
    result = rt.tune(problem)
    z, found = control.tf([1, 0], 1, 0.02), result.policy
    C = found.kp + found.ki * 0.02 / (z - 1) + found.kd * (z - 1) / (0.02 * z)
    flexible = control.ss(100 / (s + 1) ** 2 / (s**2 + s + 100)).sample(0.02)
    radius = abs(control.feedback(flexible, control.ss(C)).poles()).max()
    assert result.converged and not result.stable and radius > 1  # ten seconds hide a slow growth
    assert_allclose(result.plant_growth[2], radius)

    def cost(kp, ki, kd):
        total = 0
        for G, delay in ((1 / (s + 1) ** 2, 0), (1 / (s + 1) ** 2, 10), (flexible, 0)):
            G = G if G.dt else control.ss(G).sample(0.02)
            x, line, integral, before = np.zeros(len(G.A)), [0] * delay, 0, 0
            for _ in range(500):
                e = 1 - G.C[0] @ x
                line.append(np.clip(kp * e + ki * integral + kd * (e - before) / 0.02, -2, 2))
                total += 0.02 * (e**2 + 0.01 * line[-1] ** 2)
                x, integral, before = G.A @ x + G.B[:, 0] * line.pop(0), integral + 0.02 * e, e
        return total

    gains, known = [found.kp, found.ki, found.kd], [4.24013, 0.84867, 0.99355]
    assert_allclose([cost(*gains), cost(*known)], [result.cost, 2.781005909], rtol=1e-8)
    assert 2.781005909 - 1e-7 < result.cost <= 2.781005909  # the floor of the valley is a kink
    assert_allclose(gains, known, rtol=1e-3)


def test_stability_is_judged_where_each_scenario_leads():
    """dx/dt = x² + u under u = 3 (r - x) - r² rests at r, with its pole at 2 r - 3."""
    plant = rt.Plant(lambda t, x, u, p: x**2 + u, dt=0, nx=1, nu=1)
    policy = Function(lambda t, y, r, K: K * (r - y) - r**2, 3).bounded(params=(3, 3))
    for r in (1, 2):
        found = rt.stability(plant, policy, scenario=rt.Scenario(reference=[0, 0, r]))
        assert_allclose([found.equilibrium[0], found.poles[0]], [r, 2 * r - 3])
    for references, stable in (([0.5, 1], True), ([1, 2, 1], False)):
        scenarios = [rt.Scenario(reference=r) for r in references]
        problem = rt.Problem(
            plants=plant.sampled(0.01),
            policy=policy,
            cost=rt.costs.Tracking(1),
            scenarios=scenarios,
            duration=1,
        )
        assert rt.tune(problem).stable is stable


def test_margins_follow_the_operating_point():
    plant = rt.Plant(lambda t, x, u, p: u - x**3, dt=0, nx=1, nu=1).with_input_disturbance()
    found = rt.margins(plant, PID(1, 20, 0, tf=0), scenario=rt.Scenario(reference=2, disturbance=5))
    assert_allclose(found.phase_deg, control.stability_margins(control.tf([1, 20], [1, 12, 0]))[1])


def test_a_load_acts_after_the_limit_and_the_delay():
    for plant in (rt.Plant.linear(0, 1, dt=1), rt.Plant(lambda t, x, u, p: u, dt=1, nx=1, nu=1)):
        loaded = plant.with_saturation((-1, 1)).with_delay(2).with_input_disturbance()
        run = rt.simulate(loaded, Linear(0, u0=3), scenario=rt.Scenario(disturbance=5), duration=4)
        assert_allclose(run.y[:, 0], [0, 5, 5, 6, 6])


def test_plants_of_different_sizes_need_no_start():
    plants = [rt.Plant.linear(0.5, 1, dt=0.1), rt.Plant.linear(A, B[:, 0], [1, 0], dt=0.1)]
    problem = rt.Problem(
        plants=plants,
        policy=PID(0, 0, 0, tf=0),
        cost=rt.costs.Tracking(1),
        scenarios=rt.Scenario(reference=1),
    )
    result = rt.tune(problem)
    runs = [
        rt.simulate(p, result.policy, scenario=rt.Scenario(reference=1), duration=500)
        for p in plants
    ]
    assert result.converged
    assert_allclose(result.cost, sum(((run.y - 1) ** 2).sum() for run in runs), rtol=1e-9)


@pytest.mark.parametrize(
    ("scenario", "duration", "message"),
    [
        ({"reference": np.ones((5, 2))}, 1, r"shape \(5, 2\)"),
        ({"reference": np.arange(5)}, 1, "5 rows, but the duration is 10 steps"),
        ({"reference": np.arange(10)}, None, "duration"),
        ({"reference": lambda t: [t, t]}, 1, "returns shape"),
        ({"reference": lambda t: np.nan if t > 0.25 else 0}, 1, r"step \[3\]"),
        ({"start": [1, 2, 3]}, 1, "3 numbers"),
    ],
)
def test_bad_signals_are_named(scenario, duration, message):
    with pytest.raises(ValueError, match=message):
        rt.Problem(
            plants=PLANT,
            policy=Linear(1),
            cost=rt.costs.Tracking(1),
            scenarios=rt.Scenario(**scenario),
            duration=duration,
        )


def test_a_number_serves_one_output_only_and_a_disturbance_needs_an_input():
    plant = rt.Plant.linear(A, B, dt=0.1)
    for scenario, message in (
        ({"reference": 1}, "2 outputs"),
        ({"disturbance": 1}, "no input for one"),
    ):
        with pytest.raises(ValueError, match=message):
            rt.simulate(plant, Linear(np.eye(2)), scenario=rt.Scenario(**scenario), duration=1)


def test_effort_while_holding_a_reference_has_no_finite_total():
    problem = rt.Problem(
        plants=PLANT,
        policy=PID(1, 1, 0, tf=0),
        cost=rt.costs.Tracking(1, 1),
        scenarios=rt.Scenario(reference=1),
    )
    with pytest.raises(ValueError, match=r"duration.*discount.*u_goal"):
        problem.evaluate()


@pytest.mark.parametrize("duration", [None, 30])
def test_lqr_holds_the_equilibrium_of_a_scenario(duration):
    def pendulum(t, x, u, params):
        return jnp.array([x[1], -10 * jnp.sin(x[0]) + u[0] + u[1]])

    plant = rt.Plant(pendulum, dt=0, nx=2, nu=1, nw=1).sampled(0.05)
    scenario = rt.Scenario(reference=[0.5, 0], disturbance=2)
    found = rt.lqr(plant, rt.costs.Quadratic(1, 1), scenario=scenario, duration=duration)
    run = rt.simulate(plant, found.policy, scenario=scenario, duration=25)
    assert_allclose([*run.x[-1], *run.u[-1]], [0.5, 0, 10 * np.sin(0.5) - 2], atol=1e-4)
