"""The program and libkeel, built outside the checkout from a git URL of its last commit.

Each build leaves out the GPU kernels, and must give the bits of the build under test.
"""

import json
import re
import sys

import pytest
from outside import ROOT, assert_generates, run, write_project
from program import batch, user

pytestmark = pytest.mark.slow
URL = ROOT.as_uri()
REQUEST = {"messages": user("hi"), "max_tokens": 20, "temperature": 9, "seed": 1}
REQUEST |= {"return_logits_hash": True, "return_token_ids": True}


@pytest.fixture(scope="module")
def assert_same_bits(build, attentive):
    def check(programs):
        ours, theirs = (batch(folder, attentive, [REQUEST])[0] for folder in [build, programs])
        assert ours["choices"] == theirs["choices"]
        return ours

    return check


@pytest.fixture(scope="module")
def clone(tmp_path_factory):
    """A fresh clone, built with clang."""
    folder = tmp_path_factory.mktemp("clone") / "a keel"
    run("git", "clone", URL, folder)
    flags = "-DCMAKE_C_COMPILER=clang-19 -DKEEL_WERROR=ON -DKEEL_GPU=OFF"
    run("make", cwd=folder, CMAKE_FLAGS=flags, MAKEFLAGS="")
    return folder


def test_a_clone_builds_with_clang_and_installs(clone, assert_same_bits, tmp_path):
    run("make", "install", f"DESTDIR={tmp_path}", cwd=clone, CMAKE_FLAGS="", MAKEFLAGS="")
    assert b"clang version" in (tmp_path / "usr/local/bin/keel").read_bytes()
    assert_same_bits(tmp_path / "usr/local/bin")
    assert run("git", "status", "--porcelain", cwd=clone) == ""


def test_a_package_without_gpu_code_is_refused_or_says_so(clone, assert_same_bits, tmp_path):
    make = {"cwd": clone, "CMAKE_FLAGS": "", "MAKEFLAGS": ""}
    assert "This build lacks GPU code" in run("make", "package", status=2, **make)
    assert list(clone.glob("build/*.deb")) == []
    run("make", "package", "PARTIAL=1", **make)
    (package,) = clone.glob("build/keel-cpu_*.deb")
    assert "GPU code: none" in run("dpkg-deb", "--field", package, "Description")
    depends = run("dpkg-deb", "--field", package, "Depends")
    for name in ["ca-certificates", "libc6", "libcurl4", "libjansson4", "libpcre2-8-0"]:
        assert name in depends
    run("dpkg-deb", "--extract", package, tmp_path)
    assert "License: Apache-2.0" in (tmp_path / "usr/share/doc/keel-cpu/copyright").read_text()
    assert_same_bits(tmp_path / "usr/bin")


def test_fetch_content_gives_the_library_and_nothing_else(scripted, tmp_path):
    commit = run("git", "rev-parse", "HEAD", cwd=ROOT).strip()
    write_project(
        tmp_path,
        f"""enable_testing()
        include(FetchContent)
        set(KEEL_GPU OFF)
        FetchContent_Declare(keel GIT_REPOSITORY {URL} GIT_TAG {commit})
        FetchContent_MakeAvailable(keel)""",
    )
    build = tmp_path / "build"
    run("cmake", "-S", tmp_path, "-B", build, "-G", "Ninja")
    run("cmake", "--build", build)
    assert_generates(build / "generate", scripted)

    commands = {
        entry["output"].rsplit("/")[-1]: entry["command"].split()
        for entry in json.loads(run("ninja", "-C", build, "-t", "compdb"))
    }
    flags = [word for word in commands["generate.c.o"] if re.match("-[DIOWf]|-std", word)]
    assert flags == [f"-I{build}/_deps/keel-src/include"]
    assert {"-O2", "-ffp-contract=off"} < set(commands["reference.c.o"])
    assert "main.c.o" not in commands
    cache = (build / "CMakeCache.txt").read_text()
    assert "CMAKE_BUILD_TYPE:STRING=\n" in cache
    assert not re.search("^CPACK_|CMAKE_INSTALL_LIBDIR|curl", cache, re.MULTILINE)
    assert not (build / "compile_commands.json").exists()
    assert "Total Tests: 0" in run("ctest", "--test-dir", build, "--show-only")
    run("cmake", "--install", build, "--prefix", tmp_path / "prefix")
    assert not (tmp_path / "prefix").exists()


USES = """
from typing import assert_type
import numpy as np
import keel

llm = keel.LLM("model", threads=1)
message = {"role": "user", "content": "hi"}
assert_type(llm.generate("a", seed=1), keel.Generation)
assert_type(llm.generate(np.array([1, 2], np.int64)), keel.Generation)
assert_type(llm.generate(["a", [1, 2]], seed=[1, 2]), list[keel.Generation])
assert_type(llm.chat([message], tool_choice="none"), keel.Generation)
assert_type(llm.chat([[message]]), list[keel.Generation])
assert_type(llm.score([1, 2]), keel.Scores)
assert_type(llm.score([[1, 2]], start=[1]), list[keel.Scores])
llm.generate("a", temprature=1)  # type: ignore[call-overload]
"""


def test_pip_installs_a_typed_package(attentive, assert_same_bits, tmp_path):
    run(sys.executable, "-m", "venv", tmp_path / "venv")
    programs = tmp_path / "venv/bin"
    unoptimized = "--config-settings=cmake.build-type=Debug"  # quicker, and the bits are the same
    run(programs / "pip", "install", unoptimized, f"git+{URL}", CMAKE_ARGS="-DKEEL_GPU=OFF")
    fingerprint = assert_same_bits(programs)["system_fingerprint"]
    assert fingerprint in run(programs / "python", ROOT / "examples/rollout.py", attentive)
    version = run(programs / "keel", "--version").split()[1]
    assert f"keel-llm=={version}" in run(programs / "pip", "list", "--format=freeze")
    (tmp_path / "uses.py").write_text(USES)
    mypy = [sys.executable, "-m", "mypy", "--strict", "--python-executable", programs / "python"]
    run(*mypy, "uses.py", cwd=tmp_path)
