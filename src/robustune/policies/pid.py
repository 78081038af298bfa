"""Proportional, integral and derivative action."""

from __future__ import annotations

from typing import Any, Self

import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import ArrayLike

from robustune.describing import inputs
from robustune.policies.policy import Law, Limits, Policy, Ports, shown

_ANTI_WINDUP = ("back-calculation", "conditional", None)


class PID(Policy):
    """`u = kp (b r - y) + ki ∫ (r - y) + kd s / (tf s + 1) (c r - y)`, clipped to `limits`.

    The integral is forward Euler and the derivative backward Euler, both from rest. `tf` is the
    derivative's filter time in seconds, and may be 0 once sampled. Only the three gains are tuned,
    unless `tf`, `b` or `c` is freed. With several inputs, input i answers output i, and each
    parameter is one number for all or one for each.

    While `u` is clipped, "back-calculation" draws the integral towards the limit with time constant
    kp / ki, and "conditional" stops it if the error would wind it further.
    """

    limits: Limits | None
    anti_windup: str | None

    def __init__(
        self,
        kp: ArrayLike,
        ki: ArrayLike,
        kd: ArrayLike,
        *,
        tf: ArrayLike,
        b: ArrayLike = 1,
        c: ArrayLike = 1,
        limits: Any = None,
        anti_windup: str | None = "back-calculation",
    ) -> None:
        given = {"kp": kp, "ki": ki, "kd": kd, "tf": tf, "b": b, "c": c}
        super().__init__({name: inputs.array(value, name) for name, value in given.items()})
        if (self.tf < 0).any():
            raise ValueError(f"tf is {self.tf}, but a filter time must be at least 0.")
        if anti_windup not in _ANTI_WINDUP:
            raise ValueError(
                f"anti_windup is {anti_windup!r}, but it must be one of {_ANTI_WINDUP}."
            )
        self.__dict__.update(vars(self.fixed("tf", "b", "c").bounded(tf=(0, None))))
        self.__dict__.update(limits=Limits.of(limits), anti_windup=anti_windup)

    kp = property(lambda self: self._params["kp"][()])
    ki = property(lambda self: self._params["ki"][()])
    kd = property(lambda self: self._params["kd"][()])
    tf = property(lambda self: self._params["tf"][()])
    b = property(lambda self: self._params["b"][()])
    c = property(lambda self: self._params["c"][()])

    def _sized(self, ports: Ports, plant: str) -> Self:
        if ports.ny != ports.nu:
            raise ValueError(
                f"A PID has one output to watch for each input, but {plant} has {ports}. Choose "
                "which with PID(...).on(0), or give the plant a C or an `observe`."
            )
        if not ports.dt and np.any((self.tf == 0) & (self.kd != 0)):
            raise ValueError("In continuous time a derivative needs a filter. Give tf above 0.")
        if self.limits:
            self.limits.require_size(ports.nu)
        params = {
            name: inputs.vector(value, f"policy.{name}", ports.nu, "input") if value.ndim else value
            for name, value in self._params.items()
        }
        return self._but(_params=params)

    @property
    def _shape(self) -> tuple[int, int]:
        return (max(value.size for value in self._params.values()),) * 2

    def _inputs_for(self, ny: int) -> int:
        return ny

    def _law(self, ports: Ports) -> Law:
        dt, n, limits = ports.dt, ports.nu, self.limits

        def act(p: Any, k: Array, t: Array, memory: Array, y: Array, r: Array) -> Any:
            integral, filtered = memory[:n], memory[n:]
            lag = p["tf"] + dt if dt else jnp.where(p["tf"] > 0, p["tf"], 1.0)
            slope = (p["c"] * r - y - filtered) / lag
            derivative = p["kd"] * slope if dt else jnp.where(p["tf"] > 0, p["kd"] * slope, 0.0)
            wanted = p["kp"] * (p["b"] * r - y) + integral + derivative
            u, winding = limits.clip(wanted) if limits else wanted, p["ki"] * (r - y)
            if limits and self.anti_windup == "conditional":
                winding = jnp.where(winding * (wanted - u) > 0, 0.0, winding)
            elif limits and self.anti_windup:
                winding += _tracking_rate(p["kp"], p["ki"], dt) * (u - wanted)
            rates = jnp.concatenate([winding, slope])
            return u, memory + dt * rates if dt else rates

        def idle(p: Any) -> np.ndarray:
            unused = p["ki"] == 0, (p["kd"] == 0) | (p["tf"] + dt == 0)
            return np.concatenate([np.broadcast_to(part, n) for part in unused])

        return Law(
            act,
            np.zeros(2 * n),
            aims_at=lambda _: np.zeros(n),
            idle=idle,
            linear=not limits,
            bends=bool(limits),
        )

    def __repr__(self) -> str:
        usual = {"b": 1, "c": 1}
        parts = [
            f"{name}={shown(self._params[name])}"
            for name in ("kp", "ki", "kd", "tf", "b", "c")
            if np.any(self._params[name] != usual.get(name))
        ]
        if self.limits:
            parts += [f"limits={self.limits}", f"anti_windup={self.anti_windup!r}"]
        return f"PID({', '.join(parts)})"


def _tracking_rate(kp: Array, ki: Array, dt: float) -> Array:
    """ki / kp, eased so that one step never overshoots the limit. With no integral action it is zero."""
    span = abs(kp) + (dt or 1e-3) * abs(ki)
    return abs(ki) / jnp.where(span > 0, span, 1.0)
