# Each target installs what it needs into .venv. `make test VENV=path` uses an existing environment as it is.
# ARGS goes to the tool: `make test ARGS="-k wave"`, `make bench ARGS="cpu --case wave"`.

PYTHON ?= python3
VENV = .venv
BIN = $(VENV)/bin
TREE = build/tree
LAYERS = dsl compiler backends runtime stdlib cli

ifeq ($(origin VENV),file)
extra = $(VENV)/.has-$(1)
endif

.PHONY: demo test lint bench tree clean

demo: $(call extra,image)
	$(BIN)/python samples/wave/main.py

test: $(call extra,test)
	$(BIN)/python -m pytest -n auto --maxprocesses 8 --dist worksteal $(ARGS)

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
	@cd $(TREE)/krn && ln -s ../../../api/*.py ../../../api/py.typed $(addprefix ../../../,$(LAYERS)) .

clean:
	rm -rf .venv build dist out krn.egg-info

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("krn needs Python 3.11 or later: set PYTHON")'
	$(PYTHON) -m venv $(VENV)

$(VENV)/.has-%: pyproject.toml | $(BIN)/pip
	$(BIN)/python -m pip install --quiet --editable '.[$*]'
	@touch $@
