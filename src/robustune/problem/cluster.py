"""A problem's runs, shared among the workers of a Dask cluster."""

from __future__ import annotations

import copy
import functools
import itertools
import math
import pickle
from typing import Any, NamedTuple

import numpy as np

from robustune.describing import extras
from robustune.problem.expectation import Averages
from robustune.problem.objective import Objective, Rollouts, added
from robustune.problem.problem import Problem
from robustune.problem.scenario import Cases
from robustune.problem.wiring import Wiring
from robustune.problem.worst import Shares


def distribute(problem: Problem, client: Any) -> Problem:
    """The same problem, whose cost and derivatives the workers of a `distributed.Client` compute.

    Each worker is sent its share of the plants and scenarios once, and after that only parameters.
    """
    if not isinstance(problem, Problem):
        raise TypeError(f"distribute needs a Problem first, but got a {type(problem).__name__}.")
    if not isinstance(client, extras.require("distributed", "cluster").Client):
        raise TypeError(
            f"client is a {type(client).__name__}, but it must be a distributed.Client."
        )
    if not problem.has_cost or problem._quadratics or problem._integrator:
        raise ValueError(
            "Only a cost that comes from rollouts of sampled plants can be shared out. This problem has "
            "no cost, is continuous, or goes by Lyapunov equations (backend='native' would roll it out)."
        )
    if not (workers := len(client.nthreads())):
        raise ValueError("The cluster has no workers yet. Call client.wait_for_workers(n) first.")
    own, shared = problem._objective, copy.copy(problem)
    shared._objective = spread = _Shared(
        _Cluster(client, workers, problem), own, own.cases, own.weights
    )
    shared._calm = spread if problem._calm is own else problem._calm
    shared._shares = Shares(spread, None, problem._shares.samples)
    shared._averages = problem._averages and Averages(spread)
    return shared


class _Cluster(NamedTuple):
    client: Any
    workers: int
    problem: Problem


class _Shared(Objective):
    """The shares are fixed and are added in order, so no result depends on which worker ran which."""

    blockwise = None  # the block sweeps are not shared out

    def __init__(
        self, cluster: _Cluster, like: Objective, cases: Cases, weights: np.ndarray
    ) -> None:
        super().__init__(like.wiring, cases, weights, like.discount)
        self.cluster, self.low, self.high = cluster, like.low, like.high
        down = min(cluster.workers, len(weights))
        across = min(math.ceil(cluster.workers / down), cases.total)
        parts = map(np.array_split, map(np.arange, weights.shape), (down, across))
        self._shares = list(itertools.product(*parts))
        # As a task, unlike scattered data, a share can be made again if its worker dies.
        self._sent = [cluster.client.submit(bytes, self._packed(*share)) for share in self._shares]

    def _packed(self, plants: np.ndarray, cases: np.ndarray) -> bytes:
        wiring, problem = self.wiring, self.cluster.problem
        costs, terminals = (given and [given[i] for i in plants] for given in wiring._given)
        loops = (
            {wiring.names[i]: problem.plants[i] for i in plants},
            problem.policy,
            self.starts.shape[1] or None,
            problem._given["backend"],
            costs,
            terminals,
            wiring.discounted,
            problem._given["noise"],
        )
        runs = self.cases.taken(cases), self.weights[np.ix_(plants, cases)], self.discount
        return extras.require("cloudpickle", "cluster").dumps((loops, wiring.spreads, runs))

    def _asked(self, method: str, *args: Any) -> list[Any]:
        client = self.cluster.client
        return client.gather(
            [client.submit(_answer, sent, method, *args, pure=False) for sent in self._sent]
        )

    def _tiled(self, parts: Any) -> np.ndarray:
        whole = np.empty((*self.weights.shape, *parts[0].shape[2:]))
        for share, part in zip(self._shares, parts, strict=True):
            whole[np.ix_(*share)] = part
        return whole

    def but(self, cases: Cases, weights: np.ndarray) -> Objective:
        return _Shared(self.cluster, self, cases, weights)

    def rollouts(self, theta: np.ndarray, steps: int, bound: float = math.inf) -> Rollouts:
        values, costs, ends = zip(*self._asked("rollouts", theta, steps, bound), strict=True)
        last: list[list[np.ndarray]] = [[] for _ in self.weights]
        for (plants, _), own in zip(self._shares, ends, strict=True):
            for i, end in own.items():
                last[plants[i]].append(end)
        if sum(values) > bound and self.wiring.never_negative:
            return Rollouts(math.inf, self._tiled(costs), [])
        batches = [
            np.array([np.vstack(last[i]) for i in batch.places]) for batch in self.wiring.batches
        ]
        return Rollouts(sum(values), self._tiled(costs), batches)

    def gradient(self, theta: np.ndarray, steps: int) -> tuple[Any, ...]:
        return added(self._asked("gradient", theta, steps))

    def gradients(self, theta: np.ndarray, steps: int) -> tuple[np.ndarray, np.ndarray]:
        values, rows = zip(*self._asked("gradients", theta, steps), strict=True)
        return self._tiled(values), self._tiled(rows)

    def hessian(self, theta: np.ndarray, steps: int) -> tuple[Any, ...]:
        return added(self._asked("hessian", theta, steps))

    def product(self, theta: np.ndarray, steps: int, direction: np.ndarray) -> tuple[Any, ...]:
        return added(self._asked("product", theta, steps, direction))

    def product_alone(self, theta: np.ndarray, steps: int, direction: np.ndarray) -> np.ndarray:
        return self.product(theta, steps, direction)[2]


@functools.lru_cache(maxsize=16)
def _unpacked(share: bytes) -> Objective:
    loops, spreads, runs = pickle.loads(share)
    wiring = Wiring(*loops)
    wiring.spreads = spreads
    return Objective(wiring, *runs)


def _answer(share: bytes, method: str, *args: Any) -> Any:
    """On a worker. Its batches are not the client's, so the last states go back by plant."""
    found = getattr(objective := _unpacked(share), method)(*args)
    if not isinstance(found, Rollouts):
        return found
    pairs = zip(objective.wiring.batches, found.ends, strict=False)
    return *found[:2], {
        i: end for batch, ends in pairs for i, end in zip(batch.places, ends, strict=True)
    }
