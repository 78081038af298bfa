"""`Problem`: what is to be tuned, on which plants, from where and for how long."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from robustune.costs.cost import Cost
from robustune.describing import inputs
from robustune.describing.inputs import counted
from robustune.plants import Plant
from robustune.policies import Policy
from robustune.problem import arguments
from robustune.problem.judging.demands import demands, listed
from robustune.problem.judging.judge import Judge
from robustune.problem.noise import Noise
from robustune.problem.routes import Route
from robustune.problem.scenario import Cases, Scenario, starts_of
from robustune.problem.wiring import Wiring
from robustune.requirements import Requirement
from robustune.requirements.constraints import Constraint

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
        steps = inputs.steps(duration, wiring.ports.dt) if duration and wiring.ports.dt else None
        if steps:
            wiring.require_steps(steps)
        cases = wiring.cases(runs, rows, steps) if runs else Cases(rows)
        wiring.require_startable(
            np.ones(1) if noise and noise.start is not None else rows, "starts"
        )
        self.scenarios, self._parameters = tuple(runs.values()), wiring.parameters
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
            "until": until,
            "accuracy": accuracy,
            "stiff": stiff,
        }
        self._route = Route(wiring, cases, weights, self._given, steps)
        asked |= {name: limit for name, limit in limits.items() if limit.penalty is None}
        self._demands = demands(asked, self._plants, self.scenarios or range(cases.total))
        self._delays = delays
        if self._demands:
            wiring.require_no_events("A requirement, or a constraint with no penalty,")
            _ = self._judge  # which checks them

    @cached_property
    def _judge(self) -> Judge:
        labels = arguments.labels(self._plants)
        return Judge(self._route.calm, self._demands, self.duration, self._delays, labels)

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
        """The duration in steps; None for the infinite horizon, or in continuous time."""
        return None if self._route.integrator else self._route.steps

    @property
    def theta(self) -> np.ndarray:
        """The free parameters as one vector, in the order of `jax.flatten_util.ravel_pytree`."""
        return self._parameters.theta.copy()

    @property
    def backend(self) -> str:
        """The executor in use: "native", or "xla" if any plant runs there."""
        if self._route.integrator or (
            not self._route.quadratics and self._route.objective.wiring.ports.dt
        ):
            self._route.objective.rollouts(self._parameters.theta, 0)
        native = all(
            batch.executors[0] == "native" for batch in self._route.objective.wiring.batches
        )
        return "native" if native else "xla"

    @property
    def backend_reason(self) -> str | None:
        """Why "auto" fell back to XLA, if it did."""
        reasons = (batch.fallback_reason for batch in self._route.objective.wiring.batches)
        return next(filter(None, reasons), None) if self.backend == "xla" else None

    def policy_at(self, theta: ArrayLike) -> Policy:
        """The policy with these free parameters, bound to the problem's `dt`, outputs and inputs."""
        return self._parameters.policy_at(
            self._vector(theta, "theta"), self._route.objective.wiring.ports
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
        return Evaluation(*self._route.evaluate(self._vector(theta, "theta"), order))

    def hessian_product(self, direction: ArrayLike, theta: ArrayLike | None = None) -> np.ndarray:
        """The Hessian at `theta` times a vector, for the price of two or three gradients."""
        theta, direction = self._vector(theta, "theta"), self._vector(direction, "direction")
        return self._route.product(theta, direction) if len(theta) else direction

    def final_times(self, theta: ArrayLike | None = None) -> np.ndarray:
        """When `until` ends each run, by plant and start. One that it does not end has the duration."""
        if not self._route.integrator or not self._route.integrator.until:
            raise ValueError("The problem has no `until`, so every run lasts for the duration.")
        return self._route.integrator.endings(self._route.objective, self._vector(theta, "theta"))

    def _starting_at(self, theta: np.ndarray) -> Problem:
        """A copy for `tune` to begin from θ, on the calls that are already bound."""
        other = copy.copy(self)
        other._parameters = copy.copy(self._parameters)
        other._parameters.theta = theta
        return other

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

    def __repr__(self) -> str:
        objective = self._route.calm
        parts = [
            counted(len(self._plants), "plant"),
            counted(len(objective.starts), "scenario" if self.scenarios else "start"),
            counted(self.steps, "step")
            if self.steps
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
