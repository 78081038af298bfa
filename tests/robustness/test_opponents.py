import runpy
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest
from models import euler_filtered_mass
from numpy.testing import assert_allclose
from scipy.optimize import minimize_scalar

import robustune as rt
from robustune import requirements as req
from robustune.robustness import rounds, tune_against, tune_over, worst_disturbance, worst_plant


def first_order(a=0.5, b=1.0):
    return rt.Plant.linear(a, b, dt=1)


def unit_problem(plants=None, K=0.3, **options):
    defaults = {"cost": rt.costs.Quadratic(1, 1), "starts": [[1]]}
    return rt.Problem(
        plants=plants or first_order(), policy=rt.policies.Linear(K), **defaults | options
    )


def total_cost(a, b, K):
    return (1 + K**2) / (1 - (a - b * K) ** 2)


def test_the_worst_plant_may_lie_inside_the_box_on_a_ridge():
    def plant(p, q, r):
        return first_order(0.3 + 0.9 / (1 + 30 * (p - q - 0.2) ** 2 + (p + q - 1) ** 2) - 0.1 * r)

    worst = worst_plant(unit_problem(), plant, p=(0, 1), q=(0, 1), r=(0, 1))
    assert worst.cause == "cost"
    assert_allclose(list(worst.values.values()), [0.6, 0.4, 0], atol=5e-3)
    assert_allclose(worst.report.costs[0], total_cost(1.2, 1, 0.3), rtol=1e-3)


def test_instability_comes_first_even_in_a_narrow_band():
    def f(t, x, u, params):
        return (0.5 + 0.801 / (1 + 400 * jnp.log(params["k"] / 3) ** 2)) * x + u

    source = rt.Plant(f, dt=1, nx=1, nu=1, params={"k": 1.0})
    worst = worst_plant(unit_problem(), source, k=(0.1, 100), log="k")
    assert worst.cause == "stability"
    assert not rt.stability(worst.plant, rt.policies.Linear(0.3)).stable
    assert "stability" in repr(worst)


def test_the_worst_case_over_a_box_is_the_minimax_gain():
    result = tune_over(unit_problem(combine="worst"), first_order, a=(0.2, 1.3), b=(0.7, 1.4))
    a, b = np.meshgrid(np.linspace(0.2, 1.3, 12), np.linspace(0.7, 1.4, 12))
    best = minimize_scalar(lambda K: total_cost(a, b, K).max(), bounds=(0.45, 0.84))
    assert result.converged and result.stable
    assert_allclose([result.policy.K.item(), result.cost], [best.x, best.fun], rtol=1e-3)
    assert len(result.problem.plants) == 1 + len(result.added)


def test_an_opponent_that_picks_the_lag_makes_the_gain_safe_on_a_plant_it_never_saw():
    path = Path(__file__).parents[2] / "examples/actuator_lag.py"
    example = runpy.run_path(str(path), run_name="__main__")
    result, true_plant = example["result"], euler_filtered_mass(20 * np.pi, 1)
    assert not rt.stability(true_plant, rt.tune(example["problem"])).stable
    assert result.rounds == 2 and result.policy.K.round().tolist() == [[521, 47]]
    assert result.converged and result.added == ({"lag": 0.04},)
    assert rt.stability(true_plant, result.policy).stable


def motor(gain=1.0, delay=0.0):
    return rt.Plant.linear([[0, 1], [0, -1]], [0, gain], [1, 0], dt=0).with_delay(delay)


def test_requirements_come_to_hold_throughout_the_box():
    ranges = {"gain": (0.5, 2), "delay": (0, 0.1)}
    problem = rt.Problem(
        plants=motor(),
        policy=rt.policies.Linear(0.1),
        requirements=[
            req.PhaseMargin(45),
            req.GainMargin(6, plants=-1),
            req.Sensitivity(0.1, band=(0.01, 0.1), hard=False),
        ],
    )
    others = rt.families.samples(motor, 16, seed=5, **ranges) + rt.families.corners(motor, **ranges)
    alone = rt.policies.Linear(1.5)
    assert (
        worst_plant(problem, motor, policy=alone, samples=2, **ranges).cause
        is problem.requirements[0]
    )
    result = tune_over(problem, motor, samples=2, **ranges)
    assert result.converged and result.met
    margins = [rt.margins(plant, result.policy).phase_deg for plant in others]
    assert 45 <= min(margins) < 45.1
    assert result.report.applies[1].tolist() == [True] + [False] * len(result.added)


def test_a_box_may_be_there_for_stability_alone():
    problem = rt.Problem(
        plants=first_order(0.9),
        policy=rt.policies.Linear(0.3),
        requirements=req.PoleDecay(2, plants=0, hard=False),
    )
    result = tune_over(problem, first_order, a=(0.9, 0.9), b=(1, 3))
    assert result.stable and [plant["b"] for plant in result.added] == [3]
    assert 0.6 < result.policy.K.item() < 1.9 / 3


def test_a_loop_that_did_not_finish_has_not_converged():
    cut = tune_over(unit_problem(), first_order, a=(0.2, 1.3), max_rounds=1)
    assert not cut.converged and "max_rounds" in cut.status
    hopeless = tune_over(unit_problem(), first_order, a=(-1.5, 1.5), max_rounds=4)
    assert not hopeless.converged and not hopeless.stable


@pytest.mark.parametrize("kind", ["plants", "sequence", "feedback"])
def test_a_killed_run_goes_on_to_the_same_result(kind, tmp_path, monkeypatch):
    def run(**options):
        if kind == "plants":
            return tune_over(unit_problem(), first_order, a=(-0.7, 1.1), samples=2, **options)
        opponent = rt.policies.Linear(0) if kind == "feedback" else None
        problem = unit_problem(LOADED, duration=5)
        return tune_against(problem, bound=0.5, opponent=opponent, restarts=1, **options)

    def counted_tune(problem, **options):
        sizes.append(len(problem.plants) * max(len(problem.scenarios), 1))
        result = rt.tune(problem, **options)
        if len(sizes) == 2:
            raise SystemExit
        return result

    whole, sizes, path = run(), [], tmp_path / "run"
    monkeypatch.setattr(rounds, "tune", counted_tune)
    with pytest.raises(SystemExit):
        run(checkpoint=path)
    resumed = run(checkpoint=path)
    assert sizes[2] == sizes[1] > 1 and f"went on from {path}" in resumed.status
    assert (resumed.rounds, len(resumed.added)) == (whole.rounds, len(whole.added))
    assert_allclose(resumed.policy.K, whole.policy.K, rtol=1e-6)
    assert list(tmp_path.iterdir()) == [path]
    with pytest.raises(ValueError, match="Delete it"):
        tune_over(unit_problem(), first_order, a=(0, 1), checkpoint=path)


def test_a_misspelt_option_is_not_taken_for_a_range():
    with pytest.raises(TypeError, match=r"tune_over\(\) has no option 'tolerence'"):
        tune_over(unit_problem(), first_order, a=(0, 1), tolerence=0.1)


LOADED = first_order(0.2).with_input_disturbance()


def test_the_worst_sequence_is_the_best_vertex(backend):
    A, B = [[0.6, 0.7], [-0.7, 0.6]], [[0, 0.3], [1, 1]]
    plant, policy = rt.Plant.linear(A, B, dt=1, nw=1), rt.policies.Linear([[0.1, 0.2]])
    common = {"plants": plant, "policy": policy, "cost": rt.costs.Quadratic(1, 1), "duration": 8}
    problem = rt.Problem(starts=[[0, 0]], backend=backend, terminal=lambda s: s.x @ s.x, **common)
    found = worst_disturbance(problem, bound=0.5)
    vertices = (np.arange(256)[:, None] >> np.arange(8)) % 2 - 0.5
    every = problem.but(scenarios=[rt.Scenario(disturbance=w) for w in vertices], combine="worst")
    assert_allclose(found.cost, every.evaluate(order=0).value)
    assert_allclose(problem.but(scenarios=found.scenarios).evaluate(order=0).value, found.cost)
    assert found.unopposed == 0


def test_a_feedback_opponent_that_pays_for_its_effort_finds_the_game_riccati_gain():
    # x' = 0.6 x + w at cost 1.09 x² - 10 w²: P = 1.09 + 0.36 P / (1 - P / 10).
    P = min(np.roots([0.1, -0.64 - 0.109, 1.09]))
    problem = unit_problem(first_order(0.9).with_input_disturbance(), duration=100)
    found = worst_disturbance(
        problem, bound=1e4, opponent=rt.policies.Linear(0), effort=10, restarts=0
    )
    assert_allclose(found.policy.K.item(), -0.6 * P / (10 - P), rtol=1e-5)
    assert_allclose(problem.but(plants=found.plants).evaluate(order=0).value, found.cost)


def test_a_feedback_opponent_keeps_within_its_bound():
    problem = unit_problem(LOADED.with_delay(1), K=0.1, duration=20)
    found = worst_disturbance(problem, bound=0.2, opponent=rt.policies.Network((1, 3, 1)))
    run = rt.simulate(found.plants[0], problem.policy, start=[1], duration=20)
    w = run.x[2:, 0] - 0.2 * run.x[1:-1, 0] - run.u[:-1, 0]
    assert 0.19 < abs(w).max() <= 0.2 + 1e-12
    assert found.unopposed < found.cost <= worst_disturbance(problem, bound=0.2).cost


@pytest.mark.parametrize("opponent", [None, rt.policies.Linear(0)])
def test_tuning_against_disturbances_reaches_the_saddle(opponent):
    plant = first_order(0.9).with_input_disturbance()
    problem = unit_problem(plant, duration=30, combine="worst")
    result = tune_against(problem, bound=0.5, opponent=opponent)
    # The state is held at 0.5 / (1 - |0.9 - K|), by a steady push or by one that alternates.
    assert result.converged and result.stable and len(result.added) >= 2
    assert_allclose([result.policy.K.item(), result.cost], [0.9, 1.81 * (1 + 29 / 4)], rtol=1e-2)


def test_requirements_stay_on_their_own_scenarios():
    problem = rt.Problem(
        plants=LOADED,
        policy=rt.policies.PID(0.1, 0.1, 0, tf=0).fixed("kd"),
        cost=rt.costs.Tracking(1, 0.01),
        scenarios=[rt.Scenario(reference=1), rt.Scenario(disturbance=0.1)],
        duration=20,
        requirements=req.Overshoot(1),
    )
    result = tune_against(problem, bound=0.3, max_rounds=2)
    assert result.met and len(result.problem.scenarios) == 4
    assert result.report.checks[0].scenario == 0


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: worst_plant(unit_problem(), first_order), "at least one range"),
        (lambda: worst_plant(unit_problem(), first_order, a=(1, 0)), "Swap"),
        (
            lambda: worst_plant(unit_problem(), lambda a: rt.Plant.linear(a, 1, dt=0), a=(0, 1)),
            "dt=0, but the problem's have dt=1",
        ),
        (
            lambda: tune_over(unit_problem(cost=[rt.costs.Quadratic(1, 1)]), first_order, a=(0, 1)),
            "one cost for all",
        ),
        (lambda: worst_disturbance(unit_problem(LOADED), bound=1), "duration"),
        (lambda: worst_disturbance(unit_problem(duration=5), bound=1), "with_input_disturbance"),
        (lambda: worst_disturbance(unit_problem(LOADED, duration=5), bound=-1), "negative"),
        (
            lambda: worst_disturbance(
                unit_problem(LOADED, duration=5), bound=1, opponent=rt.policies.PID(1, 1, 0, tf=0)
            ),
            "no memory",
        ),
    ],
)
def test_bad_input(call, words):
    with pytest.raises(ValueError, match=words):
        call()
