"""Feedback through a few directions (§12)."""

from __future__ import annotations

import dataclasses
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from robustune.describing import inputs
from robustune.policies.linear import Linear
from robustune.policies.policy import Law, Policy, Ports, shown


class LowRank(Policy):
    """`Linear`, with `K = P2 Kr P1`. All three are tuned.

    `P1` projects the outputs onto a few directions, `Kr` is the gain between those, and `P2` spreads
    its commands over the inputs.
    """

    def __init__(
        self, P2: ArrayLike, Kr: ArrayLike, P1: ArrayLike, *, u0: ArrayLike = 0, y0: ArrayLike = 0
    ) -> None:
        given = {"P2": P2, "Kr": Kr, "P1": P1, "u0": u0, "y0": y0}
        params = {name: inputs.array(value, name) for name, value in given.items()}
        P2, Kr, P1 = params["P2"], np.atleast_2d(params["Kr"]), np.atleast_2d(params["P1"])
        P2 = P2.reshape(-1, 1) if P2.ndim < 2 else P2
        if (P2.shape[1:], Kr.shape[1:], P1.ndim) != (Kr.shape[:1], P1.shape[:1], 2) or not Kr.size:
            raise ValueError(
                f"P2, Kr and P1 have shapes {P2.shape}, {Kr.shape} and {P1.shape}, but they need "
                "(nu, a), (a, b) and (b, ny). To factor a gain, use LowRank.of(K, rank)."
            )
        super().__init__(params | {"P2": P2, "Kr": Kr, "P1": P1})
        self.__dict__.update(vars(self.fixed(u0=True, y0=True)))

    @staticmethod
    def of(K: ArrayLike, rank: int, *, u0: ArrayLike = 0, y0: ArrayLike = 0) -> LowRank:
        """The nearest gain of this rank. `P2` and `P1` are orthonormal, and `Kr` is diagonal."""
        gain, rank = np.atleast_2d(inputs.array(K, "K")), inputs.count(rank, "rank", 1)
        if gain.ndim > 2 or rank > min(gain.shape):
            raise ValueError(
                f"K has shape {gain.shape}, but it must be a matrix that can have rank {rank}."
            )
        U, sizes, V = np.linalg.svd(gain)
        return LowRank(U[:, :rank], np.diag(sizes[:rank]), V[:rank], u0=u0, y0=y0)

    @property
    def P2(self) -> np.ndarray:
        return self._params["P2"]

    @property
    def Kr(self) -> np.ndarray:
        return self._params["Kr"]

    @property
    def P1(self) -> np.ndarray:
        return self._params["P1"]

    @property
    def K(self) -> np.ndarray:
        return self.P2 @ self.Kr @ self.P1

    @property
    def rank(self) -> int:
        """The most that K can have."""
        return min(self.Kr.shape)

    @property
    def dense(self) -> Linear:
        return Linear(self.K, **self._offsets)._but(_ports=self._ports)

    def grown(self, towards: ArrayLike | None = None) -> LowRank:
        """The same gain, with room for one more rank.

        The new direction is the largest part of `towards`, such as the cost's gradient by K, that
        the gain cannot move along yet.
        """
        shape, rank = self.K.shape, self.rank
        if rank >= min(shape):
            raise ValueError(f"K has shape {shape}, so its rank cannot grow past {min(shape)}.")
        wanted = np.ones(shape) if towards is None else inputs.array(towards, "towards")
        if wanted.size != self.K.size or (wanted.ndim > 1 and wanted.shape != shape):
            raise ValueError(f"towards has shape {wanted.shape}, but K has shape {shape}.")
        U, sizes, V = np.linalg.svd(self.K)
        left, _, right = np.linalg.svd(U[:, rank:].T @ wanted.reshape(shape) @ V[rank:].T)
        P2 = np.column_stack([U[:, :rank], U[:, rank:] @ left[:, 0]])
        P1 = np.vstack([V[:rank], right[0] @ V[rank:]])
        return LowRank(P2, np.diag([*sizes[:rank], 0]), P1, **self._offsets)._but(
            _ports=self._ports
        )

    @property
    def _offsets(self) -> dict[str, Any]:
        return {name: self._params[name] for name in ("u0", "y0")}

    @property
    def _shape(self) -> tuple[int, int]:
        return len(self.P2), self.P1.shape[1]

    def _sized(self, ports: Ports, plant: str) -> Self:
        sized = self.dense._sized(ports, plant)
        return self._but(_params=self._params | {"u0": sized.u0, "y0": sized.y0})

    def _law(self, ports: Ports) -> Law:
        def act(params: Any, k: Any, t: Any, memory: Any, y: Any, r: Any) -> Any:
            reduced = params["Kr"] @ (params["P1"] @ (y - params["y0"] - r))
            return params["u0"] - params["P2"] @ reduced, memory

        return dataclasses.replace(self.dense._law(ports), act=act, gain=None)

    def __repr__(self) -> str:
        return f"LowRank(rank={self.rank}, K={shown(self.K)})"
