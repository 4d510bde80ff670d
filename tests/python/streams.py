"""What a client does with a stream: joins its chunks, and resumes it when it is cut."""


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
