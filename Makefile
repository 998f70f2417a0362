# Each target makes its own virtual environment. PYTHON=/path/to/python chooses the interpreter.
PYTHON ?= python$(shell cat .python-version)
VENV ?= .venv

.PHONY: demo test lint bench device-report

demo: $(VENV)/.plain
	$(VENV)/bin/python -m experiments

test: $(VENV)/.dev
	$(VENV)/bin/python -m pytest -n auto --dist worksteal $(ARGS)

lint: $(VENV)/.dev
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy

bench: $(VENV)/.bench
	$(VENV)/bin/python -m benchmarks.peers $(ARGS)

# It installs nothing, so that it runs without a network: in that environment if it exists, or else in yours.
device-report:
	$(or $(wildcard $(VENV)/bin/python),python3) -m benchmarks.device_report $(ARGS)

$(VENV)/bin/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.plain: setup.cfg | $(VENV)/bin/python
	$(VENV)/bin/python -m pip install --quiet --editable .
	touch $@

$(VENV)/.dev $(VENV)/.bench: $(VENV)/.%: setup.cfg | $(VENV)/bin/python
	$(VENV)/bin/python -m pip install --quiet --no-compile --editable ".[$*]"
	touch $@
