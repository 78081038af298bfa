"""Tuning by stochastic policy gradients (appendix B), which need no derivative of the plant."""

from __future__ import annotations

import functools
import math

import numpy as np
from numpy.typing import ArrayLike

from robustune.describing import inputs
from robustune.describing.files import Place
from robustune.learning import advantages
from robustune.learning.batches import Advantages, Explorer
from robustune.learning.learner import Learned, Learner
from robustune.learning.updates import Descent, Natural, Proximal
from robustune.problem import Problem

_FORMS = {"cost-to-go": advantages.cost_to_go, "total": advantages.whole_run}


def trpo(
    problem: Problem,
    *,
    divergence: float = 0.05,
    trace: float = 1,
    max_runs: int | None = None,
    target: float | None = None,
    batch: int = 32,
    exploration: ArrayLike | None = None,
    seed: int = 0,
    progress: bool = True,
    checkpoint: Place | None = None,
) -> Learned:
    """Follow the natural gradient, found by conjugate gradients.

    Args:
        divergence: The mean KL divergence between the noisy policy and the one before.
        trace: The λ of generalised advantage estimation. Below 1 it trusts the critic, which is
            quicker if the nominal state tells the whole future, and biased if not.
        max_runs: The most to spend: 20,000, or 100 batches if that is more.
        target: A cost at which to stop.
        batch: About how many noisy runs each update takes. Each plant and scenario has at least two.
        exploration: The most noise to add to each input, as a standard deviation.
        seed: Of the exploration, the noise and the environments' resets.
        progress: Whether a run longer than a second shows its progress, in a terminal.
        checkpoint: A file that holds the state of the search. If it exists, the search goes on from
            it, and the runs already spent count towards `max_runs`.

    Ctrl-C ends the run and returns the best policy so far.
    """
    update = Natural(_divergence(divergence))
    learner = Learner(problem, "trpo", update, _critic(trace), batch, exploration, seed)
    return learner.learned(max_runs, target, progress, checkpoint)


def reinforce(
    problem: Problem,
    *,
    form: str = "cost-to-go",
    divergence: float = 0.05,
    max_runs: int | None = None,
    target: float | None = None,
    batch: int = 32,
    exploration: ArrayLike | None = None,
    seed: int = 0,
    progress: bool = True,
    checkpoint: Place | None = None,
) -> Learned:
    """Follow V_p ≈ Σ (δ / σ²) V π_p, where δ is noise added to the input.

    V is the "cost-to-go" from that step (eq. 126) or the run's "total" (eq. 127), less a baseline.
    The other arguments are those of `trpo`.
    """
    update = Descent(_divergence(divergence))
    learner = Learner(problem, "reinforce", update, _form(form), batch, exploration, seed)
    return learner.learned(max_runs, target, progress, checkpoint)


def ppo(
    problem: Problem,
    *,
    clip: float = 0.2,
    epochs: int = 10,
    divergence: float = 0.05,
    trace: float = 1,
    max_runs: int | None = None,
    target: float | None = None,
    batch: int = 32,
    exploration: ArrayLike | None = None,
    seed: int = 0,
    progress: bool = True,
    checkpoint: Place | None = None,
) -> Learned:
    """Take `epochs` steps on each batch, weighted by likelihood ratios clipped to 1 ± `clip`.

    The other arguments are those of `trpo`.
    """
    epochs, clip = inputs.count(epochs, "epochs", 1), inputs.number(clip, "clip", positive=True)
    update = Proximal(_divergence(divergence), epochs, clip)
    learner = Learner(problem, "ppo", update, _critic(trace), batch, exploration, seed)
    return learner.learned(max_runs, target, progress, checkpoint)


def sampled_gradient(
    problem: Problem,
    *,
    form: str = "cost-to-go",
    batch: int = 1000,
    exploration: ArrayLike | None = None,
    seed: int = 0,
) -> np.ndarray:
    """One estimate, as `reinforce` makes it, of the gradient of the noisy policy's expected cost."""
    with Explorer(problem, "sampled_gradient", batch, seed) as explorer, np.errstate(all="ignore"):
        sigma = explorer.exploration(exploration, theta := problem.theta)
        trial = explorer.trial(theta, sigma, _form(form), whole=True)
        return explorer.surrogate.at(theta).gradient * (1 if trial.cost < math.inf else math.nan)


def _divergence(divergence: float) -> float:
    return inputs.number(divergence, "divergence", positive=True)


def _form(form: str) -> Advantages:
    if form not in _FORMS:
        raise ValueError(f"form is {form!r}, but it must be one of {list(_FORMS)}.")
    return _FORMS[form]


def _critic(trace: float) -> Advantages:
    if (trace := inputs.number(trace, "trace")) > 1:
        raise ValueError(f"trace is {trace:g}, but it must be from 0 to 1.")
    return functools.partial(advantages.with_critic, trace=trace)
