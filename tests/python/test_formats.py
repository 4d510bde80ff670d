"""The files that users keep: each opens in every later release, and no slip overwrites one.

tests/formats/v1 has what the first release with these formats wrote for the random model there.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from gate_files import check, diff, read_json, trace, write_json
from program import keel

SAMPLES = Path(__file__).parents[1] / "formats" / "v1"
MODEL = SAMPLES / "model"
TOKENS = [5, 9, 3]
PROBE = ["--lengths", "3,2", "--repeats", 1, "--device", "cpu", "--threads", 1]


def test_an_old_anchor_passes_with_an_old_oracle(build):
    check(build, MODEL, SAMPLES / "anchor.json", "pass", "--oracle", SAMPLES / "oracle.json")


@pytest.mark.parametrize("name", ["trace.npz", "trace.json", "oracle.npz"])
def test_an_old_trace_pairs_with_a_new_one(build, tmp_path, name):
    trace(build, MODEL, "-o", tmp_path / "new.npz", tokens=TOKENS)
    assert diff(build, SAMPLES / name, tmp_path / "new.npz", status=0)["compared"] >= 8


def test_an_old_probe_record_and_receipt_pair_with_new_ones(build, tmp_path):
    keel(build, "probe", MODEL, *PROBE, "--receipt", tmp_path / "new.json")
    records = diff(build, SAMPLES / "receipt.probe.json", tmp_path / "new.probe.json", status=0)
    assert (records["paired"], records["differing"]) == (6, 0)
    receipts = diff(build, SAMPLES / "receipt.json", tmp_path / "new.json", status=0)
    assert {case["result"] for case in receipts["cases"]} == {"pass"}


def test_an_old_receipt_finds_its_evidence_but_not_its_program(build):
    result = keel(build, "gate", "verify", SAMPLES / "receipt.json", "--json", status=1)
    files = json.loads(result.stdout)["files"]
    assert [each["state"] for each in files if each["role"] == "evidence"] == ["unchanged"] * 2
    assert [each["state"] for each in files if each["role"] == "program"] == ["missing"]


@pytest.mark.parametrize(
    "name", ["anchor.json", "oracle.json", "trace.json", "receipt.json", "receipt.probe.json"]
)
def test_a_later_version_is_refused(build, tmp_path, name):
    later = write_json(tmp_path / name, read_json(SAMPLES / name) | {"version": 99})
    command = ["diff", SAMPLES / name, later]
    if name == "oracle.json":
        command = ["gate", "check", MODEL, SAMPLES / "anchor.json", "--oracle", later]
    message = keel(build, *command, status=2).stderr
    assert "is version 99" in message
    assert "upgrade Keel" in message


@pytest.mark.parametrize(
    "name", ["oracle.json", "trace.json", "receipt.json", "receipt.probe.json"]
)
def test_another_kind_of_file_is_no_anchor(build, name):
    message = keel(build, "gate", "check", MODEL, SAMPLES / name, status=2).stderr
    assert f"is a {read_json(SAMPLES / name)['format']} file, not a keel-anchor" in message


@pytest.mark.parametrize(
    "command",
    [
        ["trace", MODEL, "--token-ids", "5", "--device", "cpu", "-o"],
        ["diff", SAMPLES / "anchor.json", SAMPLES / "anchor.json", "--html"],
        ["probe", MODEL, *PROBE, "--output"],
        ["gate", "check", MODEL, SAMPLES / "anchor.json", "--device", "cpu", "--receipt"],
    ],
    ids=lambda command: command[0],
)
def test_an_output_replaces_only_its_own_kind(build, tmp_path, command):
    for _ in range(2):
        keel(build, *command, tmp_path / "own")
    shutil.copy(SAMPLES / "anchor.json", tmp_path)
    np.savez(tmp_path / "arrays.npz", weights=np.ones(3))
    (tmp_path / "page.html").write_text("<!DOCTYPE html>\n<title>Mine</title>\n")
    for name in ["anchor.json", "arrays.npz", "page.html"]:
        before = (tmp_path / name).read_bytes()
        assert "will not be overwritten" in keel(build, *command, tmp_path / name, status=2).stderr
        assert (tmp_path / name).read_bytes() == before
