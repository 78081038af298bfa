"""The XLA executor: the same function under `jit` and `vmap`, a chunk of the batch at a time."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from robustune.compiler.program import Arguments, Call, Kernel, require_memory, summed_leaves
from robustune.compiler.threads import watched

_LARGEST_CHUNK = 256
_CHUNK_BYTES = 2**28


class XlaLoops:
    """`capacity` is the most steps that can be retraced."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.step_bytes = 0  # what one item records on a step

    def there_and_back(
        self,
        step: Callable[[Any, Any, Any], tuple[Any, Any]],
        turn: Callable[[Any], Any],
        first: Any,
        steps: Any,
    ) -> tuple[Any, Any]:
        step, turn, first = jax.jit(step), jax.jit(turn), jax.tree.map(jnp.asarray, first)
        self.step_bytes += sum(leaf.nbytes for leaf in jax.tree.leaves(first))
        unused = turn(first)

        def there(k: Any, carry: tuple[Any, Any]) -> tuple[Any, Any]:
            state, tape = carry
            return step(k, state, unused)[0], jax.tree.map(lambda t, x: t.at[k].set(x), tape, state)

        def back(count: Any, later: Any) -> Any:
            k = steps - 1 - count
            return step(k, jax.tree.map(lambda t: t[k], tape), later)[1]

        blank = jax.tree.map(lambda x: jnp.zeros((self.capacity, *x.shape), x.dtype), first)
        last, tape = lax.fori_loop(jnp.int64(0), steps, there, (first, blank))
        return last, lax.fori_loop(jnp.int64(0), steps, back, turn(last))

    @staticmethod
    def each(fn: Callable[[Any], Any], rows: Any) -> Any:
        return jax.vmap(fn)(rows)


class XlaKernel(Kernel):
    def __init__(self, fn: Callable[..., Any], arguments: Arguments, summed: Any) -> None:
        self.fn, self.structure = fn, arguments.tree
        self.axes = [0 if leaf.axes else None for leaf in arguments.leaves]
        self.items, probe = [leaf.item for leaf in arguments.leaves], XlaLoops(capacity=1)
        results = jax.eval_shape(functools.partial(self._one, probe), self.items)
        self.summed, self.tree = summed_leaves(results, summed), jax.tree.structure(results)
        self.step_bytes = probe.step_bytes
        self.item_bytes = sum(8 * result.size for result in jax.tree.leaves(results))
        self._compiled: Any = jax.jit(self._chunk, static_argnums=0)

    def bind(self, arguments: Arguments) -> Call:
        return XlaCall(self, arguments)

    def form(self, count: int, steps: int) -> tuple[int, int]:
        """The capacity, and the items in a chunk. Capacities are far apart, as each is compiled anew."""
        capacity = 8 ** -(-max(steps - 1, 511).bit_length() // 3) if self.step_bytes else 1
        item_bytes = capacity * self.step_bytes + self.item_bytes
        require_memory(item_bytes, "One trajectory", "Shorten the duration, or sample more slowly.")
        return capacity, max(min(count, _LARGEST_CHUNK, _CHUNK_BYTES // max(item_bytes, 1)), 1)

    def portable(self, form: tuple[int, int]) -> Self:
        capacity, size = form
        arrays = [
            jax.ShapeDtypeStruct((size,) * (axis == 0) + item.shape, item.dtype)
            for item, axis in zip(self.items, self.axes, strict=True)
        ]
        try:
            exported = jax.export.export(self._compiled)(capacity, arrays, np.ones(size, bool))
        except NotImplementedError as error:
            raise ValueError(
                "A loop that calls back into Python, as a black box does, cannot run on a cluster. "
                "Leave `client` out."
            ) from error
        other = super().portable(form)
        vars(other).update(fn=None, structure=None, _compiled=_Exported(exported.serialize()))
        return other

    def run(self, capacity: int, arrays: list[Any], real: np.ndarray) -> list[np.ndarray]:
        with jax.enable_x64(True):  # the caller may have set it for its own thread alone
            return [np.asarray(result) for result in self._compiled(capacity, arrays, real)]

    def _one(self, loops: XlaLoops, leaves: list[Any]) -> Any:
        return self.fn(loops, *jax.tree.unflatten(self.structure, leaves))

    def _chunk(self, capacity: int, arrays: list[Any], real: Any) -> list[Any]:
        one = functools.partial(self._one, XlaLoops(capacity))
        results = jax.tree.leaves(jax.vmap(one, (self.axes,), axis_size=len(real))(arrays))
        return [
            jnp.where(real, result.T, 0).T.sum(0) if summed else result
            for result, summed in zip(results, self.summed, strict=True)
        ]


class _Exported:
    def __init__(self, code: bytearray) -> None:
        self.code = code

    @functools.cached_property
    def _call(self) -> Callable[..., Any]:
        return jax.jit(jax.export.deserialize(self.code).call)

    def __call__(self, capacity: int, *args: Any) -> Any:
        return self._call(*args)


class XlaCall(Call):
    def __init__(self, kernel: XlaKernel, arguments: Arguments) -> None:
        self.kernel, self.arguments = kernel, arguments

    def __call__(self, *leading: Any, steps: int = 1000) -> Any:
        kernel, leaves = self.kernel, self.arguments.leaves
        batch, count = self.arguments.batch, self.arguments.count
        capacity, size = kernel.form(count, steps)
        arrays = [leaf.array for leaf in leaves]
        arrays[: len(leading)] = [np.asarray(x, arrays[i].dtype) for i, x in enumerate(leading)]
        gathered: list[Any] = [0.0 if summed else [] for summed in kernel.summed]
        for begin in range(0, count, size):
            items = np.arange(begin, begin + size)
            places = np.unravel_index(np.minimum(items, count - 1), batch or (1,))
            chunk = [
                array[tuple(places[axis] for axis in leaf.axes)]
                for array, leaf in zip(arrays, leaves, strict=True)
            ]
            for i, result in enumerate(watched(kernel.run, capacity, chunk, items < count)):
                with np.errstate(all="ignore"):
                    gathered[i] += result if kernel.summed[i] else [result[: count - begin]]
        return jax.tree.unflatten(
            kernel.tree,
            [
                part if summed else np.concatenate(part).reshape(batch + part[0].shape[1:])
                for part, summed in zip(gathered, kernel.summed, strict=True)
            ],
        )
