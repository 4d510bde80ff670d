#!/usr/bin/env bash
# Usage: fuzz.sh BUILD SECONDS [NAME...]
# Runs the named fuzzers of a build, or all, for SECONDS each and one to a core. Corpora, logs and
# failing inputs stay in BUILD/fuzzing/NAME.
set -euo pipefail
build=$(realpath "$1")
seconds=$2
cd "$(dirname "$0")/.."
# One input frees little, and a small quarantine keeps the heap in the cache.
export ASAN_OPTIONS=quarantine_size_mb=8:${ASAN_OPTIONS:-}

# The sources whose string literals are each fuzzer's dictionary.
declare -A sources=(
    [document]="src/verify/*.c"
    [gguf]="src/formats/gguf*.c src/models/gguf*.c src/text/tokenizer/gguf*.c"
    [grammar]="src/text/grammar/*.c"
    [http]="src/server/http/*.c"
    [jinja]="src/text/jinja/*.c"
    [json]="src/json/*.c"
    [npy]="src/verify/np[yz].c"
    [reply]="src/text/reply/*.c"
    [request]="src/openai/*.c src/text/chat/*.c src/text/grammar/schema*.c"
    [safetensors]="src/base/dtype.c src/formats/safetensors*.c src/models/*_json.c src/models/families/*.c"
    [tokenizer]="src/text/tokenizer/*.c"
)

fuzz() {
    local folder=$build/fuzzing/$1
    mkdir -p "$folder/corpus"
    # shellcheck disable=SC2086
    grep -hv '^#include' ${sources[$1]} | grep -oE '"[!#-[^-~]{1,40}"' | sort -u >"$folder/words"
    if ! "$build/tests/fuzz/fuzz_$1" "$folder/corpus" --seeds="$folder/corpus" -dict="$folder/words" \
        -max_total_time="$seconds" -timeout=25 -rss_limit_mb=2048 -malloc_limit_mb=1024 \
        -artifact_prefix="$folder/" >"$folder/log" 2>&1; then
        tail -n 80 "$folder/log"
        echo "$1: FAILED; see $folder/log"
        return 1
    fi
    echo "$1: $(tail -n 1 "$folder/log")"
}

names=("${@:3}")
((${#names[@]})) || names=("${!sources[@]}")
if ((${#names[@]} == 1)); then
    fuzz "${names[0]}"
else
    printf '%s\n' "${names[@]}" | xargs -n 1 -P "$(nproc)" scripts/fuzz.sh "$build" "$seconds"
fi
