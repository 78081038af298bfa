"""Which of a plant's states merely move along a delay line, and so need no differentiating."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from robustune.plants.actuators import Delayed
from robustune.plants.models import Wrapper


class Lines(NamedTuple):
    active: np.ndarray  # the states that the equations read
    onward: np.ndarray  # for each of the others, the state that it becomes

    @staticmethod
    def of(models: Sequence[Any]) -> Lines:
        """For the models of one batch, whose lines are all as long as the longest."""
        core = models[0].core
        if not isinstance(models[0], Wrapper):
            return Lines(np.arange(core.nx), np.arange(core.nx))
        inner, rows = Lines.of([model.inner for model in models]), [model.added for model in models]
        own = inner.size + np.arange(max(rows) * core.nu).reshape(-1, core.nu)
        read = own[np.unique(max(rows) - np.array(rows))] if isinstance(models[0], Delayed) else own
        return Lines(np.append(inner.active, read), np.append(inner.onward, own - core.nu))

    def with_memory(self, size: int) -> Lines:
        """Followed by so many states of a law."""
        return Lines(*(np.append(part, self.size + np.arange(size)) for part in self))

    @property
    def size(self) -> int:
        return len(self.onward)

    def taken(self, z: Array) -> Array:
        return z if len(self.active) == self.size else z[self.active]

    def put(self, z: Array, active: Array) -> Array:
        if len(self.active) == self.size:
            return active
        return z.at[self.active].set(active, unique_indices=True, wrap_negative_indices=False)

    def filled(self, active: Array, later: Array | None) -> Array:
        """Along axis 1: these rows for the active states; for each other, the `later` row it becomes."""
        if len(self.active) == self.size:
            return active
        if later is None:
            rest = jnp.zeros((len(active), self.size, *active.shape[2:]))
        else:
            rest = later.at[:, self.onward].get(mode="clip", wrap_negative_indices=False)
        return rest.at[:, self.active].set(active, unique_indices=True, wrap_negative_indices=False)
