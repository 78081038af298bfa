"""The native executor: trace, lower and load a function, then run it over a batch."""

from __future__ import annotations

import functools
import math
import threading
from collections.abc import Callable
from typing import Any, Self

import jax
import numpy as np
from jax import lax

from robustune.compiler import machine, reversal, rules, threads  # noqa: F401
from robustune.compiler.graph import FLOAT, INT, Graph, Kind
from robustune.compiler.kernel import Control, Output, assemble, flushing
from robustune.compiler.lowering import Lowering
from robustune.compiler.program import Arguments, Call, Kernel, Leaf, summed_leaves
from robustune.compiler.schedule import Schedule
from robustune.compiler.tensors import SMALL, TINY, Stored, Tensor, View, tidy

_MOST_CHUNKS = 64
_MOST_PARTIAL_SUMS = 2**22


class NativeLoops:
    there_and_back = staticmethod(reversal.there_and_back)

    @staticmethod
    def each(fn: Callable[[Any], Any], rows: Any) -> Any:
        return lax.map(fn, rows)  # written out when small, so that zeros in the rows fold away


class NativeKernel(Kernel):
    """Machine code for one function and one shape of item."""

    def __init__(self, fn: Callable[..., Any], arguments: Arguments, summed: Any) -> None:
        target = machine.host()
        items = jax.tree.unflatten(arguments.tree, [leaf.item for leaf in arguments.leaves])
        jaxpr, results = jax.make_jaxpr(lambda *args: fn(NativeLoops(), *args), return_shape=True)(
            *items
        )
        self.results, self.tree = jax.tree.flatten(results)
        self.summed = summed_leaves(results, summed)

        graph = Graph(target.registers, lone=arguments.count == 1)
        inputs = [_input(graph, i, leaf) for i, leaf in enumerate(arguments.leaves)]
        tensors = Lowering.on(graph).call(jaxpr, inputs)
        outputs = [Output(t.array, s) for t, s in zip(tensors, self.summed, strict=True) if t.size]
        schedule = Schedule([output.array for output in outputs])
        self.tables = graph.tables
        self.work = schedule.work(schedule.top())
        self._cycles = _cycles(graph, schedule, target)
        self.lanes = self._lanes(arguments.count)
        self.assembly, self.scratch_bytes = assemble(
            schedule, len(inputs), len(self.tables), outputs, self.lanes
        )
        self.effort = _effort(schedule, self.lanes)

    @functools.cached_property
    def function(self) -> machine.Function:
        target = machine.host()
        assembly = flushing(self.assembly, target.architecture)
        return threads.watched(machine.load, assembly, target, self.effort)

    def portable(self, form: None) -> Self:
        """Each worker makes machine code for its own processor."""
        unloaded = super().portable(form)
        vars(unloaded).pop("function", None)
        return unloaded

    def _lanes(self, count: int) -> int:
        quickest = min(self._cycles, key=lambda lanes: self._cycles[lanes] * -(-count // lanes))
        return min(quickest, 1 << (count - 1).bit_length())

    def suits(self, count: int) -> bool:
        return self._lanes(count) == self.lanes  # other lanes would round its sums differently

    def bind(self, arguments: Arguments) -> Call:
        return NativeCall(self, arguments)


def _effort(schedule: Schedule, lanes: int) -> machine.Effort:
    """With one lane the vector registers are idle, and LLVM may find a use for them."""
    largest = max(node.size or 0 for node in schedule.live)
    if lanes == 1 and len(schedule.live) < 2500 and largest <= 150:
        return machine.Effort.EVERYTHING
    loops = any(node.op == "loop" and (node.attr.trips or 0) > 1 for node in schedule.live)
    return machine.Effort.LOOPS if lanes == 1 and loops else machine.Effort.TIDY


def _input(graph: Graph, number: int, leaf: Leaf) -> Tensor:
    shape, kind = leaf.item.shape, Kind.of(leaf.item.dtype)
    size = math.prod(shape)
    whole = Stored(graph.node("input", (), kind, number, size), shape)
    if not leaf.axes:
        return tidy(whole)
    item, columns = graph.node("lane", (), INT), graph.node("columns", (), INT)
    row = {(0,): item.apply("div", columns), (1,): item.apply("rem", columns), (0, 1): item}
    start = row[leaf.axes] * size
    own = View(graph, (size,), kind, lambda index: whole.flat(start + index[0]), costly=False)
    if size <= TINY:
        return tidy(own).reshaped(shape)
    return Stored(own.array, shape, own.nodes if size <= SMALL else None)


def _cycles(graph: Graph, schedule: Schedule, target: machine.Target) -> dict[int, float]:
    """Of a block, by its lanes. More hide the wait between operations, but crowd the registers."""
    loops = [node for node in schedule.live if node.op == "loop" and node.attr.trips != 1]
    bodies = [(schedule.work(schedule.inside(loop)), schedule.depth(loop)) for loop in loops]
    longest = max((work for work, _ in bodies), default=0)

    def cycles(vectors: int) -> float:
        crowding = 1 + (2 + (longest / 200) ** 2) / target.registers * math.log2(vectors)
        return sum(max(4 * depth, 0.5 * work * vectors * crowding) for work, depth in bodies)

    return {target.width * n: cycles(n) for n in ((1,) if graph.has_tiles else (1, 2, 4))}


class NativeCall(Call):
    def __init__(self, kernel: NativeKernel, arguments: Arguments) -> None:
        self.kernel, self.batch, count = kernel, arguments.batch, arguments.count
        self.inputs = [_held(leaf) for leaf in arguments.leaves]
        blocks = -(-count // kernel.lanes)
        summed_size = sum(r.size for r, s in zip(kernel.results, kernel.summed, strict=True) if s)
        most = max(min(_MOST_CHUNKS, _MOST_PARTIAL_SUMS // max(summed_size, 1)), 2)
        blocks_in_chunk = -(-blocks // most)
        self.chunks = -(-blocks // blocks_in_chunk)
        self.work = kernel.work * blocks * max(kernel.lanes // machine.host().width, 1)
        self.outputs = [
            np.zeros((self.chunks,) * s + self.batch * (not s) + result.shape, _wide(result.dtype))
            for result, s in zip(kernel.results, kernel.summed, strict=True)
        ]
        arrays = [*self.inputs, *kernel.tables, *(array for array in self.outputs if array.size)]
        self.control = np.zeros(Control.ADDRESSES + len(arrays), np.int64)
        self.control[Control.COUNT] = count
        self.control[Control.COLUMNS] = math.prod(self.batch[1:])
        self.control[Control.CHUNK] = blocks_in_chunk * kernel.lanes
        self.control[Control.ADDRESSES :] = [array.ctypes.data for array in arrays]
        self.job = threads.Job(
            kernel.function.call, self.control, kernel.scratch_bytes, self.chunks
        )
        self.readers = list(map(self._reader, self.outputs, kernel.results, kernel.summed))
        self.lock = threading.Lock()

    def _reader(self, held: np.ndarray, result: Any, summed: bool) -> Callable[[], np.ndarray]:
        if not summed:
            return lambda: held.astype(result.dtype)
        if self.chunks == 1:
            return held[0, ...].copy if result.shape else held.item

        def add_up() -> np.ndarray:
            with np.errstate(all="ignore"):
                return held.sum(0)

        return add_up

    def __call__(self, *leading: Any, steps: int = 1000) -> Any:
        with self.lock:
            for i, value in enumerate(leading):
                self.inputs[i][()] = value
            self.job.run(self.work * steps)
            return jax.tree.unflatten(self.kernel.tree, [read() for read in self.readers])


def _wide(dtype: Any) -> type:
    return np.float64 if Kind.of(dtype) is FLOAT else np.int64


def _held(leaf: Leaf) -> np.ndarray:
    """The leaf as the kernel reads it. One outside the batch is copied, as a call may replace it."""
    return np.array(leaf.array, _wide(leaf.array.dtype), order="C", copy=not leaf.axes or None)
