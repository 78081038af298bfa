import sys

import control
import jax.numpy as jnp
import numpy as np
import pytest
from agreement import normal
from numpy.testing import assert_allclose
from scipy import signal

import robustune as rt
from robustune.policies import Linear

ZEROS, POLES = [-3, 0.5], [-1 + 2j, -1 - 2j, -0.2, -4, -0.7]
TF = signal.ZerosPolesGain(ZEROS, POLES, 2).to_tf()
OMEGA = np.geomspace(0.01, 10, 20)


def response(plant, ny=1):
    return rt.analysis.frequency_response(plant, Linear(np.zeros((plant.nu, ny))), OMEGA).plant


@pytest.mark.parametrize("dt", [0, 0.1])
def test_every_form_has_the_same_response(dt):
    theirs = signal.ZerosPolesGain(ZEROS, POLES, 2, **({"dt": dt} if dt else {}))
    ours = control.zpk(ZEROS, POLES, 2, dt=dt)
    s = np.exp(1j * OMEGA * dt) if dt else 1j * OMEGA
    for system in (theirs, theirs.to_tf(), theirs.to_ss(), ours, control.ss(ours)):
        plant = rt.Plant.from_system(system)
        assert (plant.dt, plant.nx) == (dt, 5)
        assert_allclose(response(plant).ravel(), np.polyval(TF.num, s) / np.polyval(TF.den, s))


def test_a_table_of_transfer_functions_shares_its_unstable_pole():
    system = control.tf([[[1], [2]], [[3], [6, 1]]], [[[1, -1], [1, -1]], [[1, -1], [1, 1, 5]]])
    plant = rt.Plant.from_system(system)
    assert plant.nx == 4
    assert_allclose(response(plant, 2), np.moveaxis(system(1j * OMEGA), 2, 0))


def test_fast_sampling_keeps_repeated_poles():
    plant = rt.Plant.from_system(control.tf([1], np.poly([-1] * 6))).sampled(0.001)
    report = rt.stability(plant, Linear(0))
    assert report.stable
    assert_allclose(report.poles, 0.9990005, atol=2e-5)


def test_a_delay_between_samples():
    plant = rt.Plant.from_system(signal.lti([1], [1, 1])).with_delay(0.25).sampled(0.1)
    y = rt.simulate(plant, rt.policies.Sequence(normal(30)), start=0, duration=3).y
    assert_allclose(
        y[:-1, 0],
        signal.lfilter([0, 0, 0, 0.04877058, 0.04639201], [1, -0.90483742], normal(30)),
        atol=1e-7,
    )


def test_a_transfer_function_takes_costs_on_its_output_alone():
    plant = rt.Plant.from_system(control.tf([[[1], [1]]], [[[1, 1], [1, 1]]]), nw=1)
    usual = {
        "plants": plant,
        "policy": Linear(0),
        "cost": rt.costs.Tracking(1, 1),
        "noise": rt.Noise(process=1),
    }
    assert_allclose(rt.tune(rt.Problem(**usual)).policy.K, 2**0.5 - 1)
    for mistake in (
        {"cost": rt.costs.Quadratic(1, 1)},
        {"cost": lambda s: s.x[0]},
        {"starts": [[1]]},
    ):
        with pytest.raises(ValueError, match="transfer function's state has no meaning"):
            rt.Problem(**usual | mistake)


def test_a_nonlinear_system():
    def update(t, x, u, params):
        return jnp.array([x[1], u[0] - params["g"] * jnp.sin(x[0])])

    system = control.nlsys(
        update, lambda t, x, u, params: x[:1], inputs=1, states=2, outputs=1, params={"g": 4}
    )
    assert_allclose(abs(rt.stability(rt.Plant.from_system(system), Linear(5)).poles), 3)


@pytest.mark.parametrize(
    ("system", "message"),
    [
        (control.tf([1, 1], [1, 2]), "algebraic loop"),
        (
            control.nlsys(lambda t, x, u, p: x, lambda t, x, u, p: x + u, inputs=1, states=1),
            "algebraic loop",
        ),
        (control.tf([1, 1, 1], [1, 2]), "more zeros than poles"),
        (control.tf([1], [1, 2], True), "time base is unspecified"),
        (control.ss(1, 1, 1, 0, dt=None), "time base is unspecified"),
        (signal.dlti([1], [1, 2]), "time base is unspecified"),
        (([1], [1, 2]), "python-control or scipy.signal"),
    ],
)
def test_refusals(system, message):
    with pytest.raises((ValueError, TypeError), match=message):
        rt.Plant.from_system(system)


def test_a_tuned_policy_closes_the_same_loop_in_python_control():
    system = control.ss(normal(2, 2), normal(2, 1), np.eye(2), 0, dt=0.5)
    plant = rt.Plant.from_system(system)
    policy = rt.lqr(plant, rt.costs.Quadratic(1, 1)).policy
    assert_allclose(
        np.sort(control.feedback(system, policy.to_system()).poles()),
        np.sort(rt.stability(plant, policy).poles),
    )


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "control", None)
    with pytest.raises(ModuleNotFoundError, match="`control` extra"):
        Linear(1).to_system(0)
