"""Sparse policies: a rising price on each nonzero parameter, by reweighted L1 penalties."""

from __future__ import annotations

import dataclasses
from typing import Any

import jax
import numpy as np

from robustune.describing import inputs
from robustune.describing.files import Place
from robustune.policies.parameters import Parameters
from robustune.policies.policy import Rule
from robustune.problem import Problem
from robustune.simplify.path import Path, require_cost
from robustune.simplify.tradeoff import Tradeoff
from robustune.tuning import Result

_PRICES = 2.0 ** np.arange(-20, 4)  # of a parameter, as a share of the dense cost
_BISECTIONS = 8


def sparse(
    problem: Problem,
    *,
    nonzeros: int | None = None,
    method: str = "auto",
    tolerance: float = 1e-12,
    max_iterations: int | None = None,
    restarts: int | None = None,
    seed: int = 0,
    progress: bool = True,
    checkpoint: Place | None = None,
) -> Tradeoff:
    """Ever sparser policies, each tuned again with its zeros fixed and no penalty.

    Args:
        nonzeros: A count of nonzero parameters to close in on, and to stop at.
        method, tolerance, max_iterations, seed: Of each `tune`.
        restarts: Of the first `tune`, which finds the dense policy.
        progress: Whether a run longer than a second shows its progress, in a terminal.
        checkpoint: A file that holds each finished tuning. If it exists, those are not done again.

    Ctrl-C returns those found so far.
    """
    require_cost(problem, "sparse")
    if problem._demands or problem.combine != "sum":
        raise ValueError(
            "sparse needs a summed cost alone, but the problem has requirements, hard constraints or "
            "combine='worst'. Choose the zeros without those, and then tune the result with them."
        )
    wanted = 0 if nonzeros is None else inputs.count(nonzeros, "nonzeros", 0)
    options = {
        "method": method,
        "tolerance": tolerance,
        "max_iterations": max_iterations,
        "seed": seed,
    }
    with Path(problem, "sparse", options, restarts, progress, checkpoint) as path:
        pruning = _Pruning(problem, path)
        theta, cheaper = pruning.first, 0.0
        for price in _PRICES:
            if np.count_nonzero(theta) <= wanted:
                break
            following = pruning.priced(theta, price)
            if np.count_nonzero(following) < wanted:
                pruning.bisect(theta, cheaper, price, wanted)
            theta, cheaper = following, price
    return path.tradeoff("nonzeros")


class _Pruning:
    def __init__(self, problem: Problem, path: Path) -> None:
        self.problem, self.path = problem, path
        self.first, self.scale = Parameters(path.dense.policy).theta, abs(path.dense.cost) or 1
        self.patterns = {(self.first == 0).tobytes()}
        self._keep(path.dense)

    def priced(self, theta: np.ndarray, price: float) -> np.ndarray:
        """A step on price Σ log(|θ| + ε), which counts nonzeros whatever their units."""
        with np.errstate(divide="ignore"):
            weights = price * self.scale / (abs(theta) + 0.01 * abs(self.first))
        theta = Parameters(self._tuned(theta, weights, tolerance=1e-3 * price).policy).theta
        if (pattern := (theta == 0).tobytes()) not in self.patterns:
            self.patterns.add(pattern)
            self._keep(self._tuned(theta, np.where(theta == 0, np.inf, 0)))
        return theta

    def bisect(self, theta: np.ndarray, low: float, high: float, wanted: int) -> None:
        for _ in range(_BISECTIONS):
            count = np.count_nonzero(self.priced(theta, price := (low + high) / 2))
            if count == wanted:
                break
            low, high = (price, high) if count > wanted else (low, price)

    def _tuned(self, theta: np.ndarray, l1: np.ndarray, **options: Any) -> Result:
        label = f"from {np.count_nonzero(theta)} nonzero parameters"
        return self.path.step(self.problem._starting_at(theta), label, l1=l1, **options)

    def _keep(self, result: Result) -> None:
        """With its zeros fixed."""
        policy, theta = result.policy, Parameters(result.policy).theta
        pairs = zip(policy._rules, jax.tree.leaves(policy.params), strict=True)
        rules = [Rule(rule.fixed | (leaf == 0), rule.low, rule.high) for rule, leaf in pairs]
        fixed = dataclasses.replace(result, policy=policy._but(_rules=rules))
        self.path.found.append((int(np.count_nonzero(theta)), fixed))
