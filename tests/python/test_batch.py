"""keel batch as a reader of files and pipes."""

import json
import os
import select
import subprocess
from pathlib import Path

import pytest
from program import ID, TIMEOUT, batch, keel, peak_memory, user

LINE = json.dumps({"prompt": "a", "temperature": 0})
TEXT = "go END!x"
MEBIBYTE = 1 << 20


def texts(output):
    return [json.loads(line)["choices"][0]["text"] for line in output.splitlines()]


def start(build, model, **streams):
    streams = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, **streams}
    command = [build / "keel", "batch", model, "-"]
    return subprocess.Popen(command, stderr=subprocess.PIPE, text=True, **streams)


def test_answers_keep_the_order_of_the_lines(build, scripted):
    lengths = [100, 1, 30, 0, 7] * 4
    requests = [{"prompt": [ID["z"]], "max_tokens": each, "temperature": 0} for each in lengths]
    answers = batch(build, scripted, requests, "--max-num-seqs=4")
    assert [answer["choices"][0]["text"] for answer in answers] == ["z" * each for each in lengths]


@pytest.mark.parametrize(
    "content",
    [
        f"{LINE}\n{LINE}",
        f"\ufeff{LINE}\r\n{LINE}\r\n",
        f"\ufeff{LINE}\n\ufeff{LINE}\n",
        f"\n \t\r\n  {LINE} \n\n\n{LINE}\n\n",
    ],
    ids=["no last newline", "from Windows", "joined files", "blank lines"],
)
def test_files_as_people_save_them(build, scripted, tmp_path, content):
    path = tmp_path / "requests.jsonl"
    path.write_bytes(content.encode())
    result = keel(build, "batch", scripted, path)
    assert texts(result.stdout) == [TEXT, TEXT]
    assert "2 answered, 0 failed" in result.stderr


@pytest.mark.parametrize(
    ("content", "status", "cause"),
    [
        (LINE.encode("utf-16"), 2, "UTF-16"),
        (LINE.encode("utf-16-le"), 1, "UTF-16"),
        ('{"prompt": "é"}'.encode("cp1252"), 1, "not UTF-8"),
        (json.dumps(json.loads(LINE), indent=2), 1, "pretty-printed"),
        (json.dumps([json.loads(LINE)], indent=2), 1, "JSON array"),
        (f"[{LINE}, {LINE}]", 1, "JSON array"),
        (f"{LINE}\r{LINE}\r", 1, "not CR"),
    ],
)
def test_other_files_get_their_cause_named(build, scripted, content, status, cause):
    assert cause in keel(build, "batch", scripted, "-", stdin=content, status=status).stderr


def test_an_empty_file_has_no_answers(build, scripted):
    assert keel(build, "batch", scripted, "-").stdout == ""


def test_a_file_that_cannot_be_read_is_named(build, scripted, tmp_path):
    for path in [tmp_path / "absent.jsonl", tmp_path]:
        assert str(path) in keel(build, "batch", scripted, path, status=2).stderr


def test_a_bad_line_is_answered_in_its_place(build, scripted):
    bad = [
        ('{"prompt": "a"', "invalid_json"),
        ("42", "invalid_json"),
        ("{}", "missing_required_parameter"),
        ('{"prompt": "a", "n": 0}', "invalid_value"),
        ("[" * 100_000, "invalid_json"),
        (json.dumps({"prompt": "a" * 17 * MEBIBYTE}), "request_too_large"),
    ]
    content = "".join(f"{line}\n\n{LINE}\n" for line, _ in bad)
    lines = keel(build, "batch", scripted, "-", stdin=content, status=1).stdout.splitlines()
    assert texts("\n".join(lines[1::2])) == [TEXT] * len(bad)
    for index, (line, (_, code)) in enumerate(zip(lines[::2], bad, strict=True)):
        error = json.loads(line)["error"]
        assert (error["code"], error["line"]) == (code, 3 * index + 1)
        assert error["message"].startswith(f"line {3 * index + 1}: ")


def test_the_batch_envelope(build, scripted):
    def envelope(name, url, **body):
        return {"custom_id": name, "method": "POST", "url": url, "body": {**body, "temperature": 0}}

    requests = [
        envelope("one", "/v1/completions", prompt="a"),
        envelope('"two"', "/v1/chat/completions", model="any", messages=user("a")),
        envelope("three", "/v1/moderations", input="a"),
        envelope("four", "/v1/chat/completions"),
        {**envelope("five", "/v1/completions", prompt="a"), "method": "GET"},
    ]
    answers = batch(build, scripted, requests, status=1)
    assert [each["custom_id"] for each in answers] == [each["custom_id"] for each in requests]
    assert len({each["id"] for each in answers}) == len(answers)
    for answer, kind in zip(answers, ["text_completion", "chat.completion"], strict=False):
        assert (answer["error"], answer["response"]["status_code"]) == (None, 200)
        assert answer["response"]["body"]["object"] == kind
    refusals = [(each["response"], each["error"]["param"]) for each in answers[2:]]
    assert refusals == [(None, "url"), (None, "messages"), (None, "method")]


def test_a_slow_pipe_gets_each_answer_at_once(build, scripted):
    with start(build, scripted) as process:
        process.stdin.write(LINE[:5])
        for _ in range(3):
            process.stdin.write(LINE[5:] + "\n" + LINE[:5])
            process.stdin.flush()
            assert select.select([process.stdout], [], [], TIMEOUT)[0]
            assert texts(process.stdout.readline()) == [TEXT]
        assert texts(process.communicate(LINE[5:], TIMEOUT)[0]) == [TEXT]
    assert process.returncode == 0


def test_a_full_disk_and_a_closed_pipe_are_noticed(build, scripted):
    reader, writer = os.pipe()
    os.close(reader)
    for output in [Path("/dev/full").open("w"), os.fdopen(writer, "w")]:  # noqa: SIM115
        with output, start(build, scripted, stdout=output) as process:
            process.stdin.write(LINE + "\n")
            process.stdin.flush()
            assert process.wait(TIMEOUT) == 1
            assert "cannot write to standard output" in process.stderr.read()


def test_memory_does_not_grow_with_the_file(build, scripted):
    line = json.dumps({"custom_id": "x" * 50_000, "body": {"prompt": [9], "max_tokens": 1}}) + "\n"
    short, long = (peak_memory(build, scripted, line * n, "--max-num-seqs=8") for n in [50, 500])
    assert long - short < 4 * MEBIBYTE
