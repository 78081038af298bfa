import itertools
import tracemalloc

import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from pendulums import COST, LIMITS, PLANT, cost_of, points, problem, solved, swing_up
from scipy.interpolate import interpn

import robustune as rt
from robustune.bellman import dynamic_programming
from robustune.bellman.backups import Level
from robustune.planning import ddp
from robustune.tuning.checkpoints import Checkpoint

UNIT = rt.costs.Quadratic(1, 1)
LINE = np.linspace(-3, 3, 61)


def test_wrapped_swing_up():
    solution = solved(401)
    assert solution.converged
    assert_allclose(cost_of(solution.policy), 2.6612, rtol=2e-3)
    assert rt.stability(PLANT, solution.policy, at=[np.pi, 0]).stable
    assert_allclose(
        solution.value([[-1, 2], [1, 99]]), solution.value([[2 * np.pi - 1, 2], [1, 12]])
    )


def test_ddp_polishes_the_grid_to_the_best_swing_up():
    grid = [np.linspace(-np.pi, 3 * np.pi, 241), np.linspace(-12, 12, 241)]
    solution = dynamic_programming([PLANT], COST, grid=grid, limits=LIMITS)
    run = rt.simulate(PLANT, solution.policy, start=[0, 0], duration=5)
    assert_allclose(ddp(swing_up(), guess=run.x).cost, 3.538642665, rtol=1e-9)


def test_the_policy_is_an_ordinary_one(tmp_path):
    policy = solved(41).policy
    rt.save(policy, tmp_path / "grid.json")
    assert_array_equal(rt.load(tmp_path / "grid.json").u, policy.u)
    rt.export_c(policy, tmp_path)
    rough = problem(policy, duration=5)
    assert rt.tune(rough, method="quasi-newton", max_iterations=5).cost < rough.evaluate().value


def transitions(grid, following):
    """A dense matrix of the interpolation's weights, by SciPy."""
    shape = [len(line) for line in grid]
    inside = np.clip(following, [x[0] for x in grid], [x[-1] for x in grid])
    return interpn(grid, np.eye(np.prod(shape)).reshape(*shape, -1), inside)


@pytest.mark.parametrize(
    "options",
    [
        {"method": "value", "order": 0, "actions": 3},
        {"method": "policy", "order": 1, "outside": 7},
        {"levels": 2, "hold": 2},
    ],
    ids=str,
)
def test_values_are_the_policy_s_own_and_no_input_is_better(options):
    rng, hold = np.random.default_rng(1), options.get("hold", 1)
    A, B = np.eye(3) + 0.2 * rng.normal(size=(3, 3)), 0.3 * rng.normal(size=(3, 2))
    grid = [np.linspace(-1, 1, 4), np.array([-2, -0.5, 0, 0.3, 1]), np.linspace(-1, 2, 3)]
    limits = [-1, -0.2], [0.5, 1]
    solution = dynamic_programming(
        rt.Plant.linear(A, B, dt=1),
        UNIT,
        grid=grid,
        limits=limits,
        discount=0.9,
        tolerance=1e-9,
        **options,
    )
    states = np.array(list(itertools.product(*grid)))

    def step(u):
        x, cost = states, 0
        for k in range(hold):
            x, cost = x @ A.T + u @ B.T, cost + 0.9**k * ((x**2).sum(1) + (u**2).sum(-1))
        left = ("outside" in options) & ((x < [-1, -2, -1]) | (x > [1, 1, 2])).any(axis=1)
        return cost + 0.9 * 7 * left, 0.9**hold * transitions(grid, x) * ~left[:, None]

    u, V = solution.policy.u.reshape(-1, 2), solution.values.ravel()
    cost, P = step(u)
    assert_allclose(V, np.linalg.solve(np.eye(len(V)) - P, cost), rtol=1e-6)
    assert ((limits[0] <= u) & (u <= limits[1])).all()
    tried = [step(np.array(u)) for u in itertools.product(*np.linspace(*limits, 9).T)]
    assert np.mean(np.min([cost + P @ V for cost, P in tried], axis=0) < V - 5e-3) < 0.02


def test_error_falls_as_the_square_of_the_spacing():
    plant = rt.Plant.linear(1.1, 1, dt=1)
    P, x = rt.lqr(plant, UNIT).P.item(), np.linspace(-2, 2, 9)
    errors = [
        abs(
            dynamic_programming(
                plant, UNIT, grid=[np.linspace(-2, 2, n)], limits=(-3, 3), tolerance=1e-6
            ).value(x)
            - P * x**2
        ).max()
        for n in (33, 257)
    ]
    assert errors[1] < min(errors[0] / 30, 5e-4)


def test_limits_that_stand_for_none_change_nothing():
    plant, x = rt.Plant.linear(1.1, 1, dt=1), np.array([1, 2, 3])
    solution = dynamic_programming(plant, UNIT, grid=[LINE], limits=(-3e4, 3e4))
    assert solution.converged
    assert_allclose(solution.value(x), rt.lqr(plant, UNIT).P.item() * x**2, rtol=0.01)


def test_four_states():
    plant = rt.Plant.linear(0.7 * np.eye(4) + 0.2 * np.eye(4, k=1), np.eye(4)[:, 2:], dt=1)
    solution = dynamic_programming(plant, UNIT, grid=[np.linspace(-1, 1, 11)] * 4, limits=(-1, 1))
    starts = np.random.default_rng(0).uniform(-0.7, 0.7, (20, 4))
    runs = rt.Problem(plants=[plant], policy=solution.policy, cost=UNIT, starts=starts, duration=50)
    best = np.einsum("si,ij,sj", starts, rt.lqr(plant, UNIT).P, starts)
    assert solution.converged
    assert_allclose(runs.evaluate(order=0).value, best, rtol=0.02)


def test_a_cost_that_never_ends_is_reported_and_left_out():
    cost = rt.costs.Quadratic(1, 1, goal=1)  # at rest u = x / 2, so the least is 0.2 at x = 0.8
    solution = dynamic_programming(rt.Plant.linear(0.5, 1, dt=1), cost, grid=[LINE], limits=(-2, 2))
    assert solution.converged
    assert "leave out 0.2" in solution.status
    assert_allclose(solution.drift, 0.2, rtol=0.01)


def test_states_that_cannot_be_saved_do_not_converge():
    plant, given = rt.Plant.linear(1.5, 1, dt=1), {"grid": [LINE], "limits": (-1, 1)}
    doomed = dynamic_programming(plant, UNIT, max_sweeps=200, **given)
    assert not doomed.converged
    assert "discount" in doomed.status
    ended = dynamic_programming(plant, UNIT, outside=1000, **given)
    assert ended.converged
    assert ended.value(2.5) > 1000 > 3 > ended.value(1)


def test_plants_of_different_structure_share_a_policy():
    gains, weights = [0.5, 1, 1.5], [1, 3, 2]
    plants = [rt.Plant.linear(0.9, b, dt=1) for b in gains]
    plants[1] = rt.Plant(lambda t, x, u, _: 0.9 * x + u, dt=1, nx=1, nu=1)
    solution = dynamic_programming(
        plants, UNIT, grid=[LINE], limits=(-3, 3), weights=weights, discount=0.95, tolerance=1e-6
    )
    u = solution.policy.u[:, 0]
    for i, b in enumerate(gains):
        P = transitions([LINE], (0.9 * LINE + b * u)[:, None])
        own = np.linalg.solve(np.eye(61) - 0.95 * P, LINE**2 + u**2)
        assert_allclose(solution.value(LINE, plant=i), own, rtol=1e-4, atol=1e-9)
    assert_allclose(solution.value(LINE), weights @ solution.values)
    linear = rt.Problem(
        plants=plants,
        policy=rt.policies.Linear(0.5),
        cost=UNIT,
        starts=[[3]],
        weights=weights,
        discount=0.95,
    )
    assert_allclose(solution.value(3), rt.tune(linear).cost, rtol=0.01)


def tabled(t, x, u, table):
    """Between two states from the table, as u goes from 0 to 1."""
    return jnp.array([jnp.interp(x[0], jnp.arange(6.0), (1 - u[0]) * table[0] + u[0] * table[1])])


@pytest.mark.parametrize("seed", [0, 1, 6])
def test_plants_that_disagree_end_with_the_best_policy_seen(seed):
    rng, line = np.random.default_rng(seed), np.arange(6.0)
    tables = rng.uniform([[[0]], [[0]]], 5, (2, 3, 6))
    plants = [rt.Plant(tabled, dt=1, nx=1, nu=1, params=table) for table in tables]
    solution = dynamic_programming(
        plants,
        lambda s: jnp.interp(s.x[0], line, tables[0, 2] ** 2),
        grid=[line],
        limits=(0, 1),
        discount=0.95,
        tolerance=1e-6,
    )
    u = solution.policy.u[:, 0]
    for table, V in zip(tables, solution.values, strict=True):
        P = transitions([line], ((1 - u) * table[0] + u * table[1])[:, None])
        assert_allclose(V, np.linalg.solve(np.eye(6) - 0.95 * P, tables[0, 2] ** 2), rtol=1e-4)
    costs = np.array([each.cost for each in solution.history])
    settled = costs[1:][abs(np.diff(costs)) < 1e-8 * costs[1:]]
    assert solution.values.mean(axis=1).sum() <= settled.min() * (1 + 1e-5)
    assert not solution.converged
    assert "best policy seen" in solution.status


def test_a_plant_that_native_code_lacks_runs_on_xla():
    def f(t, x, u, _):
        return jnp.fft.fft(x).real + u

    given = {"grid": [LINE], "limits": (-3, 3), "order": 0}
    solution = dynamic_programming(rt.Plant(f, dt=1, nx=1, nu=1), UNIT, **given)
    assert_allclose(solution.value(2), 4 * (1 + 5**0.5) / 2, rtol=0.01)


def test_a_seed_repeats():
    again = dynamic_programming(PLANT, COST, grid=points(41), limits=LIMITS, periodic=0)
    assert_array_equal(again.policy.u, solved(41).policy.u)


@pytest.mark.parametrize("gains", [[1], [0.5, 1.5]])
def test_sweeps_go_on_from_a_checkpoint(gains, monkeypatch, tmp_path):
    plants, path = [rt.Plant.linear(0.9, b, dt=1) for b in gains], tmp_path / "kept"
    given = {"grid": [LINE], "limits": (-3, 3), "levels": 2, "tolerance": 1e-5}
    whole, improve = dynamic_programming(plants, UNIT, **given), Level.improve

    def interrupting(level, share):
        if level.hold == 1 and level.sweeps > 4:
            raise KeyboardInterrupt
        improve(level, share)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Checkpoint, "is_due", True)
        patch.setattr(Level, "improve", interrupting)
        dynamic_programming(plants, UNIT, checkpoint=path, **given)
    resumed = dynamic_programming(plants, UNIT, checkpoint=path, seed=1, **given)
    done = 3 + sum(each.points < 61 for each in whole.history)
    assert resumed.history[:done] == whole.history[:done] and "went on from" in resumed.status
    assert_allclose(resumed.values, whole.values, rtol=0.02, atol=1e-6)
    with pytest.raises(ValueError, match="differs in its grid"):
        dynamic_programming(plants, UNIT, checkpoint=path, **given | {"grid": [2 * LINE]})


def test_memory_is_linear_and_as_estimated():
    tracemalloc.start()
    dynamic_programming(PLANT, COST, grid=points(401), limits=LIMITS, periodic=0, max_sweeps=1)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 8 * 44 * 401**2


def test_too_large_a_grid_is_refused_with_its_size():
    plant = rt.Plant.linear(np.eye(4), np.ones(4), dt=1)
    with pytest.raises(ValueError, match="10,000,000,000,000,000 points"):
        dynamic_programming(plant, UNIT, grid=[np.arange(10_000)] * 4, limits=LIMITS)
    with pytest.raises(ValueError, match=r"99 × 99 × 99 × 99 = 96,059,601 points needs .* GiB"):
        dynamic_programming([plant] * 500, UNIT, grid=[np.arange(99)] * 4, limits=LIMITS)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"grid": [LINE]}, "1 array of points, but plants.0. has 2 states"),
        ({"grid": [LINE, LINE[::-1]]}, r"grid\[1\] is .* rising numbers\.$"),
        ({"grid": [LINE, None]}, "every state"),
        ({"periodic": [2]}, "numbers of states among"),
        ({"periodic": [1]}, "State 1 is periodic"),
        ({"grid": [np.linspace(-np.pi, np.pi, 9), LINE]}, "the cost differs"),
        ({"grid": [np.linspace(1, 2 * np.pi - 1, 9), LINE]}, "the motion of plants.0. differs"),
        ({"limits": (None, 1)}, "both must be finite"),
        ({"limits": ([-1, -1], [1, 1])}, "one for each input"),
        ({"plants": [PLANT, PLANT.with_delay(0.03)]}, "plants.1. has 5 states"),
        ({"plants": rt.Plant.linear(np.eye(2), [0, 1], [[1, 0]], dt=1)}, "see the state itself"),
        ({"plants": rt.Plant.linear(np.eye(2), [0, 1], dt=0)}, "sampled"),
        ({"cost": lambda s: s.t * s.x[0]}, "The cost depends on time"),
        ({"cost": lambda s: jnp.sqrt(s.x[1]), "order": 0}, r"At x=\[.*-12.*not finite"),
        ({"outside": "stop"}, "'nearest' or the cost"),
        ({"method": "best"}, "method is 'best'"),
    ],
)
def test_bad_input(changes, message):
    given = {"plants": PLANT, "cost": COST, "grid": points(9), "limits": LIMITS, "periodic": [0]}
    with pytest.raises(ValueError, match=message):
        dynamic_programming(**given | changes)
