# Every target sets up what it needs in .venv. ARGS goes to the command: make test ARGS="-k softmax".
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip install -q --disable-pip-version-check $(INSTALL_FLAGS)
SPECS := dsl/ops examples
JOBS ?= $(shell getconf _NPROCESSORS_ONLN)
# The release that the published figures compare with.
TORCH := torch==2.13.0

.PHONY: demo test lint gen docs bench soak mutate setup

demo: $(VENV)/.has-demo
	$(BIN)/python examples/demo/demo.py $(if $(IMAGE),"$(IMAGE)") $(ARGS)

test: setup
	$(BIN)/python -m pytest -n $(JOBS) --dist worksteal $(ARGS)

lint: $(VENV)/.has-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache --no-logo
	$(BIN)/opkiln fmt --check $(SPECS) examples/demo dsl/probe.op
	$(BIN)/opkiln gen dsl/ops -o generated/opkiln_ops --check
	$(BIN)/opkiln gen dsl/probe.op -o generated/opkiln_probe --check

gen: $(VENV)/.has-opkiln
	$(BIN)/opkiln gen dsl/ops -o generated/opkiln_ops
	$(BIN)/opkiln gen dsl/probe.op -o generated/opkiln_probe

docs: setup
	$(BIN)/python -m scripts.excerpts
	$(BIN)/python -m scripts.operators_page
	$(BIN)/python -m tests.onnx_cases.report

bench: setup
	$(BIN)/python -m benchmarks $(ARGS)
	$(if $(ARGS),,$(BIN)/python -m benchmarks.workloads)
	$(if $(ARGS),,$(BIN)/python -m benchmarks.overhead)
	$(if $(ARGS),,$(BIN)/python -m benchmarks.compile_time)
	$(if $(ARGS),,$(BIN)/python -m benchmarks.layers)
	$(if $(ARGS),,$(BIN)/python -m benchmarks.gles)

soak: $(VENV)/.has-opkiln
	$(BIN)/opkiln check $(SPECS) --profile soak --jobs $(JOBS) $(ARGS)

mutate: $(VENV)/.has-opkiln
	$(BIN)/opkiln check dsl/ops --mutate --sample 1000 --jobs $(JOBS) $(ARGS)

setup: $(VENV)/.has-test

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(0 if sys.version_info >= (3, 11) else "opkiln needs Python 3.11 or newer: make PYTHON=...")'
	$(PYTHON) -m venv $(VENV)

$(VENV)/.has-opkiln: pyproject.toml | $(BIN)/python
	$(PIP) -e .
	@touch $@

$(VENV)/.has-demo: $(VENV)/.has-opkiln
	$(PIP) -e ".[demo]"
	@touch $@

# A torch that is already there stays. Where the preferred one cannot be had, the extra takes any.
$(VENV)/.has-test: $(VENV)/.has-opkiln
	$(BIN)/python -m pip show -q torch 2>/dev/null || $(PIP) $(TORCH) || true
	$(PIP) -e ".[test]"
	@touch $@
