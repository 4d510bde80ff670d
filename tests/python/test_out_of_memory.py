"""Fails each allocation of start-up and of a request in turn, whichever library makes it.

Keel must then say that memory ran out, or manage without and give the usual answer. It must leave
no more blocks behind than it does otherwise; a build with ASan checks that by itself."""

import ctypes
import json
import mmap
import os
import re
import signal
import subprocess
import time
from http.client import HTTPException
from itertools import count

import gguf_convert
import pytest
from agent_models import READ, AgentModel, chat_tools
from program import TIMEOUT, user
from serving import is_sanitized, serve
from streams import essence, joined
from traffic import FORMAT, PENALTIES

FLAGS = [
    "--device=cpu",
    "--threads=2",
    "--max-model-len=1024",
    "--num-blocks=64",
    "--max-num-seqs=4",
    "--max-num-batched-tokens=128",
]
CLEAR = re.compile(
    r"(?i)out of memory|allocate memory|memory allocation|start .* thread|refused \d+ MB"
)
ALWAYS = 1 << 60
slow = pytest.mark.slow


class Counters(ctypes.Structure):
    _fields_ = [(name, ctypes.c_long) for name in ["made", "live", "first_failing", "last_failing"]]

    def fail(self, number, times=1):
        """Counts from now."""
        self.first_failing = self.made + number
        self.last_failing = self.first_failing + times - 1

    def stop_failing(self):
        """Whether an allocation has failed."""
        self.last_failing = 0
        return self.made >= self.first_failing


@pytest.fixture
def counters(tmp_path):
    with (tmp_path / "counters").open("wb+") as file:
        file.truncate(ctypes.sizeof(Counters))
        return Counters.from_buffer(mmap.mmap(file.fileno(), 0))


@pytest.fixture
def environment(build, counters, tmp_path):
    return {
        "LD_PRELOAD": str(build / "tests/libfailing_memory.so"),
        "FAILING_MEMORY": str(tmp_path / "counters"),
        "ASAN_OPTIONS": "verify_asan_link_order=0",
    }


# ---- Start-up ----


def check_each_run(build, counters, run):
    """`run` gives the program's exit status, its messages and its answer."""
    counts_blocks, faults = not is_sanitized(build), []
    status, messages, usual = run()
    assert status == 0, messages
    total, left = counters.made, counters.live
    assert total > 500
    for number in range(1, total + 1):
        counters.made = counters.live = 0
        counters.fail(number)
        status, messages, answer = run()
        refused = status in (1, 2) and CLEAR.search(messages) and "Sanitizer" not in messages
        if not refused and (status, answer) != (0, usual):
            faults.append(f"{number}: status {status}, {messages[-300:]}")
        elif counts_blocks and counters.live > left:
            faults.append(f"{number}: {counters.live - left} blocks leaked, {messages[-300:]}")
    print(total, "allocations")
    assert not faults, "\n".join(faults)


@slow
def test_starting_the_server(build, counters, environment, tmp_path):
    model = AgentModel(tmp_path / "model", "json")
    command = [build / "keel", "serve", model.folder, "--port=0", *FLAGS]

    def run():
        with subprocess.Popen(
            command, stderr=subprocess.PIPE, text=True, env=os.environ | environment
        ) as process:
            messages = ""
            while (line := process.stderr.readline()) and "listening on" not in line:
                messages += line
            counters.stop_failing()
            process.send_signal(signal.SIGTERM if line else 0)
            messages += process.stderr.read()
            return process.wait(TIMEOUT), messages, re.findall("keel: .*", messages)

    check_each_run(build, counters, run)


def write_gguf(folder, path):
    """GGUF files must state the rotary base and have a merge."""
    config, tokenizer = (
        json.loads((folder / f"{name}.json").read_text()) for name in ["config", "tokenizer"]
    )
    tokenizer["model"]["vocab"]["ab"] = len(tokenizer["model"]["vocab"])
    tokenizer["model"]["merges"] = ["a b"]
    (folder / "config.json").write_text(json.dumps(config | {"rope_theta": 10000.0}))
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    return gguf_convert.convert(folder, path, "F16", "qwen2")


@slow
def test_a_first_request_to_a_gguf_model(build, counters, environment, tmp_path):
    """The first request with a grammar also indexes the vocabulary and starts threads."""
    folder = AgentModel(tmp_path / "model", "generic").folder
    path = write_gguf(folder, tmp_path / "model.gguf")
    request = {"messages": user("hi"), "guided_regex": "[a-z]{4}", "seed": 1, "logprobs": True}
    command = [build / "keel", "batch", path, "-", *FLAGS]

    def run():
        options = {"capture_output": True, "text": True, "timeout": TIMEOUT}
        result = subprocess.run(
            command, input=json.dumps(request), env=os.environ | environment, **options
        )
        answer = result.returncode == 0 and steady(result.stdout)
        return result.returncode, result.stderr, answer

    check_each_run(build, counters, run)


# ---- Requests ----


def steady(text):
    """Without what differs from one reply to the next."""
    return re.sub(r'[0-9a-f]{32}|"(created|created_at|cached_tokens)":\d+', "", text)


def outcome(server, path, request):
    """The answer; or None if it is that memory ran out, or "hung up" if there is none."""
    try:
        reply = server.request("POST", path, request)
    except (ConnectionError, HTTPException):
        return "hung up"
    if reply.status == 503 and CLEAR.search(reply.body.decode()):
        return None
    if reply.status != 200 or not request.get("stream"):
        return steady(reply.body.decode())
    chunks = reply.chunks()
    if "error" in chunks[-1]:
        return None if chunks[-1]["error"]["code"] == "out_of_memory" else chunks[-1]
    return [essence(choice) for _, choice in sorted(joined(chunks).items())]


def settles_at(counters, blocks):
    deadline = time.monotonic() + 10
    while counters.live > blocks and time.monotonic() < deadline:
        time.sleep(0.0005)
    return counters.live <= blocks


ASK = {"messages": user('Read "é".'), "max_tokens": 80}
CALL = {"id": "1", "type": "function", "function": {"name": "read", "arguments": '{"path": "a"}'}}
HISTORY = [
    *user("Read."),
    {"role": "assistant", "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": "1", "content": "empty"},
]
TOOLS = ASK | {"messages": HISTORY, "tools": chat_tools(READ)}
SAMPLED = {"seed": 1234567890123456, "temperature": 20, "return_token_ids": True, **PENALTIES}
COMPLETION = SAMPLED | {
    "prompt": ["one", [9, 10]],
    "n": 2,
    "echo": True,
    "logprobs": 1,
    "max_tokens": 3,
    "stop": "ab",
    "min_tokens": 0,
    "guided_json": '{"type": "string"}',
}
RESUMED = SAMPLED | ASK | {"response_format": FORMAT, "stream": True, "resume_token_ids": "{"}
BLOCKS = [{"type": "thinking", "thinking": "hm"}, {"type": "tool_use", "name": "read"}]
FAILURE = user([{"type": "tool_result", "is_error": True}])
ANTHROPIC = ASK | {
    "system": "Be brief.",
    "messages": [*user("Read."), {"role": "assistant", "content": BLOCKS}, *FAILURE],
    "tools": [{"name": "read", "input_schema": READ["parameters"]}, {"type": "bash", "name": "sh"}],
    "seed": 1,
    "cache_salt": "a",
}
ALLOWED = [{"type": "function", "namespace": "files", "name": "read"}, {"type": "web_search"}]
RESPONSE = {
    "input": [*user("Read."), {"type": "custom_tool_call", "name": "patch", "input": "+a"}],
    "tools": [{"type": "namespace", "name": "files", "tools": [{"type": "function", **READ}]}],
    "tool_choice": {"type": "allowed_tools", "mode": "required", "tools": ALLOWED},
    "seed": 1,
    "max_output_tokens": 80,
}
KEYWORDS = {
    "$defs": {"code": {"type": "string", "pattern": "^[a-c]{2}$"}},
    "properties": {
        "code": {"$ref": "#/$defs/code"},
        "size": {"type": "integer", "minimum": 3, "maximum": 12},
        "pair": {
            "oneOf": [
                {"const": {"a": [1]}},
                {"type": "array", "items": {"enum": [1.5, "x"]}, "maxItems": 2},
            ]
        },
    },
    "required": ["code", "size", "pair"],
    "additionalProperties": False,
    "type": "object",
}
STRUCTURED = SAMPLED | ASK | {"guided_json": KEYWORDS, "thinking_token_budget": 2}
CHAT = "/v1/chat/completions"


@pytest.mark.parametrize(
    ("kind", "path", "fields", "times"),
    [
        pytest.param("json", "/v1/completions", COMPLETION, 1, id="completion"),
        pytest.param("json", "/v1/embeddings", {"input": ["a", "b"]}, 1, id="embeddings"),
        pytest.param("json", CHAT, RESUMED, 1, id="resumed", marks=slow),
        pytest.param("json", CHAT, STRUCTURED, 1, id="keywords", marks=slow),
        pytest.param("json", CHAT, TOOLS | {"stream": True}, 1, id="json-tools", marks=slow),
        pytest.param("xml", CHAT, TOOLS | {"seed": 1}, 1, id="xml-tools", marks=slow),
        pytest.param("llama", CHAT, TOOLS | {"stream": True}, ALWAYS, id="for-good", marks=slow),
        pytest.param("generic", "/v1/messages", ANTHROPIC, 1, id="messages", marks=slow),
        pytest.param("llama", "/v1/responses", RESPONSE, 1, id="responses", marks=slow),
    ],
)
def test_a_request(build, counters, environment, tmp_path, kind, path, fields, times):
    model, counts_blocks = AgentModel(tmp_path / "model", kind), not is_sanitized(build)
    request = fields | (model.says("reads") if "tools" in fields else {})
    if "resume_token_ids" in fields:
        request["resume_token_ids"] = [model.ids[piece] for piece in fields["resume_token_ids"]]
    with serve(
        build, model.folder, *FLAGS, "--no-enable-prefix-caching", environment=environment
    ) as server:
        assert server.request("POST", path, request).status == 200
        usual, faults, hang_ups = outcome(server, path, request), [], 0
        server.wait_until_idle()
        blocks = counters.live
        for number in count(1):
            counters.fail(number, times)
            answer = outcome(server, path, request)
            if counts_blocks and not settles_at(counters, blocks):
                faults.append(f"{number}: {counters.live - blocks} blocks leaked")
                blocks = counters.live
            assert server.process.poll() is None, (number, server.log()[-3000:])
            if answer not in (usual, None, "hung up"):
                faults.append(f"{number}: {str(answer)[:400]}")
            hang_ups += answer == "hung up"
            if not counters.stop_failing():
                break
        print(number, "allocations;", hang_ups, "hang-ups")
        assert not faults, "\n".join(faults)
        assert number > 50
        assert outcome(server, path, request) == usual
        # Only for what the connection itself needs, which for a stream includes each chunk.
        assert times == ALWAYS or hang_ups < (number / 5 if request.get("stream") else 15)
        server.wait_for("vllm:kv_cache_usage_perc", 0)
