# Every target does its own set-up: in $(VENV), or for a GPU in build/gpu.

# The interpreter that makes the environment: 3.11 or newer.
PYTHON ?= python3
# What pip installs for development. For another: make test TORCH=torch==2.11.0
TORCH ?= torch==2.13.0
VENV ?= .venv
# More arguments for the target's command: make demo ARGS="--dtype float16"
ARGS ?=

BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check
CXX_FILES := $(shell find benchmarks csrc tests -name '*.cpp' -o -name '*.h')
ON_GPU := PYTHONPATH=$(CURDIR)/build/gpu$${PYTHONPATH:+:$$PYTHONPATH} HF_HUB_OFFLINE=1
# The other tests make no CUDA tensors.
GPU_TESTS := $(addprefix tests/, gpu triton_kernels ops runtime training testing conversion diagnosis \
  test_functional.py distributed/test_nccl.py cli/test_training.py \
  examples/test_gradient_penalty.py integrations/test_llama_blocks.py integrations/test_generation.py \
  test_docs.py::test_snippets_run[cuda-graphs.md])

# Each of these files records a finished installation.
STAMPS := $(VENV)/stamps
HAS_TORCH := $(STAMPS)/torch-$(firstword $(shell echo '$(TORCH)' | cksum))
HAS_HALFWISE := $(STAMPS)/halfwise
HAS_BUILD_TOOLS := $(STAMPS)/build-tools
HAS_MKDOCS := $(STAMPS)/mkdocs
HAS_DEV := $(STAMPS)/extra-dev
HAS_BENCH := $(STAMPS)/extra-bench

.PHONY: help demo test pytest test-slow test-torches test-gpu lint bench bench-models bench-scale bench-gpu
.PHONY: figures bench-int8 bench-generate bench-loss
.PHONY: bench-host bench-error bench-convert bench-diagnose bench-ranks compare gpu-setup asan aarch64 wheel clean
.PHONY: docs docs-serve test-wheel
.PHONY: bench-traffic
# Two runs of pip in one environment can damage it.
.NOTPARALLEL:

help: ## list the targets
	@awk -F ':.*## ' '/^[a-z0-9-]+:.*## / { printf "make %-14s %s\n", $$1, $$2 }' Makefile

demo: $(HAS_HALFWISE) ## compare float32, autocast and halfwise on a small transformer
	@$(BIN)/halfwise demo $(ARGS)

test: lint docs pytest ## lint, build the site, then run the tests

pytest: $(HAS_DEV) ## run the tests alone
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest --numprocesses auto --maxprocesses 4 --dist loadfile $(ARGS)

test-slow: ## run the long sweeps, which `make test` leaves out
	$(MAKE) pytest ARGS="-m slow $(ARGS)"

test-torches: ## run the tests on the oldest and the newest PyTorch; each downloads gigabytes
	$(MAKE) pytest VENV=build/torch-2.11 TORCH='torch==2.11.*'
	$(MAKE) pytest VENV=build/torch-2.14 TORCH='torch==2.14.*'

test-gpu: gpu-setup ## run the tests on a CUDA device, in PYTHON's environment and offline
	$(ON_GPU) OMP_NUM_THREADS=1 TORCHINDUCTOR_COMPILE_THREADS=1 $(PYTHON) -m pytest \
	  --numprocesses auto --maxprocesses 16 --dist worksteal -m '' $(GPU_TESTS) $(ARGS)

lint: $(HAS_DEV) ## check style, types and import layers
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/clang-format --dry-run --Werror $(CXX_FILES)
	$(BIN)/lint-imports --no-logo
	$(BIN)/mypy

docs: $(HAS_MKDOCS) ## build the manual as a site in build/site, and check its links
	NO_MKDOCS_2_WARNING=1 $(BIN)/mkdocs build

docs-serve: $(HAS_MKDOCS) ## serve the site on localhost, and rebuild it as you edit
	NO_MKDOCS_2_WARNING=1 $(BIN)/mkdocs serve --no-strict $(ARGS)

compare: $(HAS_DEV) ## compare results, bit for bit, with the last release or ARGS=COMMIT
	$(BIN)/python scripts/compare_commits.py $(ARGS)

bench: $(HAS_BENCH) ## measure speed and memory against stock PyTorch
	$(BIN)/python benchmarks/run.py $(ARGS)

figures: $(HAS_BENCH) ## rerun the benchmarks, and rewrite the manual's tables and its chart
	$(BIN)/python scripts/figures.py $(ARGS)

bench-models: $(HAS_BENCH) ## time whole steps of eight models; ARGS=--quick compiles nothing
	$(BIN)/python benchmarks/whole_steps.py $(ARGS)

bench-host: $(HAS_BENCH) ## time steps that are all Python and dispatch, as a waiting GPU sees them
	$(BIN)/python benchmarks/host.py $(ARGS)

bench-generate: $(HAS_BENCH) ## time a generated token, and count what a Llama saves for backward
	$(BIN)/python benchmarks/generation.py

bench-loss: $(HAS_BENCH) ## measure the output layer and loss that hold no logits
	$(BIN)/python benchmarks/output_layer.py

bench-error: $(HAS_BENCH) ## measure how far three pretrained models are from float32
	$(BIN)/python benchmarks/whole_error.py

bench-int8: $(HAS_BENCH) ## measure the speed, memory and error of 8-bit products
	$(BIN)/python benchmarks/eight_bit.py $(ARGS)

bench-scale: $(HAS_BENCH) ## run each CPU kernel at ten times the size, and past 2^31 elements
	$(BIN)/python benchmarks/scale.py $(ARGS)

bench-gpu: gpu-setup ## measure speed on a CUDA device, in PYTHON's environment and offline
	$(ON_GPU) $(PYTHON) benchmarks/gpu.py $(ARGS)

bench-traffic: $(HAS_BENCH) ## count a step's launches and bytes on CUDA's code paths, without a GPU
	$(BIN)/python benchmarks/traffic.py $(ARGS)

bench-convert: $(HAS_BENCH) ## convert real models beside other converters, and large ones
	$(BIN)/python benchmarks/conversion_scale.py
	$(BIN)/python benchmarks/conversion.py

bench-diagnose: $(HAS_BENCH) ## audit and tune real models
	$(BIN)/python benchmarks/audit.py cost
	$(BIN)/python benchmarks/audit.py
	$(BIN)/python benchmarks/tune.py

bench-ranks: $(HAS_BENCH) ## reduce gradients over 2, 3 and 8 loopback ranks
	$(BIN)/python benchmarks/distributed.py

asan: $(HAS_DEV) $(HAS_BUILD_TOOLS) ## test the kernels under AddressSanitizer
	PYTHON=$(BIN)/python scripts/asan.sh $(ARGS)

aarch64: $(HAS_HALFWISE) $(HAS_BUILD_TOOLS) ## cross-compile the kernels, and run them under QEMU
	PYTHON=$(BIN)/python scripts/aarch64.sh

wheel: $(STAMPS)/venv ## build a wheel in dist/
	$(BIN)/python -m pip wheel --disable-pip-version-check --no-deps --wheel-dir dist .

test-wheel: ## build and audit a release wheel, and run it on the oldest and the newest PyTorch
	$(PYTHON) scripts/try_wheel.py $(or $(ARGS),'torch==2.11.*' 'torch==2.14.*')

clean: ## remove .venv, build outputs and caches
	rm -rf .venv build dist .hypothesis .*_cache
	find benchmarks scripts src tests -name __pycache__ -prune -exec rm -rf {} +

# Builds halfwise for an environment that has PyTorch for CUDA, and leaves that environment alone.
gpu-setup:
	@$(PYTHON) scripts/gpu_check.py
	$(PYTHON) -m pip install --quiet --disable-pip-version-check --no-index --no-deps --upgrade \
	  --no-build-isolation --config-settings build-dir=build/gpu-objects --target build/gpu .

$(STAMPS)/venv:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit( \
	  "halfwise needs Python 3.11 or newer. Name one: make PYTHON=python3.12 ...")'
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	@mkdir -p $(STAMPS) && touch $@

$(HAS_TORCH): $(STAMPS)/venv
	$(INSTALL) $(foreach argument,$(TORCH),'$(argument)')
	@rm -f $(STAMPS)/torch-* && touch $@

# The folders are listed too, so that removing a source also rebuilds.
$(HAS_HALFWISE): pyproject.toml CMakeLists.txt $(shell find csrc) | $(HAS_TORCH)
	@echo "Compiling halfwise's kernels. This takes a minute or two."
	$(INSTALL) --editable .
	@touch $@

# Installs a list in pyproject.toml. Asking pip for ".[dev]" would compile the kernels again.
install_list = $(BIN)/python -c 'import tomllib; \
  print(*tomllib.load(open("pyproject.toml", "rb"))$(1), sep="\n")' > $@.txt && $(INSTALL) -r $@.txt

$(STAMPS)/extra-%: pyproject.toml | $(HAS_HALFWISE)
	@echo "Installing the $* extra."
	@$(call install_list,["project"]["optional-dependencies"]["$*"])
	@touch $@

# The site needs neither PyTorch nor a compiler.
$(HAS_MKDOCS): pyproject.toml | $(STAMPS)/venv
	@echo "Installing MkDocs."
	@$(call install_list,["project"]["optional-dependencies"]["docs"])
	@touch $@

$(HAS_BUILD_TOOLS): pyproject.toml | $(HAS_HALFWISE)
	@echo "Installing the build tools."
	@$(call install_list,["build-system"]["requires"])
	@touch $@
