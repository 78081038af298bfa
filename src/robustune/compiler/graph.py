"""The program as a graph of pure operations on scalars and flat arrays.

Nodes are hash-consed, so a repeated expression is one node. Each has a `level`: that of the
innermost loop whose variables it reads. A node runs there and nowhere deeper, which hoists
invariant work out of loops. Arrays are values too: `store` returns a new array, and the emitter
works in place where the old one is no longer needed.
"""

from __future__ import annotations

import enum
import itertools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np


class Unsupported(Exception):
    """The program uses something that the native executor lacks."""


class Kind(enum.Enum):
    """Every number is held in 64 bits; narrower types are rounded or wrapped after each step."""

    FLOAT = np.float64
    INT = np.int64
    BOOL = np.bool_

    __hash__ = object.__hash__  # Enum's own is slow, and every node is looked up by its kind

    @staticmethod
    def of(dtype: Any) -> Kind:
        if dtype in (np.float64, np.float32):
            return FLOAT
        if isinstance(dtype, np.dtype) and dtype.kind in "iub":
            return BOOL if dtype.kind == "b" else INT
        raise Unsupported(f"values of type {dtype}")


FLOAT, INT, BOOL = Kind.FLOAT, Kind.INT, Kind.BOOL


class Node:
    """One operation. `size` is None for a scalar, and 0 for an array sized at run time."""

    __slots__ = ("args", "attr", "graph", "id", "kind", "level", "op", "size")

    def __init__(
        self, graph: Graph, op: str, args: tuple[Node, ...], kind: Kind, attr: Any, size: int | None
    ) -> None:
        self.graph, self.op, self.args = graph, op, args
        self.kind, self.attr, self.size = kind, attr, size
        self.id = next(graph.counter)
        self.level: int = max([arg.level for arg in args], default=0)

    def __repr__(self) -> str:
        return f"%{self.id} = {self.op}({', '.join(f'%{a.id}' for a in self.args)}) {self.attr}"

    def equals(self, number: float) -> bool:
        """Whether this is that very constant."""
        return self.op == "const" and self.attr == number

    def like(self, other: Operand) -> Node:
        return other if isinstance(other, Node) else self.graph.const(other, self.kind)

    def apply(self, op: str, *others: Operand, kind: Kind | None = None) -> Node:
        return self.graph.apply(op, (self, *map(self.like, others)), kind or self.kind)

    def __add__(self, other: Operand) -> Node:
        return _add(self, self.like(other))

    def __mul__(self, other: Operand) -> Node:
        return _multiply(self, self.like(other))

    __radd__, __rmul__ = __add__, __mul__

    def __sub__(self, other: Operand) -> Node:
        other = self.like(other)
        if self.kind is FLOAT and (self.equals(0) or self is other):
            return self.apply("sub", other)  # 0 - 0 is +0, and atan2 can tell
        return self + -other

    def __rsub__(self, other: Operand) -> Node:
        return self.like(other) - self

    def __neg__(self) -> Node:
        return self.args[0] if self.op == "neg" else self.apply("neg")

    def __truediv__(self, other: Operand) -> Node:
        other = self.like(other)
        if self.equals(0) and other.op != "const":
            return self
        if self.level:  # in a loop, one reciprocal serves many passes, or the derivative as well
            return _rewritten(self * (1.0 / other), "div", self, other)
        return self.over(other)

    def over(self, other: Operand) -> Node:
        """A true division, rounded once."""
        return self.apply("div", other)

    def __rtruediv__(self, other: Operand) -> Node:
        return self.like(other) / self

    def __abs__(self) -> Node:
        return self.apply("abs") if self.kind is FLOAT else select(self < 0, -self, self)

    def __lt__(self, other: Operand) -> Node:
        return _compare("lt", self, self.like(other))

    def __le__(self, other: Operand) -> Node:
        return _compare("le", self, self.like(other))

    def __gt__(self, other: Operand) -> Node:
        return self.like(other) < self

    def __ge__(self, other: Operand) -> Node:
        return self.like(other) <= self

    def eq(self, other: Operand) -> Node:
        return _compare("eq", self, self.like(other))

    def __and__(self, other: Operand) -> Node:
        return _logical("and", self, self.like(other), absorbing=False)

    def __or__(self, other: Operand) -> Node:
        return _logical("or", self, self.like(other), absorbing=True)

    def __xor__(self, other: Operand) -> Node:
        return self.apply("xor", other)

    def __invert__(self) -> Node:
        return self ^ -1

    def __lshift__(self, other: Operand) -> Node:
        return self.apply("shl", other)

    def __rshift__(self, other: Operand) -> Node:
        return self.apply("shr", other)

    def __bool__(self) -> bool:
        raise TypeError("a node has no truth value until the program runs")


Operand = Node | float


class Graph:
    """Makes nodes, folding constants and merging repeats."""

    def __init__(self, registers: int = 16, lone: bool = False) -> None:
        self.registers = registers
        self.has_tiles = False  # whether a product fills those registers with one vector of lanes
        self.lone = lone  # one lane, whose speed is that of its longest chain of operations
        self.counter = itertools.count(1)
        self.tables: list[np.ndarray] = []
        self.memo: dict[Any, Any] = {}  # for what is built from loops, which are never merged
        self.as_written: dict[Node, tuple[str, Node, Node]] = {}  # see `exact`
        self._nodes: dict[tuple, Node] = {}

    def node(
        self,
        op: str,
        args: tuple[Node, ...],
        kind: Kind,
        attr: Any = None,
        size: int | None = None,
    ) -> Node:
        """The node exactly as given."""
        key = (op, args, kind, attr, size)
        found = self._nodes.get(key)
        if found is None:
            found = self._nodes[key] = Node(self, op, args, kind, attr, size)
        return found

    def const(self, value: Any, kind: Kind) -> Node:
        if kind is FLOAT:
            value = float(value)
        else:
            value = bool(value) if kind is BOOL else (int(value) + 2**63) % 2**64 - 2**63
        key = (kind, value if value and value == value else repr(value))  # -0.0 is not 0.0
        found = self._nodes.get(key)
        if found is None:
            found = self._nodes[key] = Node(self, "const", (), kind, value, None)
        return found

    def apply(self, op: str, args: tuple[Node, ...], kind: Kind) -> Node:
        """A scalar operation, worked out now if its arguments are constants."""
        for arg in args:
            if arg.op != "const":
                return self.node(op, args, kind)
        if op not in _FOLD:
            return self.node(op, args, kind)
        with np.errstate(all="ignore"):
            return self.const(_FOLD[op](*[arg.attr for arg in args]), kind)

    def empty(self, kind: Kind, size: int) -> Node:
        return self.node("empty", (), kind, size=size)

    def table(self, values: np.ndarray, kind: Kind) -> Node:
        """A constant array. Its contents reach the kernel as data, not as code."""
        self.tables.append(np.ascontiguousarray(values, np.float64 if kind is FLOAT else np.int64))
        return self.node("table", (), kind, len(self.tables) - 1, values.size)

    def pack(self, elements: Sequence[Node], kind: Kind) -> Node:
        if all(element.op == "const" for element in elements):
            return self.table(np.array([element.attr for element in elements]), kind)
        return self.node("pack", tuple(elements), kind, size=len(elements))

    def index(self, position: Node | int) -> Node:
        return position if isinstance(position, Node) else self.const(position, INT)

    def load(self, array: Node, position: Node | int) -> Node:
        position = self.index(position)
        if position.op == "const" and array.op == "pack":
            return array.args[position.attr]
        if position.op == "const" and array.op == "table":
            return self.const(self.tables[array.attr].flat[position.attr], array.kind)
        return self.node("load", (array, position), array.kind)

    def store(self, array: Node, position: Node | int, value: Node) -> Node:
        return self.node("store", (array, self.index(position), value), array.kind, size=array.size)


def select(condition: Node, if_true: Operand, if_false: Operand) -> Node:
    """`if_true` where the condition holds. Two plain numbers are taken as floats."""
    nodes = [choice for choice in (if_true, if_false) if isinstance(choice, Node)]
    model = nodes[0] if nodes else condition.graph.const(0, FLOAT)
    a, b = model.like(if_true), model.like(if_false)
    if condition.op == "const":
        return a if condition.attr else b
    if a is b:
        return a
    if condition.op == "xor" and condition.args[1].equals(True):
        return select(condition.args[0], b, a)
    return a.graph.node("select", (condition, a, b), a.kind)


def is_nan(x: Node) -> Node:
    return ~x.eq(x) if x.kind is FLOAT else x.graph.const(False, BOOL)


def maximum(a: Node, b: Operand) -> Node:
    """NaN if either is. The test falls on the outer operand, where it is often free."""
    a, b = sorted((a, a.like(b)), key=_outermost)
    return a | b if a.kind is BOOL else select(is_nan(a), a, select(a > b, a, b))


def minimum(a: Node, b: Operand) -> Node:
    a, b = sorted((a, a.like(b)), key=_outermost)
    return a & b if a.kind is BOOL else select(is_nan(a), a, select(a < b, a, b))


def exact(x: Node) -> Node:
    """Undo any regrouping, for a use that jumps on the last bit: floor(49 * (1 / 49)) is 0."""
    if x.op == "neg":
        return -exact(x.args[0])
    if x not in x.graph.as_written:
        return x
    op, a, b = x.graph.as_written[x]
    return exact(a).apply(op, exact(b))


def _rewritten(result: Node, op: str, a: Node, b: Node) -> Node:
    if result.id > max(a.id, b.id):
        result.graph.as_written[result] = op, a, b
    return result


def _outermost(node: Node) -> tuple[int, bool, int]:
    return node.level, node.op != "const", node.id


def _negated(x: Node) -> Node | None:
    """y, if x is -y or 0 - y."""
    if x.op == "neg" or (x.op == "sub" and x.args[0].equals(0)):
        return x.args[-1]
    return None


def _add(a: Node, b: Node) -> Node:
    if a.equals(0) and b.op != "const":
        return b
    if b.equals(0) and a.op != "const":
        return a
    if a.id > b.id:
        a, b = b, a
    if a.kind is INT:  # constants gather on the outside, where they become part of an address
        for term, rest in ((a, b), (b, a)):
            x, c = _offset(term)
            if c is not None:
                return x + (c + rest) if rest.op == "const" else (x + rest) + c
    if a.kind is FLOAT:
        # Fusing here, not in LLVM, makes a value that is computed twice the same both times.
        # JAX's derivative of max compares such values for equality.
        level = max(a.level, b.level)
        (x, c), (y, d) = _scaled(a), _scaled(b)
        if c is d and c is not None and a.level == b.level:
            return _rewritten((x + y) * c, "add", a, b)
        for term, rest in ((b, a), (a, b)):
            opposite = _negated(term)
            product = term if opposite is None else opposite
            if product.op == "mul" and product.level == level:
                x, y = sorted(product.args, key=_outermost, reverse=True)
                return a.graph.node("fma", (x if opposite is None else -x, y, rest), FLOAT)
    return a.graph.apply("add", (a, b), a.kind)


def _multiply(a: Node, b: Node) -> Node:
    if b.op == "const":
        a, b = b, a
    if a.op == "const" and b.op != "const":
        if a.attr == 0:  # a structural zero: it wins even over an infinity
            return a
        if abs(a.attr) == 1:
            return b if a.attr == 1 else -b
    if a.op == "neg":
        return -(a.args[0] * b)
    if b.op == "neg":
        return -(a * b.args[0])
    if a.kind is INT and a.op == "const" and (c := _offset(b)[1]) is not None:
        return _offset(b)[0] * a + c * a
    if a.kind is FLOAT:
        outer, inner = sorted((a, b), key=_outermost)
        if inner.op == "to_float":  # a time, k dt, must round as it does everywhere else
            return a.graph.apply("rounded_mul", (inner, outer), FLOAT)
        x, c = _scaled(inner)
        if c is not None and outer.level < inner.level:
            return _rewritten(x * (c * outer), "mul", a, b)
    return a.graph.apply("mul", (a, b) if a.id < b.id else (b, a), a.kind)


def _offset(node: Node) -> tuple[Node, Node | None]:
    """The node as x + c, if it is a sum with a constant."""
    if node.op == "add":
        c, x = sorted(node.args, key=_outermost)
        if c.op == "const":
            return x, c
    return node, None


def _scaled(node: Node) -> tuple[Node, Node | None]:
    """The node as x c, if it is a product whose factor c is known before its loop begins."""
    product = node.args[0] if node.op == "neg" else node
    if product.op == "mul":
        c, x = sorted(product.args, key=_outermost)
        if c.level < x.level:
            return (x if product is node else -x), c
    return node, None


def _compare(op: str, a: Node, b: Node) -> Node:
    if a.op == "const" or b.op == "const":
        a, b = exact(a), exact(b)
    return a.graph.apply(op, (a, b), BOOL)


def _logical(op: str, a: Node, b: Node, absorbing: bool) -> Node:
    if a.kind is BOOL:
        for known, other in ((a, b), (b, a)):
            if known.op == "const":
                return known if known.attr == absorbing else other
    return a.graph.apply(op, (a, b), a.kind)


def _divide(a: Any, b: Any) -> Any:
    if isinstance(a, float):
        return np.float64(a) / b
    return abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)


_FOLD: dict[str, Callable[..., Any]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "rounded_mul": operator.mul,
    "div": _divide,
    "rem": lambda a, b: a - b * _divide(a, b),
    "neg": operator.neg,
    "abs": abs,
    "copysign": math.copysign,
    "sqrt": np.sqrt,
    "floor": np.floor,
    "ceil": np.ceil,
    "rint": np.rint,
    "lt": operator.lt,
    "le": operator.le,
    "eq": operator.eq,
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "shl": operator.lshift,
    "shr": operator.rshift,
    "any": bool,
    "to_float": float,
    "to_int": lambda x: 0 if x != x else int(min(max(x, -(2**63)), 2**63 - 1)),
    "to_single": np.float32,
    "bits": lambda x: np.float64(x).view(np.int64),
    "from_bits": lambda i: np.int64(i).view(np.float64),
}
