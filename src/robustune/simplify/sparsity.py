"""Sparse policies: a rising price on each nonzero parameter, by reweighted L1 penalties."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
from typing import Any

import jax
import numpy as np

from robustune.describing import inputs
from robustune.policies.parameters import Parameters
from robustune.policies.policy import Rule
from robustune.problem import Problem
from robustune.simplify.tradeoff import Tradeoff, require_usable
from robustune.tuning import Result, tune

_PRICES = 2.0 ** np.arange(-20, 4)  # of a parameter, as a share of the dense cost
_BISECTIONS = 8


def sparse(problem: Problem, *, nonzeros: int | None = None, **options: Any) -> Tradeoff:
    """Ever sparser policies, each tuned again with its zeros fixed and no penalty.

    With `nonzeros`, it closes in on that many and stops there. `options` go to `tune`. Ctrl-C returns
    those found so far.
    """
    wanted = 0 if nonzeros is None else inputs.count(nonzeros, "nonzeros", 0)
    path = _Path(problem, options)
    theta, cheaper = path.first, 0.0
    with contextlib.suppress(KeyboardInterrupt):
        for price in _PRICES:
            if np.count_nonzero(theta) <= wanted:
                break
            following = path.priced(theta, price)
            if np.count_nonzero(following) < wanted:
                path.bisect(theta, cheaper, price, wanted)
            theta, cheaper = following, price
    return Tradeoff.of(list(path.found.values()), "nonzeros", path.dense)


class _Path:
    def __init__(self, problem: Problem, options: dict[str, Any]) -> None:
        self.problem = problem
        self.options: dict[str, Any] = options | {"restarts": 0}
        self.dense = require_usable(tune(problem, **options))
        self.first = Parameters(self.dense.policy).theta
        self.found = {(self.first == 0).tobytes(): self._with_zeros_fixed(self.dense)}

    def priced(self, theta: np.ndarray, price: float) -> np.ndarray:
        """A step on price Σ log(|θ| + ε), which counts nonzeros whatever their units."""
        with np.errstate(divide="ignore"):
            weights = price * (abs(self.dense.cost) or 1) / (abs(theta) + 0.01 * abs(self.first))
        theta = Parameters(self._tuned(theta, weights, tolerance=1e-3 * price).policy).theta
        if (pattern := (theta == 0).tobytes()) not in self.found:
            polished = self._tuned(theta, np.where(theta == 0, np.inf, 0))
            self.found[pattern] = self._with_zeros_fixed(polished)
        return theta

    def bisect(self, theta: np.ndarray, low: float, high: float, wanted: int) -> None:
        for _ in range(_BISECTIONS):
            count = np.count_nonzero(self.priced(theta, price := (low + high) / 2))
            if count == wanted:
                break
            low, high = (price, high) if count > wanted else (low, price)

    def _tuned(self, theta: np.ndarray, l1: np.ndarray, **options: Any) -> Result:
        """From θ, on the code that is already compiled."""
        problem = copy.copy(self.problem)
        problem._parameters = copy.copy(problem._parameters)
        problem._parameters.theta = theta
        return require_usable(tune(problem, l1=l1, **self.options | options))

    def _with_zeros_fixed(self, result: Result) -> tuple[int, Result]:
        policy, theta = result.policy, Parameters(result.policy).theta
        pairs = zip(policy._rules, jax.tree.leaves(policy.params), strict=True)
        rules = [Rule(rule.fixed | (leaf == 0), rule.low, rule.high) for rule, leaf in pairs]
        count = int(np.count_nonzero(theta))
        return count, dataclasses.replace(result, policy=policy._but(_rules=rules))
