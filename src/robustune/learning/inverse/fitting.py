"""`fit_cost`: the outer level, by Gauss-Newton steps, and what the data leave open."""

from __future__ import annotations

import contextlib
import textwrap
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from robustune.describing import inputs
from robustune.describing.files import Place
from robustune.describing.inputs import counted
from robustune.learning.inverse.demonstrations import Demonstrations
from robustune.learning.inverse.inner import Inner, inner, response
from robustune.learning.inverse.stepping import Step, damped_step
from robustune.learning.inverse.unknowns import Unknowns
from robustune.policies.policy import shown
from robustune.problem import Problem
from robustune.tuning import Result
from robustune.tuning.checkpoints import Checkpoint
from robustune.tuning.progress import Progress

_UNSEEN = 1e-7  # a change in the residuals, for a change of a parameter's own size
_EXACT = 1e-7  # a misfit that the inner tuning's own error could explain
_VAGUE = 0.5  # a standard error, as a share of that size


@dataclass(frozen=True, eq=False)
class Fitted:
    """What `fit_cost` returns."""

    cost: Any  #: of the kind given
    terminal: Any
    policy: Any  #: optimal for them
    params: dict[str, np.ndarray]  #: each array of the costs, by name
    #: Their standard errors: 0 if kept, and infinite if the data say nothing.
    errors: dict[str, np.ndarray]
    unidentified: tuple[str, ...]  #: the entries that the data leave open, the overall scale apart
    misfit: float  #: the RMS residual, as a share of the data's RMS
    converged: bool
    stable: bool | None
    status: str
    iterations: int

    @property
    def identified(self) -> bool:
        """Whether the data settle every entry."""
        return not self.unidentified

    def __repr__(self) -> str:
        return "\n".join(
            [
                *textwrap.wrap(self.status[0].upper() + self.status[1:], 96),
                f"Misfit {self.misfit:.3g} after {counted(self.iterations, 'iteration')}",
                *(f"{name} = {shown(np.asarray(value))}" for name, value in self.params.items()),
            ]
        )


def fit_cost(
    problem: Problem,
    states: ArrayLike,
    *,
    actions: ArrayLike | None = None,
    next_states: ArrayLike | None = None,
    costs: ArrayLike | None = None,
    times: ArrayLike | None = None,
    references: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    plant: int = 0,
    fixed: str | Iterable[str] | None = None,
    bounds: Mapping[str, Any] | None = None,
    max_iterations: int = 200,
    progress: bool = True,
    checkpoint: Place | None = None,
) -> Fitted:
    """The cost whose optimal policy best reproduces what was demonstrated at the `states`.

    The problem's cost and terminal cost are the first guess. `Q` and `R` are fitted in the form
    given: a number, a list for a diagonal, or a full matrix. So are a `costs.Function`'s params.

    Args:
        actions, next_states, costs: One or more of these, with a row for each state (eq. 108-110).
        times: In seconds, if the policy depends on time.
        references: If the problem has any.
        weights: Of the demonstrations.
        plant: The number of the one that they were made on.
        fixed: Names to keep as guessed, such as "R" or "Q[0]".
        bounds: `(low, high)` by name.
        max_iterations: Each tunes the policy once.
        progress: Whether a run longer than a second shows its progress, in a terminal.
        checkpoint: A file that holds the best fit so far. If it exists, the search goes on from it.

    Ctrl-C ends the search and returns the best fit so far.
    """
    if not isinstance(problem, Problem):
        raise TypeError(f"fit_cost needs a Problem, but got a {type(problem).__name__}.")
    if problem._demands or problem.combine != "sum":
        raise ValueError(
            "fit_cost needs a policy that minimises a summed cost alone, but the problem has "
            "requirements, constraints or combine='worst'."
        )
    most = inputs.count(max_iterations, "max_iterations", 1)
    unknowns = Unknowns(problem._given, fixed, bounds)
    targets = {"actions": actions, "next_states": next_states, "costs": costs}
    data = Demonstrations(problem, plant, states, targets, times, references, weights)
    level = inner(problem, unknowns, data.valued)
    anchor = None if costs is not None else _anchor(unknowns, level)
    if anchor is not None:
        unknowns.free[anchor] = False
    given: dict[str, Any] = {kind: data.targets.get(kind) for kind in targets}
    given |= {"states": data.states, "demonstrations' weights": data.weights}
    given |= {
        "times": times,
        "references": references,
        "plant": plant,
        "fixed": fixed,
        "bounds": bounds,
    }
    kept = Checkpoint(checkpoint, "fit_cost", problem=problem, **given)
    status = "interrupted: this is the best fit so far"
    with np.errstate(all="ignore"), Progress(progress) as line:
        outer = _Outer(
            unknowns, level, data, **{"r": unknowns.guess, "theta": problem.theta} | kept.saved
        )
        with contextlib.suppress(KeyboardInterrupt):
            status = outer.search(most, line, kept)
        kept.write(r=outer.best.r, theta=outer.best.theta)
        best, (errors, left_open) = outer.best, outer.uncertainty()
    misfit = float(np.linalg.norm(best.residuals) / np.sqrt(len(data.targets)))
    findings = _findings(unknowns, errors, left_open, anchor, misfit, best.result)
    return Fitted(
        **unknowns.costs_at(best.r),
        policy=problem.policy_at(best.theta),
        params=unknowns.by_name(best.r),
        errors=unknowns.by_name(errors),
        unidentified=tuple(np.array(unknowns.names)[left_open].tolist()),
        misfit=misfit,
        converged=status == "converged",
        stable=best.result.stable,
        status=status + findings + kept.remark,
        iterations=outer.evaluations,
    )


def _anchor(unknowns: Unknowns, level: Inner) -> int | None:
    """The entry to keep, since a cost and its multiples have the same optimum. R's first, if it can."""
    scaling = level.scaling(unknowns.guess)
    if scaling is None:
        return None
    shares = abs(scaling) / unknowns.sizes
    for slot in unknowns.slots:
        shares[slot.places.ravel()[1:]] *= not slot.is_matrix
        shares[slot.places.ravel()[:1]] *= 100 if slot.name == "R" else 1
    return len(shares) - 1 - int(shares.round(6)[::-1].argmax()) if shares.any() else None


class _Point(NamedTuple):
    r: np.ndarray
    theta: np.ndarray
    result: Result
    residuals: np.ndarray
    by_theta: np.ndarray
    by_r: np.ndarray


class _Outer:
    """Levenberg and Marquardt's method. Each tuning begins from the policy of the best fit so far."""

    def __init__(
        self,
        unknowns: Unknowns,
        level: Inner,
        data: Demonstrations,
        r: np.ndarray,
        theta: np.ndarray,
    ) -> None:
        self.unknowns, self.level, self.data, self.evaluations = unknowns, level, data, 0
        self._accept(self._solved(r, theta))

    def _solved(self, r: np.ndarray, theta: np.ndarray) -> _Point:
        self.evaluations += 1
        result, theta = self.level.tuned(theta, r)
        if result.status.startswith("interrupted"):
            raise KeyboardInterrupt
        if not result.converged:
            raise ValueError(
                f"The guess has no optimal policy: tuning ended as {result.status}. Choose a cost "
                "and a policy that tune(problem) can finish."
            )
        point = _Point(r, theta, result, *self.data.residuals(self.level, theta, r))
        if not np.isfinite(point.residuals).all():
            raise ValueError(
                "The guess's optimal policy has no finite cost or action at some demonstrated "
                "state. Add those states to the problem's starts, or give it a duration."
            )
        return point

    def _accept(self, point: _Point) -> None:
        """With the residuals' derivatives by r: directly, and through the optimal policy."""
        p_r = response(*self.level.curvatures(point.theta, point.r))
        self.best, self.slopes = point, np.nan_to_num(point.by_r + point.by_theta @ p_r)

    def _step(self, damping: float) -> Step:
        return damped_step(self.unknowns, self.best.r, self.best.residuals, self.slopes, damping)

    def search(self, most: int, line: Progress, kept: Checkpoint) -> str:
        damping = 0.01
        while self.unknowns.free.any() and (size := np.linalg.norm(self.best.residuals)) > 1e-11:
            line.show(
                f"Fitting: iteration {self.evaluations}, misfit {size:.3g}. Ctrl-C keeps the best so far."
            )
            if kept.is_due:
                kept.write(r=self.best.r, theta=self.best.theta)
            step, share = self._step(damping), 0.0
            if step.gain < 1e-8 or damping > 1e20:
                settled = size < _EXACT or self._step(1).gain < 1e-6
                return (
                    "converged"
                    if settled
                    else "not converged: stalled, since no step improves the fit as predicted"
                )
            if self.evaluations >= most:
                return (
                    "converged"
                    if size < _EXACT
                    else "not converged: the iteration limit was reached"
                )
            with contextlib.suppress(ValueError):  # a cost with no optimal policy is a step too far
                trial = self._solved(step.r, self.best.theta)
                share = (1 - np.square(trial.residuals / size).sum()) / step.gain
                if share > 1e-3:
                    self._accept(trial)
            damping = max(damping * (0.2 if share > 0.75 else 1 if share > 0.25 else 8), 1e-6)
        return "converged"

    def uncertainty(self) -> tuple[np.ndarray, np.ndarray]:
        """Each entry's standard error, with the noise judged by the residuals; and which are open."""
        best, moving = self.best, self.unknowns.free
        sizes = self.unknowns.sizes_at(best.r)
        errors = np.zeros(len(best.r))
        J = np.linalg.qr((self.slopes * sizes)[:, moving], "r")
        _, strengths, directions = np.linalg.svd(J)
        rank = int((strengths > _UNSEEN).sum())
        noise = np.linalg.norm(best.residuals) / np.sqrt(max(len(best.residuals) - rank, 1))
        shares = noise * np.linalg.norm(directions[:rank].T / strengths[:rank], axis=1)
        errors[moving] = np.where(np.linalg.norm(directions[rank:], axis=0) > 1e-4, np.inf, shares)
        return errors * sizes, errors > _VAGUE


def _findings(
    unknowns: Unknowns,
    errors: np.ndarray,
    left_open: np.ndarray,
    anchor: int | None,
    misfit: float,
    tuned: Result,
) -> str:
    def named(chosen: np.ndarray) -> str:
        return ", ".join(slot.name for slot in unknowns.slots if chosen[slot.places].any())

    findings = []
    if np.isinf(errors).any():
        findings.append(
            f"the data do not identify {named(np.isinf(errors))}: other values fit as well"
        )
    if (vague := left_open & np.isfinite(errors)).any():
        findings.append(f"the data are too few or too noisy to identify {named(vague)}")
    if anchor is not None:
        findings.append(f"the scale is open, so {unknowns.names[anchor]} was kept as guessed")
    if misfit > 0.1:
        findings.append(
            f"the fit misses the data by {misfit:.0%}, so another form of cost may suit them"
        )
    if tuned.stable is False:
        findings.append("the optimal policy is not stable")
    return "".join(f"; {finding}" for finding in findings)
