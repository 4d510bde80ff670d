"""Tools, reasoning and structured output over HTTP, as the official clients see them."""

import json
import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import cache

import anthropic
import jsonschema
import pytest
from agent_models import (
    EDIT,
    EDITED,
    FORMATS,
    POEM,
    READ,
    SAVE,
    STRING,
    THINKERS,
    THOUGHT,
    AgentModel,
    chat_tools,
    function,
)
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from openai.types.responses import Response, ResponseStreamEvent
from program import TIMEOUT, user
from pydantic import TypeAdapter
from serving import serve

PAGE = 16
ASK = user("Read a.txt and b.txt.")
PATHS = [{"path": "a.txt"}, {"path": "b.txt"}]
FLAG = {"type": "boolean"}
FLAG_TOOLS = chat_tools(function("f", on=FLAG), function("g", n={"enum": [1, 2]}))
NO_THINKING = {"enable_thinking": False}
ANTHROPIC_READ = {"name": "read", "input_schema": READ["parameters"]}

every_format = pytest.mark.parametrize("agent", FORMATS, indirect=True)
thinkers = pytest.mark.parametrize("agent", THINKERS, indirect=True)
streamed_or_not = pytest.mark.parametrize("stream", [False, True])


class Agent:
    def __init__(self, model, server):
        self.model, self.server, self.says = model, server, model.says
        self.thought = THOUGHT if model.kind in THINKERS else None

    def post(self, script=None, **fields):
        said = self.says(script) if script else {"seed": 1}
        return self.server.complete({"messages": ASK, "max_tokens": 400, **said, **fields})

    def chat(self, script=None, **fields):
        """The one choice, which must be the same when it is streamed."""
        body = self.post(script, **fields).json()
        choice = ChatCompletion.model_validate(body, strict=True).choices[0]
        chunks = self.post(script, **fields, stream=True).chunks()
        deltas = [ChatCompletionChunk.model_validate(c, strict=True).choices[0] for c in chunks]
        assert deltas[-1].finish_reason == choice.finish_reason
        for name in ["content", "reasoning_content"]:
            joined = "".join(getattr(each.delta, name, "") for each in deltas)
            assert joined == (getattr(choice.message, name, None) or "")
        calls = {}
        for call in [call for each in deltas for call in each.delta.tool_calls or []]:
            parts = [call.id, call.function.name, call.function.arguments]
            before = calls.get(call.index, ["", "", ""])
            calls[call.index] = [a + (b or "") for a, b in zip(before, parts, strict=True)]
        whole = [[c.id, c.function.name, c.function.arguments] for c in calls_in(choice)]
        assert calls == dict(enumerate(whole))
        return choice

    def prompt(self, **fields):
        ids = self.server.request("POST", "/tokenize", fields).json()["tokens"]
        return self.server.request("POST", "/detokenize", {"tokens": ids}).json()["prompt"]


def anthropic_client(server, api_key="none"):
    http = anthropic.DefaultHttpxClient(trust_env=False)
    options = {"max_retries": 0, "timeout": TIMEOUT, "http_client": http}
    return anthropic.Anthropic(base_url=server.url, api_key=api_key, **options)


def calls_in(choice):
    return choice.message.tool_calls or []


def parsed_calls(choice):
    return [(c.function.name, json.loads(c.function.arguments)) for c in calls_in(choice)]


def reasoning_in(choice):
    return getattr(choice.message, "reasoning_content", None)


def typed_events(reply, kind):
    """The events of a stream, each checked against the client's own type."""
    assert reply.headers["Content-Type"].startswith("text/event-stream"), reply.body
    events = re.findall(r"event: (\S+)\ndata: (.*)\n\n", reply.body.decode())
    assert all(json.loads(data)["type"] == name for name, data in events)
    return [adapter(kind).validate_json(data, strict=True) for _, data in events]


@cache
def adapter(kind):
    return TypeAdapter(kind)


def assert_reused(cached, earlier_prompt):
    """All of the earlier prompt, but for the opening of its reply and the rest of a page."""
    assert cached > earlier_prompt - len("<think>\n\n</think>\n\n") - PAGE > 0


@pytest.fixture(scope="module")
def agents(build, tmp_path_factory):
    with ExitStack() as stack:

        @cache
        def start(kind, marker_tokens=False):
            model = AgentModel(tmp_path_factory.mktemp(kind), kind, marker_tokens)
            server = serve(build, model.folder, "--max-model-len=65536")
            return Agent(model, stack.enter_context(server))

        yield start


@pytest.fixture
def agent(request, agents):
    return agents(getattr(request, "param", "json"))


# ---- A tool loop on each route ----


@every_format
@streamed_or_not
def test_a_tool_loop_in_chat_completions(agent, stream, request):
    completions = agent.server.client().chat.completions

    def turn(messages, script):
        extra = agent.says(script) | {"cache_salt": request.node.name}
        fields = {"model": "m", "messages": messages, "tools": chat_tools(READ | {"strict": True})}
        if not stream:
            return completions.create(**fields, extra_body=extra)
        usage = {"include_usage": True}
        with completions.stream(**fields, extra_body=extra, stream_options=usage) as events:
            return events.get_final_completion()

    first = turn(ASK, "reads")
    choice = first.choices[0]
    assert parsed_calls(choice) == [("read", path) for path in PATHS]
    assert (choice.finish_reason, reasoning_in(choice)) == ("tool_calls", agent.thought)
    assert len({call.id for call in calls_in(choice)}) == 2
    results = [{"role": "tool", "tool_call_id": c.id, "content": "-"} for c in calls_in(choice)]
    second = turn([*ASK, choice.message, *results], "answer")
    assert second.choices[0].message.content == "Both are empty."
    assert_reused(second.usage.prompt_tokens_details.cached_tokens, first.usage.prompt_tokens)


@every_format
@streamed_or_not
def test_a_tool_loop_in_responses(agent, stream, request):
    responses = agent.server.client().responses

    def turn(items, script):
        extra = agent.says(script) | {"cache_salt": request.node.name}
        fields = {"model": "m", "input": items, "tools": [{"type": "function", **READ}]}
        if not stream:
            raw = responses.with_raw_response.create(**fields, extra_body=extra)
            return Response.model_validate_json(raw.text, strict=True)
        with responses.stream(**fields, extra_body=extra) as events:
            return events.get_final_response()

    first = turn(ASK, "reads")
    *thoughts, one, two = first.output
    assert [item.content[0].text for item in thoughts] == [THOUGHT] * bool(agent.thought)
    assert [json.loads(call.arguments) for call in [one, two]] == PATHS
    results = [
        {"type": "function_call_output", "call_id": call.call_id, "output": "-"}
        for call in [one, two]
    ]
    second = turn([*ASK, *first.output, *results], "answer")
    assert (second.status, second.output_text) == ("completed", "Both are empty.")
    assert_reused(second.usage.input_tokens_details.cached_tokens, first.usage.input_tokens)


@every_format
@streamed_or_not
def test_a_tool_loop_in_messages(agent, stream, request):
    client = anthropic_client(agent.server).messages

    def turn(messages, script):
        fields = {"model": "m", "max_tokens": 400, "messages": messages, "tools": [ANTHROPIC_READ]}
        fields["thinking"] = {"type": "enabled", "budget_tokens": 100}
        fields["extra_body"] = agent.says(script) | {"cache_salt": request.node.name}
        if not stream:
            body = client.create(**fields).to_json()
            return anthropic.types.Message.model_validate_json(body, strict=True)
        with client.stream(**fields) as events:
            return events.get_final_message()

    first = turn(ASK, "reads")
    *thoughts, one, two = first.content
    assert [block.thinking for block in thoughts] == [THOUGHT] * bool(agent.thought)
    assert (first.stop_reason, [one.input, two.input]) == ("tool_use", PATHS)
    results = [{"type": "tool_result", "tool_use_id": c.id, "content": "-"} for c in [one, two]]
    second = turn([*ASK, {"role": "assistant", "content": first.content}, *user(results)], "answer")
    assert (second.stop_reason, second.content[-1].text) == ("end_turn", "Both are empty.")
    assert_reused(second.usage.cache_read_input_tokens, first.usage.input_tokens)


@every_format
def test_the_three_routes_make_one_prompt(agent):
    call = {"name": "read", "arguments": '{"path": "a.txt"}'}
    tool = {"name": "read", "parameters": READ["parameters"]}
    said = {"role": "assistant", "reasoning": "hm", "tool_calls": [{"id": "c", "function": call}]}
    messages = [*ASK, said, {"role": "tool", "tool_call_id": "c", "content": "RESULT"}]
    items = [
        {"type": "reasoning", "summary": [{"type": "summary_text", "text": "hm"}]},
        {"type": "function_call", "call_id": "c", **call},
        {"type": "function_call_output", "call_id": "c", "output": "RESULT"},
    ]
    blocks = [
        {"type": "thinking", "thinking": "hm", "signature": ""},
        {"type": "tool_use", "id": "c", "name": "read", "input": PATHS[0]},
    ]
    result = user([{"type": "tool_result", "tool_use_id": "c", "content": "RESULT"}])
    turns = [*ASK, {"role": "assistant", "content": blocks}, *result]
    prompt = agent.prompt(messages=messages, tools=chat_tools(tool))
    assert re.search(r'"read".*a\.txt.*read.*a\.txt.*RESULT', prompt, re.DOTALL)
    assert ("<think>\nhm" in prompt) == bool(agent.thought)

    # Only an equal prompt finds all of this one in the cache.
    same = {"max_tokens": 1, "enable_thinking": True}
    chat = agent.post(messages=messages, tools=chat_tools(tool), **same).json()
    bodies = {
        "/v1/responses": {"input": [*ASK, *items], "tools": [{"type": "function", **tool}]},
        "/v1/messages": {"messages": turns, "tools": [ANTHROPIC_READ]},
    }
    for path, body in bodies.items():
        usage = agent.server.request("POST", path, body | same).json()["usage"]
        cached = usage.get("cache_read_input_tokens", 0)
        assert usage["input_tokens"] + cached == chat["usage"]["prompt_tokens"]
        cached = cached or usage["input_tokens_details"]["cached_tokens"]
        assert cached >= chat["usage"]["prompt_tokens"] - PAGE


# ---- Calls ----


@every_format
def test_a_call_cut_at_any_token_says_so(agent):
    forced = {"tools": chat_tools(SAVE), "tool_choice": chat_tools({"name": "save"})[0]}
    whole = agent.chat("poem", **forced)
    assert parsed_calls(whole) == [("save", {"text": POEM})]
    seen = set()
    for limit in range(1, len(agent.model.chains["poem"])):
        cut = agent.chat("poem", **forced, max_tokens=limit)
        assert cut.finish_reason == "length"
        assert not cut.message.content
        # A character that is cut becomes U+FFFD.
        seen |= {call.function.arguments.removesuffix("\ufffd") for call in calls_in(cut)}
    assert all(calls_in(whole)[0].function.arguments.startswith(start) for start in seen)
    assert len(seen) > 5  # arguments come as they are made


@every_format
def test_values_keep_their_text_and_type_in_any_order(agent):
    assert parsed_calls(agent.chat("edit", tools=chat_tools(EDIT))) == [("edit", EDITED)]


@every_format
def test_a_quoted_marker_is_content(agent):
    choice = agent.chat("quote", tools=chat_tools(READ))
    assert choice.message.content == "The <tool_call> tag opens a call."
    assert choice.finish_reason == "stop"


@thinkers
def test_a_call_that_ends_a_thought_counts(agent):
    choice = agent.chat("draft", tools=chat_tools(READ))
    assert (reasoning_in(choice), parsed_calls(choice)) == (THOUGHT, [("read", PATHS[0])])


@every_format
def test_calls_can_be_forbidden_or_limited_to_one(agent):
    tools = chat_tools(READ)
    assert not calls_in(agent.chat("reads", tools=tools, tool_choice="none", max_tokens=60))
    single = agent.chat("reads", tools=tools, parallel_tool_calls=False)
    assert (single.finish_reason, parsed_calls(single)) == ("tool_calls", [("read", PATHS[0])])


@pytest.mark.parametrize("kind", FORMATS)
@pytest.mark.parametrize("marker_tokens", [False, True])
@pytest.mark.parametrize("thinking", [NO_THINKING, {"thinking_token_budget": 5}])
def test_a_model_that_babbles_is_forced_to_call(agents, kind, marker_tokens, thinking):
    agent, named = agents(kind, marker_tokens), chat_tools({"name": "g"})
    subset = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": named}}
    schemas = {tool["function"]["name"]: tool["function"]["parameters"] for tool in FLAG_TOOLS}
    for tool_choice, names in [("required", "fg"), (named[0], "g"), (subset, "g")]:
        fields = {"tools": FLAG_TOOLS, "tool_choice": tool_choice, "parallel_tool_calls": False}
        choice = agent.chat(**fields, **thinking)
        [(name, arguments)] = parsed_calls(choice)
        jsonschema.validate(arguments, schemas[name])
        assert name in names
        assert (choice.finish_reason, choice.message.content) == ("tool_calls", None)


def many_tools(count):
    odd = [
        {"type": "array", "items": STRING, "uniqueItems": True},
        {"type": "string", "pattern": "("},
        {"type": "string", "format": "made-up", "maxLength": 100000},
        {"$ref": "#/nowhere"},
        {"type": "nonesuch"},
        {"type": "integer", "minimum": 5, "maximum": 1},
        {"type": "string", "format": "uri"},
        {"type": "integer", "minimum": -9223372036854776000, "maximum": 2**64 - 1},
        {"type": "object", "additionalProperties": {"not": STRING}},
    ]
    usual = {"path": STRING, "limit": {"type": "integer", "minimum": 1, "maximum": 2000}}
    functions = [function(f"tool{i}", **usual, odd=odd[i % len(odd)]) for i in range(count)]
    whole = [None, {}, "junk", [], STRING, False]
    return functions + [{"name": f"odd{i}", "parameters": each} for i, each in enumerate(whole)]


@every_format
def test_a_tool_that_is_not_strict_never_blocks_a_request(agent):
    reply = agent.post("reads", tools=chat_tools(*many_tools(10), READ)).json()
    assert len(reply["choices"][0]["message"]["tool_calls"]) == 2


# ---- Reasoning ----


@thinkers
def test_the_prompt_says_where_a_reply_starts(agent):
    for fields in [{}, {"enable_thinking": True}, {"reasoning_effort": "low"}]:
        choice = agent.chat("answer", **fields)
        assert (reasoning_in(choice), choice.message.content) == (THOUGHT, "Both are empty.")
    for fields in [
        NO_THINKING,
        {"chat_template_kwargs": NO_THINKING},
        {"reasoning_effort": "none"},
    ]:
        choice = agent.chat("plain", **fields)
        assert (reasoning_in(choice), choice.message.content) == (None, "It is 42.")
    cut = agent.chat("answer", max_tokens=2)
    assert (cut.finish_reason, cut.message.content) == ("length", None)
    assert THOUGHT.startswith(reasoning_in(cut))
    raw = agent.chat("answer", separate_reasoning=False)
    assert raw.message.content.endswith(f"{THOUGHT}\n</think>\n\nBoth are empty.")


@thinkers
def test_stop_strings_pass_over_thinking(agent):
    choice = agent.chat("stop", stop=["Q:", "\n"])
    assert (reasoning_in(choice), choice.message.content) == ("Q: easy", "4 ")


def test_a_budget_closes_the_thought(agents):
    agent = agents("xml", True)
    closing = agent.model.ids["</think>"]
    fields = {"thinking_token_budget": 16, "guided_choice": ["yes", "no"], "return_token_ids": True}
    choice = agent.chat(**fields, logit_bias={closing: -100})
    assert choice.token_ids.index(closing) == 16
    assert choice.message.content in ["yes", "no"]


# ---- Structured output ----


def schema_format(**properties):
    schema = function("", **properties)["parameters"] | {"additionalProperties": False}
    return {"type": "json_schema", "json_schema": {"name": "reply", "schema": schema}}


@pytest.mark.parametrize(
    "properties",
    [
        {},
        {"inner": function("", text={"type": "string", "maxLength": 100000})["parameters"]},
        {"codes": {"type": "array", "items": {"type": "string", "pattern": r"^\d{3}$"}}},
        {"why": FLAG, "answer": FLAG},
        {"seed": {"type": "integer", "minimum": 2**63 - 1, "maximum": 2**64 - 1}},
    ],
)
def test_a_schema_is_enforced_in_its_own_order(agents, properties):
    agent, wanted = agents("generic", True), schema_format(**properties)
    closers = {agent.model.ids[character]: 8 for character in '"]}'}
    value = json.loads(agent.chat(response_format=wanted, logit_bias=closers).message.content)
    jsonschema.validate(value, wanted["json_schema"]["schema"])
    assert list(value) == list(properties)


def test_white_space_cannot_run_on(agents):
    agent = agents("generic", True)
    spaces = {agent.model.ids[piece]: 100 for piece in "ĠĊ"}
    choice = agent.chat(response_format=schema_format(on=FLAG), logit_bias=spaces, max_tokens=64)
    assert (choice.finish_reason, list(json.loads(choice.message.content))) == ("stop", ["on"])


@thinkers
def test_after_thinking_comes_a_call_or_the_schema(agent):
    wanted = schema_format(sum={"type": "integer", "minimum": 0, "maximum": 99})
    for tools in [[], chat_tools(READ)]:
        choice = agent.chat("sum", response_format=wanted, tools=tools)
        assert (reasoning_in(choice), choice.message.content) == (THOUGHT, '{"sum": 13}')
    assert len(calls_in(agent.chat("reads", response_format=wanted, tools=chat_tools(READ)))) == 2
    choice = agent.chat("plain", response_format=wanted, **NO_THINKING)
    jsonschema.validate(json.loads(choice.message.content), wanted["json_schema"]["schema"])


def test_the_other_ways_to_ask_for_a_format(agent):
    post, text = (
        agent.server.request,
        schema_format(on=FLAG)["json_schema"] | {"type": "json_schema"},
    )
    for fields in [{"guided_regex": r"\d{3}"}, {"structured_outputs": {"choice": ["123", "456"]}}]:
        assert re.fullmatch(r"\d{3}", agent.chat(**fields, **NO_THINKING).message.content)
        completion = agent.server.complete({"prompt": "a", **fields}).json()
        assert re.fullmatch(r"\d{3}", completion["choices"][0]["text"])
    any_object = agent.chat("sum", response_format={"type": "json_object"})
    assert any_object.message.content == '{"sum": 13}'
    response = post("POST", "/v1/responses", {"input": "a", "text": {"format": text}} | NO_THINKING)
    message = post("POST", "/v1/messages", {"messages": ASK, "output_config": {"format": text}})
    for reply in [response.json()["output"][0], message.json()]:
        assert list(json.loads(reply["content"][0]["text"])) == ["on"]


BAD_PATTERN = {"type": "string", "pattern": "("}


@pytest.mark.parametrize(
    ("name", "value", "words"),
    [
        ("response_format", schema_format(code=BAD_PATTERN), "schema/properties/code/pattern"),
        ("response_format", schema_format(a={"uniqueItems": True}), "/properties/a/uniqueItems"),
        ("tools", chat_tools(function("f", True, a=BAD_PATTERN)), "tools[0].function.parameters"),
        ("tools", chat_tools({"name": "a>b"}), "tools[0].function.name"),
        ("tool_choice", chat_tools({"name": "nonesuch"})[0], "nonesuch"),
        ("tool_choice", "sometimes", "required"),
        ("guided_regex", "(", "not closed"),
        ("thinking_token_budget", -2, "whole number"),
    ],
)
@streamed_or_not
def test_a_refusal_names_the_place(agent, name, value, words, stream):
    error = agent.post(**{"tools": FLAG_TOOLS, name: value}, stream=stream).error(400)
    assert (error.param, words in error.message) == (name, True), error.message


@thinkers
def test_constrained_replies_are_the_same_alone_and_in_a_crowd(agent):
    short = {"type": "string", "maxLength": 12}
    shapes = [
        {"tools": chat_tools(function("note", text=short)), "tool_choice": "required"},
        {"response_format": schema_format(text=short, on=FLAG)},
    ]
    common = {"thinking_token_budget": 8, "max_tokens": 150, "return_logits_hash": True}
    requests = [{**shape, **common, "seed": seed} for shape in shapes for seed in range(4)]

    def choices(fields):
        return agent.post(**fields).json()["choices"]

    alone = [choices(fields) for fields in requests]
    with ThreadPoolExecutor(len(requests)) as pool:
        assert list(pool.map(choices, requests)) == alone
    assert len({each[0]["logits_hash"] for each in alone}) == len(requests)


# ---- What Codex and Claude Code send ----


def test_responses_events_with_a_namespace_and_a_hosted_tool(agent):
    read = {"type": "function", **READ}
    space = {"type": "namespace", "name": "files", "description": "", "tools": [read]}
    tools = [{"type": "function", **SAVE}, space, {"type": "web_search"}]

    def events_of(items, script, **fields):
        body = {"input": items, "tools": tools, "stream": True, "store": False, **fields}
        reply = agent.server.request("POST", "/v1/responses", body | agent.says(script))
        events = typed_events(reply, ResponseStreamEvent)
        assert [event.sequence_number for event in events] == list(range(len(events)))
        done = [event.item for event in events if event.type == "response.output_item.done"]
        assert done == events[-1].response.output
        return events

    last = events_of(ASK, "namespaced")[-1]
    call = last.response.output[-1]
    assert (last.type, call.namespace, call.name) == ("response.completed", "files", "read")
    assert "web_search" in last.response.warning
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "-"}
    events = events_of([*ASK, call.to_dict(), result], "answer")
    deltas = [event.delta for event in events if event.type == "response.output_text.delta"]
    assert "".join(deltas) == "Both are empty."
    cut = events_of(ASK, "answer", max_output_tokens=3)[-1]
    assert (cut.type, cut.response.output[0].status) == ("response.incomplete", "incomplete")
    stored = {"input": "a", "previous_response_id": "resp_1"}
    error = agent.server.request("POST", "/v1/responses", stored).error(400)
    assert error.param == "previous_response_id"


def test_messages_events_and_their_token_count(agent):
    body = {"messages": ASK, "tools": [ANTHROPIC_READ], "thinking": {"type": "adaptive"}}
    count = agent.server.request("POST", "/v1/messages/count_tokens?beta=true", body).json()
    counted = anthropic_client(agent.server).messages.count_tokens(model="m", **body)
    streamed = body | agent.says("reads") | {"stream": True}
    reply = agent.server.request("POST", "/v1/messages?beta=true", streamed)
    events = typed_events(reply, anthropic.types.RawMessageStreamEvent)
    order = " ".join(event.type.removeprefix("content_block_") for event in events)
    assert re.fullmatch(r"message_start (start (delta )+stop ){3}message_delta message_stop", order)
    usage = events[-2].usage
    total = usage.input_tokens + usage.cache_read_input_tokens
    assert total == count["input_tokens"] == counted.input_tokens
    assert agent.server.request("HEAD", "/").status == 200
    assert agent.server.request("POST", "/v1/nonesuch", {}).error(404).code == "unknown_url"


def test_a_billing_line_and_late_reminders_leave_the_cache_alone(agent):
    def usage_of(number, messages, **marks):
        billing = {"type": "text", "text": f"x-anthropic-billing-header: cch={number};"}
        system = [billing, {"type": "text", "text": "Be brief. " * 100, **marks}]
        body = {"system": system, "messages": messages, "max_tokens": 1}
        return agent.server.request("POST", "/v1/messages", body).json()["usage"]

    first = usage_of(1, ASK, cache_control={"type": "ephemeral"})
    later = [{"role": "assistant", "content": "No."}, {"role": "system", "content": "Try."}, *ASK]
    second = usage_of(2, ASK + later)
    assert_reused(second["cache_read_input_tokens"], first["input_tokens"])


def test_anthropic_s_key_and_errors(build, agent):
    with serve(build, agent.model.folder, "--api-key=right", "--max-model-len=64") as server:

        def send(key, **fields):
            fields = {"model": "m", "max_tokens": 1, "messages": user("a"), **fields}
            return anthropic_client(server, key).messages.create(**fields)

        assert send("right").stop_reason == "max_tokens"
        image = {"type": "image", "source": {"type": "base64", "data": ""}}
        for key, fields, kind, words in [
            ("wrong", {}, "authentication_error", "key"),
            ("right", {"system": "a" * 99}, "invalid_request_error", "prompt is too long"),
            ("right", {"messages": user([image])}, "invalid_request_error", "'image'"),
        ]:
            with pytest.raises(anthropic.APIStatusError, match=words) as caught:
                send(key, **fields)
            body = anthropic.types.ErrorResponse.model_validate(caught.value.body, strict=True)
            assert body.error.type == kind
