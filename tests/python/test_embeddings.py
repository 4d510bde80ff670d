"""Embeddings from the library, against transformers in float32."""

import json
import subprocess

import pytest
import torch
import transformers
from openai.types import CreateEmbeddingResponse
from program import VOCABULARY, batch, keel, write_tokenizer
from safetensors import safe_open
from serving import serve
from tokenizers import Tokenizer

TEXTS = ["cat", "the keel is laid down first " * 22]


def write_embedding_model(folder, tied):
    """Like Qwen3-Embedding, the body alone: no head, and no "model." before the names."""
    config = transformers.Qwen3Config(
        vocab_size=VOCABULARY,
        hidden_size=48,
        intermediate_size=80,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        head_dim=16,
        initializer_range=0.1,
        tie_word_embeddings=tied,
    )
    torch.manual_seed(0)
    model = transformers.Qwen3Model(config).eval()
    torch.nn.init.normal_(model.norm.weight, mean=1, std=0.5)
    model.save_pretrained(folder)
    write_tokenizer(folder)
    with safe_open(folder / "model.safetensors", "pt") as weights:
        assert "norm.weight" in set(weights.keys())
    return model


@pytest.mark.parametrize("tied", [True, False])
def test_an_embedding_is_the_last_hidden_state_at_unit_length(build, tmp_path, tied):
    model = write_embedding_model(tmp_path, tied)
    tokenizer = Tokenizer.from_file(str(tmp_path / "tokenizer.json"))
    output = subprocess.check_output([build / "examples/embed", tmp_path, *TEXTS], text=True)
    for text, line in zip(TEXTS, output.splitlines(), strict=True):
        with torch.no_grad():
            hidden = model(torch.tensor([tokenizer.encode(text).ids])).last_hidden_state[0, -1]
        actual = torch.tensor([float(value) for value in line.split()])
        assert (actual - torch.nn.functional.normalize(hidden, dim=0)).norm() < 0.002


def test_a_model_without_a_head_refuses_to_generate(build, tmp_path):
    write_embedding_model(tmp_path, tied=False)
    [answer] = batch(build, tmp_path, [{"prompt": "cat", "max_tokens": 1}], status=1)
    assert "only gives embeddings" in answer["error"]["message"]
    facts = json.loads(keel(build, "inspect", tmp_path, "--json").stdout)
    assert (facts["tied_head"], facts["lacks_head"]) == (False, True)
    assert "no head" in keel(build, "inspect", tmp_path).stdout


def test_a_served_vector_depends_on_its_text_alone(build, tmp_path):
    model = write_embedding_model(tmp_path, tied=False)
    ids = Tokenizer.from_file(str(tmp_path / "tokenizer.json")).encode(TEXTS[1]).ids
    with torch.no_grad():
        hidden = model(torch.tensor([ids])).last_hidden_state[0, -1]

    def embed(server, texts, **fields):
        reply = server.request("POST", "/v1/embeddings", {"input": texts, **fields}).json()
        checked = CreateEmbeddingResponse.model_validate(reply)
        return torch.tensor([each.embedding for each in checked.data])

    with serve(build, tmp_path, "--no-enable-prefix-caching") as server:
        alone = torch.cat([embed(server, text) for text in TEXTS])
        assert (alone[1] - torch.nn.functional.normalize(hidden, dim=0)).norm() < 0.002
    with serve(build, tmp_path, "--max-num-batched-tokens=128", "--max-num-seqs=8") as server:
        assert torch.equal(embed(server, TEXTS), alone)
        assert torch.equal(embed(server, ids)[0], alone[1])
        from_base64 = server.client().embeddings.create(model="m", input=TEXTS).data
        assert torch.equal(torch.tensor([each.embedding for each in from_base64]), alone)
        short = torch.nn.functional.normalize(alone[:, :8])
        assert (embed(server, TEXTS, dimensions=8) - short).norm() < 1e-6
        too_wide = server.request("POST", "/v1/embeddings", {"input": "a", "dimensions": 49})
        assert too_wide.error(400).param == "dimensions"
