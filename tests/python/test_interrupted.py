"""A gate that is killed, or whose disk fills, leaves nothing that is later trusted. test_hub.py has
the same for keel pull."""

import json
import signal
import subprocess

import pytest
from gate_files import ENGINE, REQUESTS, check, read_json, write_checkpoint, write_json, write_lines
from program import TIMEOUT, file_size_limit, keel


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("interrupted") / "model")


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """The working folder. It has enough prompts for an anchor to outgrow its receipt."""
    write_lines(tmp_path / "prompts", REQUESTS * 10)
    monkeypatch.chdir(tmp_path)
    return tmp_path


def gate(build, *arguments, **options):
    command = [build / "keel", "gate", *map(str, [*arguments, *ENGINE]), "--receipt", "receipt"]
    return subprocess.Popen(command, stderr=subprocess.PIPE, text=True, **options)


def write_until_full(build, *arguments, size, fatal):
    process = gate(build, *arguments, preexec_fn=file_size_limit(size, fatal))
    _, messages = process.communicate(timeout=TIMEOUT)
    assert process.returncode == (-signal.SIGXFSZ if fatal else 2), messages
    assert fatal or "cannot write anchor: File too large" in messages


def assert_no_success(build, folder):
    assert "broke off" in keel(build, "gate", "verify", "receipt", status=1).stdout
    for leftover in folder.glob("*.tmp"):
        assert "cut short" in keel(build, "diff", leftover, leftover, status=2).stderr


def test_record_is_killed_while_it_reads_its_prompts(build, model, folder):
    with gate(build, "record", model, "-", "anchor", stdin=subprocess.PIPE) as process:
        process.stdin.write(json.dumps(REQUESTS[0]) + "\n")
        process.stdin.flush()
        assert str(model) in process.stderr.readline()
        process.kill()
    assert not (folder / "anchor").exists()
    assert_no_success(build, folder)


@pytest.mark.parametrize("fatal", [True, False], ids=["killed", "full"])
def test_record_and_replace_end_while_they_write(build, model, folder, fatal):
    anchor, record = folder / "anchor", ["record", model, "prompts", "anchor"]
    write_until_full(build, *record, size=30_000, fatal=fatal)
    assert not anchor.exists()
    assert len(list(folder.glob("*.tmp"))) == fatal
    assert_no_success(build, folder)

    keel(build, "gate", *record, *ENGINE)
    whole = anchor.read_bytes()
    write_json(folder / "oracle", read_json(anchor) | {"format": "keel-oracle"})
    replace = ["replace", model, "anchor", "--reason", "a test", "--oracle", "oracle"]
    write_until_full(build, *replace, size=len(whole) - 1, fatal=fatal)
    assert anchor.read_bytes() == whole
    assert_no_success(build, folder)
    check(build, model, anchor, "pass")
