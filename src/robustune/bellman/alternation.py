"""`improve`: global steps, which minimise L + V(F) over every input, in turn with `tune` (§13)."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from robustune.bellman.critics import KINDS, Trainer, Training
from robustune.bellman.quadratics import Librarian
from robustune.bellman.region import Region
from robustune.bellman.search import Search, Searcher
from robustune.bellman.stage import Ahead, Stage, at, cheapest, chosen, steps_of
from robustune.bellman.values import Form
from robustune.describing import inputs
from robustune.describing.files import Place
from robustune.describing.inputs import counted
from robustune.describing.leaves import clipped
from robustune.policies.blocks import taken
from robustune.policies.policy import Limits
from robustune.problem import Problem, arguments
from robustune.problem.loop import ClosedLoop
from robustune.problem.scenario import Cases

_FAR_TRIES, _NEAR_TRIES = 16, 12
_SHARES = 1, 0.5, 0.25, 0.1, 0
_TRUSTED = 0.3  # the share by which a quadratic model may promise less than its own V
_STATES, _MODELS, _JUDGES = 1000, 1500, 256


class GlobalStep:
    """Finds the best input at many states, and moves the policy towards those while its `judge` falls."""

    def __init__(
        self,
        stage: Stage,
        form: Form,
        limits: Limits,
        ahead: Ahead,
        judge: Callable[[np.ndarray], float],
    ) -> None:
        self.stage, self.form, self.limits, self.ahead = stage, form, limits, ahead
        self.judge = judge

    def __call__(self, theta: np.ndarray, x: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        from scipy.optimize import minimize  # slow to import

        stage, parameters = self.stage, self.stage.wiring.parameters
        table = self.form.fitted(params := parameters.params_at(theta), rng)._table
        draws = rng.random((len(x), _FAR_TRIES + _NEAR_TRIES, stage.nu))
        y, u = stage.bind(self._best, (table, params), [x, draws])()
        misfit = stage.bind(self._misfit, (theta,), [y, u], summed=True)
        bounds = np.column_stack([parameters.low, parameters.high])
        aim = minimize(
            lambda theta: [part / len(x) for part in misfit(theta, steps=1)],
            theta,
            jac=True,
            method="L-BFGS-B",
            bounds=bounds,
            options={"maxiter": 150, "gtol": 1e-10, "ftol": 1e-12},
        ).x
        trials = [theta + share * (aim - theta) for share in _SHARES]
        return min(trials, key=self.judge)

    def _best(self, table: Any, params: Any, data: Any, x: Array, draws: Array) -> Any:
        stage, (low, high) = self.stage, self.limits

        def Q(u: Array) -> Any:
            def own(loop: ClosedLoop, plant: Array) -> Array:
                return self.form.Q(table, loop, plant, x, u, self.ahead)

            return stage.weights @ stage.each(data, own, params), ()

        def trial(i: Array, best: Array) -> Array:
            far = low + (high - low) * taken(draws, i)
            reach = 0.2 * jnp.exp(0.35 * (_FAR_TRIES - i))
            return clipped(
                jnp.where(i < _FAR_TRIES, far, best + reach * (far - (low + high) / 2)), low, high
            )

        def seen(loop: ClosedLoop, _: Array) -> tuple[Array, Array]:
            return loop.y(jnp.int64(0), at(loop, x).start()), chosen(loop, x)

        y, u = stage.each(data, seen, params)
        return y, cheapest(Q, clipped(u[0], low, high), trial, len(draws))[0]

    def _misfit(self, theta: Array, data: Any, y: Array, u: Array) -> Any:
        return jax.value_and_grad(self._distance)(theta, y, u)

    def _distance(self, theta: Array, y: Array, u: Array) -> Array:
        """At one state. `y` has a row for each plant."""
        wiring, (low, high) = self.stage.wiring, self.limits
        params = wiring.parameters.assembled(
            wiring.parameters.pieces(theta), wiring.parameters.frozen
        )

        def act(y: Array) -> Array:
            return wiring.law.act(params, jnp.int64(0), jnp.zeros(()), (), y, jnp.zeros_like(y))[0]

        errors = (jax.vmap(act)(y) - u) / np.where(high > low, high - low, 1)
        return (errors**2).sum(axis=1) @ self.stage.weights / self.stage.weights.sum()


def improve(
    problem: Problem,
    values: str = "gdhp",
    *,
    region: Any,
    limits: Any,
    periodic: Iterable[int] = (),
    rounds: int = 3,
    steps: int = 5,
    hold: int | None = None,
    discount: float | None = None,
    basis: str = "network",
    units: int | Sequence[int] = 64,
    samples: int = 2000,
    lookahead: int | None = None,
    max_epochs: int = 10,
    max_iterations: int = 100,
    seed: int = 0,
    progress: bool = True,
    checkpoint: Place | None = None,
) -> Search:
    """Tune the problem's policy, then try to lift it out of that minimum. The best is kept.

    Args:
        values: A kind of `critic`, or "nearest" or "blend" for a `library`.
        region: `(lows, highs)` of the states over which the policy is improved.
        limits: `(low, high)` on the inputs that are tried.
        periodic: The states that repeat, from the region's low side to its high one.
        rounds: Each takes so many global `steps`, and then tunes for up to `max_iterations`.
        hold: The steps for which a trial input is held. By default a hundredth of the problem's.
        discount: Of the values. By default the problem's, but at most 1 - 1 / its steps.
        basis, units, samples, lookahead, max_epochs: Of a `critic`, which trains on in each step.
        seed: Of the states and inputs that are drawn.
        progress: Whether a run longer than a second shows its progress, in a terminal.
        checkpoint: A file that holds each finished step and tuning. If it exists, those are not done again.

    Ctrl-C ends the search and returns the best policy so far.
    """
    stage, rng = Stage.of(problem, "improve"), np.random.default_rng(inputs.count(seed, "seed", 0))
    box, bounds = Region.of(region, stage.nx, periodic), stage.limits(limits)
    rounds, steps = inputs.count(rounds, "rounds", 1), inputs.count(steps, "steps", 1)
    length = steps_of(problem, "improve")
    hold = -(-length // 100) if hold is None else inputs.count(hold, "hold", 1)
    fade = (
        min(stage.discount, 1 - 1 / (length + 1))
        if discount is None
        else arguments.discount(discount)
    )
    form: Form
    training = Training.of(stage, length, basis, units, samples, lookahead, 0, max_epochs)
    if values in ("nearest", "blend"):
        form = Librarian(
            stage, box.drawn(_MODELS, rng), box, length, fade, _MODELS, values == "blend", _TRUSTED
        )
    elif str(values).lower() in KINDS:
        form = Trainer(stage, values, training, box, limits, fade, hold, length, confined=True)
    else:
        raise ValueError(
            f"values is {values!r}, but it must be one of {['nearest', 'blend', *KINDS]}."
        )

    starts = box.drawn(_JUDGES, rng)
    judges = problem._route.objective.but(
        Cases(starts), np.repeat(stage.weights[:, None], _JUDGES, axis=1)
    )
    step = GlobalStep(
        stage,
        form,
        bounds,
        Ahead(hold, hold, fade),
        lambda theta: judges.rollouts(theta, length).value,
    )
    given = {"problem": problem, "values": values, "region": [box.low, box.high], "limits": bounds}
    given |= {"periodic": box.repeats, "hold": hold, "discount": fade, "critic": training}

    def stepped(theta: np.ndarray, rng: np.random.Generator) -> Any:
        return step(theta, box.drawn(_STATES, rng), rng), list(form.learnt)

    with Searcher("improve", max_iterations, seed, progress, checkpoint, **given) as search:
        search.attempt("the start", problem)
        theta = problem.theta
        for i in range(1, rounds * steps + 1):
            search.show(f"Global step {i} of {rounds * steps}. Ctrl-C keeps the best so far.")
            theta, form.learnt = search.recalled(
                partial(stepped, theta, search.random(i)), i, theta
            )
            if i % steps == 0:
                search.attempt("global steps", problem._starting_at(theta))
    return search.result(f"finished {counted(rounds, 'round')}")
