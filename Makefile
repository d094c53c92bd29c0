# `make demo` and `make test` build their own environment in $(VENV).
PYTHON ?= python3
VENV ?= .venv
JOBS ?= 2
# An optional pip constraints file.
CONSTRAINTS ?=

BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet $(if $(CONSTRAINTS),--constraint $(CONSTRAINTS))
NATIVE := $(shell find csrc -type f)

.PHONY: demo test lint format

demo: $(VENV)/.installed
	$(BIN)/attn-dispatch demo

test: $(VENV)/.tools
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest --numprocesses $(JOBS) --dist worksteal

lint: $(VENV)/.tools
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/clang-format --dry-run --Werror $(NATIVE)

format: $(VENV)/.tools
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .
	$(BIN)/clang-format -i $(NATIVE)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# The build tools live in the environment, so that a change in csrc/ rebuilds only what it touches.
$(VENV)/.installed: pyproject.toml CMakeLists.txt $(NATIVE) | $(BIN)/python
	$(INSTALL) scikit-build-core cmake ninja 'numpy<2.4'
	$(INSTALL) --no-deps 'nvidia-cutlass==4.2.*'
	$(INSTALL) --no-build-isolation --editable .
	touch $@

# The peers are only compared against, and their own requirements would replace torch.
$(VENV)/.tools: $(VENV)/.installed
	$(INSTALL) --no-build-isolation --editable '.[dev]'
	$(INSTALL) --no-deps floydnet==1.1.0 'xformers==0.0.35; sys_platform == "linux"'
	touch $@
