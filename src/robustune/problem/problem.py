"""`Problem`: what is to be tuned, on which plants, from where and for how long."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from robustune.costs.cost import Cost
from robustune.describing import inputs
from robustune.describing.inputs import counted
from robustune.plants import Plant
from robustune.policies import Policy
from robustune.problem import arguments, routes
from robustune.problem.blame import require_defined
from robustune.problem.continuous import posing
from robustune.problem.continuous.integrator import TICKS
from robustune.problem.expectation import Averages, expected
from robustune.problem.judging.demands import demands, listed
from robustune.problem.judging.judge import Judge
from robustune.problem.noise import Noise
from robustune.problem.objective import Objective
from robustune.problem.quadratic import Quadratics
from robustune.problem.scenario import Cases, Scenario, starts_of
from robustune.problem.settling import Ending, loops_at, settle
from robustune.problem.wiring import Wiring
from robustune.problem.worst import Shares
from robustune.requirements import Requirement
from robustune.requirements.constraints import Constraint
from robustune.requirements.requirement import chosen

CostLike = Cost | Callable[[Any], Any]


class Evaluation(NamedTuple):
    """The derivatives are None above the order asked for, and NaN if the value is infinite."""

    value: float
    gradient: np.ndarray | None = None
    hessian: np.ndarray | None = None


class Problem:
    """Every plant, run through every scenario under one policy, and what is asked of them.

    Args:
        plants: With one `dt`. Their states may differ.
        policy: The structure to tune, holding the parameters to begin from.
        cost: Of a step, or of a second if `dt=0`: one for all plants, or a list with one for each.
        starts: Nominal states, one in each row.
        scenarios: In place of `starts`, with references and disturbances.
        duration: In seconds. None means for ever.
        terminal: A cost on the last state, given as `cost` is.
        requirements: From `robustune.requirements`. With these, the cost may be left out.
        constraints: From `robustune.constraints`.
        combine: Whether the cost is the "sum" of the weighted runs, or the "worst" of them.
        weights: Shape `(plants,)` or `(plants, starts)`. All are 1 by default.
        discount: Step k counts `discount**k` times. In continuous time it is per second.
        noise: The cost is then the expected one, and needs no starts. For ever, with process or
            measurement noise, it is the average of a step.
        backend: "native", "xla", or "auto" for native where it can.
        client: A `distributed.Client`, whose workers then share the plants and scenarios.
        until: In continuous time, what ends a run early: a guard `until(s)` that falls through zero,
            or "best" for the time at which the run's total is least.
        accuracy: Of a continuous cost and its derivatives, relative. It is 1e-6 by default.
        stiff: Whether to integrate by implicit steps. By default, only if explicit ones fail.

    Arrays are copied and functions are traced now, so later changes to them have no effect.
    """

    def __init__(
        self,
        *,
        plants: Plant | Iterable[Plant],
        policy: Policy,
        cost: CostLike | Iterable[CostLike] | None = None,
        starts: ArrayLike | None = None,
        scenarios: Scenario | Iterable[Scenario] | None = None,
        duration: float | None = None,
        terminal: CostLike | Iterable[CostLike] | None = None,
        requirements: Requirement | Iterable[Requirement] | None = None,
        constraints: Constraint | Iterable[Constraint] | None = None,
        combine: str = "sum",
        weights: ArrayLike | None = None,
        discount: float = 1,
        noise: Noise | None = None,
        backend: str = "auto",
        client: Any = None,
        until: Callable[[Any], Any] | str | None = None,
        accuracy: float | None = None,
        stiff: bool | None = None,
    ) -> None:
        self._plants = tuple(plants) if isinstance(plants, Iterable) else (plants,)
        named = arguments.plants(self._plants)
        asked, limits = listed(requirements, "requirements"), listed(constraints, "constraints")
        self.requirements, self.constraints = tuple(asked.values()), tuple(limits.values())
        self.combine, discount = arguments.combine(combine), arguments.discount(discount)
        costs, terminals = arguments.costs(cost, terminal, limits, self._plants, bool(asked))
        self.has_cost = bool(costs or terminals)
        delays = np.zeros(len(named))
        if not self.has_cost:
            named, delays = arguments.without_delays(named)
        runs = arguments.runs(starts, scenarios, noise, self.has_cost)
        rows: Any = starts_of(runs) if starts is None else arguments.starts(starts)
        weights = arguments.weights(weights, len(named), len(runs) or len(rows))
        size = None if rows is None else rows.shape[1]
        wiring = Wiring(named, policy, size, backend, costs, terminals, discount < 1, noise, True)
        wiring.cluster = arguments.cluster(client)
        self.duration = (
            None if duration is None else inputs.number(duration, "duration", positive=True)
        )
        self._steps = (
            inputs.steps(duration, wiring.ports.dt) if duration and wiring.ports.dt else None
        )
        if self._steps:
            wiring.require_steps(self._steps)
        cases = wiring.cases(runs, rows, self._steps) if runs else Cases(rows)
        wiring.require_startable(
            np.ones(1) if noise and noise.start is not None else rows, "starts"
        )
        options = {"until": until, "accuracy": accuracy, "stiff": stiff}
        if self.has_cost and not wiring.ports.dt:
            self._steps = TICKS if duration else None
        else:
            posing.refuse_unused(**options)
        if duration is None and until is None:
            routes.require_time_invariant(wiring, bool(terminals), discount)
        self._quadratics = weighted = None
        if (
            self.has_cost
            and until is None
            and routes.goes_by_lyapunov(wiring, self._steps, cases, noise, backend)
        ):
            weighted = partial(Quadratics, wiring, rows, discount=discount, noise=noise or Noise())
            self._quadratics = weighted(weights)
        elif self.has_cost and not wiring.ports.dt:
            wiring = posing.integrated(wiring, cases, self.duration, noise, **options)
        self._integrator = wiring.integrator
        self._objective = self._calm = Objective(wiring, cases, weights, discount)
        self._averages, samples = None, 1
        if noise and not noise.is_quiet and not self._quadratics:
            self._objective, samples = expected(self._calm, noise)
            if noise.persists and not self._steps:
                routes.require_plain_average(discount, combine == "worst" or bool(asked or limits))
                self._averages = Averages(self._objective)
        self._parameters, self._shares = (
            wiring.parameters,
            Shares(self._objective, weighted, samples),
        )
        self.scenarios = tuple(runs.values())
        asked |= {name: limit for name, limit in limits.items() if limit.penalty is None}
        self._demands = demands(asked, self._plants, self.scenarios or range(cases.total))
        self._delays = delays
        self._given = {
            "plants": self._plants,
            "policy": policy,
            "cost": cost,
            **({"scenarios": self.scenarios} if runs else {"starts": rows}),
            "duration": self.duration,
            "terminal": terminal,
            "requirements": self.requirements,
            "constraints": self.constraints,
            "combine": combine,
            "weights": None if (weights == 1).all() else weights,
            "discount": discount,
            "noise": noise,
            "backend": backend,
            "client": wiring.cluster,
            **options,
        }
        if self._demands:
            wiring.require_no_events("A requirement, or a constraint with no penalty,")
            _ = self._judge  # which checks them

    @cached_property
    def _judge(self) -> Judge:
        labels = arguments.labels(self._plants)
        return Judge(self._calm, self._demands, self.duration, self._delays, labels)

    def but(self, **changes: Any) -> Problem:
        """A new problem with some arguments changed, such as `policy=result.policy`."""
        replaces = "starts" in changes or "scenarios" in changes
        kept = {
            k: x for k, x in self._given.items() if not (replaces and k in ("starts", "scenarios"))
        }
        return Problem(**(kept | changes))

    @property
    def plants(self) -> tuple[Plant, ...]:
        return self._plants

    @property
    def policy(self) -> Policy:
        return self._parameters.policy

    @property
    def steps(self) -> int | None:
        """The duration in steps; None for the infinite horizon. A continuous cost counts 1,024."""
        return self._steps

    @property
    def theta(self) -> np.ndarray:
        """The free parameters as one vector, in the order of `jax.flatten_util.ravel_pytree`."""
        return self._parameters.theta.copy()

    @property
    def backend(self) -> str:
        """The executor in use: "native", or "xla" if any plant runs there."""
        if self._integrator or (not self._quadratics and self._objective.wiring.ports.dt):
            self._objective.rollouts(self._parameters.theta, 0)
        native = all(batch.executors[0] == "native" for batch in self._objective.wiring.batches)
        return "native" if native else "xla"

    @property
    def backend_reason(self) -> str | None:
        """Why "auto" fell back to XLA, if it did."""
        reasons = (batch.fallback_reason for batch in self._objective.wiring.batches)
        return next(filter(None, reasons), None) if self.backend == "xla" else None

    def policy_at(self, theta: ArrayLike) -> Policy:
        """The policy with these free parameters, bound to the problem's `dt`, outputs and inputs."""
        return self._parameters.policy_at(
            self._vector(theta, "theta"), self._objective.wiring.ports
        )

    def evaluate(self, theta: ArrayLike | None = None, order: int = 1) -> Evaluation:
        """The cost at `theta`, with its exact gradient (order 1) and Hessian (order 2).

        The value is infinite if a trajectory diverges. Over the infinite horizon it is also
        infinite if a loop never settles or, with no discount, is not stable.
        """
        if order not in (0, 1, 2):
            raise ValueError(
                f"order is {order!r}; it must be 0 (value), 1 (gradient) or 2 (Hessian)."
            )
        theta = self._vector(theta, "theta")
        if not (integrator := self._integrator):
            return self._evaluated(theta, order)
        found = integrator.accurate(lambda: self._evaluated(theta, order)[: order + 1], theta)
        integrator.require_derivatives(self._evaluated, theta, found)
        return Evaluation(*found)

    def _evaluated(self, theta: np.ndarray, order: int) -> Any:
        objective, quadratics, steps = self._summing(theta)
        if quadratics:
            return Evaluation(*quadratics.evaluate(theta, order))
        if order and objective.size:
            results = (objective.gradient if order == 1 else objective.hessian)(theta, steps)
            return Evaluation(*self._checked(results, theta, steps))
        value = objective.rollouts(theta, steps).value if steps else math.inf
        return Evaluation(value, *[np.zeros(0), np.zeros((0, 0))][:order])

    def hessian_product(self, direction: ArrayLike, theta: ArrayLike | None = None) -> np.ndarray:
        """The Hessian at `theta` times a vector, for the price of two or three gradients."""
        theta, direction = self._vector(theta, "theta"), self._vector(direction, "direction")
        if not len(theta):
            return direction

        def product() -> tuple[Any, ...]:
            objective, quadratics, steps = self._summing(theta)
            if quadratics:
                return (quadratics.evaluate(theta, 2)[2] @ direction,)
            return self._checked(objective.product(theta, steps, direction), theta, steps)

        if not self._integrator:
            return product()[-1]
        found = self._integrator.accurate(product, theta)
        self._integrator.require_derivatives(self._evaluated, theta, found, direction)
        return found[-1]

    def final_times(self, theta: ArrayLike | None = None) -> np.ndarray:
        """When `until` ends each run, by plant and start. One that it does not end has the duration."""
        if not self._integrator or not self._integrator.until:
            raise ValueError("The problem has no `until`, so every run lasts for the duration.")
        return self._integrator.endings(self._objective, self._vector(theta, "theta"))

    def _summing(self, theta: np.ndarray) -> tuple[Objective, Quadratics | None, int]:
        """The weighted sum that the cost is near θ, and its steps: 0 if it is infinite."""
        if not self.has_cost:
            raise ValueError(
                "The problem has no cost. To judge its requirements, use validate(problem)."
            )
        if self._averages:
            return self._averages.over(steps := self._averages.steps(theta)), None, steps
        steps = self._steps or (0 if self._quadratics else self._steps_to_settle(theta))
        if self.combine == "sum":
            return self._objective, self._quadratics, steps
        return *self._shares.worst(theta, steps), steps

    def _plant_costs(self, theta: np.ndarray) -> np.ndarray:
        """Each plant's weighted share of the sum, or its worst weighted run."""
        if self._integrator:
            return self._integrator.accurate(lambda: (self._shares_of(theta),), theta)[0]
        return self._shares_of(theta)

    def _shares_of(self, theta: np.ndarray) -> np.ndarray:
        objective, steps = self._objective, self._steps
        if self._quadratics:
            runs = (
                self._shares.at(theta, 0)[0]
                if self.combine == "worst"
                else self._quadratics.each(theta)[0][:, None]
            )
        else:
            if self._averages:
                objective, _, steps = self._summing(theta)
                if not steps:
                    slowest = loops_at(objective, theta, 4096).radii.argmax()
                    return self._without_settling(theta, int(slowest))
            if steps is None and (outcome := settle(objective, theta)).ending is Ending.SETTLED:
                steps = outcome.steps
            if steps is None:
                return self._without_settling(theta, outcome.plant)
            runs = objective.rollouts(theta, steps).costs
            runs = np.where(np.isfinite(runs), objective.weights * np.nan_to_num(runs), np.inf)
            runs = self._shares.pooled(runs)
        return runs.max(axis=1) if self.combine == "worst" else runs.sum(axis=1)

    def _without_settling(self, theta: np.ndarray, culprit: int) -> np.ndarray:
        """Infinite for each plant that never settles, and the others' own."""
        objective, costs = self._calm, np.full(len(self._plants), np.inf)
        kept = np.arange(len(costs)) != culprit
        if objective.discount == 1:
            kept &= loops_at(objective, theta, 4096).stable
        if objective.weights[kept].any():
            rows = np.flatnonzero(kept)
            cost, penalties = self._given["cost"], [x for x in self.constraints if x.penalty]
            masks = [chosen(x.plants, self._plants, "plants", "plant")[rows] for x in penalties]
            others = self.but(
                plants=[self._plants[i] for i in rows],
                cost=[cost[i] for i in rows] if isinstance(cost, list | tuple) else cost,
                weights=objective.weights[rows],
                requirements=None,
                constraints=[
                    x._on(np.flatnonzero(on))
                    for x, on in zip(penalties, masks, strict=True)
                    if on.any()
                ],
            )
            costs[rows] = others._plant_costs(theta)
        return costs

    def _vector(self, values: Any, name: str) -> np.ndarray:
        inputs.require_64_bits()
        own = self._parameters.theta
        if values is None:
            return own
        plain = type(values) is np.ndarray and values.dtype == float and values.shape == own.shape
        if plain and inputs.all_finite(values):
            return values
        given = np.atleast_1d(inputs.array(values, name))
        if given.shape != own.shape:
            raise ValueError(
                f"{name} has shape {given.shape}, but the policy has {counted(len(own), 'free parameter')}, "
                f"so it needs shape {own.shape}, as problem.theta has. Try np.ravel."
            )
        return given

    def _steps_to_settle(self, theta: np.ndarray) -> int:
        """0 if the total is infinite."""
        outcome = settle(self._objective, theta)
        if outcome.ending.is_costly:
            raise ValueError(f"{outcome.reason(self._objective.wiring.names)}.")
        return outcome.steps if outcome.ending is Ending.SETTLED else 0

    def _checked(self, results: tuple[Any, ...], theta: np.ndarray, steps: int) -> tuple[Any, ...]:
        if not steps or results[0] == math.inf:
            return math.inf, *(np.full_like(derivative, np.nan) for derivative in results[1:])
        for order in range(1, len(results)):
            if not inputs.all_finite(results[order]):
                require_defined(self._objective, theta, steps, order)
        return results

    def __repr__(self) -> str:
        objective = self._calm
        parts = [
            counted(len(self._plants), "plant"),
            counted(len(objective.starts), "scenario" if self.scenarios else "start"),
            counted(self._steps, "step")
            if self._steps and not self._integrator
            else f"{self.duration:g} s"
            if self.duration
            else "infinite horizon",
            *[counted(len(self.requirements), "requirement")] * bool(self.requirements),
            *[counted(len(self.constraints), "constraint")] * bool(self.constraints),
            counted(objective.size, "free parameter"),
            *(
                f"on XLA: {b.fallback_reason}"
                for b in objective.wiring.batches
                if b.fallback_reason
            ),
        ]
        return f"Problem({', '.join(parts)})"
