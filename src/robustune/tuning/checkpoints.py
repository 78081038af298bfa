"""The state of a long run, in a file from which it goes on after it is killed.

kept = Checkpoint(checkpoint, "ppo", problem=problem, seed=seed)
theta, done = kept.saved.get("theta", problem.theta), kept.saved.get("done", 0)
for done in range(done + 1, rounds + 1):
    theta = improved(theta)
    if kept.is_due:
        kept.write(theta=theta, done=done)
kept.write(theta=theta, done=done)
status += kept.remark
"""

from __future__ import annotations

import base64
import json
import math
import sys
import time
import zlib
from importlib.metadata import version
from typing import Any

import numpy as np

from robustune.describing.files import Place, path_of, write_whole
from robustune.problem import Problem
from robustune.tuning.fingerprints import fingerprint, is_plain

_FORMAT, _VERSION, _SECONDS = "robustune checkpoint", 1, 2.0
_ELSEWHERE = "Delete it, or name another file."


class Checkpoint:
    """It belongs to one run, so a stale file is never taken for progress on another.

    Args:
        place: The file. With None, nothing is saved and nothing is ever due.
        run: The public function's name.
        given: The arguments that decide the answer, by their public names. Leave out those that a
            user may change on going on, such as limits on the work.
    """

    def __init__(self, place: Place | None, run: str, /, **given: Any) -> None:
        self.saved: dict[str, Any] = {}  # what the file held; empty if the run is new
        self.path = None if place is None else path_of(place, "checkpoint")
        self._next = math.inf
        if self.path is None:
            return
        if isinstance(given.get("problem"), Problem):
            given = _described(given.pop("problem")) | given
        self._plain = {name for name, x in given.items() if is_plain(x)}
        self._heading: dict[str, Any] = {
            "format": _FORMAT,
            "version": _VERSION,
            "run": run,
            "release": f"robustune {version('robustune')}, {sys.implementation.cache_tag}",
            "given": {name: fingerprint(x) for name, x in given.items()},
        }
        if self.path.is_file():
            self.saved = self._read(self.path.read_bytes())
        self.write(**self.saved)  # a place that cannot be written fails now, and not an hour on

    @property
    def is_due(self) -> bool:
        """Every 2 s, or less often if writing would take over a twentieth of the time."""
        return time.monotonic() >= self._next

    @property
    def remark(self) -> str:
        """For the end of a status."""
        return f"; it went on from {self.path}" if self.saved else ""

    def write(self, **state: Any) -> None:
        """Arrays, numbers, text and None, nested in lists and dictionaries. Tuples return as lists."""
        if self.path is None:
            return
        begun, text = time.monotonic(), json.dumps(state, default=_encoded)
        heading = json.dumps(self._heading | {"checksum": zlib.crc32(text.encode())})
        write_whole({self.path: f"{heading}\n{text}\n"})
        self._next = time.monotonic() + max(_SECONDS, 20 * (time.monotonic() - begun))

    def _read(self, content: bytes) -> dict[str, Any]:
        first, _, text = content.strip().partition(b"\n")
        try:
            heading = json.loads(first)
            ours = heading["format"] == _FORMAT
            if not (newer := ours and heading["version"] > _VERSION):
                ours = ours and heading["checksum"] == zlib.crc32(text)
                run, changed = heading["run"], self._changed(heading)
                state = json.loads(text, object_hook=_decoded)
        except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
            ours = False
        if not ours:
            raise ValueError(f"{self.path} is damaged, or is not a checkpoint. {_ELSEWHERE}")
        if newer:
            raise ValueError(
                f"{self.path} is from a newer robustune. Upgrade, or name another file."
            )
        if run != self._heading["run"]:
            raise ValueError(f"{self.path} is from {run}, not {self._heading['run']}. {_ELSEWHERE}")
        if changed and state:
            raise ValueError(
                f"{self.path} is from a run that differs in its {' and '.join(changed)}. {_ELSEWHERE}"
            )
        return state

    def _changed(self, heading: dict[str, Any]) -> list[str]:
        """An upgrade changes how objects and code are held, so across one only plain data compare."""
        same_release = heading["release"] == self._heading["release"]
        return [
            name
            for name, own in self._heading["given"].items()
            if heading["given"].get(name, own) != own and (same_release or name in self._plain)
        ]


def _described(problem: Problem) -> dict[str, Any]:
    given = {"starts": None, "scenarios": None, **problem._given, "first parameters": problem.theta}
    return {name: x for name, x in given.items() if name not in ("backend", "client")}


def _encoded(thing: Any) -> Any:
    if isinstance(thing, np.generic):
        return thing.item()
    if (array := np.asarray(thing)).dtype.kind not in "biufc":
        raise TypeError(f"A checkpoint holds arrays and plain data, but got {thing!r}.")
    data = base64.b64encode(array.tobytes()).decode()
    return {"dtype": array.dtype.str, "shape": array.shape, "base64": data}


def _decoded(fields: dict[str, Any]) -> Any:
    if fields.keys() != {"dtype", "shape", "base64"}:
        return fields
    data = bytearray(base64.b64decode(fields["base64"]))
    return np.frombuffer(data, fields["dtype"]).reshape(fields["shape"])
