"""Problems that are alike share their compiled code, and no others do."""

import gc
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import robustune as rt
from robustune import compiler
from robustune.policies import PID, Function, Linear, Nearest


def problem(gain=0.5, inner=0.25, slope=1.0, plants=None, **changes):
    bent = jax.custom_jvp(lambda x: x)
    bent.defjvp(lambda x, dx: (x[0], slope * dx[0]))

    def f(t, x, u, params):
        return bent(gain * jnp.sin(x)) + jax.lax.fori_loop(0, 2, lambda _, u: inner * u, u) * params

    plant = rt.Plant(f, dt=1, nx=1, nu=1, params=2.0)
    usual = {"policy": Linear(0.3), "cost": rt.costs.Quadratic(1, 0.5), "starts": [[1], [2]]}
    return rt.Problem(
        plants=plants(plant) if plants else plant, **usual | {"duration": 9} | changes
    )


def law(scale):
    return Function(lambda t, y, r, K: -scale * K * y, 0.3)


@pytest.fixture
def traces(monkeypatch):
    made, make = [], compiler.NativeKernel
    monkeypatch.setattr(compiler, "NativeKernel", lambda *args: made.append(1) or make(*args))
    return made


def alone(changes):
    compiler._shared.cache_clear()
    return problem(**changes).evaluate()


def test_other_numbers_need_no_new_trace(traces):
    changes = {
        "plants": lambda plant: plant.with_params(3.0),
        "policy": Linear(0.1),
        "cost": rt.costs.Quadratic(2, 0.1),
        "starts": [[3], [4]],
        "duration": 20,
    }
    expected, _ = alone(changes), alone({})
    traces.clear()
    assert_array_equal(np.hstack(problem(**changes).evaluate()[:2]), np.hstack(expected[:2]))
    assert not traces


PAIRS = {
    "literal": ({}, {"gain": 0.5 + 1e-12}),
    "literal in a loop": ({}, {"inner": 0.25 + 1e-12}),
    "derivative rule": ({}, {"slope": 1 + 1e-12}),
    "zero weight": ({"cost": rt.costs.Quadratic(1, 0)}, {}),
    "discount": ({}, {"discount": 0.9}),
    "offset": ({}, {"policy": Linear(0.3, u0=1)}),
    "mask": [{"policy": PID(0.1, 0.1, 0.1, tf=1).fixed(name)} for name in ("ki", "kd")],
    "limits": [{"policy": PID(0.3, 0.1, 0, tf=1, limits=(-x, x))} for x in (0.1, 0.2)],
    "law": [{"policy": law(x)} for x in (1.5, 1.5 + 1e-12)],
    "centres": [{"policy": Nearest([[0], [x]], u=[[0], [1]])} for x in (1, 3)],
    "delay": [{"plants": lambda p, d=d: [p.with_delay(d), p.with_delay(2)]} for d in (1, 3)],
}


@pytest.mark.parametrize("first, second", PAIRS.values(), ids=PAIRS)
def test_what_is_compiled_in_tells_problems_apart(first, second):
    expected, other = (np.hstack(alone(changes)[:2]) for changes in (second, first))
    assert (expected != other).any()
    assert_array_equal(np.hstack(problem(**second).evaluate()[:2]), expected)


def test_the_bits_do_not_depend_on_what_ran_before():
    batches = [{"starts": np.linspace(1, 2, count)[:, None]} for count in (33, 40, 64, 3)]
    expected = [alone(changes).gradient for changes in batches]
    assert_array_equal([problem(**changes).evaluate().gradient for changes in batches], expected)


def test_shared_code_keeps_no_problem_alive():
    compiler._shared.cache_clear()
    own = problem()
    own.evaluate()
    batch = weakref.ref(own._route.objective.wiring.batches[0])
    del own
    gc.collect()
    assert batch() is None
