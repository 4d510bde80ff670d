"""Times Keel's tokenizer against the tokenizers library, on one thread.

usage: tokenizer_speed.py TEXT_FILE MODEL_FOLDER...

Each measurement runs in a fresh process and counts CPU time. Memory is the rise in peak resident
size while the tokenizer opens.
"""

import multiprocessing
import os
import random
import re
import sys
import time
from collections.abc import Callable
from pathlib import Path

import tokenizers

ROOT = Path(__file__).parents[1]
BUILD = Path(os.environ.get("KEEL_BUILD", ROOT / "build")).resolve()
sys.path[:0] = [str(ROOT / "tests/python"), str(BUILD / "python")]
import libkeel  # noqa: E402

SIZE = 1_000_000
Encode = Callable[[str], list[int]]


def open_keel(folder: Path) -> Encode:
    tokenizer = libkeel.Tokenizer(BUILD, folder)
    return lambda text: tokenizer.encode(text, add_special=True)


def open_peer(folder: Path) -> Encode:
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    return lambda text: tokenizer.encode_batch_fast([text])[0].ids


def peak_megabytes() -> float:
    return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


def measure(opener: Callable[[Path], Encode], folder: Path, text_file: Path) -> dict[str, float]:
    memory, start = peak_megabytes(), time.process_time()
    encode = opener(folder)
    figures = {"open, ms": 1000 * (time.process_time() - start)}
    figures["open, MB"] = peak_megabytes() - memory
    prose = text_file.read_text(encoding="utf-8")
    texts = {
        "text": (prose * (SIZE // len(prose) + 1))[:SIZE],
        "spaces": " " * SIZE,
        "one word": "".join(random.Random(0).choices("etaoinshr", k=SIZE)),
    }
    for name, text in texts.items():
        start = time.process_time()
        encode(text)
        figures[f"{name}, ms"] = 1000 * (time.process_time() - start)
    return figures


def main() -> None:
    if len(sys.argv) < 3:
        sys.exit(__doc__)
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    text_file, *folders = map(Path, sys.argv[1:])
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        for folder in folders:
            keel = pool.apply(measure, (open_keel, folder, text_file))
            peer = pool.apply(measure, (open_peer, folder, text_file))
            print(f"{folder}\n{'':16}{'Keel':>8}{'peer':>8}{'ratio':>8}")
            for name, ours in keel.items():
                print(f"{name:16}{ours:8.0f}{peer[name]:8.0f}{peer[name] / ours:8.1f}")


if __name__ == "__main__":
    main()
