"""The best parameters so far, in a file from which a killed run goes on."""

from __future__ import annotations

import hashlib
import json
import time

import numpy as np

from robustune.describing.files import Place, path_of, write_whole
from robustune.policies.parameters import Parameters

_FORMAT, _VERSION, _SECONDS = "robustune checkpoint", 1, 2.0


class Checkpoint:
    """It belongs to one first policy, so a stale file is never taken for progress on another."""

    def __init__(self, place: Place, parameters: Parameters) -> None:
        self.path, first = path_of(place, "checkpoint"), parameters.theta.astype("<f8")
        self._began = hashlib.sha256(
            type(parameters.policy).__name__.encode() + first.tobytes()
        ).hexdigest()
        self.resumes = self.path.is_file()
        self.theta = self._read(len(first)) if self.resumes else parameters.theta
        self.write(self.theta)  # a place that cannot be written fails now, and not an hour on

    def _read(self, size: int) -> np.ndarray:
        try:
            saved = json.loads(self.path.read_bytes())
            ours, newer, began = (
                saved["format"] == _FORMAT,
                saved["version"] > _VERSION,
                saved["began"],
            )
            theta = np.array(saved["theta"], float)
        except (ValueError, TypeError, KeyError, RecursionError):
            ours = False
        if not ours or not np.isfinite(theta).all():
            raise ValueError(
                f"{self.path} is damaged, or is not a checkpoint. Delete it, or name another file."
            )
        if newer:
            raise ValueError(
                f"{self.path} is from a newer robustune. Upgrade, or name another file."
            )
        if began != self._began or theta.shape != (size,):
            raise ValueError(
                f"{self.path} is from a run that began with another policy. Delete it, or name another file."
            )
        return theta

    @property
    def is_due(self) -> bool:
        return time.monotonic() >= self._next

    def write(self, theta: np.ndarray) -> None:
        begun = time.monotonic()
        saved = {
            "format": _FORMAT,
            "version": _VERSION,
            "began": self._began,
            "theta": theta.tolist(),
        }
        write_whole({self.path: json.dumps(saved)})
        self._next = time.monotonic() + max(_SECONDS, 20 * (time.monotonic() - begun))
