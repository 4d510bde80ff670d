"""The scripts behind make, with stand-ins for the programs that they call."""

import shutil
import subprocess
from pathlib import Path

import pytest

SCRIPTS = Path(__file__).parents[2] / "scripts"


def write_program(path: Path, body: str) -> Path:
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)
    return path


@pytest.mark.parametrize(
    ("response", "verdict"),
    [
        ('{"logits_hash": "LENGTH"}', "The logits are the same"),
        ('{"logits_hash": "LINE"}', "FAILED: the batch changed"),
        ('{"logits_hash": ""}', "FAILED: a response has no logits hash"),
        ("{}", "FAILED: a response has no logits hash"),
    ],
)
def test_demo_passes_only_on_equal_hashes(tmp_path, response, verdict):
    answer = '{ r = response; sub("LENGTH", length($0), r); sub("LINE", NR, r); print r }'
    keel = write_program(tmp_path / "keel", f"awk -v response='{response}' '{answer}'")
    result = subprocess.run(
        [SCRIPTS / "demo.sh", keel, "model"], input="", capture_output=True, text=True
    )
    assert verdict in result.stdout + result.stderr
    assert (result.returncode != 0) == verdict.startswith("FAILED")


@pytest.mark.parametrize(
    ("user", "programs", "calls", "complaint"),
    [
        (0, ["apt-get", "clang-tidy"], [], None),
        (0, ["apt-get"], ["apt-get", "apt-get"], None),
        (1000, ["apt-get", "sudo"], ["sudo", "sudo"], None),
        (1000, ["apt-get"], [], "needs root"),
        (0, [], [], "no apt-get"),
    ],
)
def test_only_missing_packages_are_installed(tmp_path, user, programs, calls, complaint):
    log = tmp_path / "log"
    log.touch()
    for program in ["bash", "env"]:
        (tmp_path / program).symlink_to(shutil.which(program))
    write_program(tmp_path / "id", f"echo {user}")
    for program in ["clang-format", *programs]:
        write_program(tmp_path / program, f'echo {program} "$@" >>"{log}"')
    result = subprocess.run(
        [SCRIPTS / "install-packages.sh", "lint"],
        env={"PATH": tmp_path},
        capture_output=True,
        text=True,
    )
    commands = log.read_text().splitlines()
    assert [command.split()[0] for command in commands] == calls
    assert result.returncode == (1 if complaint else 0)
    if calls:
        assert commands[-1].endswith("--no-install-recommends clang-tidy")
    if complaint:
        assert complaint in result.stderr
        assert result.stderr.endswith(":\n  clang-tidy\n")
