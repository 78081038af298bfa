"""Running a continuous problem's programs, finely enough, and saying why one failed."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from robustune.describing import inputs
from robustune.integration import DormandPrince, Fault, Rosenbrock, Stepper
from robustune.integration.branches import Hidden
from robustune.integration.flow import MOST_STEPS
from robustune.problem import blame, programs
from robustune.problem.batch import Batch
from robustune.problem.continuous.programs import Course, Endings, Gradient, Products, Totals
from robustune.problem.equilibria import equilibria
from robustune.problem.objective import Objective
from robustune.problem.scenario import Cases
from robustune.problem.wiring import Wiring

T = TypeVar("T")
TICKS = 1024  # in a duration
SEARCHING = 3  # the level at which a search begins
_FINEST = 2e-15
_COUNTERPARTS = {
    programs.totals: Totals,
    programs.gradient: Gradient,
    programs.products: Products,
    programs.products_alone: Products,
}
_REASONS = {
    Fault.DIVERGED: "diverges",
    Fault.UNDEFINED: (
        "has rates or a cost that are not finite. Look for NaN in its data, a division by zero, or "
        "the root or logarithm of a negative number"
    ),
    Fault.TOO_LONG: (
        f"needs more than {MOST_STEPS:,} steps. Shorten the duration, or ask for less `accuracy`"
    ),
    Fault.STIFF: "is too stiff for explicit steps. Leave `stiff` out, or set it to True",
    Fault.GRAZING: (
        "grazes {guard}, so whether it crosses is lost in rounding and there is no derivative. Move "
        "the start or the parameters a little, or give the Event some `smoothing`"
    ),
    Fault.ENDLESS: (
        "switches without end at {guard}. A bounce that dies away needs a phase of contact, and a "
        "relay or dry friction that slides needs a smooth law, such as tanh"
    ),
}


class Failure(NamedTuple):
    fault: Fault
    reason: str


class Integrator:
    """The tuner counts time in ticks, which have nothing to do with the steps taken.

    Each `level` allows a step a 32nd of the error, and half the length, of the one before.
    """

    def __init__(
        self,
        wiring: Wiring,
        cases: Cases,
        duration: float | None,
        until: str | None = None,
        accuracy: float | None = None,
        stiff: bool | None = None,
    ) -> None:
        self.wiring, self.cases, self.duration, self.until = wiring, cases, duration, until
        self.accuracy = 1e-6 if accuracy is None else inputs.number(accuracy, "accuracy")
        if not 1e-10 <= self.accuracy <= 1e-2:
            raise ValueError(f"accuracy is {self.accuracy:g}, but it must be from 1e-10 to 0.01.")
        if stiff not in (None, True, False):
            raise ValueError(
                f"stiff is {stiff!r}, but it must be True, False, or None to find out."
            )
        self.stepper: Stepper = DormandPrince()
        self.level, self._may_stiffen = 1, stiff is not False
        self.failure: Failure | None = None  # the latest, until it is cleared
        self.final_times = np.zeros((len(wiring.names), cases.total))  # of the latest runs
        self._hidden = Hidden.NOTHING  # as far as the runs so far have shown
        self._counts: dict[Any, int] = {}
        self._derivatives: dict[Batch, Any] = {}  # the latest, after their value
        if stiff:
            self._stiffen()

    @functools.cached_property
    def tick(self) -> float:
        """In seconds. For ever, it is a small share of the first loop's usual time constant."""
        if self.duration:
            return self.duration / TICKS
        held, theta = self.cases.held()[0], self.wiring.parameters.theta
        rests = (equilibria(batch, theta, held, None, True) for batch in self.wiring.batches)
        rates = abs(np.concatenate([rest.poles.ravel() for rest in rests]))
        rates = np.sort(rates[rates > 1e-6 * np.nanmax(rates, initial=0)])
        return 2.0 ** round(math.log2(0.02 / rates[(len(rates) - 1) // 2])) if len(rates) else 2**-6

    def course(self, ticks: int, discount: float) -> np.ndarray:
        tolerance, longest = 3 * self.accuracy / 32**self.level, 0.125 / 2**self.level
        span = TICKS * self.tick
        return np.array([*Course(ticks * self.tick, tolerance, span, longest, math.log(discount))])

    @property
    def roughness(self) -> float:
        """Of the cost, as a share of it, since steps are chosen afresh for each θ."""
        return 1e-4 * self.accuracy

    @property
    def is_finest(self) -> bool:
        return self.course(0, 1)[1] < 32 * _FINEST

    def checked(
        self, run: Callable[[], T], agree: Callable[[T, T, float], bool], level: int = 1
    ) -> T:
        """`run()` at the first level from this one at which it agrees with the level before.

        `agree` also gets a difference that is negligible whatever the results' size. It is zero
        until the last level, since a result of pure rounding shows in no other way.
        """
        self.level, self.failure = level - 1, None
        coarse, was_sound = run(), not self.failure
        while True:
            if self.stiffened():
                return self.checked(run, agree, level)
            self.level, self.failure = self.level + 1, None
            fine, is_last = run(), self.is_finest
            if self.failure and self.stiffened():
                return self.checked(run, agree, level)
            if self.failure and self.failure.fault is not Fault.DIVERGED:
                raise ValueError(f"{self.failure.reason}.")
            if self.failure or (was_sound and agree(coarse, fine, 1e-3 * self.accuracy * is_last)):
                return fine
            if is_last:
                raise ValueError(
                    f"The integration cannot reach an accuracy of {self.accuracy:g}: its results still "
                    "change with the finest steps. The loop may be chaotic, or too unstable for one run "
                    "(try tuning.multiple_shooting), or close to grazing a guard. Shorten the duration, "
                    "or ask for less `accuracy`."
                )
            coarse, was_sound = fine, True

    def accurate(self, run: Callable[[], T], theta: np.ndarray, level: int = 1) -> T:
        """Of a run that gives a value, and perhaps its derivatives by θ in rising order."""

        def agree(coarse: Any, fine: Any, negligible: float) -> bool:
            sizes = [float(np.abs(x).max(initial=0)) for x in fine]
            reach = 1 + abs(theta).max(initial=0)
            return not math.isfinite(sum(sizes)) or all(
                np.abs(a - b).max(initial=0)
                <= 3 * self.accuracy * (size + 0.1 * sizes[0] / reach**order) + negligible
                for order, (a, b, size) in enumerate(zip(coarse, fine, sizes, strict=True))
            )

        with np.errstate(all="ignore"):
            return self.checked(run, agree, level)

    def require_derivatives(
        self, run: Callable[..., Any], theta: np.ndarray, found: Any, direction: Any = None
    ) -> None:
        """Finer steps cannot show what a derivative lacks for a hidden branch, but differences can.

        `run(theta, order)` gives results like `found`, whose Hessian may be times a `direction`.
        """
        if len(found) <= self._hidden or not np.isfinite(found[0]):
            return
        scale, product = abs(theta) + 0.01, direction is not None
        along = (
            direction if product else scale * np.random.default_rng(0).uniform(0.5, 1, len(theta))
        )
        reach, share = abs(along / scale).max(initial=0), 100 * max(self.accuracy, 1e-6)

        def is_wrong(order: int) -> bool:
            claimed = found[order] if product and order == 2 else found[order] @ along
            size = abs(claimed) if product and order == 2 else abs(found[order]) @ abs(along)
            allowed = share * (np.max(size) + reach * np.abs(found[order - 1]).max())
            for h in np.array([1e-3, 1e-4, 1e-2]) / reach:
                above, below = (run(theta + d * along, order - 1)[order - 1] for d in (h, -h))
                if not allowed < np.abs((above - below) / (2 * h) - claimed).max() < math.inf:
                    return False
            return True

        level, self.level = self.level, max(self.level, SEARCHING)
        wrong = reach and next(filter(is_wrong, range(self._hidden, len(found))), 0)
        self.level = level
        if wrong:
            raise ValueError(
                f"The {'gradient' if wrong == 1 else 'Hessian'} does not match differences: the rates "
                f"or the cost {'jump' if wrong == 1 else 'bend'} at a branch that cannot be located. It "
                "is in a while_loop, a long loop or a custom_jvp, or feeds a root, a power or a "
                "logarithm. Move it outside those, smooth it, or make it an Event."
            )

    def endings(self, objective: Objective, theta: np.ndarray) -> np.ndarray:
        def run() -> tuple[np.ndarray]:
            finite = np.isfinite(objective.rollouts(theta, TICKS).costs)
            return (np.where(finite, self.final_times, np.nan),)

        return self.accurate(run, theta)[0]

    def stiffened(self) -> bool:
        """Turn to implicit steps, if the latest failure calls for that."""
        calls = self.failure and self.failure.fault is Fault.STIFF and self._may_stiffen
        if calls:
            self._stiffen()
        return bool(calls)

    def _stiffen(self) -> None:
        self.stepper, self._may_stiffen, self._counts = Rosenbrock(), False, {}

    @staticmethod
    def replaces(program: Any) -> bool:
        return program in _COUNTERPARTS or program in blame.PROGRAMS

    def bind(self, batch: Batch, program: Any, leading: Sequence[Any], *rest: Any) -> Any:
        """As `Batch.bind`, for the counterpart of a program in discrete time."""
        cases, weights, summed = rest
        if program in blame.PROGRAMS:
            return functools.partial(self._blame, batch, blame.PROGRAMS.index(program))
        kind, calls = _COUNTERPARTS[program], dict[Any, Any]()

        def called(kind: Any, *args: Any, steps: int) -> tuple[Any, Endings]:
            if (key := (kind, type(self.stepper))) not in calls:
                sums = (summed,) * (2 if kind is Gradient else 3)
                sums = (True, False, False, False) if kind is Totals else sums
                own = kind(self.stepper, self.until)
                calls[key] = batch.bind(own, args, cases, weights, (*sums, False))
            *results, endings = calls[key](*args, steps=steps)
            if kind is Totals:
                self._hidden = min(self._hidden, Hidden(results.pop().min()))
            return tuple(results), Endings.of(endings)

        def swept(theta: np.ndarray, course: np.ndarray, count: int, *more: Any) -> Any:
            """A sweep must know its length. The last run's usually serves; if not, a rollout tells."""
            if count:
                results, endings = called(kind, theta, course, count, *more, steps=count)
                if endings.fault.all():
                    return results, endings
            endings = called(Totals, theta, course, math.inf, steps=10 * count or 1000)[1]
            done = endings.fault == Fault.DONE
            count = with_spares(endings.steps[done].max(initial=0))
            while True:  # rounding may lead the sweep to other steps
                results, own = called(kind, theta, course, count, *more, steps=count)
                if own.fault[done].all():
                    return results, endings
                count *= 2

        def call(theta: np.ndarray, ticks: int, discount: float = 0, *more: Any, steps: int) -> Any:
            course, key = self.course(ticks, discount or leading[2]), (batch, self.level, ticks)
            count = self._counts.get(key, 0)
            if kind is Totals:
                results, endings = called(Totals, theta, course, *more, steps=10 * count or 1000)
            else:
                results, endings = swept(theta, course, count, *more)
                self._derivatives[batch] = results
            if self.note(batch, cases, endings):
                self._counts[key] = with_spares(endings.steps.max())
            return results[::2] if program is programs.products_alone else results

        return call

    def _blame(self, batch: Batch, order: int, steps: int) -> tuple[np.ndarray, np.ndarray]:
        if not order and self.failure and self.failure.fault is Fault.UNDEFINED:
            raise ValueError(f"{self.failure.reason}.")
        value, *_, derivative = self._derivatives.get(batch, (0, 0))
        if order and np.abs(value).max() < 1e100 and not np.isfinite(derivative).all():
            raise ValueError(
                f"The {'second ' * (order - 1)}derivative of the run of "
                f"{self.wiring.names[batch.places[0]]}, or of a plant like it, is not finite, though "
                "its value is. Roots, norms and fractional powers have none at zero: write x @ x for "
                "norm(x)**2, and sqrt(x @ x + 1e-12) for norm(x)."
            )
        return np.zeros((0, 0)), np.zeros((0, 0))

    def note(self, batch: Batch, cases: Cases, endings: Endings, spans: int = 1) -> bool:
        """Whether these runs, each cut into so many spans, all came to their ends."""
        if cases.total == self.cases.total:
            self.final_times[batch.places] = endings.t
        if (worst := endings.fault.max()) <= Fault.DONE.value:
            return True
        plant, case = np.argwhere(endings.fault == worst)[0]
        name, events = self.wiring.names[batch.places[plant]], batch.example.model.core.events
        guards = [f"the guard of {name}.events[{i}]" for i in range(len(events))]
        guards += [guard for guard, event in zip(guards, events, strict=True) if event.smoothing]
        guards += ["the guard `until`"] * bool(self.until)
        kink = "a branch (a comparison, sign or limit) of the plant, policy or cost"
        culprit, t = np.nan_to_num(endings.culprit[plant, case]), endings.t[plant, case]
        guard = guards[int(culprit)] if 0 <= culprit < len(guards) else kink
        where = f" from {'scenarios' if cases.is_driven else 'starts'}[{case // spans}]" * (
            cases.total > spans
        )
        reason = _REASONS[fault := Fault(worst)].format(guard=guard)
        if fault is Fault.UNDEFINED and not t and any(event.changes_phase for event in events):
            reason += ", or a start that ends with a number that no phase has"
        self.failure = Failure(fault, f"At t={t:.6g} the run of {name}{where} {reason}")
        return False


def with_spares(steps: float) -> int:
    """For parameters nearby."""
    return int(1.03 * steps) + 1
