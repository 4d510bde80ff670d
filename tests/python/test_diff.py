"""keel diff on files of tokens, which needs no model."""

import json

import numpy as np
import pytest
from gate_files import diff, first_differences, write_json, write_lines, write_npy_layout
from program import keel

IDS = np.arange(300, 324, dtype=np.int32).reshape(4, 6)
LINES = [{"prompt": [index, 7], "token_ids": row.tolist()} for index, row in enumerate(IDS)]


@pytest.fixture
def plain(tmp_path):
    return write_npy_layout(tmp_path, LINES)


def saved(path, array):
    np.save(path, array)
    return path


def test_each_prompt_gets_its_first_difference(build, plain, tmp_path):
    other = IDS.copy()
    other[1, 2:], other[3, 5] = 9, -1
    path = saved(tmp_path / "other.npy", other)
    report = diff(build, plain, path, "--html", tmp_path / "map.html", status=1)
    assert first_differences(report) == [None, 2, None, 5]
    assert [case["tokens"] for case in report["cases"][1::2]] == [[308, 9], [323, None]]
    text = keel(build, "diff", plain, path, status=1).stdout
    assert "prompt 1, position 2: 308 in A, 9 in B\n" in text
    assert text.endswith("2 of 4 prompts differ.\n")
    assert "another token at position 2" in (tmp_path / "map.html").read_text()


def test_repeats_are_counted(build, plain, tmp_path):
    repeats = np.repeat(IDS[..., None], 5, axis=2)
    repeats[2, 4, [1, 3]] = 0
    report = diff(build, plain, saved(tmp_path / "repeats.npy", repeats), status=1)
    assert [case["differing_runs"] for case in report["cases"]] == [0, 0, 2, 0]
    assert first_differences(report) == [None, None, 4, None]


@pytest.mark.parametrize("kind", ["<i8", ">i4", "<u2", "fortran", "version 2", "folder"])
def test_any_array_of_ids_reads_the_same(build, plain, tmp_path, kind):
    path = tmp_path / "other.npy"
    with path.open("wb") as file:
        array = np.asfortranarray(IDS) if kind == "fortran" else IDS
        array = array.astype(kind) if kind[0] in "<>" else array
        np.lib.format.write_array(file, array, (2 if kind == "version 2" else 1, 0))
    assert diff(build, plain, tmp_path if kind == "folder" else path, status=0)["compared"] == 4


def test_json_lines_as_people_save_them(build, plain, tmp_path):
    path = tmp_path / "tokens.jsonl"
    path.write_bytes(b"\xef\xbb\xbf" + "\r\n\r\n".join(map(json.dumps, LINES)).encode())
    assert diff(build, plain, path, status=0)["compared"] == 4


def test_other_prompts_and_missing_ones_differ(build, plain, tmp_path):
    other = write_lines(tmp_path / "a.jsonl", [LINES[0] | {"prompt": [1]}, *LINES[1:]])
    assert "prompt 0 is not the same" in keel(build, "diff", plain, other, status=1).stdout
    fewer = write_lines(tmp_path / "b.jsonl", LINES[:3])
    assert "A has 4 prompts, and B has 3" in keel(build, "diff", plain, fewer, status=1).stdout


def test_bad_files_are_refused_with_the_cause(build, plain, tmp_path):
    line, array = json.dumps(LINES[0]), plain.read_bytes()
    for content, message in [
        (b"", "has no cases"),
        (f"{line}\n{line[:-9]}".encode(), "line 2"),
        (json.dumps(LINES).encode(), "not in a JSON array"),
        (b"7", "one whole object"),
        (line.encode("utf-16"), "UTF-16"),
        (b'{"prompt": "text", "token_ids": [1]}', '"prompt" must be a list'),
        (b'{"prompt": [1], "token_ids": [-4]}', "token_ids"),
        (array[:-1], "cut short"),
        (array[:70], "cut short"),
        (array.replace(b"(4, 6), }" + b" " * 20, b"(4294967296, 4294967296, 4),}"), "shape"),
        (array.replace(b"<i4", b"<f4"), "whole numbers"),
        (array.replace(b"'<i4'", b"'|O' "), "plain numbers"),
    ]:
        (tmp_path / "bad").write_bytes(content)
        assert message in keel(build, "diff", plain, tmp_path / "bad", status=2).stderr
    (tmp_path / "p2_prompt.i32").write_bytes(b"12345")
    assert "p2_prompt.i32 is cut short" in keel(build, "diff", plain, plain, status=2).stderr


def test_files_of_different_kinds_are_refused(build, plain, tmp_path):
    path = write_json(tmp_path / "trace.json", {"format": "keel-trace", "version": 1})
    assert "trace.json is a trace, and" in keel(build, "diff", plain, path, status=2).stderr
    assert "cannot read" in keel(build, "diff", plain, tmp_path / "absent", status=2).stderr
