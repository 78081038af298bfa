"""A problem's long-run behaviour: the stability of each loop, and the infinite horizon."""

from __future__ import annotations

import enum
import math
from typing import NamedTuple

import numpy as np

from robustune.problem.equilibria import Equilibria, equilibria, rowwise
from robustune.problem.objective import Objective, Rollouts

MOST_STEPS = 2**22
_NEGLIGIBLE = 1e-10  # the second half's share of the cost; what follows it is far less again


class Loops(NamedTuple):
    """For each plant, the worst over its equilibria. A loop that has none has an infinite radius."""

    stable: np.ndarray
    radii: np.ndarray
    costs: np.ndarray  # of one step there
    rests: list[Equilibria]  # for each batch
    growth: np.ndarray  # the radii or, in continuous time, the poles' largest real parts

    def steps_to_scale(self, factor: float) -> float:
        """How long the slowest mode takes to shrink, or the fastest to grow, by this factor."""
        rate = abs(math.log(max(self.radii.max(), 1e-300)))
        return math.log(factor) / rate if rate else math.inf


def loops_at(objective: Objective, theta: np.ndarray, steps: int) -> Loops:
    """At the equilibrium that the policy aims at, or else the cost.

    If neither has an aim, the cheaper of those near zero and near where `steps` steps lead.
    """
    wiring, size = objective.wiring, objective.starts.shape[1]
    near, (held, which) = objective.goal, objective.cases.held()
    rests = [equilibria(batch, theta, held, near, aimed=True) for batch in wiring.batches]
    aimless = near is None and not wiring.law.aims_at and held.r is None
    if any(not rest.found.all() or (aimless and rest.cost.any()) for rest in rests):
        ends = objective.rollouts(theta, steps).ends
        for i, (batch, end) in enumerate(zip(wiring.batches, ends, strict=True)):
            if end.shape[2] == (size or batch.example.model.core.start_size):
                firsts = np.unique(which, return_index=True)[1]
                reached = equilibria(batch, theta, held, end[:, firsts], aimed=False)
                use = reached.found & (~rests[i].found | (aimless & (reached.cost < rests[i].cost)))
                rests[i] = Equilibria(*rowwise(use, reached, rests[i]))
    stable, (radii, costs) = np.empty(len(wiring.names), bool), np.empty((2, len(wiring.names)))
    for batch, rest in zip(wiring.batches, rests, strict=True):
        shape = len(batch.places), held.total
        stable[batch.places] = rest.stable.reshape(shape).all(axis=1)
        costs[batch.places] = abs(rest.cost).reshape(shape).max(axis=1)
        radii[batch.places] = np.where(rest.found, rest.growth, np.inf).reshape(shape).max(axis=1)
    tick = _tick(objective)
    return Loops(
        stable,
        np.exp(np.minimum(radii * tick, np.where(radii < np.inf, 700, radii))) if tick else radii,
        costs * (tick or 1),
        rests,
        radii,
    )


def _tick(objective: Objective) -> float:
    """The seconds that count as a step in continuous time; otherwise 0."""
    return objective.wiring.integrator.tick if objective.wiring.integrator else 0.0


def instability(radius: float, continuous: bool = False) -> str:
    """What is wrong with a loop that is not stable, from its growth."""
    if radius == math.inf:
        return "has no equilibrium with finite poles"
    if continuous:
        return f"has a pole with real part {radius:.6g}"
    if radius < 1 + 1e-7:
        return "has a pole on the unit circle, as when the policy cannot see or move an integrator"
    return f"is unstable, with spectral radius {radius:.6g}"


class Ending(enum.Enum):
    SETTLED = enum.auto()
    UNSTABLE = enum.auto()
    DIVERGED = enum.auto()  # or passed the bound
    RESTLESS = enum.auto()  # still moving at the longest horizon
    COSTLY_REST = enum.auto()  # at the equilibrium, and the cost still mounts
    STRANDED = enum.auto()  # the same at another equilibrium

    @property
    def is_costly(self) -> bool:
        return self in (Ending.COSTLY_REST, Ending.STRANDED)


class Outcome(NamedTuple):
    ending: Ending
    value: float = math.inf
    steps: int = 0
    plant: int = 0  # the one to blame
    radius: float = 0.0  # its loop's growth, if that is not stable
    tick: float = 0.0

    def reason(self, names: list[str]) -> str:
        plant = names[self.plant]
        span = f"{self.steps * self.tick:g} s" if self.tick else f"{self.steps:,} steps"
        return {
            Ending.SETTLED: f"the cost settles within {span}",
            Ending.UNSTABLE: f"the loop on {plant} {instability(self.radius, bool(self.tick))}",
            Ending.DIVERGED: f"a trajectory of {plant} diverges",
            Ending.RESTLESS: (
                f"{plant} has not settled after {span}: it is in a limit cycle, or "
                "very slow. Give a duration or a discount"
            ),
            Ending.COSTLY_REST: (
                f"{plant} comes to rest where the stage cost is not zero, so the total is infinite. "
                "Give a `duration` or a `discount`, or set the cost's `goal` and `u_goal` to the "
                "state and input that hold there, and aim the policy at them (`y0`, `u0`). To hold a "
                "reference, it needs integral action and no weight on the input"
            ),
            Ending.STRANDED: (
                f"from some start {plant} comes to rest away from the goal, so the total is infinite. "
                "Give a `duration` or a `discount`, or starts nearer the goal"
            ),
        }[self.ending]


def settle(
    objective: Objective,
    theta: np.ndarray,
    bound: float = math.inf,
    span: tuple[int, int] = (0, MOST_STEPS),
) -> Outcome:
    """The total cost over all time: the horizon doubles, within `span`, until the tail is negligible."""
    discount, tick = objective.discount, _tick(objective)
    # Nothing may move until an input has crossed the longest delay.
    steps = max(span[0], 32, *(2 * batch.state_count for batch in objective.wiring.batches))
    if discount < 1:
        patience = math.log(1e-12) / math.log(discount) / (tick or 1)
    else:
        loops = loops_at(objective, theta, 4096)
        if not loops.stable.all():
            worst = int(loops.growth.argmax())
            return Outcome(Ending.UNSTABLE, plant=worst, radius=loops.growth[worst], tick=tick)
        patience = loops.steps_to_scale(1e12)
    first = earlier = objective.rollouts(theta, steps, bound)
    if earlier.value == math.inf:
        return Outcome(Ending.DIVERGED, steps=steps, plant=_worst(earlier.costs))
    counted, last_tail = objective.weights > 0, np.inf
    while True:
        steps *= 2
        later = objective.rollouts(theta, steps, bound)
        if later.value == math.inf:
            return Outcome(Ending.DIVERGED, steps=steps, plant=_worst(later.costs))
        tails = objective.weights * abs(later.costs - earlier.costs)
        tail, motion = tails.sum(), _motion(objective, first, earlier, later, counted)
        negligible = tail <= _NEGLIGIBLE * np.vdot(objective.weights, abs(later.costs))
        if negligible and (motion < 1e-4 or steps > patience):
            return Outcome(Ending.SETTLED, later.value, steps)
        if (
            discount == 1
            and motion < (1e-5 if tick else 1e-9)
            and steps > patience
            and tail > 1.99 * last_tail
        ):
            if (tails <= 1e-24 * steps * objective.weights).all():  # rounding in the equilibrium
                return Outcome(Ending.SETTLED, later.value, steps)
            plant = _worst(tails)
            expected = abs(loops.costs[plant]) * objective.weights[plant].sum() * steps / 2
            ending = Ending.COSTLY_REST if expected > 1e-6 * tails[plant].sum() else Ending.STRANDED
            return Outcome(ending, steps=steps, plant=plant)
        if 2 * steps > span[1]:
            return Outcome(Ending.RESTLESS, steps=steps, plant=_worst(tails), tick=tick)
        earlier, last_tail = later, tail


def _motion(
    objective: Objective, first: Rollouts, earlier: Rollouts, later: Rollouts, counted: np.ndarray
) -> float:
    """How far the states moved in the second half, as a share of their scale."""
    motion = 0.0
    for batch, *ends in zip(
        objective.wiring.batches, first.ends, earlier.ends, later.ends, strict=True
    ):
        scale = max(
            abs(objective.starts).max(initial=0), abs(ends[0]).max(), abs(ends[2]).max(), 1e-300
        )
        motion = max(motion, abs(ends[2] - ends[1])[counted[batch.places]].max(initial=0) / scale)
    return motion


def _worst(costs: np.ndarray) -> int:
    return int(np.nan_to_num(costs, nan=np.inf).max(axis=1).argmax())
