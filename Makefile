PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
GPU_PYTHON_VERSION ?= 3.12
GPU_BUNDLE ?= dist/raywake-gpu-check.tar.gz

.PHONY: demo test test-all test-gpu gpu-check gpu-bundle lint setup pins

demo: setup
	$(BIN)/raywake train lm-tiny

# Two files at a time, since starting Ray keeps only one core busy.
PYTEST := $(BIN)/python -m pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder --durations 10

test: setup
	$(PYTEST) --tier quick

test-all: test
	$(PYTEST) --tier slow

test-gpu: setup
	$(BIN)/python -m pytest -m gpu

# In an unpacked bundle it uses the machine's own torch, and installs nothing outside the folder.
ifneq ($(wildcard wheels/raywake-*.whl),)
gpu-check:
	$(PYTHON) -m pip install --quiet --no-index --no-deps --upgrade --target site wheels/*.whl
	PYTHONPATH=$(CURDIR)/site $(PYTHON) benchmarks/gpu/check.py $(ARGS)
else
gpu-check: setup
	$(BIN)/python benchmarks/gpu/check.py $(ARGS)
endif

gpu-bundle: setup
	benchmarks/gpu/bundle $(BIN)/python $(GPU_PYTHON_VERSION) $(GPU_BUNDLE)

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache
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
