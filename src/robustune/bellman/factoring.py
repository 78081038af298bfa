"""`independent_groups`: which of a policy's outputs act apart from the others (§14)."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from robustune.analysis.posing import policy_of
from robustune.bellman.region import Region
from robustune.describing import inputs
from robustune.policies import Policy
from robustune.tuning import Result


@dataclass(frozen=True, eq=False)
class Groups:
    """The function is close to a sum, with a term for each group."""

    groups: tuple[tuple[int, ...], ...]  #: the numbers of the arguments in each
    drives: tuple[tuple[int, ...], ...]  #: the numbers of the results that each group moves
    unused: tuple[int, ...]  #: arguments that move nothing
    #: Shape (results, arguments): the share of each result's variance that needs each argument.
    effect: np.ndarray
    #: Shape (arguments, arguments): the share that needs both of a pair, in the result where it is most.
    coupling: np.ndarray

    def __repr__(self) -> str:
        pairs = (f"{list(a)} → {list(b)}" for a, b in zip(self.groups, self.drives, strict=True))
        return (
            f"Groups({', '.join([*pairs, *[f'unused {list(self.unused)}'] * bool(self.unused)])})"
        )


def independent_groups(
    function: Policy | Result | Callable[[np.ndarray], Any],
    *,
    region: Any,
    tolerance: float = 1e-3,
    samples: int = 2000,
    seed: int = 0,
) -> Groups:
    """Split the arguments into groups that do not interact within `region`, `(lows, highs)`.

    `function` is a tuned policy with no memory, or a result that has one. Or it takes an array with
    a row for each point, as a solution's `value` does; `region` then needs a side for each argument.
    Shares of variance up to `tolerance` count as nothing.
    """
    size = max(map(np.size, inputs.limits(region, "region")))
    function = policy_of(function)
    if isinstance(function, Policy):
        size, function = function.ny or 0, _as_function(function)
    elif not callable(function):
        raise TypeError(f"function is {function!r}, but it must be a policy or a function.")
    box, rng = (
        Region.of(region, size, of="argument"),
        np.random.default_rng(inputs.count(seed, "seed", 0)),
    )
    samples, tolerance = inputs.count(samples, "samples", 16), inputs.number(tolerance, "tolerance")
    here, there = box.drawn(samples, rng), box.drawn(samples, rng)

    def swapped(*arguments: int) -> np.ndarray:
        values = inputs.array(
            function(np.where(np.isin(range(size), arguments), there, here)), "The result"
        )
        if values.shape[:1] != (samples,):
            raise ValueError(
                f"Given {samples} points, the function returned shape {values.shape}, not a row each."
            )
        return values.reshape(samples, -1)

    # Sobol's total indices, of one argument and of a pair.
    plain, singles = swapped(), [swapped(i) for i in range(size)]
    variance = np.where(np.ptp(plain, axis=0) > 0, plain.var(axis=0), np.inf)
    effect = np.array([((one - plain) ** 2).mean(axis=0) / (2 * variance) for one in singles]).T
    coupling, used = np.zeros((size, size)), np.flatnonzero(effect.max(axis=0) > tolerance)
    for i, j in itertools.combinations(used.tolist(), 2):
        mixed = swapped(i, j) - singles[i] - singles[j] + plain
        coupling[i, j] = coupling[j, i] = ((mixed**2).mean(axis=0) / (4 * variance)).max()
    from scipy.sparse.csgraph import connected_components  # slow to import

    labels = connected_components(coupling > tolerance)[1]
    groups = [used[labels[used] == label].tolist() for label in np.unique(labels[used])]
    drives = [np.flatnonzero(effect[:, group].max(axis=1) > tolerance).tolist() for group in groups]
    unused = tuple(sorted(set(range(size)) - set(used)))
    return Groups(tuple(map(tuple, groups)), tuple(map(tuple, drives)), unused, effect, coupling)


def _as_function(policy: Policy) -> Callable[[np.ndarray], np.ndarray]:
    """From rows of y to rows of u."""
    if not policy._ports:
        raise ValueError(
            "The policy is not tuned, so its sizes are unknown. Use problem.policy_at(problem.theta)."
        )
    policy, law = policy.connected(policy._ports, "the policy")
    if np.size(law.memory) or law.time_indexed:
        raise ValueError(
            "The policy has a memory or depends on time, so y alone does not decide u."
        )
    act = jax.jit(jax.vmap(law.timeless, (None, 0, None)))
    return lambda y: np.asarray(act(policy.params, y, jnp.zeros(y.shape[1])))
