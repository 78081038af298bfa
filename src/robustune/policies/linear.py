"""Static linear feedback."""

from __future__ import annotations

from typing import Any, Self

import numpy as np
from jax import Array
from numpy.typing import ArrayLike

from robustune.describing import inputs
from robustune.policies.policy import Law, Policy, Ports, shown


class Linear(Policy):
    """`u = u0 - K (y - y0 - r)`. Only `K` is tuned, unless `u0` or `y0` is freed.

    `K` has a row for each input and a column for each output. With shape `(steps, nu, ny)` it is
    one gain for each step.
    """

    def __init__(self, K: ArrayLike, *, u0: ArrayLike = 0, y0: ArrayLike = 0) -> None:
        gain = inputs.array(K, "K")
        if gain.ndim > 3 or not gain.size:
            raise ValueError(f"K has shape {gain.shape}; it must be (nu, ny) or (steps, nu, ny).")
        offsets = {"u0": inputs.array(u0, "u0"), "y0": inputs.array(y0, "y0")}
        super().__init__({"K": np.atleast_2d(gain), **offsets})
        self.__dict__.update(vars(self.fixed(u0=True, y0=True)))

    @property
    def K(self) -> np.ndarray:
        return self._params["K"]

    @property
    def u0(self) -> np.ndarray:
        return self._params["u0"]

    @property
    def y0(self) -> np.ndarray:
        return self._params["y0"]

    def _sized(self, ports: Ports, plant: str) -> Self:
        shape, needed = self.K.shape[-2:], (ports.nu, ports.ny)
        if shape != needed:
            raise ValueError(
                f"policy.K has shape {self.K.shape}, but {plant} has {ports}, so u = -K y needs "
                f"shape {needed}.{' Try its transpose.' * (shape == needed[::-1])}"
            )
        u0 = inputs.vector(self.u0, "policy.u0", ports.nu, "input")
        y0 = inputs.vector(self.y0, "policy.y0", ports.ny, "output")
        return self._but(_params={"K": self.K, "u0": u0, "y0": y0})

    def _law(self, ports: Ports) -> Law:
        varying = self.K.ndim == 3

        def act(params: Any, k: Array, t: Array, memory: Any, y: Array, r: Array) -> Any:
            K = params["K"][k] if varying else params["K"]
            return params["u0"] + -(K @ (y - params["y0"] - r)), memory

        steps = len(self.K) if varying else None
        return Law(act, time_indexed=varying, steps=steps, aims_at=lambda params: params["y0"])

    def __repr__(self) -> str:
        offsets = [
            f", {name}={shown(x)}" for name in ("u0", "y0") if (x := self._params[name]).any()
        ]
        return f"Linear(K={shown(self.K)}{''.join(offsets)})"
