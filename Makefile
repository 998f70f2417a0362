# Each target makes its own virtual environment. PYTHON=python3.12 chooses the interpreter.
PYTHON ?= python3
VENV ?= .venv

.PHONY: demo test test-lowest lint bench

demo: $(VENV)/.plain
	$(VENV)/bin/python -m experiments

test: $(VENV)/.dev
	$(VENV)/bin/python -m pytest -n auto --dist worksteal $(ARGS)

# A quick selection, with each dependency at the lower bound that setup.cfg gives it.
QUICK = tests/data tests/plot tests/saving tests/optimisers tests/test_docs.py tests/test_images.py tests/kernels/test_safety.py
test-lowest: $(VENV)/.lowest
	$(VENV)/bin/python -m pytest -n auto --dist worksteal -m "not slow" --cases even $(QUICK)

lint: $(VENV)/.dev
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy

bench: $(VENV)/.bench
	$(VENV)/bin/python -m benchmarks.peers $(ARGS)

$(VENV)/bin/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.plain: setup.cfg | $(VENV)/bin/python
	$(VENV)/bin/python -m pip install --quiet --editable .
	touch $@

$(VENV)/.lowest: setup.cfg | $(VENV)/bin/python
	sed -n 's/^.*[ =]\([a-z][a-z0-9_-]*\)>=\([0-9.]*\)$$/\1==\2/p' setup.cfg > $(VENV)/lowest.txt
	$(VENV)/bin/python -m pip install --quiet --constraint $(VENV)/lowest.txt --editable ".[dev]"
	touch $@

$(VENV)/.dev $(VENV)/.bench: $(VENV)/.%: setup.cfg | $(VENV)/bin/python
	$(VENV)/bin/python -m pip install --quiet --editable ".[$*]"
	touch $@
