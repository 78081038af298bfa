"""Running a kernel on several threads, in a way that Ctrl-C can stop."""

from __future__ import annotations

import functools
import os
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Any, TypeVar

import numpy as np
import psutil

from robustune.compiler.kernel import Control
from robustune.compiler.program import require_memory

T = TypeVar("T")

# In operations. Below the first, waking a thread costs more than it saves. Above the second the
# caller only waits, since Python cannot handle a signal while its thread is inside a kernel.
_WORTH_SHARING = 1_000_000
_WORTH_WATCHING = 100_000_000
_MOST_KEPT = 2**28  # bytes that a thread holds on to between calls
_NEXT, _STOP = int(Control.NEXT), int(Control.STOP)


def count() -> int:
    """`ROBUSTUNE_THREADS`, or else the cores that this process may use."""
    setting = os.environ.get("ROBUSTUNE_THREADS", "").strip()
    if setting and not (setting.isdecimal() and int(setting) > 0):
        raise ValueError(f"ROBUSTUNE_THREADS is {setting!r}; set it to a whole number from 1 up")
    if setting:
        return int(setting)
    return len(os.sched_getaffinity(0)) if psutil.LINUX else psutil.cpu_count()


@functools.cache
def _pool(process: int) -> ThreadPoolExecutor:
    """One for each process, because a forked child inherits no threads."""
    return ThreadPoolExecutor(max_workers=256, thread_name_prefix="robustune")


def watched(fn: Callable[..., T], *args: Any) -> T:
    """`fn(*args)` on another thread, so that Ctrl-C need not wait for it."""
    return _pool(os.getpid()).submit(fn, *args).result()


class _Memory:
    """A block aligned to a cache line, which only grows."""

    def __init__(self) -> None:
        self.size, self.address, self.block = 0, 0, np.empty(0, np.uint8)

    def reserve(self, size: int) -> None:
        require_memory(size - self.size, "Each thread", "Use fewer states or parameters.")
        self.block = np.empty(size + 64, np.uint8)
        self.size, self.address = size, -(-self.block.ctypes.data // 64) * 64


class _Workspace(threading.local):
    """Each thread's memory, shared by all kernels."""

    def __init__(self) -> None:
        self.memory = _Memory(), _Memory()


_WORKSPACE = _Workspace()


class Job:
    def __init__(
        self, kernel: Callable[..., int], control: np.ndarray, scratch_bytes: int, chunks: int
    ) -> None:
        self.kernel, self.scratch_bytes, self.chunks = kernel, scratch_bytes, chunks
        self.words, self.address = control.data, control.ctypes.data

    def run(self, work: float) -> None:
        """Run every chunk. A kernel that lacks tape says so before it starts, and is run again."""
        threads = min(count(), self.chunks) if self.chunks > 1 and work > _WORTH_SHARING else 1
        tape_bytes = 0
        while True:
            self.words[_NEXT] = self.words[_STOP] = 0
            if threads == 1 and work < _WORTH_WATCHING:
                tape_bytes = self._take_part(tape_bytes)
            else:
                tape_bytes = self._share(threads, tape_bytes, watch=work >= _WORTH_WATCHING)
            if not tape_bytes:
                return
            advice = "Shorten the duration, sample more slowly, or lower ROBUSTUNE_THREADS."
            require_memory(threads * tape_bytes, "Recording the trajectories", advice)

    def _take_part(self, tape_bytes: int) -> int:
        scratch, tape = _WORKSPACE.memory
        if scratch.size < self.scratch_bytes:
            scratch.reserve(self.scratch_bytes)
        if tape.size < tape_bytes:
            tape.reserve(tape_bytes)
        status = self.kernel(self.address, scratch.address, tape.address, tape.size)
        if tape.size + scratch.size > _MOST_KEPT:
            _WORKSPACE.memory = _Memory(), _Memory()
        return status

    def _share(self, threads: int, tape_bytes: int, watch: bool) -> int:
        pool, helpers = _pool(os.getpid()), []
        try:
            for _ in range(threads if watch else threads - 1):
                helpers.append(pool.submit(self._take_part, tape_bytes))
            own = 0 if watch else self._take_part(tape_bytes)
            return max([own, *(h.result() for h in helpers if watch or not h.cancel())])
        except BaseException:
            self.words[_STOP] = 1
            wait(helpers)
            raise
