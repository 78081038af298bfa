"""Reading systems made with python-control or `scipy.signal`."""

from __future__ import annotations

import functools
from typing import Any

import jax.numpy as jnp
import numpy as np

from robustune.algebra.systems import System
from robustune.describing import inputs
from robustune.describing.snapshot import shaped, snapshot


def library_of(system: Any) -> str:
    for kind in type(system).__mro__:
        if (library := kind.__module__.split(".")[0]) in ("control", "scipy") and hasattr(
            system, "dt"
        ):
            return library
    raise TypeError(
        f"The system is a {type(system).__name__}, but it must come from python-control or "
        "scipy.signal. For matrices, use Plant.linear."
    )


def time_base(system: Any, dt: float | None) -> float:
    own = 0 if library_of(system) == "scipy" and system.dt is None else system.dt
    if own is None or own is True:
        if dt is None or (own is True and not dt):
            raise ValueError(
                f"The system's time base is unspecified (its dt is {own}). Give it one, or pass "
                f"dt= in seconds{', with 0 for continuous time' * (own is None)}."
            )
        return dt
    if dt is not None and dt != own:
        raise ValueError(
            f"The system has dt={own:g}, but dt={dt:g} was given. To sample it, use .sampled(dt)."
        )
    return own


def realised(system: Any) -> System:
    """A transfer function, or zeros and poles, in state space."""
    if hasattr(system, "gain"):  # section by section, so that no long polynomial blurs the poles
        from scipy.signal import zpk2sos

        if len(system.zeros) > len(system.poles):
            raise ValueError("The system has more zeros than poles, so it has no state space.")
        sections = zpk2sos(
            system.zeros, system.poles, 1, pairing="minimal", analog=system.dt is None
        )
        gain = System.gain(inputs.array(system.gain, "The gain").reshape(1, 1))
        return functools.reduce(System.then, (System.ratio(s[:3], s[3:]) for s in sections), gain)
    if not hasattr(system, "num"):
        raise TypeError(
            f"A {type(system).__name__} has no equations to run. Fit a model to it first."
        )
    if library_of(system) == "scipy":
        pairs = [[(top, system.den)] for top in np.atleast_2d(system.num)]
    else:
        pairs = [list(zip(*row, strict=True)) for row in zip(system.num, system.den, strict=True)]
    found = System.table(
        [
            [System.ratio(*(inputs.array(p, "A polynomial") for p in pair)) for pair in row]
            for row in pairs
        ]
    )
    if not len(found.A):
        raise ValueError("The system is a plain gain, so u = policy(y) would be an algebraic loop.")
    return found


def equations(system: Any, nw: int) -> dict[str, Any]:
    """`Plant`'s arguments for one of python-control's nonlinear systems."""
    if getattr(system, "updfcn", None) is None or system.nstates is None or system.ninputs is None:
        raise ValueError(
            "The system needs an update function, and its numbers of states and inputs."
        )
    nx, nu, params = system.nstates, system.ninputs - nw, inputs.tree(dict(system.params), "params")

    def observe(t: Any, x: Any, w: Any, params: Any) -> Any:
        return system.outfcn(t, x, jnp.concatenate([jnp.zeros(nu), w]), params)

    if system.outfcn is not None:
        args = {"t": shaped(), "x": shaped(nx), "u": shaped(nu), "params": params}
        output = snapshot(
            lambda t, x, u, p: system.outfcn(t, x, jnp.concatenate([u, jnp.zeros(nw)]), p),
            "The system's output function",
            args,
            None,
            "a vector",
        )
        if output.reads(2):
            raise ValueError(
                "The system's output depends directly on its input, so u = policy(y) would be an "
                "algebraic loop. Model the sensor's lag as a state."
            )
    return {
        "f": system.updfcn,
        "nx": nx,
        "nu": nu,
        "params": params,
        "observe": system.outfcn and observe,
    }
