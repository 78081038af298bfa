"""What an `MPC` works out before its first step."""

from __future__ import annotations

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from robustune.algebra.riccati import Equation
from robustune.compiler import Loops
from robustune.costs.cost import Step
from robustune.describing.snapshot import snapshot
from robustune.planning import forecast, members, targets
from robustune.planning.estimation import Covariances, Estimate, uncertain_states
from robustune.planning.members import Leaves
from robustune.planning.receding import Memory, Receding, Warm
from robustune.planning.targets import Foreseen, Target
from robustune.problem.noise import Noise
from robustune.problem.wiring import Wiring, example_step


def costs_read(wiring: Wiring, *fields: str) -> bool:
    """Whether any plant's cost or terminal cost reads one of these fields of `s`."""
    for batch in wiring.batches:

        def everything(s: Step, member: Any = batch.first) -> Any:
            s = s._replace(memory=s.memory if np.size(wiring.law.memory) else ())
            return sum(term(s) for term in member.cost) + sum(t(s.end) for t in member.terminal)

        s = example_step(batch.example.model.core, members.memory_of(wiring), ())
        if members.reads(snapshot(everything, "cost", {"s": s}, (), "one number"), Step, *fields):
            return True
    return False


def covariances(wiring: Wiring, noise: Noise | None) -> list[Covariances] | None:
    if not isinstance(noise, Noise | None):
        raise TypeError(
            f"noise is a {type(noise).__name__}, but it must be Noise(process=..., ...)."
        )
    if noise is None:
        return None
    if noise.process is None or noise.measurement is None or noise.start is not None:
        raise ValueError(
            "The estimator weighs process noise against measurement noise, so give both, and no "
            "`start`: Noise(process=..., measurement=...). Without `noise` it trusts the sensors."
        )
    found = []
    for batch in wiring.batches:
        core, name = batch.example.model.core, wiring.names[batch.places[0]]
        pair = (
            noise.covariance("process", core.nw, name),
            noise.covariance("measurement", core.ny, name),
        )
        found.append(Covariances(*(np.tile(M, (len(batch.places), 1, 1)) for M in pair)))
    return found


def first_memory(program: Receding, start: Any, at: Any, K: Any, aims: bool, lqr: bool) -> Memory:
    """Each model is believed to be at the nominal `start`, and its target is sought from `at`."""
    wiring, horizon = program.wiring, program.horizon
    order = members.plant_order(wiring)
    leaves = [Leaves.of(batch) for batch in wiring.batches]

    def survey(loops: Loops, start: Any, at: Any, leaves: list[Leaves]) -> Any:
        models = forecast.models(loops, wiring, leaves, horizon.steps, start, None, 0)
        surveys = models.each(lambda course: _rest(program, course, at)) if aims else None
        return models.each(lambda course: course.start()), surveys

    starts, surveys = members.bound(survey, (start, at, leaves), wiring._executors)()
    estimates = []
    for batch, z in zip(wiring.batches, starts, strict=True):
        P = np.tile(np.eye(uncertain_states(batch.example.model.core)), (len(z), 1, 1))
        estimates.append(Estimate(z, P, np.zeros_like(z), np.zeros((len(z), horizon.ny))))
    found, u, gains = None, np.zeros(horizon.nu), []
    if aims:
        found = []
        for batch, (target, *rest) in zip(wiring.batches, surveys, strict=True):
            for i, place in enumerate(batch.places):
                own = (part[i] for part in rest)
                target.V_zz[i], gain = _curvature(wiring.names[place], lqr, *own)
                gains.append(gain)
            found.append(target)
        u = np.concatenate([target.u for target in found]).mean(0)
    u = u if program.most_change is None else np.zeros(horizon.nu)  # as a rate limit begins
    u = np.clip(u, *horizon.limits) if horizon.limits else u
    p = np.zeros(0)
    if horizon.parameters:
        p = np.ravel(gains[order.argmin()] if K is None else K)
    v = np.tile(u, (horizon.steps, horizon.branches))
    size = sum(z.size for z in starts) + len(p)
    multipliers = np.zeros((horizon.steps + 1, horizon.models * sum(program.watch.sizes)))
    warm = Warm(
        np.zeros((len(v), size)), v, np.zeros((*v.shape, size)), p, multipliers, np.ones(())
    )
    memory = Memory(u, 0, 0, 0, 0, estimates, found, np.full(horizon.ny, np.nan), warm)
    return jax.tree.map(lambda leaf: np.array(leaf, float), memory)


def _rest(
    program: Receding, course: Foreseen, at: Any
) -> tuple[Target, Array, Array, Array, Array]:
    """The target, whether it was found, and there the derivatives of the step, cost and output."""
    course, k = targets.unlimited(course), program.horizon.steps
    z = course.lifted(jnp.zeros(course.loop.member.model.core.start_size) if at is None else at)
    if at is not None:  # a cost that tracks is asked to stay there
        case = course.loop.case._replace(r=course.y(jnp.int64(k), z)[None])
        course = dataclasses.replace(course, loop=dataclasses.replace(course.loop, case=case))
    first = Target(z, jnp.asarray(program.idle_input), jnp.zeros_like(z), jnp.zeros(z.shape * 2))
    seen = None if program.drifting is None else program.idle_input
    target, found = targets.resting(dataclasses.replace(course, seen_input=seen), k, first)
    _, F_T, _, H = targets.plain_expansion(course, k, target.z, target.u)
    C_T = course.jacobian_T(lambda z: course.y(jnp.int64(k), z), target.z)
    return target, found, F_T, H, C_T


def _curvature(
    name: str, lqr: bool, found: Any, F_T: np.ndarray, H: np.ndarray, C_T: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The first terminal cost's Hessian, and a gain on the output to go with it.

    Both are the regulator's. Only if `lqr` must there be one.
    """
    n = len(C_T)
    if not (found and np.isfinite(F_T).all() and np.isfinite(H).all()):
        raise ValueError(
            f"No equilibrium of {name} was found that has the least cost among its neighbours, and the "
            "terminal cost, a gain and offset_free each need one. Give a nominal state near it as "
            "`at`; or use terminal=None or a terminal cost of your own, without the other two."
        )
    H = (H + H.T) / 2
    try:
        solution = Equation(F_T[:n].T, F_T[n:].T, H[:n, :n], H[n:, n:], H[:n, n:], True).solve()
    except ValueError as error:
        if not lqr:
            return H[:n, :n], np.zeros((len(H) - n, C_T.shape[1]))
        raise ValueError(
            f"terminal='lqr' does not suit {name}. {error} Otherwise use terminal='learned', None or "
            "a cost of your own."
        ) from None
    return solution.P, solution.K @ np.linalg.pinv(C_T.T)
