"""Past each limit of docs/limits.md, the refusal names it, within caps on memory and CPU time."""

import json
import os
import resource
import shutil
import struct
import subprocess
from pathlib import Path

import numpy as np
import pytest
from gate_files import read_json, write_json
from program import TIMEOUT, is_sanitized, user

SAMPLES = Path(__file__).parents[1] / "formats" / "v1"
MIB = 1 << 20
CPU_SECONDS = 20  # only work that runs away takes this long
ENGINE = ["--device=cpu", "--threads=1", "--max-num-seqs=2", "--num-blocks=64"]


@pytest.fixture(scope="module")
def refusal(build):
    """Gives the messages of keel under the caps. It must refuse, and not for want of memory."""
    capped = not is_sanitized(build)

    def run(*arguments, memory=256 * MIB, **streams):
        def set_caps():
            resource.setrlimit(resource.RLIMIT_DATA, (memory, memory))
            resource.setrlimit(resource.RLIMIT_CPU, (CPU_SECONDS, CPU_SECONDS))

        result = subprocess.run(
            [build / "keel", *map(str, arguments)],
            capture_output=True,
            text=True,
            timeout=TIMEOUT,
            preexec_fn=set_caps if capped else None,
            **(streams or {"input": ""}),
        )
        assert result.returncode in (1, 2), result.stderr
        assert "out of memory" not in result.stderr
        return result.stderr

    return run


@pytest.fixture
def model(scripted, tmp_path):
    return shutil.copytree(scripted, tmp_path / "model")


def pad(path, size, start=b""):
    """A file whose size takes no room on the disk."""
    path.write_bytes(start)
    os.truncate(path, size)
    return path


def nested(depth, wrap, innermost=None):
    return wrap(nested(depth - 1, wrap, innermost)) if depth else innermost


def tool(name):
    return {"type": "function", "function": {"name": name}}


def costly_schema():
    return {"properties": {str(i): {"pattern": rf"^\p{{L}}{{1,99}}{i}$"} for i in range(500)}}


REQUESTS = {
    "16 MiB": lambda: {"prompt": "a" * 16 * MIB},
    "2000000 values": lambda: {"prompt": [0] * 2_000_001},
    "64 deep": lambda: {"prompt": nested(64, lambda inner: [inner])},
    "context holds 256": lambda: {"prompt": "a " * MIB},
    "128": lambda: {"n": 129},
    "2048": lambda: {"prompt": ["a"] * 17, "n": 128},
    "20": lambda: {"logprobs": 21},
    "at most 64": lambda: {"stop": [f"s{i}" for i in range(65)]},
    "at most 256": lambda: {"stop_token_ids": list(range(257))},
    "4096": lambda: {"logit_bias": {str(i): 1 for i in range(4097)}},
    "1024": lambda: {"stop": "s" * 1025},
    "1024 bytes": lambda: {"cache_salt": "s" * 1025},
    "512": lambda: {"prompt": None, "messages": user("a"), "tools": [tool("f")] * 513},
    "256 bytes": lambda: {"prompt": None, "messages": user("a"), "tools": [tool("f" * 257)]},
    "4194304 bytes": lambda: {"guided_json": {"title": "a" * 4 * MIB}},
    "steps": lambda: {"guided_json": costly_schema()},
    "20000 states": lambda: {"guided_regex": "[ab]*a[ab]{30}"},
    "nest too deeply": lambda: {"guided_regex": "(" * 101 + ")" * 101},
    "32 ": lambda: {"guided_json": {"allOf": [{"minimum": i} for i in range(33)]}},
    " 6 ": lambda: {"guided_json": {"patternProperties": {f"^{i}": {} for i in range(7)}}},
    "10000": lambda: {"guided_json": {"type": "integer", "multipleOf": 10_001}},
}


@pytest.mark.parametrize("limit", REQUESTS)
def test_a_request(refusal, scripted, limit):
    line = json.dumps({"prompt": "a"} | REQUESTS[limit]())
    assert limit in refusal("batch", scripted, "-", *ENGINE, input=line).partition("line 1: ")[2]


def test_the_server(build, attentive):
    from serving import serve  # importing the official client takes a second

    launcher = [] if is_sanitized(build) else ["prlimit", f"--data={256 * MIB}"]
    start = "POST /v1/completions HTTP/1.1\r\nHost: localhost\r\n"
    heads = {
        413: f"{start}Content-Length: {16 * MIB + 1}\r\n\r\n",
        431: f"{start}X: {'a' * (32 << 10)}\r\n\r\n",
    }
    with serve(build, attentive, "--max-num-seqs=2", launcher=launcher) as server:
        for status, head in heads.items():
            with server.send(head.encode()) as connection:
                assert connection.recv(12) == b"HTTP/1.1 %d" % status


LOOP = "{% for _ in range(100000) %}"
TEMPLATES = {
    "1 MiB": "a" * (MIB + 1),
    "100 levels": "{{ " + "(" * 101 + "1" + ")" * 101 + " }}",
    "32 MiB": "{{ 'a' * 33554433 }}",
    "512 MiB": LOOP + "{% set text = messages[0].content * 9 %}{% endfor %}",
    "400 levels": "{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}",
    "steps": LOOP + "{% for _ in range(1000) %}{% endfor %}{% endfor %}",
    "100000": "{{ range(100001) }}",
}


@pytest.mark.parametrize("limit", TEMPLATES)
def test_a_template(refusal, model, limit):
    (model / "chat_template.jinja").write_text(TEMPLATES[limit])
    prompt = "a" * (MIB if limit == "512 MiB" else 1)  # a long chat is allowed more steps
    assert f" {limit}" in refusal("run", model, *ENGINE, input=prompt, memory=768 * MIB)


@pytest.mark.parametrize(
    ("key", "most"),
    [
        ("num_hidden_layers", 1024),
        ("hidden_size", 1 << 20),
        ("intermediate_size", 1 << 20),
        ("head_dim", 256),
        ("vocab_size", 1 << 22),
    ],
)
def test_a_size_of_the_model(refusal, model, key, most):
    write_json(model / "config.json", read_json(model / "config.json") | {key: most + 2})
    assert f" {most}" in refusal("inspect", model)


@pytest.mark.parametrize("name", ["config.json", "tokenizer.json", "tokenizer_config.json"])
def test_a_json_file_of_the_model(refusal, model, name):
    pad(model / name, 256 * MIB + 1)
    assert f"{name}: larger than 256 MiB" in refusal("run", model, "a", *ENGINE)


def test_safetensors(refusal, model):
    pad(model / "model.safetensors", 200 * MIB, struct.pack("<Q", 100_000_001))
    assert "header would take 100000001 bytes" in refusal("inspect", model)

    shards = {f"t{i}": f"{i}.safetensors" for i in range(4097)}
    (model / "empty").write_bytes(struct.pack("<Q", 2) + b"{}")
    for shard in shards.values():
        (model / shard).hardlink_to(model / "empty")
    write_json(model / "model.safetensors.index.json", {"weight_map": shards})
    assert "4096 shards" in refusal("inspect", model)


def test_gguf(refusal, tmp_path):
    path = pad(tmp_path / "model.gguf", 1 << 30, b"GGUF" + struct.pack("<IQQ", 3, 0, 65_537))
    assert "the limit is 65536" in refusal("inspect", path)


def test_a_tokenizer(refusal, model):
    whole = read_json(model / "tokenizer.json")
    steps = {"type": "Sequence", "normalizers": [{"type": "NFC"}] * 17}
    far = whole["model"] | {"vocab": whole["model"]["vocab"] | {"far": 1 << 21}}
    for change, limit in [({"normalizer": steps}, "16"), ({"model": far}, "2097151")]:
        write_json(model / "tokenizer.json", whole | change)
        assert limit in refusal("tokenize", model).partition("tokenizer.json")[2]


def test_standard_input_that_never_ends(refusal, scripted):
    with Path("/dev/zero").open() as zeros:
        assert "larger than 16 MiB" in refusal("run", scripted, *ENGINE, stdin=zeros)
        assert "than 256 MiB" in refusal("tokenize", scripted, stdin=zeros, memory=768 * MIB)


@pytest.mark.parametrize(
    ("flag", "most"),
    [
        ("threads", 1024),
        ("max-num-seqs", 4096),
        ("max-num-batched-tokens", 65536),
        ("block-size", 1024),
    ],
)
def test_an_engine_flag(refusal, scripted, flag, most):
    assert str(most) in refusal("run", scripted, "a", "--device=cpu", f"--{flag}={most + 1}")


@pytest.mark.parametrize(
    ("flags", "limit"),
    [
        (["--repeats=101"], "to 100"),
        (["--prompt=a"] * 17, " 16"),
        (["--lengths=65536,1"], " 65536"),
    ],
)
def test_a_probe(refusal, scripted, flags, limit):
    assert limit in refusal("probe", scripted, *flags)


@pytest.mark.parametrize(
    ("start", "size", "limit"),
    [
        (b"{", 32 * MIB + 1, "larger than 32 MiB"),
        (b'{"format": "keel-anchor"', 1024 * MIB + 1, "larger than 1 GiB"),
        (b"PK\3\4", 2048 * MIB, "larger than 2047 MiB"),
    ],
)
def test_the_size_of_evidence(refusal, tmp_path, start, size, limit):
    path = pad(tmp_path / "large", size, start)
    assert limit in refusal("diff", path, path)


def test_the_cases_and_tokens_of_an_anchor(refusal, tmp_path):
    path = tmp_path / "tokens.npy"
    for shape, limit in [((10_001, 1), "10000 cases"), ((4, 4 * MIB), "8388608 ids")]:
        np.save(path, np.ones(shape, np.int8))
        assert limit in refusal("gate", "check", SAMPLES / "model", path)
