"""One controller of order 2 for seven unstable plants, beginning from nothing.

The plants and the weight are those of MathWorks' example of simultaneous stabilisation.
"""

import numpy as np
from scipy.signal import lti

import robustune as rt
from robustune import requirements as req

PLANTS = {  # numerator and denominator
    "nominal": ([2], [1, -2]),
    "lag": ([2], np.convolve([1, -2], [0.06, 1])),
    "delay": ([-0.04, 2], np.convolve([1, -2], [0.02, 1])),
    "resonance at 50": ([2 * 2500], np.convolve([1, -2], [1, 10, 2500])),
    "resonance at 70": ([2 * 4900], np.convolve([1, -2], [1, 28, 4900])),
    "faster": ([2.4], [1, -2.2]),
    "slower": ([1.6], [1, -1.8]),
}
WEIGHT = [0.33, 4.247923], [1, 0.00849585]


def problem():
    return rt.Problem(
        plants=[rt.Plant.from_system(lti(*ratio)).named(name) for name, ratio in PLANTS.items()],
        policy=rt.policies.TransferFunction([0, 0, 0], [1, 0, 0]),
        requirements=[
            req.Sensitivity(1, weight=WEIGHT, hard=False),
            req.Sensitivity(1, of="T", weight=lambda s: s / 45, band=(45, None), name="Roll-off"),
        ],
    )


def design():
    policy = rt.tune(problem()).policy
    return policy.numerator, policy.denominator


if __name__ == "__main__":
    print(rt.tune(problem()))
