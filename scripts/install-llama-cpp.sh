#!/usr/bin/env bash
# Usage: install-llama-cpp.sh
# Installs conda-forge's llama.cpp for the tests, unless it is there, and prints the folder of its
# programs. Every checkout shares it. Exits with 77 if nothing here can install conda packages.
set -euo pipefail
build=9222
prefix=${XDG_CACHE_HOME:-$HOME/.cache}/keel/llama.cpp-$build

mkdir -p "$(dirname "$prefix")"
exec 9>"$prefix.lock"
flock 9

if [[ ! -e $prefix/complete ]]; then
    if ! installer=$(command -v micromamba || command -v mamba || command -v conda); then
        echo "The tests against llama.cpp need micromamba, mamba or conda to install it." >&2
        exit 77
    fi
    echo "Installing llama.cpp b$build in $prefix" >&2
    rm -rf "$prefix"
    "$installer" create --yes --quiet --prefix "$prefix" --override-channels --channel conda-forge \
        "llama.cpp=$build=cpu*" >&2
    touch "$prefix/complete"
fi
echo "$prefix/bin"
