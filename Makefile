# `make test VENV=/path/to/env` uses an existing environment, and installs nothing.
VENV := .venv
# The same for the environment that holds pyradiomics.
PYRADIOMICS_VENV := .venv-pyradiomics

BIN := $(VENV)/bin
ENVIRONMENT := $(if $(filter file,$(origin VENV)),.venv/.installed,$(BIN)/python)
PYRADIOMICS_PYTHON := $(PYRADIOMICS_VENV)/bin/python
PYRADIOMICS := $(if $(filter file,$(origin PYRADIOMICS_VENV)),.venv-pyradiomics/.installed,$(PYRADIOMICS_PYTHON))

.PHONY: demo test test-slow test-slurm test-gpu test-reference check benchmarks

demo: $(ENVIRONMENT)
	$(BIN)/nnunet-ext demo

# One thread for each worker. A file's tests share costly fixtures, so they stay on one worker.
test: $(ENVIRONMENT)
	OMP_NUM_THREADS=1 $(BIN)/pytest -n logical --maxprocesses 4 --dist loadfile

test-slow: $(ENVIRONMENT)
	$(BIN)/pytest -m slow

test-slurm: $(ENVIRONMENT)
	$(BIN)/pytest -m slurm

test-gpu: $(ENVIRONMENT)
	$(BIN)/pytest -n auto --dist loadgroup -m 'not slow' tests/gpu tests/test_fast_layers.py

test-reference benchmarks: export NNUNET_EXT_PYRADIOMICS_PYTHON := $(abspath $(PYRADIOMICS_PYTHON))

test-reference: $(ENVIRONMENT) $(PYRADIOMICS)
	$(BIN)/pytest -m reference tests/test_radiomics.py

benchmarks: $(ENVIRONMENT) $(PYRADIOMICS)
	$(BIN)/python benchmarks/all.py

# mypy and import-linter need the installed layout, in which the top-level directories are subpackages.
check: $(ENVIRONMENT)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	rm -rf build/staged
	$(BIN)/python -c 'import setuptools; setuptools.setup()' --quiet build_py --build-lib build/staged
	cd build/staged && "$(abspath $(BIN))/mypy" --config-file ../../pyproject.toml --cache-dir ../../.mypy_cache nnunet_ext
	cd build/staged && "$(abspath $(BIN))/lint-imports" ../../pyproject.toml --no-cache

.venv/.installed: pyproject.toml .python-version
	@scripts/create-environment project .venv
	@touch $@

.venv-pyradiomics/.installed:
	@scripts/create-environment pyradiomics .venv-pyradiomics
	@touch $@

%/bin/python:
	$(error $@ does not exist. Name a virtual environment's directory, or omit the variable to create one)
