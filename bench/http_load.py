"""What the server's benchmarks share: a keel serve of their own, and a client that costs little."""

import json
import os
import random
import re
import select
import socket
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

Request = dict[str, Any]
KEEL = Path(__file__).parents[1] / "build" / "keel"
LAST_CHUNK = b"\r\n0\r\n\r\n"


def random_request(draw: random.Random, input_length: int, output_length: int) -> Request:
    """The ids are low enough for any real vocabulary, and no two prompts share a prefix."""
    prompt = [draw.randrange(100, 300) for _ in range(input_length)]
    return {"prompt": prompt, "max_tokens": output_length, "temperature": 0, "ignore_eos": True}


def post_bytes(request: Request, path: str = "/v1/completions") -> bytes:
    body = json.dumps(request)
    head = f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}\r\n\r\n"
    return (head + body).encode()


@dataclass
class Server:
    pid: int
    port: int

    def connect(self, data: bytes = b"") -> socket.socket:
        connection = socket.create_connection(("127.0.0.1", self.port))
        connection.sendall(data)
        return connection

    def resident_bytes(self) -> int:
        pages = int(Path(f"/proc/{self.pid}/statm").read_text().split()[1])
        return pages * os.sysconf("SC_PAGESIZE")

    def loop_seconds(self) -> float:
        """The CPU time, the system's included, of the thread that runs the event loop."""
        fields = Path(f"/proc/{self.pid}/task/{self.pid}/stat").read_text().rsplit(")")[-1].split()
        return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


@contextmanager
def serve(keel: Path, model: str, flags: list[str]) -> Iterator[Server]:
    command = [str(keel), "serve", model, "--port=0", *flags]
    environment = {name: value for name, value in os.environ.items() if name != "KEEL_API_KEY"}
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=environment) as process:
        assert process.stderr
        log = ""
        try:
            while not (found := re.search(r"listening on \S+:(\d+)", log)):
                line = process.stderr.readline()
                log += line
                if not line:
                    sys.exit(f"keel serve failed:\n{log}")
            threading.Thread(target=sys.stderr.writelines, args=[process.stderr]).start()
            yield Server(process.pid, int(found[1]))
        finally:
            process.kill()


@dataclass
class Exchange:
    """One reply as it arrives. Only its head and its last bytes are looked at."""

    connection: socket.socket
    pieces: list[bytes] = field(default_factory=list)
    size: int = 0
    full_size: int | None = None  # known from the head, unless it is a stream

    def receive(self) -> bool:
        """Reads once, and returns whether the reply is complete."""
        piece = self.connection.recv(1 << 16)
        if not self.pieces:
            head, gap, _ = piece.partition(b"\r\n\r\n")
            if not head.startswith(b"HTTP/1.1 200") or not gap:
                sys.exit(f"the server answered {piece[:1000]!r}")
            if found := re.search(rb"Content-Length: (\d+)", head):
                self.full_size = len(head) + len(gap) + int(found[1])
        elif not piece:
            sys.exit("the server closed a connection")
        self.pieces.append(piece)
        self.size += len(piece)
        if self.full_size is not None:
            return self.size == self.full_size
        tail = piece if len(piece) >= len(LAST_CHUNK) else b"".join(self.pieces)
        return tail.endswith(LAST_CHUNK)


def run_requests(server: Server, requests: list[bytes], concurrency: int) -> list[bytes]:
    """Keeps `concurrency` requests in flight, and gives the replies in the order of their ends."""
    waiting, replies = requests[::-1], []
    exchanges: dict[int, Exchange] = {}
    with select.epoll() as poller:
        while waiting and len(exchanges) < concurrency:
            connection = server.connect(waiting.pop())
            exchanges[connection.fileno()] = Exchange(connection)
            poller.register(connection, select.EPOLLIN)
        while exchanges:
            for descriptor, _ in poller.poll():
                exchange = exchanges[descriptor]
                if not exchange.receive():
                    continue
                replies.append(b"".join(exchange.pieces))
                if waiting:
                    exchange.connection.sendall(waiting.pop())
                    exchanges[descriptor] = Exchange(exchange.connection)
                else:
                    exchanges.pop(descriptor).connection.close()
    return replies
