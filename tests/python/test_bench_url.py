"""keel bench --url. Times are held only to bounds that no load on the machine can break."""

import json
import socket
import threading
import time

import pytest
from mock_completions import DONE, event, mock_completions, token, usage, whole_reply
from program import CONTEXT, TIMEOUT, keel, write_scripted_model
from serving import serve

LATENCIES = [
    "time_to_first_token_ms",
    "time_between_tokens_ms",
    "time_per_output_token_ms",
    "request_latency_ms",
]


@pytest.fixture
def mock(monkeypatch):
    monkeypatch.delenv("KEEL_API_KEY", raising=False)
    with mock_completions() as server:
        yield server


def bench(build, url, *flags, status=0):
    small = ["--input-len", 8, "--output-len", 3, "--num-prompts", 4]
    return keel(build, "bench", "--url", url, *small, *flags, status=status)


def measure(build, url, *flags, status=0):
    """The one result of a run, and its standard error."""
    run = bench(build, url, "--json", *flags, status=status)
    [result] = json.loads(run.stdout)["results"]
    return result, run.stderr


# ---- Requests ----


@pytest.mark.parametrize("ending", ["", "/", "/v1", "/v1/", "/v1/completions"])
@pytest.mark.parametrize("prefix", ["", "/behind/a/proxy"])
def test_the_url_may_end_anywhere_usual(build, mock, prefix, ending):
    bench(build, mock.url + prefix + ending)
    assert {path for path, _, _ in mock.seen} == {f"{prefix}/v1/models", f"{prefix}/v1/completions"}


def test_the_model_is_the_first_listed_unless_named(build, mock):
    assert bench(build, mock.url.removeprefix("http://")).stdout.startswith(f"first at {mock.url}")
    assert {body["model"] for body in mock.bodies} == {"first"}
    mock.seen.clear()
    keel(build, "bench", 'a "b"', f"--url={mock.url}")
    assert {(path, body["model"]) for path, _, body in mock.seen} == {("/v1/completions", 'a "b"')}


def test_no_two_prompts_share_a_page_even_across_runs(build, mock):
    for _ in range(2):
        bench(build, mock.url, "--input-len", 16, "--num-prompts", 30, "--concurrency", "1,4")
    prompts = {tuple(body["prompt"]) for body in mock.bodies}
    assert len(prompts) == len(mock.bodies) == 2 * (1 + 2 * 30)
    assert {len(prompt) for prompt in prompts} == {16}
    assert all(body["ignore_eos"] and body["max_tokens"] == 3 for body in mock.bodies)


@pytest.mark.parametrize("streams", [3, 256])
def test_concurrency_is_reached_and_never_passed(build, mock, streams):
    all_in, room = threading.Barrier(streams, timeout=TIMEOUT), threading.Semaphore(streams)

    def script(_, body):
        assert room.acquire(blocking=False)
        all_in.wait()
        time.sleep(0.05)
        room.release()
        return whole_reply(body)

    mock.script = script
    result, _ = measure(build, mock.url, "--concurrency", streams, "--num-prompts", 2 * streams)
    assert (result["concurrency"], result["completed"]) == (streams, 2 * streams)


def test_arrivals_at_a_rate_do_not_wait_for_replies(build, mock):
    all_in = threading.Barrier(40, timeout=TIMEOUT)
    mock.script = lambda _, body: (all_in.wait(), whole_reply(body))[1]
    result, _ = measure(build, mock.url, "--request-rate", 100, "--num-prompts", 40)
    assert (result["concurrency"], result["request_rate"], result["completed"]) == (None, 100, 40)
    assert result["seconds"] > 0.25


def test_a_request_that_waits_for_room_is_charged_for_it(build, mock):
    mock.script = lambda _, body: [0.05, *whole_reply(body)]
    flags = ["--request-rate", 1e6, "--concurrency", 1, "--num-prompts", 5]
    assert measure(build, mock.url, *flags)[0]["time_to_first_token_ms"]["p50"] > 149


# ---- Figures ----


def test_tokens_are_counted_from_usage(build, mock):
    counts = usage(30, prompt=11, prompt_tokens_details={"cached_tokens": 2})
    last = token('"finish_reason":null', "length")
    mock.script = lambda *_: [token("many"), last, counts, DONE]
    result, errors = measure(build, mock.url)
    assert [result[f"{kind}_tokens"] for kind in ["input", "output", "cached"]] == [44, 120, 8]
    for name, count in [("requests", 4), ("input_tokens", 44), ("output_tokens", 120)]:
        assert result[f"{name}_per_second"] == pytest.approx(count / result["seconds"])
    gap = result["time_between_tokens_ms"]["p50"]
    assert result["time_per_output_token_ms"]["p50"] == pytest.approx(gap / 29)
    assert errors == ""


def test_latencies_hold_the_servers_delays(build, mock):
    def script(number, body):
        first, *rest = whole_reply(body)
        return [b": ping\n\n", 0.3 if number == 2 else 0.05, first, 0.05, *rest]

    mock.script = script
    result, _ = measure(build, mock.url, "--num-prompts", 3)
    first, _, _, whole = (result[name] for name in LATENCIES)
    assert first["p50"] >= 50
    assert first["p99"] >= 295
    assert whole["p50"] >= 100
    assert whole["p99"] >= 345
    assert 1000 * result["seconds"] > whole["p99"] > first["p99"]


@pytest.mark.parametrize(("tokens", "has_gap"), [(1, False), (2, True)])
def test_a_last_chunk_without_text_is_a_token_only_if_usage_says_so(build, mock, tokens, has_gap):
    mock.script = lambda *_: [token(), token("", "length"), usage(tokens), DONE]
    result, _ = measure(build, mock.url, "--output-len", tokens)
    assert (result["time_between_tokens_ms"]["p50"] is not None) == has_gap


def test_a_stream_may_come_in_any_pieces(build, mock):
    stream = b"".join([b"event: x\n", token("\0é"), token("x", "stop"), usage(3), DONE])
    stream = stream.replace(b"\n", b"\r\n").replace(b"data: ", b"data:").replace(b'":', b'": ')
    steps = [step for at in range(0, len(stream), 7) for step in (stream[at : at + 7], 0.001)]
    mock.script = lambda *_: steps
    result, _ = measure(build, mock.url)
    assert result["output_tokens"] == 12
    assert result["time_between_tokens_ms"]["p50"] is not None


def test_short_replies_draw_a_warning(build, mock):
    mock.script = lambda *_: [token("x", "stop"), usage(1), DONE]
    run = bench(build, mock.url)
    assert "warning: 4 of 4 replies had fewer than 3 tokens" in run.stderr
    assert "input 8, output 3, concurrency 1: 4 completed and 0 failed" in run.stdout


# ---- Failures ----

FAULTS = {
    "status 429: full \\x1b[2J": [(429, {}), b"full \x1b[2J\nsecond line"],
    "status 500": [(500, {})],
    "an error in the stream": [token(), event({"error": {"message": "broke"}}), DONE],
    "a chunk is not JSON": [b"data: {nope\n\n"],
    "the reply is not a stream with a finish_reason": [token(), usage(1)],
    "the reply is not a stream": [b'{"choices": [{"text": "x", "finish_reason": "stop"}]}'],
    "the stream has no usage": [token("x", "length"), DONE],
    "the reply has no tokens": [token("", "stop"), usage(0), DONE],
    "Transferred a partial file": [(200, {"Content-Length": 999}), token("x", "stop"), usage(1)],
    "the server sent more than 16 MiB": [b"x" * (17 << 20)],
}


@pytest.mark.parametrize("cause", FAULTS)
def test_failed_requests_are_reported_and_left_out(build, mock, cause):
    mock.script = lambda number, body: FAULTS[cause] if number % 2 else whole_reply(body)
    result, errors = measure(build, mock.url, status=1)
    assert (result["completed"], result["failed"], result["output_tokens"]) == (2, 2, 6)
    assert f"2 of 4 requests failed: {cause}" in errors


def test_with_nothing_completed_there_are_no_latencies(build, mock):
    mock.script = lambda number, _: [(500 + number, {})]
    result, errors = measure(build, mock.url, "--num-prompts", 8, status=1)
    assert [result[name] for name in LATENCIES] == [{"p50": None, "p99": None}] * 4
    assert "3 more failed for other reasons" in errors


def test_a_silent_server_meets_the_time_limit(build):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        url = f"http://127.0.0.1:{silent.getsockname()[1]}"
        run = bench(build, url, "model", "--timeout", 1, status=1)
    assert f"{url}/v1/completions: timed out" in run.stderr


def test_a_server_that_is_not_there(build):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        run = bench(build, f"http://127.0.0.1:{closed.getsockname()[1]}", status=1)
    assert "connect to server" in run.stderr
    assert run.stdout == ""


@pytest.mark.parametrize("listing", [[], [b"<html>"], [b'{"data": []}']])
def test_a_server_that_lists_no_model(build, mock, listing):
    mock.listing = listing
    assert "it lists no model" in bench(build, mock.url, status=1).stderr


def test_bad_usage_sends_nothing(build, mock):
    for flags, message in [
        (["--url", ""], "--url must be"),
        (["--url", mock.url.replace("http", "ftp")], "--url must be"),
        (["--url", mock.url.replace("//", "//me:secret@")], "--url must be"),
        (["--url", f"{mock.url}/?a=b"], "--url must be"),
        (["--api-key", "secret\r\nX: y"], "line break"),
        (["--request-rate", 0], "above 0"),
        (["--threads", 2], "unknown option"),
    ]:
        errors = bench(build, mock.url, *flags, status=2).stderr
        assert message in errors
        assert "secret" not in errors
    assert not mock.seen


# ---- The key ----


def test_the_key_comes_from_the_flag_or_its_own_variable(build, mock, monkeypatch):
    def sent(*flags):
        mock.seen.clear()
        bench(build, mock.url, *flags)
        return {headers["Authorization"] for _, headers, _ in mock.seen}

    monkeypatch.setenv("OPENAI_API_KEY", "for another server")
    assert sent() == {None}
    monkeypatch.setenv("KEEL_API_KEY", "variable")
    assert sent() == {"Bearer variable"}
    assert sent("--api-key", "flag") == {"Bearer flag"}


def test_nothing_goes_to_a_redirect_or_a_proxy(build, mock, monkeypatch):
    with mock_completions() as elsewhere:
        monkeypatch.setenv("http_proxy", elsewhere.url)
        monkeypatch.delenv("no_proxy", raising=False)
        monkeypatch.delenv("NO_PROXY", raising=False)
        mock.script = lambda *_: [(307, {"Location": f"{elsewhere.url}/v1/completions"})]
        run = bench(build, mock.url, "--api-key", "key", status=1)
    assert f"not following a redirect to {elsewhere.url}" in run.stderr
    assert not elsewhere.seen


# ---- Keel ----


@pytest.mark.parametrize("tokenizer", [True, False])
def test_against_keel(build, tmp_path, tokenizer):
    model = write_scripted_model(tmp_path, tokenizer=tokenizer)
    with serve(build, model, "--api-key", "key") as server:
        flags = ["--api-key", "key", "--num-prompts", 24, "--concurrency", 8, "--input-len", 64]
        result, errors = measure(build, server.url, *flags, "--output-len", 150)
        too_long = bench(build, server.url, *flags, "--input-len", CONTEXT + 1, status=1)
        wrong_key = bench(build, server.url, "--api-key", "wrong", status=1)
    tokens = [result[f"{kind}_tokens"] for kind in ["input", "output", "cached"]]
    assert (tokens, errors) == ([24 * 64, 24 * 150, 0], "")
    assert all(0 < result[name]["p50"] <= result[name]["p99"] for name in LATENCIES[::3])
    assert "24 of 24 requests failed: status 400" in too_long.stderr
    assert "status 401" in wrong_key.stderr
