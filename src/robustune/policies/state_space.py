"""Linear feedback with states of its own."""

from __future__ import annotations

from typing import Any, Self

import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import ArrayLike

from robustune.describing import inputs
from robustune.policies.policy import Law, Policy, Ports, shown


class StateSpace(Policy):
    """`ξ' = A ξ + B (y - r)` and `u = -(C ξ + D (y - r))`, from ξ = 0.

    It runs in the plant's time base, so ξ' is dξ/dt if the plant has `dt=0`. All four matrices are
    tuned, except that a `D` left out is zero and fixed. A gain `Ki`, shaped like `D`, adds
    `-Ki ∫ (y - r)` to `u`. It is tuned too, but its integrators stay integrators.
    """

    def __init__(
        self,
        A: ArrayLike,
        B: ArrayLike,
        C: ArrayLike,
        D: ArrayLike | None = None,
        *,
        Ki: ArrayLike | None = None,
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
        params, shape = {"A": a, "B": b, "C": c}, (len(c), b.shape[1])
        for name, given in (("D", 0 if D is None else D), *[("Ki", Ki)] * (Ki is not None)):
            M = np.atleast_2d(inputs.array(given, name))
            if M.shape != shape and (M.size > 1 or M.any()):
                raise ValueError(f"{name} has shape {M.shape}, but C and B give it shape {shape}.")
            params[name] = np.broadcast_to(M, shape)
        super().__init__(params)
        self.__dict__.update(vars(self.fixed(D=D is None)))

    A = property(lambda self: self._params["A"])
    B = property(lambda self: self._params["B"])
    C = property(lambda self: self._params["C"])
    D = property(lambda self: self._params["D"])
    Ki = property(lambda self: self._params.get("Ki"))

    @property
    def _shape(self) -> tuple[int, int]:
        return self.D.shape

    def _sized(self, ports: Ports, plant: str) -> Self:
        if self.D.shape != (ports.nu, ports.ny):
            raise ValueError(
                f"The policy's B and C have shapes {self.B.shape} and {self.C.shape}, but {plant} has "
                f"{ports}, so they need {(len(self.A), ports.ny)} and {(ports.nu, len(self.A))}."
            )
        return self

    def _law(self, ports: Ports) -> Law:
        n, added = len(self.A), 0 if self.Ki is None else ports.nu

        def blocks(p: Any, xp: Any) -> tuple[Any, Any, Any]:
            """A, B and C, with an integrator for each input."""
            if not added:
                return p["A"], p["B"], p["C"]
            unit, gap = np.eye(added), np.zeros((n, added))
            A = xp.block([[p["A"], gap], [gap.T, unit * bool(ports.dt)]])
            return A, xp.vstack([p["B"], p["Ki"]]), xp.hstack([p["C"], unit * (ports.dt or 1)])

        def act(p: Any, k: Array, t: Array, memory: Array, y: Array, r: Array) -> Any:
            A, B, C = blocks(p, jnp)
            return -(C @ memory + p["D"] @ (y - r)), A @ memory + B @ (y - r)

        def gain(p: Any) -> np.ndarray:
            A, B, C = blocks(p, np)
            return np.block([[p["D"], C], [-B, -A]])

        return Law(
            act, np.zeros(n + added), aims_at=lambda _: np.zeros(ports.ny), gain=gain, linear=True
        )

    def __repr__(self) -> str:
        return f"StateSpace({', '.join(f'{name}={shown(M)}' for name, M in self._params.items())})"
