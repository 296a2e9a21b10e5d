#!/usr/bin/env bash
# Runs every linter. It needs the .venv of `make build`.
set -euo pipefail
cd "$(dirname "$0")/.."
tools/install-packages.sh clang-format clang-tidy

.venv/bin/ruff check .
.venv/bin/ruff format --check .
MYPYPATH=tools/python .venv/bin/mypy --explicit-package-bases tools/python/nanhound
.venv/bin/mypy tools/bench cmake examples
git ls-files -z '*.cc' '*.h' '*.cu' '*.cuh' | xargs -0 clang-format --dry-run --Werror

# Parsing LibTorch's headers is most of clang-tidy's work, so it reads each target as one file.
cmake -S . -B build/lint -G Ninja -DPython_EXECUTABLE="$PWD/.venv/bin/python" -DNANHOUND_TESTS=ON \
  -DCMAKE_UNITY_BUILD_BATCH_SIZE=0 >/dev/null
cmake --build build/lint --target generated/proto/trace.pb.h generated/proto/options.pb.h >/dev/null
.venv/bin/python -c "
import json
files = {entry['file'] for entry in json.load(open('build/lint/compile_commands.json'))}
print(*sorted(file for file in files if not file.endswith(('.cu', '.pb.cc'))), sep='\n')" |
  grep -E "${1:-.}" | xargs -d '\n' -n 1 -P "$(nproc)" clang-tidy --quiet -p build/lint

# These are in no target of that build.
torch=$(echo build/lint/torch-*)
git ls-files 'examples/*.cc' '*_fuzzer.cc' tools/bench/stack_sampler.cc | { grep -E "${1:-.}" || true; } | xargs -I FILE -P "$(nproc)" clang-tidy --quiet FILE -- \
  -std=c++20 -I. -Itracer/include -isystem build/lint/generated -isystem "$torch" -DNANHOUND_LINKED
