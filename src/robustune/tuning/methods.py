"""The ways to choose a step. Each has a model of the cost, and a radius within which it trusts it."""

from __future__ import annotations

import math
from collections import deque
from typing import ClassVar

import numpy as np

from robustune.tuning.landscape import Landscape, Point


class Method:
    """`look` comes first at each point; the rest then act on its free parameters alone."""

    order: ClassVar[int] = 1  # of the derivatives that it needs
    sees_curvature: ClassVar[bool] = False  # whether `remaining` can be believed
    most_iterations: ClassVar[int]
    # It gives up when so many steps together gain less than this share of the cost.
    patience = 0, 0.0

    def __init__(self, landscape: Landscape) -> None:
        self.landscape = landscape
        self.radius = 1.0
        self.length = 0.0  # of the last step, in the radius's units

    def look(self, here: Point) -> None:
        self.here, self.gradient = here, here.gradient * here.free
        self._uphill: np.ndarray | None = None

    @property
    def uphill(self) -> np.ndarray:
        """`solve` of the gradient here, worked out once."""
        if self._uphill is None:
            self._uphill = self.solve(self.gradient)
        return self._uphill

    def solve(self, gradient: np.ndarray) -> np.ndarray:
        """The gradient times a positive definite estimate of the inverse Hessian."""
        raise NotImplementedError

    def remaining(self) -> float:
        """How far the cost can still fall, by the model."""
        return 0.5 * self.gradient @ self.uphill

    def step(self) -> np.ndarray:
        self.length = min(self.radius, 1.0)
        return -self.length * self.uphill

    def promise(self, step: np.ndarray) -> float:
        """The fall in cost that the model predicts."""
        return -0.5 * self.gradient @ step

    def corrected(self, trial: np.ndarray, step: np.ndarray) -> np.ndarray | None:
        """A trial that fell short of its promise, moved to make up for what the model missed."""
        return None

    def rejected(self) -> None:
        self.radius = self.length / 4

    def accepted(self, share: float, stretch: float) -> None:
        """The step kept this share of its promise, and then went `stretch` times as far."""
        self.radius = 1.0


class GradientDescent(Method):
    """Δp = -ε V_p (eq. 4), with ε growing after a success and shrinking after a failure."""

    most_iterations = 20_000
    rate = 0.0

    def solve(self, gradient: np.ndarray) -> np.ndarray:
        self.rate = self.rate or _first_rate(self.here)
        return self.rate * gradient

    def accepted(self, share: float, stretch: float) -> None:
        self.rate *= 1.5 * self.length * stretch
        self.radius = 1.0


class QuasiNewton(Method):
    """Limited-memory BFGS."""

    most_iterations = 5_000

    def __init__(self, landscape: Landscape) -> None:
        super().__init__(landscape)
        self.pairs: deque[tuple[np.ndarray, np.ndarray, float]] = deque(maxlen=50)
        self.previous: Point | None = None

    def look(self, here: Point) -> None:
        super().look(here)
        if self.previous is not None:
            s = (here.theta - self.previous.theta) * here.free
            y = (here.gradient - self.previous.gradient) * here.free
            if not np.array_equal(here.free, self.previous.free):
                masked = ((a * here.free, b * here.free) for a, b, _ in self.pairs)
                self.pairs = deque(((a, b, a @ b) for a, b in masked if a @ b > 0), maxlen=50)
            if s @ y > 1e-10 * _norm(s) * _norm(y):
                self.pairs.append((s, y, s @ y))
        self.previous = here

    def solve(self, gradient: np.ndarray) -> np.ndarray:
        if not self.pairs:
            return _first_rate(self.here) * gradient
        q, shares = gradient * self.here.free, []
        for s, y, sy in reversed(self.pairs):
            shares.append(s @ q / sy)
            q -= shares[-1] * y
        _, y, sy = self.pairs[-1]
        q *= sy / _norm(y) / _norm(y)
        for (s, y, sy), share in zip(self.pairs, reversed(shares), strict=True):
            q += (share - y @ q / sy) * s
        return q


class _TrustRegion(Method):
    sees_curvature = True
    most_iterations = 500

    def __init__(self, landscape: Landscape) -> None:
        super().__init__(landscape)
        if landscape.is_tiled:  # each step meets new kinks, so the end game may never come
            self.patience = 10, 1e-6

    def accepted(self, share: float, stretch: float) -> None:
        if share < 0.25:
            self.radius = self.length / 2
        elif share > 0.75:
            self.radius = max(self.radius, 2 * stretch * self.length)


class Newton(_TrustRegion):
    """Δp = -(V_pp + λ I)⁻¹ V_p (eq. 16), with the least λ that keeps the step within the radius.

    Each parameter is measured in the change that would double the cost through its own curvature,
    so neither its units nor the cost's matter.
    """

    order = 2

    def look(self, here: Point) -> None:
        super().look(here)
        assert here.hessian is not None
        self.size = abs(here.value) or abs(here.hessian).max() or 1.0
        H, g = (
            here.hessian[np.ix_(here.free, here.free)] / self.size,
            here.gradient[here.free] / self.size,
        )
        # Where a parameter's own curvature happens to vanish, its slope and couplings set the unit.
        own = np.sqrt(np.maximum(abs(H.diagonal()), g**2 / 4))
        coupled = (abs(H) / np.where(own > 0, own, np.inf)).max(axis=1, initial=0)
        own = np.maximum(own, np.minimum(coupled, np.sqrt(abs(H).max(axis=1, initial=0))))
        units = 1 / np.where(own > 1e-150, own, 1.0)
        self.curvatures, axes = np.linalg.eigh(H * units * units[:, None])
        self.axes = np.zeros((len(here.theta), len(units)))
        self.axes[here.free] = units[:, None] * axes
        self.slopes = self.gradient / self.size @ self.axes
        self.flat = 1e-13 * max(abs(self.curvatures).max(initial=0), 1e-100)

    def solve(self, gradient: np.ndarray) -> np.ndarray:
        return self.axes @ (
            gradient / self.size @ self.axes / np.maximum(abs(self.curvatures), self.flat)
        )

    def remaining(self) -> float:
        downhill = -self.curvatures.min(initial=0)
        return super().remaining() + (self.size * downhill / 2 if downhill > 1e6 * self.flat else 0)

    def step(self) -> np.ndarray:
        shifted = self.curvatures - min(self.curvatures[0], 0) + self.flat
        damping = 0.0
        for _ in range(50):  # Newton's method on 1 / length, which is nearly linear in λ
            move = -self.slopes / (shifted + damping)
            self.length = _norm(move)
            if self.length <= 1.05 * self.radius:
                break
            damping += (self.length / self.radius - 1) / (
                (move / self.length) ** 2 / (shifted + damping)
            ).sum()
        if self.curvatures[0] < -1e6 * self.flat and self.length < 0.9 * self.radius:  # a saddle
            move[0] -= math.copysign(math.sqrt(self.radius**2 - self.length**2), self.slopes[0])
            self.length = self.radius
        self.damped = shifted + damping
        return self.axes @ move

    def corrected(self, trial: np.ndarray, step: np.ndarray) -> np.ndarray | None:
        """A straight step climbs the wall of a curved valley; the same Hessian leads back down."""
        surprise = self.landscape.slope(trial) - self.here.gradient - self.here.hessian @ step
        move = -(surprise / self.size @ self.axes) / self.damped
        return (
            self.landscape.clipped(trial + self.axes @ move) if _norm(move) < self.length else None
        )

    def promise(self, step: np.ndarray) -> float:
        return -(self.gradient + 0.5 * step @ self.here.hessian) @ step


class NewtonCG(_TrustRegion):
    """Newton's step by conjugate gradients on Hessian-vector products, cut off at the radius.

    It works in coordinates of its own. A subclass preconditions it by choosing others.
    """

    def __init__(self, landscape: Landscape) -> None:
        super().__init__(landscape)
        self.radius = 0.0

    def _measure(self, here: Point) -> None:
        """Choose the coordinates."""

    def _outward(self, step: np.ndarray) -> np.ndarray:
        """From those coordinates to θ's."""
        return step

    def _inward(self, gradient: np.ndarray) -> np.ndarray:
        """The transpose of `_outward`."""
        return gradient * self.here.free

    def look(self, here: Point) -> None:
        super().look(here)
        self._measure(here)
        self.slopes = self._inward(self.gradient)
        slope = _norm(self.slopes)
        self.radius = self.radius or ((abs(here.value) or slope) / slope if slope else 0.0)
        self.path = self._path(self.slopes, self.radius)

    def _path(self, gradient: np.ndarray, radius: float) -> list[tuple[np.ndarray, np.ndarray]]:
        """The iterates towards H⁻¹ g, each with its product. They only get longer."""
        size = _norm(gradient)
        x = Hx = np.zeros_like(gradient)
        path, self.complete = [(x, Hx)], True
        if not size:
            return path
        residual = direction = gradient / size
        for count in range(1, min(3 * len(gradient) + 10, 1000)):
            product = self._inward(self.landscape.product(self.here, self._outward(direction)))
            curvature, squared = direction @ product, residual @ residual
            if not curvature > 0:  # downhill without end, or not defined
                reach = 2 * radius / _norm(direction)
                if radius == math.inf:  # as if it curved up as much, or until the cost is gone
                    reach = min(
                        size * squared / np.float64(-curvature if curvature < 0 else 0),
                        (abs(self.here.value) or size) / (size * squared),
                    )
                path.append((x + reach * direction, Hx + reach * np.nan_to_num(product)))
                break
            before, stride = gradient @ x, squared / curvature
            x, Hx = x + size * stride * direction, Hx + size * stride * product
            path.append((x, Hx))
            residual = residual - stride * product
            # Far from the minimum a rough answer does; near it, a flat direction may hide a lot.
            gain, left = gradient @ x, residual @ residual
            rough = min(max(math.sqrt(abs(gain) / (abs(self.here.value) or gain)), 1e-8), 0.1)
            if radius < math.inf and _norm(x) > radius:
                break
            if left < 1e-26 or (left < rough**2 and count * (gain - before) < 0.1 * gain):
                return path
            direction = residual + (left / squared) * direction
        self.complete = False
        return path

    def solve(self, gradient: np.ndarray) -> np.ndarray:
        return self._outward(self._path(self._inward(gradient), math.inf)[-1][0])

    def remaining(self) -> float:
        x, Hx = self.path[-1]
        fall = (self.slopes - 0.5 * Hx) @ x
        return (
            fall
            if self.complete or _norm(x) <= self.radius
            else max(fall, 1e-6 * abs(self.here.value))
        )

    def step(self) -> np.ndarray:
        x, Hx = self.path[-1]
        for (a, Ha), (b, Hb) in zip(self.path, self.path[1:], strict=False):
            if _norm(b) > self.radius:
                along = (b - a) / _norm(b - a)
                reach = math.sqrt((a @ along) ** 2 + self.radius**2 - a @ a) - a @ along
                x, Hx = a + reach * along, Ha + reach / _norm(b - a) * (Hb - Ha)
                break
        self.length, self.planned = _norm(x), (-self._outward(x), (self.slopes - 0.5 * Hx) @ x)
        return self.planned[0]

    def promise(self, step: np.ndarray) -> float:
        planned, fall = self.planned
        if abs(step - planned).max() <= 1e-6 * abs(planned).max():
            return fall
        return -(self.gradient + 0.5 * self.landscape.product(self.here, step)) @ step


def _first_rate(here: Point) -> float:
    """An ε that, by the slope alone, takes a tenth off the cost."""
    slope = _norm(here.gradient * here.free)
    return 0.1 * (abs(here.value) or slope) / slope / slope if slope else 1.0


def _norm(vector: np.ndarray) -> float:
    """Safe at any scale of cost."""
    largest = abs(vector).max(initial=0)
    return float(largest * np.linalg.norm(vector / largest)) if largest else 0.0
