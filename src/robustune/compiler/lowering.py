"""From a jaxpr to the graph: an interpreter that looks up one rule for each primitive."""

from __future__ import annotations

import dataclasses
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, Var

from robustune.compiler.graph import BOOL, Graph, Kind, Node, Unsupported
from robustune.compiler.tensors import Scalars, Tensor, constant, objects, tidy

Rule = Callable[..., Tensor | Sequence[Tensor]]
RULES: dict[str, Rule] = {}


def rule(*primitives: str) -> Callable[[Rule], Rule]:
    """Register `fn(site, *operands)` as the lowering of these primitives."""

    def register(fn: Rule) -> Rule:
        RULES.update(dict.fromkeys(primitives, fn))
        return fn

    return register


@dataclasses.dataclass(frozen=True)
class Lowering:
    graph: Graph
    guard: Node  # whether the enclosing branches of `cond` are taken
    plans: dict[Jaxpr, tuple[list[JaxprEqn], Counter[Var]]]

    @staticmethod
    def on(graph: Graph) -> Lowering:
        return Lowering(graph, graph.const(True, BOOL), {})

    def where(self, condition: Node) -> Lowering:
        return Lowering(self.graph, self.guard & condition, self.plans)

    def call(self, program: ClosedJaxpr | Jaxpr, args: Sequence[Tensor]) -> list[Tensor]:
        jaxpr, consts = (
            (program.jaxpr, program.consts) if isinstance(program, ClosedJaxpr) else (program, [])
        )
        if jaxpr not in self.plans:
            self.plans[jaxpr] = _plan(jaxpr)
        equations, reads = self.plans[jaxpr]
        values: dict[Var, Tensor] = {}

        def write(var: Var, tensor: Tensor) -> None:
            values[var] = tensor.settled() if reads[var] > 1 else tensor

        def read(atom: Any) -> Tensor:
            if isinstance(atom, Literal):
                return constant(self.graph, atom.val, kind_of(atom))
            return values[atom]

        for var, value in zip(jaxpr.constvars, consts, strict=True):
            if reads[var]:
                write(var, constant(self.graph, value, kind_of(var)))
        for var, tensor in zip(jaxpr.invars, args, strict=True):
            write(var, tensor)
        for equation in equations:
            results = Site(self, equation, reads).lower([read(atom) for atom in equation.invars])
            for var, tensor in zip(equation.outvars, results, strict=True):
                write(var, tidy(tensor))
        return [read(atom) for atom in jaxpr.outvars]


class Site:
    """One equation, as its rule sees it. `shape`, `dtype` and `kind` are its first result's."""

    def __init__(self, lowering: Lowering, equation: JaxprEqn, reads: Counter[Var]) -> None:
        self._reads = reads
        self.lowering, self.graph = lowering, lowering.graph
        self.equation, self.params = equation, equation.params
        self.name = equation.primitive.name
        self.operands: list[Any] = [atom.aval for atom in equation.invars]
        self.results: list[Any] = [var.aval for var in equation.outvars]
        if self.name not in RULES or equation.effects:
            raise Unsupported(f"the primitive '{self.name}'")
        self.shape, self.dtype = self.results[0].shape, self.results[0].dtype
        self.kind = Kind.of(self.dtype)

    def lower(self, operands: Sequence[Tensor]) -> Sequence[Tensor]:
        if len(self.results) == 1 and self.results[0].size == 0:
            return [Scalars(self.graph, objects([], self.shape), self.kind)]
        results = RULES[self.name](self, *operands)
        return [results] if isinstance(results, Tensor) else results

    def is_only_reader(self, operand: int) -> bool:
        atom = self.equation.invars[operand]
        return isinstance(atom, Var) and self._reads[atom] == 1

    def expand(self, fn: Callable[..., Any], *operands: Tensor) -> list[Tensor]:
        """Lower the equation as `fn`, which says the same in simpler JAX primitives."""
        shapes = [jax.ShapeDtypeStruct(aval.shape, aval.dtype) for aval in self.operands]
        return self.lowering.call(jax.make_jaxpr(fn)(*shapes), operands)


def kind_of(atom: Any) -> Kind:
    return Kind.of(atom.aval.dtype)


def _plan(jaxpr: Jaxpr) -> tuple[list[JaxprEqn], Counter[Var]]:
    """The equations that matter, and how often each variable is read."""
    reads = Counter(atom for atom in jaxpr.outvars if isinstance(atom, Var))
    equations = []
    for equation in reversed(jaxpr.eqns):
        if equation.effects or any(var in reads for var in equation.outvars):
            equations.append(equation)
            reads.update(atom for atom in equation.invars if isinstance(atom, Var))
    return equations[::-1], reads
