"""The Hessian of joined spans, as a band with a dense border.

A node meets only its neighbours and the policy's parameters. Parameters that every span shares form the
border. Those of a policy that goes by the clock meet only the nodes of their time, and join the band.
Either way a factorisation takes time in proportion to the number of nodes.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np


class Pattern:
    """Where each span's derivatives go. `places` holds a `Mesh.places` for each mesh."""

    def __init__(self, places: Sequence[np.ndarray], count: int, border: int) -> None:
        self.places, self.count, self.border = places, count, border
        self.order = np.arange(count)
        if not border:
            times = np.zeros(count + 1)
            for own in places:
                times[own] = np.arange(own.shape[1])[:, None]
            self.order = times[:-1].argsort(kind="stable")
        position = np.append(self.order.argsort(), -1)
        # Each span has rows for its unknowns off the border, which come first.
        pairs = [
            (at[..., : at.shape[2] - border, None] - border, at[..., None, :])
            for at in (position[own] for own in places)
        ]
        below = [np.where((i >= 0) & (j >= border), i + border - j, -1) for i, j in pairs]
        self.width = 1 + max(own.max() for own in below)
        stride = border + self.width
        self._size = (count - border) * stride
        self._cells = np.concatenate(
            [
                np.select(
                    [depth >= 0, (i >= 0) & (j >= 0) & (j < border)],
                    [(j - border) * stride + border + depth, i * stride + j],
                    self._size,
                ).ravel()
                for (i, j), depth in zip(pairs, below, strict=True)
            ]
        )

    def gradient(self, shared: Any, rows: Sequence[np.ndarray]) -> np.ndarray:
        total = np.zeros(self.count + 1)
        total[1 : 1 + self.border] = shared
        for own, row in zip(self.places, rows, strict=True):
            total += np.bincount(own[..., : row.shape[2]].ravel() + 1, row.ravel(), len(total))
        return total[1:]

    def hessian(self, corner: Any, blocks: Sequence[np.ndarray]) -> Curvature:
        cells = np.bincount(self._cells, np.concatenate(blocks, axis=None), self._size + 1)
        side, band = np.hsplit(cells[:-1].reshape(self.count - self.border, -1), [self.border])
        return Curvature(self.order, corner, side, band)


class Curvature:
    """[[corner, side'], [side, band]], of the unknowns in this order. `band[j, i]` is entry (j + i, j)."""

    def __init__(
        self, order: np.ndarray, corner: np.ndarray, side: np.ndarray, band: np.ndarray
    ) -> None:
        self.order, self.corner, self.side, self.band = order, corner, side, band
        self.diagonal = np.empty(len(order))
        self.diagonal[order] = np.append(corner.diagonal(), band[:, 0])

    def inverse(self, added: np.ndarray, free: np.ndarray) -> Callable[[np.ndarray], np.ndarray]:
        """With more on the diagonal. It raises LinAlgError unless that is positive definite."""
        from scipy.linalg import cho_solve, cho_solve_banded, cholesky_banded  # slow to import

        c, added, free, band = (
            len(self.corner),
            added[self.order],
            free[self.order],
            self.band.copy(),
        )
        band[:, 0] += added[c:]
        if not free[c:].all():
            padded = np.pad(free[c:], (0, band.shape[1] - 1))
            band *= free[c:, None] & np.lib.stride_tricks.sliding_window_view(padded, band.shape[1])
            band[~free[c:], 0] = 1
        factor = cholesky_banded(band.T, overwrite_ab=True, lower=True, check_finite=False), True
        moves = cho_solve_banded(factor, self.side, check_finite=False) if c else self.side
        reduced = self.corner + np.diag(added[:c]) - self.side.T @ moves
        root = np.linalg.cholesky(np.where(np.outer(free[:c], free[:c]), reduced, np.eye(c)))

        def solve(gradient: np.ndarray) -> np.ndarray:
            g, step = gradient[self.order] * free, np.empty(len(gradient))
            shared = free[:c] * (g[:c] - g[c:] @ moves)
            shared = cho_solve((root, True), shared, check_finite=False) if c else shared
            rest = cho_solve_banded(factor, g[c:], check_finite=False) - moves @ shared
            step[self.order] = np.append(shared, rest)
            return step

        return solve
