"""Each mistake gets an error that names where it is and what to do."""

import math

import jax.numpy as jnp
import numpy as np
import pytest
from models import MASS, scalar

import robustune as rt
from robustune.costs import Quadratic
from robustune.policies import Function, Linear, Network, Sequence

GOOD = rt.Plant.linear(0.5, 1, dt=1)


def second(f, nx=1, **options):
    return scalar(0, plants=[GOOD, rt.Plant(f, dt=1, nx=nx, nu=1, **options)])


def mass(**options):
    return scalar(0, **{"plants": MASS, "policy": Linear([1, 1]), "starts": [[1, 0]]} | options)


def writes_into_numpy(t, x, u, params):
    following = np.zeros(1)
    following[0] = x[0]
    return following


MISTAKES = [
    (lambda: second(lambda t, x, u, p: np.sin(x)), r"plants\[1\].f hands .* NumPy.*jnp.sin"),
    (
        lambda: second(lambda t, x, u, p: x if x[0] > 0 else u),
        r"plants\[1\].f uses .*`if`.*jnp.where",
    ),
    (lambda: second(lambda t, x, u, p: math.sin(x[0])), r"plants\[1\].f .* math module.*jax.numpy"),
    (lambda: second(writes_into_numpy), r"plants\[1\].f .*NumPy.*jax.numpy"),
    (lambda: second(lambda x, u: x), r"plants\[1\].f failed when called with \(t, x, u, params\)"),
    (lambda: second(lambda t, x, u, p: None), r"plants\[1\].f returns None"),
    (lambda: second(lambda t, x, u, p: jnp.ones(3)), r"plants\[1\].f returns shape \(3,\).*nx=1"),
    (lambda: second(lambda t, x, u, p: x + u[1]), r"plants\[1\].f reads index 1 .* shape \(1,\)"),
    (lambda: second(lambda t, x, u, p: x, nx=2), r"plants\[1\] has 2 states.*lift"),
    (lambda: second(lambda t, x, u, p: x, params={"m": np.nan}), r"params\['m'\] is nan"),
    (lambda: second(lambda t, x, u, p: x * t), r"plants\[1\] depends on time.*duration"),
    (lambda: scalar(np.nan), r"A is nan"),
    (lambda: scalar(1, starts=[[1], [np.inf]]), r"starts\[1, 0\] is inf"),
    (lambda: scalar(1).evaluate([np.nan]), r"theta\[0\] is nan"),
    (lambda: scalar(1).evaluate(np.ones(2)), r"theta has shape \(2,\).*\(1,\)"),
    (lambda: scalar(1, plants=[]), "plants is empty"),
    (lambda: scalar(1, starts=[]), "starts is empty"),
    (lambda: scalar(1, starts=[1, 2]), r"starts=\[x0\]"),
    (lambda: scalar(1, cost=[]), "cost is a list of 0"),
    (
        lambda: scalar(1, plants=[GOOD, rt.Plant.linear(1, 1, dt=0.5)]),
        r"plants\[1\] has dt=0.5.*dt=1",
    ),
    (
        lambda: scalar(1, plants=rt.Plant.linear(1, 1, dt=0).with_delay(1), duration=1),
        r"plant.sampled\(dt\)",
    ),
    (
        lambda: scalar(1, plants=[GOOD, rt.Plant.linear(1, [[1, 1]], dt=1)]),
        r"plants\[1\] has 2 inputs",
    ),
    (lambda: scalar(1, plants=[np.eye(1)]), r"plants\[0\] is a ndarray.*Plant.linear"),
    (lambda: scalar(1, policy=[[1]]), r"policies.Linear\(K\)"),
    (lambda: scalar(1, weights=[1, 2]), r"weights has shape \(2,\).*\(1, 1\)"),
    (lambda: scalar(1, weights=[-1]), "weights must not be negative"),
    (lambda: scalar(1, discount=1.5), "discount is 1.5"),
    (lambda: scalar(1, duration=2.5), "try 2 or 3"),
    (lambda: scalar(1, duration=1e12), r"1e\+12 steps.*limit"),
    (lambda: scalar(1, terminal=Quadratic(1)), "terminal cost needs an end"),
    (lambda: scalar(1, terminal=Quadratic(1, 1), duration=1), "Give Q alone"),
    (lambda: scalar(1, terminal=lambda s: s.u[0], duration=1), r"terminal \(on plants\[0\]\).*'u'"),
    (lambda: scalar(1, policy=Sequence([1, 2])), "needs a `duration`"),
    (lambda: scalar(1, policy=Sequence([1, 2]), duration=3), "only 2.*duration=2"),
    (lambda: scalar(1, backend="gpu"), "backend is 'gpu'"),
    (lambda: mass(policy=Linear([[1], [2]])), r"shape \(2, 1\).*plants\[0\].*\(1, 2\).*transpose"),
    (lambda: mass(policy=Network((3, 4, 1))), "begin with 2 and end with 1"),
    (lambda: mass(policy=Function(lambda t, y, r, p: y, 1)), r"policy.law returns shape \(2,\)"),
    (lambda: mass(cost=Quadratic(np.eye(3))), r"cost.Q has shape \(3, 3\).*plants\[0\] has 2"),
    (lambda: mass(cost=lambda s: s.x**2), "one number"),
    (lambda: Linear([1, 2]).fixed(k=True), "no parameter 'k'.*K"),
    (lambda: Linear([1, 2]).fixed(K=[True] * 3), r"mask for K has shape \(3,\)"),
    (lambda: Linear(1).bounded(K=(2, 1)), "low limit above"),
    (lambda: Linear([1, 2]).bounded(K=[(0, 1), (2, 3)]), "a pair for each entry"),
    (lambda: Linear([[1, 2], [3]]), "K has rows of different lengths"),
    (lambda: rt.tune(scalar(1, policy=Linear(1).fixed(K=True))), "Every parameter .* fixed"),
    (lambda: rt.tune(scalar(1), method="adam"), "method is 'adam'"),
    (lambda: rt.Plant.linear(np.eye(2), [[0, 1]], dt=1), "B has shape.*transpose"),
    (lambda: rt.Plant.linear(1, 1, 1, 0.5, dt=1), "algebraic loop"),
    (lambda: rt.Plant.linear(1, 1, dt=None), "sample time"),
    (lambda: GOOD.with_delay(0.5), "Try 0 or 1"),
    (lambda: MASS.with_delay(49), "Delays are in seconds"),
    (lambda: GOOD.with_saturation(3), r"pair \(low, high\)"),
    (lambda: GOOD.sampled(0.1), "already discrete"),
]


@pytest.mark.parametrize(("mistake", "message"), MISTAKES)
def test_mistake(mistake, message):
    with pytest.raises((ValueError, TypeError), match=message):
        mistake()


def test_a_dense_hessian_of_a_million_parameters_is_refused():
    problem = scalar(0.5, policy=Sequence(np.zeros(10**6)), duration=10**6)
    with pytest.raises(ValueError, match=r"1,000,000 parameters needs .* GiB.*hessian_product"):
        problem.evaluate(order=2)
    assert problem.evaluate().gradient[1] == pytest.approx(2 * 0.25 / (1 - 0.25))


def test_a_record_too_long_for_memory_is_refused(backend):
    plant = rt.Plant(lambda t, x, u, params: jnp.sin(x) + u, dt=1, nx=200, nu=1)
    problem = scalar(
        0,
        plants=plant,
        policy=Linear(np.zeros(200)),
        starts=np.ones((1, 200)),
        duration=1e9,
        backend=backend,
    )
    with pytest.raises(ValueError, match="GiB of memory"):
        problem.evaluate()


def test_a_tuned_policy_is_bound_to_its_rate():
    policy = rt.tune(scalar(0.5)).policy
    assert (policy.dt, policy.ny, policy.nu) == (1, 1, 1)
    with pytest.raises(ValueError, match=r"tuned at dt=1, but plant has dt=0.5"):
        rt.simulate(rt.Plant.linear(0.5, 1, dt=0.5), policy, start=[1], duration=1)
