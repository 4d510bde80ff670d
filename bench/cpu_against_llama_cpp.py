"""Times Keel and llama.cpp in turn on the CPU, and writes a table and a chart of the medians.

    python bench/cpu_against_llama_cpp.py LLAMA_FOLDER [--out FOLDER] [--only TEXT]

LLAMA_FOLDER holds llama-batched-bench, compiled for this CPU. Both engines read the same GGUF
files, which have real models' shapes and random weights, and take 4 GB of the temporary folder.
Single runs stray widely, so the engines alternate, and the machine should be idle.
"""

import argparse
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
import textwrap
import time
from dataclasses import dataclass, field, replace
from pathlib import Path

import cpu_chart
import random_gguf

PREFILL, DECODE = "Prefill", {1: "Decode, 1 request", 4: "Decode, 4 requests"}
FIGURES = [PREFILL, *DECODE.values()]
PEAK, BANDWIDTH = SHARES = "Keel's prefill, of peak", "Keel's decode, of bandwidth"
OUTPUT_LENGTH = 32

Run = dict[str, float]  # tokens a second or percent, by the name of the figure


@dataclass
class Case:
    name: str
    shape: str
    mix: str
    layers: int | None = None
    input_length: int = 256
    concurrency: str = "1,4"
    flash_attention: tuple[str, ...] = ("off",)  # llama.cpp's best figure among these counts
    keel: list[Run] = field(default_factory=list)
    llama: list[Run] = field(default_factory=list)
    seconds: float = 0  # that the last run of both took


def all_cases() -> list[Case]:
    return [
        Case("Qwen3-0.6B Q4_K_M", "qwen3-0.6b", "Q4_K_M"),
        Case("Qwen3-0.6B Q8_0", "qwen3-0.6b", "Q8_0"),
        Case("Qwen3-0.6B BF16", "qwen3-0.6b", "BF16"),
        Case("SmolLM2-135M Q8_0", "smollm2-135m", "Q8_0"),
        Case("Qwen3.5-0.8B Q4_K_M", "qwen3.5-0.8b", "Q4_K_M"),
        Case("4 of 64 experts, Q4_K_M", "small-experts", "Q4_K_M"),
        Case(
            "8,192 tokens, 2 layers of Qwen3-0.6B Q4_K_M", "qwen3-0.6b", "Q4_K_M", layers=2,
            input_length=8192 - OUTPUT_LENGTH, concurrency="1", flash_attention=("on", "off"),
        ),
    ]  # fmt: skip


def output_of(command: list[object]) -> str:
    words = [str(word) for word in command]
    try:
        return subprocess.run(words, capture_output=True, text=True, check=True).stdout
    except OSError as error:
        sys.exit(f"cannot run {words[0]}: {error.strerror}")
    except subprocess.CalledProcessError as error:
        sys.exit(f"{' '.join(words)} failed:\n{error.stderr[-2000:]}")


def time_keel(case: Case, model: Path, settings: argparse.Namespace) -> Run:
    output = output_of([
        settings.keel, "bench", model, "--json", "--repeats", 1, "--device", "cpu",
        "--cpu-isa", settings.cpu_isa, "--threads", settings.threads,
        "--input-len", case.input_length, "--output-len", OUTPUT_LENGTH,
        "--concurrency", case.concurrency,
    ])  # fmt: skip
    report = json.loads(output)
    settings.cpu_isa = report["device_name"]
    first = report["results"][0]
    return {
        PREFILL: first["prefill_tokens_per_second"],
        PEAK: first["prefill_percent_of_peak"],
        BANDWIDTH: first["decode_percent_of_bandwidth"],
    } | {DECODE[row["concurrency"]]: row["decode_tokens_per_second"] for row in report["results"]}


def time_llama_cpp(case: Case, model: Path, flash: str, settings: argparse.Namespace) -> Run:
    # It saves time to compute one prompt and copy it, which llama.cpp cannot do with a state.
    shared_prompt = [] if random_gguf.SHAPES[case.shape].delta_net else ["-pps"]
    output = output_of([
        settings.llama_bench, "-m", model, "--output-format", "jsonl", "-ngl", 0,
        "-t", settings.threads, "-fa", flash,
        "-c", max(2048, case.input_length + OUTPUT_LENGTH),
        "-npp", case.input_length, "-ntg", OUTPUT_LENGTH, "-npl", case.concurrency, *shared_prompt,
    ])  # fmt: skip
    rows = [json.loads(line) for line in output.splitlines() if line.startswith("{")]
    if ",".join(str(row["pl"]) for row in rows) != case.concurrency:
        sys.exit(f"llama.cpp did not report every concurrency:\n{output}")
    return {PREFILL: rows[0]["speed_pp"]} | {DECODE[row["pl"]]: row["speed_tg"] for row in rows}


def run_case(case: Case, model: Path, settings: argparse.Namespace) -> None:
    print(f"{case.name}, run {len(case.keel) + 1}", file=sys.stderr)
    if not model.exists():
        shape = random_gguf.SHAPES[case.shape]
        random_gguf.write(replace(shape, layers=case.layers or shape.layers), model, case.mix, 0)
        os.sync()  # or the disk would be written while the first engine is timed
    started = time.monotonic()
    case.keel.append(time_keel(case, model, settings))
    tries = [time_llama_cpp(case, model, flash, settings) for flash in case.flash_attention]
    case.llama.append({figure: max(run[figure] for run in tries) for figure in tries[0]})
    case.seconds = time.monotonic() - started


def run_cases(cases: list[Case], settings: argparse.Namespace) -> None:
    """Every case runs once, and again while there is time for it."""
    deadline = time.monotonic() + 60 * settings.minutes
    with tempfile.TemporaryDirectory() as folder:
        for _ in range(settings.runs):
            for index, case in enumerate(cases):
                if not case.keel or time.monotonic() + case.seconds < deadline:
                    run_case(case, Path(folder, f"{index}.gguf"), settings)


def median(runs: list[Run], figure: str) -> float:
    return statistics.median(run[figure] for run in runs)


def rates(case: Case) -> dict[str, tuple[float, float]]:
    """Keel's and llama.cpp's, for each figure that the case has."""
    return {name: (median(case.keel, name), median(case.llama, name)) for name in case.llama[0]}


def table(cases: list[Case]) -> str:
    rows = [["Shape", *FIGURES, *SHARES, "Runs"]]
    rows.append(["---"] * len(rows[0]))
    for case in cases:
        cells = {n: f"{a:.1f} / {b:.1f} = **{a / b:.2f}**" for n, (a, b) in rates(case).items()}
        speeds = [cells.get(figure, "") for figure in FIGURES]
        shares = [f"{median(case.keel, share):.0f}%" for share in SHARES]
        rows.append([case.name, *speeds, *shares, str(len(case.keel))])
    return "".join(f"| {' | '.join(row)} |\n" for row in rows)


def describe_machine(settings: argparse.Namespace) -> str:
    found = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    name = found[1] if found else os.uname().machine
    return f"{settings.threads} threads of {name}, {settings.cpu_isa}"


def page(cases: list[Case], settings: argparse.Namespace) -> str:
    peer = f"llama.cpp {settings.llama_version or ''}".strip()
    method = (
        f"Tokens a second, as Keel / llama.cpp = ratio, on {describe_machine(settings)}, against"
        f" {peer} compiled for that CPU. Each figure is the median of its runs. Requests have 256"
        f" tokens in, unless the row says more, and {OUTPUT_LENGTH} out. The two shares are for"
        " one request. [`make bench`](cpu.md#measuring-against-llamacpp) writes this page."
    )
    return (
        "# CPU speed\n\n![Keel's speed over llama.cpp's](cpu-speed.svg)\n\n"
        f"{textwrap.fill(method, 100, break_on_hyphens=False)}\n\n{table(cases)}"
    )


def positive(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("llama_folder", type=Path)
    parser.add_argument("--llama-version", help="for the page to name, such as b11434")
    parser.add_argument("--out", type=Path, help="where to write cpu-speed.md and cpu-speed.svg")
    parser.add_argument("--only", default="", help="only the cases whose names hold this")
    parser.add_argument("--keel", default=Path(__file__).parent.parent / "build/keel")
    parser.add_argument("--cpu-isa", default="auto", help="for Keel; build llama.cpp to match")
    parser.add_argument("--threads", type=positive, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--runs", type=positive, default=5, help="the most runs of a case")
    parser.add_argument("--minutes", type=positive, default=6, help="repeat nothing after this")
    settings = parser.parse_args()
    settings.llama_bench = settings.llama_folder.expanduser().absolute() / "llama-batched-bench"
    if not settings.llama_bench.is_file():
        parser.error(f"{settings.llama_bench} does not exist")
    if settings.cpu_isa == "scalar":
        parser.error("the scalar reference is too slow for these models")
    return settings


def main() -> None:
    settings = parse_arguments()
    cases = [case for case in all_cases() if settings.only in case.name]
    if not cases:
        sys.exit(f"no case has {settings.only!r} in its name")
    run_cases(cases, settings)
    print(table(cases), end="")
    if settings.out:
        settings.out.mkdir(parents=True, exist_ok=True)
        (settings.out / "cpu-speed.md").write_text(page(cases, settings))
        rows = {case.name: rates(case) for case in cases}
        chart = cpu_chart.draw(rows, FIGURES, describe_machine(settings))
        (settings.out / "cpu-speed.svg").write_text(chart)


if __name__ == "__main__":
    main()
