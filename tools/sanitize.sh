#!/usr/bin/env bash
# Runs the C++ tests and the tracer's Python tests, on the CPU, under a sanitizer.
#   tools/sanitize.sh [address,undefined] [thread]
set -euo pipefail
cd "$(dirname "$0")/.."
(($#)) || set -- address,undefined thread

for sanitizer in "$@"; do
  build=$PWD/build/sanitize-${sanitizer%%,*}
  if [[ $sanitizer == thread ]]; then
    # Only the tracer and the scan have threads.
    parts="proto;kernels;tracer/ops;tracer" targets=(nanhound_tracer kernels_test) runtime=libtsan.so
    cpp_tests=kernels python_tests=(tests/tracer/hook/test_harmless.py tests/tracer/api/test_python_api.py)
  else
    parts="proto;kernels;tracer/ops;tracer;replay;tools" targets=(all) runtime=libasan.so
    cpp_tests=. python_tests=(tests/tracer)
  fi
  cmake -S . -B "$build" -G Ninja -DPython_EXECUTABLE="$PWD/.venv/bin/python" -DNANHOUND_TESTS=ON -DNANHOUND_CUDA=OFF \
    -DNANHOUND_SANITIZE="$sanitizer" -DNANHOUND_PARTS="$parts" -Wno-dev >/dev/null 2>&1
  cmake --build "$build" --parallel "$(nproc)" --target "${targets[@]}"

  # LibTorch and Python are not instrumented, and keep much until exit.
  export ASAN_OPTIONS=detect_leaks=0 TSAN_OPTIONS=ignore_noninstrumented_modules=1 OMP_NUM_THREADS=1
  # Shadow memory for their gigabytes takes many minutes.
  export GTEST_FILTER='-*Huge*'
  # The sanitizers' fixed address ranges clash with a randomised layout.
  setarch -R ctest --test-dir "$build" --output-on-failure --parallel "$(nproc)" -R "$cpp_tests"

  rm -rf "$build/site" && mkdir "$build/site"
  cp -r "$(.venv/bin/python -c 'import nanhound; print(*nanhound.__path__)')" "$build/site"
  cp "$build/tracer/libnanhound.so" "$build/site/nanhound/lib"
  PYTHONPATH=$build/site setarch -R \
    env LD_PRELOAD="$(g++ -print-file-name=$runtime) $(g++ -print-file-name=libstdc++.so)" \
    .venv/bin/python -m pytest --quiet --capture=sys -k "not cuda" "${python_tests[@]}"
done
