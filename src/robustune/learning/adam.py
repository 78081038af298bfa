"""Adam's direction, in NumPy: a step here takes less time than a call into XLA."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np


class Adam(NamedTuple):
    """Fading means of the gradient and of its square."""

    mean: Any = 0.0
    square: Any = 0.0
    steps: int = 0

    def after(
        self, gradient: np.ndarray, momentum: float = 0.9, memory: float = 0.999
    ) -> tuple[np.ndarray, Adam]:
        """The direction uphill, whose entries are about 1 at most; and the new means."""
        mean = momentum * self.mean + (1 - momentum) * gradient
        square, steps = memory * self.square + (1 - memory) * gradient**2, self.steps + 1
        size = np.sqrt(square / (1 - memory**steps)) + 1e-8
        return mean / (1 - momentum**steps) / size, Adam(mean, square, steps)
