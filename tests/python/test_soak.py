"""64 clients, some of which hang up or send nonsense, on a pool that holds only a few of them.

KEEL_SOAK_SECONDS sets the length, and `make soak` runs it for 20 minutes."""

import os
import random
import socket
import struct
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from pathlib import Path
from statistics import median

import pytest
from program import TIMEOUT, batch
from serving import ALONE, begin_response, is_sanitized, post_bytes, read_reply, serve, wait_until
from streams import complete_cut_stream, essence, read_chunks
from traffic import Traffic, choices_from, path_of

SECONDS = float(os.environ.get("KEEL_SOAK_SECONDS", "30"))
CLIENTS, PAGE, PAGES = 64, 16, 48
ROUND_SECONDS = 1  # the clients come all at once, so the engine goes from idle to full and back
ALLOWED_GROWTH = 2 << 20  # bytes, from the second quarter of the run to the last

BAD_REQUESTS = [
    (post_bytes({"prompt": "a"}).replace(b"}", b"]"), 400, "invalid_json"),
    (post_bytes({"prompt": "a", "temperature": -1}), 400, "invalid_value"),
    (post_bytes({"prompt": [[9], [1 << 30]], "stream": True}), 400, "invalid_value"),
    (post_bytes({"prompt": "a", "guided_regex": "(a"}), 400, "invalid_value"),
    (post_bytes({"prompt": "a", "seed": 1, "resume_token_ids": [9] * 17}), 400, "invalid_value"),
    (post_bytes({"prompt": "long " * 20_000}), 400, "context_length_exceeded"),
    (post_bytes({"messages": [{"role": 1}]}, "/v1/chat/completions"), 400, "invalid_value"),
    (post_bytes({"prompt": "a"}, "/v2/completions"), 404, "unknown_url"),
    (
        b"POST /tokenize HTTP/1.1\r\nHost: [::1]\r\nContent-Length: 99999999\r\n\r\n",
        413,
        "request_too_large",
    ),
    (b"\x16\x03\x01\x02\x00\r\n", 400, "invalid_http"),
]


def ask(server, request, expected, draw):
    assert choices_from(server, request) == expected, request


def hang_up_and_resume(server, request, expected, draw):
    request = request | {"stream": True}
    with (
        server.send(post_bytes(request, path_of(request))) as leaving,
        begin_response(leaving) as response,
    ):
        chunks = list(islice(read_chunks(response), draw.randrange(6)))
    assert complete_cut_stream(server, request, chunks) == expected, request


def vanish(server, request, expected, draw):
    """With the request sent whole or in part, and with a reset or without."""
    data = post_bytes(request, path_of(request))
    with server.send(data[: draw.choice([len(data), draw.randrange(len(data))])]) as leaving:
        leaving.setsockopt(
            socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", draw.randrange(2), 0)
        )
        time.sleep(draw.random() / 20)


def send_nonsense(server, request, expected, draw):
    data, status, code = draw.choice(BAD_REQUESTS)
    with server.send(data) as connection:
        assert read_reply(connection).error(status).code == code


ACTS = {ask: 6, hang_up_and_resume: 2, vanish: 1, send_nonsense: 1}


def run_clients(server, traffic):
    """Gives how often each thing was done, and the server's memory after each round."""
    memory, times, failed = [], [time.monotonic()], threading.Event()

    def end_round():
        memory.append(server.memory())
        time.sleep(max(0, times[-1] + ROUND_SECONDS - time.monotonic()))
        times.append(time.monotonic())

    barrier = threading.Barrier(CLIENTS, end_round, TIMEOUT)

    def client(seed):
        draw, done = random.Random(seed), Counter()
        try:
            while times[-1] - times[0] < SECONDS:
                (act,) = draw.choices([*ACTS], [*ACTS.values()])
                number = draw.randrange(len(traffic.requests))
                act(server, traffic.requests[number], traffic.expected[number], draw)
                done[act.__name__] += 1
                barrier.wait()
        except threading.BrokenBarrierError:
            assert failed.is_set(), "a round never ended"
        except BaseException:
            failed.set()
            barrier.abort()
            raise
        return done

    with ThreadPoolExecutor(CLIENTS) as pool:
        return sum(pool.map(client, range(CLIENTS)), Counter()), memory


def open_files(server):
    return len(list(Path(f"/proc/{server.process.pid}/fd").iterdir()))


@pytest.mark.slow
def test_soak(build, tmp_path):
    traffic = Traffic(build, tmp_path, count=600, longest=100)
    flags = [f"--block-size={PAGE}", f"--num-blocks={PAGES}", "--max-num-batched-tokens=96"]
    with serve(build, tmp_path, *flags) as server:
        files = open_files(server)
        done, memory = run_clients(server, traffic)

        wait_until(lambda: open_files(server) == files)
        wait_until(lambda: server.request("GET", "/get_load").json() == {"load": 0})
        server.wait_for_load(0)
        for name in [
            "vllm:kv_cache_usage_perc",
            "keel:held_request_bytes",
            "keel:unread_reply_bytes",
        ]:
            assert server.metric(name) == 0
        # It needs every page.
        filling = traffic.requests[0] | {"prompt": [9] * (PAGE * PAGES - 2), "max_tokens": 2}
        (alone,) = batch(build, tmp_path, [filling], *ALONE)[0]["choices"]
        assert choices_from(server, filling) == [essence(alone)]

        names = [
            "vllm:num_preemptions_total",
            "vllm:prefix_cache_hits_total",
            "keel:hang_ups_total",
            "vllm:generation_tokens_total",
        ]
        counts = {name: int(server.metric(name)) for name in names}
        assert all(counts.values()), counts
        assert server.metric("vllm:request_success_total", finished_reason="error") == 0

    quarter = len(memory) // 4
    quarters = [median(memory[i * quarter :][:quarter]) for i in range(4)]
    print(f"\n{len(memory)} rounds: {dict(done)}\n{counts}")
    print("resident MiB in each quarter:", *(f"{each / 2**20:.1f}" for each in quarters))
    assert is_sanitized(build) or quarters[3] - quarters[1] < ALLOWED_GROWTH
