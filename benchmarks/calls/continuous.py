"""Continuous time, events, multiple shooting, collocation, MuJoCo and filters."""

import functools

import casadi
import diffrax
import jax
import jax.numpy as jnp
import mujoco
import numpy as np
from mujoco import mjx
from scipy import optimize
from scipy.integrate import odeint, solve_ivp

import robustune as rt
from calls import Call
from calls.models import COST, GAIN, STARTS, balancing, gravities, pendulums
from robustune.policies import KalmanFilter, Linear, Sequence
from robustune.tuning import collocation, multiple_shooting

FIRST = GAIN.K.ravel()


def closed(xp, x, K, g):
    """The pendulum's rates, and the cost's."""
    u = -K[0] * x[0] - K[1] * x[1]
    return [x[1], g * xp.sin(x[0]) - 0.1 * x[1] + u, x[0] ** 2 + x[1] ** 2 + 0.1 * u**2]


def every_run(count):
    """A column of the start, and a gravity, for each."""
    return np.tile(STARTS.T, count), gravities(count).repeat(len(STARTS))


@jax.jit
@jax.value_and_grad
def by_diffrax(K, starts, g):
    """All runs as one equation, which was the quickest way in benchmarks/continuous.py."""
    solution = diffrax.diffeqsolve(
        diffrax.ODETerm(lambda t, x, _: jnp.array(closed(jnp, x, K, g))),
        diffrax.Dopri8(),
        0.0,
        5.0,
        None,
        jnp.pad(starts, ((0, 1), (0, 0))),
        stepsize_controller=diffrax.PIDController(rtol=1e-7, atol=1e-7),
        adjoint=diffrax.RecursiveCheckpointAdjoint(checkpoints=128),
        max_steps=128,
    )
    return solution.ys[-1, -1].sum()


def least(both, theta):
    job = lambda theta: tuple(map(np.asarray, both(theta)))  # noqa: E731
    return optimize.minimize(job, theta, jac=True, method="L-BFGS-B", options={"ftol": 1e-10}).fun


def swinging(seconds):
    plant, still = pendulums(1, dt=0)[0], Linear([[0, -0.1]])
    return rt.simulate(plant, still, start=[2, 0], duration=seconds).x


def swinging_by_scipy(seconds):
    def rates(t, x):
        return closed(np, x, [0, -0.1], 8)[:2]

    times = np.linspace(0, seconds, 1001)
    return solve_ivp(rates, (0, seconds), [2, 0], "DOP853", times, rtol=1e-10, atol=1e-10).y.T


def reacting(t, x, u=0, p=None):
    """Robertson's reactions, whose rates span nine decades."""
    slow, fast = 0.04 * x[0] - 1e4 * x[1] * x[2], 3e7 * x[1] ** 2
    return [-slow, slow - fast, fast]


def stiff(seconds):
    plant, idle = rt.Plant(reacting, dt=0, nx=3, nu=1), Linear([[0, 0, 0]])
    return rt.simulate(plant, idle, start=[1, 0, 0], duration=seconds, stiff=True).x


def stiff_by_scipy(seconds):
    times = np.linspace(0, seconds, 1001)
    return odeint(reacting, [1, 0, 0], times, rtol=1e-8, atol=1e-13, tfirst=True)


def fall(t, x, *_):
    return [x[1], -9.81 - 0.01 * x[1] * abs(x[1])]


def height(t, x, *_):
    return x[0]


def bouncing(seconds):
    kick = rt.plants.Event(height, lambda t, x, u, p: [0, 1 - 0.8 * x[1]])
    ball = rt.Plant.hybrid(fall, kick, nx=2, nu=1)
    return rt.simulate(ball, Linear([[0, 0]]), start=[1, 0], duration=seconds).x[-1]


def bouncing_by_scipy(seconds):
    height.terminal, height.direction, t, x = True, -1, 0, [1, 0]
    while True:
        run = solve_ivp(fall, (t, seconds), x, "DOP853", events=height, rtol=1e-11, atol=1e-11)
        if run.status == 0:
            return run.y[:, -1]
        t, x = run.t[-1], [0, 1 - 0.8 * run.y[1, -1]]


def by_ipopt(unknowns, cost, gaps, first):
    options = {"print_time": False, "ipopt": {"print_level": 0, "sb": "yes", "tol": 1e-8}}
    solver = casadi.nlpsol("s", "ipopt", {"x": unknowns, "f": cost, "g": casadi.vec(gaps)}, options)
    return float(solver(x0=first, lbg=0, ubg=0)["f"])


def runge_kutta(rates, x, h, steps):
    for _ in range(steps):
        a = rates(x)
        b = rates(x + h / 2 * a)
        c = rates(x + h / 2 * b)
        x = x + h / 6 * (a + 2 * b + 2 * c + rates(x + h * c))
    return x


def shot(rates, a, b, h):
    return runge_kutta(rates, a, h / 10, 10)


def cubic(rates, a, b, h):
    middle = (a + b) / 2 + h / 8 * (rates(a) - rates(b))
    return a + h / 6 * (rates(a) + 4 * rates(middle) + rates(b))


def transcribed(cross, spans, count):
    """One span in SX, mapped over all. Its step is the longest that reaches 1e-6, found beforehand."""
    a, b, K, g = (casadi.SX.sym(name, 2 - (name == "g")) for name in "abKg")
    ends = (casadi.vertcat(x, 0) for x in (a, b))
    end = cross(lambda x: casadi.vertcat(*closed(casadi, x, K, g)), *ends, 5 / spans)
    span = casadi.Function("span", [a, b, K, g], [end[2], end[:2] - b], {"cse": True})
    starts, gs = every_run(count)
    gain, nodes = casadi.MX.sym("K", 2), casadi.MX.sym("x", 2, len(gs) * spans)
    before = casadi.horzcat(starts, nodes[:, : -len(gs)])
    costs, gaps = span.map(nodes.shape[1])(before, nodes, gain, np.tile(gs, spans)[None])
    first = np.append(FIRST, np.tile(starts, spans).T)
    return by_ipopt(casadi.vertcat(gain, casadi.vec(nodes)), casadi.sum2(costs), gaps, first)


def planned(solve, steps):
    """Open-loop inputs that hold up a pendulum."""
    problem = rt.Problem(
        plants=pendulums(1),
        policy=Sequence(np.zeros(steps)),
        cost=COST,
        starts=STARTS[:1],
        duration=0.02 * steps,
    )
    return solve(problem).cost


def planned_by_ipopt(steps):
    x, u = casadi.SX.sym("x", 2), casadi.SX.sym("u")

    def rates(x):
        return casadi.vertcat(x[1], 8 * casadi.sin(x[0]) - 0.1 * x[1] + u)

    step = casadi.Function("step", [x, u], [x.T @ x + 0.1 * u**2, runge_kutta(rates, x, 0.02, 1)])
    nodes = casadi.MX.sym("nodes", 3, steps)
    costs, ends = step.map(steps)(casadi.horzcat(STARTS[0], nodes[1:, :-1]), nodes[0, :])
    first = np.tile([0, *STARTS[0]], steps)
    return by_ipopt(casadi.vec(nodes), casadi.sum2(costs), ends - nodes[1:, :], first)


CARTPOLE = """
<mujoco><option timestep="0.01"><flag contact="disable"/></option><worldbody><body>
  <joint name="rail" type="slide" axis="1 0 0" damping="1"/><geom type="box" size="0.1 0.1 0.05" mass="1"/>
  <body><joint axis="0 1 0"/><geom type="capsule" fromto="0 0 0 0 0 0.6" size="0.02" mass="{}"/></body>
</body></worldbody><actuator><motor joint="rail"/></actuator></mujoco>
"""
TILT, BALANCE, WEIGHTS = (
    np.array([0, 0.2, 0, 0]),
    np.array([-3.0, -30, -4, -5]),
    np.array([1, 10, 0, 0]),
)


def cartpoles(count):
    loads = np.linspace(0.1, 0.6, count)
    return [mujoco.MjModel.from_xml_string(CARTPOLE.format(load)) for load in loads]


def on_mujoco(count):
    return rt.Problem(
        plants=map(rt.plants.from_mujoco, cartpoles(count)),
        policy=Linear([BALANCE]),
        cost=rt.costs.Quadratic(WEIGHTS, 0.01),
        starts=[TILT],
        duration=4,
    )


@jax.jit
@jax.value_and_grad
def by_mjx(K, models, data):
    def one(model):
        def advance(x, _):
            u = -K[None] @ x
            after = mjx.step(model, data.replace(qpos=x[:2], qvel=x[2:], ctrl=u))
            return jnp.append(after.qpos, after.qvel), WEIGHTS @ x**2 + 0.01 * u @ u

        return jax.lax.scan(advance, TILT, length=400)[1].sum()

    return jax.vmap(one)(models).sum()


def tuned_by_mjx(count):
    models = cartpoles(count)
    leaves, structure = jax.tree.flatten(mjx.put_model(models[0]))
    each = [leaves, *(jax.tree.leaves(mjx.put_model(model)) for model in models[1:])]
    stacked = jax.tree.unflatten(structure, map(np.stack, zip(*each, strict=True)))
    return least(functools.partial(by_mjx, models=stacked, data=mjx.make_data(models[0])), BALANCE)


def tuned_by_differences(count):
    runs = [(model, mujoco.MjData(model)) for model in cartpoles(count)]

    def cost(K):
        states = np.empty((len(runs), 400, 4))
        for (model, data), rows in zip(runs, states, strict=True):
            qpos, qvel, ctrl = data.qpos, data.qvel, data.ctrl
            qpos[:], qvel[:] = TILT[:2], TILT[2:]
            for x in rows:
                x[:2], x[2:] = qpos, qvel
                ctrl[0] = -K.dot(x)
                mujoco.mj_step(model, data)
        return (states**2 @ WEIGHTS + 0.01 * (states @ K) ** 2).sum()

    return optimize.minimize(cost, BALANCE, method="L-BFGS-B", options={"ftol": 1e-10}).fun


def filtering(steps):
    plant = pendulums(1)[0]
    policy = KalmanFilter(plant, GAIN, process=1, measurement=0.01)
    noise = rt.Noise(process=1, measurement=0.01)
    return rt.simulate(plant, policy, start=[0.3, 0], duration=0.02 * steps, noise=noise).x[-1]


CALLS = [
    Call(
        "evaluate, continuous: plants",
        10,
        lambda count: balancing(count, dt=0).evaluate().gradient,
        lambda count: by_diffrax(FIRST, *every_run(count))[1].block_until_ready(),
        "Diffrax",
    ),
    Call(
        "tune, continuous: plants",
        10,
        lambda count: rt.tune(balancing(count, dt=0)).cost,
        lambda count: least(lambda K: by_diffrax(K, *every_run(count)), FIRST),
        "Diffrax, L-BFGS",
    ),
    Call("simulate, continuous: seconds", 20, swinging, swinging_by_scipy, "SciPy", 1e-5),
    Call("simulate, stiff: seconds", 1000, stiff, stiff_by_scipy, "SciPy's LSODA"),
    Call("simulate, events: seconds", 20, bouncing, bouncing_by_scipy, "SciPy", 1e-5),
    Call(
        "multiple_shooting: plants",
        4,
        lambda count: multiple_shooting(balancing(count, dt=0)).cost,
        functools.partial(transcribed, shot, 32),
        "CasADi, IPOPT",
        2e-6,
    ),
    Call(
        "collocation: plants",
        1,
        lambda count: collocation(balancing(count, dt=0)).cost,
        functools.partial(transcribed, cubic, 256),
        "CasADi, IPOPT",
    ),
    *(
        Call(
            f"{solve.__name__}, open loop: steps",
            200,
            functools.partial(planned, solve),
            planned_by_ipopt,
            "CasADi, IPOPT",
        )
        for solve in (multiple_shooting, collocation)
    ),
    Call(
        "tune, MuJoCo: plants",
        1,
        lambda count: rt.tune(on_mujoco(count)).cost,
        tuned_by_mjx,
        "MJX, L-BFGS",
    ),
    Call(
        "tune, MuJoCo, beside differences: plants",
        1,
        lambda count: rt.tune(on_mujoco(count)).cost,
        tuned_by_differences,
        "MuJoCo, differences, L-BFGS",
    ),
    Call("simulate, KalmanFilter: steps", 1000, filtering),
]
