PYTHON ?= python3
BIN := .venv/bin

.PHONY: install demo test lint pins gpu-check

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

demo: install
	$(BIN)/python jobs/demo.py

test: install $(if $(filter Linux,$(shell uname)),.venv/kernel-packages)
	$(BIN)/python -m pytest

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
