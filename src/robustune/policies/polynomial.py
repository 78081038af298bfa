"""Controllers of one input and one output, given by polynomials."""

from __future__ import annotations

from typing import Any, ClassVar, Self

import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import ArrayLike

from robustune.describing import inputs
from robustune.policies.policy import Law, Limits, Policy, Ports, shown


class _Polynomials(Policy):
    """`R u = T r - S y`, in observer form. R's first coefficient sets the scale, so it is fixed."""

    integral: bool
    limits: Limits | None
    _poles: ClassVar[str]  # the name of R
    _shape = (1, 1)

    def __init__(self, polynomials: dict[str, ArrayLike], integral: bool, limits: Any) -> None:
        super().__init__({name: _coefficients(p, name) for name, p in polynomials.items()})
        R = self._params[self._poles]
        if not R[0]:
            raise ValueError(
                f"{self._poles} is {shown(R)}, but its first coefficient must not be 0."
            )
        ends = np.isin(np.arange(len(R)), [0, len(R) - 1] if integral else [0])
        self.__dict__.update(vars(self.fixed(**{self._poles: ends})))
        self.__dict__.update(integral=bool(integral), limits=Limits.of(limits))

    def _sides(self, params: Any) -> tuple[Any, Any]:
        """S and T, with as many leading zeros as they need."""
        raise NotImplementedError

    def _sized(self, ports: Ports, plant: str) -> Self:
        if (ports.ny, ports.nu) != (1, 1):
            raise ValueError(
                f"{type(self).__name__} has one input and one output, but {plant} has {ports}. Choose "
                "an output with .on(0), or use policies.StateSpace."
            )
        R = self._params[self._poles]
        if self.integral and abs(R.sum() if ports.dt else R[-1]) > 1e-5 * abs(R).max():
            raise ValueError(
                f"integral=True keeps a root of {self._poles} at {'1' if ports.dt else '0'}, but "
                f"{shown(R)} has none. Try np.convolve({self._poles}, [1, {-1 if ports.dt else 0}])."
            )
        if self.limits:
            self.limits.require_size(1)
        return self._holding(self._params, ports)

    def _holding(self, params: Any, ports: Ports) -> Self:
        R = inputs.array(self._rooted(params[self._poles], ports.dt, np), self._poles)
        return self._but(_params={**params, self._poles: R})

    def _rooted(self, R: Any, dt: float, xp: Any = jnp) -> Any:
        """With integral action, the last coefficient follows from the others."""
        return xp.append(R[:-1], -R[:-1].sum() if dt else 0.0) if self.integral else R

    def _law(self, ports: Ports) -> Law:
        order = max(map(len, self._params.values())) - 1

        def act(params: Any, k: Array, t: Array, memory: Any, y: Array, r: Array) -> Any:
            given = self._rooted(params[self._poles], ports.dt), *self._sides(params)
            R, S, T = (jnp.append(p, np.zeros(order + 1 - len(p))) for p in given)
            sums = T * r - S * y + jnp.append(jnp.asarray(memory), 0.0)
            u = self.limits.clip(sums[:1] / R[0]) if self.limits else sums[:1] / R[0]
            return u, sums[1:] - R[1:] * u if order else memory

        memory = np.zeros(order) if order else ()
        return Law(
            act,
            memory,
            aims_at=lambda _: np.zeros(1),
            linear=not self.limits,
            bends=bool(self.limits),
        )

    def _shown(self, *names: str) -> str:
        parts = [f"{name}={shown(self._params[name])}" for name in names]
        parts += ["integral=True"] * self.integral + [f"limits={self.limits}"] * bool(self.limits)
        return f"{type(self).__name__}({', '.join(parts)})"


class RST(_Polynomials):
    """`R(q⁻¹) u = T(q⁻¹) r - S(q⁻¹) y`, with coefficients from q⁰ on. It starts from rest.

    Every coefficient but R's first is tuned. `integral=True` keeps R(1) = 0. `limits` clips `u`,
    and the recursion remembers the clipped value, so nothing winds up.
    """

    _poles = "R"

    def __init__(
        self,
        R: ArrayLike,
        S: ArrayLike,
        T: ArrayLike,
        *,
        integral: bool = False,
        limits: Any = None,
    ) -> None:
        super().__init__({"R": R, "S": S, "T": T}, integral, limits)

    R = property(lambda self: self._params["R"])
    S = property(lambda self: self._params["S"])
    T = property(lambda self: self._params["T"])

    def _sized(self, ports: Ports, plant: str) -> Self:
        if not ports.dt:
            raise ValueError(
                f"RST is discrete, but {plant} is continuous. Sample the plant, or use "
                "policies.TransferFunction."
            )
        return super()._sized(ports, plant)

    def _sides(self, params: Any) -> tuple[Any, Any]:
        return params["S"], params["T"]

    def __repr__(self) -> str:
        return self._shown("R", "S", "T")


class TransferFunction(_Polynomials):
    """`u = C (r - y)`, where C is a ratio of polynomials in s or z, with the highest power first.

    It runs in the plant's time base. Every coefficient but the denominator's first is tuned.
    `integral=True` keeps the denominator's root at s = 0 or z = 1.
    """

    _poles = "denominator"

    def __init__(
        self, numerator: ArrayLike, denominator: ArrayLike, *, integral: bool = False
    ) -> None:
        top, bottom = (
            _coefficients(numerator, "numerator"),
            _coefficients(denominator, "denominator"),
        )
        bottom = np.trim_zeros(bottom, "f") if bottom.any() else bottom
        top = top if top[: -len(bottom)].any() else top[-len(bottom) :]  # without its padding
        super().__init__({"numerator": top, "denominator": bottom}, integral, None)
        if len(self.numerator) > len(self.denominator):
            raise ValueError(
                f"The numerator has {len(self.numerator)} coefficients and the denominator "
                f"{len(self.denominator)}. A controller cannot have more zeros than poles: add a filter."
            )

    numerator = property(lambda self: self._params["numerator"])
    denominator = property(lambda self: self._params["denominator"])

    def _sides(self, params: Any) -> tuple[Any, Any]:
        lead = np.zeros(len(self.denominator) - len(self.numerator))
        return (jnp.append(lead, params["numerator"]),) * 2

    def __repr__(self) -> str:
        return self._shown("numerator", "denominator")


def _coefficients(value: ArrayLike, name: str) -> np.ndarray:
    given = inputs.array(value, name)
    if given.squeeze().ndim > 1 or not given.size:
        raise ValueError(f"{name} has shape {given.shape}, but it must be a list of coefficients.")
    return given.reshape(-1)
