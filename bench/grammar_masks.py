"""Times Keel's token masks against llguidance's, on one thread.

usage: grammar_masks.py [TOKENIZER_FOLDER]

The default is Qwen's vocabulary. Each engine compiles each grammar afresh and follows the same
valid reply, so no mask is known from an earlier reply. A token's time is the thread's CPU time for
making its mask and accepting it, with the calls from Python.
"""

import ctypes
import json
import os
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import llguidance
import numpy as np

ROOT = Path(__file__).parents[1]
BUILD = Path(os.environ.get("KEEL_BUILD", ROOT / "build")).resolve()
sys.path[:0] = [str(ROOT / "tests/python"), str(BUILD / "python")]
import libkeel  # noqa: E402
import libkeel_grammar  # noqa: E402
import vocabularies  # noqa: E402

ROUNDS = 5
PROSE = (
    "The harbour pilot boarded at dawn, checked the draught against the tide table, and said "
    '"slow ahead" while gulls circled the café on the quay.'
)
Step = Callable[[int], bool]


def record(**properties: Any) -> dict[str, Any]:
    names = list(properties)
    closed = {"required": names, "additionalProperties": False}
    return {"type": "object", "properties": properties, **closed}


def text(**limits: Any) -> dict[str, Any]:
    return {"type": "string", **limits}


ORDER = record(
    id=text(format="uuid"),
    placed=text(format="date-time"),
    status={"enum": ["open", "paid", "shipped"]},
    items={
        "type": "array",
        "maxItems": 20,
        "items": record(
            code=text(pattern=r"^[A-Z]{3}-\d{4}$"),
            name=text(maxLength=60),
            count={"type": "integer", "minimum": 1, "maximum": 500},
            price={"type": "number", "minimum": 0},
        ),
    },
)
AN_ORDER = {
    "id": "123e4567-e89b-12d3-a456-426614174000",
    "placed": "2025-03-14T09:26:53Z",
    "status": "paid",
    "items": [
        {"code": f"KEL-{1017 * i}", "name": PROSE[9 * i :][:40], "count": 7 * i, "price": 12.5 * i}
        for i in range(1, 5)
    ],
}
TREE = record(label=text(), children={"type": "array", "items": {"$ref": "#"}})


def tree(depth: int) -> dict[str, Any]:
    return {"label": f"level {depth}", "children": [tree(depth - 1)] * 2 if depth else []}


# A string is a pattern, and anything else a schema.
CASES: dict[str, tuple[Any, Any]] = {
    "any object": ({"type": "object"}, AN_ORDER),
    "reason, answer": (record(why=text(), answer={"type": "integer"}), {"why": PROSE, "answer": 4}),
    "maxLength 150": (record(summary=text(maxLength=150)), {"summary": PROSE}),
    "formats, ranges": (ORDER, AN_ORDER),
    "recursive tree": (TREE, tree(3)),
    "regex of words": (r"[A-Za-z ,]{1,200}\.", PROSE.partition(", and")[0] + "."),
}


def start_keel(tokenizer: libkeel.Tokenizer, source: Any) -> Step:
    kind = libkeel_grammar.REGEX if isinstance(source, str) else libkeel_grammar.JSON_SCHEMA
    matcher = libkeel_grammar.Matcher(libkeel_grammar.Grammar(tokenizer, kind, source))
    library, mask = tokenizer.library, ctypes.byref(ctypes.c_void_p())
    get_mask, accept = library.keel_matcher_get_mask, library.keel_matcher_accept
    return lambda token: (
        not (get_mask(matcher.handle, mask, None) or accept(matcher.handle, token, None))
    )


def start_peer(tokenizer: llguidance.LLTokenizer, source: Any) -> Step:
    kind = llguidance.LLMatcher
    describe = kind.grammar_from_regex if isinstance(source, str) else kind.grammar_from_json_schema
    matcher = kind(tokenizer, describe(source))
    mask = (ctypes.c_uint32 * ((tokenizer.vocab_size + 31) // 32))()

    def step(token: int) -> bool:
        matcher.unsafe_compute_mask_ptr(ctypes.addressof(mask), ctypes.sizeof(mask))
        return bool(matcher.consume_token(token))

    return step


def measure(
    start: Callable[[Any, Any], Step], tokenizer: Any, source: Any, reply: list[int]
) -> str:
    compiles, masks = [], []
    for _ in range(ROUNDS):
        before = time.thread_time_ns()
        step = start(tokenizer, source)
        compiles.append((time.thread_time_ns() - before) / 1000)
        for token in reply:
            before = time.thread_time_ns()
            accepted = step(token)
            masks.append((time.thread_time_ns() - before) / 1000)
            if not accepted:
                sys.exit(f"{start.__name__} refused token {token}")
    figures = [statistics.median(masks), statistics.mean(masks), np.percentile(masks, 99)]
    return "".join(f"{figure:9.0f}" for figure in [*figures, statistics.median(compiles)])


def main() -> None:
    given = sys.argv[1:]
    folder = Path(given[0]) if given else vocabularies.folder("qwen", BUILD / "vocabularies")
    ours = libkeel.Tokenizer(BUILD, folder)
    end = ours.special_token("eos_token")
    theirs = llguidance.LLTokenizer(str(folder / "tokenizer.json"), eos_token=end)
    before = time.thread_time()
    start_keel(ours, "")
    print(f"{len(ours)} tokens, indexed in {1000 * (time.thread_time() - before):.0f} ms")
    print(f"{'microseconds':29}{'median':>9}{'mean':>9}{'99%':>9}{'compile':>9}")
    for name, (source, value) in CASES.items():
        reply = ours.encode(
            value if isinstance(source, str) else json.dumps(value, ensure_ascii=False)
        )
        print(f"{name:18}{'Keel':11}{measure(start_keel, ours, source, reply)}")
        print(f"{'':18}{'llguidance':11}{measure(start_peer, theirs, source, reply)}")


if __name__ == "__main__":
    main()
