"""From a JAX function to the body of a C99 function, through the graph that native code uses."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax

from robustune.compiler import rules  # noqa: F401
from robustune.compiler.assembly import Buffer
from robustune.compiler.c_graph import RangedGraph, span_of
from robustune.compiler.c_text import Code, Precision, Rank, Term, wrapped
from robustune.compiler.emit import Emitter
from robustune.compiler.graph import BOOL, INT, Kind, Node
from robustune.compiler.lowering import Lowering
from robustune.compiler.schedule import Schedule
from robustune.compiler.tensors import Scalars, Stored, Tensor, tidy

_LONGEST_EXPRESSION = 70  # characters; a longer one gets a name, unless it is a sum
_LONGEST_SUM = 400
_MATH = {"abs": "fabs", **{name: name for name in ("sqrt", "floor", "ceil", "rint", "copysign")}}
_INFIX = {  # the sign for numbers, the sign for booleans, and the rank
    "div": ("/", "", Rank.PRODUCT),
    "rem": ("%", "", Rank.PRODUCT),
    "lt": ("<", "<", Rank.COMPARISON),
    "le": ("<=", "<=", Rank.COMPARISON),
    "eq": ("==", "==", Rank.COMPARISON),
    "and": ("&", "&&", Rank.LOGIC),
    "or": ("|", "||", Rank.LOGIC),
    "xor": ("^", "^", Rank.LOGIC),
    "shr": (">>", "", Rank.LOGIC),
}


@dataclass(frozen=True)
class CSource:
    definitions: str  # tables and small functions, to stand before the function
    body: str  # its statements, indented
    reads: frozenset[str]  # the inputs that it needs
    arrays: list[tuple[str, str, int]]  # the type, name and size of each that it works in


def c_source(
    fn: Callable[..., Sequence[Any]],
    inputs: Mapping[str, jax.ShapeDtypeStruct],
    outputs: Sequence[str],
    *,
    prefix: str,
    precision: Precision = "double",
    counts: Sequence[str] = (),
    workspace: str = "",
) -> CSource:
    """Statements that set `outputs` to `fn(*inputs)`, and need only `<math.h>`.

    Each is named by a C expression: a flat array, or a variable if its shape is (). Integers are
    `long long` and booleans `int`. Every input is read before any output is set, so they may
    overlap. The inputs in `counts` lie from 0 to 2⁶². The caller declares the result's `arrays`, and
    `workspace` is the text that reaches them. Raises `Unsupported` as native code does.
    """
    graph = RangedGraph()
    given = [_input(graph, name, item, name in counts) for name, item in inputs.items()]
    jaxpr = jax.make_jaxpr(lambda *args: list(fn(*args)))(*inputs.values())
    results = dict(zip(outputs, Lowering.on(graph).call(jaxpr, given), strict=True))
    roots = {
        name: list(tensor.nodes.flat) if isinstance(tensor, Scalars) else [tensor.array]
        for name, tensor in results.items()
    }
    printer = _Printer(Schedule([x for nodes in roots.values() for x in nodes]), graph, workspace)
    return printer.printed(Code(precision, prefix), roots, results)


def _input(graph: RangedGraph, name: str, item: jax.ShapeDtypeStruct, is_count: bool) -> Tensor:
    kind = Kind.of(item.dtype)
    if item.shape:
        return tidy(Stored(graph.node("input", (), kind, name, math.prod(item.shape)), item.shape))
    variable = graph.node("input", (), kind, name)
    graph.spans |= {variable: (0, 2**62)} if is_count else {}
    return Scalars(graph, variable, kind)


class _Printer(Emitter):
    """The emitter's order and its reuse of buffers, with C in place of LLVM."""

    code: Code
    values: dict[Node, Term]  # type: ignore[assignment]

    def __init__(self, schedule: Schedule, graph: RangedGraph, workspace: str) -> None:
        self.schedule, self.graph, self.workspace = schedule, graph, workspace
        self.nodes = sorted(schedule.live, key=lambda node: node.id)
        self.counters = {node: c for node in self.nodes if (c := _counter(node)) is not None}
        self.spans = graph.spans | {c: (0, x.attr.trips - 1) for x, c in self.counters.items()}
        for node in self.nodes:
            if node.kind is INT and node.size is None and (span := span_of(node, self.spans)):
                self.spans[node] = span
        self.uses = self._count_uses()
        self.scratch: list[Buffer] = []
        self.unused: list[int] = []  # places in `scratch`

    def printed(
        self, code: Code, roots: dict[str, list[Node]], results: dict[str, Tensor]
    ) -> CSource:
        super().__init__(self.schedule, code)
        tables = self._bind_constants()
        self.run(self._needed(self.schedule.top()), self.schedule.roots, level=0)
        self._set(roots, results)
        return CSource(
            "".join(f"{text}\n\n" for text in (*tables, *code.declarations.values())),
            code.text(),
            frozenset(node.attr for node in self.nodes if node.op == "input"),
            [(code.type(array.kind), array.pointer, array.size) for array in self.scratch],
        )

    def _bind_constants(self) -> list[str]:
        """Name the input arrays and the tables, and define each different table once."""
        names: dict[tuple[Kind, bytes], str] = {}
        definitions: list[str] = []
        for node in self.nodes:
            if node.op not in ("input", "table") or node.size is None:
                continue
            name = node.attr
            if node.op == "table":
                values, new = self.graph.tables[node.attr].ravel(), f"table{len(names)}"
                name = names.setdefault((node.kind, values.tobytes()), f"{self.code.prefix}_{new}")
                if len(names) > len(definitions):
                    head = f"static const {self.code.type(node.kind)} {name}[{node.size}] = {{"
                    rows = wrapped(", ".join(self.code.literals(values, node.kind)), *["    "] * 2)
                    definitions.append("\n".join([head, *rows, "};"]))
            self.buffers[node] = Buffer(name, node.kind, False, node.size, constant=True)
        return definitions

    def _set(self, roots: dict[str, list[Node]], results: dict[str, Tensor]) -> None:
        code, several = self.code, len(self.schedule.roots) > 1
        for node in dict.fromkeys(self.schedule.roots):
            if node.size is not None and node.op == "input":
                self.buffers[node] = self._writable(node, node, set())
            elif node.size is None and several and node.op != "const":
                term = self.values[node]
                if node.op == "input" or not term.text.isidentifier():
                    self.values[node] = code.keep(code.term(term.text, term.kind, of=[term]))
        for name, nodes in roots.items():
            for i, node in enumerate(nodes):
                if node.size is not None:
                    code.copy(self.buffer(node), Buffer(name, node.kind, False, node.size))
                else:
                    code.assign(
                        name, self.values[node], code.const(i) if results[name].shape else None
                    )

    def _count_uses(self) -> Counter[Node]:
        """A use from inside a loop counts as many. A negation is written out at each of its uses."""
        uses = Counter(self.schedule.roots)

        def count(nodes: Sequence[Node], level: int, times: int = 1) -> None:
            for node in nodes:
                uses[node] += times * (1 if node.level == level else 2)

        for node in reversed(self.nodes):
            if node.op == "loop":
                _, firsts, nexts = self._variables(node)
                count([node.args[0], *firsts], node.level)
                count(
                    nexts if node in self.counters else [*nexts, node.attr.again], node.attr.level
                )
            elif uses[node] or node.size is not None:
                count(node.args, node.level, uses[node] if node.op == "neg" else 1)
        return uses

    def _needed(self, nodes: Sequence[Node]) -> list[Node]:
        """All but what the head of a `for` says."""
        return [node for node in nodes if self.uses[node] or node.size is not None]

    def _variables(self, loop: Node) -> tuple[list[Node], list[Node], list[Node]]:
        """Its scalar variables but for a counter, their first values, and their next ones."""
        carries = self.schedule.carries(loop)
        kept = [c for c in carries if c[1].size is None and c[1] is not self.counters.get(loop)]
        return [c[1] for c in kept], [c[2] for c in kept], [c[3] for c in kept]

    def _scalar(self, node: Node) -> Term:
        term = self._expression(node)
        fixed = node.op == "load" and node.args[1].op == "const" and not term.reads
        if node.op in ("const", "input") or fixed or (node.op == "neg" and self.uses[node] > 1):
            return term
        longest = _LONGEST_SUM if term.rank == Rank.SUM else _LONGEST_EXPRESSION
        if self.uses[node] > 1 or len(term.text) > longest:
            return self.code.keep(term)
        return self.code.defer(term)

    def _expression(self, node: Node) -> Term:
        code, op, kind = self.code, node.op, node.kind
        if op == "const":
            return code.const(node.attr, kind)
        if op == "input":
            return code.term(node.attr, kind)
        if op == "load":
            return code.load(self.buffer(node.args[0]), self.values[node.args[1]])
        args = [self.values[arg] for arg in node.args]
        x, last = args[0], node.args[-1]
        may_overflow = kind is INT and op in ("add", "mul", "neg") and node not in self.spans
        if may_overflow or op in ("shl", "to_int", "bits", "from_bits"):
            return code.helped(op, args, kind)
        if op in _MATH or op == "call":
            return code.applied((node.attr or _MATH[op]) + code.suffix_f, args, kind)
        match op:
            case "add":
                return code.plus(*args)
            case "sub":
                return code.plus(x, code.negated(args[1]))
            case "mul" | "rounded_mul" | "fma":
                product = code.times(*args[1::-1] if node.args[1].op == "const" else args[:2])
                return code.plus(args[2], product) if op == "fma" else product
            case "neg":
                return code.negated(x)
            case "select":  # plain literals would make the result an int, which may overflow
                a, b = (
                    term.within(Rank.LOGIC)
                    + "LL" * (kind is INT and term.text.lstrip("-").isdigit())
                    for term in args[1:]
                )
                return code.term(f"{x.within(Rank.LOGIC)} ? {a} : {b}", kind, Rank.CHOICE, args)
            case "eq" if node.args[0] is last:
                return code.prefixed("!", code.applied("isnan", [x], BOOL), BOOL)
            case "xor" if kind is BOOL and last.equals(True):
                return code.prefixed("!", x, BOOL)
            case "any":
                return code.term(x.text, kind, x.rank, args)
            case "to_float":
                return code.prefixed(f"({code.precision})", x, kind)
            case "to_single":
                return code.prefixed("(float)" if code.suffix_f else "(double)(float)", x, kind)
            case "shr" if node.args[0].op == "const":
                x = code.prefixed("(long long)", x, kind)
        for_numbers, for_booleans, rank = _INFIX[op]
        if x.kind is BOOL and rank == Rank.COMPARISON:  # or a leading ! draws a warning
            x = code.prefixed("(int)", x, BOOL)
        return code.infix(x, for_booleans if x.kind is BOOL else for_numbers, args[1], rank, kind)

    def _allocate(self, array: Node) -> Buffer:
        assert array.size
        for place in self.unused:
            if (self.scratch[place].kind, self.scratch[place].size) == (array.kind, array.size):
                self.unused.remove(place)
                break
        else:
            place = len(self.scratch)
            self.scratch.append(Buffer(f"a{place}", array.kind, False, array.size))
        return Buffer(f"{self.workspace}a{place}", array.kind, False, array.size, offset=place)

    def _release(self, buffer: Buffer | None) -> None:
        if buffer is not None and buffer.offset is not None and not buffer.pins:
            self.unused.append(buffer.offset)

    def _loop(self, loop: Node, reusable: set[Node]) -> None:
        code, body = self.code, loop.attr
        arrays = [carry for carry in self.schedule.carries(loop) if carry[1].size is not None]
        buffers = [self._writable(first, param, reusable) for _, param, first, _ in arrays]
        params, firsts, nexts = self._variables(loop)
        names = [f"s{next(code.names)}" for _ in params]
        for name, param, first in zip(names, params, firsts, strict=True):
            value = self.values[first]
            code.line(f"{code.term('', param.kind, of=[value]).type} {name} = {value.text};")
            self.values[param] = code.variable(name, param.kind)
            self._results[loop, body.params.index(param)] = code.term(name, param.kind)
        for (i, param, _, _), buffer in zip(arrays, buffers, strict=True):
            self.buffers[param] = self._results[loop, i] = buffer
            buffer.pins += 1

        code.before_changing(None)
        enter, number = self.values[loop.args[0]], next(code.names)
        if loop in self.counters:
            self.values[self.counters[loop]] = code.term(n := f"i{number}", INT)
            guard = "" if loop.args[0].equals(True) else f"{enter.within(Rank.COMPARISON)} && "
            head = f"for (long long {n} = 0; {guard}{n} < {body.trips}; {n}++)"
        else:
            head = f"for (int again{number} = {enter.text}; again{number};)"
            names, nexts = [f"again{number}", *names], [body.again, *nexts]
        with code.inside(head):
            self.run(self._needed(self.schedule.inside(loop)), self.schedule.ends(loop), body.level)
            ends = [self.values[node] for node in nexts]
            ends = [code.defer(code.term(end.text, end.kind, end.rank, [end])) for end in ends]
            self._hand_on(arrays, buffers, body.level)
            for name, end in zip(names, ends, strict=True):
                if end.text == name:
                    code.term("", end.kind, of=[end])
                else:
                    code.assign(name, end)
        for buffer in buffers:
            buffer.pins -= 1


def _counter(node: Node) -> Node | None:
    """The variable that counts a loop's passes, if their number is known. `close_counted` adds it last."""
    return node.attr.params[-1] if node.op == "loop" and (node.attr.trips or 0) > 1 else None
