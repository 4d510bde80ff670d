"""The prompts that conversations become on each route, and the words in which they are refused."""

import json
from contextlib import ExitStack
from functools import cache

import pytest
from agent_models import READ, TEMPLATES, AgentModel, chat_tools
from program import user
from serving import serve

ASK = user("Read a.txt.")
CALL = {"name": "read", "arguments": '{"path": "a.txt"}'}
SYSTEM = {"role": "system", "content": "Be brief."}

TAKE_TURNS = """\
{% for m in messages | rejectattr('role', 'equalto', 'system') %}\
{% if m.role != ['user', 'assistant'][loop.index0 % 2] %}{{ raise_exception('take turns') }}\
{% endif %}{% endfor %}"""
REFUSE_SYSTEM = "{% if messages[0].role == 'system' %}{{ raise_exception('no system') }}{% endif %}"
DROP_SYSTEM = "{% set messages = messages | rejectattr('role', 'equalto', 'system') | list %}"
OWN_TEMPLATES = {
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
