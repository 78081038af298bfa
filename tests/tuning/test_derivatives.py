"""A Hessian from differences of the gradient is used only where it is as good as the exact one."""

import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import robustune as rt
from robustune.tuning.derivatives import Derivatives


def hessians(theta, scales=(1, 1), cost=lambda s: s.x @ s.x + s.u @ s.u):
    """The one that a run would get, and the exact one."""
    problem = rt.Problem(
        plants=rt.Plant.linear([[1, 0.1], [0, 1]], [0, 0.1], dt=0.1),
        policy=rt.policies.Function(
            lambda t, y, r, p: -(p["K"] * p["scales"]) @ y,
            {"K": np.array(theta, float), "scales": np.array(scales, float)},
        ).fixed(scales=True),
        cost=cost,
        starts=np.eye(2),
        duration=4,
    )
    with np.errstate(all="ignore"):
        found = Derivatives(1).hessian(problem._route.objective, problem.theta, problem.steps)[2]
    return found, problem.evaluate(order=2).hessian


@pytest.mark.parametrize(("theta", "scales"), [([1, 2], (1, 1)), ([0, 2e-8], (1e-6, 1e8))])
def test_differences_are_accurate_in_any_units(theta, scales):
    found, exact = hessians(theta, scales)
    assert_allclose(found, exact, rtol=1e-4)
    assert not np.array_equal(found, exact)


def test_a_kink_close_by_is_not_taken_for_curvature():
    def cost(s):
        return s.x @ s.x + 0.1 * jnp.abs(s.params["K"][0] - 1)

    for side in (1e-9, -1e-9, 1e-14, -1e-14):
        assert_allclose(*hessians([1 + side, 2], cost=cost), rtol=1e-4)


def test_a_flat_direction_gives_the_exact_one():
    assert np.array_equal(*hessians([1, 2], cost=lambda s: s.params["K"].sum() ** 2))
