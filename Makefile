# A thin front for CMake and pip. CONTRIBUTING.md describes the targets.
PYTHON ?= python3
.DEFAULT_GOAL := build

# A build from source is for one version of torch, so each has its own environment and build.
TORCH := newest
ifeq ($(TORCH),newest)
  VENV := .venv
  BUILD := build/main
  CONSTRAINTS :=
else ifeq ($(TORCH),pinned)
  VENV := .venv-pinned
  BUILD := build/pinned
  CONSTRAINTS := requirements-pinned.txt
else
  $(error TORCH must be newest or pinned)
endif

export UV_HTTP_TIMEOUT ?= 180
# Where PYTHONDONTWRITEBYTECODE is set, each process of the tests would otherwise compile torch anew.
INSTALL := $(VENV)/bin/uv pip install --quiet --compile-bytecode --python $(VENV)/bin/python $(addprefix --constraint ,$(CONSTRAINTS))
RUN := NANHOUND_BUILD=$(CURDIR)/$(BUILD) NANHOUND_CHECK_ORIGINS=$(CURDIR)/$(BUILD)/test-bin/check_origins $(VENV)/bin/python
CTEST := ctest --test-dir $(BUILD) --output-on-failure --no-tests=error --parallel 2
PYTEST := $(RUN) -m pytest --numprocesses auto --maxprocesses 8

.PHONY: build dev demo test test-all wheel test-wheel lint sanitize sanitize-cpp sweep bench clean
.NOTPARALLEL:

demo: build
	$(VENV)/bin/nanhound run -o build/demo -- $(VENV)/bin/python examples/overflow.py; test $$? -eq 3
	$(VENV)/bin/nanhound replay build/demo

test:
	$(MAKE) test-all TORCH=pinned

test-all: dev
	$(CTEST)
	$(PYTEST)
	$(RUN) tests/check_cases.py --replay --bisect
	$(RUN) tests/check_cases.py --watch --replay

# TORCHES="2.9 2.16" keeps both to those versions.
wheel:
	$(PYTHON) tools/wheel/build.py $(if $(TORCHES),--torch $(TORCHES))

test-wheel: wheel
	$(PYTHON) tools/wheel/check.py $(if $(TORCHES),--torch $(TORCHES))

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

# The linters and the sanitizers use the pinned torch, as the presets of CMakePresets.json say.
lint:
	$(MAKE) .venv-pinned/has-dev-tools TORCH=pinned
	tools/lint.sh

sanitize:
	$(MAKE) dev TORCH=pinned
	tools/sanitize.sh

sanitize-cpp:
	$(MAKE) .venv-pinned/has-torch TORCH=pinned
	tools/sanitize.sh --only-cpp asan

sweep: dev
	$(RUN) tests/opinfo_sweep.py
	$(RUN) tests/tracer/ops/check_op_table.py

bench: dev
	$(RUN) tools/bench/gpu_steps.py
	$(RUN) tools/bench/compare.py kernels profile cpu host startup soak growth
	$(RUN) tools/bench/compare.py fp32 --workloads llama_1b
	$(RUN) tools/bench/compare.py compile --workloads llama_compiled tiny_gpt_graphed --flags watch
	$(RUN) tools/bench/compare.py profile host soak --flags watch

clean:
	rm -rf build dist .venv .venv-pinned
