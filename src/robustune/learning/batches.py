"""Batches of exploring runs, each turned into what an update needs."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from robustune.describing import inputs
from robustune.learning.sampling import Record, Sampler, steps_of
from robustune.learning.surrogate import Experience, Surrogate
from robustune.plants.boxes import box_of
from robustune.problem import Problem

Advantages = Callable[[np.ndarray, np.ndarray, float], np.ndarray]

_LEAST_GROUPS = 8  # if starts or noise are random
_OVERFLOWING = 1e100
_RUNAWAY = 10  # growth of both state and cost between the two halves of a run


class Trial(NamedTuple):
    theta: np.ndarray
    costs: np.ndarray  # of each plant with no exploration, on draws that never change
    steps: int  # whose inputs were judged: fewer than all if the loop runs away

    @property
    def cost(self) -> float:
        return float(self.costs.sum())


class Explorer(Sampler):
    """Each plant and scenario has one or more groups, each of a plain run and several noisy tries."""

    def __init__(self, problem: Problem, who: str, batch: int, seed: int) -> None:
        steps = steps_of(problem, who)
        if not len(problem.theta):
            raise ValueError("Every parameter of the policy is fixed. Use policy.free(name).")
        pairs, self.discount = problem._route.calm.weights.size, problem._route.calm.discount
        self.draws = math.ceil(_LEAST_GROUPS / pairs) if is_random(problem) else 1
        self.tries = max(math.ceil(inputs.count(batch, "batch", 2) / pairs / self.draws), 2)
        super().__init__(problem, steps, self.draws * (1 + self.tries))
        self.rng = np.random.default_rng(inputs.count(seed, "seed", 0))
        self.plain_seeds, self.spent = self._seeds()[:, 0], 0
        self.surrogate = Surrogate(self.wiring, self.cases, steps)  # of the latest trial
        self.hints = [box.exploration for box in map(box_of, problem.plants) if box]

    def _seeds(self) -> np.ndarray:
        return self.rng.integers(2**53, size=(self.cases.total // (1 + self.tries), 1 + self.tries))

    def run(self, theta: np.ndarray, pushes: np.ndarray, seeds: np.ndarray) -> Record:
        self.spent += self.weights.size
        return super().run(theta, pushes, seeds.ravel())

    def plainly(self, theta: np.ndarray) -> Record:
        """With no exploration, and a fresh draw for every run."""
        return self.run(theta, np.zeros((self.steps, len(self.weights), 1, 1)), self._seeds())

    def exploration(self, given: Any, theta: np.ndarray) -> np.ndarray:
        """σ for each input: as given, or from its range, or from what the policy does with it."""
        nu = self.wiring.ports.nu
        hint = next((hint for hint in (given, *self.hints) if hint is not None), None)
        if hint is None:
            record = self.plainly(theta)
            size = np.sqrt(np.mean(record.u[: self.horizon(record)] ** 2, axis=(0, 1, 2)))
            hint = np.where(np.isfinite(size) & (size > 0), size / 2, 1.0)
        if not ((sigma := inputs.vector(hint, "exploration", nu, "input")) > 0).all():
            raise ValueError(f"exploration is {given}, but every input needs some noise: above 0.")
        return sigma

    def horizon(self, record: Record) -> int:
        """Halved while the loop runs away. The end of such a run would drown what can be learnt."""
        both = np.stack(
            [
                np.abs(np.moveaxis(record.x[:-1], -1, 0), order="C").max(axis=0),
                abs(record.costs[:-1]),
            ],
            axis=1,
        )
        both[np.isnan(both)] = math.inf
        sizes, steps = np.median(both, axis=3).max(axis=2), self.steps
        while steps >= 8 and not self.cases.varies:
            early, late = sizes[: steps // 2].max(axis=0), sizes[steps // 2 : steps].max(axis=0)
            if late.max() < _OVERFLOWING and not ((early > 0) & (late > _RUNAWAY * early)).all():
                break
            steps //= 2
        return steps

    def trial(
        self, theta: np.ndarray, sigma: np.ndarray, advantages: Advantages, whole: bool = False
    ) -> Trial:
        tries, seeds = self.tries, self._seeds()
        seeds[:, 0], seeds[:, 2:] = self.plain_seeds, seeds[:, 1:2]
        noisy = np.arange(self.cases.total) % (1 + tries) > 0
        epsilon = self.rng.normal(size=(self.steps, *self.weights.shape, len(sigma)))
        record = self.run(theta, epsilon * sigma * noisy[:, None], seeds)
        costs = self.totals(record)[:, ~noisy].sum(axis=1) / self.draws
        early = self.steps if whole else self.horizon(record)
        steps = min(
            2 * early, self.steps
        )  # judged by its own span, an input would gain by giving up
        record, sound = _mended(record, steps)
        if not sound[1].any():
            raise ValueError(
                "The first step of every run gives NaN or overflows. Check the plant and the cost."
            )

        def grouped(x: np.ndarray) -> np.ndarray:
            return x[: steps + 1].reshape(steps + 1, -1, 1 + tries, *x.shape[3:])[:, :, 1:]

        weights = sound * self.weights * noisy / (tries * self.draws)
        weights[early + (early == self.steps) :] = 0
        shares, found = (weights * record.going)[:-1], np.zeros(epsilon.shape[:3])
        signals = np.concatenate([record.x, record.y, record.r], axis=-1)
        own = advantages(grouped(record.costs), grouped(signals), self.discount)
        found.reshape(self.steps, -1, 1 + tries)[:steps, :, 1:] = own
        direct = self.direct_gradient(theta, record, weights * self.fades[:, None, None])
        seen = record.measured[:-1], record.r[:-1], epsilon
        runs = Experience(*seen, shares * found, shares / shares.sum())
        self.surrogate.given(theta, sigma, runs, direct)
        return Trial(theta, costs, early)


def is_random(problem: Problem) -> bool:
    noise, boxes = problem._given["noise"], map(box_of, problem.plants)
    return bool(noise and not noise.is_quiet) or any(box and box.keeps_state for box in boxes)


def _mended(record: Record, steps: int) -> tuple[Record, np.ndarray]:
    """Finite throughout, with which steps count. A run that fails pays the worst cost seen from then on."""
    sound, table = np.ones(record.costs.shape, bool), record.table
    if failed := not max(table.max(), -table.min()) < _OVERFLOWING:
        sound = np.logical_and.accumulate((abs(table) < _OVERFLOWING).all(axis=-1))
    sound[steps + (steps == len(sound) - 1) :] = False
    if not failed and sound.all():
        return record, sound
    costs = np.where(sound, record.costs, record.costs[sound].max(initial=0))
    costs[steps] *= steps == len(sound) - 1
    signals = (np.where(sound[..., None], x, 0) for x in record.signals)
    return Record(table, costs, record.going, *signals), sound
