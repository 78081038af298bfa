"""A flow as a `System`: its action is the choice of a step, and each step ends at most one event.

Step lengths are constants to the sweeps, except where a step ends at a crossing or at the final
time. Differentiating those gives every term of eq. 96-104, and their second derivatives too.
"""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from robustune.integration.branches import Held
from robustune.integration.flow import MOST_STEPS, Fault, Flow, Pace
from robustune.integration.steppers import Stepper
from robustune.integration.stride import SHARP, Bend, Gaps, Search, Stride

_GRAZING = 1e-4  # the share of a step in which a guard would turn back
_RAPID = 1e-7  # the share of the time scale that parts two events of an endless run


class Log(NamedTuple):
    """What steers the run and has no derivative."""

    fault: Any
    culprit: Any  # the margin that is to blame, or that last ran out; or -1
    steps: Any
    stiff_steps: Any
    natural: Any
    peaks: Any  # of |y|
    rapid: Any  # events in a row with next to no time between them
    latest: Any  # the time of the last event
    struck: Any  # for each guard, when it last fired
    speeds: Any  # and how fast it was falling


class State(NamedTuple):
    t: Array
    y: Array
    modes: Array
    log: Log


class Action(NamedTuple):
    h: Array
    y: Array  # where the step ends, with no derivative
    stop: Array
    arrives: Array  # whether it ends at `stop`
    hit: Array  # true for the margin that runs out, if any
    lag: Array  # the time for that margin to fall by 1; or 0 if it ran out by a jump
    log: Log


class Integrated:
    """Its outputs are the cost, the final time, the fault, the culprit and the number of steps."""

    OUTPUTS = 5

    def __init__(self, flow: Flow, stepper: Stepper, pace: Pace) -> None:
        self.flow, self.stepper, self.pace, self._first = flow, stepper, pace, flow.first()
        self.guards = len(flow.ends)

    @functools.cached_property
    def held(self) -> Held:
        return Held.of(self.flow.at, len(self._first))

    def start(self) -> State:
        t, y, pace = jnp.asarray(self.pace.begin, float), self._first, self.pace
        modes = self.held.frozen()(t, lax.stop_gradient(y), None).modes
        zero, none = jnp.zeros(()), jnp.zeros(self.guards)
        natural, peaks = 0.2 * pace.longest * pace.span, abs(lax.stop_gradient(y))
        log = Log(zero, zero - 1, zero, zero, natural, peaks, zero, t, none - 1e100, none)
        return State(t, y, modes, log)

    def act(self, k: Any, z: State, stop: Any = jnp.inf) -> Action:
        t, y, modes, log = lax.stop_gradient(z)
        held, size, stop = self.held.frozen(), self.flow.size, jnp.minimum(stop, self.pace.end)
        floor = jnp.where(np.arange(len(y)) < size, 1e-3 * log.peaks[:size].max(), 0) + 1e-12
        here, running = Gaps.at(held, t, y, modes), log.fault == Fault.RUNNING
        search = Search(held, self.stepper, self.pace, size, t, y, modes, log.peaks + floor, here)
        s = search.stride(log.natural, stop, running)
        numbers = np.arange(len(modes))
        first = jnp.where(s.hits, numbers, len(modes)).min(initial=len(modes))
        hit, arrives = numbers == first, running & s.done & (s.h >= stop - t)
        m, d = (jnp.where(hit, x, 0).sum() for x in s.gaps)
        lag = jnp.where((d < 0) & (abs(m) <= -10 * SHARP * search.span * d), -1 / d, 0.0)
        following = self._logged(search, s, hit, arrives & (stop == self.pace.end), log)
        log = Log(*(jnp.where(running, a, b) for a, b in zip(following, log, strict=True)))
        moves = s.done & (log.fault != Fault.ENDLESS)
        return Action(
            jnp.where(moves, s.h, 0.0), jnp.where(moves, s.y, y), stop, arrives, hit, lag, log
        )

    def _logged(self, search: Search, s: Stride, hit: Array, is_last: Array, log: Log) -> Log:
        n, t, span, modes = self.guards, search.t + s.h, search.span, search.modes
        armed, strikes, (_, d) = modes[:n] > 0, self.flow.strikes, s.gaps
        fired, rate = hit[:n] & armed, d[:n]
        bend = Bend(*(x[:n] for x in Bend.of(search.here, s.gaps, s.h)))
        slow = bend.curvature * _GRAZING * s.natural
        skims = bend.turns & (bend.lowest < slow * _GRAZING * s.natural / 2)
        grazes = strikes & armed & (s.h > 0) & ((fired & (-rate < slow)) | skims)
        # A jump that leaves its guard at rest on zero, and sinking, would have to come again at once.
        m0, d0 = (abs(x[:n]) for x in search.here)
        rests = (m0 < 10 * SHARP * span * log.speeds) & (d0 < _GRAZING * log.speeds)
        sinks = rests & ~armed & (rate > d0) & (search.t - log.struck < _RAPID * span)
        endless = strikes & (sinks | (fired & (t - log.struck < 10 * _RAPID * span)))
        rapid = jnp.where(t - log.latest < _RAPID * span, log.rapid + hit.any(), 0.0)
        steps, stiff_steps = log.steps + 1, log.stiff_steps + s.is_stiff
        # A run may be one span of a longer one, which is then as stiff as this is.
        share = jnp.minimum((self.pace.end - self.pace.begin) / self.pace.span, 1)
        too_many = steps + (self.pace.end - t) / s.natural > share * MOST_STEPS
        sizes, peaks = abs(search.y[: search.size]), log.peaks[: search.size]
        is_wild = ((sizes >= peaks) & (sizes > 1e6 * self._size_of_start())).any()
        faults = {
            Fault.DIVERGED: ~(abs(s.y).max() < 1e150) & s.done | ~s.done & is_wild,
            Fault.UNDEFINED: ~s.done,
            Fault.ENDLESS: endless.any() | (rapid > 4 + 3 * len(modes)),
            Fault.GRAZING: grazes.any(),
            Fault.DONE: (is_last & ~hit.any()) | (fired & self.flow.ends).any(),
            Fault.STIFF: (stiff_steps > 20 + 2000 * share + steps / 2) & too_many,
            Fault.TOO_LONG: steps >= MOST_STEPS,
        }
        fault = jnp.zeros(())
        for code, holds in reversed(faults.items()):
            fault = jnp.where(holds, float(code), fault)
        blamed = jnp.where(
            (endless | grazes).any(), jnp.pad(endless | grazes, (0, len(hit) - n)), hit
        )
        return Log(
            fault,
            jnp.where(blamed, np.arange(len(hit)), -1.0).max(initial=-1),
            steps,
            stiff_steps,
            s.natural,
            jnp.maximum(log.peaks, abs(s.y)),
            rapid,
            jnp.where(hit.any(), t, log.latest),
            jnp.where(fired, t, log.struck),
            jnp.where(fired, -rate, log.speeds),
        )

    def _size_of_start(self) -> Array:
        return 1e-3 + abs(lax.stop_gradient(self._first)[: self.flow.size]).max()

    def advance(self, k: Any, z: State, a: Action) -> State:
        def rates(t: Array, y: Array) -> Array:
            return self.held(t, y, z.modes).rates

        h = jnp.where(a.arrives, a.stop - z.t, a.h)
        return self.after(z, a, self.stepper(rates, z.t, z.y, h, self.flow.size).y)

    def after(self, z: State, a: Action, y: Array) -> State:
        """The state once the step has led to y, and its event has happened."""
        t, modes, n = jnp.where(a.arrives, a.stop, z.t + a.h), z.modes, self.guards
        if not modes.size:
            return State(t, y, modes, a.log)

        def time_left(margins: Array) -> Array:
            return a.lag * jnp.where(a.hit & (a.lag > 0), margins, 0).sum()

        # The crossing is here already, but it moves with the parameters. Heun's step to it, and
        # one correction, are exact to second order in that movement.
        here = self.held(t, y, modes)
        delay = time_left(here.margins)
        mean = (here.rates + self.held(t + delay, y + delay * here.rates, modes).rates) / 2
        t, y = t + delay, y + delay * mean
        delay = time_left(self.held(t, y, modes).margins)
        t, y = t + delay, y + delay * here.rates
        following = jnp.where(a.hit, lax.stop_gradient(here.beyond), modes)
        if not n:
            return State(t, y, following, a.log)
        fired = a.hit[:n] & (modes[:n] > 0)
        jumped, frozen = self.flow.jumped(t, y, fired), self.held.frozen()
        before, fresh = (frozen(*lax.stop_gradient((t, x)), None) for x in (y, jumped))
        # A guard that the jump has moved must be seen above zero before it can fire.
        sides = jnp.where(fresh.guards == before.guards, following[:n], 0.0)
        moved = (jumped != y)[: self.flow.size].any()
        following = jnp.where(moved, jnp.concatenate([sides, fresh.modes[n:]]), following)
        return State(t, jumped, following, a.log)

    def stepped(self, z: State, stop: Any = jnp.inf) -> State:
        """As `advance` after `act`, where no derivative is wanted."""
        a = self.act(0, z, stop)
        return self.after(z, a, a.y)

    def run(self, bound: Any = jnp.inf, most: Any = MOST_STEPS) -> State:
        """To the end, or until the cost so far passes `bound` or the steps pass `most`."""

        def unfinished(z: State) -> Array:
            within = ~(z.y[self.flow.size] > bound) & (z.log.steps <= most)
            return (z.log.fault == Fault.RUNNING) & within

        z = lax.while_loop(unfinished, self.stepped, self.start())
        fault = jnp.where(z.log.fault == Fault.RUNNING, float(Fault.DIVERGED), z.log.fault)
        return z._replace(log=z.log._replace(fault=fault))

    def outputs(self, k: Any, z: State, a: Action, following: State) -> Array:
        return jnp.zeros(self.OUTPUTS)

    def finish(self, k: Any, z: State) -> Array:
        log = z.log
        return jnp.append(self.flow.total(z.t, z.y), jnp.stack([log.fault, log.culprit, log.steps]))
