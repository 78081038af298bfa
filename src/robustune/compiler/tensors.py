"""How an array of the traced program is held while it is lowered.

A small one is a NumPy array of scalar nodes, so rearranging it is free and its zeros vanish. A
large one is a buffer, or a recipe for its elements that runs inside whichever loop reads them.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from robustune.compiler.graph import Graph, Kind, Node, maximum, minimum, select
from robustune.compiler.loops import Scope, repeat

Index = int | Node
Shape = tuple[int, ...]

TINY = 16  # arrays up to this size are always scalars
SMALL = 256  # up to this size they stay scalars if they begin so


class Tensor:
    def __init__(self, graph: Graph, shape: Sequence[int], kind: Kind) -> None:
        self.graph, self.shape, self.kind = graph, tuple(shape), kind
        self.size = math.prod(shape)

    def at(self, index: Sequence[Index]) -> Node:
        return self.flat(ravel(index, self.shape))

    def flat(self, position: Index) -> Node:
        """An element by its row-major position."""
        return self.graph.load(self.array, position)

    @cached_property
    def nodes(self) -> np.ndarray:
        """Every element, as an array of nodes."""
        return objects([self.at(index) for index in np.ndindex(self.shape)], self.shape)

    @cached_property
    def array(self) -> Node:
        """Every element, in a row-major buffer."""
        return self.written(self.graph.empty(self.kind, self.size))

    def written(self, array: Node, place: Callable[[Sequence[Index]], Index] | None = None) -> Node:
        """The array with this tensor's elements stored in it, in order or at `place(index)`."""

        def write(index: Sequence[Index], arrays: Sequence[Node]) -> list[Node]:
            position = ravel(index, self.shape) if place is None else place(index)
            return [self.graph.store(arrays[0], position, self.at(index))]

        return fold(self.graph, self.shape, [array], write, isinstance(self, Scalars))[0]

    def added_to(self, array: Node) -> Node:
        def add(index: Sequence[Index], arrays: Sequence[Node]) -> list[Node]:
            position = ravel(index, self.shape)
            total = self.graph.load(arrays[0], position) + self.at(index)
            return [self.graph.store(arrays[0], position, total)]

        return fold(self.graph, self.shape, [array], add, unroll=False)[0]

    def settled(self) -> Tensor:
        """The same values, in a form that is cheap to read more than once."""
        return self

    def view(self, shape: Sequence[int], source: Callable[[Any], Sequence[Index]]) -> Tensor:
        """The tensor whose element `index` is this one's `source(index)`."""
        return View(self.graph, shape, self.kind, lambda index: self.at(source(index)), self.costly)

    def reshaped(self, shape: Sequence[int]) -> Tensor:
        return Stored(self.array, shape)

    def row(self, i: Index) -> Tensor:
        return tidy(self.view(self.shape[1:], lambda index: (i, *index)))

    costly = False  # whether reading an element computes it


class Scalars(Tensor):
    def __init__(self, graph: Graph, nodes: np.ndarray | Node, kind: Kind) -> None:
        self.nodes = nodes if isinstance(nodes, np.ndarray) else objects([nodes], ())
        super().__init__(graph, self.nodes.shape, kind)

    def flat(self, position: Index) -> Node:
        position = known(position)
        if isinstance(position, int):
            return self.nodes.flat[position]
        if self.size > 4:
            return super().flat(position)
        chosen = self.nodes.flat[0]
        for i in range(1, self.size):
            chosen = select(position.eq(i), self.nodes.flat[i], chosen)
        return chosen

    @cached_property
    def array(self) -> Node:
        return self.graph.pack(list(self.nodes.flat), self.kind)

    def added_to(self, array: Node) -> Node:
        for position, node in enumerate(self.nodes.flat):
            if not node.equals(0):
                array = self.graph.store(array, position, self.graph.load(array, position) + node)
        return array

    def holding(self, nodes: np.ndarray | Node) -> Scalars:
        return Scalars(self.graph, nodes, self.kind)

    def reshaped(self, shape: Sequence[int]) -> Tensor:
        return self.holding(self.nodes.reshape(shape))

    def row(self, i: Index) -> Tensor:
        return self.holding(self.nodes[i]) if isinstance(i, int) else super().row(i)


class Splat(Tensor):
    """One value everywhere."""

    def __init__(self, value: Node, shape: Sequence[int]) -> None:
        super().__init__(value.graph, shape, value.kind)
        self.value = value

    def at(self, index: Sequence[Index]) -> Node:
        return self.value

    def flat(self, position: Index) -> Node:
        return self.value

    def view(self, shape: Sequence[int], source: Callable[[Any], Sequence[Index]]) -> Tensor:
        return Splat(self.value, shape)

    def reshaped(self, shape: Sequence[int]) -> Tensor:
        return Splat(self.value, shape)


class Stored(Tensor):
    """A buffer. `twin` holds the same values as scalars; whichever goes unread is dropped."""

    def __init__(self, array: Node, shape: Sequence[int], twin: np.ndarray | None = None) -> None:
        super().__init__(array.graph, shape, array.kind)
        self.array, self.twin = array, twin

    def flat(self, position: Index) -> Node:
        position = known(position)
        if self.twin is not None and isinstance(position, int):
            return self.twin.flat[position]
        return super().flat(position)

    def reshaped(self, shape: Sequence[int]) -> Tensor:
        return Stored(self.array, shape, self.twin)


class View(Tensor):
    """Elements given by a function of their index."""

    def __init__(
        self,
        graph: Graph,
        shape: Sequence[int],
        kind: Kind,
        element: Callable[[Sequence[Index]], Node],
        costly: bool,
    ) -> None:
        super().__init__(graph, shape, kind)
        self.element, self.costly = element, costly

    def at(self, index: Sequence[Index]) -> Node:
        return self.element(index)

    def settled(self) -> Tensor:
        return Stored(self.array, self.shape) if self.costly else self

    def reshaped(self, shape: Sequence[int]) -> Tensor:
        old, new = ([n for n in s if n != 1] for s in (self.shape, shape))
        if len(old) > 1 and old != new:
            # With one lane, reading through a stride costs less than a copy.
            if self.graph.lone and not self.costly and (runs := _runs(self.shape, shape)):
                return self.view(
                    shape, lambda index: [ravel(index[run], shape[run]) for run in runs]
                )
            return super().reshaped(shape)

        def source(index: Sequence[Index]) -> list[Index]:
            kept = [i for i, n in zip(index, shape, strict=True) if n != 1]
            remaining = iter(kept if old == new else [ravel(index, shape)])
            return [0 if n == 1 else next(remaining) for n in self.shape]

        return self.view(shape, source)


class Increment(Tensor):
    """Values that are cheapest to add straight into a buffer: a product, or a few non-zeros."""

    def __init__(
        self,
        graph: Graph,
        shape: Sequence[int],
        kind: Kind,
        add_to: Callable[[Node], Node],
        alone: Callable[[], Node] | None = None,
        factors: Sequence[Tensor] = (),
    ) -> None:
        super().__init__(graph, shape, kind)
        self.add_to, self.alone = add_to, alone
        self.factors = factors  # if it is an outer product, each with shape (1, length, 1)

    def added_to(self, array: Node) -> Node:
        return self.add_to(array)

    @cached_property
    def array(self) -> Node:
        if self.alone is not None:
            return self.alone()
        return self.add_to(Splat(self.graph.const(0, self.kind), self.shape).array)

    def settled(self) -> Tensor:
        return Stored(self.array, self.shape)

    def reshaped(self, shape: Sequence[int]) -> Tensor:
        return Increment(self.graph, shape, self.kind, self.add_to, self.alone, self.factors)


class Carry:
    """A tensor as variables of a loop: scalars, a buffer, or both."""

    def __init__(self, scope: Scope, shape: Sequence[int], kind: Kind) -> None:
        self.scope, self.shape, self.kind = scope, tuple(shape), kind
        size = math.prod(shape)
        self.scalars = [scope.param(kind) for _ in range(size)] if size <= SMALL else []
        self.buffer = scope.param(kind, size) if size > TINY else None

    def value(self, results: dict[Node, Node] | None = None) -> Tensor:
        """Inside the loop, or after it if given its results."""
        scalars = self.scalars if results is None else [results[node] for node in self.scalars]
        if self.buffer is None:
            return Scalars(self.scope.graph, objects(scalars, self.shape), self.kind)
        buffer = self.buffer if results is None else results[self.buffer]
        return Stored(buffer, self.shape, objects(scalars, self.shape) if scalars else None)

    def parts(self, tensor: Tensor) -> list[Node]:
        """The tensor's nodes, matching `self.parts(self.value())`."""
        scalars = list(tensor.nodes.flat) if self.scalars else []
        return scalars if self.buffer is None else [*scalars, tensor.array]

    def bind(self, first: Tensor, following: Sequence[Node]) -> None:
        for parts in zip(self.parts(self.value()), self.parts(first), following, strict=True):
            self.scope.carry(*parts)


def constant(graph: Graph, values: Any, kind: Kind) -> Tensor:
    values = np.asarray(values)
    if values.size > TINY and values.tobytes() == values.flat[0].tobytes() * values.size:
        return Splat(graph.const(values.flat[0], kind), values.shape)
    sparse = values.size <= 64 * SMALL and np.count_nonzero(values) <= 2 * SMALL
    if values.size <= SMALL or (sparse and values.ndim > 1):
        nodes = [graph.const(value, kind) for value in values.ravel().tolist()]
        return Scalars(graph, objects(nodes, values.shape), kind)
    return Stored(graph.table(values, kind), values.shape)


def tidy(tensor: Tensor) -> Tensor:
    """Scalars, if it is tiny."""
    if tensor.size <= TINY and not isinstance(tensor, Scalars):
        return Scalars(tensor.graph, tensor.nodes, tensor.kind)
    return tensor


def is_zero(tensor: Tensor) -> bool:
    if isinstance(tensor, Scalars):
        return all(node.equals(0) for node in tensor.nodes.flat)
    return isinstance(tensor, Splat) and tensor.value.equals(0)


def unrolled(size: int, tensors: Sequence[Tensor]) -> bool:
    """Whether a result of this size, from these operands, should be scalars."""
    return size <= TINY or (
        size <= SMALL and any(isinstance(t, Scalars) and t.size > 1 for t in tensors)
    )


def fold(
    graph: Graph,
    shape: Sequence[int],
    values: Sequence[Node],
    step: Callable[[Sequence[Index], Sequence[Node]], Sequence[Node]],
    unroll: bool,
) -> Sequence[Node]:
    """`values = step(index, values)` for every index of the shape, in row-major order."""

    def over(outer: tuple[Index, ...], values: Sequence[Node]) -> Sequence[Node]:
        rest = shape[len(outer) :]
        if unroll or math.prod(rest) <= 4:
            for inner in np.ndindex(*rest):
                values = step((*outer, *inner), values)
            return values
        return repeat(graph, rest[0], values, lambda i, values: over((*outer, i), values))

    return over((), values)


def objects(nodes: Sequence[Node], shape: Sequence[int]) -> np.ndarray:
    return np.fromiter(nodes, object, len(nodes)).reshape(shape)


def known(position: Index) -> Index:
    return position.attr if isinstance(position, Node) and position.op == "const" else position


def ravel(index: Sequence[Index], shape: Sequence[int]) -> Index:
    position: Index = 0
    for i, length in zip(index, shape, strict=True):
        position = position * length + i
    return position


def _runs(old: Sequence[int], new: Sequence[int]) -> list[slice] | None:
    """The new axes that each old one splits into, if that is all that happens."""
    runs, end = [], 0
    for length in old:
        start = end
        while end < len(new) and math.prod(new[start:end]) < length:
            end += 1
        if math.prod(new[start:end]) != length:
            return None
        runs.append(slice(start, end))
    return runs


def clamp(position: Index, last: int) -> Index:
    position = known(position)
    if isinstance(position, int):
        return min(max(position, 0), last)
    return minimum(maximum(position, 0), last) if last else 0
