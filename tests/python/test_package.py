"""The Python package over libkeel.so: its results, held to `keel batch` and to known logits."""

import dataclasses
import json
import os
import pickle
import subprocess
import sys

import agent_models
import numpy as np
import pytest
from mock_hub import NAME, MockHub
from program import CONTEXT, ID, VOCABULARY, batch, scripted_logits, user, write_scripted_model
from safetensors.numpy import load_file, save_file

import keel

DETAILS = {"return_token_ids": True, "return_tokens_as_token_ids": True}
SCHEMA = {"type": "object", "properties": {"ok": {"type": "boolean"}}, "required": ["ok"]}


@pytest.fixture(scope="module")
def llm(attentive):
    with keel.LLM(attentive, threads=1, max_model_len=CONTEXT, max_num_seqs=4) as llm:
        yield llm


def bits(values):
    array = np.asarray(values, np.float32)
    assert np.isfinite(array).all()
    return array.tobytes()


def as_request(options):
    names = {"json_schema": "guided_json", "regex": "guided_regex", "choice": "guided_choice"}
    return {names.get(name, name): value for name, value in options.items()}


def test_each_option_means_what_it_does_in_keel_batch(build, attentive, llm):
    usual = {"max_tokens": 12, "seed": 2**64 - 2, "temperature": 6}
    changes = [
        {},
        {"max_tokens": 3},
        {"n": 3},
        {"seed": 0},
        {"temperature": 0},
        {"temperature": 0, "ignore_eos": True},
        {"temperature": 0, "stop": "END"},
        {"temperature": 0, "stop": ["zebra", "!"]},
        {"temperature": 0, "stop_token_ids": [ID["ND"]]},
        {"top_k": 40},
        {"top_p": 0.5},
        {"min_p": 0.04},
        {"logit_bias": {ID["<|x|>"]: 100}},
        {"logit_bias": {ID["<|x|>"]: 100}, "skip_special_tokens": False},
        {"max_tokens": 200, "ignore_eos": True},
        {"max_tokens": 200, "ignore_eos": True, "repetition_penalty": 9},
        {"max_tokens": 200, "ignore_eos": True, "presence_penalty": 2},
        {"max_tokens": 200, "ignore_eos": True, "frequency_penalty": 2},
        {"json_schema": SCHEMA},
        {"regex": "[0-9]{4}"},
        {"choice": ["yes", "no"]},
    ]
    cases = [usual | change for change in changes]
    requests = [{"prompt": "a", "logprobs": 0, **DETAILS, **as_request(case)} for case in cases]
    results = [llm.generate("a", **case) for case in cases]
    for result, answer in zip(results, batch(build, attentive, requests), strict=True):
        assert (llm.fingerprint, result.seed) == (answer["system_fingerprint"], int(answer["seed"]))
        for ours, theirs in zip(result.choices, answer["choices"], strict=True):
            assert result.prompt_token_ids == theirs["prompt_token_ids"]
            for name in ["text", "token_ids", "finish_reason", "stop_reason"]:
                assert getattr(ours, name) == theirs[name]
            assert bits(ours.logprobs) == bits(theirs["logprobs"]["token_logprobs"])
    assert len({repr(result.choices) for result in results}) == len(cases)  # each had an effect


@pytest.mark.parametrize("kind", ["json", "xml", "llama"])
def test_chats_equal_those_of_keel_batch(build, tmp_path, kind):
    model = agent_models.AgentModel(tmp_path, kind)
    tools = agent_models.chat_tools(agent_models.READ, agent_models.SAVE)
    unsigned = agent_models.function("seek", to={"type": "integer", "maximum": 2**64 - 1})

    def says(script, **options):
        bias = {model.chains[script][0]: 20}
        return {"temperature": 0, "max_tokens": 80, "logit_bias": bias, **options}

    late_system = [*user("hi <|x|>"), {"role": "system", "content": "Be brief."}, *user("go")]
    cases = [
        says("reads", tools=tools),
        says("reads", tools=tools, temperature=0.5, seed=2**64 - 1),
        says("poem", tools=tools, max_tokens=18),
        says("reads", tools=tools, tool_choice="none"),
        says("answer", tools=tools, tool_choice="required"),
        says("reads", tools=[*tools, *agent_models.chat_tools(unsigned)]),
        says("answer", thinking_token_budget=1),
        says("stop", stop="Q:"),
        says("sum", json_schema={"type": "object"}),
        says("plain", chat_template_kwargs={"enable_thinking": False}),
        says("plain", add_generation_prompt=False, parse_control_tokens=True),
        says("plain", continue_final_message=True, hoist_system_messages=True),
    ]
    requests = [{"messages": late_system, **DETAILS, **as_request(case)} for case in cases]
    with keel.LLM(tmp_path, threads=1) as llm:
        results = [llm.chat(late_system, **case) for case in cases]
    for result, answer in zip(results, batch(build, tmp_path, requests), strict=True):
        (ours,), (theirs,) = result.choices, answer["choices"]
        assert result.prompt_token_ids == answer["prompt_token_ids"]
        assert ours.token_ids == theirs["token_ids"]
        for name in ["content", "reasoning_content"]:
            assert ours.message.get(name, "") == (theirs["message"].get(name) or "")
        assert calls_in(ours.message) == calls_in(theirs["message"])
    reads = [call["function"]["arguments"] for call in calls_in(results[0].choices[0].message)]
    assert list(map(json.loads, reads)) == [{"path": "a.txt"}, {"path": "b.txt"}]


def calls_in(message):
    return message.get("tool_calls") or []


def test_the_ids_of_calls_differ_between_turns_and_choices(tmp_path):
    model = agent_models.AgentModel(tmp_path, "json")
    options = {"temperature": 0, "logit_bias": {model.chains["reads"][0]: 20}, "n": 2}
    options["tools"] = agent_models.chat_tools(agent_models.READ)
    with keel.LLM(tmp_path, threads=1) as llm:
        first = llm.chat(user("go"), **options).choices
        second = llm.chat([*user("go"), first[0].message, *user("again")], **options).choices
    assert len({call["id"] for each in first + second for call in calls_in(each.message)}) == 8


def test_half_a_surrogate_pair_is_replaced(llm):
    assert llm.encode("a\ud83eb\ud83e\udd8a\udd8a") == llm.encode("a\ufffdb\U0001f98a\ufffd")
    options = {"max_tokens": 2, "seed": 1}
    replaced = llm.generate("a\ufffd", stop="\ufffd", **options)
    assert llm.generate("a\ud83e", stop="\ud83e", **options) == replaced


def test_logits_are_the_rows_that_predicted_each_token(scripted):
    tokens = [ID[piece] for piece in ["a", "go▁E", "z", "ok", "Hello"]]
    with keel.LLM(scripted, threads=1) as llm:
        scores = llm.score(tokens, logits=True, top_logprobs=3)
        tail = llm.score(tokens, start=3, logits=True)
        assert llm.score(tokens, start=5, logits=True).logits.shape == (0, VOCABULARY)
    expected = scripted_logits()[tokens[:-1]]
    logprobs = expected - np.log(np.exp(expected).sum(axis=1, keepdims=True))
    assert (scores.token_ids, scores.logits.dtype) == (tokens[1:], np.float32)
    assert np.allclose(scores.logits, expected, rtol=0, atol=1e-4)
    assert np.allclose(scores.logprobs, logprobs[range(4), tokens[1:]], rtol=0, atol=1e-4)
    assert np.array_equal(scores.top_token_ids, np.argsort(-expected)[:, :3])
    assert np.allclose(scores.top_logprobs, -np.sort(-logprobs)[:, :3], rtol=0, atol=1e-4)
    assert (tail.token_ids, bits(tail.logits)) == (tokens[3:], bits(scores.logits[2:]))
    assert tail.top_logprobs is tail.top_token_ids is None


def assert_scores_repeat(rollouts, scorer, **options):
    pairs = [(each.prompt_token_ids, choice) for each in rollouts for choice in each.choices]
    texts = [prompt + choice.token_ids for prompt, choice in pairs]
    scored = scorer.score(texts, start=[len(prompt) for prompt, _ in pairs], **options)
    for (_, choice), scores in zip(pairs, scored, strict=True):
        assert scores.token_ids == choice.token_ids != []
        for name in ["logprobs", "top_token_ids", "top_logprobs", "logits"]:
            assert bits(getattr(scores, name)) == bits(getattr(choice, name))


def test_a_rollout_equals_its_scoring_by_another_engine(attentive, llm):
    prompts = [list(range(8, 9 + 3 * length)) for length in range(20)]
    details = {"top_logprobs": 5, "logits": True}
    sampling = {"n": 3, "max_tokens": 30, "temperature": 5, "top_k": 50, "presence_penalty": 1}
    rollouts = llm.generate(prompts, **sampling, **details)
    with keel.LLM(attentive, threads=2, block_size=4, max_num_batched_tokens=37) as scorer:
        assert scorer.fingerprint == llm.fingerprint
        assert_scores_repeat(rollouts, scorer, **details)


@pytest.mark.slow
def test_a_real_rollout_equals_its_scoring(smollm2):
    details = {"top_logprobs": 2, "logits": True}
    with keel.LLM(smollm2) as llm:
        assert (
            llm.generate("The capital of France is", max_tokens=1, temperature=0).text == " Paris"
        )
        rollouts = llm.chat([user("Hi"), user("Name a colour.")], n=2, max_tokens=6, **details)
        assert_scores_repeat(rollouts, llm, **details)


def test_prompts_come_singly_or_in_lists_of_any_kind(llm):
    options = {"max_tokens": np.int64(5), "temperature": np.float32(5), "seed": 7, "top_k": -1}
    tokens, alone = llm.encode("ab"), llm.generate("ab", **options)
    assert llm.decode(tokens, skip_special_tokens=True) == "ab" != llm.decode(tokens)
    assert llm.encode("ab", add_special_tokens=False) == tokens[1:]
    for one in [tokens, tuple(tokens), np.array(tokens), list(np.array(tokens, np.uint16))]:
        assert llm.generate(one, **options) == alone
    for two in [["ab", tokens], np.array([tokens] * 2), np.array(["ab"] * 2), iter(["ab"] * 2)]:
        assert llm.generate(two, **options) == [alone, alone]
    assert llm.generate([]) == llm.chat([]) == llm.score([]) == []
    assert llm.score("ab") == llm.score([tokens])[0]
    assert llm.chat([user("hi")], **options) == [llm.chat(user("hi"), **options)]


def test_unseeded_prompts_each_get_a_seed_that_replays_them(llm):
    options = {"max_tokens": 8, "temperature": 50, "ignore_eos": True, "top_p": None}
    results = llm.generate(["a"] * 30, **options)
    assert len({result.text for result in results}) == 30
    seeds = np.array([result.seed for result in results])
    assert llm.generate(["a"] * 30, seed=seeds, **options) == results


def test_the_cache_salt_keeps_prompts_apart(llm):
    prompt = list(range(100, 200))
    results = [llm.generate(prompt, max_tokens=1, seed=1, cache_salt=salt) for salt in "aab"]
    assert [bool(result.cached_tokens) for result in results] == [False, True, False]
    assert results[0] == results[1]


def test_results_are_frozen_and_equal_only_in_every_bit(llm):
    result = llm.chat(user("hi"), max_tokens=2, logits=True)
    copy = pickle.loads(pickle.dumps(result))
    assert copy == result
    copy.choices[0].logits.view(np.int32)[0, 0] ^= 1
    assert copy != result
    with pytest.raises(dataclasses.FrozenInstanceError):
        result.choices[0].text = ""


@pytest.mark.parametrize(
    ("method", "given", "options", "field"),
    [
        ("generate", [8, VOCABULARY], {}, "prompt"),
        ("generate", [2**32 + 8], {}, "prompt"),
        ("generate", [8] * (CONTEXT + 1), {}, "prompt"),
        ("generate", [[]], {}, "prompt"),
        ("generate", "a", {"max_tokens": 2**32 + 1}, "max_tokens"),
        ("generate", "a", {"seed": -1}, "seed"),
        ("generate", "a", {"seed": [1, 2]}, "seed"),
        ("generate", "a", {"n": 0}, "n"),
        ("generate", "a", {"temperature": float("nan")}, "temperature"),
        ("generate", "a", {"stop": "a\0b"}, "stop"),
        ("generate", "a", {"stop_token_ids": [2**32]}, "stop_token_ids"),
        ("generate", "a", {"logit_bias": {8: 101}}, "logit_bias"),
        ("generate", "a", {"regex": "a", "choice": ["a"]}, "choice"),
        ("generate", "a", {"choice": []}, "choice"),
        ("chat", user("{"), {"json_schema": {}, "continue_final_message": True}, "json_schema"),
        ("chat", [{"content": "no role"}], {}, "messages"),
        ("chat", [user("hi"), None], {}, "messages"),
        ("chat", user("hi"), {"tool_choice": "any"}, "tool_choice"),
        ("score", [8, 9], {"start": 0}, "start"),
        ("score", [8, 9], {"start": 3}, "start"),
        ("score", [8, 9], {"top_logprobs": 21}, "top_logprobs"),
    ],
)
def test_a_bad_value_is_refused_by_name(llm, method, given, options, field):
    with pytest.raises(keel.InvalidArgumentError) as caught:
        getattr(llm, method)(given, **options)
    copy = pickle.loads(pickle.dumps(caught.value))
    assert (copy.field, str(copy)) == (field, str(caught.value))


@pytest.mark.parametrize(
    ("method", "given", "options", "message"),
    [
        ("generate", "a", {"max_new_tokens": 1}, "unknown option 'max_new_tokens'"),
        ("generate", "a", {"tools": []}, "unknown option 'tools'"),
        ("generate", "a", {"max_tokens": 1.5}, "max_tokens cannot be 1.5"),
        ("generate", "a", {"cache_salt": 1}, "cache_salt cannot be 1"),
        ("generate", "a", {"seed": "12"}, "seed cannot be '12'"),
        ("generate", "a", {"logit_bias": {"8": 1}}, "token ids, as integers"),
        ("generate", "a", {"logit_bias": {8: "1"}}, "to numbers"),
        ("generate", "a", {"choice": "abc"}, "choice must be a list of strings"),
        ("generate", "a", {"choice": ["a", 1]}, "choice must be a list of strings"),
        ("generate", b"abcd", {}, "bytes"),
        ("generate", [8, 9.0], {}, "list of token ids"),
        ("generate", user("hi"), {}, "list of token ids"),
        ("chat", "hi", {}, "messages must be a list"),
    ],
)
def test_a_bad_type_is_refused(llm, method, given, options, message):
    with pytest.raises(TypeError, match=message):
        getattr(llm, method)(given, **options)


def test_a_failure_names_its_prompt_and_leaves_the_llm_usable(tmp_path):
    model = write_scripted_model(tmp_path, tokenizer=False)
    tensors = load_file(model / "model.safetensors")
    tensors["model.embed_tokens.weight"][9] = np.nan
    save_file(tensors, model / "model.safetensors")
    with keel.LLM(model, threads=1) as llm:
        for bad, kind in [([9], keel.NotFiniteError), ("text", keel.InvalidArgumentError)]:
            with pytest.raises(kind) as caught:
                llm.generate([[8], [8], bad], max_tokens=1)
            assert caught.value.__notes__ == ["This is about the prompt at index 2."]
        (choice,) = llm.generate([ID["z"]], max_tokens=2, temperature=0).choices
    assert (choice.token_ids, choice.text) == ([ID["z"]] * 2, "")


def test_what_cannot_be_loaded_or_done_has_its_own_exception(scripted, llm, tmp_path):
    with pytest.raises(keel.ModelFileError, match="config.json"):
        keel.LLM(tmp_path)
    with pytest.raises(keel.InvalidArgumentError, match="tpu"):
        keel.LLM(scripted, device="tpu")
    with pytest.raises(keel.InvalidArgumentError, match="nonesuch"):
        keel.LLM(scripted, gpu_kernels="nonesuch")
    with pytest.raises(TypeError, match="device cannot be 1"):
        keel.LLM(scripted, device=1)
    with pytest.raises(keel.UnsupportedError, match="tool calls"):
        llm.chat(user("hi"), tools=agent_models.chat_tools(agent_models.READ))
    with pytest.raises(keel.UnsupportedError, match="^json_schema/items/uniqueItems: "):
        llm.generate("a", json_schema={"items": {"uniqueItems": True}})
    with pytest.raises(TypeError, match="create it in the process that uses it"):
        pickle.dumps(llm)


def test_a_gguf_file_has_the_fingerprint_of_keel_batch(build, shelf):
    path, flags = shelf.tiny_gguf("llama"), ["--numerics", "hopper", "--device", "cpu"]
    request = {"prompt": [9], "max_tokens": 3, "temperature": 0, **DETAILS}
    (answer,) = batch(build, path, [request], *flags)
    with pytest.warns(UserWarning, match="slower"):
        llm = keel.LLM(path, numerics="hopper", device="cpu", threads=1)
    with llm:
        assert llm.fingerprint == answer["system_fingerprint"]
        result = llm.generate([9], max_tokens=3, temperature=0)
    assert result.choices[0].token_ids == answer["choices"][0]["token_ids"]


@pytest.fixture
def hub(tmp_path, monkeypatch):
    for name in [name for name in os.environ if name.startswith(("HF_", "HUGGING"))]:
        monkeypatch.delenv(name)
    with MockHub() as hub:
        monkeypatch.setenv("HF_HOME", str(tmp_path))
        monkeypatch.setenv("HF_ENDPOINT", hub.front.url)
        yield hub


def test_a_hub_name_is_downloaded_once_and_stays_at_its_commit(scripted, hub, capsys):
    files = {path.name: path.read_bytes() for path in scripted.iterdir()}
    hub.publish(files)
    assert keel.LLM(NAME).chat(user("hi"), temperature=0).text == "Hello there"
    assert f"Downloading {NAME}" in capsys.readouterr().err
    hub.publish(files | {"config.json": b"{}"})
    assert keel.LLM(NAME).fingerprint == keel.LLM(scripted).fingerprint
    for name in ["acme/absent", "", "--help"]:
        with pytest.raises(keel.ModelFileError, match=f"{name}.* folder"):
            keel.LLM(name)


def test_ctrl_c_ends_a_download(scripted, hub, ctrl_c):
    def stall_and_interrupt(request, reply):
        if request.downloads("model.safetensors"):
            reply.pause_at = 10
            ctrl_c()

    hub.publish({path.name: path.read_bytes() for path in scripted.iterdir()})
    usual, hub.tamper = hub.tamper, stall_and_interrupt
    with pytest.raises(KeyboardInterrupt):
        keel.LLM(NAME)
    hub.tamper = usual
    assert keel.LLM(NAME).fingerprint == keel.LLM(scripted).fingerprint


def test_the_package_runs_its_program(build):
    environment = os.environ | {"PYTHONPATH": str(build / "python")}
    command = [sys.executable, "-m", "keel", "--version"]
    assert (
        subprocess.check_output(command, env=environment, text=True) == f"keel {keel.__version__}\n"
    )
