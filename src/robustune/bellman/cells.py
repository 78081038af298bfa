"""`adaptive_cells`: a policy that divides the states as finely as its cost needs (§14)."""

from __future__ import annotations

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from robustune.bellman.cutting import Wishes
from robustune.bellman.factoring import as_function
from robustune.bellman.partition import Node, reshaped
from robustune.bellman.search import Search, Trial
from robustune.bellman.stage import Stage, at, steps_of
from robustune.bellman.visits import Wanted, surveyor, wanted
from robustune.describing import inputs
from robustune.policies import Policy, Tree
from robustune.policies.blocks import taken
from robustune.policies.policy import Law
from robustune.policies.tree import cell_of
from robustune.problem import Problem
from robustune.problem.loop import ClosedLoop
from robustune.sweeps import Horizon, rollout
from robustune.tuning import tune

_SHARES = 1, 0.5, 0.2, 0.05  # of Newton's step
_REMEMBERED = 3  # rounds of a guide's advice
_MOST_CELLS = 10_000


class Grower:
    """Runs any tree of up to `room` cells with one program, since its cuts are data."""

    def __init__(self, problem: Problem, stage: Stage, room: int, steps: int) -> None:
        self.first: Tree = problem.policy  # type: ignore[assignment]
        self.stage, self.room, self.steps, self.law = stage, room, steps, Law(self._act)
        self.starts, self.weights = problem._objective.starts, problem._objective.weights
        self.size = len(self.first.origin)
        self.spread = np.ones(self.size)  # the unit of each output, in a `Node`

    def root(self) -> Node:
        first = self.first
        K = np.zeros((*first.u.shape, self.size)) if first.K is None else first.K
        pieces = np.concatenate([first.u[:, None], -K.mT * self.spread[:, None]], axis=1)
        cuts = [Node(pieces[0], plane * np.append(self.spread, 1)) for plane in first.cuts]
        for cut, branches in zip(cuts, first.branches, strict=True):
            cut.sides = [cuts[i] if i >= 0 else Node(pieces[-1 - i]) for i in branches]
        return cuts[0] if cuts else Node(pieces[0])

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

    def wishes(self, found: Wanted) -> Wishes:
        return Wishes(self.first._offset(found.y, np) / self.spread, found.u, found.weight)

    def costs(self, root: Node, rows: Any = slice(None)) -> np.ndarray:
        """Weighted, for each start."""
        starts, weights = self.starts[rows], self.weights[:, rows].T
        width = max(len(starts), min(len(self.starts), 33))  # fewer would be compiled anew
        starts = np.resize(starts, (width, starts.shape[1]))
        call = self.stage.bind(self._totals, (self.params(root), self.steps), [starts])
        totals = np.where(weights > 0, call(steps=self.steps)[: len(weights)], 0)
        return (np.where(np.isfinite(totals), totals, np.inf) * weights).sum(axis=1)

    def replaced(self, root: Node, found: Wanted, tries: int, rng: np.random.Generator) -> Node:
        """Give cells random pieces, and keep those that lower the cost.

        A trial is run first from the starts that were seen to reach its cell.
        """
        root, wishes = root.copy(), self.wishes(found)
        costs, own = self.costs(root), root.shared_out(wishes._replace(weight=found.start))
        cells = [cell for cell in own if len(own[cell].e) > 1]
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
                self.costs(root, few).sum() < costs[few].sum()
                and (new := self.costs(root)).sum() < costs.sum()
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


def adaptive_cells(
    problem: Problem,
    *,
    cells: int = 100,
    guide: Policy | None = None,
    rounds: int = 20,
    replacements: int = 20,
    oblique: bool = True,
    durations: int = 4,
    max_iterations: int = 10,
    seed: int = 0,
) -> Search:
    """Grow the problem's `policies.Tree` to at most so many affine cells, and tune it.

    Args:
        guide: A good policy of any size, such as a grid's. The first half of the rounds copy it.
        rounds: Each cuts and merges cells, moves every piece, and then tries `replacements`
            random pieces. The number of cells grows over the first half.
        oblique: Whether cuts follow V_xp, or keep to the axes.
        durations: How many are used in turn, each twice the last, up to the problem's own.
        max_iterations: Of the `tune` at the end.
    """
    stage, rng = Stage.of(problem, "adaptive_cells"), np.random.default_rng(seed)
    first, steps = problem.policy, steps_of(problem, "adaptive_cells")
    _require_plain_tree(problem)
    assert isinstance(first, Tree)
    cells, rounds = inputs.count(cells, "cells", 1), inputs.count(rounds, "rounds", 1)
    if cells > _MOST_CELLS:
        raise ValueError(f"cells is {cells:,}; the limit is {_MOST_CELLS:,}.")
    tries, durations = (
        inputs.count(replacements, "replacements", 0),
        inputs.count(durations, "durations", 1),
    )
    inputs.count(max_iterations, "max_iterations", 1)
    grower, sweeps = Grower(problem, stage, max(cells, *first.shape), steps), {}
    starts, weights, half = grower.starts, grower.weights, -(-rounds // 2)

    def surveyed(root: Node) -> Wanted:
        if grower.steps not in sweeps:
            sweeps[grower.steps] = surveyor(stage, grower.steps, len(starts), grower.law)
        sweep = sweeps[grower.steps]
        return wanted(sweep, sweep(grower.params(root), starts), weights, first.limits)

    adviser = None if guide is None else _Adviser(problem, guide, steps)
    seen = adviser.advice[0] if adviser else surveyed(grower.root())
    spread = first._offset(seen.y, np).std(axis=0)
    grower.spread = np.where(spread > 0, spread, 1)
    root = best = grower.root()
    history = [Trial("start", lowest := float(grower.costs(root).sum()), _size(first), True)]
    for i in range(rounds):
        room = round(first.shape[0] * (cells / first.shape[0]) ** min((i + 1) / half, 1))
        copying = adviser is not None and i < half
        if adviser and copying:
            advice = adviser.on(surveyed(root)) if i else seen
            root = reshaped(Node(root.cells[0].piece), grower.wishes(advice), cells, oblique).copy(
                1
            )
        else:
            root = root if i < half else best  # short runs may have led it astray
            grower.steps = max(steps >> max(durations - 1 - i * durations // half, 0), 1)
            planned = reshaped(root, grower.wishes(seen := surveyed(root)), room, oblique)
            trials = [planned.copy(share) for share in _SHARES] + [root]
            root = min(trials, key=lambda trial: grower.costs(trial).sum())
            root, grower.steps = grower.replaced(root, seen, tries, rng), steps
        cost = float(grower.costs(root).sum())
        history.append(
            Trial("copy" if copying else "grow", cost, _size(grower.policy(root)), cost < lowest)
        )
        best, lowest = (root, cost) if cost < lowest else (best, lowest)
    tuned = tune(
        problem.but(policy=grower.policy(best)), max_iterations=max_iterations, progress=False
    )
    return Search(tuned, (*history, Trial("tune", tuned.cost, _size(tuned.policy), True)))


class _Adviser:
    """What a guide does on its own runs, and what it would have done on the latest others."""

    def __init__(self, problem: Problem, guide: Policy, steps: int) -> None:
        guided = problem.but(policy=guide)
        stage, objective = Stage.of(guided, "a guide"), guided._objective
        self.act = as_function(guided.policy_at(guided.theta))
        sweep = surveyor(stage, steps, len(objective.starts))
        self.advice: list[Wanted] = []
        self.on(
            wanted(sweep, sweep(guided.policy.params, objective.starts), objective.weights, None)
        )

    def on(self, seen: Wanted) -> Wanted:
        padded = np.resize(seen.y, (1 << len(seen.y).bit_length(), seen.y.shape[1]))
        new = seen._replace(u=self.act(padded)[: len(seen.y)])
        self.advice = [*self.advice[:1], *self.advice[1:][1 - _REMEMBERED :], new]
        return Wanted(*map(np.concatenate, zip(*self.advice, strict=True)))


def _size(tree: Tree) -> int:
    """Every number that it holds for its cells and cuts."""
    return sum(x.size for x in (*tree.params.values(), tree.cuts, tree.branches))


def _require_plain_tree(problem: Problem) -> None:
    policy, parameters = problem.policy, problem._parameters
    if not isinstance(policy, Tree):
        raise TypeError(
            f"The policy is a {type(policy).__name__}, but adaptive_cells grows a Tree. Begin from one "
            "cell, as in policies.Tree(origin=goal, limits=(-5, 5))."
        )
    if any(batch.sees_params for batch in problem._objective.wiring.batches):
        raise ValueError("The cost reads s.params, whose shapes change as the tree grows.")
    bounded = np.isfinite([parameters.low, parameters.high]).any()
    if bounded or any(part is not None for part in parameters.frozen):
        raise ValueError(
            "The tree has fixed or bounded parameters, but adaptive_cells replaces its cells. Fix or "
            "bound those of the result, and tune it."
        )
