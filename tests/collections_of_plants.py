"""Published benchmark collections, read from the folder in ROBUSTUNE_DATA or ../shared/data."""

import json
import os
from pathlib import Path

import pytest

FOLDER = Path(os.environ.get("ROBUSTUNE_DATA", Path(__file__).parents[2] / "shared" / "data"))
needs_data = pytest.mark.skipif(not FOLDER.exists(), reason="the benchmark collections are absent")


def read(pattern):
    return [json.loads(path.read_text()) for path in sorted(FOLDER.glob(pattern))]
