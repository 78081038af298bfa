"""MuJoCo models as plants, through MJX."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from robustune.describing import extras, inputs
from robustune.describing.leaves import Literal
from robustune.plants.plant import Plant


def from_mujoco(model: Any, *, dt: float | None = None, sensors: bool = False) -> Plant:
    """From an `MjModel`, the path of an MJCF file, or its text.

    The state is `(qpos, qvel, act)` and the input is `ctrl`. The output is the state or, with
    `sensors`, the model's `sensordata` with no input applied. `dt` is a whole number of the model's
    timesteps, one by default. Models that differ only in their numbers are compiled once.
    """
    mujoco, mjx = (extras.require(name, "mujoco") for name in ("mujoco", "mujoco.mjx"))
    if isinstance(model, str) and "<" in model:
        model = mujoco.MjModel.from_xml_string(model)
    elif isinstance(model, str | os.PathLike):
        model = mujoco.MjModel.from_xml_path(os.path.expanduser(model))
    elif not isinstance(model, mujoco.MjModel):
        raise TypeError(
            f"model is a {type(model).__name__}, but it must be an MjModel, a path or MJCF text."
        )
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

    leaves, structure = jax.tree.flatten((mjx.put_model(model), mjx.make_data(model)))
    arrays = [np.asarray(leaf) for leaf in leaves]
    varies = [x.dtype == float and x.size and np.isfinite(x).all() for x in arrays]
    fixed = tuple(
        None if own else (x.tobytes(), x.dtype, x.shape)
        for x, own in zip(arrays, varies, strict=True)
    )
    f, observe = _functions(structure, fixed, substeps)
    return Plant(
        f,
        dt=dt,
        nx=model.nq + model.nv + model.na,
        nu=model.nu,
        params=tuple(Literal(x) for x, own in zip(arrays, varies, strict=True) if own),
        observe=observe if sensors else None,
    )


@functools.lru_cache(maxsize=32)
def _functions(
    structure: Any, fixed: tuple[Any, ...], substeps: int
) -> tuple[Callable[..., Array], ...]:
    """The same ones for every model of a structure, which are then traced once."""
    mjx = extras.require("mujoco.mjx", "mujoco")

    def placed(x: Array, params: Any) -> tuple[Any, Any]:
        numbers = iter(jax.tree.leaves(params))
        leaves = [
            next(numbers) if x is None else jnp.asarray(np.frombuffer(*x[:2]).reshape(x[2]))
            for x in fixed
        ]
        model, data = jax.tree.unflatten(structure, leaves)
        qpos, qvel, act = jnp.split(x, [model.nq, model.nq + model.nv])
        return model, data.replace(qpos=qpos, qvel=qvel, act=act)

    def f(t: Array, x: Array, u: Array, params: Any) -> Array:
        def advance(x: Array, _: None) -> tuple[Array, None]:
            model, data = placed(x, params)
            data = mjx.step(model, data.replace(ctrl=u))
            return jnp.concatenate([data.qpos, data.qvel, data.act]), None

        return jax.lax.scan(advance, x, length=substeps)[0] if substeps > 1 else advance(x, None)[0]

    def observe(t: Array, x: Array, w: Array, params: Any) -> Array:
        return mjx.forward(*placed(x, params)).sensordata

    return f, observe
