"""Each public call, cold and warm, on a usual input and one ten times its size, beside its peer.

    python benchmarks/features.py [a module of calls/ [a word from a call's name]]

A cold call is the first in a new process with an empty cache, after imports. A warm one is the same job
again, described anew. Needs Linux.
"""

import importlib
import multiprocessing
import os
import pkgutil
import subprocess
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
    with (
        tempfile.TemporaryDirectory() as cache,
        multiprocessing.get_context("forkserver").Pool(1) as pool,
    ):
        return pool.apply(in_own_settings, (threads, cache, fn, *args))


def in_own_settings(threads, cache, fn, *args):
    os.environ.update(ROBUSTUNE_THREADS=str(threads), ROBUSTUNE_CACHE=cache)
    return fn(*args)


def listed(area):
    return getattr(importlib.import_module(f"calls.{area}"), "CALLS", [])


def cold_and_warm(area, index, side, size):
    """The warm time is the best of up to five, within about a second."""
    job = getattr(listed(area)[index], side)
    cold, answer = timed(job, size)
    warm = [timed(job, size)[0]]
    while len(warm) < 5 and sum(warm) < 1:
        warm.append(timed(job, size)[0])
    return cold, min(warm), np.asarray(answer, float)


def row(area, index, size):
    call = listed(area)[index]
    cold, warm, ours = in_new_process(1, cold_and_warm, area, index, "ours", size)
    cells = [call.name, f"{size:,}", f"{cold:.2g}", f"{warm:.2g}", call.peer_name, "", ""]
    if call.peer:
        their_cold, their_warm, theirs = in_new_process(1, cold_and_warm, area, index, "peer", size)
        gap = ours - theirs if call.lowest else abs(ours - theirs)
        assert gap.max() <= call.tolerance * abs(theirs).max(), (call.name, ours, theirs)
        cells[5:] = (f"{float(f'{x:.2g}'):g}×" for x in (their_cold / cold, their_warm / warm))
    return f"| {' | '.join(cells)} |"


def main(area=None, word=""):
    if not area:
        for module in pkgutil.iter_modules(calls.__path__):
            subprocess.run([sys.executable, __file__, module.name], check=True)
    elif chosen := [(i, call) for i, call in enumerate(listed(area)) if word in call.name]:
        multiprocessing.set_forkserver_preload([f"calls.{area}"])  # imported once, and never run
        print("\n| Call: what grows | Size | Cold, s | Warm, s | Peer | Lead, cold | Warm |")
        print("|---|--:|--:|--:|---|--:|--:|")
        for index, call in chosen:
            for size in (call.size, 10 * call.size):
                print(row(area, index, size), flush=True)


if __name__ == "__main__":
    os.environ["PYTHONPATH"] = os.pathsep.join(sys.path)  # for the fork server
    os.environ["OPENBLAS_NUM_THREADS"] = "1"
    main(*sys.argv[1:])
