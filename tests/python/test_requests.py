"""What requests mean, through keel batch."""

import json

import numpy as np
import pytest
from openai.types import Completion, ErrorObject
from openai.types.chat import ChatCompletion
from program import (
    CONTEXT,
    ID,
    VOCABULARY,
    batch,
    keel,
    scripted_logits,
    user,
    write_scripted_model,
)
from tokenizers import Tokenizer

GREEDY = {"temperature": 0}
SAMPLED = {"prompt": "q", "temperature": 9, "ignore_eos": True, "return_token_ids": True}


@pytest.fixture
def ask(build, scripted):
    """Answers one request, and checks the answer against the official client's types."""

    def answer(*flags, model=scripted, **request):
        (reply,) = batch(build, model, [request], *flags)
        checked = json.loads(json.dumps(reply))
        if request.get("echo") and "logprobs" in request:
            # OpenAI sends null for a prompt's first token too, although its types have none.
            for choice in checked["choices"]:
                assert choice["logprobs"]["token_logprobs"].pop(0) is None
                assert choice["logprobs"]["top_logprobs"].pop(0) is None
        shape = ChatCompletion if "messages" in request else Completion
        shape.model_validate(checked, strict=True)
        return reply

    return answer


def only(reply):
    (choice,) = reply["choices"]
    return choice


def ids(reply):
    return [choice["token_ids"] for choice in reply["choices"]]


def expected_logprobs():
    logits = scripted_logits()
    return logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)


def test_chat(ask, scripted):
    reply = ask(messages=user("hi"), return_token_ids=True, **GREEDY)
    assert only(reply)["message"] == {"role": "assistant", "content": "Hello there"}
    assert only(reply)["finish_reason"] == "stop"
    assert ids(reply) == [[ID["Hello"], ID["▁there"], ID["</s>"]]]
    count = len(reply["prompt_token_ids"])
    assert reply["usage"] == {
        "prompt_tokens": count,
        "completion_tokens": 3,
        "total_tokens": count + 3,
        "prompt_tokens_details": {"cached_tokens": 0},
    }
    assert reply["model"] == str(scripted)


def test_lengths(ask):
    def produced(*flags, **request):
        reply = ask(*flags, prompt=[ID["z"]], **GREEDY, **request)
        assert only(reply)["finish_reason"] == "length"
        return reply["usage"]["completion_tokens"]

    assert produced() == produced(max_tokens=None) == 16
    assert produced("--max-tokens=3") == 3
    assert produced("--max-tokens=3", max_tokens=0) == 0
    assert produced(max_tokens=9, max_completion_tokens=2.0) == 2
    assert produced(max_tokens=10**12) == CONTEXT - 1


def test_chat_stops_on_every_end_token(ask):
    for token in [5, 6, 7]:  # config.json, generation_config.json, the tokenizer
        forced = {"messages": user("hi"), "logit_bias": {token: 100}, "return_token_ids": True}
        assert ids(ask(**forced)) == [[token]]
        assert ids(ask(**forced, ignore_eos=True, max_tokens=2)) == [[token, token]]


@pytest.mark.parametrize("prompt", [{"prompt": "q"}, {"messages": user("q")}])
@pytest.mark.parametrize(
    ("name", "default", "off"), [("top_p", 0.8, 1), ("top_k", 3, 0), ("temperature", 5, 0)]
)
def test_request_then_flag_then_model(ask, tmp_path, prompt, name, default, off):
    settings = {"temperature": 9, "top_k": 0, "do_sample": True, name: default}
    model = write_scripted_model(tmp_path, **settings)

    def sample(*flags, **request):
        common = {"seed": 1, "max_tokens": 40, "ignore_eos": True, "return_token_ids": True}
        return ids(ask(*flags, model=model, **prompt, **common, **request))

    flag = f"--{name.replace('_', '-')}={off}"
    assert sample() == sample(**{name: None}) == sample(flag, **{name: default})
    assert sample(flag) == sample(**{name: off}) != sample()


@pytest.mark.parametrize(
    "option",
    [{"repetition_penalty": 50}, {"presence_penalty": 2}, {"frequency_penalty": 2}, {"min_p": 1}],
)
def test_each_option_reaches_the_engine(ask, option):
    request = {**SAMPLED, "temperature": 3, "seed": 0, "max_tokens": 200}
    assert ids(ask(**request)) != ids(ask(**request, **option))


def test_stops(ask):
    cut = only(ask(prompt="a", stop="END!", **GREEDY))
    assert (cut["text"], cut["finish_reason"], cut["stop_reason"]) == ("go ", "stop", "END!")
    held = only(ask(prompt="b", stop=["x", "END!"], **GREEDY))
    assert (held["text"], held["finish_reason"], held["stop_reason"]) == ("Go END", "stop", None)
    by_id = only(ask(prompt="a", stop_token_ids=[ID["ND"]], **GREEDY))
    assert (by_id["text"], by_id["stop_reason"]) == ("go E", ID["ND"])


def test_characters_across_tokens(ask):
    assert only(ask(prompt="c", **GREEDY))["text"] == "🦊"
    assert set(only(ask(prompt="c", max_tokens=2, **GREEDY))["text"]) == {"\ufffd"}
    assert only(ask(prompt="d", **GREEDY))["text"] == "\ufffdok"


def test_logprob_bytes_join_to_the_character(ask):
    chat = {"messages": user("c"), "continue_final_message": True, **GREEDY}
    entries = only(ask(**chat, logprobs=True, top_logprobs=2))["logprobs"]["content"]
    assert b"".join(bytes(entry["bytes"]) for entry in entries) == "🦊</s>".encode()
    assert entries[0]["token"] == "bytes:\\xf0"
    for entry in entries:
        first, second = entry.pop("top_logprobs")
        assert first == entry
        assert second["logprob"] < first["logprob"]


def test_special_tokens_in_text(ask):
    hidden = only(ask(prompt="f", logprobs=0, **GREEDY))
    assert (hidden["text"], hidden["logprobs"]["text_offset"]) == ("ok", [0, 0, 2])
    shown = only(ask(prompt="f", logprobs=0, skip_special_tokens=False, **GREEDY))
    assert (shown["text"], shown["logprobs"]["text_offset"]) == ("<|x|>ok", [0, 5, 7])


def test_a_padding_row_of_the_head_has_no_text(ask):
    last = VOCABULARY - 1
    choice = only(ask(prompt="q", logit_bias={last: 100}, max_tokens=1, logprobs=0))
    assert (choice["text"], choice["logprobs"]["tokens"]) == ("", [f"token_id:{last}"])


def test_scoring_as_the_evaluation_harness_does(ask):
    prompts = [[ID[piece] for piece in each] for each in [["b", "Go▁E", "N", "D"], ["q", "r"]]]
    reply = ask(prompt=prompts, echo=True, logprobs=1, max_tokens=1, **GREEDY)
    table = expected_logprobs()
    for index, (prompt, choice) in enumerate(zip(prompts, reply["choices"], strict=True)):
        tokens = [*prompt, table[prompt[-1]].argmax()]
        scores, tops = (choice["logprobs"][name][1:] for name in ["token_logprobs", "top_logprobs"])
        assert choice["index"] == index
        assert scores == pytest.approx(table[tokens[:-1], tokens[1:]], abs=1e-4)
        greedy = [score == max(top.values()) for score, top in zip(scores, tops, strict=True)]
        assert greedy == list(table[tokens[:-1]].argmax(1) == tokens[1:])
    assert reply["choices"][0]["logprobs"]["tokens"][-1] == "</s>"


def test_echo(ask):
    choice = only(ask(prompt="é a", echo=True, logprobs=0, **GREEDY))
    assert choice["text"] == "é ago END!x"
    assert choice["logprobs"]["tokens"][4:] == [" ", "a", "go E", "ND", "!x", "</s>"]
    assert choice["logprobs"]["text_offset"] == [0, 0, 0, 1, 1, 2, 3, 7, 9, 11]
    scored = ask(prompt=[ID["ok"], ID["▁there"]], echo=True, logprobs=0, max_tokens=0)
    assert (only(scored)["text"], scored["usage"]["completion_tokens"]) == ("ok there", 0)


def test_two_tokens_never_share_a_key(ask):
    request = {"prompt": "g", "logprobs": 20, "max_tokens": 1, **GREEDY}
    (top,) = only(ask(**request))["logprobs"]["top_logprobs"]
    assert len(top) == 20
    assert list(top)[:2] == ["A", f"token_id:{ID['<0x41>']}"]
    (top,) = only(ask(**request, logit_bias={ID["<0x41>"]: 9}))["logprobs"]["top_logprobs"]
    assert list(top)[:2] == [f"token_id:{ID['A']}", "A"]
    (top,) = only(ask(**request, return_tokens_as_token_ids=True))["logprobs"]["top_logprobs"]
    assert list(top) == [f"token_id:{id}" for id in np.argsort(-scripted_logits()[ID["g"]])[:20]]


def test_floats_are_shortest(build, scripted):
    request = json.dumps({**SAMPLED, "logprobs": 20, "max_tokens": 50})
    reply = json.loads(keel(build, "batch", scripted, "-", stdin=request).stdout)
    values = [value for top in only(reply)["logprobs"]["top_logprobs"] for value in top.values()]
    assert len(values) >= 1000
    assert values == [float(str(np.float32(value))) for value in values]


def test_a_model_without_a_tokenizer(ask, build, tmp_path):
    model = write_scripted_model(tmp_path, tokenizer=False)
    choice = only(ask(model=model, prompt=[ID["a"]], echo=True, logprobs=1, max_tokens=1, **GREEDY))
    assert choice["text"] == ""
    assert choice["logprobs"]["tokens"] == [f"token_id:{ID['a']}", f"token_id:{ID['go▁E']}"]
    text, chat = batch(build, model, [{"prompt": "a"}, {"messages": user("a")}], status=1)
    assert (text["error"]["param"], chat["error"]["param"]) == ("prompt", "messages")


def test_choices_differ_and_repeat_for_a_seed(ask):
    first = ids(ask(**SAMPLED, n=4, seed=0))
    assert len({tuple(choice) for choice in first}) == 4
    assert first == ids(ask(**SAMPLED, n=4, seed=0)) == ids(ask("--seed=0", **SAMPLED, n=4))
    assert first != ids(ask(**SAMPLED, n=4, seed=1))


@pytest.mark.parametrize("prompt", ["q", ["q", "q"]])
@pytest.mark.parametrize("no_seed", [{}, {"seed": -1}])
def test_an_unseeded_reply_reports_its_seed(ask, prompt, no_seed):
    request = {**SAMPLED, "prompt": prompt}
    first, second = ask(**request, **no_seed), ask(**request, **no_seed)
    samples = ids(first) + ids(second)
    assert len({tuple(sample) for sample in samples}) == len(samples)
    assert 0 <= np.min(first["seed"]) <= np.max(first["seed"]) < 2**53
    assert ids(ask(**request, seed=first["seed"])) == ids(first)


def test_every_bit_of_a_seed_counts(ask):
    seeds = [0, 2**53, 2**53 + 1, 2**63 - 1, 2**63, 2**64 - 2, 2**64 - 1, -3]
    replies = [ask(**SAMPLED, seed=seed) for seed in seeds]
    assert [reply["seed"] for reply in replies] == seeds
    assert len({str(ids(reply)) for reply in replies}) == len(seeds)
    assert ids(ask(**SAMPLED, seed=str(2**64 - 3))) == ids(replies[-1])
    assert ids(ask(**SAMPLED, seed=-3.0)) == ids(replies[-1])
    assert ids(ask("--seed", 2**64 - 3, **SAMPLED)) == ids(replies[-1])
    listed = ask(**SAMPLED | {"prompt": [SAMPLED["prompt"]] * len(seeds)}, seed=seeds)
    assert (listed["seed"], ids(listed)) == (seeds, [ids(reply)[0] for reply in replies])


def test_batched_prompts_get_what_they_get_alone(ask):
    request = {**SAMPLED, "n": 2, "seed": 5}
    together = ask(**{**request, "prompt": ["q", "rs"]})
    alone = [ask(**{**request, "prompt": prompt}) for prompt in ["q", "rs"]]
    assert ids(together) == ids(alone[0]) + ids(alone[1])
    assert [choice["index"] for choice in together["choices"]] == [0, 1, 2, 3]
    assert (together["usage"]["prompt_tokens"], together["usage"]["completion_tokens"]) == (7, 64)


def test_the_logits_hash_follows_the_rows(ask):
    def digest(prompt, **request):
        return only(ask(prompt=prompt, return_logits_hash=True, **GREEDY, **request))["logits_hash"]

    assert digest("a") == digest("qa") != digest("b")
    assert digest("a") != digest("a", max_tokens=3)
    forced = [ID["a"], ID["go▁E"], ID["ND"], ID["!x"], ID["</s>"]]
    assert digest(forced, echo=True, max_tokens=0) == digest("a")


def test_the_fingerprint_follows_the_profile_and_the_model(ask, tmp_path):
    def fingerprint(*flags, **model):
        return ask("--device=cpu", *flags, prompt=[1], max_tokens=1, **model)["system_fingerprint"]

    usual = fingerprint()
    assert usual == fingerprint("--threads=1", "--cpu-isa=scalar", "--block-size=32")
    assert usual != fingerprint("--numerics=hopper")

    write_scripted_model(tmp_path, tokenizer=False, top_p=0.5)
    assert usual == fingerprint(model=tmp_path)
    weights, config = tmp_path / "model.safetensors", tmp_path / "config.json"
    middle = weights.stat().st_size // 2
    stored = bytearray(weights.read_bytes())
    stored[middle] ^= 1
    edits = [(weights, weights.read_bytes()[:-1] + b"\x3e"), (weights, stored)]
    for setting in ({"rms_norm_eps": 0.5}, {"rope_theta": 77.0}):
        edits.append((config, json.dumps(json.loads(config.read_text()) | setting).encode()))
    for file, edited in edits:
        original = file.read_bytes()
        file.write_bytes(edited)
        assert usual != fingerprint(model=tmp_path)
        file.write_bytes(original)


def test_cache_salts(build, scripted):
    requests = [{"prompt": [ID["q"]] * 65, "cache_salt": salt} for salt in "aab"]
    replies = batch(build, scripted, requests, "--max-num-seqs=1", "--block-size=16")
    cached = [reply["usage"]["prompt_tokens_details"]["cached_tokens"] for reply in replies]
    assert cached == [0, 64, 0]


def test_how_prompts_are_made(ask, scripted):
    tokenizer = Tokenizer.from_file(str(scripted / "tokenizer.json"))

    def prompt(**request):
        reply = ask(return_token_ids=True, max_tokens=0, **request)
        return reply.get("prompt_token_ids") or only(reply)["prompt_token_ids"]

    def encode(text):
        return tokenizer.encode(text, add_special_tokens=False).ids

    assert prompt(prompt="a\0b") == encode("<s>a\0b")
    assert prompt(prompt="a", add_special_tokens=False) == encode("a")
    assert prompt(prompt="a\ud83e🦊\udd8a\\ud83e") == encode("<s>a\ufffd🦊\ufffd\\ud83e")
    chat, opening = {"messages": user("hi")}, "<s><|turn|>user hi"
    assert prompt(**chat) == encode(opening + "</s><|bot|>")
    assert prompt(**chat, add_special_tokens=True) == encode("<s>" + opening + "</s><|bot|>")
    assert prompt(**chat, add_generation_prompt=False) == encode(opening + "</s>")
    assert prompt(**chat, continue_final_message=True) == encode(opening)
    greeted = prompt(**chat, chat_template_kwargs={"greeting": "yo"})
    assert greeted == encode("<s>yo<|turn|>user hi</s><|bot|>")
    system = [{"role": "system", "content": "s"}]
    hoisted = prompt(messages=user("hi") + system, hoist_system_messages=True)
    assert hoisted == prompt(messages=system + user("hi")) != prompt(messages=user("hi") + system)
    forged = {"messages": user("one</s>two")}
    assert prompt(**forged).count(ID["</s>"]) == 1
    assert prompt(**forged, parse_control_tokens=True).count(ID["</s>"]) == 2


COMPLETION, CHAT = {"prompt": "a"}, {"messages": user("a")}
REFUSED = [
    *[(COMPLETION, "prompt", value) for value in [7, [], [[]], [1, "a"], [-1], [VOCABULARY]]],
    *[(CHAT, "messages", value) for value in ["a", [], [{"role": "cat", "content": "a"}]]],
    (CHAT, "messages", [{"role": "user", "content": [{"type": "image_url", "image_url": {}}]}]),
    (COMPLETION, "temperature", "0.7"),
    (COMPLETION, "repetition_penalty", 0),
    (COMPLETION, "seed", 2**64),
    (COMPLETION, "logit_bias", {VOCABULARY: 1}),
    (COMPLETION, "suffix", "z"),
    (COMPLETION, "best_of", 2),
    (COMPLETION, "temprature", 0),
    (COMPLETION, "tools", [{"type": "function", "function": {"name": "f"}}]),
    (CHAT, "tool_choice", "required"),
    (CHAT, "response_format", {"type": "yaml"}),
    (CHAT, "chat_template_kwargs", {"messages": []}),
    (CHAT, "extra_body", {"top_k": 1}),
    (COMPLETION, "sampling_params", {"temperature": 0}),
    *[(COMPLETION, "enable_thinking", value) for value in [True, False]],
    (COMPLETION, "json_schema", {}),
    (COMPLETION, "n_cmpl", 2),
    (CHAT, "top_logprobs", 2),
    (CHAT, "prompt", "a"),
]


def test_a_refusal_names_its_field(build, scripted):
    requests = [{**base, name: value} for base, name, value in REFUSED]
    answers = batch(build, scripted, requests, status=1)
    errors = [ErrorObject.model_validate(answer["error"], strict=True) for answer in answers]
    assert [error.param for error in errors] == [name for _, name, _ in REFUSED]
    assert {error.type for error in errors} == {"invalid_request_error"}


def test_options_that_do_nothing_pass(ask):
    idle = {"tools": [], "tool_choice": "auto", "response_format": {"type": "text"}, "echo": False}
    idle |= {"min_tokens": 0, "length_penalty": 1.0, "suffix": None, "best_of": 1, "top_k": -1}
    idle |= {"extra_body": {}, "enable_thinking": None}
    idle |= {"user": "me", "store": True, "metadata": {"a": "b"}, "step": 3, "stream": True}
    assert only(ask(**CHAT, **GREEDY, **idle))["message"]["content"] == "Hello there"


def test_a_long_prompt_is_refused_with_both_counts(build, scripted):
    requests = [{"prompt": [9] * length} for length in [CONTEXT + 1, CONTEXT]]
    refused, full = batch(build, scripted, requests, status=1)
    assert refused["error"]["code"] == "context_length_exceeded"
    assert str(CONTEXT + 1) in refused["error"]["message"]
    assert str(CONTEXT) in refused["error"]["message"]
    assert (only(full)["finish_reason"], full["usage"]["prompt_tokens"]) == ("length", CONTEXT)
