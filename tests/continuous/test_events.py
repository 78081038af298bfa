"""Guards, jumps, phases and final times, against closed forms and SciPy's event finder."""

import runpy
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest
from closed_forms import assert_derivatives
from numpy.testing import assert_allclose
from scipy.integrate import solve_ivp
from scipy.optimize import brentq, minimize_scalar

import robustune as rt
from robustune.costs import Quadratic
from robustune.planning import ddp
from robustune.plants import Event
from robustune.policies import Function, Linear


def constant(*u):
    return Function(lambda t, y, r, p: p, np.array(u, float))


def falling(t, x, u, params):
    return jnp.array([x[1], -u[0]])


def ball(**options):
    """The inputs are gravity and the restitution."""
    bounce = Event(lambda t, x, u, p: x[0], lambda t, x, u, p: [x[0], -u[1] * x[1]], **options)
    return rt.Plant.hybrid(falling, bounce, nx=2, nu=2)


def test_a_bouncing_ball_has_the_derivatives_of_its_parabolas(backend):
    def exact(theta):
        (g, e), total = theta, 0.0
        for height in (1, 2):
            t, v = np.sqrt(2 * height / g), np.sqrt(2 * height * g)
            total += 2 / 3 * height * t
            while True:
                total, v = total + 0.1 * v**2, e * v
                flight = min(2 * v / g, 2.4 - t)
                total, t = total + v * flight**2 / 2 - g * flight**3 / 6, t + 2 * v / g
                if t > 2.4:
                    total += (v - g * flight) ** 2
                    break
        return total

    problem = rt.Problem(
        plants=ball(cost=lambda t, x, u, p: 0.1 * x[1] ** 2),
        policy=constant(9.8, 0.8),
        cost=lambda s: s.x[0],
        terminal=lambda s: s.x[1] ** 2,
        starts=[[1, 0], [2, 0]],
        duration=2.4,
        backend=backend,
    )
    assert_derivatives(problem, exact, order=2 if backend == "native" else 0)


def test_a_simulation_reports_each_bounce():
    run = rt.simulate(ball(), constant(2, 0.5), start=[1, 0], duration=2.6, steps=26)
    assert_allclose([event.t for event in run.events], [1, 2, 2.5], rtol=1e-9)
    assert_allclose([run.events[0].before, run.events[0].after], [[0, -2], [0, 1]], atol=1e-9)
    assert_allclose(run.x[[5, 15, 26], 0], [0.75, 0.25, 0.015], rtol=1e-8)


def test_phases_that_switch_at_a_moving_guard_with_a_cost_agree_with_scipy():
    """Formula B's every term: l and f jump, and the guard and the switching cost depend on time."""

    def fast(t, x, u, p, xp=jnp):
        return xp.array([x[1], u[0] - xp.sin(x[0])])

    def slow(t, x, u, p, xp=jnp):
        return xp.array([0.5 * x[1], 2 * u[0] - x[1]])

    def guard(t, x, *_):
        return x[0] - 0.2 - 0.3 * t**2

    def exact(K):
        def run(f, weight, span, y, **options):
            def rates(t, y):
                u = -K @ y[:2]
                return [*f(t, y, [u], None, np), weight * y[0] ** 2 + u**2]

            return solve_ivp(rates, span, y, "DOP853", rtol=1e-13, atol=1e-13, **options)

        first = run(fast, 1, (0, 2), [1, 0, 0], events=guard)
        t, y = first.t_events[0][0], first.y_events[0][0]
        return run(slow, 3, (t, 2), y).y[2, -1] + t * y[1] ** 2

    switch = Event(guard, cost=lambda t, x, u, p: t * x[1] ** 2, during="fast", to="slow")
    plant = rt.Plant.hybrid({"fast": fast, "slow": slow}, switch, nx=2, nu=1, nominal=lambda x: x)
    problem = rt.Problem(
        plants=plant,
        policy=Linear([[0.7, 0.4]]),
        cost=lambda s: (1 + 2 * s.x[2]) * s.x[0] ** 2 + s.u @ s.u,
        starts=[[1, 0]],
        duration=2,
    )
    assert_derivatives(problem, exact)


def decay(**changes):
    given = {"cost": Quadratic(1, 1), "starts": [[1]], "duration": 5}
    return rt.Problem(plants=rt.Plant.linear(0, 1, dt=0), policy=Linear(1.5), **given | changes)


def spent(K, t, x0=1):
    return (1 + K**2) * x0**2 * (1 - np.exp(-2 * K * t)) / (2 * K)


def test_a_run_that_ends_at_a_moving_guard():
    def end(K):
        return brentq(lambda t: np.exp(-K * t) - 0.2 * t, 0, 5, xtol=1e-15)

    problem = decay(until=lambda s: s.x[0] - 0.2 * s.t, terminal=lambda s: s.t * (1 + s.x[0]))
    assert_derivatives(problem, lambda K: spent(K[0], t := end(K[0])) + t * (1 + 0.2 * t))
    assert_allclose(problem.final_times(), end(1.5), rtol=1e-7)
    run = rt.simulate(
        problem.plants[0], problem.policy, start=[1], duration=5, until=lambda s: s.x[0] - 0.2 * s.t
    )
    assert_allclose([run.t[-1], run.x[-1, 0] / 0.2], end(1.5), rtol=1e-7)


def test_each_run_finds_its_own_best_final_time():
    """The smallest start does best to stop at once, and the largest to go on to the end."""
    starts = np.array([0.1, 1, 2, 1e3])

    def ends(K):
        return np.clip(np.log((10 * K - 1 - K**2) * starts**2) / (2 * K), 0, 5)

    def exact(theta):
        t = ends(K := theta[0])
        return (spent(K, t, starts) + t + 5 * starts**2 * np.exp(-2 * K * t)) @ starts**-2

    problem = decay(
        until="best",
        terminal=lambda s: s.t + 5 * s.x[0] ** 2,
        starts=starts[:, None],
        weights=[starts**-2],
    )
    assert_derivatives(problem, exact)
    assert_allclose(problem.final_times()[0], ends(1.5), rtol=1e-6)
    result, best = rt.tune(problem), minimize_scalar(lambda K: exact([K]), (1, 1.5), tol=1e-10)
    assert result.converged and result.stable is None
    assert_allclose([result.policy.K.item(), result.cost], [best.x, best.fun], rtol=1e-6)


def test_a_final_time_can_be_a_parameter():
    """Cover a unit of distance at the least ∫ (1 + u²) dt, with a miss costing 99 of its square."""
    problem = rt.Problem(
        plants=rt.Plant.linear(0, 1, dt=0),
        policy=Function(lambda t, y, r, p: p["u"], {"u": [0.3], "T": 2.0}),
        cost=lambda s: 1 + s.u @ s.u,
        terminal=lambda s: 100 * (s.x[0] - 1) ** 2,
        starts=[[0]],
        duration=5,
        until=lambda s: s.params["T"] - s.t,
    )
    assert_allclose(problem.policy_at(problem.theta).params["T"], problem.final_times())
    params = rt.tune(problem).policy.params
    assert_allclose([params["u"][0], params["T"]], [1, 0.99], rtol=1e-6)


def test_tuning_says_when_the_guard_is_not_reached():
    assert "does not reach `until`" in rt.tune(decay(until=lambda s: s.x[0] + 1)).status


def thrown(**options):
    """Up at 2 m/s under gravity u, towards a ceiling at 1 m that costs 1 to pass."""
    ceiling = Event(lambda t, x, u, p: 1 - x[0], cost=lambda t, x, u, p: 1.0, **options)
    plant = rt.Plant.hybrid(falling, ceiling, nx=2, nu=1)
    return rt.Problem(
        plants=plant, policy=constant(2), cost=lambda s: 0.0, starts=[[0, 2]], duration=2.3
    )


def test_a_brief_crossing_is_seen_and_a_graze_is_reported():
    problem = thrown()
    assert [problem.evaluate([2 + d], order=0).value for d in (-1e-6, 1e-6)] == [1, 0]
    with pytest.raises(ValueError, match=r"grazes the guard of plants\[0\].events\[0\]"):
        problem.evaluate([2], order=0)


def test_smoothing_gives_a_near_miss_a_gradient():
    problem = thrown(smoothing=0.1).but(policy=constant(2.2))
    assert_derivatives(problem, lambda g: np.exp(-(1 - 2 / g[0]) / 0.1))
    assert_allclose([problem.evaluate([g]).value for g in (1.9, 2)], 1, rtol=1e-8)


def test_smoothing_blends_the_rates_of_a_phase_that_is_missed():
    phases = {"free": lambda t, x, u, p: [0.0], "touching": lambda t, x, u, p: [1.0]}
    touch = Event(lambda t, x, u, p: u[0], during="free", to="touching", smoothing=0.5)
    plant = rt.Plant.hybrid(phases, touch, nx=1, nu=1)
    problem = rt.Problem(
        plants=plant, policy=constant(1), terminal=lambda s: s.x[0], starts=[[0]], duration=3
    )
    assert_derivatives(problem, lambda u: 3 * np.exp(-2 * u[0]), order=1)


def test_a_ball_that_comes_to_rest_switches_without_end():
    problem = rt.Problem(
        plants=ball(), policy=constant(2, 0), cost=Quadratic(1), starts=[[1, 0]], duration=30
    )
    for restitution, when in ((0.9, "18.99"), (0.5, "2.9999"), (0.01, "1.02"), (0, "1")):
        with pytest.raises(ValueError, match=f"At t={when}.* switches without end"):
            problem.evaluate([2, restitution], order=0)


def test_events_at_one_instant_all_happen_and_a_fast_guard_is_not_skipped():
    def counter(i, guard):
        return Event(guard, lambda t, x, u, p: x.at[i].add(1))

    clock = lambda t, x, u, p: jnp.cos(2 * jnp.pi * 37 * t)  # noqa: E731
    plant = rt.Plant.hybrid(
        lambda t, x, u, p: 0 * x, [counter(0, clock), counter(1, clock)], nx=2, nu=1
    )
    problem = rt.Problem(
        plants=plant, policy=constant(0), terminal=lambda s: s.x.sum(), starts=[[0, 0]], duration=3
    )
    assert problem.evaluate(order=0).value == 222


def started(guard, start):
    phases = dict.fromkeys("ab", lambda t, x, u, p: u)
    plant = rt.Plant.hybrid(phases, Event(guard, during="a", to="b"), nx=1, nu=1)
    return rt.simulate(plant, Linear(1), start=start, duration=1)


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda: ball().sampled(0.1), "cannot be sampled"),
        (lambda: ball(to="air"), "names the phase 'air'"),
        (lambda: rt.stability(ball(), constant(1, 1)), "plant has events"),
        (lambda: rt.lqr(ball(), Quadratic(1, 1)), "plant has events"),
        (lambda: thrown().but(duration=None), "has events, it needs a `duration`"),
        (lambda: thrown().but(requirements=rt.requirements.Overshoot(5)), "cannot follow events"),
        (
            lambda: thrown().but(constraints=rt.constraints.Path(lambda s: s.u, low=0)),
            "cannot follow",
        ),
        (lambda: decay(until=lambda s: [s.t, s.t]), "a guard is one"),
        (lambda: decay(until=lambda s: s.x[0] < 0.5), "True or False"),
        (lambda: started(lambda t, x, u, p: x[0] < 0, [1]), "True or False"),
        (lambda: started(lambda t, x, u, p: x[0], [1, 2]), "that no phase has"),
        (lambda: decay().final_times(), "no `until`"),
        (lambda: ddp(decay()), "continuous"),
    ],
)
def test_what_cannot_follow_events_is_refused(use, message):
    with pytest.raises(ValueError, match=message):
        use()


def test_the_hopper_keeps_a_stable_gait_at_every_mass(tmp_path, monkeypatch):
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples/hopper.py"))
    result, lightest, *_, heaviest = example["design"](), *example["HOPPERS"]
    assert result.converged
    monkeypatch.chdir(tmp_path)
    example["show"](result)
    assert (tmp_path / "hopper.png").stat().st_size > 10_000
    assert example["run"](heaviest, example["FIRST"]).t[-1] < 1
    for hopper in (lightest, heaviest):
        run = example["run"](hopper, result.policy)
        liftoffs = [event.after for event in run.events if event.event == 1]
        assert run.t[-1] == 40 and len(liftoffs) > 80
        assert_allclose(liftoffs[-1], liftoffs[-2], atol=1e-6)
