"""Each public call, cold and warm, on a usual input and one ten times its size; and how rollouts scale.

    python benchmarks/features.py [scale] [a word from a feature's name ...]

A cold call is the first in a new process with an empty cache. A warm one is the same call again, with a new
problem. Needs Linux and two cores.
"""

import multiprocessing
import os
import resource
import subprocess
import sys
import tempfile
import time

import jax.numpy as jnp
import numpy as np

import robustune as rt
from robustune import requirements as req
from robustune.policies import PID, Linear, Observer, Sequence

COST, GAIN = rt.costs.Quadratic(1, 0.1), Linear([[20, 5]])


def swing(t, x, u, g):
    return jnp.array([x[1], g * jnp.sin(x[0]) - 0.1 * x[1] + u[0] + u[1]])


def pendulums(count, dt=0.02):
    plant = rt.Plant(swing, dt=0, nx=2, nu=1, nw=1)
    return [(plant.sampled(dt) if dt else plant).with_params(g) for g in np.linspace(8, 12, count)]


def balancing(count, dt=0.02, **changes):
    usual = {"policy": GAIN, "cost": COST, "starts": [[0.3, 0], [0, 1]], "duration": 5}
    return rt.Problem(plants=pendulums(count, dt), **usual | changes)


def servos(count):
    def servo(inertia):
        return rt.Plant.linear([[0, 1], [0, -1 / inertia]], [0, 1 / inertia], [1, 0], dt=0).sampled(
            0.01
        )

    return rt.Problem(
        plants=rt.families.samples(servo, count, inertia=(0.5, 2)),
        policy=PID(1, 0.1, 0, tf=0.02),
        scenarios=rt.Scenario(reference=1),
        duration=8,
        requirements=[req.Overshoot(10), req.SettlingTime(3), req.PhaseMargin(50)],
    )


def chain(states):
    """Stable and dense, with a fifth as many inputs."""
    random = np.random.default_rng(0)
    A = 0.98 * np.linalg.qr(random.normal(size=(states, states)))[0]
    return rt.Plant.linear(A, random.normal(size=(states, states // 5)) / states, dt=1)


def regulating(states, **changes):
    policy = Linear(np.zeros((states // 5, states)))
    return rt.Problem(
        plants=chain(states), policy=policy, cost=COST, starts=np.eye(states), **changes
    )


def planned(steps):
    return balancing(1, policy=Sequence(np.zeros(steps)), starts=[[0.3, 0]], duration=steps * 0.02)


def observed(count):
    policy = Observer(pendulums(1)[0], GAIN, np.eye(2) / 2)
    return balancing(count, policy=policy, noise=rt.Noise(process=1, measurement=1e-3, samples=32))


LIMIT = rt.constraints.Path(lambda s: s.u, low=-5, high=5)
FEATURES = {  # the usual size, and the call
    "Problem and a gradient: plants": (1000, lambda n: balancing(n).evaluate()),
    "A gradient, linear: states": (10, lambda n: regulating(n, duration=200).evaluate()),
    "tune: plants": (10, lambda n: rt.tune(balancing(n))),
    "tune, for ever: plants": (10, lambda n: rt.tune(balancing(n, duration=None))),
    "tune, linear-quadratic: states": (10, lambda n: rt.tune(regulating(n))),
    "tune, worst case: plants": (10, lambda n: rt.tune(balancing(n, combine="worst"))),
    "tune, constraints: plants": (10, lambda n: rt.tune(balancing(n, constraints=LIMIT))),
    "tune, requirements: plants": (10, lambda n: rt.tune(servos(n))),
    "tune, noise and observer: plants": (3, lambda n: rt.tune(observed(n), max_iterations=20)),
    "tune, continuous: plants": (10, lambda n: rt.tune(balancing(n, dt=0))),
    "validate: plants": (10, lambda n: rt.validate(servos(n))),
    "simulate: steps": (
        10_000,
        lambda n: rt.simulate(pendulums(1)[0], GAIN, start=[1, 0], duration=n / 50),
    ),
    "margins: samples of delay": (
        5,
        lambda n: rt.margins(pendulums(1, 0.001)[0].with_delay(n / 1000), GAIN),
    ),
    "lqr: states": (10, lambda n: rt.lqr(chain(n), COST)),
    "ddp: steps": (100, lambda n: rt.ddp(planned(n))),
    "MPC and a step: horizon": (
        20,
        lambda n: rt.MPC(pendulums(3), COST, horizon=n / 50).step([0.3, 0]),
    ),
    "write_report: plants": (
        10,
        lambda n: rt.write_report(servos(n), None, os.environ["ROBUSTUNE_CACHE"] + "/r.html"),
    ),
}


def seconds(fn, *args):
    begun = time.perf_counter()
    fn(*args)
    return time.perf_counter() - begun


def cold_and_warm(name, size):
    return [seconds(FEATURES[name][1], size) for _ in range(2)]


def gradient(plants, starts, steps):
    """The best time, the bits of the answer, and the process's peak memory in MiB."""
    problem = balancing(plants, starts=np.linspace([0, 0], [1, 1], starts), duration=steps * 0.02)
    answer = problem.evaluate().gradient.tobytes()
    best = min(seconds(problem.evaluate) for _ in range(5))
    return best, answer, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def in_new_process(threads, fn, *args):
    os.environ["ROBUSTUNE_THREADS"] = os.environ["OPENBLAS_NUM_THREADS"] = str(threads)
    with (
        tempfile.TemporaryDirectory() as os.environ["ROBUSTUNE_CACHE"],
        multiprocessing.get_context("spawn").Pool(1) as pool,
    ):
        return pool.apply(fn, args)


def scale():
    for module in ("jax", "robustune"):
        best = min(
            seconds(subprocess.run, [sys.executable, "-c", f"import {module}"]) for _ in range(3)
        )
        print(f"import {module}: {best:.2f} s")
    print(
        "| Plants × starts × steps | Threads | Gradient, ms | Peak memory, MiB |\n|---|--:|--:|--:|"
    )
    answers = []
    for threads, *sizes in (
        (1, 30, 300, 500),
        (1, 30, 300, 5000),
        (1, 300, 300, 500),
        (2, 300, 300, 500),
    ):
        best, answer, memory = in_new_process(threads, gradient, *sizes)
        answers.append(answer)
        print(
            f"| {' × '.join(f'{n:,}' for n in sizes)} | {threads} | {1e3 * best:.1f} | {memory:.0f} |"
        )
    assert answers[-1] == answers[-2]


if __name__ == "__main__":
    words = sys.argv[1:]
    if not words or "scale" in words:
        scale()
    print(
        "| Call, and what grows | Size | Cold, s | Warm, s | Ten times: cold, s | Warm, s |\n"
        "|---|--:|--:|--:|--:|--:|"
    )
    for name, (size, _) in FEATURES.items():
        if not words or any(word in name for word in words):
            times = [
                t for n in (size, 10 * size) for t in in_new_process(1, cold_and_warm, name, n)
            ]
            print(f"| {name} | {size:,} | {' | '.join(f'{t:.3g}' for t in times)} |", flush=True)
