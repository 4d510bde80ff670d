"""Whole chats against transformers' apply_chat_template."""

import contextlib
import copy
import json
import os
import random
from pathlib import Path

import libkeel
import pytest
from libkeel_chat import TEMPLATES, ChatTemplate
from transformers import PreTrainedTokenizerFast

PHRASES = [
    "Hi",
    " padded \n",
    "é 🦊 日本",
    "a \"b\" \\ <c> & 'd'",
    "{{ x }}",
    "one\n\ntwo",
    "4",
    "",
]
SCHEMA = {
    "type": "object",
    "properties": {
        "path": {"type": "string", "description": "Where <it> is", "enum": ["a", "é"]},
        "lines": {"type": "array", "description": "Which", "items": {"type": "integer"}},
        "scale": {"type": "number", "description": "How much", "default": 1.0},
        "how": {"type": "object", "description": "", "properties": {"fast": {"type": "boolean"}}},
    },
    "required": ["path"],
}
TOOLS = [
    {
        "type": "function",
        "function": {"name": name, "description": "Does it.", "parameters": SCHEMA},
    }
    for name in ["read", "write"]
]
ARGUMENTS = [
    {},
    {"path": 'a\n"é"'},
    {"lines": [1, 2], "scale": 2.0, "how": {"fast": True, "x": None}},
]


def assistant_turn(rng):
    turn = {"role": "assistant", "content": rng.choice(PHRASES)}
    style = rng.choice([None, None, "inline", "reasoning_content", "reasoning"])
    if style == "inline":
        turn["content"] = "<think>\nhm\n</think>\n\n" + turn["content"]
    elif style:
        turn[style] = rng.choice(PHRASES)
    return turn


def tool_round(rng):
    calls = [
        {
            "id": f"call{rng.randrange(10**5):05}",
            "type": "function",
            "function": {"name": rng.choice(["read", "write"]), "arguments": rng.choice(ARGUMENTS)},
        }
        for _ in range(rng.choice([1, 1, 2]))
    ]
    results = [
        {"role": "tool", "tool_call_id": c["id"], "content": rng.choice(PHRASES)} for c in calls
    ]
    return [assistant_turn(rng) | {"tool_calls": calls}, *results]


def random_chat(rng):
    """Messages in the form that transformers takes, and options for rendering them."""
    tools = rng.choice([None, TOOLS[:1], TOOLS])
    messages = [{"role": "system", "content": rng.choice(PHRASES)}] * rng.randrange(2)
    for _ in range(rng.randint(1, 3)):
        messages.append({"role": "user", "content": rng.choice(PHRASES)})
        while tools and rng.random() < 0.4:
            messages += tool_round(rng)
        messages.append(assistant_turn(rng))
    flag = rng.choice([None, None, "omit_generation_prompt", "continue_final_message"])
    options = {
        "tools": tools,
        "arguments": rng.choice([{}, {"enable_thinking": rng.random() < 0.5}]),
    }
    return (messages, options | {flag: True}) if flag else (messages[:-1], options)


def as_clients_send(messages):
    messages = copy.deepcopy(messages)
    for message in messages:
        for call in message.get("tool_calls", []):
            call["function"]["arguments"] = json.dumps(call["function"]["arguments"])
            message["content"] = message["content"] or None
    return messages


def compare_chats(workbench, source, count):
    """Requires the same text, or a refusal from both. Gives the number of chats that rendered."""
    if "strftime_now(" in source:  # a run may cross midnight
        source = "{% macro strftime_now(format) %}a day{% endmacro %}" + source
    template = workbench.compile(source)
    rng = random.Random(4)
    rendered = 0
    for _ in range(count):
        messages, options = random_chat(rng)
        expected = actual = None
        with contextlib.suppress(Exception):
            expected = workbench.expect(source, messages, **options)
        with contextlib.suppress(libkeel.KeelError):
            actual = template.render(as_clients_send(messages), **options)
        assert actual == expected, (messages, options)
        rendered += expected is not None
    return rendered


@pytest.mark.parametrize("name", ["turns", "dated", "strict"])
def test_our_templates(workbench, name):
    assert compare_chats(workbench, (TEMPLATES / f"{name}.jinja").read_text(), 200) > 120


def collected_templates():
    folder = os.environ.get("KEEL_CHAT_TEMPLATES")
    return sorted(Path(folder).glob("*.jinja")) if folder else []


@pytest.mark.parametrize("path", collected_templates(), ids=lambda path: path.stem)
def test_collected_templates(workbench, path):
    """Runs only if KEEL_CHAT_TEMPLATES names a folder of models' templates."""
    if not compare_chats(workbench, path.read_text(), 200):
        pytest.skip("both sides refuse every chat")


def test_smollm2_gives_the_same_tokens(build, smollm2):
    template = ChatTemplate(libkeel.Tokenizer(build, smollm2), smollm2)
    # AutoTokenizer would rebuild this tokenizer without the step in its file that splits digits.
    oracle = PreTrainedTokenizerFast.from_pretrained(smollm2)
    rng = random.Random(5)
    for _ in range(50):
        messages, _ = random_chat(rng)
        expected = oracle.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
        assert template.encode(as_clients_send(messages)) == expected
