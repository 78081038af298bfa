"""How a gradient's time and memory grow with trajectories, steps and threads; and the time to import.

python benchmarks/scaling.py    # needs Linux and two cores
"""

import resource
import subprocess
import sys

import numpy as np
from calls.models import balancing
from features import in_new_process, timed

RUNS = (1, 30, 300, 500), (1, 30, 300, 5000), (1, 300, 300, 500), (2, 300, 300, 500)


def gradient(plants, starts, steps):
    """The best time, the bits of the answer, and the process's peak memory in MiB."""
    problem = balancing(plants, starts=np.linspace([0, 0], [1, 1], starts), duration=steps * 0.02)
    answer = problem.evaluate().gradient.tobytes()
    best = min(timed(problem.evaluate)[0] for _ in range(10))
    return best, answer, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


if __name__ == "__main__":
    for module in ("jax", "robustune"):
        command = [sys.executable, "-c", f"import {module}"]
        print(f"import {module}: {min(timed(subprocess.run, command)[0] for _ in range(5)):.2f} s")
    print("| Plants × starts × steps | Threads | Gradient, ms | Peak memory, MiB |")
    print("|---|--:|--:|--:|")
    answers = []
    for threads, *sizes in RUNS:
        best, answer, memory = in_new_process(threads, gradient, *sizes)
        answers.append(answer)
        shape = " × ".join(f"{n:,}" for n in sizes)
        print(f"| {shape} | {threads} | {1e3 * best:.1f} | {memory:.0f} |")
    assert answers[-1] == answers[-2]
