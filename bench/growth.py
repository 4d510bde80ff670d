"""Runs each job at a usual size and at ten times that, and prints how its cost grows.

usage: growth.py [TEXT]

TEXT picks the jobs whose names hold it. The model is tiny, so that what Keel does around it shows.
Time is the process's CPU time, and memory its peak resident size, both less those of the same job
at its smallest.
"""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

ROOT = Path(__file__).parents[1]
sys.path.insert(0, str(ROOT / "tests/python"))
from gate_files import write_checkpoint, write_json, write_lines  # noqa: E402
from program import VOCABULARY, user, write_tokenizer  # noqa: E402

KEEL = Path(os.environ.get("KEEL_BUILD", ROOT / "build")).resolve() / "keel"
ENGINE = ["--device=cpu", "--threads=1", "--max-num-seqs=8", "--num-blocks=512"]
# A child's peak starts at its parent's size, so a parent far smaller than this script measures it.
MEASURE = """
import os, sys
if not os.fork(): os.dup2(2, 1); os.execv(sys.argv[1], sys.argv[1:])
_, status, used = os.wait4(-1, 0)
print(status, used.ru_utime + used.ru_stime, used.ru_maxrss / 1024)
"""

# A job writes its files, with any standard input as "input", and gives keel's arguments.
Job = Callable[[Path, int], list[Any]]


def keel(*arguments: Any) -> None:
    subprocess.run([KEEL, *map(str, arguments)], check=True, capture_output=True)


def model(folder: Path, layers: int = 1) -> Path:
    path: Path = write_checkpoint(
        folder / "model",
        vocab_size=VOCABULARY,
        num_hidden_layers=layers,
        max_position_embeddings=4096,
    )
    write_tokenizer(path)
    return path


def text_of(unit: str) -> Job:
    def job(folder: Path, size: int) -> list[Any]:
        (folder / "input").write_text(unit * (size // len(unit.encode()) + 1))
        return ["tokenize", model(folder)]

    return job


def added_tokens(folder: Path, size: int) -> list[Any]:
    path = model(folder)
    tokens = {str(VOCABULARY + i): {"content": f"<|{i}|>", "special": True} for i in range(size)}
    write_json(path / "tokenizer_config.json", {"added_tokens_decoder": tokens})
    (folder / "input").write_text("".join(f"<|{i}|> a" for i in range(size)))
    return ["tokenize", path]


def requests(folder: Path, size: int) -> list[Any]:
    lines = [{"prompt": f"request {i}", "max_tokens": 2} for i in range(size)]
    return ["batch", model(folder), write_lines(folder / "requests", lines), *ENGINE]


def request_of(body: Callable[[int], dict[str, Any]]) -> Job:
    """The template renders every message and keeps none, so that any chat fits the context."""

    def job(folder: Path, size: int) -> list[Any]:
        path = model(folder)
        (path / "chat_template.jinja").write_text(
            '{# tools <tool_call> "arguments" #}{% set all %}{% for m in messages %}'
            "{{ m|tojson }}{% endfor %}{% endset %}{{ all|length }}"
        )
        lines = [{"messages": user("a"), "max_tokens": 4, "seed": 1} | body(size)]
        return ["batch", path, write_lines(folder / "requests", lines), *ENGINE]

    return job


def record_of(count: int) -> dict[str, Any]:
    properties = {f"field_{i}": {"type": "integer"} for i in range(count)}
    return {"type": "object", "properties": properties, "required": list(properties)}


def tools(count: int) -> dict[str, Any]:
    functions = [{"name": f"tool_{i}", "parameters": record_of(8)} for i in range(count)]
    return {"tools": [{"type": "function", "function": each} for each in functions]}


def gate_record(folder: Path, size: int) -> list[Any]:
    return ["gate", "record", *requests(folder, size)[1:3], folder / "anchor", *ENGINE]


def gate_check(folder: Path, size: int) -> list[Any]:
    """An anchor has all that an oracle needs, so it stands in for one."""
    keel(*gate_record(folder, size))
    oracle = json.loads((folder / "anchor").read_text()) | {"format": "keel-oracle"}
    files = [folder / "anchor", "--oracle", write_json(folder / "oracle", oracle)]
    return ["gate", "check", folder / "model", *files, "--receipt", folder / "receipt", *ENGINE]


def trace(folder: Path, size: int) -> list[Any]:
    return ["trace", model(folder, size), "a b c", "-o", folder / "trace", *ENGINE]


def diff_of(job: Job, name: str) -> Job:
    def diff(folder: Path, size: int) -> list[Any]:
        keel(*job(folder, size))
        return ["diff", folder / name, folder / name]

    return diff


JOBS: list[tuple[str, int, Job]] = [
    ("`tokenize`: bytes of prose", 10**6, text_of("the keel is laid first. ")),
    ("`tokenize`: bytes of one word", 10**6, text_of("a")),
    ("`tokenize`: added tokens, each used", 10**4, added_tokens),
    ("`batch`: requests", 1000, requests),
    ("`batch`: messages of a chat", 5000, request_of(lambda n: {"messages": user("a") * n})),
    ("`batch`: tools", 50, request_of(tools)),
    ("`batch`: a schema's properties", 500, request_of(lambda n: {"guided_json": record_of(n)})),
    ("`gate record`: cases", 1000, gate_record),
    ("`gate check` with an oracle: cases", 1000, gate_check),
    ("`diff`: cases of anchors", 1000, diff_of(gate_record, "anchor")),
    ("`diff`: cases of receipts", 1000, diff_of(gate_check, "receipt")),
    ("`trace -o`: layers", 100, trace),
    ("`diff`: layers of traces", 100, diff_of(trace, "trace")),
]


def measure(job: Job, size: int) -> tuple[float, float]:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "input").touch()
        command = [sys.executable, "-S", "-c", MEASURE, *map(str, [KEEL, *job(folder, size)])]
        with (folder / "input").open() as stdin, (folder / "log").open("w") as log:
            result = subprocess.run(command, stdin=stdin, stdout=subprocess.PIPE, stderr=log)
        status, seconds, mebibytes = map(float, result.stdout.split())
        if status:
            sys.exit((folder / "log").read_text()[-2000:])
    return seconds, mebibytes


def main() -> None:
    print("| Job | Size | Seconds | At 10 times | MiB | At 10 times |\n|---|--:|--:|--:|--:|--:|")
    for name, size, job in JOBS:
        if "".join(sys.argv[1:]) not in name:
            continue
        least, usual, large = (measure(job, each) for each in (1, size, 10 * size))
        seconds = " | ".join(f"{max(each[0] - least[0], 0):.2f}" for each in (usual, large))
        memory = " | ".join(f"{max(each[1] - least[1], 0):.0f}" for each in (usual, large))
        print(f"| {name} | {size:,} | {seconds} | {memory} |", flush=True)


if __name__ == "__main__":
    main()
