"""What runs, in which order, and which values differ between lanes."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence

from robustune.compiler.graph import Node
from robustune.compiler.loops import Body

_LATENCIES = {"div": 4, "sqrt": 5, "result": 0, "neg": 0, "any": 0, "bits": 0, "from_bits": 0}


class Schedule:
    def __init__(self, roots: Sequence[Node]) -> None:
        self.roots = roots
        self.live: set[Node] = set()
        self._owners: dict[Node, tuple[Node, int]] = {}
        self._reads: dict[Node, list[Node]] = {}
        self._inside: dict[Node, list[Node]] = {}
        self._mark_live()
        self.varying = self._find_varying()

    def carries(self, loop: Node) -> list[tuple[int, Node, Node, Node]]:
        """The number, variable, first value and next value of each variable that matters."""
        body: Body = loop.attr
        return [
            (i, param, loop.args[1 + i], body.nexts[i])
            for i, param in enumerate(body.params)
            if param in self.live
        ]

    def top(self) -> list[Node]:
        return self._ordered(node for node in self.live if node.level == 0)

    def inside(self, loop: Node) -> list[Node]:
        if loop not in self._inside:
            nodes = (n for n in loop.attr.inner if n in self.live and n.op != "param")
            self._inside[loop] = self._ordered(nodes)
        return self._inside[loop]

    def ends(self, loop: Node) -> list[Node]:
        """What must be ready when a pass ends."""
        return [loop.attr.again, *(following for *_, following in self.carries(loop))]

    def reads(self, node: Node) -> Sequence[Node]:
        """The node's operands. For a loop, an array appears twice if its body reads it too."""
        if node.op != "loop":
            return node.args
        if node not in self._reads:
            used = {operand for inner in self.inside(node) for operand in self.reads(inner)}
            free = [n for n in used.union(self.ends(node)) if n.level < node.attr.level]
            firsts = [first for _, _, first, _ in self.carries(node)]
            self._reads[node] = [node.args[0], *firsts, *sorted(free, key=lambda n: n.id)]
        return self._reads[node]

    def work(self, nodes: Iterable[Node]) -> int:
        """The operations that usually run, counting one pass of each loop whose length is not known."""
        return sum(
            _passes(node) * self.work(self.inside(node)) if node.op == "loop" else 1
            for node in nodes
            if node.op not in ("const", "result", "neg")
        )

    def depth(self, loop: Node) -> int:
        """The longest chain of operations from one pass to the next, in multiplications."""
        depths = dict.fromkeys(loop.attr.params, 0)
        for node in self.inside(loop):
            waits = [depths[operand] for operand in self.reads(node) if operand in depths]
            if waits and node.op == "loop":
                depths[node] = max(waits) + _passes(node) * self.depth(node)
            elif waits and not (
                node.op == "load" and node.args[0].size == 0
            ):  # a tape is read ahead
                depths[node] = max(waits) + _LATENCIES.get(node.op, 1)
        return max(depths.values())

    def _mark_live(self) -> None:
        stack = list(self.roots)
        while stack:
            node = stack.pop()
            if node in self.live:
                continue
            self.live.add(node)
            if node.op == "loop":
                self._owners.update({param: (node, i) for i, param in enumerate(node.attr.params)})
                stack += [node.args[0], node.attr.again]
            elif node.op == "result":
                stack += [node.args[0].attr.params[node.attr], node.args[0]]
            elif node.op == "param":
                loop, i = self._owners[node]
                stack += [loop.args[1 + i], loop.attr.nexts[i]]
            else:
                stack += node.args

    def _find_varying(self) -> set[Node]:
        """A loop varies if lanes may leave it at different times.

        Its scalar variables need not: lanes that have left run on, and their results are kept.
        """
        infects: dict[Node, list[Node]] = defaultdict(list)
        for node in self.live:
            sources: Sequence[Node] = node.args
            if node.op == "loop":
                sources = [node.args[0], node.attr.again]
            elif node.op == "result":
                sources = [node.args[0], node.args[0].attr.params[node.attr]]
            elif node.op == "param":
                loop, i = self._owners[node]
                sources = [loop.args[1 + i], loop.attr.nexts[i], *[loop] * (node.size is not None)]
            elif node.op == "any":
                sources = []
            for source in sources:
                infects[source].append(node)
        varying: set[Node] = set()
        stack = [node for node in self.live if node.op == "lane"]
        while stack:
            node = stack.pop()
            if node not in varying:
                varying.add(node)
                stack += infects[node]
        return varying

    def _ordered(self, unordered: Iterable[Node]) -> list[Node]:
        """Depth first, so that values are made near their use and stay in registers.

        Whatever reads an array goes ahead of what may overwrite it, which saves a copy.
        """
        nodes = sorted(unordered, key=lambda node: node.id)
        ahead = {node: set(self.reads(node)) for node in nodes}
        readers: dict[Node, list[Node]] = defaultdict(list)
        for node in nodes:
            for array in {operand for operand in self.reads(node) if operand.size is not None}:
                last = readers[array][-1] if readers[array] else node
                if node.op == "load" and last.op == "store" and node.args[1].id < last.id:
                    ahead[last].add(node)
                    continue
                if node.op != "load":
                    ahead[node].update(readers[array])
                readers[array].append(node)
        needed = set().union(*ahead.values())
        stack = [node for node in reversed(nodes) if node.op == "store" or node not in needed]
        order: dict[Node, None] = {}
        while stack:
            waiting = [node for node in ahead.pop(stack[-1], ()) if node in ahead]
            if waiting:
                stack += sorted(waiting, key=lambda node: -node.id)
            else:
                order[stack.pop()] = None
        return list(order)


def _passes(loop: Node) -> int:
    """A loop of one pass is a branch that is rarely taken."""
    return {None: 1, 1: 0}.get(loop.attr.trips, loop.attr.trips)
