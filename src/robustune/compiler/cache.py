"""Machine code kept on disk between runs.

A file is named by the hash of its key and opens with a checksum of key and contents, so a damaged,
half-written or misplaced file is simply built again.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
import uuid
from collections.abc import Callable
from pathlib import Path

import platformdirs

MOST_BYTES = 256 * 2**20


def folder() -> Path:
    return Path(os.environ.get("ROBUSTUNE_CACHE") or platformdirs.user_cache_dir("robustune"))


def fetch(key: str, build: Callable[[], bytes]) -> bytes:
    """What `build` returns for this key. A folder that cannot be used only costs time."""
    name = hashlib.sha256(key.encode()).hexdigest()
    path = folder() / f"{name}.kernel"
    with contextlib.suppress(OSError):
        saved = path.read_bytes()
        if saved[:32] == _checksum(name, saved[32:]):
            return saved[32:]
    code = build()
    with contextlib.suppress(OSError):
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        draft = path.with_stem(f"{name}-{uuid.uuid4().hex}")
        draft.write_bytes(_checksum(name, code) + code)
        draft.replace(path)
        _drop_oldest(path.parent)
    return code


def _checksum(name: str, code: bytes) -> bytes:
    return hashlib.sha256(name.encode() + code).digest()


def _drop_oldest(directory: Path) -> None:
    files = [(path.stat(), path) for path in directory.glob("*.kernel")]
    kept = 0
    for status, path in sorted(files, key=lambda file: -file[0].st_mtime):
        kept += status.st_size
        if kept > MOST_BYTES:
            path.unlink()
