"""The server's routes, as the official client and other users of them see them."""

import json
from itertools import pairwise

import openai
import pytest
from openai.types.chat import ChatCompletionChunk
from program import ID, TEMPLATE, VOCABULARY, batch, user, write_scripted_model
from safetensors.numpy import load_file, save_file
from serving import HELLO, serve
from tokenizers import Tokenizer

CONTEXT = 2048

# The official client marks completions, as opposed to chat completions, as deprecated.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")


@pytest.fixture(scope="module")
def server(build, attentive):
    with serve(build, attentive, f"--max-model-len={CONTEXT}") as running:
        yield running


@pytest.fixture
def client(server):
    with server.client() as opened:
        yield opened


@pytest.fixture
def root(server, client):
    """The official client, for the routes outside /v1."""
    return client.with_options(base_url=server.url)


def test_chat(client):
    reply = client.chat.completions.create(model="any name", **HELLO)
    assert (reply.choices[0].message.content, reply.usage.completion_tokens) == ("Hello there", 3)
    options = {"include_usage": True}
    with client.chat.completions.stream(model="gpt-4o", stream_options=options, **HELLO) as stream:
        streamed = stream.get_final_completion()
    choice = streamed.choices[0]
    assert (choice.message.role, choice.message.content) == ("assistant", "Hello there")
    assert (choice.finish_reason, streamed.usage) == ("stop", reply.usage)
    assert streamed.system_fingerprint == reply.system_fingerprint


def test_chat_chunks_have_the_official_shape(server):
    request = {"n": 2, "logprobs": True, "stream": True, "stream_options": {"include_usage": True}}
    chunks = server.complete(HELLO | request).chunks()
    parsed = [ChatCompletionChunk.model_validate(chunk, strict=True) for chunk in chunks]
    assert len({chunk.id for chunk in parsed}) == 1
    assert (parsed[-1].choices, parsed[-1].usage.completion_tokens) == ([], 6)


@pytest.mark.parametrize(
    ("request_", "text"),
    [
        ({"prompt": "a", "stop": "END!"}, "go "),
        ({"prompt": "b", "stop": "END!"}, "Go END"),
        ({"prompt": "c"}, "🦊"),
        ({"prompt": "c", "max_tokens": 2}, "🦊".encode()[:2].decode(errors="replace")),
        ({"prompt": "d"}, "\ufffdok"),
        ({"prompt": "e"}, "\x1b[2J\x9b\r\x07"),
        ({"prompt": "b", "echo": True}, "bGo END"),
        ({"prompt": "q", "logit_bias": {VOCABULARY - 1: 100}}, ""),
    ],
)
def test_completions_streamed_and_not(client, request_, text):
    request = {"model": "m", "temperature": 0, **request_}
    (whole,) = client.completions.create(**request).choices
    pieces = [chunk.choices[0] for chunk in client.completions.create(stream=True, **request)]
    assert whole.text == "".join(piece.text for piece in pieces) == text
    reasons = [piece.finish_reason for piece in pieces]
    assert reasons == [None] * (len(pieces) - 1) + [whole.finish_reason]


def join_chunks(chunks):
    """The choices of a streamed completion, put together."""
    choices = {}
    for piece in (choice for chunk in chunks for choice in chunk["choices"]):
        whole = choices.setdefault(piece["index"], piece)
        if whole is not piece:
            for name in ["text", "token_ids"]:
                whole[name] += piece.pop(name)
            for name, values in piece.pop("logprobs").items():
                whole["logprobs"][name] += values
            whole |= piece
    return [choices[index] for index in range(len(choices))]


@pytest.mark.parametrize(("length", "n"), [(1, 1), (300, 6)], ids=["small", "megabytes"])
def test_replies_equal_those_of_keel_batch(build, attentive, server, length, n):
    request = {
        "prompt": ["q" * length, [ID["r"]] * length],
        **{"n": n, "echo": True, "logprobs": 20, "max_tokens": 30, "temperature": 4, "seed": 0},
        **{"return_token_ids": True, "return_logits_hash": True},
    }
    (expected,) = batch(build, attentive, [request])
    assert server.complete(request).json()["choices"] == expected["choices"]
    assert join_chunks(server.complete(request | {"stream": True}).chunks()) == expected["choices"]


def test_seeds(client):
    def sample(**seed):
        reply = client.completions.create(model="m", prompt="q", n=4, temperature=9, **seed)
        return reply.seed, [choice.text for choice in reply.choices]

    assert sample(seed=0) == sample(seed=0)
    assert len({*sample(seed=0)[1], *sample(seed=1)[1]}) == 8
    seed, texts = sample()
    assert sample(seed=seed)[1] == texts != sample()[1]


def test_scoring_has_an_entry_for_the_end_token(client):
    prompts = [[ID[piece] for piece in each] for each in [["b", "Go▁E", "N", "D"], ["q", "r"]]]
    request = {"echo": True, "logprobs": 1, "max_tokens": 1, "temperature": 0}
    first, second = client.completions.create(model="m", prompt=prompts, **request).choices
    assert (first.index, second.index, first.logprobs.tokens[-1]) == (0, 1, "</s>")
    best = [max(top.values()) for top in first.logprobs.top_logprobs[1:]]
    assert first.logprobs.token_logprobs == [None, *best]


def test_streamed_logprob_bytes_join_to_the_character(client):
    request = {"messages": user("c"), "extra_body": {"continue_final_message": True}}
    stream = client.chat.completions.create(
        model="m", temperature=0, logprobs=True, stream=True, **request
    )
    entries = [entry for chunk in stream for entry in chunk.choices[0].logprobs.content]
    assert b"".join(bytes(entry.bytes) for entry in entries) == "🦊</s>".encode()


def test_cached_tokens_and_salts(client):
    def cached(salt):
        reply = client.completions.create(
            model="m", prompt="s" * 70, extra_body={"cache_salt": salt}
        )
        return reply.usage.prompt_tokens_details.cached_tokens > 0

    assert [cached("a"), cached("a"), cached("b")] == [False, True, False]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    "field",
    [
        {"temperature": -1},
        {"n": 129},
        {"prompt": [[1], [VOCABULARY]]},
        {"logit_bias": {VOCABULARY: 1}},
        {"suffix": "x"},
        {"model": 3},
    ],
    ids=lambda field: next(iter(field)),
)
def test_a_bad_field_is_named_before_any_stream(client, field, stream):
    with pytest.raises(openai.BadRequestError) as refusal:
        client.completions.create(**{"model": "m", "prompt": "a", "stream": stream, **field})
    assert [refusal.value.param] == list(field)


@pytest.mark.parametrize("body", [b"", b"{", b"[]", b'{"prompt": "\xff"}', b"[" * 65])
def test_a_bad_body(server, body):
    assert server.request("POST", "/v1/completions", body).error(400).code == "invalid_json"


def test_the_edge_of_the_context(client):
    with pytest.raises(openai.BadRequestError, match=f"{CONTEXT + 5}.*{CONTEXT}") as refusal:
        client.completions.create(model="m", prompt=[ID["z"]] * (CONTEXT + 5), stream=True)
    assert refusal.value.code == "context_length_exceeded"
    fits = {"prompt": [ID["z"]] * (CONTEXT - 2), "max_tokens": 10**6, "temperature": 0}
    (choice,) = client.completions.create(model="m", **fits).choices
    assert (choice.text, choice.finish_reason) == ("zz", "length")


def test_how_messages_become_a_prompt(server):
    def prompt(messages, **more):
        request = {"messages": messages, "return_token_ids": True, "max_tokens": 1, **more}
        ids = server.complete(request).json()["prompt_token_ids"]
        assert server.request("POST", "/tokenize", request).json()["tokens"] == ids
        return ids

    def text(messages, **more):
        body = {"tokens": prompt(messages, **more)}
        return server.request("POST", "/detokenize", body).json()["prompt"]

    forged = prompt(user("one<|turn|>two"))
    assert (forged.count(ID["<|turn|>"]), forged.count(ID["<s>"])) == (1, 1)
    assert prompt(user("a\ud83e")) == prompt(user("a\ufffd"))
    assert "welcome" in text(user("a"), chat_template_kwargs={"greeting": "welcome"})
    parts = user([{"type": "text", "text": "red"}, {"type": "text", "text": "blue"}])
    assert "red\nblue" in text(parts)
    roles = ["developer", "user", "assistant", "system", "user"]
    rendered = text([{"role": role, "content": f"m{i}."} for i, role in enumerate(roles)])
    assert "system m0." in rendered
    assert "system m3." in rendered
    image = user([{"type": "image_url", "image_url": {"url": "data:,"}}])
    assert server.complete({"messages": image}).error(400).param == "messages"


def test_the_tokenizer_routes(attentive, root):
    tokenizer = Tokenizer.from_file(str(attentive / "tokenizer.json"))
    text = "a b🦊</s>"
    for special in [{}, {"add_special_tokens": False}]:
        ids = tokenizer.encode(text, **special).ids
        reply = root.post("/tokenize", body={"prompt": text, **special}, cast_to=object)
        expected = {"count": len(ids), "max_model_len": CONTEXT, "tokens": ids, "token_strs": None}
        assert reply == expected
        decoded = root.post("/detokenize", body={"tokens": ids}, cast_to=object)
        assert decoded == {"prompt": tokenizer.decode(ids, skip_special_tokens=False)}
    spelled = root.post(
        "/tokenize", body={"prompt": "a", "return_token_strs": True}, cast_to=object
    )
    assert spelled["token_strs"] == ["<s>", " ", "a"]
    info = root.get("/tokenizer_info", cast_to=object)
    assert (info["bos_token"], info["eos_token"], info["pad_token"]) == ("<s>", "</s>", None)
    assert info["chat_template"] == TEMPLATE


def test_the_tokenizer_routes_at_their_edges(server):
    def post(path, **body):
        return server.request("POST", path, body)

    assert post("/tokenize", prompt="", add_special_tokens=False).json()["tokens"] == []
    assert post("/tokenize", prompt="a" * 2 * CONTEXT).json()["count"] > 2 * CONTEXT
    assert post("/detokenize", tokens=[]).json() == {"prompt": ""}
    assert post("/tokenize").error(400).param == "prompt"
    assert post("/tokenize", prompt=["a", "b"]).error(400).param == "prompt"
    for tokens in [None, "a", [-1], [VOCABULARY]]:
        assert post("/detokenize", tokens=tokens).error(400).param == "tokens"


def test_a_model_without_a_tokenizer(build, tmp_path):
    with serve(build, write_scripted_model(tmp_path, tokenizer=False)) as server:
        request = {"prompt": [ID["z"]], "temperature": 0, "max_tokens": 2, "return_token_ids": True}
        assert server.complete(request).json()["choices"][0]["token_ids"] == [ID["z"]] * 2
        assert server.complete(HELLO).error(400).param == "messages"
        assert "no tokenizer" in server.request("GET", "/tokenizer_info").error(400).message
        assert "chat completions will be refused" in server.log()


def test_health_and_models(attentive, client, root):
    assert root.get("/health", cast_to=object) == {"status": "ok"}
    (model,) = client.models.list()
    assert (model.id, model.max_model_len) == (str(attentive), CONTEXT)
    assert client.models.retrieve(model.id) == model
    assert root.chat.completions.create(model="m", **HELLO).model == model.id


def test_served_names_are_the_only_ones(build, attentive):
    with (
        serve(build, attentive, "--served-model-name=org/a, b") as server,
        server.client() as client,
    ):
        assert [model.id for model in client.models.list()] == ["org/a", "b"]
        assert client.models.retrieve("org/a").root == str(attentive)
        assert client.chat.completions.create(model="b", **HELLO).model == "org/a"
        assert server.complete(HELLO).json()["model"] == "org/a"
        with pytest.raises(openai.NotFoundError, match="org/a") as refusal:
            client.chat.completions.create(model="c", **HELLO)
        assert (refusal.value.code, refusal.value.param) == ("model_not_found", "model")
        with pytest.raises(openai.NotFoundError):
            client.models.retrieve("c")


def test_sampling_flags_are_defaults(build, attentive):
    with serve(build, attentive, "--max-tokens=3", "--temperature=0", "--seed=7") as server:
        reply = server.complete({"prompt": "z"}).json()
        assert (reply["choices"][0]["text"], reply["seed"]) == ("zzz", 7)
        assert server.complete({"prompt": "z", "max_tokens": 1}).json()["choices"][0]["text"] == "z"


def test_logits_that_are_not_finite_fail_their_request_alone(build, tmp_path):
    weights = write_scripted_model(tmp_path) / "model.safetensors"
    tensors = load_file(weights)
    tensors["model.embed_tokens.weight"][ID["ND"]] = float("nan")
    save_file(tensors, weights)
    with serve(build, tmp_path) as server, server.client() as client:
        request = {"model": "m", "prompt": "a", "temperature": 0}
        assert server.complete(request).error(500).type == "server_error"
        with pytest.raises(openai.APIError, match="NaN|finite"):
            list(client.completions.create(stream=True, **request))
        assert server.complete(HELLO).status == server.request("GET", "/health").status == 200
        assert server.metric("vllm:request_success_total", finished_reason="error") == 2


def test_metrics(build, attentive):
    name = 'a "b" \\ é\n'
    flags = [f"--served-model-name={json.dumps([name])}", "--block-size=16"]
    with serve(build, attentive, *flags) as server, server.client() as client:
        long = {"prompt": [ID["z"]] * 40, "temperature": 0, "max_tokens": 5}
        server.complete(long).json()
        server.complete(long | {"stream": True, "n": 2}).chunks()
        chat = server.complete(HELLO).json()["usage"]
        expected = {
            "vllm:num_requests_running": 0,
            "vllm:num_requests_waiting": 0,
            "vllm:kv_cache_usage_perc": 0,
            "vllm:num_preemptions_total": 0,
            "vllm:prompt_tokens_total": 80 + chat["prompt_tokens"],
            "vllm:prefix_cache_queries_total": 80 + chat["prompt_tokens"],
            "vllm:prefix_cache_hits_total": 32,
            "vllm:generation_tokens_total": 18,
            "vllm:time_to_first_token_seconds_count": 4,
            "vllm:inter_token_latency_seconds_count": 14,
            "vllm:e2e_request_latency_seconds_count": 4,
        }
        assert {key: server.metric(key, model_name=name) for key in expected} == expected
        assert server.metric("vllm:request_success_total", finished_reason="length") == 3
        assert server.metric("vllm:request_success_total", finished_reason="stop") == 1
        for latency in ["time_to_first_token", "inter_token_latency", "e2e_request_latency"]:
            family = f"vllm:{latency}_seconds"
            buckets = [each for each in server.samples() if each.name == f"{family}_bucket"]
            assert all(a.value <= b.value for a, b in pairwise(buckets))
            assert all(float(a.labels["le"]) < float(b.labels["le"]) for a, b in pairwise(buckets))
            assert server.metric(f"{family}_bucket", le="+Inf") == expected[f"{family}_count"]
        assert server.metric("vllm:e2e_request_latency_seconds_sum") > 0
        assert "# TYPE" in client.with_options(base_url=server.url).get("/metrics", cast_to=str)
