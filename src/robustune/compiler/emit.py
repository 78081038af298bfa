"""From the scheduled graph to LLVM assembly for one block of lanes."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

from robustune.compiler.assembly import Assembly, Buffer, Value
from robustune.compiler.graph import BOOL, FLOAT, INT, Node, Unsupported
from robustune.compiler.schedule import Schedule

STOPPED = -1  # a kernel returns this, 0 when done, or the bytes of tape it needs

_BINARY = {  # for floats, and for integers
    "add": ("fadd", "add"),
    "sub": ("fsub", "sub"),
    "mul": ("fmul", "mul"),
    "rounded_mul": ("fmul", ""),
    "div": ("fdiv", "sdiv"),
    "rem": ("", "srem"),
    "lt": ("fcmp olt", "icmp slt"),
    "le": ("fcmp ole", "icmp sle"),
    "eq": ("fcmp oeq", "icmp eq"),
    "and": ("", "and"),
    "or": ("", "or"),
    "xor": ("", "xor"),
    "shl": ("", "shl"),
    "shr": ("", "ashr"),
}
_INTRINSICS = {
    "abs": "fabs",
    "fma": "fmuladd",
    **{name: name for name in ("sqrt", "floor", "ceil", "rint", "copysign")},
}
_CASTS = {"to_float": "sitofp", "bits": "bitcast", "from_bits": "bitcast"}
_SHORT_LOOP = 1000  # longer ones look at the stop flag on each pass


class Emitter:
    """Writes nodes in order. `given` and `inputs` are what the kernel around it provides."""

    def __init__(self, schedule: Schedule, code: Assembly) -> None:
        self.schedule, self.code = schedule, code
        self.varying = schedule.varying if code.lanes > 1 else set()
        self.values: dict[Node, Value] = {}
        self.buffers: dict[Node, Buffer] = {}
        self.scratch_bytes = 0
        self._spare: dict[int, list[int]] = defaultdict(list)
        self._results: dict[tuple[Node, int], Value | Buffer] = {}
        self._tape_end = code.const(0)
        self._active: Value | None = None  # the lanes still inside every enclosing loop

    def run(self, nodes: Sequence[Node], kept: Sequence[Node], level: int) -> None:
        """Emit the nodes of one loop level. An array's last reader may reuse its buffer."""
        last = {array: node for node in nodes for array in self._arrays(node)}
        for array in kept:
            last.pop(array, None)
        for node in nodes:
            arrays = self._arrays(node)
            ending = [a for a in arrays if last.get(a) is node and a.level == level]
            reusable = {a for a in ending if arrays.count(a) == 1}
            if node.op == "loop":
                self._loop(node, reusable)
            elif node.op == "result":
                self._bind(node, self._results[node.args[0], node.attr])
            elif node.size is not None:
                self._array(node, reusable)
            elif node not in self.values:
                self.values[node] = self._scalar(node)
            for array in ending:
                self._release(self.buffers.pop(array, None))

    def buffer(self, array: Node) -> Buffer:
        """The array, to read. One that was never written may hold anything."""
        return self.buffers.get(array) or self._allocate(array)

    def _arrays(self, node: Node) -> list[Node]:
        return [operand for operand in self.schedule.reads(node) if operand.size is not None]

    def _bind(self, node: Node, held: Value | Buffer) -> None:
        if isinstance(held, Value):
            self.values[node] = held
        else:
            self.buffers[node] = held

    def _scalar(self, node: Node) -> Value:
        code, op = self.code, node.op
        if op == "const":
            return code.const(node.attr, node.kind)
        if op == "load":
            return code.load(self.buffer(node.args[0]), self.values[node.args[1]])
        args = [self.values[arg] for arg in node.args]
        x = args[0]
        if op in _BINARY:
            if x.kind is BOOL and op in ("lt", "le"):
                args = [code.cast("zext", arg, INT) for arg in args]
            return code.binary(_BINARY[op][x.kind is not FLOAT], args[0], args[1], node.kind)
        if op in _INTRINSICS:
            return code.intrinsic(_INTRINSICS[op], args, flags=node.attr or "")
        if op in _CASTS:
            return code.cast(_CASTS[op], x, node.kind)
        match op:
            case "select":
                return code.select(*args)
            case "neg" if x.kind is FLOAT:
                return code.emit(f"fneg {x}", FLOAT, x.varying)
            case "neg":
                return code.binary("sub", code.const(0), x)
            case "any":
                return code.any(x)
            case "to_int":
                name = (
                    f"llvm.fptosi.sat.{code.suffix(INT, x.varying)}.{code.suffix(FLOAT, x.varying)}"
                )
                return code.emit(code.call(name, [x], code.type(INT, x.varying)), INT, x.varying)
            case "to_single":
                single = x.type.replace("double", "float")
                rounded = code.raw(f"fptrunc {x} to {single}")
                return code.emit(f"fpext {single} {rounded} to {x.type}", FLOAT, x.varying)
            case "call":
                return code.library(node.attr, args)
        raise AssertionError(f"no instruction for {node}")

    def _array(self, node: Node, reusable: set[Node]) -> None:
        if node.op == "pack":
            self.buffers[node] = buffer = self._allocate(node)
            for i, element in enumerate(node.args):
                self.code.store(buffer, self.code.const(i), self.values[element])
        elif node.op == "store":
            array, index, value = node.args
            self.buffers[node] = buffer = self._writable(array, node, reusable)
            self.code.store(buffer, self.values[index], self.values[value])

    def _writable(self, array: Node, successor: Node, reusable: set[Node]) -> Buffer:
        """A buffer with the array's contents, which its successor may overwrite."""
        if array.op == "tape":
            return self._allocate_tape(array, successor in self.varying)
        source = self.buffers.get(array)
        fits = source and not source.constant and source.varying == (successor in self.varying)
        if fits and array in reusable:
            return self.buffers.pop(array)
        buffer = self._allocate(successor)
        if source is not None:
            self.code.copy(source, buffer)
        return buffer

    def _bytes(self, size: int, varying: bool) -> int:
        return -(-size * (self.code.lanes if varying else 1) // 8) * 64

    def _allocate(self, array: Node) -> Buffer:
        assert array.size, "a tape is never copied"
        needed = self._bytes(array.size, array in self.varying)
        if self._spare[needed]:
            offset = self._spare[needed].pop()
        else:
            offset, self.scratch_bytes = self.scratch_bytes, self.scratch_bytes + needed
        pointer = self.code.raw(f"getelementptr inbounds i8, ptr %scratch, i64 {offset}")
        return Buffer(pointer, array.kind, array in self.varying, array.size, offset)

    def _release(self, buffer: Buffer | None) -> None:
        if buffer is not None and buffer.offset is not None and not buffer.pins:
            self._spare[self._bytes(buffer.size, buffer.varying)].append(buffer.offset)

    def _allocate_tape(self, tape: Node, varying: bool) -> Buffer:
        code, length = self.code, self.values[tape.args[0]]
        if length.varying:
            raise Unsupported("retracing a different number of steps in each lane")
        length = code.intrinsic("smax", [length, code.const(0)])
        needed = code.binary("mul", length, code.const(8 * code.lanes if varying else 8))
        rounded = code.binary("and", code.binary("add", needed, code.const(63)), code.const(-64))
        pointer = code.raw(f"getelementptr i8, ptr %tape, {self._tape_end}")
        self._tape_end = end = code.binary("add", self._tape_end, rounded)
        code.return_if(code.binary("icmp sgt", end, code.named("%room", INT), BOOL), end)
        return Buffer(pointer, tape.kind, varying, 0)

    def _loop(self, loop: Node, reusable: set[Node]) -> None:
        code, carries = self.code, self.schedule.carries(loop)
        divergent = loop in self.varying
        scalars = [carry for carry in carries if carry[1].size is None]
        arrays = [carry for carry in carries if carry[1].size is not None]
        buffers = [self._writable(first, param, reusable) for _, param, first, _ in arrays]
        firsts = [code.spread(self.values[first], p in self.varying) for _, p, first, _ in scalars]
        enter = code.spread(self.values[loop.args[0]], divergent)
        if divergent:
            # Two more sets of variables: each lane's values when it left, and who is still in.
            enter = enter if self._active is None else code.binary("and", enter, self._active)
            firsts += [*map(code.spread, firsts), enter]

        before, head, after = code.block, code.label(), code.label()
        code.branch(code.any(enter), head, after, rare=loop.attr.trips == 1)
        code.begin(head)
        phis = [code.phi(first, before) for first in firsts]
        current = [value for value, _ in phis]
        code.settle(current)
        outside = self._active, self._tape_end
        masks = [buffer.mask for buffer in buffers]
        variables: list[Value | Buffer] = [*buffers, *current]
        for (_, param, _, _), held in zip([*arrays, *scalars], variables, strict=False):
            self._bind(param, held)
        self._active = current[-1] if divergent else self._active
        for buffer in buffers:
            buffer.pins += 1
            buffer.mask = self._active if divergent else buffer.mask
        if loop.attr.trips is None or loop.attr.trips > _SHORT_LOOP:
            flag = code.emit("load atomic i64, ptr %stop monotonic, align 8", INT, False)
            code.return_if(code.binary("icmp ne", flag, code.const(0), BOOL), code.const(STOPPED))

        self.run(self.schedule.inside(loop), self.schedule.ends(loop), loop.attr.level)
        self._hand_on(arrays, buffers, loop.attr.level)
        nexts = [code.spread(self.values[node], p in self.varying) for _, p, _, node in scalars]
        again = self.values[loop.attr.again]
        if divergent:
            kept = zip(nexts, current[len(scalars) : -1], strict=True)
            again = code.binary("and", again, current[-1])
            nexts = [*nexts, *(code.select(current[-1], new, old) for new, old in kept), again]
        code.branch(code.any(again), head, after)
        tail = code.block
        for (_, line), following in zip(phis, nexts, strict=True):
            code.joins(line, following, tail)

        code.begin(after)
        finals = code.merge(list(zip(firsts, nexts, strict=True)), (before, tail))
        self._active, self._tape_end = outside
        for buffer, mask in zip(buffers, masks, strict=True):
            buffer.pins, buffer.mask = buffer.pins - 1, mask
        results: list[Value | Buffer] = [*buffers, *finals[len(scalars) if divergent else 0 :]]
        for (i, *_), held in zip([*arrays, *scalars], results, strict=False):
            self._results[loop, i] = held

    def _hand_on(
        self, arrays: Sequence[tuple[int, Node, Node, Node]], buffers: Sequence[Buffer], level: int
    ) -> None:
        """Bring each array's next value into the buffer that the loop carries."""
        moves = []
        for (*_, following), target in zip(arrays, buffers, strict=True):
            source = self.buffers.get(following)
            if source is None or source is target:
                continue
            if any(source is buffer for buffer in buffers):  # about to be overwritten
                self.code.copy(source, source := self._allocate(following))
            moves.append((source, target))
        for source, target in moves:
            self.code.copy(source, target)
        for *_, following in arrays:
            if following.level == level:
                self._release(self.buffers.pop(following, None))
