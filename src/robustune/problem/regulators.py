"""Linear-quadratic plants under one gain, solved here or on a cluster's workers."""

from __future__ import annotations

import functools
import itertools
import pickle
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from robustune.algebra.feedback import Closed, Regulator
from robustune.compiler import Cluster


class Regulators:
    def __init__(self, regulators: Sequence[Regulator], cluster: Cluster | None = None) -> None:
        self._regulators, self._cluster = regulators, cluster
        self._latest: tuple[bytes, list[Closed]] = b"?", []

    def closed(self, F: np.ndarray) -> list[Closed]:
        """The latest are kept, with whatever they have solved for."""
        if (latest := self._latest)[0] != F.tobytes():
            self._latest = latest = F.tobytes(), [Closed(r, F) for r in self._regulators]
        return latest[1]

    def each(self, F: np.ndarray, of: Callable[..., Any], *args: Any) -> Iterable[Any]:
        """`of(loop, *args)` for each closed loop."""
        if not self._cluster:
            return (of(loop, *args) for loop in self.closed(F))
        return itertools.chain(*self._cluster.results(_on_worker, self._shares, F, of, *args))

    @functools.cached_property
    def _shares(self) -> list[list[Any]]:
        assert self._cluster
        spans = self._cluster.spans([len(self._regulators)])
        return [[self._cluster.sent(Regulators(self._regulators[span]))] for [span] in spans]


_unpacked = functools.lru_cache(maxsize=32)(pickle.loads)


def _on_worker(share: bytes, *args: Any) -> list[Any]:
    with np.errstate(all="ignore"):
        return list(_unpacked(share).each(*args))
