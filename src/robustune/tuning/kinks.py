"""Finishing a search on a kink, such as where an input just touches its limit.

There the gradient jumps, and neither side's vanishes. The point is a minimum if some average of the
gradients close by is zero; otherwise the shortest such average points along the kink.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import numpy as np

from robustune.tuning.landscape import Point
from robustune.tuning.methods import Method


def along_kinks(
    metric: Method,
    here: Point,
    tolerance: float,
    go_on: Callable[[Point], bool],
    brief: bool = False,
) -> tuple[Point, bool, bool]:
    """The last point, whether it is a minimum, and whether more steps would be allowed."""
    landscape = metric.landscape
    metric.look(here)
    if brief and metric.remaining() > 100 * tolerance * abs(here.value):
        return here, False, True
    bundle = [(here, metric.solve(here.gradient))]  # points seen, each with H⁻¹ g
    slack = min(metric.remaining(), 1e-3 * abs(here.value))  # how far "close by" reaches, in cost
    for _ in range(20 if brief else 200 + 30 * min(len(here.theta), 50)):
        bundle = [(p, d) for p, d in bundle if _gap(here, p) <= slack][-2 * len(here.theta) - 10 :]
        gradient, direction = _shortest(bundle)
        gain = gradient @ direction
        if gain <= slack:
            if slack <= tolerance * abs(here.value):
                return here, True, True
            slack = max(slack / 10, tolerance * abs(here.value))
            continue
        length = 1.0
        while True:
            trial = landscape.clipped(here.theta - length * direction)
            if length * gain < 1e-3 * slack:
                return here, False, True
            if landscape.value(trial) < math.inf:
                there = landscape.point(trial, order=1)
                fell = here.value - there.value > max(0.01 * length * gain, 0.01 * slack)
                turns = _gap(here, there) <= slack and there.gradient @ direction < gain / 2
                if (fell or turns) and np.isfinite(there.gradient).all():
                    break
            length /= 3
        if fell and not go_on(here := there):
            return here, False, False
        if not np.array_equal(here.free, metric.here.free):  # it has met or left a bound
            metric.look(landscape.point(here.theta, metric.order))
            bundle = []
        bundle.append((there, metric.solve(there.gradient)))
        if not fell and all(point is not here for point, _ in bundle[-2 * len(here.theta) - 10 :]):
            bundle.append((here, metric.solve(here.gradient)))
    return here, False, True


def _gap(here: Point, other: Point) -> float:
    """How wrong each point's tangent plane is about the other."""
    move, rise = other.theta - here.theta, other.value - here.value
    return abs(other.gradient @ move - rise) + 0.01 * abs(here.gradient @ move - rise)


def _shortest(bundle: Sequence[tuple[Point, np.ndarray]]) -> tuple[np.ndarray, np.ndarray]:
    """The average of the gradients that is least in the metric, and H⁻¹ times it."""
    from scipy.optimize import nnls  # slow to import, and most searches never need it

    gradients = np.array([point.gradient for point, _ in bundle])
    directions = np.array([direction for _, direction in bundle])
    gram = gradients @ directions.T
    sizes, axes = np.linalg.eigh((gram + gram.T) / (2 * abs(gram).max() or 1))
    system = np.vstack([np.sqrt(np.maximum(sizes, 0))[:, None] * axes.T, np.ones(len(bundle))])
    shares, _ = nnls(system, np.eye(len(system))[-1], maxiter=100 * len(bundle))
    shares /= shares.sum()
    return shares @ gradients, shares @ directions
