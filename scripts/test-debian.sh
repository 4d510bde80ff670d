#!/usr/bin/env bash
# Usage: test-debian.sh CHECK...
# Follows the README and docs/install.md in a bare Debian 12, which has only `make` added. Each CHECK
# gets a fresh copy of it, with a clone of this checkout's last commit. It needs root.
#   package  installs the .deb in build/, and runs the demo and an example on it
#   demo     make demo
#   pip      pip install from the clone's git URL, and a rollout
#   test     make test
set -euo pipefail
cd "$(dirname "$0")/.."
folder=${XDG_CACHE_HOME:-$HOME/.cache}/keel/debian
root=$folder/root
model=HuggingFaceTB/SmolLM2-135M-Instruct

make_root() {
    if [[ ! -d $folder/bare ]]; then
        rm -rf "$folder/bare.part"
        debootstrap --variant=minbase --include=make bookworm "$folder/bare.part" >/dev/null
        mv "$folder/bare.part" "$folder/bare"
    fi
    rm -rf --one-file-system "$root"
    cp -a "$folder/bare" "$root"
    # What it takes to reach the network as this machine does.
    cp -L /etc/hosts /etc/resolv.conf "$root/etc"
    if [[ -d /usr/local/share/ca-certificates ]]; then
        cp -rL /usr/local/share/ca-certificates "$root/usr/local/share"
    fi
    git clone --quiet --no-local . "$root/keel"
}

# Runs standard input as a script in the root. Its mounts and processes end with it.
in_root() {
    local script network
    script=$(cat)
    mapfile -t network < <(env | grep -iE '^(https?_proxy|no_proxy|HF_ENDPOINT|HF_HUB_(DISABLE_XET|.*_TIMEOUT))=')
    local certificates=/etc/ssl/certs/ca-certificates.crt
    unshare --mount --pid --fork --kill-child --mount-proc="$root/proc" bash -ec '
        mount --rbind /dev "$1/dev"
        mount --rbind /sys "$1/sys"
        exec chroot "$@"' - "$root" \
        env -i HOME=/root PATH=/usr/local/bin:/usr/sbin:/usr/bin DEBIAN_FRONTEND=noninteractive \
        PIP_CERT=$certificates SSL_CERT_FILE=$certificates MODEL=$model "${network[@]}" \
        bash -euo pipefail -c "$script" </dev/null
}

check_package() {
    cp "$(ls -t build/keel*.deb | head -n 1)" "$root/tmp/keel.deb"
    in_root <<'END'
apt-get -qq update
apt-get -qq install --no-install-recommends /tmp/keel.deb >/dev/null
/keel/scripts/demo.sh keel "$MODEL"
cd /tmp && keel doctor
apt-get -qq install --no-install-recommends gcc libc6-dev pkg-config >/dev/null
cc /keel/examples/generate.c $(pkg-config --cflags --libs keel) -o /tmp/generate
/tmp/generate "$(keel pull --no-update "$MODEL")" "The three primary colors are"
END
}

check_demo() {
    in_root <<<'cd /keel && make demo'
}

check_pip() {
    sed -n '/^sudo apt-get install/,/[^\\]$/p' docs/install.md >"$root/tmp/prerequisites.sh"
    in_root <<'END'
apt-get -qq update
sudo() { "$@" -qq --no-install-recommends >/dev/null; }
. /tmp/prerequisites.sh
python3 -m venv /tmp/venv
/tmp/venv/bin/pip install --quiet git+file:///keel
/tmp/venv/bin/python /keel/examples/rollout.py "$MODEL"
END
}

check_test() {
    in_root <<<'cd /keel && make test'
}

(($(id -u) == 0)) || { echo "A chroot needs root." >&2 && exit 2; }
mkdir -p "$folder"
exec 9>"$folder/lock"
flock 9
for check; do
    echo "== $check, in $root"
    make_root
    "check_$check"
done
rm -rf --one-file-system "$root"
echo "Passed in a bare Debian 12: $*"
