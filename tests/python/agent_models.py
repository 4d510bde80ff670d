"""Tiny models, one for each format of tool calls, that give whichever reply a request names."""

import json
from itertools import pairwise

import numpy as np
from program import CONTROL
from serving import write_attentive_model
from small_vocabulary import ADDED, byte_alphabet
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

FORMATS = ["json", "xml", "llama", "generic"]
THINKERS = ["json", "xml"]


def function(name, strict=False, **properties):
    schema = {"type": "object", "properties": properties, "required": list(properties)}
    return {"name": name, "parameters": schema, "strict": strict}


def chat_tools(*functions):
    return [{"type": "function", "function": each} for each in functions]


STRING = {"type": "string"}
READ, SAVE = function("read", path=STRING), function("save", text=STRING)
EDIT = function(
    "edit", old=STRING, zip=STRING, tags={"anyOf": [{"type": "array"}, {"type": "null"}]}
)
POEM = 'Rain "falls"\non the keel, and on\nthe sea — all day.'
EDITED = {"tags": [1, 2], "zip": "00123", "old": "  x = 1 </parameter> b\n"}
THOUGHT = "check the unit"

TEMPLATE = """\
{% if tools %}<|turn|>system {{ tools | tojson }}</s>{% endif %}
{% for m in messages %}<|turn|>{{ m.role }} THOUGHT{{ m.content }}\
{% for c in m.tool_calls or [] %}CALL{% endfor %}</s>{% endfor %}
{% if add_generation_prompt %}<|turn|>assistant OPENING{% endif %}"""
PAST_THOUGHT = "{% if m.reasoning_content %}<think>\n{{ m.reasoning_content }}\n</think>{% endif %}"
NO_THOUGHT = "{% if enable_thinking is false %}<think>\n\n</think>\n\n"
NAME, ARGUMENTS = "{{ c.function.name }}", "{{ c.function.arguments | tojson }}"


def template(thought, call, opening):
    return TEMPLATE.replace("THOUGHT", thought).replace("CALL", call).replace("OPENING", opening)


TEMPLATES = {
    "json": template(
        PAST_THOUGHT,
        f'<tool_call>\n{{"name": "{NAME}", "arguments": {ARGUMENTS}}}\n</tool_call>',
        NO_THOUGHT + "{% endif %}",
    ),
    "xml": template(
        PAST_THOUGHT,
        f"<tool_call>\n<function={NAME}>\n{{% for k, v in c.function.arguments | items %}}"
        "<parameter={{ k }}>\n{{ v }}\n</parameter>\n{% endfor %}</function>\n</tool_call>",
        NO_THOUGHT + "{% else %}<think>\n{% endif %}",
    ),
    "llama": template(
        "",
        "{% if not loop.first %}{{ raise_exception('one call at a time') }}{% endif %}"
        f'{{"name": "{NAME}", "parameters": {ARGUMENTS}}}',
        "<|start_header_id|>",
    ),
    "generic": "{% for m in messages %}<|turn|>{{ m.role }} {{ m.content }}</s>{% endfor %}"
    "<|turn|>assistant ",
}


def call_text(kind, name, arguments):
    if kind == "xml":
        values = "".join(f"<parameter={k}>\n{v}\n</parameter>\n" for k, v in arguments.items())
        return f"<tool_call>\n<function={name}>\n{values}</function>\n</tool_call>"
    key = "parameters" if kind == "llama" else "arguments"
    text = json.dumps({"name": name, key: arguments}, ensure_ascii=False)
    return text if kind == "llama" else f"<tool_call>\n{text}\n</tool_call>"


def scripts(kind):
    def after_thought(answer, thought=THOUGHT):
        opening = "<think>\n" if kind == "json" else ""
        return f"{opening}{thought}\n</think>\n\n{answer}" if kind in THINKERS else answer

    reads = [call_text(kind, "read", {"path": path}) for path in ["a.txt", "b.txt"]]
    return {
        "reads": after_thought(("; " if kind == "llama" else "\n").join(reads)),
        "answer": after_thought("Both are empty."),
        "poem": after_thought(call_text(kind, "save", {"text": POEM})),
        "edit": after_thought(call_text(kind, "edit", EDITED)),
        "namespaced": after_thought(call_text(kind, "files__read", {"path": "a.txt"})),
        "draft": after_thought("", f"{THOUGHT}\n{reads[0]}"),
        "quote": after_thought("The <tool_call> tag opens a call."),
        "stop": after_thought("4 Q: next", "Q: easy"),
        "sum": after_thought('{"sum": 13}'),
        "plain": "It is 42.",
    }


def unique_pieces(text, taken):
    """Cuts a text into pieces that are no token yet, so that each can say what follows it."""
    pieces, piece = [], ""
    for character in text:
        piece += character
        if len(piece) >= 4 and piece not in taken and piece not in pieces:
            pieces, piece = [*pieces, piece], ""
    while piece:
        piece = pieces.pop() + piece
        if piece not in taken and piece not in pieces:
            pieces, piece = [*pieces, piece], ""
    return pieces


class AgentModel:
    """With `marker_tokens` its markers are control tokens, and it has no scripts."""

    def __init__(self, folder, kind, marker_tokens=False):
        self.folder, self.kind, alphabet = folder, kind, byte_alphabet()
        control = CONTROL + (ADDED if marker_tokens else [])
        self.ids = {piece: i for i, piece in enumerate([*control, *alphabet.values()])}
        self.chains = {}
        for name, text in ({} if marker_tokens else scripts(kind)).items():
            pieces = unique_pieces([alphabet[byte] for byte in text.encode()], self.ids)
            self.chains[name] = [self.ids.setdefault(piece, len(self.ids)) for piece in pieces]
        width = -(-len(self.ids) // 32) * 32
        logits = np.random.default_rng(0).normal(size=(width, width))
        for chain in self.chains.values():
            for before, after in pairwise([*chain, self.ids["</s>"]]):
                logits[before, after] = 60
        write_attentive_model(folder, tokenizer=False, logits=logits)
        tokenizer = Tokenizer(models.BPE(self.ids, []))
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        tokenizer.decoder = decoders.ByteLevel()
        tokenizer.add_special_tokens(control)
        tokenizer.save(str(folder / "tokenizer.json"))
        settings = {"eos_token": "</s>", "chat_template": TEMPLATES[kind]}
        (folder / "tokenizer_config.json").write_text(json.dumps(settings))

    def says(self, name):
        """The fields of a request that start this script."""
        return {"temperature": 0, "logit_bias": {str(self.chains[name][0]): 20}}
