"""Starts keel serve on a free loopback port, and talks to it with clients and bare sockets."""

import json
import os
import re
import signal
import socket
import subprocess
import tempfile
import time
from contextlib import contextmanager
from http.client import HTTPConnection, HTTPResponse
from pathlib import Path

import numpy as np
import openai
from openai.types import ErrorObject
from program import ID, TIMEOUT, write_scripted_model
from prometheus_client.parser import text_string_to_metric_families
from safetensors.numpy import load_file, save_file

LONG_CONTEXT = 1 << 18
# It takes minutes, so it is still running whenever a test looks.
ENDLESS = {"prompt": [ID["z"]], "temperature": 0, "max_tokens": LONG_CONTEXT}
ALONE = ["--max-num-seqs=1", "--no-enable-prefix-caching", "--device=cpu", "--threads=1"]
HELLO = {"messages": [{"role": "user", "content": "hi"}], "temperature": 0}


def write_attentive_model(folder, **options):
    """The scripted model with a long context, and attention that is too weak to change its scripts
    but makes every bit of its logits depend on all the tokens before."""
    write_scripted_model(folder, **options)
    tensors, random = load_file(folder / "model.safetensors"), np.random.default_rng(1)
    for name, tensor in tensors.items():
        if "self_attn" in name:
            tensors[name] = random.normal(0, 0.03, tensor.shape).astype(np.float32)
    save_file(tensors, folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    config["max_position_embeddings"] = LONG_CONTEXT
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def is_sanitized(build):
    return re.search(rb"__[at]san_init", (build / "keel").read_bytes())


def wait_until(condition):
    deadline = time.monotonic() + TIMEOUT
    while not (result := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.01)
    return result


class Reply:
    def __init__(self, response):
        self.status, self.headers, self.body = response.status, response.headers, response.read()

    def json(self):
        assert self.status == 200, self.body
        return json.loads(self.body)

    def error(self, status):
        """Checks that this is an error in OpenAI's shape, and gives it."""
        assert (self.status, self.headers["Content-Type"]) == (status, "application/json")
        assert ("Retry-After" in self.headers) == (status in (429, 503))
        return ErrorObject.model_validate(json.loads(self.body)["error"], strict=True)

    def chunks(self):
        """The JSON of each event of a stream, which must be UTF-8 and end with [DONE]."""
        assert self.headers["Content-Type"].startswith("text/event-stream"), self.body
        *events, done, rest = self.body.decode().split("\n\n")
        assert (done, rest) == ("data: [DONE]", "")
        return [json.loads(event.removeprefix("data: ")) for event in events if event[0] != ":"]


def begin_response(connection):
    response = HTTPResponse(connection)
    response.begin()
    return response


def read_reply(connection):
    return Reply(begin_response(connection))


def read_to_end(connection):
    with connection.makefile("rb") as stream:
        return stream.read()


def post_bytes(body, path="/v1/completions", headers=""):
    data = json.dumps(body)
    head = f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(data)}\r\n{headers}"
    return f"{head}Content-Type: application/json\r\n\r\n{data}".encode()


class Endpoint:
    def __init__(self, port):
        self.port = port

    def client(self, api_key="none"):
        """The official client."""
        return openai.OpenAI(
            base_url=f"http://127.0.0.1:{self.port}/v1",
            api_key=api_key,
            max_retries=0,
            timeout=TIMEOUT,
            http_client=openai.DefaultHttpxClient(trust_env=False),
        )

    def request(self, method, path, body=None, **headers):
        connection = HTTPConnection("127.0.0.1", self.port, timeout=TIMEOUT)
        data = json.dumps(body) if isinstance(body, dict) else body
        connection.request(method, path, data, {k.replace("_", "-"): v for k, v in headers.items()})
        reply = Reply(connection.getresponse())
        connection.close()
        return reply

    def complete(self, body, **headers):
        path = "/v1/chat/completions" if "messages" in body else "/v1/completions"
        return self.request("POST", path, body, **headers)

    def send(self, data=b"", small_window=False):
        """A new connection, on which `data` has been sent."""
        connection = socket.socket()
        connection.settimeout(TIMEOUT)
        if small_window:
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        connection.connect(("127.0.0.1", self.port))
        connection.sendall(data)
        return connection


class Server(Endpoint):
    def __init__(self, process, log_path):
        self.process, self.log_path = process, log_path
        self.url = wait_until(self.announced_url)
        super().__init__(int(self.url.rsplit(":", 1)[1]))

    def announced_url(self):
        assert self.process.poll() is None, self.log()
        found = re.search(r"listening on (\S+)\n", self.log())
        return found and found[1]

    def log(self):
        return self.log_path.read_text()

    def samples(self):
        families = text_string_to_metric_families(self.request("GET", "/metrics").body.decode())
        return [sample for family in families for sample in family.samples]

    def metric(self, name, **labels):
        (value,) = [
            sample.value
            for sample in self.samples()
            if sample.name == name and labels.items() <= sample.labels.items()
        ]
        return value

    def wait_for(self, name, value):
        wait_until(lambda: self.metric(name) == value)

    def wait_for_load(self, running, waiting=0):
        self.wait_for("vllm:num_requests_running", running)
        self.wait_for("vllm:num_requests_waiting", waiting)

    def wait_until_idle(self):
        def cpu_ticks():
            return Path(f"/proc/{self.process.pid}/stat").read_text().split()[13:15]

        def is_idle():
            before = cpu_ticks()
            time.sleep(0.3)
            return cpu_ticks() == before

        wait_until(is_idle)

    def memory(self, kind="VmRSS"):
        status = Path(f"/proc/{self.process.pid}/status").read_text()
        return int(re.search(rf"{kind}:\s*(\d+) kB", status)[1]) * 1024

    def peak_memory(self):
        return self.memory("VmHWM")


@contextmanager
def serve(build, model, *flags, environment=None, launcher=(), may_be_killed=False):
    """A running server. It must exit with status 0, which a sanitizer's finding would change."""
    command = [*launcher, build / "keel", "serve", model, "--port=0", "--threads=1", "--device=cpu"]
    inherited = {name: value for name, value in os.environ.items() if name != "KEEL_API_KEY"}
    with (
        tempfile.NamedTemporaryFile() as log,
        subprocess.Popen(
            [*command, *flags], stdout=log, stderr=log, env=inherited | (environment or {})
        ) as process,
    ):
        try:
            server = Server(process, Path(log.name))
            yield server
            process.send_signal(signal.SIGTERM)
            assert process.wait(TIMEOUT) in {0, -signal.SIGKILL * may_be_killed}, server.log()
        finally:
            process.kill()
