import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.optimize import brentq

import robustune as rt
from robustune import basin

plt.switch_backend("agg")
IDLE, HALVING = rt.policies.Linear(0), rt.Plant.linear(0.5, 1, dt=1)
CUBIC = rt.Plant(
    lambda t, x, u, p: 0.5 * x + p["c"] * x**3 + p["q"] * x**2 + u,
    dt=1,
    nx=1,
    nu=1,
    params={"c": 0.5, "q": 0.0},
)
LINE = np.linspace(-2, 2, 801)


def assert_nearly_fills(found, low, high, t=0.0):
    x = np.linspace(2 * low - high, 2 * high - low, 3002)
    inside, exact = found.contains(x, t), (x >= low) & (x <= high)
    assert not (inside & ~exact).any()
    assert inside.sum() >= 0.8 * exact.sum()


@pytest.mark.parametrize("options", [{}, {"backend": "xla", "samples": 64}, {"grid": LINE}])
def test_the_error_hinders_and_does_not_help(options):
    found = basin(HALVING, IDLE, duration=3, target=0.2, error=0.1, **options)
    assert_nearly_fills(found, -0.2, 0.2)  # were it to help, the radius would be 3
    assert "estimate" in repr(found)


EDGE = brentq(lambda x: 0.5 * x**3 + 0.1 - 0.5 * x, 0.6, 1)


@pytest.mark.parametrize("grid", [None, LINE], ids=["search", "grid"])
@pytest.mark.parametrize(
    ("errors", "low", "high"),
    [
        ({}, -1, 1),
        ({"error": 0.1}, -EDGE, EDGE),
        ({"error": lambda x: 0.3 * abs(x)}, -(0.4**0.5), 0.4**0.5),
        ({"q": (0, 0.75)}, -1, 0.5),
        ({"c": lambda x: (0.5, 0.5 + jnp.maximum(x[0], 0))}, -1, 0.657299),  # x³ + x² / 2 = 1 / 2
    ],
)
def test_one_state_against_the_exact_basin(errors, low, high, grid):
    assert_nearly_fills(basin(CUBIC, IDLE, grid=grid, **errors), low, high)


def test_a_list_of_plants_and_a_disturbance():
    plants = rt.families.corners(CUBIC.with_input_disturbance(), c=(0.1, 0.5))
    assert_nearly_fills(basin(plants, IDLE, disturbance=0.1), -EDGE, EDGE)


@pytest.mark.parametrize(
    ("plant", "errors", "words"),
    [
        (rt.Plant.linear(1, 1, dt=1), {}, "not stable"),
        (HALVING, {"error": lambda x: 0.51 * abs(x)}, "withstands"),
        (CUBIC, {"error": 0.2}, "withstands"),
        (
            rt.Plant(lambda t, x, u, p: p["a"] * jnp.tanh(x), dt=1, nx=1, nu=1, params={"a": 0.5}),
            {"a": (0, 1.1)},
            "a=1",
        ),
        # The error can push it into a second well, where it stays within bounds.
        (
            rt.Plant(
                lambda t, x, u, p: x - 0.5 * jnp.sin(x) / (1 + x**2 / 9) - x**5 / 1e5,
                dt=1,
                nx=1,
                nu=1,
            ),
            {"error": 0.45},
            "withstands",
        ),
    ],
)
def test_a_goal_that_cannot_be_held_has_an_empty_basin(plant, errors, words):
    found = basin(plant, IDLE, **errors)
    assert found.volume == 0 and [0] not in found and words in repr(found)
    plt.close(rt.plots.basin(found))


def test_a_void_with_no_slope_to_follow_and_an_island():
    def f(t, x, u, params):
        trapped = (jnp.linalg.norm(x - jnp.array([0.5, 0.2])) < 0.05) | (abs(x @ x - 1.5) < 0.5)
        return jnp.where(trapped, x, 0.1 * x)

    plant = rt.Plant(f, dt=1, nx=2, nu=1)
    found = basin(plant, rt.policies.Linear([[0, 0]]), within=(-2, 2))
    x = found.sample(20_000)
    assert (abs((x**2).sum(axis=1) - 1.5) >= 0.5).all()
    assert (np.linalg.norm(x - [0.5, 0.2], axis=1) >= 0.05).all()
    assert found.contains([[1.8, 1.8], [0, 0], [0, 1.2]]).tolist() == [True, True, False]


def test_a_thin_ellipsoid_in_five_states_under_a_round_error():
    # With r = |Sx|: r' = r / 2 + r³ / 2, and the error adds up to 0.1.
    S = (
        np.diag([1, 10, 0.1, 3, 100.0])
        @ np.linalg.qr(np.random.default_rng(0).normal(size=(5, 5)))[0]
    )
    plant = rt.Plant(lambda t, x, u, p: x * (1 + (S @ x) @ (S @ x)) / 2, dt=1, nx=5, nu=1)
    found = basin(
        plant, rt.policies.Linear(np.zeros((1, 5))), error=0.1 * np.linalg.inv(S), max_pieces=1
    )
    radii = np.linalg.norm(found.sample(5000) @ S.T, axis=1)
    assert radii.max() < EDGE
    assert 0.4 < found.volume / (8 * np.pi**2 / 15 * EDGE**5 / abs(np.linalg.det(S))) < 1


def settles(x, errors=(0,) * 4500, near=0.02):
    """The saturated pendulum again, in NumPy, with an error added to its rate on each step."""

    def rate(x):
        return np.array([x[1], (4.905 * np.sin(x[0]) + u) / 0.3342])

    x, settled, left = x.T, np.zeros(len(x), bool), np.arange(len(x))
    for error in errors:
        u = np.clip(-9.637 * x[0] - 2.49 * x[1], -3, 3)
        a = rate(x)
        b = rate(x + 0.005 * a)
        c = rate(x + 0.005 * b)
        x = x + 0.01 / 6 * (a + 2 * b + 2 * c + rate(x + 0.01 * c)) + [[0], [error]]
        settled[left] = done = abs(x).max(axis=0) < near
        x, left = x[:, ~done], left[~done]
        if not len(left):
            break
    return settled


def pendulum(t, x, u, params):
    return jnp.stack([x[1], (4.905 * jnp.sin(x[0]) + u[0]) / 0.3342])


PENDULUM = rt.Plant(pendulum, dt=0, nx=2, nu=1).sampled(0.01).with_saturation((-3, 3))
BALANCE = rt.policies.Linear([[9.637, 2.49]])


def test_the_saturated_pendulum():
    window = np.array([-np.pi, -10]), np.array([np.pi, 10])
    found = basin(PENDULUM, BALANCE, within=window)
    area = 40 * np.pi * settles(np.random.default_rng(1).uniform(*window, (500, 2))).mean()
    assert found.volume > 0.5 * area
    assert settles(found.sample(10_000)).all()
    figure = rt.plots.basin(found, labels=["angle $", "rate"])
    figure.canvas.draw()
    outline = np.vstack([path.vertices for path in figure.axes[0].collections[0].get_paths()])
    assert_allclose(outline.max(axis=0), window[1], rtol=0.02)
    plt.close(figure)


def test_errors_that_must_switch_at_the_right_times_to_trap_a_swing():
    # Push, brake, push and brake: the pendulum comes back too slowly, and is stranded in a well.
    pushes = np.repeat([0.02, -0.02, 0.02, -0.02], [80, 70, 115, 735])
    assert settles(np.array([x := [0.21, 8.08]])).all()
    assert not settles(np.array([x]), pushes, near=0.3).any()
    options = {"within": ([0, 0], [0.3, 8.2]), "duration": 6, "samples": 64, "max_pieces": 1}
    found = basin(PENDULUM, BALANCE, error=[0, 0.02], **options)
    assert [0.1, 1] in found and x not in found
    assert not (found.islands[:, 1] > 7.9).any()  # nor does it take the starts near x for safe


def test_a_grid_under_errors_has_a_target_that_its_cells_can_resolve():
    grid = np.linspace([-12, -20], [12, 20], 401).T
    found = basin(PENDULUM, BALANCE, error=[0, 0.02], grid=grid, samples=64)
    assert found.volume > 15
    assert settles(found.sample(500), np.full(1500, 0.02), near=0.3).all()


def test_added_states_start_as_in_simulate_and_the_goal_follows_the_scenario():
    plant = rt.Plant.linear(1.2, 1, dt=1).with_saturation((-1, 1)).with_delay(1)
    policy, scenario = rt.policies.PID(0.5, 0.03, 0, tf=0, limits=(-1, 1)), rt.Scenario(reference=1)
    found = basin(plant, policy, scenario=scenario)
    assert_allclose(found.path, [[1]])
    assert_nearly_fills(found, -5 / 1.2, 5 / 1.2)  # one step passes before the input arrives
    x = found.sample(2000)
    for start in (x.min(), x.max()):
        run = rt.simulate(
            plant, policy, scenario=rt.Scenario(start=start, reference=1), duration=900
        )
        assert_allclose(run.x[-1], 1, rtol=1e-6)
    with pytest.raises(ValueError, match="whole state"):
        basin(plant, policy, grid=LINE)


def along(start, **options):
    """Open loop on x' = 0.8 x + u, where an error e at step k needs 0.8^n |e| + 0.1 (1 - 0.8^n) ≤ 0.2."""
    plant, policy = rt.Plant.linear(0.8, 1, dt=0.5), rt.policies.Sequence(np.arange(8.0) / 8)
    found = basin(
        plant, policy, start=[start], duration=4, target=0.2, error=0.02, sections=4, **options
    )
    return found, rt.simulate(plant, policy, start=[start], duration=4).x[:, 0]


@pytest.mark.parametrize("options", [{}, {"grid": np.linspace(-3, 5, 2001)}])
def test_the_funnel_of_a_trajectory(options):
    found, path = along(1, **options)
    assert found.times.tolist() == [0, 1, 2, 3]
    for k in range(0, 8, 2):
        radius = 0.1 + 0.1 / 0.8 ** (8 - k)
        assert_nearly_fills(found, path[k] - radius, path[k] + radius, t=k / 2)
    with pytest.raises(ValueError, match="0, 1, 2, 3"):
        found.contains(1, t=0.3)


def test_a_union_counts_its_overlap_once_and_says_where_to_join():
    (first, path), (second, _) = along(1), along(1.5)
    both = first | second
    assert_allclose(both.volume, first.volume + 0.5, rtol=0.03)
    assert_allclose((both.sample(20_000) < 1).mean(), first.volume / 2 / both.volume, rtol=0.05)
    assert (
        both.entry(2.1) == (1, 0) and both.entry(path[6] - 0.2) == (0, 3) and both.entry(9) is None
    )
    assert first.contains(path[6] + 0.2, t=None) and not first.contains(path[6] + 0.2)
    plt.close(rt.plots.basin(both))


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"start": [1]}, "needs a `duration`"),
        ({"error": -1}, "negative"),
        ({"error": [1, 2]}, "one for each state"),
        ({"error": lambda x: jnp.ones(3)}, "returns 3 numbers"),
        ({"disturbance": 1}, "with_input_disturbance"),
        ({"duraton": (1, 2)}, "duraton"),
        ({"within": (1, 2)}, "around"),
        ({"grid": [[0, 1]]}, "at least 3"),
        ({"target": 0}, "above 0"),
        ({"duration": 10**6, "target": 1}, "limit"),
    ],
)
def test_bad_input(options, words):
    with pytest.raises(ValueError, match=words):
        basin(CUBIC, IDLE, **options)
