"""The regulator as a pair of semidefinite programs, as in Kakade and Sun's slides."""

from __future__ import annotations

import warnings
from dataclasses import dataclass
from typing import Any

import numpy as np

from robustune.algebra.lyapunov import Lyapunov
from robustune.describing import extras
from robustune.linear.design import Weighted, linear_matrices, process_noise
from robustune.plants import Plant
from robustune.problem.noise import Noise
from robustune.problem.open_loop import OpenLoop

_MOST_STATES = 60


@dataclass(frozen=True, eq=False)
class Program:
    """What `sdp` returns."""

    K: np.ndarray  #: u = -K x
    P: np.ndarray
    covariance: np.ndarray  #: of (x, u) in the steady state
    average_cost: float


def sdp(plant: Plant, cost: Any, noise: Noise, *, form: str = "primal") -> Program:
    """The state feedback with the least average cost, through CVXPY and Clarabel.

    The "primal" maximises tr(P W) over every P whose Bellman inequality holds, and takes the gain
    from P. The "dual" minimises the cost over stationary covariances Σ, and K = -Σ_ux Σ_xx⁻¹. Each
    program's multiplier is the other's variable. The process noise must reach every state.
    """
    if form not in ("primal", "dual"):
        raise ValueError(f"form is {form!r}, but it must be 'primal' or 'dual'.")
    loop = OpenLoop(plant)
    m = linear_matrices(loop, "sdp")
    e = Weighted.of(loop, cost).about_zero("sdp").equation(m, bool(plant.dt))
    W, (n, nu) = process_noise(noise, "sdp").moments(m.G, m.H, "plant")[0], m.B.shape
    if n > _MOST_STATES:
        raise ValueError(
            f"The plant has {n} states, and sdp takes at most {_MOST_STATES}. Use lqr."
        )
    if np.linalg.matrix_rank(W) < n:
        raise ValueError(
            "The programs fix the gain only if process noise enters every state. Add some, or use lqr."
        )
    cp = extras.require("cvxpy", "sdp")
    joint = np.block([[e.Q, e.N], [e.N.T, e.R]])
    cost_unit, noise_unit = abs(joint).max() or 1, abs(W).max()
    step, state = np.hstack([m.A, m.B]), np.eye(n, n + nu)

    if form == "primal":
        P = cp.Variable((n, n), symmetric=True)
        flow = (
            step.T @ P @ step - state.T @ P @ state
            if plant.dt
            else step.T @ P @ state + state.T @ P @ step
        )
        bellman = (flow + flow.T) / 2 + joint / cost_unit >> 0
        value = _solved(cp, cp.Maximize(cp.trace(P @ W) / noise_unit), bellman)
        P, covariance = cost_unit * P.value, noise_unit * bellman.dual_value
        K = e.gain(P)
    else:
        S = cp.Variable((n + nu, n + nu), PSD=True)
        flow = (
            step @ S @ step.T - state @ S @ state.T
            if plant.dt
            else step @ S @ state.T + state @ S @ step.T
        )
        stationary = flow + W / noise_unit == 0
        value = _solved(cp, cp.Minimize(cp.trace(joint @ S) / cost_unit), stationary)
        P, covariance = (
            cost_unit * (stationary.dual_value + stationary.dual_value.T) / 2,
            noise_unit * S.value,
        )
        K = -np.linalg.solve(covariance[:n, :n], covariance[:n, n:]).T
    closed, both = Lyapunov.of(m.A - m.B @ K, bool(plant.dt)), np.vstack([np.eye(n), -K])
    average = float(cost_unit * noise_unit * value)
    if not closed.stable or not np.isclose(
        np.vdot(closed.cost(both.T @ joint @ both), W), average, 1e-4, 0
    ):
        raise ValueError(
            "The program's gain does not achieve its cost: the problem is badly scaled. Use lqr."
        )
    return Program(K, P, covariance, average)


def _solved(cp: Any, objective: Any, constraint: Any) -> float:
    program = cp.Problem(objective, [constraint])
    with warnings.catch_warnings(action="ignore"):  # the answer is checked by its gain's true cost
        program.solve(solver=cp.CLARABEL, tol_gap_abs=1e-10, tol_gap_rel=1e-10, tol_feas=1e-10)
    if program.status not in (cp.OPTIMAL, cp.OPTIMAL_INACCURATE):
        raise ValueError(
            f"The semidefinite program is {program.status}: the plant cannot be stabilised, or is "
            "badly scaled. lqr names the cause."
        )
    return program.value
