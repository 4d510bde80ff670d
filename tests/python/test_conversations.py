"""The prompts that conversations become on each route, and the words in which they are refused."""

import json
from contextlib import ExitStack
from functools import cache

import pytest
from agent_models import READ, TEMPLATES, AgentModel, chat_tools, function
from program import user
from serving import serve

ASK = user("Read a.txt.")
CALL = {"name": "read", "arguments": '{"path": "a.txt"}'}

TAKE_TURNS = """\
{% for m in messages | rejectattr('role', 'equalto', 'system') %}\
{% if m.role != ['user', 'assistant'][loop.index0 % 2] %}{{ raise_exception('take turns') }}\
{% endif %}{% endfor %}"""
REFUSE_SYSTEM = "{% if messages[0].role == 'system' %}{{ raise_exception('no system') }}{% endif %}"
DROP_SYSTEM = "{% set messages = messages | rejectattr('role', 'equalto', 'system') | list %}"
OWN_TEMPLATES = {
    "quoting": "{{ raise_exception(messages | tojson) }}",
    "strict": TAKE_TURNS + TEMPLATES["generic"],
    "refuses system": REFUSE_SYSTEM + TAKE_TURNS + TEMPLATES["generic"],
    "drops system": DROP_SYSTEM + TAKE_TURNS + TEMPLATES["generic"],
}


@pytest.fixture(scope="module")
def servers(build, tmp_path_factory):
    """Gives a server whose model has the template of this name."""
    with ExitStack() as stack:

        @cache
        def start(name):
            folder = AgentModel(tmp_path_factory.mktemp("model"), "generic", True).folder
            settings = {"eos_token": "</s>", "chat_template": (TEMPLATES | OWN_TEMPLATES)[name]}
            (folder / "tokenizer_config.json").write_text(json.dumps(settings))
            return stack.enter_context(serve(build, folder, "--max-model-len=4096"))

        yield start


def assistant(content, **fields):
    return [{"role": "assistant", "content": content, **fields}]


def rendered(server, route, **body):
    ids = server.request("POST", f"/v1/{route}/render", body).json()["token_ids"]
    return server.request("POST", "/detokenize", {"tokens": ids}).json()["prompt"]


# ---- The generic format ----

HISTORY = [
    *ASK,
    *assistant(None, tool_calls=[{"id": "c", "function": CALL}]),
    {"role": "tool", "tool_call_id": "c", "content": "RESULT"},
]


@pytest.mark.parametrize("template", ["generic", "strict"])
def test_a_history_keeps_its_calls_without_tools(servers, template):
    server = servers(template)
    bare = rendered(server, "chat/completions", messages=HISTORY)
    assert bare.startswith("<|turn|>user Read a.txt.</s><|turn|>assistant <tool_call>\n")
    instructed = rendered(server, "chat/completions", messages=HISTORY, tools=chat_tools(READ))
    assert instructed.startswith("<|turn|>system You can call")
    assert instructed.endswith(bare)


@pytest.mark.parametrize("template", ["refuses system", "drops system"])
def test_without_a_system_role_the_user_describes_the_tools(servers, template):
    prompt = rendered(
        servers(template), "chat/completions", messages=HISTORY, tools=chat_tools(READ)
    )
    assert prompt.startswith("<|turn|>user You can call")
    assert f"{json.dumps(READ)}\n\nRead a.txt.</s><|turn|>assistant <tool_call>" in prompt


@pytest.mark.parametrize("template", ["refuses system", "drops system"])
def test_without_a_system_role_the_user_says_the_system_message(servers, template):
    server = servers(template)
    system, user = {"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi"}
    joined = user | {"content": "Be brief.\n\nHi"}
    assert rendered(server, "chat/completions", messages=[system, user]) == rendered(
        server, "chat/completions", messages=[joined]
    )


@pytest.mark.parametrize("tools", [[], chat_tools(READ)])
@pytest.mark.parametrize(
    ("last", "place"),
    [
        ([{"role": "human", "content": "a"}], "messages[4].role"),
        (assistant("", tool_calls=[{"function": {}}]), "messages[4].tool_calls[0].function.name"),
    ],
)
def test_a_fault_in_a_rewritten_history_keeps_its_place(servers, tools, last, place):
    body = {"messages": [*HISTORY, HISTORY[-1], *last], "tools": tools}
    assert servers("generic").complete(body).error(400).message.startswith(place)


# ---- Messages ----

USE = {"type": "tool_use", "id": "c", "name": "read", "input": {}}
THINKING = {"type": "thinking", "thinking": "hm", "signature": ""}


def text(words):
    return {"type": "text", "text": words}


def result(**fields):
    return {"type": "tool_result", "tool_use_id": "c", **fields}


def post(server, route, **body):
    start = {"messages": ASK} if route.startswith("messages") else {"input": "a"}
    return server.request("POST", f"/v1/{route}", start | {"max_tokens": 1} | body)


def refusal(server, route, **body):
    reply = post(server, route, **body)
    assert reply.status == 400, reply.body
    return json.loads(reply.body)["error"]["message"]


@pytest.fixture
def turns(servers):
    """Gives the role and the text of each message that reaches a template."""

    def turns_of(*messages):
        quoted = refusal(
            servers("quoting"), "messages", messages=[m for each in messages for m in each]
        )
        return [(m["role"], m["content"]) for m in json.loads(quoted[quoted.index("[{") :])]

    return turns_of


def test_messages_of_one_role_are_one_turn(turns):
    merged = turns(user("a"), user("b"), assistant("c"), assistant([text("d")]), user("e"))
    assert merged == [("user", "a\nb"), ("assistant", "c\nd"), ("user", "e")]
    loop = turns(ASK, assistant("c"), assistant([USE]), user("d"), user([result(content="R")]))
    assert loop[1][1].startswith("c\n<tool_call>")
    assert loop[2:] == [("user", "<tool_response>\nR\n</tool_response>\nd")]


@pytest.mark.parametrize("nothing", [[], ""])
def test_an_empty_message_is_a_turn_only_if_it_is_the_user_s(turns, nothing):
    assert turns(ASK, assistant("b"), user(nothing))[1:] == [("assistant", "b"), ("user", "")]
    assert turns(ASK, assistant(nothing), user("c")) == turns(ASK, user("c"))
    assert turns(ASK, assistant(nothing)) == turns(ASK)


@pytest.mark.parametrize(
    ("fields", "lines"),
    [
        ({"is_error": True}, "Error: the call failed."),
        ({"status": "failed", "content": "R"}, "Error: the call failed.\nR"),
        ({"is_error": False, "content": "R"}, "R"),
        ({"content": [{"type": "tool_reference", "tool_name": "save"}]}, "save"),
    ],
)
def test_what_a_result_says(turns, fields, lines):
    last = turns(ASK, assistant([USE]), user([result(**fields)]))[-1]
    assert last == ("user", f"<tool_response>\n{lines}\n</tool_response>")


def test_the_work_of_anthropic_s_tools_is_skipped(turns):
    search = USE | {"type": "server_tool_use", "name": "web_search"}
    found = result(content=[]) | {"type": "web_search_tool_result"}
    assert turns(ASK, assistant([search, found, text("b")]), ASK) == turns(ASK, assistant("b"), ASK)


@pytest.mark.parametrize("kind", ["enabled", "adaptive", "between_tools", "disabled"])
def test_each_type_of_thinking(servers, kind):
    def count(**fields):
        return post(servers("json"), "messages/count_tokens", **fields).json()

    assert count(thinking={"type": kind}) == count(enable_thinking=kind != "disabled")


def test_json_cannot_follow_a_prefill(servers):
    server, schema = servers("json"), {"type": "object"}
    prefill = {"messages": [*ASK, *assistant("{")], "max_tokens": 4}
    wanted = {"format": {"type": "json_schema", "schema": schema}}
    message = refusal(server, "messages", **prefill, output_config=wanted)
    assert message.startswith("output_config.format does not go with a last message")
    chat = prefill | {"continue_final_message": True, "separate_reasoning": False}
    for name, value in [("response_format", {"type": "json_object"}), ("guided_json", schema)]:
        assert server.complete(chat | {name: value}).error(400).param == name
    rest = server.complete(chat | {"guided_choice": ["}"]}).json()
    assert rest["choices"][0]["message"]["content"] == "}"


# ---- Responses ----

FUNCTION = {"type": "function", **READ}
FREEFORM = {"type": "custom", "name": "patch"}


def reasoning(*pieces):
    return {"type": "reasoning", "summary": [{"type": "summary_text", "text": p} for p in pieces]}


def test_items_of_one_role_are_one_turn(servers):
    answer = [reasoning("x"), *assistant("c"), reasoning("y"), *assistant("d")]
    items = [{"role": "developer", "content": "D"}, *user("a"), *user("b"), *answer, *user("e")]
    prompt = rendered(servers("strict"), "responses", instructions="I", input=items)
    wanted = ["", "system I\n\nD</s>", "user a\nb</s>", "assistant c\nd</s>", "user e</s>"]
    assert prompt.split("<|turn|>")[:-1] == wanted


def test_a_history_keeps_freeform_calls_and_loses_built_in_ones(servers):
    call = {"type": "custom_tool_call", "call_id": "c", "name": "patch", "input": "+a"}
    output = {"type": "custom_tool_call_output", "call_id": "c", "output": "RESULT"}
    kinds = ["web_search_call", "file_search_call", "shell_call_output", "mcp_list_tools"]
    built_in = [{"type": kind} for kind in kinds]
    prompt = rendered(servers("json"), "responses", input=[*ASK, *built_in, call, output])
    assert '{"name": "patch", "arguments": {"input": "+a"}}' in prompt
    assert "tool RESULT" in prompt
    assert prompt == rendered(servers("json"), "responses", input=[*ASK, call, output])


def allowed(mode, *tools):
    return {"type": "allowed_tools", "mode": mode, "tools": tools}


def test_allowed_tools_may_name_skipped_ones(servers):
    def kinds_of_output(choice):
        tools = [{"type": "function", "name": "stop"}, FREEFORM]
        fields = {"max_tokens": 60, "parallel_tool_calls": False, "seed": 1}
        reply = post(servers("generic"), "responses", tools=tools, tool_choice=choice, **fields)
        return [item["type"] for item in reply.json()["output"]]

    stop = {"type": "function", "name": "stop"}
    assert kinds_of_output(allowed("required", stop, FREEFORM)) == ["function_call"]
    assert kinds_of_output(allowed("auto", FREEFORM)) == ["message"]


# ---- Refusals ----

SEARCH, ANTHROPIC_SEARCH = {"type": "web_search"}, {"type": "web_search_20250305", "name": "find"}


@pytest.mark.parametrize(
    ("route", "tools", "choice"),
    [
        ("messages", [ANTHROPIC_SEARCH], {"type": "any"}),
        ("messages", [{"name": "read"}, ANTHROPIC_SEARCH], {"type": "tool", "name": "find"}),
        ("responses", [SEARCH], "required"),
        ("responses", [FUNCTION, SEARCH], SEARCH),
        ("responses", [FUNCTION, FREEFORM], FREEFORM),
        ("responses", [FUNCTION, FREEFORM], allowed("required", FREEFORM)),
    ],
)
def test_a_skipped_tool_cannot_be_forced(servers, route, tools, choice):
    assert "Keel skips" in refusal(servers("json"), route, tools=tools, tool_choice=choice)


LOOSE = function("f", True, a={"uniqueItems": True})
LOOSE_TOOL = {"name": "f", "strict": True, "input_schema": LOOSE["parameters"]}
LOOSE_FORMAT = {"type": "json_schema", "schema": LOOSE["parameters"]}
SPACE = {"type": "namespace", "name": "n", "tools": [FUNCTION, {"type": "function", **LOOSE}]}
HUMAN = [{"role": "human", "content": "a"}]
IMAGE = {"type": "image"}


@pytest.mark.parametrize(
    ("fields", "start"),
    [
        ({"tools": [ANTHROPIC_SEARCH, {"name": "a"}, LOOSE_TOOL]}, "tools[2].input_schema/prop"),
        ({"tools": [ANTHROPIC_SEARCH, {"name": "a>b"}]}, "tools[1].name must"),
        ({"system": "s", "messages": HUMAN}, "messages[0] must have the role"),
        (
            {"system": "s", "messages": assistant([{"type": "tool_use"}])},
            "messages[0] has a tool_use",
        ),
        ({"messages": user([USE])}, "messages[0] has a tool_use block, so its role"),
        ({"messages": ASK + user([result(content=[IMAGE])])}, "messages[1] has a block"),
        ({"messages": ASK + assistant([THINKING]) * 257}, "messages[257] is past the limit of 256"),
        ({"messages": ASK + assistant([THINKING] * 257)}, "messages[1] is past the limit of 256"),
        ({"output_config": {"format": LOOSE_FORMAT}}, "output_config.format.schema/properties"),
        ({"output_format": LOOSE_FORMAT}, "output_format.schema/properties"),
        ({"output_format": {"type": "xml"}}, "output_format must"),
        ({"stop_sequences": [""]}, "stop_sequences must"),
        ({"thinking": {"type": "enabled", "budget_tokens": -5}}, "thinking.budget_tokens must"),
        *[({"thinking": value}, "thinking must") for value in [False, "disabled", {}]],
    ],
)
def test_a_refused_message_names_what_was_sent(servers, fields, start):
    assert refusal(servers("json"), "messages", **fields).startswith(start)


@pytest.mark.parametrize(
    ("fields", "param", "start"),
    [
        ({"tools": [SEARCH, SPACE]}, "tools", "tools[1].tools[1].parameters/properties"),
        ({"instructions": "s", "input": HUMAN}, "input", "input[0] must have the role"),
        ({"input": []}, "input", "input must"),
        ({"input": {}}, "input", "input must"),
        ({"input": [*ASK, reasoning(*"a" * 257)]}, "input", "input[1] is past the limit of 256"),
        ({"text": {"format": LOOSE_FORMAT}}, "text.format", "text.format.schema/properties"),
        ({"max_output_tokens": -1}, "max_output_tokens", "max_output_tokens must"),
        ({"max_tokens": -1}, "max_tokens", "max_tokens must"),
        ({"reasoning": {"effort": 1}}, "reasoning.effort", "reasoning.effort must"),
    ],
)
def test_a_refused_response_names_what_was_sent(servers, fields, param, start):
    error = post(servers("json"), "responses", **fields).error(400)
    assert (error.param, error.message[: len(start)]) == (param, start)


def test_the_routes_that_only_tokenize_name_what_was_sent(servers):
    server = servers("json")
    assert refusal(server, "responses/render", input=[]).startswith("input must")
    assert refusal(server, "messages/count_tokens", stop_sequences=[1]).startswith("stop_sequences")
