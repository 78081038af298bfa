"""Newton steps confined to a few directions (§12)."""

from __future__ import annotations

from dataclasses import KW_ONLY, dataclass
from typing import ClassVar

import numpy as np

from robustune.describing import inputs
from robustune.describing.inputs import counted
from robustune.tuning.landscape import Landscape, Point
from robustune.tuning.methods import Method, Newton

_LARGEST_DENSE = 100


@dataclass(frozen=True)
class Subspace:
    """It stands where a class of `Method` would."""

    size: int

    order: ClassVar[int] = 1
    sees_curvature: ClassVar[bool] = True
    most_iterations: ClassVar[int] = 5_000

    def __post_init__(self) -> None:
        object.__setattr__(self, "size", inputs.count(self.size, "size", 1))

    def __call__(self, landscape: Landscape) -> Method:
        raise NotImplementedError

    @property
    def confinement(self) -> str | None:
        """What the answer is a minimum within, unless it is one over all the parameters."""


class Eigenvectors(Subspace):
    """Each step stays within the eigenvectors of the Hessian's `size` largest eigenvalues (eq. 86)."""

    def __call__(self, landscape: Landscape) -> Method:
        return _Leading(landscape, self.size)

    @property
    def confinement(self) -> str:
        return f"the Hessian's leading {counted(self.size, 'eigenvector')}"


@dataclass(frozen=True)
class PastSteps(Subspace):
    """Each step stays within a basis of `size` vectors: the gradient, and what earlier steps spanned.

    When it is full, each gradient replaces the direction that recent steps have used least. If
    `frozen`, it stays as it is once full.
    """

    _: KW_ONLY
    frozen: bool = False

    def __call__(self, landscape: Landscape) -> Method:
        return _Remembering(landscape, self.size, self.frozen)

    @property
    def confinement(self) -> str | None:
        return f"the span of the first {counted(self.size, 'step')}" if self.frozen else None


class _Confined(Newton):
    """Newton's method in the coordinates of an orthonormal basis, which is chosen at each point."""

    order = 1

    def __init__(self, landscape: Landscape, most: int) -> None:
        super().__init__(landscape)
        self.most = most

    def spanned(self, here: Point) -> tuple[np.ndarray, np.ndarray]:
        """The basis, in columns that are zero where a parameter is not free; and the Hessian in it."""
        raise NotImplementedError

    def look(self, here: Point) -> None:
        self.basis, self.hessian = self.spanned(here)
        slopes = here.gradient @ self.basis
        super().look(
            Point(0 * slopes, here.value, slopes, self.hessian, 0, np.ones(len(slopes), bool))
        )
        self.axes = self.basis @ self.axes
        Method.look(self, here)

    def promise(self, step: np.ndarray) -> float:
        move = step @ self.basis
        return -self.gradient @ step - 0.5 * move @ self.hessian @ move

    def corrected(self, trial: np.ndarray, step: np.ndarray) -> None:
        return None


class _Leading(_Confined):
    def spanned(self, here: Point) -> tuple[np.ndarray, np.ndarray]:
        from scipy.sparse.linalg import LinearOperator, eigsh

        free, count = here.free, int(here.free.sum())

        def product(direction: np.ndarray) -> np.ndarray:
            whole = np.zeros(len(free))
            whole[free] = direction.ravel()
            return self.landscape.product(here, whole)[free]

        if count <= max(_LARGEST_DENSE, 2 * self.most):
            hessian = self.landscape.point(here.theta, 2).hessian
            assert hessian is not None
            values, vectors = np.linalg.eigh(np.nan_to_num(hessian[np.ix_(free, free)]))
        else:
            operator = LinearOperator((count, count), product, dtype=float)
            first = np.random.default_rng(0).normal(size=count)
            values, vectors = eigsh(operator, self.most, which="LA", v0=first, tol=1e-8)
        basis = np.zeros((len(free), min(self.most, count)))
        basis[free] = vectors[:, -self.most :]
        return basis, np.diag(values[-self.most :])


class _Remembering(_Confined):
    def __init__(self, landscape: Landscape, most: int, frozen: bool) -> None:
        super().__init__(landscape, most)
        self.frozen = frozen
        self.previous: Point | None = None
        self.used = np.zeros((len(landscape.low), 0))  # directions, each as long as its recent use

    def spanned(self, here: Point) -> tuple[np.ndarray, np.ndarray]:
        if self.frozen:
            full = self.used.shape[1] >= self.most
            self.used = (
                self.used if full else _span(self.used, self.most - 1, here.gradient * here.free)
            )
            basis = _span(self.used * here.free[:, None], self.most)
        else:
            basis = self._renewed(here)
        products = [self.landscape.product(here, column.copy()) for column in basis.T]
        hessian = np.nan_to_num(np.reshape(products, basis.T.shape) @ basis)
        return basis, (hessian + hessian.T) / 2

    def _renewed(self, here: Point) -> np.ndarray:
        """The last step is always kept: with it and the gradient, this is conjugate gradients or better."""
        last: list[np.ndarray] = (
            [] if self.previous is None else [_unit((here.theta - self.previous.theta) * here.free)]
        )
        self.previous, older = here, self.used * here.free[:, None]
        latest = [here.gradient * here.free, *last][: self.most]
        axes, uses, _ = np.linalg.svd(np.column_stack([0.7 * older, *last]), full_matrices=False)
        self.used = (axes * uses)[:, : self.most]
        return _span(older, self.most - len(latest), *latest)


def _span(used: np.ndarray, kept: int, *vectors: np.ndarray) -> np.ndarray:
    """An orthonormal basis for the vectors, and for the first so many columns of `used`."""
    columns = np.column_stack([used[:, :0], *map(_unit, (*vectors, *used.T[:kept]))])
    axes, sizes, _ = np.linalg.svd(columns, full_matrices=False)
    return axes[:, sizes > 1e-8] * columns.any(axis=1, keepdims=True)


def _unit(vector: np.ndarray) -> np.ndarray:
    return vector / (np.linalg.norm(vector) or 1)
