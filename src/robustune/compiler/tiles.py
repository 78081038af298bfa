"""Dense products as loops over tiles that stay in registers.

Each operand has three axes: groups, its own lines, and the one that is summed.
"""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from robustune.compiler.graph import FLOAT, INT, Node
from robustune.compiler.loops import Scope, repeat
from robustune.compiler.tensors import Index, Splat, Stored, Tensor, ravel

_LINES, _DEPTH = 1, 2
_SHORTEST_VECTORISED = 16


@dataclass(frozen=True)
class Product:
    a: Tensor
    b: Tensor
    term: Callable[[Node, Node], Node] = operator.mul
    finish: Callable[[Node], Node] = lambda total: total

    def into(self, array: Node, add: bool) -> Node:
        """The array with the product written into it, or added to it."""
        a, b, graph = self.a, self.b, array.graph
        (_, rows, depth), columns = a.shape, b.shape[1]
        graph.has_tiles = True
        if graph.lone and (laid_out := self._for_one_lane(array, add)) is not None:
            return laid_out
        if depth <= 2:  # all loads and stores, so run along the rows
            return self._tiled(array, add, 1, 16)
        if min(rows, columns) == 1:
            length = 12 if graph.registers == 32 else 8
            return self._tiled(array, add, length, length)
        return self._tiled(array, add, *((4, 5) if graph.registers == 32 else (3, 3)))

    def _for_one_lane(self, array: Node, add: bool) -> Node | None:
        """The lanes are idle, and LLVM fills them if the innermost loop reads neighbouring numbers."""
        a, b = self.a, self.b
        (_, rows, depth), columns = a.shape, b.shape[1]
        height = min(rows, 4)
        if columns == 1 < rows:
            return replace(self, a=b, b=a)._for_one_lane(array, add)
        if columns >= _SHORTEST_VECTORISED and depth <= 4:
            return self._tiled(array, add, height, 1)
        if depth >= _SHORTEST_VECTORISED and (rows > 1 or _is_contiguous(b, _DEPTH)):
            a, b = (x if _is_contiguous(x, _DEPTH) else Stored(x.array, x.shape) for x in (a, b))
            return replace(self, a=a, b=b)._tiled(array, add, height, 4 if rows > 1 else 8)
        if columns >= _SHORTEST_VECTORISED and _is_contiguous(b, _LINES):
            array = (
                array if add else Splat(array.graph.const(0, array.kind), [array.size or 0]).array
            )
            return strips(
                depth,
                4 if rows > 1 else 8,
                array,
                lambda ks, c: self._tiled(c, True, height, 1, ks),
            )
        return None

    def _tiled(
        self, array: Node, add: bool, height: int, width: int, ks: Sequence[Index] | None = None
    ) -> Node:
        """Summing over `ks` alone, if they are given."""
        a, b, graph = self.a, self.b, array.graph
        (groups, rows, depth), columns = a.shape, b.shape[1]
        ks = range(depth) if ks is None and depth <= 4 else ks

        def tile(g: Index, top: Sequence[Index], left: Sequence[Index], array: Node) -> Node:
            cells = list(itertools.product(top, left))
            places = [ravel((g, i, j), (groups, rows, columns)) for i, j in cells]

            def accumulate(k: Index, sums: Sequence[Node]) -> list[Node]:
                terms = [self.term(a.at((g, i, k)), b.at((g, j, k))) for i, j in cells]
                return [_in_any_order(s + t) for s, t in zip(sums, terms, strict=True)]

            sums: Sequence[Node] = [
                graph.load(array, place) if add else graph.const(0, array.kind) for place in places
            ]
            for k in ks or ():
                sums = accumulate(k, sums)
            sums = repeat(graph, depth, sums, accumulate) if ks is None else sums
            for place, value in zip(places, sums, strict=True):
                array = graph.store(array, place, self.finish(value))
            return array

        def group(g: Sequence[Index], array: Node) -> Node:
            def band(top: Sequence[Index], array: Node) -> Node:
                return strips(columns, width, array, lambda left, c: tile(g[0], top, left, c))

            return strips(rows, height, array, band)

        return strips(groups, 1, array, group)


def strips(
    length: int, width: int, array: Node, strip: Callable[[Sequence[Index], Node], Node]
) -> Node:
    """Apply `strip` to each run of `width` indices, and to the shorter run left over."""

    def step(i: Index, arrays: Sequence[Node]) -> list[Node]:
        return [strip([i * width + j for j in range(width)], arrays[0])]

    [array] = repeat(array.graph, length // width, [array], step)
    return strip(range(length - length % width, length), array) if length % width else array


def _is_contiguous(x: Tensor, axis: int) -> bool:
    i = Scope(x.graph).param(INT)
    here, beside = (x.at([j if n == axis else 0 for n in range(3)]) for j in (i, i + 1))
    return here.op == beside.op == "load" and beside.args[1] is here.args[1] + 1


def _in_any_order(total: Node) -> Node:
    """Let LLVM spread a running sum over the lanes, if the batch leaves them idle."""
    if total.graph.lone and total.op == "fma":
        return total.graph.node("fma", total.args, FLOAT, "reassoc")
    return total
