import pickle

import jax.numpy as jnp
import numpy as np
import pytest
from agreement import normal
from numpy.testing import assert_allclose
from scipy import signal
from scipy.integrate import solve_ivp

import robustune as rt

LAG = rt.Plant.linear(-1, 1, dt=0)
TRACED_LAG = rt.Plant(lambda t, x, u, params: u - x, dt=0, nx=1, nu=1)
ECHO = rt.Plant.linear(np.zeros((2, 2)), np.eye(2), dt=0.1)  # its state is the last input applied
INPUTS = normal(40, 2)


def response(plant, u):
    start = np.zeros(plant.nu)
    return rt.simulate(plant, rt.policies.Sequence(u), start=start, duration=len(u) * plant.dt).x


@pytest.mark.parametrize("steps", [0, 1, 3, 25])
def test_delay(steps):
    plant = ECHO.with_delay(steps * 0.1)
    assert plant.nx == 2 + 2 * steps
    assert_allclose(response(plant, INPUTS)[1:], np.vstack([np.zeros((steps, 2)), INPUTS])[:40])


@pytest.mark.parametrize(
    "plant",
    [
        LAG.sampled(0.1).with_delay(0.25),
        LAG.with_delay(0.17).with_delay(0.08).sampled(0.1),
        TRACED_LAG.sampled(0.1, substeps=4).with_saturation((-9, 9)).with_delay(0.25),
    ],
)
def test_a_delay_between_samples(plant):
    wanted = signal.lfilter([0, 0, 0, 0.04877058, 0.04639201], [1, -0.90483742], INPUTS[:, 0])
    assert_allclose(response(plant, INPUTS[:, 0])[:-1, 0], wanted, atol=1e-7)


def test_each_variant_wraps_the_input_side():
    limited = response(ECHO.with_rate_limit([2, 5]).with_saturation(([-1, -0.2], None)), INPUTS)
    wanted = [np.zeros(2)]
    for u in np.maximum(INPUTS, [-1, -0.2]):
        wanted.append(wanted[-1] + np.clip(u - wanted[-1], [-0.2, -0.5], [0.2, 0.5]))
    assert_allclose(limited, wanted, atol=1e-14)


@pytest.mark.parametrize(("plant", "tolerance"), [(LAG, 1e-12), (TRACED_LAG, 1e-3)])
def test_input_filter(plant, tolerance):
    system = ([400.0], np.polymul([1, 1], [1, 12, 400]))
    wanted = signal.lsim(system, INPUTS[:, 0], np.arange(40) * 0.1, interp=False)[1]
    got = response(plant.sampled(0.1).with_input_filter(20, 0.3), INPUTS[:, 0])
    assert_allclose(got[:-1, 0], wanted, atol=4 * tolerance)


def test_sampling_is_fourth_order_in_time_and_state():
    def f(t, x, u, params):
        return jnp.sin(3 * t) - x**3

    wanted = solve_ivp(lambda t, x: np.sin(3 * t) - x**3, (0, 2), [0], rtol=1e-13, atol=1e-13).y[
        0, -1
    ]
    plant = rt.Plant(f, dt=0, nx=1, nu=1)
    coarse, fine = (
        response(plant.sampled(0.2, substeps=n), np.zeros(10))[-1, 0] - wanted for n in (4, 8)
    )
    assert coarse / fine == pytest.approx(16, rel=0.1)


def test_a_plant_keeps_its_own_copy_and_pickles():
    A = np.array([[0.5]], np.float32)
    plant = rt.Plant.linear(A, [1], dt=1).with_delay(1)
    A[0] = 9
    assert_allclose(response(pickle.loads(pickle.dumps(plant)), [1, 0, 0])[:, 0], [0, 0, 1, 0.5])
    assert plant.is_linear
    assert not plant.with_saturation((0, 1)).is_linear
    with pytest.raises(AttributeError, match="immutable"):
        plant.dt = 2
