"""Times Keel and llama.cpp in turn on the CPU, and prints their medians and the ratios.

    python bench/cpu_against_llama_cpp.py LLAMA_BATCHED_BENCH MODEL_FOLDER MODEL.gguf

The two model files must have the same shape and weight type; bench/random_model.py writes the
folder. Single runs stray widely, so the engines alternate, and the machine should be idle.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
from pathlib import Path

Rates = dict[str, float]  # tokens a second, by the name of the figure


def output_of(command: list[object]) -> str:
    words = [str(word) for word in command]
    try:
        return subprocess.run(words, capture_output=True, text=True, check=True).stdout
    except OSError as error:
        sys.exit(f"cannot run {words[0]}: {error.strerror}")
    except subprocess.CalledProcessError as error:
        sys.exit(f"{' '.join(words)} failed:\n{error.stderr[-2000:]}")


def named_rates(requests: int, prefill: float, decode: float) -> Rates:
    load = f"{requests} request{'s' * (requests > 1)}"
    return {f"Prefill, {load}": prefill, f"Decode, {load}": decode}


def time_keel(settings: argparse.Namespace) -> Rates:
    output = output_of([
        settings.keel, "bench", settings.folder, "--json", "--repeats", 1, "--device", "cpu",
        "--cpu-isa", settings.cpu_isa, "--threads", settings.threads,
        "--input-len", settings.input_len, "--output-len", settings.output_len,
        "--concurrency", ",".join(map(str, settings.concurrency)),
    ])  # fmt: skip
    rates: Rates = {}
    for row in json.loads(output)["results"]:
        rates |= named_rates(
            row["concurrency"], row["prefill_tokens_per_second"], row["decode_tokens_per_second"]
        )
    return rates


def time_llama_cpp(settings: argparse.Namespace) -> Rates:
    context = max(2048, max(settings.concurrency) * (settings.input_len + settings.output_len))
    output = output_of([
        settings.llama_batched_bench, "-m", settings.gguf, "--output-format", "jsonl",
        "-ngl", 0, "-t", settings.threads, "-fa", settings.flash_attention, "-c", context,
        "-npp", settings.input_len, "-ntg", settings.output_len,
        "-npl", ",".join(map(str, settings.concurrency)),
    ])  # fmt: skip
    rates: Rates = {}
    for line in output.splitlines():
        if line.startswith("{"):
            row = json.loads(line)
            rates |= named_rates(row["pl"], row["speed_pp"], row["speed_tg"])
    if len(rates) != 2 * len(set(settings.concurrency)):
        sys.exit(f"llama.cpp did not report every concurrency:\n{output}")
    return rates


def print_table(keel_runs: list[Rates], llama_runs: list[Rates]) -> None:
    print("| Tokens a second: median (range) | Keel | llama.cpp | Ratio |\n|---|---|---|---|")
    for name in keel_runs[0]:
        samples = [[run[name] for run in runs] for runs in (keel_runs, llama_runs)]
        cells = [f"{statistics.median(s):.1f} ({min(s):.1f} to {max(s):.1f})" for s in samples]
        ratio = statistics.median(samples[0]) / statistics.median(samples[1])
        print(f"| {name} | {cells[0]} | {cells[1]} | {ratio:.2f} |")


def positive(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("llama_batched_bench", help="llama.cpp's program of that name")
    parser.add_argument("folder", type=Path, help="the model for Keel")
    parser.add_argument("gguf", type=Path, help="the model for llama.cpp")
    parser.add_argument("--keel", default=Path(__file__).parent.parent / "build/keel")
    parser.add_argument("--cpu-isa", default="auto", help="for Keel; build llama.cpp to match")
    parser.add_argument("--flash-attention", choices=["on", "off"], default="off", help="llama.cpp")
    parser.add_argument("--threads", type=positive, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--input-len", type=positive, default=256)
    parser.add_argument("--output-len", type=positive, default=32)
    parser.add_argument("--concurrency", type=positive, nargs="+", default=[1, 4])
    parser.add_argument("--runs", type=positive, default=3)
    settings = parser.parse_args()
    if settings.output_len < 2:
        parser.error("--output-len must be at least 2, since prefill gives the first token")
    return settings


def main() -> None:
    settings = parse_arguments()
    keel_runs, llama_runs = [], []
    for run in range(settings.runs):
        print(f"run {run + 1} of {settings.runs}", file=sys.stderr)
        keel_runs.append(time_keel(settings))
        llama_runs.append(time_llama_cpp(settings))
    print(
        f"{settings.threads} threads, {settings.input_len} tokens in and {settings.output_len} out,"
        f" {settings.runs} runs\n"
    )
    print_table(keel_runs, llama_runs)


if __name__ == "__main__":
    main()
