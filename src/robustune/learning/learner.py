"""The search that all sampled methods share: a batch, an update, and when to stop."""

from __future__ import annotations

import contextlib
import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from robustune.describing import inputs
from robustune.describing.files import Place
from robustune.learning.adam import Adam
from robustune.learning.batches import Advantages, Explorer, Trial, is_random
from robustune.learning.updates import Update
from robustune.problem import Problem
from robustune.tuning.checkpoints import Checkpoint
from robustune.tuning.plans import ByRollouts, Evidence
from robustune.tuning.progress import Progress
from robustune.tuning.result import Iteration, Result
from robustune.tuning.run import Verdict

_LEAST_EXPLORATION = 1e-3  # of the most so far


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Learned(Result):
    """What a sampled method returns. `converged` is never true, since samples cannot show a minimum."""

    runs: int  #: of one plant through one scenario, with or without noise
    exploration: np.ndarray  #: the noise's last standard deviation, for each input


@dataclass
class _Pace:
    """The exploration sets the length of a step too. It grows after a gain, and otherwise shrinks.

    A gain is judged against recent costs alone, so that one lucky run cannot end the search.
    """

    first: np.ndarray
    ceiling: float
    shrinkage: float
    scale: float = 1.0
    largest: float = 1.0
    recent: list[float] = field(default_factory=list)
    lowest: float = math.inf  # the cost so far
    before: float = math.inf  # and when it was last spent

    @property
    def sigma(self) -> np.ndarray:
        return self.scale * self.first

    def note(self, cost: float) -> None:
        if self.recent and cost < math.inf:
            gain = min(self.recent) - cost
            factor = 1.25 if gain > 0.05 * abs(cost) else 1.1 if gain > 0 else self.shrinkage
            self.scale = min(factor * self.scale, self.ceiling)
            self.largest = max(self.largest, self.scale)
        self.recent = [*self.recent[-6:], cost]
        self.lowest = min(self.lowest, cost)
        if self.is_spent and self.lowest + 1e-3 * abs(self.lowest) < self.before:
            self.scale, self.before = 0.03 * self.largest, self.lowest  # bad luck can spend it too

    @property
    def is_spent(self) -> bool:
        return self.scale < _LEAST_EXPLORATION * self.largest


class Learner:
    def __init__(
        self,
        problem: Problem,
        name: str,
        update: Update,
        advantages: Advantages,
        batch: int,
        exploration: Any,
        seed: int,
    ) -> None:
        self.problem, self.name, self.update, self.advantages = problem, name, update, advantages
        self.explorer = Explorer(problem, name, batch, seed)
        self.given = {"batch": batch, "exploration": exploration, "seed": seed}
        self.theta, self.adam = self.explorer.surrogate.within(problem.theta), Adam()
        self.best: Trial | None = None
        self.history: list[Iteration] = []

    def learned(
        self, max_runs: int | None, target: Any, progress: bool, checkpoint: Place | None
    ) -> Learned:
        problem, status = self.problem, "interrupted: this is the best policy so far"
        with self.explorer as explorer, np.errstate(all="ignore"):
            size, goal = explorer.weights.size, -math.inf
            if target is not None:
                goal = inputs.vector(target, "target", 1, "cost").item()
            most = max(20_000, 100 * size) if max_runs is None else max_runs
            most = inputs.count(most, "max_runs", 4 * size)
            kept = Checkpoint(checkpoint, self.name, problem=problem, **self.given)
            self._begin(kept.saved)
            evidence, state = None, self._state()
            explorer.callback(lambda: kept.write(**state))  # even if the box raises
            with contextlib.suppress(KeyboardInterrupt), Progress(progress) as line:
                while not (reason := self._reason_to_stop(goal, explorer.spent + 2 * size > most)):
                    best, state = self._step(), self._state()
                    if kept.is_due:
                        kept.write(**state)
                    line.show(
                        f"Learning: {explorer.spent:,} runs, cost {best.cost:.9g}. Ctrl-C keeps "
                        "the best so far."
                    )
                assert self.best
                status, evidence = reason, self._evidence(self.best.theta)
        theta, costs, _ = self.best or (self.theta, np.full(len(problem.plants), np.nan), 0)
        evidence = evidence or Evidence(costs)
        return Learned(
            policy=problem.policy_at(theta),
            cost=float(evidence.costs.sum()),
            converged=False,
            stable=None if evidence.stable is None else bool(evidence.stable.all()),
            status=status + evidence.remark + kept.remark,
            history=tuple(self.history),
            method=self.name,
            plant_costs=evidence.costs,
            plant_stable=evidence.stable,
            plant_growth=evidence.growth,
            runs=explorer.spent,
            exploration=self.pace.sigma,
        )

    def _step(self) -> Trial:
        """The best so far."""
        explorer, pace = self.explorer, self.pace
        trial = explorer.trial(self.theta, pace.sigma, self.advantages)
        self.history.append(Iteration(trial.cost, explorer.steps))
        best = self.best = min(trial, self.best or trial, key=lambda own: (own.cost, -own.steps))
        lost = trial.steps < best.steps == explorer.steps or trial.cost == math.inf
        if lost and trial.cost > best.cost:
            self.theta, pace.scale = best.theta, 0.6 * pace.scale
            return best
        pace.note(trial.cost)
        following, adam = self.update(explorer.surrogate, self.adam)
        if np.isfinite(following).all():
            self.theta, self.adam = following, adam
        return best

    def _reason_to_stop(self, target: float, spent: bool) -> str | None:
        if self.best and self.best.cost <= target:
            return "stopped: the target was reached"
        if self.pace.is_spent:
            return "stopped: the cost no longer falls, even with a thousandth of the exploration"
        return "stopped: the limit on runs was reached" if spent else None

    def _state(self) -> dict[str, Any]:
        return {
            "theta": self.theta,
            "adam": self.adam,
            "best": self.best,
            "pace": dict(vars(self.pace)),
            "costs": [iteration.cost for iteration in self.history],
            "runs": self.explorer.spent,
            "random": self.explorer.rng.bit_generator.state,
        }

    def _begin(self, saved: dict[str, Any]) -> None:
        explorer, given = self.explorer, self.given["exploration"]
        if saved:
            self.theta, self.adam = saved["theta"], Adam(*saved["adam"])
            self.best, self.pace = saved["best"] and Trial(*saved["best"]), _Pace(**saved["pace"])
            self.history = [Iteration(cost, explorer.steps) for cost in saved["costs"]]
            explorer.spent, explorer.rng.bit_generator.state = saved["runs"], saved["random"]
            return
        known = any(hint is not None for hint in (given, *explorer.hints))
        self.pace = _Pace(
            explorer.exploration(given, self.theta),
            ceiling=1 if known else math.inf,
            shrinkage=0.96 if is_random(self.problem) else 0.9,  # a few draws judge a step roughly
        )

    def _evidence(self, theta: np.ndarray) -> Evidence:
        """Poles where there are derivatives. Otherwise fresh runs, which choosing θ has not flattered."""
        explorer = self.explorer
        calls_back = any("pure_callback" in batch.primitives for batch in explorer.wiring.batches)
        if not explorer.boxes and not calls_back:
            plan = ByRollouts(self.problem._route.objective, explorer.steps)
            return plan.evidence(Verdict(theta, explorer.steps, False, ""))
        record = explorer.plainly(theta)
        costs = explorer.totals(record).sum(axis=1) / (explorer.draws * (1 + explorer.tries))
        grows = costs.sum() == math.inf or explorer.horizon(record) < explorer.steps
        remark = "; a black box has no poles, so its stability is unknown"
        return Evidence(costs, remark=remark + ", but its trajectories run away" * bool(grows))
