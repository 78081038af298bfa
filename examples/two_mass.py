"""Two masses joined by a spring: push the first, and measure the second.

The benchmark is that of Wie and Bernstein (1992). One controller of order 3 must hold with each of
the masses and the spring 40% off, settle within 14 s of a blow, and use little force. The benchmark asks
only that those other plants be stable, so the worst end on the very edge.
"""

import numpy as np

import robustune as rt
from robustune import requirements as req

NUMERATOR = [0.342120, -0.332469, 0.551250, 0.091116]  # Manabe's CDM-4m, to begin from
DENOMINATOR = [0.018751, 0.313811, 0.837796, 1]


def masses(m1=1, m2=1, k=1):
    """x = (x1, x2, v1, v2) and y = x2."""
    A = np.block(
        [
            [np.zeros((2, 2)), np.eye(2)],
            [k * np.array([[-1, 1], [1, -1]]) / [[m1], [m2]], np.zeros((2, 2))],
        ]
    )
    return rt.Plant.linear(A, [0, 0, 1 / m1, 0], C=[0, 1, 0, 0], dt=0)


def problem():
    return rt.Problem(
        plants=[
            masses().named("nominal"),
            *rt.families.corners(masses, m1=(0.6, 1.4), m2=(0.6, 1.4), k=(0.6, 1.4)),
            *rt.families.corners(masses, k=(0.478, 3.8)),  # 18 dB apart
        ],
        policy=rt.policies.TransferFunction(NUMERATOR, DENOMINATOR),
        scenarios=[  # a unit impulse leaves a unit mass with unit speed
            rt.Scenario(start=[0, 0, 1, 0], name="blow to mass 1"),
            rt.Scenario(start=[0, 0, 0, 1], name="blow to mass 2"),
        ],
        duration=60,
        requirements=[
            req.SettlingTime(14, within=0.1, plants="nominal"),
            req.PeakInput(0.501, plants="nominal", scenarios="blow to mass 2"),
            req.PhaseMargin(35, plants="nominal", hard=False),
            req.GainMargin(7, plants="nominal", hard=False),
        ],
    )


def design():
    policy = rt.tune(problem()).policy
    return policy.numerator, policy.denominator


if __name__ == "__main__":
    print(rt.tune(problem()))
