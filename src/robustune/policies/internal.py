"""The model inside an observer, with all its states in one vector."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.flatten_util import ravel_pytree

from robustune.describing.leaves import Marked, resolved
from robustune.describing.snapshot import Snapshot
from robustune.plants import Plant


class Internal:
    """The first `own` states are estimated. Those that its variants add come last, and follow the input."""

    def __init__(self, plant: Plant) -> None:
        traced = plant.model.with_functions(plant.model.core.traced("policy.model", None))
        leaves = jax.tree.leaves(traced, lambda x: isinstance(x, Snapshot))
        self.snapshots = tuple(x for x in leaves if isinstance(x, Snapshot))
        self.core, self.size, self._traced = traced.core, traced.state_count, traced
        self.own = self.core.nominal_size if plant.is_linear else self.core.nx
        self.calm = np.zeros(self.core.nw)
        self.step = jax.jit(self._step)  # a filter takes it several times, and traces it once

    def lift(self, x: Array) -> Array:
        return ravel_pytree(resolved(self._traced).lift(x))[0]

    def _state(self, z: Array) -> tuple[Any, Any]:
        model = resolved(self._traced)
        return model, ravel_pytree(model.lift(jnp.zeros(self.core.start_size)))[1](z)

    def _step(self, t: Array, z: Array, u: Array, w: Any) -> Array:
        model, state = self._state(z)
        return ravel_pytree(model.timeless(t, state, u, w))[0]

    def observe(self, t: Array, z: Array, w: Any) -> Array:
        model, state = self._state(z)
        return model.observe(t, state, w)

    def nominal(self, z: Array) -> Array:
        model, state = self._state(z)
        return model.nominal(state)

    def at_start(self, x: np.ndarray) -> tuple[Any, Any, Any]:
        """For a nominal start, in NumPy: the state, its output, and that output's slopes by the start."""
        core = jax.tree.map(
            lambda leaf: leaf.value if isinstance(leaf, Marked) else leaf,
            self.core,
            is_leaf=lambda leaf: isinstance(leaf, Marked),
        )
        z, y, slopes = map(np.asarray, _at_start(core, x))
        return np.pad(z, (0, self.size - len(z))), y, slopes


@jax.jit
def _at_start(core: Any, x: Array) -> tuple[Array, Array, Array]:
    """The model is an argument, so that models which are alike are compiled once."""

    def output(x: Array) -> Array:
        return core.observe(jnp.zeros(()), core.lift(x), np.zeros(core.nw))

    return core.lift(x), output(x), jax.jacfwd(output)(x)
