"""Comparing the native executor with plain `jit` and `vmap`."""

import jax
import numpy as np
from numpy.testing import assert_allclose

from robustune import compiler


def assert_agrees(fn, *args, axes=None, rtol=1e-11, atol=1e-12):
    axes = axes or (0,) * len(args)
    got = compiler.compile(fn, axes)(*args)
    batched = any(axis is not None for axis in axes)
    wanted = jax.jit(jax.vmap(fn, axes) if batched else fn)(*args)
    assert jax.tree.structure(got) == jax.tree.structure(wanted)
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(wanted), strict=True):
        assert (a.shape, a.dtype) == (b.shape, b.dtype)
        if a.dtype.kind == "f":
            assert_allclose(a, b, rtol=rtol, atol=atol)
        else:
            np.testing.assert_array_equal(a, b)


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).normal(size=shape)
