"""Which way a problem's cost is found, and what each way cannot do."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

import numpy as np

from robustune.describing import inputs
from robustune.problem.blame import require_defined
from robustune.problem.continuous import posing
from robustune.problem.continuous.integrator import TICKS
from robustune.problem.expectation import Averages, expected
from robustune.problem.noise import Noise
from robustune.problem.objective import Objective
from robustune.problem.quadratic import Quadratics, obstacle
from robustune.problem.scenario import Cases
from robustune.problem.settling import Ending, settle
from robustune.problem.wiring import Wiring
from robustune.problem.worst import Shares


class Route:
    """By rollouts, an `integrator`, Lyapunov equations (`quadratics`) or `averages` under noise.

    `objective` has the noise's draws, and `calm` has none. `steps` counts ticks in continuous time.
    `given` holds the problem's arguments, checked.
    """

    def __init__(
        self,
        wiring: Wiring,
        cases: Cases,
        weights: np.ndarray,
        given: dict[str, Any],
        steps: int | None,
    ) -> None:
        duration, discount, noise = given["duration"], given["discount"], given["noise"]
        options = {name: given[name] for name in ("until", "accuracy", "stiff")}
        self.steps, self.has_cost, self.is_summed = (
            steps,
            wiring.has_cost,
            given["combine"] == "sum",
        )
        if is_continuous := self.has_cost and not wiring.ports.dt:
            self.steps = TICKS if duration else None
        else:
            posing.refuse_unused(**options)
        if duration is None and given["until"] is None:
            _require_time_invariant(wiring, discount)
        self.quadratics = weighted = None
        if (
            self.has_cost
            and given["until"] is None
            and _goes_by_lyapunov(wiring, self.steps, cases, noise, given["backend"])
        ):
            weighted = partial(
                Quadratics, wiring, cases.x0, discount=discount, noise=noise or Noise()
            )
            self.quadratics = weighted(weights)
        elif is_continuous:
            wiring = posing.integrated(wiring, cases, duration, noise, **options)
        self.integrator = wiring.integrator
        self.objective = self.calm = Objective(wiring, cases, weights, discount)
        self.averages, samples = None, 1
        if noise and not noise.is_quiet and not self.quadratics:
            self.objective, samples = expected(self.calm, noise)
            if noise.persists and not self.steps:
                asks_more = not self.is_summed or bool(
                    given["requirements"] or given["constraints"]
                )
                _require_plain_average(discount, asks_more)
                self.averages = Averages(self.objective)
        self.shares = Shares(self.objective, weighted, samples)

    def evaluate(self, theta: np.ndarray, order: int) -> tuple[Any, ...]:
        """The value, and so many derivatives."""
        if not self.integrator:
            return self._evaluated(theta, order)
        found = self.integrator.accurate(lambda: self._evaluated(theta, order), theta)
        self.integrator.require_derivatives(self._evaluated, theta, found)
        return found

    def _evaluated(self, theta: np.ndarray, order: int) -> tuple[Any, ...]:
        objective, quadratics, steps = self.summing(theta)
        if quadratics:
            return quadratics.evaluate(theta, order)
        if order and objective.size:
            results = (objective.gradient if order == 1 else objective.hessian)(theta, steps)
            return self._checked(results, theta, steps)
        value = objective.rollouts(theta, steps).value if steps else math.inf
        return value, *[np.zeros(0), np.zeros((0, 0))][:order]

    def product(self, theta: np.ndarray, direction: np.ndarray) -> np.ndarray:
        """The Hessian times a direction."""

        def with_lower_orders() -> tuple[Any, ...]:
            objective, quadratics, steps = self.summing(theta)
            if not quadratics:
                return self._checked(objective.product(theta, steps, direction), theta, steps)
            is_finite = math.isfinite(quadratics.evaluate(theta, 0)[0])
            return (quadratics.product(theta, direction) if is_finite else np.nan * theta,)

        if not self.integrator:
            return with_lower_orders()[-1]
        found = self.integrator.accurate(with_lower_orders, theta)
        self.integrator.require_derivatives(self._evaluated, theta, found, direction)
        return found[-1]

    def summing(self, theta: np.ndarray) -> tuple[Objective, Quadratics | None, int]:
        """The weighted sum that the cost is near θ, and its steps: 0 if it is infinite."""
        if not self.has_cost:
            raise ValueError(
                "The problem has no cost. To judge its requirements, use validate(problem)."
            )
        if self.averages:
            return self.averages.over(steps := self.averages.steps(theta)), None, steps
        steps = 0 if self.quadratics else self.steps_at(theta)
        if self.is_summed:
            return self.objective, self.quadratics, steps
        return *self.shares.worst(theta, steps), steps

    def steps_at(self, theta: np.ndarray) -> int:
        """Of the duration, or else enough for rollouts to settle: 0 if they never do."""
        if self.steps:
            return self.steps
        outcome = settle(self.objective, theta)
        if outcome.ending.is_costly:
            raise ValueError(f"{outcome.reason(self.objective.wiring.names)}.")
        return outcome.steps if outcome.ending is Ending.SETTLED else 0

    def slopes(self, theta: np.ndarray, steps: int) -> tuple[Any, ...]:
        """The value and gradient of the sum or, for the worst case, of each run. They are not checked."""
        if not self.is_summed:
            return self.shares.at(theta, steps)
        if self.quadratics:
            return self.quadratics.evaluate(theta, 1)
        return self.objective.gradient(theta, steps)

    def _checked(self, results: tuple[Any, ...], theta: np.ndarray, steps: int) -> tuple[Any, ...]:
        if not steps or results[0] == math.inf:
            return math.inf, *(np.full_like(derivative, np.nan) for derivative in results[1:])
        for order in range(1, len(results)):
            if not inputs.all_finite(results[order]):
                require_defined(self.objective, theta, steps, order)
        return results


def _goes_by_lyapunov(
    wiring: Wiring, steps: int | None, cases: Cases, noise: Noise | None, backend: str
) -> bool:
    """Rollouts serve a linear-quadratic problem only if asked for, or if a long delay makes them quicker."""
    why_not = obstacle(wiring, steps, cases.is_driven)
    if noise and (
        noise.samples or noise.memory is not None or noise.method in ("samples", "sigma-points")
    ):
        why_not = why_not or "its noise needs rollouts"
    if why_not and noise and not noise.is_quiet and not wiring.ports.dt:
        raise ValueError(
            f"plants[0] is continuous (dt=0), so Noise needs a linear-quadratic problem, but "
            f"{why_not}. Use plants[0].sampled(dt) with the controller's dt."
        )
    if why_not or noise:
        return not why_not
    return backend == "auto" and all(
        not wiring.ports.dt or model.state_count <= max(150, 3 * model.core.nx)
        for model in wiring.models
    )


def _require_plain_average(discount: float, asks_more: bool) -> None:
    if discount < 1:
        raise ValueError(
            "With process or measurement noise the cost is an average, so leave `discount` out."
        )
    if asks_more:
        raise ValueError(
            "An average under noise goes with requirements, constraints or combine='worst' only if the "
            "problem is linear-quadratic. Give a `duration`."
        )


def _require_time_invariant(wiring: Wiring, discount: float) -> None:
    if wiring.has_terminal:
        raise ValueError(
            "A terminal cost needs an end. Give a `duration`, or leave `terminal` out."
        )
    if wiring.law.time_indexed:
        raise ValueError("The policy depends on time, so the problem needs a `duration`.")
    if wiring.time_varying and discount == 1:
        raise ValueError(
            f"{wiring.time_varying[0]} depends on time, so there is no telling when it has settled. "
            "Give a `duration` or a `discount`."
        )
