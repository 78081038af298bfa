"""Open-loop control."""

from __future__ import annotations

from typing import Any, Self

import numpy as np
from jax import Array
from numpy.typing import ArrayLike

from robustune.describing import inputs
from robustune.policies.blocks import Blocks
from robustune.policies.policy import Law, Policy, Ports, shown


class Sequence(Policy):
    """One control vector a step, with shape `(steps, nu)`. A flat list serves a single input."""

    def __init__(self, u: ArrayLike) -> None:
        controls = inputs.array(u, "u")
        if controls.ndim not in (1, 2) or not controls.size:
            raise ValueError(f"u has shape {controls.shape}, but it must be (steps, nu).")
        super().__init__({"u": controls.reshape(len(controls), -1)})

    @property
    def u(self) -> np.ndarray:
        return self._params["u"]

    def _inputs_for(self, ny: int) -> int:
        return self.u.shape[1]

    def _sized(self, ports: Ports, plant: str) -> Self:
        if self.u.shape[1] != ports.nu:
            raise ValueError(
                f"policy.u has shape {self.u.shape}, but {plant} has {ports}, so it needs shape "
                f"(steps, {ports.nu}).{' Try its transpose.' * (len(self.u) == ports.nu)}"
            )
        return self

    def _law(self, ports: Ports) -> Law:
        def act(params: Any, k: Array, t: Array, memory: Any, y: Array, r: Array) -> Any:
            return params["u"][k], memory

        return Law(act, time_indexed=True, steps=len(self.u), linear=True)

    def _blocks(self, ports: Ports) -> Blocks:
        return Blocks.one_a_step(self._law(ports).act, len(self.u), ["u"])

    def __repr__(self) -> str:
        return f"Sequence(u={shown(self.u)})"
