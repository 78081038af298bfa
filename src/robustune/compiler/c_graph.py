"""The graph as C needs it: it knows the range of each integer.

Signed overflow is undefined in C, so only arithmetic that provably fits is printed as it reads.
"""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Mapping
from typing import Any

from robustune.compiler.elementary import LibraryGraph
from robustune.compiler.graph import BOOL, FLOAT, INT, Kind, Node

Span = tuple[int, int]  # the least and the greatest value
ANY: Span = (-(2**63), 2**63 - 1)
_MONOTONIC: dict[str, Any] = {"add": operator.add, "mul": operator.mul, "neg": operator.neg}


class RangedGraph(LibraryGraph):
    """Folds the comparisons whose outcome is known, which a C compiler would warn of."""

    def __init__(self) -> None:
        super().__init__()
        self.spans: dict[Node, Span] = {}

    def node(
        self,
        op: str,
        args: tuple[Node, ...],
        kind: Kind,
        attr: Any = None,
        size: int | None = None,
    ) -> Node:
        if op in ("lt", "le", "eq") and (outcome := self._decided(op, *args)) is not None:
            return self.const(outcome, BOOL)
        if op == "div" and args[1].equals(1):
            return args[0]
        if op == "shr" and args[0].op == "shl" and args[0].args[1] is args[1]:
            x, by = args[0].args  # narrowing, which does nothing to a number that fits
            if by.op == "const" and max(map(abs, _known(x, self.spans))) < 2 ** (63 - by.attr):
                return x
        node = super().node(op, args, kind, attr, size)
        if kind is INT and size is None and (span := span_of(node, self.spans)):
            self.spans[node] = span
        return node

    def _decided(self, op: str, a: Node, b: Node) -> bool | None:
        if a.kind is FLOAT:  # a missing limit
            return False if op == "lt" and (b.equals(-math.inf) or a.equals(math.inf)) else None
        if a is b:
            return op != "lt"
        (a_low, a_high), (b_low, b_high) = (_known(x, self.spans) for x in (a, b))
        if a_high < b_low or (op == "le" and a_high == b_low):
            return op != "eq"
        return False if a_low > b_high or (op == "lt" and a_low == b_high) else None


def span_of(node: Node, spans: Mapping[Node, Span]) -> Span | None:
    """From the spans of what it reads. None if nothing is known, as when it may overflow."""
    args = [_known(arg, spans) for arg in node.args]
    if node.op in _MONOTONIC:
        corners = [_MONOTONIC[node.op](*corner) for corner in itertools.product(*args)]
        return (
            (min(corners), max(corners))
            if ANY[0] <= min(corners) <= max(corners) <= ANY[1]
            else None
        )
    if node.op == "div" and args[0][0] >= 0 and args[1][0] > 0:
        return args[0][0] // args[1][1], args[0][1] // args[1][0]
    if node.op == "and" and max(args[0][0], args[1][0]) >= 0:
        return 0, min(high for low, high in args if low >= 0)
    if node.op == "shr" and node.args[1].op == "const":
        return args[0][0] >> node.args[1].attr, args[0][1] >> node.args[1].attr
    if node.op != "select":
        return None
    (condition, *choices), (_, a, b) = node.args, args
    if condition.op == "lt" and set(condition.args) == set(choices):
        pick = min if condition.args[0] is choices[0] else max
        return pick(a[0], b[0]), pick(a[1], b[1])
    return min(a[0], b[0]), max(a[1], b[1])


def _known(node: Node, spans: Mapping[Node, Span]) -> Span:
    if node.op == "const" and node.kind is not FLOAT:
        return node.attr, node.attr
    return (0, 1) if node.kind is BOOL else spans.get(node, ANY)
