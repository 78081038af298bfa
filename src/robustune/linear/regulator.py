"""The linear-quadratic regulator of a plant, about an operating point or along a trajectory."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from robustune.algebra.riccati import Equation
from robustune.describing import inputs
from robustune.linear.design import Weighted, at_step, on_outputs, process_noise
from robustune.linear.equations import riccati_recursion
from robustune.linear.operating import resting
from robustune.plants import Plant
from robustune.plants.models import Matrices
from robustune.policies import Linear
from robustune.policies.policy import Ports, shown
from robustune.problem.noise import Noise
from robustune.problem.open_loop import OpenLoop
from robustune.problem.scenario import Scenario

_TIMES = 201  # at which a continuous finite horizon is reported


@dataclass(frozen=True, eq=False)
class Regulator:
    """`u = u0 - K (z - z0)`, where z is every state of the plant, with those that variants add.

    With a duration, `K`, `P`, `z0` and `u0` lead with time, and `t` gives the times of `P`.
    """

    K: np.ndarray
    P: np.ndarray
    z0: np.ndarray
    u0: np.ndarray
    t: np.ndarray | None
    average_cost: float | None  #: per step or second, over the infinite horizon with noise
    _noise_cost: Any
    _curvature: np.ndarray
    _ports: Ports
    _C: np.ndarray
    _y0: np.ndarray

    @functools.cached_property
    def policy(self) -> Linear:
        """The gain on the output, which must determine every state."""
        if self.t is not None and not self._ports.dt:
            raise ValueError(
                "A gain that varies in continuous time cannot run. Use plant.sampled(dt)."
            )
        K = on_outputs(self.K, self._C)
        if K is None:
            raise ValueError(
                "K needs every state, but the plant's output does not give them all. Use linear.lqg, "
                "or tune a policy on the output."
            )
        return Linear(K, u0=self.u0, y0=self._y0)._but(_ports=self._ports)

    def value(self, z: ArrayLike, k: int = 0) -> float:
        """The least expected cost from z at time `t[k]`; over the infinite horizon, less the average."""
        P, z0, extra = self._at(k, self.P, self.z0, self._noise_cost)
        error = inputs.vector(z, "The state", len(z0), "state") - z0
        return float(error @ P @ error + extra)

    def q(self, z: ArrayLike, u: ArrayLike, k: int = 0) -> float:
        """That value, if the first input is u. In continuous time the excess is per second."""
        K, z0, u0, curvature = self._at(k, self.K, self.z0, self.u0, self._curvature)
        miss = (
            inputs.vector(u, "u", len(u0), "input")
            - u0
            + K @ (inputs.vector(z, "The state", len(z0), "state") - z0)
        )
        return self.value(z, k) + float(miss @ curvature @ miss)

    def _at(self, k: int, *arrays: Any) -> list[Any]:
        return list(arrays) if self.t is None else at_step(k, *arrays)

    def __repr__(self) -> str:
        if self.t is not None:
            return f"Regulator(over {self.t[-1]:g} s, K[0]={shown(self.K[0])})"
        average = "" if self.average_cost is None else f", average_cost={self.average_cost:.9g}"
        return f"Regulator(K={shown(self.K)}{average})"


def lqr(
    plant: Plant,
    cost: Any,
    *,
    duration: float | None = None,
    terminal: Any = None,
    noise: Noise | None = None,
    at: ArrayLike | None = None,
    scenario: Scenario | None = None,
    along: Any = None,
) -> Regulator:
    """The optimal state feedback for a quadratic cost on deviations from an operating point.

    Args:
        duration: In seconds; None means for ever.
        terminal: A quadratic cost on the last state.
        noise: Process noise, which adds to the cost but does not change the gain.
        at: The nominal state to hold; by default the cost's `goal`, or zero. The input that holds it
            is solved for, beginning from the cost's `u_goal`.
        scenario: Hold the output at its last reference, under its last disturbance. The policy is
            then for running in that scenario.
        along: A trajectory to follow instead: what `simulate` returns, or a pair `(x, u)`.
    """
    loop, noise = (
        OpenLoop(plant, scenario),
        process_noise(Noise() if noise is None else noise, "lqr"),
    )
    weighted = Weighted.of(loop, cost)
    if scenario is not None and (along is not None or loop.time_varying):
        raise ValueError(
            "A scenario sets an equilibrium, so it cannot go with `along` or a plant that depends on time."
        )
    follows = along is not None
    if along is None and loop.time_varying and duration is not None and plant.dt:
        steps = inputs.steps(duration, plant.dt)
        point = inputs.vector(_first(at, weighted.goal, 0), "at", loop.core.start_size, "state")
        held = inputs.vector(_first(weighted.u_goal, 0), "u_goal", plant.nu, "input")
        along = np.tile(point, (steps + 1, 1)), np.tile(held, (steps, 1))
    if along is not None:
        if follows and any(goal is not None for goal in (at, *weighted[1:])):
            raise ValueError(
                "With `along` the cost is on deviations from it. Leave out `at`, `goal` and `u_goal`."
            )
        m, z0, u0, y0 = _trajectory(loop, along, duration)
        return _discrete(loop, weighted, terminal, noise, m, (z0, u0, y0))
    rest = resting(loop, _first(at, weighted.goal), weighted.u_goal, hold_state=True)
    rest = replace(rest, y=rest.y - _first(loop.r, 0))  # the policy adds the reference back
    m = loop.at(rest.z, rest.u).matrices
    _require_aimed_at(weighted.goal, rest.x, "cost.goal")
    _require_aimed_at(weighted.u_goal, rest.u, "cost.u_goal")
    if duration is not None and plant.dt:
        steps = inputs.steps(duration, plant.dt)
        z0, u0, y0 = (np.broadcast_to(v, (steps + 1, len(v))) for v in (rest.z, rest.u, rest.y))
        return _discrete(loop, weighted, terminal, noise, m, (z0, u0[1:], y0[1:]))
    equation, W = weighted.equation(m, bool(plant.dt)), noise.moments(m.G, m.H, "plant")[0]
    seen = loop.ports, m.C, rest.y
    if duration is not None:
        t = np.linspace(0, inputs.number(duration, "duration", positive=True), _TIMES)
        P, extra = _riccati_flow(equation, _last_weight(loop, terminal, m, rest.z), W, t)
        z0, u0, R = (np.broadcast_to(v, (_TIMES, *v.shape)) for v in (rest.z, rest.u, equation.R))
        K = np.array([equation.gain(p) for p in P])
        return Regulator(K, P, z0, u0, t, None, extra, R, *seen)
    if terminal is not None:
        raise ValueError(
            "A terminal cost needs an end. Give a `duration`, or leave `terminal` out."
        )
    solution = equation.solve()
    curvature = _require_minimum(equation.gain_terms(solution.P)[0])
    average = float(np.vdot(solution.P, W)) if noise.process is not None else None
    return Regulator(solution.K, solution.P, rest.z, rest.u, None, average, 0.0, curvature, *seen)


def _first(*choices: Any) -> Any:
    return next((choice for choice in choices if choice is not None), None)


def _require_aimed_at(goal: np.ndarray | None, held: np.ndarray, name: str) -> None:
    if goal is not None and not np.allclose(
        inputs.vector(goal, name, len(held), "entry"), held, 1e-4, 1e-9
    ):
        raise ValueError(
            f"{name} is {goal}, but lqr weighs deviations from its operating point, where that is {held}. "
            "Make them agree, or use tune."
        )


def _require_minimum(curvature: np.ndarray) -> np.ndarray:
    if np.linalg.eigvalsh(curvature)[0] <= 0:
        raise ValueError(
            "The cost has no lower limit, since some input earns more than it costs. Check R."
        )
    return curvature


def _trajectory(loop: OpenLoop, along: Any, duration: float | None) -> tuple[Any, ...]:
    pair = (along.x, along.u) if hasattr(along, "x") else along
    if not isinstance(pair, tuple | list) or len(pair) != 2:
        raise TypeError(
            f"along is a {type(along).__name__}, but it must be a pair (x, u), or what simulate or "
            "ddp's result.trajectory() returns."
        )
    x, u = (inputs.array(v, "along") for v in pair)
    x, u, dt = x.reshape(len(x), -1), u.reshape(len(u), -1), loop.ports.dt
    if not dt:
        raise ValueError(
            "A trajectory has a row for each step, so the plant needs plant.sampled(dt)."
        )
    if (x.shape, u.shape[1]) != ((len(u) + 1, loop.plant.nx), loop.ports.nu):
        raise ValueError(
            f"along has x of shape {x.shape} and u of shape {u.shape}, but N steps need "
            f"(N + 1, {loop.plant.nx}), with every state of the plant, and (N, {loop.ports.nu})."
        )
    if duration is not None and inputs.steps(duration, dt) != len(u):
        raise ValueError(
            f"duration is {duration:g} s, but the trajectory lasts {len(u) * dt:g} s. Leave it out."
        )
    if hasattr(along, "t") and not math.isclose(along.t[1], dt, rel_tol=1e-9):
        raise ValueError(f"along was simulated at dt={along.t[1]:g}, but the plant has dt={dt:g}.")
    m, _, y, _ = loop.along(x[:-1], u)
    return m, x, u, y


def _last_weight(loop: OpenLoop, terminal: Any, m: Matrices, z: np.ndarray) -> np.ndarray:
    if terminal is None:
        return np.zeros((len(z), len(z)))
    weighted = Weighted.of(loop, terminal, "terminal")
    if weighted.goal is not None:
        _require_aimed_at(weighted.goal, loop.at(z, np.zeros(loop.ports.nu)).x, "terminal.goal")
    Q = weighted.equation(m, True).Q
    return Q[-1] if Q.ndim == 3 else Q


def _discrete(
    loop: OpenLoop,
    weighted: Weighted,
    terminal: Any,
    noise: Noise,
    m: Matrices,
    path: tuple[np.ndarray, ...],
) -> Regulator:
    z0, u0, y0 = path
    W = m.G @ noise.covariance("process", loop.core.nw, "plant") @ m.G.swapaxes(-1, -2)
    A, B, Q, R, N, _ = weighted.equation(m, True)
    found = riccati_recursion(
        A, B, Q, R, N, steps=len(u0), terminal=_last_weight(loop, terminal, m, z0[-1]), W=W
    )
    t, seen = np.arange(len(z0)) * loop.ports.dt, (loop.ports, m.C, y0)
    return Regulator(found.K, found.P, z0, u0, t, None, found.noise_cost, found.curvature, *seen)


def _riccati_flow(
    e: Equation, last: np.ndarray, W: np.ndarray, t: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """P and the noise's share of the cost, integrated back from the end."""
    from scipy.integrate import solve_ivp

    _require_minimum(e.R)

    def rates(_: float, state: np.ndarray) -> np.ndarray:
        P = state[1:].reshape(e.A.shape)
        if not abs(P).max() < 1e150:
            raise ValueError("The cost overflows within the duration, or has no lower limit.")
        return np.append(np.vdot(P, W), e.A.T @ P + P @ e.A + e.Q - (P @ e.B + e.N) @ e.gain(P))

    floor = 1e-14 * (max(abs(e.Q).max() * t[-1], abs(last).max()) or 1)
    flow = solve_ivp(rates, (0, t[-1]), np.append(0, last), "LSODA", t, rtol=1e-11, atol=floor)
    if not flow.success or not math.isfinite(flow.y.sum()):
        raise ValueError(f"The Riccati equation could not be integrated: {flow.message}")
    return flow.y.T[::-1, 1:].reshape(len(t), *e.A.shape), flow.y[0, ::-1]
