"""Tuning by stochastic policy gradients (appendix B), which need no derivative of the plant."""

from __future__ import annotations

import contextlib
import functools
import math
from collections import deque
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from robustune.describing import inputs
from robustune.learning import advantages
from robustune.learning.batches import Advantages, Explorer, Trial, is_random
from robustune.learning.updates import Descent, Natural, Proximal, Surrogate, Update
from robustune.problem import Problem
from robustune.tuning.methods import Method
from robustune.tuning.plans import ByRollouts, Evidence
from robustune.tuning.result import Iteration, Result
from robustune.tuning.run import Run, Verdict

_FORMS = {"cost-to-go": advantages.cost_to_go, "total": advantages.whole_run}
_INTERRUPTED = "interrupted: this is the best policy so far"
_LEAST_EXPLORATION = 1e-3  # of the most so far


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Learned(Result):
    """`converged` is never true, since samples cannot show a minimum."""

    rollouts: int  #: every run of one plant through one scenario, with or without noise
    exploration: np.ndarray  #: the noise's last standard deviation, for each input


def reinforce(
    problem: Problem, *, form: str = "cost-to-go", divergence: float = 0.05, **options: Any
) -> Learned:
    """Follow V_p ≈ Σ (δ / σ²) V π_p, where δ is noise added to the input.

    V is the "cost-to-go" from that step (eq. 126) or the run's "total" (eq. 127), less a baseline.
    The other arguments are those of `trpo`.
    """
    update = Descent(inputs.number(divergence, "divergence", positive=True))
    return _learned("reinforce", problem, update, _form(form), **options)


def trpo(
    problem: Problem, *, divergence: float = 0.05, trace: float = 1, **options: Any
) -> Learned:
    """Follow the natural gradient, found by conjugate gradients.

    Args:
        divergence: The mean KL divergence between the noisy policy and the one before.
        trace: The λ of generalised advantage estimation. Below 1 it trusts the critic, which is
            quicker if the nominal state tells the whole future, and biased if not.
        rollouts: The most runs to spend: 20,000, or 100 batches if that is more.
        batch: About how many noisy runs each update takes. Each plant and scenario has at least two.
        exploration: The most noise to add to each input, as a standard deviation.
        target: A cost at which to stop.
        seed: Of the exploration, the noise and the environments' resets.
        progress: Whether a run longer than a second shows its progress, in a terminal.

    Ctrl-C ends the run and returns the best policy so far.
    """
    update = Natural(inputs.number(divergence, "divergence", positive=True))
    return _learned("trpo", problem, update, _critic(trace), **options)


def ppo(
    problem: Problem,
    *,
    clip: float = 0.2,
    epochs: int = 10,
    divergence: float = 0.05,
    trace: float = 1,
    **options: Any,
) -> Learned:
    """Take `epochs` steps on each batch, weighted by likelihood ratios clipped to 1 ± `clip`.

    The other arguments are those of `trpo`.
    """
    update = Proximal(
        inputs.number(divergence, "divergence", positive=True),
        inputs.count(epochs, "epochs", 1),
        inputs.number(clip, "clip", positive=True),
    )
    return _learned("ppo", problem, update, _critic(trace), **options)


def sampled_gradient(
    problem: Problem,
    *,
    form: str = "cost-to-go",
    batch: int = 1000,
    exploration: Any = None,
    seed: int = 0,
) -> np.ndarray:
    """One estimate, as `reinforce` makes it, of the gradient of the noisy policy's expected cost."""
    with Explorer(problem, batch, seed) as explorer, np.errstate(all="ignore"):
        theta = problem.theta
        trial = explorer.trial(
            theta, explorer.exploration(exploration, theta), _form(form), whole=True
        )
        slope = jax.jit(lambda batch: jax.grad(Surrogate(explorer.wiring, batch).cost)(theta))
        return np.array(slope(trial.experience)) * (1 if trial.cost < math.inf else math.nan)


def _form(form: str) -> Advantages:
    if form not in _FORMS:
        raise ValueError(f"form is {form!r}, but it must be one of {list(_FORMS)}.")
    return _FORMS[form]


def _critic(trace: float) -> Advantages:
    if (trace := inputs.number(trace, "trace")) > 1:
        raise ValueError(f"trace is {trace:g}, but it must be from 0 to 1.")
    return functools.partial(advantages.with_critic, trace=trace)


class _Pace:
    """The exploration sets the length of a step too. It grows after a gain, and otherwise shrinks.

    A gain is judged against recent costs alone, so that one lucky run cannot end the search.
    """

    def __init__(self, sigma: np.ndarray, ceiling: float, is_random: bool) -> None:
        self.first, self.ceiling = sigma, ceiling
        self.shrinkage = 0.96 if is_random else 0.9  # a few draws judge a step roughly
        self.scale = self.largest = 1.0
        self.recent = deque[float](maxlen=7)
        self.lowest = self.before = math.inf  # the cost: so far, and when it was last spent

    @property
    def sigma(self) -> np.ndarray:
        return self.scale * self.first

    def note(self, cost: float) -> None:
        if self.recent and cost < math.inf:
            gain = min(self.recent) - cost
            factor = 1.25 if gain > 0.05 * abs(cost) else 1.1 if gain > 0 else self.shrinkage
            self.scale = min(factor * self.scale, self.ceiling)
            self.largest = max(self.largest, self.scale)
        self.recent.append(cost)
        self.lowest = min(self.lowest, cost)
        if self.is_spent and self.lowest + 1e-3 * abs(self.lowest) < self.before:
            self.scale, self.before = 0.03 * self.largest, self.lowest  # bad luck can spend it too

    @property
    def is_spent(self) -> bool:
        return self.scale < _LEAST_EXPLORATION * self.largest


def _learned(
    name: str,
    problem: Problem,
    update: Update,
    advantages: Advantages,
    *,
    rollouts: int | None = None,
    batch: int = 32,
    exploration: Any = None,
    target: float | None = None,
    seed: int = 0,
    progress: bool = True,
) -> Learned:
    goal = -math.inf if target is None else inputs.array(target, "target").item()
    with Explorer(problem, batch, seed) as explorer, np.errstate(all="ignore"):
        size, parameters = explorer.weights.size, problem._parameters
        budget = (
            max(20_000, 100 * size)
            if rollouts is None
            else inputs.count(rollouts, "rollouts", 4 * size)
        )
        theta = np.clip(parameters.theta, parameters.low, parameters.high)
        known = exploration is not None or any(hint is not None for hint in explorer.hints)
        pace = _Pace(
            explorer.exploration(exploration, theta), 1 if known else math.inf, is_random(problem)
        )
        step = jax.jit(lambda batch, state: update(Surrogate(explorer.wiring, batch), state))
        state, best, status = update.first(theta), None, _INTERRUPTED
        with contextlib.suppress(KeyboardInterrupt), Run(Method, theta, 0, budget, progress) as run:
            while True:
                trial = explorer.trial(theta, pace.sigma, advantages)
                run.note(theta, Iteration(trial.cost, explorer.steps))
                if best is None or _rank(trial) <= _rank(best):
                    best = trial
                if reason := _reason_to_stop(
                    best.cost <= goal, explorer.spent + 2 * size > budget, pace
                ):
                    status = reason
                    break
                if trial.steps < best.steps == explorer.steps or trial.cost == math.inf > best.cost:
                    theta, pace.scale = best.experience.theta, 0.6 * pace.scale
                    continue
                pace.note(trial.cost)
                following, remembered = step(trial.experience, state)
                if np.isfinite(following).all():
                    theta, state = np.array(following), remembered
        theta = best.experience.theta if best else theta
        evidence = Evidence(best.costs if best else np.full(len(problem.plants), np.nan))
        with contextlib.suppress(KeyboardInterrupt):
            evidence = evidence if status is _INTERRUPTED else _evidence(problem, explorer, theta)
    return Learned(
        problem.policy_at(theta),
        float(evidence.costs.sum()),
        False,
        None if evidence.stable is None else bool(evidence.stable.all()),
        status + evidence.remark,
        tuple(run.history),
        name,
        evidence.costs,
        evidence.stable,
        evidence.growth,
        rollouts=explorer.spent,
        exploration=pace.sigma,
    )


def _rank(trial: Trial) -> tuple[float, ...]:
    return trial.cost, -trial.steps


def _reason_to_stop(reached: bool, spent: bool, pace: _Pace) -> str | None:
    if reached:
        return "stopped: the target was reached"
    if pace.is_spent:
        return "stopped: the cost no longer falls, even with a thousandth of the exploration"
    return "stopped: the limit on rollouts was reached" if spent else None


def _evidence(problem: Problem, explorer: Explorer, theta: np.ndarray) -> Evidence:
    """Poles where there are derivatives. Otherwise fresh runs, which the choice of θ has not flattered."""
    calls_back = any("pure_callback" in batch.primitives for batch in explorer.wiring.batches)
    if not explorer.boxes and not calls_back:
        plan = ByRollouts(problem._objective, explorer.steps)
        return plan.evidence(Verdict(theta, explorer.steps, False, ""))
    record = explorer.plainly(theta)
    costs = explorer.totals(record).sum(axis=1) / (explorer.draws * (1 + explorer.tries))
    grows = costs.sum() == math.inf or explorer.horizon(record) < explorer.steps
    remark = "; a black box has no poles, so its stability is unknown"
    return Evidence(costs, remark=remark + ", but its trajectories run away" * bool(grows))
