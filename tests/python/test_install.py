"""What `cmake --install` gives: the program, libkeel, the man page and completion."""

import re
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest
from outside import ROOT, assert_generates, run, write_project

SLOW = pytest.mark.slow
SHELLS = ["bash", pytest.param("zsh", marks=SLOW), pytest.param("fish", marks=SLOW)]


@pytest.fixture(scope="module")
def prefix(build, tmp_path_factory):
    """Moved after the install, as an unpacked archive would be."""
    folder = tmp_path_factory.mktemp("install")
    run("cmake", "--install", build, "--prefix", folder / "first")
    return (folder / "first").rename(folder / "moved")


@pytest.fixture(scope="module")
def libraries(prefix):
    return next(prefix.rglob("libkeel.so")).parent


def test_the_files_are_these(prefix, libraries):
    version = run(prefix / "bin/keel", "--version").split()[1]
    lib = libraries.relative_to(prefix)
    expected = f"""bin/keel include/keel.h {lib}/pkgconfig/keel.pc lib/systemd/system/keel@.service
        {lib}/libkeel.so {lib}/libkeel.so.0 {lib}/libkeel.so.{version}
        share/man/man1/keel.1 share/doc/keel/LICENSE share/bash-completion/completions/keel
        share/zsh/site-functions/_keel share/fish/vendor_completions.d/keel.fish
        share/keel/scripts/oracle.py"""
    files = [path for path in prefix.rglob("*") if path.is_file() and path.suffix != ".cmake"]
    assert {str(path.relative_to(prefix)) for path in files} == set(expected.split())
    assert run("pkg-config", "--modversion", libraries / "pkgconfig/keel.pc").strip() == version


def test_the_library_is_versioned_and_exports_only_its_own_names(libraries):
    headers = run("objdump", "--private-headers", libraries / "libkeel.so")
    assert re.findall(r"(SONAME|RPATH|RUNPATH) +(\S+)", headers) == [("SONAME", "libkeel.so.0")]
    symbols = run("nm", "--dynamic", "--defined-only", "--just-symbols", libraries / "libkeel.so")
    assert {name.split("_")[0] for name in symbols.split()} == {"keel"}


def test_pkg_config_builds_the_example(libraries, scripted, tmp_path):
    flags = run("pkg-config", "--cflags", "--libs", "keel", PKG_CONFIG_PATH=libraries / "pkgconfig")
    source, program = ROOT / "examples/generate.c", tmp_path / "generate"
    run("cc", source, *shlex.split(flags), f"-Wl,-rpath,{libraries}", "-o", program)
    assert_generates(program, scripted)


def test_find_package_builds_the_example(prefix, scripted, tmp_path):
    write_project(tmp_path, "find_package(keel 0.1 REQUIRED)")
    run("cmake", "-S", tmp_path, "-B", tmp_path / "build", f"-DCMAKE_PREFIX_PATH={prefix}")
    run("cmake", "--build", tmp_path / "build")
    assert_generates(tmp_path / "build/generate", scripted)


# ---- The man page and completion, held to the tables in the source ----


def in_tables(entry: str, files: str = "*.c") -> set[str]:
    sources = "".join(path.read_text() for path in (ROOT / "src/cli").glob(files))
    return set(re.findall(entry, sources))


FLAGS = {
    "--"[: len(name)] + name for name in in_tables(r'{"([\w-]+)",\s+(?:NULL|"[^"]+"),\s+flag_')
}
COMMANDS = in_tables(r'{"(\w+)", command_', "main.c")


@pytest.fixture(scope="module")
def man_page(prefix):
    page = prefix / "share/man/man1/keel.1"
    assert run("groff", "-man", "-Tutf8", "-ww", "-z", page, stderr=subprocess.STDOUT) == ""
    return run("groff", "-man", "-Tascii", "-rLL=200n", "-P-cbou", page)


def test_the_man_page_has_every_command_and_flag(man_page):
    assert {"--device", "--llama-cpp", "-o"} < FLAGS
    assert set(re.findall(r"^ {3}keel (\w+)", man_page, re.M)) == COMMANDS
    assert (
        set(re.findall(r"^ {7}(--?[a-z][\w-]*)(?: [A-Z]\S*)?(?:$| {2}| \w)", man_page, re.M))
        == FLAGS
    )


def complete(prefix: Path, shell: str, line: str) -> set[str]:
    """What Tab offers at the end of the line."""
    words, share = line.split(" "), prefix / "share"
    script = {
        "bash": f"""source {share}/bash-completion/completions/keel
            COMP_WORDS=({shlex.join(words)}) COMP_CWORD={len(words) - 1}
            _keel keel {shlex.join([words[-1], words[-2]])}; printf '%s\\n' "${{COMPREPLY[@]}}" """,
        "zsh": f"""fpath=({share}/zsh/site-functions); autoload _keel
            _describe() {{ print -l -- ${{(M)${{${{(P)2}}%%:*}}:#$PREFIX*}} }}; _files() {{ }}
            words=({shlex.join(words)}) CURRENT={len(words)} PREFIX='{words[-1]}'; _keel""",
        "fish": f"source {share}/fish/vendor_completions.d/keel.fish; complete -C '{line}'",
    }[shell]
    path = f"{prefix}/bin:/usr/bin:/bin"
    output = run(shutil.which(shell), "-c", script, PATH=path, HOME=prefix.parent)
    return {line.split("\t")[0] for line in output.splitlines() if line}


@pytest.mark.parametrize("shell", SHELLS)
def test_completion_offers_every_command_and_flag(prefix, man_page, shell):
    assert complete(prefix, shell, "keel ") == complete(prefix, shell, "keel help ") == COMMANDS
    assert complete(prefix, shell, "keel gate re") == {"record", "replace"}
    assert complete(prefix, shell, "keel bench model --rep") == {"--repeats"}
    assert complete(prefix, shell, "keel bench --url x --re") == {"--request-rate", "--receipt"}
    assert complete(prefix, shell, "keel probe --ur") == {"--url"}
    assert complete(prefix, shell, "keel nonsense --x") == set()
    forms = re.findall(r"^ {3}(keel(?: [a-z]+| --\S+ [A-Z]+)+)", man_page, re.M)
    offered = [complete(prefix, shell, f"{form} -") for form in forms]
    assert set().union(*offered) == FLAGS | {"--help"}


def test_bash_offers_the_values_that_the_help_lists(prefix):
    assert complete(prefix, "bash", "keel run model --device ") == {"auto", "cpu", "cuda", "rocm"}
    assert complete(prefix, "bash", "keel run model --system ") == set()
