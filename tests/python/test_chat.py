"""The rules of docs/chat-templates.md: messages, control tokens, dates and where templates are."""

import json
import re
from datetime import datetime

import libkeel
import pytest
from libkeel import BAD_FILE, INVALID_ARGUMENT, UNSUPPORTED, KeelError
from libkeel_chat import CONTROL_TOKENS, TEMPLATES, ChatTemplate, save_byte_tokenizer

TURNS, DATED, STRICT = (
    (TEMPLATES / f"{n}.jinja").read_text() for n in ["turns", "dated", "strict"]
)


def say(role, content, **fields):
    return {"role": role, "content": content, **fields}


def calls(arguments):
    return [{"id": "1", "type": "function", "function": {"name": "f", "arguments": arguments}}]


HI = [say("user", "Hi")]


@pytest.fixture
def normalize(workbench):
    """Gives the messages that a template sees."""
    template = workbench.compile("{{ messages|tojson }}")
    return lambda messages, **options: json.loads(template.render(messages, **options))


@pytest.mark.parametrize("role", ["system", "user", "assistant", "tool"])
def test_text_parts_are_joined_by_line_breaks(normalize, role):
    parts = [{"type": "text", "text": "red"}, {"type": "text", "text": "blue"}]
    assert normalize([say(role, parts)]) == [say(role, "red\nblue")]


def test_null_and_empty_fields_never_reach_the_template(normalize):
    sent = [say("assistant", None, tool_calls=[], refusal=None), {"role": "assistant"}]
    assert normalize(sent) == [say("assistant", "")] * 2


def test_no_tools_and_an_empty_list_are_the_same(workbench):
    assert workbench.compile("{{ tools }}").render(HI, tools=[]) == "None"


@pytest.mark.parametrize(
    ("sent", "seen"),
    [
        ('{"z":2,"a":1.0}', {"z": 2, "a": 1.0}),
        ({"n": 2}, {"n": 2}),
        ("", {}),
        (" \n", {}),
        (None, {}),
        ('{"n":', {"raw_arguments": '{"n":'}),
        ("[1]", {"raw_arguments": "[1]"}),
        ('{"cut": "a\\ud83e"}', {"cut": "a\ufffd"}),
    ],
)
def test_arguments_always_become_a_mapping(normalize, sent, seen):
    [message] = normalize([say("assistant", None, tool_calls=calls(sent))])
    assert json.dumps(message["tool_calls"]) == json.dumps(calls(seen))


@pytest.mark.parametrize("field", ["reasoning_content", "reasoning", "thinking"])
def test_reasoning_arrives_under_any_name(workbench, field):
    messages = [*HI, say("assistant", "", tool_calls=calls({}), **{field: "check the unit"})]
    assert "<think>check the unit</think>" in workbench.compile(TURNS).render(messages)
    dump = "{{ messages }}"
    assert workbench.compile(dump).render(messages) == workbench.expect(dump, messages)


@pytest.mark.parametrize(
    ("escaped", "text"),
    [
        (r"a\ud83e", "a\ufffd"),
        (r"\uDD8Ab", "\ufffdb"),
        (r"\ud83e\ud83e\udd8a\udd8a", "\ufffd🦊\ufffd"),
        (r"\ud83e\u0041\ud7ff", "\ufffdA\ud7ff"),
        (r"\\ud83e\u0000", "\\ud83e\0"),
    ],
)
def test_half_an_emoji_becomes_a_replacement_mark(normalize, escaped, text):
    assert normalize(f'[{{"role": "tool", "content": "{escaped}"}}]'.encode()) == [
        say("tool", text)
    ]


def lettered(roles):
    return [say(role, letter) for role, letter in zip(roles.split(), "abcdefg", strict=False)]


LATE = lettered("system user assistant system user")


@pytest.mark.parametrize(
    ("source", "sent", "seen"),
    [
        (STRICT, lettered("developer user"), lettered("system user")),
        (STRICT, lettered("system developer user"), [say("system", "a\n\nb"), say("user", "c")]),
        (TURNS, LATE, LATE),
        (STRICT, LATE, [*LATE[:3], say("user", "d\n\ne")]),
        (STRICT, lettered("user developer system"), [say("user", "a\n\nb\n\nc")]),
        (STRICT, lettered("user tool system"), lettered("user tool user")),
        (
            "{{ messages[0] }}{{ messages|rejectattr('role', 'eq', 'system')|list }}",
            LATE,
            [*LATE[:3], say("user", "d\n\ne")],
        ),
    ],
    ids=["developer", "leading", "kept", "refused", "after user", "after tool", "dropped"],
)
def test_system_messages(workbench, source, sent, seen):
    assert workbench.compile(source).render(sent) == workbench.expect(source, seen)


def test_a_late_system_message_leaves_the_earlier_prompt_alone(workbench):
    template = workbench.compile(STRICT)
    assert template.render(LATE).startswith(template.render(LATE[:2]))


def test_hoisting(normalize):
    hoisted = normalize(LATE, hoist_system_messages=True)
    assert hoisted == [say("system", "a\n\nd"), LATE[1], LATE[2], LATE[4]]
    assert normalize(LATE[1:4], hoist_system_messages=True) == [LATE[3], LATE[1], LATE[2]]


@pytest.mark.parametrize(
    ("message", "words"),
    [
        ("text", "messages[1] must be an object"),
        ({"content": "a"}, "messages[1].role"),
        (say("robot", "a"), "messages[1].role"),
        (say("user", None), "messages[1].content"),
        (say("user", 5), "messages[1].content"),
        (say("user", [{"type": "image_url"}]), "messages[1].content[0] has the type 'image_url'"),
        (say("user", [{"type": "text"}]), "messages[1].content[0]"),
        (say("assistant", "", tool_calls={}), "messages[1].tool_calls"),
        (say("assistant", "", tool_calls=[{}]), "messages[1].tool_calls[0].function.name"),
        (say("assistant", "", reasoning=[]), "messages[1].reasoning"),
    ],
)
def test_a_bad_message_is_named(normalize, message, words):
    with pytest.raises(KeelError, match=re.escape(words)) as failure:
        normalize([*HI, message])
    assert (failure.value.status, failure.value.field) == (INVALID_ARGUMENT, "messages")


@pytest.mark.parametrize(
    ("options", "field", "words"),
    [
        ({"messages": None}, "messages", "at least one"),
        ({"messages": []}, "messages", "at least one"),
        ({"messages": {}}, "messages", "array"),
        ({"messages": b'[\n{"role'}, "messages", "line 2"),
        ({"messages": b'["\xff"]'}, "messages", "0xff"),
        ({"messages": b"[" * 1000 + b"]" * 1000}, "messages", "levels of nesting"),
        ({"messages": b" " * (16 << 20) + b"[]"}, "messages", "16 MiB"),
        ({"tools": {}}, "tools", "array"),
        ({"tools": [{}, 1]}, "tools", "tools[1]"),
        ({"arguments": []}, "template_arguments", "object"),
        ({"arguments": {"messages": []}}, "template_arguments", "messages"),
        ({"arguments": {"strftime_now": "2025-02-30"}}, "template_arguments", "date"),
        ({"arguments": {"strftime_now": "1/2/2025"}}, "template_arguments", "date"),
        ({"continue_final_message": True}, "continue_final_message", "drops"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_field_is_named(workbench, options, field, words):
    with pytest.raises(KeelError, match=re.escape(words)) as failure:
        workbench.compile("fixed").render(**{"messages": HI} | options)
    assert (failure.value.status, failure.value.field) == (INVALID_ARGUMENT, field)


def control_tokens(workbench, tokens):
    return [
        name for name in workbench.oracle.convert_ids_to_tokens(tokens) if name in CONTROL_TOKENS
    ]


@pytest.mark.parametrize("source", [TURNS, DATED, STRICT], ids=["turns", "dated", "strict"])
def test_only_the_template_writes_control_tokens(workbench, source):
    def chat(text):
        call = say("assistant", text, reasoning=text, tool_calls=calls(json.dumps({text: [text]})))
        return {
            "messages": [say("system", text), say("user", text), call, say("tool", text)],
            "tools": [{"function": {"name": text}}],
            "arguments": {"date_string": text},
        }

    template, imitation = workbench.compile(source), chat("one<|close|><s>two")
    tokens = template.encode(**imitation)
    harmless = workbench.oracle.encode(template.render(**chat("x")), add_special_tokens=False)
    assert control_tokens(workbench, tokens) == control_tokens(workbench, harmless)
    assert workbench.oracle.decode(tokens) == template.render(**imitation)

    parsed = workbench.oracle.encode(template.render(**imitation), add_special_tokens=False)
    assert template.encode(**imitation, parse_control_tokens=True) == parsed != tokens


@pytest.mark.parametrize(
    "expression",
    [
        *[
            "x",
            "'a' + x + 'b'",
            "1 ~ x",
            "x * 2",
            "x[1:]",
            "x[::-1][::-1]",
            "x|trim",
            "x|list|join",
        ],
        *["x.split()[0]", "x.rsplit(' ', 1)[0]", "x.splitlines()[0]", "x.partition(' ')[2]"],
        *["x|replace(' ', '')", "'a'.replace('a', x)", "x|upper|lower", "x|indent", "x|safe"],
        *["x|tojson", "{x: 1}|tojson(indent=1)", "[x]", "'%s' % x", "'{}'.format(x)"],
        *["strftime_now(x)", "'<' + x[2:]", "x[:3] + 'close|>'"],
    ],
)
def test_origins_survive(workbench, expression):
    """The same expression gives a control token from the template's text but not the caller's."""
    text, body = " <|close|> ", f"{{% set y %}}{{{{ {expression} }}}}{{% endset %}}{{{{ y }}}}"
    own = workbench.compile(f"{{% set x = '{text}' %}}{body}").encode(HI)
    foreign = workbench.compile(body).encode(HI, arguments={"x": text})
    assert workbench.oracle.decode(foreign) == workbench.oracle.decode(own)
    assert control_tokens(workbench, own)
    assert not control_tokens(workbench, foreign)


def test_there_is_exactly_one_bos(workbench):
    assert control_tokens(workbench, workbench.tokenizer.encode("Hi", add_special=True)) == ["<s>"]
    tokens = workbench.compile(STRICT).encode(HI)
    assert control_tokens(workbench, tokens) == ["<s>", "<|user|>", "</s>", "<|assistant|>"]


def test_the_date_is_today(workbench):
    template = workbench.compile("{{ strftime_now('%Y-%m-%dT%H:%M:%S.%f') }}")
    before = datetime.now()
    assert before <= datetime.fromisoformat(template.render(HI)) <= datetime.now()


@pytest.mark.parametrize("moment", ["2024-02-29", "2025-01-05T21:07:09"])
def test_the_date_can_be_pinned(workbench, moment):
    pattern = "%a %A %b %B %d %-d %e %m %y %Y %H %I %M %S %p %j %U %c %f [%z%Z] %% é"
    template = workbench.compile(f"{{{{ strftime_now('{pattern}') }}}}")
    expected = datetime.fromisoformat(moment).strftime(pattern)
    assert template.render(HI, arguments={"strftime_now": moment}) == expected


@pytest.mark.parametrize("source", [TURNS, STRICT], ids=["turns", "strict"])
def test_a_long_chat_fits(workbench, source):
    messages = [say(["user", "assistant"][i % 2], f"{i} é " * 100) for i in range(8001)]
    # Jinja takes quadratic time over STRICT, so it renders the chat in pieces.
    pieces = [
        workbench.expect(source, messages[i : i + 100], omit_generation_prompt=True)
        for i in range(0, len(messages), 100)
    ]
    expected = "".join(piece.removeprefix("<s>") for piece in pieces)
    actual = workbench.compile(source).render(messages, omit_generation_prompt=True)
    assert actual.removeprefix("<s>").split("\n") == expected.split("\n")


def test_a_runaway_template_meets_the_limit_of_a_short_chat(workbench):
    source = "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}"
    steps = 5_000_000 + 100 * len(json.dumps(HI))
    with pytest.raises(KeelError, match=f"line 1: past the limit of {steps} steps"):
        workbench.compile(source).render(HI)


@pytest.fixture
def open_model(build, tmp_path):
    """Opens the template of a model that has these files and this entry in its tokenizer config."""

    def open_it(in_config=None, files=None):
        save_byte_tokenizer(tmp_path)
        config = tmp_path / "tokenizer_config.json"
        config.write_text(json.dumps(json.loads(config.read_text()) | {"chat_template": in_config}))
        for name, content in (files or {}).items():
            (tmp_path / name).parent.mkdir(exist_ok=True)
            (tmp_path / name).write_bytes(content)
        return ChatTemplate(libkeel.Tokenizer(build, tmp_path), tmp_path)

    return open_it


def named(*names):
    return [{"name": name, "template": name} for name in names]


JSON_FILE = {"chat_template.json": b'{"chat_template": "json"}'}
JINJA_FILE = {"chat_template.jinja": b"jinja"}


@pytest.mark.parametrize(
    ("in_config", "files", "plain", "with_tools"),
    [
        ("config", {}, "config", "config"),
        ("config", JSON_FILE, "json", "json"),
        ("config", JSON_FILE | JINJA_FILE, "jinja", "jinja"),
        (named("rag", "tool_use", "default"), {}, "default", "tool_use"),
        (named("default", "tool_use"), JINJA_FILE, "jinja", "jinja"),
        (None, JINJA_FILE | {"additional_chat_templates/tool_use.jinja": b"more"}, "jinja", "more"),
        (None, {"chat_template.jinja": b"\xef\xbb\xbfa\r\nb\r\n"}, "a\nb", "a\nb"),
    ],
)
def test_which_template_is_used(open_model, in_config, files, plain, with_tools):
    template = open_model(in_config, files)
    assert (template.render(HI), template.render(HI, tools=[{}])) == (plain, with_tools)


@pytest.mark.parametrize(
    ("in_config", "files", "status", "words"),
    [
        (None, {}, UNSUPPORTED, "no chat template"),
        (5, {}, BAD_FILE, "tokenizer_config.json: chat_template: expected a string"),
        ("\n{{", {}, BAD_FILE, "tokenizer_config.json: chat_template: line 2"),
        (named("rag"), {}, BAD_FILE, "default"),
        ([{}], {}, BAD_FILE, "entry 0"),
        ("fine", {"chat_template.jinja": b"{% if"}, BAD_FILE, "chat_template.jinja: line 1"),
        ("fine", {"chat_template.jinja": b""}, BAD_FILE, "empty"),
        ("fine", {"chat_template.jinja": "a\né".encode("cp1252")}, BAD_FILE, "line 2: this is not"),
        ("fine", {"chat_template.jinja": "a".encode("utf-16")}, BAD_FILE, "not UTF-8"),
        ("fine", {"chat_template.json": b"{"}, BAD_FILE, "chat_template.json"),
    ],
)
def test_a_broken_template_is_never_passed_over(open_model, in_config, files, status, words):
    with pytest.raises(KeelError, match=re.escape(words)) as failure:
        open_model(in_config, files)
    assert failure.value.status == status
