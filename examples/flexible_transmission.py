"""One digital controller for a flexible transmission under three loads, to 24 specifications.

The benchmark is that of Landau, Rey, Karimi, Voda and Franco (1995).
"""

import numpy as np

import robustune as rt
from robustune import requirements as req

DT, HZ = 0.05, 2 * np.pi
LOADS = {  # a1 to a4, then b3 and b4
    "no load": [-1.41833, 1.58939, -1.31608, 0.88642, 0.28261, 0.50666],
    "half load": [-1.99185, 2.20265, -1.84083, 0.89413, 0.10276, 0.18123],
    "full load": [-2.09679, 2.31962, -1.93353, 0.87129, 0.06408, 0.10407],
}


def transmission(name):
    """A y = B u + w, in observer form."""
    a, b = np.array(LOADS[name][:4]), [0, 0, *LOADS[name][4:]]
    A, B = np.column_stack([-a, np.eye(4, 3)]), np.column_stack([b, -a])
    return rt.Plant.linear(A, B, C=[1, 0, 0, 0], D=[0, 1], dt=DT, nw=1).named(name)


def problem():
    return rt.Problem(
        plants=[transmission(name) for name in LOADS],
        policy=rt.policies.RST([1, -1, 0, 0], [0.02, 0, 0, 0], [0.02], integral=True),
        scenarios=[rt.Scenario(reference=1, name="step"), rt.Scenario(disturbance=1, name="load")],
        duration=30,
        requirements=[
            req.SettlingTime(1.2, band=0.1),
            req.Overshoot(10),
            req.RecoveryTime(1.2, band=0.1),
            req.SteadyStateError(0),
            req.Sensitivity(1, band=(0, 0.2 * HZ)),
            req.Sensitivity(10 ** (6 / 20)),
            req.DelayMargin(0.04),
            req.Sensitivity(10 ** (10 / 20), of="KS", band=(8 * HZ, 10 * HZ)),
        ],
    )


def design():
    policy = rt.tune(problem()).policy
    return policy.R, policy.S, policy.T


if __name__ == "__main__":
    print(rt.tune(problem()))
