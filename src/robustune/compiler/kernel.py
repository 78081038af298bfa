"""The function that threads call: it claims chunks of the batch and runs them block by block.

    i64 run(ptr control, ptr scratch, ptr tape, i64 room)

`control` holds the 64-bit words of `Control`, then the addresses of the inputs, the tables and the
outputs. Each chunk adds into its own row of a summed output, so sums do not depend on threads.
"""

from __future__ import annotations

import enum
from collections.abc import Sequence
from dataclasses import dataclass

from robustune.compiler.assembly import Assembly, Buffer, Value
from robustune.compiler.emit import Emitter
from robustune.compiler.graph import BOOL, FLOAT, INT, Node
from robustune.compiler.schedule import Schedule


class Control(enum.IntEnum):
    NEXT = 0  # the first chunk that nobody has claimed
    COUNT = 1  # items in the batch
    COLUMNS = 2  # length of the batch's second axis
    CHUNK = 3  # items in a chunk: a multiple of the lanes
    STOP = 8  # set to abandon the call; on a cache line of its own
    ADDRESSES = 16


@dataclass(frozen=True)
class Output:
    array: Node
    summed: bool


# Instructions that flush subnormal numbers to zero, and that restore the caller's mode.
_FLUSH = {
    "x86_64": (
        """%mode = alloca i32
call void @llvm.x86.sse.stmxcsr(ptr %mode)
%saved = load i32, ptr %mode
%flushing = or i32 %saved, 32832
store i32 %flushing, ptr %mode
call void @llvm.x86.sse.ldmxcsr(ptr %mode)""",
        "store i32 %saved, ptr %mode\ncall void @llvm.x86.sse.ldmxcsr(ptr %mode)",
    ),
    "aarch64": (
        """%saved = call i64 @llvm.aarch64.get.fpcr()
%flushing = or i64 %saved, 16777216
call void @llvm.aarch64.set.fpcr(i64 %flushing)""",
        "call void @llvm.aarch64.set.fpcr(i64 %saved)",
    ),
}

_RUN = """
define i64 @run(ptr %control, ptr %scratch, ptr %tape, i64 %room) nounwind {{
entry:
; flush
%count.at = getelementptr i64, ptr %control, i64 {count}
%count = load i64, ptr %count.at
%chunk.at = getelementptr i64, ptr %control, i64 {chunk}
%chunk = load i64, ptr %chunk.at
br label %claim
claim:
%which = atomicrmw add ptr %control, i64 1 monotonic
%begin = mul i64 %which, %chunk
%limit = add i64 %begin, %chunk
%end = call i64 @llvm.smin.i64(i64 %limit, i64 %count)
%some = icmp slt i64 %begin, %end
br i1 %some, label %work, label %leave
work:
%base = phi i64 [%begin, %claim], [%following, %advance]
%fresh = icmp eq i64 %base, %begin
%status = call i64 @block(ptr %control, ptr %scratch, ptr %tape, i64 %room,
    i64 %base, i64 %which, i1 %fresh)
%fine = icmp eq i64 %status, 0
br i1 %fine, label %advance, label %leave
advance:
%following = add i64 %base, {lanes}
%more = icmp slt i64 %following, %end
br i1 %more, label %work, label %claim
leave:
%outcome = phi i64 [0, %claim], [%status, %work]
; restore
ret i64 %outcome
}}

define internal i64 @block(ptr %control, ptr noalias align 64 %scratch, ptr noalias align 64 %tape,
    i64 %room, i64 %base, i64 %which, i1 %fresh)
    noinline nounwind alignstack(64) "min-legal-vector-width"="512" {{
entry:
%exchange0 = alloca [{lanes} x double]
%exchange1 = alloca [{lanes} x double]
%stop = getelementptr i64, ptr %control, i64 {stop}
{body}
ret i64 0
}}
"""


def assemble(
    schedule: Schedule, inputs: int, tables: int, outputs: Sequence[Output], lanes: int
) -> tuple[str, int]:
    """The module's text, and the bytes of scratch memory that a thread needs."""
    code = Assembly(lanes)
    emitter = Emitter(schedule, code)

    def word(number: int, held: str) -> str:
        address = code.raw(f"getelementptr i64, ptr %control, i64 {number}")
        return f"load {held}, ptr {address}, !invariant.load !{{}}"

    def pointer(number: int) -> str:
        return code.raw(word(Control.ADDRESSES + number, "ptr"))

    base = code.named("%base", INT)
    code.settle([base])
    count = code.emit(word(Control.COUNT, "i64"), INT, False)
    items = code.binary("add", base, code.lane_numbers())
    real = code.binary("icmp slt", items, count, BOOL)
    nodes = schedule.top()
    for node in nodes:
        if node.op == "lane":  # spare lanes repeat a real item, so that they behave like one
            emitter.values[node] = code.select(real, items, base)
        elif node.op == "columns":
            emitter.values[node] = code.emit(word(Control.COLUMNS, "i64"), INT, False)
        elif node.op in ("input", "table"):
            address = pointer(node.attr + (inputs if node.op == "table" else 0))
            emitter.buffers[node] = Buffer(address, node.kind, False, node.size or 0, constant=True)
    emitter.run(nodes, schedule.roots, level=0)
    for i, output in enumerate(outputs):
        source = emitter.buffer(output.array)
        target = Buffer(pointer(inputs + tables + i), source.kind, False, source.size)
        if output.summed:
            _add_up(code, source, target, real)
        else:
            _write_rows(code, source, target, items, real)

    words = {word.name.lower(): word.value for word in Control}
    run = _RUN.format(body=code.text(), lanes=lanes, **words)
    return "\n".join([*code.declarations.values(), run]), emitter.scratch_bytes


def flushing(assembly: str, architecture: str) -> str:
    """With the only instructions that depend on the processor."""
    flush, restore = _FLUSH.get(architecture, ("", ""))
    return assembly.replace("; flush", flush).replace("; restore", restore)


def _write_rows(code: Assembly, source: Buffer, target: Buffer, items: Value, real: Value) -> None:
    target.mask = real if real.varying else None
    rows = code.binary("mul", items, code.const(source.size))
    with code.counting(source.size) as i:
        code.store(target, code.binary("add", rows, i), code.load(source, i))


def _add_up(code: Assembly, source: Buffer, target: Buffer, real: Value) -> None:
    zero = code.const(0, FLOAT)
    row = code.binary("mul", code.named("%which", INT), code.const(source.size))
    with code.counting(source.size) as i:
        place = code.binary("add", row, i)
        total = code.select(code.named("%fresh", BOOL), zero, code.load(target, place))
        terms = code.select(real, code.load(source, i), zero)
        if terms.varying:
            name = f"llvm.vector.reduce.fadd.{code.suffix(FLOAT, True)}"
            terms = code.emit(code.call(name, [zero, terms], "double", "reassoc"), FLOAT, False)
        code.store(target, place, code.binary("fadd", total, terms))
