"""Connecting plants, a policy and costs: every shape is checked, and plants form batches."""

from __future__ import annotations

import copy
import functools
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from operator import attrgetter
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from robustune.compiler import Backend, Cluster
from robustune.costs.cost import Cost, End, Step, Terms
from robustune.describing.inputs import require_64_bits
from robustune.describing.jaxprs import Computation
from robustune.describing.snapshot import shaped, snapshot
from robustune.plants import Plant
from robustune.plants.models import Model
from robustune.policies import Policy
from robustune.policies.parameters import Parameters
from robustune.problem.batch import Batch
from robustune.problem.draws import Shocks
from robustune.problem.kinds import common_ports, form_of, kinds_of
from robustune.problem.loop import Member, Probe
from robustune.problem.noise import Noise
from robustune.problem.scenario import Cases, Scenario, starts_of

if TYPE_CHECKING:
    from robustune.problem.continuous.integrator import Integrator

Named = tuple[str, Cost]
Watched = tuple[
    str, Callable[[Any], Any], bool
]  # a name, a function of s, and whether it is terminal


class Wiring:
    """`costs` and `terminals` have one entry a plant, if given. `start_size` may be left open."""

    def __init__(
        self,
        plants: dict[str, Plant],
        policy: Policy,
        start_size: int | None,
        backend: str,
        costs: Sequence[Named] | None = None,
        terminals: Sequence[Named] | None = None,
        discounted: bool = False,
        noise: Noise | None = None,
        events: bool = False,
    ) -> None:
        require_64_bits()
        _check_types(plants, policy, backend)
        self.names, self.discounted, self._noise = list(plants), discounted, noise
        self.has_cost, self.has_terminal = bool(costs or terminals), bool(terminals)
        self.spreads = False  # whether the cost's sweeps carry a covariance
        self.cluster: Cluster | None = None  # that shares the batches
        self._roots: dict[Shocks, Shocks] = {}
        self._plants, self._kinds = list(plants.values()), kinds_of(plants, start_size)
        self.ports = common_ports(self._kinds)
        policy, self.law = policy.connected(self.ports, self.names[0])
        self.parameters = Parameters(policy)
        self.time_varying = [kind.name for kind in self._kinds if kind.model.core.reads_time]
        self.integrator: Integrator | None = None  # of a continuous cost
        hybrid = (kind.name for kind in self._kinds if kind.model.core.events)
        self.eventful = next((f"{name} has events" for name in hybrid), "")  # why, if it is
        if not events:
            self.require_no_events("This")

        self.time_invariant = not (self.time_varying or self.law.time_indexed or self.eventful)
        self.linear_plants = all(plant.is_linear for plant in plants.values())
        choices: dict[str, list[Backend]] = {"native": ["native"], "xla": ["xla"]}
        self._executors = choices.get(backend, ["native", "xla"])
        self._form_batches(costs, terminals)

    def _form_batches(
        self,
        costs: Sequence[Named] | None,
        terminals: Sequence[Named] | None,
        watched: Sequence[Watched] = (),
    ) -> None:
        self._given = costs, terminals
        self._probes: dict[Any, tuple[Probe, ...]] = {}
        self._terms: dict[Any, Terms] = {}
        self.costs: list[Terms] = [Terms(())] * len(self.names)
        examples: dict[Any, Member] = {}
        alike: dict[Any, dict[int, list[Any]]] = defaultdict(dict)
        for kind in self._kinds:
            charged: dict[Any, list[int]] = defaultdict(list)
            for i in kind.numbers:
                charged[costs and id(costs[i][1]), terminals and id(terminals[i][1])].append(i)
            for places in charged.values():
                core, i = kind.model.core, places[0]
                cost, terminal = (
                    self._term(costs, core, i, Step),
                    self._term(terminals, core, i, End),
                )
                extras = self._probed(watched, core, i), self._shaken(core, i)
                form, leaves = form_of(
                    member := Member(kind.model, cost.parts, terminal.parts, *extras)
                )
                examples.setdefault(form, member)
                alike[form] |= kind.spliced(leaves, places)
                for i in places:
                    self.costs[i] = cost
        self.never_negative = all(terms.never_negative for terms in self._terms.values())
        self.goal = next((t.goal for t in self._terms.values() if t.goal is not None), None)
        self.batches = [
            Batch(
                self, sorted(rows), examples[form], [rows[i] for i in sorted(rows)], self._executors
            )
            for form, rows in sorted(alike.items(), key=lambda item: min(item[1]))
        ]

    @functools.cached_property
    def models(self) -> list[Model]:
        """Each plant's, traced."""
        functions = {i: kind.functions for kind in self._kinds for i in kind.numbers}
        return [plant.model.with_functions(functions[i]) for i, plant in enumerate(self._plants)]

    @property
    def identity(self) -> Hashable:
        """What the batches' programs may read here."""
        traits = self.discounted, self.spreads, self.linear_plants, self.integrator is None
        return *traits, self.ports, self._control

    @functools.cached_property
    def _control(self) -> tuple[Any, ...]:
        law, policy, ny = self.law, self.parameters.policy, shaped(self.ports.ny)
        traits: tuple[Any, ...] = type(policy), law.time_indexed, law.steps, law.linear, law.bends
        if blocks := policy._blocks(self.ports):
            traits += blocks.shape, blocks.names, blocks.at_once, blocks.returns

        def everything(params: Any, *args: Any) -> Any:
            return law.act(params, *args), law.first(params), law.memory, law.near_rest

        params = jax.tree.map(lambda leaf: shaped(*leaf.shape), policy.params)
        traced = Computation(everything, params, shaped(dtype=int), shaped(), law.memory, ny, ny)
        return *traits, self.parameters.identity, traced

    def _shaken(self, core: Any, i: int) -> Shocks | None:
        sizes = Shocks(core.nw, core.ny, core.start_size, np.size(self.law.memory))
        if self._noise and sizes not in self._roots:
            self._roots[sizes] = self._noise.roots(sizes, self.names[i])
        return self._roots.get(sizes)

    def with_cost(self, cost: Cost) -> Wiring:
        """The same loops, judged by another cost."""
        other = copy.copy(self)
        other._form_batches([("cost", cost)] * len(self.names), None)
        return other

    def watching(self, *signals: Watched | str, costs: bool = False) -> Wiring:
        """The same loops, with probes and perhaps no cost. A string stands for that field of `s`."""
        other = copy.copy(self)
        watched = [("", attrgetter(x), False) if isinstance(x, str) else x for x in signals]
        other._form_batches(*(self._given if costs else (None, None)), watched)
        return other

    def _probed(self, watched: Sequence[Watched], core: Any, i: int) -> tuple[Probe, ...]:
        plant, key = self.names[i], (core.nominal_size, core.nw)
        if key not in self._probes:
            s = example_step(core, self.law.memory, self.parameters.policy.params)
            self._probes[key] = tuple(
                Probe(
                    snapshot(
                        fn,
                        f"{name} (on {plant})",
                        {"s": s.end if terminal else s},
                        None,
                        "a number or a vector",
                    ),
                    terminal,
                )
                for name, fn, terminal in watched
            )
        first = next(iter(self._probes.values()))
        for (name, *_), probe, other in zip(watched, self._probes[key], first, strict=True):
            fields = (End if probe.terminal else Step)._fields
            reads = any(
                probe.fn.reads(j) for j, field in enumerate(fields) if field.startswith("x")
            )
            core.require_meaningful_state(plant, f"{name} reads", name and reads)
            if probe.fn.size != other.fn.size:
                raise ValueError(
                    f"{name} has {probe.fn.size} values on {plant}, but {other.fn.size} on {self.names[0]}."
                )
        return self._probes[key]

    def cases(
        self, scenarios: dict[str, Scenario], x0: np.ndarray | None, steps: int | None
    ) -> Cases:
        cores = {kind.name: kind.model.core for kind in self._kinds}
        if x0 is not None:
            self.require_startable(x0, "The start")
        return Cases.of(scenarios, x0, cores, self.ports.dt, steps)

    def held(self, scenario: Scenario | None) -> Cases:
        """A scenario's last reference and disturbance."""
        scenario = Scenario() if scenario is None else scenario
        starts_of({"scenario": scenario})
        last = {}
        for field, size in (
            ("reference", self.ports.ny),
            ("disturbance", self._kinds[0].model.core.nw),
        ):
            signal = getattr(scenario, field)
            if callable(signal):
                raise ValueError(
                    f"scenario.{field} is a function, so it has no last value. Give that value."
                )
            last[field] = (
                signal if signal is None or signal.size <= size or not size else signal[-1]
            )
        return self.cases({"scenario": Scenario(**last)}, None, None)

    def require_no_events(self, use: str) -> None:
        """Whatever looks at an equilibrium, or at a run on a fixed clock, would miss them."""
        if self.eventful:
            raise ValueError(
                f"{use} cannot follow events, and {self.eventful}. Use simulate, or a Problem with a cost."
            )

    def require_steps(self, steps: int) -> None:
        if self.law.steps is not None and steps > self.law.steps:
            raise ValueError(
                f"The duration is {steps} steps, but the policy has values for only "
                f"{self.law.steps}. Lengthen it, or use duration={self.law.steps * self.ports.dt:g}."
            )

    def _term(self, costs: Sequence[Named] | None, core: Any, i: int, kind: Any) -> Terms:
        if costs is None:
            return Terms(())
        name, cost = costs[i]
        key = id(cost), kind, core.nominal_size, core.nw
        if key not in self._terms:
            s = example_step(core, self.law.memory, self.parameters.policy.params)
            self._terms[key] = cost.terms(s.end if kind is End else s, name, self.names[i])
        core.require_meaningful_state(self.names[i], f"{name} weighs", self._terms[key].reads_state)
        return self._terms[key]

    def require_startable(self, starts: Any, name: str) -> None:
        for plant, model, *_ in self._kinds:
            model.require_meaningful_state(
                plant, f"{name} sets", getattr(model.core, "opaque", False) and np.any(starts)
            )


def example_step(core: Any, memory: Any, params: Any) -> Step:
    """The shapes that a cost sees."""
    x, y, k = shaped(core.nominal_size), shaped(core.ny), shaped(dtype=int)
    shapes: list[Any] = [shaped(), k, x, y, shaped(core.nu), y, shaped(core.nw), x, memory, params]
    return Step(*shapes)


def _check_types(plants: dict[str, Plant], policy: Policy, backend: str) -> None:
    for name, plant in plants.items():
        if not isinstance(plant, Plant):
            raise TypeError(
                f"{name} is a {type(plant).__name__}, but it must be a Plant. Make one with "
                "Plant(f, dt=..., nx=..., nu=...) or Plant.linear(A, B, dt=...)."
            )
    if not isinstance(policy, Policy):
        raise TypeError(
            f"policy is a {type(policy).__name__}, but it must be a policy. For a gain use "
            "policies.Linear(K), and for a function policies.Function(law, params)."
        )
    if backend not in ("auto", "native", "xla"):
        raise ValueError(f"backend is {backend!r}, but it must be 'auto', 'native' or 'xla'.")


def require_sampled(plants: dict[str, Any]) -> None:
    for name, plant in plants.items():
        if isinstance(plant, Plant) and not plant.dt:
            raise ValueError(
                f"{name} is continuous (dt=0). Use {name}.sampled(dt) with the controller's dt."
            )
