"""Running and changing a growing tree on the true cost."""

from __future__ import annotations

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from robustune.bellman.cutting import Wishes
from robustune.bellman.partition import Node, reshaped
from robustune.bellman.stage import Stage, at
from robustune.bellman.visits import Sweep, Wanted, surveyor, wanted
from robustune.policies import Tree
from robustune.policies.blocks import taken
from robustune.policies.policy import Law
from robustune.policies.tree import cell_of
from robustune.problem import Problem
from robustune.problem.loop import ClosedLoop
from robustune.problem.settling import loops_at
from robustune.sweeps import Horizon, rollout

_SHARES = 1, 0.5, 0.2, 0.05  # of Newton's step


class Grower:
    """Runs any tree of up to `room` cells with one program, since its cuts are data."""

    def __init__(self, problem: Problem, stage: Stage, room: int) -> None:
        self.first: Tree = problem.policy  # type: ignore[assignment]
        self.stage, self.room, self.law = stage, max(room, *self.first.shape), Law(self._act)
        self.starts, self.weights = (
            problem._route.objective.starts,
            problem._route.objective.weights,
        )
        self.size = len(self.first.origin)
        self.spread = np.ones(self.size)  # the unit of each output, in a `Node`
        self.regulator: np.ndarray | None = None  # a piece that the cell at the origin must have
        self._sweeps: dict[int, Sweep] = {}

    def root(self, tree: Tree) -> Node:
        K = np.zeros((*tree.u.shape, self.size)) if tree.K is None else tree.K
        pieces = np.concatenate([tree.u[:, None], -K.mT * self.spread[:, None]], axis=1)
        return Node.of(tree.cuts * np.append(self.spread, 1), tree.branches, pieces)

    def policy(self, root: Node) -> Tree:
        (cuts, branches, pieces), first = self._tables(root), self.first
        given: Any = {"origin": first.origin, "periods": first.periods, "limits": first.limits}
        return Tree(cuts, branches, pieces[:, 0], -pieces[:, 1:].mT, **given)

    def params(self, root: Node) -> Any:
        cuts, branches, pieces = (
            np.concatenate([x, np.full((self.room - len(x), *x.shape[1:]), -1)])
            for x in self._tables(root)
        )
        return cuts, branches, pieces, np.int64(max(root.depth, 1))

    def surveyed(self, root: Node, steps: int) -> Wanted:
        if steps not in self._sweeps:
            self._sweeps[steps] = surveyor(self.stage, steps, len(self.starts), self.law)
        sweep = self._sweeps[steps]
        return wanted(sweep, sweep(self.params(root), self.starts), self.weights, self.first.limits)

    def grown(
        self,
        root: Node,
        steps: int,
        cells: int,
        oblique: bool,
        tries: int,
        rng: np.random.Generator,
    ) -> Node:
        """After one round of cuts, merges, a step and replacements, on runs of so many steps."""
        planned = reshaped(root, self.wishes(seen := self.surveyed(root, steps)), cells, oblique)
        if self.regulator is not None:
            root = root.copy()
            for home in root.home, planned.home:
                home.piece, home.step = self.regulator, 0.0
        trials = [planned.copy(share) for share in _SHARES] + [root]
        root = min(trials, key=lambda trial: self.costs(trial, steps).sum())
        return self._replaced(root, steps, seen, tries, rng)

    def wishes(self, found: Wanted) -> Wishes:
        return Wishes(self.first._offset(found.y, np) / self.spread, found.u, found.weight)

    def costs(self, root: Node, steps: int, rows: Any = slice(None)) -> np.ndarray:
        """Weighted, for each start."""
        starts, weights = self.starts[rows], self.weights[:, rows].T
        width = max(len(starts), min(len(self.starts), 33))  # fewer would be compiled anew
        starts = np.resize(starts, (width, starts.shape[1]))
        call = self.stage.bind(self._totals, (self.params(root), steps), [starts])
        totals = np.where(weights > 0, call(steps=steps)[: len(weights)], 0)
        return (np.where(np.isfinite(totals), totals, np.inf) * weights).sum(axis=1)

    def _replaced(
        self, root: Node, steps: int, found: Wanted, tries: int, rng: np.random.Generator
    ) -> Node:
        """Give cells random pieces, and keep those that lower the cost.

        A trial is run first from the starts that were seen to reach its cell.
        """
        root, wishes = root.copy(), self.wishes(found)
        costs, own = self.costs(root, steps), root.shared_out(wishes._replace(weight=found.start))
        cells = [cell for cell in own if len(own[cell].e) > 1]
        cells = [cell for cell in cells if self.regulator is None or cell is not root.home]
        scale = np.where(np.ptp(found.u, axis=0) > 0, found.u.std(axis=0), 1)
        for i in rng.integers(len(cells), size=tries) if cells else ():
            cell, (e, _, starts) = cells[i], own[cells[i]]
            before, rows = cell.piece, np.unique(starts)
            size = scale * 10 ** rng.uniform(-1, 0.5)
            change = size * rng.normal(size=before.shape)
            change[1:] /= 2 * np.maximum(e.std(axis=0), 1e-3)[:, None]
            change[0] -= e.mean(axis=0) @ change[1:]
            cell.piece = change + before * (rng.random() < 0.75)
            few = rng.permutation(rows)[:32]
            if (
                self.costs(root, steps, few).sum() < costs[few].sum()
                and (new := self.costs(root, steps)).sum() < costs.sum()
            ):
                costs = new
            else:
                cell.piece = before
        return root

    def _tables(self, root: Node) -> tuple[np.ndarray, ...]:
        cuts, branches, pieces = root.tables(self.size)
        return (
            cuts / np.append(self.spread, 1),
            branches,
            pieces / np.append(1, self.spread)[:, None],
        )

    def _act(self, params: Any, k: Array, t: Array, memory: Any, y: Array, r: Array) -> Any:
        cuts, branches, pieces, depth = params
        e = self.first._offset(y)
        piece = taken(pieces, cell_of(e, cuts, branches, depth))
        u = piece[0] + e @ piece[1:]
        return self.first.limits.clip(u) if self.first.limits else u, memory

    def _totals(self, params: Any, steps: Array, data: Any, x: Array) -> Array:
        horizon = Horizon(steps, jnp.float64(self.stage.discount))

        def total(loop: ClosedLoop, _: Array) -> Array:
            return rollout(at(loop, x), horizon, jnp.ones(()))[0]

        return self.stage.each(data, total, params, self.law)


def is_regulator(problem: Problem) -> bool:
    """Whether it is the tree's gains that make the loops stable.

    Runs that rest tell nothing of those gains, so steps and replacements would let them decay.
    """
    places = problem._parameters.places()
    if "K" not in places or not (theta := problem.theta)[places["K"]].any():
        return False
    idle = np.where(np.isin(range(len(theta)), places["K"]), 0, theta)
    held, loose = (loops_at(problem._route.objective, x, 1024).stable.all() for x in (theta, idle))
    return bool(held and not loose)
