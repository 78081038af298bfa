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
from robustune.planning import members, preparing
from robustune.planning.decision import Decision, MPCWarning
from robustune.planning.forecast import Horizon
from robustune.planning.members import Leaves, Watch
from robustune.planning.receding import Receding, Setting
from robustune.planning.remembering import Remembering, without_rate_limit
from robustune.plants import Plant
from robustune.policies.policy import Limits, Ports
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
        max_iterations: For each step. The input is then the best so far.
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
        if not (preparing.costs_read(wiring, "memory") or Watch(wiring, hard).reads("memory")):
            wiring = Wiring(named, Idle(()), size, backend, costs, terminals)  # with fewer states
        wiring.require_startable(0 if start is None else start, "start")
        self.ports: Ports = wiring.ports

        span = _horizon(wiring, horizon, free, shared, Limits.of(limits))
        prior = arguments.weights(weights, len(plants), 1)[members.plant_order(wiring), 0]
        watch = Watch(wiring, hard)
        states = members.state_total(wiring) + span.parameters
        members.require_room(states, span.branches * span.nu, span.steps, "Use fewer models.")
        self._follows = preparing.costs_read(wiring, "r") or watch.reads("r")
        varies = bool(wiring.time_varying) or preparing.costs_read(wiring, "t")
        fading = _fading(adapt, "adapt", span, self.dt)
        retained = _fading(offset_free, "offset_free", span, self.dt)
        u_goal = getattr(cost, "u_goal", None)
        self._program = Receding(
            wiring,
            watch,
            span,
            exact=method == "ddp",
            tolerance=inputs.number(tolerance, "tolerance", positive=True),
            valued=valued,
            learns=valued and terminal == "learned",
            follows=self._follows,
            most_change=most_change,
            moving=varies or retained is not None,
            fading=fading,
            floor=_floor(floor, len(plants), fading is not None),
            drifting=None if retained is None else 1 - retained,
            idle_input=inputs.vector(0 if u_goal is None else u_goal, "u_goal", span.nu, "input"),
        )
        self._budget = inputs.count(max_iterations, "max_iterations", 1)
        K, noises = _gain(gain, span), preparing.covariances(wiring, noise)
        self._ranges = watch.ranges(plants, [None], span.steps, from_start=False)
        sizes = {model.core.start_size for model in wiring.models}
        if at is None and wiring.goal is not None and sizes == {wiring.goal.size}:
            at = wiring.goal
        aims = valued or retained is not None or bool(span.parameters)
        first = preparing.first_memory(
            self._program, start, at, K, aims, valued and terminal == "lqr"
        )
        leaves = [Leaves.of(batch) for batch in wiring.batches]
        setting = Setting(first, leaves, prior / prior.sum(), noises, span.bounds(), self._ranges)
        self._no_reference = np.zeros((span.steps + 1, span.ny))
        self._first, structure = jax.tree.flatten(first)

        def program(loops: Any, y: Any, r: Any, memory: Any, *rest: Any) -> Any:
            following, account = self._program(
                loops, y, r, jax.tree.unflatten(structure, memory), *rest
            )
            return jax.tree.leaves(following), account

        args = np.zeros(span.ny), self._no_reference, self._first, self._budget, setting
        self._run = members.bound(program, args, wiring._executors)
        self.reset()

    @property
    def dt(self) -> float:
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
        self.last = Decision(self._program, self._ranges, u.copy(), account, measured)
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
        if not self._follows and given.any():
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


def _steps(seconds: Any, dt: float, name: str, least: int, most: float) -> int:
    steps, fraction = inputs.samples(inputs.number(seconds, name), dt, name)
    if fraction or not least <= steps <= most:
        raise ValueError(
            f"{name} is {float(seconds):g} s, which is {steps + fraction:.10g} steps of {dt:g} s. It "
            f"must be a whole number of steps, from {least} up"
            f"{f' to the horizon, {most}' * (most < math.inf)}. Times are in seconds."
        )
    return steps


def _horizon(
    wiring: Wiring, horizon: Any, free: Any, shared: Any, limits: Limits | None
) -> Horizon:
    dt, ny, nu = wiring.ports
    steps = _steps(horizon, dt, "horizon", 1, math.inf)
    for side in limits or ():
        inputs.vector(side, "limits", nu, "input", infinite=True)
    if limits and (np.isposinf(limits.low).any() or np.isneginf(limits.high).any()):
        raise ValueError(f"limits is {limits!r}, which leaves no finite input.")
    if reach := members.saturation(wiring):  # commanding more than any model can give has no use
        limits = Limits(*(reach if limits is None else np.clip(reach, *limits)))
    return Horizon(
        steps,
        steps if free is None else _steps(free, dt, "free", 0, steps),
        steps if shared is None else _steps(shared, dt, "shared", 1, steps),
        len(wiring.names),
        nu,
        ny,
        limits,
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
