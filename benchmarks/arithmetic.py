"""The share of one core's peak arithmetic that the derivative workloads reach.

python benchmarks/arithmetic.py    # needs Linux
"""

import os
from unittest import mock

os.environ["ROBUSTUNE_THREADS"] = "1"

import jax
import numpy as np
from contenders import first_theta, with_robustune
from derivatives import best_times
from workloads import WORKLOADS

from robustune import compiler
from robustune.compiler import native, outer_sums

FLOPS = {"fma": 2, "add": 1, "sub": 1, "mul": 1, "rounded_mul": 1, "div": 1, "sqrt": 1}


def flops(schedule, nodes, steps, lone):
    """For one item. Rare branches, and work that the lanes share, are left out."""
    total = 0
    for node in nodes:
        if node.op == "loop":
            inside = schedule.inside(node)
            adds_rings = any(x.size for x in node.attr.params) / outer_sums._STEPS
            passes = {None: steps, 1: adds_rings}.get(node.attr.trips, node.attr.trips)
            total += passes * flops(schedule, inside, steps, lone)
        elif node.kind.name == "FLOAT" and (lone or node in schedule.varying):
            total += FLOPS.get(node.op, 0)
    return total


def peak(passes=100_000):
    """GFLOP/s of independent multiply-adds on whole registers."""
    chains, lanes = 12, compiler.machine.host().width

    def spin(x):
        return jax.lax.fori_loop(0, passes, lambda _, x: x * x + 0.1, x)

    call = compiler.compile(spin, (0,)).bind(np.zeros((lanes, chains)))
    return 2e-9 * passes * chains * lanes / best_times({0: lambda _: call(steps=1)}, np.ones(1))[0]


def reached(work, order):
    evaluate, theta = with_robustune(work, order), first_theta(work)
    with (
        mock.patch.object(native, "assemble", wraps=native.assemble) as assembled,
        mock.patch.object(native, "NativeCall", wraps=native.NativeCall) as bound,
    ):
        compiler._shared.cache_clear()
        evaluate(theta)
    schedule, items = assembled.call_args.args[0], bound.call_args.args[1].count
    each = flops(schedule, schedule.top(), work.steps, items == 1)
    return 1e-9 * items * each / best_times({0: evaluate}, theta)[0]


if __name__ == "__main__":
    most = peak()
    print(f"Peak: {most:.0f} GFLOP/s\n| Workload | Gradient | Hessian |\n|---|--:|--:|")
    for work in WORKLOADS:
        shares = [f"{reached(work, order) / most:.0%}" for order in work.orders]
        print(f"| {work.name} | {' | '.join(shares)} |", flush=True)
