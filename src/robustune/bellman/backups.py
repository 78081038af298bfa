"""Sweeps over a grid: choosing each point's input (eq. 52), and backing its values up (eq. 53)."""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from robustune import compiler
from robustune.bellman.lattice import Lattice, Place
from robustune.bellman.stage import Stage, cheapest, held
from robustune.describing.leaves import clipped
from robustune.policies.blocks import taken
from robustune.policies.grids import Axis
from robustune.policies.policy import Limits, shown
from robustune.problem.loop import ClosedLoop

_MOST_HASTE = 1000


class Move(NamedTuple):
    """Where one plant goes from one point."""

    cost: Any
    place: Place  # a corner below 0 has left the grid for good
    haste: Any  # how many moves it takes, on average, to be anywhere else


@dataclass(frozen=True, eq=False)
class Backups:
    """The programs. Their tables have the finest grid's length for each plant, at every level."""

    stage: Stage
    axes: Sequence[Axis]
    limits: Limits
    reach: np.ndarray  # of a nudge to each input
    outside: float | None  # what leaving the grid costs, if that ends the run
    order: int
    actions: int

    @property
    def length(self) -> int:
        return math.prod(len(axis.points) for axis in self.axes)

    @cached_property
    def evaluation(self) -> compiler.Program:
        identity = Backups._swept, self.outside is None
        return compiler.compile(self._swept, (None, None, None, None, 0, 0), identity=identity)

    @property
    def identity(self) -> Hashable:
        """All that `improved` compiles in."""
        axes = ((axis.points.tobytes(), axis.periodic) for axis in self.axes)
        return (
            *axes,
            np.array([*self.limits, self.reach]).tobytes(),
            self.outside,
            self.order,
            self.actions,
        )

    def _later(self, lattice: Lattice, V: Array, place: Place) -> Array:
        later = lattice.blend(V, place)
        return later if self.outside is None else jnp.where(place.corner < 0, 0.0, later)

    def _swept(
        self, first: Array, last: Array, sizes: Any, fade: Array, V: Array, moves: Move
    ) -> Array:
        """V = L + γ V(F) for one plant, in place. Sweep n runs backwards along the axes in n's bits.

        A sweep against the flow carries a value along the whole of a trajectory, not one step.
        """
        lattice = Lattice(self.axes, sizes)
        strides = lattice.strides

        def along(i: int, sweep: Array, point: Any, V: Array) -> Array:
            if i == len(sizes):
                cost, place, haste = jax.tree.map(lambda rows: taken(rows, point), moves)
                own = taken(V, point)
                new = own + haste * (cost - own + fade * self._later(lattice, V, place))
                return lax.dynamic_update_index_in_dim(
                    V, new, point, 0, allow_negative_indices=False
                )
            back = (sweep >> i) & 1
            begin, stride = point + back * (sizes[i] - 1) * strides[i], (1 - 2 * back) * strides[i]
            return lax.fori_loop(
                0, sizes[i], lambda j, V: along(i + 1, sweep, begin + j * stride, V), V
            )

        return lax.fori_loop(first, last, lambda sweep, V: along(0, sweep, 0, V), V)

    def improved(
        self,
        V: Array,
        V_x: Array,
        draws: Array,
        drift: Array,
        tries: Array,
        sizes: Any,
        hold: Array,
        fade: Array,
        data: Any,
        x: Array,
        u: Array,
        phase: Array,
    ) -> tuple[Array, Move]:
        """At one point: the best of u, some random inputs, a step downhill and a nudge."""
        stage, lattice, (low, high) = self.stage, Lattice(self.axes, sizes), self.limits
        here = lattice.position(x, wrapped=False)
        point = sum((a + 0.5).astype(int) * b for a, b in zip(here, lattice.strides, strict=True))

        def moves(u: Array) -> tuple[Array, Move]:
            def own(loop: ClosedLoop, plant: Array) -> tuple[Move, Array]:
                following, cost = held(loop, x, u, hold, stage.discount)
                cost = jnp.where(jnp.isfinite(following).all(), cost - taken(drift, plant), jnp.nan)
                there = lattice.position(following)
                place = lattice.place(there)
                stays = math.prod(
                    lax.max(1 - abs(a - b), 0.0) for a, b in zip(here, there, strict=True)
                )
                later = lattice.blend(V, place._replace(corner=place.corner + plant * self.length))
                if self.outside is not None:
                    left = lattice.is_outside(following)
                    cost, stays, later = (
                        cost + left * fade * self.outside,
                        stays * ~left,
                        later * ~left,
                    )
                    place = place._replace(corner=jnp.where(left, -1, place.corner))
                haste = 1 / lax.max(1 - fade * stays, 1 / _MOST_HASTE)
                rise = haste * (cost + fade * later - taken(V, point + plant * self.length))
                return Move(cost, place, haste), rise

            found, rises = stage.each(data, own)
            return stage.weights @ rises, found

        def trial(i: Array, best: Array) -> Array:
            uniform = phase + taken(draws, i)
            uniform -= jnp.floor(uniform)
            far = (low + high) / 2 + (high - low) * 1.1 * (uniform - 0.5)  # so limits are tried too
            near = best + self.reach * 0.5 * (2 * uniform - 1) ** 5
            local = jnp.where(i == self.actions, downhill, near) if self.order else near
            return clipped(jnp.where(i < self.actions, far, local), low, high)

        def Q_u(u: Array) -> Array:
            """L_u + γ V_x F_u, summed over the plants."""

            def own(loop: ClosedLoop, plant: Array) -> Array:
                (following, _), (F_u, L_u) = jax.vmap(
                    lambda du: jax.jvp(lambda u: held(loop, x, u, hold, stage.discount), [u], [du]),
                    out_axes=(None, 0),
                )(np.eye(len(u)))
                place = lattice.place(lattice.position(following), plant * self.length)
                return L_u + fade * F_u @ lattice.blend(V_x, place)

            return stage.weights @ stage.each(data, own)

        if self.order:
            downhill = self._downhill(Q_u, u, draws[-1, 0])
        return cheapest(moves, u, trial, tries)

    def _downhill(self, Q_u: Any, u: Array, draw: Array) -> Array:
        """A gradient step of random length (eq. 31), or Newton's (eq. 32), in the inputs not held back."""
        low, high = self.limits
        # Differences of Q_u are quicker to trace than its derivative, and a step is only a proposal.
        nudges = 1e-6 * np.where(high > low, self.reach, 1)
        trials = u + np.vstack([0 * nudges, np.diag(nudges)])[: 1 + len(u) * (self.order - 1)]
        slope, *nudged = jax.vmap(Q_u)(trials)
        free = ~((u <= low) & (slope > 0) | (u >= high) & (slope < 0))
        own = jnp.where(free, slope, 0.0)
        if self.order == 1:
            scaled = own * self.reach
            return u - self.reach * 1e-3**draw * scaled / jnp.sqrt(scaled @ scaled)
        Q_uu = (jnp.stack(nudged) - slope) / nudges[:, None]
        if len(u) == 1:
            return u - own / Q_uu[0]
        return u - jnp.linalg.solve(jnp.where(free & free[:, None], Q_uu, np.eye(len(u))), own)


class Level:
    """One policy and a value for each plant, on a grid of these sizes, with inputs held so long.

    `u` has shape (points, nu), and `V` (plants, points).
    """

    def __init__(self, backups: Backups, sizes: Sequence[int], hold: int, rng: Any) -> None:
        self.backups, self.sizes, self.hold, self.rng = backups, tuple(sizes), hold, rng
        stage, axes, count = backups.stage, backups.axes, math.prod(sizes)
        shape, self.lines = (len(stage.weights), backups.length), Lattice(axes, sizes).lines()
        self.x = np.stack(np.meshgrid(*self.lines, indexing="ij"), axis=-1).reshape(count, -1)
        self.u = np.tile(np.clip(0.0, *backups.limits), (count, 1))
        self._table, cost, haste, *shares = np.zeros((3 + len(axes), *shape))
        self._moves = Move(cost, Place(np.zeros(shape, int), shares), haste)
        self._slopes = np.zeros((shape[0], shape[1] * bool(backups.order), len(axes)))
        self._draws = np.zeros((backups.actions + 3, stage.nu))
        self.V, self.sweeps = self._table[:, :count], 0
        self.drift = np.zeros(shape[0])  # what each move costs for ever, which V leaves out

        fade, rows = stage.discount**hold, (self.x, self.u, rng.random(self.u.shape))
        self._tables = self._table.ravel(), self._slopes.reshape(-1, len(axes)), self._draws
        self._choose = stage.bind(
            backups.improved,
            (*self._tables, self.drift, 0, sizes, hold, fade),
            rows,
            alike=backups.identity,
        )
        self._evaluate = backups.evaluation.bind(0, 0, sizes, fade, self._table, self._moves)

    def improve(self, share: float = 1.0) -> None:
        """Seek better inputs, at a random share of the points."""
        backups = self.backups
        if backups.order:
            self._differentiate()
        self._draws[:] = self.rng.random(self._draws.shape)
        tries = backups.actions + 1 + bool(backups.order)
        u, moves = self._choose(*self._tables, self.drift, tries, steps=self.hold * tries)
        if share < 1:
            self.follow(np.where(self.rng.random((len(u), 1)) < share, u, self.u))
        else:
            self._keep(u, moves)

    def follow(self, u: np.ndarray) -> None:
        self.u[:] = u
        self._keep(*self._choose(*self._tables, self.drift, 0, steps=self.hold))

    def evaluate(self, sweeps: int) -> None:
        """With no discount and no way out, values are relative to the least of them.

        If that one moves, each step is charged less, by as much as holds it still.
        """
        count, costs = len(self.u), self._moves.cost[:, : len(self.u)]
        V = self._evaluate(self.sweeps, self.sweeps + sweeps, steps=sweeps * count)[:, :count]
        if self.backups.stage.discount == 1 and self.backups.outside is None:
            plants, least = np.arange(len(V)), V.argmin(axis=1)
            moved = V[plants, least] - self.V[plants, least]
            if (abs(moved) > 1e-9 * V.max(axis=1)).any():
                kept, costs[:], self.V[:] = costs.copy(), 1, 0
                steps = self._evaluate(self.sweeps, self.sweeps + sweeps, steps=sweeps * count)
                less = np.maximum(moved / steps[plants, least], kept.min(axis=1))[:, None]
                V, costs[:] = V - less * steps[:, :count], kept - less
                self.drift = self.drift + less[:, 0]
            V -= V.min(axis=1, keepdims=True)
        self.V[:], self.sweeps = V, self.sweeps + sweeps

    def _keep(self, u: np.ndarray, moves: Move) -> None:
        if not np.isfinite(moves.cost).all():
            point, plant = np.argwhere(~np.isfinite(moves.cost))[0]
            raise ValueError(
                f"At x={shown(self.x[point])} and u={shown(u[point])}, the cost or the next state of "
                f"{self.backups.stage.wiring.names[plant]} is not finite, and no input tried was "
                "better. Keep the grid where the model holds, and give a finite cost to what is barred."
            )
        self.u[:] = u
        for kept, new in zip(jax.tree.leaves(self._moves), jax.tree.leaves(moves), strict=True):
            kept[:, : len(u)] = new.T

    def _differentiate(self) -> None:
        """V_x by central differences, and one-sided ones at the ends."""
        V = self.V.reshape(-1, *self.sizes)
        for i, (axis, line) in enumerate(zip(self.backups.axes, self.lines, strict=True)):
            slope = np.gradient(V, line[1] - line[0] if axis.spacing else line, axis=i + 1)
            self._slopes[:, : len(self.u), i] = slope.reshape(self.V.shape)
