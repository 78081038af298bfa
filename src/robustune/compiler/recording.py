"""Which values of a step to record for the way back, and which to compute again: a minimum cut."""

from __future__ import annotations

import math
from collections import defaultdict, deque
from collections.abc import Hashable, Sequence

from robustune.compiler.graph import Node
from robustune.compiler.loops import interior, operands

# Rough costs, in additions. Recording is a store, a load and the memory traffic between them.
_RECORDING_COST = 6.0
_RECORDING_COST_FOR_ONE_LANE = 3.0
_COSTS = {"neg": 0.0, "result": 0.0, "div": 8.0, "sqrt": 8.0, "call": 100.0, "param": math.inf}
_END = "end"

Edges = dict[Hashable, dict[Hashable, float]]


def cheapest(needed: Sequence[Node], k: Node, forward: set[Node]) -> list[Node]:
    """The values to record, so that recording them and computing the `needed` from them costs least.

    A node's value leads to its making, and that to its operands' values. Cutting the first edge
    records it. Work that the way out does not share is done once either way, so it is free here.
    """
    nodes = interior(needed, k.level, given=[k])[0]
    recording = _RECORDING_COST_FOR_ONE_LANE if k.graph.lone else _RECORDING_COST
    room: Edges = defaultdict(dict)
    for node in nodes:
        can_be_recorded = node.op != "loop" and node.size != 0
        room[node][node, "made"] = recording * (node.size or 1) if can_be_recorded else math.inf
        room[node, "made"] = {x: math.inf for x in operands(node) if x.level >= k.level}
        room[node, "made"][_END] = _cost(node) if node in forward or node.op == "param" else 0
    near = _near_side(room, needed)
    return [node for node in nodes if node in near and (node, "made") not in near]


def _cost(node: Node) -> float:
    if node.op != "loop":
        return _COSTS.get(node.op, 1.0)
    return (node.attr.trips or 1000) * sum(_cost(x) for x in node.attr.inner if x.op != "param")


def _near_side(room: Edges, sources: Sequence[Hashable]) -> set[Hashable]:
    """Of the least cut between the sources and `_END`, by Edmonds and Karp.

    SciPy's maximum flow takes longer to import than a small kernel takes to compile.
    """
    near: set[Hashable] = set()
    for source in sources:
        while source not in near:
            before, queue = {source: source}, deque([source])
            while queue and _END not in before:
                for following, left in room[here := queue.popleft()].items():
                    if left and following not in before and following not in near:
                        before[following] = here
                        queue.append(following)
            if _END not in before:
                near.update(before)
                break
            path: list[tuple[Hashable, Hashable]] = []
            here = _END
            while here is not source:
                path.append((before[here], here))
                here = before[here]
            flow = min(room[a][b] for a, b in path)
            for a, b in path:
                room[a][b] -= flow
                room[b][a] = room[b].get(a, 0) + flow
    return near
