"""`adaptive_cells`: a policy that divides the states as finely as its cost needs (§14)."""

from __future__ import annotations

import contextlib
from functools import partial
from typing import Any

import numpy as np
from jax import Array

from robustune.analysis.posing import policy_of
from robustune.bellman.grower import Grower, is_regulator
from robustune.bellman.partition import Node, reshaped
from robustune.bellman.programming import GridSolution
from robustune.bellman.search import Search, Searcher, Trial
from robustune.bellman.stage import Stage, steps_of
from robustune.bellman.visits import Wanted, followed, surveyor
from robustune.describing import inputs
from robustune.describing.files import Place
from robustune.describing.inputs import counted
from robustune.policies import Policy, Tree
from robustune.problem import Problem
from robustune.tuning import Result

_REMEMBERED = 3  # rounds of a guide's advice
_MOST_CELLS = 10_000


def adaptive_cells(
    problem: Problem,
    *,
    max_cells: int = 100,
    guide: Policy | Result | GridSolution | None = None,
    rounds: int = 20,
    replacements: int = 20,
    oblique: bool = True,
    durations: int = 4,
    max_iterations: int = 10,
    seed: int = 0,
    progress: bool = True,
    checkpoint: Place | None = None,
) -> Search:
    """Grow the problem's `policies.Tree` to at most `max_cells` affine cells, and tune it.

    Args:
        guide: A good policy of any size, such as a grid's, or a result that has one. The first half
            of the rounds copy it.
        rounds: Each cuts and merges cells, moves every piece, and then tries `replacements`
            random pieces. The number of cells grows over the first half.
        oblique: Whether cuts follow V_xp, or keep to the axes.
        durations: How many are used in turn, each twice the last, up to the problem's own.
        max_iterations: Of the `tune` at the end.
        seed: Of the random pieces.
        progress: Whether a run longer than a second shows its progress, in a terminal.
        checkpoint: A file that holds each finished round. If it exists, those are not done again.

    Ctrl-C ends the search and returns the best policy so far.
    """
    stage, steps = Stage.of(problem, "adaptive_cells"), steps_of(problem, "adaptive_cells")
    _require_plain_tree(problem)
    cells, rounds = inputs.count(max_cells, "max_cells", 1), inputs.count(rounds, "rounds", 1)
    if cells > _MOST_CELLS:
        raise ValueError(f"max_cells is {cells:,}; the limit is {_MOST_CELLS:,}.")
    tries = inputs.count(replacements, "replacements", 0)
    durations, half = inputs.count(durations, "durations", 1), -(-rounds // 2)
    grower, guide = Grower(problem, stage, cells), policy_of(guide)
    given = {"problem": problem, "max_cells": cells, "guide": guide, "rounds": rounds}
    given |= {"replacements": tries, "oblique": oblique, "durations": durations}
    search = Searcher("adaptive_cells", max_iterations, seed, progress, checkpoint, **given)

    first, adviser = grower.first, guide and _Adviser(problem.but(policy=guide), grower, steps)
    seen = adviser.own if adviser else grower.surveyed(grower.root(first), steps)
    spread = first._offset(seen.y, np).std(axis=0)
    grower.spread = np.where(spread > 0, spread, 1)
    roots, best, regulates = [grower.root(first)], 0, not adviser and is_regulator(problem)

    def following(i: int) -> Any:
        """The tree after a round, as arrays."""
        if adviser and i < half:
            wishes = grower.wishes(adviser.advice(roots[1:]))
            root = reshaped(Node(roots[-1].cells[0].piece), wishes, cells, oblique).copy(1)
        else:
            room = round(first.shape[0] * (cells / first.shape[0]) ** min((i + 1) / half, 1))
            length = max(steps >> max(durations - 1 - i * durations // half, 0), 1)
            root = roots[-1 if i < half else best]  # short runs may have led it astray
            root = grower.grown(root, length, room, oblique, tries, search.random(i))
        return root.tables(grower.size)

    def judged(change: str) -> bool:
        """Whether the latest is the best."""
        cost = float(grower.costs(roots[-1], steps).sum())
        kept = not search.trials or cost < search.trials[best].cost
        search.trials.append(Trial(change, cost, _size(grower.policy(roots[-1])), kept))
        return kept

    judged("the start")
    with search:
        with contextlib.suppress(KeyboardInterrupt):
            for i in range(rounds):
                search.show(f"Round {i + 1} of {rounds}. Ctrl-C keeps the best so far.")
                if pins := regulates and i == half:
                    grower.regulator = roots[0].home.piece
                roots.append(Node.of(*search.recalled(partial(following, i), i)))
                best = 0 if pins else best  # the trees since then may have lost its stability
                best = i + 1 if judged("a copy" if adviser and i < half else "growth") else best
        if stopped := len(search.trials) <= rounds:
            search.max_iterations = 1
        tree = grower.policy(roots[best])
        search.attempt(
            "the rounds", problem.but(policy=tree), fixed=tree.cuts.size + tree.branches.size
        )
        if stopped:
            raise KeyboardInterrupt
    return search.result(f"finished {counted(rounds, 'round')}")


class _Adviser:
    """What a guide does on its own runs, and what it would have done on a tree's."""

    def __init__(self, guided: Problem, grower: Grower, steps: int) -> None:
        self.stage, self.params = Stage.of(guided, "a guide"), guided.policy.params
        self.grower, self.steps = grower, steps
        sweep = surveyor(self.stage, steps, len(grower.starts))
        self.own = followed(sweep, self.params, grower.starts, grower.weights)
        self._latest: dict[Node, Wanted] = {}

    def advice(self, trees: list[Node]) -> Wanted:
        self._latest = {
            root: self._latest.get(root) or self._on(self.grower.surveyed(root, self.steps))
            for root in trees[-_REMEMBERED:]
        }
        return Wanted(*map(np.concatenate, zip(self.own, *self._latest.values(), strict=True)))

    def _on(self, seen: Wanted) -> Wanted:
        return seen._replace(u=self.stage.bind(self._act, (self.params,), [seen.y])(steps=1))

    def _act(self, params: Any, data: Any, y: Array) -> Array:
        return self.stage.wiring.law.timeless(params, y, 0 * y)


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
    if any(batch.sees_params for batch in problem._route.objective.wiring.batches):
        raise ValueError("The cost reads s.params, whose shapes change as the tree grows.")
    bounded = np.isfinite([parameters.low, parameters.high]).any()
    if bounded or any(part is not None for part in parameters.frozen):
        raise ValueError(
            "The tree has fixed or bounded parameters, but adaptive_cells replaces its cells. Fix or "
            "bound those of the result, and tune it."
        )
