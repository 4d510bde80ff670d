#!/usr/bin/env bash
# Usage: build-llama-adapter.sh LLAMA ADAPTER
# LLAMA is where llama.cpp is installed, or a checkout of it that has been built in LLAMA/build.
set -euo pipefail
adapter=$2
root=$(dirname "$0")/..
if [[ ! -f $1/include/llama.h ]]; then
    echo "There is no $1/include/llama.h. Say where llama.cpp is: make llama-adapter LLAMA=FOLDER" >&2
    exit 2
fi
llama=$(realpath "$1")

for libraries in "$llama"/{lib,lib64,build/bin}; do
    [[ -f $libraries/libllama.so ]] || continue
    mkdir -p "$(dirname "$adapter")"
    "${CC:-cc}" -std=c11 -O2 -Wall -Wextra -D_GNU_SOURCE -shared -fPIC -fvisibility=hidden \
        -I "$root/include" -I "$root/src" -isystem "$llama/include" -isystem "$llama/ggml/include" \
        "$root/src/verify/llama_adapter.c" -o "$adapter" \
        -L "$libraries" -Xlinker -rpath -Xlinker "$libraries" -lllama -lggml -lggml-base
    echo "Built $adapter for $libraries/libllama.so"
    exit
done
echo "There is no libllama.so in $llama. Build it with -DBUILD_SHARED_LIBS=ON." >&2
exit 2
