PYTHON ?= python3
BIN := .venv/bin

.PHONY: install demo test test-slow test-lowest lint pins tools schema docs simulate gpu-wheels gpu-check

install: .venv/installed

.venv/installed: pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --editable '.[dev]'
	touch $@

# The tests and the simulator call fla's real Python code. It is kept out of the environment, where transformers would
# bind it.
.venv/kernel-packages: .venv/installed
	rm -rf $@ $@.new
	$(BIN)/python -m pip install --quiet --no-deps --target $@.new --constraint docker/constraints.txt fla-core einops
	mv $@.new $@

# The tests compile FlashInfer's kernel for our call. This is only what that needs, and is still over a gigabyte.
FLASHINFER := flashinfer-python apache-tvm-ffi cuda-core einops ninja nvidia-ml-py portalocker tabulate
.venv/flashinfer: docker/constraints.txt | .venv/installed
	rm -rf $@ $@.new
	$(BIN)/python -m pip install --quiet --no-deps --target $@.new --constraint $< $(FLASHINFER) nvidia-cutlass-dsl \
		$(foreach part,base core cu13,nvidia-cutlass-dsl-libs-$(part)==$$(sed -n 's/^nvidia-cutlass-dsl==//p' $<))
	mv $@.new $@

# It writes the tests' input. Its pins conflict with ours, so it has an environment of its own.
.venv/img2dataset/installed: | .venv/installed
	$(PYTHON) -m venv --clear .venv/img2dataset
	.venv/img2dataset/bin/python -m pip install --quiet 'img2dataset==1.47.*'
	touch $@

# Servers and programs for the tests, which skip what needs one that is absent.
CONDA ?= $(firstword $(foreach name,micromamba mamba conda,$(shell command -v $(name))))
TOOLS := seaweedfs kubernetes-server=1.34 kubernetes-client=1.34 etcd jq loki-logcli
tools: .venv/tools/installed
.venv/tools/installed: | .venv/installed
	@test -n "$(CONDA)" || { echo "These come from conda-forge, so install micromamba first: $(TOOLS)"; exit 1; }
	$(CONDA) create --yes --quiet --prefix $(CURDIR)/.venv/tools --override-channels --channel conda-forge $(TOOLS)
	touch $@

schema: install
	$(BIN)/python -m shardgen.monitoring.event_types > pipeline/shardgen/events.schema.json

docs: schema
	$(BIN)/python docs/generate.py

demo: install
	$(BIN)/python jobs/demo.py

PYTEST := OMP_NUM_THREADS=1 $(BIN)/python -m pytest --numprocesses auto --maxprocesses 4 --dist worksteal
test: install
	$(PYTEST) -m "not slow"

test-slow: install .venv/img2dataset/installed $(if $(filter Linux,$(shell uname)),.venv/kernel-packages .venv/flashinfer)
	$(PYTEST) -m slow

# The main paths on the lowest version that pyproject.toml allows of each dependency.
LOWEST_TESTS := tests/job/test_job.py tests/prepare tests/fetch tests/inputs tests/engine/test_control.py \
	tests/engine/test_engines.py tests/models/test_families.py tests/stores/test_hub.py tests/tools/test_plan.py \
	tests/llm/test_tables.py tests/llm/test_labels.py tests/models/test_fp8.py tests/models/test_mtp.py
.venv/lowest/installed: pyproject.toml | .venv/installed
	$(PYTHON) -m venv --clear .venv/lowest
	sed -n 's/^    "\([a-z0-9-]*\)>=\([0-9.]*\)",.*/\1==\2/p' pyproject.toml > .venv/lowest/constraints.txt
	.venv/lowest/bin/python -m pip install --quiet --constraint .venv/lowest/constraints.txt --editable '.[jxl,s3]' \
		compressed-tensors duckdb hypothesis polars pypdf pytest pytest-xdist reportlab scikit-image webdataset
	.venv/lowest/bin/python -m pip install --quiet --no-deps sk-video trl
	touch $@

test-lowest: .venv/lowest/installed
	$(subst $(BIN),.venv/lowest/bin,$(PYTEST)) -m "not slow" $(LOWEST_TESTS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

pins: install
	$(BIN)/python docker/check_pins.py

simulate: install .venv/kernel-packages
	$(BIN)/python benchmarks/simulate.py $(ARGS)

# The packages that a machine with torch and transformers usually lacks. Gather them where there is a network.
WHEELS ?= .wheels
WHEELS_PYTHON ?= 3.12
WHEELS_PACKAGES := annotated-types braceexpand chardet einops fla-core flash-linear-attention greenlet pillow-heif pydantic \
	pydantic-core pypdfium2 typing-extensions typing-inspection
gpu-wheels:
	rm -f $(WHEELS)/*.whl
	$(PYTHON) -m pip download --quiet --no-deps --only-binary :all: --python-version $(WHEELS_PYTHON) --dest $(WHEELS) \
		$(addprefix --platform manylinux,_2_28_x86_64 _2_27_x86_64 _2_17_x86_64 2014_x86_64) \
		--constraint docker/constraints.txt $(WHEELS_PACKAGES)

# Needs no network. It uses .venv if there is one, and else the machine's own Python with the gathered wheels.
GPU_PYTHON ?= $(if $(wildcard $(BIN)/python),$(BIN)/python,$(PYTHON))
gpu-check:
	$(GPU_PYTHON) benchmarks/gpu_check.py $(ARGS)
