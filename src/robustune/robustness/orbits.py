"""Whether nearby trajectories draw together, and whether a cycle attracts them (§20)."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.flatten_util import ravel_pytree
from numpy.typing import ArrayLike

from robustune.analysis.posing import PolicyLike, one_run, policy_of, wired
from robustune.costs.cost import as_cost
from robustune.describing import inputs
from robustune.plants import Plant
from robustune.problem import Scenario
from robustune.problem.batch import Trajectory
from robustune.problem.wiring import Wiring, require_sampled
from robustune.robustness.flow import Flow, Path, aligned, product
from robustune.sweeps.rollout import step

_ROUNDING, _MOST_VALUES = 1e-9, 1024


@dataclass(frozen=True, eq=False)
class Convergence:
    """Of the loop linearised along one trajectory, with all its states."""

    stretch: np.ndarray  #: the most that each step can multiply a small error by
    growth: float  #: and the whole run
    exponent: float  #: Lyapunov's largest, per second, over the second half of the run
    t: np.ndarray  #: the times of `value`
    value: np.ndarray | None  #: the cost from there on
    #: Whether that is positive and falls at each of those steps, until nothing is left of it.
    value_falls: bool | None

    @property
    def contracts(self) -> bool:
        """Whether every small error shrinks on every step."""
        return bool(self.stretch.max() < 1 - _ROUNDING)

    @property
    def converges(self) -> bool:
        """Whether every small error is smaller at the end, and was still shrinking."""
        return self.growth < 1 - _ROUNDING and self.exponent < 0

    def __repr__(self) -> str:
        value = {None: "", True: ", value falls", False: ", value does NOT fall"}[self.value_falls]
        return (
            f"Convergence({'converges' if self.converges else 'does NOT converge'}, exponent "
            f"{self.exponent:.6g}/s, errors grow by {self.growth:.4g} in all and at most "
            f"{self.stretch.max():.6g} a step{value})"
        )


def convergence(
    plant: Plant,
    policy: PolicyLike,
    *,
    start: ArrayLike | None = None,
    scenario: Scenario | None = None,
    duration: float,
    cost: Any = None,
    model: Plant | None = None,
    backend: str = "auto",
) -> Convergence:
    """Check the trajectory that `simulate` gives for contraction, and find its Lyapunov exponent.

    With a `cost`, the policy's value is tried as a Lyapunov function along it. That is the value on
    the plant itself, or on `model`: the one that the policy was designed for, say.
    """
    flow, steps = running(plant, policy, start, scenario, duration, backend)
    if model is not None and cost is None:
        raise ValueError("model is the plant whose value function is tried, so it needs a `cost`.")
    path, half = flow.path(steps), steps // 2
    stretch, level, exponent = np.full(steps, np.inf), np.inf, np.inf
    if np.isfinite(path.z).all():
        slopes = _defined(path.slopes[:-1], plant.dt)
        stretch, level = np.linalg.svdvals(slopes)[:, 0], product(slopes)[1]
        exponent = level if level == -np.inf else level - (product(slopes[:half])[1] if half else 0)
    ks = np.unique(np.linspace(0, steps - 1, min(steps, _MOST_VALUES)).astype(int))
    value = falls = None
    if cost is not None:
        value, later = _values(flow, path, ks, model or plant, policy, cost, backend)
        spent = np.maximum(abs(value), abs(later)) <= 1e-12 * abs(value).max()
        falls = bool(
            np.isfinite(value).all()
            and (spent | ((later >= 0) & (later < value * (1 - 1e-12)))).all()
        )
    with np.errstate(over="ignore"):
        growth = float(np.exp(level))
    return Convergence(
        stretch, growth, exponent / ((steps - half) * plant.dt), ks * plant.dt, value, falls
    )


def running(
    plant: Plant, policy: PolicyLike, start: Any, scenario: Any, duration: float, backend: str
) -> tuple[Flow, int]:
    require_sampled({"plant": plant})
    scenarios, x0 = one_run(start, scenario)
    wiring = wired(plant, policy, x0, backend)
    wiring.require_steps(steps := inputs.steps(duration, plant.dt))
    return Flow(wiring, wiring.cases(scenarios, x0, steps)), steps


def _defined(slopes: np.ndarray, dt: float) -> np.ndarray:
    if not (finite := np.isfinite(slopes).all(axis=(1, 2))).all():
        raise ValueError(
            f"The loop has no finite derivative at t={finite.argmin() * dt:g}. Look for a root or a "
            "norm of zero in the plant or the policy."
        )
    return slopes


def _values(
    flow: Flow,
    path: Path,
    ks: np.ndarray,
    model: Plant,
    policy: PolicyLike,
    cost: Any,
    backend: str,
) -> np.ndarray:
    """At these steps and the next ones: over one duration more, or to the end if the policy has one."""
    require_sampled({"model": model})
    costs, steps = [("cost", as_cost(cost, "cost"))], len(path.z) - 1
    wiring = Wiring({"model": model}, policy_of(policy), path.x.shape[1], backend, costs)
    if wiring.ports != flow.wiring.ports:
        raise ValueError("model and plant must have the same dt, inputs and outputs.")
    [batch], first = wiring.batches, np.append(ks, ks + 1)
    last = first + steps if wiring.law.steps is None else np.full_like(first, steps)
    each = first, last, path.z[first], path.x[first]
    call = batch.bind(_value, (flow.theta,), flow.cases, tuple(x[None] for x in each))
    return np.nan_to_num(call(steps=steps), nan=np.inf, posinf=np.inf).reshape(2, -1)


def _value(own: Trajectory, theta: Array, each: tuple[Array, ...]) -> Array:
    first, last, z, x = each
    loop = aligned(own.at(theta))
    start, state_of = ravel_pytree(loop.start())
    if len(z) != len(
        start
    ):  # another plant's states: only the nominal ones and the memory carry over
        memory = z[len(z) - np.size(loop.law.memory) :]
        z = jnp.append(ravel_pytree(loop.member.model.lift(x))[0], memory)

    def advance(k: Array, carry: tuple[Any, Array]) -> tuple[Any, Array]:
        following, cost = step(loop, k, carry[0])
        return following, carry[1] + cost

    return lax.fori_loop(first, last, advance, (state_of(z), jnp.zeros(())))[1]


@dataclass(frozen=True, eq=False)
class Cycle:
    """A periodic orbit of the loop, with all its states."""

    stable: bool  #: whether every multiplier is inside the unit circle
    period: float  #: in seconds
    #: Floquet's, the largest first. That of a shift along a free-running cycle is left out.
    multipliers: np.ndarray
    x: np.ndarray  #: the nominal states of one period, a row a step

    @property
    def exponent(self) -> float:
        """The largest Lyapunov exponent across the cycle, per second."""
        with np.errstate(divide="ignore"):
            return float(np.log(abs(self.multipliers).max(initial=0)) / self.period)

    def __repr__(self) -> str:
        verdict, largest = (
            "stable" if self.stable else "NOT stable",
            abs(self.multipliers).max(initial=0),
        )
        return f"Cycle({verdict}, period {self.period:.6g} s, largest multiplier {largest:.6g})"


def cycle(
    plant: Plant,
    policy: PolicyLike,
    *,
    start: ArrayLike | None = None,
    scenario: Scenario | None = None,
    duration: float,
    period: float | None = None,
    backend: str = "auto",
) -> Cycle:
    """Solve for the periodic orbit near the end of a run, and find its Floquet multipliers.

    Give the `period` if a signal, the plant or the policy repeats with it. Without one the loop must
    run free, and the run must last long enough to come round again.
    """
    flow, steps = running(plant, policy, start, scenario, duration, backend)
    path, free = flow.path(steps), period is None
    if free and (not flow.wiring.time_invariant or flow.cases.varies):
        raise ValueError("The loop depends on time, so give the `period` with which it repeats.")
    if not np.isfinite(path.z).all():
        raise ValueError(
            "The run diverges, so it is near no cycle. Try another start, or a shorter run."
        )
    span = _return_time(path.z) if period is None else _whole_steps(period, plant.dt)
    if span > steps:
        raise ValueError(f"The period is {period:g} s, so the duration must be at least that.")
    first = steps - int(span)
    z, n, swing = path.z[first], flow.size, abs(path.z[first:] - path.z[first]).max()
    for _ in range(30):
        end, pace, along, slope, orbit = _lap(flow, z, first, span, free)
        if not np.isfinite(end).all():
            break
        if abs(end - z).max() <= 1e-10 * (swing + 1e-4 * abs(z).max()):
            if free and abs(orbit.z - z).max() < 1e-3 * swing:  # it has shrunk to a point
                break
            multipliers = np.linalg.eigvals(_across(slope, along) if free else slope)
            multipliers = multipliers[np.argsort(-abs(multipliers))].astype(complex)
            # Between samples a free cycle is interpolated, which blurs its multipliers.
            stable = abs(multipliers).max(initial=0) < 1 - (1e-3 if free else _ROUNDING)
            return Cycle(bool(stable), span * plant.dt, multipliers, orbit.x[: round(span) + 1])
        # The last row and column fix the phase and free the period.
        system = np.block([[slope - np.eye(n), pace[:, None]], [along, np.zeros(1)]])
        move = np.linalg.lstsq(system, np.append(z - end, 0), rcond=1e-12)[0]
        z, span = z + move[:n], span + free * move[n].clip(-span / 4, span / 4)
        if not 1 <= span <= 2 * steps:
            break
    raise ValueError(
        "No cycle was found near the end of the run. It may be coming to rest, which `stability` "
        "judges, or be chaotic, which `convergence` shows; or try a longer duration."
    )


def _whole_steps(period: float, dt: float) -> float:
    whole, fraction = inputs.samples(inputs.number(period, "period", positive=True), dt, "period")
    if fraction or not whole:
        raise ValueError(
            f"period is {whole + fraction:.10g} steps of {dt:g} s, but a sampled loop repeats only after a "
            "whole number. Give a multiple of the period, or choose another dt."
        )
    return whole


def _return_time(z: np.ndarray) -> float:
    """In steps: the latest pass by the last state, in its direction, that is about as near as any."""
    swing = np.maximum(np.ptp(z[len(z) // 2 :], axis=0), 1e-30 * abs(z).max() + 1e-300)
    offsets = (z - z[-1]) / swing
    ahead = offsets[:-1] @ -offsets[-2]
    [passes] = np.nonzero((ahead[:-1] < 0) & (ahead[1:] >= 0))
    if not len(passes):
        raise ValueError(
            "The run never comes round again. Lengthen it or, if it comes to rest, use `stability`."
        )
    shares = ahead[passes] / (ahead[passes] - ahead[passes + 1])
    misses = abs(offsets[passes] + shares[:, None] * np.diff(offsets, axis=0)[passes]).max(axis=1)
    return len(z) - 1 - (passes + shares)[misses <= 2 * misses.min() + 0.02][-1]


def _lap(flow: Flow, z: np.ndarray, first: int, span: float, free: bool) -> tuple[Any, ...]:
    """The state after `span` steps, its rate, the first state's rate, the slope, and the path.

    Between steps they follow a quintic through the six nearest.
    """
    nodes = np.arange(6) + max(int(span) - 2, 0) if free else np.array([int(span)])
    path = flow.path(nodes[-1], z, first)
    if not np.isfinite(path.z).all():
        return np.full(len(z), np.inf), *[None] * 4
    slopes = _defined(path.slopes, flow.wiring.ports.dt)
    unit, level = product(slopes[: nodes[0]]) if nodes[0] else (np.eye(len(z)), 0.0)
    laps = [unit * np.exp(level)]
    for k in nodes[:-1]:
        laps.append(slopes[k] @ laps[-1])
    if not free:
        return path.z[-1], 0 * z, 0 * z, laps[0], path
    value, rate = np.linalg.inv(np.vander(nodes - span, increasing=True))[:2]
    along = np.linalg.inv(np.vander(np.arange(6), increasing=True))[1] @ path.z[:6]
    return value @ path.z[nodes], rate @ path.z[nodes], along, np.tensordot(value, laps, 1), path


def _across(slope: np.ndarray, along: np.ndarray) -> np.ndarray:
    """The slope between the planes at right angles to the cycle."""
    plane = np.linalg.svd(along[None])[2][1:]
    return plane @ slope @ plane.T
