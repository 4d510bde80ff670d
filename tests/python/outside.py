"""Helps to build and run Keel as someone outside the checkout would."""

import os
import subprocess
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]


def run(*command, status=0, cwd="/", stderr=subprocess.PIPE, **variables) -> str:
    """Gives the standard output, or if it is to fail the standard error."""
    environment = os.environ | {name: str(value) for name, value in variables.items()}
    result = subprocess.run(
        list(map(str, command)),
        cwd=cwd,
        env=environment,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=stderr,
        text=True,
        timeout=3600,  # only a hang takes this long
    )
    assert result.returncode == status, f"{result.stdout[-4000:]}{result.stderr}"
    return result.stderr if status else result.stdout


def write_project(folder: Path, gets_keel: str) -> None:
    (folder / "generate.c").write_text((ROOT / "examples/generate.c").read_text())
    (folder / "CMakeLists.txt").write_text(
        f"""cmake_minimum_required(VERSION 3.25)
        project(outside C)
        {gets_keel}
        add_executable(generate generate.c)
        target_link_libraries(generate PRIVATE keel::keel)"""
    )


def assert_generates(example: Path, scripted: Path) -> None:
    assert run(example, scripted, "a") == "go END!x\n"
