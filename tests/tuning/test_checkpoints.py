"""A run that is killed goes on from its file."""

import dataclasses
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_equal

import robustune as rt
from robustune.tuning.checkpoints import Checkpoint
from robustune.tuning.fingerprints import fingerprint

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
    saved = Checkpoint(path, "tune", problem=problem, l1=0, l2=0).saved
    assert_allclose(problem.evaluate(saved["theta"]).value, whole.history[2].cost)
    resumed = rt.tune(problem, restarts=0, checkpoint=path)
    assert resumed.converged and "went on from" in resumed.status
    assert resumed.iterations < whole.iterations
    assert_allclose(resumed.policy.K, whole.policy.K, rtol=1e-8)
    assert np.array_equal(
        Checkpoint(path, "tune", problem=problem).saved["theta"], resumed.policy.K[0]
    )


@pytest.mark.parametrize(
    "change",
    [
        {"policy": rt.policies.Linear([[1, 1]])},
        {"policy": rt.policies.Linear([[9, 1]]).bounded(K=(0, 20))},
        {"plants": rt.Plant.linear([[1, 0.1], [0, 1]], [0, 0.2], dt=0.1)},
        {"cost": rt.costs.Quadratic(1, 2)},
        {"starts": [[1, 0]]},
        {"duration": 3},
        {"requirements": rt.requirements.PhaseMargin(30)},
    ],
)
def test_another_problem_is_refused(tmp_path, change):
    path, problem = tmp_path / "run.json", eval(PROBLEM)
    rt.tune(problem, checkpoint=path, max_iterations=1)
    before = path.read_bytes()
    with pytest.raises(ValueError, match=f"differs in its {next(iter(change))}"):
        rt.tune(problem.but(**change), checkpoint=path)
    assert path.read_bytes() == before


def test_any_state_returns_exactly(tmp_path):
    path, random = tmp_path / "run", np.random.default_rng(0)
    state = {
        "table": random.normal(size=(300, 70)).T,
        "nested": [{"mask": np.eye(2) > 0, "none": np.zeros((0, 3), np.int32)}, None, "text"],
        "best": np.float64(np.inf),
        "moment": jnp.array(np.nan),
        "random": random.bit_generator.state,
    }
    first = Checkpoint(path, "job", seed=1)
    assert not first.saved and not first.remark and not first.is_due
    first.write(**state)
    assert path.stat().st_size < 11 * state["table"].size + 1000
    assert_equal(Checkpoint(path, "job", seed=1).saved, state | {"moment": np.nan})
    with pytest.raises(ValueError, match="is from job, not tune"):
        rt.tune(eval(PROBLEM), checkpoint=path)
    with pytest.raises(TypeError, match="plain data"):
        first.write(code=print)
    whole = path.read_bytes()
    for damaged in (whole[:-99], whole[:5000] + whole[5000:5100].swapcase() + whole[5100:]):
        path.write_bytes(damaged)
        with pytest.raises(ValueError, match="damaged"):
            Checkpoint(path, "job", seed=1)
    path.write_bytes(whole.replace(b'"version": 1', b'"version": 2'))
    with pytest.raises(ValueError, match="newer"):
        Checkpoint(path, "job", seed=1)


def test_version_1_opens_in_a_later_release(tmp_path):
    (path := tmp_path / "run").write_text(
        '{"format": "robustune checkpoint", "version": 1, "run": "job", "release": "robustune 0", '
        '"given": {"starts": "d4c5483bfd4cf99d", "cost": "0"}, "checksum": 3735682254}\n'
        '{"theta": {"dtype": "<f8", "shape": [1], "base64": "AAAAAAAA+D8="}}\n'
    )
    with pytest.raises(ValueError, match="differs in its starts"):
        Checkpoint(path, "job", starts=np.eye(3), cost=abs)
    assert Checkpoint(path, "job", starts=np.eye(2), cost=abs).saved["theta"] == [1.5]


def test_a_function_counts_by_its_code_and_its_numbers():
    def model(source, **numbers):
        return fingerprint(jax.jit(eval(f"lambda x: {source}", {"jnp": jnp, **numbers})))

    Arm = dataclasses.make_dataclass("Arm", ["mass"])
    source = "[jnp.sin(x) * g * arm.mass for _ in x]"
    first = model(source, g=9.8, arm=Arm(1))
    assert first == model(source, g=9.8 + 1e-15, arm=Arm(1.0), unread=3, sin=1)
    assert first != model(source, g=9.81, arm=Arm(1))
    assert first != model(source, g=9.8, arm=Arm(2))
    assert first != model(source.replace("sin", "cos"), g=9.8, arm=Arm(1))
    closures = [(lambda m: lambda x: m * x)(mass) for mass in (1, 1, 2)]
    assert len(set(map(fingerprint, closures))) == 2


@pytest.mark.parametrize(
    "text", ["", "[1]", '{"format": "robustune checkpoint", "version": 1, "the', "notes"]
)
def test_another_file_is_left_alone(tmp_path, text):
    (path := tmp_path / "run.json").write_text(text)
    with pytest.raises(ValueError, match="not a checkpoint"):
        rt.tune(eval(PROBLEM), checkpoint=path)
    assert path.read_text() == text


def cart(**changes):
    plants = [rt.Plant.linear([[1, 0.1], [0, 1]], [0, b], dt=0.1) for b in (0.07, 0.1, 0.15)]
    return eval(PROBLEM).but(plants=plants, duration=5, **changes)


@pytest.mark.parametrize(
    "changes",
    [{"constraints": rt.constraints.Path(lambda s: s.u, low=-1, high=1)}, {"combine": "worst"}],
)
def test_going_on_repeats_no_earlier_stage(tmp_path, changes):
    problem, path = cart(**changes), tmp_path / "run"
    whole = rt.tune(problem)
    for _ in range(whole.iterations):
        if (piece := rt.tune(problem, checkpoint=path, max_iterations=8)).converged:
            break
    assert piece.converged and piece.cost == pytest.approx(whole.cost, rel=1e-8)
    assert rt.tune(problem, checkpoint=path).iterations <= 1
