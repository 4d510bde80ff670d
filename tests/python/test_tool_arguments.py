"""A strict tool's arguments follow its schema, whatever text the grammar let the model write."""

import json
import random
from decimal import Decimal
from typing import Annotated, Literal

import pytest
from agent_models import READ, STRING, AgentModel, call_text, chat_tools, function
from jsonschema import Draft202012Validator
from program import user
from pydantic import BaseModel, Field, create_model
from serving import serve
from test_grammar_property import Schemas, candidate


def scripted(build, tmp_path_factory, kind):
    """Yields a function that has the model say a text. It gives None if the grammar refuses."""
    with serve(build, AgentModel(tmp_path_factory.mktemp(kind), kind).folder) as server:

        def say(text, **fields):
            tokens = server.request("POST", "/tokenize", {"prompt": text + "</s>"}).json()["tokens"]
            fields |= {"resume_token_ids": tokens, "seed": 1, "enable_thinking": False}
            reply = server.complete({"messages": user("a"), **fields})
            return reply.json()["choices"][0]["message"] if reply.status == 200 else None

        yield say


@pytest.fixture(scope="module")
def xml(build, tmp_path_factory):
    yield from scripted(build, tmp_path_factory, "xml")


@pytest.fixture(scope="module")
def llama(build, tmp_path_factory):
    yield from scripted(build, tmp_path_factory, "llama")


def arguments_after(say, schema, text):
    message = say(text, tools=chat_tools({"name": "f", "parameters": schema, "strict": True}))
    return message and json.loads(message["tool_calls"][0]["function"]["arguments"])


def of_type(annotation):
    return create_model("Arguments", v=annotation).model_json_schema()


class Point(BaseModel):
    x: int


def kind_of(name, value):
    return {"properties": {"kind": {"const": name}, "v": value}, "required": ["kind", "v"]}


SMALL = Annotated[int, Field(ge=1, le=5)]
EITHER = {"type": ["integer", "string"]}
KINDS = {"anyOf": [kind_of("a", STRING), kind_of("b", {"type": "integer"})]}


@pytest.mark.parametrize(
    ("schema", "arguments"),
    [
        *[(of_type(int | str), {"v": v}) for v in [3, "3.10", "03", ""]],
        *[(of_type(str | list[str]), {"v": v}) for v in ["[1, 2]", []]],
        *[(of_type(SMALL | str), {"v": v}) for v in [5, "2024"]],
        *[(of_type(Literal["1", "2", 3]), {"v": v}) for v in ["1", 3]],
        (of_type(Point | str), {"v": '{"y": 1}'}),
        (of_type(Annotated[Decimal, Field(ge=0)]), {"v": "-5"}),
        (of_type(float), {"v": 1.5}),
        (
            {"properties": {"a": {"anyOf": [STRING]}, "v": {"$ref": "#/properties/a/anyOf/0"}}},
            {"v": "1"},
        ),
        (
            {"properties": {"v": {"$ref": "#/$defs/A%5Bb%5D"}}, "$defs": {"A[b]": STRING}},
            {"v": "1"},
        ),
        ({"patternProperties": {"^v": STRING}}, {"v": "1"}),
        (KINDS, {"kind": "a", "v": "1"}),
        (KINDS, {"kind": "b", "v": 1}),
        (KINDS, {"v": "1", "kind": "a"}),
        (KINDS, {"v": 1, "kind": "b"}),
        ({"anyOf": [kind_of("a", EITHER), {"properties": {"v": STRING}}]}, {"v": "1"}),
    ],
)
def test_a_value_gets_the_type_that_its_schema_allows(xml, schema, arguments):
    Draft202012Validator(schema).validate(arguments)
    assert arguments_after(xml, schema, call_text("xml", "f", arguments)) == arguments


def test_generated_schemas(xml):
    strings = others = 0
    for seed in range(120):
        rng = random.Random(seed)
        value = Schemas(rng).root()
        either = {"anyOf": [value, STRING]} if seed % 2 else value
        schema = {"type": "object", "properties": {"v": either}, "$defs": value["$defs"]}
        validator = Draft202012Validator(schema, format_checker=Draft202012Validator.FORMAT_CHECKER)
        for each in [candidate(rng, value, value) for _ in range(5)]:
            text = each if isinstance(each, str) else json.dumps(each)
            arguments = arguments_after(xml, schema, call_text("xml", "f", {"v": text}))
            if arguments is None:
                continue
            assert validator.is_valid(arguments), (seed, schema, text)
            assert arguments["v"] == text or arguments["v"] == json.loads(text), (seed, text)
            strings += arguments["v"] == text != each
            others += arguments["v"] != text
    assert strings > 20
    assert others > 100


def generated_branch(rng):
    types = [STRING, EITHER, {"type": "integer"}, {"type": "null"}]
    values = [*types, {"const": "1"}, {"enum": [1, "x"]}]
    names = rng.sample("abc", rng.randint(1, 3))
    return {
        "properties": {name: rng.choice(values) for name in names},
        "required": [name for name in names if rng.random() < 0.7],
        "additionalProperties": False,
    }


def test_a_call_follows_one_branch_in_whatever_order_its_values_come(xml):
    overruled = 0
    for seed in range(400):
        rng = random.Random(seed)
        schema = {"anyOf": [generated_branch(rng) for _ in range(4)]}
        validator = Draft202012Validator(schema)
        for branch in schema["anyOf"]:
            names = rng.sample(list(branch["properties"]), len(branch["properties"]))
            texts = {name: rng.choice(["1", "1", "null", "None", "x"]) for name in names}
            arguments = arguments_after(xml, schema, call_text("xml", "f", texts))
            if arguments is None:
                continue
            assert validator.is_valid(arguments), (seed, schema, texts)
            first = names[0]
            may_be_integer = any(
                each["properties"].get(first) == {"type": "integer"} for each in schema["anyOf"]
            )
            overruled += may_be_integer and arguments[first] == "1"
    assert overruled > 10


@pytest.mark.parametrize("last", [{}, {"kind": "a"}])
def test_many_values_may_wait_for_the_last_parameter(xml, last):
    kind = {"properties": {"kind": {"const": "a"}}, "required": ["kind"]}
    strings = {"properties": {"kind": False}, "additionalProperties": STRING}
    schema = {"anyOf": [kind | {"additionalProperties": EITHER}, strings]}
    arguments = {f"k{i}": 1 if last else "1" for i in range(70)} | last
    assert arguments_after(xml, schema, call_text("xml", "f", arguments)) == arguments


def test_json_beside_a_string_may_have_any_white_space(xml):
    value = {"a": {"b": {"c": {"d": {"e f": [1, '" ]']}}}}}
    text = call_text("xml", "f", {"v": json.dumps(value, indent=4, separators=(" ,", " : "))})
    assert arguments_after(xml, of_type(dict | str), text) == {"v": value}


def test_a_schema_that_is_given_up_keeps_its_strings(xml):
    optional = of_type(str | None)["properties"]["v"]
    impossible = STRING | {"enum": [1]}
    tool = function("f", a=STRING, b=optional, c=optional, d=impossible)
    message = xml(call_text("xml", "f", {"a": "{}", "b": 1, "c": None}), tools=chat_tools(tool))
    arguments = json.loads(message["tool_calls"][0]["function"]["arguments"])
    assert arguments == {"a": "{}", "b": "1", "c": None}


def test_many_tools_share_the_work_on_a_format(xml):
    formats = {name: STRING | {"format": name} for name in ["uri", "date-time", "email", "uuid"]}
    tools = [function(f"f{i}", strict=True, **formats) for i in range(40)]
    assert xml("a", tools=chat_tools(*tools))


def test_an_empty_value_needs_only_one_line_break(xml):
    text = call_text("xml", "f", {"a": "", "b": "x"}).replace("\n\n", "\n")
    schema = {"properties": {"a": STRING, "b": STRING}}
    assert arguments_after(xml, schema, text) == {"a": "", "b": "x"}
    schema["properties"]["a"] = STRING | {"minLength": 1}
    assert arguments_after(xml, schema, text) is None


def test_an_inner_object_that_lists_no_properties_takes_any(xml):
    empty = {"type": "object", "properties": {}}
    text = call_text("xml", "f", {"v": '{"k": 1}'})
    assert arguments_after(xml, {"properties": {"v": empty}}, text) == {"v": {"k": 1}}
    assert arguments_after(xml, empty, text) is None


def test_an_answer_in_a_format_cannot_pass_for_a_call(llama):
    fields = {
        "tools": chat_tools(READ | {"strict": True}),
        "response_format": {"type": "json_object"},
    }
    call = call_text("llama", "read", {"path": "a"})
    message = llama(f"{call}; {call}", **fields)
    assert [c["function"]["arguments"] for c in message["tool_calls"]] == ['{"path": "a"}'] * 2
    for answer in [call_text("llama", "read", {"other": 1}), call[:-1] + ', "more": 1}']:
        message = llama(answer, **fields)
        assert (message["content"], message.get("tool_calls")) == (answer, None)
