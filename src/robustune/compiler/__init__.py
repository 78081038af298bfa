"""Runs a JAX function over a batch, as native code or through XLA. It knows nothing of control."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Literal

import jax

from robustune.compiler import machine
from robustune.compiler.c_source import c_source
from robustune.compiler.c_text import Precision
from robustune.compiler.cluster import Cluster, SharedCall
from robustune.compiler.graph import Unsupported
from robustune.compiler.native import NativeKernel
from robustune.compiler.program import Arguments, Axes, Call, Kernel, Loops, require_memory
from robustune.compiler.xla import XlaKernel

__all__ = [
    "Backend",
    "Call",
    "Cluster",
    "Loops",
    "Precision",
    "Program",
    "Unsupported",
    "c_source",
    "compile",
    "require_memory",
]

Backend = Literal["native", "xla"]


class Program:
    """What `compile` returns."""

    def __init__(
        self,
        fn: Callable[..., Any],
        batch_axes: Sequence[int | Axes | None],
        summed: Any,
        backend: Backend,
        identity: Hashable,
    ) -> None:
        self.fn, self.batch_axes, self.summed, self.backend = fn, batch_axes, summed, backend
        self._kernels: dict[Any, list[Kernel]] = {}
        # An XLA kernel holds on to its function, and so to whatever that can see.
        self._identity = identity if backend == "native" else None

    def bind(self, *args: Any, cluster: Cluster | None = None) -> Call:
        """Compile for these arguments if need be, and tie them in for calls that cost little."""
        arguments = Arguments(args, self.batch_axes)
        key = arguments.tree, tuple(leaf.item for leaf in arguments.leaves)
        if key not in self._kernels:
            sums, tree = jax.tree.flatten(self.summed)
            whole = *key, *self.batch_axes, *sums, tree, machine.host(), self._identity
            self._kernels[key] = [] if self._identity is None else _shared(whole)
        kernels = self._kernels[key]
        if not (kernel := next((k for k in kernels if k.suits(arguments.count)), None)):
            make = NativeKernel if self.backend == "native" else XlaKernel
            kernels.append(kernel := make(self.fn, arguments, self.summed))
        shared = cluster and arguments.count > 1 and SharedCall(cluster, kernel, arguments)
        return shared or kernel.bind(arguments)

    def __call__(self, *args: Any, steps: int = 1000) -> Any:
        return self.bind(*args)(steps=steps)


@functools.lru_cache(maxsize=128)
def _shared(key: Hashable) -> list[Kernel]:
    return []


def compile(
    fn: Callable[..., Any],
    batch_axes: Sequence[int | Axes | None],
    *,
    summed: Any = False,
    backend: Backend = "native",
    with_loops: bool = False,
    identity: Hashable = None,
) -> Program:
    """`fn` for every item of a batch with one or two axes.

    For each argument, `batch_axes` names the axes of the batch that its leading dimensions run
    along: `None`, `0`, `1` or `(0, 1)`. Results lead with the batch's shape, except those that
    `summed` marks (a tree prefix of booleans), which are added over it. With `with_loops`, `fn`
    first receives the executor's `Loops`. The native backend raises `Unsupported` for what it lacks.

    Functions with an equal `identity` must compute the same. Only the first is traced.
    """
    run = fn if with_loops else lambda _, *args: fn(*args)
    return Program(run, batch_axes, summed, backend, identity)
