"""Tuning collections of local policies: known optima, and honest verdicts."""

import jax.numpy as jnp
import numpy as np
import pytest
from agreement import normal
from models import riccati
from numpy.testing import assert_allclose, assert_array_equal

import robustune as rt
from robustune.policies import Cells, Grid, Linear, Nearest, Radial, Sequence, Sum, Timed
from robustune.tuning.blocks import BlockNewton, BlockNewtonCG
from robustune.tuning.derivatives import Derivatives
from robustune.tuning.landscape import Landscape
from robustune.tuning.methods import NewtonCG
from robustune.tuning.search import descend

T, TOP = 0.01, [np.pi, 0]
A, B = np.array([[1, 0.1], [0, 1]]), np.array([[0.005], [0.1]])
CART = rt.Plant.linear(A, B, dt=0.1)


def swing(t, x, u, params):
    a = (u[0] - 4.905 * jnp.sin(x[0])) / 0.3342
    return x + T * jnp.array([x[1] + T / 2 * a, a])


def pendulum(policy, terminal=None):
    return rt.Problem(
        plants=rt.Plant(swing, dt=T, nx=2, nu=1),
        policy=policy,
        cost=rt.costs.Quadratic([0.05 * T, 0], 0.5 * T, goal=TOP),
        terminal=terminal,
        starts=[[0, 0]],
        duration=5,
    )


def cart(policy, starts, **options):
    options = {"plants": CART, "cost": rt.costs.Quadratic(1, 1), "duration": 20} | options
    return rt.Problem(policy=policy, starts=starts, **options)


def test_affine_pieces_swing_the_pendulum_up():
    angles = np.interp(range(500), [0, 64, 147, 236, 380], [0, -0.4, 0.9, -1.5, np.pi])
    guess = Timed(np.zeros(500), [9.6, 2.5], y0=np.c_[angles, np.gradient(angles, T)])
    P = np.array([[12.714041, 3.281905], [3.281905, 0.848061]])
    result = rt.tune(pendulum(guess, rt.costs.Quadratic(P / 2, goal=TOP)))
    assert (result.method, result.converged) == ("block-newton-cg", True)
    assert result.cost == pytest.approx(3.538642665, abs=2e-9)
    assert rt.tune(pendulum(result.policy.fixed("K"))).cost == pytest.approx(3.538477093, abs=2e-9)


@pytest.mark.parametrize("method", ["block-newton", "block-newton-cg"])
def test_a_sequence_from_zero_finds_the_hanging_optimum(method):
    result = rt.tune(pendulum(Sequence(np.zeros(500))), method=method)
    assert result.converged
    assert result.cost == pytest.approx(2.452036424, abs=2e-9)


def test_gains_for_each_step_are_riccatis():
    problem = cart(
        Linear(np.zeros((10, 1, 2))), np.eye(2), duration=1, terminal=rt.costs.Quadratic(1)
    )
    result = rt.tune(problem, method="block-newton-cg")
    assert_allclose(result.policy.K[0], [[0.370625, 0.936730]], atol=1e-6)


def test_a_grid_learns_the_linear_optimum_on_several_starts_and_leaves_the_rest():
    P, K = riccati(A, B, np.eye(2), np.eye(1))
    starts, line = normal(12, 2), [-90, -80, -4, 4]
    result = rt.tune(cart(Grid([line, line]), starts))
    assert (result.method, result.converged, result.stable) == ("block-newton", True, True)
    assert result.cost == pytest.approx(np.trace(starts @ P @ starts.T), rel=1e-9)
    corners = np.stack(np.meshgrid([-4, 4], [-4, 4], indexing="ij"), axis=-1)
    assert_allclose(result.policy.u[2:, 2:], -corners @ K.T, rtol=1e-5)
    assert_array_equal(result.policy.u[0], 0)


def test_affine_radial_functions_reach_the_linear_optimum():
    P, _ = riccati(A, B, np.eye(2), np.eye(1))
    starts = normal(6, 2)
    result = rt.tune(cart(Radial([[-1, 0], [1, 0]], 1, K=[0.5, 0.5]), starts))
    assert result.cost == pytest.approx(np.trace(starts @ P @ starts.T), rel=1e-9)


@pytest.mark.parametrize("method", ["block-newton", "block-newton-cg"])
def test_bounds_hold_as_they_do_for_dense_newton(method):
    policy = Timed(np.zeros(20), hold=3).bounded(u=(-0.3, 0.15)).fixed(u=np.arange(20) == 4)
    problem = cart(policy, [[1, 0], [2, 0]], duration=6, plants=[CART, CART.with_delay(0.2)])
    result, dense = rt.tune(problem, method=method), rt.tune(problem, method="newton")
    assert result.converged
    assert (dense.policy.u.min(), dense.policy.u.max()) == (-0.3, 0.15)
    assert_allclose(result.policy.u, dense.policy.u, atol=1e-6)


JUMPING = {
    "cells": Cells([-9, 0.5, 9], [5, 0]).fixed(u=[1, 0]),
    "nearest": Nearest([0, 1], [5, 0]).fixed(u=[1, 0]),
    "within a sum": Sum(table=Cells([-9, 0.5, 9], [5, 0]).fixed(u=[1, 0])),
}


@pytest.mark.parametrize(
    ("name", "method"),
    [
        *(("cells", m) for m in ("auto", "block-newton-cg", "newton", "newton-cg", "quasi-newton")),
        ("nearest", "auto"),
        ("within a sum", "auto"),
    ],
)
def test_a_run_stuck_on_a_jump_is_stalled(name, method):
    """x' = x + u from 1. The cost falls with u until x' drops into the cell that pushes hard."""
    plant, cost = rt.Plant.linear(1, 1, dt=1), rt.costs.Quadratic(1, 0.11)
    options = {"plants": plant, "cost": cost, "terminal": rt.costs.Quadratic(0.01), "duration": 2}
    result = rt.tune(cart(JUMPING[name], [[1]], **options), method=method)
    assert not result.converged
    assert "stalled" in result.status
    assert result.cost == pytest.approx(1.25 + 2 * 0.11 * 0.25, rel=1e-3)


def test_negative_curvature_at_a_jump_is_no_minimum():
    def cliff(s):
        return jnp.where(s.u[0] > 1.5, 100.0, 10 - s.u[0] ** 2)

    options = {"plants": rt.Plant.linear(0, 1, dt=1), "cost": cliff, "duration": 1}
    result = rt.tune(cart(Sequence([1]), [[0]], **options), method="newton-cg")
    assert not result.converged
    assert result.policy.u.item() == pytest.approx(1.5)


class Counting(Landscape):
    products = 0

    def product(self, at, direction):
        self.products += 1
        return super().product(at, direction)


def test_the_blocks_precondition():
    """A discount spreads the curvatures over six powers of ten."""
    problem = cart(Sequence(np.zeros(100)), [[1, 0]], duration=10, discount=0.87)
    plain, scaled = (Counting(problem._route.objective, 100, Derivatives()) for _ in range(2))
    ends = [
        descend(method, problem.theta, 1e-12, lambda _: True).point.value
        for method in (NewtonCG(plain), BlockNewtonCG(scaled))
    ]
    assert ends[1] == pytest.approx(ends[0], rel=1e-9)
    assert scaled.products < plain.products / 4


def test_the_block_update_only_descends_where_it_would_overshoot():
    halves = {"cost": rt.costs.Quadratic(0.5, 0.5), "terminal": rt.costs.Quadratic(0.5)}
    plant = rt.Plant.linear(1, 1, dt=1)
    problem = cart(Sequence(np.zeros(5)), [[1]], plants=plant, duration=5, **halves)
    method, values = BlockNewton(Landscape(problem._route.objective, 5, Derivatives())), [3.0]
    descend(method, problem.theta, 1e-12, lambda point: not values.append(point.value))
    assert (np.diff(values) < 0).all()
    assert values[-1] == pytest.approx(0.808989, abs=1e-5)
    assert len(set(method.damping)) > 1


@pytest.mark.parametrize("scale", [1e-12, 1e12])
@pytest.mark.parametrize("method", ["block-newton", "block-newton-cg"])
def test_the_scale_of_the_cost_does_not_matter(method, scale):
    policy, starts = Timed(np.zeros(5), K=0, hold=4), normal(4, 2)
    plain, scaled = (
        rt.tune(cart(policy, starts, duration=2, weights=[weight]), method=method)
        for weight in (1, scale)
    )
    assert scaled.converged
    assert_allclose(scaled.policy.K, plain.policy.K, atol=1e-5)
    assert abs(scaled.iterations - plain.iterations) <= 2
