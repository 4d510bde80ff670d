"""Times the same requests through keel batch and over HTTP, in turn, and prints the ratios.

    python3 bench/server_against_batch.py MODEL [--concurrency N] [engine flags]

Both programs stay loaded, so neither start-up nor warm-up counts; a GPU must hold the model twice
(give --num-blocks). Prompts are token ids, and prefix caching is off so that they may repeat. Every
reply's tokens are checked against those of keel batch, so each streamed token costs a chunk even
when the model has no tokenizer.
"""

import argparse
import json
import random
import re
import statistics
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path

from http_load import KEEL, Request, Server, post_bytes, random_request, run_requests, serve

Timed = tuple[float, list[bytes]]  # seconds, and the replies


def time_batch(batch: subprocess.Popen[bytes], requests: list[Request]) -> Timed:
    source, sink = batch.stdin, batch.stdout
    assert source
    assert sink
    lines = "".join(json.dumps(request) + "\n" for request in requests).encode()

    def feed() -> None:
        source.write(lines)
        source.flush()

    started = time.perf_counter()
    threading.Thread(target=feed, daemon=True).start()
    replies = [sink.readline() for _ in requests]
    return time.perf_counter() - started, replies


def time_http(server: Server, requests: list[Request], stream: bool, concurrency: int) -> Timed:
    posts = [post_bytes(request | {"stream": stream}) for request in requests]
    started = time.perf_counter()
    replies = run_requests(server, posts, concurrency)
    return time.perf_counter() - started, replies


def tokens_in(replies: list[bytes]) -> list[list[bytes]]:
    """Each reply's generated ids, in an order that does not depend on which reply came first."""
    lists = [re.findall(rb'"token_ids":\[([\d,]+)\]', reply) for reply in replies]
    return sorted(b",".join(pieces).split(b",") for pieces in lists)


def compare(settings: argparse.Namespace, batch: subprocess.Popen[bytes], server: Server) -> None:
    draw, concurrency = random.Random(0), settings.concurrency
    requests = [
        random_request(draw, settings.input_len, settings.output_len) | {"return_token_ids": True}
        for _ in range(settings.waves * concurrency)
    ]
    tokens = len(requests) * settings.output_len
    ways: dict[str, Callable[[list[Request]], Timed]] = {
        "keel batch": lambda chosen: time_batch(batch, chosen),
        "HTTP": lambda chosen: time_http(server, chosen, False, concurrency),
        "HTTP, streamed": lambda chosen: time_http(server, chosen, True, concurrency),
    }
    for run in ways.values():
        run(requests[:concurrency])
    rates: dict[str, list[float]] = {name: [] for name in ways}
    loop_seconds, client_seconds = dict.fromkeys(ways, 0.0), dict.fromkeys(ways, 0.0)
    expected = None
    for repeat in range(settings.repeats):
        for name in reversed(ways) if repeat % 2 else ways:
            loop_before, client_before = server.loop_seconds(), time.process_time()
            seconds, replies = ways[name](requests)
            loop_seconds[name] += server.loop_seconds() - loop_before
            client_seconds[name] += time.process_time() - client_before
            rates[name].append(tokens / seconds)
            expected = expected or tokens_in(replies)
            if tokens_in(replies) != expected or sum(map(len, expected)) != tokens:
                sys.exit(f"{name} gave other tokens than expected, such as {replies[0][-500:]!r}")

    print("| Way | New tokens/s | Ratio (range) | Event loop, µs/token | Client, µs/token |")
    print("|---|---|---|---|---|")
    scale = 1e6 / (tokens * settings.repeats)
    for name, figures in rates.items():
        ratios = [ours / theirs for ours, theirs in zip(figures, rates["keel batch"], strict=True)]
        print(
            f"| {name} | {statistics.median(figures):.1f} "
            f"| {statistics.median(ratios):.3f} ({min(ratios):.3f} to {max(ratios):.3f}) "
            f"| {loop_seconds[name] * scale:.1f} | {client_seconds[name] * scale:.1f} |"
        )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("model")
    parser.add_argument("--keel", type=lambda path: Path(path).resolve(), default=KEEL)
    parser.add_argument("--concurrency", type=int, default=16)
    parser.add_argument("--waves", type=int, default=2, help="requests for each connection")
    parser.add_argument("--input-len", type=int, default=32)
    parser.add_argument("--output-len", type=int, default=128)
    parser.add_argument("--repeats", type=int, default=5)
    settings, flags = parser.parse_known_args()
    flags += [f"--max-num-seqs={settings.concurrency}", "--no-enable-prefix-caching"]
    command = [settings.keel, "batch", settings.model, "-", *flags]
    with (
        serve(settings.keel, settings.model, flags) as server,
        subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as batch,
    ):
        compare(settings, batch, server)


if __name__ == "__main__":
    main()
