"""A batch shared among the workers of a Dask cluster.

Workers are sent compiled programs, not Python functions, so they need none of the user's modules.
"""

from __future__ import annotations

import functools
import itertools
import math
import pickle
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from robustune.compiler.program import Arguments, Call, Kernel


class Cluster:
    """Shares are fixed by the workers there are now, so no result depends on who runs which."""

    def __init__(self, client: Any) -> None:
        self.client, self.workers = client, len(client.nthreads())

    def spans(self, batch: Sequence[int]) -> list[tuple[slice, ...]]:
        """A share for each worker, cut along the first axis and, if that is too short, the next."""
        axes, workers = [], self.workers
        for length in batch:
            parts = min(workers, length)
            edges = [length * i // parts for i in range(parts + 1)]
            axes.append(list(itertools.starmap(slice, itertools.pairwise(edges))))
            workers = math.ceil(workers / parts)
        return list(itertools.product(*axes))

    def sent(self, thing: Any) -> Any:
        """As a task, unlike scattered data, it can be made again if its worker dies."""
        return self.client.submit(bytes, pickle.dumps(thing))

    def results(self, fn: Callable[..., Any], shares: Sequence[Sequence[Any]], *args: Any) -> Any:
        """`fn(*share, *args)` for each share of things that were `sent`, which arrive as bytes."""
        return self.client.gather([self.client.submit(fn, *x, *args, pure=False) for x in shares])


class SharedCall(Call):
    """A call of one step is not worth its messages, and runs here."""

    def __init__(self, cluster: Cluster, kernel: Kernel, arguments: Arguments) -> None:
        self.cluster, self.kernel, self.arguments = cluster, kernel, arguments
        self._here = functools.cache(lambda: kernel.bind(arguments))
        self._spans = cluster.spans(arguments.batch)
        self._code: dict[Any, Any] = {}
        self._data: list[Any] = []
        self._rows: list[bytes] | None = None

    def __call__(self, *leading: Any, steps: int = 1000) -> Any:
        if steps <= 1:
            return self._here()(*leading, steps=steps)
        rows = [leaf.array.tobytes() for leaf in self.arguments.leaves if leaf.axes]
        if rows != self._rows:  # they may change in place
            self._rows = rows
            self._data = [self.cluster.sent(self.arguments.part(span)) for span in self._spans]
        shares = zip(
            (self._sent_code(span, steps) for span in self._spans), self._data, strict=True
        )
        parts = self.cluster.results(_run, list(shares), leading, steps)
        columns = zip(zip(*parts, strict=True), self.kernel.summed, strict=True)
        with np.errstate(all="ignore"):
            results = [sum(column) if summed else self._tiled(column) for column, summed in columns]
        return jax.tree.unflatten(self.kernel.tree, results)

    def _sent_code(self, span: Sequence[slice], steps: int) -> Any:
        form = self.kernel.form(math.prod(axis.stop - axis.start for axis in span), steps)
        if form not in self._code:
            self._code[form] = self.cluster.sent(self.kernel.portable(form))
        return self._code[form]

    def _tiled(self, parts: Sequence[np.ndarray]) -> np.ndarray:
        batch = self.arguments.batch
        whole = np.empty(batch + parts[0].shape[len(batch) :], parts[0].dtype)
        for span, part in zip(self._spans, parts, strict=True):
            whole[span] = part
        return whole


@functools.lru_cache(maxsize=32)
def _unpacked(code: bytes) -> Kernel:
    return pickle.loads(code)


@functools.lru_cache(maxsize=32)
def _bound(code: bytes, data: bytes) -> Call:
    return _unpacked(code).bind(pickle.loads(data))


def _run(code: bytes, data: bytes, leading: Sequence[Any], steps: int) -> list[Any]:
    return _bound(code, data)(*leading, steps=steps)
