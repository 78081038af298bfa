import signal
import subprocess
import sys
from typing import NamedTuple

import numpy as np
import pytest
from agreement import normal
from models import riccati, scalar
from numpy.testing import assert_allclose
from scipy.optimize import minimize

import robustune as rt

A, B = 0.6 * normal(3, 3), normal(3, 2)


def three_states(policy, **options):
    plant, cost = rt.Plant.linear(A, B, dt=1), rt.costs.Quadratic(1, 1)
    return rt.Problem(plants=plant, policy=policy, cost=cost, starts=np.eye(3), **options)


@pytest.mark.parametrize("method", ["newton", "quasi-newton", "newton-cg", "gradient-descent"])
def test_fixed_and_bounded_gains(method):
    best = riccati(A, B, np.eye(3), np.eye(2))[1]
    limit = 0.7 * abs(best).max()
    policy = rt.policies.Linear(best).fixed(K=np.eye(2, 3)).bounded(K=(-limit / 2, limit))
    problem = three_states(policy, duration=30)
    result = rt.tune(problem, method=method)
    wanted = minimize(
        lambda theta: problem.evaluate(theta)[:2],
        problem.theta,
        jac=True,
        bounds=[(-limit / 2, limit)] * 4,
        options={"ftol": 1e-15, "gtol": 1e-10},
    )
    assert result.converged
    assert np.isin(wanted.x, (-limit / 2, limit)).any()
    assert_allclose(result.policy.K[np.eye(2, 3) == 0], wanted.x, atol=1e-5)
    assert_allclose(result.policy.K.diagonal(), best.diagonal())


def test_a_gain_for_each_step_finds_the_riccati_recursion():
    problem = three_states(
        rt.policies.Linear(np.zeros((2, 2, 3))), duration=2, terminal=rt.costs.Quadratic(5)
    )
    P, gains = 5 * np.eye(3), []
    for _ in range(2):
        gains.insert(0, np.linalg.solve(np.eye(2) + B.T @ P @ B, B.T @ P @ A))
        P = np.eye(3) + A.T @ P @ (A - B @ gains[0])
    result = rt.tune(problem)
    assert_allclose(result.cost, np.trace(P))
    assert_allclose(result.policy.K, gains, atol=1e-6)


class Gains(NamedTuple):
    gain: float
    extra: list


def test_names_reach_into_a_functions_parameters():
    def law(t, y, r, p):
        return -(p.gain + p.extra[0][0] + p.extra[1]) * y

    policy = rt.policies.Function(law, Gains(0, [np.array([0.1, 7]), 0.2]))
    result = rt.tune(
        scalar(1, policy=policy.fixed(extra=[[False, True], True]).bounded(gain=(None, -1)))
    )
    gain, (pair, last) = result.policy.params
    assert_allclose([gain + pair[0] + last, pair[1], last], [0.618034, 7, 0.2], atol=1e-6)
    assert gain <= -1


def test_the_iteration_limit_is_not_convergence():
    result = rt.tune(three_states(rt.policies.Linear(np.zeros((2, 3)))), max_iterations=2)
    assert not result.converged
    assert result.iterations == 2
    assert "iteration limit" in repr(result)


LONG_RUN = """
import signal, sys, numpy as np, jax.numpy as jnp, robustune as rt
signal.signal(signal.SIGINT, signal.default_int_handler)
plant = rt.Plant(lambda t, x, u, p: jnp.sin(x) + u, dt=1, nx=1, nu=1)
problem = rt.Problem(plants=plant, policy=rt.policies.Linear(0.1), cost=rt.costs.Quadratic(1, 1),
                     starts=np.ones(({starts}, 1)), duration={steps})
signal.signal(signal.SIGALRM, signal.default_int_handler)
signal.alarm(3)
result = rt.tune(problem, method="gradient-descent", tolerance=1e-300, max_iterations=10**9)
print(result.status, result.converged, np.isfinite(result.policy.K).all())
"""


@pytest.mark.skipif(not hasattr(signal, "SIGALRM"), reason="needs an alarm to stand for Ctrl-C")
def test_ctrl_c_stops_a_kernel_that_would_run_for_hours():
    script = LONG_RUN.format(starts=5000, steps=10**9)
    done = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, timeout=60
    )
    assert done.stdout.startswith("interrupted"), done.stderr
    assert done.stdout.endswith("False True\n")


def test_ctrl_c_keeps_the_best_so_far(monkeypatch):
    problem = three_states(
        rt.policies.Linear(riccati(A, B, np.eye(3), np.eye(2))[1] * 1.2), duration=50
    )
    real, seen = problem._route.objective.hessian, []

    def interrupted_on_the_third(theta, steps):
        if len(seen) == 2:
            raise KeyboardInterrupt
        seen.append(theta)
        return real(theta, steps)

    monkeypatch.setattr(problem._route.objective, "hessian", interrupted_on_the_third)
    result = rt.tune(problem, method="newton")
    assert not result.converged
    assert_allclose(result.policy.K.ravel(), seen[1])
    assert result.cost < problem.evaluate(order=0).value


@pytest.mark.parametrize("terminal", ["1", "0"])
def test_progress_shows_in_a_terminal_only(monkeypatch, capsys, terminal):
    monkeypatch.setattr("robustune.tuning.progress._QUIET_SECONDS", 0)
    monkeypatch.setenv("TTY_COMPATIBLE", terminal)
    monkeypatch.setenv("TERM", "xterm")
    rt.tune(scalar(0.5, duration=9))
    assert ("Tuning: iteration" in capsys.readouterr().err) == (terminal == "1")


@pytest.mark.parametrize("method", ["newton", "quasi-newton", "newton-cg", "gradient-descent"])
def test_every_parameter_ends_on_a_bound(method):
    result = rt.tune(
        scalar(1.2, policy=rt.policies.Linear(0.3).bounded(K=(0, [0.5]))), method=method
    )
    assert result.converged
    assert result.policy.K == 0.5


def test_input_as_people_type_it():
    plant = rt.Plant.linear([[1]], 1, dt=np.float32(0.1))
    policy = rt.policies.Linear([0]).free("u0").fixed("u0").bounded(K=([None], [None]))
    cost = sum([0.5 * rt.costs.Quadratic(2), rt.costs.Quadratic(0, [0.25]) * 4])
    result = rt.tune(
        scalar(0, plants=(plant, rt.Plant.linear(1, 1, dt=0.1)), policy=policy, cost=cost)
    )
    assert_allclose([result.policy.K.item(), result.cost / 2], [0.618034, 1.618034], atol=1e-6)


@pytest.mark.parametrize("limit", [np.inf, 0.9])
def test_restarts_find_the_deeper_well(limit):
    problem = rt.Problem(
        plants=rt.Plant.linear(0.5, 1, dt=1),
        policy=rt.policies.Function(lambda t, y, r, p: p, np.ones(1)),
        cost=lambda s: (s.u[0] ** 2 - 1) ** 2 + 0.3 * s.u[0] + 1,
        constraints=[rt.constraints.Path(lambda s: s.u, low=-limit, high=limit)] * (limit < 1),
        starts=[[0]],
        duration=5,
    )
    wells = np.clip(np.sort(np.roots([4, 0, -4, 0.3]).real), -limit, limit)
    assert_allclose(rt.tune(problem).policy.params, wells[2])
    result = rt.tune(problem, restarts=4)
    assert result.converged
    assert_allclose(result.policy.params, wells[0])


@pytest.mark.parametrize(
    ("options", "message"),
    [({"tolerance": 10}, "below 1"), ({"method": ["newton"]}, "one of"), ({"seed": -1}, "seed")],
)
def test_a_bad_option_is_named(options, message):
    with pytest.raises(ValueError, match=message):
        rt.tune(scalar(0.5), **options)
