"""The length of the next step: short enough to be accurate, and ending at the first crossing.

Nothing here is differentiated.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from robustune.integration.branches import Held
from robustune.integration.flow import Pace
from robustune.integration.steppers import Stepper

SHARP = 1e-11  # crossings are found to this share of the time scale
_SHORTEST = 1e-14
_MOST_TRIALS = 200


class Gaps(NamedTuple):
    """The margins at one time, and their rates."""

    m: Array
    d: Array

    @staticmethod
    def at(held: Held, t: Array, y: Array, modes: Array) -> Gaps:
        if not modes.size:
            return Gaps(modes, modes)
        along = jnp.ones(()), held(t, y, modes).rates
        return Gaps(*jax.jvp(lambda t, y: held(t, y, modes).margins, (t, y), along))


class Stride(NamedTuple):
    """A trial, and what the trials before it have shown."""

    h: Array
    natural: Array  # the length that accuracy asks for
    short: Array  # a length that falls short of every crossing
    long: Array  # one that passes some crossing, or infinity
    trials: Array
    done: Array
    y: Array
    gaps: Gaps  # at its end
    hits: Array  # the margins that run out there
    is_stiff: Array


class Bend(NamedTuple):
    """The parabola through each margin's rates at both ends of a step."""

    curvature: Array
    turns: Array  # whether it has a lowest point inside
    when: Array
    lowest: Array

    @staticmethod
    def of(a: Gaps, b: Gaps, h: Array) -> Bend:
        curvature = (b.d - a.d) / h
        when = -a.d / curvature
        lowest = jnp.where(when < h / 2, a.m + a.d * when / 2, b.m - b.d * (h - when) / 2)
        return Bend(curvature, (a.d < 0) & (b.d >= 0), when, lowest)


class Search(NamedTuple):
    """From one point. `scale` is the size that the errors in y are held to a share of."""

    held: Held
    stepper: Stepper
    pace: Pace
    size: int
    t: Array
    y: Array
    modes: Array
    scale: Array
    here: Gaps

    @property
    def span(self) -> Array:
        return jnp.maximum(self.pace.span, self.t)

    def stride(self, natural: Array, stop: Array, running: Array) -> Stride:
        """It is not `done` if no step is accurate enough."""
        (m, d), sharp = self.here, SHARP * self.span
        due = running & jnp.where(d < 0, m <= -sharp * d, m < -sharp * d)
        still = ~running | due.any()
        natural = jnp.minimum(natural, self.pace.longest * self.span)
        h = jnp.where(still, 0.0, jnp.minimum(natural, stop - self.t))
        zero, never = jnp.zeros(()), jnp.full((), jnp.inf)
        first = Stride(h, natural, zero, never, zero, still, self.y, self.here, due, zero > 0)

        def unsettled(s: Stride) -> Array:
            return ~s.done & (s.trials < _MOST_TRIALS) & (s.natural > _SHORTEST * self.span)

        return lax.while_loop(unsettled, self._tried, first)

    def _tried(self, s: Stride) -> Stride:
        t, modes, h = self.t, self.modes, s.h
        y, error, is_stiff = self.stepper(
            lambda t, y: self.held(t, y, modes).rates, t, self.y, h, self.size
        )
        gaps = Gaps.at(self.held, t + h, y, modes)
        excess = error(self.scale + abs(y)) / self.pace.tolerance**2
        excess = jnp.maximum(excess, self._roughness(gaps, h))
        accurate = excess <= 1
        factor = jnp.where(excess < 1e9, jnp.minimum(0.8 / self.stepper.root(excess), 5.0), 0.2)
        cut_short = accurate & (h < s.natural)
        natural = jnp.where(cut_short, s.natural, h * factor)
        tried = s._replace(
            natural=natural, trials=s.trials + 1, y=y, gaps=gaps, is_stiff=jnp.bool_(is_stiff())
        )
        again = tried._replace(h=natural, short=jnp.zeros(()), long=jnp.full((), jnp.inf))
        return _where(accurate, self._aimed(tried), again)

    def _roughness(self, b: Gaps, h: Array) -> Any:
        """Above 1 if a margin is too far from a parabola for its crossings to be seen."""
        if not self.modes.size:
            return 0.0
        a = self.here
        missed = abs(b.m - a.m - h * (a.d + b.d) / 2)
        share = missed / (0.03 * (abs(a.m) + abs(b.m) + h * (abs(a.d) + abs(b.d))))
        counts = (share > 0) & (h > 1e-2 * self.pace.longest * self.span)
        return jnp.where(counts, share**8, 0.0).max()

    def _aimed(self, s: Stride) -> Stride:
        """Newton's method on the first margin to run out, kept inside a bracket."""
        if not self.modes.size:
            return s._replace(done=jnp.bool_(True))
        (m, d), h, sharp = s.gaps, s.h, SHARP * self.span
        landed = (d < 0) & (abs(m) <= -sharp * d)
        passed = (m < 0) & ~landed
        over = passed.any()
        short, long = jnp.where(over, s.short, h), jnp.where(over, h, s.long)
        guess = jnp.where((d < 0) & (passed | ~over), h - m / d, jnp.inf).min()
        guess = jnp.where((short < guess) & (guess < long), guess, (short + long) / 2)
        pinned = long - short < sharp
        done = jnp.where(over, pinned, landed.any() | (long == jnp.inf))
        aimed = s._replace(
            h=jnp.where(done, h, jnp.where(pinned, long, guess)),
            short=short,
            long=long,
            done=done,
            hits=done & (passed | landed),
        )
        # A margin that dips near zero may cross twice unseen, so look at its lowest point.
        bend = Bend.of(self.here, s.gaps, h)
        inside = bend.turns & (bend.when > 1e-3 * h) & (bend.when < (1 - 1e-3) * h)
        dips = inside & (m >= 0) & (bend.lowest < 0.2 * jnp.minimum(self.here.m, m))
        when = jnp.where(dips, bend.when, jnp.inf).min()
        closer = s._replace(h=when, short=jnp.zeros(()), long=jnp.full((), jnp.inf))
        return _where(done & (when < h) & (when > sharp), closer, aimed)


def _where(condition: Array, one: Any, other: Any) -> Any:
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), one, other)
