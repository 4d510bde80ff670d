#!/usr/bin/env bash
# Usage: install-python-packages.sh VENV
# Brings the tests' virtual environment up to date. It lives outside the checkout, so that every
# checkout shares one copy of PyTorch.
set -euo pipefail
venv=$1
cd "$(dirname "$0")/.."

mkdir -p "$(dirname "$venv")"
exec 9>"$venv.lock"
flock 9

installed=$venv/installed-requirements.txt
wanted=$(cat tests/requirements.txt tests/requirements-data.txt)
if [[ -x $venv/bin/python && -f $installed && $(<"$installed") == "$wanted" ]]; then exit 0; fi

echo "Installing the tests' Python packages in $venv (about 6 GB the first time)" >&2
"$venv/bin/python" -m pip --version >/dev/null 2>&1 || python3 -m venv "$venv"
pip=("$venv/bin/python" -m pip install --quiet --disable-pip-version-check --no-warn-conflicts)
"${pip[@]}" --requirement tests/requirements.txt
"${pip[@]}" --no-deps --requirement tests/requirements-data.txt
echo "$wanted" >"$installed"
