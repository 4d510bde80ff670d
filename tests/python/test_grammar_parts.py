"""Grammars that are put together: thinking, markers and tool calls."""

import json
import random
import re
from pathlib import Path

import pytest
from libkeel import KeelError
from libkeel_grammar import PARTS, Grammar, Matcher

THOUGHT = {"free": {"until": "</think>"}}
TAGS = ["<parameter=", ">\n", "\n</parameter>\n"]
EDIT = {
    "type": "object",
    "properties": {
        "old": {"type": "string"},
        "zip": {"type": "string", "pattern": r"^\d{5}$"},
        "tags": {"anyOf": [{"$ref": "#/$defs/Tags"}, {"type": "null"}]},
    },
    "required": ["old"],
    "$defs": {"Tags": {"type": "array", "items": {"type": "integer"}}},
}


def parameters(**values):
    return "".join(f"<parameter={key}>\n{text}\n</parameter>\n" for key, text in values.items())


def test_the_documented_example(small_vocabulary):
    page = (Path(__file__).parents[2] / "docs/structured-output.md").read_text()
    matcher = small_vocabulary.matcher(
        PARTS, json.loads(re.findall("(?s)```json(.*?)```", page)[0])
    )
    call = f"<tool_call>\n<function=add>\n{parameters(terms='[9, 4]')}</function>\n</tool_call>"
    for answer in ['{"sum": 13}', call, f"{call}\n{call}"]:
        assert matcher.matches('Is it {"sum": "13"}? <tool_call></think>\n\n' + answer)
        assert not matcher.matches(answer)
    for answer in ["", "13", '{"sum": "13"}', call.replace("4", "four"), call + '{"sum": 13}']:
        assert not matcher.matches("</think>\n\n" + answer)


def test_combinators(small_vocabulary):
    digits = {"repeat": {"regex": r"\d"}, "min": 2, "max": 3, "separator": ","}
    part = {"sequence": [{"optional": "-"}, {"any_of": [digits, {"choice": ["no"]}]}, ""]}
    matcher = small_vocabulary.matcher(PARTS, part)
    good, bad = ["1,2", "-1,2,3", "no", "-no"], ["", "1", "1,2,", "1,2,3,4", "--no", "12"]
    assert [text for text in good + bad if matcher.matches(text)] == good


def test_a_token_is_that_token_and_text_is_any_spelling(small_vocabulary):
    def follows(part, *pieces):
        tokens = [small_vocabulary.ids[piece] for piece in [*pieces, b"<|end|>"]]
        return small_vocabulary.matcher(PARTS, part).follow(tokens)

    assert follows({"token": "<tool_call>"}, b"<tool_call>")
    assert not follows({"token": "<tool_call>"}, b"<tool", b"_call>")
    assert follows("<tool_call>", b"<tool_call>")
    assert follows("<tool_call>", b"<tool", b"_call>")
    assert follows({"token": "<|python_tag|>"}, b"<|python_tag|>")
    assert not follows("<|python_tag|>", b"<|python_tag|>")
    assert follows({"token": "ab1"}, b"ab", b"1")


def test_a_marker_is_found_however_it_is_split(small_vocabulary):
    matcher = small_vocabulary.matcher(PARTS, {"sequence": [THOUGHT, {"json": {"type": "object"}}]})
    rng = random.Random(0)
    for _ in range(40):
        assert matcher.follow(small_vocabulary.split("a</</thin<</think>{}", rng))
        assert matcher.is_finished()
        assert not matcher.follow(small_vocabulary.split("a</think>a", rng))


def test_thinking_is_free_but_cannot_end_the_reply(small_vocabulary):
    grammar = Grammar(small_vocabulary, PARTS, {"sequence": [THOUGHT, "a"]})
    wider = len(small_vocabulary) + 70
    matcher = Matcher(grammar, [small_vocabulary.end], wider)
    assert (~matcher.mask()).nonzero()[0].tolist() == [small_vocabulary.end]
    assert matcher.follow([wider - 1, 0xFF, small_vocabulary.ids[b"<|python_tag|>"]])
    assert not matcher.accept(wider)


@pytest.mark.parametrize("budget", [0, 1, 16])
def test_a_budget_forces_the_closing_token(small_vocabulary, budget):
    ids = small_vocabulary.ids
    thought = {"free": {"until": "</think>", "max_tokens": budget}}
    matcher = small_vocabulary.matcher(PARTS, {"sequence": [{"token": "<think>"}, thought, "a"]})
    tokens = [ids[b"<think>"], *([ids[b"abc"], ids[b"<|python_tag|>"]] * budget)[:budget]]
    assert matcher.follow(tokens)
    assert matcher.mask().nonzero()[0].tolist() == [ids[b"</think>"]]
    assert matcher.follow([*tokens, ids[b"</think>"], ids[b"a"]])
    assert matcher.matches("<think></think>a")


def test_a_trigger_starts_a_call_and_free_text_needs_no_mask(small_vocabulary):
    arguments = {"json": EDIT, "closed": True}
    call = {"sequence": ['{"name": "edit", "arguments": ', arguments, "}\n</tool_call>"]}
    trigger = {"marker": "<tool_call>\n", "then": call, "resume": True}
    matcher = small_vocabulary.matcher(PARTS, {"free": {"triggers": [trigger]}})
    assert matcher.raw_mask() is None
    text = '<tool_call>\n{"name": "edit", "arguments": {"old": "</tool_call>"}}\n</tool_call>'
    assert matcher.matches(f"First.\n{text}\n{text} Done.")
    assert matcher.matches("The <tool_call> tag opens a call.")
    assert not matcher.matches(text[:-1])
    assert not matcher.matches(text + text.replace("old", "new"))


def test_a_control_token_as_a_trigger(small_vocabulary):
    call = {"sequence": ['{"name": "edit", "parameters": ', {"json": EDIT}, "}"]}
    part = {"free": {"triggers": [{"marker": "<|python_tag|>", "then": call}]}}
    matcher = small_vocabulary.matcher(PARTS, part)
    assert matcher.matches('<|python_tag|>{"name": "edit", "parameters": {"old": ""}}')
    assert matcher.is_finished()
    assert not matcher.matches("<|python_tag|>print(1)")


def test_forbidden_markers(small_vocabulary):
    part = {"free": {"forbid": ["<tool_call>", "<|python_tag|>", "aab"]}}
    matcher = small_vocabulary.matcher(PARTS, part)
    assert matcher.matches("<tool_call ab aa")
    rng = random.Random(0)
    for text in ["<<tool_call>", "aaabc"] * 10:
        assert not matcher.follow(small_vocabulary.split(text, rng))
    assert not matcher.matches("<|python_tag|>")


def test_parameters_in_tags(small_vocabulary):
    matcher = small_vocabulary.matcher(PARTS, {"json": EDIT, "tags": TAGS, "closed": True})
    assert matcher.matches(parameters(old='  x = "1"\n', zip="00123", tags="[1,2]"))
    assert matcher.matches(parameters(old="a </parameter> b", tags="null"))
    assert matcher.matches(parameters(old=""))
    wrong = [{}, {"old": "", "zip": '"00123"'}, {"old": "", "tags": "[a]"}, {"old": "", "new": ""}]
    wrong += [{"old": "a\n</parameter>\nb"}, {"old": "a\n</parameter>"}, {"tags": "[]", "old": ""}]
    assert not [values for values in wrong if matcher.matches(parameters(**values))]


def test_any_order(small_vocabulary):
    part = {"json": EDIT, "closed": True, "any_order": True}
    in_tags = small_vocabulary.matcher(PARTS, part | {"tags": TAGS})
    assert in_tags.matches(parameters(tags="[]", zip="12345", old="a"))
    assert not in_tags.matches(parameters(tags="[]"))
    assert not in_tags.matches(parameters(old="a") * 2)
    in_json = small_vocabulary.matcher(PARTS, part | {"compact": True})
    assert in_json.matches('{"zip":"12345","old":""}')
    assert not in_json.matches('{"zip":"12345", "old":""}')
    assert not in_json.follow(b'{"zip":"12345","tags":[],"old":"",')


@pytest.mark.parametrize(
    ("part", "message"),
    [
        ({"sequence": ["a", 1]}, "#/sequence/1: a part is"),
        ({"optional": {"regex": "a", "flags": "i"}}, "#/optional: .*flags"),
        ({"any_of": []}, "#: expected an array that is not empty"),
        ({"repeat": {"optional": "a"}}, "#: a repeated part must not match the empty text"),
        ({"repeat": "a", "min": 2, "max": 1}, "#: min is above max"),
        ({"free": {"max_tokens": 5}}, "#: max_tokens needs until"),
        ({"free": {"until": "</think>", "forbid": ["think"]}}, '#: the marker "</think>" holds'),
        ({"free": {"forbid": [""]}}, "#: a marker is empty"),
        ({"optional": {"json": {"items": {"if": {}}}}}, "#/optional/json/items/if: cannot"),
        ({"json": {"items": {"if": {}}}, "name": "tools[0]"}, r"tools\[0\]/items/if: cannot"),
        ({"json": {"type": "string"}, "object": True}, "#/json: no value satisfies"),
    ],
)
def test_a_wrong_description_is_refused_with_its_path(small_vocabulary, part, message):
    with pytest.raises(KeelError, match="^" + message):
        Grammar(small_vocabulary, PARTS, part)
