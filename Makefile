PYTHON ?= python3
VENV := .venv

.PHONY: demo test lint

demo: $(VENV)/installed
	$(VENV)/bin/python -m monai.bundle run --config_file bundles/camus_search/configs/train.json

test: $(VENV)/installed
	$(VENV)/bin/python -m pytest --numprocesses auto --maxprocesses 4

lint: $(VENV)/installed
	$(VENV)/bin/ruff check
	$(VENV)/bin/ruff format --check
	$(VENV)/bin/mypy
	$(VENV)/bin/lint-imports

# Torch is pinned to the version that the documented figures come from.
$(VENV)/installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(VENV)/bin/python -m pip install --quiet torch==2.13.0 --editable ".[dev]"
	touch $@
