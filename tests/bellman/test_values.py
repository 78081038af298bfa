import jax.numpy as jnp
import numpy as np
import pytest
from interruptions import counting_tunings
from numpy.testing import assert_allclose
from scipy.linalg import solve_discrete_lyapunov

import robustune as rt
from robustune import bellman

A, B = np.array([[1, 0.1], [0, 1]]), np.array([[0.005], [0.1]])
RICCATI = np.array([[17.834931, 10.012492], [10.012492, 17.856586]])
X = np.random.default_rng(5).uniform(-1, 1, (200, 2))


def linear(K=(0.917075, 1.635596), gains=(1,), **more):
    given = {"cost": rt.costs.Quadratic(1, 1), "starts": [[1, 0]], "policy": rt.policies.Linear(K)}
    return rt.Problem(plants=[rt.Plant.linear(A, b * B, dt=0.1) for b in gains], **given | more)


def quadratic(P):
    return np.einsum("si,ij,sj->s", X, P, X)


def own_values(K, gain, discount):
    closed = discount**0.5 * (A - gain * B * K)
    return quadratic(solve_discrete_lyapunov(closed.T, np.eye(2) + np.outer(K, K)))


@pytest.mark.parametrize(
    ("kind", "basis"), [("hdp", "radial"), ("addhp", "network"), ("GDHP", "network")]
)
def test_critics_recover_the_riccati_value(kind, basis):
    options = {"basis": basis, "max_epochs": 15, "samples": 1000, "limits": (-3, 3)}
    critic = bellman.critic(linear(), kind, region=(-1, 1), **options)
    assert_allclose(critic.value(X), quadratic(RICCATI), rtol=0.01, atol=0.01)


def test_a_critic_for_each_plant_with_a_discount():
    problem = linear([2, 1], (1, 2), discount=0.9, weights=[1, 3])
    critic = bellman.critic(problem, "dhp", region=(-1, 1), lookahead=1, max_epochs=10, samples=600)
    each = [own_values([2, 1], gain, 0.9) for gain in (1, 2)]
    assert_allclose(critic.value(X, plant=1), each[1], rtol=0.01, atol=0.01)
    assert_allclose(critic.value(X), each[0] + 3 * each[1], rtol=0.01, atol=0.03)


@pytest.mark.parametrize("blend", [False, True])
def test_a_library_is_exact_for_a_linear_loop(blend):
    library = bellman.library(linear([2, 1], (1, 2), discount=0.9), blend=blend, size=50)
    assert_allclose(library.value(X, plant=1), own_values([2, 1], 2, 0.9), rtol=1e-8)


def test_a_library_looks_past_a_short_duration_and_refuses_a_loop_that_runs_away():
    assert_allclose(bellman.library(linear(duration=0.5)).value(X), quadratic(RICCATI), rtol=1e-6)
    with pytest.raises(ValueError, match=r"Every run of plants.0. diverges"):
        bellman.library(linear([-1, 0], duration=5))


def test_a_library_follows_a_nonlinear_loop_round_a_periodic_state():
    def f(t, x, u, _):
        return x + 0.2 * u

    def cost(x):
        return 1 - jnp.cos(x)

    given = {
        "plants": [rt.Plant(f, dt=1, nx=1, nu=1)],
        "policy": rt.policies.Features([0, 1], [("sin", 0)]),
        "cost": lambda s: cost(s.x[0]),
    }
    problem = rt.Problem(starts=[[1]], duration=100, **given)
    library = bellman.library(problem, region=(-np.pi, np.pi), periodic=[0], runs=40)
    x = start = np.array([-2, 0.5, 1.7]) + 4 * np.pi
    total = 0
    for _ in range(300):
        x, total = x - 0.2 * np.sin(x), total + 1 - np.cos(x)
    assert_allclose(library.value(start), total, rtol=1e-3)


def test_global_steps_escape_a_minimum_that_tune_stays_in():
    def wells(s):  # a shallow one at 0, and a deep one at 3
        return (
            1
            - 0.5 * jnp.exp(-4 * s.x[0] ** 2)
            - jnp.exp(-2 * (s.x[0] - 3) ** 2)
            + 0.1 * s.u[0] ** 2
        )

    plant, line = rt.Plant.linear(1, 0.2, dt=1), np.linspace(-1, 4, 11)
    policy = rt.policies.Grid([line], limits=(-2, 2))
    problem = rt.Problem(plants=[plant], policy=policy, cost=wells, starts=[[0.1]], duration=100)
    grid = rt.dynamic_programming(
        plant, wells, grid=[np.linspace(-1, 4, 201)], limits=(-2, 2), order=0
    )
    best = problem.but(policy=grid.policy).evaluate(order=0).value
    found = bellman.improve(problem, "nearest", region=(-1, 4), limits=(-2, 2), rounds=1)
    assert found.trials[0].cost > 4 * best
    assert found.cost < 1.05 * best


def test_global_steps_on_a_critic_learn_to_swing_up_with_a_weak_motor():
    """A grid of 401 × 401 by dynamic programming costs 45, and tuning alone ends at over 130."""
    plant = rt.Plant(
        lambda t, x, u, _: jnp.array([x[1], (u[0] - 4.905 * jnp.sin(x[0])) / 0.3342]),
        dt=0,
        nx=2,
        nu=1,
    )
    region, both = ([0, -9], [2 * np.pi, 9]), {"periodic": [0], "limits": (-2, 2)}
    problem = rt.Problem(
        plants=plant.sampled(0.05),
        policy=rt.policies.Grid(np.linspace(*region, 21).T, **both),
        cost=lambda s: 0.05 * (1 + jnp.cos(s.x[0]) + 0.05 * s.u[0] ** 2),
        starts=np.random.default_rng(0).uniform([0, -2], [2 * np.pi, 2], (32, 2)),
        duration=10,
    )
    assert bellman.improve(problem, region=region, rounds=4, **both).cost < 80


def test_global_steps_go_on_from_a_checkpoint(monkeypatch, tmp_path):
    problem, path = linear([3, 1], duration=10), tmp_path / "kept"
    given = {"region": (-1, 1), "limits": (-3, 3), "rounds": 1, "steps": 2, "max_iterations": 1}
    given |= {"values": "hdp", "units": 8, "samples": 100, "max_epochs": 0, "checkpoint": path}
    counting_tunings(monkeypatch, interrupted=2)
    first = bellman.improve(problem, **given)
    assert first.status.startswith("interrupted") and len(first.trials) == 1
    rest = counting_tunings(monkeypatch)
    monkeypatch.setattr(bellman.alternation.GlobalStep, "__call__", None)  # both are in the file
    resumed = bellman.improve(problem, **given)
    assert len(rest) == 1 and resumed.trials[:1] == first.trials
    assert resumed.cost < first.trials[0].cost
    with pytest.raises(ValueError, match="differs in its region"):
        bellman.improve(problem, **given | {"region": (-2, 2)})


@pytest.mark.parametrize(
    ("problem", "options", "message"),
    [
        ({"K": [-1, 0], "duration": 5}, {}, "runs away"),
        ({"K": [-1, 0]}, {}, "never settles"),
        ({"policy": rt.policies.Sequence(np.zeros(5)), "duration": 0.5}, {}, "depends on time"),
        ({}, {"kind": "adhdp"}, "limits is None"),
        ({}, {"seed": -1}, "seed is -1"),
        ({}, {"kind": "td"}, "kind is 'td'"),
        ({}, {"region": (1, -1)}, "each low below its high"),
        ({}, {"periodic": [2]}, "from 0 to 1"),
        ({}, {"basis": "radial", "units": (8, 8)}, "one number"),
    ],
)
def test_bad_input(problem, options, message):
    with pytest.raises(ValueError, match=message):
        bellman.critic(linear(**problem), **{"region": (-1, 1)} | options)
