"""The Jinja engine against transformers' own environment."""

import contextlib
import json
import math
import random
import struct

import pytest
from libkeel import BAD_FILE, INVALID_ARGUMENT, UNSUPPORTED, KeelError
from libkeel_chat import TEMPLATES

MESSAGES = [{"role": "user", "content": "Hi"}]
VARIABLES = json.loads((TEMPLATES / "variables.json").read_text())


def read_cases(name):
    lines = enumerate((TEMPLATES / name).read_text().removesuffix("\n").split("\n"), 1)
    return [
        pytest.param(line.replace("⏎", "\n"), id=f"{name}:{number}")
        for number, line in lines
        if not line.startswith("##")
    ]


def ours(workbench, source, variables=VARIABLES):
    return workbench.compile(source).render(MESSAGES, arguments=variables)


def theirs(workbench, source, variables=VARIABLES):
    return workbench.expect(source, MESSAGES, arguments=variables)


@pytest.mark.parametrize("source", read_cases("renders.txt"))
def test_renders_as_transformers_does(workbench, source):
    assert ours(workbench, source) == theirs(workbench, source)


@pytest.mark.parametrize("source", read_cases("fails.txt"))
def test_fails_where_transformers_does_and_names_the_line(workbench, source):
    with pytest.raises(Exception):  # noqa: B017, PT011 (it may be any of Python's errors)
        theirs(workbench, source)
    with pytest.raises(KeelError, match="line 3: "):
        ours(workbench, "\n\n" + source)


@pytest.mark.parametrize(
    ("source", "named"),
    [
        ("{% include 'other' %}", "include"),
        ("{% macro m() %}{{ caller() }}{% endmacro %}{% call m() %}a{% endcall %}", "call"),
        ("{% for a in words recursive %}{% endfor %}", "recursive"),
        ("{{ dict(**mixed) }}", "unpacking"),
        ("{{ text|wordcount }}", "wordcount"),
        ("{{ text is lower }}", "lower"),
        ("{{ text.zfill(3) }}", "zfill"),
        ("{{ joiner() }}", "joiner"),
        ("{{ 2 ** 64 }}", "64 bits"),
        ("{{ '%5.1f' % 1 }}", "format"),
        ("{{ '{:>4}'.format(1) }}", "format"),
        ("{{ words|select }}", "iterator"),
    ],
)
def test_what_is_unsupported_says_so(workbench, source, named):
    with pytest.raises(KeelError, match=f"line 2: .*{named}") as failure:
        ours(workbench, "\n" + source)
    assert failure.value.status == UNSUPPORTED


def test_the_status_tells_a_broken_template_from_a_refused_chat(workbench):
    with pytest.raises(KeelError, match=r"chat_template\.jinja: line 1: ") as failure:
        workbench.compile("{% if %}")
    assert failure.value.status == BAD_FILE
    with pytest.raises(KeelError, match="^chat template: line 1: No, é.$") as failure:
        ours(workbench, "{{ raise_exception('No, é.') }}")
    assert (failure.value.status, failure.value.field) == (INVALID_ARGUMENT, "messages")


def test_floats_print_as_in_python(workbench):
    rng = random.Random(1)
    floats = [struct.unpack("d", rng.randbytes(8))[0] for _ in range(2000)]
    floats += [2.0**exponent for exponent in range(-1074, 1024)]
    floats += [round(rng.uniform(-1e4, 1e4), rng.randrange(8)) for _ in range(1000)]
    floats = [value for value in floats if math.isfinite(value)]
    assert ours(workbench, "{{ x }}", {"x": floats}).split() == repr(floats).split()


def test_white_space_around_random_tags(workbench):
    rng = random.Random(2)

    def gap():
        return "".join(
            rng.choices([" ", "\t", "\n", "\r\n", "\r", "x", "\u00a0"], k=rng.randrange(4))
        )

    def tag():
        before, after = rng.choices(["", "", "-", "+"], k=2)
        return rng.choice(
            [
                f"{{%{before} set a = 1 {after}%}}",
                f"{{#{before} note {after}#}}",
                f"{{{{{before} 1 {after.strip('+')}}}}}",
            ]
        )

    for _ in range(500):
        source = "".join(gap() + tag() for _ in range(4)) + gap()
        assert ours(workbench, source) == theirs(workbench, source), repr(source)


# Variables and not literals, since Jinja folds constants by slightly different rules.
ATOMS = VARIABLES | {f"v{i}": v for i, v in enumerate([0, 1, 2, -3, 2.5, True, "", "l", "a b", []])}
OPERATORS = "+ - * / // ~ == != < >= and or in"
FILTERS = "length trim string tojson first last list upper int"
LAZY_FILTERS = "reverse unique select items sort map('string')"
TESTS = "defined string sequence iterable number"
SHAPES = [
    *(f"(@ {symbol} @)" for symbol in OPERATORS.split()),
    *(f"(@|{name})" for name in FILTERS.split()),
    *(f"(@|{name}|list)" for name in LAZY_FILTERS.split()),
    *(f"(@ is {name})" for name in TESTS.split()),
    *["(not @)", "(@ if @ else @)", "[@, @]", "(@, @)", "{'k': @}", "@[@]", "@[@:]", "@[:@:@]"],
    *["@.name", "@.split(@)", "@.strip(@)", "@.get(@)", "@.find(@)", "@.endswith(@)"],
    *["(@|join(@))", "(@|default(@, @))", "(@|replace(@, @))", "(@|max)"],
]


def random_expression(rng, depth):
    if not depth or rng.random() < 0.2:
        return rng.choice([*ATOMS, "missing"])
    first, *rest = rng.choice(SHAPES).split("@")
    return first + "".join(random_expression(rng, depth - 1) + part for part in rest)


def test_random_expressions(workbench):
    rng = random.Random(3)
    rendered = 0
    for _ in range(1000):
        source = f"{{{{ [{random_expression(rng, 2)}] }}}}"
        expected = actual = None
        with contextlib.suppress(Exception):
            expected = theirs(workbench, source, ATOMS)
        with contextlib.suppress(KeelError):
            actual = ours(workbench, source, ATOMS)
        assert actual == expected, source
        rendered += expected is not None
    assert 300 < rendered < 900
