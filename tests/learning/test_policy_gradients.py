"""Stochastic policy gradients, against exact derivatives and Riccati's equation."""

import jax.numpy as jnp
import numpy as np
import pytest
from models import riccati
from numpy.testing import assert_allclose

import robustune as rt
from robustune import learning
from robustune.learning.surrogate import Experience, Surrogate
from robustune.learning.updates import Natural, Proximal
from robustune.planning import MPC, ddp

A, B = np.array([[1, 0.1], [0, 1]]), np.array([[0.005], [0.1]])
MODEL = rt.Plant.linear(A, B, dt=0.1)
BOX = rt.plants.black_box(lambda t, x, u, p: x @ A.T + u @ B.T, dt=0.1, nx=2, nu=1, batched=True)


def regulator(plants=BOX, K=((0, 0),), **options):
    defaults = {"policy": rt.policies.Linear(K), "cost": rt.costs.Quadratic(1, 1), "duration": 6}
    return rt.Problem(plants=plants, **defaults | {"starts": np.eye(2)} | options)


def assert_near(estimate, exact, share):
    assert np.linalg.norm(estimate - exact) < share * np.linalg.norm(exact), (estimate, exact)


@pytest.mark.parametrize("form", ["cost-to-go", "total"])
def test_both_forms_estimate_the_exact_gradient(form):
    options = {"K": [[0.3, 2]], "duration": 1, "terminal": rt.costs.Quadratic(3), "discount": 0.9}
    options["weights"] = [[1, 0.2], [3, 0]]
    exact = regulator([MODEL, MODEL.with_delay(0.2)], **options).evaluate().gradient
    problem = regulator([MODEL, BOX.with_delay(0.2)], **options)
    found = learning.sampled_gradient(problem, form=form, batch=40_000, exploration=1e-3)
    assert_near(found, exact, 0.04)


def test_the_gradient_passes_through_memory_and_through_costs_on_the_parameters():
    problem = rt.Problem(
        plants=rt.Plant.linear(0.9, 0.2, dt=0.1),
        policy=rt.policies.PID(0.5, 1, 0.02, tf=0.1),
        cost=rt.costs.Tracking(1, 0.1) + (lambda s: 0.3 * s.params["kp"] ** 2 + s.memory[0] ** 2),
        scenarios=rt.Scenario(reference=lambda t: 1 + t),
        duration=1,
    )
    found = learning.sampled_gradient(problem, batch=20_000, exploration=1e-3)
    assert_near(found, problem.evaluate().gradient, 0.04)


def test_noise_is_drawn_afresh_and_averages_to_the_exact_moments():
    noise = rt.Noise(process=0.5, measurement=0.1, start=0.2)
    options = {"K": [[1, 1]], "duration": 1, "noise": noise}
    exact = regulator(MODEL.with_input_disturbance(), **options).evaluate(order=0).value
    seen = learning.episodes(regulator(BOX.with_input_disturbance(), **options), runs=4000)
    assert abs(seen.cost - exact) < 4 * seen.error < 0.04 * exact


@pytest.mark.parametrize("learn", [learning.reinforce, learning.trpo, learning.ppo])
def test_each_method_nears_the_lqr_optimum_and_claims_nothing_more(learn):
    best = np.trace(riccati(A, B, np.eye(2), np.eye(1))[0])
    result = learn(regulator(), target=1.01 * best, max_runs=6000)
    assert regulator(MODEL, result.policy.K, duration=None).evaluate().value < 1.011 * best
    assert result.stable is None and not result.converged
    assert "target was reached" in result.status and "stability is unknown" in repr(result).replace(
        "\n", " "
    )


def test_rollouts_are_counted_and_limited_and_a_seed_repeats():
    calls = []

    def step(t, x, u, params):
        calls.append(t)
        x[:] = A @ x + B @ u  # in place, as simulators do
        return x

    policy = rt.policies.Linear([[0, 0.5]]).bounded(K=(0, 0.6))
    problem = regulator(rt.plants.black_box(step, dt=0.1, nx=2, nu=1), policy=policy, duration=2)
    first = learning.reinforce(problem, max_runs=300, batch=16)
    assert first.runs == len(calls) / 20 <= 300
    assert first.policy.K.max() == 0.6
    assert first.history == learning.reinforce(problem, max_runs=300, batch=16).history


def test_a_plant_with_derivatives_is_judged_by_its_poles_even_after_an_overflowing_start():
    plant = rt.Plant.linear(1.5, 1, dt=1)
    problem = regulator(plant, 0, starts=[[1]], duration=1000)
    result = learning.trpo(problem, target=2.7, max_runs=1500)
    assert result.history[0].cost == np.inf and result.cost < 2.7 and result.stable
    assert_allclose(result.plant_growth, abs(1.5 - result.policy.K[0]))


@pytest.mark.parametrize(
    ("learn", "A", "B", "dt"),
    [(learning.trpo, [[0, 1], [10, 0]], [0, 1], 0.05), (learning.ppo, [[2]], [1], 0.1)],
)
def test_a_plant_that_falls_fast_is_caught_from_no_gain(learn, A, B, dt):
    plant, size = rt.Plant.linear(A, B, dt=0).sampled(dt), len(A)
    best = np.trace(riccati(*plant.model.matrices()[:2], np.eye(size), np.eye(1))[0])
    problem = regulator(plant, np.zeros((1, size)), starts=np.eye(size), duration=100 * dt)
    result = learn(problem, target=1.2 * best, max_runs=8000)
    assert result.history[0].cost > 1e10 * best and result.cost < 1.2 * best and result.stable


def test_a_black_box_that_runs_away_says_so():
    box = rt.plants.black_box(lambda t, x, u, p: 2 * x, dt=1, nx=1, nu=1, batched=True)
    result = learning.reinforce(regulator(box, 0, starts=[[1]], duration=40), max_runs=150)
    assert result.stable is None and "run away" in result.status


def test_a_run_with_nothing_to_gain_stops_by_itself():
    problem = regulator(K=[[0, 0]], cost=rt.costs.Quadratic(0, 1), duration=0.3)
    result = learning.reinforce(problem, batch=4)
    assert "no longer falls" in result.status and result.runs < 2000 and result.cost == 0


def test_ctrl_c_returns_the_best_so_far():
    calls = iter(range(10**6))

    def step(t, x, u, params):
        if next(calls) == 400:
            raise KeyboardInterrupt
        return x @ A.T + u @ B.T

    result = learning.reinforce(
        regulator(rt.plants.black_box(step, dt=0.1, nx=2, nu=1, batched=True))
    )
    assert result.status.startswith("interrupted") and result.stable is None
    assert result.cost == min(iteration.cost for iteration in result.history)


def surrogate():
    rng = np.random.default_rng(0)
    y, epsilon = rng.normal(size=(5, 1, 40, 2)) * [1, 7], rng.normal(size=(5, 1, 40, 1))
    advantages = rng.normal(size=(5, 1, 40)) + epsilon[..., 0] * y[..., 0]
    runs = Experience(y, 0 * y, epsilon, advantages, np.full((5, 1, 40), 1 / 200))
    objective = regulator(starts=np.ones((40, 2)))._route.calm
    model = Surrogate(objective.wiring, objective.cases, 5)
    return model.given(np.ones(2), np.array([0.5]), runs, np.zeros(2)), runs


def test_the_natural_step_is_the_slides_closed_form():
    model, runs = surrogate()
    y = runs.measured.reshape(-1, 2) / 0.5
    gradient, fisher = -(runs.advantages.ravel() * runs.epsilon.ravel()) @ y, y.T @ y / 200
    natural = np.linalg.solve(fisher, gradient)
    wanted = 1 - np.sqrt(2 * 0.01 / (gradient @ natural)) * natural
    assert_allclose(Natural(0.01)(model, None)[0], wanted, rtol=1e-5)


def test_ppo_weighs_by_clipped_ratios_of_densities_and_keeps_to_its_divergence():
    (model, runs), theta = surrogate(), np.array([1.2, 0.97])
    y, tried, advantages = runs.measured, runs.epsilon[..., 0], runs.advantages
    u = -y.sum(axis=-1) + 0.5 * tried
    ratio = np.exp(-(((u + y @ theta) / 0.5) ** 2) / 2) / np.exp(-(tried**2) / 2)
    wanted = (
        np.maximum(ratio * advantages, ratio.clip(0.8, 1.2) * advantages).sum() - advantages.sum()
    )
    assert_allclose(model.at(theta, 0.2).cost, wanted)
    moved = model.at(Proximal(0.01, 10, 0.2)(model, None)[0], 0.2)
    assert moved.cost < 0 and moved.divergence < 0.01 + 1e-12


def test_a_black_box_runs_as_its_equations_do_through_every_variant():
    def swing(xp):
        return lambda t, x, u, p: x + 0.1 * xp.array([x[1], u[0] + t - p["g"] * xp.sin(x[0])])

    def variants(make, f):
        plant = make(f, dt=0.1, nx=2, nu=1, params={"g": 1}, observe=lambda t, x, w, p: 2 * x[:1])
        plant = plant.with_input_disturbance().with_saturation((-0.5, 0.5))
        return [plant.with_delay(0.1), plant.with_params({"g": 3}).with_delay(0.3)]

    policy, scenario = rt.policies.Linear(0.4), rt.Scenario(start=[1, 0], disturbance=0.3)
    boxes, models = variants(rt.plants.black_box, swing(np)), variants(rt.Plant, swing(jnp))
    problem = rt.Problem(
        plants=boxes, policy=policy, cost=rt.costs.Quadratic(1, 1), scenarios=scenario, duration=2
    )
    seen, wanted = (
        learning.episodes(problem),
        rt.simulate(models[1], policy, scenario=scenario, duration=2),
    )
    assert_allclose(seen.x[:, 1, 0, 0], wanted.x)
    assert_allclose(seen.u[:, 1, 0, 0], wanted.u)
    assert_allclose(rt.simulate(boxes[1], policy, scenario=scenario, duration=2).x, wanted.x)
    assert_allclose(
        [seen.cost, problem.evaluate(order=0).value],
        problem.but(plants=models).evaluate(order=0).value,
    )


GAIN = rt.policies.Linear([[1, 1]])
NEEDING_DERIVATIVES = {
    "tune": lambda: rt.tune(regulator([MODEL, BOX.with_delay(0.1)])),
    "gradient": lambda: regulator().evaluate(),
    "hessian": lambda: regulator().evaluate(order=2),
    "product": lambda: regulator().hessian_product([1, 0]),
    "for ever": lambda: regulator(duration=None).evaluate(order=0),
    "stability": lambda: rt.stability(BOX, GAIN),
    "margins": lambda: rt.margins(BOX, GAIN),
    "validate": lambda: rt.validate(regulator()),
    "lqr": lambda: rt.lqr(BOX, rt.costs.Quadratic(1, 1)),
    "MPC": lambda: MPC(BOX, rt.costs.Quadratic(1, 1), horizon=1).step([1, 0]),
    "ddp": lambda: ddp(regulator(policy=rt.policies.Sequence(np.zeros((60, 1))), starts=[[1, 0]])),
}


@pytest.mark.parametrize("name", NEEDING_DERIVATIVES)
def test_whatever_needs_derivatives_refuses_a_black_box(name):
    with pytest.raises(
        ValueError, match=r"is a black box, so it has no derivatives.*learning\.trpo"
    ):
        NEEDING_DERIVATIVES[name]()


def returning(value):
    return regulator(rt.plants.black_box(lambda t, x, u, p: value, dt=0.1, nx=2, nu=1))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: learning.trpo(regulator(duration=None)), "needs an end"),
        (lambda: learning.trpo(regulator(combine="worst")), "summed cost alone"),
        (lambda: learning.trpo(regulator(), exploration=0), "needs some noise"),
        (lambda: learning.trpo(regulator(), max_runs=10), "max_runs is 10"),
        (lambda: learning.trpo(regulator(), target=[1, 2]), "target has shape"),
        (lambda: learning.trpo(regulator(), trace=2), "from 0 to 1"),
        (lambda: learning.reinforce(regulator(), form="all"), "cost-to-go"),
        (lambda: learning.trpo(returning(None)), "step returns None"),
        (lambda: learning.trpo(returning([1, 2, 3])), r"shape \(3,\).*2 real numbers"),
        (lambda: learning.trpo(returning([np.nan, 0])), "NaN"),
        (lambda: learning.trpo(regulator(cost=rt.costs.Reward())), "from_gymnasium"),
        (lambda: rt.tune(regulator(MODEL), method="ppo"), r"learning\.ppo"),
        (lambda: rt.plants.black_box(print, dt=0, nx=1, nu=1), "sample time"),
    ],
)
def test_bad_input_names_its_cause(call, message):
    with pytest.raises(ValueError, match=message):
        call()
