"""Feedback that is linear in its gains, on nonlinear features of the error."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Self

import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import ArrayLike

from robustune.describing import inputs
from robustune.policies.policy import Law, Limits, Policy, Ports

#: Each is smooth, and defined for every number. `xp` is NumPy or its JAX twin.
FUNCTIONS: dict[str, Callable[[Any, Any], Any]] = {
    "sin": lambda xp, a: xp.sin(a),
    "cos": lambda xp, a: xp.cos(a),
    "tanh": lambda xp, a: xp.tanh(a),
    "exp": lambda xp, a: xp.exp(-a * a),
    "log": lambda xp, a: xp.log(1 + a * a),
    "sqrt": lambda xp, a: xp.sqrt(1 + a * a),
}
_WRITTEN = {"exp": "exp(-({})²)", "log": "log(1 + ({})²)", "sqrt": "sqrt(1 + ({})²)"}

Term = tuple[Any, ...]


class Features(Policy):
    """`u = u0 - K φ`, clipped to `limits`. φ is `y - r - y0`, followed by a value for each term.

    A term is `("*", i, j)` for φ[i] φ[j], or `(name, i)`: "sin", "cos" or "tanh" of φ[i], "exp" for
    exp(-φ[i]²), "log" for log(1 + φ[i]²), or "sqrt" for sqrt(1 + φ[i]²). It may use earlier terms.
    `K` has a row for each input and a column for each entry of φ. `u0` and `K` are tuned.
    """

    terms: tuple[Term, ...]
    y0: np.ndarray
    limits: Limits | None

    def __init__(
        self,
        K: ArrayLike,
        terms: Sequence[Term] = (),
        *,
        u0: ArrayLike = 0,
        y0: ArrayLike = 0,
        limits: Any = None,
    ) -> None:
        gain = np.atleast_2d(inputs.array(K, "K"))
        ny = gain.shape[1] - len(terms)
        if gain.ndim != 2 or ny < 1:
            raise ValueError(
                f"K has shape {gain.shape}, but it needs a row for each input, and a column for each "
                f"output and for each of the {len(terms)} terms."
            )
        for i, term in enumerate(terms):
            name, *operands = term if isinstance(term, tuple | list) and term else [None]
            needed = 2 if name == "*" else 1 if isinstance(name, str) and name in FUNCTIONS else -1
            if len(operands) != needed or not all(j in range(ny + i) for j in operands):
                raise ValueError(
                    f"terms[{i}] is {term!r}, but it must be ('*', i, j) or (name, i), with a name "
                    f"among {list(FUNCTIONS)} and numbers from 0 to {ny + i - 1}."
                )
        super().__init__({"K": gain, "u0": inputs.vector(u0, "u0", len(gain), "input")})
        self.__dict__.update(
            terms=tuple((name, *map(int, operands)) for name, *operands in terms),
            y0=inputs.vector(y0, "y0", ny, "output"),
            limits=Limits.of(limits),
        )

    @property
    def K(self) -> np.ndarray:
        return self._params["K"]

    @property
    def u0(self) -> np.ndarray:
        return self._params["u0"]

    @property
    def names(self) -> list[str]:
        """Of the entries of φ."""
        names = [f"e{i}" for i in range(len(self.y0))]
        for name, *operands in self.terms:
            form = "{}·{}" if name == "*" else _WRITTEN.get(name, name + "({})")
            names.append(form.format(*(names[i] for i in operands)))
        return names

    @property
    def _shape(self) -> tuple[int, int]:
        return len(self.K), len(self.y0)

    def _features(self, error: Any, xp: Any = jnp) -> list[Any]:
        """For one y - r, or for each in an array."""
        values = list((error - self.y0).T)
        for term in self.terms:
            values.append(evaluated(term, values, xp))
        return values

    def _sized(self, ports: Ports, plant: str) -> Self:
        if self._shape != (ports.nu, ports.ny):
            raise ValueError(
                f"policy.K has shape {self.K.shape}, but {plant} has {ports}, so with "
                f"{len(self.terms)} terms it needs shape {(ports.nu, ports.ny + len(self.terms))}."
            )
        if self.limits:
            self.limits.require_size(ports.nu)
        return self

    def _law(self, ports: Ports) -> Law:
        def act(params: Any, k: Array, t: Array, memory: Any, y: Array, r: Array) -> Any:
            u = params["u0"] - params["K"] @ jnp.stack(self._features(y - r))
            return self.limits.clip(u) if self.limits else u, memory

        return Law(act, bends=self.limits is not None)

    def __repr__(self) -> str:
        limits = f", limits={self.limits!r}" if self.limits else ""
        return f"Features({', '.join(self.names)}{limits})"


def evaluated(term: Term, values: Sequence[Any], xp: Any) -> Any:
    name, first, *second = term
    return values[first] * values[second[0]] if second else FUNCTIONS[name](xp, values[first])
