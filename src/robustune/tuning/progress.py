"""One line in the terminal that says how a long run is going.

with Progress(progress) as line:
    for sweep in range(sweeps):
        line.show(f"Sweep {sweep}, change {change:.3g}")
"""

from __future__ import annotations

import contextlib
import math
import time
from typing import Any

import numpy as np

_QUIET_SECONDS, _BETWEEN = 1.0, 0.1


class Progress(contextlib.ExitStack):
    """It shows nothing in the first second, nothing outside a terminal, and leaves no trace."""

    def __init__(self, progress: bool) -> None:
        super().__init__()
        if not isinstance(progress, bool | np.bool_):
            raise TypeError(f"progress is {progress!r}, but it must be True or False.")
        self._next = time.monotonic() + _QUIET_SECONDS if progress else math.inf
        self._status: Any = None

    def show(self, text: str) -> None:
        """It is cheap enough to call on every iteration."""
        if time.monotonic() < self._next:
            return
        from rich.console import Console  # slow to import, and short runs show nothing
        from rich.text import Text

        self._status = self._status or self.enter_context(Console(stderr=True).status(Text(text)))
        self._status.update(Text(text))
        self._next = time.monotonic() + _BETWEEN
