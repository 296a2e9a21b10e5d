#!/usr/bin/env bash
# Runs the C++ tests and the tracer's Python tests, on the CPU, under a sanitizer. `make sanitize` sets it up.
#   tools/sanitize.sh [--only-cpp] [asan] [tsan]
set -euo pipefail
cd "$(dirname "$0")/.."
only_cpp=false
[[ ${1:-} != --only-cpp ]] || { only_cpp=true; shift; }
(($#)) || set -- asan tsan
python=.venv-pinned/bin/python
jobs=$(nproc) # Before OMP_NUM_THREADS is set, which nproc obeys.

# LibTorch and Python are not instrumented, and keep much until exit.
export ASAN_OPTIONS=detect_leaks=0 TSAN_OPTIONS=ignore_noninstrumented_modules=1 OMP_NUM_THREADS=1
# Shadow memory for the gigabytes of these tests takes many minutes.
export GTEST_FILTER='-*Huge*'

for preset in "$@"; do
  build=$PWD/build/$preset
  cmake --preset "$preset" >/dev/null
  cmake --build --preset "$preset" --parallel "$jobs"
  # The sanitizers' fixed address ranges clash with a randomised layout.
  setarch -R ctest --preset "$preset" --parallel "$jobs"
  if $only_cpp; then continue; fi

  python_tests=(tests/tracer)
  [[ $preset != tsan ]] || python_tests=(tests/tracer/hook/test_harmless.py tests/tracer/api/test_python_api.py)
  rm -rf "$build/site" && mkdir "$build/site"
  cp -r "$($python -c 'import nanhound; print(*nanhound.__path__)')" "$build/site"
  cp "$build/tracer/libnanhound_tracer.so" "$build"/site/nanhound/lib/torch-*/
  NANHOUND_BUILD=$build PYTHONPATH=$build/site setarch -R \
    env LD_PRELOAD="$(g++ -print-file-name="lib$preset.so") $(g++ -print-file-name=libstdc++.so)" \
    $python -m pytest --quiet --capture=sys -k "not cuda" "${python_tests[@]}"
done
