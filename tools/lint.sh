#!/usr/bin/env bash
# Runs every linter. `make lint` sets it up.
#   tools/lint.sh [PATTERN]    clang-tidy reads only the targets whose path matches
set -euo pipefail
cd "$(dirname "$0")/.."
tools/install-packages.sh clang-format clang-tidy
bin=.venv-pinned/bin

$bin/python tools/check_layers.py
$bin/ruff check .
$bin/ruff format --check .
MYPYPATH=tools/python $bin/mypy --explicit-package-bases tools/python/nanhound
$bin/mypy tools/bench tools/wheel tools/check_layers.py cmake examples
git ls-files -z '*.cc' '*.h' '*.cu' '*.cuh' | xargs -0 clang-format --dry-run --Werror

# Parsing LibTorch's headers is most of clang-tidy's work, so it reads each target as one file.
# It also checks the locks' annotations: see .clang-tidy.
cmake --preset lint >/dev/null
schemas=(proto/*.proto)
headers=("${schemas[@]/%.proto/.pb.h}")
cmake --build build/lint --target "${headers[@]/#/generated/}" >/dev/null
$bin/python -c "
import json
files = {entry['file'] for entry in json.load(open('build/lint/compile_commands.json'))}
print(*sorted(file for file in files if not file.endswith(('.cu', '.pb.cc'))), sep='\n')" |
  grep -E "${1:-.}" | xargs -d '\n' -n 1 -P "$(nproc)" clang-tidy --quiet -p build/lint

# These are in no target of that build.
torch=$(echo build/lint/torch-*)
git ls-files 'examples/*.cc' '*_fuzzer.cc' tools/bench/stack_sampler.cc | { grep -E "${1:-.}" || true; } | xargs -I FILE -P "$(nproc)" clang-tidy --quiet FILE -- \
  -std=c++20 -I. -Itracer/include -isystem build/lint/generated -isystem "$torch" -DNANHOUND_LINKED
