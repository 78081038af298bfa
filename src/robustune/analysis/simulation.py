"""The response of a closed loop over time."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, Self, runtime_checkable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.flatten_util import ravel_pytree
from numpy.typing import ArrayLike

from robustune.analysis.affine import Affine
from robustune.analysis.posing import PolicyLike, one_run, wired
from robustune.compiler import require_memory
from robustune.costs.cost import Step
from robustune.describing import inputs
from robustune.plants import Plant
from robustune.policies.policy import Ports
from robustune.problem.batch import Trajectory
from robustune.problem.continuous import posing
from robustune.problem.continuous.tracing import traced
from robustune.problem.draws import Draw
from robustune.problem.noise import Noise
from robustune.problem.open_loop import Idle
from robustune.problem.recording import Recorder
from robustune.problem.scenario import Cases, Scenario
from robustune.problem.wiring import Wiring, require_sampled

_MOST_WORK = (
    6e7  # in multiply-adds, past which compiling a linear loop pays. A step costs 2,000 more
)


@runtime_checkable
class Controller(Protocol):
    """What runs one sample at a time and keeps its own state, as `MPC` does."""

    ports: Ports
    last: Any  # its report on the latest step

    def fresh(self) -> Self: ...

    def step(self, measurement: Any, reference: Any) -> np.ndarray: ...


class Occurrence(NamedTuple):
    """Of one of a plant's events."""

    t: float
    event: int  #: its place among them
    before: np.ndarray  #: the nominal state
    after: np.ndarray


@dataclass(frozen=True, eq=False)
class Simulation:
    """Time comes first. For N steps, `u` has N rows and the others N + 1."""

    t: np.ndarray
    x: np.ndarray  #: the nominal state
    y: np.ndarray
    u: np.ndarray  #: as commanded, before the plant's delay or limit
    r: np.ndarray
    decisions: tuple[Any, ...] = ()  #: an MPC's report on each step
    measured: np.ndarray | None = None  #: y with its measurement noise, if there is any
    memory: np.ndarray | None = None  #: the policy's, if it has one
    events: tuple[Occurrence, ...] = ()

    def __repr__(self) -> str:
        last = np.array2string(self.x[-1], precision=6, threshold=20)
        return f"Simulation({len(self.u)} steps to t={self.t[-1]:g}, ending at x={last})"


def simulate(
    plant: Plant,
    policy: PolicyLike | Controller,
    *,
    start: ArrayLike | None = None,
    scenario: Scenario | None = None,
    duration: float,
    noise: Noise | None = None,
    backend: str = "auto",
    until: Callable[[Any], Any] | None = None,
    steps: int | None = None,
    accuracy: float | None = None,
    stiff: bool | None = None,
) -> Simulation:
    """Run the loop for `duration` seconds, from a nominal state or through a scenario.

    An `MPC` runs as a fresh copy, which knows only what it measures. `noise` is drawn once, from its seed.

    A continuous run is reported in so many equal `steps`, 1,000 by default, which do not affect its
    accuracy. It takes `accuracy`, `stiff` and a guard `until` as a Problem does.
    """
    if isinstance(policy, Controller):
        require_sampled({"plant": plant})
    if not isinstance(noise, Noise | None):
        raise TypeError(
            f"noise is a {type(noise).__name__}, but it must be Noise(process=..., ...)."
        )
    if noise and start is None and scenario is None:
        scenario = Scenario()
    scenarios, x0 = one_run(start, scenario)
    law = Idle(()) if isinstance(policy, Controller) else policy
    wiring = wired(plant, law, x0, backend, noise=noise, events=True)
    options = {"until": until, "accuracy": accuracy, "stiff": stiff}
    if plant.dt:
        posing.refuse_unused(**options, steps=steps)
        steps = inputs.steps(duration, plant.dt)
    else:
        duration = inputs.number(duration, "duration", positive=True)
        steps = inputs.count(1000 if steps is None else steps, "steps", 1)
    cases, span = wiring.cases(scenarios, x0, steps), plant.dt or duration / steps
    is_plain = not noise and all(x is None for x in options.values())
    is_short = steps * (2000 + wiring.batches[0].state_count ** 2) < _MOST_WORK
    if is_plain and is_short and (affine := Affine.of(wiring, backend)):
        t = np.arange(steps + 1) * span if plant.dt else np.linspace(0, duration, steps + 1)
        return _simulation(t, *affine.run(cases, steps, span))
    if not plant.dt:
        return _integrated(posing.integrated(wiring, cases, duration, noise, **options), steps)
    if noise:
        wiring.require_startable(noise.start is not None, "noise.start")
        cases = cases._replace(draw=Draw.of(1, 1, noise.seed, "samples", noise.persists))
    errors = _errors(wiring, cases, steps) if noise and noise.measurement is not None else None
    if isinstance(policy, Controller):
        return _stepped(wiring, cases, policy.fresh(), steps, errors)
    wiring.require_steps(steps)
    recorder = Recorder(wiring.watching(("", _seen, False)), cases)
    x, y, *others = _signals(wiring, recorder.samples(wiring.parameters.theta, steps)[0, 0])
    measured = None if errors is None else y + errors
    return _simulation(np.arange(steps + 1) * span, x, y, *others, measured=measured)


def _seen(s: Step) -> Array:
    return jnp.concatenate([s.x, s.y, s.u, s.r, *jax.tree.leaves(s.memory)])


def _signals(wiring: Wiring, record: np.ndarray) -> list[np.ndarray]:
    """x, y, u, r and the memory, from a record that has them side by side."""
    nx, (_, ny, nu) = wiring.models[0].core.nominal_size, wiring.ports
    return np.split(record, np.cumsum([nx, ny, nu, ny]), axis=1)


def _simulation(
    t: np.ndarray, x: Any, y: Any, u: Any, r: Any, memory: Any, **others: Any
) -> Simulation:
    """From signals that all have a row for each time."""
    return Simulation(t, x, y, u[:-1], r, memory=memory if np.size(memory) else None, **others)


def _integrated(wiring: Wiring, steps: int) -> Simulation:
    assert wiring.integrator
    t, seen, events = traced(wiring.integrator, steps)
    nx = wiring.models[0].core.nominal_size
    happened = tuple(Occurrence(when, i, old[:nx], new[:nx]) for when, i, old, new in events)
    return _simulation(t, *_signals(wiring, seen), events=happened)


def _errors(wiring: Wiring, cases: Cases, steps: int) -> np.ndarray:
    """The measurement noise at each step."""

    def at(own: Trajectory, k: Array) -> Array:
        error = own.at(wiring.parameters.theta).shaken(k).measurement
        return jnp.zeros(wiring.ports.ny) if error is None else error

    require_memory(
        64.0 * steps * wiring.ports.ny, f"A record of {steps:,} steps", "Shorten the duration."
    )
    return wiring.batches[0].bind(at, (), cases, np.arange(steps + 1)[None])(steps=1)[0]


def _stepped(
    wiring: Wiring, cases: Cases, controller: Controller, steps: int, errors: Any
) -> Simulation:
    (dt, ny, nu), own, [batch] = wiring.ports, controller.ports, wiring.batches
    if not math.isclose(dt, own.dt, rel_tol=1e-9) or (ny, nu) != own[1:]:
        raise ValueError(
            f"The controller's models have dt={own.dt:g} and {own}, but the plant has dt={dt:g} and "
            f"{wiring.ports}. They must agree."
        )
    nx = batch.example.model.core.nominal_size
    require_memory(4000.0 * steps, f"A record of {steps:,} steps", "Shorten the duration.")
    signals, u, decisions = np.empty((steps + 1, nx + 2 * ny)), np.zeros((steps + 1, nu)), []
    x, y, r = np.hsplit(signals, [nx, nx + ny])
    z = np.zeros(batch.state_count)
    advance = batch.bind(_advanced, (0, z, u[0]), cases)
    for k in range(steps + 1):
        z, signals[k] = (part.ravel() for part in advance(k, z, u[k - 1], steps=1))
        if k < steps:
            u[k] = controller.step(
                y[k] + (0 if errors is None else errors[k]), r[k] if cases.r is not None else None
            )
            decisions.append(controller.last)
    t, measured = np.arange(steps + 1) * dt, None if errors is None else y + errors
    return _simulation(t, x, y, u, r, (), decisions=tuple(decisions), measured=measured)


def _advanced(own: Trajectory, k: Array, before: Array, u: Array, _: None) -> tuple[Array, Array]:
    """The state at step k, from the state and input before it; and x, y and r there."""
    loop = own.at(jnp.zeros(0))
    start, state_of = ravel_pytree(loop.start())
    stepped = loop.advance(jnp.maximum(k - 1, 0), state_of(before), (u, ()))
    z = jnp.where(k == 0, start, ravel_pytree(stepped)[0])
    return z, jnp.concatenate([loop.x(state_of(z)), loop.y(k, state_of(z)), loop.r(k)])
