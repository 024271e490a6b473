PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo check test gpu-check studies-env

demo: .venv/installed
	$(BIN)/speedtune auto

check: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/pytest -m "not timed" -n 2

# One at a time, since these tests would disturb each other's timing.
test: check
	$(BIN)/pytest -m timed

gpu-check: .venv/installed-gpu-check
	$(BIN)/python studies/gpu_check.py

studies-env: .venv/installed-studies

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet -e .
	touch $@

.venv/installed-%: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet -e ".[$*]"
	touch $@
