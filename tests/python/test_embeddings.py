"""Embeddings from the library, against transformers in float32."""

import subprocess

import pytest
import torch
import transformers
from program import VOCABULARY, batch, write_tokenizer
from safetensors import safe_open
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
