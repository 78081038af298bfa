"""MuJoCo models as plants, through MJX."""

from __future__ import annotations

import contextlib
import copy
import functools
import io
import os
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from robustune.describing import extras, inputs
from robustune.describing.leaves import Literal
from robustune.plants.models import runge_kutta
from robustune.plants.plant import Plant

_TURNS = {0: 3, 1: 0}  # where the quaternion begins in a free joint's qpos, and in a ball joint's


def from_mujoco(model: Any, *, dt: float | None = None, sensors: bool = False) -> Plant:
    """A MuJoCo model as a plant, whose state is `(qpos, qvel, act)` and whose input is `ctrl`.

    Args:
        model: An `MjModel`, an `MjSpec`, the path of an MJCF or URDF file, or its text.
        dt: A whole number of the model's timesteps, one by default.
        sensors: Whether the output is the model's `sensordata`, with no input applied, and not the state.

    Models that differ only in their numbers are compiled once.
    """
    mujoco, mjx = extras.require("mujoco", "mujoco"), _mjx()
    model = _own_copy(model, mujoco)
    if not model.nu or (sensors and not model.nsensordata):
        raise ValueError(
            f"The model has no {'<sensor>' if model.nu else '<actuator>'}. Add one to it."
        )
    step = float(model.opt.timestep)
    dt = step if dt is None else inputs.number(dt, "dt", positive=True)
    substeps, left = inputs.samples(dt, step, "dt")
    if left or not substeps:
        raise ValueError(
            f"dt is {dt:g} s, but it must be a whole number of the model's timestep, {step:g} s."
        )

    # Derivatives are those of the constraints' exact solution, so the solver has to reach it.
    model.opt.solver, model.opt.iterations = mujoco.mjtSolver.mjSOL_NEWTON, 100
    model.opt.ls_iterations, model.opt.tolerance = 50, min(model.opt.tolerance, 1e-10)
    try:
        converted, data = mjx.put_model(model), mjx.make_data(model)
    except NotImplementedError as lacking:
        raise ValueError(f"MJX cannot run this model: {lacking}") from None
    if _by_runge_kutta(converted, data) and (model.nq != model.nv or model.na):
        raise ValueError(
            "The model has constraints and RK4, with ball joints, free joints or activations, which "
            'together have no exact derivatives. Set <option integrator="implicitfast"/>.'
        )
    leaves, structure = jax.tree.flatten((converted, data))
    arrays = [np.asarray(leaf) for leaf in leaves]
    varies = [x.dtype == float and x.size and np.isfinite(x).all() for x in arrays]
    fixed = tuple(
        None if own else (x.tobytes(), x.dtype, x.shape)
        for x, own in zip(arrays, varies, strict=True)
    )
    f, observe = _functions(structure, fixed, substeps)
    # The step never reads these, but a checkpoint tells models apart by their numbers.
    options = model.opt.integrator, model.opt.cone, model.opt.disableflags, model.opt.enableflags
    kinds = np.concatenate([options, model.jnt_type, model.geom_type], dtype=float)
    numbers = [x for x, own in zip(arrays, varies, strict=True) if own]
    return Plant(
        f,
        dt=dt,
        nx=model.nq + model.nv + model.na,
        nu=model.nu,
        params=tuple(map(Literal, [*numbers, kinds])),
        observe=observe if sensors else None,
    )


def _mjx(part: str = "") -> Any:
    with contextlib.redirect_stdout(io.StringIO()):  # it lists the optional backends that it lacks
        return extras.require(f"mujoco.mjx{part}", "mujoco")


def _own_copy(model: Any, mujoco: Any) -> Any:
    if isinstance(model, mujoco.MjSpec):
        return model.copy().compile()
    if isinstance(model, mujoco.MjModel):
        return copy.copy(model)
    if isinstance(model, str) and "<" in model:
        return mujoco.MjModel.from_xml_string(model)
    if isinstance(model, str | os.PathLike):
        return mujoco.MjModel.from_xml_path(os.path.expanduser(model))
    raise TypeError(
        f"model is a {type(model).__name__}, but it must be an MjModel, an MjSpec, a path or MJCF text."
    )


@functools.lru_cache(maxsize=32)
def _functions(
    structure: Any, fixed: tuple[Any, ...], substeps: int
) -> tuple[Callable[..., Array], ...]:
    """The same ones for every model of a structure, which are then traced once."""

    def placed(x: Array, params: Any) -> tuple[Any, Any]:
        numbers = iter(jax.tree.leaves(params))
        leaves = [
            next(numbers) if x is None else jnp.asarray(np.frombuffer(*x[:2]).reshape(x[2]))
            for x in fixed
        ]
        model, data = jax.tree.unflatten(structure, leaves)
        qpos, qvel, act = jnp.split(x, [model.nq, model.nq + model.nv])
        for kind, first in zip(model.jnt_type, model.jnt_qposadr, strict=True):
            if kind in _TURNS:  # MuJoCo takes a quaternion of zeros as no turn, and MJX does not
                w = first + _TURNS[kind]
                qpos = qpos.at[w].add(jnp.where((qpos[w : w + 4] == 0).all(), 1.0, 0.0))
        return model, data.replace(qpos=qpos, qvel=qvel, act=act)

    @jax.jit
    def mujoco(t: Array, x: Array, u: Array, params: Any) -> Array:
        def advance(x: Array, _: None) -> tuple[Array, None]:
            model, data = placed(x, params)
            return _step(model, data.replace(ctrl=u)), None

        return lax.scan(advance, x, length=substeps, unroll=substeps <= 2)[0]

    @jax.jit
    def observe(t: Array, x: Array, w: Array, params: Any) -> Array:
        mjx = _mjx()
        model, data = placed(x, params)
        data = _forward(model, data)
        for sense in (mjx.sensor_pos, mjx.sensor_vel, mjx.sensor_acc):
            data = sense(model, data)
        return data.sensordata

    return mujoco, observe


def _step(model: Any, data: Any) -> Array:
    mjx = _mjx()

    def rates(t: Array, x: Array) -> Array:
        qpos, qvel = jnp.split(x, 2)
        return jnp.append(qvel, _forward(model, data.replace(qpos=qpos, qvel=qvel)).qacc)

    if _by_runge_kutta(model, data):
        return runge_kutta(rates, 0.0, jnp.append(data.qpos, data.qvel), model.opt.timestep)
    integrate = {"EULER": mjx.euler, "RK4": mjx.rungekutta4, "IMPLICITFAST": mjx.implicit}
    data = integrate[model.opt.integrator.name](model, _forward(model, data))
    return jnp.concatenate([data.qpos, data.qvel, data.act])


def _by_runge_kutta(model: Any, data: Any) -> bool:
    """Whether MJX's own RK4 would call its solver, past `_forward`."""
    return model.opt.integrator.name == "RK4" and data._impl.nefc > 0


def _forward(model: Any, data: Any) -> Any:
    """As `mjx.forward`, with the acceleration differentiated as the root of the balance of forces.

    The solver's own iterations cannot be reversed, and at rest it takes none, so their derivative is wrong.
    """
    mjx, inverse = _mjx(), _mjx("._src.inverse")  # `mjx.inverse` would repeat every stage
    for stage in (mjx.fwd_position, mjx.fwd_velocity, mjx.fwd_actuation, mjx.fwd_acceleration):
        data = stage(model, data)
    if not data._impl.nefc:
        return data.replace(qacc=data.qacc_smooth)

    def accelerating(qacc: Array) -> Any:
        return inverse.inv_constraint(model, data.replace(qacc=qacc))

    def balance(qacc: Array) -> Array:
        return mjx.mul_m(model, data, qacc) - data.qfrc_smooth - accelerating(qacc).qfrc_constraint

    def solved(*_: Any) -> Array:
        return mjx.solve(model, data).qacc

    def divided(slope: Callable[[Array], Array], force: Array) -> Array:
        return jax.scipy.linalg.cho_solve(
            (jnp.linalg.cholesky(jax.jacfwd(slope)(force)), True), force
        )

    return accelerating(lax.custom_root(balance, data.qacc_smooth, solved, divided))
