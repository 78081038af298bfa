"""`Problem`: what is to be tuned, on which plants, from where and for how long."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from robustune.costs.cost import Cost, as_cost
from robustune.describing import inputs
from robustune.describing.inputs import counted
from robustune.plants import Plant
from robustune.policies import Policy
from robustune.problem.blame import require_defined
from robustune.problem.noise import Noise
from robustune.problem.objective import Objective
from robustune.problem.quadratic import Quadratics, obstacle
from robustune.problem.scenario import Cases, Scenario, listed, starts_of
from robustune.problem.settling import Ending, settle
from robustune.problem.wiring import Named, Wiring, require_sampled

CostLike = Cost | Callable[[Any], Any]


class Evaluation(NamedTuple):
    """The derivatives are None above the order asked for, and NaN if the value is infinite."""

    value: float
    gradient: np.ndarray | None = None
    hessian: np.ndarray | None = None


class Problem:
    """The weighted sum of the cost of every plant, run from every start under one policy.

    Args:
        plants: With one `dt`, which may be 0 if the problem is linear-quadratic. Their states may differ.
        policy: The structure to tune, holding the parameters to begin from.
        cost: The cost of a step: one for all plants, or a list with one for each.
        starts: Nominal states, one in each row.
        duration: In seconds. None means for ever.
        terminal: A cost on the last state, given as `cost` is.
        weights: Shape `(plants,)` or `(plants, starts)`. All are 1 by default.
        discount: Step k counts `discount**k` times. In continuous time it is per second.
        noise: With process or measurement noise the cost is the average, and needs no starts.
        backend: "native", "xla", or "auto" for native where it can.

    Arrays are copied and functions are traced now, so later changes to them have no effect.
    """

    def __init__(
        self,
        *,
        plants: Plant | Iterable[Plant],
        policy: Policy,
        cost: CostLike | Iterable[CostLike],
        starts: ArrayLike | None = None,
        scenarios: Scenario | Iterable[Scenario] | None = None,
        duration: float | None = None,
        terminal: CostLike | Iterable[CostLike] | None = None,
        weights: ArrayLike | None = None,
        discount: float = 1,
        noise: Noise | None = None,
        backend: str = "auto",
    ) -> None:
        self._plants = tuple(plants) if isinstance(plants, Iterable) else (plants,)
        named: dict[str, Any] = {f"plants[{i}]": plant for i, plant in enumerate(self._plants)}
        if not named:
            raise ValueError("plants is empty. Give a list with at least one Plant.")
        if duration is not None:
            require_sampled(named)
        if not isinstance(noise, Noise | None):
            raise TypeError(
                f"noise is a {type(noise).__name__}, but it must be Noise(process=..., ...)."
            )
        excited = noise and (noise.persists or noise.start is not None)
        runs = _runs(starts, scenarios, bool(excited))
        rows: Any = starts_of(runs) if starts is None else _starts(starts)
        weights = _weights(weights, len(named), len(runs) or len(rows))
        discount = inputs.number(discount, "discount", positive=True)
        if discount > 1:
            raise ValueError(
                f"discount is {discount:g}, but it must be at most 1, which means none."
            )
        costs = _one_each(cost, "cost", len(named))
        terminals = None if terminal is None else _one_each(terminal, "terminal", len(named))
        wiring = Wiring(
            named,
            policy,
            None if rows is None else rows.shape[1],
            backend,
            costs,
            terminals,
            discount < 1,
        )
        self._steps = None if duration is None else inputs.steps(duration, wiring.ports.dt)
        if self._steps is None:
            _require_time_invariant(wiring, terminal is not None, discount)
        else:
            wiring.require_steps(self._steps)
        cases = wiring.cases(runs, rows, self._steps) if runs else Cases(rows)
        wiring.require_startable(
            np.ones(1) if noise and noise.start is not None else rows, "starts"
        )
        self._quadratics = None
        if _goes_by_lyapunov(wiring, self._steps, cases, noise, backend):
            self._quadratics = Quadratics(wiring, rows, weights, discount, noise or Noise())
        self._objective = Objective(wiring, cases, weights, discount)
        self._parameters = wiring.parameters

    @property
    def plants(self) -> tuple[Plant, ...]:
        return self._plants

    @property
    def policy(self) -> Policy:
        return self._parameters.policy

    @property
    def steps(self) -> int | None:
        """The duration in steps; None for the infinite horizon."""
        return self._steps

    @property
    def theta(self) -> np.ndarray:
        """The free parameters as one vector, in the order of `jax.flatten_util.ravel_pytree`."""
        return self._parameters.theta.copy()

    @property
    def backend(self) -> str:
        """The executor in use: "native", or "xla" if any plant runs there."""
        if not self._quadratics:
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
        objective, theta = self._objective, self._vector(theta, "theta")
        if self._quadratics:
            return Evaluation(*self._quadratics.evaluate(theta, order))
        steps = self._steps or self._steps_to_settle(theta)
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
        if self._quadratics:
            return self._quadratics.evaluate(theta, 2)[2] @ direction
        steps = self._steps or self._steps_to_settle(theta)
        return self._checked(self._objective.product(theta, steps, direction), theta, steps)[2]

    def _vector(self, values: Any, name: str) -> np.ndarray:
        inputs.require_64_bits()
        own = self._parameters.theta
        if values is None:
            return own
        plain = type(values) is np.ndarray and values.dtype == float and values.shape == own.shape
        if plain and _all_finite(values):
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
            if not _all_finite(results[order]):
                require_defined(self._objective, theta, steps, order)
        return results

    def __repr__(self) -> str:
        objective = self._objective
        parts = [
            counted(len(self._plants), "plant"),
            counted(len(objective.starts), "start"),
            counted(self._steps, "step") if self._steps else "infinite horizon",
            counted(objective.size, "free parameter"),
            *(
                f"on XLA: {b.fallback_reason}"
                for b in objective.wiring.batches
                if b.fallback_reason
            ),
        ]
        return f"Problem({', '.join(parts)})"


def _all_finite(values: np.ndarray) -> bool:
    quick = values.size < 64 and math.isfinite(
        sum(values.ravel().tolist())
    )  # a tenth of NumPy's time
    return quick or bool(np.isfinite(values).all())


def _goes_by_lyapunov(
    wiring: Wiring, steps: int | None, cases: Cases, noise: Noise | None, backend: str
) -> bool:
    """Rollouts serve a linear-quadratic problem only if asked for, or if a long delay makes them quicker."""
    why_not = obstacle(wiring, steps, cases.is_driven)
    if why_not and not wiring.ports.dt:
        raise ValueError(
            f"plants[0] is continuous (dt=0), which only a linear-quadratic problem allows, but "
            f"{why_not}. Use plants[0].sampled(dt) with the controller's dt."
        )
    if why_not and noise:
        raise ValueError(
            f"Noise needs a linear-quadratic problem over the infinite horizon, but {why_not}."
        )
    if why_not or noise or not wiring.ports.dt:
        return not why_not
    return backend == "auto" and all(
        model.state_count <= max(150, 3 * model.core.nx) for model in wiring.models
    )


def _runs(starts: Any, scenarios: Any, has_noise: bool) -> dict[str, Scenario]:
    if starts is not None and scenarios is not None:
        raise ValueError("Give starts or scenarios, not both. A Scenario can have a start.")
    if starts is None and scenarios is None and not has_noise:
        raise ValueError(
            "Give starts, as in starts=[[1, 0]], or scenarios, as in [Scenario(reference=1)]."
        )
    return {} if starts is not None else listed(Scenario() if scenarios is None else scenarios)


def _starts(starts: Any) -> np.ndarray:
    rows = inputs.array([] if starts is None else starts, "starts")
    if not rows.size:
        raise ValueError("starts is empty. Give at least one state, as in starts=[[1, 0]].")
    if rows.ndim != 2:
        raise ValueError(
            f"starts has shape {rows.shape}, but it needs a row for each start. For a single start "
            "x0, write starts=[x0]."
        )
    return rows


def _weights(weights: Any, plants: int, starts: int) -> np.ndarray:
    given = np.ones(plants) if weights is None else inputs.array(weights, "weights")
    if given.shape not in ((plants,), (plants, starts)):
        raise ValueError(
            f"weights has shape {given.shape}, but with {counted(plants, 'plant')} and "
            f"{counted(starts, 'start')} it needs shape {(plants,)} or {(plants, starts)}."
        )
    if (given < 0).any() or not given.any():
        raise ValueError("weights must not be negative, and at least one must be above 0.")
    return np.broadcast_to(given.reshape(plants, -1), (plants, starts))


def _one_each(cost: Any, name: str, plants: int) -> list[Named]:
    if not isinstance(cost, list | tuple):
        return [(name, as_cost(cost, name))] * plants
    if len(cost) != plants:
        raise ValueError(
            f"{name} is a list of {len(cost)}, but a list gives one cost to each plant and there are "
            f"{plants}. To combine costs, add them with +."
        )
    return [(f"{name}[{i}]", as_cost(each, f"{name}[{i}]")) for i, each in enumerate(cost)]


def _require_time_invariant(wiring: Wiring, has_terminal: bool, discount: float) -> None:
    if has_terminal:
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
