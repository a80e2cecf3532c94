# Each target installs what it needs into .venv. `make test VENV=path` uses an existing environment as it is.
# ARGS goes to the tool: `make test ARGS="-k wave"`, `make bench ARGS="cpu --case wave"`.

PYTHON ?= python3
VENV = .venv
BIN = $(VENV)/bin
PYTEST = $(BIN)/python -m pytest -n auto --maxprocesses 8 --dist worksteal
TREE = build/tree
LOWEST = build/lowest
LAYERS = dsl compiler backends runtime stdlib cli
# Tests start hundreds of processes, and each would compile all of krn again.
unexport PYTHONDONTWRITEBYTECODE

ifeq ($(origin VENV),file)
extra = $(VENV)/.has-$(1)
endif

.PHONY: demo test test-slow test-lowest lint bench tree clean

demo: $(call extra,image)
	$(BIN)/python samples/wave/main.py

test: $(call extra,test)
	$(PYTEST) -m "not slow" $(ARGS)

# Fuzzers, jobs on many ranks and builds of exported code
test-slow: $(call extra,test)
	$(PYTEST) -m slow $(ARGS)

# The tests that lean most on other packages, with the lowest versions that pyproject.toml allows.
# PyTorch is not installed there, so its tests skip, even in CI.
test-lowest: $(LOWEST)/.made
	CI= KRN_TEST_BACKENDS=cpu $(LOWEST)/bin/python -m pytest -n 2 \
		tests/cli tests/api/test_buffers.py tests/api/test_launches.py tests/interop/test_arrays.py $(ARGS)

lint: $(call extra,lint) tree
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	PYTHONPATH=$(TREE) $(BIN)/lint-imports

bench: $(call extra,bench)
	$(BIN)/python -m benchmarks $(ARGS)

# The package as it is installed, made of links: mypy, import-linter and editors cannot follow an editable install.
tree:
	@mkdir -p $(TREE)/krn
	@find $(TREE)/krn -maxdepth 1 -type l -exec rm {} +
	@cd $(TREE)/krn && ln -s ../../../api/*.py ../../../api/py.typed ../../../api/torch $(addprefix ../../../,$(LAYERS)) .

clean:
	rm -rf .venv build dist out krn.egg-info

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("krn needs Python 3.11 or later: set PYTHON")'
	$(PYTHON) -m venv $(VENV)

$(VENV)/.has-%: pyproject.toml | $(BIN)/pip
	$(BIN)/python -m pip install --quiet --editable '.[$*]'
	@touch $@

$(LOWEST)/.made: pyproject.toml
	$(PYTHON) -m venv --clear $(LOWEST)
	$(PYTHON) .ci/lowest.py opencl image hdf5 >$(LOWEST)/requirements.txt
	$(LOWEST)/bin/python -m pip install --quiet --no-compile --editable . --requirement $(LOWEST)/requirements.txt \
		'click<9' mpi4py mpich pytest pytest-timeout pytest-xdist scikit-image
	@touch $@
