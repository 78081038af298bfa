"""C99 as text: expressions with no more parentheses than they need, and the statements around them."""

from __future__ import annotations

import contextlib
import dataclasses
import enum
import math
import re
import textwrap
from collections.abc import Iterator, Sequence
from typing import Literal

import numpy as np

from robustune.compiler.assembly import Assembly, Buffer, Value
from robustune.compiler.graph import BOOL, FLOAT, INT, Kind

Precision = Literal["double", "float"]
_WIDTH = 100
_UNBROKEN = re.compile(r"\([^();]{0,40}\)|\[[^][]*\]| [*/=] |[-+?:] ")

# Each gives its result's type, its parameters and its body. Integers wrap, as they do in JAX.
_HELPERS = {
    "add": ("long long", "long long a, long long b", "return (long long)(({U})a + ({U})b);"),
    "mul": ("long long", "long long a, long long b", "return (long long)(({U})a * ({U})b);"),
    "neg": ("long long", "long long a", "return (long long)(0 - ({U})a);"),
    "shl": ("long long", "long long a, long long b", "return (long long)(({U})a << b);"),
    "to_int": (
        "long long",
        "{real} x",
        "if (x >= ({real})0x1p63) return 9223372036854775807LL;\n"
        "if (x < ({real})-0x1p63) return -9223372036854775807LL - 1;\n"
        "return isnan(x) ? 0 : (long long)x;",
    ),
    "bits": ("long long", "{real} x", "{both} both;\nboth.x = (double)x;\nreturn both.i;"),
    "from_bits": ("{real}", "long long i", "{both} both;\nboth.i = i;\nreturn ({real})both.x;"),
}


class Rank(enum.IntEnum):
    """How tightly an expression binds."""

    CHOICE = 0
    LOGIC = 1  # and everything else that is clearer in parentheses
    COMPARISON = 2
    SUM = 3
    PRODUCT = 4
    UNARY = 5
    ATOM = 6


@dataclasses.dataclass(eq=False)
class Term(Value):
    """An expression. `reads` names the variables and arrays in it that may yet be assigned."""

    rank: Rank = Rank.ATOM
    reads: frozenset[str] = frozenset()

    def within(self, rank: int) -> str:
        return self.text if self.rank >= rank else f"({self.text})"

    @property
    def has_sign(self) -> bool:
        """Whether dropping a leading minus negates the whole."""
        return self.rank >= Rank.PRODUCT and self.text.startswith("-")


class Code(Assembly):
    """The body of one C function, being written.

    An expression that is used once waits to be printed where it is used. If something that it
    reads is assigned before then, it is given a name first.
    """

    def __init__(self, precision: Precision, prefix: str) -> None:
        super().__init__(lanes=1)
        self.precision, self.prefix = precision, prefix
        self.suffix_f = "f" * (precision == "float")
        self.waiting: dict[int, Term] = {}
        self._depth = 1

    def type(self, kind: Kind, varying: bool = False) -> str:
        return {FLOAT: self.precision, INT: "long long", BOOL: "int"}[kind]

    def term(self, text: str, kind: Kind, rank: Rank = Rank.ATOM, of: Sequence[Term] = ()) -> Term:
        """An expression that uses up the ones it is made `of`."""
        for part in of:
            self.waiting.pop(id(part), None)
        reads = frozenset().union(*(part.reads for part in of))
        return Term(text, kind, False, self.type(kind), rank=rank, reads=reads)

    def variable(self, name: str, kind: Kind) -> Term:
        return dataclasses.replace(self.term(name, kind), reads=frozenset([name]))

    def const(self, number: float, kind: Kind = INT) -> Term:
        [text] = self.literals(np.array([number]), kind)
        return self.term(text, kind, Rank.UNARY if text[0] in "-(" else Rank.ATOM)

    def literals(self, values: np.ndarray, kind: Kind) -> list[str]:
        if kind is not FLOAT:
            lowest = "(-9223372036854775807LL - 1)"
            return [lowest if i == -(2**63) else str(int(i)) for i in values.tolist()]
        if self.precision == "double":
            texts = list(map(repr, values.tolist()))
        else:  # a guard such as 1e-300 or 1e300 must not become 0 or infinity
            limits, usual = np.finfo(np.float32), np.isfinite(values) & (values != 0)
            fitted = np.copysign(np.clip(abs(values), limits.tiny, limits.max), values)
            texts = [f"{x!s}f" for x in np.where(usual, fitted, values).astype(np.float32)]
        for i in np.flatnonzero(~np.isfinite(values)):
            infinity = f"{'-' * bool(values[i] < 0)}HUGE_VAL{self.suffix_f.upper()}"
            texts[i] = f"({self.precision})NAN" if math.isnan(values[i]) else infinity
        return texts

    def infix(self, a: Term, sign: str, b: Term, rank: Rank, kind: Kind) -> Term:
        """Arithmetic chains to the left, in the order that it rounds."""
        left = rank if rank >= Rank.SUM else Rank.UNARY if rank == Rank.LOGIC else Rank.SUM
        right = rank + 1 if rank >= Rank.SUM else left
        if sign in ("&&", "||"):
            left = right = Rank.COMPARISON
        return self.term(f"{a.within(left)} {sign} {b.within(right)}", kind, rank, (a, b))

    def plus(self, a: Term, b: Term) -> Term:
        trailing = a.text.isdigit() or (a.has_sign and not b.has_sign)
        if trailing or a.rank > b.rank == Rank.SUM:
            a, b = b, a
        if b.has_sign:
            return self.infix(a, "-", self.negated(b), Rank.SUM, a.kind)
        return self.infix(a, "+", b, Rank.SUM, a.kind)

    def times(self, a: Term, b: Term) -> Term:
        if b.has_sign:
            return self.negated(self.times(a, self.negated(b)))
        return self.infix(a, "*", b, Rank.PRODUCT, a.kind)

    def negated(self, x: Term) -> Term:
        text = x.text[1:] if x.has_sign else f"-{x.within(Rank.PRODUCT)}"
        return self.term(text, x.kind, Rank.PRODUCT if x.rank == Rank.PRODUCT else Rank.UNARY, [x])

    def prefixed(self, operator: str, x: Term, kind: Kind) -> Term:
        return self.term(operator + x.within(Rank.UNARY), kind, Rank.UNARY, [x])

    def applied(self, function: str, args: Sequence[Term], kind: Kind) -> Term:
        return self.term(f"{function}({', '.join(arg.text for arg in args)})", kind, of=args)

    def helped(self, helper: str, args: Sequence[Term], kind: Kind) -> Term:
        """A call to one of the small functions that precede this one."""
        returns, parameters, body = _HELPERS[helper]
        name, both = f"{self.prefix}_{helper}", "union { double x; long long i; }"
        text = f"static {returns} {name}({parameters})\n{{{{\n{textwrap.indent(body, '    ')}\n}}}}"
        self.declarations[name] = text.format(
            real=self.precision, U="unsigned long long", both=both
        )
        return self.applied(name, args, kind)

    def line(self, statement: str) -> None:
        margin = "    " * self._depth
        tied = _UNBROKEN.sub(lambda match: match[0].replace(" ", "@"), statement)
        self.lines += [line.replace("@", " ") for line in wrapped(tied, margin, f"{margin}    ")]

    @contextlib.contextmanager
    def inside(self, head: str) -> Iterator[None]:
        self.line(f"{head} {{")
        self._depth += 1
        yield
        self._depth -= 1
        self.line("}")

    def keep(self, term: Term, name: str | None = None) -> Term:
        """Work it out here, so that from now on it is just a name."""
        name = name or f"v{next(self.names)}"
        self.line(f"const {term.type} {name} = {term.text};")
        self.waiting.pop(id(term), None)
        term.text, term.rank, term.reads = name, Rank.ATOM, frozenset()
        return term

    def defer(self, term: Term) -> Term:
        if term.reads:
            self.waiting[id(term)] = term
        return term

    def before_changing(self, name: str | None) -> None:
        """Keep whatever is waiting and reads this name, or any name if None."""
        for term in list(self.waiting.values()):
            if name is None or name in term.reads:
                self.keep(term)

    def assign(self, name: str, value: Term, index: Term | None = None) -> None:
        self.term("", value.kind, of=[value, index or value])
        self.before_changing(name)
        self.line(f"{name}{f'[{index.text}]' if index else ''} = {value.text};")

    def load(self, buffer: Buffer, index: Value) -> Term:
        assert isinstance(index, Term)
        element = self.term(f"{buffer.pointer}[{index.text}]", buffer.kind, of=[index])
        element.reads |= set() if buffer.constant else {buffer.pointer}
        return element

    def store(self, buffer: Buffer, index: Value, value: Value) -> None:
        assert isinstance(index, Term) and isinstance(value, Term)
        self.assign(buffer.pointer, value, index)

    def copy(self, source: Buffer, target: Buffer) -> None:
        self.before_changing(target.pointer)
        each = f"for (long long i = 0; i < {source.size}; i++)"
        self.line(f"{each} {target.pointer}[i] = {source.pointer}[i];")


def wrapped(text: str, first: str, rest: str) -> list[str]:
    """Broken at spaces. `textwrap` would take seconds over a large table."""
    lines, start, margin = [], 0, first
    while len(text) - start > (room := max(_WIDTH - len(margin), 60)):
        space = text.rfind(" ", start, start + room + 1)
        if (end := space if space > start else text.find(" ", start + room)) < 0:
            break
        lines.append(margin + text[start:end])
        start, margin = end + 1, rest
    return [*lines, margin + text[start:]]
