"""A real cluster of two processes on the loopback interface."""

import os
import signal
from collections import Counter

import jax.numpy as jnp
import numpy as np
import pytest
from distributed import Client, LocalCluster
from numpy.testing import assert_allclose

import robustune as rt
from robustune.compiler import Cluster
from robustune.tuning.run import Run

pytestmark = pytest.mark.filterwarnings(
    "ignore::ResourceWarning", "ignore::pytest.PytestUnraisableExceptionWarning"
)


@pytest.fixture(scope="module")
def client():
    options = {
        "n_workers": 2,
        "threads_per_worker": 1,
        "host": "127.0.0.1",
        "dashboard_address": None,
    }
    with LocalCluster(**options) as cluster, Client(cluster) as client:
        yield client


def problem(**changes):
    plant = rt.Plant(
        lambda t, x, u, a: a * jnp.sin(x) + u[0] + u[1], dt=1, nx=1, nu=1, nw=1, params=1.5
    )
    usual = {
        "plants": [plant, plant.with_params(1.2), plant.with_params(0.8)],
        "policy": rt.policies.Linear(1).free("u0"),
        "cost": rt.costs.Quadratic(1, 1),
        "starts": [[1], [-0.5], [2]],
        "duration": 30,
    }
    return rt.Problem(**usual | changes)


CONTINUOUS = rt.Plant(lambda t, x, u, a: a * jnp.sin(x) + u, dt=0, nx=1, nu=1, params=0.5)
CHANGES = {
    "weights": {"weights": [1, 2, 3]},
    "worst": {"combine": "worst"},
    "cut by scenario": {"plants": problem().plants[0], "noise": rt.Noise(process=0.1, samples=4)},
    "lyapunov": {
        "plants": [rt.Plant.linear(a, 1, dt=1) for a in (0.5, 1, 1.5)],
        "policy": rt.policies.Linear(1),
        "duration": None,
    },
    "xla": {"backend": "xla"},
    "continuous": {"plants": [CONTINUOUS, CONTINUOUS.with_params(0.2)], "duration": 3},
}


@pytest.fixture
def messages(monkeypatch):
    """What is sent to be kept, and what the workers are asked to run."""
    counts, sent, results = Counter(), Cluster.sent, Cluster.results
    monkeypatch.setattr(Cluster, "sent", lambda *args: counts.update(["kept"]) or sent(*args))
    monkeypatch.setattr(Cluster, "results", lambda *args: counts.update(["run"]) or results(*args))
    return counts


@pytest.mark.parametrize("changes", CHANGES.values(), ids=CHANGES)
def test_shares_add_up_to_the_whole(client, messages, changes):
    shared = problem(client=client, **changes)
    found, expected = shared.evaluate(), problem(**changes).evaluate()
    assert_allclose(np.hstack(found[:2]), np.hstack(expected[:2]), rtol=1e-11)
    before = messages.copy()
    shared.evaluate(shared.theta * (1 + 1e-9))
    assert before["kept"] and (messages - before).keys() == {"run"}


def test_constraints_are_met_as_they_are_here(client):
    limited = problem(constraints=rt.constraints.Path(lambda s: s.u, low=-0.8), duration=5)
    here, shared = rt.tune(limited), rt.tune(limited.but(client=client))
    assert shared.converged and abs(here.multipliers[0]).max() > 0.1
    assert_allclose(shared.cost, here.cost, rtol=1e-7)
    assert_allclose(shared.multipliers[0], here.multipliers[0], atol=1e-4)


def test_workers_run_what_was_traced_here(client):
    gain = [0.5]
    plant = rt.Plant(lambda t, x, u, params: gain[0] * x + 0 * u, dt=1, nx=1, nu=1)
    shared = problem(plants=plant, cost=rt.costs.Quadratic(1), duration=2, client=client)
    gain[0] = 0.9
    assert shared.evaluate(order=0).value == (1 + 0.25 + 4) * 1.25


def test_killing_a_worker_changes_nothing(client, monkeypatch):
    shared = problem(client=client)
    calm, note = rt.tune(shared), Run.note
    victim = next(iter(client.run(os.getpid).values()))

    def noting(run, *args):
        if len(run.history) == 1:
            os.kill(victim, signal.SIGKILL)
        return note(run, *args)

    monkeypatch.setattr(Run, "note", noting)
    upset = rt.tune(shared)
    assert victim not in client.run(os.getpid).values()
    assert (
        upset.converged
        and upset.history == calm.history
        and np.array_equal(upset.policy.K, calm.policy.K)
    )
    monkeypatch.undo()
    assert_allclose(upset.cost, rt.tune(problem()).cost, rtol=1e-12)


def test_what_cannot_be_shared_is_refused(client):
    with pytest.raises(TypeError, match=r"distributed\.Client"):
        problem(client="127.0.0.1:8786")
    box = rt.plants.black_box(lambda t, x, u, params: x / 2 + u, dt=1, nx=1, nu=1)
    with pytest.raises(ValueError, match="black box"):
        problem(plants=box, client=client).evaluate(order=0)
