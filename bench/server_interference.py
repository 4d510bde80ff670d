"""Measures the gaps in a running stream, and the server's memory, while other clients act.

    python3 bench/server_interference.py MODEL [engine flags]

The model needs a tokenizer and a context that holds the long prompt. Each disturbance meets a
fresh stream on a fresh server.
"""

import argparse
import random
import resource
import socket
import statistics
import sys
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack
from itertools import pairwise
from pathlib import Path

from http_load import KEEL, Exchange, Server, post_bytes, random_request, run_requests, serve

# It runs while the stream is timed. What it leaves on the stack is closed afterwards.
Disturbance = Callable[[Server, ExitStack], object]


def nothing(seconds: float) -> Disturbance:
    return lambda server, stack: time.sleep(seconds)


def one_request(data: bytes) -> Disturbance:
    return lambda server, stack: run_requests(server, [data], 1)


def crowd(count: int, seconds: float) -> Disturbance:
    """A third send nothing, a third a byte of a head every second, and a third one of a body."""
    starts = [b"", b"GET / HTTP/1.1\r\nCookie: ", post_bytes({"prompt": "a" * 8000})[:-4000]]

    def disturb(server: Server, stack: ExitStack) -> None:
        connections = [stack.enter_context(server.connect(starts[i % 3])) for i in range(count)]
        slow = [connection for i, connection in enumerate(connections) if i % 3]
        for _ in range(round(seconds)):
            for connection in slow:
                connection.sendall(b"a")
                time.sleep(1 / len(slow))

    return disturb


def note_arrivals(connection: socket.socket, times: list[float], stop: threading.Event) -> None:
    exchange = Exchange(connection)
    while not stop.is_set() and not exchange.receive():
        if b"data:" in exchange.pieces[-1]:
            times.append(time.perf_counter())


def measure(server: Server, disturb: Disturbance) -> str:
    request = random_request(random.Random(0), 16, 10**6) | {"stream": True, "logprobs": 0}
    times: list[float] = []
    stop = threading.Event()
    with server.connect(post_bytes(request)) as connection, ExitStack() as stack:
        reader = threading.Thread(target=note_arrivals, args=[connection, times, stop], daemon=True)
        reader.start()
        while len(times) < 10 and reader.is_alive():
            time.sleep(0.01)
        first, before, started = len(times) - 1, server.resident_bytes(), time.perf_counter()
        disturb(server, stack)
        seconds, growth = time.perf_counter() - started, server.resident_bytes() - before
        if not reader.is_alive():
            sys.exit("the stream ended too early; it needs a longer context")
        stop.set()
        reader.join()
    gaps = [1000 * (after - earlier) for earlier, after in pairwise(times[first:])]
    return f"{seconds:.1f} | {statistics.median(gaps):.1f} | {max(gaps):.1f} | {growth / 1e6:.1f}"


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("model")
    parser.add_argument("--keel", type=lambda path: Path(path).resolve(), default=KEEL)
    parser.add_argument("--prompt-len", type=int, default=4000)
    parser.add_argument("--connections", type=int, default=1000)
    parser.add_argument("--seconds", type=float, default=5)
    settings, flags = parser.parse_known_args()
    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))

    draw = random.Random(1)
    words = " ".join(draw.randbytes(4).hex() for _ in range(1 << 20))
    disturbances = {
        "Nothing": nothing(settings.seconds),
        f"A prompt of {settings.prompt_len} tokens": one_request(
            post_bytes(random_request(draw, settings.prompt_len, 1))
        ),
        f"{settings.connections} idle and slow connections": crowd(
            settings.connections, settings.seconds
        ),
        "9 MiB to /tokenize": one_request(post_bytes({"prompt": words}, "/tokenize")),
    }
    print("| Meanwhile | Seconds | Median gap, ms | Longest gap, ms | Memory gained, MB |")
    print("|---|---|---|---|---|")
    for name, disturb in disturbances.items():
        with serve(settings.keel, settings.model, flags) as server:
            print(f"| {name} | {measure(server, disturb)} |", flush=True)


if __name__ == "__main__":
    main()
