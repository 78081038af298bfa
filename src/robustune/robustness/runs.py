"""One run of a loop towards its target, under errors that an opponent sets (§22)."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.flatten_util import ravel_pytree

from robustune import sweeps
from robustune.problem.loop import ClosedLoop, signal_at
from robustune.robustness.errors import Errors
from robustune.robustness.flow import Path

_TRIED, _STAGES = 8, 5  # new habits at each stage of a rehearsal, which lasts 1/5 of the time left


class Target(NamedTuple):
    """The loop misses by the norm of `root @ (its last state - centre)`, and succeeds up to 1."""

    centre: np.ndarray
    root: np.ndarray
    whole: bool = False  # whether that is of all its states, or of the nominal ones
    is_box: bool = False  # whether the norm is the largest entry


class Setting(NamedTuple):
    """What the runs of one call share."""

    first: Any
    steps: Any
    anchored: Any  # whether hidden states begin as on the nominal path, or as `simulate` has them
    on: Any  # 0 turns the errors off
    arrives: Any  # whether a run ends as soon as it is within the target
    centre: Any
    root: Any


@dataclass(frozen=True)
class Run:
    """A `System`, whose outputs are its misses along the way and at the end, its steps and its arrivals."""

    errors: Errors
    nominal: Path
    target: Target  # of which only the kind counts: `setting` has its numbers
    loop: ClosedLoop
    setting: Setting
    point: Array  # a nominal state, and then an offset to every state
    shares: Array
    units: Any  # a function of the step and the state
    resumed: Any = None  # a state to begin from, in place of the point

    def start(self) -> Any:
        if self.resumed is not None:
            return self.resumed
        z, x = (signal_at(rows, self.setting.first, 0) for rows in self.nominal[:2])
        (_, memory), lift = self.loop.start(), self.loop.member.model.lift
        here, state_of = ravel_pytree((lift(self.point[: len(x)]), memory))
        hidden = z - ravel_pytree((lift(jnp.asarray(x)), memory))[0]
        return state_of(here + self.setting.anchored * hidden + self.point[len(x) :])

    def act(self, k: Array, z: Any) -> Array:
        return self.units(k, z)

    def advance(self, k: Array, z: Any, units: Array) -> Any:
        first, on = self.setting.first, self.setting.on
        return self.errors.advance(self.loop, first + k, z, units, self.shares, on)

    def outputs(self, k: Array, z: Any, units: Array, following: Any) -> Array:
        rows = self.nominal.z if self.target.whole else self.nominal.x
        miss = self._miss(following, signal_at(rows, self.setting.first + k + 1, 0)).sum()
        # The logarithm rewards lingering, which leads to saddles and traps; a square only rewards distance.
        return jnp.stack([jnp.log1p(miss), 0, 1, self.setting.arrives * (miss < 0.99)])

    def finish(self, k: Array, z: Any) -> Array:
        parts = self._miss(z, self.setting.centre)
        return jnp.stack([0, parts.max() if self.target.is_box else parts.sum(), 0, 0])

    def played(self) -> tuple[Array, Array, Array, Array]:
        """The squared miss, the last nominal state, how long it lingered, and the steps taken."""
        horizon = sweeps.Horizon(self.setting.steps, None)
        (lingered, miss, steps, _), z = sweeps.rollout(
            self, horizon, jnp.eye(4)[3], jnp.float64(0.5)
        )
        lost = ~(miss < jnp.inf) | ((steps < horizon.steps) & ~(miss < 1))
        taken = jnp.where(steps < horizon.steps, steps, horizon.steps)  # also if it overflowed
        return jnp.where(lost, jnp.inf, miss), self.loop.x(z), lingered, taken

    def rehearsed(
        self, habits: Array, first: Array, at_end: Array, steps: Array, plan: Array
    ) -> Array:
        """The plan, with so many steps of errors that come from following one habit after another.

        At each stage it tries some habits to the end of the run, from the `first` on, and follows the worst
        for a share of the time that it would take. So it can carry a run to a saddle, and then hold it there.
        """

        def stage(carry: tuple[Any, ...]) -> tuple[Any, ...]:
            k, z, plan, current, first = carry
            rest = self.setting._replace(first=self.setting.first + k, steps=self.setting.steps - k)
            run = replace(self, setting=rest, resumed=z)

            def tried(i: Array, best: tuple[Any, ...]) -> tuple[Any, ...]:
                number = jnp.where(i == 0, current, (first + i - 1) % len(habits))
                miss, _, lingered, taken = run._following(habits[number]).played()
                score = jnp.where(rest.arrives > 0, taken, jnp.where(at_end > 0, miss, lingered))
                new = jnp.where(miss > 1, 1e9 + miss, score), number, taken, miss > 1
                return jax.tree.map(lambda a, b: jnp.where(new[0] > best[0], a, b), new, best)

            _, current, taken, wins = lax.fori_loop(
                0, 1 + _TRIED, tried, (-1.0, current, 0.0, False)
            )
            left, run = taken.astype(int), run._following(habits[current])
            ends = (wins & (rest.arrives > 0)) | (left <= k // _STAGES + 1)
            hold = jnp.where(ends, left, jnp.maximum(left // _STAGES, k // (2 * _STAGES)) + 1)

            def advance(i: Array, carry: tuple[Any, Array]) -> tuple[Any, Array]:
                units = run.act(i, carry[0])
                return run.advance(i, carry[0], units), carry[1].at[k + i].set(units, mode="clip")

            z, plan = lax.fori_loop(0, hold, advance, (z, plan))
            return jnp.where(ends, steps, k + hold), z, plan, current, first + _TRIED

        begun = jnp.int64(0), self.start(), plan, first, first
        return lax.while_loop(lambda carry: carry[0] < steps, stage, begun)[2]

    def _following(self, habit: Array) -> Run:
        """With errors at their bounds, on the side that this feedback of the nominal state gives."""

        def units(k: Array, z: Any) -> Array:
            path = signal_at(self.nominal.x, self.setting.first + k, 0)
            return self.errors.farthest(habit[:, 1:] @ (self.loop.x(z) - path), habit[:, 0])

        return replace(self, units=units)

    def _miss(self, z: Any, centre: Array) -> Array:
        state = ravel_pytree(z)[0] if self.target.whole else self.loop.x(z)
        return (self.setting.root @ (state - centre)) ** 2
