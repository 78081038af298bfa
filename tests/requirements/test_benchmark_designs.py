"""The examples' designs, scored by plain polynomials and python-control."""

import itertools
import runpy
from pathlib import Path

import control
import numpy as np
from numpy.testing import assert_allclose
from scipy.signal import lfilter

import robustune as rt


def example(name):
    return runpy.run_path(str(Path(__file__).parents[2] / "examples" / f"{name}.py"))


def transmission_checks(load, R, S, T):
    A, B = [1, *load[:4]], [0, 0, 0, *load[4:]]
    AR, AS, BS = np.convolve(A, R), np.convolve(A, S), np.convolve(B, S)
    P = AR + BS
    step, load = (lfilter(top, P, np.ones(2000)) for top in (np.convolve(B, T), R))
    hertz = np.linspace(1e-4, 10, 200_000)
    at = lambda p: np.polyval(p[::-1], np.exp(-2j * np.pi * hertz * 0.05))  # noqa: E731
    S_y, S_u, L = abs(at(AR) / at(P)), abs(at(AS) / at(P)), at(BS) / at(AR)
    crossovers = np.flatnonzero(np.diff(abs(L) > 1))
    delay = (np.angle(-L[crossovers]) % (2 * np.pi) / (2 * np.pi * hertz[crossovers])).min()
    assert abs(np.roots(P)).max() < 1
    return [
        abs(step[24:] - 1).max() <= 0.1,
        step.max() <= 1.1,
        abs(load[24:]).max() <= 0.1 * abs(load).max(),
        abs(np.sum(R)) < 1e-12,
        S_y[hertz <= 0.2].max() < 1,
        20 * np.log10(S_y.max()) < 6,
        delay > 0.04,
        20 * np.log10(S_u[hertz >= 8].max()) < 10,
    ]


def test_the_flexible_transmission_meets_all_24():
    module = example("flexible_transmission")
    loads, problem = module["LOADS"].values(), module["problem"]()
    first = [
        transmission_checks(load, problem.policy.R, problem.policy.S, [0.02]) for load in loads
    ]
    assert np.sum(first) == 17
    assert (rt.validate(problem).passed == np.transpose(first)).all()
    R, S, T = module["design"]()
    assert max(map(len, (R, S, T))) <= 4
    assert np.sum([transmission_checks(load, R, S, T) for load in loads]) == 24


def impulse_response(G, t):
    """As a sum of modes."""
    numerator, denominator = G.num[0][0], G.den[0][0]
    poles = np.roots(denominator)
    residues = np.polyval(numerator, poles) / np.polyval(np.polyder(denominator), poles)
    return (np.exp(np.outer(t, poles)) @ residues).real


def two_mass_score(numerator, denominator):
    def stable(m1=1, m2=1, k=1, gain=1):
        plant = [m1 * m2, 0, k * (m1 + m2), 0, 0]
        return (
            np.roots(
                np.polyadd(np.convolve(plant, denominator), gain * k * np.array(numerator))
            ).real.max()
            < 0
        )

    def edge(holds, factor):
        x = 1.0
        while holds(x * factor):
            x *= factor
        return x

    C, s, t = control.tf(numerator, denominator), control.tf("s"), np.linspace(0, 100, 20_001)
    P, from_w2 = 1 / (s**4 + 2 * s**2), (s**2 + 1)
    PM = abs(control.stability_margins(C * P, returnall=True)[1]).min()
    GM = min(
        abs(20 * np.log10(edge(lambda g: stable(gain=g), f)))
        if f > 1 or not stable(gain=1e-3)
        else 60
        for f in (1.001, 0.999)
    )
    closed = control.feedback(P, C)
    y1, y2, u = (impulse_response(G, t) for G in (closed, closed * from_w2, closed * from_w2 * C))
    ts = t[np.flatnonzero(np.maximum(abs(y1), abs(y2)) > 0.1)[-1]]
    k_db = 20 * np.log10(edge(lambda k: stable(k=k), 1.001) / edge(lambda k: stable(k=k), 0.999))
    pm = 0
    while all(
        stable(*(1 + (pm + 0.01) * np.array(c))) for c in itertools.product((-1, 1), repeat=3)
    ):
        pm += 0.01
    terms = np.clip(
        [(PM - 30) / 5, (GM - 6) / 2, (15 - ts) / 3, (pm - 0.3) / 0.05, (k_db - 12) / 3], -2, 2
    )
    terms = [*terms, min(2, -20 * np.log10(abs(u).max()) / 3)]
    return sum(terms) + 2 * (min(terms) >= 0)


def test_the_two_mass_design_scores_ten():
    module = example("two_mass")
    assert_allclose(two_mass_score(module["NUMERATOR"], module["DENOMINATOR"]), 7.91, atol=0.03)
    numerator, denominator = module["design"]()
    assert len(denominator) == 4
    assert two_mass_score(numerator, denominator) >= 10


def test_seven_unstable_plants_from_a_zero_start():
    module = example("seven_plants")
    assert not module["problem"]().theta.any()
    C, W = control.tf(*module["design"]()), control.tf(*module["WEIGHT"])
    omega = np.append(np.geomspace(1e-5, 1e5, 50_000), 45)
    for plant in module["PLANTS"].values():
        T = control.feedback(control.tf(*plant) * C)
        assert len(C.poles()) == 2 and T.poles().real.max() < 0
        assert abs(W(1j * omega) * (1 - T(1j * omega))).max() <= 1.16
        assert (abs(T(1j * omega)) <= 45 / omega)[omega >= 45].all()
