"""Collections of simple policies (§5, §7, §8), and the one that goes by the clock."""

from __future__ import annotations

import math
from typing import Any, Self

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from numpy.typing import ArrayLike

from robustune.describing import inputs
from robustune.describing.inputs import counted
from robustune.policies.blocks import Blocks, Index, taken
from robustune.policies.policy import Law, Limits, Policy, Ports


class Local(Policy):
    """`u = Σ w_j (u_j - K_j (y - r - c_j))` over the pieces j in use, clipped to `limits`.

    Each kind has its own weights w and centres c. Without `K` the pieces are constant. `u` has
    shape `(*shape, nu)` and `K` has `(*shape, nu, ny)`; one value serves every piece.
    """

    shape: tuple[int, ...]  #: of the collection
    limits: Limits | None
    _outputs: int | None = None  # how many it must see, if its layout tells

    def __init__(
        self, shape: tuple[int, ...], u: ArrayLike, K: ArrayLike | None, limits: Any, **more: Any
    ) -> None:
        params = {"u": _by_piece(u, "u", shape)}
        if K is not None:
            gain = inputs.array(K, "K")
            if gain.shape == shape and gain.ndim <= 2 and gain.shape[-1] == self._outputs != 1:
                gain = np.broadcast_to(gain, shape + shape)  # one gain, not a number for each piece
            params["K"] = _by_piece(gain, "K", shape)
        super().__init__(params | more)
        self.__dict__.update(shape=shape, limits=Limits.of(limits))

    @property
    def u(self) -> np.ndarray:
        return self._params["u"]

    @property
    def K(self) -> np.ndarray | None:
        return self._params.get("K")

    def _find(self, k: Array, error: Array) -> tuple[Index, Any]:
        """The pieces in use, and whole numbers that spare `_weigh` the search."""
        raise NotImplementedError

    def _weigh(self, rows: Any, found: Any, k: Array, error: Array) -> tuple[Any, Array]:
        """For each piece in use, w and y - r - c."""
        raise NotImplementedError

    @property
    def _at_once(self) -> int:
        return 1

    @property
    def _returns(self) -> bool:
        return True

    def _blocks(self, ports: Ports) -> Blocks:
        def act(rows: Any, found: Any, k: Array, error: Array) -> Array:
            weights, offsets = self._weigh(rows, found, k, error)
            each = rows["u"]
            if "K" in rows:
                each = each - (rows["K"] * offsets[:, None, :]).sum(axis=2)
            u = (weights[:, None] * each).sum(axis=0)
            return self.limits.clip(u) if self.limits else u

        names = tuple(self._params)
        return Blocks(self.shape, names, self._find, act, self._at_once, self._returns)

    def _law(self, ports: Ports) -> Law:
        return Law(self._blocks(ports).whole, bends=True)

    def _inputs_for(self, ny: int) -> int | None:
        if self.u.ndim:
            return self.u.shape[-1]
        return self.K.shape[-2] if self.K is not None and self.K.ndim else None

    @property
    def _shape(self) -> tuple[int, int] | None:
        nu = self._inputs_for(0)
        ny = self.K.shape[-1] if self.K is not None and self.K.ndim else self._outputs
        return (nu, ny) if nu and ny else None

    def _sized(self, ports: Ports, plant: str) -> Self:
        if self._outputs not in (None, ports.ny):
            raise ValueError(
                f"The {type(self).__name__} policy is laid out over "
                f"{counted(self._outputs or 0, 'output')}, but {plant} has {ports}. To choose "
                "pieces by only some, give the rest None in a grid or 0 in a metric; or write "
                "policy.on(0, 1) to hide them."
            )
        if self.limits:
            self.limits.require_size(ports.nu)
        params = dict(self._params)
        for name, one in (("u", (ports.nu,)), ("K", (ports.nu, ports.ny))):
            if (given := params.get(name)) is None:
                continue
            if given.shape not in ((), self.shape + one):
                raise ValueError(
                    f"Each piece of policy.{name} has shape {given.shape[len(self.shape) :]}, but "
                    f"{plant} has {ports}, so it needs shape {one}. In full, {name} has shape "
                    f"{self.shape + one}."
                )
            params[name] = np.broadcast_to(given, self.shape + one)
        return self._but(_params=params)

    def _spread(self, name: str, value: Any, label: str) -> list[tuple[int, np.ndarray]]:
        """A mask or bound of the collection's own shape has one entry for each whole piece."""
        if name in self._params and np.shape(value) == self.shape:
            value = np.reshape(value, self.shape + (1,) * (2 if name == "K" else 1))
        return super()._spread(name, value, label)

    def __repr__(self) -> str:
        kind = "constant" if self.K is None else "affine"
        pieces = (
            f"{' × '.join(map(str, self.shape))} {kind} piece{'s' * (math.prod(self.shape) > 1)}"
        )
        limits = f", limits={self.limits!r}" if self.limits else ""
        return f"{type(self).__name__}({pieces}{self._remark()}{limits})"

    def _remark(self) -> str:
        return ""


def _by_piece(value: ArrayLike, name: str, shape: tuple[int, ...]) -> np.ndarray:
    """With the collection's axes first, unless it is one number. A single input needs no axis."""
    given, rank = inputs.array(value, name), 2 if name == "K" else 1
    if not given.ndim:
        return given
    if given.size and given.shape[: len(shape)] == shape and 0 <= given.ndim - len(shape) <= rank:
        one = given.shape[len(shape) :]
        return given.reshape(shape + (1,) * (rank - len(one)) + one)
    if given.size and given.ndim <= rank:
        return np.broadcast_to(given, shape + (1,) * (rank - given.ndim) + given.shape)
    one_piece = "nu, ny" if name == "K" else "nu"
    raise ValueError(
        f"{name} has shape {given.shape}, but the pieces have shape {shape}, so it needs shape "
        f"({', '.join(map(str, shape))}, {one_piece}), or ({one_piece}) to be the same in all."
    )


class Timed(Local):
    """Each piece acts in turn for `hold` steps, about its row of `y0`.

    With `blend`, piece j stands at step `j * hold`, and the steps between two pieces mix them
    linearly. `u` has a row for each piece.
    """

    y0: np.ndarray
    hold: int
    blend: bool

    def __init__(
        self,
        u: ArrayLike,
        K: ArrayLike | None = None,
        *,
        y0: ArrayLike = 0,
        hold: int = 1,
        blend: bool = False,
        limits: Any = None,
    ) -> None:
        given = inputs.array(u, "u")
        if given.ndim not in (1, 2) or not given.size or len(given) < 1 + bool(blend):
            raise ValueError(
                f"u has shape {given.shape}, but it must be (pieces, nu)"
                f"{', with two or more to blend' * bool(blend)}."
            )
        super().__init__(given.shape[:1], given, K, limits)
        self.__dict__.update(
            y0=_by_piece(y0, "y0", self.shape),
            hold=inputs.count(hold, "hold", 1),
            blend=bool(blend),
        )

    @property
    def steps(self) -> int:
        """How many it has values for."""
        return (self.shape[0] - self.blend) * self.hold + self.blend

    _returns = False

    @property
    def _at_once(self) -> int:
        return 1 + self.blend

    def _find(self, k: Array, error: Array) -> tuple[Index, Any]:
        piece = lax.min(lax.div(jnp.int64(k), self.hold), self.shape[0] - 1 - self.blend)
        pieces = piece + upper_side(piece, np.arange(2)) if self.blend else piece[None]
        return (pieces,), pieces

    def _weigh(self, rows: Any, found: Any, k: Array, error: Array) -> tuple[Any, Array]:
        weights = 1 - abs(k - found * self.hold) / self.hold if self.blend else np.ones(1)
        return weights, error[None] - (taken(self.y0, found) if self.y0.ndim else self.y0)

    def _sized(self, ports: Ports, plant: str) -> Self:
        if self.y0.shape not in ((), (*self.shape, ports.ny)):
            raise ValueError(
                f"policy.y0 has rows of {self.y0.shape[1]}, but {plant} has {ports}, so it needs "
                f"shape {(*self.shape, ports.ny)}: a row for each piece."
            )
        return super()._sized(ports, plant)

    def _law(self, ports: Ports) -> Law:
        act, bends = self._blocks(ports).whole, self.limits is not None
        return Law(act, time_indexed=True, steps=self.steps, linear=not bends, bends=bends)

    def _remark(self) -> str:
        return f", hold={self.hold}" * (self.hold > 1) + ", blend=True" * self.blend


def upper_side(lower: Array, parities: np.ndarray) -> Array:
    """Of the two points around a span, 1 where the one with each parity is the upper.

    Listed by parity, a piece keeps its row for as long as it stays in use.
    """
    return (lower ^ parities) & 1
