"""Each way to get a workload's derivatives, as `θ -> (value, gradient[, Hessian])` in NumPy."""

import itertools
import subprocess
import tempfile
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree

import robustune as rt


def policy_of(work):
    if work.layers:
        return rt.policies.Network(work.layers, scale=0.01)
    return rt.policies.Linear(work.K, y0=work.goal)


def first_theta(work):
    if work.layers:
        return np.concatenate([leaf.ravel() for leaf in jax.tree.leaves(policy_of(work).params)])
    return work.K.ravel()


def with_robustune(work, order, backend="native"):
    if work.matrices:
        plants = [rt.Plant.linear(*work.matrices, dt=work.dt)]
    else:
        plant = rt.Plant(
            lambda t, x, u, params: jnp.array(work.model(jnp, list(x), u, params)),
            dt=0 if work.continuous else work.dt,
            nx=len(work.Q),
            nu=len(work.R),
        )
        plant = plant.sampled(work.dt) if work.continuous else plant
        plants = [plant.with_params(tuple(row)) for row in work.vary]
    problem = rt.Problem(
        plants=plants,
        policy=policy_of(work),
        cost=rt.costs.Quadratic(work.Q, work.R, goal=work.goal),
        starts=[work.start],
        duration=work.steps * work.dt,
        backend=backend,
    )
    return lambda theta: problem.evaluate(theta, order)


def advanced(work, rates, x):
    if not work.continuous:
        return rates(x)
    k1 = rates(x)
    k2 = rates(x + work.dt / 2 * k1)
    k3 = rates(x + work.dt / 2 * k2)
    return x + work.dt / 6 * (k1 + 2 * (k2 + k3) + rates(x + work.dt * k3))


def jax_variants(work):
    """The mode of differentiation, and where the batch axis lies."""
    modes = ["reverse", "checkpoint"] + ["forward"] * (len(first_theta(work)) <= 16)
    return list(itertools.product(modes, ["first", "last"] if len(work.vary) > 1 else ["first"]))


def with_jax(work, order, mode, batch_axis, unroll=1):
    layout = jax.tree.map(np.asarray, policy_of(work).params) if work.layers else work.K
    axis = 0 if batch_axis == "first" else -1

    def one_step(gains, x, params):
        error = x - work.goal
        if work.layers:
            h = x
            for W, b in zip(gains["weights"][:-1], gains["biases"][:-1], strict=True):
                h = jnp.tanh(W @ h + b)
            u = gains["weights"][-1] @ h + gains["biases"][-1]
        else:
            u = -gains @ error
        if work.matrices:
            following = work.matrices[0] @ x + work.matrices[1] @ u
        else:
            following = advanced(work, lambda x: jnp.array(work.model(jnp, list(x), u, params)), x)
        return following, (work.Q * error**2).sum() + (work.R * u**2).sum()

    def total(theta):
        gains, step = ravel_pytree(layout)[1](theta), one_step
        x, params = work.start, work.vary[0]
        if len(work.vary) > 1:
            step = jax.vmap(one_step, (None, axis, axis), (axis, 0))
            x, params = (
                np.moveaxis(a, 0, axis) for a in (np.tile(x, (len(work.vary), 1)), work.vary)
            )

        def body(x, _):
            return step(gains, x, params)

        body = jax.checkpoint(body, prevent_cse=False) if mode == "checkpoint" else body
        return jax.lax.scan(body, x, length=work.steps, unroll=unroll)[1].sum()

    def first_order(theta):
        if mode != "forward":
            value, gradient = jax.value_and_grad(total)(theta)
        else:
            gradient, value = jax.jacfwd(lambda theta: (total(theta),) * 2, has_aux=True)(theta)
        return gradient, (value, gradient)

    def second_order(theta):
        hessian, lower = jax.jacfwd(first_order, has_aux=True)(theta)
        return *lower, hessian

    compiled = jax.jit(second_order if order == 2 else lambda theta: first_order(theta)[1])
    return lambda theta: [np.asarray(result) for result in compiled(theta)]


def with_casadi(work, order):
    """An SX step under `mapaccum` and `map`, generated as C and compiled for this processor."""
    import casadi as ca

    nx, count = len(work.Q), len(work.vary)
    x, params, theta = (
        ca.SX.sym("x", nx),
        ca.SX.sym("p", work.vary.shape[1]),
        ca.SX.sym("K", work.K.size),
    )
    error = x - work.goal
    u = -ca.reshape(theta, nx, -1).T @ error

    def rates(x):
        return ca.vertcat(*work.model(ca, *map(ca.vertsplit, (x, u, params))))

    cost = ca.dot(work.Q * error, error) + ca.dot(work.R * u, u)
    step = ca.Function("step", [x, params, theta], [advanced(work, rates, x), cost], {"cse": True})
    params, theta = ca.MX.sym("p", work.vary.shape[1]), ca.MX.sym("K", work.K.size)
    total = ca.sum2(step.mapaccum(work.steps)(work.start, params, theta)[1])
    hessian, gradient = (
        ca.hessian(total, theta) if order == 2 else (None, ca.gradient(total, theta))
    )
    results = [total, gradient, hessian][: order + 1]
    one = ca.Function("one", [params, theta], [ca.densify(result) for result in results])
    summed = one.map("summed", "serial", count, [1], list(range(order + 1)))
    whole = ca.Function("whole", [theta], summed(work.vary.T, theta))

    with tempfile.TemporaryDirectory() as folder:
        generator = ca.CodeGenerator("whole.c")
        generator.add(whole)
        source, library = generator.generate(f"{folder}/"), str(Path(folder) / "whole.so")
        flags = ["-O3", "-march=native", "-fPIC", "-shared", "-w"]
        subprocess.run(["gcc", *flags, source, "-o", library, "-lm"], check=True)
        compiled = ca.external("whole", library)
    buffer, run = compiled.buffer()  # CasADi's call with the least overhead
    given, outputs = np.empty(work.K.size), [np.empty((work.K.size,) * n) for n in range(order + 1)]
    buffer.set_arg(0, memoryview(given))
    for i, output in enumerate(outputs):
        buffer.set_res(i, memoryview(output.reshape(-1)))

    def evaluate(theta, keep=(buffer, compiled)):
        given[:] = theta
        run()
        return outputs

    return evaluate
