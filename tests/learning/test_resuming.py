"""Long runs go on from a checkpoint, and never from another run's."""

import os
import signal
import subprocess
import sys

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import robustune as rt
from robustune import learning

SCRIPT = """
import robustune as rt

class Box:
    calls, last, end = 0, -1, None

    def __call__(self, t, x, u, params):
        self.calls += 1
        if self.calls == self.last:
            self.end()
        return 0.9 * x + 0.1 * u

box = Box()
problem = rt.Problem(
    plants=rt.plants.black_box(box, dt=1, nx=1, nu=1, batched=True),
    policy=rt.policies.Linear(0),
    cost=rt.costs.Quadratic(1, 0.1),
    starts=[[1]],
    duration=10,
)
"""
KILLED = """
import os, signal, sys
from robustune.tuning.checkpoints import Checkpoint

Checkpoint.is_due = True
box.last, box.end = 55, lambda: os.kill(os.getpid(), signal.SIGKILL)
rt.learning.reinforce(problem, max_runs=330, checkpoint=sys.argv[1])
"""


def posed():
    exec(SCRIPT, names := {"__name__": "__main__"})
    return names["box"], names["problem"]


@pytest.mark.skipif(os.name != "posix", reason="needs SIGKILL")
def test_a_killed_search_ends_as_an_unbroken_one_and_repeats_no_finished_batch(tmp_path):
    path, (box, problem) = tmp_path / "kept", posed()
    whole, calls = learning.reinforce(problem, max_runs=330), box.calls
    killed = subprocess.run([sys.executable, "-c", SCRIPT + KILLED, path], check=False)
    assert killed.returncode == -signal.SIGKILL
    resumed = learning.reinforce(problem, max_runs=330, checkpoint=path)
    assert box.calls - calls == calls - 50 and "went on from" in resumed.status
    assert (resumed.history, resumed.runs) == (whole.history, whole.runs)
    assert_array_equal(resumed.policy.K, whole.policy.K)
    with pytest.raises(ValueError, match="differs in its starts"):
        learning.reinforce(problem.but(starts=[[2]]), checkpoint=path)
    with pytest.raises(ValueError, match="from reinforce, not ppo"):
        learning.ppo(problem, checkpoint=path)


@pytest.mark.parametrize("learn", [learning.trpo, learning.ppo])
def test_a_box_that_fails_loses_one_batch(learn, tmp_path):
    path, (box, problem) = tmp_path / "kept", posed()
    box.last, box.end = 45, lambda: 1 / 0
    with pytest.raises(ZeroDivisionError):
        learn(problem, checkpoint=path)
    resumed = learn(problem, max_runs=330, checkpoint=path)
    assert box.calls == 5 + 10 * resumed.runs / 33
    assert resumed.history == learn(problem, max_runs=330).history


def test_a_fit_goes_on_from_its_best_cost(tmp_path):
    plant, path = rt.Plant.linear(1, 1, dt=1), tmp_path / "kept"
    cost, K = rt.costs.Quadratic(1, 1), (30 + 1020**0.5) / 2 - 30  # for Q = 30
    problem = rt.Problem(plants=plant, policy=rt.policies.Linear(1), cost=cost, starts=[[1]])
    whole = learning.fit_cost(problem, 1, actions=-K)
    assert not learning.fit_cost(
        problem, 1, actions=-K, max_iterations=5, checkpoint=path
    ).converged
    resumed = learning.fit_cost(problem, 1, actions=-K, checkpoint=path)
    assert resumed.converged and resumed.iterations < whole.iterations
    assert_allclose(resumed.cost.Q, 30, rtol=1e-6)
    with pytest.raises(ValueError, match="differs in its actions"):
        learning.fit_cost(problem, 1, actions=np.array([-0.5]), checkpoint=path)
