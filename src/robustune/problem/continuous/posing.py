"""The checks on a continuous problem, and the integrator that serves it."""

from __future__ import annotations

from typing import Any

import jax

from robustune.costs.cost import Step
from robustune.describing.snapshot import Snapshot, snapshot
from robustune.plants.events import numerical
from robustune.problem.batch import Batch
from robustune.problem.continuous.flow import BEST, GUARD
from robustune.problem.continuous.integrator import Integrator
from robustune.problem.scenario import Cases
from robustune.problem.wiring import Wiring, example_step

_SAMPLE = "Use plant.sampled(dt) with the controller's dt"


def integrated(
    wiring: Wiring,
    cases: Cases,
    duration: float | None,
    noise: Any,
    until: Any,
    accuracy: Any,
    stiff: Any,
) -> Wiring:
    """The same loops, with an `integrator`."""
    if wiring.law.steps is not None:
        raise ValueError(
            f"The policy has values for each step, and a continuous plant takes none. {_SAMPLE}, or "
            "write the policy as a Function of t."
        )
    if noise and not noise.is_quiet:
        raise ValueError(f"A continuous plant (dt=0) cannot be run with Noise. {_SAMPLE}.")
    if not (until is None or callable(until) or (isinstance(until, str) and until == BEST)):
        raise ValueError(
            f"until is {until!r}, but it must be 'best' or a guard, such as lambda s: s.x[0]."
        )
    if until is not None:
        wiring.eventful = wiring.eventful or "the problem has `until`"
    if duration is None and wiring.eventful:
        raise ValueError(
            f"Since {wiring.eventful}, it needs a `duration`: the latest time at which a run ends."
        )
    if callable(until):
        wiring = wiring.watching(("until", numerical(until), False), costs=True)
        if (size := wiring.batches[0].example.probes[0].fn.size) != 1:
            raise ValueError(f"until gives {size} numbers, but a guard is one. Try their jnp.min.")
    _require_no_steps(wiring)
    wiring.time_invariant &= until is None
    ending = GUARD if callable(until) else until
    wiring.integrator = Integrator(wiring, cases, duration, ending, accuracy, stiff)
    return wiring


def refuse_unused(**options: Any) -> None:
    for name, value in options.items():
        if value is not None:
            raise ValueError(
                f"`{name}` is only for a cost or a simulation with continuous plants (dt=0)."
            )


def _require_no_steps(wiring: Wiring) -> None:
    for batch in wiring.batches:
        terms = batch.example.cost, batch.example.terminal, batch.example.probes
        leaves = jax.tree.leaves(terms, lambda x: isinstance(x, Snapshot))
        if not any(isinstance(leaf, Snapshot) for leaf in leaves):  # so they are quadratic forms
            continue

        def everything(s: Step, batch: Batch = batch) -> Any:
            member = batch.first_in_trace()
            parts = [term(s) for term in member.cost] + [term(s.end) for term in member.terminal]
            return sum(parts) + sum(probe.fn(s)[0] for probe in member.probes)

        s = example_step(
            batch.example.model.core, wiring.law.memory, wiring.parameters.policy.params
        )
        traced = snapshot(everything, "The cost", {"s": s}, (), "one number")
        for field in ("k", "x_next"):
            if traced.reads(Step._fields.index(field)):
                raise ValueError(
                    f"The cost or `until` reads s.{field}, but a continuous plant takes no steps. Use "
                    "s.t and s.x."
                )
