"""A run that is killed goes on from its file."""

import json
import subprocess
import sys

import numpy as np
import pytest
from numpy.testing import assert_allclose

import robustune as rt

PROBLEM = """
rt.Problem(plants=rt.Plant.linear([[1, 0.1], [0, 1]], [0, 0.1], dt=0.1), policy=rt.policies.Linear([[9, 1]]),
           cost=rt.costs.Quadratic(1, 1), starts=[[1, 0], [0, 1]])
"""
KILLED = f"""
import os, signal, sys
import robustune as rt
from robustune.tuning import checkpoints, run
checkpoints.Checkpoint.is_due, note = True, run.Run.note
kill = lambda: os.kill(os.getpid(), signal.SIGKILL)
run.Run.note = lambda own, *args: note(own, *args) if len(own.history) < 3 else kill()
rt.tune({PROBLEM}, checkpoint=sys.argv[1])
"""


def test_resuming_after_a_kill(tmp_path):
    path, problem = tmp_path / "run.json", eval(PROBLEM)
    assert subprocess.run([sys.executable, "-c", KILLED, path]).returncode == -9
    whole = rt.tune(problem, restarts=0)
    assert_allclose(
        problem.evaluate(json.loads(path.read_text())["theta"]).value, whole.history[2].cost
    )
    resumed = rt.tune(problem, restarts=0, checkpoint=path)
    assert (
        resumed.converged
        and "went on from" in resumed.status
        and resumed.iterations < whole.iterations
    )
    assert_allclose(resumed.policy.K, whole.policy.K, rtol=1e-8)
    assert np.array_equal(json.loads(path.read_text())["theta"], resumed.policy.K[0])
    with pytest.raises(ValueError, match="another policy"):
        rt.tune(problem.but(policy=rt.policies.Linear([[1, 1]])), checkpoint=path)


@pytest.mark.parametrize(
    "text", ["", "[1]", '{"format": "robustune checkpoint", "version": 1, "the', "notes"]
)
def test_another_file_is_left_alone(tmp_path, text):
    (path := tmp_path / "run.json").write_text(text)
    with pytest.raises(ValueError, match="not a checkpoint"):
        rt.tune(eval(PROBLEM), checkpoint=path)
    assert path.read_text() == text
