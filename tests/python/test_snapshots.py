"""A chat with a hybrid model reuses its earlier turns."""

import json

import torch
import transformers
from program import ID, VOCABULARY, batch, write_tokenizer

PAGE = 16

# As Qwen's does, it opens a thought that later turns do not show.
TEMPLATE = (
    "{% for m in messages %}<|turn|>{{ m.role }} {{ m.content }}<|x|>{% endfor %}"
    "{% if add_generation_prompt %}<|turn|>assistant <think>let me see about that{% endif %}"
)
# As Qwen's does, it has a format for tools, and shows only the thoughts since the last question.
AGENT_TEMPLATE = (
    '{# tools <tool_call> "arguments" #}'
    "{% for m in messages %}<|turn|>{{ m.role }} "
    "{% if not messages[loop.index0:] | selectattr('role', 'eq', 'user') | list %}"
    "{{ m.reasoning_content }}{% endif %}{{ m.content | trim }}<|x|>{% endfor %}<|turn|>assistant "
)


def write_hybrid(folder, template=TEMPLATE):
    config = transformers.Qwen3_5TextConfig(
        vocab_size=VOCABULARY,
        hidden_size=32,
        intermediate_size=48,
        num_hidden_layers=2,
        layer_types=["linear_attention", "full_attention"],
        num_attention_heads=2,
        num_key_value_heads=1,
        head_dim=16,
        linear_num_key_heads=1,
        linear_num_value_heads=2,
        linear_key_head_dim=8,
        linear_value_head_dim=8,
        max_position_embeddings=2048,
        initializer_range=0.2,
    )
    torch.manual_seed(0)
    transformers.Qwen3_5ForCausalLM(config).save_pretrained(folder)
    write_tokenizer(folder)
    settings = {"eos_token": "</s>", "chat_template": template}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


def chat(*texts):
    roles = ["system", *["user", "assistant"] * len(texts)]
    messages = [{"role": role, "content": text} for role, text in zip(roles, texts, strict=False)]
    extras = {"temperature": 0, "logprobs": True, "return_token_ids": True, "ignore_eos": True}
    return {"messages": messages, "max_tokens": 20, **extras}


def test_reuse_reaches_the_last_unchanged_message(build, tmp_path):
    write_hybrid(tmp_path)
    turns = ["be brief. " * 100, *[f"{word} of some length " * 3 for word in "abcde"]]
    # Each chat, with the number of its messages that an earlier one had too.
    chats = [
        (chat(*turns[:2]), 0),
        (chat(*turns[:4]), 2),
        (chat(*turns[:6]), 4),
        (chat(*turns[:5], "an edited question"), 5),
        (chat(turns[0], "a new chat"), 1),
    ]
    requests = [request for request, _ in chats]
    warm = batch(build, tmp_path, requests, "--max-num-seqs=1")
    cold = batch(build, tmp_path, requests, "--no-enable-prefix-caching")
    for (_, shared), answer, expected in zip(chats, warm, cold, strict=True):
        assert answer["choices"] == expected["choices"]
        prompt = answer["prompt_token_ids"]
        ends = [0] + [place + 1 for place, token in enumerate(prompt) if token == ID["<|x|>"]]
        cached = answer["usage"]["prompt_tokens_details"]["cached_tokens"]
        assert cached == ends[shared] // PAGE * PAGE


def test_the_question_after_a_loop_of_tool_calls_reuses_the_chat_before_it(build, tmp_path):
    write_hybrid(tmp_path, AGENT_TEMPLATE)
    requests = [chat("be brief. " * 5, "a document " * 20, "noted", " fix it ")]
    step = [
        {"role": "assistant", "content": "reading", "reasoning_content": "let me see " * 3},
        {"role": "tool", "content": "try to fix it once more " * 2},
    ]
    for messages in [*[step] * 8, [step[0], {"role": "user", "content": "thanks"}]]:
        requests.append(requests[-1] | {"messages": requests[-1]["messages"] + messages})
    last = batch(build, tmp_path, requests, "--max-num-seqs=1", "--num-state-slots=12")[-1]
    ends = [i + 1 for i, token in enumerate(last["prompt_token_ids"]) if token == ID["<|x|>"]]
    assert last["usage"]["prompt_tokens_details"]["cached_tokens"] == ends[3] // PAGE * PAGE
