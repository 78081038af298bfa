"""Linear feedback with states of its own."""

from __future__ import annotations

from typing import Any, Self

import numpy as np
from jax import Array
from numpy.typing import ArrayLike

from robustune.describing import inputs
from robustune.policies.policy import Law, Policy, Ports, shown


class StateSpace(Policy):
    """`ξ' = A ξ + B (y - r)` and `u = -(C ξ + D (y - r))`, from ξ = 0.

    It runs in the plant's time base, so ξ' is dξ/dt if the plant has `dt=0`. All four matrices are
    tuned, except that a `D` left out is zero and fixed.
    """

    def __init__(
        self, A: ArrayLike, B: ArrayLike, C: ArrayLike, D: ArrayLike | None = None
    ) -> None:
        a, b, c = (inputs.array(M, name) for M, name in zip((A, B, C), "ABC", strict=True))
        a = np.atleast_2d(a)
        n = len(a)
        b, c = b.reshape(n, -1) if b.ndim < 2 and (b.size == n or n == 1) else b, np.atleast_2d(c)
        if a.shape != (n, n) or not n or b.ndim != 2 or len(b) != n or c.shape[1:] != (n,):
            raise ValueError(
                f"A, B and C have shapes {a.shape}, {b.shape} and {c.shape}, but a controller with n "
                "states needs (n, n), (n, ny) and (nu, n). For n = 0, use policies.Linear."
            )
        shape, d = (len(c), b.shape[1]), np.atleast_2d(inputs.array(0 if D is None else D, "D"))
        if d.shape != shape and (d.size > 1 or d.any()):
            raise ValueError(f"D has shape {d.shape}, but C and B give it shape {shape}.")
        super().__init__({"A": a, "B": b, "C": c, "D": np.broadcast_to(d, shape)})
        self.__dict__.update(vars(self.fixed(D=D is None)))

    A = property(lambda self: self._params["A"])
    B = property(lambda self: self._params["B"])
    C = property(lambda self: self._params["C"])
    D = property(lambda self: self._params["D"])

    def _sized(self, ports: Ports, plant: str) -> Self:
        if self.D.shape != (ports.nu, ports.ny):
            raise ValueError(
                f"The policy's B and C have shapes {self.B.shape} and {self.C.shape}, but {plant} has "
                f"{ports}, so they need {(len(self.A), ports.ny)} and {(ports.nu, len(self.A))}."
            )
        return self

    def _law(self, ports: Ports) -> Law:
        def act(p: Any, k: Array, t: Array, memory: Array, y: Array, r: Array) -> Any:
            return -(p["C"] @ memory + p["D"] @ (y - r)), p["A"] @ memory + p["B"] @ (y - r)

        def gain(p: Any) -> np.ndarray:
            return np.block([[p["D"], p["C"]], [-p["B"], -p["A"]]])

        return Law(act, np.zeros(len(self.A)), aims_at=lambda _: np.zeros(ports.ny), gain=gain)

    def _system(self) -> tuple[np.ndarray, ...]:
        return self.A, self.B, self.C, self.D

    def __repr__(self) -> str:
        return f"StateSpace({', '.join(f'{name}={shown(M)}' for name, M in self._params.items())})"
