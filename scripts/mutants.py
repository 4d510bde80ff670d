"""Plants each fault of tests/mutants/*.toml in a copy of the source. A test must notice it.

A mutant borrows the finished build through symbolic links. Only the objects that include the
changed file are compiled again, and only what holds them is linked again.
"""

import argparse
import json
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
import tomllib
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
SOURCE_FOLDERS = ["include", "src", "tests"]
TIME_LIMIT = 300  # seconds; a test that hangs has noticed its mutant


class BrokenMutant(Exception):
    """The mutant shows nothing about the tests."""


@dataclass(frozen=True)
class Mutant:
    name: str
    file: str
    old: str  # occurs once in the file
    new: str
    test: str  # a C test's name, or arguments for pytest

    @property
    def is_python(self) -> bool:
        return ".py" in self.test

    @property
    def targets(self) -> list[str]:
        return ["keel", "keel_faulty"] if self.is_python else self.test.split()[:1]


def run(command: str | list[str], folder: Path) -> str:
    result = subprocess.run(
        command, cwd=folder, shell=isinstance(command, str), capture_output=True, text=True
    )
    if result.returncode:
        raise BrokenMutant(f"it does not build:\n{result.stdout}{result.stderr}")
    return result.stdout


class Build:
    """What Ninja knows of a build that is up to date."""

    def __init__(self, folder: Path, targets: set[str]) -> None:
        self.folder = folder
        subprocess.run(["ninja", "-C", str(folder), *sorted(targets)], check=True)
        edges = json.loads(self.ask("compdb"))
        self.outputs = {edge["command"]: edge["output"] for edge in edges}
        self.dependencies = self.ask("deps")

    def ask(self, *question: str) -> str:
        return run(["ninja", "-t", *question], self.folder)

    def objects_that_read(self, source: Path) -> set[str]:
        objects = set()
        for entry in self.dependencies.split("\n\n"):
            head, *files = entry.split("\n")
            named_alike = (file.strip() for file in files if file.endswith(source.name))
            if any((self.folder / file).resolve() == source for file in named_alike):
                objects.add(head.partition(": #deps")[0])
        return objects

    def steps_after_changing(self, source: Path, targets: list[str]) -> list[tuple[str, str]]:
        """The outputs that go stale, each with its command, in order."""
        stale, steps = self.objects_that_read(source), []
        for command in self.ask("commands", *targets).splitlines():
            output = self.outputs.get(command, "")  # a step with no inputs is not listed
            if output in stale or stale.intersection(shlex.split(command)):
                stale.add(output)
                steps.append((output, command))
        return steps


def build_mutant(mutant: Mutant, build: Build, scratch: Path) -> Path:
    """Returns a build folder that has the mutant's targets in place of the originals."""
    text = (ROOT / mutant.file).read_text()
    if text.count(mutant.old) != 1:
        raise BrokenMutant(f"its old text is in {mutant.file} {text.count(mutant.old)} times")
    steps = build.steps_after_changing(ROOT / mutant.file, mutant.targets)
    if not steps:
        raise BrokenMutant(f"{mutant.targets[0]} is not compiled from {mutant.file}")

    for folder in SOURCE_FOLDERS:
        shutil.copytree(ROOT / folder, scratch / folder)
    (scratch / mutant.file).write_text(text.replace(mutant.old, mutant.new))
    borrowed = scratch / "build"
    shutil.copytree(build.folder, borrowed, symlinks=True, copy_function=os.symlink)
    for output, command in steps:
        (borrowed / output).unlink()
        (borrowed / f"{output}.d").unlink(missing_ok=True)
        for folder in SOURCE_FOLDERS:
            command = command.replace(str(ROOT / folder), str(scratch / folder))
        run(command.replace(" -Werror ", " "), borrowed)
    return borrowed


def test_passes(mutant: Mutant, build: Path) -> bool:
    words = shlex.split(mutant.test)
    if mutant.is_python:
        command = [sys.executable, "-m", "pytest", "-x", *words]
    else:
        command = [str(build / "tests/bin" / words[0]), *words[1:]]
    environment = os.environ | {"KEEL_BUILD": str(build)}
    try:
        result = subprocess.run(
            command, cwd=ROOT, env=environment, capture_output=True, timeout=TIME_LIMIT
        )
    except subprocess.TimeoutExpired:
        return False
    return result.returncode == 0


def is_noticed(mutant: Mutant, build: Build, sound_tests: set[str]) -> bool:
    try:
        if mutant.test not in sound_tests and not test_passes(mutant, build.folder):
            raise BrokenMutant(f"{mutant.test} fails without it")
        sound_tests.add(mutant.test)
        with tempfile.TemporaryDirectory(prefix="keel-mutant-") as scratch:
            survived = test_passes(mutant, build_mutant(mutant, build, Path(scratch)))
    except BrokenMutant as cause:
        print(f"BROKEN    {mutant.name}: {cause}", flush=True)
        return False
    print(f"{'SURVIVED' if survived else 'noticed':10}{mutant.name}", flush=True)
    return not survived


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    every_list = sorted((ROOT / "tests/mutants").glob("*.toml"))
    parser.add_argument("lists", nargs="*", type=Path, default=every_list, metavar="LIST")
    parser.add_argument("--build", type=Path, default=ROOT / "build", help="a Ninja build folder")
    parser.add_argument("-k", default="", metavar="TEXT", help="only mutants with this in the name")
    arguments = parser.parse_args()

    entries = [
        entry for path in arguments.lists for entry in tomllib.loads(path.read_text())["mutant"]
    ]
    mutants = [Mutant(**entry) for entry in entries if arguments.k in entry["name"]]
    if not mutants:
        parser.error("there is no such mutant")
    build = Build(arguments.build.resolve(), {name for each in mutants for name in each.targets})
    sound_tests: set[str] = set()
    noticed = sum(is_noticed(mutant, build, sound_tests) for mutant in mutants)
    print(f"The tests noticed {noticed} of {len(mutants)} mutants.")
    return 0 if noticed == len(mutants) else 1


if __name__ == "__main__":
    sys.exit(main())
