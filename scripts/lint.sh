#!/usr/bin/env bash
# Usage: lint.sh check|format VENV
# `check` runs every linter, even after one has failed. It reads build/compile_commands.json.
set -uo pipefail
action=$1
bin=$2/bin
cd "$(dirname "$0")/.." || exit

sources() {
    find . \( -path './build*' -o -path './.?*' \) -prune -o -type f \( "$@" \) -print0 | sort -z
}

c_and_cuda() {
    sources -name '*.[ch]' -o -name '*.cu' -o -name '*.cuh'
}

if [[ $action == format ]]; then
    c_and_cuda | xargs -0 clang-format -i &&
        "$bin/ruff" check --quiet --select I --fix &&
        "$bin/ruff" format --quiet
    exit
fi

failed=()

check() {
    echo "== $1"
    "${@:2}" || failed+=("$1")
}

# clang-tidy counts the warnings that it suppressed in system headers, even when quiet.
# The CUDA driver needs the toolkit's header, so it is checked only where it is built, as are the
# NEON kernels. The files that need llama.h are not part of that build.
tidy() {
    local unbuilt=(-not -name llama_adapter.c -not -name llama_early_reuse.c)
    grep -q cuda_driver.c build/compile_commands.json || unbuilt+=(-not -name cuda_driver.c)
    grep -q neon.c build/compile_commands.json || unbuilt+=(-not -name neon.c)
    sources -name '*.c' "${unbuilt[@]}" | xargs -0 -n 4 -P "$(nproc)" clang-tidy --quiet -p build 2>&1 |
        sed '/^[0-9]* warnings\? generated\.$/d'
}

check clang-format xargs -0 clang-format --dry-run --Werror < <(c_and_cuda)
check "ruff check" "$bin/ruff" check --quiet
check "ruff format" "$bin/ruff" format --quiet --check
check mypy xargs -0 -r "$bin/mypy" < <(sources -name '*.py' -not -path './tests/*' -not -path './python/*')
check "mypy on the package" "$bin/mypy" --follow-imports=normal python/keel examples/rollout.py
check clang-tidy tidy

if ((${#failed[@]})); then
    printf 'Failed: %s\n' "${failed[@]}" >&2
    exit 1
fi
