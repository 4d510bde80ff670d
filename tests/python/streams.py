"""What a client does with a stream: joins its chunks, and resumes it when it is cut."""

import json
from contextlib import suppress
from http.client import IncompleteRead


def merge(whole, part):
    """Adds a chunk's choice to what has come before it."""
    for name, value in part.items():
        if name == "tool_calls" and isinstance(value, list):
            merge(whole.setdefault(name, {}), {call["index"]: call for call in value})
        elif isinstance(value, dict):
            merge(whole.setdefault(name, {}), value)
        elif isinstance(value, list | str) and whole.get(name) is not None:
            whole[name] = whole[name] + value
        elif value is not None:
            whole[name] = value


def joined(chunks):
    """The choices of a stream by their indices. What a stream repeats comes out doubled."""
    choices = {}
    for choice in (choice for chunk in chunks for choice in chunk["choices"]):
        merge(choices.setdefault(choice["index"], {}), choice)
    return choices


def resumption(request, chunks, index):
    """The request that continues one choice of the chunks received."""
    if not chunks:
        return request | {"choice_index": index}
    received = joined(chunks).get(index, {}).get("token_ids", [])
    seed = chunks[0]["seed"]
    return request | {"seed": seed, "choice_index": index, "resume_token_ids": received}


def essence(choice):
    """All that must be equal in a whole response's choice and in one that is joined from chunks."""
    message = choice.get("message") or choice.get("delta", {})
    calls = message.get("tool_calls", [])
    calls = calls.values() if isinstance(calls, dict) else calls
    names = ["text", "token_ids", "logprobs", "finish_reason", "stop_reason", "logits_hash"]
    return (
        [choice.get(name) for name in names],
        [message.get(name) or "" for name in ["role", "content", "reasoning_content"]],
        [(call["id"], call["function"]) for call in calls],
    )


def read_chunks(response):
    """Gives the chunks of a stream until it ends or breaks off. Half an event does not count."""
    with suppress(IncompleteRead, ConnectionError):
        while (line := response.readline()).endswith(b"\n") and line != b"data: [DONE]\n":
            if line.startswith(b"data: "):
                yield json.loads(line.removeprefix(b"data: "))


def complete_cut_stream(server, request, chunks):
    """The essence of each choice, after resuming those that the chunks leave unfinished."""
    choices = []
    for index in range(request.get("n", 1)):
        received = chunks
        if "finish_reason" not in joined(chunks).get(index, {}):
            received = chunks + server.complete(resumption(request, chunks, index)).chunks()
        choices.append(essence(joined(received)[index]))
    return choices
