"""Policies with a memory that any function updates (§11)."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Self

import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import ArrayLike

from robustune.describing import inputs
from robustune.describing.inputs import counted
from robustune.describing.snapshot import shaped, snapshot
from robustune.policies.function import Function
from robustune.policies.policy import Law, Ports


class Dynamic(Function):
    """`u, next_memory = law(t, memory, y, r, params)`. In continuous time it gives the memory's rate.

    The memory is a vector that begins at `initial`, which is fixed unless freed. `policy.params` is
    `{"initial": ..., "law": params}`, and masks and bounds also take the names within `params`.
    """

    def __init__(self, law: Callable[..., Any], params: Any, *, initial: ArrayLike) -> None:
        if not callable(law):
            raise TypeError(
                f"law must be a function law(t, memory, y, r, params), but it is {law!r}."
            )
        first = inputs.array(initial, "initial")
        if first.squeeze().ndim > 1 or not first.size:
            raise ValueError(
                f"initial has shape {first.shape}, but the memory must be a flat list."
            )
        super().__init__(law, {"initial": first.reshape(-1), "law": inputs.tree(params, "params")})
        self.__dict__.update(vars(self.fixed("initial")))

    initial = property(lambda self: self._params["initial"])

    def _parts(self) -> dict[str, tuple[Any, list[int]]]:
        own = super()._parts()
        return self._named(own["law"][0]) | own

    def _law(self, ports: Ports) -> Law:
        n, nu, y = len(self.initial), ports.nu, shaped(ports.ny)

        def joined(*args: Any) -> Array:
            pair = self.law(*args)
            sizes = (
                [np.size(jnp.asarray(x)) for x in pair]
                if isinstance(pair, tuple | list)
                else "one array"
            )
            if sizes != [nu, n]:
                raise ValueError(
                    f"it must return (u, next_memory), with {counted(nu, 'number')} and {n}, "
                    f"but returns {sizes}"
                )
            return jnp.concatenate([jnp.asarray(x).ravel() for x in pair])

        args = {"t": shaped(), "memory": shaped(n), "y": y, "r": y, "params": self._params["law"]}
        law = snapshot(joined, "policy.law", args, (nu + n,), "(u, next_memory)").baked()

        def act(params: Any, k: Array, t: Array, memory: Array, y: Array, r: Array) -> Any:
            both = law(t, memory, y, r, params["law"])
            return both[:nu], both[nu:]

        return Law(
            act,
            self.initial,
            time_indexed=law.reads(0),
            snapshots=(law,),
            begins=lambda p: p["initial"],
        )


class Recurrent(Dynamic):
    """`h' = tanh(W h + U e + b)` and `u = V h' + D e + c`, for `e = y - r`. `sizes` is `(ny, hidden, nu)`.

    W begins as a rotation times 0.7, so that the memory fades, and V and D are multiplied by `scale`.
    """

    def __init__(self, sizes: Sequence[int], *, seed: int = 0, scale: float = 0.1) -> None:
        if np.shape(sizes) != (3,):
            raise ValueError(
                f"sizes is {sizes!r}, but it must be (ny, hidden, nu), as in (2, 8, 1)."
            )
        ny, n, nu = (inputs.count(size, "A layer's size", 1) for size in sizes)
        normal, scale = np.random.default_rng(seed).normal, inputs.number(scale, "scale")
        params = {
            "W": 0.7 * np.linalg.qr(normal(size=(n, n)))[0],
            "U": normal(0, ny**-0.5, (n, ny)),
            "b": np.zeros(n),
            "V": scale * normal(0, n**-0.5, (nu, n)),
            "D": scale * normal(0, ny**-0.5, (nu, ny)),
            "c": np.zeros(nu),
        }
        super().__init__(_recurrent, params, initial=np.zeros(n))

    @property
    def sizes(self) -> tuple[int, int, int]:
        nu, ny = self._params["law"]["D"].shape
        return ny, len(self.initial), nu

    @property
    def _shape(self) -> tuple[int, int]:
        return self.sizes[2], self.sizes[0]

    def _sized(self, ports: Ports, plant: str) -> Self:
        if not ports.dt or self._shape != (ports.nu, ports.ny):
            raise ValueError(
                f"The network has sizes {self.sizes}, but {plant} has {ports} and dt={ports.dt:g}. It "
                f"needs a sampled plant, and sizes that begin with {ports.ny} and end with {ports.nu}."
            )
        return self

    def __repr__(self) -> str:
        return f"Recurrent(sizes={self.sizes})"


def _recurrent(t: Array, h: Array, y: Array, r: Array, p: Any) -> tuple[Array, Array]:
    h = jnp.tanh(p["W"] @ h + p["U"] @ (y - r) + p["b"])
    return p["V"] @ h + p["D"] @ (y - r) + p["c"], h
