PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test test-gpu lint setup pins

demo: setup
	$(BIN)/raywake train lm-tiny

# Two files at a time, since starting Ray keeps only one core busy.
test: setup
	$(BIN)/python -m pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder --durations 10

test-gpu: setup
	$(BIN)/python -m pytest -m gpu

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

setup: $(VENV)/.installed

# The pinned pip installs the rest twice as fast as the one that Python 3.11 brings.
$(VENV)/.installed: pyproject.toml setup.py constraints.txt $(wildcard workers/raywake/optim/kernels/*.c)
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Raywake needs Python 3.11 or later: make PYTHON=python3.11")'
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --constraint constraints.txt pip
	$(BIN)/python -m pip install --quiet --constraint constraints.txt torch
	PYTHONWARNINGS='ignore:Editable installation' \
	  $(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

# Pins what the venv holds now. Run the tests before committing the result.
pins:
	{ echo '# The versions that the tests pass with, on Python 3.11. Written by `make pins`.'; \
	  $(BIN)/python -m pip freeze --all --exclude setuptools --exclude-editable | sed 's/+.*//'; } > constraints.txt
