"""Each public call, cold and warm, on a usual input and one ten times its size, beside its peer.

    python benchmarks/features.py [a module of calls/ [a word from a call's name]]

A cold call is the first in a new process with an empty cache, after imports. A warm one is the same job
again, described anew. Needs Linux.
"""

import importlib
import multiprocessing
import os
import pkgutil
import sys
import tempfile
import time

import calls
import numpy as np


def timed(fn, *args):
    begun = time.perf_counter()
    answer = fn(*args)
    return time.perf_counter() - begun, answer


def in_new_process(threads, fn, *args):
    os.environ["ROBUSTUNE_THREADS"] = os.environ["OPENBLAS_NUM_THREADS"] = str(threads)
    with (
        tempfile.TemporaryDirectory() as os.environ["ROBUSTUNE_CACHE"],
        multiprocessing.get_context("spawn").Pool(1) as pool,
    ):
        return pool.apply(fn, args)


def listed(area):
    return getattr(importlib.import_module(f"calls.{area}"), "CALLS", [])


def cold_and_warm(area, index, side, size):
    """The warm time is the best of up to five, within about two seconds."""
    job = getattr(listed(area)[index], side)
    cold, answer = timed(job, size)
    warm = [timed(job, size)[0]]
    while len(warm) < 5 and sum(warm) < 1:
        warm.append(timed(job, size)[0])
    return cold, min(warm), np.asarray(answer, float)


def row(area, index, size):
    call = listed(area)[index]
    cold, warm, ours = in_new_process(1, cold_and_warm, area, index, "ours", size)
    cells = [call.name, f"{size:,}", f"{cold:.3g}", f"{warm:.3g}", call.peer_name, "", ""]
    if call.peer:
        their_cold, their_warm, theirs = in_new_process(1, cold_and_warm, area, index, "peer", size)
        gap = ours - theirs if call.lowest else abs(ours - theirs)
        assert gap.max() <= call.tolerance * abs(theirs).max(), (call.name, ours, theirs)
        cells[5:] = f"{their_cold / cold:.2g}×", f"{their_warm / warm:.2g}×"
    return f"| {' | '.join(cells)} |"


def main(area=None, word=""):
    print("| Call: what grows | Size | Cold, s | Warm, s | Peer | Lead, cold | Warm |")
    print("|---|--:|--:|--:|---|--:|--:|")
    for name in (
        [area] if area else [module.name for module in pkgutil.iter_modules(calls.__path__)]
    ):
        for index, call in enumerate(listed(name)):
            if word in call.name:
                for size in (call.size, 10 * call.size):
                    print(row(name, index, size), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
