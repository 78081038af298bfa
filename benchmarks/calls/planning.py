"""`ddp` and `MPC`, from describing the problem to its answer. benchmarks/planning.py times solves alone."""

import warnings

import casadi
import crocoddyl
import jax.numpy as jnp
import numpy as np
from scipy.linalg import solve_discrete_are

import robustune as rt
from calls import Call, models

with warnings.catch_warnings(action="ignore"):  # of its optional features
    import do_mpc

Quadratic, Sequence = rt.costs.Quadratic, rt.policies.Sequence
START, DT, HORIZON, SAMPLES = np.array([0.3, 0]), 0.02, 20, 100


def unicycle(steps):
    def f(t, x, u, params):
        return x + 0.1 * jnp.array([u[0] * jnp.cos(x[2]), u[0] * jnp.sin(x[2]), u[1]])

    problem = rt.Problem(
        plants=rt.Plant(f, dt=0.1, nx=3, nu=2),
        policy=Sequence(np.zeros((steps, 2))),
        cost=Quadratic(50, 0.5),
        terminal=Quadratic(50),
        starts=[[-1, -1, 1]],
        duration=0.1 * steps,
    )
    return rt.ddp(problem).cost


def their_unicycle(steps):
    """The model is Crocoddyl's own, already compiled from C++."""
    model = crocoddyl.ActionModelUnicycle()
    model.costWeights = np.array([10.0, 1])
    problem = crocoddyl.ShootingProblem(np.array([-1.0, -1, 1]), [model] * steps, model)
    problem.nthreads = 1
    solver = crocoddyl.SolverFDDP(problem)
    solver.solve()
    return solver.cost


def pendulum(x, u, g, sin=np.sin):
    """A step of `models.swing` by Euler's method."""
    return [x[0] + DT * x[1], x[1] + DT * (g * sin(x[0]) - 0.1 * x[1] + u[0])]


def pendulums(count):
    plant = rt.Plant(lambda t, x, u, g: pendulum(x, u, g, jnp.sin), dt=DT, nx=2, nu=1)
    return [plant.with_params(g) for g in models.gravities(count)]


def one_sequence(count):
    problem = rt.Problem(
        plants=pendulums(count),
        policy=Sequence(np.zeros(50)),
        cost=models.COST,
        starts=[START],
        duration=50 * DT,
    )
    return rt.ddp(problem, limits=(-5, 5)).cost


def their_sequence(count):
    """Single shooting, which is linear in the number of plants and beats Fatrop here."""
    u, g = casadi.SX.sym("u", 50), casadi.SX.sym("g")
    x, cost = START, 0
    for k in range(50):
        x, cost = pendulum(x, u[k], g, casadi.sin), cost + x[0] ** 2 + x[1] ** 2 + 0.1 * u[k] ** 2
    each, u = casadi.Function("cost", [u, g], [cost]).map(count), casadi.MX.sym("u", 50)
    nlp = {"x": u, "f": casadi.sum2(each(u, models.gravities(count)[None]))}
    quiet = {"print_time": False, "ipopt": {"print_level": 0, "sb": "yes"}}
    return float(casadi.nlpsol("plan", "ipopt", nlp, quiet)(lbx=-5, ubx=5)["f"])


def closed_loop(step, plant, x):
    """The summed squares of the state."""
    total = 0
    for _ in range(SAMPLES):
        x = np.array(plant(x, np.ravel(step(x))))
        total += x @ x
    return total


def with_do_mpc(stage, nx, nu, values, limit, goal=0, warm=True):
    """`stage(x, u, p)` is the next state and the cost. Each of the `values` is a p and its terminal weight.

    The models share the first input. The result takes a start, and gives a step from a fresh controller.
    """
    model = do_mpc.model.Model("discrete", "SX")
    x, u = model.set_variable("_x", "x", (nx, 1)), model.set_variable("_u", "u", (nu, 1))
    p, P = model.set_variable("_p", "p"), model.set_variable("_p", "P", (nx, nx))
    following, cost = stage(x, u, p)
    model.set_rhs("x", following)
    model.set_expression("stage", cost)
    model.set_expression("terminal", casadi.bilin(P, x - casadi.DM(goal), x - casadi.DM(goal)))
    model.setup()
    mpc = do_mpc.controller.MPC(model)
    mpc.set_param(
        n_horizon=HORIZON, n_robust=1, t_step=DT, store_lagr_multiplier=False, store_solver_stats=[]
    )
    mpc.settings.supress_ipopt_output()
    if warm:
        options = {"warm_start_init_point": "yes", "mu_init": 1e-8}
        options |= dict.fromkeys(("warm_start_bound_push", "warm_start_mult_bound_push"), 1e-9)
        mpc.settings.nlpsol_opts.update({f"ipopt.{name}": x for name, x in options.items()})
    mpc.set_objective(lterm=model.aux["stage"], mterm=model.aux["terminal"])
    mpc.set_rterm(u=0)
    mpc.bounds["lower", "_u", "u"], mpc.bounds["upper", "_u", "u"] = -limit, limit
    template = mpc.get_p_template(len(values))
    for i, (own, weight) in enumerate(values):
        template["_p", i, "p"], template["_p", i, "P"] = own, weight
    mpc.set_p_fun(lambda t: template)
    mpc.setup()

    def begun(start):
        mpc.reset_history()
        mpc.x0, mpc.u0 = start, np.zeros(nu)
        mpc.set_initial_guess()
        return lambda x: mpc.make_step(x[:, None])

    return begun


def priced(following, x, u):
    return following, casadi.sumsqr(x) + 0.1 * casadi.sumsqr(u)


def weight(A, B):
    return solve_discrete_are(A, B, np.eye(len(A)), 0.1 * np.eye(B.shape[1]))


def balancing(count):
    mpc = rt.MPC(pendulums(count), models.COST, horizon=HORIZON * DT, limits=(-5, 5), shared=DT)
    return closed_loop(mpc.step, lambda x, u: pendulum(x, u, 10), START)


def their_balancing(count):
    values = [
        (g, weight(np.eye(2) + DT * np.array([[0, 1], [g, -0.1]]), np.array([[0], [DT]])))
        for g in models.gravities(count)
    ]

    def stage(x, u, g):
        return priced(casadi.vertcat(*pendulum(x, u, g, casadi.sin)), x, u)

    step = with_do_mpc(stage, 2, 1, values, 5)(START)
    return closed_loop(step, lambda x, u: pendulum(x, u, 10), START)


def dense(states):
    A, B = models.dense(max(states, 5))
    return A[:states, :states], B[:states]


def regulating(states):
    A, B = dense(states)
    mpc = rt.MPC(rt.Plant.linear(A, B, dt=1), models.COST, horizon=HORIZON, limits=(-1, 1))
    return closed_loop(mpc.step, lambda x, u: A @ x + B @ u, np.ones(states))


def their_regulating(states):
    A, B = dense(states)

    def stage(x, u, p):
        return priced(casadi.DM(A) @ x + casadi.DM(B) @ u, x, u)

    step = with_do_mpc(stage, *B.shape, [(0, weight(A, B))], 1)(np.ones(states))
    return closed_loop(step, lambda x, u: A @ x + B @ u, np.ones(states))


CALLS = [
    Call("ddp: steps", 200, unicycle, their_unicycle, "Crocoddyl"),
    Call("ddp, one sequence: plants", 10, one_sequence, their_sequence, "CasADi with IPOPT"),
    Call("MPC, built and run 100 steps: models", 3, balancing, their_balancing, "do-mpc", 1e-4),
    Call("MPC, the same: states", 2, regulating, their_regulating, "do-mpc", 1e-4),
]
