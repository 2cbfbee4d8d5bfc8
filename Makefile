PYTHON ?= python3
VENV ?= .venv
# The version that the published figures were measured with. Any torch that pyproject.toml admits will do.
TORCH ?= torch==2.13.0
BIN := $(VENV)/bin

.PHONY: demo test

demo: $(VENV)/.installed
	$(BIN)/python -m rl_zoo3.train --algo hmbsac --env Pendulum-v1 -tb runs -P
	$(BIN)/python -m rl_zoo3.enjoy --algo hmbsac --env Pendulum-v1 -f logs --no-render

test: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/pytest -n 2

$(VENV)/.installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet "$(TORCH)"
	$(BIN)/pip install --quiet --editable .
	touch $@

$(VENV)/.installed-dev: $(VENV)/.installed
	$(BIN)/pip install --quiet --editable ".[dev]"
	touch $@
