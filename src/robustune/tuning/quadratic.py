"""Tuning a linear-quadratic problem: stabilise by easing a discount away, then Newton's method."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from robustune.algebra.feedback import Closed, Regulator
from robustune.problem.quadratic import Quadratics
from robustune.tuning.landscape import Landscape, Point
from robustune.tuning.methods import Method, NewtonCG
from robustune.tuning.run import MORE_STARTS, OutOfIterations, Run, Verdict
from robustune.tuning.search import Found, Stop, descend

_MOST_STARTS = 8  # while none has been stabilised


class Exact(Landscape):
    is_smooth = True

    def __init__(self, quadratics: Quadratics) -> None:
        self.quadratics, self.low, self.high = quadratics, quadratics.low, quadratics.high
        self.never_negative = quadratics.never_negative
        self._hessian_at: tuple[Point, np.ndarray] | None = None

    def value(self, theta: np.ndarray, bound: float = math.inf) -> float:
        value = self.quadratics.evaluate(theta, 0)[0]
        return math.inf if value < 0 and self.never_negative else value  # lost to rounding

    def point(self, theta: np.ndarray, order: int) -> Point:
        return self._point(theta, 0, *self.quadratics.evaluate(theta, order))

    def slope(self, theta: np.ndarray) -> np.ndarray:
        return self.quadratics.evaluate(theta, 1)[1]

    def product(self, at: Point, direction: np.ndarray) -> np.ndarray:
        if self.quadratics.is_direct:
            return self.quadratics.product(at.theta, direction)
        if self._hessian_at is None or self._hessian_at[0] is not at:
            self._hessian_at = at, self.quadratics.evaluate(at.theta, 2)[2]
        return self._hessian_at[1] @ direction


class Alternating(Method):
    """Towards the gain of eq. 121 or 125, which would be best if P and X stayed as they are.

    That is always downhill and needs no Hessian, but it converges slowly.
    """

    landscape: Exact

    def look(self, here: Point) -> None:
        super().look(here)
        H = self.landscape.quadratics.curvature(here.theta, Closed.frozen_hessian)
        H = H * here.free * here.free[:, None]
        self.metric = H + np.diag(np.where(H.diagonal() > 0, 1e-9 * H.diagonal(), 1 - H.diagonal()))
        self.direction = self.solve(self.gradient)

    def solve(self, gradient: np.ndarray) -> np.ndarray:
        return np.linalg.solve(self.metric, gradient)

    def remaining(self) -> float:
        return 0.5 * abs(self.gradient @ self.direction)

    def step(self) -> np.ndarray:
        self.length = self.radius
        return -self.length * self.direction

    def accepted(self, share: float, stretch: float) -> None:
        self.radius = min(2 * self.length * stretch, 1.0)


class Whitened(NewtonCG):
    """In coordinates where the frozen Hessian is near the identity, so that few products are needed.

    That Hessian is a sum of Kronecker products, and one such product stands in for it.
    """

    def _measure(self, here: Point) -> None:
        exact: Any = getattr(self.landscape, "inner", self.landscape)  # under any penalty
        own = self.quadratics = exact.quadratics
        pairs = [pair for loop in own.closed(here.theta) for pair in loop.frozen]
        left = np.sum([a * b.trace() for a, b in pairs], 0)
        right = np.sum([b * a.trace() for a, b in pairs], 0) / (left.trace() or 1)
        coupled = 2 * here.free.sum() > own.fixed.size
        self.left, self.right = (_inverse_root(M, coupled) for M in (left, right))

    def _outward(self, step: np.ndarray) -> np.ndarray:
        own, free = self.quadratics, self.here.free
        return own.gathered(self.left @ own.spread(step * free) @ self.right.T) * free

    def _inward(self, gradient: np.ndarray) -> np.ndarray:
        own, free = self.quadratics, self.here.free
        return own.gathered(self.left.T @ own.spread(gradient * free) @ self.right) * free


def _inverse_root(M: np.ndarray, coupled: bool) -> np.ndarray:
    """T such that T'MT is the identity; or, unless `coupled`, has its diagonal."""
    own = abs(M.diagonal())
    units = 1 / np.sqrt(np.where(own > 1e-24 * own.max(), own, own.max() or 1))
    sizes, axes = np.linalg.eigh(M * units * units[:, None] if coupled else np.eye(len(M)))
    sizes = np.where(abs(sizes) > 1e-12, abs(sizes), 1)  # a direction that nothing excites
    return units[:, None] * axes / np.sqrt(sizes) @ axes.T


def quadratic(
    run: Run, quadratics: Quadratics, theta: np.ndarray, restarts: int, seed: int
) -> Verdict:
    """The best of the minima from θ and from so many random starts."""
    method = run.method
    if quadratics.is_direct and method is NewtonCG:
        run.method = Whitened
    try:
        return _best(run, quadratics, theta, restarts, seed)
    finally:
        run.method = method


def _best(run: Run, quadratics: Quadratics, theta: np.ndarray, restarts: int, seed: int) -> Verdict:
    landscape = Exact(quadratics)
    results: list[tuple[Found, np.ndarray]] = []
    failures: list[np.ndarray] = []
    if _has_one_minimum(quadratics):
        restarts = 0
    with contextlib.suppress(OutOfIterations):
        for tried, start in enumerate(_starts(landscape, theta, results, seed)):
            if tried > (restarts if results else max(restarts, _MOST_STARTS - 1)):
                break
            start = _stabilised(run, quadratics, start, hopeful=not results)
            if landscape.value(start) == math.inf:
                failures.append(start)
                continue
            if results:  # most restarts lead to a minimum already known, so look before finishing
                start = descend(run.method(landscape), start, 1e-3, run.record, most=25).point.theta
                if landscape.value(start) > min(found.point.value for found, _ in results):
                    continue
            results.append((run.finish(landscape, start, share=1 / 4), start))
    if not results:
        closest = min(failures or [run.latest], key=lambda theta: _rate(quadratics, theta))
        status = (
            Stop.BUDGET.value if run.is_spent else "not converged: no stabilising gain was found"
        )
        return Verdict(closest, 0, False, status)
    lowest = min(found.point.value for found, _ in results)
    ties = [result for result in results if result[0].point.value <= lowest + 1e-9 * abs(lowest)]
    best, start = max(ties, key=lambda result: result[0].stop.converged)
    if best.stop is Stop.BUDGET and not run.is_spent:
        best = run.finish(landscape, best.point.theta)
    return _with_every_mode_weighed(run, quadratics, best, start) or Verdict.on(best)


def _has_one_minimum(quadratics: Quadratics) -> bool:
    """True of unconstrained state feedback on one plant."""
    C = quadratics.regulators[0].C
    free = (
        len(quadratics.rows) == quadratics.fixed.size
        and np.isinf([quadratics.low, quadratics.high]).all()
    )
    return bool(len(quadratics.regulators) == 1 and free and np.linalg.matrix_rank(C) == C.shape[1])


def _starts(
    landscape: Exact, theta: np.ndarray, results: list[tuple[Found, np.ndarray]], seed: int
) -> Iterator[np.ndarray]:
    """The user's, and then random ones in opposite pairs, as large as the best so far."""
    yield theta
    rng = np.random.default_rng(seed)
    while True:
        best = (
            min(results, key=lambda result: result[0].point.value)[0].point.theta
            if results
            else theta
        )
        draw = rng.normal(size=len(theta)) * (abs(best) + np.median(abs(best)) if best.any() else 1)
        yield landscape.clipped(draw)
        yield landscape.clipped(-draw)


def _rate(quadratics: Quadratics, theta: np.ndarray) -> float:
    return max(loop.rate for loop in quadratics.closed(theta))


def _stabilised(run: Run, quadratics: Quadratics, theta: np.ndarray, hopeful: bool) -> np.ndarray:
    """Under the problem's own weights, which suit its units; failing that, if `hopeful`, under unit ones."""
    if quadratics.evaluate(theta, 0)[0] < math.inf or not math.isfinite(_rate(quadratics, theta)):
        return theta
    revealed = quadratics.changed(lambda r: r.revealed(1e-3))
    found = _eased(run, revealed, theta, 150 if hopeful else 40)
    differs = not all(r.is_plain for r in quadratics.regulators)
    if hopeful and differs and _rate(quadratics, found) >= 0:
        found = _eased(run, quadratics.changed(Regulator.plain), theta, 150)
    return found


def _eased(run: Run, quadratics: Quadratics, theta: np.ndarray, iterations: int) -> np.ndarray:
    """Damp every mode until the loop is stable, improve the gain, and take away what damping can go."""
    last, rate = len(run.history) + iterations, _rate(quadratics, theta)
    poles = np.concatenate([loop.loop.poles for loop in quadratics.closed(theta)])
    speed = np.median(abs(poles - 1 if quadratics.discrete else poles)) or 1.0
    damping = max(rate, 0) + (gap := max(rate, 0.1 * speed))
    quick = Whitened if run.method is Whitened else Alternating  # whose matrix is dense
    for _ in range(100):
        if len(run.history) >= last:
            break
        landscape = Exact(quadratics.changed(partial(Regulator.damped, rate=damping)))
        theta = descend(quick(landscape), theta, 1e-3, run.record, most=3).point.theta
        if damping - _rate(quadratics, theta) < 1.5 * gap:  # slow going, so use the curvature
            theta = run.rough(landscape, theta)
        rate = _rate(quadratics, theta)
        if rate < -0.1 * damping or damping - rate < 1e-6 * abs(rate) or damping < 1e-9 * speed:
            break
        gap = 0.3 * (damping - max(rate, 0))
        damping = max(rate, 0) + gap
    return theta


def _with_every_mode_weighed(
    run: Run, quadratics: Quadratics, found: Found, start: np.ndarray
) -> Verdict | None:
    """Where the starts or the cost miss a mode, the cost cannot settle its gains. A little weight can."""

    def clearance(theta: np.ndarray) -> float:
        return min(loop.loop.clearance for loop in quadratics.closed(theta))

    def misses_a_mode(theta: np.ndarray, share: float) -> bool:
        rank = np.linalg.matrix_rank
        return quadratics.has_few_starts and all(
            rank(loop.outputs, rtol=share) < rank(loop.regulator.C)
            for loop in quadratics.closed(theta)
        )

    theta, stalled = found.point.theta, quadratics.has_few_starts and found.stop is Stop.STALLED
    if run.is_spent or not (stalled or clearance(theta) < 1e-6 or misses_a_mode(theta, 1e-9)):
        return None
    weighed = run.finish(Exact(quadratics.changed(lambda r: r.revealed(1e-5))), start)
    damped = weighed.point.theta
    if quadratics.evaluate(damped, 0)[0] <= found.point.value + 1e-8 * abs(found.point.value):
        if not misses_a_mode(damped, 1e-9):
            return None
        return Verdict.on(weighed, f"; but some mode is excited by no start, so {MORE_STARTS}")
    if clearance(damped) < 30 * clearance(theta):
        return None
    status = (
        "not converged: the lowest cost lies on the edge of stability, in a mode that no start excites "
        f"or the cost ignores. This policy is kept strictly inside it; {MORE_STARTS}, "
        "or weight on every state and plant"
    )
    return Verdict(damped, 0, False, status)
