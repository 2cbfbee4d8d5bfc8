PYTHON ?= python3
VENV ?= .venv
# The version that the published figures were measured with. Any torch that pyproject.toml admits will do.
TORCH ?= torch==2.13.0
# The pip that comes with Python 3.10 never finishes resolving the dependencies.
PIP := pip>=23.2
BIN := $(VENV)/bin
# Compiling every installed module takes minutes, so each is compiled and cached when it is first imported.
INSTALL := $(BIN)/pip install --quiet --no-compile
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo docs test

demo: $(VENV)/.installed
	$(BIN)/python -m rl_zoo3.train --algo hmbsac --env Pendulum-v1 -tb runs -P
	$(BIN)/python -m rl_zoo3.enjoy --algo hmbsac --env Pendulum-v1 -f logs --no-render

docs: $(VENV)/.installed-dev
	$(BIN)/mkdocs build --strict

test: docs
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/pytest -n 2 --dist worksteal

$(VENV)/.installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(INSTALL) "$(PIP)"
	$(INSTALL) "$(TORCH)"
	$(INSTALL) --editable .
	touch $@

$(VENV)/.installed-dev: $(VENV)/.installed
	$(INSTALL) --editable ".[dev]"
	touch $@
