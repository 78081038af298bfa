import numpy as np
import pytest
from numpy.testing import assert_allclose

import robustune as rt
from robustune.policies import Features


def test_terms_build_on_each_other():
    terms = [("sin", 0), ("*", 2, 1), ("exp", 3), ("log", 0), ("sqrt", 1), ("cos", 2), ("tanh", 1)]
    K = np.arange(18.0).reshape(2, 9)
    policy = Features(K, terms, u0=[1, 2], y0=[1, 0])
    a, b = 0.3, -0.7
    s = np.sin(a)
    phi = [a, b, s, s * b, np.exp(-((s * b) ** 2)), np.log(1.09), 1.49**0.5, np.cos(s), np.tanh(b)]
    run = rt.simulate(
        rt.Plant.linear(np.eye(2), np.eye(2), dt=1), policy, start=[1.3, b], duration=1
    )
    assert_allclose(run.u[0], [1, 2] - K @ phi)
    assert policy.names[3] == "sin(e0)·e1"


@pytest.mark.parametrize("term", [("sin", 1), ("*", 0), ("erf", 0), "sin", ()])
def test_bad_terms(term):
    with pytest.raises(ValueError, match=r"terms\[0\]"):
        Features([1, 2], [term])
