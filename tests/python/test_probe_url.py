"""keel probe --url, on keel serve and on a mock server with planted faults."""

import json
import math
import subprocess
import threading
from itertools import count

import pytest
from mock_completions import Handler, mock_completions
from program import TIMEOUT, keel
from serving import serve, wait_until

WAYS = [*["alone", "concurrent", "cached"], *["concurrent", "alone", "cached"]]
PROMPTS = ["--prompt=first", "--prompt=second"]
SOUND = {"a": -0.25, "b": -2.0, "c": -3.0}


def as_lists(tops):
    tokens = [next(iter(top)) for top in tops]
    chosen = [top[token] for top, token in zip(tops, tokens, strict=True)]
    return {"tokens": tokens, "token_logprobs": chosen, "top_logprobs": tops}


def as_content(tops):
    lists = [[{"token": token, "logprob": value} for token, value in top.items()] for top in tops]
    return {"content": [entries[0] | {"top_logprobs": entries} for entries in lists]}


class Completions(Handler):
    """Leaves every completion to the server's script, the first too."""

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        with self.server.lock:
            number = len(self.server.bodies)
            self.server.seen.append((self.path, self.headers, body))
        self.play(self.server.script(number, body))


def reply(tops, shape=as_lists, text=None, finish_reason=None, **more):
    choice = {"logprobs": shape(tops), "text": text, "finish_reason": finish_reason}
    return [json.dumps({"choices": [choice], **more}).encode()]


def way_of(number):
    """Of a request in a probe of two prompts. One request comes before them all."""
    return WAYS[(number - 1) // 2 % 6] if number else None


@pytest.fixture
def mock():
    with mock_completions() as server:
        server.RequestHandlerClass = Completions
        server.script = lambda *_: reply([SOUND])
        yield server


def probe(build, url, *flags, status=0):
    return json.loads(keel(build, "probe", "--url", url, "--json", *flags, status=status).stdout)


def test_keel_serve_is_identical_alone_concurrent_and_cached(build, attentive):
    with serve(build, attentive) as server:
        record = probe(build, server.url + "/v1", "--exact", "--repeats=1")
        text = keel(build, "probe", "--url", server.url, "--concurrency=1", "--repeats=1").stdout
    assert record["verdict"] == "identical"
    assert [way["way"] for way in record["ways"]] == WAYS
    assert len(record["samples"]) == 24
    for sample in record["samples"]:
        assert (sample["cached_tokens"] > 0) == (sample["way"] == "cached")
    assert "Over HTTP the probe cannot see:\n- whole logits" in text


def test_it_sends_both_orders_and_controls_the_cache(build, mock):
    together = threading.Barrier(2)

    def script(number, _):
        if way_of(number) == "concurrent":
            together.wait(10)
        return reply([SOUND])

    mock.script = script
    record = probe(build, mock.url, "--concurrency=2", "--repeats=1")
    assert [path for path, _, _ in mock.seen] == ["/v1/models", *["/v1/completions"] * 13]
    assert {(body["model"], body["temperature"]) for body in mock.bodies} == {("first", 0)}
    passes = [mock.bodies[i : i + 2] for i in range(1, 13, 2)]
    halves = [*[set(record["prompts"][:2])] * 3, *[set(record["prompts"][2:])] * 3]
    assert [{body["prompt"] for body in each} for each in passes] == halves
    assert len(set(record["prompts"])) == 4
    assert [each[0]["cache_prompt"] for each in passes] == [way == "cached" for way in WAYS]
    salts = [each[0]["cache_salt"] for each in passes]
    assert [salts.index(salt) for salt in salts] == [0, 1, 1, 3, 4, 4]
    assert "does not count cached tokens" in record["unseen"][-1]


@pytest.mark.parametrize(
    ("way", "tops", "verdict", "implied"),
    [
        ("concurrent", [SOUND | {"b": -2.01}], "drift", "Batching changes"),
        ("cached", [SOUND, SOUND | {"b": -2.01}], "drift", "A cache hit changes"),
        ("concurrent", [{"a": -0.25, "b": -2.0, "d": -3.01}], "drift", "Batching changes"),
        ("concurrent", [{"c": -0.1, "b": -2.5, "a": -9.0}], "corruption", "corrupt together"),
        ("concurrent", [SOUND, {"x": -1.5, "y": -1.5}], "corruption", "corrupt together"),
        ("concurrent", [{"x": -0.05}], "corruption", "corrupt together"),
        ("cached", [SOUND | {"c": None}], "corruption", "Only cached prompts"),
        ("cached", [SOUND, SOUND | {"a": math.nan}], "corruption", "Only cached prompts"),
        ("cached", [SOUND, SOUND | {"c": math.inf}], "corruption", "Only cached prompts"),
        ("alone", [{"a": None}], "corruption", "Even a prompt alone"),
    ],
)
@pytest.mark.parametrize("shape", [as_lists, as_content])
def test_a_planted_fault_gets_its_verdict(build, mock, shape, way, tops, verdict, implied):
    mock.script = lambda number, _: reply(tops if way_of(number) == way else [SOUND] * 2, shape)
    record = probe(build, mock.url, *PROMPTS, "--repeats=1", status=int(verdict == "corruption"))
    assert record["verdict"] == verdict
    assert implied in record["implication"]
    if way != "alone":
        assert {each["way"] for each in record["ways"] if each["result"] != "identical"} == {way}


def test_what_follows_a_flipped_near_tie_is_not_compared(build, mock):
    usual, flipped = [{"a": -0.7, "b": -0.71}, SOUND], [{"b": -0.7, "a": -0.71}, {"z": -0.01}]
    mock.script = lambda number, _: reply(flipped if way_of(number) == "cached" else usual)
    record = probe(build, mock.url, *PROMPTS, "--exact", status=1)
    assert record["verdict"] == "drift"
    assert math.isclose(record["ways"][2]["logprob_gap"], 0.01, abs_tol=1e-6)


@pytest.mark.parametrize(
    ("finish_reason", "lead", "verdict"),
    [
        ("length", 0.01, "corruption"),
        ("stop", 3, "corruption"),
        (None, 3, "corruption"),
        ("stop", 0.01, "drift"),
    ],
)
def test_only_a_near_tie_may_end_a_reply_early(build, mock, finish_reason, lead, verdict):
    short = reply([SOUND], finish_reason=finish_reason)
    whole = reply([SOUND, {"a": -0.75, "</s>": -0.75 - lead}], finish_reason="length")
    mock.script = lambda number, _: short if way_of(number) == "concurrent" else whole
    record = probe(build, mock.url, *PROMPTS, "--repeats=1", status=int(verdict == "corruption"))
    assert record["verdict"] == verdict
    assert record["ways"][1]["logprob_gap"] == pytest.approx(lead)


def test_a_wrong_text_is_corruption_even_with_sound_logprobs(build, mock):
    mock.script = lambda number, _: reply([SOUND], text="!" if way_of(number) == "cached" else "a")
    text = keel(build, "probe", "--url", mock.url, *PROMPTS, status=1).stdout
    assert "the same tokens have another text" in text
    assert "corruption: Only cached prompts" in text


def test_minus_infinity_is_no_fault_and_a_token_may_be_called_nan(build, mock):
    top = {"NaN": -0.5, '" NaN \\': -1.0, "-Infinity": -math.inf}
    mock.script = lambda *_: reply([top])
    [place] = probe(build, mock.url, *PROMPTS, "--repeats=1")["samples"][0]["logprobs"]
    assert place["top"] == top | {"-Infinity": -9999}


def test_a_token_may_be_a_nul(build, mock):
    mock.script = lambda *_: reply([{"\0": -0.5, "\\u0000": -2.0}])
    [place] = probe(build, mock.url, *PROMPTS, "--repeats=1")["samples"][0]["logprobs"]
    assert place == {"token": "␀", "top": {"␀": -0.5, "\\u0000": -2.0}}


def test_a_strict_server_gets_only_the_fields_that_it_knows(build, mock):
    refusal, usage = [(400, {}), b"unknown field"], {"prompt_tokens_details": {"cached_tokens": 3}}
    mock.script = lambda _, body: refusal if len(body) > 5 else reply([SOUND], usage=usage)
    record = probe(build, mock.url, "chosen", *PROMPTS)
    assert (record["model"], record["cache_fields"]) == ("chosen", [])
    assert "also reported hits alone" in record["unseen"][-1]


@pytest.mark.parametrize(
    ("steps", "cause"),
    [
        ([(500, {}), b"out of order"], "status 500: out of order"),
        ([b'{"choices": [{"logprobs": null}]}'], "has no logprobs"),
        ([b'{"choices": [{"logpr'], "not valid JSON"),
    ],
)
def test_an_error_leaves_a_failure_record(build, mock, tmp_path, steps, cause):
    mock.script = lambda number, _: steps if number == 4 else reply([SOUND])
    record = probe(build, mock.url, *PROMPTS, "--output", tmp_path / "a.json", status=1)
    assert record == json.loads((tmp_path / "a.json").read_text())
    assert (record["completed"], record["verdict"]) == (False, None)
    assert cause in record["error"]


def test_a_killed_probe_leaves_a_failure_record(build, mock, tmp_path):
    flags = [*PROMPTS, "--receipt", tmp_path / "a.json"]
    probe(build, mock.url, *flags)
    released, answered = threading.Event(), len(mock.seen)
    mock.script = lambda *_: [] if released.wait(TIMEOUT) else None
    with subprocess.Popen([build / "keel", "probe", "--url", mock.url, *flags]) as process:
        wait_until(lambda: len(mock.seen) == answered + 2)
        process.kill()
    released.set()
    assert json.loads((tmp_path / "a.json").read_text())["outcome"]["completed"] is False
    assert json.loads((tmp_path / "a.probe.json").read_text())["completed"] is False
    assert "broke off" in keel(build, "gate", "verify", tmp_path / "a.json", status=1).stdout


@pytest.mark.parametrize("flags", [["--api-key", "s3cret"], ["--api_key=s3cret"], []])
def test_no_secret_reaches_a_file(build, mock, tmp_path, monkeypatch, flags):
    for name in ["KEEL_API_KEY", "HF_TOKEN", "GGML_RPC_PASSWORD", "SOMETHING_ELSE"]:
        monkeypatch.setenv(name, "s3cret")
    monkeypatch.setenv("CUDA_MIRROR", "https://me:s3cret@mirror.invalid")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1")
    mock.script = lambda *_: [(401, {}), b"s3cret is not a key"]
    record = probe(build, mock.url, *flags, "--receipt", tmp_path / "a.json", status=1)
    assert mock.seen[-1][1]["Authorization"] == "Bearer s3cret"
    assert "****** is not a key" in record["error"]
    assert [b"s3cret" in path.read_bytes() for path in tmp_path.iterdir()] == [False, False]
    receipt = json.loads((tmp_path / "a.json").read_text())
    assert receipt["environment"]["CUDA_VISIBLE_DEVICES"] == "1"


def test_diff_pairs_receipts_and_compares_records(build, mock, tmp_path):
    def run(name, faults):
        numbers = count()

        def script(_, body):
            return reply([faults.get((way_of(next(numbers)), body["prompt"]), SOUND)])

        mock.script = script
        flags = ["--exact", "--repeats=1", "--receipt", tmp_path / f"{name}.json"]
        probe(build, mock.url, *PROMPTS, *flags, status=1)

    def diff(a, b, status):
        return json.loads(
            keel(build, "diff", tmp_path / a, tmp_path / b, "--json", status=status).stdout
        )

    wrong, rounded = {"a": -9.0}, SOUND | {"b": -2.01}
    always = {("concurrent", "first"): wrong}
    run("a", always | {("concurrent", "second"): wrong, ("cached", "first"): rounded})
    run("b", always | {("cached", "first"): wrong, ("cached", "second"): rounded})
    run("c", always)
    results = [case["result"] for case in diff("a.json", "b.json", 1)["cases"]]
    assert results == ["pass", "pass", "same failure", "fixed", "new failure", "new failure"]
    assert diff("a.json", "c.json", 0)["cases"][4]["result"] == "fixed"
    first = diff("a.probe.json", "c.probe.json", 1)["first_difference"]
    assert (first["way"], first["prompt"], first["position"]) == ("concurrent", 1, 0)
    assert (first["a"]["top"], first["b"]["top"]) == (wrong, SOUND)
