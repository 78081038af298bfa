"""Libraries that only some features need."""

from __future__ import annotations

import importlib
from typing import Any


def require(module: str, extra: str) -> Any:
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"This needs {module}, from robustune's `{extra}` extra: pip install '.[{extra}]' in a clone."
        ) from error
