"""Constraints against dense quadratic programs."""

import cvxpy as cp
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import robustune as rt
from robustune.policies import Linear, Sequence

Path, Terminal = rt.constraints.Path, rt.constraints.Terminal
A, B = np.array([[1, 0.1], [0, 1]]), np.array([0.005, 0.1])


def mass(gain=1):
    return rt.Plant.linear(A, gain * B, dt=0.1)


def states(u, gain=1):
    """A row for each step, from rest."""
    lag = np.arange(u.size + 1)[:, None] - np.arange(u.size)
    return gain * cp.vstack([(lag > 0) * (0.01 * lag - 0.005) @ u, (lag > 0) * 0.1 @ u]).T


def moving(steps, **more):
    given = {"plants": mass(), "cost": rt.costs.Quadratic(0, 1), "starts": [[0, 0]]} | more
    return rt.Problem(policy=Sequence(np.zeros((steps, 1))), duration=steps / 10, **given)


@pytest.mark.parametrize(
    ("steps", "backend", "discount"), [(20, "auto", 1), (20, "xla", 0.9), (150, "auto", 1)]
)
def test_path_and_terminal_constraints_with_their_multipliers(steps, backend, discount):
    u, top = cp.Variable(steps), 13.5 / steps
    x = states(u)
    limits = [x[-1] == [1, 0], x[:, 1] <= top, u >= -600 / steps**2]
    asked = [
        Terminal(lambda s: s.x, equals=[1, 0]),
        Path(lambda s: s.x[1], high=top),
        Path(lambda s: s.u, low=-600 / steps**2),
    ]
    dense = cp.Problem(cp.Minimize(discount ** np.arange(steps) @ u**2), limits)
    dense.solve(solver="CLARABEL", tol_gap_abs=1e-12, tol_gap_rel=1e-12, tol_feas=1e-12)
    result = rt.tune(moving(steps, constraints=asked, backend=backend, discount=discount))
    assert result.converged and result.met and result.stable is None
    assert_allclose(result.cost, dense.value, rtol=1e-6)
    assert_allclose(result.policy.u[:, 0], u.value, atol=1e-4 * abs(u.value).max())
    end, speed, force = result.multipliers
    size = abs(limits[0].dual_value).max()
    assert_allclose(end[0, 0], limits[0].dual_value, atol=1e-3 * size)
    assert_allclose(speed[0, 0, :, 0], limits[1].dual_value, atol=1e-3 * size)
    assert_allclose(force[0, 0, :-1, 0], -limits[2].dual_value, atol=1e-3 * size)
    assert speed.max() > 0 > force.min()


def test_each_plant_keeps_its_own_constraints_even_with_no_weight():
    u = cp.Variable(12)
    weak, strong = states(u, 0.8), states(u, 1.2)
    dense = cp.Problem(cp.Minimize(cp.sum_squares(u)), [weak[-1, 0] >= 1, strong[:, 1] <= 1.8])
    asked = [Terminal(lambda s: s.x[0], low=1), Path(lambda s: s.x[1], high=1.8, plants="strong")]
    result = rt.tune(
        moving(12, plants=[mass(0.8), mass(1.2).named("strong")], weights=[1, 0], constraints=asked)
    )
    assert result.converged and not result.multipliers[1][0].any()
    assert result.multipliers[1][1, 0, -1] > 0  # the last state counts
    assert_allclose(result.cost, dense.solve(), rtol=1e-6)


def test_penalties_are_terms_of_the_cost():
    u = cp.Variable(20)
    x = states(u)
    total = (
        cp.sum_squares(u)
        + 30 * cp.sum_squares(x[-1] - [1, 0])
        + 5 * cp.sum_squares(cp.pos(x[:-1, 1] - 0.3))
    )
    asked = [
        Terminal(lambda s: s.x, equals=[1, 0], penalty=30),
        Path(lambda s: s.x[1], high=0.3, penalty=5),
    ]
    result = rt.tune(moving(20, constraints=asked))
    assert result.converged and result.met is None
    assert_allclose(result.cost, cp.Problem(cp.Minimize(total)).solve(), rtol=1e-7)


def test_constraints_that_cannot_hold_are_named():
    asked = [Path(lambda s: s.u, low=-0.1, high=0.1), Terminal(lambda s: s.x[0], equals=5)]
    result = rt.tune(moving(10, constraints=asked))
    assert not result.converged and not result.met and "is missed by" in result.status


@pytest.mark.parametrize("more", [{"duration": 6}, {}, {"duration": 6, "combine": "worst"}])
def test_a_gain_from_an_unstable_start_by_each_route(more):
    def pendulum(t, x, u, params):
        return jnp.array([x[1], 10 * jnp.sin(x[0]) + u[0]])

    plant = rt.Plant(pendulum, dt=0, nx=2, nu=1).sampled(0.05)
    shared = {"plants": plant, "cost": rt.costs.Quadratic([100, 0], 0.01), "starts": [[0.5, 0]]}
    asked = [Path(lambda s: s.u, low=-7, high=7), Path(lambda s: s.x[1], low=-0.5)]
    result = rt.tune(rt.Problem(policy=Linear([[0, 0]]), constraints=asked, **shared, **more))
    run = rt.simulate(plant, result.policy, start=[0.5, 0], duration=6)
    assert result.converged and result.met and result.stable
    assert_allclose([run.u.min(), run.x[:, 1].min()], [-7, -0.5], rtol=1e-7)
