"""Each folder includes only what docs/architecture.md allows it to."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]

# A layer may use those before it in its own list, and keel.h.
LIBRARY = ["json", "base", "formats", "text", "ops", "backends", "models", "engine"]
PROGRAM = ["json", "terminal", "hub", "openai", "verify", "server", "cli"]
# The reference's scalar arithmetic is also compiled into the GPU kernels.
EXCEPTIONS = {("src/ops/scalar.h", "src/backends/gpu/kernels/dialect.h")}


def is_allowed(source: str, header: str) -> bool:
    if header == "include/keel.h" or (source, header) in EXCEPTIONS:
        return True
    if not (source.startswith("src/") and header.startswith("src/")):
        return False
    if source.startswith("src/backends/cpu/") and header.startswith("src/backends/gpu/"):
        return False
    user, used = source.split("/")[1], header.split("/")[1]
    return any(user in part and used in part[: part.index(user) + 1] for part in (LIBRARY, PROGRAM))


def included_files(source: Path) -> list[Path]:
    """The project's own files that `source` includes, however it spells them."""
    names = re.findall(r'^\s*#\s*include\s*["<](.+?)[">]', source.read_text(), re.MULTILINE)
    folders = [source.parent, ROOT / "src", ROOT / "include"]
    paths = [folder / name for name in names for folder in folders]
    return [path.resolve() for path in paths if path.is_file()]


def test_every_folder_has_a_place():
    assert {path.name for path in (ROOT / "src").iterdir() if path.is_dir()} <= {*LIBRARY, *PROGRAM}


def test_includes_follow_the_layers():
    includes = {
        (str(source.relative_to(ROOT)), str(header.relative_to(ROOT)))
        for folder in ["include", "src", "examples"]
        for source in (ROOT / folder).rglob("*")
        if source.suffix in {".c", ".h", ".cu", ".cuh"}
        for header in included_files(source)
    }
    assert ("src/base/error.h", "include/keel.h") in includes
    assert sorted(pair for pair in includes if not is_allowed(*pair)) == []


@pytest.mark.parametrize(
    ("source", "header"),
    [
        ("src/ops/plan.c", "src/engine/scheduler.h"),
        ("src/ops/plan.c", "src/backends/gpu/kernels/dialect.h"),
        ("src/backends/cpu/matmul.c", "src/backends/gpu/driver.h"),
        ("src/engine/step.c", "src/hub/hub.h"),
        ("src/cli/run.c", "src/base/error.h"),
        ("src/hub/hub.c", "src/cli/report.h"),
        ("src/base/file.c", "tests/c/support/testing.h"),
        ("examples/generate.c", "src/base/error.h"),
        ("include/keel.h", "src/base/error.h"),
    ],
)
def test_the_rules_forbid(source, header):
    assert not is_allowed(source, header)
