"""Generated schemas, with the jsonschema package as the judge in both directions."""

import json
import random

import pytest
from jsonschema import Draft202012Validator
from libkeel import KeelError
from libkeel_grammar import JSON_SCHEMA

# A schema names the first few of these, so a value that lists them in order is in schema order.
NAMES = ["why", "answer", 'é"\n', "a", "x1", "x2"]
PATTERNS = [r"^\d{3}$", "ab", "^[a-c]*$", r"^(ab)+\d?$", r"\S\W", "^[^a]", "é|😀$", r"^(?!ab).+b"]
FORMATS = ["date", "date-time", "time", "uuid", "ipv4", "ipv6", "uri", "email"]
STRINGS = [
    *["", "a", "ab", "abab", "abab7", "123", "1234", "c-b", "é", "日本😀", 'a"\\/\t\x00', "x" * 45],
    *["2024-02-29", "2023-02-29", "1999-12-31T23:59:59.5+01:00", "12:00:00Z", "24:00:00Z"],
    *["123e4567-e89b-12d3-a456-426614174000", "10.0.0.255", "10.0.0.256", "::ffff:1.2.3.4"],
    *["https://a.example/b?c=d#e", "ann@example.org"],
]
NUMBERS = [0, 1, -1, 2, 7, 9, 10, 12, 99, 100, -20, 1000, 2**40, 0.5, -0.25, 0.1, 2.5, 9.75, 99.5]
EXTREMES = [1e-07, -3.5e-05, 0.10000000000000002, 0.09999999999999999]
CONSTANTS = [None, True, False, 0, 7, -0.25, 1e-07, "a", "ab", "é", "", [], [1, "a"], {"why": [0]}]


class Schemas:
    def __init__(self, rng: random.Random):
        self.rng = rng

    def some(self, chance: float, **keywords) -> dict:
        return {key: value for key, value in keywords.items() if self.rng.random() < chance}

    def string(self, _depth: int) -> dict:
        rng = self.rng
        if rng.random() < 0.2:
            return {"type": "string", "format": rng.choice(FORMATS)}
        limits = self.some(0.4, minLength=rng.randint(0, 3), maxLength=rng.choice([0, 3, 4, 44]))
        return {"type": "string", **limits, **self.some(0.4, pattern=rng.choice(PATTERNS))}

    def number(self, _depth: int) -> dict:
        rng = self.rng
        low, high = sorted(rng.choices(NUMBERS + EXTREMES, k=2))
        bounds = self.some(0.3, minimum=low, maximum=high)
        bounds |= self.some(0.2, exclusiveMinimum=low, exclusiveMaximum=high)
        kind = rng.choice(["integer", "number"])
        units = [2, 3, 10, 0.25] if kind == "integer" else [2, 0.5]
        return {"type": kind, **bounds, **self.some(0.15, multipleOf=rng.choice(units))}

    def constant(self, _depth: int) -> dict:
        rng = self.rng
        if rng.random() < 0.3:
            return {"const": rng.choice(CONSTANTS)}
        others = self.some(0.2, type=["string", "integer", "array"], maxLength=1, minimum=0)
        return {"enum": rng.sample(CONSTANTS, rng.randint(1, 6)), **others}

    def simple(self, _depth: int):
        return self.rng.choice([True, {}, {"type": "boolean"}, {"type": ["null", "integer"]}])

    def reference(self, _depth: int) -> dict:
        target = self.rng.choice(["#", "#/$defs/tree", "#/$defs/a~1b"])
        return {"$ref": target, **self.some(0.2, description="text", maxItems=2)}

    def array(self, depth: int) -> dict:
        rng = self.rng
        prefix = [self.any(depth + 1) for _ in range(rng.randint(1, 2))]
        return {
            "type": "array",
            **self.some(0.8, items=self.any(depth + 1) if rng.random() < 0.9 else False),
            **self.some(0.3, prefixItems=prefix, minItems=rng.randint(0, 3)),
            **self.some(0.3, maxItems=rng.randint(0, 4)),
        }

    def object(self, depth: int) -> dict:
        rng = self.rng
        names = NAMES[: rng.randint(0, 4)]
        others = rng.choice([False, False, True, self.any(depth + 1)])
        return {
            "type": "object",
            "properties": {name: self.any(depth + 1) for name in names},
            "required": [name for name in names if rng.random() < 0.5],
            **self.some(0.7, additionalProperties=others),
            **self.some(0.1, patternProperties={r"^x\d$": self.any(depth + 1)}, minProperties=1),
            **self.some(0.1, maxProperties=rng.randint(0, 3), propertyNames={"maxLength": 3}),
        }

    def combined(self, depth: int) -> dict:
        rng = self.rng
        if rng.random() < 0.3:
            make = rng.choice([self.string, self.number, self.array, self.object])
            return {"allOf": [make(depth + 1), make(depth + 1)]}
        if rng.random() < 0.2:
            return {"oneOf": [self.string(depth), self.number(depth), self.object(depth + 1)]}
        return {"anyOf": [self.any(depth + 1, depth > 0) for _ in range(rng.randint(1, 3))]}

    def any(self, depth: int, may_refer: bool = True):
        makers = [self.string, self.number, self.constant, self.simple]
        makers += [self.reference] * may_refer
        makers += [self.array, self.object, self.object, self.combined] * (depth < 3)
        return self.rng.choice(makers)(depth)

    def root(self) -> dict:
        children = {"type": "array", "items": {"$ref": "#/$defs/tree"}}
        tree = {"type": "object", "properties": {"why": self.number(0), "answer": children}}
        make = self.rng.choice([self.object, self.object, self.array, self.string, self.number])
        return {**make(0), "$defs": {"tree": tree, "a/b": self.string(0)}}


def candidate(rng: random.Random, root: dict, schema, depth: int = 0):
    """A value of about the right shape, which may well break a limit."""
    if not isinstance(schema, dict) or depth > 5 or rng.random() < 0.03:
        return rng.choice(CONSTANTS)
    if "$ref" in schema:
        name = schema["$ref"].rpartition("/")[2].replace("~1", "/")
        return candidate(rng, root, root["$defs"].get(name, root), depth + 1)
    if branches := schema.get("anyOf") or schema.get("oneOf") or schema.get("allOf"):
        return candidate(rng, root, rng.choice(branches), depth)
    if "const" in schema or "enum" in schema:
        return rng.choice(schema.get("enum") or [schema["const"]])
    if schema.get("type") == "object":
        named, other = schema["properties"], schema.get("additionalProperties")
        chances = dict.fromkeys(named, 0.5) | dict.fromkeys(schema.get("required", []), 0.97)
        names = [name for name in NAMES if rng.random() < chances.get(name, 0.05)]
        return {name: candidate(rng, root, named.get(name, other), depth + 1) for name in names}
    if schema.get("type") == "array":
        items = schema.get("prefixItems", []) + [schema.get("items")] * 4
        return [candidate(rng, root, item, depth + 1) for item in items[: rng.randint(0, 4)]]
    pools = {"string": STRINGS, "integer": NUMBERS, "number": NUMBERS + EXTREMES}
    pool = pools.get(str(schema.get("type")), CONSTANTS)
    validator = Draft202012Validator(schema, format_checker=Draft202012Validator.FORMAT_CHECKER)
    return max(rng.choices(pool, k=4), key=validator.is_valid)


def check_seed(vocabulary, seed: int, tally: dict[str, int]) -> None:
    rng = random.Random(seed)
    schema = Schemas(rng).root()
    validator = Draft202012Validator(schema, format_checker=Draft202012Validator.FORMAT_CHECKER)
    values = [candidate(rng, schema, schema) for _ in range(12)]
    try:
        matcher = vocabulary.matcher(JSON_SCHEMA, schema)
    except KeelError as error:
        if "no value satisfies" not in str(error):
            raise
        assert not any(map(validator.is_valid, values)), (seed, schema)
        return
    for value in values:
        text = json.dumps(value, separators=(",", ":"), ensure_ascii=rng.random() < 0.5)
        accepted = matcher.follow([*vocabulary.split(text, rng), vocabulary.end])
        assert accepted == validator.is_valid(value), (seed, schema, text)
        tally["valid" if accepted else "invalid"] += 1
    for _ in range(4):
        if (reply := vocabulary.wander(matcher, rng)) is not None:
            assert validator.is_valid(json.loads(reply.decode())), (seed, schema, reply)
            tally["replies"] += 1


@pytest.mark.parametrize(
    "seeds", [range(150), pytest.param(range(150, 2000), marks=pytest.mark.slow)], ids=str
)
def test_replies_validate_and_valid_values_are_accepted(small_vocabulary, seeds):
    assert set(FORMATS) <= set(Draft202012Validator.FORMAT_CHECKER.checkers)
    tally = {"valid": 0, "invalid": 0, "replies": 0}
    for seed in seeds:
        check_seed(small_vocabulary, seed, tally)
    assert min(tally.values()) > 2.5 * len(seeds), tally
