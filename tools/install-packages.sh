#!/usr/bin/env bash
# Installs the Debian or Ubuntu packages that the build needs, and any that are named.
set -euo pipefail
wanted=(g++ cmake ninja-build ccache python3-venv python3-dev libabsl-dev libprotobuf-dev protobuf-compiler libcli11-dev
  nlohmann-json3-dev libutfcpp-dev libxxhash-dev libgtest-dev libgmock-dev "$@")
if ! command -v dpkg-query >/dev/null; then
  echo "This is not Debian or Ubuntu, so install the likes of these yourself: ${wanted[*]}" >&2
  exit 0
fi
missing=()
for package in "${wanted[@]}"; do
  [[ $(dpkg-query -W -f '${Status}' "$package" 2>/dev/null) == "install ok installed" ]] || missing+=("$package")
done
((${#missing[@]})) || exit 0
as_root=()
((EUID == 0)) || as_root=(sudo)
"${as_root[@]}" apt-get update -qq
"${as_root[@]}" env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends "${missing[@]}"
