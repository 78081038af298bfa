"""The hidden units of a critic, whose weighted sum is its value."""

from __future__ import annotations

import itertools
from dataclasses import dataclass
from typing import Any, Protocol

import jax.numpy as jnp
import numpy as np
from jax import Array


class Basis(Protocol):
    """Its inputs lie in about [-1, 1]."""

    sizes: tuple[int, ...]  # of each layer

    def first(self, samples: np.ndarray, rng: np.random.Generator) -> Any:
        """Parameters to begin from."""

    def units(self, params: Any, inputs: Array) -> Array: ...


@dataclass(frozen=True)
class Layers:
    sizes: tuple[int, ...]

    def first(self, samples: np.ndarray, rng: np.random.Generator) -> Any:
        pairs = itertools.pairwise((samples.shape[1], *self.sizes))
        return [(rng.normal(0, 1.5 / n**0.5, (m, n)), rng.uniform(-1, 1, m)) for n, m in pairs]

    def units(self, params: Any, inputs: Array) -> Array:
        for W, b in params:
            inputs = jnp.tanh(W @ inputs + b)
        return inputs


@dataclass(frozen=True)
class Gaussians:
    sizes: tuple[int, ...]

    def first(self, samples: np.ndarray, rng: np.random.Generator) -> Any:
        """Each centre is the sample furthest from those before it. Widths are kept as logarithms."""
        centres, gaps = [], rng.random(len(samples)) + 1e9
        for _ in range(self.sizes[0]):
            centres.append(samples[gaps.argmax()])
            gaps = np.minimum(gaps, np.linalg.norm(samples - centres[-1], axis=1))
        return np.array(centres), np.full(np.shape(centres), np.log(2 * gaps.max() + 0.1))

    def units(self, params: Any, inputs: Array) -> Array:
        centres, widths = params
        return jnp.exp(-0.5 * (((inputs - centres) * jnp.exp(-widths)) ** 2).sum(axis=1))


BASES: dict[str, Any] = {"network": Layers, "radial": Gaussians}
