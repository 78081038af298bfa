"""Common random numbers (§10), made inside the kernel from a run's key and the step's number.

Nothing is stored, a backward sweep meets the same numbers again, and a longer run extends a shorter.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from robustune.describing.leaves import pytree, static

_GOLDEN, *_MIXERS = np.array(
    [0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB], np.uint64
).view(np.int64)


class Shocks(NamedTuple):
    """What noise adds to each; or a square root of its covariance. None stands for nothing."""

    process: Any = None
    measurement: Any = None
    start: Any = None
    memory: Any = None

    def sizes(self, fields: slice) -> list[int]:
        """Of roots: how many standard normal numbers each takes."""
        return [0 if root is None else root.shape[1] for root in self[fields]]

    def times(self, normals: Array, fields: slice) -> Shocks:
        parts = jnp.split(normals, np.cumsum(self.sizes(fields))[:-1])
        triples = zip(self._fields[fields], self[fields], parts, strict=True)
        return Shocks(**{name: root @ part for name, root, part in triples if root is not None})


EACH_STEP, AT_START = slice(0, 2), slice(2, 4)


@pytree
class Draw:
    """How a case meets noise. The arrays have a row for each case."""

    key: Any
    sign: Any  # runs come in opposite pairs, which cancels the noise's first-order effect
    begin: Any  # the first step whose cost counts, if some do not
    method: str = static()
    persists: bool = static()

    @staticmethod
    def of(count: int, samples: int, seed: int, method: str, persists: bool) -> Draw:
        keys = np.random.default_rng(seed).integers(-(2**63), 2**63, (count, (samples + 1) // 2))
        signs = np.tile(1.0 - 2 * (np.arange(samples) % 2), count)
        return Draw(keys.repeat(2, axis=1)[:, :samples].ravel(), signs, None, method, persists)

    def shocks(self, roots: Shocks, k: Any, fields: slice) -> Shocks:
        """At step k, where -1 is the start."""
        if not (size := sum(roots.sizes(fields))):
            return Shocks()
        pairs = (max(map(sum, map(roots.sizes, (EACH_STEP, AT_START)))) + 1) // 2
        bits = _mixed(self.key + _GOLDEN * (k * pairs + jnp.arange((size + 1) // 2)))
        high, low = (x.astype(float) / 2**32 for x in (_down(bits, 32), bits & (2**32 - 1)))
        radius, angle = jnp.sqrt(-2 * jnp.log(high + 2.0**-33)), 2 * np.pi * low
        normals = jnp.concatenate(
            [radius * jnp.cos(angle), radius * jnp.sin(angle)]
        )  # Box and Muller
        return roots.times(self.sign * normals[:size], fields)


def _mixed(z: Array) -> Array:
    """SplitMix64's output function."""
    for shift, factor in zip((30, 27), _MIXERS, strict=True):
        z = (z ^ _down(z, shift)) * factor
    return z ^ _down(z, 31)


def _down(z: Array, bits: int) -> Array:
    return lax.shift_right_logical(z, jnp.full_like(z, bits))
