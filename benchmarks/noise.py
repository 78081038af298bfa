"""The paper's main claim (§1, table 1): input noise during tuning, against tuning on several plants.

python benchmarks/noise.py [seeds]
"""

import sys

import numpy as np

import robustune as rt

DT, STEPS = 0.001, 1000
MASS = rt.Plant.linear([[1, DT], [0, 1]], [[DT**2 / 2], [DT]], dt=DT).with_input_disturbance()
TRUE = MASS.with_input_filter(20 * np.pi, 1)
COST = rt.costs.Quadratic([500, 0.5], 0.0005)
LQR = rt.lqr(MASS, COST).policy


def with_noise(level, seed):
    """One fixed sample of uniform noise, as in the paper."""
    noise = np.random.default_rng(seed).uniform(-level, level, STEPS)
    scenario = rt.Scenario(start=[1, 0], disturbance=noise)
    return rt.tune(
        rt.Problem(plants=MASS, policy=LQR, cost=COST, scenarios=scenario, duration=STEPS * DT)
    ).policy


def with_plant(other):
    return rt.tune(rt.Problem(plants=[MASS, other], policy=LQR, cost=COST, starts=[[1, 0]])).policy


def row(name, policies):
    margins = np.percentile(
        [1e3 * rt.margins(MASS, policy).delay for policy in policies], [5, 50, 95]
    )
    held = np.mean([rt.stability(TRUE, policy).stable for policy in policies])
    shown = " / ".join(f"{x:.1f}" for x in margins[:: 1 if len(policies) > 1 else 3])
    print(f"| {name} | {shown} | {held:.0%} |", flush=True)


if __name__ == "__main__":
    seeds = range(int(sys.argv[1]) if sys.argv[1:] else 200)
    print("| Tuned with | Delay margin, ms | Stable on the true plant |\n|---|--:|--:|")
    row("Nothing more: LQR", [LQR])
    for level in (10, 100, 1000, 10_000, 100_000):
        row(f"Noise of ±{level:,}", [with_noise(level, seed) for seed in seeds])
    row("A second plant, with a 5 Hz filter", [with_plant(MASS.with_input_filter(10 * np.pi, 0.5))])
    row("A second plant, with 49 ms of delay", [with_plant(MASS.with_delay(0.049))])
