#!/usr/bin/env bash
# Usage: test-arm.sh MODEL start|whole
# Cross-compiles for aarch64 into build-arm, and runs the CPU kernels' tests and the committed anchor
# under qemu-user. A token takes seconds there, so `start` checks only the first case's first four.
# Only the kernels are fully optimized, which keeps the build short.
set -euo pipefail
cd "$(dirname "$0")/.."
model=$1
extent=$2
root=$(scripts/install-arm-libraries.sh)
tests=(test_cpu_attention test_cpu_matmul test_cpu_rows test_cpu_sampler test_cpu_steps)

export PKG_CONFIG_SYSROOT_DIR=$root
export PKG_CONFIG_LIBDIR=$root/usr/lib/aarch64-linux-gnu/pkgconfig:$root/usr/share/pkgconfig
export QEMU_LD_PREFIX=$root QEMU_CPU=neoverse-n1 # the first server core with dot products

cmake -S . -B build-arm --log-level=WARNING -DKEEL_TESTS=ON -DKEEL_GPU=OFF \
    -DCMAKE_SYSTEM_NAME=Linux -DCMAKE_SYSTEM_PROCESSOR=aarch64 -DCMAKE_SYSROOT="$root" \
    -DCMAKE_C_COMPILER=aarch64-linux-gnu-gcc -DCMAKE_C_FLAGS_RELEASE=-O1 \
    -DCMAKE_CROSSCOMPILING_EMULATOR=qemu-aarch64
cmake --build build-arm --target keel "${tests[@]}"
ctest --test-dir build-arm --output-on-failure --no-tests=error --parallel "$(nproc)" \
    --tests-regex "^($(IFS='|' && echo "${tests[*]}"))\$"

anchor=tests/anchors/smollm2-portable.json
if [[ $extent != whole ]]; then
    python3 -c '
import json, sys
anchor = json.load(sys.stdin)
del anchor["cases"][1:]
(case,) = anchor["cases"]
case["request"]["max_tokens"] = 4
for name in "token_ids", "logits_hashes", "logprobs", "top_logprobs":
    del case[name][4:]
json.dump(anchor, sys.stdout)' <"$anchor" >build-arm/anchor.json
    anchor=build-arm/anchor.json
fi
# Naming the kernels makes this fail where the tests above would only be skipped.
qemu-aarch64 build-arm/keel gate check "$model" "$anchor" --cpu-isa neon --reference-cases 0
