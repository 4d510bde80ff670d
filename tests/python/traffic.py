"""Requests of every kind for a tiny model, each with what it gets when it runs alone."""

import random

from agent_models import READ, AgentModel, chat_tools
from program import batch, user
from serving import ALONE
from streams import essence, joined

SCHEMA = {
    "type": "object",
    "properties": {"on": {"type": "boolean"}, "word": {"type": "string", "maxLength": 30}},
    "required": ["on", "word"],
    "additionalProperties": False,
}
FORMAT = {"type": "json_schema", "json_schema": {"name": "flag", "schema": SCHEMA}}
# vllm-router would drop `strict`, and so change the prompt.
TOOLS = chat_tools({"name": READ["name"], "parameters": READ["parameters"]})
PENALTIES = {"repetition_penalty": 1.5, "presence_penalty": 1, "frequency_penalty": 2}


def path_of(request):
    return "/v1/chat/completions" if "messages" in request else "/v1/completions"


def make_request(model, number, longest):
    """At this temperature the model leaves its scripts, and writes broken characters too."""
    draw = random.Random(number)
    text = f"topic {draw.randrange(6)} " * 4 + "".join(draw.choices("abc é", k=draw.randrange(40)))
    chat = {"messages": user(text), "chat_template_kwargs": {"enable_thinking": False}}
    kinds = [
        {"prompt": text, "ignore_eos": True},
        {"prompt": text, "logprobs": 1, "echo": True},
        {"prompt": text, "stop": ["ab", "e\n", "Q"], **PENALTIES},
        chat | {"n": 3, "top_k": 40, "cache_salt": str(number % 3), "ignore_eos": True},
        chat | {"response_format": FORMAT, "logprobs": True, **PENALTIES},
        {"messages": user(text), "tools": TOOLS, **model.says("reads")},
    ]
    return {
        "max_tokens": draw.randrange(longest // 4, longest),
        "temperature": 20,
        "seed": number,
        "stream": draw.random() < 0.6,
        "return_token_ids": True,
        "return_logits_hash": draw.random() < 0.7,
    } | kinds[number % len(kinds)]


class Traffic:
    def __init__(self, build, folder, count, longest):
        self.model = AgentModel(folder, "json")
        self.requests = [make_request(self.model, number, longest) for number in range(count)]
        replies = batch(build, folder, self.requests, *ALONE, "--max-model-len=8192")
        self.expected = [[*map(essence, reply["choices"])] for reply in replies]


def choices_from(server, request):
    reply = server.complete(request)
    if request["stream"]:
        return [essence(choice) for _, choice in sorted(joined(reply.chunks()).items())]
    return [*map(essence, reply.json()["choices"])]
