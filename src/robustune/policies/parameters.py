"""The tuned entries of a policy as one vector, θ."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from robustune.describing.inputs import array
from robustune.describing.leaves import Sparse
from robustune.policies.blocks import Patched
from robustune.policies.policy import Policy, Ports

_LARGEST_SPARSE = 1024  # a larger array is a table to look rows up in, and masking would copy it


class Parameters:
    """θ lists the free entries in the order of `ravel_pytree`.

    `frozen` holds the arrays that have fixed entries, which reach a kernel as data.
    """

    def __init__(self, policy: Policy) -> None:
        self.policy = policy
        paths, self._tree = jax.tree.flatten_with_path(policy._params)
        self._leaves = [leaf for _, leaf in paths]
        self._free, lows, highs = [], [], []
        for (path, leaf), rule in zip(paths, policy._rules, strict=True):
            try:
                fixed, low, high = (np.broadcast_to(x, leaf.shape) for x in vars(rule).values())
            except ValueError:
                raise ValueError(
                    f"A mask or bound on policy.params{jax.tree_util.keystr(path)} does not fit "
                    f"its shape, {leaf.shape}."
                ) from None
            self._free.append(~fixed)
            lows.append(low[~fixed])
            highs.append(high[~fixed])
        pairs = list(zip(self._leaves, self._free, strict=True))
        self.theta = _joined([leaf[free] for leaf, free in pairs])
        self.low, self.high = _joined(lows), _joined(highs)
        self.frozen = [None if free.all() else np.where(free, 0.0, leaf) for leaf, free in pairs]
        self._edges = list(itertools.accumulate((int(f.sum()) for f in self._free), initial=0))

    @property
    def identity(self) -> Hashable:
        """What `pieces` and `assembled` compile in: which entries are free, and which are fixed at zero."""
        masks = (*self._free, *(x != 0 for x in self.frozen if x is not None))
        return self._tree, *((mask.shape, np.packbits(mask).tobytes()) for mask in masks)

    def pieces(self, theta: Any) -> list[Any]:
        """θ as one array for each parameter that is tuned, in its own shape if wholly so."""
        spans = zip(itertools.pairwise(self._edges), self._free, strict=True)
        return [
            theta[a:b].reshape(free.shape if free.all() else -1) for (a, b), free in spans if a < b
        ]

    def assembled(self, pieces: Sequence[Any], frozen: Sequence[Any], lazily: bool = False) -> Any:
        """The policy's whole pytree of parameters, traced. `lazily` leaves large tables `Patched`."""
        remaining, leaves = iter(pieces), []
        for free, known, value in zip(self._free, self.frozen, frozen, strict=True):
            if known is None:
                leaves.append(next(remaining) if free.size else np.zeros(free.shape))
                continue
            if lazily and known.size > _LARGEST_SPARSE and free.any():
                places = np.where(free, free.cumsum().reshape(free.shape) - 1, -1)
                leaves.append(Patched(next(remaining), places, value))
                continue
            is_table = known.size > _LARGEST_SPARSE and known.any()
            leaf = value if is_table else Sparse.resolved(known != 0, value)
            if free.any():
                leaf = (
                    jnp.asarray(leaf).at[free.nonzero()].set(next(remaining), unique_indices=True)
                )
            leaves.append(leaf)
        return jax.tree.unflatten(self._tree, leaves)

    def params_at(self, theta: np.ndarray) -> Any:
        leaves = [leaf.copy() for leaf in self._leaves]
        for leaf, free, (a, b) in zip(
            leaves, self._free, itertools.pairwise(self._edges), strict=True
        ):
            leaf[free] = theta[a:b]
        return jax.tree.unflatten(self._tree, [array(leaf, "theta") for leaf in leaves])

    def places(self) -> Any:
        """Shaped as the parameters: each entry's place in θ, or the length of θ if it is fixed."""
        leaves = [np.full(free.shape, len(self.theta)) for free in self._free]
        spans = itertools.pairwise(self._edges)
        for leaf, free, (a, b) in zip(leaves, self._free, spans, strict=True):
            leaf[free] = np.arange(a, b)
        return jax.tree.unflatten(self._tree, leaves)

    def gain_entries(self, gain: Callable[[Any], np.ndarray]) -> tuple[np.ndarray, ...] | None:
        """The gain's fixed part, and the row, column and sign of each entry of θ; None if one has none."""
        fixed = gain(self.params_at(np.zeros(len(self.theta))))
        numbered = gain(self.params_at(np.arange(1.0, len(self.theta) + 1))) - fixed
        rows, columns = numbered.nonzero()
        if len(rows) < len(self.theta):
            return None
        order = abs(numbered[rows, columns]).argsort()
        return fixed, rows[order], columns[order], np.sign(numbered[rows, columns])[order]

    def policy_at(self, theta: np.ndarray, ports: Ports) -> Policy:
        return self.policy._holding(self.params_at(theta), ports)._but(_ports=ports)


def _joined(parts: Sequence[np.ndarray]) -> np.ndarray:
    return np.concatenate([np.zeros(0), *parts])
