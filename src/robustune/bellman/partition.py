"""A k-d tree while it grows: cells are cut, refitted and merged."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from robustune.bellman.cutting import Cut, Wishes, best_cut, explained, fitted


@dataclass(eq=False)
class Node:
    """A cell, with rows (offset, slopes) for its piece; or a cut, with a node on each side."""

    piece: np.ndarray
    plane: np.ndarray | None = None
    sides: list[Node] = field(default_factory=list)
    step: Any = 0.0  # Newton's, for the piece

    @staticmethod
    def of(planes: np.ndarray, branches: np.ndarray, pieces: np.ndarray) -> Node:
        """From its `tables`."""
        cuts = [Node(pieces[0], plane) for plane in planes]
        for cut, numbers in zip(cuts, branches, strict=True):
            cut.sides = [cuts[i] if i >= 0 else Node(pieces[-1 - i]) for i in numbers]
        return cuts[0] if cuts else Node(pieces[0])

    def walk(self) -> Iterator[Node]:
        """Each node before its sides."""
        waiting = [self]
        while waiting:
            yield (node := waiting.pop())
            waiting += node.sides[::-1]

    @property
    def cells(self) -> list[Node]:
        return [node for node in self.walk() if not node.sides]

    def copy(self, share: float = 0.0) -> Node:
        """With each piece moved by this share of its `step`."""
        return Node(self.piece + share * self.step, self.plane, [x.copy(share) for x in self.sides])

    def shared_out(self, wishes: Wishes) -> dict[Node, Wishes]:
        """Each cell's visits."""
        if self.plane is None:
            return {self: wishes}
        upper = wishes.e @ self.plane[:-1] >= self.plane[-1]
        low, high = self.sides
        return low.shared_out(wishes.taken(~upper)) | high.shared_out(wishes.taken(upper))

    @property
    def home(self) -> Node:
        """The cell that holds the origin."""
        return self if self.plane is None else self.sides[int(self.plane[-1] <= 0)].home

    def tables(self, size: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The cuts, branches and pieces, as `policies.Tree` has them."""
        cuts, cells = [node for node in self.walk() if node.sides], self.cells
        numbers = {x: i for i, x in enumerate(cuts)} | {x: -1 - j for j, x in enumerate(cells)}
        planes: Any = [node.plane for node in cuts]
        branches = [[numbers[side] for side in node.sides] for node in cuts]
        pieces = np.array([cell.piece for cell in cells])
        return np.reshape(planes, (-1, size + 1)), np.array(branches, int).reshape(-1, 2), pieces

    @property
    def depth(self) -> int:
        return max((1 + side.depth for side in self.sides), default=0)


def reshaped(root: Node, wishes: Wishes, cells: int, oblique: bool) -> Node:
    """A copy with up to so many cells, each with the step that would fit it to its visits.

    The cut that gains most is made first. Then pairs that are so alike as to lose less than half of
    what a cut would gain are merged, to make room for it.
    """
    root = root.copy()
    own = root.shared_out(wishes)
    moments = {cell: visits.moments() for cell, visits in own.items()}
    offers: dict[Node, Cut | None] = {cell: best_cut(x, oblique) for cell, x in own.items()}
    negligible = 1e-10 * (wishes.weight @ wishes.u**2).sum()
    losses: dict[Node, float] = {}

    def loss(pair: Node) -> float:
        if pair not in losses:
            low, high = (moments[side] for side in pair.sides)
            losses[pair] = explained(low) + explained(high) - explained(low + high)
        return losses[pair]

    for _ in range(2 * max(cells, len(own))):
        cell = max(offers, key=lambda cell: getattr(offers[cell], "gain", 0))
        offer = offers[cell]
        gain = offer.gain if offer and offer.gain > negligible else 0
        if offer and gain and len(own) < cells:
            cell.plane, cell.sides = offer.plane, [Node(cell.piece), Node(cell.piece)]
            del moments[cell], offers[cell]
            for side, visits in cell.shared_out(own.pop(cell)).items():
                own[side], moments[side], offers[side] = (
                    visits,
                    visits.moments(),
                    best_cut(visits, oblique),
                )
            continue
        pairs = [x for x in root.walk() if x.sides and all(side in own for side in x.sides)]
        pair = min(pairs, key=loss, default=None)
        if pair is None or (len(own) <= cells and loss(pair) > max(gain / 2, negligible)):
            break
        sides, pair.sides, pair.plane = pair.sides, [], None
        pair.piece, offers[pair] = sides[0].piece, None
        own[pair] = Wishes(*map(np.concatenate, zip(*map(own.pop, sides), strict=True)))
        moments[pair] = moments.pop(sides[0]) + moments.pop(sides[1])
        del offers[sides[0]], offers[sides[1]]
    for cell, sums in moments.items():
        cell.step = fitted(sums, cell.piece) - cell.piece
    return root
