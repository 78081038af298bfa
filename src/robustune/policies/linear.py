"""Static linear feedback."""

from __future__ import annotations

from typing import Any, Self

import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import ArrayLike

from robustune.describing import inputs
from robustune.policies.blocks import Blocks
from robustune.policies.policy import Law, Policy, Ports, shown


class Linear(Policy):
    """`u = u0 - K (y - y0 - r)`. Only `K` is tuned, unless `u0` or `y0` is freed.

    `K` has a row for each input and a column for each output. With shape `(steps, nu, ny)` it is
    one gain for each step, and then `u0` and `y0` may have a row for each step too.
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

    @property
    def _shape(self) -> tuple[int, int]:
        return self.K.shape[-2], self.K.shape[-1]

    def _sized(self, ports: Ports, plant: str) -> Self:
        shape, needed = self.K.shape[-2:], (ports.nu, ports.ny)
        if shape != needed:
            raise ValueError(
                f"policy.K has shape {self.K.shape}, but {plant} has {ports}, so u = -K y needs "
                f"shape {needed}.{' Try its transpose.' * (shape == needed[::-1])}"
            )
        offsets = {}
        for name, size, of in (("u0", ports.nu, "input"), ("y0", ports.ny, "output")):
            given = self._params[name]
            each_step = self.K.ndim == 3 and given.shape == (len(self.K), size)
            offsets[name] = given if each_step else inputs.vector(given, f"policy.{name}", size, of)
        return self._but(_params={"K": self.K, **offsets})

    def _law(self, ports: Ports) -> Law:
        def act(params: Any, k: Array, t: Array, memory: Any, y: Array, r: Array) -> Any:
            K, u0, y0 = (
                jnp.asarray(params[name])[k] if params[name].ndim > rank else params[name]
                for name, rank in (("K", 2), ("u0", 1), ("y0", 1))
            )
            return u0 + -(K @ (y - y0 - r)), memory

        if self.K.ndim == 3:
            return Law(act, time_indexed=True, steps=len(self.K), linear=True)
        gain = None if self.u0.any() or self.y0.any() else lambda params: params["K"]
        return Law(act, aims_at=lambda params: params["y0"], gain=gain, linear=True)

    def _blocks(self, ports: Ports) -> Blocks | None:
        if self.K.ndim < 3:
            return None
        names = ["K", *(name for name in ("u0", "y0") if self._params[name].ndim == 2)]
        return Blocks.one_a_step(self._law(ports).act, len(self.K), names)

    def __repr__(self) -> str:
        offsets = [
            f", {name}={shown(x)}" for name in ("u0", "y0") if (x := self._params[name]).any()
        ]
        return f"Linear(K={shown(self.K)}{''.join(offsets)})"
