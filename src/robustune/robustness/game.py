"""The opponent of §22, which chooses a start and the errors so that the loop misses its target."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.flatten_util import ravel_pytree

from robustune import sweeps
from robustune.problem.batch import Trajectory
from robustune.problem.loop import signal_at
from robustune.robustness.disturbance import swept
from robustune.robustness.errors import Errors, direction
from robustune.robustness.flow import Flow, Path, aligned
from robustune.robustness.runs import Run, Setting, Target

# Calls are padded to multiples of this, so that they share one program.
_LANES = {"native": 64, "xla": 256}
_AT_ONCE, _MOST_FORWARDS = 2**15, 256
_MOVES, _REPLIES = 12, 5  # of an opponent that may move the start, and of one that may not
_HABITS = 64


class _Climbing(NamedTuple):
    number: Any  # of moves made
    worst: Any  # squared miss so far
    where: Any
    radius: Any
    stride: Any
    v: Any
    shares: Any
    plan: Any


class Game:
    """One plant. `nominal` has one row for a goal. No run is longer than `capacity` steps."""

    def __init__(
        self, flow: Flow, nominal: Path, errors: Errors, target: Target, steps: int, capacity: int
    ) -> None:
        self.flow, self.nominal, self.errors, self.target = flow, nominal, errors, target
        self.steps, self.capacity = steps, 1 << (capacity - 1).bit_length()
        if errors.size and capacity > _MOST_FORWARDS and "while" in flow.batch.primitives:
            raise ValueError(
                "A model with a while_loop is differentiated forwards, which serves additive errors for "
                f"only {_MOST_FORWARDS} steps. Give a short `duration` and a `target`, or use lax.scan."
            )
        self.states, self._sight = nominal.x.shape[1], steps // 2 + 1 if target.whole else steps
        self.size = self.states + flow.size  # of a point

    def setting(self, first: int = 0, **changes: Any) -> Setting:
        follows, (centre, root, whole, _) = float(len(self.nominal.z) > 1), self.target
        usual = Setting(first, self.steps - first, follows, 1.0, float(whole), centre, root)
        return usual._replace(**changes)

    def attack(
        self,
        setting: Setting,
        rng: np.random.Generator,
        centres: np.ndarray,
        spans: Any = None,
        *,
        limits: Any = (-np.inf, np.inf),
        enough: float = 1.0,
    ) -> tuple[np.ndarray, np.ndarray]:
        """For each centre, the widest miss that one climb finds, and the nearest point that misses.

        `spans` is `(axes, radii)`: then the start may be `centre + radius * axes @ v` for |v| ≤ 1.
        Rows and axes that are too short are of the nominal state alone, which stays within `limits`.
        """
        count, errors, size = len(centres), self.errors, self.size
        axes, radii = spans or (np.zeros((1, 1)), np.zeros(count))
        moves = _MOVES if spans else _REPLIES if errors and setting.on else 1
        v = rng.normal(size=(count, size)) * (np.arange(size) < axes.shape[1])
        v /= np.linalg.norm(v, axis=1, keepdims=True)
        # Neighbours begin with opposite parameters. If the end is fixed, every other pair aims at it alone.
        number, pairs = np.arange(count), (count + 1) // 2
        signs = np.where(number % 2, -1.0, 1.0)[:, None]
        habits = errors.habits(_HABITS, self._scales(centres, axes, radii), rng)
        shares = (
            rng.uniform(-1.5, 1.5, (pairs, len(errors.ranges))).repeat(2, axis=0)[:count] * signs
        )
        low, high = (
            _padded(np.broadcast_to(x, self.states), size, fill=f)
            for x, f in zip(limits, (-np.inf, np.inf), strict=True)
        )
        # With no errors to choose along the way, the early steps show well enough where to move the start.
        sight = min(setting.steps, self._sight if not errors.size else setting.steps) * (moves > 1)
        leading = setting, moves, sight, enough**2, _padded(axes, size, size), low, high, habits
        each = (
            _padded(centres, count, size),
            radii,
            v,
            (shares.clip(-1, 1) + 1) / 2,
            2 * rng.integers(_HABITS // 2, size=count),
            (number + 1) // 2 % 2 * (1.0 - setting.arrives),
        )
        squares, points = self._each(self._climb, leading, each, setting.steps)
        return np.sqrt(squares), points[:, : centres.shape[1]]

    def _run(self, *args: Any) -> Run:
        return Run(self.errors, self.nominal, self.target, *args)

    def _scales(self, centres: np.ndarray, axes: np.ndarray, radii: np.ndarray) -> np.ndarray:
        """How far each nominal state usually begins from its path; or 1 if it begins on it."""
        reach = np.linalg.norm(_padded(axes, self.size, self.size)[: self.states], axis=1)
        scales = np.ptp(centres, axis=0) / 2 + reach * radii.mean()
        return np.where(scales > 0, scales, 1)

    def hop(
        self, setting: Setting, x: np.ndarray, shares: np.ndarray, units: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """From each nominal state under one steady error: the miss, and the last nominal state."""
        squares, ends = self._each(
            self._hop, (setting, shares, units), (_padded(x, len(x), self.size),), 1
        )
        return np.sqrt(squares), ends

    def leverage(self) -> np.ndarray:
        """How the errors' units and shares move the next state, from the goal."""
        leading = self.flow.theta, self.setting(anchored=1.0)
        return self.flow.batch.bind(self._leverage, leading, self.flow.cases)(steps=1)[0]

    def _leverage(self, own: Trajectory, theta: Array, setting: Setting, _: None) -> Array:
        loop, size = aligned(own.at(theta)), self.errors.size
        point = jnp.append(self.nominal.x[0], np.zeros(self.flow.size))

        def following(choice: Array) -> Array:
            run = self._run(loop, setting, point, choice[size:] + 0.5, None)
            return ravel_pytree(run.advance(jnp.int64(0), run.start(), choice[:size]))[0]

        return jax.vmap(lambda d: following(d / 2) - following(-d / 2))(
            jnp.eye(size + len(self.errors.ranges))
        ).T

    def _each(self, program: Any, leading: Any, each: Any, steps: int) -> list[np.ndarray]:
        count, parts, block = len(each[0]), [], _LANES[self.flow.batch.executors[0]]
        for begin in range(0, count, _AT_ONCE):
            lanes = min(_AT_ONCE, -(-(count - begin) // block) * block)
            rows = np.arange(begin, begin + lanes).clip(max=count - 1)
            own = tuple(x[None, rows] for x in each)
            parts.append(
                self.flow.batch.bind(program, (self.flow.theta, *leading), self.flow.cases, own)(
                    steps=steps
                )
            )
        return [np.concatenate(rows, axis=1)[0, :count] for rows in zip(*parts, strict=True)]

    def _hop(
        self,
        own: Trajectory,
        theta: Array,
        setting: Setting,
        shares: Array,
        units: Array,
        each: Any,
    ) -> Any:
        units = self.errors.farthest(units, units) if self.errors.size else units
        run = self._run(aligned(own.at(theta)), setting, each[0], shares, lambda k, z: units)
        return run.played()[:2]

    def _climb(self, own: Trajectory, theta: Array, setting: Setting, *args: Any) -> Any:
        """Everything follows the direction of its gradient in ever shorter steps, and a start that fails
        is drawn inward. Errors begin as rehearsed. If they aim at the end alone, they go
        straight to their bounds."""
        (
            moves,
            sight,
            enough,
            axes,
            low,
            high,
            habits,
            (centre, radius, v, shares, habit, at_end),
        ) = args
        loop, errors = aligned(own.at(theta)), self.errors
        weights, first_plan = jnp.stack([1 - at_end, 1, 0, 0]), jnp.zeros((1, 0))
        if errors.size:
            run = self._run(
                loop, setting, jnp.clip(centre + radius * (axes @ v), low, high), shares, None
            )
            steady = jnp.tile(errors.farthest(*[habits[habit, :, 0]] * 2), (self.capacity, 1))
            first_plan = run.rehearsed(habits, habit, at_end, sight, steady)

        def move(now: _Climbing) -> _Climbing:
            def build(p: Any) -> Run:
                return self._run(loop, setting, p[0], p[1], lambda k, z: signal_at(p[2], k, 0))

            point, plan = jnp.clip(centre + now.radius * (axes @ now.v), low, high), now.plan
            miss = build(p := (point, now.shares, plan)).played()[0]
            horizon = sweeps.Horizon(sight, None)
            V_point, V_shares, ways = swept(own, build, p, horizon, weights)[1]
            if errors.size:
                share = jnp.where(at_end > 0, 1, now.stride / 2)
                plan += share * (jax.vmap(errors.farthest)(ways, plan) - plan)
            v = now.v + now.stride * direction(V_point @ axes)
            shares = now.shares + now.stride / 2 * ((V_shares > 0) * 1.0 - (V_shares < 0))
            return _Climbing(
                now.number + 1,
                jnp.maximum(miss, now.worst),
                jnp.where(miss > jnp.minimum(now.worst, enough), point, now.where),
                jnp.where(miss > enough, 0.85 * now.radius, now.radius),
                0.7 * now.stride,
                v / jnp.sqrt(jnp.maximum(v @ v, 1)),
                jnp.clip(shares, 0, 1),
                plan,
            )

        def goes_on(now: _Climbing) -> Array:
            return (now.number < moves) & ((now.worst <= enough) | (now.radius > 0))

        first = _Climbing(0, -1.0, centre, radius, 2.0, v, shares, first_plan)
        end = lax.while_loop(goes_on, move, first)
        return end.worst, end.where


def _padded(x: np.ndarray, *shape: int, fill: float = 0.0) -> np.ndarray:
    return np.pad(
        x.astype(float),
        [(0, a - b) for a, b in zip(shape, x.shape, strict=True)],
        constant_values=fill,
    )


class Judge:
    """The games of all the plants, from one step on and within limits. A start must win them all."""

    def __init__(
        self,
        games: list[Game],
        first: int,
        limits: np.ndarray,
        rng: np.random.Generator,
        show: Callable[[str], None],
    ) -> None:
        self.games, self.first, self.limits, self.rng = games, first, limits, rng
        self.tried, self._show = 0, show

    def wait(self, factor: float) -> None:
        for game in self.games:
            game.steps = round(game.steps * factor)

    def fails(self, x: np.ndarray) -> np.ndarray:
        failed, tries = np.zeros(len(x), bool), self.games[0].errors.tries
        for game in self.games:
            if len(left := np.flatnonzero(~failed)):
                misses, _ = game.attack(
                    game.setting(self.first), self.rng, x[left].repeat(tries, axis=0)
                )
                failed[left] = (misses > 1).reshape(-1, tries).any(axis=1)
        self.tried += len(x)
        self._show(f"Estimating the basin: {self.tried:,} starts tried")
        return failed

    def search(self, centres: np.ndarray, axes: np.ndarray, radii: np.ndarray) -> np.ndarray:
        """The starts that fail, from one climb within each ellipsoid."""
        found = []
        for game in self.games:
            misses, points = game.attack(
                game.setting(self.first), self.rng, centres, (axes, radii), limits=self.limits
            )
            found.append(points[misses > 1])
        return np.vstack(found)

    def inside(self, x: np.ndarray) -> np.ndarray:
        return ((x >= self.limits[0]) & (x <= self.limits[1])).all(axis=-1)
