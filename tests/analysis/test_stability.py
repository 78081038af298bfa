import jax.numpy as jnp
import numpy as np
import pytest
from models import MASS, euler_filtered_mass, pendulum
from numpy.testing import assert_allclose
from scipy.optimize import brentq

import robustune as rt
from robustune.policies import Linear

LQR = Linear([972.986582, 53.783604])
PENDULUM = rt.Plant(pendulum, dt=0, nx=2, nu=1, params=10)


@pytest.mark.parametrize(
    ("plant", "radius", "states"),
    [
        (MASS, 0.972987, 2),
        (MASS.with_delay(0.021), 0.99858094, 23),
        (MASS.with_delay(0.022), 1.00028369, 24),
        (euler_filtered_mass(20 * np.pi, 1), 1.00089188, 4),
    ],
)
def test_the_papers_loops(plant, radius, states, backend):
    report = rt.stability(plant, LQR, backend=backend)
    assert report.spectral_radius == pytest.approx(radius, abs=5e-7)
    assert report.stable == (radius < 1)
    assert len(report.poles) == states


@pytest.mark.parametrize(
    ("dt", "policy"),
    [
        (0.1, Linear([[1, 0.5]], u0=1e9, y0=[0.3, 0])),
        (0.1, rt.policies.PID(1, 0, 0.1, tf=0.2, b=0.5, c=0).on(1)),
        (0, rt.policies.StateSpace(-2, [[1, 0.3]], 0.5, [[0.1, 0.2]])),
    ],
)
def test_a_linear_loops_matrices_agree_with_its_compiled_step(dt, policy):
    A, B, D = [[-1, 2], [0, -3]], [[0, 1], [1, 0]], [[0, 0.2], [0, 0]]
    plant = rt.Plant.linear(A, B, [[1, 1], [2, 0]], D, dt=0, nw=1).with_input_filter(9, 0.8)
    plant = plant.with_delay(0.25).sampled(dt) if dt else plant
    scenario = rt.Scenario(start=[1, -1], reference=[0.5, 2], disturbance=0.7)

    def figures(**options):
        run = rt.simulate(plant, policy, duration=2, **options)
        rest, room = rt.stability(plant, policy, **options), rt.margins(plant, policy, **options)
        signals = run.t, run.x, run.y, run.u, run.r, 0 if run.memory is None else run.memory
        return *signals, rest.equilibrium, np.poly(rest.poles), room.gain_db, room.disk

    both = (figures(scenario=scenario, backend=backend) for backend in ("auto", "native"))
    for ours, compiled in zip(*both, strict=True):
        assert_allclose(ours, compiled, rtol=1e-5, atol=1e-6)


def test_the_equilibrium_is_solved_for():
    report = rt.stability(PENDULUM, Linear([30, 4], y0=[1, 0]))
    angle = brentq(lambda a: 10 * np.sin(a) - 30 * (a - 1), 0, 2)
    assert_allclose(report.equilibrium, [angle, 0], atol=1e-10)
    assert_allclose(np.sort(report.poles), np.sort(np.roots([1, 4, 30 - 10 * np.cos(angle)])))
    assert report.stable
    assert report.spectral_radius is None


def test_at_chooses_among_equilibria():
    plant, damping = PENDULUM.sampled(0.01), Linear([0, 1])
    assert not rt.stability(plant, damping).stable
    hanging = rt.stability(plant, damping, at=[3, 0])
    assert hanging.stable
    assert_allclose(hanging.equilibrium, [np.pi, 0], atol=1e-10)


def test_the_boundary_is_not_stable():
    turn = [[0.6, -0.8], [0.8, 0.6]]
    assert not rt.stability(rt.Plant.linear(turn, [0, 1], dt=1), Linear([0, 0])).stable


def test_feedback_that_works_on_one_side_only_is_not_stable():
    for limits in ((0, 1), (-1, 0)):
        assert not rt.stability(
            rt.Plant.linear(1.1, 1, dt=1).with_saturation(limits), Linear(1)
        ).stable
        clipped = rt.policies.Function(
            lambda t, y, r, k, limits=limits: jnp.clip(-k * y, *limits), 1
        )
        assert not rt.stability(rt.Plant.linear(1.1, 1, dt=1), clipped).stable


def test_no_equilibrium_is_an_error():
    with pytest.raises(ValueError, match="no equilibrium"):
        rt.stability(rt.Plant.linear(1, 1, dt=1), Linear(0, u0=1e-3))


def test_a_simulation_runs_on_across_chunks(backend):
    run = rt.simulate(MASS.with_delay(0.007), LQR, start=[[1], [0]], duration=2.5, backend=backend)
    x, queue = np.array([1.0, 0]), [0] * 7
    for k in range(2500):
        assert_allclose(run.x[k], x, rtol=1e-7, atol=1e-300)
        queue.append(-LQR.K[0] @ x)
        x = x + [1e-3 * x[1], 0] + np.array([5e-7, 1e-3]) * queue.pop(0)
    assert (run.t.shape, run.y.shape, run.u.shape) == ((2501,), (2501, 2), (2500, 1))
    assert_allclose(run.u, -run.y[:-1] @ LQR.K.T, atol=1e-9)


@pytest.mark.parametrize(
    ("sensor", "K", "stable"),
    [
        (jnp.sign, -1, False),
        (lambda x: jnp.round(x / 1e-3) * 1e-3, 5, False),
        (lambda x: (x / 1e-6).astype(int) * 1e-6, 5, False),
        (lambda x: jnp.round(x / 1e-3) * 1e-3, 0.5, True),
        (lambda x: x - 2 * jnp.pi * jnp.round(x / (2 * jnp.pi)), 0.5, True),
        (lambda x: x + x * jnp.linalg.norm(x), 0.5, True),
    ],
)
def test_jumps_that_derivatives_cannot_see(sensor, K, stable):
    def observe(t, x, w, params):
        return sensor(x)

    plant = rt.Plant(lambda t, x, u, params: 0.9 * x + u, dt=1, nx=1, nu=1, observe=observe)
    assert rt.stability(plant, Linear(K)).stable == stable
    assert (abs(rt.simulate(plant, Linear(K), start=[0.002], duration=20).x[-1]) < 0.002) == stable


def test_limits_do_not_hide_an_equilibrium_far_from_zero():
    tank = rt.Plant(lambda t, x, u, params: x + 0.01 * (u - 400), dt=1, nx=1, nu=1)
    report = rt.stability(tank.with_saturation((100, 900)).with_rate_limit(5), Linear(10, y0=60))
    assert report.stable
    assert_allclose(report.equilibrium, 20)


@pytest.mark.parametrize("dt", [0, 0.01])
@pytest.mark.parametrize("kd", [8, -1])
def test_a_policys_own_limits_do_not_hide_the_equilibrium(dt, kd):
    plant = rt.Plant.linear([[0, 1], [0, -1]], [0, 1], [1, 0], dt=0)
    plant, step = plant.sampled(dt) if dt else plant, rt.Scenario(reference=1)
    free, limited = (
        rt.stability(
            plant, rt.policies.PID(27, 33, kd, tf=0.02, b=0, c=0, limits=limits), scenario=step
        )
        for limits in (None, (-2, 2))
    )
    assert limited.stable == free.stable == (kd > 0)
    assert_allclose(np.sort_complex(limited.poles), np.sort_complex(free.poles), rtol=1e-7)


def test_nor_does_a_limit_inside_a_function():
    def law(t, integral, y, r, params):
        return jnp.clip(integral[0] - 30 * y[0] - 8 * y[1], -2, 2), integral + 0.02 * (r[0] - y[0])

    plant = rt.Plant.linear([[0, 1], [0, -1]], [0, 1], dt=0).sampled(0.01)
    found = rt.stability(
        plant, rt.policies.Dynamic(law, (), initial=0), scenario=rt.Scenario(reference=[1, 0])
    )
    assert found.stable
    assert_allclose(found.equilibrium, [1, 0], atol=1e-9)


@pytest.mark.parametrize("anti_windup", ["back-calculation", "conditional", None])
def test_the_equilibrium_is_the_one_reached_and_not_one_that_a_limit_makes(anti_windup):
    policy = rt.policies.PID(4, 4, 0, tf=0, b=0, limits=(-3, 3), anti_windup=anti_windup)
    found = rt.stability(
        rt.Plant.linear(1, 1, dt=0).sampled(0.01), policy, scenario=rt.Scenario(reference=1)
    )
    assert found.stable
    assert_allclose(found.equilibrium, 1)
