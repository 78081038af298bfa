PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint bench docs

demo: .venv/.has-demo
	$(BIN)/python examples/demo.py

test: .venv/.has-test
	OPENBLAS_NUM_THREADS=1 $(BIN)/python -m pytest -n auto

lint: .venv/.has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/.has-bench
	$(BIN)/python benchmarks/derivatives.py

docs: .venv/.has-docs
	$(BIN)/mkdocs build

$(BIN)/python:
	$(PYTHON) -m venv .venv

# Each target installs the extra of its own name; the demo needs none.
.venv/.has-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable '.$(if $(filter demo,$*),,[$*])'
	touch $@
