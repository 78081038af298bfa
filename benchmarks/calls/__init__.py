"""The public calls that benchmarks/features.py times. Each module lists its own in `CALLS`."""

from collections.abc import Callable
from dataclasses import dataclass


@dataclass(frozen=True)
class Call:
    """A job, from describing it to its answer, as a function of its size.

    `ours` and `peer` each return a figure or an array. Ours must come within `tolerance` of the
    peer's, as a share of its largest entry. With `lowest` it is a cost, and may be lower by any amount.
    """

    name: str
    size: int
    ours: Callable
    peer: Callable | None = None
    peer_name: str = ""
    tolerance: float = 1e-6
    lowest: bool = False
