"""Gymnasium environments as plants, against loops written by hand."""

import gymnasium
import numpy as np
import pytest
from numpy.testing import assert_allclose

import robustune as rt
from robustune import learning


def placed(env, start):
    env.unwrapped.state = start
    return start


def cart_pole(K=((0, 0, 0, 0),), place=None, **options):
    plant = rt.plants.from_gymnasium("CartPole-v1", dt=0.02, place=place)
    defaults = {"cost": rt.costs.Reward(), "duration": 2}
    defaults |= {} if "starts" in options else {"scenarios": rt.Scenario()}
    return rt.Problem(plants=plant, policy=rt.policies.Linear(K), **defaults | options)


def test_a_cart_pole_is_balanced_from_its_reward_alone():
    result = learning.ppo(cart_pole(), target=-100, max_runs=2000)
    assert result.stable is None
    env = gymnasium.make("CartPole-v1")
    y, _ = env.reset(seed=123)
    for _ in range(60):
        y, _, fallen, *_ = env.step(int(-result.policy.K[0] @ y >= 0))
        assert not fallen


def test_reward_and_cost_add_and_actions_are_clipped():
    def place(env, start):
        env.unwrapped.state = np.array([np.arctan2(start[1], start[0]), start[2]])
        return start

    K, start = np.array([[0, 9.0, 1]]), np.array([np.cos(0.5), np.sin(0.5), 0])
    env, wanted = gymnasium.make("Pendulum-v1", g=5.0), 0.0
    plant = rt.plants.from_gymnasium(env, dt=0.05, place=place)
    env.reset()
    y = place(env, start)
    for _ in range(20):
        u = -K @ y
        y, reward, *_ = env.step(u.clip(-2, 2))
        wanted += u @ u - 2 * reward
    cost = 2 * rt.costs.Reward() + rt.costs.Quadratic(0, 1)
    problem = rt.Problem(
        plants=plant, policy=rt.policies.Linear(K), cost=cost, starts=[start], duration=1
    )
    assert_allclose(learning.episodes(problem, runs=2).costs, wanted, rtol=1e-5)


def test_falling_early_dodges_no_cost_and_earns_no_more_reward():
    problem = cart_pole(place=placed, starts=[[0, 0, 0.1, 0]], cost=rt.costs.Quadratic(1))
    seen = learning.episodes(problem, runs=1)
    x, steps = seen.x[:, 0, 0, 0], seen.steps.item()
    assert steps < 30 and (x[steps:] == x[steps]).all() and (x[steps] != x[steps - 1]).any()
    assert_allclose(seen.cost, np.square(x[:-1]).sum())
    assert learning.episodes(problem.but(cost=rt.costs.Reward()), runs=1).cost == -steps


def test_resets_follow_the_seed():
    problem = cart_pole(duration=0.1)
    first, again, other = (learning.episodes(problem, runs=3, seed=seed).x for seed in (0, 0, 1))
    assert (first == again).all() and len(np.unique([first[0], other[0]])) == 24


def shared():
    env = gymnasium.make("CartPole-v1")
    return cart_pole().but(plants=rt.plants.from_gymnasium(lambda: env, dt=0.02))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: learning.trpo(cart_pole(duration=11)), "ends them after 500"),
        (lambda: learning.trpo(cart_pole(starts=[[0, 0, 0.1, 0]])), "reset chooses the start"),
        (lambda: learning.trpo(shared()), "same environment each time"),
        (lambda: rt.plants.from_gymnasium("Pendulum-v1", dt=0.1), "steps by 0.05"),
        (lambda: rt.tune(cart_pole()), "black box"),
        (lambda: rt.stability(cart_pole().plants[0], cart_pole().policy), "black box"),
        (lambda: cart_pole().evaluate(order=0), r"learning\.episodes"),
    ],
)
def test_bad_input_names_its_cause(call, message):
    with pytest.raises(ValueError, match=message):
        call()
