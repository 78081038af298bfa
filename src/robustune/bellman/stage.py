"""The shared step, taken from any state and on every plant at once, inside one program."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from robustune import compiler
from robustune.costs.cost import Step
from robustune.describing import inputs
from robustune.describing.inputs import counted
from robustune.describing.leaves import clipped
from robustune.describing.snapshot import snapshot
from robustune.policies.policy import Law, Limits
from robustune.problem import Problem
from robustune.problem.batch import Batch
from robustune.problem.loop import ClosedLoop
from robustune.problem.scenario import Cases
from robustune.problem.wiring import Wiring, example_step, require_sampled


class Stage:
    """`weights` has one entry a plant. A program is given `data`, to hand on to `each`."""

    def __init__(self, wiring: Wiring, weights: np.ndarray, discount: float) -> None:
        self.wiring, self.weights, self.discount = wiring, weights, discount
        self.data = [(batch.shared, batch.own) for batch in wiring.batches]
        self.nx, self.nu = wiring.models[0].core.nominal_size, wiring.ports.nu
        self.executors = list(wiring._executors)
        self._programs: dict[Any, compiler.Program] = {}

    @staticmethod
    def of(problem: Problem, who: str) -> Stage:
        """For a problem whose policy is a function of the state alone."""
        if not isinstance(problem, Problem):
            raise TypeError(f"{who} needs a Problem, but got a {type(problem).__name__}.")
        objective, given = problem._route.objective, problem._given
        wiring = objective.wiring
        require_sampled(dict(zip(wiring.names, problem.plants, strict=True)))
        obstacles = {
            "has no `cost` of a step": given["cost"] is None,
            "has a reference or a disturbance": objective.cases.is_driven,
            "has noise": given["noise"] is not None,
            "has a policy with memory": np.size(wiring.law.memory),
            "has a policy that depends on time": wiring.law.time_indexed,
            "has requirements, constraints or combine='worst'": problem._demands
            or problem.combine != "sum",
        }
        for obstacle, present in obstacles.items():
            if present:
                raise ValueError(
                    f"The problem {obstacle}, but {who} needs a summed cost to go that depends on "
                    "the state alone. Search without that, and tune the result with it afterwards."
                )
        stage = Stage(wiring, objective.weights.mean(axis=1), objective.discount)
        stage.require_markov(who)
        return stage

    def require_markov(self, who: str) -> None:
        """A value can be a function of the nominal state only if nothing else decides the future."""
        wiring = self.wiring
        for name, model in zip(wiring.names, wiring.models, strict=True):
            functions = getattr(model.core, "functions", None)
            if functions and (functions.nominal or functions.lift):
                raise ValueError(
                    f"{name} has a `nominal` or a `lift`, but {who} needs every plant's whole state "
                    "to be what the cost sees. Leave that plant out here, and tune on it afterwards."
                )
            if {model.state_count, model.core.nominal_size} != {self.nx}:
                raise ValueError(
                    f"{name} has {counted(model.state_count, 'state')}, counting any delay or "
                    f"filter, but {who} needs every plant's whole state to be the {self.nx} that "
                    "the cost sees. Leave that plant out here, and tune the result on it afterwards."
                )
            model.require_meaningful_state(name, f"{who} ranges over", True)

        timed = wiring.time_varying + ["The cost"] * any(map(_cost_reads_time, wiring.batches))
        if timed:
            raise ValueError(
                f"{timed[0]} depends on time, but {who} needs a problem that is the same at all "
                "times. Make time a state, or use ddp."
            )

    def each(
        self,
        data: Any,
        fn: Callable[[ClosedLoop, Array], Any],
        params: Any = (),
        law: Law | None = None,
    ) -> Any:
        """`fn(loop, number)` for every plant, stacked. Costs do not see the `params` of another `law`."""
        wiring, parts, own_law, seen = self.wiring, [], self.wiring.law, params
        if law:
            own_law = Law(lambda _, *args: law.act(params, *args))
            seen = wiring.parameters.policy.params
        for batch, (shared, own) in zip(wiring.batches, data, strict=True):

            def one(row: Any, batch: Any = batch, shared: Any = shared) -> Any:
                member = batch.member(shared, row[1])
                return fn(ClosedLoop(member, own_law, wiring.ports, seen, Cases()), row[0])

            if len(batch.places) == 1:
                parts.append(
                    jax.tree.map(lambda x: jnp.array(x)[None], one((batch.places[0], own)))
                )
            else:
                parts.append(lax.map(one, (batch.places, own)))
        if len(parts) == 1:
            return parts[0]
        order = np.concatenate([batch.places for batch in wiring.batches]).argsort()
        return jax.tree.map(lambda *rows: jnp.concatenate(rows)[order], *parts)

    def bind(
        self,
        fn: Callable[..., Any],
        common: Sequence[Any],
        rows: Sequence[Any],
        summed: Any = False,
        alike: Hashable = None,
    ) -> compiler.Call:
        """`fn(*common, data, *row)` for each row. A call can replace the first of `common`.

        `alike` is all that `fn` compiles in besides the stage. If it is given, other stages share the code.
        """
        key = fn, self.executors[0]
        if key not in self._programs:
            axes = [None] * (len(common) + 1) + [0] * len(rows)
            self._programs[key] = compiler.compile(
                fn,
                axes,
                summed=summed,
                backend=key[1],
                identity=alike and (fn.__qualname__, alike, self._identity),
            )
        try:
            return self._programs[key].bind(*common, self.data, *rows)
        except compiler.Unsupported as lacking:
            if len(self.executors) == 1:
                raise ValueError(
                    f"The problem uses {lacking}, which the native executor lacks. Use "
                    "backend='auto' or 'xla'."
                ) from None
            del self.executors[0]
            return self.bind(fn, common, rows, summed)

    @property
    def _identity(self) -> Hashable:
        batches = ((batch.identity(held), batch.places.tobytes()) for batch in self.wiring.batches)
        return self.weights.tobytes(), self.discount, *batches

    def limits(self, limits: Any) -> Limits:
        """Finite ones, with an entry for each input."""
        given = Limits.of(limits)
        if given is None or not all(np.isfinite(side).all() for side in given):
            raise ValueError(
                f"limits is {limits!r}, but inputs are drawn from between them, so both must be "
                "finite, as in limits=(-5, 5)."
            )
        return Limits(*(inputs.vector(side, "limits", self.nu, "input") for side in given))


def at(loop: ClosedLoop, x: Array) -> ClosedLoop:
    """The loop, started from this nominal state."""
    return replace(loop, case=loop.case._replace(x0=x))


def steps_of(problem: Problem, who: str) -> int:
    """Its duration, or else how long its policy takes to settle."""
    if steps := problem._route.steps_at(problem.theta):
        return steps
    raise ValueError(
        f"The policy never settles, so {who} cannot tell how long to run. Give the problem a "
        "`duration`."
    )


def chosen(loop: ClosedLoop, x: Array) -> Array:
    """The policy's input at a nominal state."""
    return loop.act(jnp.int64(0), at(loop, x).start())[0]


def held(loop: ClosedLoop, x: Array, u: Array, steps: Any, discount: Any) -> tuple[Array, Array]:
    """The nominal state after so many steps of one input, and their discounted cost."""

    def advance(k: Array, carry: Any) -> Any:
        z, fade, total = carry
        following = loop.advance(k, z, (u, ()))
        return following, fade * discount, total + fade * loop.outputs(k, z, (u, ()), following)

    first = at(loop, x).start(), jnp.ones(()), jnp.zeros(())
    z, _, total = lax.fori_loop(jnp.int64(0), steps, advance, first)
    return loop.x(z), total


class Ahead(NamedTuple):
    """So many steps under the policy, with the state kept within a box."""

    steps: Any
    hold: int  # of those steps, how many a given input takes over
    discount: float
    low: Any = -np.inf
    high: Any = np.inf

    def step(self, loop: ClosedLoop, x: Array, u: Array) -> tuple[Array, Array]:
        x, cost = held(loop, x, u, 1, 1.0)
        return clipped(x, self.low, self.high), cost

    def __call__(self, loop: ClosedLoop, x: Array, u: Array) -> tuple[Array, Array]:
        """The last state, and the discounted cost. An empty u leaves every step to the policy."""

        def advance(k: Array, carry: Any) -> Any:
            x, fade, total = carry
            own = chosen(loop, x)
            x, cost = self.step(loop, x, jnp.where(k < self.hold, u, own) if len(u) else own)
            return x, fade * self.discount, total + fade * cost

        x, _, total = lax.fori_loop(0, self.steps, advance, (x, jnp.ones(()), jnp.zeros(())))
        return x, total


def cheapest(
    Q: Callable[[Array], tuple[Array, Any]],
    u: Array,
    trial: Callable[[Array, Array], Array],
    tries: Any,
) -> tuple[Array, Any]:
    """The best of u and `trial(i, best so far)` for each try, with what else Q gave for it.

    A tie keeps u, and NaN never wins.
    """
    Q = jax.jit(Q)  # so that it is traced once

    def compare(i: Array, best: Any) -> Any:
        value, rest = Q(tried := jnp.where(i < 0, u, trial(i, best[0])))
        new = tried, jnp.where(value == value, value, jnp.inf), rest
        return jax.tree.map(partial(jnp.where, (i < 0) | (value < best[1])), new, best)

    blank = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), jax.eval_shape(Q, u))
    best, _, rest = lax.fori_loop(jnp.int64(-1), tries, compare, (u, *blank))
    return best, rest


def _cost_reads_time(batch: Batch) -> bool:
    wiring, terms = batch.wiring, batch.first.cost
    s = example_step(batch.example.model.core, wiring.law.memory, wiring.parameters.policy.params)
    cost = snapshot(lambda s: sum((x(s) for x in terms), 0.0), "The cost", {"s": s}, (), "a number")
    return any(cost.reads(Step._fields.index(field)) for field in "tk")
