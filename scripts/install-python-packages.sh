#!/usr/bin/env bash
# Usage: install-python-packages.sh VENV [slow]
# Brings the tests' virtual environment up to date, and with `slow` adds what the slow tests need.
# It lives outside the checkout, so that every checkout shares one copy of PyTorch.
set -euo pipefail
venv=$1
cd "$(dirname "$0")/.."

mkdir -p "$(dirname "$venv")"
exec 9>"$venv.lock"
flock 9

pip=("$venv/bin/python" -m pip install --quiet --disable-pip-version-check --no-warn-conflicts)

# is_current RECORD WANTED
is_current() {
    [[ -x $venv/bin/python && -f $1 && $(<"$1") == "$2" ]]
}

installed=$venv/installed-requirements.txt
wanted=$(cat tests/requirements.txt tests/requirements-data.txt)
if ! is_current "$installed" "$wanted"; then
    echo "Installing the tests' Python packages in $venv (about 6 GB the first time)" >&2
    "$venv/bin/python" -m pip --version >/dev/null 2>&1 || python3 -m venv "$venv"
    "${pip[@]}" --requirement tests/requirements.txt
    "${pip[@]}" --no-deps --requirement tests/requirements-data.txt
    echo "$wanted" >"$installed"
fi

installed=$venv/installed-requirements-slow.txt
wanted=$(cat tests/requirements.txt tests/requirements-slow.txt)
if [[ ${2-} == slow ]] && ! is_current "$installed" "$wanted"; then
    echo "Installing the slow tests' Python packages in $venv" >&2
    "${pip[@]}" --constraint tests/requirements.txt --requirement tests/requirements-slow.txt
    echo "$wanted" >"$installed"
fi
