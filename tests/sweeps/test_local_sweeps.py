"""Sweeps that touch only the blocks in use agree with differences, and with dense derivatives."""

import jax.numpy as jnp
import numpy as np
import pytest
from agreement import normal
from numpy.testing import assert_allclose

import robustune as rt
from robustune.policies import Cells, Grid, Linear, Nearest, Radial, Sequence, Sum, Timed
from robustune.problem import blockwise

STEPS, LINES = 60, [np.linspace(-1.5, 1.5, 4), [-5, -1, 0, 5]]


def swing(t, x, u, stiffness):
    return x + 0.05 * jnp.array(
        [x[1] + 0.1 * u[1], u[0] * jnp.cos(x[0]) - stiffness * jnp.sin(x[0])]
    )


PLANT = rt.Plant(swing, dt=0.05, nx=2, nu=2, params=9.0)


def small(*shape):
    return 0.2 * normal(*shape)


def problem_of(policy, **options):
    defaults = {
        "plants": [PLANT, PLANT.with_params(6.0)],
        "cost": rt.costs.Quadratic([1, 0.1], [0.3, 0.2], small(2, 2)),
        "terminal": rt.costs.Quadratic(2),
        "scenarios": [
            rt.Scenario(start=[1, 0.3]),
            rt.Scenario(start=[-0.2, 2], reference=[0.1, 0]),
        ],
        "weights": [[1, 2], [3, 0.5]],
        "discount": 0.99,
        "duration": STEPS * 0.05,
    }
    return rt.Problem(policy=policy, **defaults | options)


def differenced(fn, theta, direction):
    return (fn(theta + 1e-6 * direction) - fn(theta - 1e-6 * direction)) / 2e-6


def assert_matches_differences(problem):
    theta = problem.theta
    direction = normal(len(theta))
    slope = differenced(lambda x: problem.evaluate(x, 0).value, theta, direction)
    assert_allclose(problem.evaluate().gradient @ direction, slope, rtol=1e-6)
    bend = differenced(lambda x: problem.evaluate(x).gradient, theta, direction)
    assert_allclose(problem.hessian_product(direction), bend, atol=1e-6 * abs(bend).max())


def assert_is_diagonal_of(problem, found, blocks=slice(None)):
    for places, block in zip(found.places[blocks], found.blocks[blocks], strict=True):
        free = places < len(problem.theta)
        columns = [
            problem.hessian_product(np.eye(1, len(problem.theta), i)[0]) for i in places[free]
        ]
        wanted = np.reshape(columns, (-1, len(problem.theta)))[:, places[free]]
        assert_allclose(block[free][:, free], wanted, atol=1e-11 * abs(found.triangles).max())


POLICIES = {
    "held": Timed(small(6, 2), small(6, 2, 2), y0=small(6, 2), hold=10, limits=(-0.4, 0.5)),
    "timed blend": Timed(small(4, 2), hold=20, blend=True),
    "gains a step": Linear(small(STEPS, 2, 2), u0=small(STEPS, 2)).free("u0"),
    "cells": Cells(LINES, small(3, 3, 2), small(3, 3, 2, 2)).fixed(K=np.eye(2), u=np.eye(3)),
    "grid": Grid(LINES, small(3, 4, 2), small(3, 4, 2, 2), periodic=[0]),
    "nearest": Nearest(normal(20, 2), small(20, 2), metric=[4, 1]),
    "radial": Radial(normal(3, 2), [1, 2], small(3, 2)).free("centres", "widths"),
}


@pytest.mark.parametrize("name", POLICIES)
def test_gradient_products_and_blocks(name):
    problem = problem_of(POLICIES[name], backend="native")
    assert_matches_differences(problem)
    assert_is_diagonal_of(problem, problem._route.objective.blockwise.hessian(problem.theta, STEPS))


def test_the_executors_agree():
    objectives = [
        problem_of(POLICIES["cells"], backend=b)._route.objective for b in ("native", "xla")
    ]
    theta = objectives[0].wiring.parameters.theta
    native, xla = (
        [*o.product(theta, STEPS, normal(len(theta))), o.blockwise.hessian(theta, STEPS).blocks]
        for o in objectives
    )
    for a, b in zip(native, xla, strict=True):
        assert_allclose(a, b, atol=1e-11 * abs(np.max(b)))


def test_forgetting_a_block_matters_only_if_it_comes_back():
    problem = problem_of(POLICIES["grid"], backend="native")
    for steps, returns in ((4, False), (STEPS, True)):
        exact, quick = (
            problem._route.objective.blockwise.hessian(problem.theta, steps, e)
            for e in (True, False)
        )
        assert np.allclose(exact.triangles, quick.triangles) != returns


def test_the_hessian_of_a_blend_has_its_cross_terms():
    problem = problem_of(Grid(LINES, small(4, 4, 2)))
    dense = np.array([problem.hessian_product(unit) for unit in np.eye(32)])
    assert abs(dense[10, 12]) > 1e-2 * abs(dense).max()
    assert_allclose(problem.evaluate(order=2).hessian, dense, atol=1e-10)


def test_the_hessian_of_a_sequence_is_not_block_diagonal():
    def halves(steps):
        cost, plant = rt.costs.Quadratic(0.5, 0.5), rt.Plant.linear(1, 1, dt=1)
        options = {"terminal": rt.costs.Quadratic(0.5), "starts": [[1]], "duration": steps}
        return rt.Problem(plants=plant, policy=Sequence(np.zeros(steps)), cost=cost, **options)

    assert_allclose(halves(2).evaluate(order=2).hessian, [[3, 1], [1, 2]])
    problem = halves(5)
    _, gradient, hessian = problem.evaluate(order=2)
    diagonal = problem._route.objective.blockwise.hessian(problem.theta, 5).blocks.ravel()
    assert problem.evaluate(-gradient / diagonal).value == pytest.approx(8.319444, abs=1e-6)
    newton = -np.linalg.solve(hessian, gradient)
    assert problem.evaluate(newton).value == pytest.approx(0.808989, abs=1e-6)


def test_a_large_grid_goes_by_diaries_to_the_same_answers(monkeypatch):
    lines = [np.linspace(-2, 2, 150), np.linspace(-5, 5, 150)]
    smooth = np.stack(np.meshgrid(*lines, indexing="ij"), -1) * [-0.2, 0.3]
    policy = Grid(lines, smooth).fixed(u=np.eye(150))

    def results():
        problem = problem_of(policy)
        own, theta = problem._route.objective, problem.theta
        found = own.blockwise.hessian(theta, STEPS, exact=False)
        used = found.triangles.any(axis=1)
        first = own.gradient(theta, STEPS)
        second = own.product(theta, STEPS, normal(len(theta)))
        return len(found.places), *first, *second, found.places[used], found.blocks[used]

    touched, *at_once = results()
    unmasked = problem_of(policy.free("u")).evaluate()
    assert_allclose(at_once[0], unmasked.value)
    assert_allclose(at_once[1], unmasked.gradient.reshape(-1, 2)[np.eye(150).ravel() == 0].ravel())
    monkeypatch.setattr(blockwise, "_MOST_WRITTEN", 1)
    _, *case_by_case = results()
    monkeypatch.setattr(blockwise, "_PAGE_COST", 10**6)
    everything, *by_table = results()
    assert touched <= 4 * 4 * STEPS
    assert everything == 150**2
    for wanted, *others in zip(by_table, at_once, case_by_case, strict=True):
        for got in others:
            assert_allclose(got, wanted, atol=1e-11 * np.max(abs(wanted)))


def test_plants_of_different_sizes_add_their_blocks():
    plants = [PLANT, PLANT.with_delay(0.15)]
    problem = problem_of(POLICIES["timed blend"], plants=plants)
    assert_matches_differences(problem)
    assert_is_diagonal_of(problem, problem._route.objective.blockwise.hessian(problem.theta, STEPS))


def test_a_cost_on_the_parameters_reaches_idle_blocks_too():
    def roughness(s):
        return (jnp.diff(s.params["u"], axis=0) ** 2).sum()

    problem = problem_of(POLICIES["timed blend"], terminal=roughness)
    assert_matches_differences(problem)
    with pytest.raises(ValueError, match=r"no cost may read s\.params"):
        rt.tune(problem, method="block-newton")


def test_a_collection_can_be_part_of_another_policy():
    table = Grid([LINES[1]], small(4, 2), limits=(-1, 1)).on(1)
    assert_matches_differences(problem_of(Sum(gain=Linear(small(2, 2)), table=table)))
