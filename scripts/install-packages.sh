#!/usr/bin/env bash
# Usage: install-packages.sh GROUP...
# Installs what this machine lacks of each GROUP, which is a check_GROUP function below. Where apt
# cannot do that, it lists what is missing and fails. Anything already there counts, however it was
# installed.
set -euo pipefail

missing=()

# need PACKAGE COMMAND...: Debian's PACKAGE is missing if COMMAND fails.
need() {
    "${@:2}" >/dev/null 2>&1 || missing+=("$1")
}

has_cmake() {
    printf '3.25\n%s\n' "$(cmake --version | awk '{ print $3; exit }')" | sort -C -V
}

has_certificates() {
    [[ -e /etc/ssl/certs/ca-certificates.crt || ! -e /etc/debian_version ]]
}

check_amd_compiler() {
    need clang-19 command -v clang-19
    need lld-19 command -v lld-19
}

check_build() {
    need make command -v make
    need gcc command -v "${CC:-cc}"
    need libc6-dev "${CC:-cc}" -E -include stdio.h -x c /dev/null
    need cmake has_cmake
    need ninja-build command -v ninja
    need pkg-config command -v pkg-config
    need ca-certificates has_certificates
    need libjansson-dev pkg-config --exists jansson
    need libpcre2-dev pkg-config --exists libpcre2-8
    need libutf8proc-dev pkg-config --exists libutf8proc
    need libxxhash-dev pkg-config --exists libxxhash
    need libcurl4-openssl-dev pkg-config --exists libcurl
    need libssl-dev pkg-config --exists libcrypto
    need libevent-dev pkg-config --exists libevent_core libevent_extra libevent_pthreads
    need libedit-dev pkg-config --exists libedit
    if command -v nvcc >/dev/null; then
        need g++ command -v g++ # nvcc preprocesses with it
    fi
    if [[ -e /dev/kfd ]]; then # an AMD GPU's compute interface
        check_amd_compiler
    fi
}

check_test() {
    need libcmocka-dev pkg-config --exists cmocka
    need openssl command -v openssl
    need groff-base command -v groff
    check_amd_compiler
    need llvm-19 command -v llvm-objdump-19
}

has_libfuzzer() {
    echo 'int LLVMFuzzerTestOneInput(void) { return 0; }' |
        clang-19 -fsanitize=fuzzer,address -x c -o /dev/null -
}

check_fuzz() {
    need libclang-rt-19-dev has_libfuzzer
}

check_arm() {
    need gcc-aarch64-linux-gnu command -v aarch64-linux-gnu-gcc
    need qemu-user command -v qemu-aarch64
}

check_browser() {
    need chromium command -v chromium
    need chromium-driver command -v chromedriver
}

check_package() {
    need dpkg-dev command -v dpkg-shlibdeps
    need file command -v file
}

check_debootstrap() {
    need debootstrap command -v debootstrap
    need git command -v git
}

check_shells() {
    need zsh command -v zsh
    need fish command -v fish
}

check_lint() {
    need clang-format command -v clang-format
    need clang-tidy command -v clang-tidy
}

check_python() {
    need python3-venv python3 -c 'import ensurepip, venv'
    need ca-certificates has_certificates
}

fail() {
    echo "$1 Install these (the names are Debian's), then try again:" >&2
    printf '  %s\n' "${missing[@]}" >&2
    exit 1
}

for group; do "check_$group"; done
((${#missing[@]})) || exit 0

command -v apt-get >/dev/null || fail "Some packages are missing, and this system has no apt-get."
apt=(env DEBIAN_FRONTEND=noninteractive apt-get -qq -o DPkg::Lock::Timeout=300)
if (($(id -u) != 0)); then
    command -v sudo >/dev/null || fail "Some packages are missing, and installing them needs root."
    apt=(sudo "${apt[@]}")
fi

echo "Installing ${missing[*]}" >&2
# One broken third-party source fails the update, yet need not stop the install.
"${apt[@]}" update || true
"${apt[@]}" install --yes --no-install-recommends "${missing[@]}" >/dev/null ||
    fail "apt-get could not install the missing packages."
