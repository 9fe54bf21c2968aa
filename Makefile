PYTHON ?= python3
BIN := .venv/bin

.PHONY: install demo test lint pins tools schema gpu-check

install: .venv/installed

.venv/installed: pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --editable '.[dev]'
	touch $@

# The tests call these packages' real Python code. They are kept out of the environment, where transformers would
# bind them, and nothing of them is compiled.
.venv/kernel-packages: .venv/installed
	rm -rf $@ $@.new
	CAUSAL_CONV1D_FORCE_BUILD=TRUE CAUSAL_CONV1D_SKIP_CUDA_BUILD=TRUE $(BIN)/python -m pip install --quiet \
		--no-deps --no-build-isolation --no-cache-dir --target $@.new --constraint docker/constraints.txt \
		fla-core einops causal-conv1d
	mv $@.new $@

# Servers and programs for the tests, which skip what needs one that is absent.
CONDA ?= $(firstword $(foreach name,micromamba mamba conda,$(shell command -v $(name))))
TOOLS := seaweedfs kubernetes-server=1.34 kubernetes-client=1.34 etcd jq loki-logcli
tools: .venv/tools/installed
.venv/tools/installed: | .venv/installed
	@test -n "$(CONDA)" || { echo "These come from conda-forge, so install micromamba first: $(TOOLS)"; exit 1; }
	$(CONDA) create --yes --quiet --prefix $(CURDIR)/.venv/tools --override-channels --channel conda-forge $(TOOLS)
	touch $@

schema: install
	$(BIN)/python -m shardgen.runner.monitoring.event_types > pipeline/shardgen/events.schema.json

demo: install
	$(BIN)/python jobs/demo.py

test: install $(if $(filter Linux,$(shell uname)),.venv/kernel-packages)
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest --numprocesses auto --maxprocesses 4 --dist worksteal

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

pins: install
	$(BIN)/python docker/check_pins.py

# Installs nothing and needs no network: it uses .venv if there is one, and else the machine's own Python.
GPU_PYTHON ?= $(if $(wildcard $(BIN)/python),$(BIN)/python,$(PYTHON))
gpu-check: export PYTHONPATH := pipeline$(if $(PYTHONPATH),:$(PYTHONPATH))
gpu-check:
	@$(GPU_PYTHON) -c "import sys, torch; sys.exit(None if torch.cuda.is_available() else 'gpu-check needs a CUDA GPU')"
	$(GPU_PYTHON) -m pytest --confcutdir=tests/gpu tests/gpu
	$(GPU_PYTHON) benchmarks/gpu.py
