"""A real cluster of two processes on the loopback interface."""

import os
import signal

import jax.numpy as jnp
import numpy as np
import pytest
from distributed import Client, LocalCluster
from numpy.testing import assert_allclose

import robustune as rt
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


@pytest.mark.parametrize(
    "changes",
    [{"weights": [1, 2, 3]}, {"combine": "worst"}, {"noise": rt.Noise(process=0.1, samples=4)}],
)
def test_shares_add_up_to_the_whole(client, changes):
    local = problem(**changes)
    local = (
        local.but(plants=local.plants[0]) if "noise" in changes else local
    )  # so that scenarios are cut
    for found, expected in zip(
        rt.distribute(local, client).evaluate(order=2), local.evaluate(order=2), strict=True
    ):
        assert_allclose(found, expected, rtol=1e-12)


def test_killing_a_worker_changes_nothing(client, monkeypatch):
    shared = rt.distribute(problem(), client)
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
        rt.distribute(problem(), "a string")
    with pytest.raises(ValueError, match="no cost"):
        rt.distribute(problem(cost=None, requirements=rt.requirements.PeakInput(1)), client)
