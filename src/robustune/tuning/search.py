"""The one iteration that every method runs, and the verdict on where it ends."""

from __future__ import annotations

import enum
import math
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from robustune.tuning.blocks import BlockNewton, BlockNewtonCG
from robustune.tuning.kinks import along_kinks
from robustune.tuning.landscape import Landscape, Point
from robustune.tuning.methods import GradientDescent, Method, Newton, NewtonCG, QuasiNewton

ROUNDING = 1e-15  # changes below this share of the cost mean nothing
_LARGEST_DENSE = 200


class Stop(enum.Enum):
    MINIMUM = "converged"
    KINK = "converged, on a kink of the cost"
    BUDGET = "not converged: the iteration limit was reached"
    STALLED = "not converged: stalled, since no step lowers the cost as its derivatives predict"
    SEAM = (
        "not converged: stalled where trajectories pass from one piece of the policy to another, "
        "and the cost jumps or bends"
    )
    FLAT = (
        "not converged: the cost does not depend on the parameters here. Is every input "
        "saturated, or does every start lie at the goal?"
    )
    OVERFLOW = "not converged: the cost's derivatives overflow"
    UNDEFINED = "not converged: the cost has no second derivative here"

    @property
    def converged(self) -> bool:
        return self in (Stop.MINIMUM, Stop.KINK)


class Found(NamedTuple):
    point: Point
    stop: Stop


# Told of each accepted point; answers whether another step may be taken.
Observer = Callable[[Point], bool]


def minimise(
    landscape: Landscape, method: type[Method], theta: np.ndarray, tolerance: float, go_on: Observer
) -> Found:
    """Search, and call it converged only once the curvature confirms that little is left.

    A run that lands on an unstable equilibrium makes a pit too narrow to mean anything, so the search
    is tried again from outside such a one.
    """
    found = _confirmed(landscape, method, theta, tolerance, go_on)
    at = found.point
    if (
        not found.stop.converged
        or at.hessian is None
        or not is_needle(at.theta, at.value, at.hessian)
    ):
        return found
    way = 0.01 * np.random.default_rng(0).normal(size=len(theta))
    outside = min((landscape.clipped(at.theta * (1 + x)) for x in (way, -way)), key=landscape.value)
    if not landscape.value(outside) <= at.value + 10 * abs(at.value):
        return found
    other = _confirmed(landscape, method, outside, tolerance, go_on)
    return other if other.point.value < at.value - 1e-6 * abs(at.value) else found


def is_needle(theta: np.ndarray, value: float, hessian: np.ndarray) -> bool:
    """Whether the curvature says that a change in θ's eighth digit would double the cost."""
    return bool((abs(hessian.diagonal()) * theta**2).max() > 1e16 * abs(value) > 0)


def _confirmed(
    landscape: Landscape, method: type[Method], theta: np.ndarray, tolerance: float, go_on: Observer
) -> Found:
    found = descend(method(landscape), theta, tolerance, go_on)
    if found.stop is Stop.UNDEFINED:
        return descend(QuasiNewton(landscape), found.point.theta, tolerance / 100, go_on)
    if found.stop not in (Stop.MINIMUM, Stop.STALLED):
        return found
    exact = method
    if not method.sees_curvature:
        iterative = BlockNewtonCG if landscape.has_blocks else NewtonCG
        exact = Newton if len(theta) <= _LARGEST_DENSE else iterative
    if method is GradientDescent:  # which stays plain: the curvature only judges it
        judged = descend(
            exact(landscape), found.point.theta, 100 * tolerance, lambda _: False, most=0
        )
        return Found(found.point, Stop.STALLED if judged.stop is Stop.BUDGET else judged.stop)
    if exact is not method:
        polished = descend(exact(landscape), found.point.theta, tolerance, go_on)
        if polished.stop is Stop.UNDEFINED and method is BlockNewton:  # its model is no judge
            return descend(QuasiNewton(landscape), found.point.theta, tolerance / 100, go_on)
        found = found if polished.stop is Stop.UNDEFINED else polished
    if found.stop is not Stop.STALLED or landscape.is_smooth:
        return found
    stalled = Stop.SEAM if landscape.is_tiled else Stop.STALLED
    if landscape.jumps:
        return Found(found.point, stalled)
    metric = exact(landscape)
    here = landscape.point(found.point.theta, exact.order)
    if here.hessian is not None and not np.isfinite(here.hessian).all():
        return found
    # Where every solve is a run of products and kinks are countless, only the last bit is sought.
    brief = landscape.is_tiled and exact.order == 1
    point, at_minimum, may_go_on = along_kinks(metric, here, max(tolerance, 1e-9), go_on, brief)
    return Found(point, Stop.KINK if at_minimum else stalled if may_go_on else Stop.BUDGET)


def descend(
    method: Method, theta: np.ndarray, tolerance: float, go_on: Observer, most: float = math.inf
) -> Found:
    """Step until the method's own model has no more than `tolerance` of the cost left to gain."""
    landscape = method.landscape
    here = landscape.point(theta, method.order)
    taken, crawling, allowed = 0, 0, True
    span, least = method.patience
    values = deque[float](maxlen=span + 1)
    while True:
        if not np.isfinite(here.gradient).all() or here.value == math.inf:
            return Found(here, Stop.OVERFLOW)
        if here.hessian is not None and not np.isfinite(here.hessian).all():
            return Found(here, Stop.UNDEFINED)
        if _is_flat(landscape, here):
            return Found(here, Stop.FLAT)
        method.look(here)
        remaining = method.remaining()
        small = remaining <= tolerance * abs(here.value)
        if small or not here.free.any() or (here.value == 0 and landscape.never_negative):
            return Found(_polished(method, here) if most and small else here, Stop.MINIMUM)
        if not allowed or taken >= most:
            return Found(here, Stop.BUDGET)
        values.append(here.value)
        slow = len(values) > span and values[0] - here.value < least * abs(here.value)
        trial = _better(method, here) if crawling < 8 and not slow else None
        if trial is None:
            return Found(
                here, Stop.MINIMUM if _is_at_rest(method, here, tolerance) else Stop.STALLED
            )
        there = landscape.point(trial, method.order)
        # A run of steps that gain next to nothing means a kink, which needs another method.
        slight = here.value - there.value < min(1e-3 * remaining, 1e-8 * abs(here.value))
        crawling = crawling + 1 if slight and not landscape.is_smooth else 0
        here, taken = there, taken + 1
        allowed = go_on(here)


def _is_at_rest(method: Method, here: Point, tolerance: float) -> bool:
    """Whether a point from which no step helps, not even along negative curvature, is a minimum."""
    if not method.sees_curvature:
        return False
    newton = method.uphill
    if abs(method.gradient @ newton) <= 2 * tolerance * abs(here.value):
        return True
    # An exact fit has a cost of pure rounding, but its parameters no longer move.
    return (
        0 <= method.remaining() <= 2 * here.value
        and abs(newton).max() <= 1e-10 * abs(here.theta).max()
    )


def _better(method: Method, here: Point) -> np.ndarray | None:
    """Shorten the step until it lowers the cost; lengthen it while the cost keeps falling."""
    landscape = method.landscape
    for _ in range(100):
        step = method.step()
        trial = landscape.clipped(here.theta + step)
        promise = method.promise(trial - here.theta)
        spent = np.array_equal(trial, here.theta + step) and promise <= ROUNDING * abs(here.value)
        if spent or np.array_equal(trial, here.theta):
            return None
        value = landscape.value(trial, bound=here.value) if promise > 0 else math.inf
        trial, value = _corrected(method, trial, value, goal=here.value - 0.75 * promise)
        if here.value - value >= 1e-4 * promise > 0:
            break
        method.rejected()
    else:
        return None
    share, stretch = (here.value - value) / promise, 1.0
    # A parabola with its lowest point at the trial keeps half of what the slope promises.
    enough = 0.6 if method.sees_curvature else 0.8
    promising = here.value - value > enough * here.gradient @ (here.theta - trial)
    while promising and stretch < 1e6:
        further = landscape.clipped(here.theta + 2 * stretch * step)
        lower = landscape.value(further, bound=value)
        if promising := lower < value:
            trial, value, stretch = further, lower, 2 * stretch
    method.accepted(share, stretch)
    return trial


def _corrected(
    method: Method, trial: np.ndarray, value: float, goal: float
) -> tuple[np.ndarray, float]:
    step = trial - method.here.theta
    for _ in range(3):
        mended = method.corrected(trial, step) if goal < value < math.inf else None
        if mended is None or not (lower := method.landscape.value(mended, bound=value)) < value:
            break
        trial, value = mended, lower
    return trial, value


def _polished(method: Method, here: Point) -> Point:
    """One last Newton step, which doubles the digits though the cost can barely tell."""
    if not method.sees_curvature or not here.free.any():
        return here
    trial = method.landscape.clipped(here.theta + method.step())
    noise = 1000 if method.order == 2 else 30  # with a Hessian, the gradient has the last word
    if method.landscape.value(trial) > here.value + noise * ROUNDING * abs(here.value):
        return here
    there = method.landscape.point(trial, order=1)._replace(hessian=here.hessian)
    slope = there.gradient * there.free
    closer = method.order == 1 or slope @ method.solve(slope) <= 2 * method.remaining()
    return there if closer else here


def _is_flat(landscape: Landscape, here: Point) -> bool:
    if here.gradient.any() or (here.value == 0 and landscape.never_negative):
        return False
    if here.hessian is not None:
        return not here.hessian.any()
    return not landscape.product(here, np.random.default_rng(0).normal(size=len(here.theta))).any()
