import jax.numpy as jnp
import numpy as np
import pytest
from interruptions import counting_tunings
from numpy.testing import assert_allclose
from pendulums import LIMITS, cost_of, problem, solved

import robustune as rt
from robustune import bellman
from robustune.bellman.cutting import Wishes
from robustune.bellman.grower import Grower
from robustune.bellman.partition import Node, reshaped
from robustune.policies import Features, Network, Radial, Tree
from robustune.policies.tree import cell_of
from robustune.tuning import journal


def test_cells_match_the_grid_with_a_hundredth_of_its_numbers(tmp_path):
    starts, unseen = np.random.default_rng(0).uniform([0, -6], [2 * np.pi, 6], (2, 300, 2))
    grid, tree = (
        solved(401).policy,
        Tree(origin=[np.pi, 0], periods=[2 * np.pi, None], limits=LIMITS),
    )
    options = {"rounds": 2, "replacements": 0, "max_iterations": 1}
    found = bellman.adaptive_cells(problem(tree, starts, 10), guide=grid, **options)
    assert found.trials[-1].parameters < grid.u.size / 100
    assert cost_of(found.policy, unseen, 10) < 1.05 * cost_of(grid, unseen, 10)
    rt.export_c(found.policy, tmp_path)


def test_a_cut_follows_a_crease_and_alike_cells_merge():
    e, normal = np.random.default_rng(0).normal(size=(4000, 2)), np.array([0.6, 0.8])
    creased = Wishes(e, abs(e @ normal)[:, None], np.ones(4000))
    root = reshaped(Node(np.zeros((3, 1))), creased, 2, True).copy(1)
    assert abs(root.plane[:2] @ normal) > 0.995
    assert_allclose([abs(cell.piece[1:, 0]) for cell in root.cells], [normal] * 2, atol=0.02)
    assert len(reshaped(root, creased._replace(u=e[:, :1]), 2, True).cells) == 1


def scalar(policy):
    """The best input is -2 sin x, at no cost."""
    plant = rt.Plant(lambda t, x, u, _: 0.5 * x + 0.1 * u, dt=1, nx=1, nu=1)
    return rt.Problem(
        plants=[plant],
        policy=policy,
        cost=lambda s: (s.u[0] + 2 * jnp.sin(s.x[0])) ** 2,
        starts=np.linspace(-3, 3, 40)[:, None],
        duration=4,
    )


def test_cells_grow_without_a_guide_and_go_on_after_ctrl_c(monkeypatch, tmp_path):
    given = {"max_cells": 6, "rounds": 4, "durations": 2, "checkpoint": tmp_path / "kept"}
    grown, calls = Grower.grown, []

    def counted(*args):
        calls.append(args)
        if len(calls) == 3:
            raise KeyboardInterrupt
        return grown(*args)

    monkeypatch.setattr(Grower, "grown", counted)
    first = bellman.adaptive_cells(scalar(Tree(origin=0)), **given)
    assert first.status.startswith("interrupted") and first.cost < first.trials[0].cost
    found = bellman.adaptive_cells(scalar(Tree(origin=0)), **given)
    assert len(calls) == 5 and found.trials[:3] == first.trials[:3]
    assert found.policy.shape == (6,)
    assert found.cost < 0.03 * rt.tune(scalar(rt.policies.Linear(0))).cost


def test_a_regulator_stays_in_the_cell_at_the_origin(monkeypatch):
    plant = rt.Plant(lambda t, x, u, _: x + 0.2 * (3 * jnp.sin(x) + u), dt=1, nx=1, nu=1)
    given = scalar(Tree(K=4, origin=0)).but(
        plants=plant, cost=rt.costs.Quadratic(1, 1), duration=70
    )
    trees = []

    def untuned(problem, **_):
        trees.append(problem.policy)
        raise KeyboardInterrupt

    monkeypatch.setattr(journal, "tune", untuned)
    with pytest.raises(KeyboardInterrupt):
        bellman.adaptive_cells(given, max_cells=5, rounds=2, durations=1, replacements=2)
    [tree] = trees
    kept = (tree.u[:, 0] == 0) & np.isclose(tree.K[:, 0, 0], 4)
    assert tree.shape == (5,) and kept.sum() == 1
    assert kept.argmax() == cell_of(np.zeros(1), tree.cuts, tree.branches, tree.depth)


def test_the_missing_feature_is_found_after_ctrl_c(monkeypatch, tmp_path):
    given = {"max_additions": 1, "checkpoint": tmp_path / "kept"}
    tunings = counting_tunings(monkeypatch, interrupted=2)
    first = bellman.grow(scalar(Features(0)), **given)
    assert first.policy.names == ["e0"] and not first.converged
    found = bellman.grow(scalar(Features(0)), **given)
    assert len(tunings) == 3 and isinstance(found, rt.tuning.Result)
    assert found.policy.names == ["e0", "sin(e0)"]
    assert_allclose(found.policy.K, [[0, 2]], atol=1e-6)


@pytest.mark.parametrize("policy", [Network((1, 1, 1)), Radial([-1, 1], 1, K=0)], ids=repr)
def test_hidden_units_are_added(policy):
    found = bellman.grow(scalar(policy), max_additions=1, max_iterations=20)
    first, last = found.trials[0], found.trials[-1]
    assert last.parameters > first.parameters
    assert found.cost < 0.7 * first.cost


def test_groups_of_a_policy():
    def law(t, y, r, _):
        return jnp.array([y[0] * y[2] + jnp.sin(y[1]), y[1] ** 2])

    plant = rt.Plant.linear(np.eye(4), np.ones((4, 2)), dt=1)
    given = rt.Problem(
        plants=[plant],
        policy=rt.policies.Function(law, 1.0),
        cost=rt.costs.Quadratic(1),
        starts=np.eye(4),
        duration=1,
    )
    found = bellman.independent_groups(given.policy_at(given.theta), region=(-1, 1))
    assert (found.groups, found.drives, found.unused) == (((0, 2), (1,)), ((0,), (0, 1)), (3,))
    product, sine = 1 / 9, 0.5 - np.sin(2) / 4  # their variances
    assert_allclose(found.coupling[0, 2], product / (product + sine), rtol=0.1)


def test_policies_that_cannot_grow():
    with pytest.raises(TypeError, match="grows a Tree"):
        bellman.adaptive_cells(scalar(rt.policies.Linear(0)))
    with pytest.raises(TypeError, match="Features, Network or Radial"):
        bellman.grow(scalar(rt.policies.Linear(0)))
    with pytest.raises(ValueError, match="fixed or bounded"):
        bellman.adaptive_cells(scalar(Tree(K=0, origin=0).fixed("u")))
