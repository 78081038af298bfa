"""A problem's derivatives beside differences of a closed form."""

import numpy as np
from numpy.testing import assert_allclose


def differences(fn, h=2e-3):
    """Central, and of sixth order."""

    def slopes(theta):
        stencil = {1: 45, 2: -9, 3: 1}
        rows = [
            sum(w * (fn(theta + k * d) - fn(theta - k * d)) for k, w in stencil.items())
            for d in h * np.eye(len(theta))
        ]
        return np.array(rows) / (60 * h)

    return slopes


def assert_derivatives(problem, exact, order=2):
    routes = [exact, differences(exact), differences(differences(exact))][: order + 1]
    wanted = [route(problem.theta) for route in routes]
    for got, right in zip(problem.evaluate(order=order), wanted, strict=False):
        assert_allclose(got, right, rtol=0, atol=1e-6 * np.abs(right).max())
    return wanted
