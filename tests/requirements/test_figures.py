"""Each requirement's exact figure against python-control, and its pieces against differences."""

import control
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import signal

import robustune as rt
from robustune import requirements as req
from robustune.policies import PID, Linear, StateSpace, TransferFunction

s = control.tf("s")
G, C = 2 / (s**2 + 1.4 * s + 1) / (0.1 * s + 1), (s**2 + 1.2 * s + 1.5) / (0.2 * s**2 + 2 * s)


def figures(plant, policy, requirements, **more):
    problem = rt.Problem(plants=plant, policy=policy, requirements=requirements, **more)
    return rt.validate(problem).values[:, 0]


def step_response(loop, t):
    """A continuous one as a sum of modes."""
    if loop.dt:
        return control.step_response(loop, t).outputs
    poles, V = np.linalg.eig(loop.A)
    residues = (loop.C @ V)[0] * np.linalg.solve(V, loop.B)[:, 0]
    return (np.expm1(np.outer(t, poles)) @ (residues / poles)).real + loop.D.item()


@pytest.mark.parametrize("dt", [0, 0.02])
@pytest.mark.parametrize("duration", [None, 40])
def test_figures_over_time(dt, duration):
    plant, P, K = rt.Plant.from_system(G).with_input_disturbance(), G, C
    if dt:
        plant, P, K = plant.sampled(dt), G.sample(dt), C.sample(dt, "tustin")
    t = np.arange(0, 40, dt or 2e-4)
    y, u, e = (
        step_response(control.ss(loop), t)
        for loop in (control.feedback(P * K), control.feedback(K, P), control.feedback(P, K))
    )
    found = figures(
        plant,
        TransferFunction(K.num[0][0], K.den[0][0]),
        [
            req.Overshoot(1),
            req.SettlingTime(1),
            req.SettlingTime(1, within=0.15, scenarios="down"),
            req.PeakInput(1, scenarios=0),
            req.DisturbancePeak(1),
            req.RecoveryTime(1, band=0.1),
            req.Envelope("e", low=lambda t: -0.3 * np.exp(-t), scenarios=0),
        ],
        scenarios=[rt.Scenario(reference=-3, name="down"), rt.Scenario(disturbance=0.5)],
        duration=duration,
    )
    after = lambda outside: t[np.flatnonzero(outside)[-1] + 1]  # noqa: E731
    times = [after(abs(y - 1) > 0.02), after(abs(y - 1) > 0.05), after(abs(e) > 0.1 * abs(e).max())]
    assert_allclose(found[[1, 2, 5]], times, atol=1e-9 if dt else 6e-3)
    peaks = [
        100 * (y.max() - 1),
        3 * abs(u).max(),
        abs(e).max() / 2,
        (3 * (y - 1) - 0.3 * np.exp(-t)).max(),
    ]
    assert_allclose(found[[0, 3, 4, 6]], peaks, rtol=1e-7 if dt else 1e-4)


def test_a_step_is_judged_until_the_load_arrives_and_a_late_one_from_its_own_time():
    plant, policy = (
        rt.Plant.from_system(G).with_input_disturbance().sampled(0.05),
        PID(0.6, 0.7, 0.4, tf=0.1),
    )
    asked = [req.Overshoot(1), req.SettlingTime(1), req.DisturbancePeak(1), req.RecoveryTime(1)]
    apart = [rt.Scenario(reference=2), rt.Scenario(disturbance=5)]
    joined = rt.Scenario(reference=lambda t: 2 * (t > 2.99), disturbance=lambda t: 5 * (t > 59.99))
    assert_allclose(
        figures(plant, policy, asked, scenarios=joined, duration=120),
        figures(plant, policy, asked, scenarios=apart, duration=60),
        rtol=1e-6,
    )


def test_a_response_that_never_enters_the_band_has_no_settling_time():
    asked = [req.SettlingTime(5), req.SteadyStateError(0.5)]
    found = figures(
        rt.Plant.from_system(G), PID(1, 0, 0, tf=0), asked, scenarios=rt.Scenario(reference=1)
    )
    assert_allclose(found, [np.inf, 1 / 3])


def test_figures_of_poles_and_frequency():
    weight, omega = (s + 2) / (3 * s + 0.1), np.append(np.geomspace(1e-4, 1e4, 400_000), [2, 7])
    asked = [
        req.GainMargin(1),
        req.PhaseMargin(1),
        req.DelayMargin(1),
        req.DiskMargin(1),
        req.Sensitivity(1, weight=weight),
        req.Sensitivity(1, of="KS", band=(2, 7)),
        req.Sensitivity(1, of="PS", weight=([1, 2], [3, 0.1])),
        req.Sensitivity(1, of="L", band=(7, None)),
        req.PoleDecay(1),
        req.PoleDamping(0.5),
        req.PoleFrequency(1),
    ]
    gain, phase, _, crossover = control.margin(G * C)
    P, K, W, poles = (
        G(1j * omega),
        C(1j * omega),
        weight(1j * omega),
        control.feedback(G * C).poles(),
    )
    S = 1 / (1 + P * K)
    expected = [
        *(20 * np.log10(gain), phase, np.radians(phase) / crossover, 1 / abs(S - 0.5).max()),
        *(abs(W * S).max(), abs(K * S)[(omega >= 2) & (omega <= 7)].max(), abs(W * P * S).max()),
        *(
            abs(P * K)[omega >= 7].max(),
            -poles.real.max(),
            (-poles.real / abs(poles)).min(),
            abs(poles).max(),
        ),
    ]
    found = figures(rt.Plant.from_system(G), TransferFunction(C.num[0][0], C.den[0][0]), asked)
    assert_allclose(found, expected, rtol=1e-6)


def test_a_weight_in_any_form():
    ratio = [1, 2], [3, 0.1]
    forms = ratio, signal.lti(*ratio).to_ss(), lambda s: complex(s + 2) / (3 * s + 0.1)
    forms += signal.dlti(*ratio, dt=0.1), control.tf(*ratio, 0.1)
    asked = [req.Sensitivity(1, weight=weight) for weight in forms]
    found = figures(rt.Plant.from_system(G).sampled(0.1), PID(1, 0.3, 0, tf=0), asked)
    assert_allclose(found, found[[0, 0, 0, 4, 4]])
    assert not np.isclose(found[0], found[4])


def unequal():
    """Two inputs, three outputs."""
    random = np.random.default_rng(3)
    A, B, C = (
        random.normal(size=(4, 4)) - 2.5 * np.eye(4),
        random.normal(size=(4, 2)),
        random.normal(size=(3, 4)),
    )
    K = [-np.eye(1), *(0.5 * random.normal(size=shape) for shape in ((1, 3), (2, 1), (2, 3)))]
    return rt.Plant.linear(A, B, C, dt=0), StateSpace(*K), control.ss(A, B, C, 0), control.ss(*K)


def test_singular_values_with_several_inputs_and_outputs():
    plant, policy, P, K = unequal()
    P, K = (np.moveaxis(x(1j * np.geomspace(1e-5, 1e5, 20_000)), 2, 0) for x in (P, K))
    S, Si = np.linalg.inv(np.eye(3) + P @ K), np.linalg.inv(np.eye(2) + K @ P)
    maps = {"S": S, "T": np.eye(3) - S, "KS": K @ S, "PS": S @ P, "Si": Si, "Ti": np.eye(2) - Si}
    found = figures(plant, policy, [req.Sensitivity(1, of=name) for name in maps])
    assert_allclose(
        found, [np.linalg.norm(M, 2, axis=(1, 2)).max() for M in maps.values()], rtol=1e-5
    )


def tank(t, x, u, params):
    return jnp.array(
        [u[0] + u[1] - params * jnp.sqrt(x[0] + 1) + params, 3 * (jnp.tanh(x[0]) - x[1])]
    )


def cases():
    resting = [req.GainMargin(6), req.PhaseMargin(40), req.DelayMargin(0.1), req.DiskMargin(0.5)]
    resting += [req.Sensitivity(1.5, of=name) for name in ("S", "KS", "T")] + [req.PoleDecay(0.1)]
    timed = [req.Overshoot(5), req.SettlingTime(3), req.PeakInput(2), req.DisturbancePeak(0.1)]
    timed += [
        req.RecoveryTime(3),
        req.SteadyStateError(0.1),
        req.PoleDamping(0.5),
        req.PoleFrequency(5),
    ]
    scenarios = [rt.Scenario(reference=0.5), rt.Scenario(reference=0.1, disturbance=0.2)]
    tanks = [
        rt.Plant(tank, dt=0, nx=2, nu=1, nw=1, params=k, observe=lambda t, x, w, p: x[1:])
        for k in (1, 2)
    ]
    lag, both = TransferFunction([2, 1], [1, 0.1]), {"scenarios": scenarios, "duration": 10}
    plant = rt.Plant.from_system(G)
    return {
        "nonlinear": {"plants": tanks, "policy": lag, "requirements": resting + timed, **both},
        "sampled": {
            "plants": [tanks[0].sampled(0.1), tanks[1].with_delay(0.25).sampled(0.1)],
            "policy": PID(2, 1, 0.1, tf=0.1, limits=(-1, 1)).free("tf"),
            "requirements": resting + timed,
            **both,
        },
        "delayed": {
            "plants": [plant, plant.with_delay(0.1)],
            "policy": PID(0.6, 0.5, 0.4, tf=0.1),
            "requirements": resting,
        },
        "several": {"plants": unequal()[0], "policy": unequal()[1], "requirements": resting},
        "static": {
            "plants": unequal()[0],
            "policy": Linear(unequal()[3].D),
            "requirements": resting,
        },
    }


@pytest.mark.parametrize("name", ["nonlinear", "sampled", "delayed", "several", "static"])
def test_the_pieces_have_true_slopes_and_agree_with_the_exact_figures(name):
    problem = rt.Problem(**cases()[name])
    judge, theta, count = problem._judge, problem.theta, len(problem.plants)
    direction = np.random.default_rng(0).normal(size=len(theta))
    with np.errstate(all="ignore"):
        report = judge.report(rest := judge.rest(theta))
        judge.refine(rest, report)
        low, high, here = (judge.pieces(theta + h * direction) for h in (-1e-6, 1e-6, 0))
    assert report.stable.all()
    for before, after, pieces in zip(low, high, here, strict=True):
        pieces = pieces.taken(pieces.values > -3)
        change = after.values[after.nearest(pieces)] - before.values[before.nearest(pieces)]
        assert_allclose(pieces.slopes @ direction, change / 2e-6, rtol=1e-3, atol=1e-4)
    for i, own in enumerate(problem.requirements):
        worst = here[1].values[here[1].owner // count == i].max(initial=-1)
        exact = report.excess[i].max()
        if isinstance(own, req.SettlingTime | req.RecoveryTime | req.DiskMargin):
            assert (worst > 0) == (exact > 0)
        else:
            assert_allclose(max(worst, -1), max(exact, -1), atol=3e-3, err_msg=str(own))
