import runpy
from pathlib import Path
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy.optimize import lsq_linear, minimize

import robustune as rt
from robustune import compiler
from robustune.planning import box, ddp
from robustune.requirements import Overshoot, constraints

example = SimpleNamespace(**runpy.run_path(str(Path(__file__).parents[2] / "examples/swing_up.py")))
Sequence, Linear, Quadratic = rt.policies.Sequence, rt.policies.Linear, rt.costs.Quadratic
A = np.array([[1, 0.1, 0], [0, 0.9, 0.2], [0.1, 0, 1.05]])
B = np.array([[0, 0.1], [0.2, 0], [0.1, 0.3]])
STEPS = 12


def linear(**changes):
    given = {
        "plants": [rt.Plant.linear(A, B, dt=1)],
        "policy": Sequence(np.zeros((STEPS, 2))),
        "cost": Quadratic(1, [0.1, 0.2]),
        "starts": [[2, -1, 1]],
        "duration": STEPS,
    }
    return rt.Problem(**given | changes)


def scalar(a, steps, cost, **more):
    plant, policy = rt.Plant.linear(a, 1, dt=1), Sequence(np.zeros(steps))
    return rt.Problem(
        plants=[plant], policy=policy, cost=cost, starts=[[1]], duration=steps, **more
    )


def theta_of(problem, result):
    return problem.but(policy=result.policy).theta


def assert_is_a_minimum(problem, result):
    """By the sweeps that `tune` uses, which share no recursion with DDP."""
    value, gradient, hessian = problem.evaluate(theta_of(problem, result), order=2)
    assert result.converged
    assert_allclose(result.cost, value, rtol=1e-9)
    assert np.linalg.eigvalsh(hessian)[0] > 0
    assert gradient @ np.linalg.solve(hessian, gradient) < 1e-10 * abs(value)


def test_the_pendulums_three_optima(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    example.main()
    printed = capsys.readouterr().out
    for cost in ("3.538642665", "3.538477093", "2.452036424"):
        assert f"{cost}, converged" in printed
    assert (tmp_path / "swing_up.png").stat().st_size > 10_000


def test_the_swing_up_and_its_gains(backend):
    result = ddp(example.swing_up(backend=backend), guess=example.three_swings())
    run = result.trajectory()
    assert_allclose(result.cost, 3.538642665, rtol=3e-10)
    assert_allclose(run.u[0], -1.0106285, atol=2e-6)
    assert_allclose(run.x[[64, 147, 236], 0], [-0.3868, 0.9044, -1.4540], atol=1e-4)
    assert_allclose(result.gains[-1], [[9.637054, 2.490313]], rtol=1e-4)
    assert result.iterations == len(result.history) < 10
    assert result.history[-1].cost == pytest.approx(result.cost, rel=1e-14)
    again = ddp(example.swing_up(), guess=run)
    assert_allclose(again.cost, result.cost)
    assert result.status == "converged" and result.stable is None and "Converged" in repr(result)


def test_gains_are_the_optimums_slope_and_hold_another_plant():
    def solved(start):
        problem = example.swing_up(starts=[start])
        return ddp(problem, guess=example.three_swings(), tolerance=1e-15)

    result = solved([0, 0])
    slope = (solved([1e-4, 0]).policy.u[0] - solved([-1e-4, 0]).policy.u[0]) / 2e-4
    assert_allclose(-result.gains[0, :, 0], slope, rtol=1e-4)
    heavy = example.PLANT.with_params(1.1)
    ends = [
        rt.simulate(heavy, policy, start=[0, 0], duration=5).x[-1, 0]
        for policy in (result.feedback, result.policy)
    ]
    assert abs(ends[0] - np.pi) < 0.02 < 1 < abs(ends[1] - np.pi)


def test_ilqr_reaches_the_same_optimum_in_more_steps():
    def unicycle(t, x, u, params):
        return x + 0.1 * jnp.array([u[0] * jnp.cos(x[2]), u[0] * jnp.sin(x[2]), u[1]])

    problem = rt.Problem(
        plants=[rt.Plant(unicycle, dt=0.1, nx=3, nu=2)],
        policy=Sequence(np.zeros((200, 2))),
        cost=Quadratic(50, 0.5),
        terminal=Quadratic(50),
        starts=[[-1, -1, 1]],
        duration=20,
    )
    exact, plain = ddp(problem), ddp(problem, method="ilqr")
    assert_allclose([exact.cost, plain.cost], 250.104608, rtol=2e-9)
    assert exact.converged and plain.converged and exact.iterations < plain.iterations
    short = ddp(problem, max_iterations=2)
    assert not short.converged and short.iterations == 2 and "iteration limit" in short.status


def test_a_linear_problem_takes_one_step_to_riccatis_gains_on_every_state():
    plant, cost = rt.Plant.linear(A, B, dt=1).with_delay(2), Quadratic(1, [0.1, 0.2])
    result = ddp(linear(plants=[plant], terminal=Quadratic(3)))
    wanted = rt.lqr(plant, cost, duration=STEPS, terminal=Quadratic(3))
    assert result.iterations == 1
    assert_allclose(result.gains, wanted.K, atol=1e-9)
    assert_allclose(result.cost, wanted.value([2, -1, 1, 0, 0, 0, 0]))
    with pytest.raises(ValueError, match="need every state"):
        _ = result.feedback


def test_one_sequence_for_unlike_plants_scenarios_weights_and_a_discount():
    def bent(t, x, u, gain):
        return A @ jnp.sin(x) + gain * B @ jnp.tanh(u[:2]) + 0.01 * t + u[2]

    nonlinear = rt.Plant(bent, dt=1, nx=3, nu=2, nw=1, params=1.0)
    delayed = rt.Plant.linear(A, np.c_[B, np.ones(3)], dt=1, nw=1).with_delay(1)
    problem = linear(
        plants=[nonlinear, delayed, nonlinear.with_params(0.7)],
        starts=None,
        scenarios=[
            rt.Scenario(start=[1, 0, 0], reference=lambda t: [0.1 * t, 0, 0]),
            rt.Scenario(start=[0, 1, 0], disturbance=0.05),
        ],
        cost=rt.costs.Tracking(1, 0.3) + (lambda s: jnp.sum((s.x_next - s.x) ** 2)),
        terminal=lambda s: jnp.cosh(s.x[0]),
        weights=[[1, 2], [0.5, 1], [3, 0]],
        discount=0.9,
    )
    result = ddp(problem)
    assert_is_a_minimum(problem, result)
    assert result.gains is None and result.iterations < 10
    for i in (1, 2):
        run = rt.simulate(
            problem.plants[i], result.policy, scenario=problem.scenarios[1], duration=12
        )
        assert_allclose(result.trajectory(i, 1).x, run.x, atol=1e-12)
    alone = problem.but(plants=[delayed], weights=[[0.5, 1]], policy=result.policy)
    assert_allclose(result.plant_costs[1], alone.evaluate(order=0).value)


def test_many_trajectories():
    plants = [rt.Plant.linear(A, gain * B, dt=1) for gain in np.linspace(0.5, 1.5, 6)]
    problem = linear(plants=plants, starts=[[2, -1, 1], [1, 0, 1]])
    result = ddp(problem)
    assert_is_a_minimum(problem, result)
    assert result.iterations == 1


def test_shared_gains_over_enough_starts_are_riccatis():
    problem = linear(
        policy=Linear(np.zeros((STEPS, 2, 3))), starts=np.eye(3), terminal=Quadratic(3)
    )
    wanted = rt.lqr(
        problem.plants[0], Quadratic(1, [0.1, 0.2]), duration=STEPS, terminal=Quadratic(3)
    )
    result = ddp(problem)
    assert result.converged
    assert_allclose(result.policy.K, wanted.K, atol=1e-4)
    assert_allclose(result.cost, np.trace(wanted.P[0]), rtol=1e-10)


@pytest.mark.parametrize("kind", ["Linear", "Timed"])
def test_affine_policies_over_nonlinear_plants(kind):
    plant = rt.Plant(
        lambda t, x, u, b: jnp.array([x[0] + 0.2 * x[1], x[1] + 0.2 * (jnp.sin(x[0]) + b * u[0])]),
        dt=1,
        nx=2,
        nu=1,
        params=1.0,
        observe=lambda t, x, w, b: jnp.sin(x[:1]) + x[1:],
    )
    K, u = np.ones((8, 1, 1)), np.zeros((8, 1))
    policy = Linear(K, u0=u, y0=0.1).free("u0") if kind == "Linear" else rt.policies.Timed(u, K)
    problem = linear(
        plants=[plant, plant.with_params(1.5)],
        policy=policy,
        cost=Quadratic(1, 0.1),
        starts=[[1, 0], [-0.5, 0.2]],
        duration=7,
        terminal=Quadratic(5),
    )
    result = ddp(problem)
    value, gradient, _ = problem.evaluate(theta_of(problem, result))
    assert result.converged and result.iterations < 25
    assert_allclose(value, result.cost)
    assert abs(gradient).max() < 1e-5
    assert result.policy.K[7] == 1 != result.policy.K[6]  # the last row is past the duration


def test_an_affine_policy_on_one_trajectory_gets_the_feedback_gains():
    policy = Linear(np.ones((STEPS, 2, 3)), u0=np.zeros((STEPS, 2)), y0=[1, 2, 3]).free("u0")
    problem, plain = linear(policy=policy), ddp(linear())
    result = ddp(problem)
    assert_allclose(result.policy.K, plain.gains, atol=1e-8)
    assert_allclose(result.gains, plain.gains, atol=1e-8)
    assert_allclose(problem.evaluate(theta_of(problem, result), order=0).value, plain.cost)


def test_problems_that_share_their_code_keep_their_own_offsets():
    for y0 in ([1, 2, 3], [0, -1, 0]):
        policy = Linear(np.ones((STEPS, 2, 3)), u0=np.zeros((STEPS, 2)), y0=y0).free("u0")
        result = ddp(linear(policy=policy))
        run = result.trajectory()
        law = result.policy.u0 - (result.policy.K @ (run.x[:-1] - y0)[..., None])[..., 0]
        assert_allclose(law, ddp(linear()).policy.u, atol=1e-8)


def test_limits_bounds_and_fixed_entries_match_bounded_least_squares(backend):
    first, mask = np.zeros((STEPS, 2)), np.zeros((STEPS, 2), bool)
    first[3, 1], mask[3, 1] = 0.25, True
    problem = linear(policy=Sequence(first).fixed(u=mask).bounded(u=(-1.2, None)), backend=backend)
    result = ddp(problem, limits=([-2, -1], 0.3))
    _, g, H = problem.but(backend="native").evaluate(order=2)
    root = np.linalg.cholesky(H).T
    low = np.broadcast_to([-1.2, -1], first.shape)[~mask]
    wanted = lsq_linear(root, -np.linalg.solve(root.T, g), (low, 0.3), method="bvls").x
    assert result.converged and result.policy.u[3, 1] == 0.25
    assert_allclose(result.policy.u[~mask], wanted, atol=1e-6)
    assert (result.policy.u >= [-1.2, -1]).all() and (result.policy.u <= 0.3).all()
    assert not result.gains[result.policy.u == -1].any() and (result.policy.u == -1).any()


_MINIMUM = compiler.compile(lambda H, g, *room: box.minimum(H, g, H[:, :1], room), [None] * 4)


@settings(max_examples=60)
@given(st.sampled_from([1, 2, 4, 9]), st.integers(0, 10**6))
def test_the_step_within_a_box(n, seed):
    rng = np.random.default_rng(seed)
    root, wish = rng.normal(size=(n + 1, n)), 3 * rng.normal(size=n + 1)
    low, high = -rng.choice([0, 0.5, np.inf], n), rng.choice([1e-3, 1, np.inf], n)
    found = _MINIMUM(root.T @ root, -root.T @ wish, low, high)
    assert found.convex
    assert_allclose(found.shift, lsq_linear(root, wish, (low, high), "bvls", 1e-14).x, atol=1e-8)


def test_a_plants_saturation_is_found_as_a_limit_unless_the_cost_wants_more():
    plain = scalar(1.02, 70, Quadratic(1, 0.1))
    saturated = plain.but(plants=[plain.plants[0].with_saturation((-0.5, 0.5))])
    result = ddp(saturated)
    assert result.converged
    assert_allclose(result.cost, ddp(plain, limits=(-0.5, 0.5)).cost)
    greedy = ddp(saturated.but(cost=Quadratic(0, 1, u_goal=2)))
    assert_allclose(greedy.policy.u, 2)


def test_constraints_match_slsqp():
    def states(theta, gain):
        x = [np.array([2.0, -1, 1])]
        for u in theta.reshape(-1, 2):
            x.append(A @ x[-1] + gain * B @ u)
        return np.array(x)

    plants = [rt.Plant.linear(A, gain * B, dt=1) for gain in (1, 1.2)]
    rules = [
        constraints.Path(lambda s: s.x[1], low=-1.05),
        constraints.Path(lambda s: s.u @ s.u, high=9),
        constraints.Terminal(lambda s: s.x[:2], equals=[0.2, 0], plants=1),
        constraints.Path(lambda s: s.x[2], low=0, penalty=2),
    ]
    problem = linear(plants=plants, constraints=rules)
    wanted = minimize(
        lambda theta: problem.evaluate(theta)[:2],
        problem.theta,
        jac=True,
        method="SLSQP",
        tol=1e-12,
        constraints=[
            {
                "type": "ineq",
                "fun": lambda p: np.r_[states(p, 1)[:, 1], states(p, 1.2)[:, 1]] + 1.05,
            },
            {"type": "ineq", "fun": lambda p: 9 - (p.reshape(-1, 2) ** 2).sum(1)},
            {"type": "eq", "fun": lambda p: states(p, 1.2)[-1, :2] - [0.2, 0]},
        ],
    )
    result = ddp(problem)
    assert result.converged
    assert_allclose(result.cost, wanted.fun, rtol=1e-7)
    assert result.met and rt.validate(problem.but(policy=result.policy)).holds
    assert_allclose(result.multipliers[2][1, 0], -wanted.multipliers[:2], rtol=1e-4)
    assert result.multipliers[3] is None and not result.multipliers[2][0].any()


def test_a_constraint_that_cannot_be_met_is_named():
    rule = constraints.Terminal(lambda s: s.x, equals=3)
    result = ddp(scalar(0.5, 70, Quadratic(1, 1), constraints=[rule]), limits=(-1, 1))
    assert not result.converged and not result.met
    assert "constraints[0] is missed by 1 at step 70 on plants[0]" in result.status


def test_gains_on_states_that_die_away_converge():
    problem = scalar(1.02, 70, Quadratic(1, 0.1))
    result = ddp(problem.but(policy=Linear(np.zeros((70, 1, 1))), starts=[[1], [-2]]))
    assert result.converged and result.iterations < 25
    assert_allclose(result.cost, 5 * rt.lqr(problem.plants[0], Quadratic(1, 0.1)).P, rtol=1e-10)


def test_limits_on_a_shared_affine_policy_hold_on_every_trajectory():
    policy = Linear(np.zeros((70, 1, 1)), u0=np.zeros((70, 1))).free("u0")
    single = scalar(1.02, 70, Quadratic(1, 0.1))
    result = ddp(single.but(policy=policy, starts=[[1], [-2]]), limits=(-0.5, 0.5))
    assert result.converged and result.met
    assert_allclose([result.trajectory(0, i).u[0, 0] for i in (0, 1)], [-0.5, 0.5], atol=1e-8)
    alone = [ddp(single.but(starts=[[x]]), limits=(-0.5, 0.5)).cost for x in (1, -2)]
    assert_allclose(result.cost, sum(alone), rtol=1e-7)


def test_the_first_rollout_overflows():
    result = ddp(scalar(1.5, 2000, Quadratic(1, 1)))
    assert result.converged and "needs feedback" in result.status
    assert_allclose([result.cost, result.gains[0].item()], [2.63019932, 1.08679955], rtol=1e-8)


def test_a_cost_convex_in_each_block_but_not_jointly():
    cross = Quadratic(1, 1, 2)  # x² + u² + 4xu
    unbounded = ddp(scalar(0.5, 10, cross))
    assert not unbounded.converged and "no lower limit" in unbounded.status
    problem = scalar(0.5, 10, cross + (lambda s: s.u[0] ** 4))
    assert_is_a_minimum(problem, ddp(problem))


def test_a_saddle_is_left():
    problem = scalar(0, 5, lambda s: (s.u[0] ** 2 - 1) ** 2)  # level at u = 0
    result = ddp(problem)
    assert result.converged
    assert_allclose(abs(result.policy.u), 1)


def test_idle_inputs_and_exact_fits_converge():
    result = ddp(scalar(0.5, 6, Quadratic(0), terminal=Quadratic(1, goal=0.3)))
    assert result.converged
    assert_allclose(result.trajectory().x[-1], 0.3)


def test_a_model_with_a_while_loop():
    def root(t, x, u, params):
        def better(r):
            return (r + (2 + x[0] ** 2) / r) / 2

        return jax.lax.while_loop(lambda r: abs(better(r) - r) > 1e-15, better, 1.0) + u

    given = {
        "policy": Sequence(np.zeros(5)),
        "cost": Quadratic(1, 1),
        "starts": [[1]],
        "duration": 5,
    }
    closed = rt.Plant(lambda t, x, u, params: jnp.sqrt(2 + x**2) + u, dt=1, nx=1, nu=1)
    results = [ddp(linear(plants=[p], **given)) for p in (rt.Plant(root, dt=1, nx=1, nu=1), closed)]
    assert_allclose(results[0].policy.u, results[1].policy.u, atol=1e-7)


def test_jumps_and_nan_are_not_called_converged():
    jump = ddp(scalar(0.5, 3, lambda s: (s.u[0] - 1) ** 2 + 5.0 * (s.u[0] > 0.5)))
    assert not jump.converged and "stalled" in jump.status
    undefined = ddp(scalar(0.5, 3, lambda s: jnp.log(-1 - s.u[0] ** 2)))
    assert not undefined.converged and undefined.cost == np.inf and undefined.gains is None
    assert np.isfinite(undefined.policy.u).all()


@pytest.mark.parametrize(
    ("changes", "options", "message"),
    [
        ({"policy": Linear(np.zeros((2, 3)))}, {}, "own parameters for each step"),
        ({"policy": Linear(np.zeros((2, 3))), "duration": None}, {}, "duration"),
        ({"policy": Linear(np.zeros((STEPS, 2, 3))).free("u0")}, {}, "all steps share it"),
        ({"policy": Sequence(np.zeros((STEPS, 2))).fixed("u")}, {}, "Every parameter"),
        (
            {"policy": Sequence(np.ones((STEPS, 2))).bounded(u=(1, 2))},
            {"limits": (0, 0.5)},
            "outside",
        ),
        ({"cost": lambda s: jnp.sum(s.params["u"] ** 2)}, {}, "reads the policy's parameters"),
        ({"noise": rt.Noise(start=1)}, {}, "without noise"),
        ({"plants": [rt.Plant.linear(A, B, dt=0)], "policy": Linear(B.T)}, {}, "continuous"),
        ({"combine": "worst"}, {}, "combine='worst'"),
        ({"requirements": [Overshoot(10)]}, {}, "cannot meet `requirements`"),
        ({"starts": np.ones((300, 3))}, {}, "900 states"),
        ({}, {"guess": np.zeros((3, STEPS + 1))}, "transpose"),
        ({}, {"limits": (1, -1)}, "Swap them"),
        ({}, {"limits": ([0, 0, 0], 1)}, "one for each input"),
        ({}, {"method": "newton"}, "'ddp' or 'ilqr'"),
        ({}, {"tolerance": -1.0}, "tolerance"),
    ],
)
def test_refusals(changes, options, message):
    problem = linear(**changes)
    with pytest.raises((ValueError, TypeError), match=message):
        ddp(problem, **options)
