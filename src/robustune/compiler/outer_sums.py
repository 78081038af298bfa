"""Sums of outer products over the steps of a sweep, as a matrix's gradient is.

Adding one to each lane's matrix on every step is all memory traffic. So the factors of several steps
wait in two rings, and are added as one product.
"""

from __future__ import annotations

from collections import Counter
from typing import Any

from jax.extend.core import Jaxpr, Var

from robustune.compiler.graph import FLOAT, Node
from robustune.compiler.loops import Scope, when
from robustune.compiler.tensors import Increment, Splat, Stored, Tensor, is_zero
from robustune.compiler.tiles import Product

_STEPS = 16  # a power of two
_SMALLEST, _SMALLEST_FOR_ONE_LANE = (
    300,
    3000,
)  # numbers; a smaller matrix stays in the fastest cache


def running_sums(step: Jaxpr, count: int, lone: bool) -> list[bool]:
    """Which of the last `count` results are the argument in the same place plus a term, and nothing more."""
    reads = Counter(x for e in step.eqns for x in e.invars if isinstance(x, Var))
    reads.update(x for x in step.outvars if isinstance(x, Var))
    sums = {e.outvars[0]: e.invars for e in step.eqns if e.primitive.name in ("add", "add_any")}
    ends: list[Any] = [atoms[len(atoms) - count :] for atoms in (step.invars, step.outvars)]
    return [
        isinstance(new, Var)
        and reads[old] == reads[new] == 1
        and any(x is old for x in sums.get(new, ()))
        and old.aval.dtype == float
        and old.aval.size >= (_SMALLEST_FOR_ONE_LANE if lone else _SMALLEST)
        for old, new in zip(*ends, strict=True)
    ]


def added(
    term: Tensor, total: Node, k: Node, back: Scope
) -> tuple[Node, dict[Node, tuple[Node, Node]]]:
    """The total with step k's term, once k has run down to 0; and the loop's new variables."""
    if not isinstance(term, Increment) or not term.factors:
        return total if is_zero(term) else term.added_to(total), {}
    rings, operands, page = {}, [], k & (_STEPS - 1)
    for factor in term.factors:
        ring, size = back.param(FLOAT, _STEPS * factor.size), factor.size
        filled = _written(factor, ring, page * size)
        rings[ring] = Splat(k.graph.const(0, FLOAT), [_STEPS * size]).array, filled
        pages = Stored(filled, (1, _STEPS, size))
        operands.append(pages.view((1, size, _STEPS), lambda index: (0, index[2], index[1])))
    [total] = when(
        page.eq(0), [total], lambda old: [Product(operands[0], operands[1]).into(old, add=True)]
    )
    return total, rings


def _written(factor: Tensor, ring: Node, start: Node) -> Node:
    return factor.written(ring, lambda index: start + index[1])
