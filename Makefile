# `make demo` and `make test` build their own environment in $(VENV).
PYTHON ?= python3
VENV ?= .venv
JOBS ?= 2
# An optional pip constraints file.
CONSTRAINTS ?=

BIN := $(VENV)/bin
# Some packages go in without their requirements, which pip would report as an ERROR ever after.
PIP := $(BIN)/python -m pip install --disable-pip-version-check --no-warn-conflicts \
	$(if $(CONSTRAINTS),--constraint $(CONSTRAINTS))
INSTALL := $(PIP) --quiet
IDENTIFY := -c 'import os, sys; print("Python", sys.version.split()[0], "in", os.path.realpath(sys.base_prefix))'
NATIVE := $(shell find csrc -type f)

.PHONY: demo test lint format same-python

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
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' || \
	{ echo "error: $(PYTHON) is not Python 3.11 or newer; name one with PYTHON=..." >&2; exit 2; }
	$(PYTHON) -m venv $(VENV)
	@rm -f $(VENV)/.installed $(VENV)/.tools

# An environment is never deleted for you, and never stands in for a Python that you name.
same-python: | $(BIN)/python
ifneq ($(origin PYTHON),file)
	@wanted=$$($(PYTHON) $(IDENTIFY)) && present=$$($(BIN)/python $(IDENTIFY)) && \
	if [ "$$wanted" != "$$present" ]; then \
	echo "error: $(VENV) has $$present, not $$wanted; delete it, or name another with VENV=..." >&2; \
	exit 2; fi
endif

# The build tools live in the environment, so that a change in csrc/ rebuilds only what it touches.
$(VENV)/.installed: pyproject.toml CMakeLists.txt $(NATIVE) | same-python
	@echo "Installing the build tools in $(VENV)"
	@$(INSTALL) scikit-build-core cmake ninja 'numpy<2.4'
	@$(INSTALL) --no-deps 'nvidia-cutlass==4.2.*'
	@echo "Installing torch and attn-dispatch. Downloading, and compiling with nvcc, take minutes."
	$(PIP) --no-build-isolation --editable .
	@touch $@

# The peers are only compared against, and their own requirements would replace torch.
$(VENV)/.tools: $(VENV)/.installed
	$(PIP) --no-build-isolation --editable '.[dev]'
	$(INSTALL) --no-deps floydnet==1.1.0 'xformers==0.0.35; sys_platform == "linux"'
	touch $@
