"""The code in the README, the manual and the examples runs."""

import json
import re
import runpy
import subprocess
import sys
from operator import attrgetter
from pathlib import Path

import numpy as np
import pytest
from collections_of_plants import FOLDER, needs_data, read

import robustune as rt

ROOT = Path(__file__).parent.parent
PAGES = [
    page
    for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))
    if "```python" in page.read_text("utf-8")
]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_page(page, capsys):
    exec("\n".join(re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.DOTALL)), {})
    if page.name == "README.md":
        assert "140.879" in capsys.readouterr().out


def test_demo(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    runpy.run_path(str(ROOT / "examples/demo.py"), run_name="__main__")
    printed = capsys.readouterr().out
    assert printed.count("Converged") == 2
    assert "256 are stable" in printed
    assert (tmp_path / "demo.png").stat().st_size > 10_000


def test_the_wind_turbine_example_on_made_up_models(tmp_path, monkeypatch, capsys):
    for i in (1, 2, 3):
        model = {"A": [[0, 1], [i, -1]], "B": [[0], [1]], "C": [[1, 0]]}
        (tmp_path / f"WEC{i}.json").write_text(json.dumps(model))
    monkeypatch.setattr(sys, "argv", ["wind_turbine.py", str(tmp_path)])
    runpy.run_path(str(ROOT / "examples/wind_turbine.py"), run_name="__main__")
    assert capsys.readouterr().out.count("Margins(stable") == 3


@needs_data
def test_wind_turbine():
    _, result = runpy.run_path(str(ROOT / "examples/wind_turbine.py"))["design"](
        FOLDER / "compleib"
    )
    assert result.converged
    for model in read("compleib/WEC*.json"):
        assert (
            np.linalg.eigvals(model["A"] - model["B"] @ result.policy.K @ model["C"]).real.max() < 0
        )


def test_the_map_of_the_paper_names_what_exists():
    page = (ROOT / "docs/paper.md").read_text("utf-8")
    names, files = re.findall(r"`rt\.([\w.]+)`", page), re.findall(r"`(\w+/test_\w+\.py)`", page)
    assert len(names) > 40 and all(attrgetter(name)(rt) for name in names)
    assert len(files) > 20 and all((ROOT / "tests" / file).is_file() for file in files)


def test_importing_leaves_the_slow_libraries_for_later():
    code = "import sys, robustune; print({'scipy.linalg', 'matplotlib', 'rich'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


def test_the_grid_example_draws_its_figure(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples")
    monkeypatch.chdir(tmp_path)
    runpy.run_path(str(ROOT / "examples/pendulum_grid.py"), run_name="__main__")
    assert (tmp_path / "pendulum_grid.png").stat().st_size > 10_000
