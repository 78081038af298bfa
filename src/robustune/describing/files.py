"""Writing files so that a failure or an interruption leaves the old ones whole."""

from __future__ import annotations

import os
import secrets
import shutil
from collections.abc import Mapping
from pathlib import Path

Place = str | os.PathLike[str]


def path_of(place: Place, name: str) -> Path:
    if not isinstance(place, str | os.PathLike):
        raise TypeError(f"{name} is a {type(place).__name__}, but it must be a string or a Path.")
    return Path(place).expanduser()


def write_whole(texts: Mapping[Path, str]) -> None:
    """Each goes to a draft beside its file, and no file is replaced until all are on the disk."""
    drafts: dict[Path, Path] = {}
    try:
        for path, text in texts.items():
            target = path.resolve()  # a link keeps pointing at the file
            _require_writable(path, target)
            draft = drafts[target] = target.with_name(f".{secrets.token_hex(8)}.draft")
            with draft.open("xb") as file:
                if target.exists():
                    shutil.copymode(target, draft)
                file.write(text.encode())
                file.flush()
                os.fsync(file.fileno())
        for target, draft in drafts.items():
            draft.replace(target)
    finally:
        for draft in drafts.values():
            draft.unlink(missing_ok=True)


def _require_writable(path: Path, target: Path) -> None:
    """Renaming would otherwise replace a device or a protected file, or blame the draft."""
    if not target.parent.is_dir():
        raise FileNotFoundError(f"{path} cannot be written: there is no folder {target.parent}.")
    if target.exists() and not target.is_file():
        raise ValueError(f"{path} is a folder or a device. Give the name of a file.")
    for place in (target, target.parent):
        if place.exists() and not os.access(place, os.W_OK):
            raise PermissionError(f"{path} cannot be written: {place} is read-only.")
