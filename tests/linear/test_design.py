import control
import jax.numpy as jnp
import numpy as np
import pytest
from agreement import normal
from models import MASS, MASS_COST, pendulum
from numpy.testing import assert_allclose
from scipy.linalg import expm

import robustune as rt
from robustune.costs import Quadratic

A, B = np.array([[1, 0.1], [0, 1]]), np.array([[0.005], [0.1]])
SLIDES, UNIT = rt.Plant.linear(A, np.hstack([B, np.eye(2)]), dt=0.1, nw=2), Quadratic(1, 1)
NOISE = rt.Noise(process=0.25)


def noisy(dt):
    """Three states, with one disturbance that enters both the state and the output."""
    D = np.hstack([np.zeros((2, 4)), [[0.3], [0]]])
    return rt.Plant.linear(0.7 * normal(3, 3), normal(3, 5), normal(2, 3), D, dt=dt, nw=3)


def test_the_slides_example_by_every_route():
    regulator = rt.lqr(SLIDES, UNIT, noise=NOISE)
    for design in (
        regulator,
        *(rt.linear.sdp(SLIDES, UNIT, NOISE, form=f) for f in ("primal", "dual")),
    ):
        assert_allclose(design.P, [[17.834931, 10.012492], [10.012492, 17.856586]], rtol=1e-5)
        assert_allclose(design.K, [[0.917075, 1.635596]], rtol=2e-5)
        assert_allclose(design.average_cost, 8.922879, atol=1e-6)
    tuned = rt.tune(
        rt.Problem(plants=SLIDES, policy=rt.policies.Linear([0, 0]), cost=UNIT, noise=NOISE)
    )
    assert_allclose(tuned.policy.K, regulator.K)
    assert_allclose(tuned.cost, regulator.average_cost)


@pytest.mark.parametrize("form", ["primal", "dual"])
@pytest.mark.parametrize("dt", [0, 1])
def test_the_programs_stationary_covariance(form, dt):
    plant, cost = noisy(dt), Quadratic(1, 2, 0.1 * normal(3, 2))
    program, regulator = rt.linear.sdp(plant, cost, NOISE, form=form), rt.lqr(plant, cost)
    G, both = normal(3, 5)[:, 2:], np.vstack([np.eye(3), -regulator.K])
    X = (control.dlyap if dt else control.lyap)(
        0.7 * normal(3, 3) - normal(3, 5)[:, :2] @ regulator.K, G @ G.T / 4
    )
    assert_allclose(program.covariance, both @ X @ both.T, atol=1e-4)
    assert_allclose(program.P, regulator.P, atol=1e-4)


def test_the_slides_finite_horizon():
    regulator = rt.lqr(SLIDES, UNIT, duration=1, terminal=Quadratic(1), noise=NOISE)
    assert_allclose(regulator.value([1, 0]), 37.761548, atol=1e-6)
    assert_allclose(regulator.K[0], [[0.370625, 0.936730]], atol=1e-6)
    x, u = np.array([1, -2]), np.array([0.7])
    bellman = x @ x + u @ u + regulator.value(A @ x + B @ u, 4) + 0.25 * np.trace(regulator.P[4])
    assert_allclose(regulator.q(x, u, 3), bellman)


def test_time_varying_matrices_agree_with_tuning_a_sequence():
    As, Bs = normal(6, 2, 2) / 2, normal(6, 2, 1)

    def f(t, x, u, params):
        k = jnp.round(t).astype(int)
        return jnp.asarray(As)[k] @ x + jnp.asarray(Bs)[k] @ u

    shared = {"cost": Quadratic(1, 2, [0.3, 0]), "terminal": Quadratic(3), "duration": 6}
    plant = rt.Plant(f, dt=1, nx=2, nu=1)
    best = rt.tune(
        rt.Problem(
            plants=plant, policy=rt.policies.Sequence(np.zeros(6)), starts=[[1, 2]], **shared
        )
    )
    assert_allclose(
        rt.linear.riccati_recursion(As, Bs, 1, 2, [0.3, 0], steps=6, terminal=3).value([1, 2]),
        best.cost,
    )
    assert_allclose(
        rt.simulate(plant, rt.lqr(plant, **shared).policy, start=[1, 2], duration=6).u,
        best.policy.u,
    )


def test_a_continuous_finite_horizon():
    regulator = rt.lqr(rt.Plant.linear(0, [1, 1], dt=0, nw=1), UNIT, duration=2, noise=NOISE)
    assert_allclose(regulator.K.ravel(), np.tanh(2 - regulator.t), atol=1e-9)
    assert_allclose(regulator.value([0]), 0.25 * np.log(np.cosh(2)))


def test_the_pendulum_at_the_top():
    def f(t, x, u, params):
        a = (u[0] - 4.905 * jnp.sin(x[0])) / 0.3342
        return x + 0.01 * jnp.array([x[1] + 0.005 * a, a])

    plant = rt.Plant(f, dt=0.01, nx=2, nu=1)
    regulator = rt.lqr(plant, Quadratic([0.001, 0], 0.01, goal=[np.pi, 0]))
    assert_allclose(regulator.P, [[12.714041, 3.281905], [3.281905, 0.848061]], atol=1e-6)
    assert_allclose(regulator.K, [[9.637054, 2.490313]], atol=1e-6)
    assert_allclose(rt.stability(plant, regulator.policy).equilibrium, [np.pi, 0], atol=1e-12)


def test_operating_points():
    plant = rt.Plant(pendulum, dt=0, nx=2, nu=1, params=10)
    assert_allclose(rt.linear.equilibrium(plant, at=[0.5, 0]).u, -10 * np.sin(0.5))
    assert_allclose(
        rt.linear.equilibrium(plant, at=[3, 0], u=5).x, [np.pi + np.arcsin(0.5), 0], atol=1e-12
    )
    real = plant.sampled(0.01, substeps=4).with_rate_limit(1).with_delay(0.02)
    linear = rt.linear.linearize(real, at=[0.5, 0])
    assert linear.nx == 5
    wanted = expm(0.01 * np.array([[0, 1], [10 * np.cos(0.5), 0]]))
    assert_allclose(linear.model.matrices().A[:2, :2], wanted)
    for impossible in ({"at": [0.5, 1]}, {"u": 11}):
        with pytest.raises(ValueError, match="equilibrium"):
            rt.linear.equilibrium(plant, **impossible)
    with pytest.raises(ValueError, match="limits"):
        rt.lqr(plant.with_saturation((-1, 1)), UNIT, at=[0.5, 0])


def test_an_input_that_enters_squared_and_a_pair_that_is_no_equilibrium():
    drone = rt.Plant(lambda t, x, u, p: 1e-4 * u**2 - 9 - x, dt=0, nx=1, nu=1)
    assert_allclose(rt.linear.equilibrium(drone).u, 300)
    assert_allclose(rt.linear.linearize(drone, at=7.01, u=400).model.matrices().B, 0.08)
    with pytest.raises(ValueError, match=r"rests at \[7.\], not at \[1.\]"):
        rt.linear.linearize(drone, at=1, u=400)


def test_a_long_recursion_settles_on_the_regulator():
    found, regulator = (
        rt.linear.riccati_recursion(A, B, 1, 1, steps=2000, W=1),
        rt.lqr(SLIDES, UNIT),
    )
    assert_allclose(found.K[:1500], np.broadcast_to(regulator.K, (1500, 1, 2)), rtol=1e-13)
    assert_allclose(-np.diff(found.noise_cost[:1500]), np.trace(regulator.P), rtol=1e-11)


def test_following_a_trajectory():
    plant = rt.Plant(pendulum, dt=0, nx=2, nu=1, params=10).sampled(0.02)
    path = rt.simulate(plant, rt.policies.Sequence(normal(100)), start=[0.1, 0], duration=2)
    regulator = rt.lqr(plant, UNIT, along=path)
    run = rt.simulate(plant, regulator.policy, start=[0.1001, 0], duration=2)
    assert_allclose(
        ((run.x - path.x)[:-1] ** 2).sum() + ((run.u - path.u) ** 2).sum(),
        regulator.value([0.1001, 0]),
        rtol=1e-3,
    )


def test_a_gain_on_hidden_states_is_not_a_policy():
    regulator = rt.lqr(MASS.with_delay(0.003), MASS_COST)
    assert regulator.K.shape == (1, 5)
    assert_allclose(rt.lqr(MASS, MASS_COST).policy.K, [[972.986582, 53.783604]])
    with pytest.raises(ValueError, match="lqg"):
        _ = regulator.policy


@pytest.mark.parametrize("dt", [0, 1])
def test_kalman_gains_match_python_control(dt):
    matrices = 0.7 * normal(3, 3), normal(3, 5), normal(2, 3)
    estimator = rt.linear.kalman(
        rt.Plant.linear(*matrices, dt=dt, nw=3), rt.Noise(process=2, measurement=[1, 3])
    )
    L, P, _ = (control.dlqe if dt else control.lqe)(
        matrices[0], matrices[1][:, 2:], matrices[2], 2 * np.eye(3), np.diag([1, 3])
    )
    assert_allclose(estimator.P, P)
    assert_allclose(matrices[0] @ estimator.M if dt else estimator.L, L)


@pytest.mark.parametrize(("dt", "form"), [(0, "current"), (1, "current"), (1, "predictor")])
def test_no_controller_of_full_order_beats_lqg(dt, form):
    shared = {
        "cost": Quadratic(1, 2, 0.1 * normal(3, 2)),
        "noise": rt.Noise(process=1, measurement=0.5),
    }
    policy = rt.linear.lqg(noisy(dt), **shared, form=form)
    best = rt.Problem(plants=noisy(dt), policy=policy, **shared).evaluate()
    assert abs(best.gradient).max() < 1e-8 * best.value
    zero = rt.policies.StateSpace(
        0 * policy.A, 0 * policy.B, 0 * policy.C, 0 if policy.D.any() else None
    )
    assert_allclose(rt.tune(rt.Problem(plants=noisy(dt), policy=zero, **shared)).cost, best.value)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (
            lambda: rt.lqr(SLIDES, UNIT, duration=1, terminal=Quadratic(1, goal=[2, 0])),
            "terminal.goal",
        ),
        (lambda: rt.lqr(SLIDES, Quadratic(1, 1, u_goal=3)), "cost.u_goal"),
        (lambda: rt.lqr(SLIDES, UNIT, duration=1).q([1, 0], 0, k=10), "from 0 to 9"),
        (lambda: rt.linear.riccati_recursion(A, B, 1, 1, steps=3).q([1, 0], 0, -1), "from 0 to 2"),
        (lambda: rt.linear.riccati_recursion(A, B, 1, 1, steps=3, W=-1), "not a covariance"),
        (lambda: rt.linear.sdp(SLIDES, Quadratic(1, 1, goal=1), NOISE), "regulates to zero"),
        (lambda: rt.linear.kalman(SLIDES, 0.1), "must be Noise"),
        (lambda: rt.lqr(SLIDES, UNIT, along=np.zeros((5, 2))), "must be a pair"),
        (lambda: rt.linear.kalman(SLIDES, rt.Noise(measurement=1)), "gets no process noise"),
        (
            lambda: rt.linear.kalman(
                rt.Plant.linear(A, B, [1, 0], dt=0.1), rt.Noise(measurement=1)
            ),
            "no process",
        ),
    ],
)
def test_refusals(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()


def test_a_badly_scaled_dual_program():
    cost = Quadratic([1e6, 1], 1e-3)
    program = rt.linear.sdp(SLIDES, cost, NOISE, form="dual")
    assert_allclose(program.average_cost, rt.lqr(SLIDES, cost, noise=NOISE).average_cost, rtol=1e-4)
