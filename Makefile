# A thin front for CMake and pip. See the README.
PYTHON ?= python3
VENV := .venv
BUILD := build/main
PIP := $(VENV)/bin/python -m pip install --quiet

.PHONY: build demo test lint sanitize sweep bench clean

build: $(VENV)/installed
	$(VENV)/bin/python -m pip install --verbose --no-build-isolation --no-deps \
	  --config-settings build-dir=$(BUILD) --config-settings cmake.define.NANHOUND_TESTS=$(or $(TESTS),OFF) . \
	  > $(VENV)/build.log 2>&1 || { tail -n 60 $(VENV)/build.log; exit 1; }
	@grep -h -A1 "nanhound: building" $(VENV)/build.log | grep -v -e '-- [A-Z]' || true

$(VENV)/installed: requirements-dev.txt tools/install-packages.sh
	tools/install-packages.sh
	$(PYTHON) -m venv $(VENV)
	$(PIP) --upgrade pip
	$(PIP) -r requirements-dev.txt
	touch $@

demo: build
	$(VENV)/bin/nanhound run -o build/demo -- $(VENV)/bin/python examples/overflow.py; test $$? -eq 3
	$(VENV)/bin/nanhound replay build/demo

test: TESTS = ON
test: build
	ctest --test-dir $(BUILD) --output-on-failure --parallel 2
	$(VENV)/bin/python -m pytest --numprocesses auto --maxprocesses 8
	$(VENV)/bin/python tests/check_cases.py --replay --bisect

lint: $(VENV)/installed
	tools/lint.sh

sanitize: build
	tools/sanitize.sh

sweep: TESTS = ON
sweep: build
	$(VENV)/bin/python tests/opinfo_sweep.py

bench: build
	$(VENV)/bin/python tools/bench/compare.py gpu kernels profile cpu host startup soak

clean:
	rm -rf build $(VENV)
