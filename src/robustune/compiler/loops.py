"""The graph's one form of control flow: `if enter: do ... while again`."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from robustune.compiler.graph import BOOL, INT, Graph, Kind, Node


@dataclass(frozen=True, eq=False)
class Body:
    """The inside of a loop node, whose own arguments are `enter` and the first values."""

    level: int
    params: tuple[Node, ...]
    nexts: tuple[Node, ...]
    again: Node
    trips: int | None  # None if only known at run time
    inner: list[Node]  # the nodes that run on each pass, in an order that works
    free: list[Node]  # the nodes outside that they read


class Scope:
    """A loop under construction."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.level = next(graph.counter)  # above every loop that is still open
        self.carries: dict[Node, tuple[Node, Node]] = {}

    def param(self, kind: Kind, size: int | None = None) -> Node:
        """A variable of the loop."""
        node = Node(self.graph, "param", (), kind, None, size)
        node.level = self.level
        return node

    def carry(self, param: Node, first: Node, following: Node) -> None:
        self.carries[param] = first, following

    def loop(self, enter: Node, again: Node, trips: int | None) -> Node:
        firsts, nexts = zip(*self.carries.values(), strict=True)
        inner, free = interior([again, *nexts], self.level)
        body = Body(self.level, tuple(self.carries), nexts, again, trips, inner, free)
        loop = Node(self.graph, "loop", (enter, *firsts), BOOL, body, None)
        loop.level = max(node.level for node in operands(loop))
        return loop

    def close(self, enter: Node, again: Node, trips: int | None) -> dict[Node, Node]:
        """The value of each variable after the loop."""
        loop = self.loop(enter, again, trips)
        return {
            param: first
            if following is param or following is first
            else self.graph.node("result", (loop,), param.kind, i, param.size)
            for i, (param, (first, following)) in enumerate(self.carries.items())
        }

    def close_counted(
        self, counter: Node, count: Node | int, enter: Node | None = None
    ) -> dict[Node, Node]:
        """Close a loop that runs for `counter` in `range(count)`."""
        count = self.graph.index(count)
        self.carry(counter, self.graph.index(0), counter + 1)
        enter = count > 0 if enter is None else enter & (count > 0)
        return self.close(enter, counter + 1 < count, count.attr if count.op == "const" else None)


def repeat(
    graph: Graph,
    count: int,
    firsts: Sequence[Node],
    step: Callable[[Node | int, Sequence[Node]], Sequence[Node]],
) -> Sequence[Node]:
    """`for i in range(count): values = step(i, values)`, as a loop."""
    if count <= 1:
        return step(0, firsts) if count else firsts
    scope = Scope(graph)
    counter = scope.param(INT)
    params = [scope.param(first.kind, first.size) for first in firsts]
    for param, first, following in zip(params, firsts, step(counter, params), strict=True):
        scope.carry(param, first, following)
    results = scope.close_counted(counter, count)
    return [results[param] for param in params]


def when(
    condition: Node, values: Sequence[Node], change: Callable[..., Sequence[Node]]
) -> Sequence[Node]:
    """`change(*values)` if the condition holds in any lane, behind a branch; otherwise `values`."""
    if condition.op == "const":
        return change(*values) if condition.attr else values
    scope = Scope(condition.graph)
    params = [scope.param(value.kind, value.size) for value in values]
    for param, first, following in zip(params, values, change(*params), strict=True):
        scope.carry(param, first, following)
    results = scope.close(condition.apply("any"), condition.like(False), trips=1)
    return [results[param] for param in params]


def operands(node: Node) -> Sequence[Node]:
    """Everything that must exist before the node runs."""
    return [*node.args, *node.attr.free] if node.op == "loop" else node.args


def interior(
    roots: Iterable[Node], level: int, given: Iterable[Node] = ()
) -> tuple[list[Node], list[Node]]:
    """What the roots need, from `level` inwards and from outside it, each oldest first."""
    seen, inner, free = set(given), [], []
    stack = list(roots)
    while stack:
        node = stack.pop()
        if node in seen:
            continue
        seen.add(node)
        if node.level < level:
            free.append(node)
        else:
            inner.append(node)
            stack.extend(operands(node))
    return sorted(inner, key=_age), sorted(free, key=_age)


def code_size(nodes: Iterable[Node]) -> int:
    return sum(code_size(node.attr.inner) if node.op == "loop" else 1 for node in nodes)


def substitute(nodes: Iterable[Node], new: dict[Node, Node]) -> None:
    """Rebuild `nodes`, oldest first, on the replacements in `new`, and record them there too."""
    for node in nodes:
        if node in new or not any(operand in new for operand in operands(node)):
            continue
        args = tuple(new.get(arg, arg) for arg in node.args)
        if node.op != "loop":
            new[node] = node.graph.node(node.op, args, node.kind, node.attr, node.size)
            continue
        body: Body = node.attr
        scope = Scope(node.graph)
        new.update({param: scope.param(param.kind, param.size) for param in body.params})
        substitute(body.inner, new)
        for param, first, following in zip(body.params, args[1:], body.nexts, strict=True):
            scope.carry(new[param], first, new.get(following, following))
        new[node] = scope.loop(args[0], new.get(body.again, body.again), body.trips)


def _age(node: Node) -> int:
    return node.id
