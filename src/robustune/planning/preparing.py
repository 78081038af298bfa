"""What an `MPC` works out before its first step."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from robustune.algebra.riccati import Equation
from robustune.compiler import Loops
from robustune.costs.cost import Step
from robustune.describing.snapshot import snapshot
from robustune.linear.design import as_noise
from robustune.planning import targets
from robustune.planning.estimation import Covariances, Estimate, uncertain_states
from robustune.planning.fleet import Fleet
from robustune.planning.horizon import Horizon
from robustune.planning.receding import Memory, Warm
from robustune.planning.targets import Foreseen, Target
from robustune.planning.watch import Watch
from robustune.problem.batch import Batch
from robustune.problem.noise import Noise
from robustune.problem.wiring import Wiring, example_step


def read_by_costs(wiring: Wiring) -> set[str]:
    """The fields of `s` that some plant's cost or terminal cost reads. The law must have a memory."""
    fields = set()
    for batch in wiring.batches:

        def everything(s: Step, batch: Batch = batch) -> Any:
            member = batch.first_in_trace()
            return sum(term(s) for term in member.cost) + sum(t(s.end) for t in member.terminal)

        s = example_step(batch.example.model.core, wiring.law.memory, ())
        traced = snapshot(everything, "cost", {"s": s}, (), "one number")
        fields |= {field for i, field in enumerate(Step._fields[:-1]) if traced.reads(i)}
    return fields


def covariances(wiring: Wiring, noise: Noise | None) -> list[Covariances]:
    if noise is None:
        return [Covariances()] * len(wiring.batches)
    if as_noise(noise).process is None or noise.measurement is None or noise.start is not None:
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


class Aim(NamedTuple):
    """How each model's first target is sought."""

    k: Any  # the step
    at: Any  # a nominal state, or None for zero
    u: Any
    seen_input: Any  # as in `Foreseen`


def first_memory(
    watch: Watch, horizon: Horizon, start: Any, aim: Aim | None, K: Any, lqr: bool, rests: bool
) -> Memory:
    """Each model is believed to be at the nominal `start`. The input is zero if the actuator `rests`."""
    fleet, wiring, steps = watch.fleet, watch.fleet.wiring, horizon.steps

    def surveyed(seeks: bool) -> Any:
        program = functools.partial(_survey, seeks=seeks)
        return bare.bound(program, start, aim, bare.leaves, traits=("survey", seeks))()

    # Most plants are held where they already rest, and then no search need be compiled.
    bare = Fleet(watch.bare)
    starts, surveys = surveyed(False)
    if surveys and not all(found.all() for _, found, *_ in surveys):
        starts, surveys = surveyed(True)
    estimates = []
    for batch, z in zip(wiring.batches, starts, strict=True):
        P = np.tile(np.eye(uncertain_states(batch.example.model.core)), (len(z), 1, 1))
        estimates.append(Estimate(z, P, np.zeros_like(z), np.zeros((len(z), horizon.ny))))
    found, u, gains = None, np.zeros(horizon.nu), {}
    if surveys:
        found = [target for target, *_ in surveys]
        for batch, (target, *rest) in zip(wiring.batches, surveys, strict=True):
            for i, place in enumerate(batch.places):
                own = (part[i] for part in rest)
                target.V_zz[i], gains[place] = _curvature(wiring.names[place], lqr, *own)
        u = u if rests else np.concatenate([target.u for target in found]).mean(0)
    u = np.clip(u, *horizon.limits) if horizon.limits else u
    p = np.ravel(gains[0] if K is None else K) if horizon.parameters else np.zeros(0)
    v, size = np.tile(u, (steps, horizon.branches)), fleet.states + len(p)
    multipliers = np.zeros((steps + 1, horizon.models * sum(watch.sizes)))
    warm = Warm(np.zeros((steps, size)), v, np.zeros((*v.shape, size)), p, multipliers, 1)
    memory = Memory(u, 0, 0, 0, 0, estimates, found, np.full(horizon.ny, np.nan), warm)
    return jax.tree.map(lambda leaf: np.array(leaf, float), memory)


def _survey(fleet: Fleet, loops: Loops, start: Any, aim: Any, leaves: Any, seeks: bool) -> Any:
    models = fleet.ensemble(loops, leaves, 0, Foreseen)
    starts = models.each(lambda course: course.under(x0=start).start())
    return starts, aim and models.each(lambda course: _rest(course, aim, seeks))


def _rest(course: Foreseen, aim: Aim, seeks: bool) -> tuple[Target, Array, Array, Array, Array]:
    """The target, whether it was found, and there the derivatives of the step, cost and output."""
    course, k = targets.unlimited(course), aim.k
    z = course.start() if aim.at is None else course.lifted(aim.at)
    if aim.at is not None:  # a cost that tracks is asked to stay there
        course = course.under(r=course.y(k, z)[None])
    target = Target(z, aim.u, jnp.zeros_like(z), jnp.zeros(z.shape * 2))
    if seeks:
        target, found = targets.resting(course.but(seen_input=aim.seen_input), k, target)
    following, F_T, slope, H = targets.plain_expansion(course, k, target.z, target.u)
    if not seeks:
        found = (slope == 0).all() & (abs(following - z) <= 1e-15 * abs(z).max()).all()
    return target, found, F_T, H, course.jacobian(lambda z: course.y(k, z))(target.z)


def _curvature(
    name: str, lqr: bool, found: Any, F_T: np.ndarray, H: np.ndarray, C: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The first terminal cost's Hessian, and a gain on the output to go with it.

    Both are the regulator's. Only if `lqr` must there be one.
    """
    n = F_T.shape[1]
    if not (found and np.isfinite(F_T).all() and np.isfinite(H).all()):
        raise ValueError(
            f"No equilibrium of {name} was found that has the least cost among its neighbours, and the "
            "terminal cost, a gain and offset_free each need one. Give a nominal state near it as "
            "`at`, and its input as the cost's `u_goal`; or use terminal=None or a terminal cost of "
            "your own, without the other two."
        )
    H = (H + H.T) / 2
    try:
        solution = Equation(F_T[:n].T, F_T[n:].T, H[:n, :n], H[n:, n:], H[:n, n:], True).solve()
    except ValueError as error:
        if not lqr:
            return H[:n, :n], np.zeros((len(H) - n, len(C)))
        raise ValueError(
            f"terminal='lqr' does not suit {name}. {error} Otherwise use terminal='learned', None or "
            "a cost of your own."
        ) from None
    return solution.P, solution.K @ np.linalg.pinv(C)
