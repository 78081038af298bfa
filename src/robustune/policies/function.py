"""Feedback through any differentiable function."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from robustune.describing import inputs
from robustune.describing.snapshot import shaped, snapshot
from robustune.policies.policy import Law, Policy, Ports, shown


class Function(Policy):
    """`u = law(t, y, r, params)`, written with `jax.numpy`. `params` is any pytree of arrays.

    In `fixed`, `free` and `bounded`, the names are the keys or fields of `params`, or `params` for
    the whole of it.
    """

    law: Callable[..., Any]

    def __init__(self, law: Callable[..., Any], params: Any) -> None:
        if not callable(law):
            raise TypeError(f"law must be a function law(t, y, r, params), but it is {law!r}.")
        super().__init__(inputs.tree(params, "params"))
        self.__dict__["law"] = law

    def _law(self, ports: Ports) -> Law:
        args = {"t": shaped(), "y": shaped(ports.ny), "r": shaped(ports.ny), "params": self._params}
        meaning = f"{inputs.counted(ports.nu, 'number')}, one for each input of the plant"
        law = snapshot(self.law, "policy.law", args, (ports.nu,), meaning).baked()

        def act(params: Any, k: Array, t: Array, memory: Any, y: Array, r: Array) -> Any:
            return law(t, y, r, params), memory

        return Law(act, time_indexed=law.reads(0), snapshots=(law,))

    def __repr__(self) -> str:
        params = repr(jax.tree.map(lambda leaf: _Shown(shown(leaf)), self._params))
        return f"{type(self).__name__}({getattr(self.law, '__name__', 'law')}, params={params})"


class _Shown(str):
    __repr__ = str.__str__


class Network(Function):
    """A fully connected network from `y - r` to `u`: tanh on each hidden layer, none on the last.

    `sizes` is `(ny, *hidden, nu)`. The parameters are `weights` and `biases`, each a list with an
    array a layer. Biases start at zero. Weights are drawn with variance 1 / inputs, and those of
    the last layer are multiplied by `scale`, so that the first rollout is gentle.
    """

    def __init__(self, sizes: Sequence[int], *, seed: int = 0, scale: float = 0.1) -> None:
        if np.ndim(sizes) != 1 or len(sizes) < 2:
            raise ValueError(
                f"sizes is {sizes!r}, but it must be (ny, *hidden, nu), as in (4, 16, 1)."
            )
        sizes = [inputs.count(size, "A layer's size", 1) for size in sizes]
        rng = np.random.default_rng(seed)
        weights = [rng.normal(0, n**-0.5, (m, n)) for n, m in itertools.pairwise(sizes)]
        weights[-1] *= inputs.number(scale, "scale")
        super().__init__(_network, {"weights": weights, "biases": [np.zeros(n) for n in sizes[1:]]})

    @property
    def sizes(self) -> tuple[int, ...]:
        weights = self._params["weights"]
        return weights[0].shape[1], *map(len, weights)

    @property
    def _shape(self) -> tuple[int, int]:
        return self.sizes[-1], self.sizes[0]

    def _sized(self, ports: Ports, plant: str) -> Self:
        if (self.sizes[0], self.sizes[-1]) != (ports.ny, ports.nu):
            raise ValueError(
                f"The network has sizes {self.sizes}, but {plant} has {ports}, so they must begin "
                f"with {ports.ny} and end with {ports.nu}."
            )
        return self

    def __repr__(self) -> str:
        return f"Network(sizes={self.sizes})"


def _network(t: Array, y: Array, r: Array, params: Any) -> Array:
    *hidden, (W_last, b_last) = zip(params["weights"], params["biases"], strict=True)
    h = y - r
    for W, b in hidden:
        h = jnp.tanh(W @ h + b)
    return W_last @ h + b_last
