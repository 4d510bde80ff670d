"""A stream that is cut after any token, and resumed on another server, ends as it would have."""

import json

import jsonschema
import pytest
from agent_models import FORMATS, READ, AgentModel, chat_tools
from program import ID, batch, user
from serving import serve
from streams import joined, merge, resumption
from traffic import PENALTIES, SCHEMA

STREAM = {"stream": True, "return_token_ids": True, "stream_options": {"include_usage": True}}
GREEDY = {"temperature": 0, "max_tokens": 9}
RANDOM = {"prompt": "hello", "temperature": 4, "max_tokens": 24, "ignore_eos": True}


@pytest.fixture(scope="module")
def first(build, attentive):
    with serve(build, attentive, "--max-model-len=512") as server:
        yield server


@pytest.fixture(scope="module")
def second(build, attentive):
    flags = ["--max-model-len=512", "--block-size=16", "--max-num-batched-tokens=7"]
    with serve(build, attentive, *flags) as server:
        yield server


def is_end_of(part, whole):
    if isinstance(part, dict):
        return all(is_end_of(value, whole[name]) for name, value in part.items())
    if isinstance(part, list | str):
        return part == whole[len(whole) - len(part) :]
    return part == whole


def check_every_cut(first, second, request, index=0):
    """Gives the choice, and for each number of tokens received what the stream then goes on with.

    A server this fast puts many tokens in a chunk, so the cuts are made up from the token ids."""
    whole = first.complete(request | STREAM).chunks()
    choice, rests = joined(whole)[index], []
    resumed = resumption(request | STREAM, whole, index)
    ids = resumed["resume_token_ids"]
    answer = first.complete(request | {"seed": resumed["seed"]}).json()["choices"][index]
    for count in range(len(ids) + 1):
        cut = {"seed": resumed["seed"], "choice_index": index, "resume_token_ids": ids[:count]}
        assert second.complete(request | cut).json()["choices"] == [answer]
        chunks = second.complete(request | STREAM | cut).chunks()
        assert chunks[-1]["usage"]["completion_tokens"] == len(ids)
        ((rest_index, rest),) = joined(chunks).items()
        assert (rest_index, rest["token_ids"]) == (index, ids[count:])
        for name in ["finish_reason", "stop_reason", "logits_hash"]:
            assert rest.get(name) == choice.get(name)
        if "logprobs" in choice:
            assert is_end_of(rest["logprobs"], choice["logprobs"])
            assert not count or {*map(len, rest["logprobs"].values())} == {len(ids) - count}
        assert is_end_of(rest.get("text", ""), choice.get("text", ""))
        rests.append(rest)
    for end in range(len(whole)):
        received = joined(whole[:end]).get(index, {})
        if "finish_reason" not in received:
            merge(received, rests[len(received.get("token_ids", []))])
            assert received == choice
    return choice, rests


@pytest.mark.parametrize(
    "fields",
    [
        PENALTIES,
        {"logprobs": 2, "top_k": 5, "logit_bias": {str(ID["q"]): 9}},
        {"logprobs": 1, "echo": True, "return_logits_hash": True},
        {"return_logits_hash": True},
        {"max_tokens": 600, "prompt": [ID["q"]] * 500},
    ],
    ids=["penalties", "logprobs", "echo", "hash", "context"],
)
def test_a_sampled_completion(first, second, fields):
    choice, _ = check_every_cut(first, second, RANDOM | fields)
    assert choice["finish_reason"] == "length"


def test_one_of_several_choices_of_several_prompts(first, second):
    request = RANDOM | {"prompt": ["one", "two"], "n": 3}
    assert check_every_cut(first, second, request, 5) != check_every_cut(first, second, request, 4)


@pytest.mark.parametrize(
    ("fields", "texts"),
    [
        ({"prompt": "b", "stop": "END"}, ["Go ", "", "", ""]),
        ({"prompt": "b", "stop": "ENDS"}, ["Go END", "END", "END", "END", "END"]),
        ({"prompt": "b", "stop": "ENDS", "max_tokens": 2}, ["Go EN", "EN", "EN"]),
        ({"prompt": "b", "stop_token_ids": [ID["D"]]}, ["Go EN", "N", "", ""]),
        ({"prompt": "c"}, ["🦊", "🦊", "🦊", "🦊", "", ""]),
        ({"prompt": "c", "max_tokens": 1}, ["\ufffd", "\ufffd"]),
    ],
)
def test_text_that_was_held_back_at_the_cut(first, second, fields, texts):
    _, rests = check_every_cut(first, second, GREEDY | {"logprobs": 0} | fields)
    assert [rest["text"] for rest in rests] == texts


@pytest.mark.parametrize("ignore_eos", [False, True])
def test_a_schema(first, second, ignore_eos):
    request = {"messages": user("hi"), "temperature": 4, "seed": 7, "guided_json": SCHEMA}
    choice, rests = check_every_cut(first, second, request | PENALTIES | {"ignore_eos": ignore_eos})
    jsonschema.validate(json.loads(choice["delta"]["content"]), SCHEMA)
    assert not any("role" in rest["delta"] for rest in rests[1:])


@pytest.mark.parametrize("kind", FORMATS)
def test_reasoning_and_tool_calls(build, tmp_path, kind):
    model = AgentModel(tmp_path, kind)
    request = {"messages": user("Read."), "tools": chat_tools(READ), **model.says("reads")}
    with serve(build, model.folder, "--max-model-len=1024") as server:
        choice, rests = check_every_cut(server, server, request | {"logprobs": True})
    calls = choice["delta"]["tool_calls"]
    assert [json.loads(call["function"]["arguments"])["path"] for call in calls.values()] == [
        "a.txt",
        "b.txt",
    ]
    seen = set()
    for rest in rests:
        for call in rest["delta"].pop("tool_calls", {}).values():
            assert is_end_of(call, calls[call["index"]])
            seen.add((call["index"], "id" in call))
        assert is_end_of(rest["delta"], choice["delta"])
    assert {(0, True), (0, False), (1, True), (1, False)} == seen


def test_batch_gives_the_whole_choice(build, attentive):
    request = RANDOM | STREAM | {"seed": 1, "logprobs": 1}
    (whole,) = batch(build, attentive, [request])
    cut = {"resume_token_ids": whole["choices"][0]["token_ids"][:9]}
    assert batch(build, attentive, [request | cut])[0]["choices"] == whole["choices"]


@pytest.mark.parametrize(
    ("fields", "param", "words"),
    [
        ({"temperature": 1}, "seed", "first chunk"),
        ({"n": 2}, "choice_index", "index of their choice"),
        ({"n": 2, "choice_index": 2}, "choice_index", "below 2"),
        ({"max_tokens": 1}, "resume_token_ids", "2 tokens, but the choice ends after 1"),
        ({"max_tokens": 0}, "resume_token_ids", "ends after 0"),
        ({"stop": "o"}, "resume_token_ids", "ends after 1"),
        ({"resume_token_ids": [ID["</s>"], 9]}, "resume_token_ids", "ends after 1"),
        ({"resume_token_ids": [99999]}, "resume_token_ids", "token 99999"),
        ({"resume_token_ids": [9] * 513}, "resume_token_ids", "at most 512"),
        ({"resume_token_ids": "ok"}, "resume_token_ids", "a list of token ids"),
        ({"guided_regex": "ok!"}, "resume_token_ids", "[1]: the grammar does not allow"),
        ({"guided_regex": "ok", "resume_token_ids": [ID["</s>"]]}, "resume_token_ids", "[0]"),
    ],
)
def test_what_cannot_be_resumed(first, fields, param, words):
    request = {"prompt": "a", "temperature": 0, "resume_token_ids": [ID["ok"]] * 2}
    error = first.complete(request | fields).error(400)
    assert error.param == param
    assert words in error.message


def test_the_other_apis_have_no_token_ids_to_resume_from(first):
    request = {"input": "hi", "resume_token_ids": [9]}
    assert first.request("POST", "/v1/responses", request).error(400).param == "resume_token_ids"
