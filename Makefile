# A thin front for CMake and pip. CONTRIBUTING.md describes the targets.
PYTHON ?= python3
.DEFAULT_GOAL := build

# nanhound is compiled for one version of torch, so each has its own environment and build.
TORCH := newest
ifeq ($(TORCH),newest)
  VENV := .venv
  BUILD := build/main
  CONSTRAINTS :=
else ifeq ($(TORCH),oldest)
  VENV := .venv-oldest
  BUILD := build/oldest
  CONSTRAINTS := requirements-oldest.txt
else
  $(error TORCH must be newest or oldest)
endif

export UV_HTTP_TIMEOUT ?= 180
# Where PYTHONDONTWRITEBYTECODE is set, each process of the tests would otherwise compile torch anew.
INSTALL := $(VENV)/bin/uv pip install --quiet --compile-bytecode --python $(VENV)/bin/python $(addprefix --constraint ,$(CONSTRAINTS))
RUN := NANHOUND_BUILD=$(CURDIR)/$(BUILD) NANHOUND_CHECK_ORIGINS=$(CURDIR)/$(BUILD)/test-bin/check_origins $(VENV)/bin/python
CTEST := ctest --test-dir $(BUILD) --output-on-failure --no-tests=error --parallel 2
PYTEST := $(RUN) -m pytest --numprocesses auto --maxprocesses 8

# What a new version of torch is most likely to break.
QUICK_TESTS := tests/tracer/hook tests/tracer/ops tests/tracer/site tests/tracer/damage tests/tracer/api \
  tests/programs/test_compiled_graphs.py tests/programs/test_opinfo_sample.py tests/programs/test_install.py
QUICK_CASES := mapped_large float8 gemma_residual vae_decode t5_feed adam fp16_masked_attention label_out_of_range

.PHONY: build dev demo test test-all test-quick lint sanitize sanitize-cpp sweep bench clean
.NOTPARALLEL:

demo: build
	$(VENV)/bin/nanhound run -o build/demo -- $(VENV)/bin/python examples/overflow.py; test $$? -eq 3
	$(VENV)/bin/nanhound replay build/demo

test:
	$(MAKE) test-all TORCH=oldest
	$(MAKE) test-quick TORCH=newest

test-all: dev
	$(CTEST)
	$(PYTEST)
	$(RUN) tests/check_cases.py --replay --bisect
	$(RUN) tests/check_cases.py --watch --replay

test-quick: dev
	$(CTEST)
	$(PYTEST) $(QUICK_TESTS)
	$(RUN) tests/check_cases.py --replay --bisect $(QUICK_CASES)

# $(call build,ON) builds the tests too.
define build
	$(VENV)/bin/python -m pip install --verbose --no-build-isolation --no-deps \
	  --config-settings build-dir=$(BUILD) --config-settings cmake.define.NANHOUND_TESTS=$(1) . \
	  > $(VENV)/build.log 2>&1 || { tail -n 60 $(VENV)/build.log; exit 1; }
	@grep -h -A1 "nanhound: building" $(VENV)/build.log | grep -v -e '-- [A-Z]' || true
endef

build: $(VENV)/has-torch
	$(call build,OFF)

dev: $(VENV)/has-dev-tools
	$(call build,ON)

$(VENV)/has-torch: requirements.txt $(CONSTRAINTS) tools/install-packages.sh
	tools/install-packages.sh
	$(PYTHON) -m venv $(VENV)
	$(VENV)/bin/python -m pip install --quiet --upgrade pip uv
	$(INSTALL) --upgrade-package torch -r requirements.txt
	touch $@

$(VENV)/has-dev-tools: requirements-dev.txt $(VENV)/has-torch
	$(INSTALL) --upgrade-package torchvision -r requirements-dev.txt
	touch $@

# The linters and the sanitizers use the oldest torch, as the presets of CMakePresets.json say.
lint:
	$(MAKE) .venv-oldest/has-dev-tools TORCH=oldest
	tools/lint.sh

sanitize:
	$(MAKE) dev TORCH=oldest
	tools/sanitize.sh

sanitize-cpp:
	$(MAKE) .venv-oldest/has-torch TORCH=oldest
	tools/sanitize.sh --only-cpp asan

sweep: dev
	$(RUN) tests/opinfo_sweep.py
	$(RUN) tests/tracer/ops/check_op_table.py

bench: dev
	$(RUN) tools/bench/gpu_steps.py
	$(RUN) tools/bench/compare.py kernels profile cpu host startup soak growth
	$(RUN) tools/bench/compare.py fp32 --workloads llama_1b
	$(RUN) tools/bench/compare.py profile host soak --flags watch

clean:
	rm -rf build .venv .venv-oldest
