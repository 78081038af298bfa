import numpy as np
import pytest
from numpy.testing import assert_allclose

import robustune as rt
from robustune.policies import Tree

CUTS, BRANCHES = [[1, 0, 0.5], [1, -2, 0]], [[1, -3], [-2, -1]]
STILL = rt.Plant.linear(np.eye(2), [0, 0], dt=1)


def test_each_cell_acts_about_the_origin():
    u, K = np.array([1.0, 2, 3]), np.array([[1.0, 2], [3, 4], [5, 6]])
    policy = Tree(CUTS, BRANCHES, u, K, origin=[1, 0], periods=[4, None])
    for y, e, cell in [([1, -1], [0, -1], 0), ([1, 1], [0, 1], 1), ([-2.5, 1], [0.5, 1], 2)]:
        assert_allclose(rt.simulate(STILL, policy, start=y, duration=1).u, u[cell] - K[cell] @ e)


def test_a_tree_of_one_cell_is_saved_and_tuned(tmp_path):
    rt.save(Tree(K=0.5, origin=0), tmp_path / "tree.json")
    given = {"plants": [rt.Plant.linear(1, 1, dt=1)], "cost": rt.costs.Quadratic(1, 1)}
    policy = rt.load(tmp_path / "tree.json").fixed("u")
    tuned = rt.tune(rt.Problem(policy=policy, starts=[[1]], duration=50, **given))
    assert_allclose(tuned.policy.K.item(), 0.618034, rtol=1e-3)


@pytest.mark.parametrize("branches", [[[1, -3], [-1, -1]], [[-1, -3], [1, -2]], [[1, -3]]])
def test_branches_must_form_a_tree(branches):
    with pytest.raises(ValueError, match="branches"):
        Tree(CUTS, branches, origin=[0, 0])
