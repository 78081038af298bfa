"""The paper's pendulum, with its angle wrapped or not."""

import functools
import runpy
from pathlib import Path

import numpy as np

import robustune as rt
from robustune import bellman

EXAMPLE = runpy.run_path(str(Path(__file__).parent.parent / "examples/swing_up.py"))
PLANT, COST, swing_up = EXAMPLE["PLANT"], EXAMPLE["COST"], EXAMPLE["swing_up"]
LIMITS = -6, 6


def wrapped(s):
    return 0.005 * (0.1 * (s.x[0] % (2 * np.pi) - np.pi) ** 2 + s.u[0] ** 2)


def points(n):
    return [np.linspace(0, 2 * np.pi, n), np.linspace(-12, 12, n)]


@functools.cache
def solved(n, **options):
    return bellman.dynamic_programming(
        PLANT, COST, grid=points(n), limits=LIMITS, periodic=[0], **options
    )


def problem(policy, starts=((0, 0),), duration=15, **more):
    given = {"plants": [PLANT], "cost": wrapped, "starts": starts, "duration": duration}
    return rt.Problem(policy=policy, **given | more)


def cost_of(policy, *args, **more):
    return problem(policy, *args, **more).evaluate(order=0).value
