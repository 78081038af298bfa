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

    def first(self, samples: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Parameters to begin from, as one vector."""

    def units(self, params: Array, inputs: Array) -> Array: ...


@dataclass(frozen=True)
class Layers:
    """Each layer has a row of weights for each of its inputs, and then a row of biases."""

    sizes: tuple[int, ...]

    def first(self, samples: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        pairs = itertools.pairwise((samples.shape[1], *self.sizes))
        parts = [(rng.normal(0, 1.5 / n**0.5, n * m), rng.uniform(-1, 1, m)) for n, m in pairs]
        return np.concatenate([part for layer in parts for part in layer])

    def units(self, params: Array, inputs: Array) -> Array:
        for size in self.sizes:
            own, params = jnp.split(params, [(len(inputs) + 1) * size])
            layer = own.reshape(-1, size)
            inputs = jnp.tanh(inputs @ layer[:-1] + layer[-1])
        return inputs


@dataclass(frozen=True)
class Gaussians:
    """A row of centres for each input, and then as many of the logarithms of the widths."""

    sizes: tuple[int, ...]

    def first(self, samples: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Each centre is the sample furthest from those before it."""
        centres, gaps = [], rng.random(len(samples)) + 1e9
        for _ in range(self.sizes[0]):
            centres.append(samples[gaps.argmax()])
            gaps = np.minimum(gaps, np.linalg.norm(samples - centres[-1], axis=1))
        widths = np.full(np.size(centres), np.log(2 * gaps.max() + 0.1))
        return np.append(np.transpose(centres), widths)

    def units(self, params: Array, inputs: Array) -> Array:
        centres, widths = params.reshape(2, len(inputs), -1)
        return jnp.exp(-0.5 * (((inputs[:, None] - centres) * jnp.exp(-widths)) ** 2).sum(axis=0))


BASES: dict[str, Any] = {"network": Layers, "radial": Gaussians}
