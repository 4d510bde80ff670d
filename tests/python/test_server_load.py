"""The server among many clients, slow ones and ones that leave, and how it stops."""

import random
import resource
import select
import signal
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from http.client import IncompleteRead

import pytest
from agent_models import READ, chat_tools, function
from program import ID, LETTERS, TIMEOUT, batch, user
from serving import (
    ALONE,
    ENDLESS,
    HELLO,
    LONG_CONTEXT,
    Reply,
    begin_response,
    is_sanitized,
    post_bytes,
    read_reply,
    read_to_end,
    serve,
    wait_until,
)

EXACT = {"ignore_eos": True, "return_token_ids": True, "return_logits_hash": True}
# Tens of megabytes of reply, far more than a socket holds, for little work.
BULKY = {"prompt": [ID["q"]] * 500, "echo": True, "logprobs": 20, "n": 100, "max_tokens": 1}
ECHOES = {"prompt": [ID["<|five|>"]] * 8000, "echo": True, "n": 128, "max_tokens": 1}  # 8 MB


def bits(chunks):
    """The ids and the hash of all logits, for each choice of a reply or of its chunks."""
    ids, hashes = {}, {}
    for choice in (choice for chunk in chunks for choice in chunk["choices"]):
        ids.setdefault(choice["index"], []).extend(choice["token_ids"])
        hashes[choice["index"]] = choice.get("logits_hash")
    assert all(hashes.values())
    return ids, hashes


def bits_from(server, request):
    reply = server.complete(request)
    return bits(reply.chunks() if request.get("stream") else [reply.json()])


def says_hello(server):
    return server.complete(HELLO).json()["choices"][0]["message"]["content"] == "Hello there"


def mixed_request(number, longest):
    draw = random.Random(number)
    shared = "a long and common start " * draw.randrange(3)
    text = shared + "".join(draw.choices(LETTERS[1:], k=draw.randrange(1, longest)))
    return EXACT | {
        **({"messages": user(text)} if number % 3 else {"prompt": text, "echo": True}),
        "max_tokens": draw.randrange(1, longest),
        "temperature": draw.choice([0, 1, 5]),
        "n": draw.choice([1, 1, 3]),
        "seed": number,
        "stream": draw.random() < 0.5,
    }


def check_a_crowd(build, model, longest, *flags):
    """64 clients at once, every fourth of which hangs up midway before it asks in earnest."""
    requests = [mixed_request(number, longest) for number in range(64)]
    expected = [bits([reply]) for reply in batch(build, model, requests, *ALONE)]

    def act(number):
        if number % 4 == 0:
            path = "/v1/chat/completions" if "messages" in requests[number] else "/v1/completions"
            endless = requests[number] | {"stream": True, "max_tokens": LONG_CONTEXT}
            with (
                server.send(post_bytes(endless, path)) as leaving,
                begin_response(leaving) as reply,
            ):
                assert reply.readline()
        return bits_from(server, requests[number])

    with serve(build, model, *flags) as server, ThreadPoolExecutor(64) as pool:
        assert list(pool.map(act, range(64))) == expected
        server.wait_for("vllm:kv_cache_usage_perc", 0)
        assert server.metric("keel:hang_ups_total") == 16
        assert server.metric("vllm:prefix_cache_hits_total") > 0


def test_each_of_a_crowd_gets_the_bits_of_its_solo_run(build, attentive):
    check_a_crowd(build, attentive, 80, "--max-num-batched-tokens=48", "--block-size=16")


@pytest.mark.slow
def test_each_of_a_crowd_gets_the_bits_of_its_solo_run_on_smollm2(build, smollm2):
    check_a_crowd(build, smollm2, 16, "--threads=2")


def test_a_full_pool_preempts_and_changes_nothing(build, attentive):
    prompts = [[ID[letter]] * 20 for letter in "pqrs"]
    request = {"prompt": prompts, "max_tokens": 280, "temperature": 5, "seed": 3, **EXACT}
    expected = bits(batch(build, attentive, [request], *ALONE))
    with serve(build, attentive, "--block-size=16", "--num-blocks=32") as server:
        assert bits_from(server, request | {"stream": True}) == expected
        assert server.metric("vllm:num_preemptions_total") > 0


# ---- Clients that leave or wait ----


@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
@pytest.mark.parametrize("stage", ["queued", "prefill", "decode"])
def test_a_hang_up_frees_everything(build, attentive, stage, stream):
    request = ENDLESS | {"stream": stream}
    if stage == "prefill":
        request["prompt"] = [ID["z"]] * (LONG_CONTEXT - 1)
    flags = ["--max-num-seqs=1", "--max-num-batched-tokens=1"]
    with serve(build, attentive, *flags) as server, ExitStack() as ahead:
        if stage == "queued":
            ahead.enter_context(server.send(post_bytes(ENDLESS)))
            server.wait_for_load(1)
        with server.send(post_bytes(request)):
            server.wait_for_load(1, waiting=stage == "queued")
            wait_until(lambda: server.metric("keel:steps_total") > 2)
            assert server.metric("vllm:kv_cache_usage_perc") > 0
        server.wait_for_load(stage == "queued")
        ahead.close()
        server.wait_for("vllm:kv_cache_usage_perc", 0)
        assert (server.metric("vllm:generation_tokens_total") == 0) == (stage == "prefill")
        assert server.metric("keel:steps_total") < LONG_CONTEXT / 2
        assert says_hello(server)


def test_a_hang_up_shows_behind_a_flood_of_input(build, attentive):
    with serve(build, attentive) as server:
        with server.send(post_bytes(ENDLESS) + b" " * (8 << 20)):
            server.wait_for_load(1)
        server.wait_for_load(0)
        assert server.metric("keel:hang_ups_total") == 1


def test_clients_that_leave_at_once_leave_nothing_behind(build, attentive):
    with serve(build, attentive, "--max-num-seqs=1", "--max-queued-seqs=200") as server:
        for number in range(100):
            body = ENDLESS | {"stream": number % 2 == 0, "user": "x" * number * 4000}
            server.send(post_bytes(body, "/tokenize" if number % 5 else "/v1/completions")).close()
        server.wait_for("keel:connections", 1)
        assert says_hello(server)


def test_a_waiting_stream_gets_headers_and_then_comments(build, attentive):
    with serve(build, attentive, "--max-num-seqs=1", "--sse-ping-interval=0.05") as server:
        with server.send(post_bytes(ENDLESS)):
            server.wait_for_load(1)
            waiting = server.send(post_bytes({"prompt": "c", "temperature": 0, "stream": True}))
            response = begin_response(waiting)
            assert [response.readline() for _ in range(6)] == [b": waiting\n", b"\n"] * 3
            assert server.request("GET", "/health").status == 200
        with waiting:
            assert (
                "".join(chunk["choices"][0]["text"] for chunk in Reply(response).chunks()) == "🦊"
            )


def test_a_reader_that_pauses_loses_nothing(build, attentive):
    request = BULKY | EXACT | {"n": 30, "max_tokens": 50, "seed": 1}
    with serve(build, attentive) as server:
        expected = bits_from(server, request)
        with server.send(post_bytes(request | {"stream": True})) as paused:
            server.wait_for("vllm:generation_tokens_total", 2 * 30 * 50)
            assert says_hello(server)
            assert bits(read_reply(paused).chunks()) == expected


def test_a_stream_is_not_written_ahead_of_its_reader(build, attentive):
    if is_sanitized(build):
        pytest.skip("a sanitizer's memory is not Keel's")
    with serve(build, attentive) as server, ExitStack() as stack:
        before = server.peak_memory()
        for _ in range(4):
            stack.enter_context(
                server.send(post_bytes(BULKY | {"stream": True}), small_window=True)
            )
        server.wait_for("vllm:e2e_request_latency_seconds_count", 4 * BULKY["n"])
        server.wait_until_idle()
        reply = server.complete(BULKY | {"n": 4, "stream": True})
        unsent = len(reply.body) * BULKY["n"]
        assert server.peak_memory() - before < unsent / 4


@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
def test_a_reader_that_stops_is_dropped(build, attentive, stream):
    request = BULKY | {"n": 40, "stream": stream, "ignore_eos": True}
    request["max_tokens"] = LONG_CONTEXT if stream else 1
    with serve(build, attentive, "--timeout=2") as server:
        with server.send(post_bytes(request), small_window=True) as stalled:
            assert stalled.recv(12) == b"HTTP/1.1 200"
            server.wait_for("keel:connections", 1)
        server.wait_for_load(0)


@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
def test_unread_replies_are_limited_in_sum(build, attentive, stream):
    request, limit = ECHOES | {"stream": stream}, 16 << 20
    flags = ["--max-unread-mib=16", "--timeout=600"]
    with serve(build, attentive, *flags) as server, ExitStack() as stack:
        idlers = []
        for count in range(1, 7):
            idlers.append(stack.enter_context(server.send(post_bytes(request), small_window=True)))
            server.wait_for("vllm:e2e_request_latency_seconds_count", count * request["n"])
            assert idlers[-1].recv(1, socket.MSG_PEEK)
            assert wait_until(lambda: server.metric("keel:unread_reply_bytes")) <= limit
        with pytest.raises(IncompleteRead):
            read_reply(idlers[0])
        assert read_reply(idlers[-1]).status == 200
        stack.close()
        server.wait_for("keel:unread_reply_bytes", 0)


def test_one_reply_may_be_larger_than_that_limit(build, attentive):
    with (
        serve(build, attentive, "--max-unread-mib=1") as server,
        server.send(post_bytes(ECHOES), small_window=True) as slow,
    ):
        wait_until(lambda: server.metric("keel:unread_reply_bytes") > 1 << 20)
        assert len(read_reply(slow).json()["choices"]) == ECHOES["n"]


@pytest.mark.parametrize("chat", [False, True], ids=["completion", "chat"])
def test_a_huge_prompt_is_refused_without_being_tokenized(build, attentive, chat):
    """To this tokenizer a text is one word, and merging that one would take 300 MB."""
    text = "a" * (15 << 20)
    with serve(build, attentive, "--max-model-len=512") as server:
        before = server.peak_memory()
        error = server.complete({"messages": user(text)} if chat else {"prompt": text}).error(400)
        assert error.code == "context_length_exceeded"
        assert "more than 1024 tokens but the context holds 512" in error.message
        assert is_sanitized(build) or server.peak_memory() - before < 12 * len(text)
        assert "has 602 tokens" in server.complete({"prompt": "a" * 600}).error(400).message


def test_refusals_come_before_the_rest_of_the_work(build, attentive):
    with serve(build, attentive, "--max-model-len=512") as server:
        error = server.complete({"prompt": ["a", "a" * 600, 1]}).error(400)
        assert "prompt[1]: the prompt has 602 tokens" in error.message
        fields = {"prompt": "a"} | {f"field{number}": 1 for number in range(1023)}
        assert server.complete(fields).status == 200
        assert "1024 fields" in server.complete(fields | {"user": "a"}).error(413).message


def with_costly_tools():
    patterns = [{"type": "string", "pattern": f"^.{{1,{4000 + i}}}$"} for i in range(10)]
    tools = chat_tools(*[function(f"f{i}", text=each) for i, each in enumerate(patterns)])
    return post_bytes(HELLO | {"tools": tools, "max_tokens": 1}, "/v1/chat/completions")


@pytest.mark.parametrize(
    ("costly_count", "fields"),
    [(20, {}), (8, {"tools": chat_tools(READ)})],
    ids=["no grammar", "a cheap one"],
)
def test_costly_grammars_are_overtaken(build, attentive, costly_count, fields):
    quick = HELLO | fields | {"max_tokens": 1}
    with serve(build, attentive) as server, ExitStack() as stack:
        assert server.complete(quick).status == 200  # the first grammar indexes the vocabulary
        costly = [
            stack.enter_context(server.send(with_costly_tools())) for _ in range(costly_count)
        ]
        assert server.complete(quick).status == 200
        answered, _, _ = select.select(costly, [], [], 0)
        assert len(answered) < costly_count // 4
        assert read_reply(costly[0]).status == 200


def test_a_reply_past_the_limit_is_refused(build, attentive):
    with serve(build, attentive) as server:
        refusal = server.complete(BULKY | {"prompt": [ID["q"]] * 6000, "n": 128}).error(413)
        assert "1024 MiB" in refusal.message


def test_slow_senders_run_out_of_time_and_slow_replies_do_not(build, attentive):
    with serve(build, attentive, "--timeout=2") as server, server.send(post_bytes(ENDLESS)):
        with server.send() as idle, server.send(post_bytes(ENDLESS)[:-1]) as cut:
            with server.send(b"GET / HTTP/1.1\r\nName: ") as trickling:
                trickling.settimeout(0.1)
                assert wait_until(lambda: trickle(trickling)) == b"HTTP/1.1 408"
            assert read_reply(cut).error(408).code == "request_timeout"
            assert read_to_end(idle) == b""
        assert server.metric("vllm:num_requests_running") == 1


def trickle(connection):
    connection.sendall(b"a")
    try:
        return connection.recv(12)
    except TimeoutError:
        return None


def test_a_thousand_idle_and_slow_connections(build, attentive):
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    request = post_bytes({"prompt": "c", "temperature": 0, "user": "x" * 4000})
    cuts = [[0, 20, len(request) - 1][number % 3] for number in range(1000)]
    with serve(build, attentive, "--timeout=600") as server, ExitStack() as stack:
        before = server.peak_memory()
        connections = [stack.enter_context(server.send(request[:cut])) for cut in cuts]
        server.wait_for("keel:connections", 1001)
        assert says_hello(server)
        for connection, cut in zip(connections, cuts, strict=True):
            connection.sendall(request[cut:])
        assert {read_reply(each).json()["choices"][0]["text"] for each in connections} == {"🦊"}
        assert is_sanitized(build) or server.peak_memory() - before < 100e6


# ---- Overload ----


def test_a_full_queue(build, attentive):
    with serve(build, attentive, "--max-num-seqs=1", "--max-queued-seqs=2") as server:
        with ExitStack() as stack:
            request = post_bytes(ENDLESS | {"stream": True})
            connections = [stack.enter_context(server.send(request)) for _ in range(10)]
            responses = [stack.enter_context(begin_response(each)) for each in connections]
            refused = [Reply(each).error(429).code for each in responses if each.status != 200]
            assert refused == ["queue_full"] * 7
            assert server.request("GET", "/health").status == 200
        server.wait_for_load(0)
        # An idle server takes any one request, and then counts each of its sequences.
        with server.send(post_bytes(ENDLESS | {"n": 5})):
            server.wait_for_load(1, waiting=4)
            assert server.complete(HELLO).error(429).code == "queue_full"
        server.wait_for_load(0)
        assert all(server.complete({"prompt": [-1]}).status == 400 for _ in range(4))
        assert says_hello(server)


def test_too_many_connections(build, attentive):
    with serve(build, attentive, "--max-connections=2") as server:
        with server.send(), server.send():
            assert "2 connections" in server.complete(HELLO).error(503).message
            assert server.request("GET", "/health").status == 200
        wait_until(lambda: server.complete(HELLO).status == 200)


def test_too_many_large_bodies(build, attentive):
    size = 16 << 20
    head = b"POST /tokenize HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n" % size
    large = {"prompt": "a", "user": "x" * 100_000}
    with serve(build, attentive) as server:
        with ExitStack() as stack:
            for _ in range(16):
                stack.enter_context(server.send(head + b" " * (size - 1)))
            # Until the server has read them all, it is one of them that could be refused.
            server.wait_for("keel:held_request_bytes", 16 * (size - 1))
            assert "256 MiB" in server.complete(large).error(503).message
            assert says_hello(server)
        wait_until(lambda: server.complete(large).status == 200)


# ---- Stopping ----


@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_drains(build, attentive, stop):
    fox = {"prompt": "c", "temperature": 0}
    with serve(build, attentive, "--max-num-seqs=1") as server, ExitStack() as stack:
        ahead = stack.enter_context(server.send(post_bytes(ENDLESS)))
        server.wait_for_load(1)
        sent = [b"", post_bytes(fox), post_bytes(fox | {"stream": True}), post_bytes(fox)[:-1]]
        idle, whole, streamed, unfinished = (stack.enter_context(server.send(x)) for x in sent)
        server.wait_for_load(1, waiting=2)
        server.process.send_signal(stop)
        assert read_to_end(idle) == b""
        ahead.close()
        unfinished.sendall(b"}")
        for reply in [read_reply(whole), read_reply(unfinished)]:
            assert (reply.json()["choices"][0]["text"], reply.headers["Connection"]) == (
                "🦊",
                "close",
            )
        assert read_reply(streamed).chunks()[-1]["choices"][0]["finish_reason"] == "stop"
        assert server.process.wait(TIMEOUT) == 0


@pytest.mark.parametrize("flags", [[], ["--shutdown-timeout=0.1"]], ids=["signal", "timeout"])
def test_draining_can_be_cut_short(build, attentive, flags):
    with serve(build, attentive, "--max-num-seqs=1", *flags) as server, ExitStack() as stack:
        whole = stack.enter_context(server.send(post_bytes(ENDLESS)))
        server.wait_for_load(1)
        streamed = stack.enter_context(server.send(post_bytes(ENDLESS | {"stream": True})))
        response = begin_response(streamed)
        server.process.send_signal(signal.SIGTERM)
        wait_until(lambda: "finishing 2 requests" in server.log())
        if not flags:
            server.process.send_signal(signal.SIGTERM)
        assert read_reply(whole).error(503).code == "shutting_down"
        assert Reply(response).chunks()[-1]["error"]["code"] == "shutting_down"
        assert server.process.wait(TIMEOUT) == 0
