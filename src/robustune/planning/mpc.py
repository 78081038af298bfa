"""`MPC`: plan over several models on every step, and apply the first input (§15)."""

from __future__ import annotations

import copy
import math
import warnings
from collections.abc import Iterable
from typing import Any, Self

import jax
import numpy as np
from numpy.typing import ArrayLike

from robustune.describing import inputs
from robustune.describing.inputs import counted
from robustune.planning import preparing
from robustune.planning.decision import Decision, MPCWarning
from robustune.planning.fleet import Fleet, input_limits, within_reach
from robustune.planning.horizon import Horizon
from robustune.planning.receding import Receding
from robustune.planning.remembering import Remembering, without_rate_limit
from robustune.planning.watch import Watch
from robustune.plants import Plant
from robustune.policies.policy import Ports
from robustune.problem import arguments
from robustune.problem.judging.demands import listed
from robustune.problem.noise import Noise
from robustune.problem.open_loop import Idle
from robustune.problem.scenario import nominal_state
from robustune.problem.wiring import Wiring, require_sampled
from robustune.requirements.constraints import Path


class MPC:
    """A model predictive controller. Unlike a policy it has a state, which `step` advances.

    Args:
        plants: The models, with one `dt`. Their states may differ, and each keeps its own estimate.
        cost: Of a step: one for all models, or a list with one for each.
        horizon: How far to look ahead. All times are in seconds.
        terminal: "lqr", "learned" from earlier solves, None, or a cost on the last state.
        limits: `(low, high)` on the input. They always hold.
        constraints: From `robustune.constraints`.
        weights: One for each model. They are scaled to add up to 1.
        shared: For how long the plan gives all models the same input. By default, throughout.
        free: For how long the inputs are free. A gain on the output follows, and is tuned too.
        gain: That gain's first value.
        adapt: The time over which prediction errors set the weights; True for the horizon.
        floor: The least weight that adapting leaves to a model.
        offset_free: The time constant of a disturbance estimate; True for the horizon.
        noise: Process and measurement noise, for the estimator. By default it trusts the sensors.
        start: The nominal state that the estimates begin from; by default `at`, or zero.
        at: A nominal state near the equilibrium to hold; by default the cost's goal, or zero.
        method: "ddp" or "ilqr".
        tolerance: A step has converged when it could gain no more than this share of the cost.
        max_iterations: For each step. The input is then the best so far.
        backend: "auto", "native" or "xla".
    """

    def __init__(
        self,
        plants: Plant | Iterable[Plant],
        cost: Any,
        *,
        horizon: float,
        terminal: Any = "lqr",
        limits: tuple[ArrayLike | None, ArrayLike | None] | None = None,
        constraints: Any = None,
        weights: ArrayLike | None = None,
        shared: float | None = None,
        free: float | None = None,
        gain: ArrayLike | None = None,
        adapt: float | bool = False,
        floor: float | None = None,
        offset_free: float | bool = False,
        noise: Noise | None = None,
        start: ArrayLike | None = None,
        at: ArrayLike | None = None,
        method: str = "ddp",
        tolerance: float = 1e-10,
        max_iterations: int = 100,
        backend: str = "auto",
    ) -> None:
        self.plants = plants = tuple(plants) if isinstance(plants, Iterable) else (plants,)
        bare, most_change = without_rate_limit(plants)
        require_sampled(named := arguments.plants(bare))
        valued = isinstance(terminal, str)
        if valued and terminal not in ("lqr", "learned"):
            raise ValueError(
                f"terminal is {terminal!r}; it must be 'lqr', 'learned', None or a cost."
            )
        if method not in ("ddp", "ilqr"):
            raise ValueError(f"method is {method!r}, but it must be 'ddp' or 'ilqr'.")
        if cost is None:
            raise TypeError("cost is None, but MPC needs one, such as costs.Quadratic(Q, R).")
        rules = listed(constraints, "constraints")
        if any(rule.scenarios is not None for rule in rules.values()):
            raise ValueError("MPC has no scenarios, so a constraint cannot choose among them.")
        costs, terminals = arguments.costs(cost, None if valued else terminal, rules, plants, False)
        at = None if at is None else nominal_state(at, "at")
        start = at if start is None else nominal_state(start, "start")
        if at is not None and start is not None and at.size != start.size:
            raise ValueError(f"at has {counted(at.size, 'number')}, but start has {start.size}.")
        size = None if start is None else start.size
        hard = {name: rule for name, rule in rules.items() if rule.penalty is None}
        if most_change is not None:
            hard["the rate limit"] = Path(
                lambda s: s.u - s.memory, low=-most_change, high=most_change
            )
        wiring = Wiring(named, Remembering(()), size, backend, costs, terminals)
        read, watch = preparing.read_by_costs(wiring), Watch(wiring, hard)
        if "memory" not in read and not watch.reads("memory"):  # then it has fewer states
            watch = Watch(Wiring(named, Idle(()), size, backend, costs, terminals), hard)
        self._watch, fleet, wiring = watch, watch.fleet, watch.fleet.wiring
        wiring.require_startable(0 if start is None else start, "start")
        self.ports: Ports = wiring.ports

        span = _horizon(wiring, horizon, free, shared, limits)
        fleet.require_room(
            span.parameters, span.branches * span.nu, span.steps, "Use fewer models."
        )
        prior = arguments.weights(weights, len(plants), 1)[fleet.order, 0]
        fading = _fading(adapt, "adapt", span, self.dt)
        retained = _fading(offset_free, "offset_free", span, self.dt)
        self._budget = inputs.count(max_iterations, "max_iterations", 1)
        u_goal = getattr(cost, "u_goal", None)
        u_goal = inputs.vector(0 if u_goal is None else u_goal, "u_goal", span.nu, "input")
        sizes = {model.core.start_size for model in wiring.models}
        if at is None and wiring.goal is not None and sizes == {wiring.goal.size}:
            at = wiring.goal
        aim = preparing.Aim(span.steps, at, u_goal, None if retained is None else u_goal)
        self._program = Receding(
            horizon=span,
            leaves=fleet.leaves,
            branches=np.eye(span.models, span.branches),
            prior=prior / prior.sum(),
            noise=preparing.covariances(wiring, noise),
            bounds=span.bounds(),
            ranges=watch.ranges(plants, [None], span.steps, from_start=False),
            tolerance=inputs.number(tolerance, "tolerance", positive=True),
            fading=fading,
            floor=_floor(floor, len(plants), fading is not None),
            drifting=None if retained is None else 1 - retained,
            idle_input=aim.seen_input,
            most_change=most_change,
            exact=method == "ddp",
            valued=valued,
            learns=valued and terminal == "learned",
            follows="r" in read or watch.reads("r"),
            moving=bool(wiring.time_varying) or "t" in read or retained is not None,
            first=preparing.first_memory(  # last, since it compiles
                watch,
                span,
                start,
                aim if valued or retained is not None or span.parameters else None,
                _gain(gain, span),
                lqr=valued and terminal == "lqr",
                rests=most_change is not None,
            ),
        )
        self._no_reference = np.zeros((span.steps + 1, span.ny))
        self._first = jax.tree.leaves(self._program.first)
        args = np.zeros(span.ny), self._no_reference, self._first, self._budget, self._program
        self._run = fleet.bound(_step, *args, traits="MPC")
        self.reset()

    @property
    def dt(self) -> float:
        """The models' sample time."""
        return self.ports.dt

    def reset(self) -> None:
        """Forget the estimates, the weights, the plan and the time."""
        self._memory = self._first
        self.last: Decision | None = None  #: the report on the latest step

    def fresh(self) -> Self:
        """Another controller like this one, reset. They share their compiled code."""
        other = copy.copy(self)
        other.reset()
        return other

    def __deepcopy__(self, memo: Any) -> Self:
        return copy.copy(self)  # a step replaces the state, and changes nothing in place

    def step(
        self,
        measurement: ArrayLike,
        reference: ArrayLike | None = None,
        *,
        applied: ArrayLike | None = None,
    ) -> np.ndarray:
        """The input for this sample, always finite and within the limits.

        Args:
            measurement: The output y. Entries that are not finite are predicted instead.
            reference: r, with an entry for each output; or a row for this step and for those to
                come, the last of which is held.
            applied: The input that the plant really received after the last step, if it differed.

        `last` then tells how the step went. If it was not `ok`, an `MPCWarning` says so too.
        """
        y, memory = self._measured(measurement), self._memory
        r = self._no_reference if reference is None else self._previewed(reference)
        if applied is not None:
            memory = [inputs.vector(applied, "applied", self.ports.nu, "input"), *memory[1:]]
        self._memory, account = self._run(y, r, *memory, steps=self._budget)
        u, measured = self._memory[0], all(map(math.isfinite, y.tolist()))
        self.last = Decision(self._watch, self._program, u.copy(), account, measured)
        for trouble in self.last.troubles:
            warnings.warn(f"MPC: {trouble}.", MPCWarning, stacklevel=2)
        return u.copy()

    def _measured(self, measurement: Any) -> np.ndarray:
        inputs.require_64_bits()
        y, ny = np.asarray(measurement), self.ports.ny
        if y.dtype.kind not in "fiub":
            raise TypeError(
                f"The measurement must hold real numbers, but it is {measurement!r}. Give NaN for one "
                "that is missing."
            )
        if y.size != ny or (y.ndim > 1 and max(y.shape) != ny):
            raise ValueError(
                f"The measurement has shape {y.shape}, but the models have {counted(ny, 'output')}."
            )
        return y.reshape(ny)

    def _previewed(self, reference: Any) -> np.ndarray:
        given, (rows, ny) = inputs.array(reference, "reference"), self._no_reference.shape
        if not self._program.follows and given.any():
            raise ValueError(
                "There is a reference, but the cost does not read it. Use costs.Tracking, or a "
                "function of s.r."
            )
        if given.size == ny and max(given.shape, default=1) == ny:
            return given.reshape(1, ny)
        if not given.size or not (given.ndim == 1 == ny or given.shape[1:] == (ny,)):
            raise ValueError(
                f"reference has shape {given.shape}, but the models have {counted(ny, 'output')}, so "
                f"it needs {counted(ny, 'number')}, or shape (steps, {ny})."
            )
        return given.reshape(-1, ny).take(np.arange(rows), axis=0, mode="clip")

    def __repr__(self) -> str:
        span = self._program.horizon
        return (
            f"MPC({counted(span.models, 'model')}, {counted(span.steps, 'step')} of {self.dt:g} s)"
        )


def _step(
    fleet: Fleet, loops: Any, y: Any, r: Any, flat: Any, budget: Any, program: Receding
) -> Any:
    """With the memory as a list of arrays, which a call can replace."""
    memory = jax.tree.unflatten(jax.tree.structure(program.first), flat)
    following, account = program.step(fleet, loops, y, r, memory, budget)
    return jax.tree.leaves(following), account


def _steps(seconds: Any, dt: float, name: str, least: int, most: float) -> int:
    steps, fraction = inputs.samples(inputs.number(seconds, name), dt, name)
    if fraction or not least <= steps <= most:
        raise ValueError(
            f"{name} is {float(seconds):g} s, which is {steps + fraction:.10g} steps of {dt:g} s. It "
            f"must be a whole number of steps, from {least} up"
            f"{f' to the horizon, {most}' * (most < math.inf)}. Times are in seconds."
        )
    return steps


def _horizon(wiring: Wiring, horizon: Any, free: Any, shared: Any, limits: Any) -> Horizon:
    dt, ny, nu = wiring.ports
    steps = _steps(horizon, dt, "horizon", 1, math.inf)
    limits = input_limits(limits, nu)
    return Horizon(
        within_reach(wiring, limits) or limits,
        steps,
        steps if free is None else _steps(free, dt, "free", 0, steps),
        steps if shared is None else _steps(shared, dt, "shared", 1, steps),
        len(wiring.names),
        nu,
        ny,
    )


def _fading(time: Any, name: str, span: Horizon, dt: float) -> float | None:
    """What one step leaves of a memory with this time constant."""
    if time is None or isinstance(time, bool | np.bool_):
        return math.exp(-1 / span.steps) if time else None
    return math.exp(-dt / inputs.number(time, name, positive=True))


def _floor(floor: Any, models: int, adapts: bool) -> float:
    if floor is None:
        return min(0.01, 0.1 / models)
    if not adapts:
        raise ValueError("floor limits how far the weights adapt, so it needs `adapt`.")
    if (least := inputs.number(floor, "floor")) * models > 1:
        raise ValueError(
            f"floor is {least:g}, but {models} weights add up to 1: keep it under {1 / models:g}."
        )
    return least


def _gain(gain: Any, span: Horizon) -> np.ndarray | None:
    if gain is None:
        return None
    if not span.parameters:
        raise ValueError("gain acts after the free inputs, so it needs a `free` below the horizon.")
    K, needed = np.atleast_2d(inputs.array(gain, "gain")), (span.nu, span.ny)
    if K.shape != needed:
        raise ValueError(
            f"gain has shape {K.shape}, but u = -K y needs shape {needed}."
            f"{' Try its transpose.' * (K.shape == needed[::-1])}"
        )
    return K
