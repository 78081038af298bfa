"""LLVM assembly as text: values that are scalars or vectors of lanes, and buffers of them."""

from __future__ import annotations

import contextlib
import itertools
import struct
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from robustune.compiler.graph import BOOL, FLOAT, INT, Kind

_TYPES = {FLOAT: "double", INT: "i64", BOOL: "i1"}
_SUFFIXES = {FLOAT: "f64", INT: "i64", BOOL: "i1"}


@dataclass(slots=True)
class Value:
    text: str
    kind: Kind
    varying: bool
    type: str
    after: list[str] | None = None  # room for instructions right behind its definition
    widened: Value | None = None

    def __str__(self) -> str:
        return f"{self.type} {self.text}"


@dataclass
class Buffer:
    """Eight bytes an element; if varying, each element's lanes lie side by side."""

    pointer: str
    kind: Kind
    varying: bool
    size: int
    offset: int | None = None  # in the scratch memory; None if it lies elsewhere
    constant: bool = False
    mask: Value | None = None  # the only lanes that may be written
    pins: int = 0  # how many open loops carry it


@dataclass
class Assembly:
    """The body of one function, being written."""

    lanes: int
    block: str = "entry"
    lines: list[str | list[str]] = field(default_factory=list)
    declarations: dict[str, str] = field(default_factory=dict)
    names: Iterator[int] = field(default_factory=itertools.count)

    def text(self) -> str:
        flat = ([line] if isinstance(line, str) else line for line in self.lines)
        return "\n".join(itertools.chain.from_iterable(flat))

    def type(self, kind: Kind, varying: bool) -> str:
        return f"<{self.lanes} x {_TYPES[kind]}>" if varying else _TYPES[kind]

    def suffix(self, kind: Kind, varying: bool) -> str:
        return f"v{self.lanes}{_SUFFIXES[kind]}" if varying else _SUFFIXES[kind]

    def named(self, text: str, kind: Kind, varying: bool = False) -> Value:
        return Value(text, kind, varying, self.type(kind, varying))

    def const(self, number: float, kind: Kind = INT) -> Value:
        if kind is FLOAT:
            return self.named(f"0x{struct.pack('>d', number).hex()}", kind)
        return self.named(str(number).lower(), kind)

    def raw(self, instruction: str) -> str:
        name = f"%v{next(self.names)}"
        self.lines.append(f"{name} = {instruction}")
        return name

    def emit(self, instruction: str, kind: Kind, varying: bool) -> Value:
        value = self.named(self.raw(instruction), kind, varying)
        self.settle([value])
        return value

    def settle(self, values: Sequence[Value]) -> None:
        """Mark this as the place to broadcast these values, should that be needed."""
        for value in values:
            if not value.varying:
                value.after = []
                self.lines.append(value.after)

    def spread(self, value: Value, varying: bool = True) -> Value:
        """The value in every lane, if `varying`."""
        if value.varying or not varying:
            return value
        if not value.text.startswith("%"):
            return self.named(f"splat ({value})", value.kind, True)
        if value.widened is None:
            assert value.after is not None
            value.widened = wide = self.named(f"{value.text}.all", value.kind, True)
            value.after += [
                f"{value.text}.one = insertelement {wide.type} poison, {value}, i64 0",
                f"{wide.text} = shufflevector {wide.type} {value.text}.one, {wide.type} poison, "
                f"<{self.lanes} x i32> zeroinitializer",
            ]
        return value.widened

    def alike(self, values: Sequence[Value]) -> list[Value]:
        varying = any(value.varying for value in values)
        return [self.spread(value, varying) for value in values]

    def binary(self, op: str, a: Value, b: Value, kind: Kind | None = None) -> Value:
        a, b = self.alike([a, b])
        return self.emit(f"{op} {a}, {b.text}", kind or a.kind, a.varying)

    def cast(self, op: str, value: Value, kind: Kind) -> Value:
        return self.emit(f"{op} {value} to {self.type(kind, value.varying)}", kind, value.varying)

    def select(self, condition: Value, a: Value, b: Value) -> Value:
        a, b = self.alike([condition, a, b])[1:]
        return self.emit(f"select {condition}, {a}, {b}", a.kind, a.varying)

    def call(self, name: str, args: Sequence[Value | str], returns: str, flags: str = "") -> str:
        """The text of a call. An argument given as text ends in its value."""
        types = ", ".join(str(a).rsplit(" ", 1)[0] if isinstance(a, str) else a.type for a in args)
        self.declarations[name] = f"declare {returns} @{name}({types}) nounwind"
        return f"call {flags} {returns} @{name}({', '.join(map(str, args))})"

    def intrinsic(self, name: str, args: Sequence[Value], flags: str = "") -> Value:
        args = self.alike(args)
        kind, varying = args[0].kind, args[0].varying
        name = f"llvm.{name}.{self.suffix(kind, varying)}"
        return self.emit(self.call(name, args, args[0].type, flags), kind, varying)

    def library(self, name: str, args: Sequence[Value]) -> Value:
        """A function of the C library, called for one lane after another."""
        args = self.alike(args)
        if not args[0].varying:
            return self.emit(self.call(name, args, "double"), FLOAT, False)
        for i, arg in enumerate(args):
            self.lines.append(f"store {arg}, ptr %exchange{i}, align 8")
        exchanges = [Buffer(f"%exchange{i}", FLOAT, False, self.lanes) for i in range(len(args))]
        with self.counting(self.lanes) as lane:
            self.store(
                exchanges[0], lane, self.library(name, [self.load(e, lane) for e in exchanges])
            )
        return self.emit(f"load {args[0].type}, ptr %exchange0, align 8", FLOAT, True)

    def any(self, mask: Value) -> Value:
        if not mask.varying:
            return mask
        bits = self.raw(f"bitcast {mask} to i{self.lanes}")
        return self.emit(f"icmp ne i{self.lanes} {bits}, 0", BOOL, False)

    def lane_numbers(self) -> Value:
        if self.lanes == 1:
            return self.const(0)
        return self.named(f"<{', '.join(f'i64 {i}' for i in range(self.lanes))}>", INT, True)

    def label(self) -> str:
        return f"b{next(self.names)}"

    def begin(self, label: str) -> None:
        self.lines.append(f"{label}:")
        self.block = label

    def jump(self, label: str) -> None:
        self.lines.append(f"br label %{label}")

    def branch(self, condition: Value, if_true: str, if_false: str, rare: bool = False) -> None:
        weights = ', !prof !{!"branch_weights", i32 1, i32 100000}' if rare else ""
        self.lines.append(f"br {condition}, label %{if_true}, label %{if_false}{weights}")

    def return_if(self, condition: Value, status: Value) -> None:
        leave, stay = self.label(), self.label()
        self.branch(condition, leave, stay, rare=True)
        self.begin(leave)
        self.lines.append(f"ret {status}")
        self.begin(stay)

    def phi(self, first: Value, source: str) -> tuple[Value, list[str]]:
        """A value that merges paths, and its line, to which `joins` adds the second path."""
        value = self.named(f"%v{next(self.names)}", first.kind, first.varying)
        line = [f"{value.text} = phi {value.type} [{first.text}, %{source}]"]
        self.lines.append(line)
        return value, line

    @staticmethod
    def joins(line: list[str], second: Value, source: str) -> None:
        line[0] += f", [{second.text}, %{source}]"

    def merge(self, pairs: Sequence[tuple[Value, Value]], sources: tuple[str, str]) -> list[Value]:
        values = []
        for first, second in pairs:
            value, line = self.phi(first, sources[0])
            self.joins(line, second, sources[1])
            values.append(value)
        self.settle(values)
        return values

    @contextlib.contextmanager
    def counting(self, count: int) -> Iterator[Value]:
        """Repeat what is written inside for each number in `range(count)`; count ≥ 1."""
        before, body, done = self.block, self.label(), self.label()
        self.jump(body)
        self.begin(body)
        i, line = self.phi(self.const(0), before)
        self.settle([i])
        yield i
        following = self.binary("add", i, self.const(1))
        self.joins(line, following, self.block)
        self.branch(self.binary("icmp slt", following, self.const(count), BOOL), body, done)
        self.begin(done)

    def load(self, buffer: Buffer, index: Value) -> Value:
        kind = FLOAT if buffer.kind is FLOAT else INT
        varying = buffer.varying or index.varying
        address, held = self._address(buffer, index), self.type(kind, varying)
        if index.varying:
            name = f"llvm.masked.gather.{self.suffix(kind, True)}.v{self.lanes}p0"
            everywhere = self.spread(self.const(True, BOOL))
            instruction = self.call(name, [address, everywhere, f"{held} poison"], held)
        else:
            unchanging = ", !invariant.load !{}" if buffer.constant else ""
            instruction = f"load {held}, {address}, align 8{unchanging}"
        value = self.emit(instruction, kind, varying)
        return self.cast("trunc", value, BOOL) if buffer.kind is BOOL else value

    def store(self, buffer: Buffer, index: Value, value: Value) -> None:
        value = self.spread(value, buffer.varying or index.varying)
        if buffer.mask is not None and not index.varying:
            value = self.select(buffer.mask, value, self.load(buffer, index))
        if value.kind is BOOL:
            value = self.cast("zext", value, INT)
        address = self._address(buffer, index)
        if index.varying:
            name = f"llvm.masked.scatter.{self.suffix(value.kind, True)}.v{self.lanes}p0"
            mask = buffer.mask or self.spread(self.const(True, BOOL))
            self.lines.append(self.call(name, [value, address, mask], "void"))
        else:
            self.lines.append(f"store {value}, {address}, align 8")

    def copy(self, source: Buffer, target: Buffer) -> None:
        with self.counting(source.size) as i:
            self.store(target, i, self.load(source, i))

    def _address(self, buffer: Buffer, index: Value) -> str:
        if buffer.varying and index.varying:
            row = self.binary("mul", index, self.const(self.lanes))
            index = self.binary("add", row, self.lane_numbers())
        element = self.type(FLOAT, buffer.varying and not index.varying)
        name = self.raw(f"getelementptr inbounds {element}, ptr {buffer.pointer}, {index}")
        return f"<{self.lanes} x ptr> {name}" if index.varying else f"ptr {name}"
