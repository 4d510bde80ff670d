"""JSON Schemas that users send, and those that must be refused."""

import datetime
import decimal
import enum
import ipaddress
import itertools
import json
import random
import uuid
from typing import Annotated, Literal

import pydantic
import pytest
from libkeel import INVALID_ARGUMENT, UNSUPPORTED, KeelError
from libkeel_grammar import JSON_SCHEMA, PARTS
from pydantic import BaseModel, Field

# Some releases of Pydantic give a Decimal this pattern.
DECIMAL = r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$"


def closed(**properties):
    return {
        "type": "object",
        "properties": properties,
        "required": list(properties),
        "additionalProperties": False,
    }


class Colour(enum.Enum):
    RED = "red"
    GREEN = "grün"


class Cat(BaseModel):
    kind: Literal["cat"] = "cat"
    lives: int = Field(ge=1, le=9)


class Dog(BaseModel):
    kind: Literal["dog"] = "dog"
    weight: float = Field(gt=0, lt=100)


class Owner(BaseModel):
    name: str = Field(min_length=1, max_length=8, pattern=r"^\p{Lu}\w*$")
    colour: Colour = Field(description="A reference with a sibling")
    pet: Annotated[Cat | Dog, Field(discriminator="kind")]
    place: tuple[int, bool]
    scores: dict[Colour, Annotated[int, Field(multiple_of=5)]] = Field(max_length=2)
    codes: dict[Annotated[str, Field(pattern="^[A-Z]{2}$")], None] = Field(max_length=0)
    friends: list["Owner"] | None = Field(None, max_length=1)


class Formats(BaseModel):
    day: datetime.date
    moment: datetime.datetime
    clock: datetime.time
    span: datetime.timedelta
    key: uuid.UUID
    random_key: pydantic.UUID4
    old_address: ipaddress.IPv4Address
    address: pydantic.IPvAnyAddress
    price: decimal.Decimal = Field(json_schema_extra={"pattern": DECIMAL})
    secret: pydantic.SecretStr


@pytest.mark.parametrize("model", [Owner, Formats])
def test_pydantic_reads_the_replies_to_its_schemas(small_vocabulary, model):
    part = {"json": model.model_json_schema(), "closed": True}
    matcher = small_vocabulary.matcher(PARTS, part)
    rng = random.Random(0)
    replies = [small_vocabulary.wander(matcher, rng, 1500) for _ in range(20)]
    assert replies.count(None) < 5
    for reply in filter(None, replies):
        model.model_validate_json(reply)


def test_what_pydantic_writes_is_accepted(small_vocabulary):
    fields = {"colour": "grün", "place": (-3, True), "scores": {"red": 15}, "codes": {}}
    friend = Owner(name="Éa", pet=Dog(weight=1e-5), **fields)
    owner = Owner(name="Ann", pet=Cat(lives=9), friends=[friend], **fields)
    matcher = small_vocabulary.matcher(JSON_SCHEMA, Owner.model_json_schema())
    assert matcher.matches(owner.model_dump_json())
    assert matcher.matches(owner.model_dump_json(indent=2))
    assert matcher.matches(json.dumps(owner.model_dump(mode="json")))


def test_awkward_but_valid_schemas_work(small_vocabulary):
    def matches(schema, value):
        return small_vocabulary.matcher(JSON_SCHEMA, schema).matches(json.dumps(value))

    assert matches(closed(), {})
    assert not matches(closed(), {"a": 1})
    assert matches({"type": "object"}, {"a": [1]})
    long = closed(a=closed(b={"type": "string", "maxLength": 100_000}))
    assert matches(long, {"a": {"b": "text"}})
    codes = {"type": "array", "items": {"type": "string", "pattern": r"^\d{3}$"}}
    assert matches(codes, ["123", "007"])
    assert not matches(codes, ["123", "0070"])
    assert matches({"type": "integer", "maximum": 2**64 - 1}, 2**63 + 1)
    assert not matches({"type": "integer", "minimum": 1, "exclusiveMinimum": True}, 1)
    assert matches({"items": [{"const": 1.0}], "additionalItems": False}, [1.0])
    assert matches({"$ref": "#/definitions/a%20b", "definitions": {"a b": {"const": 1}}}, 1)


def test_a_length_limit_holds_to_the_character(small_vocabulary):
    matcher = small_vocabulary.matcher(JSON_SCHEMA, {"type": "string", "maxLength": 3000})
    forty = small_vocabulary.ids[b"x" * 40]
    assert matcher.follow([ord('"'), *[forty] * 75, ord('"')])
    assert not matcher.follow([ord('"'), ord("a"), *[forty] * 75])


def test_properties_keep_the_order_of_the_schema(small_vocabulary):
    matcher = small_vocabulary.matcher(JSON_SCHEMA, closed(why=True, answer=True))
    assert matcher.matches('{"why":1,"answer":2}')
    assert not matcher.matches('{"answer":2,"why":1}')


def test_a_model_that_loves_white_space_still_finishes(small_vocabulary):
    matcher = small_vocabulary.matcher(JSON_SCHEMA, closed(answer={"type": "boolean"}))
    reply = b""
    while not matcher.is_finished():
        mask = matcher.mask()
        token = next(byte for byte in [*b"\n ", *range(256)] if mask[byte] and byte != ord("\\"))
        assert matcher.accept(token)
        reply += bytes([token])
        assert len(reply) < 64
    assert json.loads(reply) == {"answer": False}


def test_only_json_is_accepted(small_vocabulary):
    matcher = small_vocabulary.matcher(JSON_SCHEMA, True)
    good = [r'"\/\b\u0041\uD83D\ude00"', "-0.0e+10", '{"":{"":[]}}', '"\x7f\u2028"']
    bad = ["01", "1.", "+1", ".5", "1e", "[1,]", '{"a"}', "nul", '"\n"', r'"\x41"', "NaN", "1 "]
    bad += [r'"\ud83d"', r'"\ude00"', r'"\ud83d\u0041"', r'"\u00g0"', '"<|end|>"']
    assert [text for text in good + bad if matcher.matches(text)] == good
    for data in [b"\xc0", b"\xe0\x80", b"\xed\xa0", b"\xf4\x90", b"\xf5", b"\x80", b'\xc3"']:
        assert matcher.follow(b'"' + data[:-1])
        assert not matcher.follow(b'"' + data)


@pytest.mark.parametrize("bound", [0, 1, -1, 0.05, 12.5, -120, 1e-07, 3e20])
def test_number_bounds_against_exact_arithmetic(small_vocabulary, bound):
    mantissas = ["0", "1", "3", "12", "120", "121", "0.05", "0.049", "0.0500", "1.25", "12.51"]
    texts = mantissas + [m + e for m in ["1", "1.25", "3.0", "5"] for e in ["e1", "E-07", "e+20"]]
    texts += ["-" + text for text in texts]
    signs = {"minimum": [0, 1], "maximum": [0, -1], "exclusiveMinimum": [1]}
    for keyword, allowed in (signs | {"exclusiveMaximum": [-1]}).items():
        matcher = small_vocabulary.matcher(JSON_SCHEMA, {"type": "number", keyword: bound})
        for text in texts:
            sign = decimal.Decimal(text).compare(decimal.Decimal(repr(bound)))
            assert matcher.matches(text) == (sign in allowed), (keyword, text)


def test_a_number_cannot_round_onto_an_exclusive_bound(small_vocabulary):
    matcher = small_vocabulary.matcher(JSON_SCHEMA, {"type": "number", "exclusiveMaximum": 1})
    assert float("0.99999999999999999") == 1
    assert not matcher.matches("0.99999999999999999")
    assert matcher.matches("0.9999999999999999")


def test_the_calendar(small_vocabulary):
    matcher = small_vocabulary.matcher(JSON_SCHEMA, {"type": "string", "format": "date"})
    for parts in itertools.product([0, 4, 1900, 2000, 2023], range(14), [0, 1, *range(28, 33)]):
        try:
            exists = bool(datetime.date(*parts))
        except ValueError:
            exists = False
        assert matcher.matches('"{:04}-{:02}-{:02}"'.format(*parts)) == exists, parts


def test_urls_as_people_have_them(small_vocabulary):
    matcher = small_vocabulary.matcher(JSON_SCHEMA, {"type": "string", "format": "uri"})
    urls = [f"http://localhost:{port}/a" for port in [64999, 65432, 65529, 65535, 65536, 70000]]
    for url in [*urls, "http://my_service:8080/x", "https://example.com./", "file:///", "http:///"]:
        try:
            valid = bool(pydantic.AnyUrl(url))
        except pydantic.ValidationError:
            valid = False
        assert matcher.matches(json.dumps(url)) == valid, url


REFUSED = [
    (closed(a={"pattern": "("}), INVALID_ARGUMENT, "#/properties/a/pattern: invalid pattern"),
    (closed(a={"uniqueItems": True}), UNSUPPORTED, "#/properties/a/uniqueItems: cannot be"),
    ({"$ref": "#/$defs/a~1b", "$defs": {"a/b": {"if": {}}}}, UNSUPPORTED, "#/$defs/a~1b/if: "),
    ({"anyOf": [True, {"not": {"const": 1}}]}, UNSUPPORTED, "#/anyOf/1/not: "),
    ({"items": {"format": "colour"}}, UNSUPPORTED, '#/items/format: the format "colour"'),
    ({"oneOf": [{"type": "integer"}, {"type": "number"}]}, UNSUPPORTED, "#/oneOf: "),
    ({"oneOf": [closed(a={"const": 1}), closed(a={})]}, UNSUPPORTED, "#/oneOf: "),
    ({"minProperties": 2}, UNSUPPORTED, "#/minProperties: "),
    ({"multipleOf": 12345}, UNSUPPORTED, "#/multipleOf: "),
    ({"patternProperties": {r"\b": {}}}, UNSUPPORTED, r"#/patternProperties/\b: a word boundary"),
    ({"$ref": "other.json"}, UNSUPPORTED, "#/$ref: "),
    ({"$ref": "#/$defs/absent"}, INVALID_ARGUMENT, "#/$ref: no schema is at #/$defs/absent"),
    ({"$ref": "#"}, INVALID_ARGUMENT, "#: the schema refers to itself, or has more than 63"),
    ({"anyOf": [{"$ref": "#"}, {"type": "null"}]}, INVALID_ARGUMENT, "#: the schema refers to"),
    (closed(a={"type": "str"}), INVALID_ARGUMENT, "#/properties/a/type: must name"),
    (closed(a="string"), INVALID_ARGUMENT, "#/properties/a: a schema must be"),
    ({"maxLength": -1}, INVALID_ARGUMENT, "#/maxLength: must be a count"),
    ({"required": [1]}, INVALID_ARGUMENT, "#/required: "),
    (closed(a={"$ref": "#"}), INVALID_ARGUMENT, "#: no value satisfies"),
    ({"type": "integer", "minimum": 1.2, "maximum": 1.8}, INVALID_ARGUMENT, "#: no value"),
    ({"type": "string", "pattern": "^(ab)*$", "minLength": 3, "maxLength": 3}, 1, "#: no value"),
    ({"items": {"pattern": "a.{20}$"}}, INVALID_ARGUMENT, "#/items/pattern: too costly"),
    (closed(a={"minLength": 10**9}), INVALID_ARGUMENT, "#/properties/a: too costly"),
]


@pytest.mark.parametrize(("schema", "status", "message"), REFUSED, ids=range(len(REFUSED)))
def test_a_refusal_names_its_path_and_a_best_effort_goes_on(
    small_vocabulary, schema, status, message
):
    with pytest.raises(KeelError) as caught:
        small_vocabulary.matcher(JSON_SCHEMA, schema)
    assert str(caught.value).startswith(message)
    assert caught.value.status == status
    matcher = small_vocabulary.matcher(PARTS, {"json": schema, "strict": False})
    json.loads(small_vocabulary.wander(matcher, random.Random(0), 1000))


def test_a_best_effort_enforces_the_rest(small_vocabulary):
    schema = closed(a={"type": "string", "pattern": "(", "maxLength": 1})
    matcher = small_vocabulary.matcher(PARTS, {"json": schema, "strict": False})
    assert matcher.matches('{"a":"x"}')
    assert not matcher.matches('{"a":"xy"}')


def test_costly_schemas_do_not_spoil_their_neighbours(small_vocabulary):
    costly = {"json": closed(a={"minLength": 10**9}), "strict": False, "object": True}
    last = {"json": {"const": 7}, "strict": False}
    matcher = small_vocabulary.matcher(PARTS, {"sequence": [*[costly] * 40, last]})
    assert matcher.matches("{}" * 40 + "7")
    assert not matcher.matches("{}" * 40 + "8")


def test_a_best_effort_outlasts_the_allowance(small_vocabulary):
    def tool(i):
        schema = closed(a={"type": "number", "minimum": i + 0.5, "maximum": 2 * i + 1})
        return {"sequence": [f"{i}:", {"json": schema, "strict": False}]}

    matcher = small_vocabulary.matcher(PARTS, {"any_of": [tool(i) for i in range(200)]})
    assert not matcher.matches('5:{"a":1}')
    assert matcher.matches('199:{"a":1}')


def test_large_schemas(small_vocabulary):
    """OpenAI allows 5,000 properties and 1,000 values in an enum."""
    names = [f"property_number_{i}" for i in range(5000)]
    schema = closed(**{name: {"type": "integer"} for name in names})
    schema["properties"][names[0]] = {
        "enum": [f"{i * 7919:x} is a long value" for i in range(1000)]
    }
    value = dict.fromkeys(names, 1) | {names[0]: "1eef is a long value"}
    matcher = small_vocabulary.matcher(JSON_SCHEMA, schema)
    assert all(map(matcher.accept, json.dumps(value).encode()))
    assert matcher.is_finished()
    optional = small_vocabulary.matcher(
        JSON_SCHEMA, {"properties": dict.fromkeys(names[:1000], {})}
    )
    assert optional.matches(json.dumps({names[3]: 1, names[999]: 2, "other": 3}, indent=4))


def test_alternatives_that_stay_open_at_every_level(small_vocabulary):
    branches = [closed(a={"$ref": "#"}, b={"const": i}) for i in range(3)]
    matcher = small_vocabulary.matcher(JSON_SCHEMA, {"anyOf": [*branches, {"type": "null"}]})
    assert matcher.matches('{"a":' * 200 + "null" + "".join(f',"b":{i % 3}}}' for i in range(200)))
