PYTHON ?= python3
VENV ?= .venv
# The version that the published figures were measured with. Any torch that pyproject.toml admits will do.
TORCH ?= torch==2.13.0
BIN := $(VENV)/bin
# Compiling every installed module takes minutes, so each is compiled and cached when it is first imported.
INSTALL := $(BIN)/pip install --quiet --no-compile
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test

demo: $(VENV)/.installed
	$(BIN)/python -m rl_zoo3.train --algo hmbsac --env Pendulum-v1 -tb runs -P
	$(BIN)/python -m rl_zoo3.enjoy --algo hmbsac --env Pendulum-v1 -f logs --no-render

test: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/pytest -n 2 --dist worksteal

$(VENV)/.installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(INSTALL) "$(TORCH)"
	$(INSTALL) --editable .
	touch $@

$(VENV)/.installed-dev: $(VENV)/.installed
	$(INSTALL) --editable ".[dev]"
	touch $@
