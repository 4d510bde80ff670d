#!/usr/bin/env bash
# Usage: install-arm-libraries.sh
# Unpacks Debian's arm64 builds of Keel's dependencies, unless they are there, and prints their
# folder. Every checkout shares it. apt gets a state of its own, so the system does not change.
set -euo pipefail
root=${XDG_CACHE_HOME:-$HOME/.cache}/keel/arm64
packages=(libc6-dev libjansson-dev libpcre2-dev libutf8proc-dev libxxhash-dev libcmocka-dev
    libcurl4-openssl-dev libssl-dev libevent-dev libedit-dev)

mkdir -p "$(dirname "$root")"
exec 9>"$root.lock"
flock 9

if [[ $(cat "$root/complete" 2>/dev/null) != "${packages[*]}" ]]; then
    command -v apt-get >/dev/null || { echo "The Arm tests need apt-get." >&2 && exit 1; }
    echo "Unpacking arm64 libraries in $root" >&2
    state=$root/apt
    rm -rf "$root"
    mkdir -p "$state"/{lists,archives}/partial
    touch "$state/status"
    apt=(apt-get -qq -o APT::Architecture=arm64 -o APT::Architectures=arm64
        -o Dir::State="$state" -o Dir::State::status="$state/status" -o Dir::Cache="$state"
        -o APT::Sandbox::User="$(id -un)" -o Debug::NoLocking=true)
    "${apt[@]}" update >&2 || true # one broken third-party source need not stop the download
    "${apt[@]}" install --yes --download-only --no-install-recommends "${packages[@]}" >&2
    for package in "$state"/archives/*.deb; do dpkg-deb --extract "$package" "$root"; done
    rm -rf "$state"
    # Absolute links would lead out of the folder.
    find "$root" -type l -lname '/*' | while read -r link; do
        ln -sfn "$root$(readlink "$link")" "$link"
    done
    echo "${packages[*]}" >"$root/complete"
fi
echo "$root"
