"""An OpenAI-style server on loopback whose streams a test scripts."""

import json
import threading
import time
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

DONE = b"data: [DONE]\n\n"


def event(chunk):
    return f"data: {json.dumps(chunk, separators=(',', ':'))}\n\n".encode()


def token(text="x", finish_reason=None):
    return event({"choices": [{"index": 0, "text": text, "finish_reason": finish_reason}]})


def usage(output, prompt=8, **more):
    counts = {"prompt_tokens": prompt, "completion_tokens": output, **more}
    return event({"choices": [], "usage": counts})


def whole_reply(body):
    count = body["max_tokens"]
    return [*[token()] * (count - 1), token("x", "length"), usage(count, len(body["prompt"])), DONE]


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_GET(self):
        self.server.seen.append((self.path, self.headers, None))
        self.play(self.server.listing)

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        with self.server.lock:
            number = len(self.server.bodies)
            self.server.seen.append((self.path, self.headers, body))
        self.play(self.server.script(number, body) if number else whole_reply(body))

    def play(self, steps):
        """A step is bytes to send or seconds to wait. The first may be a status and headers."""
        steps = list(steps)
        status, headers = steps.pop(0) if steps and isinstance(steps[0], tuple) else (200, {})
        with suppress(ConnectionError):
            self.send_response(status)
            for name, value in headers.items():
                self.send_header(name, value)
            self.end_headers()
            for step in steps:
                if isinstance(step, bytes):
                    self.wfile.write(step)
                else:
                    time.sleep(step)


class MockCompletions(ThreadingHTTPServer):
    """`script(number, body)` gives the steps of each reply after the warm-up, numbered from 1."""

    request_queue_size = 512

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.listing = [json.dumps({"data": [{"id": "first"}, {"id": "second"}]}).encode()]
        self.script = lambda _, body: whole_reply(body)
        self.seen = []
        self.lock = threading.Lock()

    @property
    def bodies(self):
        return [body for _, _, body in self.seen if body]


@contextmanager
def mock_completions():
    with MockCompletions() as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
