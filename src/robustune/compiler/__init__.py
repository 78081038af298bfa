"""Runs a JAX function over a batch, as native code or through XLA. It knows nothing of control."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Literal

from robustune.compiler.c_source import c_source
from robustune.compiler.c_text import Precision
from robustune.compiler.graph import Unsupported
from robustune.compiler.native import NativeKernel
from robustune.compiler.program import Arguments, Axes, Call, Loops, require_memory
from robustune.compiler.xla import XlaKernel

__all__ = [
    "Backend",
    "Call",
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
    ) -> None:
        self.fn, self.batch_axes, self.summed, self.backend = fn, batch_axes, summed, backend
        self._kernels: dict[Any, NativeKernel | XlaKernel] = {}

    def bind(self, *args: Any) -> Call:
        """Compile for these arguments if need be, and tie them in for calls that cost little."""
        arguments = Arguments(args, self.batch_axes)
        few = min(arguments.count - 1, 32).bit_length()  # a short batch takes fewer lanes
        key = arguments.tree, tuple(leaf.item for leaf in arguments.leaves), few
        if key not in self._kernels:
            make = NativeKernel if self.backend == "native" else XlaKernel
            self._kernels[key] = make(self.fn, arguments, self.summed)
        return self._kernels[key].bind(arguments)

    def __call__(self, *args: Any, steps: int = 1000) -> Any:
        return self.bind(*args)(steps=steps)


def compile(
    fn: Callable[..., Any],
    batch_axes: Sequence[int | Axes | None],
    *,
    summed: Any = False,
    backend: Backend = "native",
    with_loops: bool = False,
) -> Program:
    """`fn` for every item of a batch with one or two axes.

    For each argument, `batch_axes` names the axes of the batch that its leading dimensions run
    along: `None`, `0`, `1` or `(0, 1)`. Results lead with the batch's shape, except those that
    `summed` marks (a tree prefix of booleans), which are added over it. With `with_loops`, `fn`
    first receives the executor's `Loops`. The native backend raises `Unsupported` for what it lacks.
    """
    return Program(fn if with_loops else lambda _, *args: fn(*args), batch_axes, summed, backend)
